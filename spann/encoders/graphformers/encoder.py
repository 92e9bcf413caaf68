"""Encode linked records with a trained GraphFormers model."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from tokenizers import Tokenizer
from torch import Tensor

from ...config import Settings
from ..protocol import Encoder, Span
from ..tokenizer_config import load_tokenizer
from ..tokens import TokenizerPair, pad_ids
from ..training.trainer import open_trained_model
from ..training.transformer import Forward, encode_batched, load_network, run_batches
from .network import GraphFormer

NAME = "graphformers"
_CACHE_SIZE = 50_000


class GraphFormerConfig(Settings):
    """The `shape` in config.json."""

    window: int
    neighbours: int
    neighbour_tokens: int
    query_prefix: str
    document_prefix: str
    is_nested: bool


class LinkedModel:
    """A network with its tokenizers, and a cache of neighbor states by text."""

    def __init__(
        self, network: GraphFormer, tokenizer: Tokenizer, config: GraphFormerConfig
    ) -> None:
        self.network, self._neighbor_tokens = network, config.neighbour_tokens
        self.tokenizers = TokenizerPair(tokenizer, config.window, dict(config))
        self.cache: LRUCache[str, Tensor] = LRUCache(_CACHE_SIZE)
        self._lock = threading.Lock()

    def compute_states(self, texts: Sequence[str], label: str | None = None) -> Tensor:
        """Return the neighbor states of `texts`, as (texts, layers, dim), bypassing the cache."""
        tokenize = self.tokenizers.document.tokenize_truncated
        sequences = [tokenize(text, self._neighbor_tokens) for text in texts]
        return run_batches(sequences, lambda batch, _: self.network.base(batch).half(), label)

    def get_states(self, texts: Sequence[str]) -> Tensor:
        """Like `compute_states`, but cached. A zero row is appended, since `texts` may be empty."""
        with self._lock:
            states = {text: self.cache[text] for text in texts if text in self.cache}
        if missing := [text for text in texts if text not in states]:
            states |= zip(missing, map(torch.clone, self.compute_states(missing)), strict=True)
            with self._lock:
                self.cache.update(states)
        base = self.network.base
        padding = base.words.new_zeros(len(base.layers), base.dim).half()
        return torch.stack([*map(states.__getitem__, texts), padding])

    def make_forward(self, states: Tensor, neighbors: Sequence[Sequence[int]]) -> Forward:
        """Return the forward pass. `neighbors[i]` has the rows in `states` for text `i`."""

        def forward(batch: list[list[int]], text_indices: np.ndarray) -> Tensor:
            padded = pad_ids([neighbors[i] for i in text_indices])
            rows, mask = (torch.from_numpy(array).to(states.device) for array in padded)
            return self.network(batch, states[rows], mask)

        return forward

    def encode_linked(self, documents: Sequence[str], contexts: Sequence[list[str]]) -> np.ndarray:
        rows: dict[str, int] = {}
        neighbors = [[rows.setdefault(text, len(rows)) for text in context] for context in contexts]
        forward = self.make_forward(self.get_states(list(rows)), neighbors)
        return encode_batched(self.tokenizers.document, documents, forward)


class GraphEncoder(Encoder):
    """Linked records. It needs a model from spann train graphformers."""

    def __init__(self, model: str | None, revision: str | None, **kwargs: Any) -> None:
        files, saved_config = open_trained_model(NAME, model, revision, kwargs)
        super().__init__(files.model, files.revision)
        config = GraphFormerConfig.parse(**saved_config["shape"])
        network = load_network(files, GraphFormer, config.is_nested)
        self.linked = LinkedModel(network, load_tokenizer(files), config)
        self.dim, self.neighbours = network.base.dim, config.neighbours

    def split(self, text: str) -> list[Span]:
        return self.linked.tokenizers.document.split_text(text)

    def encode_documents(self, documents: Sequence[str]) -> np.ndarray:
        return self.encode_linked(documents, [[]] * len(documents))

    def encode_queries(self, queries: Sequence[str]) -> np.ndarray:
        forward = self.linked.make_forward(self.linked.get_states([]), [[]] * len(queries))
        return encode_batched(self.linked.tokenizers.query, queries, forward)

    def encode_linked(self, documents: Sequence[str], contexts: Sequence[list[str]]) -> np.ndarray:
        return self.linked.encode_linked(documents, contexts)

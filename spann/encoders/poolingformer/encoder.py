"""Encode long documents with a trained PoolingFormer."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...config import Settings
from ...system import get_core_count
from ..protocol import Encoder, Span
from ..tokenizer_config import load_tokenizer
from ..tokens import TokenizerPair
from ..training.trainer import open_trained_model
from ..training.transformer import encode_batched, load_network
from .network import PoolingFormer, Variant

NAME, WINDOW = "poolingformer", 16_384


class PoolingFormerConfig(Settings):
    """The `shape` in config.json. `usual` and `near` are the network's `window` and `radius`."""

    kind: Variant
    usual: int
    near: int
    query_prefix: str
    document_prefix: str


class LongEncoder(Encoder):
    """One vector for up to 16,384 tokens. It needs a model from spann train poolingformer."""

    def __init__(self, model: str | None, revision: str | None, **kwargs: Any) -> None:
        files, saved_config = open_trained_model(NAME, model, revision, kwargs)
        super().__init__(files.model, files.revision)
        config = PoolingFormerConfig.parse(**saved_config["shape"])
        self.network = load_network(files, PoolingFormer, config.kind, config.usual, config.near)
        self._tokenizers = TokenizerPair(load_tokenizer(files), WINDOW, dict(config))
        self._semaphore = threading.Semaphore(get_core_count())  # a full window takes 0.5 GB
        self.dim = self.network.base.dim

    def split(self, text: str) -> list[Span]:
        return self._tokenizers.document.split_text(text)

    def encode_documents(self, documents: Sequence[str]) -> np.ndarray:
        with self._semaphore:
            tokenizer = self._tokenizers.document
            return encode_batched(tokenizer, documents, lambda ids, _: self.network(ids))

    def encode_queries(self, queries: Sequence[str]) -> np.ndarray:
        forward = self.network.encode_queries
        return encode_batched(self._tokenizers.query, queries, lambda ids, _: forward(ids))

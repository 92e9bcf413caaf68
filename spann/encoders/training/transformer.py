"""A BERT-style backbone in PyTorch, whose layers can attend to one extra message vector."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import UnsupportedError
from ...parallel import open_progress_bar
from ..backbone import Backbone, read_backbone
from ..hub import ModelFiles
from ..pooling import PoolingHead
from ..sentence import check_sentence_configs
from ..tokens import PassageTokenizer, batch_by_length, pad_ids
from .trainer import load_weights

Forward = Callable[[list[list[int]], Any], Tensor]

_TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32_768}
MASK_BIAS = -1e9
"""Added to a logit, it makes the softmax weight zero. Unlike -inf, it never produces NaN."""


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, heads: int) -> Tensor:
    """Compute multi-head attention. The inputs and the result are (batch, tokens, dim)."""
    by_head = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    attended = functional.scaled_dot_product_attention(*by_head, attn_mask=bias)  # type: ignore
    return attended.transpose(1, 2).flatten(2)


def make_attention_bias(mask: Tensor) -> Tensor:
    """Convert a (batch, keys) mask to an additive bias of shape (batch, 1, 1, keys)."""
    return MASK_BIAS * ~mask[:, None, None, :]


def pool_mean(hidden: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `hidden` over the tokens where `mask` is True."""
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def pad_sequences(sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `sequences` as a zero-padded batch, and a mask that is False at the padding."""
    padded = nn.utils.rnn.pad_sequence(list(sequences), batch_first=True)
    mask = torch.arange(padded.shape[1]) < torch.tensor([[len(tensor)] for tensor in sequences])
    return padded, mask.to(padded.device)


class Layer(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, dim: int, inner_dim: int, heads: int, epsilon: float) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.up, self.down = nn.Linear(dim, inner_dim), nn.Linear(inner_dim, dim)
        self.norm1, self.norm2 = nn.LayerNorm(dim, epsilon), nn.LayerNorm(dim, epsilon)

    def forward(self, hidden: Tensor, bias: Tensor, message: Tensor | None = None) -> Tensor:
        """Apply the layer. A `message` is prepended to the keys and values, and has no query."""
        inputs = hidden if message is None else torch.cat([message, hidden], 1)
        query, key, value = self.qkv(inputs).chunk(3, -1)
        attended = attend(query[:, -hidden.shape[1] :], key, value, bias, self.heads)
        return self.apply_output(hidden, attended)

    def apply_output(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """Apply the attention's output projection and the feed-forward block, with residuals."""
        hidden = self.norm1(hidden + self.out(attended))
        return self.norm2(hidden + self.down(functional.gelu(self.up(hidden))))


class Transformer(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.heads, depth, epsilon, arrays = backbone
        if "words" not in arrays or "relative_bias" in arrays:
            raise UnsupportedError("base: expected a text model with absolute position embeddings")
        self.config = {"heads": self.heads, "depth": depth, "epsilon": epsilon}
        weights = {name: torch.tensor(values) for name, values in arrays.items()}
        inner_dim, self.dim = weights["layers.0.up.weight"].shape
        self.words = nn.Parameter(weights["words"])
        self.positions = nn.Parameter(weights["positions"])
        layer_args = self.dim, inner_dim, self.heads, epsilon
        with torch.device("meta"):
            self.norm = nn.LayerNorm(self.dim, epsilon)
            self.layers = nn.ModuleList(Layer(*layer_args) for _ in range(depth))
        self.load_state_dict(weights, assign=True)

    def embed_tokens(self, sequences: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Return the input of the first layer, and the padding mask."""
        ids, mask = (torch.from_numpy(array).to(self.words.device) for array in pad_ids(sequences))
        position_ids = torch.arange(ids.shape[1], device=ids.device) % len(self.positions)
        return self.norm(self.words[ids] + self.positions[position_ids]), mask

    def forward(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return the mean-pooled output of each layer, as (batch, layers, dim)."""
        hidden, mask = self.embed_tokens(sequences)
        bias, means = make_attention_bias(mask), []
        for layer in self.layers:
            hidden = layer(hidden, bias)
            means.append(pool_mean(hidden, mask))
        return torch.stack(means, 1)


def load_base_model(files: ModelFiles) -> Transformer:
    """Load a mean-pooled sentence encoder as a frozen base model."""
    files.resolve_modules_json()
    check_sentence_configs(files, "text")
    head = PoolingHead(files)
    unsupported = [
        *[f"pooling_mode {head.modes}"] * (head.modes not in ([], ["mean"])),
        *["include_prompt false"] * (not head.includes_prompt),
        *[f"truncate_dim {head.truncate_dim}"] * bool(head.truncate_dim),
        *(f"a {kind} module" for kind in head.layer_types if kind != "Normalize"),
    ]
    if unsupported:
        raise UnsupportedError(
            f"base: expected a model with mean pooling alone; {files.model} has {unsupported[0]}"
        )
    return Transformer(read_backbone(files)).requires_grad_(False)


def run_batches(sequences: Sequence[list[int]], forward: Forward, label: str | None) -> Tensor:
    """Call `forward(batch, indices)` on batches of similar length. Return rows in input order."""
    max_tokens = _TOKENS_PER_BATCH["cuda" if torch.cuda.is_available() else "cpu"]
    batches, outputs = batch_by_length(sequences, max_tokens), []
    with torch.no_grad(), open_progress_bar(label, len(batches)) as bar:
        for indices in batches:
            outputs.append(forward([sequences[i] for i in indices], indices))
            bar.update()
    return torch.cat(outputs)[np.concatenate(batches).argsort()]


def encode_batched(
    tokenizer: PassageTokenizer, texts: Sequence[str], forward: Forward, label: str | None = None
) -> np.ndarray:
    """Encode `texts`. `forward` receives a batch of passages, and their indices in `texts`."""

    def encode_passages(passages: list[list[int]], text_indices: np.ndarray) -> np.ndarray:
        vectors = run_batches(passages, lambda batch, i: forward(batch, text_indices[i]), label)
        return vectors.cpu().numpy()

    return tokenizer.encode_texts(texts, encode_passages)


def load_network[M: nn.Module](files: ModelFiles, model_class: Callable[..., M], *args: Any) -> M:
    """Load a trained model, constructed as `model_class(base_transformer, *args)`."""
    weights, config = files.read_weights(), files.read_json("config.json")["base"]
    base_weights = {k.removeprefix("base."): v for k, v in weights.items() if k.startswith("base.")}
    base = Transformer(Backbone(**config, weights=base_weights))
    return load_weights(model_class(base, *args), weights)

"""The Sentence Transformers modules that follow the transformer: pooling and output layers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from .hub import ModelFiles
from .sentence import MODEL_CONFIG

Transform = Callable[[np.ndarray], np.ndarray]

_MODE_BY_FLAG = {  # in the order of concatenation
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_MODES = tuple(_MODE_BY_FLAG.values())
_POOLING_KEYS = "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"
_DENSE_KEYS = "in_features", "out_features", "bias", "activation_function", "use_residual"
_ON_POOLED = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_SUPPORTED_CONFIGS: dict[str, Any] = {
    "Pooling": dict.fromkeys((*_POOLING_KEYS, *_MODE_BY_FLAG)),
    "Dense": dict.fromkeys(_DENSE_KEYS) | _ON_POOLED,
    "Normalize": _ON_POOLED,
    "LayerNorm": {"dimension": None},
    "Dropout": {"dropout": None},
}
_ACTIVATIONS: dict[str, Transform] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "ReLU": lambda x: x.clip(0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, "f")(x / 2**0.5)) / 2,
}


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


class PoolingHead:
    """Pools hidden states into one vector, and applies the output layers in modules.json.

    Attributes:
        modes: The pooling modes, whose outputs are concatenated. Empty if the model names none.
        includes_prompt: Whether the tokens of the prefix are pooled.
        layer_types: The module type of each output layer.
        truncate_dim: The number of leading dimensions that are kept, or None for all.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.modes: list[str] = []
        self.includes_prompt, self.layer_types = True, list[str]()
        self._layers: list[Transform] = []
        for index, module in enumerate(files.read_json("modules.json")):
            self._add_module(files, index, module["type"], module["path"])
        dim = files.read_json(MODEL_CONFIG).get("truncate_dim")
        self.truncate_dim: int | None = (
            dim if dim and files.features.enable("truncate_dim") else None
        )

    def _add_module(self, files: ModelFiles, index: int, class_name: str, directory: str) -> None:
        kind, config_name = class_name.rpartition(".")[2], f"{directory}/config.json"
        if kind != "Transformer" and kind not in _SUPPORTED_CONFIGS:
            raise UnsupportedError(f"the model {files.model} has an unsupported {kind} module")
        is_in_order = min(index, 2) == {"Transformer": 0, "Pooling": 1}.get(kind, 2)
        if not is_in_order or not class_name.startswith("sentence_transformers."):
            files.features.reject_option("modules.json", f"module {index}", class_name)
        if kind == "Transformer":
            if directory not in ("", "."):
                files.features.reject_option("modules.json", "the transformer's path", directory)
            return
        if kind == "Pooling" and files.features.is_new:
            files.get_path(config_name)  # the default mode would be a guess
        read_config = files.read_json if kind != "Normalize" else files.read_optional_json
        config = read_config(config_name) if directory else {}
        files.features.check_config(config_name, config, _SUPPORTED_CONFIGS[kind])
        if kind == "Pooling":
            self.modes = _parse_pooling_modes(files, config)
            self.includes_prompt = config.get("include_prompt", True)
        elif kind != "Dropout":
            self.layer_types.append(kind)
            self._layers.append(_load_layer(files, kind, directory, config))

    def __call__(self, hidden: np.ndarray, mask: np.ndarray, prompt_length: int = 0) -> np.ndarray:
        """Return a vector for each row of `hidden`, which starts with `prompt_length` tokens."""
        if not self.includes_prompt:
            mask = mask & (np.arange(mask.shape[1]) >= prompt_length)
        vectors = np.hstack([_pool_tokens(mode, hidden, mask) for mode in self.modes])
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors[:, : self.truncate_dim]


def _parse_pooling_modes(files: ModelFiles, config: dict[str, Any]) -> list[str]:
    flagged = [mode for flag, mode in _MODE_BY_FLAG.items() if config.get(flag)]
    modes = np.atleast_1d(config.get("pooling_mode", flagged or "mean")).tolist()
    if not {*modes} <= {*POOLING_MODES}:
        raise UnsupportedError(f"the model {files.model} has an unsupported pooling_mode: {modes}")
    return modes


def _pool_tokens(mode: str, hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if mode == "max":
        return hidden.max(axis=1, where=mask[..., None], initial=-np.inf)
    if mode in ("cls", "lasttoken"):
        token_index = mask.argmax(1) if mode == "cls" else -1 - mask[:, ::-1].argmax(1)
        return hidden[np.arange(len(hidden)), token_index]
    weights = mask * np.arange(1, mask.shape[1] + 1) if mode == "weightedmean" else mask
    totals = weights.sum(1, keepdims=True).clip(1)
    weights = weights / (np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)
    return np.einsum("bt,btd->bd", weights.astype(np.float32), hidden)


def _load_layer(files: ModelFiles, kind: str, directory: str, config: dict[str, Any]) -> Transform:
    """Return the function that the module of type `kind` in `directory` computes."""
    if kind == "Normalize":
        return normalize_vectors
    weights = files.read_weights(f"{directory}/model.safetensors")
    if kind == "LayerNorm":
        scale, shift = weights["norm.weight"], weights["norm.bias"]
        return lambda x: (
            (x - x.mean(1)[:, None]) / np.sqrt(x.var(1) + 1e-5)[:, None] * scale + shift
        )
    class_name = config.get("activation_function", "torch.nn.Tanh")
    if (name := class_name.rpartition(".")[2]) not in _ACTIVATIONS:
        raise UnsupportedError(f"{files.model} has an unsupported activation_function: {name}")
    if not class_name.startswith("torch."):
        files.features.reject_option(f"{directory}/config.json", "activation_function", class_name)
    matrix, bias = weights["linear.weight"], weights.get("linear.bias", np.float32(0))
    has_residual = config.get("use_residual") and files.features.enable("use_residual")
    projection = weights.get("residual.weight")

    def apply_dense(vectors: np.ndarray) -> np.ndarray:
        output = _ACTIVATIONS[name](np.einsum("bi,oi->bo", vectors, matrix) + bias)
        if has_residual:
            output = output + (
                vectors if projection is None else np.einsum("bi,oi->bo", vectors, projection)
            )
        return output

    return apply_dense

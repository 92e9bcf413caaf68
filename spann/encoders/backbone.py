"""Convert the weights of several transformer architectures to one set of parameter names."""

import re
from typing import Any, NamedTuple

import numpy as np

from ..errors import UnsupportedError
from .features import SupportedValues
from .hub import ModelFiles

_SUBMODULES = ("query", "key", "value", "out", "norm1", "up", "down", "norm2")
_FEED_FORWARD = "intermediate.dense output.dense output.LayerNorm"
_BERT = (
    "encoder.layer",
    "attention.self.query attention.self.key attention.self.value attention.output.dense "
    f"attention.output.LayerNorm {_FEED_FORWARD}",
)
_FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), _BERT),
    "mpnet": (
        "encoder.layer",
        "attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
        f"attention.LayerNorm {_FEED_FORWARD}",
    ),
    "distilbert": (
        "transformer.layer",
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
        "ffn.lin1 ffn.lin2 output_layer_norm",
    ),
    "dinov2": (
        "encoder.layer",
        "attention.attention.query attention.attention.key attention.attention.value "
        "attention.output.dense norm1 mlp.fc1 mlp.fc2 norm2",
    ),
    "vit": (
        "encoder.layer",
        "attention.attention.query attention.attention.key attention.attention.value "
        "attention.output.dense layernorm_before intermediate.dense output.dense layernorm_after",
    ),
}
IMAGE_FAMILIES = ("dinov2", "vit")
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
_TASK_PREFIX = re.compile(r"^(bert|roberta|mpnet|distilbert|dinov2|vit)\.")

Weights = dict[str, np.ndarray]


class Backbone(NamedTuple):
    heads: int
    depth: int
    epsilon: float
    weights: Weights
    """The embeddings, and `layers.N.MODULE.weight` and `.bias`. Matrices are (out, in)."""


def find_unsupported_setting(config: dict[str, Any]) -> str | None:
    """Return the setting of `config`, with its value, that `read_backbone` cannot apply, if any."""
    activation_key = "hidden_act" if "hidden_act" in config else "activation"
    is_supported = {
        "model_type": config.get("model_type") in _FAMILIES,
        activation_key: config.get(activation_key) == "gelu",
        "position_embedding_type": config.get("position_embedding_type", "absolute") == "absolute",
        "use_swiglu_ffn": not config.get("use_swiglu_ffn"),
        "auto_map": "auto_map" not in config,  # the model has custom code, so its layers may differ
    }
    key = next((key for key in is_supported if not is_supported[key]), None)
    return key and f"{key}={config.get(key)!r:.80}"


def check_adapter(files: ModelFiles) -> None:
    """Reject a new model with a PEFT adapter, which transformers would add to its weights."""
    if config := files.read_optional_json("adapter_config.json"):
        files.features.reject_option("adapter_config.json", "peft_type", config.get("peft_type"))


def check_architecture(files: ModelFiles, supported: SupportedValues) -> None:
    """Reject a new model whose config.json has another value for a key of `supported`.

    Other keys are ignored, as they are by the architecture's class in transformers.
    """
    check_adapter(files)
    supported = {"quantization_config": (), "auto_map": (), "is_causal": (False,), **supported}
    config = files.read_json("config.json")
    files.features.check_config("config.json", {k: config.get(k) for k in supported}, supported)


def get_position_offset(config: dict[str, Any]) -> int:
    """Return the position id of the first token."""
    has_offset = config.get("model_type") in _POSITIONS_AFTER_PADDING
    return config.get("pad_token_id", 1) + 1 if has_offset else 0


def read_backbone(files: ModelFiles) -> Backbone:
    config = files.read_json("config.json")
    family = config.get("model_type")
    if setting := find_unsupported_setting(config):
        raise UnsupportedError(
            f"the model {files.model} has {setting}; expected the standard architecture "
            f"of one of {', '.join(_FAMILIES)}"
        )
    check_architecture(files, {"is_decoder": (False,), "num_channels": (3,)})
    source = {
        _TASK_PREFIX.sub("", name).replace(".gamma", ".weight").replace(".beta", ".bias"): values
        for name, values in files.read_weights().items()
    }
    depth = config.get("num_hidden_layers") or config["n_layers"]
    try:
        if family in IMAGE_FAMILIES:
            weights = _convert_patch_embeddings(source)
        else:
            weights = _convert_token_embeddings(source, get_position_offset(config))
        for index in range(depth):
            weights |= convert_layer(source, *_FAMILIES[family], index)
    except KeyError as error:
        raise UnsupportedError(f"the weights of {files.model} lack {error}") from None
    heads = config.get("num_attention_heads") or config["n_heads"]
    epsilon = config.get("layer_norm_eps")
    if epsilon is None:
        epsilon = 1e-6 if family == "dinov2" and files.features.enable("layer_norm_eps") else 1e-12
    return Backbone(heads, depth, epsilon, weights)


def rename_module(source: Weights, old: str, new: str) -> Weights:
    """Return the weight and bias of the module `old` in `source`, under the name `new`."""
    return {f"{new}.{kind}": source[f"{old}.{kind}"] for kind in ("weight", "bias")}


def _convert_token_embeddings(source: Weights, offset: int) -> Weights:
    """Convert a text model's embeddings, dropping the first `offset` positions."""
    # Every token has type 0, so that type's embedding is added to the position embeddings.
    token_type = source.get("embeddings.token_type_embeddings.weight", np.zeros(1, np.float32))[0]
    relative_bias = source.get("encoder.relative_attention_bias.weight")
    return {
        "words": source["embeddings.word_embeddings.weight"],
        "positions": source["embeddings.position_embeddings.weight"][offset:] + token_type,
        **rename_module(source, "embeddings.LayerNorm", "norm"),
        **({} if relative_bias is None else {"relative_bias": relative_bias}),
    }


def _convert_patch_embeddings(source: Weights) -> Weights:
    return {
        "cls_token": source["embeddings.cls_token"][0],
        "positions": source["embeddings.position_embeddings"][0],
        **rename_module(source, "embeddings.patch_embeddings.projection", "patches"),
        **rename_module(source, "layernorm", "norm"),
    }


def convert_layer(source: Weights, prefix: str, module_names: str, index: int) -> Weights:
    """Convert layer `index`: fuse query, key and value, and multiply any LayerScale in.

    `module_names` has the source's name for each of `_SUBMODULES`, separated by spaces.
    """
    layer: Weights = {}
    for module, name in zip(_SUBMODULES, module_names.split(), strict=True):
        layer |= rename_module(source, f"{prefix}.{index}.{name}", module)
    for kind in ("weight", "bias"):
        layer[f"qkv.{kind}"] = np.concatenate([layer.pop(f"{m}.{kind}") for m in _SUBMODULES[:3]])
        for module, name in (("out", "layer_scale1"), ("down", "layer_scale2")):
            if (scale := source.get(f"{prefix}.{index}.{name}.lambda1")) is not None:
                layer[f"{module}.{kind}"] = (layer[f"{module}.{kind}"].T * scale).T
    return {f"layers.{index}.{name}": values for name, values in layer.items()}

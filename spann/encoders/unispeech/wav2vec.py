"""The lower layers of a wav2vec 2.0 model, which map audio to one frame per 20 ms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import UnsupportedError
from ..backbone import Weights, check_architecture, convert_layer, rename_module
from ..hub import ModelFiles
from ..tokens import batch_by_length
from ..training.transformer import Layer, make_attention_bias, pad_sequences
from .audio import SAMPLE_RATE

_CONFIG_KEYS = (
    *("conv_dim", "conv_kernel", "conv_stride", "conv_bias", "layer_norm_eps"),
    *("hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_conv_pos_embeddings", "num_conv_pos_embedding_groups"),
)
_LAYER_MODULES = (
    "attention.q_proj attention.k_proj attention.v_proj attention.out_proj layer_norm "
    "feed_forward.intermediate_dense feed_forward.output_dense final_layer_norm"
)
_SUPPORTED_PREPROCESSING: dict[str, Any] = {
    **dict.fromkeys(("do_normalize", "padding_side", "padding_value", "return_attention_mask")),
    "processor_class": None,
    "feature_extractor_type": ("Wav2Vec2FeatureExtractor",),
    "feature_size": (1,),
    "sampling_rate": (SAMPLE_RATE,),
}
# The cost of attention is quadratic in the length of a segment.
_MIN_SAMPLES, _MAX_SAMPLES, _FRAMES_PER_BATCH = SAMPLE_RATE // 10, 10 * SAMPLE_RATE, 512


class Wav2Vec(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.dim = config, config["hidden_size"]
        dims, epsilon = config["conv_dim"], config["layer_norm_eps"]
        shapes = zip([1, *dims], dims, config["conv_kernel"], config["conv_stride"], strict=False)
        self.convolutions = nn.ModuleList(nn.Conv1d(*s, bias=config["conv_bias"]) for s in shapes)
        self.first_norm = nn.GroupNorm(dims[0], dims[0])
        self.frame_norm = nn.LayerNorm(dims[-1], epsilon)
        self.projection = nn.Linear(dims[-1], self.dim)
        conv_args = config["num_conv_pos_embeddings"], config["num_conv_pos_embedding_groups"]
        self.positions = PositionalConv(self.dim, *conv_args)
        self.norm = nn.LayerNorm(self.dim, epsilon)
        layer_args = self.dim, config["intermediate_size"], config["num_attention_heads"], epsilon
        self.layers = nn.ModuleList(Layer(*layer_args) for _ in range(config["depth"]))

    def _extract_features(self, samples: np.ndarray) -> Tensor:
        """Run the convolutions on one segment, unbatched: padding would change the group norm."""
        hidden = torch.from_numpy(samples).to(self.norm.weight.device)[None, None]
        if self.config.get("do_normalize", True):
            hidden = functional.layer_norm(hidden, samples.shape, eps=1e-7)
        hidden = functional.pad(hidden, (0, max(_MIN_SAMPLES - len(samples), 0)))
        for index, convolution in enumerate(self.convolutions):
            hidden = convolution(hidden)
            hidden = functional.gelu(hidden if index else self.first_norm(hidden))
        return hidden[0].T

    @torch.no_grad()
    def forward(self, segments: Sequence[np.ndarray]) -> list[Tensor]:
        """Return the frames of each segment."""
        frames: list[Any] = list(map(self._extract_features, segments))
        for indices in batch_by_length(frames, _FRAMES_PER_BATCH):
            hidden, mask = pad_sequences([frames[i] for i in indices])
            hidden = self.norm(self.positions(self.projection(self.frame_norm(hidden)), mask))
            for layer in self.layers:
                hidden = layer(hidden, make_attention_bias(mask))
            for index, states in zip(indices, hidden, strict=True):
                frames[index] = states[: len(frames[index])]
        return frames


class PositionalConv(nn.Conv1d):
    """A convolutional position embedding: adds a convolution over time to each frame."""

    def __init__(self, dim: int, kernel_size: int, groups: int) -> None:
        super().__init__(dim, dim, kernel_size, groups=groups)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        hidden, length, center = hidden * mask[..., None], hidden.shape[1], self.kernel_size[0] // 2
        radius = min(center, length)  # taps beyond a short clip would only multiply zeros
        taps = self.weight[..., center - radius : center + radius + 1]
        output = functional.conv1d(hidden.mT, taps, self.bias, padding=radius, groups=self.groups)
        return hidden + functional.gelu(output.mT[:, :length])


def split_segments(samples: np.ndarray) -> list[np.ndarray]:
    return np.array_split(samples, -(-len(samples) // _MAX_SAMPLES))


def read_wav2vec(files: ModelFiles) -> Wav2Vec:
    """Load the lower half of the layers. The upper half is specific to the model's own task."""
    config = files.read_json("config.json")
    architecture = config.get("model_type"), config.get("feat_extract_norm")
    if architecture != ("wav2vec2", "group") or config.get("do_stable_layer_norm"):
        raise UnsupportedError(f"expected a model like wav2vec2-base, received {files.model}")
    check_architecture(files, dict.fromkeys(("hidden_act", "feat_extract_activation"), ("gelu",)))
    options = {"depth": max(config["num_hidden_layers"] // 2, 1), **_read_preprocessing(files)}
    source = {name.removeprefix("wav2vec2."): v for name, v in files.read_weights().items()}
    with torch.device("meta"):
        model = Wav2Vec({key: config[key] for key in _CONFIG_KEYS} | options)
    try:
        weights = _convert_weights(source, model)
    except KeyError as error:
        raise UnsupportedError(f"the weights of {files.model} lack {error}") from None
    model.load_state_dict({k: torch.tensor(v) for k, v in weights.items()}, assign=True)
    return model.eval().requires_grad_(False)


def _read_preprocessing(files: ModelFiles) -> dict[str, Any]:
    """Check the feature extractor's options, and return those that `Wav2Vec` must apply."""
    name = "preprocessor_config.json"
    processor = files.read_optional_json("processor_config.json", "do_normalize")
    config = processor.get("feature_extractor") or files.read_optional_json(name, "do_normalize")
    files.features.check_config(name, config, _SUPPORTED_PREPROCESSING)
    is_raw = config.get("do_normalize") is False and files.features.enable("do_normalize")
    return {"do_normalize": False} if is_raw else {}


def _convert_weights(source: Weights, model: Wav2Vec) -> Weights:
    """Rename the Hugging Face weights `source` to the parameter names of `model`."""
    prefix = "encoder.pos_conv_embed.conv"
    names = [f"{prefix}.weight_g", f"{prefix}.weight_v"]
    if names[0] not in source:  # PyTorch has two layouts for weight normalization
        names = [f"{prefix}.parametrizations.weight.original{i}" for i in range(2)]
    magnitude, direction = (source[name] for name in names)
    weights = {
        "positions.weight": magnitude * direction / np.linalg.norm(direction, axis=(0, 1)),
        "positions.bias": source[f"{prefix}.bias"],
        **rename_module(source, "feature_extractor.conv_layers.0.layer_norm", "first_norm"),
        **rename_module(source, "feature_projection.layer_norm", "frame_norm"),
        **rename_module(source, "feature_projection.projection", "projection"),
        **rename_module(source, "encoder.layer_norm", "norm"),
    }
    for name in model.convolutions.state_dict():
        source_name = name.replace(".", ".conv.")
        weights[f"convolutions.{name}"] = source[f"feature_extractor.conv_layers.{source_name}"]
    for index in range(len(model.layers)):
        weights |= convert_layer(source, "encoder.layers", _LAYER_MODULES, index)
    return weights

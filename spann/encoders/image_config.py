"""How an image model's preprocessor_config.json resizes, crops and normalizes an image."""

import re
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .hub import ModelFiles

_FILE_NAME = "preprocessor_config.json"
_CLIP_DEFAULTS = {
    "size": 224,
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
    "resample": Image.Resampling.BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_VIT_DEFAULTS = {
    "size": 224,
    "resample": Image.Resampling.BILINEAR,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_DEFAULTS_BY_PROCESSOR: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("bit", "clip", "dinov2"), _CLIP_DEFAULTS),
    "vit": _VIT_DEFAULTS,
}
_CLASS_SUFFIX = re.compile(r"(ImageProcessor|FeatureExtractor).*")
_SUPPORTED: dict[str, Any] = {
    **dict.fromkeys(_CLIP_DEFAULTS),
    **dict.fromkeys(("image_processor_type", "feature_extractor_type", "processor_class")),
    **dict.fromkeys(("do_rescale", "rescale_factor", "do_normalize", "do_convert_rgb")),
    **dict.fromkeys(("_valid_processor_keys", "data_format", "device", "disable_grouping")),
    "do_resize": (True,),
    "do_pad": (False,),
    "use_square_size": (False,),
}


class ImageConfig(NamedTuple):
    """An image is resized, cropped to a central square, and mapped to `(pixels - mean) / std`."""

    resize: int | tuple[int, int]
    """The length of the shortest edge, or `(width, height)`."""
    crop_size: int
    resample: int
    mean: list[float]
    std: list[float]


def read_image_config(files: ModelFiles) -> ImageConfig:
    basic = _parse_basic_options(files.read_json(_FILE_NAME))
    if not files.features.can_enable("preprocessor_config"):
        return basic
    if (complete := _read_all_options(files)) != basic:
        files.features.enable("preprocessor_config")
    return complete


def _scale_channels(values: Any, scale: float) -> list[float]:
    return (np.float32(scale) * np.broadcast_to(np.array(values, np.float32), 3)).tolist()


def _parse_basic_options(config: dict[str, Any]) -> ImageConfig:
    """Return the configuration of an index that lacks the `preprocessor_config` feature."""
    config = _VIT_DEFAULTS | config
    size, crop = config["size"], config.get("crop_size") or config["size"]
    shortest_edge = size.get("shortest_edge") if isinstance(size, dict) else None
    crop = min(filter(None, crop.values())) if isinstance(crop, dict) else crop
    mean, std = (_scale_channels(config[key], 255) for key in ("image_mean", "image_std"))
    return ImageConfig(shortest_edge or (crop, crop), crop, config["resample"], mean, std)


def _read_all_options(files: ModelFiles) -> ImageConfig:
    processor_config = files.read_optional_json("processor_config.json", "preprocessor_config")
    if not (config := processor_config.get("image_processor")):
        files.get_path(_FILE_NAME)  # the normalization would be a guess
        config = files.read_json(_FILE_NAME)
    config = {key: value for key, value in config.items() if value is not None}
    reject_option = files.features.reject_option
    class_name = config.get("image_processor_type") or config.get("feature_extractor_type")
    processor = _CLASS_SUFFIX.sub("", class_name or files.read_json("config.json")["model_type"])
    if processor.lower() not in _DEFAULTS_BY_PROCESSOR:
        reject_option(_FILE_NAME, "image_processor_type", class_name)
    files.features.check_config(_FILE_NAME, config, _SUPPORTED)
    config = _DEFAULTS_BY_PROCESSOR[processor.lower()] | config
    resize = _parse_size(files, config, "size", config.get("default_to_square", True))
    key = "crop_size" if config.get("do_center_crop") else "size"
    crop: Any = resize if key == "size" else _parse_size(files, config, key, True)
    if isinstance(crop, int) or crop[0] != crop[1]:  # the network's input is a fixed square
        reject_option(_FILE_NAME, f"{key}, with do_center_crop {key != 'size'},", config[key])
    scale = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    is_normalized = config.get("do_normalize", True)
    mean, std = (config["image_mean"], config["image_std"]) if is_normalized else (0, 1)
    channels = _scale_channels(mean, scale), _scale_channels(std, scale)
    return ImageConfig(resize, crop[0], config["resample"], *channels)


def _parse_size(
    files: ModelFiles, config: dict[str, Any], key: str, is_square: bool
) -> int | tuple[int, int]:
    """Return `config[key]` as the length of the shortest edge, or as `(width, height)`."""
    size: Any = config.get(key)
    match size:
        case int():
            return (size, size) if is_square else size
        case [int(height), int(width)] | {"height": int(height), "width": int(width)}:
            return width, height
        case {"shortest_edge": int(length)} if not size.get("longest_edge"):
            return length
    files.features.reject_option(_FILE_NAME, key, size)
    return 0

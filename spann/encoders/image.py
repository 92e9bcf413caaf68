"""Vision transformers, on ONNX Runtime."""

import io
import threading
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import UnreadableError, UnsupportedError
from ..parallel import map_chunks
from .backbone import IMAGE_FAMILIES, read_backbone
from .features import FeatureSettings
from .hub import ModelFiles
from .image_config import read_image_config
from .networks import ImageNetwork
from .pooling import PoolingHead
from .protocol import SUFFIXES, Encoder
from .sentence import check_sentence_configs, read_metric

DEFAULT_MODEL = "facebook/dinov2-small"
# Pillow supports more formats, some of them by running external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MAX_PIXELS, _LARGE_IMAGE_PIXELS = 120_000_000, 4_000_000
_large_image_lock = threading.Lock()  # decoding a small file can take a gigabyte of memory


class ImageSettings(FeatureSettings):
    quantize: bool = False


class ImageEncoder(Encoder):
    """DINOv2 and ViT models from the Hugging Face hub or a directory; dinov2-small by default."""

    takes = "image"
    suffixes = SUFFIXES["image"]

    def __init__(self, model: str | None, revision: str | None, **kwargs: Any) -> None:
        settings = ImageSettings.parse(**kwargs)
        files = ModelFiles(model or DEFAULT_MODEL, revision, kwargs)
        if (family := files.read_json("config.json").get("model_type")) not in IMAGE_FAMILIES:
            raise UnsupportedError(f"expected a dinov2 or vit model; {files.model} is a {family!r}")
        self._config = config = read_image_config(files)
        self._mean, self._std = np.array([config.mean, config.std], np.float32)
        self._network = ImageNetwork(read_backbone(files), config.crop_size, settings.quantize)
        self._head, self.dim = None, self._network.dim
        if files.read_optional_json("modules.json", "modules"):
            files.features.enable("modules")
        if "modules" in files.features:
            files.get_path("modules.json")
            check_sentence_configs(files, "image")
            self._head, self.metric = PoolingHead(files), read_metric(files)
            self._head.modes = self._head.modes or ["cls"]
            self.dim = len(self._pool_states(np.zeros((1, 1, self.dim), np.float32)))
        recorded = {"quantize": settings.quantize, **files.features.to_settings()}
        super().__init__(files.model, files.revision, **recorded)
        # _MAX_PIXELS limits the decoded size, which for a JPEG is far less than Pillow counts.
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

    def encode_documents(self, documents: Sequence[bytes]) -> np.ndarray:
        def encode_image(chunk: slice) -> np.ndarray:
            try:
                pixels = self._decode_pixels(documents[chunk.start])
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                is_unidentified = isinstance(error, UnidentifiedImageError)
                cause = f"expected one of {', '.join(_FORMATS)}" if is_unidentified else str(error)
                raise UnreadableError(cause, chunk.start) from None
            channels = ((pixels - self._mean) / self._std).transpose(2, 0, 1)
            return self._pool_states(self._network(channels))

        return np.array(map_chunks(len(documents), 1, encode_image))

    def _pool_states(self, hidden: np.ndarray) -> np.ndarray:
        """Return the output of the model's modules, or the CLS token's state if it has none."""
        if self._head is None:
            return hidden[0, 0].copy()
        return self._head(hidden, np.ones(hidden.shape[:2], bool))[0]

    def _decode_pixels(self, content: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        image.draft("RGB", (4 * self._config.crop_size,) * 2)
        if (pixel_count := image.width * image.height) > _MAX_PIXELS:
            raise ValueError(f"expected at most {_MAX_PIXELS:,} pixels, received {image.size}")
        with _large_image_lock if pixel_count > _LARGE_IMAGE_PIXELS else nullcontext():
            return np.asarray(self._resize_and_crop(_convert_to_rgb(image)), np.float32)

    def _resize_and_crop(self, image: Image.Image) -> Image.Image:
        resize, size, resample = self._config[:3]
        if isinstance(resize, int):
            width, height = (resize * edge // min(image.size) for edge in image.size)
        else:
            width, height = resize
        if width * height > _LARGE_IMAGE_PIXELS:  # an extreme aspect ratio: crop first
            return ImageOps.fit(image, (size, size), resample)
        left, top = (width - size) // 2, (height - size) // 2
        resized = image.resize((width, height), resample)
        return resized.crop((left, top, left + size, top + size))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, reduce to 8 bits, and composite any transparency on white."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "F" and np.asarray(image).max() <= 1:
        image = image.point(lambda value: 255 * value)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        (image := Image.new("RGB", layer.size, "white")).paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")

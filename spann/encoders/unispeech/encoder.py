"""Encode recordings of speech."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ingest.sources import batch_by_size
from ...system import get_core_count
from ..features import FeatureSettings
from ..hub import ModelFiles
from ..protocol import SUFFIXES, Encoder, parse_documents
from ..training.trainer import choose_device, load_weights
from .audio import MAX_QUERY_SECONDS, MAX_SECONDS, decode_audio
from .network import ContextNetwork
from .wav2vec import Wav2Vec, read_wav2vec, split_segments

NAME, DEFAULT_MODEL = "unispeech", "facebook/wav2vec2-base-960h"
_TIME_BINS, _TEMPERATURE, _FROZEN_WEIGHT, _SEGMENTS_PER_BATCH = 3, 2.0, 0.5, 32


def _pool_posteriors(logits: Tensor) -> Tensor:
    """Return a histogram of the non-blank units in the start, middle and end of the speech."""
    non_blank = 1 - logits.softmax(1)[:, :1] + 1e-6
    times = (non_blank.cumsum(0) - non_blank / 2) / non_blank.sum() * (_TIME_BINS - 1)
    bin_weights = (1 - (times - torch.arange(_TIME_BINS).to(times)).abs()).relu()
    histogram = bin_weights.T @ (non_blank * (logits[:, 1:] / _TEMPERATURE).softmax(1))
    return functional.normalize(histogram.flatten().sqrt(), dim=0)


class SpeechModel(nn.Module):
    """Concatenates the pooled unit posteriors, if `unit_count` > 0, and the mean frozen frame.

    The buffers `centre` and `spread` are the mean and the standard deviation of the frames.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, base: Wav2Vec, unit_count: int) -> None:
        super().__init__()
        self.base, self.unit_count = base, unit_count
        self.context = ContextNetwork(base.dim, unit_count) if unit_count else None
        self.dim = _TIME_BINS * unit_count + base.dim
        self.register_buffer("centre", torch.zeros(base.dim))
        self.register_buffer("spread", torch.ones(()))

    def standardize_frames(self, frames: Tensor) -> Tensor:
        return (frames - self.centre) / self.spread

    @torch.no_grad()
    def forward(self, segments: Sequence[Tensor]) -> Tensor:
        """Return the vector of one recording, from the frozen frames of each of its `segments`."""
        total = torch.stack([self.standardize_frames(frames).sum(0) for frames in segments]).sum(0)
        features = [_FROZEN_WEIGHT * functional.normalize(total, dim=0)]
        if self.context:
            logits = map(self.context.compute_logits, map(self.standardize_frames, segments))
            features.insert(0, _pool_posteriors(torch.cat([*logits])))
        return functional.normalize(torch.cat(features), dim=0)


def extract_frames(base: Wav2Vec, recordings: Iterable[np.ndarray]) -> Iterator[list[Tensor]]:
    """Yield each recording's frames by segment. Short ones are batched; few are in memory."""
    sized = ((segments, len(segments)) for segments in map(split_segments, recordings))
    for batch in batch_by_size(sized, limit=_SEGMENTS_PER_BATCH):
        frames = iter(base([segment for segments in batch for segment in segments]))
        yield from ([next(frames) for _ in segments] for segments in batch)


class SpeechEncoder(Encoder):
    """Recordings of speech. More accurate with a model from spann train unispeech."""

    takes = "speech"
    suffixes = SUFFIXES[takes]

    def __init__(self, model: str | None, revision: str | None, **kwargs: Any) -> None:
        FeatureSettings.parse(**kwargs)
        files = ModelFiles(model or DEFAULT_MODEL, revision, kwargs)
        if (config := files.read_json("config.json")).get("spann_encoder") == NAME:
            network = SpeechModel(Wav2Vec(config["base"]), config["units"])
            self.network = load_weights(network, files.read_weights())
        else:
            self.network = SpeechModel(read_wav2vec(files), 0).to(choose_device())
        super().__init__(files.model, files.revision, **files.features.to_settings())
        self.dim = self.network.dim
        self._semaphore = threading.Semaphore(get_core_count())  # an hour of audio takes ~1 GB

    def encode_documents(self, documents: Sequence[bytes]) -> np.ndarray:
        return self._encode_recordings(documents, MAX_SECONDS)

    def encode_queries(self, queries: Sequence[bytes]) -> np.ndarray:
        return self._encode_recordings(queries, MAX_QUERY_SECONDS)

    def _encode_recordings(self, contents: Sequence[bytes], max_seconds: int) -> np.ndarray:
        """Encode audio files. A silent one gets the zero vector, which is similar to nothing."""
        has_signal = []

        def decode_file(content: bytes) -> np.ndarray:
            has_signal.append([(samples := decode_audio(content, max_seconds)).any()])
            return samples

        with self._semaphore:
            frames = extract_frames(self.network.base, parse_documents(decode_file, contents))
            return torch.stack([*map(self.network, frames)]).cpu().numpy() * has_signal

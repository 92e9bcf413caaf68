"""Train on frozen frames, which are computed once. The transcribed recordings come first."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ...errors import InvalidInputError
from ..hub import ModelFiles
from ..training.metrics import compute_ndcg
from ..training.report import Report
from ..training.trainer import Stage, Trainer, TrainSettings, choose_device
from ..training.transformer import pad_sequences
from .encoder import DEFAULT_MODEL, NAME, SpeechModel, extract_frames
from .wav2vec import read_wav2vec

FROZEN, CTC, JOINT = "frozen wav2vec2 layer", "CTC alone", "UniSpeech objective"
_FRAMES_PER_SECOND, _MAX_TRANSCRIBED_SECONDS = 50, 60
_CTC_FRAMES, _LABELED_FRAMES, _UNLABELED_FRAMES = 352, 256, 448
_LEARNING_RATE, _JOINT_FRACTION, _FINE_TUNING_FACTOR = 1e-3, 0.8, 0.3
_MAX_TEMPERATURE, _TEMPERATURE_DECAY = 2.0, 0.25  # the Gumbel temperature ends at their product
_MAX_HELD_OUT, _MAX_CANDIDATES = 500, 5000

Units = dict[int, list[str]]


class SpeechSettings(TrainSettings):
    base: str = DEFAULT_MODEL
    hours: Annotated[float, Field(ge=0.5, le=1000)] = 10
    steps: Annotated[int, Field(ge=1)] = 1000
    keep_joint: bool = False


class Transcript(NamedTuple):
    location: str  # for error messages
    words: list[str]
    units: list[str]
    """Phonemes or letters."""


class SpeechCorpus:
    """The frozen frames of each recording, by segment, up to `settings.hours` of audio."""

    def __init__(
        self, audio: Iterable[np.ndarray], transcripts: list[Transcript], settings: SpeechSettings
    ) -> None:
        self.base = read_wav2vec(ModelFiles(settings.base, None)).to(choose_device(settings.device))
        self.frames: list[list[Tensor]] = []
        digest, remaining_seconds = hashlib.sha256(), 3600 * settings.hours

        def update_digest(samples: np.ndarray) -> np.ndarray:
            digest.update(samples.tobytes())
            return samples

        for index, segments in enumerate(extract_frames(self.base, map(update_digest, audio))):
            seconds = sum(map(len, segments)) / _FRAMES_PER_SECOND
            if index < len(transcripts) and seconds > _MAX_TRANSCRIBED_SECONDS:
                raise InvalidInputError(
                    f"{transcripts[index].location}: expected at most {_MAX_TRANSCRIBED_SECONDS} "
                    f"seconds for one transcript, received {seconds:.0f}"
                )
            self.frames.append([segment.half() for segment in segments])
            if (remaining_seconds := remaining_seconds - seconds) < 0:
                break
        self.digest = digest.hexdigest()

    def build_model(self, unit_count: int, indices: Sequence[int]) -> SpeechModel:
        """Return a new model that standardizes frames by the recordings at `indices`."""
        model = SpeechModel(self.base, unit_count).to(self.base.norm.weight.device)
        sample = torch.cat([self.frames[i][0][:100] for i in indices[:_MAX_CANDIDATES]]).float()
        model.centre.copy_(sample.mean(0))
        model.spread.copy_((sample - model.centre).std().clamp(min=1e-6))
        return model

    def encode_recordings(self, model: SpeechModel, indices: Iterable[int]) -> np.ndarray:
        """Encode the recordings at `indices` with `model`."""
        return torch.stack([model(self.frames[i]) for i in indices]).cpu().numpy()


def _sample_clips(clips: list[Tensor], frame_count: int, rng: np.random.Generator) -> list[int]:
    """Return the indices of random `clips` that have about `frame_count` frames in total."""
    indices = rng.integers(len(clips), size=64).tolist()
    return indices[: np.cumsum([len(clips[i]) for i in indices]).searchsorted(frame_count) + 1]


def fit_model(
    corpus: SpeechCorpus, units: Units, unlabeled: Sequence[int], is_joint: bool, trainer: Trainer
) -> SpeechModel:
    """Train a model with CTC, after a stage with the joint objective if `is_joint`.

    `units` maps the index of each transcribed recording to its units. `unlabeled` has the indices
    of recordings with no transcript.
    """
    unit_ids = {unit: i for i, unit in enumerate(sorted(set().union(*units.values())), 1)}
    model = corpus.build_model(len(unit_ids), [*units, *unlabeled])
    segments = [segment for i in (*units, *unlabeled) for segment in corpus.frames[i]]
    labeled = [torch.cat(corpus.frames[i]) for i in units]
    targets = [[unit_ids[unit] for unit in sequence] for sequence in units.values()]
    context, steps = model.context, trainer.settings.steps
    assert context

    def collate_clips(clips: list[Tensor]) -> tuple[Tensor, Tensor]:
        return pad_sequences([model.standardize_frames(clip) for clip in clips])

    def compute_ctc_loss(rng: np.random.Generator) -> Tensor:
        indices = _sample_clips(labeled, _CTC_FRAMES, rng)
        batch = collate_clips([labeled[i] for i in indices])
        return context.compute_ctc_loss(*batch, [targets[i] for i in indices])

    def compute_joint_loss(rng: np.random.Generator) -> Tensor:
        indices = _sample_clips(labeled, _LABELED_FRAMES, rng)
        extra = [segments[i] for i in _sample_clips(segments, _UNLABELED_FRAMES, rng)]
        batch = collate_clips([labeled[i] for i in indices] + extra)
        temperature = _MAX_TEMPERATURE * _TEMPERATURE_DECAY**trainer.stage_progress
        return context.compute_joint_loss(*batch, [targets[i] for i in indices], temperature)

    joint_steps = round(_JOINT_FRACTION * steps) * is_joint
    joint = Stage("joint objective", joint_steps, {"context": _LEARNING_RATE}, compute_joint_loss)
    ctc_rates = {"context": _LEARNING_RATE * _FINE_TUNING_FACTOR**is_joint}
    trainer.run(model, [joint, Stage("CTC", steps - joint_steps, ctc_rates, compute_ctc_loss)])
    return model


def save_model(model: SpeechModel, report: Report, trainer: Trainer) -> None:
    config = {"spann_encoder": NAME, "base": model.base.config, "units": model.unit_count}
    trainer.publish(model, config, {}, report)


def compute_held_out_gains(transcripts: Sequence[Transcript]) -> np.ndarray:
    """Return the Jaccard similarity of the words of each (held-out, candidate) pair.

    The first recordings are the held-out ones.
    """
    words = [set(transcript.words) for transcript in transcripts[:_MAX_CANDIDATES]]
    held_out = words[: min(len(transcripts) // 5, _MAX_HELD_OUT)]
    gains = np.array([[len(a & b) / len(a | b) for b in words] for a in held_out])
    np.fill_diagonal(gains, 0)
    if not gains.any():
        raise InvalidInputError("expected transcripts that have some words in common")
    return gains


def train_and_save(
    corpus: SpeechCorpus, transcripts: list[Transcript], trainer: Trainer[SpeechSettings]
) -> Report:
    """Train each system, and save the best on the held-out recordings, unless `keep_joint`."""
    gains = compute_held_out_gains(transcripts)
    (held_out_count, candidate_count), queries = gains.shape, np.flatnonzero(gains.any(1))
    units = {i: transcripts[i].units for i in range(held_out_count, len(transcripts))}
    unlabeled = range(len(transcripts), len(corpus.frames))
    models = {FROZEN: corpus.build_model(0, [*units, *unlabeled])}
    for name in (CTC, JOINT):
        models[name] = fit_model(corpus, units, unlabeled, name == JOINT, trainer)
    report = Report(f"{len(queries):,} held-out recordings", FROZEN)
    for name, model in models.items():
        vectors = corpus.encode_recordings(model, range(candidate_count))
        np.fill_diagonal(scores := vectors[:held_out_count] @ vectors.T, -np.inf)
        report.add(name, {"nDCG@10": compute_ndcg(scores[queries], gains[queries])})
    best = report.select_system([JOINT] if trainer.settings.keep_joint else [CTC, JOINT, FROZEN])
    save_model(models[best], report, trainer)
    return report

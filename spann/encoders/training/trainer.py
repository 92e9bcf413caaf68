"""The training loop of all encoders: stages, progress, checkpoints and the model directory."""

import hashlib
import json
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ...config import Settings
from ...errors import IndexExistsError, InvalidInputError, UnsupportedError
from ...parallel import open_progress_bar
from ...storage.errors import translate_write_errors
from ...storage.locks import DirectoryLock
from ...storage.manifest import write_atomically
from ..hub import ModelFiles

CHECKPOINT_SECONDS = 60.0
_WARMUP_FRACTION, _MAX_GRADIENT_NORM, _LOSS_WINDOW = 0.1, 1.0, 50

Tensors = dict[str, Tensor]
Position = tuple[int, int]
"""A stage index and a step index."""

# OpenMP threads do not exist after a fork, so a child process that waited for them would hang.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class TrainSettings(Settings):
    out: Path
    seed: Annotated[int, Field(ge=0)] = 0
    device: str | None = None
    overwrite: bool = False


class Stage(NamedTuple):
    name: str
    steps: int
    learning_rates: Mapping[str, float]
    """The peak learning rate for each parameter name prefix. Other parameters are frozen."""
    compute_loss: Callable[[np.random.Generator], Tensor]


def compute_matching_loss(scores: Tensor, gains: Tensor) -> Tensor:
    """Return the mean cross-entropy of each row of `scores` against its normalized `gains`.

    A row whose gains are all zero is ignored.
    """
    targets = gains / gains.sum(1, keepdim=True).clamp(min=1e-9)
    return -(targets * scores.log_softmax(1)).sum() / targets.sum().clamp(min=1)


def choose_device(name: str | None = None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UnsupportedError(f"device: cannot use {name!r} ({error!s:.200})") from None
    return device


def check_output_directory(settings: TrainSettings) -> None:
    """Raise IndexExistsError unless `settings.out` is absent, empty or a model to overwrite."""
    if (out := settings.out.resolve()).exists() and not (out.is_dir() and not any(out.iterdir())):
        config = out / "config.json"
        if not config.is_file() or b"spann_encoder" not in config.read_bytes():
            raise IndexExistsError(f"{out} exists and is not a trained model")
        if not settings.overwrite:
            raise IndexExistsError(f"{out} contains a model; pass overwrite to replace it")


class Trainer[S: TrainSettings]:
    """Runs training stages with checkpoints, and publishes the model directory.

    Each step is seeded from its index, so a resumed run has the result of an uninterrupted one.
    `inputs` is a JSON value that identifies the training data. A checkpoint is ignored if it was
    saved with other `inputs` or `settings`.
    """

    def __init__(self, settings: S, inputs: Any) -> None:
        self._output_directory = out = settings.out.resolve()
        check_output_directory(settings)
        self.settings, self.device = settings, choose_device(settings.device)
        self._work_directory = out.with_name(f".{out.name}.training")
        with translate_write_errors(out.parent):
            self._work_directory.mkdir(parents=True, exist_ok=True)
        self._lock, self._run_count = DirectoryLock(self._work_directory), 0
        self.stage_progress = 0.0
        """The completed fraction of the current stage, for a loss that has its own schedule."""
        hyperparameters = settings.model_dump_json(exclude={"out", "device", "overwrite"})
        self._digest = hashlib.sha256(json.dumps([hyperparameters, inputs]).encode()).hexdigest()
        torch.manual_seed(settings.seed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not any(self._work_directory.glob("checkpoint-*")):
            shutil.rmtree(self._work_directory, ignore_errors=True)
        self._lock.release()

    def run(self, model: nn.Module, stages: Sequence[Stage]) -> None:
        """Train `model`. Each call has its own checkpoint, kept until the model is published."""
        self._run_count += 1
        self._checkpoint_path = self._work_directory / f"checkpoint-{self._run_count}"
        prefixes = tuple(prefix for stage in stages for prefix in stage.learning_rates)
        trainable: Tensors = {k: v for k, v in model.named_parameters() if k.startswith(prefixes)}
        checkpoint, (saved_stage, saved_step) = self._load_checkpoint()
        model.load_state_dict({k: v for k, v in checkpoint.items() if "/" not in k}, strict=False)
        model.train()
        for index, stage in enumerate(stages):
            if index >= saved_stage and stage.steps:
                first_step, state = (saved_step, checkpoint) if index == saved_stage else (0, {})
                self._run_stage(model, trainable, stage, (index, first_step), state)
        model.eval().requires_grad_(False)

    def _run_stage(
        self, model: nn.Module, trainable: Tensors, stage: Stage, start: Position, state: Tensors
    ) -> None:
        """Run `stage` from `start`, with the optimizer state in the checkpoint `state`."""
        stage_index, first_step = start
        rates: dict[str, float] = {}
        for prefix, rate in stage.learning_rates.items():
            rates |= {name: rate for name in trainable if name.startswith(prefix)}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in rates)
        optimizer = torch.optim.Adam([{"params": [trainable[name]]} for name in rates], fused=True)
        for key, values in state.items():
            name, _, state_key = key.partition("/")
            if state_key:
                optimizer.state[trainable[name]][state_key] = values.to(self.device)
        warmup_steps = max(_WARMUP_FRACTION * stage.steps, 1)
        losses: deque[float] = deque(maxlen=_LOSS_WINDOW)
        last_save = time.monotonic()
        with open_progress_bar(stage.name, stage.steps) as bar:
            bar.update(first_step)
            for step in range(first_step, stage.steps):
                decay = (stage.steps - step) / max(stage.steps - warmup_steps, 1)
                for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
                    group["lr"] = min((step + 1) / warmup_steps, decay, 1) * rate
                rng = np.random.default_rng([self.settings.seed, stage_index, step])
                torch.manual_seed(rng.integers(2**62))
                self.stage_progress = step / stage.steps
                optimizer.zero_grad()
                (loss := stage.compute_loss(rng)).backward()
                norm = nn.utils.clip_grad_norm_([trainable[k] for k in rates], _MAX_GRADIENT_NORM)
                if not norm.isfinite():
                    raise InvalidInputError(f"training diverged at step {step} of {stage.name}")
                optimizer.step()
                losses.append(loss.item())
                bar.set_postfix_str(f"loss {np.mean(losses):.3f}", refresh=False)
                bar.update()
                if time.monotonic() - last_save >= CHECKPOINT_SECONDS or step + 1 == stage.steps:
                    self._save_checkpoint(model, trainable, optimizer, (stage_index, step + 1))
                    last_save = time.monotonic()

    def _save_checkpoint(
        self, model: nn.Module, trainable: Tensors, optimizer: Any, position: Position
    ) -> None:
        tensors = {name: parameter.detach() for name, parameter in trainable.items()}
        tensors |= model.named_buffers()  # such as the running means of a batch norm
        for name, parameter in trainable.items():
            tensors |= {f"{name}/{k}": v for k, v in optimizer.state.get(parameter, {}).items()}
        path = self._checkpoint_path
        with translate_write_errors(self._work_directory), write_atomically(path) as file:
            file.write(save(tensors, {"stamp": self._digest, "place": json.dumps(position)}))

    def _load_checkpoint(self) -> tuple[Tensors, Position]:
        """Return the saved tensors and position. They are empty and zero if no checkpoint fits."""
        try:
            with safe_open(self._checkpoint_path, "pt") as file:
                metadata = file.metadata()
        except FileNotFoundError, SafetensorError:
            metadata = {}
        if metadata.get("stamp") != self._digest:
            return {}, (0, 0)
        return load_file(self._checkpoint_path), json.loads(metadata["place"])

    def publish(
        self, model: nn.Module, config: dict[str, Any], extra_files: dict[str, str], report: Any
    ) -> None:
        """Write the model directory atomically. `config["spann_encoder"]` names the encoder."""
        staging, previous = self._work_directory / "model", self._work_directory / "old"
        with translate_write_errors(self._work_directory):
            for directory in (staging, previous):
                shutil.rmtree(directory, ignore_errors=True)
            staging.mkdir()
            weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
            contents = {
                "model.safetensors": save(weights),
                "config.json": json.dumps(config, indent=1).encode(),
                "report.txt": str(report).encode(),
                **{name: text.encode() for name, text in extra_files.items()},
            }
            for name, content in contents.items():
                with write_atomically(staging / name) as file:
                    file.write(content)
            if self._output_directory.exists():
                self._output_directory.rename(previous)
            staging.rename(self._output_directory)
            shutil.rmtree(self._work_directory)


def open_trained_model(
    name: str, model: str | None, revision: str | None, settings: dict[str, Any]
) -> tuple[ModelFiles, dict[str, Any]]:
    """Return the files and config of `model`, which must be trained for the encoder `name`."""
    files = ModelFiles(model, revision) if model else None
    if not files or (config := files.read_json("config.json")).get("spann_encoder") != name:
        raise InvalidInputError(
            f"expected a directory written by spann train {name}, received {model or 'none'}"
        )
    Settings.parse(**settings)  # a trained model has no settings, so this rejects any by name
    return files, config


def load_weights[Model: nn.Module](model: Model, weights: dict[str, np.ndarray]) -> Model:
    """Load `weights` into `model`, and return it on the default device, frozen for inference."""
    try:
        model.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})
    except RuntimeError as error:
        raise InvalidInputError(f"the weights do not match the model: {error!s:.200}") from None
    return model.to(choose_device()).eval().requires_grad_(False)

"""Read a model's files from a local directory, or from one commit on the Hugging Face hub."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from tqdm import tqdm

from ..errors import InvalidInputError, UnsupportedError
from .features import Feature, FeatureSet, FeatureSettings

_HASHED_SUFFIXES = (".json", ".safetensors", ".onnx", ".onnx_data")


class _DisabledProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


class ModelFiles:
    """A model's files. A directory's revision is their hash, so a modified model is detected.

    `revision` is None unless an index recorded it. `settings` are the encoder's.
    """

    def __init__(
        self, model: str, revision: str | None, settings: Mapping[str, Any] | None = None
    ) -> None:
        self._is_offline = False
        self._directory = _resolve_directory(model, is_from_index=revision is not None)
        if self._directory:
            self.model = str(self._directory)
            if revision is not None and revision != self.revision:
                raise InvalidInputError(
                    f"the model in {self.model} has changed since the index was built with it; "
                    "restore the original model, or rebuild the index"
                )
        else:
            import huggingface_hub as hub
            from huggingface_hub import constants, errors

            constants.HF_HUB_DISABLE_TELEMETRY = True  # in case it was imported before SPANN
            # If the commit and its tree are in the cache, neither call uses the network.
            with _translate_hub_errors(model):
                no_progress = cast(Any, _DisabledProgressBar)
                snapshot = hub.snapshot_download(
                    model, revision=revision, allow_patterns="config.json", tqdm_class=no_progress
                )
                self.model, self._snapshot = model, Path(snapshot)
            try:
                tree = hub.get_cached_repo_tree(model, revision=self.revision)
                self._file_names = {file.path for file in tree}
            except errors.CachedRepoTreeNotFoundError:
                # The hub is unreachable, and another library filled the cache one file at a time.
                snapshot_paths = self._snapshot.rglob("*")
                self._file_names = {
                    path.relative_to(snapshot).as_posix() for path in snapshot_paths
                }
                self._is_offline = True
        self.label = self.model + " in the offline cache" * self._is_offline
        features = FeatureSettings.parse(features=(settings or {}).get("features")).features
        self.features = FeatureSet(self.model, features if revision is None else features or [])

    @cached_property
    def revision(self) -> str:
        """The commit or the directory's hash. It is lazy, since hashing reads all the weights."""
        return _hash_directory(self._directory) if self._directory else self._snapshot.name

    def find_path(self, name: str) -> Path | None:
        """Return the local path of the file `name`, downloading it if needed. None if absent."""
        if self._directory:
            return path if (path := self._directory / name).is_file() else None
        from huggingface_hub import hf_hub_download

        if name not in self._file_names:
            return None
        with _translate_hub_errors(self.model):
            return Path(hf_hub_download(self.model, name, revision=self.revision))

    def resolve_modules_json(self) -> None:
        """Settle whether the model has a modules.json, which an offline cache may not show.

        The cache marks each file that a library found absent, unless it was filled from a mirror.
        With no marks, the file is taken to be absent, as in Sentence Transformers, and that is
        recorded. With marks for other files only, the library never looked for this one.
        """
        if self._directory:
            return
        if self._is_offline and "modules.json" not in self._file_names:
            marks = self._snapshot.parents[1] / ".no_exist" / self.revision
            is_marked = (marks / "modules.json").exists() or "no_modules" in self.features
            if not is_marked and (marks.exists() or not self.features.enable("no_modules")):
                raise InvalidInputError(
                    f"encoder: the modules.json of {self.model} is not in the cache, and the "
                    "Hugging Face hub is unreachable; load the model once with network access"
                )
        if "no_modules" in self.features:
            self._file_names.discard("modules.json")

    def get_path(self, name: str) -> Path:
        """Like `find_path`, but raise UnsupportedError if the file is absent."""
        if path := self.find_path(name):
            return path
        raise UnsupportedError(f"the model {self.label} has no {name}")

    def read_json(self, name: str) -> Any:
        """Parse the JSON file `name`. Return an empty dict if it is absent."""
        path = self.find_path(name)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise InvalidInputError(f"the {name} of {self.model} is corrupt: {error}") from None

    def read_optional_json(self, name: str, feature: Feature | None = None) -> Any:
        """Like `read_json`, for a file needed only by `feature` or to validate a new model.

        An index without `feature` does not read it. A new model loads offline without it.
        """
        if not self.features.is_new:
            return self.read_json(name) if feature and feature in self.features else {}
        try:
            return self.read_json(name)
        except InvalidInputError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return {}
            raise

    def read_weights(self, name: str = "model.safetensors") -> dict[str, np.ndarray]:
        """Read the tensors of the safetensors file `name`, as float32."""
        import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy)
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        try:
            tensors = load_file(self.get_path(name))
        except SafetensorError as error:
            raise InvalidInputError(f"the {name} of {self.model} is corrupt: {error}") from None
        return {key: tensor.astype(np.float32, copy=False) for key, tensor in tensors.items()}


@contextmanager
def _translate_hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's exceptions have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInputError(
            f"encoder: {model!r} is not an installed encoder or a directory, and the download "
            f"from the Hugging Face hub failed ({cause})"
        ) from error


def _resolve_directory(model: str, is_from_index: bool) -> Path | None:
    """Return the directory that `model` names, or None if it names a model on the hub.

    An index stores a directory as an absolute path, so any other name in an index is a hub name.
    """
    path = Path(model)
    if not path.is_absolute() and not model.startswith("."):
        return path.resolve() if not is_from_index and os.path.isdir(path) else None  # noqa: PTH112
    for candidate in (path, Path(os.environ.get("SPANN_MODELS", path.parent), path.name)):
        if os.path.isdir(candidate):  # noqa: PTH112  (accepts a name of any length)
            return candidate.resolve()
    raise InvalidInputError(
        f"no model directory at {model}; if it has moved, set SPANN_MODELS to its new parent"
    )


def _hash_directory(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted([*directory.glob("*.*"), *directory.glob("[!.]*/*.*")]):
        if path.suffix in _HASHED_SUFFIXES:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]

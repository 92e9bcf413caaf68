"""Read the rows and the settings of a format 1 index, whether or not it is sharded."""

import json
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from uuid import UUID
from zipfile import BadZipFile

import lmdb
import lmdb.verify
import numpy as np

from ..errors import DamagedIndexError, IndexLockedError, StorageError
from ..storage.locks import DirectoryLock
from ..storage.manifest import read_manifest
from .data_file import Batch, DataFile, strip_crc

_DECODING_ERRORS = (
    *(DamagedIndexError, FileNotFoundError, lmdb.Error, lmdb.verify.VerifyError),
    *(BadZipFile, EOFError, LookupError, NotImplementedError, ValueError, struct.error),
)
_CLUSTER_ADVICE = (
    "to migrate a cluster whose servers have their own disks, stop it, copy the router's and the "
    "servers' files into one directory, run `spann migrate` on that, and copy it to each machine"
)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _DECODING_ERRORS as error:
        raise DamagedIndexError(f"{path} is damaged: {error}; restore a backup") from None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


def _read_checksummed(path: Path) -> bytes | None:
    with translate_read_errors(path):
        return strip_crc(path.name.encode(), path.read_bytes()) if path.exists() else None


def _get_id_key(id_: int | str | UUID) -> int | str:
    """A UUID and its string are the same id."""
    return id_ if isinstance(id_, int) else str(id_)


class Format1Index:
    """An index that is open, and locked against writers, until `resources` is closed."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.path, self._resources = path, resources
        self._pending: Batch | None = None
        self._pending_keys: set[int | str] = set()
        self._exclude_writers(path)
        if not (manifest := read_manifest(path)).is_outdated:
            raise IndexLockedError(f"another process replaced {path} as it was opened; try again")
        if manifest.is_sharded:
            self._open_generation(path / manifest.data_file)
        else:
            self.files = [self._open_file(path / manifest.data_file)]
            with translate_read_errors(self.files[0].path):
                self.metadata: dict[str, Any] = self.files[0].meta["metadata"]
                self.tuning_queries = self.files[0].read_tuning_queries()
        metas = [file.meta for file in self.files]
        self.dtype, self.metric, self.dim = self.files[0].vector_format
        self.copies, shard_memory = metas[0]["copies"], metas[0]["serving_memory"]
        self.serving_memory = shard_memory and shard_memory * len(metas)
        # Creating a payload index is not atomic across shards.
        self.indexed_columns = list({name: 0 for meta in metas for name in meta["indexed_columns"]})
        self.is_shard = not manifest.is_sharded and "copied" in metas[0]["shapes"]

    def _exclude_writers(self, directory: Path) -> None:
        try:
            self._resources.enter_context(DirectoryLock(directory, shared=True))
        except IndexLockedError:
            raise IndexLockedError(
                f"{self.path} has format version 1, and another process is writing to {directory}; "
                "stop that process first"
            ) from None

    def _open_file(self, path: Path) -> DataFile:
        with translate_read_errors(path):
            file = self._resources.enter_context(closing(DataFile(path)))
            file.verify_counts()
        return file

    def _open_generation(self, generation: Path) -> None:
        with translate_read_errors(generation):
            # A reader may complete a pending write, for which it takes only this lock.
            self._resources.enter_context(DirectoryLock(generation, shared=True, wait=True))
            with (generation / "routing.npz").open("rb") as file, np.load(file) as arrays:
                shard_count = len(arrays[arrays.files[-1]])
            state = json.loads(strip_crc(b"state", (generation / "state").read_bytes()))
        self.metadata = state["metadata"]
        self.files = [self._open_shard(generation, number, state) for number in range(shard_count)]
        self.tuning_queries = None
        if content := _read_checksummed(generation / "tuning"):
            self.tuning_queries = np.frombuffer(content).reshape(-1, self.files[0].vector_format[2])
        if frame := _read_checksummed(generation / "pending"):
            self._parse_pending_write(frame)

    def _open_shard(self, generation: Path, number: int, state: dict[str, Any]) -> DataFile:
        directory = generation / f"shard-{number}"
        try:
            self._exclude_writers(directory)
            file = self._open_file(directory / read_manifest(directory).data_file)
        except FileNotFoundError:
            raise DamagedIndexError(f"{directory} is missing; {_CLUSTER_ADVICE}") from None
        owner, expected = file.meta["metadata"].get("owner"), f"{generation.name}/{state['owner']}"
        # The shards of a backup keep the owner that they had in another generation.
        if owner != expected and (state["is_claimed"] or str(owner).startswith(generation.name)):
            cause = f"{directory} and the router's files beside it are from different machines"
            raise DamagedIndexError(f"{cause}, and one is out of date; {_CLUSTER_ADVICE}")
        return file

    def _parse_pending_write(self, frame: bytes) -> None:
        """The ids after the last vector are those to delete."""
        end = 4 + int.from_bytes(frame[:4], "little")
        header = json.loads(frame[4:end])
        vectors = np.frombuffer(frame[end:], header["dtype"]).reshape(header["shape"])
        ids = [UUID(id_["uuid"]) if isinstance(id_, dict) else id_ for id_ in header["ids"]]
        self._pending_keys = set(map(_get_id_key, ids))
        if len(vectors):
            self._pending = Batch(ids[: len(vectors)], vectors, header["payloads"])

    def count_rows(self) -> int:
        if self._pending_keys:
            return sum(len(batch.ids) for batch in self.read_batches())
        with translate_read_errors(self.path):
            return sum(file.count_primary_rows() for file in self.files)

    def read_batches(self) -> Iterator[Batch]:
        """Yield each live row once, as it is after any pending write."""
        for file in self.files:
            with translate_read_errors(file.path):
                batches = map(self._drop_pending_ids, file.read_batches())
                yield from (batch for batch in batches if batch.ids)
        if self._pending:
            yield self._pending

    def _drop_pending_ids(self, batch: Batch) -> Batch:
        if not self._pending_keys:
            return batch
        ids, vectors, payloads = batch
        kept = [i for i, id_ in enumerate(ids) if _get_id_key(id_) not in self._pending_keys]
        return Batch([ids[i] for i in kept], vectors[kept], [payloads[i] for i in kept])

"""An index directory: track its current data file, and publish a new one atomically."""

import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .. import errors
from .errors import translate_write_errors
from .locks import DirectoryLock, get_file_id
from .manifest import Manifest, read_current_manifest, read_manifest, sync_path, write_manifest
from .store import ReadTransaction, Store
from .temporary import IN_USE_NAME, hold_directory, remove_abandoned, remove_abandoned_temporaries

_DATA_NAME_PATTERN = re.compile(r"data-[0-9a-f]+\.mdb(-lock)?|shards-[0-9a-f]{16}")
_STAGING_NAME = ".building"
RELOAD_INTERVAL_SECONDS = 0.01
"""How often readers check for a new data file. A writer waits this long after removing one."""


class IndexDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._store, self._next_check_time = self._open_store(), 0.0

    def _open_store(self) -> Store:
        manifest = read_current_manifest(self.path)
        if manifest.is_sharded:
            raise errors.IndexClosedError(f"{self.path} was replaced by a sharded index; reopen it")
        path = self.path / manifest.data_file
        try:
            return Store.open(path)
        except OSError as error:
            if read_manifest(self.path).data_file != path.name:  # replaced concurrently
                return self._open_store()
            if isinstance(error, errors.SpannError):
                raise
            is_missing = isinstance(error, FileNotFoundError)
            error_type = errors.DamagedIndexError if is_missing else errors.StorageError
            raise error_type(f"cannot read {path}: {error.strerror}") from error

    def get_store(self) -> Store:
        """Return the store of the current data file.

        A replaced data file is removed, so a stat call detects that without reading the manifest.
        """
        if (now := time.monotonic()) > self._next_check_time:
            if get_file_id(self.path / self._store.path.name) != self._store.file_id:
                with suppress(errors.IndexNotFoundError):  # a moved directory keeps its open store
                    self._store = self._open_store()
            self._next_check_time = now + RELOAD_INTERVAL_SECONDS
        return self._store

    def begin_read(self) -> ReadTransaction:
        return ReadTransaction(self.get_store())

    def recover(self) -> None:
        """Complete or roll back an interrupted data file replacement. Only the writer calls it."""
        with translate_write_errors(self.path):
            shutil.rmtree(self.path / _STAGING_NAME, ignore_errors=True)
            sync_path(self.path)
            _remove_unused_files(self.path)
        self._store = self._open_store()


def _remove_path(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def clear_directory(directory: Path) -> None:
    for path in directory.iterdir():
        if path.name != IN_USE_NAME:
            _remove_path(path)


def _list_data_files(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*-*") if _DATA_NAME_PATTERN.fullmatch(path.name)]


def _remove_unused_files(directory: Path) -> None:
    current = read_manifest(directory).data_file
    for path in _list_data_files(directory):
        if not path.name.startswith(current):
            _remove_path(path)
            time.sleep(RELOAD_INTERVAL_SECONDS)


def _get_sibling_staging(directory: Path) -> Path:
    return directory.parent / f".{directory.name}{_STAGING_NAME}"


def _is_resumable(staging: Path) -> bool:
    """Only a build that may be resumed has a lock file that is not empty. `optimize` may not."""
    with suppress(OSError):
        return (staging / IN_USE_NAME).stat().st_size > 0 and any(staging.rglob("*.npz"))
    return False


def remove_abandoned_files(directory: Path) -> None:
    """Remove what killed processes left directly in `directory`, except resumable builds.

    `directory` is an index, a shard, or the parent of indexes.
    """
    remove_abandoned_temporaries(directory)
    if (directory / _STAGING_NAME).exists():  # A data file's replacement may be incomplete.
        with suppress(OSError, errors.SpannError), DirectoryLock(directory):
            if (directory / read_manifest(directory).data_file).exists():
                _remove_unused_files(directory)
    stagings = [directory / _STAGING_NAME, *directory.glob(f".*{_STAGING_NAME}")]
    remove_abandoned(p for p in stagings if (p / IN_USE_NAME).exists() and not _is_resumable(p))


def discard_interrupted_build(directory: Path) -> None:
    """Remove the files of a build of a new index at `directory`, unless it is still running."""
    remove_abandoned([_get_sibling_staging(directory)])


def check_target(directory: Path, overwrite: bool) -> None:
    """Raise IndexExistsError unless `directory` is absent, empty or an index to `overwrite`."""
    is_empty = directory.is_dir() and set(directory.iterdir()) <= {directory / _STAGING_NAME}
    if is_empty or not directory.exists():
        return
    if not _list_data_files(directory):
        raise errors.IndexExistsError(f"{directory} exists and is not an index; use another path")
    if not overwrite:
        message = f"{directory} already holds an index; pass overwrite to replace it"
        raise errors.IndexExistsError(message)


@contextmanager
def stage_index(
    directory: Path, overwrite: bool, is_writer: bool = False, resume: bool = False
) -> Iterator[Path]:
    """Yield a staging path for a new data file or directory of shards, and publish it on success.

    `is_writer` means that the caller already holds the lock on `directory`. With `resumes`,
    checkpoints next to the staging path survive a failure.
    """
    directory = directory.resolve()
    with translate_write_errors(directory), ExitStack() as cleanup:
        check_target(directory, overwrite)
        # An existing directory may be a mount point or a working directory, so never replace it.
        in_place = directory.exists()
        if in_place and not is_writer:
            cleanup.enter_context(DirectoryLock(directory))
        staging = directory / _STAGING_NAME if in_place else _get_sibling_staging(directory)
        staging.parent.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(hold_directory(staging))
        # Other machines may be building the other shards, on a file system without shared locks.
        if not in_place and not any(path.name.endswith(_STAGING_NAME) for path in staging.parents):
            remove_abandoned_files(directory.parent)
        cleanup.enter_context(DirectoryLock(staging))
        try:
            if not resume:
                clear_directory(staging)
            # Unlike a write, this needs no free space, so a full disk cannot discard checkpoints.
            os.truncate(staging / IN_USE_NAME, int(resume))
            with translate_write_errors(directory):  # check free space before staging is removed
                yield staging / "data"
                _publish_index(staging, directory, in_place)
        except BaseException:
            if _is_resumable(staging):
                message = "The build's work is kept in %s. Run it again to resume, or delete that."
                logging.getLogger("spann").warning(message, staging)
            else:
                shutil.rmtree(staging, ignore_errors=True)
            raise
        shutil.rmtree(staging, ignore_errors=True)


def _publish_index(staging: Path, directory: Path, in_place: bool) -> None:
    data, token = staging / "data", secrets.token_hex(8)
    manifest = Manifest(data_file=f"shards-{token}" if data.is_dir() else f"data-{token}.mdb")
    sync_path(data)
    Path(f"{data}-lock").unlink(missing_ok=True)
    data.replace((directory if in_place else staging) / manifest.data_file)
    if in_place:
        sync_path(directory)
        write_manifest(directory, manifest)
        _remove_unused_files(directory)
    else:
        write_manifest(staging, manifest)
        check_target(directory, overwrite=False)
        staging.replace(directory)
        (directory / IN_USE_NAME).unlink(missing_ok=True)
        sync_path(directory.parent)

"""Temporary directories that are removed even if the process that uses them is killed.

A process holds a shared lock on a file in each directory that it uses. A directory whose lock is
free is abandoned. The lock is on a regular file because NFS shares only those between machines.
"""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .locks import get_file_id

IN_USE_NAME = ".in-use"
_PREFIX = ".spann-temporary-"


def _make_unique_path(parent: Path) -> Path:
    return parent / f"{_PREFIX}{secrets.token_hex(8)}"


def _open_lock_file(path: Path) -> BinaryIO:
    """Follow no symbolic link, because other users can create directories in TMPDIR."""
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b")


@contextmanager
def hold_directory(directory: Path, mode: int = 0o777) -> Iterator[None]:
    """Create `directory` if it is absent, and protect it from `remove_abandoned`."""
    lock_path = directory / IN_USE_NAME
    while True:  # Another process may remove the directory before it is locked.
        directory.mkdir(mode, exist_ok=True)
        try:
            file = _open_lock_file(lock_path)
        except FileNotFoundError:
            continue
        with file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if get_file_id(lock_path) == get_file_id(file.fileno()):
                yield
                return


def remove_abandoned(directories: Iterable[Path]) -> None:
    """Remove the `directories` that no process holds, except those that cannot be written."""
    for directory in [path for path in directories if not path.is_symlink()]:
        lock_path, removed_path = directory / IN_USE_NAME, _make_unique_path(directory.parent)
        with suppress(OSError), _open_lock_file(lock_path) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if get_file_id(lock_path) == get_file_id(file.fileno()):
                directory.rename(removed_path)  # atomic, since its name may be reused at once
        shutil.rmtree(removed_path, ignore_errors=True)


def remove_abandoned_temporaries(parent: Path) -> None:
    """Remove the directories that `make_temporary_directory` left in `parent` when killed."""
    remove_abandoned(parent.glob(f"{_PREFIX}*"))


@contextmanager
def make_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a hidden, private, empty directory under `parent`, by default under TMPDIR."""
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned_temporaries(parent)
    directory = _make_unique_path(parent)
    try:
        with hold_directory(directory, 0o700):
            (content := directory / "content").mkdir()
            yield content
    finally:
        shutil.rmtree(directory, ignore_errors=True)

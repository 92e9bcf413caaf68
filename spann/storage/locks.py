"""The lock that gives an index one writer. The system releases it if the process dies."""

import fcntl
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Protocol

from .. import errors
from .errors import translate_write_errors


def get_file_id(file: Path | int) -> tuple[int, int] | None:
    """Return the device and inode of a path or descriptor, or None if it does not exist."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    return status.st_dev, status.st_ino


class DirectoryLock(AbstractContextManager):
    def __init__(self, directory: Path, shared: bool = False, wait: bool = False) -> None:
        """A shared lock is for a reader that cannot register with LMDB, and so excludes writers."""
        descriptor = os.open(directory, os.O_RDONLY)
        self.file_id = get_file_id(descriptor)
        self.release = weakref.finalize(self, os.close, descriptor)
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            advice = "a concurrent reader needs write access to its LMDB lock file"
            raise errors.IndexLockedError(
                f"another writer has {directory}; {advice if shared else 'close that writer first'}"
            ) from None
        _locks.add(self)

    def __exit__(self, *_: object) -> None:
        self.release()


class WriterLock:
    """The exclusive lock of an index's one writer, whether or not the index is sharded."""

    def __init__(self, directory: Path) -> None:
        with translate_write_errors(directory):
            self._lock = DirectoryLock(directory)
        self._directory, self._pid, self.release = directory, os.getpid(), self._lock.release

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that took the lock."""
        return os.getpid() != self._pid

    def check_held(self) -> None:
        """Call this before waiting for other writes, and again before writing."""
        directory = self._directory
        if self.is_inherited:
            raise errors.ReadOnlyError(f"a forked process must reopen {directory} to write")
        if not self.release.alive:
            raise errors.IndexClosedError(f"the index at {directory} is closed")
        if get_file_id(directory) != self._lock.file_id:
            raise errors.IndexNotFoundError(f"{directory} was moved or removed; reopen it")


class _Writer(Protocol):
    def settle(self, is_closing: bool) -> None: ...
    def close(self) -> None: ...


class LazyWriter[Writer: _Writer]:
    """A handle's writer, which is created at its first write and holds the `WriterLock`."""

    def __init__(self, path: Path, is_writable: bool) -> None:
        self._path, self._is_writable, self._mutex = path, is_writable, threading.Lock()
        self.current: Writer | None = None

    def acquire(self, create_writer: Callable[[], Writer]) -> Writer:
        if not self._is_writable:
            raise errors.ReadOnlyError(f"{self._path} is open for reading; pass writable=True")
        with self._mutex:
            self.current = self.current or create_writer()
            return self.current

    def stop(self) -> None:
        """Close the writer. The next `acquire` waits, so that it does not find the lock held."""
        with self._mutex:
            writer, self.current = self.current, None
            if writer:
                writer.close()

    def close(self, settle: bool) -> None:
        with self._mutex:
            writer, self.current = self.current, None
        if writer:
            with closing(writer), suppress(errors.SpannError):  # writes are already durable
                if settle:
                    writer.settle(is_closing=True)


_locks: weakref.WeakSet[DirectoryLock] = weakref.WeakSet()


def _release_inherited_locks() -> None:
    """A child's copy of the descriptor would keep the lock after the parent released it."""
    for lock in list(_locks):
        lock.release()


os.register_at_fork(after_in_child=_release_inherited_locks)

"""One LMDB file. LMDB allocates and commits values; queries read large ones by file offset."""

import ctypes
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import lmdb
import lmdb.verify
import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import DamagedIndexError, StorageError, UnsupportedError
from .environment import (
    Environment,
    choose_headroom,
    choose_map_bytes,
    open_environment,
    reserve_descriptors,
)
from .locks import DirectoryLock
from .pages import PAGE_HEADER_BYTES, PageFile

CRC_BYTES = 4
CHUNK_BYTES = (16384 - PAGE_HEADER_BYTES - CRC_BYTES) // 8 * 8
"""The size of an array chunk: with its page header and checksum, it fits in 16 KiB."""

# The first byte of each key. Id keys sort last, so that a build can append them.
ANCHOR, ARRAY, COLUMN, METADATA, JOURNAL, LIST, ROWS = b"@", b"A", b"C", b"F", b"J", b"L", b"R"
DOCUMENTS, TUNING, INTEGER_ID, STRING_ID = b"D", b"T", b"i", b"s"

_DRAIN_TIMEOUT_SECONDS = 5

_libc = ctypes.CDLL(None)


def make_key(prefix: bytes, number: int) -> bytes:
    return prefix + int(number).to_bytes(8, "big")


def append_checksum(key: bytes, value: Any) -> bytes:
    return b"".join([value, crc32(value, crc32(key)).to_bytes(CRC_BYTES, "little")])


def strip_checksum(key: bytes, checksummed: Any) -> memoryview:
    """Verify the trailing CRC-32 of a value that is stored under `key`, and return the rest."""
    stored = memoryview(checksummed or b"")
    value, checksum = stored[:-CRC_BYTES], int.from_bytes(stored[-CRC_BYTES:], "little")
    if not stored or crc32(value, crc32(key)) != checksum:
        raise DamagedIndexError(f"the value of key {key!r} is missing or fails its checksum")
    return value


def read_ahead(address: int, size: int) -> None:
    start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    _libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_WILLNEED)


class Database:
    """An LMDB environment, which closes when garbage collected. Open each file once per process."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self.path = path
        self.open_transactions: set[object] = set()  # the open read transactions
        self.is_invalid_after_fork = False
        self.is_resizing, self._resize_lock = False, threading.Lock()
        self._env: Any = None
        self._owner_pid = self._retry_headroom = 0
        self.min_headroom = 0
        """The bytes to map beyond the file, for a writer whose transactions cannot be retried."""
        reserve_descriptors(len(_databases) + 1)
        access = os.O_RDWR if create or os.access(path, os.W_OK) else os.O_RDONLY
        self.file = PageFile(path, access | os.O_CREAT * create)
        # LMDB would initialize a file without its two meta pages as a new database.
        if not create and (size := self.file.get_size()) < 2 * mmap.PAGESIZE:
            raise DamagedIndexError(f"the file is truncated to {size:,} bytes")
        self._open_env()
        self.page_bytes: int = self.env.lmdb_env.stat()["psize"]
        # Reading past the end of the file raises SIGBUS. Trailing free pages may be absent.
        used, size = self.get_used_bytes(), self.file.get_size()
        if used > size and not self._has_valid_structure():
            raise DamagedIndexError(f"the file is truncated to {size:,} of {used:,} bytes")
        _databases.add(self)

    @property
    def env(self) -> Environment:
        if self._owner_pid != _current_pid:
            self._open_env()
        return self._env

    def _open_env(self) -> None:
        if self.is_invalid_after_fork:
            cause = f"this process was forked during a call or an export on {self.path.parent}"
            raise UnsupportedError(f"{cause}; fork earlier, or start processes with spawn")
        if self._env is not None:
            self._env.lmdb_env.close()  # inherited from the parent; LMDB forbids its use now
        if size := self.file.get_size():
            self.file.read_meta_pages()  # LMDB would trust them
        lock_file, directory = Path(f"{self.path}-lock"), self.path.parent
        can_lock = os.access(lock_file if lock_file.exists() else directory, os.W_OK)
        if not can_lock:
            self._shared_lock = DirectoryLock(directory, shared=True)  # excludes writers
        map_bytes = choose_map_bytes(self.path, size, self._get_headroom())
        self._env, self._owner_pid = open_environment(self.path, map_bytes, can_lock), _current_pid

    def close(self) -> None:
        """Close the environment, so that a built file can be reopened under its final name."""
        self.env.lmdb_env.close()
        self.file.close()
        _databases.discard(self)

    def _get_headroom(self) -> int:
        file_count = len(_databases) + (self not in _databases)
        return max(choose_headroom(file_count), self.min_headroom, self._retry_headroom)

    def request_larger_map(self) -> None:
        """Make the next `prepare_write` enlarge the map, because a write has filled it."""
        self._retry_headroom = 4 * max(
            self.env.map_bytes - self.get_used_bytes(), self._get_headroom()
        )

    def prepare_write(self) -> None:
        """Clean up after crashed processes, and enlarge the map if half of its headroom is used."""
        lmdb_env = self.env.lmdb_env
        lmdb_env.reader_check()  # a crashed reader's transaction would block page reuse
        free_bytes = self.env.map_bytes - self.get_used_bytes()
        if self._retry_headroom or free_bytes < 0:
            try:
                self.grow_map(self.env)
            finally:
                self._retry_headroom = 0
        elif free_bytes < self._get_headroom() // 2:
            with suppress(StorageError):  # the write may fit anyway
                self.grow_map(self.env, timeout=0)
        # If a writer died at the end of a commit, readers see it only after a write has begun.
        lmdb_env.begin(write=True).abort()

    def grow_map(self, env: Environment, timeout: float = _DRAIN_TIMEOUT_SECONDS) -> None:
        """Replace `env` with a larger map, once this process has no transaction on it."""
        with self._resize_lock:
            if env is not self._env:
                return
            self.file.read_meta_pages()
            used_bytes, headroom = self.get_used_bytes(), self._get_headroom()
            map_bytes = choose_map_bytes(self.path, used_bytes, headroom, env.map_bytes)
            try:
                self.is_resizing = True
                if not _wait_until(lambda: not self.open_transactions, timeout):
                    raise StorageError(
                        f"{self.path} outgrew its memory map of {env.map_bytes:,} bytes, which "
                        "cannot be resized during an export or backup; retry after that"
                    )
                env.lmdb_env.set_mapsize(map_bytes)
                self._env = Environment(env.lmdb_env, map_bytes)
            finally:
                self.is_resizing = False

    def wait_for_resize(self, txn: object) -> None:
        """Keep `txn`, which has not begun yet, out of `open_transactions` during a resize."""
        while self.is_resizing:
            self.open_transactions.discard(txn)
            with self._resize_lock:
                self.open_transactions.add(txn)

    def reset_after_fork(self) -> None:
        self.is_invalid_after_fork |= bool(self.open_transactions)
        self.open_transactions.clear()
        self.is_resizing, self._resize_lock = False, threading.Lock()

    def get_used_bytes(self) -> int:
        return (self.env.lmdb_env.info()["last_pgno"] + 1) * self.page_bytes

    def get_allocated_bytes(self) -> int:
        """Return the size of the leaf and overflow pages, which excludes free pages."""
        stats = self.env.lmdb_env.stat()
        return (stats["leaf_pages"] + stats["overflow_pages"]) * self.page_bytes

    def _has_valid_structure(self) -> bool:
        try:
            return not lmdb.verify.verify(str(self.path), subdir=False)
        except lmdb.verify.VerifyError:
            return False

    def pad_fixed_value(self, value: np.ndarray) -> Any:
        """Only a value in overflow pages keeps its offset, so pad `value` to at least one page."""
        padding = self.page_bytes - PAGE_HEADER_BYTES - len(value)
        return value.tobytes() + bytes(padding) if padding > 0 else value.data

    def locate_value(self, key: bytes, value: Any) -> tuple[int, int]:
        """Return a fixed value's address and file offset, from its first page's page number."""
        if value is None or len(value) < self.page_bytes - PAGE_HEADER_BYTES:
            raise DamagedIndexError(f"the value of key {key!r} is missing or truncated")
        address = np.frombuffer(value, np.uint8).ctypes.data
        page = ctypes.c_uint64.from_address(address - PAGE_HEADER_BYTES).value
        return address, page * self.page_bytes + PAGE_HEADER_BYTES

    def find_map_address(self, anchor: Any) -> int:
        """Return the address of the file's first byte, given the anchor in a read transaction."""
        address, offset = self.locate_value(ANCHOR, anchor)
        if int.from_bytes(anchor[:8], "little") != offset:
            raise DamagedIndexError(f"the anchor's page number gives a wrong offset, {offset}")
        return address - offset

    def drop_mapped_pages(self, map_address: int) -> None:
        """Remove the mapped pages from this process's resident set."""
        size = ctypes.c_size_t(min(self.get_used_bytes(), self.env.map_bytes))
        _libc.madvise(ctypes.c_void_p(map_address), size, mmap.MADV_DONTNEED)


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_current_pid = os.getpid()


def _wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(1e-4)
    return is_met


def _wait_for_transactions() -> None:
    """Wait before a fork: closing the child's environment would end the parent's transactions."""
    _wait_until(lambda: not any(db.open_transactions for db in _databases), _DRAIN_TIMEOUT_SECONDS)


def _reset_after_fork() -> None:
    global _current_pid
    _current_pid = os.getpid()
    for database in _databases:
        database.reset_after_fork()


os.register_at_fork(before=_wait_for_transactions, after_in_child=_reset_after_fork)

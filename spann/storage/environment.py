"""Open an LMDB environment, and size its memory map."""

import mmap
import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

import lmdb

from ..errors import IndexLockedError, StorageError
from ..system import get_memory_limit
from .errors import translate_write_errors

_DESCRIPTORS_PER_FILE = 6
_MAX_READERS = 2048
_LOCK_FILE_BYTES = 128 + 64 * _MAX_READERS

_MAX_MAP_BYTES = 1 << 40
_ADDRESS_SPACE_BYTES = 1 << 47
_MIN_HEADROOM_BYTES, _MAX_HEADROOM_BYTES = 128 << 20, 64 << 30


class Environment:
    """One memory map of a file. A fork or a resize replaces it, and so invalidates its address."""

    __slots__ = ("lmdb_env", "map_address", "map_bytes")

    def __init__(self, lmdb_env: Any, map_bytes: int) -> None:
        self.lmdb_env, self.map_bytes = lmdb_env, map_bytes
        self.map_address = 0  # until the anchor is read


def reserve_descriptors(file_count: int) -> None:
    """Raise the soft limit on descriptors, often 1,024, if `file_count` files may take half."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft_limit < 2 * _DESCRIPTORS_PER_FILE * file_count:
        with suppress(ValueError, OSError):  # macOS has a lower maximum than its hard limit
            new_limit = 2 * soft_limit if hard_limit < 0 else min(2 * soft_limit, hard_limit)
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def choose_headroom(file_count: int) -> int:
    """Return the bytes to map beyond the end of a file, in a process with `file_count` files."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    limit = limit if 0 < limit < _ADDRESS_SPACE_BYTES else _ADDRESS_SPACE_BYTES
    share = limit // (4 * file_count * (file_count + 1))  # the sum over all files is limit / 4
    return min(max(share, limit >> 14, _MIN_HEADROOM_BYTES), _MAX_HEADROOM_BYTES)


def choose_map_bytes(path: Path, used_bytes: int, headroom: int, mapped_bytes: int = 0) -> int:
    """Return a map size above `mapped_bytes` that fits the address space, or raise StorageError.

    The size is probed, because LMDB closes an environment whose resize fails.
    """
    map_bytes = min(used_bytes + headroom, _MAX_MAP_BYTES) & -mmap.ALLOCATIONGRANULARITY
    if map_bytes <= mapped_bytes:
        raise StorageError(f"{path} has reached the size limit of 1 TiB; use more shards")
    try:
        mmap.mmap(-1, map_bytes - mapped_bytes, mmap.MAP_PRIVATE, prot=0).close()
    except OSError as error:
        raise StorageError(
            f"cannot map {map_bytes:,} bytes of {path}: {error.strerror}; "
            "raise the address space limit (ulimit -v)"
        ) from None
    return map_bytes


def open_environment(path: Path, map_bytes: int, can_lock: bool) -> Environment:
    if can_lock:
        _allocate_lock_file(Path(f"{path}-lock"))
    try:
        lmdb_env = lmdb.open(
            str(path),
            subdir=False,
            lib_version=0,
            map_size=map_bytes,
            mode=0o777,
            max_readers=_MAX_READERS,
            lock=can_lock,
            readonly=not can_lock or not os.access(path, os.W_OK),
            readahead=0 < path.stat().st_size < get_memory_limit() // 2,
        )
    except lmdb.LockError:  # LMDB identifies a reader by a lock on the byte at its process id
        raise IndexLockedError(
            f"{path.parent} is open in another container by a process with the same PID, "
            f"{os.getpid()}; share one PID namespace (docker run --pid=container:NAME, or "
            "shareProcessNamespace in Kubernetes), or give each container its own copy"
        ) from None
    return Environment(lmdb_env, map_bytes)


def _allocate_lock_file(path: Path) -> None:
    """LMDB maps a sparse file, and on a full disk its first store to a hole raises SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        with translate_write_errors(path.parent):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                os.posix_fallocate(descriptor, 0, _LOCK_FILE_BYTES)
            finally:
                os.close(descriptor)

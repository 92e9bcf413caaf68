"""The memory of the arrays that an open index keeps in RAM.

The arrays of a committed version are immutable and contiguous. So that the next version costs only
its changes, it takes over the buffer of an earlier version that nothing refers to any more, and
copies into it the chunks that have changed since.
"""

import contextlib
import math
import mmap
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ..kernels.memory import CACHE_LINE
from .database import CHUNK_BYTES

HUGE_PAGE = 2 << 20
_MIN_MMAP_BYTES = 64 << 10
_MADV_WIPEONFORK = 18
_MAX_SPARES = 2  # a search may still be using the more recent one


def allocate_bytes(size: int, reserve: int = 0, wipe_on_fork: bool = False) -> np.ndarray:
    """Return `size + reserve` zero bytes. The first `size` are in huge pages if that is allowed."""
    if size + reserve < _MIN_MMAP_BYTES:
        array = np.zeros(size + reserve + CACHE_LINE, np.uint8)
        return array[-array.ctypes.data % CACHE_LINE :][: size + reserve]
    memory = mmap.mmap(-1, size + reserve + HUGE_PAGE, mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, np.uint8)
    start = -array.ctypes.data % HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE") and size >= HUGE_PAGE:
        with contextlib.suppress(OSError):  # madvise is a hint, and some kernels reject it
            memory.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
            if wipe_on_fork:
                memory.madvise(_MADV_WIPEONFORK)
    return array[start : start + size + reserve]


class _Buffer:
    """Memory that outlives its arrays. All of those are views of one root, whose base it is."""

    def __init__(self, size: int, reserve: int) -> None:
        self.memory = allocate_bytes(size, reserve + CACHE_LINE)
        self.__array_interface__ = self.memory.__array_interface__
        self._root: weakref.ref[np.ndarray] | None = None
        self.spares: list[_Buffer] = []  # the buffers of earlier versions, most recent first
        self.stale_chunks: set[int] = set()  # of a spare: those that later versions have changed

    def get_root(self) -> np.ndarray | None:
        """Return None if no array refers to this buffer."""
        return self._root() if self._root else None

    def create_array(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        if (root := self.get_root()) is None:
            self._root = weakref.ref(root := np.asarray(self))
        return root[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def _get_buffer(array: Any) -> _Buffer:
    return array.base.base


def view_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def get_item_bytes(array: np.ndarray) -> int:
    """Return the size of `array[0]`."""
    return array.itemsize * math.prod(array.shape[1:])


def allocate_array(dtype: np.dtype, shape: tuple[int, ...], growth: float = 1 / 8) -> np.ndarray:
    """Return a zeroed array, with address space to grow by the fraction `growth`."""
    size = math.prod(shape) * dtype.itemsize
    return _Buffer(size, int(growth * size)).create_array(dtype, shape)


def copy_array(array: np.ndarray, length: int, growth: float = 1 / 8) -> np.ndarray:
    """Return a copy of `array` in a new buffer, truncated or zero-padded to `length` rows."""
    copy = allocate_array(array.dtype, (length, *array.shape[1:]), growth)
    copy[: len(array)] = array[:length]
    return copy


def extend_array(array: np.ndarray, length: int, growth: float = 1 / 8) -> np.ndarray:
    """Extend `array` to `length` rows, in its own buffer if they fit. New rows are undefined."""
    if length * get_item_bytes(array) > len((buffer := _get_buffer(array)).memory):
        return copy_array(array, length, growth)
    return buffer.create_array(array.dtype, (length, *array.shape[1:]))


def fork_array(array: np.ndarray) -> np.ndarray:
    """Return a copy of `array`, in a spare buffer if one is unused."""
    buffer = _get_buffer(array)
    for spare in buffer.spares:
        if spare.get_root() is None:
            # If the copy is discarded, its edits are unknown, so it must not stay a spare.
            buffer.spares = [other for other in buffer.spares if other is not spare]
            source, target = buffer.memory.data[: array.nbytes], spare.memory.data[: array.nbytes]
            for chunk in spare.stale_chunks:
                span = slice(chunk * CHUNK_BYTES, (chunk + 1) * CHUNK_BYTES)
                target[span] = source[span]
            return spare.create_array(array.dtype, array.shape)
    return copy_array(array, len(array))


def retire_array(old: np.ndarray, new: np.ndarray, changed_chunks: Collection[int]) -> None:
    """Make the buffer of `old` a spare of `new`, which differs from it only in `changed_chunks`."""
    old_buffer, new_buffer = _get_buffer(old), _get_buffer(new)
    spares = old_buffer.spares
    if old_buffer is not new_buffer:
        spares, old_buffer.spares, old_buffer.stale_chunks = [old_buffer, *spares], [], set()
    spares = [spare for spare in spares if len(spare.memory) >= new.nbytes][:_MAX_SPARES]
    for spare in spares:
        spare.stale_chunks.update(changed_chunks)
    new_buffer.spares = spares


def release_spares(arrays: Iterable[np.ndarray]) -> None:
    for array in arrays:
        _get_buffer(array).spares = []

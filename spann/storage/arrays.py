"""The chunks in which a data file stores the arrays that an open index keeps in RAM."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from .buffers import (
    allocate_array,
    extend_array,
    fork_array,
    get_item_bytes,
    retire_array,
    view_bytes,
)
from .database import ARRAY, CHUNK_BYTES, make_key, read_ahead, strip_checksum

_READAHEAD_CHUNKS = 64

ValueGetter = Callable[[bytes], Any]
"""Returns the stored bytes of a key, including their checksum, or None."""


def _make_chunk_key(name: str, chunk: int) -> bytes:
    return make_key(ARRAY + name.encode(), chunk)


def _count_chunks(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def find_chunks(array: np.ndarray, indices: np.ndarray | range) -> Iterable[int]:
    """Return the chunks that hold `array[indices]`. The `indices` must not be negative."""
    size = get_item_bytes(array)
    if isinstance(indices, range):
        end = _count_chunks(indices.stop * size) if indices else 0
        return range(indices.start * size // CHUNK_BYTES, end)
    starts = indices.astype(np.int64) * size
    if CHUNK_BYTES % size:  # an item may span several chunks
        starts = starts[:, None] + [*range(0, size, CHUNK_BYTES), size - 1]
    chunks = starts.ravel() // CHUNK_BYTES
    return (np.unique(chunks) if len(chunks) > 256 else chunks).tolist()


def write_chunks(
    txn: Any, name: str, array: np.ndarray, chunks: Iterable[int], old_bytes: int
) -> None:
    """Write `chunks` of `array` to `txn`, and delete any others of the `old_bytes` that it had."""
    data = view_bytes(array).data
    for chunk in chunks:
        txn.write_value(_make_chunk_key(name, chunk), data[chunk * CHUNK_BYTES :][:CHUNK_BYTES])
    for chunk in range(_count_chunks(len(data)), _count_chunks(old_bytes)):
        txn.delete_value(_make_chunk_key(name, chunk))


def _read_chunk(get_value: ValueGetter, name: str, chunk: int) -> np.ndarray:
    key = _make_chunk_key(name, chunk)
    return np.frombuffer(strip_checksum(key, get_value(key)), np.uint8)


def read_array(
    get_value: ValueGetter, name: str, dtype: str, shape: tuple[int, ...], start: int = 0
) -> np.ndarray:
    """Return the stored array of this `shape`, from index `start` on."""
    array = allocate_array(np.dtype(dtype), (shape[0] - start, *shape[1:]))
    flat, first_byte = view_bytes(array), start * get_item_bytes(array)
    for chunk in find_chunks(array, range(start, shape[0])):
        offset = chunk * CHUNK_BYTES - first_byte
        stored = _read_chunk(get_value, name, chunk)[max(-offset, 0) :]
        # A build writes chunks in order, and page faults are slow.
        if chunk % _READAHEAD_CHUNKS == 1 and not start:
            read_ahead(stored.ctypes.data, 2 * _READAHEAD_CHUNKS * CHUNK_BYTES)
        if stored.any():  # a page that is never written takes no memory
            flat[max(offset, 0) :][: len(stored)] = stored
    return array


def read_changes(
    get_value: ValueGetter, name: str, old: np.ndarray, length: int, chunks: Collection[int]
) -> np.ndarray:
    """Return `old` resized to `length` rows, with the changed `chunks` read again."""
    if length < len(old):  # only a replacement shrinks an array
        return read_array(get_value, name, old.dtype.str, (length, *old.shape[1:]))
    old_bytes, chunk_count = view_bytes(old), _count_chunks(length * get_item_bytes(old))
    parts = {n * CHUNK_BYTES: _read_chunk(get_value, name, n) for n in chunks if n < chunk_count}
    overlaps = ((old_bytes[start:][:CHUNK_BYTES], part) for start, part in parts.items())
    is_append = all(np.array_equal(a, b[: len(a)]) for a, b in overlaps)
    new = extend_array(old, length, 1) if is_append else extend_array(fork_array(old), length)
    new_bytes = view_bytes(new).data
    for start, part in parts.items():
        new_bytes[start : start + len(part)] = part.data
    if not is_append or new.base is old.base:  # an array that only grows needs no spare
        retire_array(old, new, chunks)
    return new

"""The byte layout of posting lists and rows. docs/file-format.md specifies it."""

from typing import Any, NamedTuple

import numpy as np

from ..errors import DamagedIndexError
from ..kernels.code_simd import CODE_LANES
from ..kernels.distances import VectorSpec
from ..kernels.jit import inline, jitable
from ..kernels.memory import round_up, view_memory
from ..kernels.simd import sum_weighted_words
from .errors import LIST_CHECKSUM

LIST_HEADER_BYTES = 32  # checksum, entry count, row count at its centroid's creation, reserved
ROW_HEADER_BYTES = 24  # checksum, id hash, tag: `row << 1 | has_string_id`
ENTRY_HEADER_BYTES = 24  # label, squared norm, scale; a delta's previous delta and chain length

# An entry's label packs its row, the row's primary list, and that list's epoch, which counts the
# reuses of the list id.
ROW_BITS, PRIMARY_LIST_BITS = 36, 24
ROW_MASK = (1 << ROW_BITS) - 1
EPOCH_COUNT = 16

MAX_OUTLIER_ROWS = 32
"""Under dot product, every query reads the rows whose norm exceeds the routing space's limit."""

FREE_LIST = -1
"""The offset of a list id that is not in use."""


class Layout(NamedTuple):
    spec: VectorSpec
    width: int  # the dimension of the routing space and of a code
    bits: int  # code bits per dimension
    rows_per_block: int
    neighbors: int  # the entries of the neighbor list that follows each row; it has none if 0
    is_compact: int  # 1 if the index is built for the least disk space


class Tables(NamedTuple):
    """The locations of lists and rows. Each field is a stored array or an IndexMetadata field."""

    list_offsets: np.ndarray  # (lists,) int64, in the data file
    list_counts: np.ndarray  # (lists,) int32: entries in each stored list
    list_spreads: (
        np.ndarray
    )  # (lists,) int16: the typical squared norm of its residuals, as bfloat16
    rewrites: np.ndarray  # (lists,) uint8: each list's write count, modulo 256
    newest: np.ndarray  # (lists,) int32: 1 + the index of each list's last delta, or 0
    deltas: np.ndarray  # (deltas, delta bytes) uint8: entries not yet flushed to their lists
    block_offsets: np.ndarray  # (blocks,) int64
    stored: np.ndarray  # bitset: the rows that their block still holds
    live: np.ndarray  # bitset: the rows that are not deleted
    outlier_rows: np.ndarray  # int64, ascending: the rows before `listed_rows` that are in no list
    listed_rows: int
    row_count: int
    has_documents: bool


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


@inline
def get_row_bytes(spec: VectorSpec) -> int:
    return ROW_HEADER_BYTES + spec.body_bytes


@inline
def get_code_bytes(layout: Layout) -> int:
    return layout.width * layout.bits // 8


@inline
def get_entry_bytes(layout: Layout) -> int:
    return 12 + get_code_bytes(layout)


@inline
def get_list_bytes(layout: Layout, count: Any) -> Any:
    return LIST_HEADER_BYTES + round_up(count, CODE_LANES) * get_entry_bytes(layout)


@inline
def get_neighbor_bytes(layout: Layout) -> int:
    """A neighbor list is a posting list, followed by a float32 bias for each entry."""
    return (
        get_list_bytes(layout, layout.neighbors) + 4 * layout.neighbors if layout.neighbors else 0
    )


@inline
def get_row_stride(layout: Layout) -> int:
    return get_row_bytes(layout.spec) + get_neighbor_bytes(layout)


@inline
def view_list(address: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return a list's labels, its bfloat16 squared norms and scales, and its codes' address."""
    start, capacity = address + LIST_HEADER_BYTES, round_up(count, CODE_LANES)
    squared_norms = view_memory(start + 8 * capacity, count, np.int16)
    scales = view_memory(start + 10 * capacity, count, np.int16)
    return view_memory(start, count, np.int64), squared_norms, scales, start + 12 * capacity


@inline
def _compute_checksum(address: int, size: int, number: int) -> int:
    # Including `number` detects an intact value at the wrong offset, and a value of all zeros.
    return sum_weighted_words(address + 8, size // 4 - 2) + (number + 1) * 0x2545F4914F6CDD1D + 1


@jitable
def write_checksum(address: int, size: int, number: int) -> None:
    view_memory(address, 1, np.int64)[0] = _compute_checksum(address, size, number)


def _raise_checksum_error(kind: int, number: int) -> None:
    raise DamagedIndexError(kind, number)  # `translate_read_error` formats the message


jitable(_raise_checksum_error, _nrt=True)  # an exception with run-time arguments is allocated


@jitable
def verify_checksum(address: int, size: int, number: int, kind: int = LIST_CHECKSUM) -> None:
    """Raise DamagedIndexError unless the `size` bytes at `address` were written with `number`."""
    if view_memory(address, 1, np.int64)[0] != _compute_checksum(address, size, number):
        _raise_checksum_error(kind, number)

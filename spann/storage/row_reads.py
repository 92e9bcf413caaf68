"""Read rows from the data file, coalescing reads and verifying checksums."""

from typing import NamedTuple

import numpy as np

from ..kernels.bits import count_bits_in_range
from ..kernels.jit import inline, jitable, monomorphic_kernel, to_int64
from ..kernels.memory import copy_bytes, get_address, prefetch, view_memory
from .batched_io import BatchReader, fetch_range
from .errors import NEIGHBOR_CHECKSUM, ROW_CHECKSUM
from .layout import Layout, Tables, get_row_bytes, get_row_stride, verify_checksum

MAX_ROW_READ_BYTES = 256 << 10
_MAX_GAP_BYTES = 8 << 10
"""Reading a gap of this size between two rows costs about as much as a second read."""


class RowCursor(NamedTuple):
    request_count: int
    size: int  # of each row, in bytes
    request: int  # the last one fetched
    address: int  # of its data


@jitable
def _queue_read(reader: BatchReader, count: int, offset: int, size: int) -> int:
    """Queue a byte range, merged into the last request if near it. Return the request count."""
    last, max_gap = count - 1, 0 if reader.map_address else _MAX_GAP_BYTES
    span = offset + size - reader.offsets[last] if count else 0
    if count and 0 <= span - size - reader.lengths[last] <= max_gap and span <= MAX_ROW_READ_BYTES:
        reader.lengths[last] = span
        return count
    if reader.map_address:
        prefetch(reader.map_address + offset, min(size, 256))
    reader.offsets[count], reader.lengths[count] = offset, size
    return count + 1


@jitable
def queue_rows(
    layout: Layout,
    tables: Tables,
    reader: BatchReader,
    rows: np.ndarray,
    locations: np.ndarray,
    with_neighbors: bool,
) -> RowCursor:
    """Queue the reads of ascending `rows`, which must be no longer than `reader.offsets`.

    Each row of uint8 `locations` receives 16 bytes for `fetch_row`.
    """
    stride = get_row_stride(layout)
    size, count, offset, block_end = (
        stride if with_neighbors else get_row_bytes(layout.spec),
        0,
        0,
        0,
    )
    for i, row in enumerate(rows):
        if row < block_end and row == rows[i - 1] + 1:
            offset += stride
        else:
            block = row // layout.rows_per_block
            block_end = (block + 1) * layout.rows_per_block
            preceding = count_bits_in_range(tables.stored, block_end - layout.rows_per_block, row)
            offset = tables.block_offsets[block] + preceding * stride
        count = _queue_read(reader, count, offset, size)
        location = view_memory(get_address(locations[i]), 2, np.int64)
        location[0], location[1] = count - 1, offset - reader.offsets[count - 1]
    return RowCursor(count, size, to_int64(-1), to_int64(0))


@inline
def fetch_row(
    layout: Layout, reader: BatchReader, cursor: RowCursor, row: int, location: np.ndarray
) -> tuple[int, RowCursor]:
    """Return the address of the next queued `row`, verified, and the cursor for the one after it.

    The address is valid until the next call.
    """
    request, offset = view_memory(get_address(location), 2, np.int64)
    if request != cursor.request:
        address = fetch_range(reader, request, cursor.request_count)
        cursor = RowCursor(cursor.request_count, cursor.size, request, address)
        if reader.map_address and request + 1 < cursor.request_count:
            prefetch(reader.map_address + reader.offsets[request + 1], min(cursor.size, 4096))
    record, row_bytes = cursor.address + offset, get_row_bytes(layout.spec)
    verify_checksum(record, row_bytes, row, ROW_CHECKSUM)
    if cursor.size > row_bytes:
        verify_checksum(record + row_bytes, cursor.size - row_bytes, row, NEIGHBOR_CHECKSUM)
    return record, cursor


@jitable
def copy_rows(
    layout: Layout,
    tables: Tables,
    reader: BatchReader,
    rows: np.ndarray,
    records: np.ndarray,
    with_neighbors: bool,
) -> None:
    """Copy `rows`, which are as `queue_rows` takes them, to `records`."""
    cursor = queue_rows(layout, tables, reader, rows, records, with_neighbors)
    for i, row in enumerate(rows):
        record, cursor = fetch_row(layout, reader, cursor, row, records[i])
        copy_bytes(get_address(records[i]), record, cursor.size)


@monomorphic_kernel
def copy_rows_in_batches(
    layout: Layout, tables: Tables, reader: BatchReader, rows: np.ndarray, records: np.ndarray
) -> None:
    """Like `copy_rows`, for any number. It copies neighbor lists if `records` has room."""
    batch_size, with_neighbors = len(reader.offsets), records.shape[1] > get_row_bytes(layout.spec)
    for first in range(0, len(rows), batch_size):
        batch = rows[first : first + batch_size]
        copy_rows(layout, tables, reader, batch, records[first:], with_neighbors)

"""Blocks of rows. Within one data file, a row number is never changed or reused."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ..ingest.records import Records, unpack_documents
from ..kernels.bits import count_by_range, get_bits, list_set_bits
from ..kernels.jit import kernel
from ..kernels.memory import get_address, round_up
from ..parallel import make_slices
from ..results import Row, make_rows
from .batched_io import create_mapped_reader
from .database import ROWS, make_key
from .document_reads import DocumentTables, read_document_array, read_documents, slice_documents
from .documents import MIN_LIVE_FRACTION, append_documents, compact_documents
from .layout import (
    ROW_HEADER_BYTES,
    Layout,
    get_neighbor_bytes,
    get_row_bytes,
    get_row_stride,
    write_checksum,
)
from .row_reads import copy_rows_in_batches
from .row_sets import RowSet
from .store import ReadTransaction, WriteTransaction
from .version import COPIED

_ROWS_PER_BATCH, _BYTES_PER_BATCH = 4096, 8 << 20


def _copy_records(txn: ReadTransaction, rows: np.ndarray, with_neighbors: bool) -> np.ndarray:
    """Return the verified bytes of the ascending stored `rows`."""
    layout, reader = txn.version.meta.layout, create_mapped_reader(txn.map_address)
    size = get_row_stride(layout) if with_neighbors else get_row_bytes(layout.spec)
    records, rows = np.empty((len(rows), size), np.uint8), np.ascontiguousarray(rows, np.int64)
    copy_rows_in_batches(layout, txn.version.tables, reader, rows, records)
    return records


def read_rows(txn: ReadTransaction, rows: np.ndarray) -> list[Row]:
    """Return the ascending stored `rows` as public Row objects."""
    records, version = _copy_records(txn, rows, False), txn.version
    ids, payloads = records.view(np.uint64)[:, 1].tolist(), [None] * len(rows)
    if version.meta.has_documents and len(rows):
        reader, tables = (
            create_mapped_reader(txn.map_address),
            DocumentTables.from_arrays(version.arrays),
        )
        unpack_documents(read_document_array(reader, tables, rows << 1), ids, payloads)
    return make_rows(
        ids, version.meta.layout.spec.unpack(records[:, ROW_HEADER_BYTES:]).copy(), payloads
    )


def read_records(txn: ReadTransaction, rows: np.ndarray, documents: bool = True) -> Records:
    """Return the records of the ascending stored `rows`. Documents are read if `documents`."""
    records = _copy_records(txn, rows, False)
    texts = read_documents(txn, rows) if documents else [b""] * len(rows)
    bits = txn.version.arrays.get(COPIED)
    is_copy = np.zeros(len(rows), bool) if bits is None else get_bits(bits, rows)
    id_hashes = records.view(np.int64)[:, 1].copy()
    return Records(id_hashes, records[:, ROW_HEADER_BYTES:], texts, is_copy)


def read_neighbors(txn: ReadTransaction, rows: np.ndarray) -> np.ndarray:
    """Return the verified bytes of the neighbor list of each of the ascending stored `rows`."""
    return _copy_records(txn, rows, True)[:, get_row_bytes(txn.version.meta.layout.spec) :]


def iterate_row_batches(
    txn: ReadTransaction, rows: RowSet, max_rows: int = _ROWS_PER_BATCH
) -> Iterator[np.ndarray]:
    """Yield `rows` in ascending batches that are bounded by `max_rows` and by byte size."""
    version = txn.version
    size = min(_ROWS_PER_BATCH, _BYTES_PER_BATCH // get_row_bytes(version.meta.layout.spec))
    for batch in rows.iterate_batches(size):
        has_documents = version.meta.has_documents
        for span in slice_documents(version.arrays, batch) if has_documents else [slice(None)]:
            yield from (batch[span][part] for part in make_slices(len(batch[span]), max_rows))


def iterate_records(
    txn: ReadTransaction, rows: RowSet, drop_pages: bool = False
) -> Iterator[Records]:
    """Yield the records of `rows`. `drop_pages` bounds the resident set."""
    for number, batch in enumerate(iterate_row_batches(txn, rows), 1):
        yield read_records(txn, batch)
        if drop_pages and number % 4 == 0:
            txn.drop_mapped_pages()


def append_rows(txn: WriteTransaction, new: Records) -> np.ndarray:
    """Append `new` as live rows and return their numbers. Call it at most once per `txn`."""
    meta, layout = txn.meta, txn.meta.layout
    block_rows, start, end = layout.rows_per_block, meta.row_count, meta.row_count + len(new)
    tail_rows = list_set_bits(txn.arrays["live"], start // block_rows * block_rows, start)
    new_rows = np.arange(start, end)
    for name in {"live", "stored", COPIED} & txn.arrays.keys():
        txn.grow_array(name, end // 64 + 1)
    txn.set_array_bits("live", new_rows, True)
    if COPIED in txn.arrays:
        txn.set_array_bits(COPIED, new_rows[new.is_copy], True)
    txn.grow_array("block_offsets", -(-end // block_rows))
    txn.update_meta(row_count=end, count=meta.count + len(new), changes=meta.changes + len(new))

    headers = np.column_stack([0 * new_rows, new.id_hashes, new_rows << 1 | new.has_string_id()])
    rows = np.append(tail_rows, new_rows)
    for span in _slice_blocks(rows, block_rows):
        added = slice(max(span.start - len(tail_rows), 0), span.stop - len(tail_rows))
        neighbors = np.zeros((added.stop - added.start, get_neighbor_bytes(layout)), np.uint8)
        records = np.hstack([headers[added].view(np.uint8), new.bodies[added], neighbors])
        if span.start < len(tail_rows):
            records = np.vstack([_copy_records(txn.base, tail_rows, True), records])
        _write_block(txn, int(rows[span.start]) // block_rows, rows[span], records)
    append_documents(txn, new_rows, new.documents)
    return new_rows


def remove_rows(txn: WriteTransaction, rows: np.ndarray) -> None:
    """Delete distinct live `rows`, and compact blocks that fall below MIN_LIVE_FRACTION."""
    if not len(rows):
        return
    txn.set_array_bits("live", rows, False)
    meta, live = txn.meta, txn.arrays["live"]
    txn.update_meta(count=meta.count - len(rows), changes=meta.changes + len(rows))
    block_rows = meta.layout.rows_per_block
    starts = np.unique(rows // block_rows) * block_rows
    ends = np.minimum(starts + block_rows, meta.row_count)
    live_counts, stored_counts = np.zeros((2, len(starts)), np.int64)
    count_by_range(live, starts, ends, live_counts)
    count_by_range(txn.arrays["stored"], starts, ends, stored_counts)
    for start in starts[live_counts < MIN_LIVE_FRACTION * stored_counts].tolist():
        live_rows = list_set_bits(live, start, start + block_rows)
        _write_block(txn, start // block_rows, live_rows, _copy_records(txn.base, live_rows, True))
    compact_documents(txn, rows)


def write_neighbors(txn: WriteTransaction, first_row: int, neighbors: np.ndarray) -> None:
    """Replace the neighbor lists of the rows from `first_row`, which is the first of a block."""
    block_rows, end_row = txn.meta.layout.rows_per_block, first_row + len(neighbors)
    rows = list_set_bits(txn.arrays["live"], first_row, round_up(end_row, block_rows))
    # Later rows of the last block get an empty list.
    neighbors = np.pad(neighbors, [(0, block_rows), (0, 0)])[rows - first_row]
    records = np.hstack([_copy_records(txn.base, rows, False), neighbors])
    for span in _slice_blocks(rows, block_rows):
        _write_block(txn, int(rows[span.start]) // block_rows, rows[span], records[span])
    txn.update_meta(linked_rows=max(txn.meta.linked_rows, end_row))


def _slice_blocks(rows: np.ndarray, block_rows: int) -> list[slice]:
    starts = np.flatnonzero(np.diff(rows // block_rows, prepend=-1)).tolist()
    return [slice(start, end) for start, end in pairwise([*starts, len(rows)])]


def _write_block(txn: WriteTransaction, block: int, rows: np.ndarray, records: np.ndarray) -> None:
    """Store `records`, each of which ends in its neighbor list, and write their checksums."""
    layout = txn.meta.layout
    start = block * layout.rows_per_block
    stored_rows = list_set_bits(txn.arrays["stored"], start, start + layout.rows_per_block)
    txn.set_array_bits("stored", stored_rows, False)
    txn.set_array_bits("stored", rows, True)
    key, offsets = make_key(ROWS, block), txn.edit_array("block_offsets", range(block, block + 1))
    if len(rows):
        _write_block_checksums(value := records.reshape(-1), layout, rows)
        offsets[block] = txn.write_fixed_value(key, value)
    else:
        txn.delete_value(key)
        offsets[block] = 0


@kernel
def _write_block_checksums(value: np.ndarray, layout: Layout, rows: np.ndarray) -> None:
    row_bytes, stride = get_row_bytes(layout.spec), get_row_stride(layout)
    for i, row in enumerate(rows):
        address = get_address(value) + i * stride
        write_checksum(address, row_bytes, row)
        if layout.neighbors:
            write_checksum(address + row_bytes, stride - row_bytes, row)

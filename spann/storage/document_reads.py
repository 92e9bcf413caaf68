"""Read documents, which hold string ids and payloads, each with one read of its own bytes."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from ..kernels.jit import inline, jitable, monomorphic_kernel
from ..kernels.memory import copy_bytes, get_address
from ..parallel import slice_by_size
from .batched_io import BYTES_READ, READS, BatchReader, create_mapped_reader, fetch_range
from .errors import DOCUMENT_CHECKSUM
from .layout import compute_offsets, verify_checksum
from .store import ReadTransaction

BLOCK_BITS, SPLIT_BITS = 7, 3
BLOCK_ROWS, SPLIT_MASK = 1 << BLOCK_BITS, (1 << SPLIT_BITS) - 1

CLASS_BYTES = 8 * np.array([*accumulate(range(255), lambda n, _: n + 1 + n // 26, initial=0)])
"""The stored size of a document of each size class. Class 0 is an absent document."""

_BYTES_PER_BATCH, _PARSED_BYTES_PER_ROW = 1 << 20, 1024
_FIRST_BUFFER_BYTES = 1000


class DocumentTables(NamedTuple):
    """Each field is the stored array `document_<field>`. Rows beyond them have no document."""

    classes: np.ndarray  # (blocks * BLOCK_ROWS,) uint8: each row's size class
    # (blocks,) int64: the index in `offsets` of the block's first part, shifted left by
    # SPLIT_BITS, plus the log2 of its part count. It is 0 until the block has a document.
    blocks: np.ndarray
    offsets: np.ndarray  # (1 + parts,) int64: each part's file offset
    revisions: np.ndarray  # (blocks,) int64: the transaction that last wrote to each block

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> DocumentTables:
        return DocumentTables._make(_get_arrays(arrays))

    def get_sizes(self, rows: np.ndarray) -> np.ndarray:
        """Return the stored size of each of the ascending `rows`' documents."""
        sizes, count = np.zeros(len(rows), np.int64), rows.searchsorted(len(self.classes))
        sizes[:count] = CLASS_BYTES[self.classes[rows[:count]]]
        return sizes


ARRAY_NAMES = [f"document_{name}" for name in DocumentTables._fields]
_get_arrays = itemgetter(*ARRAY_NAMES)


@jitable
def locate_document(tables: DocumentTables, row: int) -> int:
    """Return the file offset of the document of `row`."""
    entry = tables.blocks[row >> BLOCK_BITS]
    part_bits = BLOCK_BITS - (entry & SPLIT_MASK)
    offset = tables.offsets[(entry >> SPLIT_BITS) + (row % BLOCK_ROWS >> part_bits)]
    for size_class in tables.classes[row >> part_bits << part_bits : row]:
        offset += CLASS_BYTES[size_class]
    return offset


@inline
def _get_read_bytes(tables: DocumentTables, tag: int, with_payloads: bool) -> int:
    is_read = tag >> 1 < len(tables.classes) and (with_payloads or tag & 1 == 1)
    return CLASS_BYTES[tables.classes[tag >> 1]] if is_read else 0


@monomorphic_kernel
def _copy_documents(
    reader: BatchReader,
    tables: DocumentTables,
    tags: np.ndarray,
    with_payloads: bool,
    out: np.ndarray,
) -> int:
    """Return the size of the documents' JSON array, and write it to `out` if it fits."""
    size, reader.state[BYTES_READ], reader.state[READS] = 1, 0, 0
    for tag in tags:
        size += max(_get_read_bytes(tables, tag, with_payloads) - 8, 2)
    if size > len(out):
        return size
    out[0], written, batch_size = ord("["), 1, len(reader.offsets)
    for first in range(0, len(tags), batch_size):
        batch, count, request = tags[first : first + batch_size], 0, 0
        for tag in batch:
            length = _get_read_bytes(tables, tag, with_payloads)
            if length:
                reader.offsets[count] = locate_document(tables, tag >> 1)
                reader.lengths[count], count = length, count + 1
        for tag in batch:
            length = _get_read_bytes(tables, tag, with_payloads)
            if length:
                address = fetch_range(reader, request, count)
                verify_checksum(address, length, tag >> 1, DOCUMENT_CHECKSUM)
                copy_bytes(get_address(out) + written, address + 8, length - 8)
                written, request = written + length - 8, request + 1
            else:
                out[written], out[written + 1] = ord("0"), ord(",")
                written += 2
    out[size - 1] = ord("]")
    return size


def read_document_array(
    reader: BatchReader,
    tables: DocumentTables,
    tags: np.ndarray,
    with_payloads: bool = True,
    buffer: np.ndarray | None = None,
) -> bytes:
    """Return the documents of one or more rows as a JSON array, with 0 for each one skipped.

    A tag is `row << 1 | has_string_id`. Without `with_payloads`, only string ids' are read.
    """
    with_payloads = bool(with_payloads)  # the kernel is compiled for the first type that it gets
    buffer = np.empty(_FIRST_BUFFER_BYTES, np.uint8) if buffer is None else buffer
    while (size := _copy_documents(reader, tables, tags, with_payloads, buffer)) > len(buffer):
        buffer = np.empty(size, np.uint8)
    return buffer[:size].tobytes()


def read_documents(txn: ReadTransaction, rows: np.ndarray) -> list[bytes]:
    """Return the documents of the ascending `rows`, as items of `Records.documents`."""
    tables = DocumentTables.from_arrays(txn.version.arrays)
    if not (sizes := tables.get_sizes(rows)).any():
        return [b""] * len(rows)
    array = read_document_array(create_mapped_reader(txn.map_address), tables, rows << 1)
    spans = pairwise((1 + compute_offsets(np.maximum(sizes - 8, 2))).tolist())
    return [array[start : end - 1].rstrip() if end - start > 2 else b"" for start, end in spans]


def slice_documents(arrays: Mapping[str, np.ndarray], rows: np.ndarray) -> list[slice]:
    """Split the ascending `rows` into batches whose documents take bounded memory."""
    if len(rows) < 2:
        return [slice(0, 1)] * len(rows)
    sizes = DocumentTables.from_arrays(arrays).get_sizes(rows)
    return slice_by_size(sizes + _PARSED_BYTES_PER_ROW, _BYTES_PER_BATCH)


def parse_payloads(array: bytes) -> list[Any]:
    """Return the payload of each document in a JSON `array`, in which 0 is an empty document."""
    return [document[1] if document else None for document in from_json(array)]


def iterate_payloads(
    txn: ReadTransaction, rows: np.ndarray, reader: BatchReader | None = None
) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """Yield batches of the ascending `rows` and their payloads. `reader` defaults to the map."""
    tables = DocumentTables.from_arrays(txn.version.arrays)
    reader = reader or create_mapped_reader(txn.map_address)
    for batch in slice_documents(txn.version.arrays, rows):
        yield rows[batch], parse_payloads(read_document_array(reader, tables, rows[batch] << 1))


def read_payloads(txn: ReadTransaction, rows: np.ndarray) -> list[Any]:
    return [payload for _, payloads in iterate_payloads(txn, rows) for payload in payloads]

"""Store documents apart from vectors, so that a payload can change under the same row number.

A block holds the documents of BLOCK_ROWS consecutive rows. One with large documents is split into
a power of two of parts, each of which is a value of its own, to bound the bytes that a write
rewrites.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from ..kernels.bits import get_bits
from ..kernels.jit import monomorphic_kernel
from ..kernels.memory import copy_bytes, get_address
from .database import DOCUMENTS, make_key
from .document_reads import (
    ARRAY_NAMES,
    BLOCK_BITS,
    BLOCK_ROWS,
    CLASS_BYTES,
    SPLIT_BITS,
    SPLIT_MASK,
    DocumentTables,
    locate_document,
)
from .layout import compute_offsets, write_checksum
from .store import WriteTransaction

MIN_LIVE_FRACTION = 0.6
"""Below it, a block of rows or documents is rewritten without the deleted ones."""

_SPLIT_LIMITS = (32 << 10) << np.arange(BLOCK_BITS)  # block sizes above which its parts double
_NO_ROWS = np.zeros(0, np.int64)


def make_document_arrays() -> dict[str, np.ndarray]:
    """Return the arrays of an index with no documents."""
    tables = DocumentTables(np.zeros(0, np.uint8), _NO_ROWS, np.zeros(1, np.int64), _NO_ROWS)
    return dict(zip(ARRAY_NAMES, tables, strict=True))


def append_documents(txn: WriteTransaction, rows: np.ndarray, documents: Sequence[bytes]) -> None:
    """Store the documents of new live `rows`."""
    if any(is_present := list(map(bool, documents))):
        write_documents(txn, rows[is_present], list(compress(documents, is_present)))


def write_documents(txn: WriteTransaction, rows: np.ndarray, documents: Sequence[bytes]) -> None:
    """Replace the documents of one or more ascending live `rows`. Call it only once per `txn`."""
    block_count = int(rows[-1]) // BLOCK_ROWS + 1
    txn.grow_array("document_classes", block_count * BLOCK_ROWS)
    txn.grow_array("document_blocks", block_count)
    txn.grow_array("document_revisions", block_count)
    txn.update_meta(has_documents=True)
    # Each follows 8 bytes for its checksum, and ends in the comma of a JSON array.
    classes = CLASS_BYTES.searchsorted([len(text) and len(text) + 9 for text in documents])
    is_resized = classes != txn.arrays["document_classes"][rows]
    txn.set_array_items("document_classes", rows[is_resized], classes[is_resized])
    pairs = zip(documents, CLASS_BYTES[classes].tolist(), strict=True)
    packed = b"".join([text and bytes(8) + text.ljust(size - 9) + b"," for text, size in pairs])
    split_blocks = _split_blocks(txn, np.unique(rows >> BLOCK_BITS))
    _write_parts(txn, np.append(rows, _list_block_rows(split_blocks)), rows, packed)


def compact_documents(txn: WriteTransaction, deleted_rows: np.ndarray) -> None:
    """Rewrite the blocks of `deleted_rows` that have fallen below MIN_LIVE_FRACTION."""
    classes = txn.arrays["document_classes"]
    if len(deleted_rows := deleted_rows[deleted_rows < len(classes)]):
        rows = _list_block_rows(np.unique(deleted_rows >> BLOCK_BITS))
        sizes = CLASS_BYTES[classes[rows]]
        is_live = get_bits(txn.arrays["live"], rows.clip(max=txn.meta.row_count))
        is_sparse = (sizes * is_live).sum(axis=1) < MIN_LIVE_FRACTION * sizes.sum(axis=1)
        if len(dropped_rows := rows[is_sparse[:, None] & ~is_live & (sizes > 0)]):
            txn.set_array_items("document_classes", dropped_rows, 0)
            _write_parts(txn, dropped_rows, _NO_ROWS, b"")


def _list_block_rows(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)


def _split_blocks(txn: WriteTransaction, blocks: np.ndarray) -> np.ndarray:
    """Allocate parts for those of `blocks` that are new or have outgrown theirs. Return those."""
    tables = DocumentTables.from_arrays(txn.arrays)
    sizes = CLASS_BYTES[tables.classes.reshape(-1, BLOCK_ROWS)[blocks]].sum(axis=1)
    splits, entries = _SPLIT_LIMITS.searchsorted(sizes), tables.blocks[blocks]
    if (is_split := (entries == 0) | (splits > entries & SPLIT_MASK)).any():
        starts = len(tables.offsets) + compute_offsets(1 << splits[is_split])
        txn.grow_array("document_offsets", int(starts[-1]))
        entries = starts[:-1] << SPLIT_BITS | splits[is_split]
        txn.set_array_items("document_blocks", blocks[is_split], entries)
    return blocks[is_split]


def _write_parts(
    txn: WriteTransaction, touched_rows: np.ndarray, new_rows: np.ndarray, packed: bytes
) -> None:
    """Rewrite the parts that hold `touched_rows`. `packed` has the documents of `new_rows`."""
    blocks, classes = txn.arrays["document_blocks"], txn.arrays["document_classes"]
    part_bits = BLOCK_BITS - (blocks[touched_rows >> BLOCK_BITS] & SPLIT_MASK)
    starts, positions = np.unique(touched_rows >> part_bits << part_bits, return_index=True)
    part_bits, entries = part_bits[positions], blocks[starts >> BLOCK_BITS]
    ends = starts + (1 << part_bits)
    indices = (entries >> SPLIT_BITS) + (starts % BLOCK_ROWS >> part_bits)
    txn.set_array_items("document_revisions", starts >> BLOCK_BITS, txn.number)

    new_addresses = compute_offsets(CLASS_BYTES[classes[new_rows]])
    new_addresses += np.frombuffer(packed, np.uint8).ctypes.data
    old = DocumentTables.from_arrays(txn.base.version.arrays)
    sources = old, txn.base.map_address, new_rows.copy(), new_addresses
    offsets, buffer = np.zeros(len(starts), np.int64), np.empty(0, np.uint8)
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        while (size := _pack_part(*sources, classes, start, end, buffer)) > len(buffer):
            buffer = np.empty(size, np.uint8)
        if size:
            offsets[i] = txn.write_fixed_value(make_key(DOCUMENTS, start), buffer[:size])
        else:
            txn.delete_value(make_key(DOCUMENTS, start))
    txn.set_array_items("document_offsets", indices, offsets)


@monomorphic_kernel
def _pack_part(
    old: DocumentTables,
    map_address: int,
    new_rows: np.ndarray,
    new_addresses: np.ndarray,
    classes: np.ndarray,
    start: int,
    end: int,
    out: np.ndarray,
) -> int:
    """Return the size of the documents of rows [start, end), and copy them if they fit `out`.

    An old document keeps its checksum, so corruption stays detectable.
    """
    size = 0
    for size_class in classes[start:end]:
        size += CLASS_BYTES[size_class]
    if size > len(out):
        return size
    target, index = get_address(out), np.searchsorted(new_rows, start)
    for row in range(start, end):
        length, is_new = CLASS_BYTES[classes[row]], index < len(new_rows) and new_rows[index] == row
        if length and is_new:
            copy_bytes(target, new_addresses[index], length)
            write_checksum(target, length, row)
        elif length:
            copy_bytes(target, map_address + locate_document(old, row), length)
        target, index = target + length, index + is_new
    return size

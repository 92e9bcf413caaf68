"""The id table, which maps each id to its row. Integers sort first, then strings by their bytes."""

from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from ..errors import DamagedIndexError
from ..kernels.bits import has_bit
from ..kernels.jit import jitable, monomorphic_kernel
from ..results import Id, Row
from .database import INTEGER_ID, STRING_ID
from .store import ReadTransaction, WriteTransaction
from .tree_search import NO_VALUE

ABSENT = -1


def encode_id(id_: Id) -> bytes:
    if type(id_) is int:
        return INTEGER_ID + id_.to_bytes(8, "big")
    return STRING_ID + str(id_).encode()


def decode_id(key: bytes) -> Id:
    return int.from_bytes(key[1:], "big") if key[:1] == INTEGER_ID else key[1:].decode()


def align_rows(rows: Iterable[Row], ids: Iterable[Id]) -> list[Row | None]:
    """Return the row of each of `ids`, or None where `rows` has none."""
    return list(map({encode_id(row.id): row for row in rows}.get, map(encode_id, ids)))


def _encode_row(row: int) -> bytes:
    """Return `row` followed by a 24-bit checksum that detects any single-bit error."""
    return (row << 24 | row % 0xFFFFFD).to_bytes(8, "big")


@jitable
def _decode_row(value: int) -> int:
    """Return the row that `_encode_row` stored, or ABSENT if `value` fails its checksum."""
    row = value >> 24
    return row if value >= 0 and row % 0xFFFFFD == value & 0xFFFFFF else ABSENT


def _make_checksum_error(key: bytes) -> DamagedIndexError:
    return DamagedIndexError(f"the id table entry {key!r} fails its checksum")


@monomorphic_kernel
def _decode_rows(values: np.ndarray, live: np.ndarray, row_count: int, rows: np.ndarray) -> int:
    """Decode `values` to `rows`. Return the index of the first that is not a live row, or -1."""
    for i, value in enumerate(values):
        rows[i] = row = _decode_row(value)
        if value != NO_VALUE and not (0 <= row < row_count and has_bit(live, row)):
            return i
    return -1


def write_ids(
    txn: WriteTransaction, keys: Iterable[bytes], rows: np.ndarray, append: bool = False
) -> None:
    txn.write_small_values(list(keys), map(_encode_row, rows.tolist()), append)


def find_rows(txn: ReadTransaction, keys: Iterable[bytes]) -> np.ndarray:
    """Return the live row of each encoded id in `keys`, or ABSENT for an unknown id."""
    keys, tables = list(keys), txn.version.tables
    values, rows = txn.read_small_values(keys), np.empty(len(keys), np.int64)
    if (i := _decode_rows(values, tables.live, tables.row_count, rows)) < 0:
        return rows
    if rows[i] == ABSENT:
        raise _make_checksum_error(keys[i])
    state = "deleted" if rows[i] < tables.row_count else "nonexistent"
    raise DamagedIndexError(f"id {decode_id(keys[i])!r} maps to {state} row {rows[i]}")


def scan_ids(txn: ReadTransaction, start_key: bytes = INTEGER_ID) -> Iterator[tuple[bytes, int]]:
    """Yield (encoded id, row) pairs in id order, from `start_key` on."""
    for key, value in txn.tree.iterate_entries(start_key):
        if (row := _decode_row(int.from_bytes(cast(bytes, value), "big"))) == ABSENT:
            raise _make_checksum_error(key)
        yield key, row

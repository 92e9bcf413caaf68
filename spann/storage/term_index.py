"""Update a stored term index, which is a log-structured merge tree with leveled compaction.

Adding an entry and removing it are the same operation, a toggle, so the levels can be merged in
any order. A write toggles its entries in the first level that they fit, which passes as many
entries on to the next as it is over its capacity. So no write rewrites more than a few blocks per
level and per block of its own entries, and there is no compaction to fall behind.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, takewhile

import numpy as np
from pyroaring import BitMap

from ..parallel import slice_by_size
from .database import strip_checksum
from .pages import PAGE_HEADER_BYTES, Overflow
from .store import WriteTransaction
from .term_reads import make_index_prefix
from .term_search import BITMAPS
from .terms import (
    ENTRY,
    ENTRY_FIELDS,
    NO_ENTRIES,
    TERM_BYTES,
    Postings,
    find_run_bounds,
    merge_entries,
    parse_bitmap,
    to_bitmap,
)
from .version import ColumnState

FIRST_LEVEL_ENTRIES, LEVEL_RATIO = 512, 16
BLOCK_BYTES = 8000  # with its header and checksum, a block fits two pages
MIN_BITMAP_ROWS = 256
"""A level's entries of one term and one chunk of rows move to a bitmap if there are this many."""

CHUNK_BITS = 19  # a bitmap covers this many bits of row numbers, and so has at most 64 KiB
_BLOCKS_PER_MERGE = 64
_MAX_ENTRY = b"\xff" * ENTRY.itemsize


class TermIndexWriter:
    """One change to the index `name`. A transaction makes only one, as it reads its base."""

    def __init__(self, txn: WriteTransaction, name: str, state: ColumnState) -> None:
        self._txn, self._prefix, self._state = txn, make_index_prefix(name), state
        self._sizes = defaultdict(int, enumerate(state.level_sizes))
        self._cursors = defaultdict(str, enumerate(state.level_cursors))
        self._evicted_keys: set[bytes] = set()
        self._bitmap_toggles: dict[bytes, BitMap] = defaultdict(BitMap)

    def toggle_entries(self, entries: np.ndarray, level: int = 0) -> ColumnState:
        """Toggle sorted, distinct `entries` in `level` or later ones. Return the new state."""
        if len(entries) >= MIN_BITMAP_ROWS:
            entries = self._extract_bitmaps(entries)
        while len(entries):
            capacity = FIRST_LEVEL_ENTRIES * LEVEL_RATIO**level
            if 2 * len(entries) <= capacity:
                evicted = self._evict_blocks(level, self._sizes[level] + len(entries) - capacity)
                while len(entries):
                    entries = self._merge_blocks(level, entries)
                entries = evicted
            level += 1
        self._write_bitmaps()
        levels = range(max((level + 1 for level, size in self._sizes.items() if size), default=0))
        sizes, cursors = [self._sizes[i] for i in levels], [self._cursors[i] for i in levels]
        return self._state.model_copy(update={"level_sizes": sizes, "level_cursors": cursors})

    def drain_level(self, level: int, count: int) -> ColumnState:
        """Move about `count` entries from `level` to later ones. Return the new state."""
        return self.toggle_entries(self._evict_blocks(level, count), level + 1)

    def _iterate_blocks(self, level: int, start: bytes) -> Iterator[tuple[bytes, bytes | Overflow]]:
        """A block's key ends in the upper bound of its entries."""
        blocks = _iterate_values(self._txn, self._prefix + bytes([level]), start)
        return (block for block in blocks if block[0] not in self._evicted_keys)

    def _read_block(self, key: bytes, location: bytes | Overflow) -> np.ndarray:
        if isinstance(location, Overflow):  # pread keeps a build's resident set small
            location = self._txn.database.file.read_overflow(location)[PAGE_HEADER_BYTES:]
        return Postings.from_bytes(strip_checksum(key, location)).to_entries()

    def _evict_blocks(self, level: int, count: int) -> np.ndarray:
        """Remove and return `count` or more entries of `level`, round-robin by key."""
        if count <= 0:
            return NO_ENTRIES
        evicted, target_size = [], self._sizes[level] - count
        starts = bytes.fromhex(self._cursors[level]) + b"\0", b""
        for key, location in chain(*(self._iterate_blocks(level, start) for start in starts)):
            evicted.append(self._read_block(key, location))
            self._txn.delete_value(key)
            self._evicted_keys.add(key)
            self._sizes[level] -= len(evicted[-1])
            self._cursors[level] = key[-ENTRY.itemsize :].hex()
            if self._sizes[level] <= target_size:
                break
        return merge_entries(evicted)

    def _merge_blocks(self, level: int, entries: np.ndarray) -> np.ndarray:
        """Toggle the first of `entries` in a run of consecutive blocks, and return the rest."""
        prefix, keys, blocks, end = self._prefix + bytes([level]), [], [], 0
        for key, location in self._iterate_blocks(level, entries[:1].tobytes()):
            if (stop := int(entries.searchsorted(key[len(prefix) :], "right"))) == end:
                break
            keys.append(key)
            blocks.append(self._read_block(key, location))
            end, last_key = stop, key
            if end == len(entries) or len(keys) == _BLOCKS_PER_MERGE:
                break
        else:
            end, last_key = len(entries), prefix + _MAX_ENTRY
        merged = self._extract_bitmaps(merge_entries([*blocks, entries[:end]]))
        self._sizes[level] += len(merged) - sum(map(len, blocks))
        values = {}
        for span in _split_blocks(merged):
            key = prefix + merged[span][-1:].tobytes() if span.stop < len(merged) else last_key
            values[key] = Postings.from_entries(merged[span]).to_bytes()
        for key in sorted(keys - values.keys()):
            self._txn.delete_value(key)
        for key, value in values.items():
            self._txn.write_value(key, value)
        return entries[end:]

    def _extract_bitmaps(self, entries: np.ndarray) -> np.ndarray:
        """Move the runs of MIN_BITMAP_ROWS to `_bitmap_toggles`, and return the other entries."""
        terms, rows = (entries.view(ENTRY_FIELDS)[name] for name in ("term", "row"))
        if not (terms[MIN_BITMAP_ROWS - 1 :] == terms[: 1 - MIN_BITMAP_ROWS]).any():
            return entries
        chunks = rows >> CHUNK_BITS
        bounds = find_run_bounds((terms[1:] != terms[:-1]) | (chunks[1:] != chunks[:-1]))
        is_dense = (lengths := np.diff(bounds)) >= MIN_BITMAP_ROWS
        for start, end in zip(bounds[:-1][is_dense], bounds[1:][is_dense], strict=True):
            suffix = terms[start : start + 1].tobytes() + int(chunks[start]).to_bytes(2, "big")
            self._bitmap_toggles[suffix] ^= to_bitmap(rows[start:end])
        return entries[~is_dense.repeat(lengths)]

    def _write_bitmaps(self) -> None:
        for suffix, bitmap in self._bitmap_toggles.items():
            if stored := self._txn.base.read_value(key := self._prefix + bytes([BITMAPS]) + suffix):
                bitmap ^= parse_bitmap(stored)
            bitmap.run_optimize()
            if bitmap:
                self._txn.write_value(key, bitmap.serialize())
            else:
                self._txn.delete_value(key)


def _iterate_values(
    txn: WriteTransaction, prefix: bytes, start: bytes = b""
) -> Iterator[tuple[bytes, bytes | Overflow]]:
    """Yield the stored keys that have `prefix`, from `prefix + start` on, and their locations."""
    txn.base.tree.verify_path(prefix + start)  # which caches the leaf for the write that follows
    entries = txn.base.tree.iterate_entries(prefix + start)
    return takewhile(lambda entry: entry[0].startswith(prefix), entries)


def _split_blocks(entries: np.ndarray) -> list[slice]:
    """Split `entries` into the fewest blocks of equal size, so that no tiny block is left over."""
    if len(entries) * (ENTRY.itemsize + 2) <= BLOCK_BYTES:
        return [slice(0, len(entries))] if len(entries) else []
    terms = entries.view(ENTRY_FIELDS)["term"]
    sizes = 4 + (TERM_BYTES + 2) * np.append(True, terms[1:] != terms[:-1])
    total = int(sizes.sum())
    return slice_by_size(sizes, -(-total // -(-total // BLOCK_BYTES)))


def delete_index_values(txn: WriteTransaction, name: str, max_count: int) -> int:
    """Delete up to `max_count` blocks and bitmaps of the index `name`, and return their count."""
    keys = [key for key, _ in islice(_iterate_values(txn, make_index_prefix(name)), max_count)]
    for key in keys:
        txn.delete_value(key)
    return len(keys)

"""Find the rows that have a term in some ranges, in a stored term index.

An index has a few levels of sorted blocks, and compressed bitmaps for the terms that many rows
have. An entry is in the index if it occurs an odd number of times in those.
"""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
from pyroaring import BitMap

from ..kernels.bits import set_bits
from .database import COLUMN, strip_checksum
from .store import ReadTransaction
from .term_search import (
    BITMAPS,
    END_RANGE,
    KEY_START,
    LEVEL,
    LEVEL_INDEX,
    MAX_KEY_BYTES,
    PREFIX_BYTES,
    VALUE_END,
    VALUE_START,
    copy_matches,
    list_values,
)
from .terms import (
    ENTRY,
    ENTRY_FIELDS,
    TERM_BYTES,
    TermRanges,
    make_entries,
    merge_entries,
    parse_bitmap,
    to_bitmap,
    to_rows,
)

_MIN_SEEKS, _MAX_SEEKS = 16, 256  # per call of the kernel
_MIN_VALUE_BYTES = 8192  # the cost of a smaller value
_BLOCK_BYTE_COST = 4  # relative to a byte of a bitmap, since the rows of a block must be sorted
_NO_FILTER = np.zeros(0, np.uint64)


def make_index_prefix(name: str) -> bytes:
    return COLUMN + hashlib.blake2b(name.encode(), digest_size=PREFIX_BYTES - 1).digest()


class TermLookup:
    """One search of the index `name`. It lists only as many values as its callers need."""

    def __init__(
        self, txn: ReadTransaction, name: str, level_sizes: list[int], ranges: TermRanges
    ) -> None:
        self._txn, self._mapped = txn, txn.view_map()
        self._bounds = ranges.view(np.uint8).reshape(2, -1, TERM_BYTES)
        levels = [BITMAPS, *(level for level, size in enumerate(level_sizes) if size)]
        self._levels = np.array(levels if ranges.size else [], np.int64)
        key = bytearray(make_index_prefix(name).ljust(MAX_KEY_BYTES + 1))
        self._search = np.zeros(3, np.int64), np.frombuffer(key, np.uint8)
        self._values, self._listed_bytes = [np.zeros((0, END_RANGE + 1), np.int64)], 0

    def measure_bytes(self, limit: float) -> float:
        """Return the cost of `find_rows` in bytes of bitmaps, or any cost above `limit`."""
        while self._listed_bytes <= limit and self._search[0][LEVEL_INDEX] < len(self._levels):
            tree, seek_count = self._txn.tree, min(_MIN_SEEKS * len(self._values) ** 2, _MAX_SEEKS)
            meta = tree.meta
            pages = np.frombuffer(self._mapped, np.uint8).reshape(-1, meta.page_bytes)
            paths = np.full((seek_count, 2, meta.main_depth), meta.main_root)
            values = np.empty((seek_count, END_RANGE + 1), np.int64)
            search = self._levels, self._bounds, *self._search
            values = values[: list_values(pages, meta.main_root, *search, paths, values)]
            tree.verify_pages(paths, self._mapped)
            sizes = values[:, VALUE_END] - values[:, VALUE_START]
            sizes[values[:, LEVEL] != BITMAPS] *= _BLOCK_BYTE_COST
            self._listed_bytes += int(np.maximum(sizes, _MIN_VALUE_BYTES).sum())
            self._values.append(values)
        return self._listed_bytes

    def _iterate_verified(self, values: np.ndarray) -> Iterator[tuple[bytes, memoryview]]:
        for offsets in values[:, KEY_START : VALUE_END + 1]:
            key_start, key_end, start, end = offsets.tolist()
            key = self._mapped[key_start:key_end].tobytes()
            yield key, strip_checksum(key, self._mapped[start:end])

    def _copy_matches(self, blocks: np.ndarray, row_filter: np.ndarray) -> np.ndarray:
        arguments = self._txn.map_address, blocks, self._bounds, row_filter
        out = np.empty(8192, np.uint8)
        while (size := copy_matches(*arguments, out)) > len(out):
            out = np.empty(size, np.uint8)
        return out[:size]

    def find_rows(self, candidates: BitMap) -> BitMap:
        """Return those of `candidates` that have a term in range."""
        self.measure_bytes(math.inf)
        rows, repeated, values = BitMap(), BitMap(), np.concatenate(self._values)
        for level in self._levels.tolist():
            if not len(level_values := values[values[:, LEVEL] == level]):
                continue
            for _, stored in self._iterate_verified(level_values):
                if level == BITMAPS:
                    rows |= parse_bitmap(stored) & candidates
            if level != BITMAPS:
                matches = self._copy_matches(level_values, _NO_FILTER).view(np.uint32)
                repeated |= rows & (level_rows := to_bitmap(matches) & candidates)
                rows |= level_rows
        if repeated:  # only an entry that is in two levels can be cancelled
            rows = (rows - repeated) | self._find_uncancelled(repeated, values)
        return rows

    def _find_uncancelled(self, candidates: BitMap, values: np.ndarray) -> BitMap:
        row_filter = np.zeros(1 << len(candidates).bit_length(), np.uint64)
        set_bits(row_filter, to_rows(candidates).astype(np.int64) % (64 * len(row_filter)), True)
        arrays = [self._copy_matches(values[values[:, LEVEL] != BITMAPS], row_filter).view(ENTRY)]
        for key, stored in self._iterate_verified(values[values[:, LEVEL] == BITMAPS]):
            term = key[PREFIX_BYTES + 1 :][:TERM_BYTES]
            arrays.append(make_entries([term], to_rows(parse_bitmap(stored) & candidates)))
        return to_bitmap(merge_entries(arrays).view(ENTRY_FIELDS)["row"]) & candidates

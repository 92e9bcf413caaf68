"""Evaluate a filter to a set of rows, and cache the result.

Each block of documents records the transaction that last wrote it. So a cached result or column
is brought up to date, in any process, by reading only the blocks that have changed since.
"""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from pyroaring import BitMap

from ..errors import InvalidInputError
from ..ingest.records import encode_json
from ..kernels.bits import allocate_bits, get_bits, set_bits
from ..parallel import make_slices
from ..results import Id
from ..storage.batched_io import BatchReader
from ..storage.document_reads import BLOCK_ROWS, DocumentTables, iterate_payloads
from ..storage.ids import ABSENT, encode_id, find_rows
from ..storage.row_sets import RowSet
from ..storage.store import ReadTransaction
from ..storage.term_reads import TermLookup
from ..storage.terms import (
    ENTRY_FIELDS,
    NO_ENTRIES,
    Postings,
    TermRanges,
    collect_rows,
    merge_entries,
    to_bitmap,
    to_rows,
)
from ..storage.version import Version
from .columns import PayloadBatches, build_entries
from .evaluator import PayloadSource
from .parser import Condition, parse_filter
from .paths import get_column_tokenizer
from .plans import Plan

SEGMENT_BLOCKS = 256
"""A column with no payload index is cached in segments of this many blocks of documents."""

INDEX_BYTES_PER_CHECK = 8 << 10
"""The bytes of bitmaps that are read in the time of one payload check."""

_WORD_CHECK_COST = 16  # a payload check that tokenizes, relative to one that does not
_CACHED_SEGMENT_COST = 8
_ROWS_PER_UNCACHED_CHECK = 16  # a column is worth caching for candidates of this density
_MIN_SCATTERED_GAP = 32  # the mean gap between rows above which direct reads beat page faults
_CACHE_BYTES, _MIN_CACHED_BYTES = 64 << 20, 4096


@dataclass(eq=False)
class FilterResult:
    version_number: int  # the version that was evaluated
    condition: Condition
    rows: RowSet  # the live matches
    # For a wide set, searches record here the lists that have no match. Otherwise it is empty.
    lists_without_matches: np.ndarray


class _Segment(NamedTuple):
    revisions: np.ndarray  # of its blocks of documents
    postings: Postings  # of all their documents, including those of deleted rows


class _SizedCache:
    """An LRU cache of a bounded size in bytes. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[Any, tuple[Any, int]] = LRUCache(_CACHE_BYTES, lambda e: e[1])

    def get(self, key: Any) -> Any:
        with self._lock:
            return self._entries.get(key, (None,))[0]

    def put(self, key: Any, value: Any, size: int) -> None:
        with self._lock:
            self._entries[key] = value, min(max(size, _MIN_CACHED_BYTES), _CACHE_BYTES // 2)


class FilterMatcher:
    """Evaluates filters on one data file, and caches their results and columns."""

    def __init__(self) -> None:
        self._filters, self._segments = _SizedCache(), _SizedCache()

    def evaluate(
        self, txn: ReadTransaction, filter_: Any, reader: BatchReader | None = None
    ) -> FilterResult:
        """`reader` reads scattered payloads, instead of the memory map."""
        try:
            text = encode_json(filter_)
            text.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"filter: expected JSON values ({error})") from None
        version = txn.version
        cache_key = text, version.meta.indexed_columns  # a text index can change what matches
        cached: FilterResult | None = self._filters.get(cache_key)
        if cached and cached.version_number == version.number:
            return cached
        condition = cached.condition if cached else parse_filter(json.loads(text))
        plan = _StoredSource(txn, self._segments, reader).plan_condition(condition)
        if cached and cached.version_number < version.number:
            result = _update_result(version, cached, plan)
        else:
            row_count = version.meta.row_count
            rows = RowSet.from_rows(to_rows(plan.find_rows(_list_all_rows(row_count))), row_count)
            result = _make_result(version, condition, rows)
        if not cached or cached.version_number < version.number:
            size = result.rows.values.nbytes + result.lists_without_matches.nbytes
            self._filters.put(cache_key, result, size + 16 * len(text))
        return result


@lru_cache(64)
def _list_all_rows(row_count: int) -> BitMap:
    return BitMap(range(row_count))


def _make_result(version: Version, condition: Condition, rows: RowSet) -> FilterResult:
    unmatched = np.zeros(len(version.tables.list_counts) if rows.is_wide else 0, np.int64)
    return FilterResult(
        version.number, condition, rows.select(version.tables.live, True), unmatched
    )


def _update_result(version: Version, cached: FilterResult, plan: Plan) -> FilterResult:
    """Return `cached` for a later `version`, by evaluating new rows and rewritten documents."""
    old, row_count = cached.rows, version.meta.row_count
    revisions = DocumentTables.from_arrays(version.arrays).revisions
    changed = BitMap(range(old.row_count, row_count))
    for start in (np.flatnonzero(revisions > cached.version_number) * BLOCK_ROWS).tolist():
        changed.add_range(start, min(start + BLOCK_ROWS, row_count))
    matches = plan.find_rows(changed) if changed else changed
    if not old.is_wide:
        rows = to_rows((to_bitmap(old.values) - changed) | matches)
        return _make_result(version, cached.condition, RowSet.from_rows(rows, row_count))
    bits, matched_rows = allocate_bits(row_count), to_rows(matches).astype(np.int64)
    bits[: len(old.values)] = old.values
    set_bits(bits, to_rows(changed - matches).astype(np.int64), False)
    set_bits(bits, matched_rows, True)
    result = _make_result(version, cached.condition, RowSet(bits, row_count))
    # A new row changes the lists that it enters, but an old row that starts to match does not.
    if old.has_rows(matched_rows[matched_rows < old.row_count]).all():
        unmatched = cached.lists_without_matches
        result.lists_without_matches[: len(unmatched)] = unmatched
    return result


class _StoredSource(PayloadSource):
    """The payloads of one version. Its plans may also match deleted rows."""

    def __init__(
        self, txn: ReadTransaction, segments: _SizedCache, reader: BatchReader | None
    ) -> None:
        super().__init__(txn.version.meta.indexed_columns)
        self._txn, self._segments, self._reader = txn, segments, reader
        self._documents = DocumentTables.from_arrays(txn.version.arrays)

    def iterate_payloads(self, rows: BitMap) -> PayloadBatches:
        numbers, live = to_rows(rows), self._txn.version.tables.live
        is_scattered = bool(rows) and rows.max() - rows.min() > _MIN_SCATTERED_GAP * len(rows)
        for span in make_slices(len(numbers), SEGMENT_BLOCKS * BLOCK_ROWS):
            batch = numbers[span].astype(np.int64)
            reader = self._reader if is_scattered else None
            yield from iterate_payloads(self._txn, batch[get_bits(live, batch)], reader)

    def find_ids(self, ids: list[Id], candidates: BitMap) -> BitMap:
        rows = find_rows(self._txn, map(encode_id, ids))
        return to_bitmap(rows[rows != ABSENT]) & candidates

    def plan_lookup(self, name: str, ranges: TermRanges) -> Plan:
        state = self._txn.version.meta.column_states.get(name)
        if state and state.next_row is None:
            lookup = TermLookup(self._txn, name, state.level_sizes, ranges)
            unit = INDEX_BYTES_PER_CHECK * (_WORD_CHECK_COST if get_column_tokenizer(name) else 1)
            return Plan(lambda limit: lookup.measure_bytes(limit * unit) / unit, lookup.find_rows)
        cost = len(self._documents.classes) / _ROWS_PER_UNCACHED_CHECK
        if self._segments.get((name, 0)):  # the first to be evicted
            cost = _CACHED_SEGMENT_COST * len(self._documents.revisions) / SEGMENT_BLOCKS
        return Plan(lambda _: cost, partial(self._search_segments, name, ranges))

    def _search_segments(self, name: str, ranges: TermRanges, candidates: BitMap) -> BitMap:
        def iterate_selections() -> Iterator[np.ndarray]:
            for blocks in make_slices(len(self._documents.revisions), SEGMENT_BLOCKS):
                yield from self._load_segment(name, blocks).select_rows(ranges)

        return collect_rows(iterate_selections()) & candidates

    def _load_segment(self, name: str, blocks: slice) -> Postings:
        """Return a segment of the column `name`, reading only the blocks that are not cached."""
        revisions = self._documents.revisions[blocks]
        cached: _Segment | None = self._segments.get((name, blocks.start))
        if cached and np.array_equal(cached.revisions, revisions):
            return cached.postings
        entries, is_current = NO_ENTRIES, np.zeros(SEGMENT_BLOCKS, bool)
        if cached:
            count = min(len(revisions), len(cached.revisions))
            is_current[:count] = revisions[:count] == cached.revisions[:count]
            entries = cached.postings.to_entries()
            entries = entries[
                is_current[entries.view(ENTRY_FIELDS)["row"] // BLOCK_ROWS - blocks.start]
            ]
        rows = np.arange(blocks.start * BLOCK_ROWS, blocks.stop * BLOCK_ROWS)
        rows = rows[
            ~is_current[rows // BLOCK_ROWS - blocks.start] & (self._documents.classes[rows] > 0)
        ]
        new_entries = build_entries(name, iterate_payloads(self._txn, rows))
        postings = Postings.from_entries(merge_entries([entries, new_entries]))
        self._segments.put(
            (name, blocks.start), _Segment(revisions.copy(), postings), postings.nbytes
        )
        return postings

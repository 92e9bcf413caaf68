"""Search and read one data file, within one read transaction."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, islice
from typing import Any

import numpy as np

from ..collection.backend import CollectionReader, FilterState, ScanResult
from ..collection.schema import CollectionSchema
from ..config import SearchOptions
from ..dense.search.executor import QueryExecutor
from ..dense.search.planner import get_max_calibrated_recall
from ..dense.search.workspace import ResultBuffer
from ..filters.matcher import FilterMatcher
from ..ingest.records import Records
from ..kernels.bits import get_bits, set_bits
from ..query.scores import get_score_sign
from ..results import Filter, Hits, Id, Page, Payload, Row
from ..storage.database import INTEGER_ID
from ..storage.document_reads import read_payloads
from ..storage.ids import ABSENT, encode_id, find_rows, scan_ids
from ..storage.row_sets import RowSet
from ..storage.rows import iterate_records, iterate_row_batches, read_records, read_rows
from ..storage.store import ReadTransaction
from ..storage.version import COPIED
from .calibration import get_held_out_rows, read_calibration_queries, read_tuning_queries

_MAX_MATCHES_TO_SORT, _IDS_PER_BATCH = 4096, 1024
_EXPORT_BATCH_ROWS = 128  # with more payloads alive, garbage collection takes most of the time


class LocalReader(CollectionReader):
    """A shard's rows are primary rows, or copies of rows whose primary shard is another one."""

    def __init__(
        self, txn: ReadTransaction, executor: QueryExecutor, schema: CollectionSchema
    ) -> None:
        self._txn, self.executor, self.schema = txn, executor, schema

    def __exit__(self, *exception: Any) -> None:
        self._txn.__exit__(*exception)

    def search(self, query: Any, options: SearchOptions) -> Hits:
        options = self._limit_recall(options) if options.min_recall else options
        return self.executor.search_one(self._txn, query, options)

    def search_batch(self, queries: Any, options: SearchOptions) -> list[Hits]:
        options = self._limit_recall(options) if options.min_recall else options
        # The empty batch validates the options, even if there are no queries.
        results = self.executor.search_batch(self._txn, np.zeros((0, 1)), options)
        for batch in self.encode(queries).read_chunks():
            vectors = np.array(batch, np.float64, order="C")
            results += self.executor.search_batch(self._txn, vectors, options)
        return results

    def _limit_recall(self, options: SearchOptions) -> SearchOptions:
        limit = get_max_calibrated_recall(self._txn.version, options.k)
        recall = max(min(options.recall or 1.0, limit), options.min_recall or 0.0)
        return options if recall == options.recall else options._replace(recall=recall)

    def scan_rows(
        self, queries: np.ndarray, k: int, filter_: Filter | None, start: int, stop: int
    ) -> ScanResult:
        row_count = self._txn.version.meta.row_count
        rows = self._match_rows(filter_).list_rows(start, stop)
        rows = self._drop_copies(rows) if COPIED in self._txn.version.arrays else rows
        results = ResultBuffer.allocate(len(queries), min(k, len(rows)))
        if len(rows):
            searcher = self.executor.searcher.with_scanned_rows(rows)
            searcher.search_into(np.array(queries, np.float64, order="C"), None, results)
        return ScanResult(get_score_sign(self.metric) * results.scores, stop >= row_count)

    def find_rows(self, ids: list[Id]) -> np.ndarray:
        """Return each id's row number, or ABSENT."""
        return find_rows(self._txn, map(encode_id, ids))

    def select_rows(self, ids: list[Id] | None, filter_: Filter | None = None) -> np.ndarray:
        """Return the numbers of the live rows with these ids or this filter, in ascending order."""
        if ids is None:
            return self._match_rows(filter_).list_rows()
        rows = self.find_rows(ids)
        return np.unique(rows[rows != ABSENT])

    def _match_rows(self, filter_: Filter | None, primary_only: bool = False) -> RowSet:
        version = self._txn.version
        if filter_ is None:
            rows = RowSet(version.arrays["live"], version.meta.row_count)
        else:
            rows = self.executor.match_filter(self._txn, filter_).rows
        has_copies = primary_only and COPIED in version.arrays
        return rows.select(version.arrays[COPIED], False) if has_copies else rows

    def _drop_copies(self, rows: np.ndarray) -> np.ndarray:
        return rows[~get_bits(self._txn.version.arrays[COPIED], rows)]

    def _read_rows(self, rows: np.ndarray) -> list[Row]:
        if len(rows) == 1:  # np.unique would take longer than the read
            return read_rows(self._txn, rows)
        distinct, order = np.unique(rows, return_inverse=True)
        return list(map(read_rows(self._txn, distinct).__getitem__, order.tolist()))

    def retrieve(self, ids: list[Id]) -> list[Row | None]:
        numbers = self.find_rows(ids)
        rows = iter(self._read_rows(numbers[numbers != ABSENT]))
        return [None if number == ABSENT else next(rows) for number in numbers.tolist()]

    def retrieve_primary(self, ids: list[Id]) -> list[Row]:
        return read_rows(self._txn, self._drop_copies(self.select_rows(ids)))

    def retrieve_primary_payloads(self, ids: list[Id]) -> tuple[list[Id], list[Payload | None]]:
        """Return those of the distinct `ids` that have a primary row here, and their payloads."""
        ids_by_row = dict(zip(self.find_rows(ids).tolist(), ids, strict=True))
        rows = self._drop_copies(np.array(sorted(ids_by_row.keys() - {ABSENT}), np.int64))
        return [ids_by_row[row] for row in rows.tolist()], read_payloads(self._txn, rows)

    def count(self, filter_: Filter | None) -> int:
        if filter_ is None:
            return self._txn.version.meta.count
        return self._match_rows(filter_).count

    def count_primary(self, filter_: Filter | None) -> int:
        return self._match_rows(filter_, primary_only=True).count

    def scan_keys(
        self, filter_: Filter | None, limit: int, offset: Id | None
    ) -> list[tuple[bytes, int]]:
        """Return the encoded id and row number of the first matches from `offset`, in id order."""
        start = INTEGER_ID if offset is None else encode_id(offset)
        match_count, pairs = self.count(filter_), scan_ids(self._txn, start)
        limit = min(limit, match_count)
        if filter_ is None:
            return list(islice(pairs, limit))
        matches, page = self._match_rows(filter_), list[tuple[bytes, int]]()
        # A scan of the id table takes about limit * count / match_count ids to fill the page.
        if match_count <= max(_MAX_MATCHES_TO_SORT, math.isqrt(limit * self.count(None))):
            for rows in iterate_row_batches(self._txn, matches):
                keys = map(encode_id, read_records(self._txn, rows).unpack_ids())
                page += (pair for pair in zip(keys, rows.tolist(), strict=True) if pair[0] >= start)
            return sorted(page)[:limit]
        while len(page) < limit and (batch := list(islice(pairs, _IDS_PER_BATCH))):
            page += compress(batch, matches.has_rows(np.array([row for _, row in batch])))
        return page[:limit]

    def scroll(self, filter_: Filter | None, limit: int, offset: Id | None) -> Page:
        numbers = [row for _, row in self.scan_keys(filter_, limit + 1, offset)]
        rows = self._read_rows(np.array(numbers, np.int64))
        return Page(rows[:limit], rows[limit].id if len(rows) > limit else None)

    def export(self, filter_: Filter | None) -> Iterator[Row]:
        matches = self._match_rows(filter_, primary_only=True)
        for rows in iterate_row_batches(self._txn, matches, _EXPORT_BATCH_ROWS):
            yield from read_rows(self._txn, rows)

    def export_records(self, filter_: Filter | None, drop_pages: bool = False) -> Iterator[Records]:
        """Yield the matching primary rows in their stored form."""
        return iterate_records(self._txn, self._match_rows(filter_, primary_only=True), drop_pages)

    def scan_records(self) -> Iterator[Records]:
        """Yield every row in id order, copies included."""
        pairs = scan_ids(self._txn)
        while numbers := [row for _, row in islice(pairs, 256)]:
            rows, order = np.unique(numbers, return_inverse=True)
            yield read_records(self._txn, rows).take(order)

    def sample_rows(self, count: int | None = None) -> list[Row]:
        """Return rows that took no part in clustering. With `count`, they are primary rows."""
        rows = get_held_out_rows(self._txn)
        rows = np.sort(rows if count is None else self._drop_copies(rows)[:count])
        parts = self._txn.iterate_random_reads(len(rows), self.executor.searcher.is_direct)
        return [row for part in parts for row in read_rows(self._txn, rows[part])]

    def hide_ids(self, ids: list[Id]) -> None:
        """Search from now on as if these points had been deleted."""
        parts = self._txn.iterate_random_reads(len(ids), self.executor.searcher.is_direct)
        self._hide_rows(np.concatenate([self.select_rows(ids[part]) for part in parts]))

    def _hide_rows(self, rows: np.ndarray) -> None:
        version = self._txn.version
        set_bits(live := version.arrays["live"].copy(), rows, False)
        count, changes = version.meta.count - len(rows), version.meta.changes + len(rows)
        meta = version.meta.model_copy(update={"count": count, "changes": changes})
        self._txn.version = replace(version, meta=meta, arrays={**version.arrays, "live": live})
        self.executor = QueryExecutor(self._txn, "cached", self.executor)
        self.executor.matcher = FilterMatcher()  # the shared one caches by version number

    def hold_out_queries(self, count: int) -> np.ndarray:
        """Return calibration queries. If they are rows, later searches do not return those."""
        queries, rows = read_calibration_queries(self._txn)
        if rows is not None:
            self._hide_rows(rows[:count])
        return queries[:count].astype(np.float64)

    def get_tuning_queries(self) -> np.ndarray | None:
        return read_tuning_queries(self._txn)

    def get_metadata(self) -> dict[str, Any]:
        return self._txn.version.meta.metadata

    def get_filter_state(self) -> FilterState:
        # A rebuild may reuse an earlier file's inode, but not its name.
        version_id = f"{self._txn.store.path.name}:{self.get_version_id()}"
        return FilterState(version_id, self._txn.version.meta.indexed_columns)

    def get_shard_readers(self) -> list[LocalReader]:
        return [self]

    def get_version_id(self) -> object:
        """Return a value that changes with every write."""
        return self._txn.store.file_id, self._txn.version.number

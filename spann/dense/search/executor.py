"""Execute queries on one version of an index: plan, search, and convert the results to hits."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...config import IoMode, SearchOptions
from ...errors import InvalidInputError
from ...filters.matcher import FilterMatcher, FilterResult
from ...ingest.queries import check_query
from ...ingest.records import unpack_documents
from ...parallel import map_balanced
from ...results import Cost, Hits
from ...storage.batched_io import BYTES_READ, POLLS_LEFT, READS
from ...storage.document_reads import DocumentTables, read_document_array
from ...storage.store import ReadTransaction
from ..snapshot import make_snapshot
from .planner import plan_search
from .probe import probe_lists
from .searcher import ScratchBuffers, ScratchPool, Searcher, open_direct_file
from .workspace import COMPLETE, ResultBuffer, SearchParams

_MAX_PLANS = 16
_READING_THREADS_PER_CORE = 3  # so that a core has work while a query waits for the disk
_POLL_COUNT = 3000
"""Blocking adds 10% to a cold search, so one with no concurrent readers polls this often first."""


class _Plan(NamedTuple):
    k: int
    searcher: Searcher
    params: SearchParams | None  # None for an exact scan


class QueryExecutor:
    """Searches the version of `txn`, reusing the caches and buffers of `previous` if possible."""

    def __init__(
        self,
        txn: ReadTransaction,
        io: IoMode,
        previous: QueryExecutor | None,
        max_mapped_bytes: int = 2**63,
    ) -> None:
        self.version, self.env, meta = txn.version, txn.env, txn.version.meta
        self.spec = meta.layout.spec
        if previous and previous.env is self.env:  # a fork or a new data file changes `env`
            self.matcher: FilterMatcher = previous.matcher
            self._pool: ScratchPool = previous._pool
        else:
            self.matcher, self._pool = FilterMatcher(), ScratchPool(txn.map_address)
        limit = min(max_mapped_bytes, meta.serving_memory or max_mapped_bytes)
        if isinstance(self._pool.source, int) and (file := open_direct_file(txn, io, limit)):
            self._pool = ScratchPool(file)
        self.searcher = Searcher(make_snapshot(self.version), self._pool, meta.longest_list)
        self._query_shape, self._has_documents = (self.spec.dim,), meta.has_documents
        self._documents = DocumentTables.from_arrays(self.version.arrays)
        self._plans: dict[Any, _Plan] = {}

    def search_one(self, txn: ReadTransaction, query: Any, options: SearchOptions) -> Hits:
        """Validate and search `query`. With no filter, a fast path minimizes Python overhead."""
        is_vector = type(query) is np.ndarray and query.shape == self._query_shape
        if options.filter is None and is_vector and query.dtype.kind in "fiu":
            _, searcher, params = self._get_plan(options, None)
            if params:
                buffers = searcher.acquire_buffers(params)
                buffers.queries[0], scratch = query, buffers.workspace
                if searcher.is_direct and len(txn.store.database.open_transactions) == 1:
                    scratch.reader.state[POLLS_LEFT] = _POLL_COUNT
                try:
                    probe_lists(searcher.snapshot, scratch, params, buffers.queries, buffers.output)
                except InvalidInputError:
                    check_query(query, self.spec.dim)  # raises it again, with a message
                lists, bytes_read, reads, status = buffers.costs.tolist()
                if status != COMPLETE:
                    queries, results = buffers.queries.copy(), copy.deepcopy(buffers.output)
                    searcher.release_buffers(buffers)  # so that the next attempt reuses them
                    searcher.repeat_queries(queries, params, results)
                    return self.make_hits(results, options.with_payloads)[0]
                ids, cost = buffers.ids.tolist(), tuple.__new__(Cost, (lists, bytes_read, reads, 1))
                hits = Hits(ids, buffers.scores.tolist(), [None] * len(ids), cost)
                if self._has_documents:
                    self._add_documents(hits, buffers, buffers.tags, options.with_payloads)
                searcher.release_buffers(buffers)
                return hits
        elif options.filter is None and not is_vector:
            return self.search_one(txn, check_query(query, self.spec.dim)[0], options)
        return self.search_batch(txn, check_query(query, self.spec.dim), options)[0]

    def search_batch(
        self, txn: ReadTransaction, queries: np.ndarray, options: SearchOptions
    ) -> list[Hits]:
        """Search validated, C-ordered float64 `queries`."""
        matches = None if options.filter is None else self.match_filter(txn, options.filter)
        (k, searcher, params), order = self._get_plan(options, matches), np.arange(len(queries))
        threads_per_core = 1
        if params and searcher.should_cache_reads(len(queries)):
            order, threads_per_core = searcher.order_by_locality(queries), _READING_THREADS_PER_CORE

        def search_chunk(chunk: slice) -> list[Hits]:
            results = ResultBuffer.allocate(chunk.stop - chunk.start, k)
            if k:
                searcher.search_into(queries[order[chunk]], params, results)
            return self.make_hits(results, options.with_payloads)

        chunks = map_balanced(len(queries), search_chunk, 1, 128, threads_per_core)
        results = [hits for chunk in chunks for hits in chunk]
        return [results[index] for index in order.argsort().tolist()]

    def match_filter(self, txn: ReadTransaction, filter_: Any) -> FilterResult:
        if not self.searcher.is_direct:
            return self.matcher.evaluate(txn, filter_)
        buffers = self.searcher.acquire_buffers(None)
        matches = self.matcher.evaluate(txn, filter_, buffers.workspace.reader)
        self.searcher.release_buffers(buffers)
        return matches

    def _get_plan(self, options: SearchOptions, matches: FilterResult | None) -> _Plan:
        key = options if matches is None else (options._replace(filter=None), matches)
        try:
            return self._plans[key]
        except KeyError, TypeError:
            settings = options.parse_settings()
        searcher, count = self.searcher, self.version.meta.count
        params = plan_search(self.version, settings, matches, searcher.is_direct)
        if matches is not None:
            rows, count = matches.rows, matches.rows.count
            if not rows.is_wide:
                searcher = searcher.with_scanned_rows(rows.values)
            if rows.is_wide or params:
                searcher = searcher.with_live_rows(rows.to_bits())
        plan = _Plan(min(settings.k, count), searcher, params)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        with suppress(TypeError):  # a valid number may be a 0-d array, which is unhashable
            self._plans[key] = plan
        return plan

    def make_hits(self, results: ResultBuffer, with_payloads: bool) -> list[Hits]:
        """Convert `results` to hits, reading their string ids and payloads."""
        _, id_hashes, tags = results.best
        ids = id_hashes.view(np.uint64).tolist()
        columns = ids, results.scores.tolist(), results.costs.tolist()
        all_hits = [
            Hits(ids, scores, [None] * len(ids), Cost(lists, size, reads))
            for ids, scores, (lists, size, reads, _) in zip(*columns, strict=True)
        ]
        if self._has_documents and id_hashes.size:
            buffers = self.searcher.acquire_buffers(None)
            for i, hits in enumerate(all_hits):
                self._add_documents(hits, buffers, tags[i], with_payloads)
            self.searcher.release_buffers(buffers)
        return all_hits

    def _add_documents(
        self, hits: Hits, buffers: ScratchBuffers, tags: np.ndarray, with_payloads: bool
    ) -> None:
        """Add the string ids and payloads of the rows in `tags` to `hits`, with their cost."""
        reader = buffers.workspace.reader
        array = read_document_array(reader, self._documents, tags, with_payloads, buffers.documents)
        unpack_documents(array, hits.ids, hits.payloads if with_payloads else hits.payloads.copy())
        state, (lists, bytes_read, reads, _) = reader.state.tolist(), hits.cost
        hits.cost = Cost(lists, bytes_read + state[BYTES_READ], reads + state[READS])

"""Run the search kernels on one snapshot, from any number of threads."""

import copy
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ...config import IoMode
from ...errors import UnsupportedError
from ...parallel import map_balanced
from ...storage.batched_io import BatchReader, DirectFile, add_read_cache, create_mapped_reader
from ...storage.buffers import HUGE_PAGE
from ...storage.layout import ROW_HEADER_BYTES, get_list_bytes, get_row_bytes
from ...storage.row_reads import MAX_ROW_READ_BYTES, copy_rows_in_batches
from ...storage.store import ReadTransaction
from ...system import get_memory_limit
from ..centroids.assignment import NO_LIST, assign_lists
from ..snapshot import Snapshot
from .candidates import Candidates
from .exact import search_exact
from .prefilter import MIN_PREFILTER_QUERIES, Prefilter, search_prefiltered
from .probe import probe_lists
from .workspace import (
    BYTES,
    LISTS,
    NEEDS_EXACT_SCAN,
    NEEDS_MORE_CANDIDATES,
    REQUESTS,
    STATUS,
    ResultBuffer,
    SearchParams,
    Workspace,
)

_QUERIES_PER_CHUNK = 256
_MIN_CACHED_BATCH, _LOCALITY_BEAM = 8, 4
_ALIGNMENT_PADDING = 8192
_DOCUMENT_BYTES = 64 << 10


class ScratchBuffers:
    """A workspace, and preallocated views for one query: creating them would add 20% latency."""

    def __init__(self, snapshot: Snapshot, reader: BatchReader) -> None:
        self.workspace, self.shape = Workspace.allocate(snapshot, reader), (0, 0, 0)
        self.max_lists = len(self.workspace.traversal.frontier) - 1
        self.max_read, self.queries = len(reader.buffer), np.zeros((1, snapshot.layout.spec.dim))
        self.documents = np.empty(_DOCUMENT_BYTES, np.uint8)

    def resize(self, params: SearchParams) -> None:
        self.shape, candidates = params[:3], Candidates.allocate(*params[1:3])
        self.workspace = self.workspace._replace(candidates=candidates)
        self.output = ResultBuffer.allocate(1, params.k)
        self.id_hashes, self.tags = self.output.best.ids[0], self.output.best.tags[0]
        self.ids, self.scores = self.id_hashes.view(np.uint64), self.output.scores[0]
        self.costs = self.output.costs[0]


def open_direct_file(txn: ReadTransaction, io: IoMode, max_mapped_bytes: int) -> DirectFile | None:
    """Open the data file for direct I/O, or return None if the memory map should be used."""
    if io == "direct":
        return DirectFile(txn.store.path)
    database = txn.store.database
    if io == "auto" and database.get_used_bytes() > min(get_memory_limit() // 2, max_mapped_bytes):
        with suppress(UnsupportedError):
            return DirectFile(txn.store.path)
    return None


class ScratchPool:
    """The idle scratch buffers of one data file, shared by all of its versions."""

    def __init__(self, source: DirectFile | int) -> None:
        """`source` is the open file, or the address of its memory map."""
        self.source = source
        self.idle: list[ScratchBuffers] = []
        _pools.add(self)

    def create_reader(self, max_read_bytes: int) -> BatchReader:
        if isinstance(self.source, int):
            return create_mapped_reader(self.source)
        return self.source.create_reader(max_read_bytes)


class Searcher:
    _scanned_rows = np.zeros(0, np.int64)

    def __init__(self, snapshot: Snapshot, pool: ScratchPool, longest_list: int) -> None:
        self.snapshot, self._pool, self.release_buffers = snapshot, pool, pool.idle.append
        self._list_count = len(snapshot.centroids.links)
        self.is_direct = not isinstance(pool.source, int)
        list_bytes = get_list_bytes(snapshot.layout, longest_list)
        self._max_read = self.is_direct and list_bytes + _ALIGNMENT_PADDING

    def with_live_rows(self, bitmap: np.ndarray) -> Searcher:
        searcher = copy.copy(self)
        searcher.snapshot = self.snapshot.with_live_rows(bitmap)
        return searcher

    def with_scanned_rows(self, rows: np.ndarray) -> Searcher:
        """Return a searcher whose exact scans score only one or more ascending live `rows`."""
        searcher = copy.copy(self)
        searcher._scanned_rows = rows
        return searcher

    def search(
        self, queries: np.ndarray, k: int, params: SearchParams | None, may_scan: bool = True
    ) -> ResultBuffer:
        """Run `search_into` on all cores."""
        results = ResultBuffer.allocate(len(queries), k)

        def search_chunk(chunk: slice) -> None:
            self.search_into(queries[chunk], params, results.slice_rows(chunk), may_scan)

        map_balanced(len(queries), search_chunk, min_size=1, max_size=_QUERIES_PER_CHUNK)
        return results

    def search_into(
        self,
        queries: np.ndarray,
        params: SearchParams | None,
        results: ResultBuffer,
        may_scan: bool = True,
    ) -> None:
        """Search C-ordered float64 `queries` on the calling thread, exactly if `params` is None.

        Without `may_scan`, a query whose lists would cost more than an exact scan gets no hits,
        and keeps the status NEEDS_EXACT_SCAN.
        """
        with self.use_workspace(params, len(queries)) as scratch:
            if params:
                probe_lists(self.snapshot, scratch, params, queries, results)
            elif len(queries) >= MIN_PREFILTER_QUERIES:
                prefilter = Prefilter.allocate(
                    self.snapshot.layout.spec, queries, len(scratch.rows)
                )
                search_prefiltered(self.snapshot, scratch, self._scanned_rows, prefilter, results)
            else:
                search_exact(self.snapshot, scratch, self._scanned_rows, queries, results)
        if params and results.costs[:, STATUS].any():
            self.repeat_queries(queries, params, results, may_scan)

    def repeat_queries(
        self,
        queries: np.ndarray,
        params: SearchParams,
        results: ResultBuffer,
        may_scan: bool = True,
    ) -> None:
        """Search again each query that is not complete, and add to its costs."""
        retries: dict[int, SearchParams | None] = {NEEDS_MORE_CANDIDATES: params.widen()}
        if may_scan:
            retries[NEEDS_EXACT_SCAN] = None
        for status, retry_params in retries.items():
            if len(indices := np.flatnonzero(results.costs[:, STATUS] == status)):
                retry, costs = ResultBuffer.allocate(len(indices), params.k), results.costs[indices]
                self.search_into(queries[indices], retry_params, retry, may_scan)
                retry.costs[:, [BYTES, REQUESTS]] += costs[:, [BYTES, REQUESTS]]
                retry.costs[:, LISTS] = np.maximum(retry.costs[:, LISTS], costs[:, LISTS])
                results.put_rows(indices, retry)

    def read_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors of the ascending stored `rows`."""
        layout, _, _, tables = self.snapshot
        buffers = self.acquire_buffers(None)
        records = np.empty((len(rows), get_row_bytes(layout.spec)), np.uint8)
        copy_rows_in_batches(layout, tables, buffers.workspace.reader, rows, records)
        self.release_buffers(buffers)
        return layout.spec.unpack(records[:, ROW_HEADER_BYTES:])

    def should_cache_reads(self, batch_size: int) -> bool:
        return self.is_direct and batch_size >= _MIN_CACHED_BATCH and self._max_read <= HUGE_PAGE

    def order_by_locality(self, queries: np.ndarray) -> np.ndarray:
        """Return an order in which adjacent queries share lists: near centroids have near ids."""
        _, space, centroids, _ = self.snapshot
        primary_lists = np.full(len(queries), NO_LIST)
        points = space.project_rows(queries)
        return assign_lists(centroids, points, primary_lists, 1, _LOCALITY_BEAM)[:, 0].argsort()

    @contextmanager
    def use_workspace(self, params: SearchParams | None, batch_size: int) -> Iterator[Workspace]:
        """Yield a workspace for a batch of queries, which share their list reads if possible."""
        buffers = self.acquire_buffers(params)
        scratch = buffers.workspace
        if params and self.should_cache_reads(batch_size):
            max_read = max(self._max_read, MAX_ROW_READ_BYTES + _ALIGNMENT_PADDING)
            scratch = scratch._replace(reader=add_read_cache(scratch.reader, max_read))
        yield scratch
        self.release_buffers(buffers)

    def acquire_buffers(self, params: SearchParams | None) -> ScratchBuffers:
        """Return buffers that fit `params`.

        Call `release_buffers` only on success: after an error, reads may still be in flight.
        """
        try:
            buffers = self._pool.idle.pop()
        except IndexError:
            buffers = None
        if buffers is None or buffers.max_read < self._max_read:
            buffers = ScratchBuffers(self.snapshot, self._pool.create_reader(self._max_read))
        elif buffers.max_lists < self._list_count:
            buffers = ScratchBuffers(self.snapshot, buffers.workspace.reader)
        if params and params[:3] != buffers.shape:
            buffers.resize(params)
        return buffers


_pools: weakref.WeakSet[ScratchPool] = weakref.WeakSet()


def _clear_pools() -> None:
    """Discard the parent's buffers in a forked child, which does not inherit AIO contexts."""
    for pool in _pools:
        pool.idle.clear()


os.register_at_fork(after_in_child=_clear_pools)

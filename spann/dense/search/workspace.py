"""The parameters, scratch memory and result buffers of the search kernels."""

from typing import NamedTuple

import numpy as np

from ...kernels.code_simd import CODE_LANES, TABLE_BYTES_PER_CODE_BYTE
from ...kernels.memory import allocate_aligned
from ...kernels.topk import Heap
from ...storage.batched_io import QUEUE_DEPTH, BatchReader
from ...storage.layout import MAX_OUTLIER_ROWS, get_code_bytes, get_list_bytes, get_row_stride
from ...storage.row_reads import MAX_ROW_READ_BYTES
from ..centroids.traversal import Traversal
from ..snapshot import Snapshot
from .candidates import Candidates

DELTAS_PER_BATCH = 64
ENTRIES_PER_MASK = 64
MAX_MARGIN = 4.0

READ, SCANNED, VISITED, IS_EXHAUSTED = range(4)
"""Counters of a query's lists: read; scanned, as they held a live row; read or skipped."""


class SearchParams(NamedTuple):
    k: int
    tracked_count: int  # the best candidates, over which the miss score is computed; at least k
    capacity: int  # candidates of any quality
    initial_lists: int  # read in the first round
    max_miss_score: float  # above it, the query reads more lists
    margin: float  # keep an estimate within this many standard errors of the tracked candidates
    max_lost: float  # the expected number of neighbors that the rerank may leave out
    linked_rows: int  # the rows below it have neighbor lists; at 0, none is followed
    beam: int  # how many of the best candidates have their neighbor lists followed
    max_scanned: int  # beyond this many lists, an exact scan is cheaper
    max_visited: int  # the same, counting lists with no live row too
    # (lists,) int64, or empty: caches, across queries, the version of each list that had no live
    # row. It saves reads, and never changes a result.
    empty_lists: np.ndarray = np.zeros(0, np.int64)

    def widen(self) -> SearchParams:
        """Return the parameters for a query that needs more candidates."""
        return self._replace(capacity=8 * self.capacity, margin=max(self.margin, MAX_MARGIN))


class Workspace(NamedTuple):
    """One thread's scratch memory."""

    reader: BatchReader
    traversal: Traversal
    candidates: Candidates
    counters: np.ndarray  # (4,) int64
    query_buffer: np.ndarray  # (dim,) float32: space for the query in a narrower dtype
    point: np.ndarray  # (width,) float32: the query in the routing space
    residual: np.ndarray  # (width,) float32
    lookup_tables: np.ndarray  # (2, bytes) uint8: of `residual`, and of `point`
    block_values: np.ndarray  # (3, ENTRIES_PER_MASK) float32: estimates, deviations, and zeros
    products: np.ndarray  # (CODE_LANES,) int32
    queued_lists: np.ndarray  # (QUEUE_DEPTH,) int64: the packed centroid of each read request
    deltas: np.ndarray  # uint8: a batch of deltas, in the layout of a list
    rows: np.ndarray  # (staged,) int64
    records: np.ndarray  # (staged, row bytes) uint8: verified copies of those rows

    @staticmethod
    def allocate(snapshot: Snapshot, reader: BatchReader) -> Workspace:
        """Return a workspace with no room for candidates, which suffices for an exact search."""
        layout, row_bytes = snapshot.layout, get_row_stride(snapshot.layout)
        staged_count = max(MAX_ROW_READ_BYTES // row_bytes, MAX_OUTLIER_ROWS)
        table_bytes = TABLE_BYTES_PER_CODE_BYTE * get_code_bytes(layout)
        offsets, lengths = np.zeros((2, max(QUEUE_DEPTH, staged_count)), np.int64)
        return Workspace(
            reader=reader._replace(offsets=offsets, lengths=lengths),
            traversal=Traversal.allocate(snapshot.centroids),
            candidates=Candidates.allocate(0, 0),
            counters=np.zeros(4, np.int64),
            query_buffer=allocate_aligned(layout.spec.dim, np.float32),
            point=allocate_aligned(layout.width, np.float32),
            residual=allocate_aligned(layout.width, np.float32),
            lookup_tables=allocate_aligned((2, table_bytes), np.uint8),
            block_values=allocate_aligned((3, ENTRIES_PER_MASK), np.float32),
            products=allocate_aligned(CODE_LANES, np.int32),
            queued_lists=np.zeros(QUEUE_DEPTH, np.int64),
            deltas=np.zeros(get_list_bytes(layout, DELTAS_PER_BATCH), np.uint8),
            rows=np.zeros(staged_count, np.int64),
            records=np.empty((staged_count, row_bytes), np.uint8),
        )


LISTS, BYTES, REQUESTS, STATUS = range(4)
COMPLETE, NEEDS_MORE_CANDIDATES, NEEDS_EXACT_SCAN = range(3)


class ResultBuffer(NamedTuple):
    """The results of a batch of queries."""

    best: Heap  # (queries, k), nearest first: id hashes, with their records' tags
    scores: np.ndarray  # (queries, k) float64
    costs: np.ndarray  # (queries, 4) int64: columns LISTS, BYTES, REQUESTS and STATUS

    @staticmethod
    def allocate(count: int, k: int) -> ResultBuffer:
        costs = np.zeros((count, 4), np.int64)
        return ResultBuffer(Heap.allocate((count, k)), np.empty((count, k)), costs)

    def slice_rows(self, span: slice) -> ResultBuffer:
        best = Heap(*(column[span] for column in self.best))
        return ResultBuffer(best, self.scores[span], self.costs[span])

    def put_rows(self, indices: np.ndarray, source: ResultBuffer) -> None:
        targets, sources = ((*buffer.best, *buffer[1:]) for buffer in (self, source))
        for target, values in zip(targets, sources, strict=True):
            target[indices] = values

"""Score the best candidates from their stored vectors, and follow their neighbor lists."""

from ...kernels import topk
from ...kernels.distances import PreparedQuery, compute_distance_key
from ...kernels.jit import jitable, to_int64
from ...kernels.topk import Heap
from ...storage.layout import ROW_HEADER_BYTES, get_row_bytes
from ...storage.row_reads import fetch_row, queue_rows
from ..centroids.space import key_to_squared_distance
from ..snapshot import Snapshot
from .candidates import rank_candidates, set_distance
from .exact import insert_record
from .scan import TabulatedQuery, scan_neighbors, tabulate_vector
from .selection import (
    compute_normal_quantile,
    count_unscored,
    has_uncertain,
    measure_exposure,
    select_best,
    select_uncertain,
)
from .workspace import SearchParams, Workspace

# A round of reads must be worth its latency. So an expansion ends with this many of the beam
# unscored, and a rerank starts no round until it would lose this many times its budget.
_MAX_UNSCORED, _TOLERANCE = 2, 2.5


@jitable
def _score_selected(
    snapshot: Snapshot,
    scratch: Workspace,
    params: SearchParams,
    queries: tuple[PreparedQuery, TabulatedQuery],
    count: int,
    best: Heap,
) -> None:
    """Score the `count` selected rows. With a tabulated query, also scan their neighbor lists."""
    (query, tabulated), layout = queries, snapshot.layout
    while count:
        rows, expand = scratch.rows[: min(count, len(scratch.rows))], tabulated.address != 0
        for i in range(len(rows)):
            rows[i] = topk.pop_smallest(scratch.candidates.selected, count - i)
        cursor = queue_rows(layout, snapshot.tables, scratch.reader, rows, scratch.records, expand)
        for i, row in enumerate(rows):
            record, cursor = fetch_row(layout, scratch.reader, cursor, row, scratch.records[i])
            key = compute_distance_key(layout.spec, query, record + ROW_HEADER_BYTES)
            insert_record(best, key, record)
            distance = max(key_to_squared_distance(snapshot.space, query.inverse_norm, key), 0.0)
            set_distance(scratch.candidates, row, distance)
            if expand:
                address = record + get_row_bytes(layout.spec)
                scan_neighbors(snapshot, scratch, params.margin, tabulated, distance, address)
        count -= len(rows)
    rank_candidates(scratch.candidates)


@jitable
def expand_candidates(
    snapshot: Snapshot, scratch: Workspace, params: SearchParams, query: PreparedQuery, best: Heap
) -> None:
    """Score the best candidates and scan their neighbor lists, until few of them are unscored."""
    candidates = scratch.candidates
    tabulated = tabulate_vector(scratch.point, snapshot.layout.bits, scratch.lookup_tables[1])
    while (
        count_unscored(candidates, params.k)
        or count_unscored(candidates, params.beam) > _MAX_UNSCORED
    ):
        count = select_best(candidates, params.beam, 0)
        _score_selected(snapshot, scratch, params, (query, tabulated), count, best)


@jitable
def rerank_candidates(
    snapshot: Snapshot, scratch: Workspace, params: SearchParams, query: PreparedQuery, best: Heap
) -> None:
    """Add exact scores to `best`, until the unscored candidates can hardly change it.

    A true neighbor is left out if its estimate is more than z standard errors beyond the k-th
    distance. The best candidates show how many are exposed to that, which gives z.
    """
    candidates, queries = scratch.candidates, (query, TabulatedQuery(to_int64(0), 0.0, 0.0))
    while True:
        limit, exposure = measure_exposure(candidates, params.k)
        count, tail = select_best(candidates, params.k, 0), params.max_lost / exposure
        if not count and not has_uncertain(
            candidates, limit, compute_normal_quantile(_TOLERANCE * tail)
        ):
            return
        count = select_uncertain(candidates, limit, compute_normal_quantile(tail), count)
        _score_selected(snapshot, scratch, params, queries, count, best)

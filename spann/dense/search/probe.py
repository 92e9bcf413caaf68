"""The approximate search: read lists, nearest first, until few neighbors can be missing; rerank."""

import numpy as np

from ...config import MAX_VECTOR_VALUE
from ...errors import InvalidInputError
from ...kernels import topk
from ...kernels.distances import PreparedQuery, prepare_query
from ...kernels.jit import inline, jitable, monomorphic_kernel, to_int64
from ...kernels.topk import Heap
from ...storage.batched_io import BYTES_READ, READS
from ..centroids.space import key_to_squared_distance, project_vector
from ..snapshot import Snapshot
from .candidates import SIZE, compute_miss_score, is_full, rank_candidates
from .exact import finalize_result, score_unlisted_rows
from .list_reads import read_lists, read_minority_lists, start_search
from .rerank import expand_candidates, rerank_candidates
from .workspace import (
    BYTES,
    COMPLETE,
    IS_EXHAUSTED,
    LISTS,
    MAX_MARGIN,
    NEEDS_EXACT_SCAN,
    NEEDS_MORE_CANDIDATES,
    READ,
    REQUESTS,
    SCANNED,
    STATUS,
    ResultBuffer,
    SearchParams,
    Workspace,
)

_BOUND_ERROR = 2.0**-22  # relative, as the bound is a float32
_GROWTH_MARGIN = 1.15
_MIN_GROWTH, _MAX_GROWTH = 1.4, 4.0  # of the list count, from one round to the next
_WEIGHT_BEFORE_EXPANSION, _WEIGHT_AFTER_EXPANSION = 0.38, 1.9
"""Of a linked row's miss score. Expansion will find most of what the posting lists missed, but its
sightings are correlated, so they show less than their number suggests."""


@inline
def _compute_excess(scratch: Workspace, params: SearchParams, linked_weight: float) -> float:
    """Return the miss score over its maximum. Above 1, the query needs more lists."""
    candidates, list_count = scratch.candidates, scratch.counters[SCANNED]
    if scratch.counters[IS_EXHAUSTED]:
        return 0.0
    if candidates.counts[SIZE] < params.k:
        return np.inf
    score = compute_miss_score(candidates, list_count, params.linked_rows, linked_weight)
    return score / params.max_miss_score


@jitable
def _search_query(
    snapshot: Snapshot, scratch: Workspace, params: SearchParams, query: PreparedQuery, best: Heap
) -> int:
    """Fill `best`, and return the status."""
    candidates, target = scratch.candidates, params.initial_lists
    while True:
        if not read_lists(snapshot, scratch, params, target):
            return NEEDS_EXACT_SCAN
        rank_candidates(candidates)
        if params.max_miss_score < np.inf and not read_minority_lists(snapshot, scratch, params):
            return NEEDS_EXACT_SCAN
        excess = _compute_excess(scratch, params, _WEIGHT_BEFORE_EXPANSION)
        if excess <= 1 and params.linked_rows:
            expand_candidates(snapshot, scratch, params, query, best)
            excess = _compute_excess(scratch, params, _WEIGHT_AFTER_EXPANSION)
        if is_full(candidates):
            return NEEDS_MORE_CANDIDATES
        if excess <= 1:
            break
        # The score falls about in inverse proportion to the list count.
        target = (
            to_int64(
                scratch.counters[SCANNED]
                * min(max(_GROWTH_MARGIN * excess, _MIN_GROWTH), _MAX_GROWTH)
            )
            + 1
        )
    bound = candidates.bound[0]
    rerank_candidates(snapshot, scratch, params, query, best)
    # If the scan's bound was below the k-th exact distance, it may have dropped a neighbor.
    limit = key_to_squared_distance(snapshot.space, query.inverse_norm, best.keys[0])
    if limit * (1 - _BOUND_ERROR) > bound and params.margin < MAX_MARGIN:
        return NEEDS_MORE_CANDIDATES
    return COMPLETE


@monomorphic_kernel
def probe_lists(
    snapshot: Snapshot,
    scratch: Workspace,
    params: SearchParams,
    queries: np.ndarray,
    results: ResultBuffer,
) -> None:
    """Search each row of float64 `queries`. A result is valid only if its status is COMPLETE."""
    state, counters = scratch.reader.state, scratch.counters
    for index, query in enumerate(queries):
        best, costs = topk.get_heap(results.best, index), results.costs[index]
        for value in query:  # validation costs far less here than in Python
            if not abs(value) <= MAX_VECTOR_VALUE:
                raise InvalidInputError
        state[BYTES_READ] = state[READS] = 0
        project_vector(snapshot.space, query, True, scratch.point, scratch.residual)
        start_search(snapshot, scratch, params)
        topk.clear_heap(best)
        score_unlisted_rows(snapshot, scratch, query, best)
        prepared = prepare_query(snapshot.layout.spec, query, scratch.query_buffer)
        costs[STATUS] = _search_query(snapshot, scratch, params, prepared, best)
        finalize_result(snapshot, results, index)
        costs[LISTS], costs[BYTES], costs[REQUESTS] = (
            counters[READ],
            state[BYTES_READ],
            state[READS],
        )

"""Boundary replication: choose the posting lists that store a row.

This is the SOAR rule (Sun et al., 2023). Each additional copy goes to a nearby centroid whose
residual differs in direction from those already chosen, so that it serves different queries.
"""

import numpy as np

from ...kernels.jit import jitable, kernel, to_int64
from ...parallel import map_balanced
from .search import GraphSearchState, search_graph, unpack_centroid, unpack_distance
from .vectors import Centroids, compute_distance, load_centroid, prepare_target

NO_LIST = -1
_OVERLAP_PENALTY = 1.5


def assign_lists(
    centroids: Centroids, points: np.ndarray, primary_lists: np.ndarray, copies: int, beam: int
) -> np.ndarray:
    """Return the int32 list ids of each point, in shape (points, copies), padded with NO_LIST.

    Column 0 is `primary_lists`, with each NO_LIST replaced by the list of the nearest centroid.
    """
    lists = np.full((len(points), copies), NO_LIST, np.int32)
    lists[:, 0] = primary_lists

    def assign_chunk(chunk: slice) -> None:
        state = GraphSearchState.borrow(centroids, beam)
        _assign_lists(centroids, state, points[chunk], np.empty(beam), lists[chunk])

    if NO_LIST in lists:
        map_balanced(len(points), assign_chunk, min_size=256, max_size=2048)
    return lists


@kernel
def _assign_lists(
    centroids: Centroids,
    state: GraphSearchState,
    points: np.ndarray,
    overlaps: np.ndarray,
    lists: np.ndarray,
) -> None:
    for row in range(len(points)):
        prepare_target(centroids, points[row], state.target)
        best, primary = 0, to_int64(lists[row, 0])
        size = search_graph(centroids, state, len(overlaps), primary)
        copy = int(primary != NO_LIST)
        for i in range(size):
            overlaps[i] = 0.0
        while best >= 0 and copy < lists.shape[1]:
            if unpack_centroid(state.pool[best]) != primary:
                lists[row, copy] = unpack_centroid(state.pool[best])
                copy += 1
            if copy < lists.shape[1]:
                best = _select_next_copy(centroids, state, size, best, overlaps)


@jitable
def _select_next_copy(
    centroids: Centroids, state: GraphSearchState, size: int, last: int, overlaps: np.ndarray
) -> int:
    """Return the pool index with the lowest loss after index `last` was chosen, or -1.

    `overlaps` holds each residual's largest squared projection on a chosen residual.
    """
    pool, best, min_loss = state.pool, -1, np.inf
    overlaps[last], to_last = np.inf, unpack_distance(pool[last])
    load_centroid(centroids, unpack_centroid(pool[last]), state.target)
    for i in range(size):
        if overlaps[i] < np.inf:
            to_centroid = unpack_distance(pool[i])
            pair_distance = compute_distance(centroids, state.target, unpack_centroid(pool[i]))
            product = max(0.5 * (to_centroid + to_last - pair_distance), 0.0)
            overlaps[i] = max(overlaps[i], product * product / (to_last + 1e-30))
            if to_centroid + _OVERLAP_PENALTY * overlaps[i] < min_loss:
                best, min_loss = i, to_centroid + _OVERLAP_PENALTY * overlaps[i]
    return best

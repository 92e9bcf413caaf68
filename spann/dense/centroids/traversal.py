"""Enumerate posting lists from near to far, by a best-first graph search that can be resumed.

Unlike `search_graph`, it has no beam: a query that needs more lists continues where it stopped.
"""

from typing import NamedTuple

import numpy as np

from ...kernels.jit import inline, jitable, to_int64
from ...kernels.memory import get_address, prefetch
from ...kernels.topk import pop_smallest, push_value
from .ranking import (
    NO_CLASS,
    TIGHT,
    WIDE,
    ListGraph,
    classify_list,
    compute_list_key,
    get_spread,
    predict_min_distance,
)
from .search import (
    GraphSearchState,
    collect_unvisited,
    increment_tag,
    pack_centroid,
    unpack_centroid,
    unpack_distance,
)
from .vectors import Centroids, compute_distance, load_centroid, prepare_target

EXHAUSTED = -1
_PRIORITY_BIT = -(1 << 63)  # the sign of a packed centroid, which puts it first in the heaps

_FRONTIER_SIZE, _EXPANDED_SIZE, _EXPANSION_COUNT, _IS_COMPLETE, _SEEDED_COUNT = range(5)
_RETURNED_COUNT, _TIGHT_COUNT, _PRIORITY = range(5, 8)
_DISTANCE_RATIO = 1.11
"""A centroid is returned once all within this ratio of its key are expanded.

So the search is widest where many centroids are about equally near, and a greedy one would fail.
"""
# The least and most expansions: a constant, and a count for each list that the query asks for.
_MIN_EXPANSIONS, _MAX_EXPANSIONS = (16, 2), (96, 12)
# Of a query's squared distance from a centroid to that of a near link: for no seeds, and for all.
_REMOTE_RATIOS = 3.0, 8.0
_MIN_SEEDS, _SEEDS_PER_LIST = 1024, 128
_TIGHT_SEEDS_PER_LIST, _SAMPLES_PER_TIGHT_SEED, _MAX_SAMPLE_STRIDE = 10, 32, 8


class Traversal(NamedTuple):
    search: GraphSearchState  # its pool is unused
    frontier: np.ndarray  # int64 min-heap: packed centroids whose links are not yet followed
    expanded: np.ndarray  # int64 min-heap: the other packed centroids, until they are returned
    counters: np.ndarray  # (8,) int64

    @staticmethod
    def allocate(centroids: Centroids) -> Traversal:
        """Only the pages of the heaps that a search reaches become resident."""
        search = GraphSearchState.allocate(centroids, 0)
        frontier, expanded = (np.empty(len(search.visited), np.int64) for _ in range(2))
        return Traversal(search, frontier, expanded, np.zeros(8, np.int64))


@inline
def _get_key(packed: int) -> float:
    return unpack_distance(packed & ~_PRIORITY_BIT)


@inline
def _get_class(graph: ListGraph, packed: int) -> int:
    return classify_list(_get_key(packed), get_spread(graph, unpack_centroid(packed)))


@inline
def _mark_priority(graph: ListGraph, state: Traversal, packed: int) -> int:
    priority = state.counters[_PRIORITY]
    has_priority = priority != NO_CLASS and _get_class(graph, packed) == priority
    return packed | _PRIORITY_BIT if has_priority else packed & ~_PRIORITY_BIT


@inline
def _add_to_frontier(graph: ListGraph, state: Traversal, centroid: int) -> None:
    distance = compute_distance(graph.centroids, state.search.target, centroid)
    if distance < np.inf:
        key = compute_list_key(distance, get_spread(graph, centroid))
        size, packed = state.counters[_FRONTIER_SIZE], pack_centroid(key, centroid)
        push_value(state.frontier, size, _mark_priority(graph, state, packed))
        state.counters[_FRONTIER_SIZE] = size + 1


@inline
def _add_seed(graph: ListGraph, state: Traversal, centroid: int) -> None:
    visited = state.search.visited
    if visited[centroid] != visited[len(visited) - 1]:
        visited[centroid] = visited[len(visited) - 1]
        _add_to_frontier(graph, state, centroid)


@jitable
def _add_even_seeds(graph: ListGraph, state: Traversal, count: int) -> None:
    """Visit `count` evenly spaced centroids. Near centroids have near numbers."""
    total = len(graph.centroids.links)
    for i in range(min(count, total)):
        _add_seed(graph, state, i * total // min(count, total))


@jitable
def _add_tight_seeds(graph: ListGraph, state: Traversal, count: int) -> None:
    """Visit the list of least spread in each of `count` ranges of list numbers, by sampling.

    A tight cluster may outrank all the wide lists around it, so that no path leads down to it.
    """
    total = len(graph.spreads)
    size = max(total // count, _SAMPLES_PER_TIGHT_SEED)
    stride = min(size // _SAMPLES_PER_TIGHT_SEED, _MAX_SAMPLE_STRIDE)
    for start in range(0, total, size):
        tightest = 1 << 62
        for i in range(
            start,
            min(start + min(size, _MAX_SAMPLE_STRIDE * _SAMPLES_PER_TIGHT_SEED), total),
            stride,
        ):
            tightest = min(tightest, to_int64(graph.spreads[np.uint64(i)]) << 32 | i)
        _add_seed(graph, state, tightest & 0xFFFFFFFF)


@jitable
def _expand_frontier(graph: ListGraph, state: Traversal, list_count: int) -> None:
    """Follow links until the nearest of the expanded centroids is likely the nearest left."""
    centroids, (search, frontier, expanded, counters) = graph.centroids, state
    min_expansions = _MIN_EXPANSIONS[0] + _MIN_EXPANSIONS[1] * list_count
    max_expansions = _MAX_EXPANSIONS[0] + _MAX_EXPANSIONS[1] * list_count
    if list_count > 2 * counters[_SEEDED_COUNT]:
        counters[_SEEDED_COUNT] = list_count
        _add_tight_seeds(graph, state, _TIGHT_SEEDS_PER_LIST * list_count)
    while counters[_FRONTIER_SIZE]:
        if counters[_EXPANDED_SIZE] and counters[_EXPANSION_COUNT] >= min_expansions:
            ratio = _DISTANCE_RATIO if counters[_EXPANSION_COUNT] < max_expansions else 1.0
            is_beyond = _get_key(frontier[0]) >= ratio * _get_key(expanded[0])
            if (frontier[0] < 0) != (expanded[0] < 0):  # only one of them has priority
                is_beyond = expanded[0] < 0
            if is_beyond:
                return
        packed = pop_smallest(frontier, counters[_FRONTIER_SIZE])
        push_value(expanded, counters[_EXPANDED_SIZE], packed)
        counters[_FRONTIER_SIZE] -= 1
        counters[_EXPANDED_SIZE] += 1
        counters[_EXPANSION_COUNT] += 1
        next_links = centroids.links[unpack_centroid(frontier[0])]
        prefetch(get_address(next_links), 4 * len(next_links))
        for i in range(collect_unvisited(centroids, search, unpack_centroid(packed))):
            _add_to_frontier(graph, state, to_int64(search.unvisited[i]))
        if not counters[_FRONTIER_SIZE] and not counters[_IS_COMPLETE]:
            counters[_IS_COMPLETE] = 1  # include the centroids that have no incoming link
            _add_even_seeds(graph, state, len(centroids.links))


@jitable
def _measure_remoteness(graph: ListGraph, state: Traversal, point: np.ndarray) -> float:
    """Return from 0 to 1 how much farther `point` is from its nearest centroid than its links."""
    centroids, nearest, target = (
        graph.centroids,
        unpack_centroid(state.expanded[0]),
        state.search.target,
    )
    links, degree = centroids.links[nearest], 0
    for link in links:
        degree += link >= 0
    if not degree:
        return 1.0
    load_centroid(centroids, nearest, target)
    spacing = compute_distance(centroids, target, to_int64(links[degree // 4]))
    prepare_target(centroids, point, target)
    ratio = compute_distance(centroids, target, nearest) / max(spacing, 1e-300)
    return min(max((ratio - _REMOTE_RATIOS[0]) / (_REMOTE_RATIOS[1] - _REMOTE_RATIOS[0]), 0.0), 1.0)


@jitable
def start_traversal(graph: ListGraph, state: Traversal, point: np.ndarray, list_count: int) -> None:
    """Find the centroids nearest to float32 `point`, of which `list_count` are needed at first."""
    centroids = graph.centroids
    prepare_target(centroids, point, state.search.target)
    increment_tag(state.search.visited)
    for i in range(len(state.counters)):
        state.counters[i] = 0
    for entry_point in centroids.entry_points:
        _add_seed(graph, state, to_int64(entry_point))
    _expand_frontier(graph, state, list_count)
    remoteness = _measure_remoteness(graph, state, point) if state.counters[_EXPANDED_SIZE] else 0.0
    if remoteness > 0:
        # A point between clusters is near several, and no short path joins them.
        seed_count = to_int64(remoteness * max(_MIN_SEEDS, _SEEDS_PER_LIST * list_count))
        _add_even_seeds(graph, state, seed_count)
        state.counters[_EXPANSION_COUNT] = to_int64(
            (1 - remoteness) * state.counters[_EXPANSION_COUNT]
        )


@jitable
def find_next_centroid(graph: ListGraph, state: Traversal, list_count: int) -> int:
    """Return the nearest packed centroid that is not yet returned, or EXHAUSTED.

    `list_count` is how many the query has asked for so far, including those of the current round.
    """
    _expand_frontier(graph, state, list_count)
    if not state.counters[_EXPANDED_SIZE]:
        return EXHAUSTED
    state.counters[_EXPANDED_SIZE] -= 1
    packed = pop_smallest(state.expanded, state.counters[_EXPANDED_SIZE] + 1) & ~_PRIORITY_BIT
    state.counters[_RETURNED_COUNT] += 1
    state.counters[_TIGHT_COUNT] += _get_class(graph, packed) == TIGHT
    return packed


@jitable
def set_priority(graph: ListGraph, state: Traversal, list_class: int) -> None:
    """Put the lists of `list_class` before all others, or with NO_CLASS restore their order."""
    state.counters[_PRIORITY] = list_class
    for heap, size in ((state.frontier, _FRONTIER_SIZE), (state.expanded, _EXPANDED_SIZE)):
        for i in range(state.counters[size]):
            push_value(heap, i, _mark_priority(graph, state, heap[i]))


@jitable
def _count_plausible(graph: ListGraph, state: Traversal, list_class: int, limit: float) -> int:
    """Count the visited lists of `list_class` that are not returned, and may reach `limit`."""
    count, target = 0, state.search.target
    for heap, size in ((state.frontier, _FRONTIER_SIZE), (state.expanded, _EXPANDED_SIZE)):
        for packed in heap[: state.counters[size]]:
            if _get_class(graph, packed) == list_class:
                list_id = unpack_centroid(packed)
                distance = compute_distance(graph.centroids, target, list_id)
                count += (
                    predict_min_distance(distance, get_spread(graph, list_id), list_class) < limit
                )
    return count


@jitable
def prioritize_minority(graph: ListGraph, state: Traversal, limit: float) -> int:
    """Return how many lists of the rarer class are due, and if any are, give that class priority.

    Many lists of one class can precede the other's best, and a query that has read only those sees
    no sign of a miss. So a class that may reach `limit` gets a third of the lists.
    """
    total, tight_count = state.counters[_RETURNED_COUNT], state.counters[_TIGHT_COUNT]
    minority = TIGHT if 2 * tight_count < total else WIDE
    due_count = (total - 3 * min(tight_count, total - tight_count) + 1) // 2
    if due_count <= 0 or (
        minority == TIGHT and not _count_plausible(graph, state, minority, limit)
    ):
        return 0
    set_priority(graph, state, minority)
    state.counters[_EXPANSION_COUNT] = 0
    _expand_frontier(graph, state, due_count)
    due_count = min(due_count, _count_plausible(graph, state, minority, limit))
    if not due_count:
        set_priority(graph, state, to_int64(NO_CLASS))
    return due_count

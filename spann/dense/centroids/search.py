"""Find the centroids nearest to a point by best-first search of the centroid graph.

A packed centroid is an int64 that sorts by distance:
`float32 squared distance << 32 | centroid << 1 | is expanded`.
"""

import threading
from typing import NamedTuple

import numpy as np

from ...kernels.jit import inline, jitable, kernel, to_int64
from ...kernels.memory import get_address, prefetch
from .vectors import Centroids, Target, compute_distance, get_record_address, prepare_target

_thread = threading.local()


class GraphSearchState(NamedTuple):
    """One thread's buffers for graph searches."""

    target: Target
    pool: np.ndarray  # (beam,) int64: packed centroids, ascending
    visited: np.ndarray  # (> centroids,) uint8: the tag of each one's last visit; [-1] is current
    unvisited: np.ndarray  # (degree,) int32: the new neighbors of the node being expanded

    @staticmethod
    def allocate(
        centroids: Centroids, beam: int, visited: np.ndarray | None = None
    ) -> GraphSearchState:
        """`visited` is reused if it is long enough."""
        (count, degree), target = centroids.links.shape, Target.allocate(centroids.width)
        if visited is None or len(visited) <= count:
            visited = np.zeros(count + count // 8 + 1, np.uint8)
        return GraphSearchState(
            target, np.zeros(beam, np.int64), visited, np.zeros(degree, np.int32)
        )

    @staticmethod
    def borrow(centroids: Centroids, beam: int) -> GraphSearchState:
        """Like `allocate`, but all states that one thread borrows share their `visited`."""
        state = GraphSearchState.allocate(centroids, beam, getattr(_thread, "visited", None))
        _thread.visited = state.visited
        return state


@inline
def pack_centroid(distance: float, centroid: int) -> int:
    return to_int64(np.float32(distance).view(np.int32)) << 32 | to_int64(centroid) << 1


@inline
def unpack_centroid(packed: int) -> int:
    return (packed & 0xFFFFFFFF) >> 1


@inline
def unpack_distance(packed: int) -> float:
    return np.float64(np.int32(packed >> 32).view(np.float32))


@inline
def insert_sorted(pool: np.ndarray, size: int, beam: int, packed: int) -> int:
    """Insert `packed` into sorted `pool[:beam]`. Return its index, or `beam` if it is too far."""
    if size == beam and packed >= pool[np.uint64(beam - 1)]:
        return beam
    index = min(size, beam - 1)
    while index > 0 and pool[np.uint64(index - 1)] > packed:
        pool[np.uint64(index)] = pool[np.uint64(index - 1)]
        index -= 1
    pool[np.uint64(index)] = packed
    return index


@jitable
def increment_tag(visited: np.ndarray) -> int:
    """Return the tag for a new search. `visited` is cleared only when the tag wraps around."""
    last = len(visited) - 1
    if visited[last] == 255:
        for i in range(len(visited)):
            visited[i] = 0
    visited[last] += 1
    return visited[last]


@inline
def collect_unvisited(centroids: Centroids, state: GraphSearchState, centroid: int) -> int:
    """Visit and prefetch the new neighbors of `centroid`. Return their count in `unvisited`."""
    visited, unvisited, count = state.visited, state.unvisited, 0
    tag, links = visited[len(visited) - 1], centroids.links[centroid]
    for i in range(len(links)):
        link = links[i]
        if link < 0:
            break
        unvisited[np.uint64(count)] = link
        count += visited[np.uint32(link)] != tag
        visited[np.uint32(link)] = tag
    for i in range(count):
        prefetch(get_record_address(centroids, unvisited[i]), min(centroids.records.shape[1], 448))
    return count


@jitable
def search_graph(centroids: Centroids, state: GraphSearchState, beam: int, start: int = -1) -> int:
    """Fill `state.pool` with up to `beam` centroids near `state.target`, and return the count.

    The search begins at the entry points, and at the centroid `start` unless that is negative.
    """
    target, pool, visited, unvisited = state
    tag, size = increment_tag(visited), 0
    count, degree = centroids.links.shape
    # A beam as wide as the graph must return every centroid, even one with no incoming link.
    for i in range(-int(start >= 0), count if beam >= count else len(centroids.entry_points)):
        centroid = start if i < 0 else i if beam >= count else to_int64(centroids.entry_points[i])
        distance = compute_distance(centroids, target, centroid)
        if visited[centroid] != tag and distance < np.inf:
            insert_sorted(pool, size, beam, pack_centroid(distance, centroid))
            size = min(size + 1, beam)
        visited[centroid] = tag
    cursor = 0
    while cursor < size:
        if pool[cursor] & 1:
            cursor += 1
            continue
        pool[cursor] |= 1
        for i in range(collect_unvisited(centroids, state, unpack_centroid(pool[cursor]))):
            centroid = to_int64(unvisited[i])
            distance = compute_distance(centroids, target, centroid)
            if distance == np.inf:  # a link may outlast its centroid
                continue
            index = insert_sorted(pool, size, beam, pack_centroid(distance, centroid))
            if index < beam:
                prefetch(get_address(centroids.links) + 4 * degree * centroid, 4 * degree)
                size, cursor = min(size + 1, beam), min(cursor, index)
    return size


@kernel
def find_nearest_centroids(
    centroids: Centroids, state: GraphSearchState, points: np.ndarray, nearest: np.ndarray
) -> None:
    """Fill each row of `nearest` with the packed nearest centroids of a point, padded with -1.

    On entry, its first column holds a centroid that is known to be near each point, or -1.
    """
    for row in range(len(points)):
        prepare_target(centroids, points[row], state.target)
        size = search_graph(centroids, state, len(state.pool), nearest[row, 0])
        for i in range(nearest.shape[1]):
            nearest[row, i] = state.pool[i] & -2 if i < size else -1

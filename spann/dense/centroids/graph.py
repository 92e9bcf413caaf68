"""Build and update the navigable graph over the centroids (Vamana), in parallel batches."""

from functools import reduce

import numpy as np

from ...kernels.jit import jitable, kernel, to_int64
from ...parallel import make_slices, map_chunks
from . import search
from .search import GraphSearchState, pack_centroid, unpack_centroid
from .vectors import Centroids, compute_distance, get_active_mask, load_centroid

DEGREE = 20
ENTRY_POINT_COUNT = 32
BEAM = 64
_CONNECT_ATTEMPTS = 8
_CENTROIDS_PER_BATCH = 1 << 15
_ALPHA = 1.2
"""A link is pruned if a retained neighbor is this many times nearer to it, in squared distance."""


def build_graph(records: np.ndarray, width: int, rng: np.random.Generator) -> Centroids:
    count, linked_count = len(records), 0
    order, links = rng.permutation(count).astype(np.int32), np.full((count, DEGREE), -1, np.int32)
    centroids = Centroids(records, links, order[:ENTRY_POINT_COUNT].copy(), width)
    while linked_count < count:
        # Nodes of one batch cannot link to each other, so a batch is a small fraction of the graph.
        batch = order[linked_count : linked_count + max(ENTRY_POINT_COUNT, linked_count // 8)]
        relink_nodes(centroids, np.sort(batch))
        linked_count += len(batch)
    relink_nodes(centroids, np.arange(count))
    return centroids


def find_unreachable_centroids(centroids: Centroids) -> np.ndarray:
    """Return the active centroids that have no path from an entry point."""
    visited = ~get_active_mask(centroids)
    _mark_reachable(centroids, visited, np.empty(len(visited), np.int32))
    return np.flatnonzero(~visited)


def connect_graph(centroids: Centroids) -> None:
    """Make every centroid reachable, since no search would probe an unreachable one's list."""
    for attempt in range(_CONNECT_ATTEMPTS):
        orphans = find_unreachable_centroids(centroids)
        if not len(orphans):
            return
        visited = np.ones(len(centroids.links), bool)
        visited[orphans], stack = False, np.empty(len(visited), np.int32)
        candidates = find_candidates(centroids, orphans)
        _attach_orphans(centroids, orphans, candidates, attempt, visited, stack)


@jitable
def _visit_nodes(centroids: Centroids, start: int, visited: np.ndarray, stack: np.ndarray) -> None:
    stack[0], size, visited[start] = start, 1, True
    while size:
        size -= 1
        for link in centroids.links[stack[size]]:
            if link >= 0 and not visited[link]:
                stack[size], visited[link] = link, True
                size += 1


@kernel
def _mark_reachable(centroids: Centroids, visited: np.ndarray, stack: np.ndarray) -> None:
    for entry_point in centroids.entry_points:
        _visit_nodes(centroids, to_int64(entry_point), visited, stack)


@kernel
def _attach_orphans(
    centroids: Centroids,
    orphans: np.ndarray,
    candidates: np.ndarray,
    attempt: int,
    visited: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Attach each orphan that is still unreachable to a nearby node."""
    for row, orphan in enumerate(orphans):
        if not visited[orphan]:
            packed = candidates[row, attempt]
            parent = unpack_centroid(packed if packed >= 0 else candidates[row, 0])
            attach_node(centroids.links, parent, orphan)
            _visit_nodes(centroids, orphan, visited, stack)


@jitable
def attach_node(links: np.ndarray, parent: int, orphan: int) -> int:
    """Link `parent` to `orphan`, and `orphan` to the node that this displaces.

    Return the node that `orphan` no longer links to as a result, or -1.
    """
    index, orphan_index = _find_link_index(links[parent]), _find_link_index(links[orphan])
    displaced, links[parent, index] = links[parent, index], orphan
    is_linked = displaced < 0
    for link in links[orphan]:
        is_linked |= link == displaced
    if is_linked:
        return -1
    evicted, links[orphan, orphan_index] = links[orphan, orphan_index], displaced
    return evicted


@jitable
def _find_link_index(links: np.ndarray) -> int:
    """Return the first unused index of `links`, or the last index if all are used."""
    index = 0
    while index < len(links) - 1 and links[index] >= 0:
        index += 1
    return index


def find_candidates(centroids: Centroids, nodes: np.ndarray) -> np.ndarray:
    """Return the packed nearest centroids of each of `nodes`, padded with -1."""
    candidates = np.empty((len(nodes), BEAM), np.int64)
    _search_nodes(centroids, GraphSearchState.borrow(centroids, BEAM), nodes, candidates)
    return candidates


@kernel
def _search_nodes(
    centroids: Centroids, state: GraphSearchState, nodes: np.ndarray, candidates: np.ndarray
) -> None:
    for row, node in enumerate(nodes):
        load_centroid(centroids, node, state.target)
        size = search.search_graph(centroids, state, BEAM)
        for i in range(BEAM):
            candidates[row, i] = state.pool[i] & -2 if i < size else -1


def relink_nodes(centroids: Centroids, nodes: np.ndarray) -> np.ndarray:
    """Recompute the links of `nodes`, which are new or have moved. Return all nodes modified."""
    batches = (nodes[batch] for batch in make_slices(len(nodes), _CENTROIDS_PER_BATCH))
    return reduce(
        np.union1d, (_relink_batch(centroids, b.astype(np.int64)) for b in batches), nodes
    )


def _relink_batch(centroids: Centroids, nodes: np.ndarray) -> np.ndarray:
    """Return the nodes that were offered a reverse link."""

    def select_links(batch: np.ndarray, candidates: np.ndarray, always_prune: bool) -> np.ndarray:
        state = GraphSearchState.borrow(centroids, BEAM + DEGREE)
        links = np.empty((len(batch), DEGREE), np.int32)
        _select_links(centroids, state, batch, candidates, links, always_prune)
        return links

    def select_forward_links(chunk: slice) -> np.ndarray:
        return select_links(nodes[chunk], find_candidates(centroids, nodes[chunk]), True)

    centroids.links[nodes] = links = np.vstack(map_chunks(len(nodes), 512, select_forward_links))

    # Each link is a candidate for a reverse link. A node considers at most BEAM of those.
    sources, targets = np.repeat(nodes, DEGREE)[links.ravel() >= 0], links[links >= 0]
    order, ranks = np.argsort(targets, kind="stable"), np.arange(BEAM)
    neighbors, starts, counts = np.unique(targets[order], return_index=True, return_counts=True)

    def add_reverse_links(chunk: slice) -> None:
        candidates = sources[order[(starts[chunk, None] + ranks).clip(max=len(order) - 1)]]
        candidates = np.where(ranks < counts[chunk, None], candidates << 1, -1)
        batch = neighbors[chunk].astype(np.int64)
        centroids.links[batch] = select_links(batch, candidates, False)

    map_chunks(len(neighbors), 512, add_reverse_links)
    return neighbors


@kernel
def _select_links(
    centroids: Centroids,
    state: GraphSearchState,
    nodes: np.ndarray,
    candidates: np.ndarray,
    links: np.ndarray,
    always_prune: bool,
) -> None:
    """Fill `links` for each node from its current links and its row of packed `candidates`.

    Unless `always_prune` is set, they are pruned only if they exceed DEGREE.
    """
    pool = state.pool
    for row, node in enumerate(nodes):
        load_centroid(centroids, node, state.target)
        size = 0
        for i in range(DEGREE + candidates.shape[1]):
            if i < DEGREE:
                neighbor = to_int64(centroids.links[node, i])
            else:
                packed = candidates[row, i - DEGREE]
                neighbor = unpack_centroid(packed) if packed >= 0 else -1
                for j in range(DEGREE):
                    neighbor = -1 if centroids.links[node, j] == neighbor else neighbor
            if neighbor >= 0 and neighbor != node:
                distance = compute_distance(centroids, state.target, neighbor)
                if distance < np.inf:
                    search.insert_sorted(pool, size, len(pool), pack_centroid(distance, neighbor))
                    size += 1
        if size > DEGREE or always_prune:
            size = _prune_pool(centroids, state, size)
        for i in range(DEGREE):
            links[row, i] = unpack_centroid(pool[i]) if i < size else -1


@jitable
def _prune_pool(centroids: Centroids, state: GraphSearchState, size: int) -> int:
    """Remove the pool's candidates that a nearer one occludes, and return the new size."""
    pool, degree = state.pool, 0
    while degree < min(size, DEGREE):
        load_centroid(centroids, unpack_centroid(pool[degree]), state.target)
        degree += 1
        new_size = degree
        for i in range(degree, size):
            pair_distance = compute_distance(centroids, state.target, unpack_centroid(pool[i]))
            if _ALPHA * pair_distance > search.unpack_distance(pool[i]):
                pool[new_size] = pool[i]
                new_size += 1
        size = new_size
    return degree

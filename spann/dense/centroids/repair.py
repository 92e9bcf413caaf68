"""Update the centroid graph after a rebalance, at a cost that depends only on what changed.

Every centroid was reachable before. It still is if the new centroids, the old entry points and the
target of each removed link are, since the rest of an old path is intact. So only those are checked.
"""

from itertools import islice
from typing import Any, cast

import numpy as np

from . import graph
from .graph import DEGREE, ENTRY_POINT_COUNT
from .search import unpack_centroid
from .vectors import Centroids, get_active_mask

_ATTACH_ROUNDS = 16
_MAX_EXPANSIONS = 512


def _select_active(centroids: Centroids, nodes: np.ndarray) -> np.ndarray:
    nodes = nodes[nodes >= 0]
    return nodes[get_active_mask(centroids._replace(records=centroids.records[nodes]))]


def sample_entry_points(centroids: Centroids, rng: np.random.Generator) -> np.ndarray:
    """Return random active centroids, which have links unless none does."""
    count, size = len(centroids.links), ENTRY_POINT_COUNT
    while True:
        size = min(4 * size, count)
        active = _select_active(centroids, rng.choice(count, size, replace=False))
        linked = active[centroids.links[active, 0] >= 0]
        if len(linked) >= ENTRY_POINT_COUNT or size == count:
            return (linked if len(linked) else active)[:ENTRY_POINT_COUNT].astype(np.int32)


def _unlink_nodes(links: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Remove the links of `nodes`, and those to them from within two hops. Return the latter nodes.

    A search ignores the few longer links to an unused centroid, and pruning removes them.
    """
    nearby = links[nodes].ravel()
    for _ in range(2):
        nearby = np.unique(nearby[nearby >= 0])
        sources, nearby = nearby, np.append(nearby, links[nearby])
    links[nodes] = -1
    is_removed = np.isin(rows := links[sources], nodes, kind="sort")
    rows[is_removed], is_affected = -1, is_removed.any(axis=1)
    sources, rows = sources[is_affected], rows[is_affected]
    links[sources] = np.take_along_axis(rows, np.argsort(rows < 0, 1, "stable"), 1)
    return sources


def _find_unlinked_nodes(links: np.ndarray, old_links: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return the old neighbors of `nodes` that are now more than two hops from them."""
    nodes = nodes[nodes < len(old_links)]
    old, new = old_links[nodes], links[nodes]
    rows, columns = np.nonzero((old >= 0) & ~(old[:, :, None] == new[:, None]).any(axis=2))
    targets, hops = old[rows, columns], new[rows]
    has_detour = ((links[hops] == targets[:, None, None]).any(axis=2) & (hops >= 0)).any(axis=1)
    return targets[~has_detour]


def _add_descendants(links: np.ndarray, starts: list[int], reached: set[int]) -> None:
    """Add `starts` to `reached`, and what a bounded breadth-first search from them finds."""
    queue = [node for node in starts if node not in reached]
    reached.update(queue)
    for node in islice(queue, _MAX_EXPANSIONS):
        queue += (neighbors := set(links[node].tolist()) - reached)
        reached |= neighbors


def _attach_unreachable(centroids: Centroids, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Attach the `nodes` that a search misses. Return the nodes modified, and those evicted."""
    links, nodes = centroids.links, _select_active(centroids, np.unique(nodes))
    candidates = graph.find_candidates(centroids, nodes)
    found = np.where(candidates < 0, -1, unpack_centroid(cast(Any, candidates)))
    missed = np.flatnonzero((found != nodes[:, None]).all(axis=1))
    modified, evicted, reached = [], [], {-1}
    for row in missed:
        node, nearest = int(nodes[row]), found[row, found[row] >= 0]
        # Among many identical centroids a search returns only a few, which lead to the others.
        _add_descendants(links, nearest.tolist(), reached)
        if node not in reached:
            if links[node, -1] >= 0:  # evict a link to a node that is reachable anyway
                links[node] = links[node, np.isin(links[node], nearest).argsort(kind="stable")]
            parent = nearest[(links[nearest, -1] < 0).argmax()]  # one with a free link, if any
            evicted.append(graph.attach_node(links, parent, node))
            modified += [parent, node]
            _add_descendants(links, [node], reached)
    return np.array(modified, np.int64), np.array([n for n in evicted if n >= 0], np.int64)


def repair_graph(
    centroids: Centroids, old: Centroids, moved: np.ndarray, removed: np.ndarray
) -> np.ndarray:
    """Relink the graph, which was `old`, around its new or `moved` and its `removed` centroids.

    Return the nodes whose links may have changed.
    """
    links, affected = centroids.links, _unlink_nodes(centroids.links, removed)
    relinked = graph.relink_nodes(
        centroids, np.union1d(moved, affected[links[affected, DEGREE // 3] < 0])
    )
    changed = np.unique(np.concatenate([relinked, affected, removed]))
    unverified = np.concatenate(
        [moved, old.entry_points, _find_unlinked_nodes(links, old.links, changed)]
    )
    # A search of a graph within the beam follows no links, so it proves nothing.
    for _ in range(_ATTACH_ROUNDS if len(links) > graph.BEAM else 0):
        modified, unverified = _attach_unreachable(centroids, unverified)
        changed = np.append(changed, modified)
        if not len(unverified):
            return changed
    graph.connect_graph(centroids)
    return np.arange(len(links))

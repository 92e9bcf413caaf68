"""Cluster a sample into many small partitions, and assign neighboring ones to the same shard."""

import numpy as np

from ..config import BuildSettings
from ..dense.build.budget import BuildBudget
from ..dense.build.checkpoints import Checkpoints
from ..dense.build.partition import Partition
from ..dense.build.parts import Parts
from ..dense.build.sizing import choose_layout
from ..dense.build.spool import Spool
from ..dense.centroids.search import GraphSearchState, find_nearest_centroids, unpack_centroid
from ..dense.centroids.space import RoutingSpace
from ..dense.centroids.vectors import Centroids
from ..parallel import make_slices, map_balanced
from .routing import Partitions, Routing

COPIED_SHARE = 0.19
"""The budget for boundary copies in other shards, as a fraction of the row count."""
MIN_ROWS_PER_SHARD = 200
_BASE_SAMPLE_SIZE, _SAMPLES_PER_SHARD = 1 << 19, 1 << 14
_PARTITIONS_PER_ROW = 8
_MIN_COPY_THRESHOLD = 0.02


def fit_routing(
    spool: Spool, shards: int, space: RoutingSpace, budget: BuildBudget, scratch: Checkpoints
) -> Routing:
    """Train the routing on a sample of `spool`. `scratch` is an empty, disposable workspace."""
    rng, spec, row_count = np.random.default_rng(0), spool.spec, len(spool)
    size = min(max(_BASE_SAMPLE_SIZE, _SAMPLES_PER_SHARD * shards), budget.part_rows, row_count)
    sample = Spool(scratch.directory / "sample", spec)
    indices = np.sort(rng.choice(row_count, size, replace=False))
    for batch in make_slices(size, 4096):
        rows = spool.read_by_index(indices[batch]).copy()
        rows["length"] = 0  # omit ids and payloads
        sample.append(spool.read_records(rows), np.arange(batch.start, batch.stop))
    parts = Parts(sample, size, size, space, scratch)
    partition = Partition(choose_layout(spec, False), parts, BuildSettings(metric="l2"), budget)
    centroids, labels = partition.get_centroids(), partition.get_primary_lists(0)
    part, _ = partition.load_part(0)

    sizes = np.bincount(labels, minlength=len(centroids.links)).astype(np.int32)
    owners = _assign_partitions(centroids, sizes, part.points, shards)
    routing = Routing(spec, Partitions(space, centroids, owners), np.zeros(shards))
    # Draw a new sample: the training rows are closer to their centroids than other rows are.
    indices = np.sort(rng.choice(row_count, size // 2, replace=False))
    routing.copy_thresholds = _fit_copy_thresholds(routing, spool, indices)
    return routing


def _find_routes(centroids: Centroids, points: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` nearest centroids of each point, packed with their distances."""
    routes = np.full((len(points), count), -1)

    def search_batch(batch: slice) -> None:
        state = GraphSearchState.allocate(centroids, max(count, 16))
        find_nearest_centroids(centroids, state, points[batch], routes[batch])

    map_balanced(len(points), search_batch, min_size=256)
    return routes


def _assign_partitions(
    centroids: Centroids, sizes: np.ndarray, points: np.ndarray, shards: int
) -> np.ndarray:
    """Return the shard of each partition, from a minimum cut that is balanced by `sizes`.

    Each of `points` adds an edge from its nearest partition to each of the next few.
    """
    import pymetis  # imported lazily, so that a process which only searches never loads it

    routes = _find_routes(centroids, points, _PARTITIONS_PER_ROW)
    count, nearest = len(sizes), unpack_centroid(routes)  # type: ignore[arg-type]
    rows, ranks = np.nonzero(routes[:, 1:] >= 0)
    sources, targets = nearest[rows, 0], nearest[rows, ranks + 1]  # type: ignore[index]
    edges = np.append(sources * count + targets, targets * count + sources)
    edges, weights = np.unique(edges, return_counts=True)
    graph = pymetis.CSRAdjacency(edges.searchsorted(np.arange(count + 1) * count), edges % count)
    options = pymetis.Options(seed=1, ncuts=8, ufactor=20)
    cut = pymetis.part_graph(
        shards, graph, vweights=sizes + 1, eweights=weights, recursive=False, options=options
    )
    return np.array(cut.vertex_part, np.int32)


def _fit_copy_thresholds(routing: Routing, spool: Spool, indices: np.ndarray) -> np.ndarray:
    """Return each shard's copy threshold, fitted on the rows of `spool` at `indices`.

    Each shard copies the rows with the largest neighbor share in it, until all are of equal size.
    """
    shard_batches, share_batches = [], []
    for batch in make_slices(len(indices), routing.batch_size):
        shares = routing.compute_shares(spool.read_vectors(indices[batch]))
        shard_batches.append(np.nonzero(shares > _MIN_COPY_THRESHOLD)[1].astype(np.int16))
        share_batches.append(shares[shares > _MIN_COPY_THRESHOLD].astype(np.float32))
    shards, shares = np.concatenate(shard_batches), np.concatenate(share_batches)
    order = np.lexsort((-shares, shards))
    starts = shards[order].searchsorted(np.arange(routing.shard_count + 1))
    primary_counts = np.bincount(shards[shares == np.inf], minlength=routing.shard_count)
    # A shard whose primary rows alone exceed the target size uses up part of the others' budget.
    row_budget = (1 + COPIED_SHARE) * len(indices)
    sizes = np.arange(int(row_budget / routing.shard_count) + 1)
    target_size = sizes[np.maximum(sizes[:, None], primary_counts).sum(axis=1) <= row_budget][-1]
    cutoffs = starts[:-1] + np.maximum(target_size, primary_counts)
    thresholds = np.append(shares[order], 0)[np.minimum(cutoffs, len(order))]
    return np.where(cutoffs < starts[1:], thresholds, _MIN_COPY_THRESHOLD).astype(np.float64)

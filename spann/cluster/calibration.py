"""Measure which shards hold the true neighbors, to find how few each recall target needs."""

from bisect import bisect_left
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from ..dense.search import calibration as dense
from ..dense.search.query_kinds import derive_queries
from ..kernels.distances import L2
from ..results import Id
from .fanout import ROUTING_MISS_SHARE, compute_first_radii
from .generation import TUNING, Generation, RouterCurve, read_checksummed, write_checksummed
from .messages import CountRequest, NeighborsRequest, SampleRequest
from .routing import Routing
from .transport import ShardTransport

_K_VALUES = (1, 10, 100)
_TARGETS = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.996)
_QUERIES_PER_KIND, _DERIVED_TOLERANCE = 300, 0.01
_SHARDS_PER_BATCH, _ENTRIES_PER_NEIGHBOR = 16, 3
_MIN_TUNING_SHARE = 0.05
_MAX_THRESHOLD_AT_95, _MAX_THRESHOLD_EXPONENT = 0.5, 0.33
"""The threshold that holds 0.95 on new topics, deleted regions and filters, and its growth with
the miss rate. Calibration cannot try those, so it only ever lowers the threshold."""


def save_tuning_queries(directory: Path, queries: np.ndarray) -> None:
    write_checksummed(directory / TUNING, queries.astype(np.float64).tobytes())


def load_tuning_queries(directory: Path, dim: int) -> np.ndarray | None:
    stored = read_checksummed(directory / TUNING)
    return np.frombuffer(stored).reshape(-1, dim) if stored else None


def split_queries(routing: Routing, queries: np.ndarray) -> dict[int, np.ndarray]:
    """Return the queries that are routed to each shard, if it has enough to calibrate on."""
    masks = routing.compute_shares(queries, is_query=True).T >= _MIN_TUNING_SHARE
    numbers = np.flatnonzero(masks.sum(axis=1) >= dense.MIN_CALIBRATION_QUERIES).tolist()
    return {number: queries[masks[number]] for number in numbers}


def sample_queries(
    generation: Generation, transport: ShardTransport, limit: int, use_tuning_queries: bool = True
) -> tuple[np.ndarray, list[Id]]:
    """Return the tuning queries and no ids, or else a sample of rows and their ids."""
    queries = load_tuning_queries(generation.directory, generation.routing.spec.dim)
    if use_tuning_queries and queries is not None:
        return queries[:limit], []
    counts = [rows for rows, _ in transport.broadcast(CountRequest(), generation.shard_numbers)]
    sample_size = min(limit, sum(counts) // 20)
    sizes = np.diff(np.cumsum([0, *counts]) * sample_size // max(sum(counts), 1)).tolist()
    samples = transport.send(dict(enumerate(map(SampleRequest, sizes)))).values()
    rows = [row for sample in samples for row in sample]
    rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
    vectors = np.array([row.vector for row in rows]).reshape(-1, generation.routing.spec.dim)
    return vectors, [row.id for row in rows]


def calibrate_router(generation: Generation, transport: ShardTransport) -> dict[str, Any]:
    """Return the new values of the generation's state."""
    counts = transport.broadcast(CountRequest(), generation.shard_numbers)
    row_count, changes = map(sum, zip(*counts, strict=True))
    queries, ids = sample_queries(generation, transport, dense.MAX_CALIBRATION_QUERIES)
    has_queries = len(queries) >= dense.MIN_CALIBRATION_QUERIES
    ks = [k for k in _K_VALUES if 10 * k < row_count and has_queries]
    curves = _measure_curves(generation, transport, queries, ids, ks) if ks else {}
    return {"curves": curves, "calibrated_changes": changes, "calibrated_count": row_count}


def _find_neighbors(
    generation: Generation, transport: ShardTransport, request: NeighborsRequest
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distance keys, ranks and shards of each query's nearest rows, nearest first.

    Each has the shape (queries, entries). A row has an entry for each shard that stores it.
    """
    entries = np.zeros((3, len(request.queries), 0), np.int64)  # key bits, id hashes and shards
    for numbers in batched(generation.shard_numbers, _SHARDS_PER_BATCH, strict=False):
        parts = [entries]
        for number, response in transport.send(dict.fromkeys(numbers, request)).items():
            bits, id_hashes = response.reshape(2, -1, request.k)
            parts.append(np.stack([bits, id_hashes, np.full_like(bits, number)]))
        entries = np.concatenate(parts, axis=2)
        order = np.lexsort((entries[1], entries[0].view(np.float64)))
        entries = np.take_along_axis(
            entries, order[None, :, : _ENTRIES_PER_NEIGHBOR * request.k], 2
        )
    ranks = (np.diff(entries[1], prepend=entries[1, :, :1]) != 0).cumsum(axis=1)
    return entries[0].view(np.float64), ranks, entries[2]


def _measure_curves(
    generation: Generation,
    transport: ShardTransport,
    ordinary: np.ndarray,
    hidden_ids: list[Id],
    ks: list[int],
) -> dict[int, RouterCurve]:
    routing, count, curves = generation.routing, len(ordinary), {}
    derived = derive_queries(routing.spec, ordinary, _QUERIES_PER_KIND)
    queries = np.vstack([ordinary, *derived.values()])
    request = NeighborsRequest(queries, hidden_ids, max(ks))
    keys, ranks, shards = _find_neighbors(generation, transport, request)
    routes, positions = routing.find_routes(queries), np.arange(len(queries))[:, None]
    for k in ks:
        bounds = keys.max(axis=1, where=ranks < k, initial=-np.inf)
        scores = np.sqrt(bounds) if routing.spec.metric == L2 else -bounds
        radii = np.array(list(map(routing.compute_radius, queries, scores.tolist(), strict=True)))
        remoteness = float(np.median((radii / routes.reference_distances.clip(1e-30))[:count]))
        # A search's k-th hit is no nearer than the true one, so its priorities are no lower.
        radii = np.maximum(radii, compute_first_radii(routes, remoteness))
        priorities = routing.compute_priorities(routes, radii, remoteness)
        # For each true neighbor, the highest priority of a shard that stores it.
        best = np.where(np.arange(k + 1) > ranks[:, -1:], np.inf, 0.0)
        np.maximum.at(best, (positions, ranks.clip(max=k)), priorities[positions, shards])
        kinds = [best[:count, :k], *np.split(best[count:, :k], len(derived))]
        thresholds = {target: _find_threshold(target, *kinds) for target in _TARGETS}
        thresholds = {target: value for target, value in thresholds.items() if value}
        curves[k] = RouterCurve(remoteness=remoteness, thresholds=thresholds)
    return curves


def _find_threshold(target: float, ordinary: np.ndarray, *derived: np.ndarray) -> float:
    """Return the highest threshold at which every kind of query reaches `target`, or 0.

    Each kind is a (queries, k) array of the priorities of the true neighbors.
    """
    miss_rate = ROUTING_MISS_SHARE * (1 - target)

    def meets_target(threshold: float) -> bool:
        recalls = (ordinary >= threshold).mean(axis=1)
        return dense.compute_recall_lower_bound(recalls, ordinary.shape[1]) >= 1 - miss_rate

    limit = min(
        1.0,  # the priority that the nearest centroid's shard always has
        _MAX_THRESHOLD_AT_95 * ((1 - target) / 0.05) ** _MAX_THRESHOLD_EXPONENT,
        *(np.quantile(kind, miss_rate + _DERIVED_TOLERANCE, method="lower") for kind in derived),
    )
    descending = np.unique(ordinary.clip(max=limit))[::-1]
    first = bisect_left(descending, True, key=meets_target)
    return float(descending[first]) if first < len(descending) else 0.0

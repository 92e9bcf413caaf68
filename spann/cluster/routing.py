"""Estimate which shards hold the rows within some radius of a vector.

Distances and radii are squared, and in the routing space. A row is stored in the shard of its
nearest centroid, so the farther a query's neighbors are, the more centroids can be theirs.
"""

import math
from io import BytesIO
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from ..config import MAX_SHARDS
from ..dense.centroids import search
from ..dense.centroids.graph import DEGREE, ENTRY_POINT_COUNT
from ..dense.centroids.space import ROTATION_ROUNDS, RoutingSpace, get_space_width, project_vector
from ..dense.centroids.vectors import Centroids, get_record_bytes, prepare_target
from ..errors import DamagedIndexError
from ..kernels.distances import COSINE, L2, VectorSpec
from ..kernels.jit import monomorphic_kernel
from ..parallel import map_balanced
from ..storage.database import append_checksum, strip_checksum
from ..storage.manifest import write_atomically

_BEAM_WIDTH = 48
_CHECKSUM_KEY = b"routing.npz"
_VALUES_PER_BATCH = 1 << 20
_DECAY_SCALE, _EXCESS_FACTOR = 0.15, 1.5
"""Measured on real and synthetic data sets, with new topics, deleted regions and filters."""


class Partitions(NamedTuple):
    space: RoutingSpace
    centroids: Centroids
    owners: np.ndarray  # (partitions,) int32: the shard of each


class Routes(NamedTuple):
    """The nearest centroids of each vector, nearest first."""

    distances: np.ndarray  # (vectors, beam) float64
    shards: np.ndarray  # (vectors, beam) int32

    @property
    def reference_distances(self) -> np.ndarray:
        """The second nearest centroid's, since the nearest may coincide with the vector."""
        return self.distances[:, 1]


@monomorphic_kernel
def _find_routes(
    partitions: Partitions,
    state: search.GraphSearchState,
    points: np.ndarray,
    vectors: np.ndarray,
    is_query: bool,
    routes: Routes,
) -> None:
    """`points` is a (2, width) float32 buffer. A short route repeats its last centroid."""
    space, centroids, owners = partitions
    for row in range(len(vectors)):
        project_vector(space, vectors[row], is_query, points[0], points[1])
        prepare_target(centroids, points[0], state.target)
        length = search.search_graph(centroids, state, len(state.pool))
        for rank in range(routes.shards.shape[1]):
            packed = state.pool[min(rank, length - 1)]
            routes.distances[row, rank] = search.unpack_distance(packed)
            routes.shards[row, rank] = owners[search.unpack_centroid(packed)]


@monomorphic_kernel
def _sum_weights(
    routes: Routes, radii: np.ndarray, remoteness: float, is_query: bool, totals: np.ndarray
) -> None:
    """Add the weight of each route's centroids to their shards in `totals` (vectors, shards)."""
    for row in range(len(radii)):
        distances, radius, weight = routes.distances[row], radii[row], 1.0
        # A radius beyond the typical one means that the nearest partitions have no matching rows,
        # so the decay starts at more distant ones.
        start = distances[0] + _EXCESS_FACTOR * max(radius - remoteness * distances[1], 0.0)
        # A step of length r changes a difference of squared distances d^2 by a multiple of r * d.
        scale = _DECAY_SCALE * np.sqrt(radius * max(radius, distances[1])) + 1e-30
        for rank in range(len(distances)):
            weight = np.exp((start - distances[rank]) / scale) if distances[rank] > start else 1.0
            totals[row, routes.shards[row, rank]] += weight
        if is_query:  # any shard may have the next centroid after the route's last
            for shard in range(totals.shape[1]):
                totals[row, shard] = max(totals[row, shard], weight)


class Routing:
    """Maps rows and queries to shards."""

    def __init__(self, spec: VectorSpec, partitions: Partitions, thresholds: np.ndarray) -> None:
        """Shard i copies each row whose share of neighbors in it exceeds `thresholds[i]`."""
        self.spec, self.partitions, self.copy_thresholds = spec, partitions, thresholds
        self.shard_count = len(thresholds)
        self.batch_size = min(_VALUES_PER_BATCH // max(self.shard_count, spec.dim), 1 << 14)
        self._scratch_pool: list[tuple[search.GraphSearchState, np.ndarray]] = []

    def find_routes(self, vectors: np.ndarray, is_query: bool = True) -> Routes:
        centroids = self.partitions.centroids
        shape = len(vectors), min(max(len(centroids.links), 2), _BEAM_WIDTH)
        distances, shards = np.empty(shape), np.empty(shape, np.int32)

        def search_batch(batch: slice) -> None:
            try:
                scratch = self._scratch_pool.pop()
            except IndexError:
                state = search.GraphSearchState.allocate(centroids, _BEAM_WIDTH)
                scratch = state, np.zeros((2, centroids.width), np.float32)
            values = np.array(vectors[batch], np.float64, order="C")
            routes = Routes(distances[batch], shards[batch])
            _find_routes(self.partitions, *scratch, values, is_query, routes)
            self._scratch_pool.append(scratch)

        map_balanced(len(vectors), search_batch, min_size=64, max_size=1024)
        return Routes(distances, shards)

    def compute_priorities(
        self, routes: Routes, radii: np.ndarray, remoteness: float
    ) -> np.ndarray:
        """Return each shard's priority for each query, whose neighbors are within its radius.

        `remoteness` is the typical ratio of a radius to the reference distance. Priorities grow
        with the radius. The nearest centroid's shard has at least 1, and with an infinite radius
        every shard has.
        """
        totals = np.zeros((len(radii), self.shard_count))
        _sum_weights(routes, radii, remoteness, True, totals)
        return totals

    def compute_radius(self, query: np.ndarray, score: float) -> float:
        """Return the distance from `query` to a hit with `score`."""
        space = self.partitions.space
        if space.metric == L2:
            squared = score * score
        elif space.metric == COSINE:
            squared = 2 - 2 * score
        else:
            squared = 2 * space.max_norm * (space.max_norm - score / (math.hypot(*query) or 1))
        return max(squared, 0.0) * space.scale * space.scale

    def compute_shares(self, vectors: np.ndarray, is_query: bool = False) -> np.ndarray:
        """Return each vector's share of neighbors by shard, or infinity in its primary shard."""
        routes = self.find_routes(vectors, is_query)
        totals = np.zeros((len(vectors), self.shard_count))
        _sum_weights(routes, routes.reference_distances.copy(), 1.0, False, totals)
        totals /= totals.sum(axis=1, keepdims=True)
        totals[np.arange(len(totals)), routes.shards[:, 0]] = np.inf
        return totals

    def assign_shards(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return parallel arrays: a row, a shard that stores it, and whether that is a copy."""
        pairs = []
        for start in range(0, len(vectors) or 1, self.batch_size):
            shares = self.compute_shares(vectors[start : start + self.batch_size])
            rows, shards = np.nonzero(shares > self.copy_thresholds)
            pairs.append((start + rows, shards, shares[rows, shards] < np.inf))
        rows, shards, is_copy = map(np.concatenate, zip(*pairs, strict=True))
        return rows, shards, is_copy

    def save(self, path: Path) -> None:
        space, centroids, owners = self.partitions
        arrays = *space[1:], *centroids[:3], owners, self.copy_thresholds
        np.savez(archive := BytesIO(), self.spec, *arrays)
        with write_atomically(path) as file:
            file.write(append_checksum(_CHECKSUM_KEY, archive.getbuffer()))

    @staticmethod
    def load(path: Path) -> Routing:
        try:
            with np.load(BytesIO(strip_checksum(_CHECKSUM_KEY, path.read_bytes()))) as archive:
                return _parse_routing(*archive.values())
        except (OSError, ValueError, TypeError, EOFError, BadZipFile, DamagedIndexError) as error:
            raise DamagedIndexError(f"{path} is damaged: {error}") from error


def _parse_routing(
    header: np.ndarray, max_norm: float, scale: float, *arrays: np.ndarray
) -> Routing:
    """Validate `arrays`: the file may be an upload, and kernels check no types or bounds."""
    records, links, entry_points, owners, thresholds = arrays[3:]
    spec, count = VectorSpec(*header.tolist()), len(links)
    width = get_space_width(spec)
    is_float32 = records.shape[1:] == (get_record_bytes(width, True),)
    expected = [  # dtype, shape and half-open value range
        ("f8", (width,), None),
        ("u4", (ROTATION_ROUNDS, width), (0, width)),
        ("f4", (ROTATION_ROUNDS, width), None),
        ("u1", (count, get_record_bytes(width, is_float32)), None),
        ("i4", (count, DEGREE), (-1, count)),
        ("i4", (min(count, ENTRY_POINT_COUNT),), (0, count)),
        ("i4", (count,), (0, len(thresholds))),
        ("f8", (min(len(thresholds), MAX_SHARDS),), None),
    ]
    for array, (dtype, shape, limits) in zip(arrays, expected, strict=True):
        if (array.dtype.str[1:], array.shape) != (dtype, shape) or np.isfortran(array):
            raise ValueError(f"expected C-order {dtype} {shape}, found {array.dtype} {array.shape}")
        if limits and not limits[0] <= array.min() <= array.max() < limits[1]:
            raise ValueError(f"an array of shape {shape} has values outside range{limits}")
    space = RoutingSpace(spec.metric, float(max_norm), float(scale), *arrays[:3])
    centroids = Centroids(records, links, entry_points, width)
    return Routing(spec, Partitions(space, centroids, owners), thresholds)

"""The routing space, where every metric becomes L2 between float32 points of about unit norm.

Cosine normalizes. Dot product appends a coordinate that brings each row to the maximum row norm,
and scales queries to that norm, so the largest product is the smallest distance. Points are then
centered, scaled and randomly rotated.
"""

from typing import NamedTuple

import numpy as np

from ...kernels.distances import COSINE, DOT, L2, VectorSpec, compute_inverse_norm
from ...kernels.jit import jitable, kernel
from ...kernels.memory import get_address, round_up
from ...kernels.simd import HADAMARD_POINTS, transform_hadamard

ROTATION_ROUNDS = 3
_MAX_COORDINATE = 1e15  # keeps an outlier's squared distance within float32


class RoutingSpace(NamedTuple):
    metric: int
    max_norm: float  # the largest row norm
    scale: float
    center: np.ndarray  # (width,) float64
    shuffles: np.ndarray  # (rounds, width) uint32 permutations
    signs: np.ndarray  # (rounds, width) float32, each plus or minus 1/sqrt(32)

    @property
    def width(self) -> int:
        return len(self.center)

    def project_rows(self, vectors: np.ndarray) -> np.ndarray:
        points = np.empty((len(vectors), self.width), np.float32)
        buffer = np.empty(self.width, np.float32)
        _project_rows(self, np.array(vectors, np.float64, order="C"), points, buffer)
        return points


def get_space_width(spec: VectorSpec) -> int:
    # Above 256 dimensions a code has one bit per dimension, and must fill its 64-bit words.
    min_width = spec.dim + (spec.metric == DOT)
    return round_up(min_width, HADAMARD_POINTS if min_width <= 256 else 64)


def fit_space(
    spec: VectorSpec, sample: np.ndarray, max_norm: float, rng: np.random.Generator
) -> RoutingSpace:
    """Fit the center and scale to `sample` by medians, which are robust to outliers."""
    width = get_space_width(spec)
    shuffles = np.array([rng.permutation(width) for _ in range(ROTATION_ROUNDS)], np.uint32)
    signs = (rng.choice([-1, 1], shuffles.shape) / np.sqrt(HADAMARD_POINTS)).astype(np.float32)
    center, radius = np.zeros(width), max_norm if spec.metric == DOT else 1.0
    if len(sample) and spec.metric != DOT:
        values = sample.astype(np.float64)
        if spec.metric == COSINE:
            values /= np.linalg.norm(values, axis=1, keepdims=True).clip(1e-300)
        center[: spec.dim] = np.median(values, axis=0)
        radii = np.linalg.norm(values - center[: spec.dim], axis=1)
        radius = float(np.median(radii[radii > 0])) if radii.any() else 1.0
    return RoutingSpace(spec.metric, max_norm, 1.0 / (radius or 1.0), center, shuffles, signs)


@jitable
def project_vector(
    space: RoutingSpace, vector: np.ndarray, is_query: bool, point: np.ndarray, buffer: np.ndarray
) -> None:
    """Write the projection of `vector` to `point`. `buffer` is scratch space of the same size."""
    dim, width = len(vector), len(point)
    inverse_norm = 1.0 if space.metric == L2 else compute_inverse_norm(vector)
    factor, extra_coordinate = inverse_norm, 0.0
    if space.metric == DOT and is_query:
        factor = space.max_norm * inverse_norm
    elif space.metric == DOT:
        squared_norm = 1.0 / inverse_norm**2 if inverse_norm > 0 else 0.0
        factor, extra_coordinate = 1.0, np.sqrt(max(space.max_norm**2 - squared_norm, 0.0))
    for i in range(dim):
        value = (vector[i] * factor - space.center[i]) * space.scale
        buffer[i] = min(max(value, -_MAX_COORDINATE), _MAX_COORDINATE)
    if space.metric == COSINE and inverse_norm == 0:
        # At the origin, a zero vector would have an apparent cosine of 0.5 with every query.
        # A random direction is nearly orthogonal to all of them.
        for i in range(dim):
            buffer[i] += space.signs[1, i] * np.sqrt(HADAMARD_POINTS / dim) * space.scale
    for i in range(dim, width):
        buffer[i] = extra_coordinate * space.scale if i == dim else 0.0
    source, target = buffer, point
    for round_ in range(ROTATION_ROUNDS):  # an odd count, so the last round writes to `point`
        shuffle, signs = space.shuffles[round_], space.signs[round_]
        for i in range(width):
            target[i] = source[shuffle[i]] * signs[i]
        for start in range(0, width, HADAMARD_POINTS):
            transform_hadamard(get_address(target) + 4 * start)
        source, target = target, source


@jitable
def key_to_squared_distance(space: RoutingSpace, inverse_norm: float, key: float) -> float:
    """Convert a row's exact distance `key` to its squared distance in `space`.

    `inverse_norm` is that of the query.
    """
    if space.metric == DOT:
        key = 2 * space.max_norm * (space.max_norm + key * inverse_norm)
    elif space.metric == COSINE:
        key = 2 + 2 * key
    return key * space.scale**2


@kernel
def _project_rows(
    space: RoutingSpace, vectors: np.ndarray, points: np.ndarray, buffer: np.ndarray
) -> None:
    for row in range(len(vectors)):
        project_vector(space, vectors[row], False, points[row], buffer)

"""Exact distances to stored vectors, for every element type and metric.

Kernels rank by a distance key, where smaller is always nearer: a squared distance or a negated
dot product. The element type is a runtime value, not a Numba type, so that one compilation serves
every index.
"""

from typing import NamedTuple

import numpy as np

from .jit import inline, jitable
from .memory import get_address, round_up, view_memory
from .simd import make_float32_copy, make_float32_sum, make_float64_sum, make_integer_sum

DTYPES = ("float32", "float16", "int8", "uint8")
FLOAT32, FLOAT16, INT8, UINT8 = range(4)
METRICS = ("l2", "cosine", "dot")
L2, COSINE, DOT = range(3)

float32_l2, _float16_l2, _int8_l2, _uint8_l2 = (make_float64_sum(t, True) for t in DTYPES)
_float32_dot, _float16_dot, _int8_dot, _uint8_dot = (make_float64_sum(t, False) for t in DTYPES)
_integer_int8_l2, _integer_uint8_l2 = (make_integer_sum(t, True) for t in DTYPES[INT8:])
integer_int8_dot, _integer_uint8_dot = (make_integer_sum(t, False) for t in DTYPES[INT8:])
_float32_copy, _float16_copy, _int8_copy, _uint8_copy = map(make_float32_copy, DTYPES)
approximate_l2, approximate_dot = make_float32_sum(True), make_float32_sum(False)

_FLOAT32_ERROR = 1e-4  # twice the relative error of a float32 sum at the maximum dimension


class VectorSpec(NamedTuple):
    """The storage format of a vector. Its body is its values, plus 1/norm as float64 for cosine."""

    element: int  # an index into DTYPES
    metric: int  # an index into METRICS
    dim: int
    body_bytes: int

    @staticmethod
    def from_names(dtype: str, metric: str, dim: int) -> VectorSpec:
        size = round_up(dim * np.dtype(dtype).itemsize, 8) + 8 * (metric == "cosine")
        return VectorSpec(DTYPES.index(dtype), METRICS.index(metric), dim, size)

    def pack(self, vectors: np.ndarray) -> np.ndarray:
        """Return the bodies of `vectors`, as a (rows, body_bytes) uint8 array."""
        bodies = np.zeros((len(vectors), self.body_bytes), np.uint8)
        self.unpack(bodies)[:] = vectors
        if self.metric == COSINE:
            norms = np.linalg.norm(vectors.astype(np.float64), axis=1)
            np.divide(1.0, norms, out=bodies.view(np.float64)[:, -1], where=norms > 0)
        return bodies

    def compute_norms(self, bodies: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.unpack(bodies).astype(np.float64), axis=1)

    def compute_max_norm(self, bodies: np.ndarray) -> float:
        return float(self.compute_norms(bodies).max(initial=0))

    def unpack(self, bodies: np.ndarray) -> np.ndarray:
        return bodies.view(DTYPES[self.element])[:, : self.dim]


class PreparedQuery(NamedTuple):
    """The addresses of a query's values, in the types that `compute_distance_key` uses."""

    float64_address: int
    int16_address: int  # 0 unless the element type is an integer type that holds every value
    float32_address: int  # 0 unless the element type is float32 and holds every value exactly
    inverse_norm: float


@jitable
def compute_inverse_norm(vector: np.ndarray) -> float:
    squared_norm = 0.0
    for i in range(len(vector)):
        squared_norm += vector[i] * vector[i]
    return 1.0 / np.sqrt(squared_norm) if squared_norm > 0 else 0.0


@inline
def copy_as_float32(spec: VectorSpec, body: int, out: int) -> float:
    """Copy the vector at the address `body` to `out` as float32. Return its squared norm."""
    if spec.element == FLOAT32:
        return _float32_copy(body, out, spec.dim)
    if spec.element == FLOAT16:
        return _float16_copy(body, out, spec.dim)
    if spec.element == INT8:
        return _int8_copy(body, out, spec.dim)
    return _uint8_copy(body, out, spec.dim)


@jitable
def prepare_query(spec: VectorSpec, values: np.ndarray, scratch: np.ndarray) -> PreparedQuery:
    """Prepare float64 `values`. The float32 `scratch` receives a narrower copy, if one is exact."""
    address, integers = get_address(scratch), view_memory(get_address(scratch), spec.dim, np.int16)
    is_integer, is_float32 = spec.element >= INT8, spec.element == FLOAT32 and spec.metric != DOT
    if is_float32:
        for i in range(spec.dim):
            scratch[i] = values[i]
            is_float32 &= scratch[i] == values[i]
    if is_integer:
        min_value = -128.0 if spec.element == INT8 else 0.0
        for i in range(spec.dim):
            integers[i] = np.int32(min(max(values[i], min_value), min_value + 255.0))
            is_integer &= integers[i] == values[i]
    scale = compute_inverse_norm(values) if spec.metric != L2 else 1.0
    return PreparedQuery(
        get_address(values), address if is_integer else 0, address if is_float32 else 0, scale
    )


@inline
def exceeds_bound(spec: VectorSpec, query: PreparedQuery, body: int, bound: float) -> bool:
    """Return True if a float32 estimate proves that the distance key exceeds `bound`.

    It is four times as fast as `compute_distance_key`. On overflow it returns False.
    """
    if query.float32_address == 0:
        return False
    if spec.metric == L2:
        limit, estimate = bound + 1e-30, approximate_l2(query.float32_address, body, spec.dim)
        return limit < estimate * (1 - _FLOAT32_ERROR) < np.inf
    scale = query.inverse_norm * view_memory(body + spec.body_bytes - 8, 1, np.float64)[0]
    key = -scale * approximate_dot(query.float32_address, body, spec.dim)
    return scale < 1e25 and bound < key - _FLOAT32_ERROR < np.inf


@jitable
def _compute_float64_sum(element: int, is_l2: bool, query: int, body: int, dim: int) -> float:
    if element == FLOAT32:
        return float32_l2(query, body, dim) if is_l2 else _float32_dot(query, body, dim)
    if element == FLOAT16:
        return _float16_l2(query, body, dim) if is_l2 else _float16_dot(query, body, dim)
    if element == INT8:
        return _int8_l2(query, body, dim) if is_l2 else _int8_dot(query, body, dim)
    return _uint8_l2(query, body, dim) if is_l2 else _uint8_dot(query, body, dim)


@inline
def compute_distance_key(spec: VectorSpec, query: PreparedQuery, body: int) -> float:
    is_l2, ints, dim = spec.metric == L2, query.int16_address, spec.dim
    if ints == 0:
        total = _compute_float64_sum(spec.element, is_l2, query.float64_address, body, dim)
    elif spec.element == INT8:
        total = _integer_int8_l2(ints, body, dim) if is_l2 else integer_int8_dot(ints, body, dim)
    else:
        total = _integer_uint8_l2(ints, body, dim) if is_l2 else _integer_uint8_dot(ints, body, dim)
    if spec.metric == COSINE:
        total *= query.inverse_norm * view_memory(body + spec.body_bytes - 8, 1, np.float64)[0]
    return total if is_l2 else -total


@jitable
def keys_to_scores(spec: VectorSpec, keys: np.ndarray, scores: np.ndarray) -> None:
    """Convert distance `keys` to public `scores`: distance, cosine similarity or dot product."""
    for i, key in enumerate(keys):
        product = 0.0 - key  # not a negation, which would give -0.0
        cosine = min(max(product, -1.0), 1.0)
        scores[i] = np.sqrt(key) if spec.metric == L2 else product if spec.metric == DOT else cosine

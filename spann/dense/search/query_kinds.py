"""Derive, from a sample of ordinary queries, the harder kinds that calibration also tries."""

from typing import NamedTuple

import numpy as np

from ...kernels.distances import COSINE, VectorSpec
from ...parallel import make_slices

ORDINARY = "ordinary"

_QUERIES_PER_BATCH = 250
_QUERIES_PER_KIND = 120
_QUERIES_PER_CENTRAL_QUERY = 12


class QueryBatch(NamedTuple):
    kind: str
    queries: np.ndarray  # (queries, dim) float64
    hidden_rows: np.ndarray  # searched as if they were deleted


def derive_queries(spec: VectorSpec, queries: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """Return `count` queries of each kind: between two `queries`, among many, and off the data."""
    rng, vectors = np.random.default_rng(0), queries.astype(np.float64)
    if spec.metric == COSINE:
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-300)
    groups = vectors[rng.integers(len(vectors), size=(_QUERIES_PER_CENTRAL_QUERY, count))]
    # Quartiles, unlike a standard deviation, ignore outliers.
    spread = np.subtract(*np.quantile(vectors, [0.75, 0.25], axis=0)) / 1.35
    noisy = groups[2] + spread * rng.normal(size=groups[2].shape)
    kinds = {"mixed": groups[:2].mean(axis=0), "central": groups.mean(axis=0), "noisy": noisy}
    return {kind: values.clip(vectors.min(), vectors.max()) for kind, values in kinds.items()}


def make_query_batches(
    spec: VectorSpec, queries: np.ndarray, rows: np.ndarray | None
) -> list[QueryBatch]:
    """`rows` holds the row numbers of `queries`, if they are rows. Real queries are not indexed."""
    queries, no_rows = np.ascontiguousarray(queries, np.float64), np.zeros(0, np.int64)
    parts = make_slices(len(queries), _QUERIES_PER_BATCH)
    batches = [
        QueryBatch(ORDINARY, queries[p], no_rows if rows is None else rows[p]) for p in parts
    ]
    sources = slice(_QUERIES_PER_BATCH * 2)
    for kind, derived in derive_queries(spec, queries[sources], _QUERIES_PER_KIND).items():
        batches.append(QueryBatch(kind, derived, no_rows if rows is None else rows[sources]))
    return batches

"""The projection into the centroid space, against NumPy."""

import numpy as np
import pytest
from support.oracle import compute_exact_scores

from spann.dense.centroids.space import fit_space, key_to_squared_distance
from spann.kernels.distances import (
    VectorSpec,
)


@pytest.mark.parametrize("dim", [1, 31, 100, 384])
def test_projection_preserves_distances(dim):
    rng = np.random.default_rng(0)
    rows = rng.normal(loc=50, size=(40, dim))
    space = fit_space(VectorSpec.from_names("float32", "l2", dim), rows, 0.0, rng)
    points = space.project_rows(rows)
    expected = compute_exact_scores(rows, rows[0], "l2") * space.scale
    np.testing.assert_allclose(compute_exact_scores(points, points[0], "l2"), expected, atol=1e-4)


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_distance_key_converts_to_projected_squared_distance(metric):
    rng = np.random.default_rng(0)
    rows, query = 300 * rng.normal(size=(50, 20)), 7 * rng.normal(size=20)
    spec = VectorSpec.from_names("float32", metric, 20)
    space = fit_space(spec, rows, np.linalg.norm(rows, axis=1).max(), rng)
    scores = compute_exact_scores(rows, query, metric)
    keys = scores**2 if metric == "l2" else -scores
    scaled_query = query * space.max_norm / np.linalg.norm(query) if metric == "dot" else query
    expected = np.square(space.project_rows(rows) - space.project_rows(scaled_query[None])).sum(1)
    assert [
        key_to_squared_distance(space, 1 / np.linalg.norm(query), key) for key in keys
    ] == pytest.approx(expected, 1e-4)

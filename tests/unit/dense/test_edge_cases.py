"""Degenerate and extreme data. `nprobe` makes a small index use its posting lists."""

import numpy as np
import pytest
from support.oracle import check_hits, compute_recall, make_embeddings

import spann


def test_duplicates_do_not_reduce_recall_of_other_rows(build_index):
    rows = np.vstack(
        [make_embeddings(5000, 64), np.tile(make_embeddings(1, 64, seed=2), (2000, 1))]
    )
    index, queries = build_index(rows), make_embeddings(300, 64, seed=1)
    hits = index.search(rows[-1], 50, nprobe=8)
    check_hits(hits, rows, rows[-1], "l2", 50)
    assert not any(hits.scores) and hits.ids == sorted(hits.ids)
    assert compute_recall(index.search_batch(queries, recall=0.9), rows, queries, "l2", 10) >= 0.89
    assert compute_recall(index.search_batch(queries, nprobe=20), rows, queries, "l2", 10) >= 0.95


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_all_rows_identical(build_index, metric, value):
    rows = np.full((5000, 16), value, np.float32)
    index = build_index(rows, metric)
    for settings in ({}, {"nprobe": 2}):
        check_hits(index.search(rows[0] + 1, 100, **settings), rows, rows[0] + 1, metric, 100)
    assert index.search(rows[0], 5, exact=True).ids == [0, 1, 2, 3, 4]


def test_skewed_data_keeps_list_length_and_reads_bounded(build_index):
    rows = np.vstack([make_embeddings(2000, 64), 5 + 1e-3 * make_embeddings(18_000, 64, seed=2)])
    index, queries = build_index(rows), 5 + 1e-3 * make_embeddings(300, 64, seed=1)
    stats = index.stats()
    assert stats.longest_list <= 3 * stats.copies * stats.count / stats.lists
    results = index.search_batch(queries, recall=0.9)
    assert compute_recall(results, rows - 5.0, queries - 5.0, "l2", 10) >= 0.89
    assert np.mean([hits.cost.bytes_read for hits in results]) < rows.nbytes / 10


@pytest.mark.parametrize("metric", ["l2", "dot"])
@pytest.mark.parametrize(
    ("dtype", "values"), [("float16", (-1000, 1000)), ("int8", (-128, 127)), ("uint8", (0, 255))]
)
def test_extreme_values_do_not_overflow(build_index, dtype, values, metric):
    rows = np.random.default_rng(0).choice(values, (600, 1024)).astype(dtype)
    rows[0], rows[1] = values
    index = build_index(rows, metric)
    results = index.search_batch(rows[:20], 5, nprobe=600)
    for query, hits in zip(rows, results, strict=False):
        check_hits(hits, rows, query, metric, 5)
    assert compute_recall(results, rows, rows[:20], metric, 5) >= 0.99


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_very_small_and_very_large_floats(build_index, scale):
    rows = make_embeddings(3000, 24) * np.float32(scale)
    queries = make_embeddings(50, 24, 1) * scale
    assert (
        compute_recall(build_index(rows).search_batch(queries, nprobe=20), rows, queries, "l2", 10)
        > 0.95
    )


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf, 1e200])
def test_non_finite_value_is_rejected_with_its_row(build_index, tmp_path, invalid_value):
    rows = make_embeddings(1000, 8).astype(np.float64)
    rows[637, 5] = invalid_value
    with pytest.raises(spann.InvalidInputError, match=r"row 637 .* position 5"):
        build_index(rows)
    assert not list(tmp_path.iterdir())


def test_zero_vector_has_zero_cosine_score(build_index):
    rows = make_embeddings(2000, 16)
    rows[7] = 0
    index = build_index(rows, "cosine")
    hits = index.search(rows[0], 2000, nprobe=10)
    check_hits(hits, rows, rows[0], "cosine", 2000)
    assert hits.scores[hits.ids.index(7)] == 0
    assert index.search(rows[7], nprobe=4).scores == [0.0] * 10


def test_inner_product_scores_are_not_normalized(build_index):
    hits = build_index([[1, 0], [10, 0], [-5, 0]], "dot").search([2, 0], nprobe=1)
    assert (hits.ids, hits.scores) == ([1, 0, 2], [20, 2, -10])


@pytest.mark.parametrize("row_count", [0, 1, 2, 100, 256])
def test_tiny_index_returns_all_rows(build_index, row_count):
    rows, query = make_embeddings(row_count, 10), make_embeddings(1, 10, seed=1)[0]
    index = build_index(rows)
    assert len(index) == row_count
    for k in (1, 300, 10**12):
        for settings in ({}, {"nprobe": 1}, {"nprobe": 10**12}, {"exact": True}):
            check_hits(index.search(query, k, **settings), rows, query, "l2", k)
            check_hits(index.search_batch([query], k, **settings)[0], rows, query, "l2", k)


@pytest.mark.parametrize("dim", [1, 3, 100, 1007, 1536, 4096])
def test_each_row_is_retrieved_at_any_dimension(build_index, dim):
    rows = make_embeddings(1200, dim)
    assert not any(hits.scores[0] for hits in build_index(rows).search_batch(rows, 1, nprobe=4))


@pytest.mark.parametrize("k", [1000, 15_000])
@pytest.mark.parametrize("settings", [{}, {"nprobe": 1}])
def test_large_k_returns_k_hits(index, rows, queries, k, settings):
    check_hits(index.search(queries[0], k, **settings), rows, queries[0], "l2", k)


def test_array_layouts_build_the_same_index(build_index, tmp_path):
    rows, queries = make_embeddings(1500, 12), make_embeddings(30, 12, seed=1)
    np.save(tmp_path / "rows.npy", rows)
    expected = build_index(rows).search_batch(queries, nprobe=1)
    strided, mapped = np.repeat(rows, 2, axis=1)[:, ::2], np.load(tmp_path / "rows.npy", "r")
    converted = (rows.astype(np.float64), rows.astype(">f4"), rows.tolist())
    for vectors in (np.asfortranarray(rows), strided, mapped, *converted):
        assert build_index(vectors, overwrite=True).search_batch(queries, nprobe=1) == expected
        assert np.array_equal(vectors, make_embeddings(1500, 12))


def test_tight_cluster_is_found_behind_many_wide_lists(build_index):
    """Every wide list's centroid is nearer to these queries than the cluster, but no row is."""
    rng = np.random.default_rng(0)
    cluster = 0.55 + 0.02 * rng.normal(size=(1000, 64))
    index = build_index(np.vstack([cluster, rng.normal(size=(15_000, 64))]))
    for hits in index.search_batch(0.1 * rng.normal(size=(20, 64)), nprobe=8):
        assert max(hits.ids) < len(cluster)

"""Queries that calibration has not seen meet the requested recall."""

import numpy as np
import pytest
from support.oracle import check_hits, compute_recall, make_embeddings

import spann
from spann.dense.search import calibration
from spann.storage.directory import IndexDirectory


def assert_recall_targets(index, rows, queries, metric, k_values=(1, 10, 100), targets=(0.8, 0.95)):
    for k in k_values:
        for target in targets:
            results = index.search_batch(queries, k, recall=target)
            assert results[0].cost.postings, "expected posting list reads, not an exact scan"
            check_hits(results[0], rows, queries[0], metric, k)
            assert compute_recall(results, rows, queries, metric, k) >= target, (k, target)


@pytest.mark.parametrize(
    ("dtype", "metric", "dim"),
    [
        ("uint8", "l2", 128),
        ("float16", "cosine", 300),
        ("int8", "dot", 100),
        ("float32", "dot", 40),
    ],
)
def test_recall_target_is_met_for_each_dtype_and_metric(build_index, dtype, metric, dim):
    rows, queries = make_embeddings(20_000, dim, 0, dtype), make_embeddings(1000, dim, 1, dtype)
    index = build_index(rows, metric)
    assert (index.stats().dtype, index.stats().metric) == (dtype, metric)
    assert_recall_targets(index, rows, queries, metric)


def test_recall_target_is_met_between_calibrated_k_values(index, rows, queries):
    assert_recall_targets(
        index, rows, queries, "l2", k_values=(3, 30, 200), targets=(0.8, 0.9, 0.99)
    )


def test_lower_recall_target_reads_fewer_lists(index, queries):
    list_counts = [
        sum(hits.cost.postings for hits in index.search_batch(queries, recall=target))
        for target in (0.8, 0.9, 0.95, 0.99)
    ]
    assert list_counts == sorted(set(list_counts))


def test_lower_recall_target_reads_fewer_rows(index, queries):
    low, high = (
        np.mean(
            [h.cost.reads - h.cost.postings for h in index.search_batch(queries, recall=target)]
        )
        for target in (0.3, 0.95)
    )
    assert low < high


def test_recall_target_is_met_for_inner_product_with_varied_norms(build_index):
    rows, queries = make_embeddings(20_000, 64), make_embeddings(500, 64, seed=1)
    norms = 10 ** np.random.default_rng(0).uniform(-1, 2, (len(rows), 1))
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True) * norms).astype(np.float32)
    assert_recall_targets(build_index(rows, "dot"), rows, queries, "dot", k_values=(1, 10))


def test_tuning_is_stored_and_keeps_the_recall_of_other_queries(index_copy, rows, queries):
    sample, noise = np.random.default_rng(5).normal(scale=8, size=(2, 1000, 72))
    with spann.Index.open(index_copy, writable=True) as index:
        untuned_results = index.search_batch(noise, recall=0.9)
        assert compute_recall(untuned_results, rows, noise, "l2", 10) >= 0.88
        index.tune(sample)
        tuned_results = index.search_batch(noise, recall=0.9)
        assert tuned_results != untuned_results
        assert compute_recall(index.search_batch(queries), rows, queries, "l2", 10) >= 0.95
    assert compute_recall(tuned_results, rows, noise, "l2", 10) >= 0.9
    assert spann.Index.open(index_copy).search_batch(noise, recall=0.9) == tuned_results


def test_tuning_rejects_too_few_queries(index_copy, queries):
    with pytest.raises(spann.InvalidInputError, match=r"at least 50 queries.*received 3"):
        spann.Index.open(index_copy, writable=True).tune(queries[:3])


def test_calibration_list_count_is_bounded(build_index, rows, monkeypatch):
    monkeypatch.setattr("spann.dense.search.calibration._MAX_LISTS", -36)
    with IndexDirectory(build_index(rows[:12_000]).path).begin_read() as txn:
        assert max(point.lists for point in txn.version.curves[0].points) <= 5


def test_extrapolated_misses_fall_no_faster_than_ordinary_ones():
    curve = calibration._CurveBuilder(10)
    recalls = np.array([0.9, 0.92, 0.94, 0.95, 0.999])
    curve._sweeps[calibration.ORDINARY] = [np.tile(recalls[:, None, None], (1, 2, 5))]
    # Points 2 and 3 follow the measured misses, and point 4 the nominal ones: 0.02 over 0.2.
    assert curve._predict_misses(1)[:3] == pytest.approx([0.06 / 0.08, 0.05 / 0.08, 0.1])

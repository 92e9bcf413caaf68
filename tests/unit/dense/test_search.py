"""Exact and approximate search on an unsharded index."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.oracle import check_hits, compute_exact_scores, compute_recall, make_embeddings


def test_exact_search_matches_brute_force(index, rows, queries):
    for query, hits in zip(
        queries[:20], index.search_batch(queries[:20], 25, exact=True), strict=True
    ):
        assert hits.ids == np.argsort(compute_exact_scores(rows, query, "l2"))[:25].tolist()
        check_hits(hits, rows, query, "l2", 25)
        assert hits.cost.postings == 0 and hits.cost.bytes_read >= rows.nbytes


@pytest.mark.parametrize("settings", [{}, {"recall": 0.8}, {"nprobe": 3}, {"exact": True}])
def test_batch_single_cached_and_direct_searches_agree(index, direct_io_index, queries, settings):
    sample_queries = queries[:60]
    expected = [index.search(query, **settings) for query in sample_queries]
    assert index.search_batch(sample_queries, **settings) == expected
    assert direct_io_index.search_batch(sample_queries, **settings) == expected


def test_direct_io_spans_multiple_io_batches(index, direct_io_index, queries):
    assert direct_io_index.search(queries[0], 2000, nprobe=400) == index.search(
        queries[0], 2000, nprobe=400
    )


def test_batch_shares_reads_of_the_same_list(index, direct_io_index, queries):
    similar_queries = np.tile(queries[:10], (80, 1)) + 0.01 * np.tile(queries, (2, 1))
    results = direct_io_index.search_batch(similar_queries)
    single_results = list(map(direct_io_index.search, similar_queries))
    assert results == single_results
    assert (
        sum(hits.cost.reads for hits in results)
        < sum(hits.cost.reads for hits in single_results) / 4
    )
    # These searches read many times the size of a thread's ring buffer, so it wraps repeatedly.
    wide_search_options = {"k": 300, "nprobe": 100}
    assert direct_io_index.search_batch(queries, **wide_search_options) == index.search_batch(
        queries, **wide_search_options
    )


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8"])
def test_exact_batch_matches_single_queries_at_any_scale(build_index, metric, dtype):
    rng = np.random.default_rng(0)
    rows = make_embeddings(250, 37, dtype=dtype)
    queries = make_embeddings(70, 37, 1, dtype).astype(float)
    rows[:20], rows[20], queries[0], queries[1] = rows[21], 0, 0, rows[21]
    if dtype == "float32":
        # float32 inner products cannot distinguish these rows.
        rows[100:150] = 1000 + rows[100:150] / 1000
        rows[150:] *= 10 ** rng.uniform(-40, 36, (100, 1)).astype(dtype)
        queries[10:30] = 1000 + queries[10:30] / 1000
    queries[30:] *= 10 ** rng.uniform(-60, 35, (40, 1))
    index = build_index(rows, metric)
    for k in (1, 7, 120):
        expected = [index.search(query, k, exact=True) for query in queries]
        assert index.search_batch(queries, k, exact=True) == expected


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_integer_rows_are_scored_exactly_for_fractional_queries(build_index, metric):
    rows, queries = make_embeddings(6000, 128, dtype="uint8"), make_embeddings(100, 128, 1, "uint8")
    index = build_index(rows[:5500], metric)
    index.upsert(range(5500, 6000), rows[5500:] // 2)
    rows[5500:] //= 2
    for query_batch in (queries, queries + 0.25):
        results = index.search_batch(query_batch, nprobe=30)
        for query, hits in zip(query_batch, results, strict=True):
            check_hits(hits, rows, query, metric, 10)
            assert hits.cost.postings == 30
        assert compute_recall(results, rows, query_batch, metric, 10) > 0.97
    index.update_payload(results[0].ids[:1], {"n": 1})
    assert index.search(query_batch[0], nprobe=30).payloads == [{"n": 1}, *[None] * 9]


def test_nprobe_sets_the_number_of_lists_read(index, rows, queries):
    recalls = []
    for nprobe in (1, 4, 40):
        results = index.search_batch(queries, nprobe=nprobe)
        assert {hits.cost.postings for hits in results} == {nprobe}
        recalls.append(compute_recall(results, rows, queries, "l2", 10))
    assert recalls[0] < recalls[1] < recalls[2] and recalls[2] > 0.99


def test_difficult_queries_read_more_lists(index, queries):
    means = queries[np.random.default_rng(0).integers(len(queries), size=(8, 100))].mean(axis=0)
    ordinary, central = (
        np.mean([hits.cost.postings for hits in index.search_batch(batch)])
        for batch in (queries, means)
    )
    assert 0 < 1.25 * ordinary < central


def test_recall_of_one_is_exact_search(index, queries):
    assert index.search(queries[0], recall=1) == index.search(queries[0], exact=True)


@pytest.mark.parametrize("index_fixture", ["index", "direct_io_index"])
def test_concurrent_searches_match_serial_searches(request, index_fixture, queries):
    index = request.getfixturevalue(index_fixture)
    jobs = [(query, 5 + query_index % 3 * 20) for query_index, query in enumerate(queries)]
    expected = [index.search(*job) for job in jobs]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda job: index.search(*job), jobs * 3)) == expected * 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("index_fixture", ["index", "direct_io_index"])
def test_forked_process_can_search(request, index_fixture, queries):
    index = request.getfixturevalue(index_fixture)
    expected = index.search_batch(queries)
    if (child_pid := os.fork()) == 0:
        try:
            os._exit(0 if index.search_batch(queries) == expected else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child_pid, 0)[1] == 0
    assert index.search_batch(queries) == expected

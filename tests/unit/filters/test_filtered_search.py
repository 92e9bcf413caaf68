"""Filtered search, against brute force."""

import numpy as np
import pytest
from support.oracle import compute_exact_scores, compute_recall, make_embeddings

import spann
from spann.filters import matcher


@pytest.fixture(scope="module")
def index_with_payloads(tmp_path_factory):
    rows = make_embeddings(70_000, 96)
    quantiles = {"random": np.random.default_rng(0).random(len(rows))}
    quantiles["distance"] = np.argsort(np.argsort(compute_exact_scores(rows, rows[0], "l2"))) / len(
        rows
    )
    payloads = [
        {"random": a, "distance": b} for a, b in zip(*map(list, quantiles.values()), strict=True)
    ]
    path = tmp_path_factory.mktemp("payloads") / "index"
    with spann.Index.build(path, rows, None, payloads, "l2") as index:
        index.create_payload_index("distance")
        yield index, rows, quantiles


@pytest.mark.parametrize("key", ["random", "distance"])
@pytest.mark.parametrize("selectivity", [0.0007, 0.02, 0.2, 0.6])
def test_recall_target_is_met_under_a_filter(index_with_payloads, key, selectivity):
    index, rows, quantiles = index_with_payloads
    filter_, queries = {"key": key, "range": {"lt": selectivity}}, make_embeddings(200, 96, seed=1)
    matching_rows = np.where(quantiles[key][:, None] < selectivity, rows, 1e6)
    for recall in (0.8, 0.95):
        results = index.search_batch(queries, recall=recall, filter=filter_)
        assert all(
            len(hits) == 10 and (quantiles[key][hits.ids] < selectivity).all() for hits in results
        )
        assert compute_recall(results, matching_rows, queries, "l2", 10) >= (
            recall if selectivity > 0.001 else 1
        )
        assert [index.search(query, 10, recall, filter_) for query in queries[:30]] == results[:30]
    assert selectivity < 0.1 or any(hits.cost.postings for hits in results)


def test_filter_with_fewer_than_k_matches_returns_them_all(index_with_payloads):
    index, rows, _ = index_with_payloads
    for settings in ({}, {"nprobe": 1}):
        assert sorted(index.search(rows[0], filter={"has_id": [5, 9]}, **settings).ids) == [5, 9]
        assert index.search(rows[0], filter={"has_id": []}, **settings).ids == []


def test_payload_index_avoids_payload_reads(index_with_payloads, monkeypatch):
    index, rows, _ = index_with_payloads
    rows_read, iterate_payloads = [], matcher.iterate_payloads

    def log_and_iterate_payloads(txn, row_numbers, *reader):
        rows_read.extend(row_numbers)
        return iterate_payloads(txn, row_numbers, *reader)

    monkeypatch.setattr(matcher, "iterate_payloads", log_and_iterate_payloads)
    with spann.Index.open(index.path) as reopened:
        assert reopened.count({"key": "distance", "range": {"lt": 0.5}}) == len(rows) // 2
        assert not rows_read and reopened.stats().payload_indexes == ["distance"]
        reopened.count({"key": "random", "range": {"lt": 0.5}})
        assert len(rows_read) == len(rows)
        rows_read.clear()
        reopened.count({"key": "random", "range": {"lt": 0.25}})
        assert not rows_read


def test_recall_target_is_met_when_a_filter_excludes_the_nearest_rows(index, rows, queries):
    correct_count = 0
    for query in queries[:30]:
        order = np.argsort(compute_exact_scores(rows, query, "l2")).tolist()
        hits = index.search(query, filter={"must_not": {"has_id": order[:500]}})
        correct_count += len(set(hits.ids) & set(order[500:510]))
        assert hits.cost.postings
    assert correct_count / 300 >= 0.95

"""Maintenance keeps recall, cost and size bounded without a rebuild."""

import time
from itertools import pairwise

import numpy as np
import pytest
from support.oracle import check_hits, compute_recall, make_embeddings
from support.paths import get_data_file

import spann
from spann.storage.directory import IndexDirectory


def upsert_in_batches(index, rows, first_id=0, batch_size=1000):
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        index.upsert(range(first_id + start, first_id + start + len(batch)), batch)


def compute_mean_bytes_read(results):
    return np.mean([hits.cost.bytes_read for hits in results])


def test_index_grown_from_empty_matches_a_built_index(tmp_path, index, rows, queries):
    with spann.Index.create(tmp_path / "incremental", 72, "l2") as incremental_index:
        written_count = 0
        for row_count in (0, 1, 2, 100, 256, 5000, 20_000):
            upsert_in_batches(
                incremental_index, rows[written_count:row_count], written_count, batch_size=500
            )
            written_count = row_count
            assert len(incremental_index.search(queries[0], 300)) == min(row_count, 300)
        assert (
            compute_recall(incremental_index.search_batch(queries), rows, queries, "l2", 10) >= 0.93
        )
        incremental_index.settle()
        incremental_index.verify()
        results = incremental_index.search_batch(queries)
        assert results[0].cost.postings and compute_recall(results, rows, queries, "l2", 10) >= 0.94
        assert incremental_index.stats().unfolded_entries == 0
        assert incremental_index.stats().lists == pytest.approx(index.stats().lists, rel=0.25)


def test_recall_target_is_met_while_calibration_is_stale(tmp_path, rows, queries, monkeypatch):
    monkeypatch.setattr("spann.shard.writer.Writer.run_background_job", lambda _: None)
    incremental_index = spann.Index.create(tmp_path / "incremental", 72, "l2")
    for start, end in pairwise((0, 3000, 5000, 10_000, 20_000)):
        upsert_in_batches(incremental_index, rows[start:end], start, batch_size=500)
        assert (
            compute_recall(incremental_index.search_batch(queries), rows[:end], queries, "l2", 10)
            >= 0.94
        )
    incremental_index.stop_writing()


def test_list_splits_trigger_recalibration(tmp_path, rows, queries):
    with spann.Index.build(tmp_path / "index", rows[:4000], metric="l2") as index:
        upsert_in_batches(index, rows[4000:7000], 4000)
        index.backend.get_writer().tune()  # The new rows are still unflushed deltas.
        index.settle()
        with IndexDirectory(index.path).begin_read() as txn:
            assert (
                1.3 * 4000 / 32 < txn.version.list_count <= 1.1 * txn.version.meta.calibrated_lists
            )
        assert compute_recall(index.search_batch(queries), rows[:7000], queries, "l2", 10) >= 0.94


def test_every_live_row_is_retrievable_after_churn(index_copy, rows):
    rng, rows = np.random.default_rng(0), rows.copy()
    live_ids = rng.permutation(len(rows))[: len(rows) // 2]
    with spann.Index.open(index_copy, writable=True) as index:
        index.delete(np.setdiff1d(np.arange(len(rows)), live_ids))
        rows[live_ids[:3000]] = make_embeddings(3000, 72, seed=4)
        index.upsert(live_ids[:3000], rows[live_ids[:3000]])
    index = spann.Index.open(index_copy)
    index.verify()
    assert [
        hits.ids[0] for hits in index.search_batch(rows[live_ids], 1, nprobe=4)
    ] == live_ids.tolist()


def test_recall_and_cost_after_drift_match_a_rebuild(tmp_path):
    rng = np.random.default_rng(0)
    centers = rng.normal(scale=6, size=(8, 64)).astype(np.float32)
    rows = np.vstack(
        [make_embeddings(2000, 64), make_embeddings(40_000, 64, 2) + centers.repeat(5000, 0)]
    )
    queries = make_embeddings(400, 64, seed=1) + centers.repeat(50, 0)
    with spann.Index.build(tmp_path / "drifted", rows[:2000], metric="l2") as drifted_index:
        upsert_in_batches(drifted_index, rows[2000:], 2000)
        drifted_index.settle()
        drifted_index.verify()
        drifted_results = drifted_index.search_batch(queries)
    rebuilt_results = spann.Index.build(tmp_path / "fresh", rows, metric="l2").search_batch(queries)
    recalls = [
        compute_recall(results, rows, queries, "l2", 10)
        for results in (drifted_results, rebuilt_results)
    ]
    assert recalls[0] >= recalls[1] - 0.02 and compute_mean_bytes_read(
        drifted_results
    ) < 1.5 * compute_mean_bytes_read(rebuilt_results)


def test_replacing_every_row_reuses_space(index_copy, index, monkeypatch):
    # Under load, a starved low-priority thread holds read transactions that prevent page reuse.
    monkeypatch.setattr("spann.shard.writer.lower_thread_priority", lambda: None)
    with spann.Index.open(index_copy, writable=True) as writable_index:
        data_file = get_data_file(writable_index.path)
        for seed in range(1, 4):
            upsert_in_batches(
                writable_index, make_embeddings(20_000, 72, seed=seed), batch_size=500
            )
        writable_index.settle()
        assert get_data_file(writable_index.path) == data_file
        file_size = data_file.stat().st_size
        assert file_size < 2 * get_data_file(index.path).stat().st_size + 32e6
        writable_index.delete(range(10_000))
        writable_index.optimize()
        assert (
            get_data_file(writable_index.path).stat().st_size
            < 0.6 * get_data_file(index.path).stat().st_size
        )


def test_identical_rows_keep_list_length_bounded(index_copy, rows):
    with spann.Index.open(index_copy, writable=True) as index:
        stats = index.stats()
        upsert_in_batches(index, np.tile(rows[0], (6000, 1)), 20_000)
        index.settle()
        index.verify()
        assert index.stats().longest_list <= 2.6 * stats.copies * stats.count / stats.lists
        assert index.search(rows[0], 100).scores == [0] * 100


def test_new_largest_norm_row_ranks_first_under_dot(build_index):
    rows, query = make_embeddings(8000, 32), make_embeddings(1, 32, seed=1)[0]
    with build_index(rows, "dot") as index:
        index.upsert(["long"], [100 * query + 30 * rows[0]])
        assert index.search(query, 1, nprobe=2).ids == ["long"]
        upsert_in_batches(index, make_embeddings(3000, 32, seed=2), 8000)
        assert index.search(query, 1).ids == ["long"]
        index.verify()


def test_idle_writer_flushes_deltas(index_copy):
    with spann.Index.open(index_copy, writable=True) as index:
        index.upsert(["new"], make_embeddings(1, 72, seed=2))
        assert index.stats().unfolded_entries
        deadline = time.monotonic() + 120
        while index.stats().unfolded_entries and time.monotonic() < deadline:
            time.sleep(0.05)
        assert index.stats().unfolded_entries == 0


def test_serving_memory_limit_holds_as_the_index_grows(tmp_path, rows):
    budget = (4 << 20) + 40_000
    with spann.Index.create(tmp_path / "index", 72, "l2", serving_memory=budget) as index:
        upsert_in_batches(index, rows)
        index.settle()
        assert index.stats().lists < 1.2 * 40_000 / 200


@pytest.mark.parametrize("dim", [16, 320])
def test_few_long_rows_under_dot_cause_no_rebuild(build_index, dim):
    rows = make_embeddings(8000, dim)
    rows *= 10 / np.linalg.norm(rows, axis=1, keepdims=True)
    rows[4000:] *= 0.9
    long_ids = [4000, 4500, 6000]
    rows[long_ids] *= 3
    with build_index(rows[:4000], "dot") as index:
        data_file = get_data_file(index.path)
        for start in range(4000, 8000, 500):
            index.upsert(range(start, start + 500), rows[start : start + 500])
        index.settle()
        index.verify()
        assert get_data_file(index.path) == data_file
        for id_ in long_ids:
            check_hits(hits := index.search(rows[id_], nprobe=2), rows, rows[id_], "dot", 10)
            assert hits.ids[0] == index.search(rows[id_], exact=True).ids[0]
        index.delete([4000])
        assert 4000 not in index.search(rows[4000], nprobe=2).ids

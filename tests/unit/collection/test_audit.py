"""The audit measures the recall of live queries, and corrects an engine that is too lax."""

import gc
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.oracle import compute_recall
from support.waiting import wait_until

import spann
from spann.cluster import backend as sharded_backend
from spann.collection import audit
from spann.dense.search import planner
from spann.query.model import Nearest, Query, Vector
from spann.shard.reader import LocalReader


@pytest.fixture(autouse=True)
def audit_at_once(monkeypatch):
    monkeypatch.setattr(audit, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(audit, "_SAMPLE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(audit, "_TIME_SHARE", 1e6)
    monkeypatch.setattr(audit, "_VALUES_PER_SCAN", 72 * 1500)


@pytest.fixture(scope="module")
def hard_queries(queries):
    return np.random.default_rng(0).normal(size=queries.shape) * queries.std()


def make_engine_lax(monkeypatch):
    """Start with fewer lists, and accept a higher miss score."""

    def make_lax_params(*arguments, make_params=planner.make_params):
        params = make_params(*arguments)
        lists, score = params.initial_lists // 4 + 1, 4 * params.max_miss_score
        return params._replace(initial_lists=lists, max_miss_score=score)

    monkeypatch.setattr(planner, "make_params", make_lax_params)


def fill_sample(index, queries, **options):
    for query in queries[: audit._SAMPLE_SIZE]:
        index.search(query, **options)


def finish_audit(index):
    index.backend.auditor._thread.join()
    return index.stats().recall_audits[-1]


def measure_recall(index, rows, queries, **options):
    return compute_recall(index.search_batch(queries, **options), rows, queries, "l2", 10)


def test_correction_restores_the_target_survives_a_restart_and_relaxes(
    index_copy, rows, hard_queries, monkeypatch
):
    with monkeypatch.context() as patch:
        make_engine_lax(patch)
        with spann.Index.open(index_copy, writable="on demand") as index:
            sample = hard_queries[: audit._SAMPLE_SIZE]
            results = [index.search(query) for query in sample]
            report = finish_audit(index)
            actual = compute_recall(results, rows, sample, "l2", 10)
            assert report.recall == pytest.approx(actual, abs=0.005) and actual < 0.92
            assert report.target == 0.95 < report.setting and report.queries == len(sample)
            expected = index.search_batch(hard_queries)
            assert compute_recall(expected, rows, hard_queries, "l2", 10) >= 0.95
            query = Query(source=Nearest(target=Vector(values=hard_queries[0])), k=10)
            assert index.search(hard_queries[0]) == index.execute_queries([query])[0] == expected[0]
            spann.Index.open(index_copy, writable=True).close()  # the audit took no lock
        with spann.Index.open(index_copy) as index:
            assert index.search_batch(hard_queries) == expected
            with pytest.raises(spann.InvalidInputError, match="only one"):
                index.search(hard_queries[0], recall=0.95, exact=True)
    with spann.Index.open(index_copy, writable=True) as index:
        fill_sample(index, rows)
        assert finish_audit(index).setting == 0.95
    with spann.Index.open(index_copy) as index:
        assert index.stats().recall_audits[0].setting == 0.95


def test_read_only_handle_corrects_lax_routing_and_stores_nothing(
    sharded_index_copy, rows, queries, monkeypatch
):
    def plan_lax_fanout(state, k, recall, plan_fanout=sharded_backend.plan_fanout):
        plan = plan_fanout(state, k, recall)
        return plan._replace(threshold=min(20 * plan.threshold, 1))

    monkeypatch.setattr(sharded_backend, "plan_fanout", plan_lax_fanout)
    paths = set(sharded_index_copy.iterdir())
    with spann.Index.open(sharded_index_copy) as index:
        before = measure_recall(index, rows, queries[:200])
        fill_sample(index, queries)
        assert finish_audit(index).recall == pytest.approx(before, abs=0.02) and before < 0.93
        assert measure_recall(index, rows, queries) >= 0.95
    assert set(sharded_index_copy.iterdir()) == paths


def test_passing_audit_changes_nothing_and_applies_each_filter_and_k(index, queries):
    filters = [None, {"has_id": list(range(5))}, {"must_not": {"has_id": [1]}}, {"has_id": []}]
    for i, query in enumerate(queries[: audit._SAMPLE_SIZE]):
        for _ in range(1 if i else 300):  # a repeated query counts once
            index.search(query, (1, 10, 150)[i % 3], 0.9, filters[i % 4])
    report = finish_audit(index)
    assert report.target == report.setting == 0.9 <= report.recall
    assert report.queries == audit._SAMPLE_SIZE


def test_correction_never_causes_an_exact_scan(index_copy, queries):
    report = '[{"target": 0.95, "recall": 0.5, "queries": 256, "setting": 0.999999}]'
    (index_copy / "audit.json").write_text(report)
    with spann.Index.open(index_copy) as index:
        assert index.search(queries[0], recall=0.999999).cost.postings == 0
        assert np.mean([index.search(query).cost.postings > 0 for query in queries[:20]]) > 0.5


def test_corrupt_file_is_ignored(index_copy, caplog):
    (index_copy / "audit.json").write_text('[{"target": 7}]')
    with spann.Index.open(index_copy) as index:
        assert index.stats().recall_audits == [] and "audit.json is ignored" in caplog.text


def test_scan_waits_for_its_share_of_time_and_a_dropped_handle_ends_it(
    index_path, queries, monkeypatch
):
    monkeypatch.setattr(audit, "_TIME_SHARE", 1e-6)
    index = spann.Index.open(index_path)
    fill_sample(index, queries)
    thread = index.backend.auditor._thread
    thread.join(0.5)
    assert thread.is_alive() and index.stats().recall_audits == []
    del index
    gc.collect()
    wait_until(lambda: not thread.is_alive())


def test_writes_and_close_do_not_wait_for_a_scan(index_copy, queries, monkeypatch):
    is_scanning, scan_rows = threading.Event(), LocalReader.scan_rows

    def scan_slowly(*arguments):
        is_scanning.set()
        time.sleep(0.05)
        return scan_rows(*arguments)

    monkeypatch.setattr(LocalReader, "scan_rows", scan_slowly)
    monkeypatch.setattr(audit, "_VALUES_PER_SCAN", 72)  # 1,000 seconds in all
    with spann.Index.open(index_copy, writable=True) as index:
        fill_sample(index, queries)
        assert is_scanning.wait(30)
        index.upsert([20_000], queries[:1])
        thread = index.backend.auditor._thread
        assert thread.is_alive()
    wait_until(lambda: not thread.is_alive(), timeout=10)


def test_interpreter_exits_during_an_audit(index_path):
    script = f"""
import time, numpy, spann
from spann.collection import audit
audit._PAUSE_SECONDS = audit._SAMPLE_INTERVAL_SECONDS = 0
audit._TIME_SHARE, audit._VALUES_PER_SCAN, audit._VALUES_PER_BATCH = 1e6, 72, 72
index = spann.Index.open({str(index_path)!r})
for queries in numpy.random.default_rng(0).normal(size=(4, 64, 72)):
    index.search_batch(queries)
time.sleep(0.2)
assert index.backend.auditor._thread.is_alive()
"""
    process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, timeout=200)
    assert process.returncode == 0 and b"Traceback" not in process.stderr

"""Atomicity and ordering of writes to a sharded index."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.interruption import open_interrupted_index
from support.oracle import make_embeddings

import spann
from spann.cluster.messages import ApplyRequest


@pytest.mark.parametrize("crash_step", [0, 2, 5, 7, 11])
def test_interrupted_write_is_completed_on_next_open(sharded_index_copy, rows, crash_step):
    with open_interrupted_index(sharded_index_copy, crash_step) as index:
        index.upsert(range(200), -rows[:200], [{"new": True}] * 200)
    with spann.Index.open(sharded_index_copy) as reader:
        assert len(reader) == len(rows)
        assert reader.count({"key": "new", "match": {"value": True}}) == 200
        reader.verify()


def test_delayed_request_is_rejected(sharded_index_copy, rows, monkeypatch):
    handle, calls = ApplyRequest.run_on_shard, []
    monkeypatch.setattr(
        ApplyRequest, "run_on_shard", lambda *call: calls.append(call) or handle(*call)
    )
    with spann.Index.open(sharded_index_copy, writable=True) as index:
        index.upsert([1], -rows[1:2])
        delayed_calls = list(calls)
        index.upsert([1], rows[1:2])
        for call in delayed_calls:
            with pytest.raises(spann.IndexLockedError, match="has changed"):
                handle(*call)
        assert len(delayed_calls) >= 2 and index.search(rows[1], 1).scores == [0]
        index.verify()


def test_concurrent_writes_of_the_same_ids_leave_one_version(sharded_index_copy, rows):
    stop_event = threading.Event()

    def upsert_rows(seed):
        index.upsert(range(20), make_embeddings(20, 72, seed), [{"seed": seed}] * 20)

    def check_reads():
        with spann.Index.open(sharded_index_copy) as reader:
            while not stop_event.is_set():
                assert len(reader) == len(rows)
                assert len({str(row.payload) for row in reader.get(range(20))}) == 1

    with (
        spann.Index.open(sharded_index_copy, writable=True) as index,
        ThreadPoolExecutor(5) as pool,
    ):
        future = pool.submit(check_reads)
        try:
            list(pool.map(upsert_rows, range(1, 25)))
        finally:
            stop_event.set()
        future.result()
        index.verify()
        with pytest.raises(spann.IndexLockedError):
            spann.Index.open(sharded_index_copy, writable=True)

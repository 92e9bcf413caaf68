"""A payload update rewrites a document, and nothing that belongs to the vector."""

import uuid

import numpy as np
import pytest
from support.interruption import open_interrupted_index
from support.oracle import make_embeddings

import spann
from spann.cluster.messages import CountRequest
from spann.storage.database import DOCUMENTS
from spann.storage.transactions import WriteTransaction


@pytest.fixture
def written_sizes(monkeypatch):
    """The key and size of each list, block of rows and part of documents that is written."""
    sizes, write = [], WriteTransaction.write_fixed_value

    def log_and_write(txn, key, value):
        sizes.append((key[:1], len(value)))
        return write(txn, key, value)

    monkeypatch.setattr(WriteTransaction, "write_fixed_value", log_and_write)
    return sizes


def describe_vectors(index):
    with index.backend.rows.open_reader(snapshot=True) as reader:
        return [
            (
                shard.find_rows(list(range(100))).tolist(),
                shard.executor.version.meta.model_dump(include={"changes", "sweep_debt"}),
                CountRequest().read_snapshot(shard),
            )
            for shard in reader.get_shard_readers()
        ]


@pytest.mark.parametrize("shards", [1, 2])
def test_update_leaves_vectors_alone(build_index, written_sizes, shards):
    rows, payloads = make_embeddings(1000, 16), [{"n": n, "old": 1} for n in range(1000)]
    with build_index(rows, payloads=payloads, shards=shards) as index:
        index.create_payload_index("n")
        before, below = describe_vectors(index), {"key": "n", "range": {"lt": 900}}
        written_sizes.clear()
        assert index.update_payload([1, 2, 5000], {"new": 2}) == 2
        assert index.update_payload(filter=below, remove=["old"]) == 900
        assert index.update_payload([3], None, replace=True) == 1
        index.settle()
        assert {kind for kind, _ in written_sizes} == {DOCUMENTS}
        assert describe_vectors(index) == before and index.count(below) == 899
        expected = [{"n": 1, "new": 2}, None, {"n": 950, "old": 1}]
        assert [index.search(rows[n], 1).payloads[0] for n in (1, 3, 950)] == expected
        index.verify()


@pytest.mark.parametrize("shards", [1, 2])
def test_invalid_update_names_the_id_and_changes_nothing(build_index, shards):
    payloads = [{"text": "x" * 600_000 * (n == 450)} for n in range(500)]
    with build_index(make_embeddings(500, 4), payloads=payloads, shards=shards) as index:
        with pytest.raises(spann.InvalidInputError, match=r"id 450.* at most 1,048,576 bytes"):
            index.update_payload([1, 450], {"more": "y" * 600_000})
        assert [row.payload for row in index.get([1, 450])] == [payloads[1], payloads[450]]


def test_interrupted_update_of_shards_is_completed_on_next_open(sharded_index_copy):
    with open_interrupted_index(sharded_index_copy, crash_step=1) as index:
        index.update_payload(range(200), {"new": True})
    with spann.Index.open(sharded_index_copy) as reader:
        assert reader.count({"key": "new", "match": {"value": True}}) == 200
        reader.verify()


@pytest.mark.parametrize("io", ["cached", "direct"])
def test_documents_of_any_size_match_a_dict(tmp_path, io):
    rng, expected = np.random.default_rng(0), {}
    all_ids = [[n, f"id-{n}", uuid.UUID(int=n)][n % 3] for n in range(400)]

    def make_payload():
        size = int(rng.choice([0, 20, 3000, 200_000], p=[0.2, 0.6, 0.19, 0.01]) * rng.random())
        return {"text": "x" * size} if size else None

    with spann.Index.create(tmp_path / "index", 2, "l2") as index:
        reader = spann.Index.open(index.path, io=io)
        for step in range(60):
            ids = [all_ids[i] for i in rng.choice(400, rng.choice([1, 10, 150]), replace=False)]
            if step % 3 == 0:
                expected.update(new := {id_: make_payload() for id_ in ids})
                index.upsert(ids, rng.normal(size=(len(ids), 2)), list(new.values()))
            elif step % 9 == 1:
                index.delete(ids)
                expected = {id_: payload for id_, payload in expected.items() if id_ not in ids}
            else:
                index.update_payload(ids, payload := make_payload(), replace=True)
                expected.update(dict.fromkeys(expected.keys() & ids, payload))
            hits = reader.search([0, 0], 400)
            assert dict(zip(hits.ids, hits.payloads, strict=True)) == expected
        assert {row.id: row.payload for row in reader.export()} == expected
        reader.verify()


def test_documents_of_deleted_rows_are_dropped(build_index):
    with build_index(make_embeddings(256, 4), payloads=[{"text": "x" * 1000}] * 256) as index:
        index.delete(range(200))
        with index.backend.rows.open_reader() as reader:
            assert np.count_nonzero(reader.executor.version.arrays["document_classes"]) == 56
        assert [row.payload for row in index.export()] == [{"text": "x" * 1000}] * 56


def test_large_documents_are_read_and_rewritten_a_few_at_a_time(build_index, written_sizes):
    rows = make_embeddings(300, 4)
    with build_index(rows, payloads=[{"text": "x" * 10_000}] * 300) as index:
        written_sizes.clear()
        index.update_payload([7], {"new": 1})
        assert len(written_sizes) == 1 and written_sizes[0][1] <= 32 << 10
        plain, full = (index.search(rows[0], with_payloads=flag).cost for flag in (False, True))
        assert full[2] - plain[2] == 10 and 100_000 < full[1] - plain[1] < 105_000

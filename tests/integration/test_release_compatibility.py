"""Data stored by the released commit ca7c758 must open intact in every later version.

data/make_release_fixtures.py wrote the archive with that commit. If a test here fails, fix the
library: the archive must never be regenerated with a later commit.
"""

import json
import uuid

import httpx
import numpy as np
import pytest
from support.cli import run_cli
from support.release import VECTOR_FORMATS, Oracle, check_rows
from support.servers import run_server

import spann

K = 10
MINIMUM_RECALL = 0.93  # The default target of 0.95, less sampling error for 100 queries.

INDEX_NAMES = [name for name in VECTOR_FORMATS if name != "served"]

# Each filter, and the equivalent predicate on a payload.
FILTERS = [
    ({"key": "color", "match": {"value": "red"}}, lambda payload: payload.get("color") == "red"),
    ({"key": "rank", "range": {"lt": 30}}, lambda payload: payload.get("rank", 30) < 30),
    (
        {"key": "title", "match": {"text": "fox quick"}},
        lambda payload: {"fox", "quick"} <= set(payload.get("title", "").lower().split()),
    ),
]


def measure_recall(results, oracle, ids, k=K):
    """Check each hit's score and return recall among `ids`. A tie with the k-th is correct."""
    columns = {record_id: column for column, record_id in enumerate(ids)}
    all_distances = oracle.compute_distances(oracle.queries[: len(results)], ids)
    correct_count = 0
    for hits, distances in zip(results, all_distances, strict=True):
        assert len(hits.ids) == len(set(hits.ids)) == k
        hit_distances = distances[[columns[record_id] for record_id in hits.ids]]
        reported = np.array(hits.scores) * (1 if oracle.metric == "l2" else -1)
        np.testing.assert_allclose(reported, hit_distances, rtol=1e-9, atol=1e-9)
        assert (np.diff(reported) >= 0).all()
        correct_count += np.sum(hit_distances <= np.partition(distances, k - 1)[k - 1] + 1e-9)
    return correct_count / (k * len(results))


def check_search(index, oracle):
    ids = list(oracle.payloads)
    assert measure_recall(index.search_batch(oracle.queries, K, exact=True), oracle, ids) == 1
    results = index.search_batch(oracle.queries, K)
    assert measure_recall(results, oracle, ids) >= MINIMUM_RECALL
    for hits in results:
        for record_id, payload in zip(hits.ids, hits.payloads, strict=True):
            if len(oracle.vectors[record_id]) == 1:
                assert payload == oracle.payloads[record_id]


def check_calibrated_search(index, oracle, k=K):
    """Check that a default search meets its recall from a few posting lists, not an exact scan."""
    results = index.search_batch(oracle.queries, k)
    assert 0 < np.mean([hits.cost.postings for hits in results]) < index.stats().lists / 4
    assert measure_recall(results, oracle, list(oracle.payloads), k) >= MINIMUM_RECALL


def check_filters(index, oracle):
    for condition, predicate in FILTERS:
        ids = oracle.select_ids(predicate)
        assert index.count(condition) == len(ids) >= K
        assert {row.id for row in index.export(condition)} == set(ids)
        exact_results = index.search_batch(oracle.queries[:10], K, filter=condition, exact=True)
        assert measure_recall(exact_results, oracle, ids) == 1
        results = index.search_batch(oracle.queries, K, filter=condition)
        assert measure_recall(results, oracle, ids) >= MINIMUM_RECALL


def check_contents(index, oracle):
    check_rows(index, oracle)
    check_search(index, oracle)
    check_filters(index, oracle)


def check_writes(index, oracle):
    """Insert one record, replace one and delete one, and check before and after optimize()."""
    replaced_id, deleted_id = oracle.select_ids(FILTERS[0][1])[:2]
    ids, vectors = ["inserted", replaced_id], oracle.queries[:2]
    payloads = [{"color": "red", "rank": 1}, {"color": "blue", "title": "quick fox"}]
    if texts := oracle.values.get("query_texts"):
        index.upsert(ids, texts[:2], payloads)
        payloads = [{**payloads[number], "text": texts[number]} for number in range(2)]
    else:
        index.upsert(ids, vectors, payloads)
    for record in zip(ids, vectors, payloads, strict=True):
        oracle.upsert_record(*record)
    assert index.delete([deleted_id]) == 1
    oracle.delete_record(deleted_id)
    check_contents(index, oracle)
    index.optimize()
    check_contents(index, oracle)


@pytest.mark.parametrize("name", INDEX_NAMES)
def test_released_index_opens_intact(copy_release_fixture, name):
    directory, oracle = copy_release_fixture(name)
    with spann.Index.open(directory / "index") as index:
        check_contents(index, oracle)
        assert index.metadata().items() >= oracle.values.get("metadata", {}).items()
        if name == "passages":
            # At k=10 the planner prefers an exact scan of these short vectors.
            check_calibrated_search(index, oracle, k=1)
        else:
            check_calibrated_search(index, oracle)


@pytest.mark.parametrize("name", INDEX_NAMES)
def test_released_index_accepts_writes_and_optimize(copy_release_fixture, name):
    directory, oracle = copy_release_fixture(name)
    with spann.Index.open(directory / "index", writable=True) as index:
        payload_indexes = index.stats().payload_indexes
        check_writes(index, oracle)
    with spann.Index.open(directory / "index") as index:
        assert len(index) == len(oracle.payloads)
        assert index.stats().payload_indexes == payload_indexes
        assert index.metadata().items() >= oracle.values.get("metadata", {}).items()


@pytest.mark.parametrize(("name", "code_bits"), [("coded", 2), ("unmerged", 4), ("unquantized", 0)])
def test_info_reports_the_stored_code_bits(copy_release_fixture, name, code_bits):
    directory, _ = copy_release_fixture(name)
    stats = json.loads(run_cli("info", directory / "index", "--json").stdout)
    assert stats["code_bits"] == code_bits
    assert (stats["unfolded_entries"] > 0) == (name == "unmerged")


def test_sharded_index_keeps_its_shards_and_calibration(copy_release_fixture):
    directory, oracle = copy_release_fixture("sharded")
    assert any(directory.glob("index/shards-*/tuning"))
    assert oracle.deleted_ids and "new-0" in oracle.payloads
    with spann.Index.open(directory / "index") as index:
        assert len(index.stats().shard_rows) == 2
        # An uncalibrated router sends every query to every shard.
        assert min(hits.cost.shards for hits in index.search_batch(oracle.queries, K)) == 1


@pytest.mark.parametrize("writable", [False, True])
def test_pending_write_is_finished_after_opening(copy_release_fixture, writable):
    directory, oracle = copy_release_fixture("pending")
    [pending_path] = directory.glob("index/shards-*/pending")
    with spann.Index.open(directory / "index", writable=writable) as index:
        assert len(index.stats().shard_rows) == 2
        check_rows(index, oracle)
        assert not pending_path.exists() and not any(directory.glob("index/shards-*/pending"))


def test_records_keep_their_passages_and_encoder(copy_release_fixture):
    directory, oracle = copy_release_fixture("passages")
    with spann.Index.open(directory / "index") as index:
        assert index.recipe.encoder.name == "words"
        assert index.stats().passages == sum(oracle.values["vector_counts"]) > 2 * len(index)
        results = [index.search(text, K, exact=True) for text in oracle.values["query_texts"][:10]]
    assert measure_recall(results, oracle, list(oracle.payloads)) == 1
    for hits in results:
        for record_id, payload in zip(hits.ids, hits.payloads, strict=True):
            passage = payload.get("_passage", {"count": 1, "start": 0})
            assert passage["count"] == len(oracle.vectors[record_id])
            assert oracle.payloads[record_id]["text"].startswith(payload["text"], passage["start"])


def test_unmerged_writes_are_migrated(copy_release_fixture):
    directory, oracle = copy_release_fixture("unmerged")
    assert oracle.deleted_ids and set(map(type, oracle.payloads)) == {int, str, uuid.UUID}
    with spann.Index.open(directory / "index") as index:
        assert index.stats().payload_indexes == ["color", "title"]
        assert index.metadata() == oracle.values["metadata"]
        ids = list(oracle.vectors)
        results = index.search_batch(np.concatenate(list(oracle.vectors.values())), 1, exact=True)
        assert [hits.ids[0] for hits in results] == ids
    with spann.Index.open(directory / "index", writable=True) as index:
        index.settle()
        assert index.stats().unfolded_entries == 0
        check_contents(index, oracle)


def test_payload_indexes_cover_a_complete_run_of_rows(copy_release_fixture):
    directory, _ = copy_release_fixture("payload_columns")
    with spann.Index.open(directory / "index") as index:
        assert len(index) > 32_768
        assert index.stats().payload_indexes == ["color", "rank", "title"]


def get_result(response):
    assert response.status_code == 200, response.text
    return response.json()["result"]


def check_rest_collection(http, name, oracle):
    """Check the settings that only REST exposes: the vector name, metadata and payload schema."""
    description = get_result(http.get(f"/collections/{name}"))
    vector_parameters = description["config"]["params"]["vectors"]["image"]
    assert (vector_parameters["size"], vector_parameters["distance"]) == (oracle.dim, "Euclid")
    assert description["config"]["metadata"] == {"recall": 0.97}
    assert description["payload_schema"]["color"]["data_type"] == "keyword"
    assert description["points_count"] == len(oracle.payloads)
    point_id = next(key for key in oracle.select_ids(bool) if isinstance(key, str))
    vector = oracle.vectors[point_id][0].tolist()
    query = {"query": vector, "using": "image", "limit": 1, "with_vector": True}
    response = http.post(f"/collections/{name}/points/query", json=query | {"with_payload": True})
    [point] = get_result(response)["points"]
    assert (point["id"], point["vector"]) == (point_id, {"image": vector})
    assert point["payload"] == oracle.payloads[point_id]


def test_served_directory_keeps_its_collection_aliases_and_snapshot(copy_release_fixture, tmp_path):
    directory, oracle = copy_release_fixture("served")
    with (
        run_server(directory / "data", tmp_path / "server.log") as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http,
        spann.connect(server.url) as client,
    ):
        assert client.names() == ["shop"]
        aliases = get_result(http.get("/aliases"))["aliases"]
        targets = {alias["alias_name"]: alias["collection_name"] for alias in aliases}
        assert targets == {"live": "shop", "stable": "shop"}
        check_calibrated_search(client.open("shop"), oracle)
        for name in ("shop", "live"):
            check_rest_collection(http, name, oracle)
            check_contents(client.open(name), oracle)
        check_writes(client.open("live"), oracle)
        check_rest_collection(http, "shop", oracle)

        [snapshot] = get_result(http.get("/collections/shop/snapshots"))
        assert snapshot["name"] == oracle.values["snapshot_name"]
        download = http.get(f"/collections/shop/snapshots/{snapshot['name']}").raise_for_status()
        files = {"snapshot": download.content}
        assert get_result(http.post("/collections/restored/snapshots/upload", files=files))
        snapshot_oracle = Oracle(directory)  # The snapshot predates the writes above.
        check_rest_collection(http, "restored", snapshot_oracle)
        check_contents(client.open("restored"), snapshot_oracle)

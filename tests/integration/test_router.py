"""A router and shard servers in separate processes, on loopback."""

import itertools
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from support.corruption import flip_vector_bit
from support.load import run_query_load
from support.oracle import make_embeddings
from support.servers import CLUSTER_KEY_OPTION, run_server
from support.topics import assert_recall_holds
from support.waiting import wait_until

import spann


@pytest.fixture
def start_server(tmp_path):
    with ExitStack() as exit_stack:
        log_paths = (tmp_path / f"log-{n}" for n in range(99))
        yield lambda *options, setup=None: exit_stack.enter_context(
            run_server(options[0], next(log_paths), CLUSTER_KEY_OPTION, *options[1:], setup=setup)
        )


def make_router_options(servers):
    return ["--shard-timeout=2", *(f"--shard-url={server.url}" for server in servers)]


def test_router_holds_and_audits_the_recall_of_unusual_queries(
    start_server, sharded_index_path, rows, queries
):
    setup = "from spann.collection import audit; audit._PAUSE_SECONDS, audit._TIME_SHARE = 0, 1e6"
    servers = [start_server(sharded_index_path, "--read-only", "--part=1/1")]
    options = "--read-only", *make_router_options(servers)
    router = start_server(sharded_index_path, *options, setup=setup)
    mixed_queries, ids = (queries[:200] + queries[200:]) / 2, np.flatnonzero(rows[:, 0] > 1)
    with spann.connect(router.url) as client:
        remote, filter_ = client.open("shards"), {"has_id": ids.tolist()}
        assert_recall_holds(remote, rows, mixed_queries, filter=None)
        assert_recall_holds(remote, rows[ids], queries[:200], ids, filter=filter_)

        def search_and_find_audit():
            remote.search_batch(make_embeddings(64, 72, next(seeds)), recall=0.97)
            return [audit for audit in remote.stats().recall_audits if audit.target == 0.97]

        seeds = itertools.count(2)
        wait_until(search_and_find_audit)
    name = 'spann_collection_audited_recall{collection="shards",target="0.97"} '
    metrics = httpx.get(f"{router.url}/metrics").text
    assert 0.96 < float(metrics.partition(name)[2].split()[0]) < 1


def test_replicas_tolerate_a_crash_a_hang_and_a_rebuild(
    start_server, sharded_index_copy, queries, tmp_path
):
    servers = [
        start_server(
            sharded_index_copy,
            "--read-only",
            f"--part={part}/2",
            "--copy-to",
            tmp_path / f"ssd-{n}",
        )
        for n, part in enumerate([1, 1, 2])
    ]
    router = start_server(sharded_index_copy, *make_router_options(servers))
    assert httpx.get(f"{servers[0].url}/shards").status_code == 401
    with spann.connect(router.url) as client, spann.Index.open(sharded_index_copy) as local:
        remote, expected = client.open("shards"), local.search_batch(queries)
        assert remote.search_batch(queries) == expected and remote.stats() == local.stats()
        with pytest.raises(spann.ReadOnlyError, match="replicas"):
            remote.delete([1])
        with run_query_load(remote.search, queries) as results:
            servers[0].process.send_signal(signal.SIGSTOP)
            try:
                wait_until(lambda: len(results) > 100)
            finally:
                servers[0].process.send_signal(signal.SIGCONT)
        assert all(hits == expected[query_index] for query_index, hits in results)

        with run_query_load(remote.search, queries):
            spann.Index.build(
                sharded_index_copy, queries.repeat(3, 0), metric="l2", shards=4, overwrite=True
            )
            wait_until(lambda: len(remote) == len(local) == 1200)
            wait_until(lambda: len(list(tmp_path.glob("ssd-*/*.?"))) == 9 + 6)
            time.sleep(1.5)  # Wait for a health check to observe the last copy.
            servers[1].process.kill()
            time.sleep(1)

        assert httpx.get(f"{router.url}/readyz").status_code == 200
        servers[2].process.kill()
        wait_until(lambda: httpx.get(f"{router.url}/readyz").status_code == 503, timeout=10)
        url, body = f"{router.url}/collections/shards/points/query", {"params": {"exact": True}}
        body["query"] = queries[0].tolist()
        response = httpx.post(url, json=body)
        assert response.status_code == 503 and "shard 1 has no live replica" in response.text
        assert httpx.post(url, json=body | {"partial": True}).json()["result"][
            "missing_shards"
        ] == [1, 3]
        remote = client.open("shards")
        assert (
            f'spann_shard_server_up{{url="{servers[0].url}"}} 1'
            in httpx.get(f"{router.url}/metrics").text
        )
        assert {hits.missing_shards for hits in remote.search_batch(queries, partial=True)} > {()}
        with pytest.raises(spann.UnavailableError):
            remote.count()


def test_router_avoids_a_corrupt_replica_and_reports_a_corrupt_shard(
    start_server, sharded_index_copy, rows, tmp_path
):
    options = "--read-only", "--part=1/1", "--copy-to"
    servers = [start_server(sharded_index_copy, *options, tmp_path / name) for name in "ab"]
    router = start_server(sharded_index_copy, *make_router_options(servers))
    flip_vector_bit(tmp_path / "a", rows[5])

    def get_status():
        return httpx.get(f"{router.url}/collections/shards").json()["result"]["status"]

    with spann.connect(router.url) as client:
        remote = client.open("shards")
        assert all(remote.search(rows[5], exact=True).ids[0] == 5 for _ in range(30))
        wait_until(lambda: all(get_status() == "green" for _ in range(20)), timeout=10)
        flip_vector_bit(tmp_path / "b", rows[5])
        with pytest.raises(spann.DamagedIndexError):
            remote.search(rows[5], exact=True)
        assert get_status() == "red"


def test_writes_survive_a_killed_router_and_a_killed_shard(
    start_server, sharded_index_copy, rows, tmp_path
):
    second_router_path = shutil.copytree(sharded_index_copy, tmp_path / "second-router" / "shards")
    servers = [start_server(sharded_index_copy, f"--part={part}/2") for part in (1, 2)]
    router, acknowledged = start_server(sharded_index_copy, *make_router_options(servers)), []

    def write_until_error(remote):
        with pytest.raises(spann.RemoteError):
            while True:
                seed = len(acknowledged) + 1
                remote.upsert(range(50), make_embeddings(50, 72, seed), [{"seed": seed}] * 50)
                acknowledged.append(seed)

    for killed_role in ("router", "shard"):
        with spann.connect(router.url) as client, ThreadPoolExecutor() as pool:
            future = pool.submit(write_until_error, client.open("shards"))
            target_count = len(acknowledged) + 3
            wait_until(lambda target_count=target_count: len(acknowledged) > target_count)
            wait_until(lambda: any(sharded_index_copy.glob("*/pending")))
            (router if killed_role == "router" else servers[1]).process.kill()
            future.result()
        if killed_role == "router":
            router = start_server(sharded_index_copy, *make_router_options(servers))
        else:
            ready_url = f"{router.url}/readyz"
            wait_until(lambda url=ready_url: httpx.get(url).status_code == 503)
            start_server(sharded_index_copy, "--part=2/2", f"--port={servers[1].port}")
            wait_until(lambda url=ready_url: httpx.get(url).status_code == 200)
        with spann.connect(router.url) as client:
            remote = client.open("shards")
            (seed,) = {row.payload["seed"] for row in remote.get(range(50))}
            assert seed - acknowledged[-1] in (0, 1) and len(remote) == len(rows)
    with spann.connect(router.url) as client:
        assert client.open("shards").update_payload([7], {"a": 1}) == 1
        assert client.open("shards").delete(filter={"key": "seed", "range": {"gt": 0}}) == 50
    spann.Index.open(sharded_index_copy).verify()
    with (
        spann.connect(
            start_server(second_router_path, *make_router_options(servers)).url
        ) as client,
        pytest.raises(spann.IndexLockedError, match="another router"),
    ):
        client.open("shards").delete([100])


def test_sharded_collection_is_restored_from_a_snapshot(server, sharded_index_copy, rows):
    sharded_index_copy.rename(server.data_directory / "sharded")
    with (
        httpx.Client(base_url=server.url, timeout=120) as http,
        spann.connect(server.url) as client,
    ):
        name = http.post("/collections/sharded/snapshots").json()["result"]["name"]
        snapshot = http.get(f"/collections/sharded/snapshots/{name}").content
        client.create("restored", 3, "l2")
        http.post(
            "/collections/restored/snapshots/upload", files={"snapshot": snapshot}
        ).raise_for_status()
        assert client.open("restored").search(rows[5]) == client.open("sharded").search(rows[5])
        assert client.drop("sharded") and client.drop("restored")

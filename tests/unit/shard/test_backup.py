"""A copy is verified before it replaces anything."""

import contextlib
import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from spann.server.settings import ServerSettings
from spann.server.shard_registry import ShardRegistry
from support.bit_flips import flip_bit
from support.cli import run_cli
from support.oracle import make_embeddings

import spann

VECTORS = make_embeddings(600, 8).astype(np.float32)


def corrupt_vector(index_path):
    """Flip a bit of row 7's vector in every file that stores it."""
    for path in index_path.rglob("*.mdb"):
        content, start = path.read_bytes(), 0
        while (start := content.find(VECTORS[7].tobytes(), start + 1)) > 0:
            flip_bit(path, 8 * start)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("shards", [1, 2])
def test_corrupt_index_does_not_replace_a_backup(build_index, tmp_path, shards):
    with build_index(VECTORS, shards=shards) as index:
        index.backup(backup := tmp_path / "backup")
    expected_files = read_files(backup)
    corrupt_vector(index.path)
    message = r"the copy of .*index.* is damaged: (row|posting list) \d+ fails its checksum"
    with spann.Index.open(index.path) as corrupt_index:
        for target in (backup, tmp_path / "new"):
            with pytest.raises(spann.DamagedIndexError, match=message):
                corrupt_index.backup(target, overwrite=True)
    assert "is damaged" in run_cli("backup", index.path, backup, "--overwrite", exit_code=1).output
    assert read_files(backup) == expected_files
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup", "index"]
    assert (
        run_cli("verify", backup, "--quiet").output == f"Verified {backup}: 600 rows, no errors.\n"
    )


@pytest.mark.parametrize("name", ["routing.npz", "tuning"])
def test_corrupt_router_file_is_not_backed_up(build_index, tmp_path, name):
    with build_index(VECTORS, shards=2) as index:
        index.tune(VECTORS[:300])
        flip_bit(next(index.path.glob(f"shards-*/{name}")), 100)
        for operation in (index.verify, lambda: index.backup(tmp_path / "backup")):
            with pytest.raises(spann.DamagedIndexError, match=name):
                operation()
    assert not (tmp_path / "backup").exists()


def test_shard_server_does_not_publish_a_corrupt_copy(build_index, tmp_path):
    build_index(VECTORS, shards=2).close()
    corrupt_vector(tmp_path / "index")
    settings = {
        "part": "1/1",
        "read_only": True,
        "copy_to": tmp_path / "ssd",
        "cluster_key": "k" * 20,
    }
    registry = ShardRegistry(ServerSettings.parse(path=tmp_path / "index", **settings))
    errors = registry._open_latest_generation()
    assert errors
    for name, error in errors.items():
        assert "fails its checksum" in error
        assert not (tmp_path / "ssd" / name).exists()


def test_snapshot_of_a_corrupt_collection_is_refused(server, tmp_path):
    spann.Index.build(path := tmp_path / "index", VECTORS, metric="l2").close()
    corrupt_vector(path)
    shutil.copytree(path, server.data_directory / "corrupt-snapshot")
    url = f"{server.url}/collections/corrupt-snapshot"
    try:
        response = httpx.post(f"{url}/snapshots")
        assert (response.status_code, httpx.get(f"{url}/snapshots").json()["result"]) == (503, [])
        assert "fails its checksum" in response.text
    finally:
        httpx.delete(url)


@pytest.mark.timeout(120, method="thread")  # a signal cannot interrupt a deadlock in LMDB
def test_backups_run_beside_committed_and_aborted_writes(build_index, tmp_path):
    rows, stop_event = make_embeddings(300, 8), threading.Event()
    index = build_index(rows, payloads=[{"n": 0}] * len(rows))

    def write_until_stopped():
        for number in itertools.takewhile(lambda _: not stop_event.is_set(), itertools.count(1)):
            index.upsert([0, 1], rows[:2], [{"n": number}] * 2)
            with contextlib.suppress(KeyError), index.backend.rows.get_writer().begin_write():
                raise KeyError

    with index, ThreadPoolExecutor(1) as pool:
        future = pool.submit(write_until_stopped)
        try:
            for _ in range(40):
                index.backup(tmp_path / "backup", overwrite=True)
                with spann.Index.open(tmp_path / "backup") as backup:
                    first, second = backup.get([0, 1])
                    assert len(backup) == len(rows) and first.payload == second.payload
        finally:
            stop_event.set()
        future.result()

"""Migrating format 1: settings, kills, a full disk, concurrency, read-only mounts, corruption."""

import itertools
import json
import os
import shutil
import subprocess
import tarfile
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import lmdb
import numpy as np
import pytest
from spann.server import catalog
from spann.server.settings import ServerSettings
from support.cli import run_cli
from support.crashes import fork_child, run_and_kill_at_event, wait_for_child
from support.release import check_rows
from support.servers import CLUSTER_KEY_OPTION, run_server

import spann
from spann.migration.rebuild import migrate_index
from spann.migration.source import Format1Index
from spann.storage.locks import DirectoryLock

PAGE_BYTES, TRANSACTION_ID_OFFSET = 4096, 144


@pytest.fixture
def copy_index(copy_release_fixture):
    def copy_named_index(name):
        directory, oracle = copy_release_fixture(name)
        return directory / "index", oracle

    return copy_named_index


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths}


def read_format(path):
    return json.loads((path / "manifest.json").read_text())["format"]


def open_and_close(path):
    spann.Index.open(path).close()


def check_migrated(path, oracle):
    with spann.Index.open(path) as index:
        check_rows(index, oracle)
    assert read_format(path) == 2


def append_crc(key, content):
    return content + zlib.crc32(key + content).to_bytes(4, "little")


def update_format_1_metadata(data_path, **fields):
    options = {"subdir": False, "lock": False, "lib_version": 0, "map_size": 1 << 30}
    with lmdb.open(str(data_path), **options) as env, env.begin(write=True) as txn:
        meta = json.loads(txn.get(b"F")[:-4]) | fields
        txn.put(b"F", append_crc(b"F", json.dumps(meta).encode()))


def flip_bit(path, offset, bit):
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)


@pytest.mark.parametrize(("name", "copies"), [("unquantized", 3), ("sharded", 2)])
def test_settings_and_tuning_queries_are_kept(copy_index, name, copies):
    """The rows have outgrown `serving_memory`, so an ordinary build would reject it."""
    path, oracle = copy_index(name)
    for data_path in path.rglob("*.mdb"):
        update_format_1_metadata(data_path, serving_memory=1000)
        data_path.chmod(0o640)
    with ExitStack() as resources:
        expected_queries = Format1Index(path, resources).tuning_queries
    assert expected_queries.shape == (300, oracle.dim)
    with spann.Index.open(path) as index, index.backend.rows.open_reader(True) as reader:
        assert reader.get_tuning_queries().tolist() == expected_queries.tolist()
        metas = [shard.executor.version.meta for shard in reader.get_shard_readers()]
    assert {(meta.serving_memory, meta.copies) for meta in metas} == {(1000, copies)}
    assert [data_path.stat().st_mode & 0o777 for data_path in path.rglob("*.mdb")] == [0o640] * len(
        metas
    )


@pytest.mark.parametrize("row_count", [0, 30])
def test_pending_delete_that_leaves_few_rows_keeps_the_shards(copy_index, row_count):
    path, oracle = copy_index("sharded")
    ids = list(oracle.payloads)[row_count:]
    header = json.dumps({"ids": ids, "dtype": "float32", "shape": [0, oracle.dim]}).encode()
    [generation] = path.glob("shards-*")
    frame = len(header).to_bytes(4, "little") + header
    (generation / "pending").write_bytes(append_crc(b"pending", frame))
    for record_id in ids:
        oracle.delete_record(record_id)
    with spann.Index.open(path, writable=True) as index:
        assert len(index.stats().shard_rows) == 2
        index.upsert(["new"], oracle.queries[:1])
        oracle.upsert_record("new", oracle.queries[0], None)
        check_rows(index, oracle)
        assert index.search(oracle.queries[0], 1).ids == ["new"]


@pytest.mark.parametrize("name", ["unmerged", "pending", "passages"])
def test_inspecting_or_copying_leaves_the_index_unchanged(copy_index, tmp_path, name):
    path, oracle = copy_index(name)
    files = read_files(path)
    stats = json.loads(run_cli("info", path, "--json").stdout)
    assert f": {len(oracle.payloads):,} rows, no errors" in run_cli("verify", path).stdout
    run_cli("backup", path, tmp_path / "backup")
    assert read_files(path) == files and read_format(tmp_path / "backup") == 2
    check_migrated(tmp_path / "backup", oracle)
    migrated_stats = json.loads(run_cli("info", tmp_path / "backup", "--json").stdout)
    for field in ("count", "dim", "dtype", "metric", "payload_indexes", "encoder", "passages"):
        assert stats[field] == migrated_stats[field]


@pytest.mark.parametrize("name", ["unmerged", "pending"])
def test_killed_migrations_lose_nothing(copy_index, tmp_path, name):
    path, oracle = copy_index(name)
    files = read_files(path)
    run_cli("migrate", path, tmp_path / "warm-up")  # The children inherit the loaded kernels.
    manifest_path = str(path.resolve() / "manifest.json")

    def kill_migration(is_kill_event):
        return run_and_kill_at_event(lambda: open_and_close(path), is_kill_event)

    def make_rename_matcher(rename_number):
        counter = itertools.count()
        return lambda event, arguments: (
            event == "os.rename"
            and (next(counter) == rename_number or arguments[1] == manifest_path)
        )

    for rename_number in range(0, 12, 2):  # Each attempt finds what the previous one left.
        assert kill_migration(make_rename_matcher(rename_number))
        assert read_files(path).items() >= files.items()
    assert kill_migration(make_rename_matcher(-1))  # All but the manifest is published.
    assert read_files(path).items() >= files.items()
    assert kill_migration(lambda event, _: event == "os.remove" and read_format(path) == 2)
    check_migrated(path, oracle)


@pytest.mark.parametrize("name", ["unmerged", "pending"])
@pytest.mark.parametrize("fills_later", [False, True])
def test_full_disk_leaves_the_index_intact(copy_index, small_disk, monkeypatch, name, fills_later):
    original_path, oracle = copy_index(name)
    path, padding_path = shutil.copytree(original_path, small_disk / "index"), small_disk / "fill"
    files, usage = read_files(path), shutil.disk_usage(small_disk)
    padding_path.write_bytes(bytes(usage.free - 300_000))
    with monkeypatch.context() as patch:
        if fills_later:  # The build's own check of the free space passes.
            patch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(spann.StorageError, match=r"disk is full.*needs about [\d,]+ bytes"):
            spann.Index.open(path)
    assert read_files(path) == files
    padding_path.unlink()
    check_migrated(path, oracle)


def test_read_only_mount_names_the_command(copy_index, small_disk, tmp_path):
    original_path, oracle = copy_index("pending")
    path = shutil.copytree(original_path, small_disk / "index")
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(spann.ReadOnlyError, match=f"`spann migrate {path} DESTINATION`"):
        spann.Index.open(path)
    run_cli("verify", path)
    run_cli("migrate", path, tmp_path / "migrated")
    check_migrated(tmp_path / "migrated", oracle)


def test_concurrent_opens_migrate_once(copy_index, tmp_path):
    path, oracle = copy_index("pending")

    def record_generation(number):
        with spann.Index.open(path) as index:
            assert len(index) == len(oracle.payloads)
        shutil.copy(path / "manifest.json", tmp_path / f"manifest-{number}")

    child_pids = [fork_child(lambda number=number: record_generation(number)) for number in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(record_generation, (2, 3)))
    assert list(map(wait_for_child, child_pids)) == [0, 0]
    assert len({manifest.read_text() for manifest in tmp_path.glob("manifest-*")}) == 1
    assert len(list(path.iterdir())) == 2
    check_migrated(path, oracle)


@pytest.mark.parametrize("pattern", ["../index", "shards-*/shard-1"])
def test_released_writer_prevents_the_migration(copy_index, pattern):
    path, _ = copy_index("sharded")
    files, [directory] = read_files(path), path.glob(pattern)
    with DirectoryLock(directory), pytest.raises(spann.IndexLockedError, match="is writing"):
        spann.Index.open(path)
    assert read_files(path) == files


def test_migration_excludes_released_writers_until_it_is_published(copy_index, monkeypatch):
    path, _ = copy_index("sharded")
    directories = [path, *path.glob("shards-*"), *path.glob("shards-*/shard-*")]
    original_replace, locked_directories = os.replace, []

    def check_locks_and_replace(source, target):
        for directory in directories if target == path.resolve() / "manifest.json" else ():
            with pytest.raises(spann.IndexLockedError):
                DirectoryLock(directory)
            locked_directories.append(directory)
        original_replace(source, target)

    monkeypatch.setattr(os, "replace", check_locks_and_replace)
    open_and_close(path)
    assert locked_directories == directories


@pytest.mark.parametrize("error", ["missing shard", "stale shard", "stale router"])
def test_one_machines_part_of_a_cluster_is_not_migrated(copy_index, error):
    path, _ = copy_index("sharded")
    [shard] = path.glob("shards-*/shard-1")
    if error == "missing shard":
        shutil.rmtree(shard)
    elif error == "stale shard":
        update_format_1_metadata(next(shard.glob("*.mdb")), metadata={})
    else:
        state_path = shard.parent / "state"
        state = json.loads(state_path.read_bytes()[:-4]) | {"owner": None, "is_claimed": False}
        state_path.write_bytes(append_crc(b"state", json.dumps(state).encode()))
    files = read_files(path)
    with pytest.raises(spann.DamagedIndexError, match="into one directory"):
        spann.Index.open(path)
    with pytest.raises(spann.ReadOnlyError, match="is a shard"):
        spann.Index.open(shard.with_name("shard-0"))
    assert read_files(path) == files


def test_corrupt_row_is_reported_and_left_unchanged(copy_index):
    path, oracle = copy_index("coded")
    [data_path] = path.glob("*.mdb")
    flip_bit(data_path, data_path.read_bytes().index(oracle.vectors[7].tobytes()), 0)
    files = read_files(path)
    with pytest.raises(spann.DamagedIndexError, match=r"is damaged: row \d+ fails its checksum"):
        spann.Index.open(path)
    assert "is damaged" in run_cli("verify", path, exit_code=1).output
    assert read_files(path) == files


def read_content(path):
    with ExitStack() as resources:
        source = Format1Index(path, resources)
        rows = [
            (ids, vectors.tobytes(), payloads) for ids, vectors, payloads in source.read_batches()
        ]
        queries = np.asarray(source.tuning_queries).tolist()
        return rows, source.count_rows(), source.metadata, source.indexed_columns, queries


@pytest.mark.parametrize("name", ["unmerged", "unquantized", "pending"])
def test_bit_flips_give_the_same_content_or_a_named_error(copy_index, name):
    path, _ = copy_index(name)
    expected, rng, flips = read_content(path), np.random.default_rng(0), []
    for file in sorted(read_files(path)):
        offsets = rng.integers(file.stat().st_size, size=20)
        if file.suffix == ".mdb":  # Also flip page headers, and both meta pages' transaction ids.
            offsets = [*offsets, *(offsets // PAGE_BYTES * PAGE_BYTES + offsets % 24)]
            meta_offsets = (TRANSACTION_ID_OFFSET, PAGE_BYTES + TRANSACTION_ID_OFFSET)
            flips += itertools.product([file], meta_offsets, range(8))
        flips += [(file, offset, rng.integers(8)) for offset in offsets]
    error_count = 0
    for flip in flips:
        flip_bit(*flip)
        try:
            assert read_content(path) == expected, flip
        except spann.DamagedIndexError, spann.UnsupportedError:
            error_count += 1
        flip_bit(*flip)
    assert 0 < error_count < len(flips)


def test_server_serves_other_collections_during_a_migration(copy_index, index_path, monkeypatch):
    path, oracle = copy_index("coded")
    shutil.copytree(index_path, path.with_name("current"))
    served = catalog.Catalog(ServerSettings(path=path.parent))
    started, resumed = threading.Event(), threading.Event()

    def migrate_slowly(path):
        started.set()
        assert resumed.wait(60)
        migrate_index(path)

    monkeypatch.setattr(catalog, "migrate_index", migrate_slowly)
    monkeypatch.setattr(catalog, "_MIGRATION_TIMEOUT_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as pool:
        open_errors = pool.submit(served.open_all)
        assert started.wait(300)
        with pytest.raises(spann.UnavailableError, match="'index' is being migrated"):
            served.get_collection("index")
        assert len(served.get_collection("current").index) > 0 and not open_errors.done()
        resumed.set()
        assert open_errors.result() == {}
    check_rows(served.get_collection("index").index, oracle)


def test_workers_serve_a_migrated_index(copy_index, tmp_path):
    path, oracle = copy_index("pending")
    with (
        run_server(path, tmp_path / "log", "--read-only", "--workers=2") as server,
        spann.connect(server.url) as client,
    ):
        remote = client.open("index")
        assert {row.id: row.payload for row in remote.export()} == oracle.payloads
        assert remote.search(oracle.vectors["new-0"][0], 1).scores == [0]


def test_sharded_snapshot_is_restored(copy_index, server, tmp_path):
    path, oracle = copy_index("sharded")
    with tarfile.open(archive_path := tmp_path / "old.snapshot", "w") as archive:
        for member in path.iterdir():
            archive.add(member, member.name)
    url = f"{server.url}/collections/migrated-snapshot"
    files, options = {"snapshot": archive_path.read_bytes()}, {"timeout": 300, "trust_env": False}
    httpx.post(f"{url}/snapshots/upload", files=files, **options).raise_for_status()
    with spann.connect(server.url) as client:
        check_rows(client.open("migrated-snapshot"), oracle)
    httpx.delete(url, **options).raise_for_status()


def test_router_and_replicas_that_share_a_directory_migrate_it(copy_index, tmp_path):
    path, oracle = copy_index("sharded")

    def start_server(name, *options):
        server = run_server(path, tmp_path / f"{name}.log", CLUSTER_KEY_OPTION, *options)
        return servers.enter_context(server)

    def start_replica(part):
        options = f"--part={part}/2", "--read-only", f"--copy-to={tmp_path / f'ssd-{part}'}"
        return start_server(f"part-{part}", *options)

    with ExitStack() as servers, ThreadPoolExecutor(2) as pool:
        urls = [f"--shard-url={server.url}" for server in pool.map(start_replica, (1, 2))]
        with spann.connect(start_server("router", *urls).url) as client:
            check_rows(client.open("index"), oracle)


@pytest.mark.parametrize("name", ["unquantized", "sharded"])
def test_build_from_format_1_leaves_its_source_unchanged(copy_index, tmp_path, name):
    path, oracle = copy_index(name)
    files, target = read_files(path), tmp_path / "output" / "index"
    for overwrite in (False, True):
        spann.Index.build(target, path, overwrite=overwrite).close()
        check_migrated(target, oracle)
    assert read_files(path) == files
    assert list(target.parent.rglob(".*")) == []

"""Building and resharding a sharded index."""

import pytest
from support.cli import run_cli
from support.oracle import make_embeddings

import spann
from spann.storage.directory import IndexDirectory


def test_resharding_preserves_rows_payload_indexes_and_metadata(tmp_path):
    path, ids = tmp_path / "index", [n if n % 2 else f"id-{n}" for n in range(3000)]
    payloads = [{"n": n} for n in range(3000)]
    with spann.Index.build(path, make_embeddings(3000, 16), ids, payloads, "cosine") as index:
        index.create_payload_index("n")
        index.set_metadata({"ours": 1})
    original_lines = sorted(run_cli("export", path).stdout.splitlines())
    for shards in (3, 2, 1):
        run_cli("build", path, path, "--shards", shards, "--overwrite")
        run_cli("backup", path, tmp_path / "copy", "--overwrite")
        run_cli("verify", tmp_path / "copy")
        assert sorted(run_cli("export", tmp_path / "copy").stdout.splitlines()) == original_lines
        assert ("shards" in run_cli("info", path).stdout) == (shards > 1)
        with spann.Index.open(tmp_path / "copy") as index:
            assert (index.stats().payload_indexes, index.metadata()) == (["n"], {"ours": 1})
        assert len(list(path.iterdir())) <= 3


def test_merging_and_resharding_keep_memory_budgets_and_every_payload_index(tmp_path):
    rows, paths = make_embeddings(1000, 4), [tmp_path / "a", tmp_path / "b"]
    for path, ids in zip(paths, (range(500), range(500, 1000)), strict=True):
        with spann.Index.build(path, rows[ids], ids, metric="l2", serving_memory=10**8) as index:
            index.create_payload_index(path.name)
    spann.Index.build(tmp_path / "sharded", paths, shards=2).close()
    with spann.Index.build(tmp_path / "merged", tmp_path / "sharded") as index:
        assert index.stats().payload_indexes == ["a", "b"]
    with IndexDirectory(tmp_path / "merged").begin_read() as txn:
        assert txn.version.meta.serving_memory == 2 * 10**8


def test_interrupted_multiprocess_build_reuses_finished_shards(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("spann.cluster.builder._MIN_ROWS_FOR_PROCESSES", 0)
    rows = make_embeddings(3000, 16)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("spann.cluster.builder.calibrate_router", raise_interrupt)
        spann.Index.build(tmp_path / "index", rows, metric="l2", shards=3)
    data_files = sorted(path.name for path in tmp_path.rglob("*.mdb"))
    spann.Index.build(tmp_path / "index", rows, metric="l2", shards=3).verify()
    assert len(data_files) == 3 and data_files == sorted(
        path.name for path in tmp_path.rglob("*.mdb")
    )


def test_invalid_sharded_build_leaves_no_files(build_index, tmp_path):
    with pytest.raises(spann.InvalidInputError, match="at least 200 rows for each"):
        build_index(make_embeddings(300, 8), shards=2)
    with pytest.raises(spann.InvalidInputError, match="rows 0 and 999 have the same id"):
        build_index(make_embeddings(1000, 8), ids=[*range(999), 0], shards=2)
    assert not list(tmp_path.iterdir())

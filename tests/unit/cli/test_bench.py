"""The `spann bench` command."""

import json
import shutil
import sys
from itertools import product

import numpy as np
import pytest
from support import mock_rabitqlib
from support.cli import run_cli
from support.oracle import make_embeddings

from spann import Index
from spann.ingest.queries import read_queries


def write_mock_python(directory):
    """Write an executable named python, which can import the mock as `rabitqlib`."""
    directory.mkdir()
    shutil.copy(mock_rabitqlib.__file__, directory / "rabitqlib.py")
    script = f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{directory}" exec "{sys.executable}" "$@"\n'
    (directory / "python").write_text(script)
    (directory / "python").chmod(0o755)


def check_ratios(results):
    """Check that each ratio divides the faster mock's time by a time within SPANN's range."""
    systems, ratios = results["systems"], results["ratios"]
    assert len(ratios) == 9 and {row["mode"] for row in ratios} == {"cached"}
    for row in ratios:
        if row["measure"] == "p99 ms":  # too noisy over 40 queries
            continue
        kind = "latency" if row["measure"] == "mean ms" else "throughput"
        spann_points = systems["spann"][kind]["cached"]
        times = {
            name: min(point["mean_ms"] for point in systems[name][kind]["cached"])
            for name in ("symphonyqg", "symphonyqg-64")
        }
        assert row["baseline"] == min(times, key=times.get)
        lower = min(point["mean_ms"] for point in spann_points)
        upper = min(p["mean_ms"] for p in spann_points if p["recall"] >= row["recall"])
        assert 0.999 * lower <= min(times.values()) / row["ratio"] <= 1.001 * upper


def test_bench_measures_peers_and_ablation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save(tmp_path / "rows.npy", make_embeddings(10_000, 32))
    np.save(tmp_path / "queries.npy", make_embeddings(40, 32, seed=1))
    peers = [f"--peer={name}" for name in ("faiss-hnsw", "faiss-ivf", "lancedb")]
    write_mock_python(tmp_path / "mock")
    peers += ["--peer=symphonyqg-64=mock/python", "--peer=symphonyqg=mock/python"]
    arguments = tmp_path / "rows.npy", "--queries", tmp_path / "queries.npy", "--out", "out"
    result = run_cli("bench", *arguments, "--metric=cosine", "--rounds=1", "--ablation", *peers)
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    systems = results["systems"]
    assert len(systems) == 12
    check_ratios(results)
    for name, system in systems.items():
        assert name in result.stdout and system["disk_bytes"] > 100_000
        assert ("throughput" in system) != name.startswith("spann-")
        for points in (*system["latency"].values(), *system.get("throughput", {}).values()):
            recalls = [point["recall"] for point in points]
            assert min(recalls) < max(recalls) or min(recalls) > 0.95
            assert 0.95 < max(recalls) <= 1
    for mode in ("cold", "cached"):
        # A setting returns the same rows through every interface, with any number of threads.
        recalls = {point["setting"]: point["recall"] for point in systems["spann"]["latency"][mode]}
        points = systems["spann"]["throughput"][mode]
        assert len(points) >= 2 * len(recalls)
        assert all(point["recall"] == recalls[point["setting"].split(",")[0]] for point in points)
    assert all(point["kb"] > 1 for point in systems["spann"]["latency"]["cold"])
    assert (tmp_path / "out" / "results.png").read_bytes().startswith(b"\x89PNG")
    assert "other vectors" in run_cli("bench", *arguments, "--metric=l2", exit_code=1).stderr


@pytest.mark.parametrize("peer", ["alayalaser", "symphonyqg=no/such/python"])
def test_bench_requires_the_python_of_a_peer_with_its_own_venv(tmp_path, peer):
    np.save(tmp_path / "rows.npy", make_embeddings(10, 32))
    arguments = tmp_path / "rows.npy", "--out", tmp_path / "out", "--peer", peer
    assert "=PYTHON of its venv" in run_cli("bench", *arguments, exit_code=1).stderr


def test_bench_measures_recall_for_each_kind_of_query(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vectors, queries = make_embeddings(10_000, 32), make_embeddings(40, 32, seed=1)
    np.save("rows.npy", vectors)
    np.save("queries.npy", queries)
    options = "--queries=queries.npy", "--out=out", "--metric=l2", "--scenario=recall"
    run_cli("bench", "rows.npy", *options)
    rows = json.loads((tmp_path / "out/recall.json").read_text())
    rows = {(row["queries"], row["k"], row["target"]): row for row in rows}
    kinds = ("ordinary", "mixed", "noisy", "shifted")
    assert set(rows) == set(product(kinds, (1, 10, 100), (0.8, 0.9, 0.95, 0.99)))
    assert len({rows[kind, 10, 0.8]["kB"] for kind in kinds}) == len(kinds)
    with Index.open("out/spann/index", io="direct") as index:
        shuffled = read_queries(queries, 32).read_sample(40)  # the benchmark's order
        mixed = (shuffled + np.roll(shuffled, 1, axis=0)) / 2
        for kind, derived in {"ordinary": shuffled, "mixed": mixed}.items():
            results = [index.search(query, 10, 0.8) for query in derived]
            nearest = np.linalg.norm(derived[:, None] - vectors, axis=2).argsort()[:, :10]
            is_found = list(map(np.isin, nearest, (hits.ids for hits in results), strict=True))
            lists, bytes_read, *_ = np.mean([hits.cost for hits in results], axis=0)
            measured = [rows[kind, 10, 0.8][name] for name in ("recall", "lists", "kB")]
            assert measured == pytest.approx([np.mean(is_found), lists, bytes_read / 1e3])


def test_bench_compares_operations_across_collection_sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("spann.bench.live.collection_size._BASE_ROWS", 5000)
    np.save("rows.npy", make_embeddings(10_000, 32))
    options = "--queries=rows.npy", "--out=out", "--metric=l2", "--scenario=size", "--size=9000"
    run_cli("bench", "rows.npy", *options)
    rows = json.loads((tmp_path / "out/size.json").read_text())
    assert [row["rows"] for row in rows] == [5000, 9000] * 4
    for small, large in zip(rows[::2], rows[1::2], strict=True):
        assert large["over the smallest's"] == pytest.approx(large["ms"] / small["ms"])
        assert 0 < large["allocated kB"] < 3 * small["allocated kB"]


def test_bench_compares_cases_with_lancedb(tmp_path):
    np.save(tmp_path / "rows.npy", make_embeddings(10_000, 32))
    np.save(tmp_path / "queries.npy", make_embeddings(10, 32, seed=1))
    arguments = (
        tmp_path / "rows.npy",
        "--queries",
        tmp_path / "queries.npy",
        "--out",
        tmp_path / "out",
    )
    command = "bench", *arguments, "--metric=l2", "--scenario=cases", "--case"
    run_cli(*command, "tenth/library/(search|new|get|scroll|export|upsert 1000|delete)")
    rows = json.loads((tmp_path / "out" / "cases.json").read_text())
    assert len(rows) == 7 and all(row["ms"] > 0 and row["LanceDB over it"] > 0 for row in rows)
    assert all(min(row["recall"], row["LanceDB's"]) >= 0.9 for row in rows[:2])
    assert "none matches" in run_cli(*command, "nothing", exit_code=1).stderr


def test_bench_compares_shard_layouts_at_equal_recall(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", make_embeddings(10_000, 32))
    np.save("queries.npy", make_embeddings(40, 32, seed=1))
    options = "--queries=queries.npy", "--out=out", "--metric=l2", "--scenario=shards"
    run_cli("bench", "rows.npy", *options)
    rows = {row["layout"]: row for row in json.loads((tmp_path / "out/shards.json").read_text())}
    assert rows["32 at random"]["recall"] == 0.9
    assert rows["32 at random"]["shards"] == 32 > rows["8 by position"]["shards"]

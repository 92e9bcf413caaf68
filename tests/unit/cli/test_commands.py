"""The commands that build, inspect, search and modify an index."""

import json

import numpy as np
import pytest
from support.cli import run_cli
from support.oracle import make_embeddings

import spann


@pytest.fixture
def query_file(tmp_path, queries):
    np.save(tmp_path / "queries.npy", queries)
    return tmp_path / "queries.npy"


def test_info_describes_a_built_index(tmp_path, query_file):
    result = run_cli("build", tmp_path / "index", query_file, "--metric", "Cosine")
    assert "400 vectors" in result.stdout and "clustering" in result.stderr
    assert "400 x 72 float32" in run_cli("info", tmp_path / "index").stdout
    stats = json.loads(run_cli("info", tmp_path / "index", "--json").stdout)
    assert (stats["count"], stats["metric"]) == (400, "cosine")


def test_search_output_matches_the_library(index, queries, query_file):
    arguments = "search", index.path, query_file, "-k", 3, "--recall", 0.9
    expected = [
        {"query": query_index, "id": id_, "score": score, "payload": None}
        for query_index, hits in enumerate(index.search_batch(queries, 3, recall=0.9))
        for id_, score in zip(hits.ids, hits.scores, strict=True)
    ]
    result = run_cli(*arguments, "--json")
    assert list(map(json.loads, result.stdout.splitlines())) == expected
    assert "400 queries read" in result.stderr
    table = run_cli(*arguments).stdout.splitlines()
    assert [line.split("\t")[2] for line in table[1:]] == [str(hit["id"]) for hit in expected]


def test_tune_changes_search_cost(index_copy, tmp_path):
    np.save(tmp_path / "unusual.npy", np.random.default_rng(0).normal(scale=8, size=(200, 72)))
    untuned_output = run_cli("search", index_copy, tmp_path / "unusual.npy").stderr
    run_cli("tune", index_copy, tmp_path / "unusual.npy")
    assert run_cli("search", index_copy, tmp_path / "unusual.npy").stderr != untuned_output


def test_errors_are_one_line_and_print_no_results(index_path, tmp_path, query_file):
    np.save(tmp_path / "short.npy", np.zeros((2, 5)))
    for arguments, message in [
        (["build", tmp_path / "new", query_file], "metric: expected"),
        (["build", index_path, query_file, "--metric", "l2"], "already holds an index"),
        (["build", tmp_path / "new", query_file, "--metric=l2", "--serving-memory=x"], "'x'"),
        (["search", index_path, tmp_path / "short.npy"], "72 dimensions, received 5"),
        (["search", index_path, query_file, "--recall", 2], "recall"),
        (["info", tmp_path], "no index at"),
        (["bench", query_file, "--out", tmp_path, "--peer", "sptag"], "sptag=PYTHON"),
    ]:
        result = run_cli(*arguments, exit_code=1)
        assert message in result.stderr and result.stderr.count("\n") == 1 and not result.stdout
    assert not (tmp_path / "new").exists()


def test_demo_meets_its_recall_targets():
    lines = [line.split() for line in run_cli("demo", "-q").stdout.splitlines()[-4:]]
    assert [line[0] for line in lines] == ["0.9", "0.95", "0.99", "exact"]
    assert all(float(line[1]) >= float(line[0]) - 0.01 for line in lines[:3])


def test_rows_round_trip_through_files(tmp_path):
    index_path, vectors = tmp_path / "index", make_embeddings(4, 3)
    np.save(tmp_path / "vectors.npy", vectors)
    (tmp_path / "ids").write_text('\ufeff7\r\n"7"\r\n\r\n"a\\u001b[2Jb"\r\n9\r\n')
    (tmp_path / "payloads").write_text('{"n": 1}\nnull\n{"n": 3}\n{"n": 4}\n')
    columns = "--ids", tmp_path / "ids", "--payloads", tmp_path / "payloads"
    run_cli("build", index_path, tmp_path / "vectors.npy", "--metric=l2", *columns)
    (tmp_path / "more.jsonl").write_text('{"ID": "new", "vector": [1, 2, 3], "payload": {"n": 5}}')
    assert "has 5" in run_cli("upsert", index_path, tmp_path / "more.jsonl").stdout
    (tmp_path / "deleted_ids").write_text("9\n10\n")
    assert "Deleted 1" in run_cli("delete", index_path, "--ids", tmp_path / "deleted_ids").stdout
    range_filter = '{"key": "n", "range": {"gte": 3}}'
    table = run_cli("search", index_path, tmp_path / "vectors.npy", "--filter", range_filter).stdout
    assert {line.split("\t")[2] for line in table.splitlines()} == {"id", '"new"', '"a\\u001b[2Jb"'}

    run_cli("backup", index_path, tmp_path / "backup")
    run_cli("export", index_path, tmp_path / "all.jsonl")
    run_cli("export", index_path, tmp_path / "all.jsonl", exit_code=1)
    run_cli("export", index_path, tmp_path / "all.npy", exit_code=2)
    assert "has 2" in run_cli("delete", index_path, "--filter", range_filter).stdout
    run_cli("build", tmp_path / "rebuilt", tmp_path / "all.jsonl", "--metric=l2")
    run_cli("optimize", tmp_path / "backup")
    exported = (tmp_path / "all.jsonl").read_text().splitlines()
    assert {"id": "7", "vector": vectors[1].tolist(), "payload": None} in map(json.loads, exported)
    for other_path in (tmp_path / "rebuilt", tmp_path / "backup"):
        assert "4 rows, no errors" in run_cli("verify", other_path).stdout
        assert sorted(run_cli("export", other_path).stdout.splitlines()) == sorted(exported)


@pytest.mark.parametrize(
    "line", ['{"id": 1}', '{"id": 1, "vector": [1]}', '{"id": -1, "vector": [1, 2]}', "[", "5"]
)
def test_invalid_line_is_reported_and_nothing_is_written(tmp_path, line):
    spann.Index.create(tmp_path / "index", 2, "l2").close()
    valid_lines = "".join(f'{{"id": {n}, "vector": [1, 2]}}\n' for n in range(5000))
    (tmp_path / "rows.jsonl").write_text(valid_lines + line)
    result = run_cli("upsert", tmp_path / "index", tmp_path / "rows.jsonl", exit_code=1)
    assert "line 5001 of" in result.stderr and not len(spann.Index.open(tmp_path / "index"))


def test_plan_estimates_match_a_real_build(index):
    stats = index.stats()
    plan = json.loads(run_cli("plan", "--count=2e4", "--dim=72", "--json").stdout)
    assert plan["shards"] == 1 and plan["disk_bytes"] == pytest.approx(stats.disk_bytes, rel=0.15)
    assert (
        "at least 4 for"
        in run_cli("plan", "--count=1e9", "--dim=8", "--shards=3", exit_code=1).stderr
    )
    assert "1,000, of" in run_cli("plan", "--count=1e11", "--dim=128", "--dtype=uint8").stdout

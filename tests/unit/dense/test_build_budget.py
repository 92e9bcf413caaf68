"""The memory and disk budgets of a build."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.cli import run_cli
from support.oracle import compute_recall, make_embeddings

import spann


def test_lower_serving_memory_keeps_recall(build_index, index, rows, queries):
    budget = (4 << 20) + 35_000
    small_index = build_index(rows, serving_memory=budget)
    assert small_index.stats().memory_bytes < 80_000 < index.stats().memory_bytes
    assert compute_recall(small_index.search_batch(queries), rows, queries, "l2", 10) >= 0.94
    with pytest.raises(spann.InvalidInputError, match=r"expected at least .* received 1,000"):
        build_index(rows, serving_memory="1KB", overwrite=True)


def test_serving_memory_counts_the_tables_of_payloads(build_index, rows):
    budget, payloads = (4 << 20) + 60_000, [{"n": 1}] * len(rows)
    plain = build_index(rows, serving_memory=budget).stats()
    stats = build_index(rows, payloads=payloads, serving_memory=budget, overwrite=True).stats()
    assert stats.lists < plain.lists
    assert stats.memory_bytes - plain.memory_bytes < 0.1 * len(rows)  # the tables take 1.2 a row


def test_insufficient_memory_or_disk_is_rejected_before_the_build(
    build_index, rows, tmp_path, monkeypatch
):
    with pytest.raises(spann.InvalidInputError, match=r"memory: .* at least .* 100,000,000"):
        build_index(rows, memory="100MB")
    with monkeypatch.context() as patch, pytest.raises(spann.InvalidInputError, match="container"):
        patch.setattr("spann.dense.build.budget.get_memory_limit", lambda: 200 << 20)
        build_index(rows)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(spann.StorageError, match=r"needs about .* 1,000,000 are free"):
        build_index(rows)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")
def test_peak_memory_is_within_budget_for_larger_input(tmp_path, index_path):
    row_count, plan_options = 14_000, ["--count=14000", "--dim=1024", "--json"]
    budget = json.loads(run_cli("plan", *plan_options).stdout)["least_build_bytes"]
    np.save(tmp_path / "rows.npy", make_embeddings(row_count, 1024))
    with (tmp_path / "payloads").open("w") as file:
        file.writelines(f'{{"text": "{"x" * (budget // row_count)}"}}\n' for _ in range(row_count))
    script = (
        "import pathlib, spann; lines = pathlib.Path('payloads')\n"
        f"spann.Index.build('index', 'rows.npy', None, lines, 'cosine', memory={budget})\n"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    peak_bytes = 1024 * int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert len(spann.Index.open(tmp_path / "index")) == row_count
    shutil.rmtree(tmp_path)
    assert peak_bytes < budget

"""Temporary files do not outlive their process for long, and are never removed while in use."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.oracle import make_embeddings

import spann
from spann.storage.directory import remove_abandoned_files, stage_index
from spann.storage.manifest import write_atomically
from spann.storage.temporary import make_temporary_directory


def run_cli_until_signal(directory, function, signal_number, *arguments):
    """Run `spann` in `directory`, also its TMPDIR, and signal it when it calls `function`."""
    module, _, name = function.rpartition(".")
    script = (
        f"import signal, spann.cli, {module} as module\n"
        f"module.{name} = lambda *_, **__: signal.raise_signal({signal_number:d})\n"
        "spann.cli.main()"
    )
    command, environment = [sys.executable, "-c", script], os.environ | {"TMPDIR": str(directory)}
    return subprocess.run([*command, *arguments], cwd=directory, env=environment).returncode


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_interrupted_csv_build_leaves_no_copy(tmp_path, signal_number):
    (tmp_path / "rows.csv").write_text('id,vector\n1,"[1, 2]"\n2,"[3, 4]"\n')
    function = "spann.shard.builder.write_contents"
    arguments = "build", "index", "rows.csv", "--metric=l2"
    exit_code = run_cli_until_signal(tmp_path, function, signal_number, *arguments)
    if signal_number == signal.SIGKILL:
        assert list_names(tmp_path) == [".index.building", "rows.csv"]
        spann.Index.create(tmp_path / "other", 2, "l2").close()
        assert list_names(tmp_path) == ["other", "rows.csv"]
    else:
        assert exit_code == 128 + signal_number and list_names(tmp_path) == ["rows.csv"]


def test_killed_export_is_removed_by_the_next_export(build_index, tmp_path):
    build_index(make_embeddings(10, 4)).close()
    function = "spann.cli.commands.rows.format_row"
    run_cli_until_signal(tmp_path, function, signal.SIGKILL, "export", "index", "first.jsonl")
    assert len(list(tmp_path.glob(".*/*/first.jsonl"))) == 1
    command = [sys.executable, "-m", "spann", "export", "index", "second.jsonl"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert list_names(tmp_path) == ["index", "second.jsonl"]


def test_live_resumable_and_foreign_directories_are_kept(tmp_path, caplog):
    (tmp_path / ".foreign.building").mkdir()
    with (
        pytest.raises(KeyboardInterrupt),
        stage_index(tmp_path / "big", False, resume=True) as path,
    ):
        (path.parent / "work").mkdir()
        (path.parent / "work" / "step.npz").touch()
        raise KeyboardInterrupt
    assert f"kept in {tmp_path}/.big.building" in caplog.text
    with make_temporary_directory(tmp_path), stage_index(tmp_path / "live", False) as path:
        path.touch()
        expected = set(tmp_path.rglob("*"))
        remove_abandoned_files(tmp_path)
        assert set(tmp_path.rglob("*")) == expected
    assert list_names(tmp_path) == [".big.building", ".foreign.building", "live"]
    assert not list((tmp_path / "live").glob(".*"))


def test_concurrent_users_of_one_parent_do_not_remove_each_other(tmp_path):
    def write_and_read(number):
        with make_temporary_directory(tmp_path) as directory:
            (directory / "file").write_text(str(number))
            return int((directory / "file").read_text())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write_and_read, range(400))) == list(range(400))
    assert list_names(tmp_path) == []


def test_failed_atomic_write_leaves_no_file(tmp_path):
    with pytest.raises(TypeError), write_atomically(tmp_path / "file") as file:
        file.write("not bytes")
    assert list_names(tmp_path) == []

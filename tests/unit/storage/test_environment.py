"""Opening a data file under limits on address space, descriptors and disk, and in containers."""

import subprocess
import sys

import numpy as np
import pytest
from support.oracle import make_embeddings
from support.paths import get_data_file

import spann
from spann.storage import database


def run_python(script, *arguments, launcher=()):
    command = [*launcher, sys.executable, "-P", "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def require_namespaces(*launcher):
    if sys.platform != "linux" or subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("requires permission to create namespaces")
    return launcher


def test_many_indexes_open_under_address_space_and_descriptor_limits(tmp_path):
    script = """
import resource, shutil, sys, spann
resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
spann.Index.build(path := sys.argv[1], [[1.0, 2.0]] * 10, metric="l2").close()
indexes = [spann.Index.open(shutil.copytree(path, f"{path}{n}")) for n in range(300)]
print(sum(len(index.search([1.0, 2.0], 20)) for index in indexes))
"""
    result = run_python(script, tmp_path / "index")
    assert result.stdout == "3000\n", result.stderr


@pytest.fixture
def _use_small_maps(monkeypatch):
    monkeypatch.setattr(database, "choose_headroom", lambda _: 256 << 10)
    monkeypatch.setattr(database, "_DRAIN_TIMEOUT_SECONDS", 2)


def make_large_payloads(count):
    return [{"text": f"{n:08}" * 4000} for n in range(count)]


@pytest.mark.usefixtures("_use_small_maps")
def test_map_grows_for_a_large_write_or_rebuild(tmp_path):
    vectors, payloads = make_embeddings(100, 4), make_large_payloads(100)
    with spann.Index.create(tmp_path / "index", 4, metric="l2") as index:
        index.upsert([0], vectors[:1])
        assert index.search(vectors[0]).ids == [0]
        index.upsert(range(100), vectors, payloads)
        assert index.search(vectors[99], 1).payloads == payloads[99:]
        index.optimize()
        index.verify()


@pytest.mark.usefixtures("_use_small_maps")
def test_map_follows_the_writes_of_another_process(build_index):
    index = build_index(make_embeddings(10, 4))
    script = """
import sys, spann
with spann.Index.open(sys.argv[1], writable=True) as index:
    index.upsert(range(100), [[n, 0, 0, 0] for n in range(100)], [{"text": "x" * 32000}] * 100)
"""
    next(export := iter(index.export()))
    assert run_python(script, index.path).returncode == 0
    with pytest.raises(spann.StorageError, match="cannot be resized during an export"):
        index.count()
    assert len(list(export)) == 9
    assert index.search(np.array([99, 0, 0, 0]), 1).ids == [99]


def test_full_disk_is_an_error_before_the_lock_file_is_mapped(build_index, tmp_path):
    launcher = require_namespaces("unshare", "-rm")
    build_index(make_embeddings(10, 4)).backup(tmp_path / "backup")
    (tmp_path / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size=2m none disk && cp -r backup disk/ && cat /dev/zero > disk/filler
        {sys.executable} -P -m spann info disk/backup
    """
    command = [*launcher, "sh", "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "disk/backup: the disk is full" in result.stderr


def test_same_process_id_in_two_containers_is_named(build_index):
    launcher = require_namespaces("unshare", "-rpf", "--kill-child")
    path = build_index(make_embeddings(10, 4)).path
    script = "import sys, spann; print(len(index := spann.Index.open(sys.argv[1]))); input()"
    command = [*launcher, sys.executable, "-uP", "-c", script + "; print(len(index))", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"10\n"
        error = run_python(script, path, launcher=launcher).stderr
        assert first.communicate(b"\n")[0] == b"10\n"
    assert "IndexLockedError" in error
    assert "same PID, 1; share one PID namespace" in error


def test_stale_transaction_in_a_shared_lock_file_is_named(build_index):
    index = build_index(make_embeddings(10, 4))
    # Closing a descriptor of the lock file in this process would release LMDB's locks.
    script = """
import sys, numpy
header = numpy.memmap(sys.argv[1], "i8", "r+")[:8]
header[header == int(sys.argv[2])] -= 1
"""
    with index.backend.open_reader() as reader:
        _, txn_id = reader.get_version_id()
    assert run_python(script, f"{get_data_file(index.path)}-lock", txn_id).returncode == 0
    with pytest.raises(spann.DamagedIndexError, match="lock file names a stale transaction"):
        index.count()

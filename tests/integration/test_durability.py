"""Recovery from killed writers, file size limits and a full disk."""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support.crashes import OPERATIONS, WriteWorkload, fork_child, wait_for_child
from support.oracle import make_embeddings
from support.paths import get_data_file

import spann
from spann.storage.directory import IndexDirectory
from spann.storage.pages import PageFile


def test_killed_writers_lose_no_acknowledged_write(tmp_path, rows):
    workload, rng = WriteWorkload(tmp_path / "index", rows), np.random.default_rng(0)
    last_write, interrupted_operations = 0, set()
    for operation in OPERATIONS * 4:
        delay = rng.uniform(0, workload.max_kill_delays[operation])
        interrupted, last_write = workload.run_and_kill_writer(last_write + 1, operation, delay)
        interrupted_operations.add(interrupted)
        with spann.Index.open(workload.index_path) as index:
            index.verify()
            stored_rows = {row.id: (row.payload, row.vector.tolist()) for row in index.export()}
        if stored_rows == workload.get_expected_rows(last_write + 1):
            last_write += 1  # It was committed, but not yet acknowledged.
        assert stored_rows == workload.get_expected_rows(last_write)
    assert last_write > 12 and "optimize" in interrupted_operations


def upsert_and_die_in_commit(path, vectors, is_published):
    """Upsert id 10, and die by SIGKILL after the meta page is written but before the commit record.

    LMDB publishes a commit by storing its id in the lock file, with the write mutex held. No hook
    runs before that store, so unless `is_published`, take the mutex again and undo it.
    """

    def kill_process(_, record):
        if not is_published:
            _transaction = lmdb_env.begin(write=True)
            with Path(f"{get_data_file(path)}-lock").open("r+b", buffering=0) as lock_file:
                header = np.frombuffer(lock_file.read(64), np.uint64)
                lock_file.seek(8 * header.tolist().index(record.txn_id))
                lock_file.write((record.txn_id - 1).to_bytes(8, sys.byteorder))
        os.kill(os.getpid(), signal.SIGKILL)

    index = spann.Index.open(path, writable=True)
    lmdb_env = IndexDirectory(path).get_store().database.env.lmdb_env
    PageFile.write_commit_record = kill_process
    index.upsert([10], vectors[10:11])


@pytest.mark.skipif(sys.platform != "linux", reason="requires robust mutexes")
@pytest.mark.parametrize("is_published", [False, True])
def test_writer_killed_in_the_last_step_of_a_commit(build_index, is_published):
    vectors = make_embeddings(12, 4)
    with build_index(vectors[:10]) as index:
        index.upsert([0], vectors[:1])  # so that the child process inherits the loaded kernels
    with spann.Index.open(index.path) as reader:  # while it is open, the lock file is not reset
        child_pid = fork_child(lambda: upsert_and_die_in_commit(index.path, vectors, is_published))
        assert wait_for_child(child_pid) == -signal.SIGKILL
        assert len(reader) == 10 + is_published
        reader.verify()
        with spann.Index.open(index.path, writable=True) as writer:
            writer.upsert([11], vectors[11:])
        assert np.array_equal([row.vector for row in reader.get(range(12))], vectors)
        reader.verify()


def upsert_until_storage_error(index, message):
    for row_count in range(0, 10**6, 200):
        try:
            index.upsert(
                range(10**6 + row_count, 10**6 + row_count + 200),
                make_embeddings(200, 72, seed=row_count),
            )
        except spann.StorageError as error:
            assert message in str(error)
            return row_count
    pytest.fail("no upsert raised StorageError")


def assert_recovers(index, rows, written_count, free_space):
    with pytest.raises(spann.StorageError):
        index.optimize()
    assert len(index) == len(rows) + written_count and index.search(rows[5], 1).ids == [5]
    free_space()
    index.upsert(["after"], rows[:1] + 1)
    index.settle()
    index.verify()
    assert len(index) == len(rows) + written_count + 1


def test_file_size_limit_rejects_a_write_atomically(index_copy, rows):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with spann.Index.open(index_copy, writable=True) as index:
        resource.setrlimit(resource.RLIMIT_FSIZE, (index.stats().disk_bytes + 10**6, limits[1]))
        try:
            written_count = upsert_until_storage_error(index, "size limit")
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
            assert_recovers(
                index,
                rows,
                written_count,
                lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits),
            )
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_full_disk_is_reported_and_recoverable(small_disk, index_path, rows):
    path, padding_file = shutil.copytree(index_path, small_disk / "index"), small_disk / "padding"
    with spann.Index.open(path, writable=True) as index:
        padding_file.write_bytes(bytes(shutil.disk_usage(small_disk).free - 3 * 10**6))
        assert_recovers(
            index, rows, upsert_until_storage_error(index, "the disk is full"), padding_file.unlink
        )

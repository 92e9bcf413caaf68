"""Run a deterministic sequence of writes in a child process, and kill it with SIGKILL."""

import itertools
import os
import signal
import sys
import time
import traceback
import warnings

import numpy as np

import spann

ROW_COUNT, DIM, BATCH_SIZE = 6000, 32, 150
OPERATIONS = ("write", "settle", "optimize")


def fork_child(function):
    """Run `function` in a child process, which exits with 1 if it raises. Return the child's id."""
    # Python warns of forking with threads, and so does LanceDB if another test imported it.
    with warnings.catch_warnings(action="ignore"):
        if child_pid := os.fork():
            return child_pid
    try:
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def wait_for_child(child_pid):
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def run_and_kill_at_event(function, is_kill_event):
    """Run `function` in a child, which is killed just before a matching audit event.

    `is_kill_event` takes the event's name and arguments. Return whether the child was killed.
    """

    def kill_on_match(event, arguments):
        if is_kill_event(event, arguments):
            os.kill(os.getpid(), signal.SIGKILL)

    def run_with_hook():
        sys.addaudithook(kill_on_match)
        function()

    exit_code = wait_for_child(fork_child(run_with_hook))
    assert exit_code in (0, -signal.SIGKILL), f"the child exited with code {exit_code}"
    return exit_code != 0


class WriteWorkload:
    """An index and numbered writes to it. Write 0 is the build, and every fourth is a delete."""

    def __init__(self, index_path, vectors):
        self.index_path = index_path
        self._vectors = np.array(vectors[: 2 * ROW_COUNT, :DIM])
        ids = list(range(ROW_COUNT))
        with spann.Index.build(
            index_path, self._get_vectors(ids, 0), None, [{"write": 0}] * ROW_COUNT, "l2"
        ) as index:
            # Run each operation once, so that the child processes inherit the loaded kernels.
            self._upsert_rows(index, ids[: ROW_COUNT // 2], 0)
            index.settle()
            start_time = time.perf_counter()
            index.optimize()
            optimize_seconds = time.perf_counter() - start_time
        self.max_kill_delays = {"write": 0.3, "settle": 0.3, "optimize": 1.5 * optimize_seconds}

    def get_expected_rows(self, last_write):
        """Return {id: (payload, vector)} after the writes numbered up to `last_write`."""
        versions = dict.fromkeys(range(ROW_COUNT), 0)
        for number in range(1, last_write + 1):
            is_delete, ids = _generate_write(number)
            versions |= dict.fromkeys(ids, None if is_delete else number)
        return {
            id_: ({"write": number}, self._get_vectors(id_, number).tolist())
            for id_, number in versions.items()
            if number is not None
        }

    def run_and_kill_writer(self, first_write, operation, delay):
        """Fork a writer that runs `operation` after each write, and kill it after `delay` seconds.

        Return the operation that was interrupted and the number of the last acknowledged write.
        """
        read_fd, write_fd = os.pipe()
        child_pid = fork_child(lambda: self._run_writer(first_write, operation, write_fd))
        os.close(write_fd)
        with os.fdopen(read_fd) as reports:
            try:
                first_report = reports.readline()
                time.sleep(delay)
            finally:
                os.kill(child_pid, signal.SIGKILL)
                exit_code = wait_for_child(child_pid)
            assert exit_code == -signal.SIGKILL, f"the writer exited with code {exit_code}"
            interrupted_operation, last_write = [first_report, *reports][-1].split()
        return interrupted_operation, int(last_write)

    def _run_writer(self, first_write, operation, report_fd):
        """Before each operation, report its name and the number of the last completed write."""
        index = spann.Index.open(self.index_path, writable=True)
        for number in itertools.count(first_write):
            os.write(report_fd, f"write {number - 1}\n".encode())
            is_delete, ids = _generate_write(number)
            if is_delete:
                index.delete(ids)
            else:
                self._upsert_rows(index, ids, number)
            if operation != "write":
                os.write(report_fd, f"{operation} {number}\n".encode())
                getattr(index, operation)()

    def _upsert_rows(self, index, ids, number):
        index.upsert(ids, self._get_vectors(ids, number), [{"write": number}] * len(ids))

    def _get_vectors(self, ids, number):
        return self._vectors[(np.array(ids) + 7 * number) % len(self._vectors)]


def _generate_write(number):
    """Return whether write `number` is a delete, and its ids."""
    ids = np.random.default_rng(number).choice(ROW_COUNT, BATCH_SIZE, replace=False)
    return number % 4 == 0, ids.tolist()

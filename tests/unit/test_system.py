"""CPU and memory limits, read from mock cgroup file systems."""

import os

import pytest

from spann import system

GIB = 1 << 30
V1_MOUNTS = (
    "1 0 0:1 {root} {directory}/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 {root} {directory}/memory rw - cgroup cgroup rw,memory\n"
)
V2_MOUNTS = "1 0 0:1 / / rw - tmpfs  rw\n2 0 0:2 {root} {directory} rw - cgroup2 cgroup2 rw\n"
V1_MEMBERSHIPS = "3:cpuset:/\n2:cpu,cpuacct:/pod/app\n1:memory:/pod/app\n0::/\n"


def make_v1_files(path, quota, memory):
    return {
        f"cpu,cpuacct/{path}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{path}/cpu.cfs_period_us": 100_000,
        f"memory/{path}/memory.limit_in_bytes": memory,
    }


def make_v2_files(path, quota, memory):
    return {f"{path}/cpu.max": f"{quota} 100000", f"{path}/memory.max": memory}


@pytest.fixture
def read_limits(tmp_path, monkeypatch):
    """Return a function that mocks cgroups on 64 cores and 64 GiB, and returns the limits."""

    def clear_caches():
        system.get_cpu_quota.cache_clear()
        system.get_memory_limit.cache_clear()

    def read_limits(mounts, memberships, files, root="/"):
        files |= {"mountinfo": mounts.format(root=root, directory=tmp_path), "cgroup": memberships}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}".strip() + "\n")
        clear_caches()
        return system.get_core_count(), system.get_memory_limit() / GIB

    monkeypatch.setattr(system, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    yield read_limits
    clear_caches()


@pytest.mark.parametrize(
    ("mounts", "memberships", "make_files", "no_limits"),
    [
        (V1_MOUNTS, V1_MEMBERSHIPS, make_v1_files, (-1, 2**63 - 4096)),
        (V2_MOUNTS, "0::/pod/app", make_v2_files, ("max", "max")),
    ],
    ids=["v1", "v2"],
)
def test_lowest_limit_of_nested_cgroups_applies(
    read_limits, mounts, memberships, make_files, no_limits
):
    for files, expected in [
        (make_files("pod/app", *no_limits) | make_files("other", 1000, GIB), (64, 64)),
        (make_files("pod/app", 750_000, 8 * GIB), (8, 8)),
        (make_files("pod", 400_000, 9 * GIB), (4, 8)),
        (make_files(".", 900_000, 3 * GIB), (4, 3)),
    ]:
        assert read_limits(mounts, memberships, files) == expected
    files = make_files("app", 10_000, 2 * GIB)
    assert read_limits(mounts, memberships, files, root="/pod") == (1, 2)


def test_memory_high_and_native_thread_pools_follow_the_cgroup(read_limits, monkeypatch):
    files = make_v2_files(".", 300_000, "max") | {"memory.high": 5 * GIB}
    assert read_limits(V2_MOUNTS, "0::/", files) == (3, 5)
    monkeypatch.setattr(os, "environ", {})
    system.limit_native_threads()
    assert os.environ == {"OMP_NUM_THREADS": "3"}


def test_switch_interval_is_restored_after_overlapping_contexts(monkeypatch):
    monkeypatch.setattr(system, "_switch_tokens", set())  # other tests' writers may be running
    interval = [0.007]
    monkeypatch.setattr(system, "_saved_switch_seconds", 0.0)
    monkeypatch.setattr(system.sys, "getswitchinterval", lambda: interval[-1])
    monkeypatch.setattr(system.sys, "setswitchinterval", interval.append)
    with system.shorten_switch_interval():
        with system.shorten_switch_interval():
            assert interval[-1] < 1e-4
        assert interval[-1] < 1e-4
    assert interval[-1] == pytest.approx(0.007, abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_restores_the_switch_interval():
    with system.shorten_switch_interval():
        if not (pid := os.fork()):
            os._exit(system.sys.getswitchinterval() < 1e-4)
    assert os.waitpid(pid, 0)[1] == 0

"""The CPU and memory limits of this process, and its allocator and scheduler settings."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_M_MMAP_THRESHOLD = -3
_PROCESS_DIRECTORY = Path("/proc/self")
_SHORT_SWITCH_SECONDS = 5e-5

_switch_tokens: set[object] = set()
_saved_switch_seconds = 0.0


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups (v1 and v2) and their ancestors, whose limits also apply."""
    try:
        mounts = (_PROCESS_DIRECTORY / "mountinfo").read_text(errors="replace").splitlines()
        memberships = (_PROCESS_DIRECTORY / "cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    paths: dict[str, Path] = {}  # by controller; the v2 hierarchy names none
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for _, _, _, root, mount_point, *_, file_system, _, options in (m.split(" ") for m in mounts):
        is_v1 = file_system == "cgroup" and controller in options.split(",")
        if is_v1 or file_system == "cgroup2":
            cgroup = paths.get(controller if is_v1 else "", Path(root))
            # A container may mount only its own subtree.
            relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else Path()
            yield from (Path(mount_point, parent) for parent in (relative, *relative.parents))


def _read_cgroup_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the integers in the files `names` of each cgroup in which they set a limit."""
    for directory in _list_cgroup_directories(controller):
        with suppress(OSError, ValueError):  # No limit is "max" in v2, and may be -1 in v1.
            words = " ".join((directory / name).read_text() for name in names).split()
            if min(values := list(map(int, words))) > 0:
                yield values


@cache
def get_cpu_quota() -> int:
    """Return the cgroup CPU quota in cores, rounded up, or `sys.maxsize` if there is none.

    `loky.cpu_count` reads only the root cgroup, so it misses a systemd unit's `CPUQuota`.
    """
    v1_limits = _read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [*v1_limits, *_read_cgroup_limits("cpu", "cpu.max")]
    return min((math.ceil(quota / period) for quota, period in limits), default=sys.maxsize)


def get_core_count() -> int:
    return min(os.process_cpu_count() or 1, get_cpu_quota())


@cache
def get_memory_limit() -> int:
    """Return the physical RAM in bytes, or the lowest cgroup memory limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        limits += (limit for (limit,) in _read_cgroup_limits("memory", name))
    return min(limits)


def limit_native_threads() -> None:
    """Apply the CPU quota to OpenBLAS and OpenMP, which ignore it. Call this before they load."""
    if get_core_count() == get_cpu_quota():
        os.environ.setdefault("OMP_NUM_THREADS", str(get_cpu_quota()))


def set_mmap_threshold() -> None:
    """Make glibc serve allocations of 1 MiB or more with mmap, so that freeing releases them.

    By default it retains freed blocks of up to 32 MiB in each thread's arena, which under writes
    grows to several times the memory in use. The setting is process-wide, so call this only in a
    process that SPANN owns.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def lower_thread_priority() -> None:
    """Raise the nice value of the calling thread. Only Linux has per-thread nice values."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(13)


@contextmanager
def shorten_switch_interval() -> Iterator[None]:
    """Make threads yield the GIL on request within 50 µs, until the last such context ends.

    A search needs the GIL back three times, and by default may wait 5 ms for it each time.
    """
    global _saved_switch_seconds
    _switch_tokens.add(token := object())
    if (seconds := sys.getswitchinterval()) > 2 * _SHORT_SWITCH_SECONDS:
        _saved_switch_seconds = seconds
        sys.setswitchinterval(_SHORT_SWITCH_SECONDS)
    try:
        yield
    finally:
        _switch_tokens.discard(token)
        _restore_switch_interval()


def _restore_switch_interval() -> None:
    global _saved_switch_seconds
    if not _switch_tokens and (seconds := _saved_switch_seconds):
        _saved_switch_seconds = 0.0
        sys.setswitchinterval(seconds + 1e-7)  # it is truncated to microseconds


def _reset_switch_interval() -> None:
    """A forked child lacks the threads that would end their contexts."""
    _switch_tokens.clear()
    _restore_switch_interval()


os.register_at_fork(after_in_child=_reset_switch_interval)

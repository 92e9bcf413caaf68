"""The one writer of a data file: it commits writes, and runs maintenance in the background."""

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from ..dense.build.sizing import estimate_built_bytes
from ..dense.maintenance.flush import FlushBacklog, flush_deltas
from ..errors import IndexClosedError, SpannError
from ..filters.payload_index import advance_index_build, find_unbuilt_column
from ..kernels.bits import count_bits
from ..parallel import reserve_one_core
from ..storage.directory import IndexDirectory
from ..storage.locks import WriterLock
from ..storage.store import WriteTransaction
from ..storage.version import MAX_ROW_NUMBERS, Version
from ..system import lower_thread_priority, shorten_switch_interval
from .builder import compact_index
from .calibration import make_searcher_factory, measure_calibration, store_calibration
from .linking import link_rows
from .mutations import MIN_ROWS_FOR_LISTS

_MAX_ROW_NUMBERS_PER_ROW, _MIN_ROW_NUMBERS_TO_REBUILD = 16, 1 << 24
_MAX_FILE_GROWTH, _FILE_SLACK_BYTES = 1.7, 16 << 20
_IDLE_SECONDS, _RETRY_SECONDS = 1.0, 3.0
_POLL_SECONDS = 0.02  # the least time between two checks for due maintenance that find none
_JOIN_SECONDS = 1.0
_MAX_ROWS_AT_CLOSE, _MAX_ROWS_AT_CLOSE_PER_CHANGE = 50_000, 10
"""`close` relinks and calibrates only this many rows, and this many for each that it changed."""
_BACKGROUND_FLUSH_PRESSURE = 0.7
# The fraction of rows that may change before a recalibration, while busy and while idle.
_BUSY_CHANGE_FRACTION, _IDLE_CHANGE_FRACTION = 0.4, 0.1
_RELINK_CHANGE_FRACTION, _LINKING_BYTES = 0.25, 128 << 20

_log = logging.getLogger("spann")


class _RebuiltError(Exception):
    """The data file that a job was working on has been replaced."""


class Writer:
    def __init__(self, directory: IndexDirectory) -> None:
        self._directory, self._lock = directory, WriterLock(directory.path)
        directory.recover()
        self._needs_recovery = False
        # While calibration has a transaction open: the file's size when it began, and its end.
        self._calibration_read: tuple[int, threading.Event] | None = None
        self._write_mutex, self._calibration_mutex = threading.Lock(), threading.Lock()
        self._waiters: set[object] = set()
        self._wakeup, self._stopping = threading.Event(), threading.Event()
        self._last_write_time, self._change_count = time.monotonic(), 0
        self.maintenance_error: str | None = None
        # The thread holds a weak reference, so a writer that is garbage releases its lock.
        arguments = weakref.ref(self), self._wakeup, self._stopping
        self._thread = threading.Thread(target=_run_maintenance, args=arguments, daemon=True)
        self._thread.start()
        _writers.add(self)

    @contextmanager
    def _lock_writes(self) -> Iterator[None]:
        self._lock.check_held()
        self._waiters.add(token := object())
        try:
            with self._write_mutex:
                self._waiters.discard(token)
                self._lock.check_held()
                if self._needs_recovery:
                    self._directory.recover()
                    self._needs_recovery = False
                yield
        finally:
            self._waiters.discard(token)

    def _read_version(self) -> Version:
        with self._directory.begin_read() as txn:
            return txn.version

    @contextmanager
    def begin_write(self) -> Iterator[WriteTransaction]:
        """Commit one write. If flushing has fallen behind, the caller first does some of it.

        It also splits the lists that the write has made hot, so that searches find their new rows.
        """
        self._wait_for_calibration_read()
        with self._lock_writes():
            with reserve_one_core(), shorten_switch_interval():
                while FlushBacklog(self._read_version()).get_pressure() > 1:
                    self._flush_deltas(is_idle=False)
                with self._directory.get_store().begin_write() as txn:
                    yield txn
                with suppress(SpannError):  # it is committed; maintenance retries and reports
                    while FlushBacklog(self._read_version()).has_hot_list():
                        self._flush_deltas(is_idle=False)
            self._last_write_time = time.monotonic()
            self._change_count += txn.meta.changes - txn.base.version.meta.changes
            self._wakeup.set()
            if _needs_rebuild(txn):
                with suppress(SpannError):  # it is committed; maintenance retries and reports
                    self._rebuild()

    def _rebuild_if_needed(self) -> None:
        if _needs_rebuild(self._read_version()):
            self._rebuild()

    def _rebuild(self) -> None:
        # If this is interrupted, no write may follow until it is known which file is the index.
        self._needs_recovery = True
        compact_index(self._directory)
        self._needs_recovery = False

    def _flush_deltas(self, is_idle: bool) -> None:
        with self._directory.get_store().begin_write() as txn:
            flush_deltas(txn, is_idle)

    def _run_locked(self, job: Callable[[], object]) -> None:
        with self._lock_writes():
            job()

    def optimize(self) -> None:
        self._run_locked(self._rebuild)

    def tune(self, queries: np.ndarray | None = None) -> None:
        """Calibrate on `queries`, or else on the stored ones. Writes continue meanwhile."""
        with self._calibration_mutex:
            store = self._directory.get_store()
            open_searcher = make_searcher_factory(store, self._track_calibration_read)
            calibration = measure_calibration(store, open_searcher, queries)
            with self._lock_writes():
                if queries is not None or store is self._directory.get_store():
                    store_calibration(self._directory.get_store(), calibration)

    def _relink_rows(self) -> None:
        """Rewrite every neighbor list, or resume that. Writes continue, and a rebuild ends it."""

        @contextmanager
        def begin_write() -> Iterator[WriteTransaction]:
            with self._lock_writes():
                if store is not self._directory.get_store():
                    raise _RebuiltError
                with store.begin_write() as txn:
                    yield txn

        with self._calibration_mutex, suppress(_RebuiltError):
            store, version = self._directory.get_store(), self._read_version()
            if _needs_relink(version):  # another thread may just have done it
                open_searcher = make_searcher_factory(store, self._track_calibration_read)
                max_bytes = min(_LINKING_BYTES, version.meta.serving_memory or _LINKING_BYTES)
                first_row = version.meta.relink_next
                link_rows(version.meta, open_searcher, begin_write, first_row, max_bytes)

    @contextmanager
    def _track_calibration_read(self) -> Iterator[None]:
        if self._stopping.is_set():
            raise IndexClosedError(f"{self._directory.path} was closed during its calibration")
        ended = threading.Event()
        self._calibration_read = self._directory.get_store().database.get_used_bytes(), ended
        try:
            yield
        finally:
            self._calibration_read = None
            ended.set()

    def _wait_for_calibration_read(self) -> None:
        """LMDB reuses no page during a read transaction, so writes wait once the file is large."""
        if read := self._calibration_read:
            meta, database = self._read_version().meta, self._directory.get_store().database
            built_bytes = estimate_built_bytes(meta.layout, meta.count, meta.copies)
            limit = _MAX_FILE_GROWTH * max(built_bytes, database.get_allocated_bytes())
            if database.get_used_bytes() > max(read[0], limit + _FILE_SLACK_BYTES):
                read[1].wait()

    def _choose_job(self, is_idle: bool, is_closing: bool = False) -> Callable[[], object] | None:
        version = self._read_version()
        meta, backlog = version.meta, FlushBacklog(version)
        fraction = _IDLE_CHANGE_FRACTION if is_idle else _BUSY_CHANGE_FRACTION
        max_changes = fraction * max(meta.calibrated_count, MIN_ROWS_FOR_LISTS)
        flush = partial(self._run_locked, partial(self._flush_deltas, is_idle))
        if _needs_rebuild(version):
            return partial(self._run_locked, self._rebuild_if_needed)
        if is_idle and not backlog.is_empty():
            return flush
        if find_unbuilt_column(meta):
            return self.advance_index_build
        max_rows = _MAX_ROWS_AT_CLOSE + _MAX_ROWS_AT_CLOSE_PER_CHANGE * self._change_count
        if is_closing and meta.count > max_rows:
            return None
        if is_idle and _needs_relink(version):
            return self._relink_rows
        if (
            meta.changes - meta.calibrated_changes > max_changes
            or version.list_growth > 1 + fraction
        ):
            return self.tune
        is_behind = backlog.get_pressure() > _BACKGROUND_FLUSH_PRESSURE
        return flush if is_behind and not self._waiters else None

    def advance_index_build(self) -> bool:
        """Do one step of building or deleting a payload index. Return whether there is another."""
        with self._lock_writes(), self._directory.get_store().begin_write() as txn:
            return advance_index_build(txn)

    def settle(self, is_closing: bool = False) -> None:
        """Do all maintenance that is due, or if `is_closing`, what its own changes justify."""
        while job := self._choose_job(True, is_closing):
            job()

    def run_background_job(self) -> float | None:
        """Do one job. Return the seconds to sleep, or None to sleep until the next write."""
        is_idle = time.monotonic() - self._last_write_time >= _IDLE_SECONDS
        try:
            with reserve_one_core(), shorten_switch_interval():
                if job := self._choose_job(is_idle):
                    job()
        except Exception as error:
            if self._stopping.is_set():
                return None
            if self.maintenance_error != str(error):
                path = self._directory.path
                _log.warning("maintenance of %s failed and will be retried: %r", path, error)
            self.maintenance_error = str(error)
            return _RETRY_SECONDS
        self.maintenance_error = None
        if job:
            return 0.001 if self._waiters else 0  # the mutex is not fair, so yield to a write
        return None if is_idle else _IDLE_SECONDS

    def close(self, join_seconds: float | None = _JOIN_SECONDS) -> None:
        """Stop after the current commit. The next writer does the remaining maintenance."""
        self._stopping.set()
        self._wakeup.set()
        if not self._lock.is_inherited:
            self._thread.join(join_seconds)  # a calibration only reads, and ends after its batch
            with self._write_mutex:
                self._lock.release()


def _needs_relink(version: Version) -> bool:
    meta = version.meta
    max_changes = _RELINK_CHANGE_FRACTION * max(meta.count, MIN_ROWS_FOR_LISTS)
    has_neighbors = meta.layout.neighbors > 0 and meta.listed_rows > 0
    return has_neighbors and meta.changes - meta.linked_changes > max_changes


def _needs_rebuild(version: Version | WriteTransaction) -> bool:
    meta = version.meta
    unlisted = version.arrays["live"][-(-meta.listed_rows // 64) : meta.row_count // 64 + 1]
    # Row numbers are never reused, and each costs 2 bits of RAM, or 11 with documents.
    max_row_numbers = max(_MAX_ROW_NUMBERS_PER_ROW * meta.count, _MIN_ROW_NUMBERS_TO_REBUILD)
    max_row_numbers = min(max_row_numbers, MAX_ROW_NUMBERS // 2)
    return meta.row_count > max_row_numbers or count_bits(unlisted) >= MIN_ROWS_FOR_LISTS


def _run_maintenance(
    reference: weakref.ref[Writer], wakeup: threading.Event, stopping: threading.Event
) -> None:
    lower_thread_priority()
    while not stopping.is_set() and (writer := reference()):
        wakeup.clear()
        delay = writer.run_background_job()
        event = stopping if writer.maintenance_error else wakeup
        del writer
        if not stopping.is_set():
            event.wait(60 if delay is None else delay)
        if delay is None or delay >= _IDLE_SECONDS:
            stopping.wait(_POLL_SECONDS)


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


@atexit.register
def _close_writers() -> None:
    for writer in list(_writers):
        writer.close(join_seconds=None)  # a kernel must not run while the interpreter exits

"""Thread pools and progress bars. Kernels release the GIL, so threads run them in parallel."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import pairwise

import numpy as np
from tqdm import tqdm

from .system import get_core_count

ProgressCallback = Callable[[str, float], None]

_show_progress = ContextVar("show_progress", default=False)
_callback = ContextVar[ProgressCallback | None]("progress_callback", default=None)
_reserved_cores = ContextVar("reserved_cores", default=0)


@contextmanager
def show_progress(enabled: bool) -> Iterator[None]:
    with _show_progress.set(enabled):
        yield


@contextmanager
def reserve_cores(count: int) -> Iterator[None]:
    """Exclude `count` cores from the thread pools that start in this context."""
    with _reserved_cores.set(count):
        yield


def reserve_one_core() -> AbstractContextManager[None]:
    """Reserve one core for searches during writes and maintenance."""
    return reserve_cores(1)


def get_thread_count() -> int:
    return max(get_core_count() - _reserved_cores.get(), 1)


@contextmanager
def report_progress(callback: ProgressCallback) -> Iterator[None]:
    """Call `callback` with each stage's label and completed fraction, even if bars are hidden."""
    with _callback.set(callback):
        yield


class ProgressBar(tqdm):
    """A progress bar that obeys `show_progress` and notifies the `report_progress` callback."""

    def __init__(self, label: str | None, total: int | None) -> None:
        is_hidden = label is None or not _show_progress.get()
        layout = "{desc:<20}{percentage:3.0f}% |{bar:30}| {elapsed}<{remaining}{postfix}"
        layout = "{desc:<20}{n:,} {elapsed}" if total is None else layout
        super().__init__(desc=label, total=total, disable=is_hidden, bar_format=layout)
        self._label, self._completed, self._callback = label, 0.0, _callback.get()

    def update(self, n: float = 1) -> None:
        super().update(n)
        self._completed += n
        if self._callback and self._label and self.total is not None:
            self._callback(self._label, self._completed / (self.total or 1))

    def advance_to(self, completed: int) -> None:
        """Advance the bar to the absolute count `completed`."""
        self.update(completed - self._completed)


# The default lock includes a named semaphore, which leaks if a signal ends the process.
ProgressBar.set_lock(threading.RLock())


def open_progress_bar(label: str | None, total: int | None) -> ProgressBar:
    return ProgressBar(label, total)


def track_progress[Batch: Sized](
    batches: Iterable[Batch], total: int, label: str | None
) -> Iterator[Batch]:
    with open_progress_bar(label, total) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


def make_slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def slice_by_size(sizes: np.ndarray, target_size: int) -> list[slice]:
    """Split items into consecutive slices whose `sizes` sum to about `target_size`."""
    totals = np.cumsum(sizes, dtype=np.int64)
    splits = totals.searchsorted(np.arange(0, totals[-1:].sum(), target_size))
    return [slice(*bounds) for bounds in pairwise(np.unique([0, *splits, len(sizes)]).tolist())]


def map_chunks[Result](
    count: int,
    size: int,
    function: Callable[[slice], Result],
    on_progress: Callable[[int], object] | None = None,
    threads_per_core: int = 1,
) -> list[Result]:
    """Call `function` on slices of `range(count)` in parallel, and return the results in order.

    Each slice has up to `size` items. `on_progress` receives the length of each finished slice.
    """
    chunks, thread_count = make_slices(count, size), threads_per_core * get_thread_count()
    if not on_progress and (len(chunks) <= 1 or thread_count == 1):
        return [function(chunk) for chunk in chunks]
    # A pool per call is cheap, and keeps the process fork-safe: no thread outlives the call.
    pool = ThreadPoolExecutor(thread_count)
    try:
        results = []
        for chunk, result in zip(chunks, pool.map(function, chunks), strict=True):
            results.append(result)
            if on_progress:
                on_progress(chunk.stop - chunk.start)
        return results
    finally:
        pool.shutdown(cancel_futures=True)


def map_balanced[Result](
    count: int,
    function: Callable[[slice], Result],
    min_size: int,
    max_size: int = 2**62,
    threads_per_core: int = 1,
) -> list[Result]:
    """Like `map_chunks`, with an equal slice per thread, of `min_size`..`max_size` items."""
    if count <= min_size:
        return [function(slice(0, count))] if count else []
    size = min(max(-(-count // (threads_per_core * get_thread_count())), min_size), max_size)
    return map_chunks(count, size, function, None, threads_per_core)

"""Sustained upserts: their throughput, the resulting index, and their effect on search latency."""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle, product, takewhile
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...config import Dtype
from ...index import Index
from ...parallel import make_slices
from ...warmup import warm_kernels
from ..dataset import Dataset
from ..report import interpolate_metric
from ..timing import BATCH_SIZE, Metrics, time_each

_K, _RECALL = 10, 0.95
_MIXED_SECONDS = 15
_SWEPT_RECALLS, _SWEEP_ROUNDS = (0.6, 0.8, 0.9, 0.95, 0.98), 3


def _evaluate_index(index: Index, data: Dataset, true_keys: np.ndarray) -> Metrics:
    """Measure cold search and the size of `index`, whose ids must be row numbers of `data`."""
    with Index.open(index.path, io="direct") as reader:
        results, seconds = time_each(lambda query: reader.search(query, _K, _RECALL), data.queries)
    return {
        "recall": data.evaluate_results(results, true_keys),
        "kB a query": np.mean([hits.cost.bytes_read for hits in results]) / 1e3,
        "cold ms": 1e3 * seconds.mean(),
        "file MB": sum(path.stat().st_size for path in index.path.iterdir()) / 1e6,
        "RAM MB": index.stats().memory_bytes / 1e6,
    }


def _measure_bulk_build(data: Dataset, out: Path, true_keys: np.ndarray) -> Metrics:
    started = time.perf_counter()
    with data.build_index(out / "bulk") as index:
        rate = len(data.vectors) / (time.perf_counter() - started)
        return {"made by": "build", "rows/s": rate, **_evaluate_index(index, data, true_keys)}


def _upsert_batches(index: Index, count: int, get_vectors: Callable[[slice], Any]) -> np.ndarray:
    """Upsert the ids in range(`count`), and return the seconds of each batch."""

    def upsert_batch(rows: slice) -> None:
        index.upsert(range(rows.start, rows.stop), get_vectors(rows))

    return time_each(upsert_batch, make_slices(count, BATCH_SIZE))[1]


def _compare_cold_latency(paths: list[Path], data: Dataset, true_keys: np.ndarray) -> list[float]:
    """Return each index's cold ms at a measured recall of `_RECALL`, from interleaved sweeps."""
    curves: list[list[Metrics]] = [[] for _ in paths]
    with ExitStack() as cleanup:
        readers = [cleanup.enter_context(Index.open(path, io="direct")) for path in paths]
        for _, target in product(range(_SWEEP_ROUNDS), _SWEPT_RECALLS):
            for reader, points in zip(readers, curves, strict=True):
                search = partial(reader.search, k=_K, recall=target)
                results, seconds = time_each(search, data.queries)
                recall = data.evaluate_results(results, true_keys)
                points.append({"recall": recall, "mean_ms": 1e3 * seconds.mean()})
    return [interpolate_metric(points, _RECALL, "mean_ms") or np.nan for points in curves]


def measure_growth(data: Dataset, out: Path) -> Iterator[Metrics]:
    """Compare a bulk build with upserts of the same rows into an empty index."""
    (count, dim), true_keys = data.vectors.shape, data.compute_true_keys(_K)
    warm_kernels()  # or compilation would count toward the first tenth
    yield _measure_bulk_build(data, out, true_keys)
    started, dtype = time.perf_counter(), cast(Dtype, data.vectors.dtype.name)
    with Index.create(out / "incremental", dim, data.metric, dtype=dtype) as index:
        deciles = np.array_split(_upsert_batches(index, count, data.vectors.__getitem__), 10)
        index.settle()
        row = {"made by": "upserts", "rows/s": count / (time.perf_counter() - started)}
        row |= _evaluate_index(index, data, true_keys)
    built_ms, grown_ms = _compare_cold_latency([out / "bulk", index.path], data, true_keys)
    yield row | {
        "last tenth over first": deciles[-1].mean() / deciles[0].mean(),
        "latency over a build's, at equal recall": grown_ms / built_ms,
    }


def _rotate_vectors(vectors: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Rotate each vector by its fraction of 90 degrees, in each plane (i, i + dim // 2)."""
    half, angles = vectors.shape[1] // 2, np.pi / 2 * fractions[:, None]
    rotated = vectors.astype(np.float32)
    first, second = vectors[:, :half], vectors[:, half : 2 * half]
    rotated[:, :half] = np.cos(angles) * first - np.sin(angles) * second
    rotated[:, half : 2 * half] = np.sin(angles) * first + np.cos(angles) * second
    return rotated


def measure_churn(data: Dataset, out: Path) -> Iterator[Metrics]:
    """Replace every row twice, with a synthetic drift that ends orthogonal to the original."""
    count = len(data.vectors)
    drift = np.arange(2 * count).reshape(2, count) / (2 * count)
    query_drift = np.random.default_rng(0).choice(drift[1], len(data.queries))
    queries = _rotate_vectors(data.queries, query_drift)
    final = replace(data, vectors=_rotate_vectors(data.vectors, drift[1]), queries=queries)
    true_keys = final.compute_true_keys(_K)
    yield _measure_bulk_build(final, out, true_keys)
    with data.build_index(out / "churned", dtype="float32") as index:
        started = time.perf_counter()
        _upsert_batches(index, count, lambda i: _rotate_vectors(data.vectors[i], drift[0, i]))
        _upsert_batches(index, count, final.vectors.__getitem__)
        index.settle()
        row = {"made by": "replacing twice", "rows/s": 2 * count / (time.perf_counter() - started)}
        yield row | _evaluate_index(index, final, true_keys)


def _run_writer(path: Path, vectors: np.ndarray, stop: Any, rows_written: Any) -> None:
    rng = np.random.default_rng(0)
    with Index.open(path, writable=True) as index:
        while not stop.is_set():
            ids = rng.choice(len(index), BATCH_SIZE, replace=False)
            index.upsert(ids, vectors[rng.integers(len(vectors), size=BATCH_SIZE)])
            rows_written.value += BATCH_SIZE


def measure_mixed_load(data: Dataset, out: Path) -> Iterator[Metrics]:
    """Search on one thread while another thread or process replaces rows without throttling."""
    held_out = np.array(data.vectors[-len(data.vectors) // 5 :])
    context = multiprocessing.get_context("spawn")
    Index.build(out / "original", data.vectors[: -len(held_out)], metric=data.metric).close()
    for name, writer_type in (("a thread", threading.Thread), ("a process", context.Process)):
        with Index.open(out / "original") as original:
            original.backup(out / "index", overwrite=True)
        readers = {io: Index.open(out / "index", io=io) for io in ("direct", "cached")}
        idle_ms = {io: _measure_p99_ms(reader, data.queries, 3) for io, reader in readers.items()}
        stop, rows_written = context.Event(), context.Value("q", 0)
        writer = writer_type(target=_run_writer, args=(out / "index", held_out, stop, rows_written))
        writer.start()
        try:
            while not rows_written.value and writer.is_alive():
                time.sleep(0.05)
            for io, reader in readers.items():
                rows_before = rows_written.value
                busy_ms = _measure_p99_ms(reader, data.queries, _MIXED_SECONDS)
                rate = (rows_written.value - rows_before) / _MIXED_SECONDS
                row = {"writer": name, "io": io, "rows/s": rate, "idle p99 ms": idle_ms[io]}
                yield {**row, "busy p99 ms": busy_ms, "ratio": busy_ms / idle_ms[io]}
        finally:
            stop.set()
            writer.join()


def _measure_p99_ms(index: Index, queries: np.ndarray, duration: float) -> float:
    time_each(index.search, queries)  # warm-up
    deadline = time.monotonic() + duration
    timed_queries = takewhile(lambda _: time.monotonic() < deadline, cycle(queries))
    return 1e3 * float(np.percentile(time_each(index.search, timed_queries)[1], 99))

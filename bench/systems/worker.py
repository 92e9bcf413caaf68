"""Run one job in a separate process, so that its memory use is measured in isolation.

Usage: python -m systems.worker build|latency|throughput JOB.json RESULT.json
"""

import importlib
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .job import BatchSearch, Job, Search

WARM_UP_QUERIES = 20
MIN_BATCH_SECONDS = 0.05  # a faster batch is repeated
STARTED = time.perf_counter() - time.process_time()  # the process start, assuming no waits so far

Point = dict[str, Any]


def measure_build(adapter: Any, job: Job) -> dict[str, float]:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    adapter.build_index(job)
    files = [path for path in Path(job.directory).rglob("*") if path.is_file()]
    return {
        "seconds": time.perf_counter() - wall_start,
        "cpu_seconds": time.process_time() - cpu_start,
        "disk_bytes": sum(path.stat().st_blocks * 512 for path in files),
    }


def measure_latency(
    adapter: Any, job: Job, queries: np.ndarray, ids: np.ndarray
) -> Iterator[Point]:
    """Time each setting on one thread. `ids` holds the results of the point last yielded."""
    for setting in adapter.sweep_settings(replace(job, threads=1)):
        setting.search(queries[0])
        startup = time.perf_counter() - STARTED
        point = {"setting": setting.label, "startup_seconds": startup}
        yield point | time_queries(setting.search, queries, ids, job.cold)


def measure_throughput(
    adapter: Any, job: Job, queries: np.ndarray, ids: np.ndarray
) -> Iterator[Point]:
    """Like `measure_latency`, for each concurrent interface of each setting.

    One thread per core is also tried, because a system that polls the disk may be slower with more.
    """
    for thread_count in sorted({job.threads, job.threads * job.threads_per_core}):
        with ThreadPoolExecutor(thread_count) as pool:
            for setting in adapter.sweep_settings(replace(job, threads=thread_count)):
                interfaces = {"batch": setting.search_batch}
                if setting.releases_gil:
                    interfaces["calls"] = partial(
                        search_in_pool, pool, thread_count, setting.search
                    )
                for name, call in interfaces.items():
                    if call:
                        label = f"{setting.label}, {name} on {thread_count} threads"
                        yield {"setting": label} | time_batch(call, queries, ids, job.cold)


def search_in_pool(
    pool: ThreadPoolExecutor, thread_count: int, search: Search, queries: np.ndarray
) -> list[Any]:
    """Call `search` on each query, from threads that share one iterator of query indexes."""
    results: list[Any] = [None] * len(queries)
    indexes = iter(range(len(queries)))

    def search_remaining() -> None:
        for index in indexes:
            results[index] = search(queries[index])

    for future in [pool.submit(search_remaining) for _ in range(thread_count)]:
        future.result()
    return results


def time_queries(call: Search, queries: np.ndarray, ids: np.ndarray, cold: bool) -> Point:
    """Time `call` on each query, and write its results to `ids`."""
    for query in queries[-WARM_UP_QUERIES:] if cold else queries:
        call(query)
    seconds, list_count = np.empty(len(queries)), 0
    before = read_io_counters()
    for query_index, query in enumerate(queries):
        started = time.perf_counter()
        result = call(query)
        seconds[query_index] = time.perf_counter() - started
        store_ids(result, ids[query_index])
        if is_spann := hasattr(result, "cost"):
            list_count += result.cost.postings
    reads, bytes_read = (read_io_counters() - before) / len(queries)
    return {
        "mean_ms": 1e3 * float(seconds.mean()),
        "p50_ms": 1e3 * float(np.percentile(seconds, 50)),
        "p99_ms": 1e3 * float(np.percentile(seconds, 99)),
        "reads": reads,
        "kb": bytes_read / 1e3,
        "resident_bytes": psutil.Process().memory_info().rss,
        **({"lists": list_count / len(queries)} if is_spann else {}),
    }


def time_batch(call: BatchSearch, queries: np.ndarray, ids: np.ndarray, cold: bool) -> Point:
    """Time `call` on all queries, and write its results to `ids`. `mean_ms` is 1000 / QPS."""
    call(queries[-WARM_UP_QUERIES:] if cold else queries)
    before, query_count, started = read_io_counters(), 0, time.perf_counter()
    while True:
        results = call(queries)
        query_count += len(queries)
        if (seconds := time.perf_counter() - started) >= MIN_BATCH_SECONDS:
            break
    reads, bytes_read = (read_io_counters() - before) / query_count
    for query_index, result in enumerate(results):
        store_ids(result, ids[query_index])
    return {"mean_ms": 1e3 * seconds / query_count, "reads": reads, "kb": bytes_read / 1e3}


def read_io_counters() -> np.ndarray:
    """Return the read requests of the whole machine, and the bytes this process read from disk."""
    disks = psutil.disk_io_counters()
    return np.array([disks.read_count if disks else 0, psutil.Process().io_counters().read_bytes])


def store_ids(result: Any, row: np.ndarray) -> None:
    """Write the ids of one query's `result` to `row`, padded with -1."""
    if hasattr(result, "ids"):
        result = np.array(result.ids, np.uint64).view(np.int64)
    row[: len(result)], row[len(result) :] = result, -1


def run_sweep(action: str, adapter: Any, job: Job, result_file: str) -> list[Point]:
    """Return the points of the sweep `action`, each with the name of a file of its result ids."""
    queries = np.load(job.queries).astype(getattr(adapter, "QUERY_DTYPE", job.dtype))
    # Filled now, so that recording results does not count toward the system's memory.
    ids = np.full((len(queries), job.k), -1, np.int64)
    measure = measure_latency if action == "latency" else measure_throughput
    points: list[Point] = []
    for point in islice(measure(adapter, job, queries, ids), job.max_settings):
        point["ids_file"] = f"{result_file}.{len(points)}.npy"
        np.save(point["ids_file"], ids)
        points.append(point)
    return points


def run_job(action: str, job_file: str, result_file: str) -> None:
    job = Job(**json.loads(Path(job_file).read_text()))
    adapter = importlib.import_module(f".{job.adapter}", __package__)
    is_build = action == "build"
    result = (
        measure_build(adapter, job) if is_build else run_sweep(action, adapter, job, result_file)
    )
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    run_job(*sys.argv[1:])

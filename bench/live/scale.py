"""Build synthetic datasets of increasing size within a memory budget, and time cold searches."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import psutil

from ...errors import InvalidInputError, SpannError
from ...index import Index
from ..dataset import Dataset, compute_recall
from ..processes import call_in_subprocess, make_python_command
from ..report import interpolate_metric
from ..synthetic import GaussianMixture
from ..timing import Metrics, time_each

_K, _TINY_ROWS, _ROUNDS = 10, 5000, 3
_BUILD_OPTIONS = ("--metric=l2", "--memory=4GB")
_RECALL_TARGETS = (0.3, 0.6, 0.7, 0.8, 0.85, 0.9)


def measure_scale(data: Dataset, out: Path, sizes: Sequence[float]) -> Iterator[Metrics]:
    if data.metric == "dot":
        raise InvalidInputError("metric: the scale scenario takes l2 or cosine, received 'dot'")
    mixture = GaussianMixture(data.vectors)
    queries = mixture.sample_rows(len(data.queries), seed=0)
    Index.build(out / "tiny", data.vectors[:_TINY_ROWS], metric="l2").close()
    _, overhead_bytes = call_in_subprocess(_measure_reader, out / "tiny", queries)

    np.save(real := out / "real.npy", data.vectors)
    yield {"data": "real", **_measure_index([real], data.queries, out / "real", overhead_bytes)[0]}
    shutil.rmtree(out / "real")
    rerun_first = None
    for count in sorted({len(data.vectors), *map(int, sizes)}):
        files = list(mixture.write_samples(count, out))
        metrics, rerun = _measure_index(files, queries, out / str(count), overhead_bytes)
        # Disk speed drifts, so the smallest index is timed again after each larger one.
        ratio = metrics["cold ms"] / (rerun_first() if rerun_first else metrics)["cold ms"]
        yield {"data": "synthetic", **metrics, "over the smallest's": ratio}
        if rerun_first:
            shutil.rmtree(out / str(count))
        rerun_first = rerun_first or rerun


def _measure_index(
    files: list[Path], queries: np.ndarray, path: Path, overhead_bytes: int
) -> tuple[Metrics, Callable[[], Metrics]]:
    """Index `files` at `path`. Return the metrics, and a function to repeat the searches."""
    seconds, peak_bytes = _measure_build(path, files)
    with next(path.glob("*.mdb")).open("rb") as file:  # evict it from the page cache
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    open_seconds, resident_bytes = call_in_subprocess(_measure_reader, path, queries)
    true_distances = _compute_true_distances(files, queries)
    measure_cold = partial(_measure_cold_search, path, queries, true_distances)
    stats = Index.open(path).stats()
    return {
        "rows": stats.count,
        "build µs a row": 1e6 * seconds / stats.count,
        "peak MB": peak_bytes / 1e6,
        "disk B a row": stats.disk_bytes / stats.count,
        "RAM B a row": (resident_bytes - overhead_bytes) / (stats.count - _TINY_ROWS),
        "centroid B a row": stats.memory_bytes / stats.count,
        "cold open s": open_seconds,
        **measure_cold(),
    }, measure_cold


def _measure_build(path: Path, files: list[Path]) -> tuple[float, int]:
    """Return the build's seconds and its peak RSS, from VmHWM because sampling can miss a peak."""
    started = time.perf_counter()
    script = "import spann.cli; spann.cli.main(standalone_mode=False)\n"
    script += "print(open('/proc/self/status').read())"
    command = make_python_command("-c", script, "build", path, *files, *_BUILD_OPTIONS)
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        raise SpannError(f"the build of {path} failed with exit status {process.returncode}")
    peak_kilobytes = int(process.stdout.partition("VmHWM:")[2].split()[0])
    return time.perf_counter() - started, 1024 * peak_kilobytes


def _measure_reader(path: Path, queries: np.ndarray) -> tuple[float, int]:
    """Return the seconds to open the index at `path`, and the RSS after running `queries`."""
    from ... import factory  # noqa: F401 (Index.open imports it lazily, which must not be timed)

    (index,), seconds = time_each(partial(Index.open, io="direct"), [path])
    for query in queries:
        index.search(query, _K, 0.9)
    return seconds[0], psutil.Process().memory_info().rss


def _compute_true_distances(files: list[Path], queries: np.ndarray) -> np.ndarray:
    """Return each query's k smallest distances, rescoring each file's best 2k in float64."""
    best = np.zeros((len(queries), 0))
    for rows in map(np.load, files):
        _, nearest = faiss.knn(queries.astype(np.float32), rows.astype(np.float32), 2 * _K)
        distances = np.linalg.norm(rows[nearest] - queries[:, None].astype(np.float64), axis=2)
        best = np.sort(np.hstack([best, distances]), axis=1)[:, :_K]
    return best


def _measure_cold_search(path: Path, queries: np.ndarray, true_distances: np.ndarray) -> Metrics:
    points = []
    with Index.open(path, io="direct") as index:
        for target in _RECALL_TARGETS:
            search = partial(index.search, k=_K, recall=target)
            rounds = [time_each(search, queries) for _ in range(_ROUNDS)]
            results = rounds[0][0]
            recall = compute_recall((hits.scores for hits in results), true_distances, 1e-12)
            mean_ms = 1e3 * np.median([seconds.mean() for _, seconds in rounds])
            list_count = np.mean([hits.cost.postings for hits in results])
            points.append({"recall": recall, "mean_ms": mean_ms, "lists": list_count})
    return {
        "recall, asking 0.9": points[_RECALL_TARGETS.index(0.9)]["recall"],
        "lists": interpolate_metric(points, 0.9, "lists"),
        "cold ms": interpolate_metric(points, 0.9, "mean_ms"),
    }

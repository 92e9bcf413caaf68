"""The cost of a new filter and of one-row writes, which should not grow with the collection."""

import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ...index import Index
from ..dataset import Dataset
from ..servers import get_private_mb
from ..synthetic import GaussianMixture
from ..timing import Metrics, time_each

_BASE_ROWS, _MATCH_COUNT = 100_000, 1000
_DIM = 16  # few, so that reading the vectors hides no other cost
_CALLS_PER_ROUND, _ROUNDS, _TRACED_CALLS = 15, 5, 10


def _build_index(mixture: GaussianMixture, row_count: int, directory: Path) -> Index:
    """Index rows whose `group` and `rank` are unrelated to their vectors."""
    directory.mkdir()
    with (payloads := directory / "payloads.jsonl").open("w") as file:
        ranks = np.random.default_rng(0).permutation(row_count)
        file.writelines(f'{{"group":{rank // _MATCH_COUNT},"rank":{rank}}}\n' for rank in ranks)
    files = list(mixture.write_samples(row_count, directory))
    Index.build(directory / "index", files, payloads=payloads, metric="l2").close()
    index = Index.open(directory / "index", io="cached", writable=True)
    for key in ("group", "rank"):
        index.create_payload_index(key)
    return index


def _make_operations(index: Index, vectors: np.ndarray) -> dict[str, Callable[[int], Any]]:
    """Each operation takes a number below 100, and never gets the same one twice."""
    stride = len(index) // 100

    def search_range(number: int) -> Any:
        bounds = {"gte": number * stride, "lt": number * stride + _MATCH_COUNT}
        return index.search(vectors[number], filter={"key": "rank", "range": bounds})

    return {
        "new filter: match": lambda n: index.search(
            vectors[n], filter={"key": "group", "match": {"value": n * stride // _MATCH_COUNT}}
        ),
        "new filter: range": search_range,
        "upsert": lambda n: index.upsert(
            [n * stride], vectors[n : n + 1], [{"group": n, "rank": n * stride}]
        ),
        "payload update": lambda n: index.update_payload([n * stride + 1], {"group": n}),
    }


def _trace_peak_bytes(call: Callable[[int], Any], number: int) -> int:
    tracemalloc.start()
    call(number)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def measure_collection_size(data: Dataset, out: Path, sizes: Sequence[float]) -> Iterator[Metrics]:
    """Time each operation on synthetic collections of each size, which take turns."""
    mixture = GaussianMixture(data.vectors[:, :_DIM])
    counts = sorted({_BASE_ROWS, *(max(int(size), _BASE_ROWS) for size in sizes)})
    vectors = mixture.sample_rows(100, seed=0)
    with ExitStack() as cleanup:
        indexes = [cleanup.enter_context(_build_index(mixture, n, out / str(n))) for n in counts]
        operations = [_make_operations(index, vectors) for index in indexes]
        for name in operations[0]:
            calls = [by_name[name] for by_name in operations]
            calls[0](99)  # loads the kernels
            seconds, growth = (
                np.zeros((len(calls), _ROUNDS, _CALLS_PER_ROUND)),
                np.zeros(len(calls)),
            )
            for round_, numbers in enumerate(np.arange(seconds[0].size).reshape(_ROUNDS, -1)):
                for i, call in enumerate(calls):
                    before = get_private_mb(psutil.Process().memory_info())
                    seconds[i, round_] = time_each(call, numbers.tolist())[1]
                    growth[i] += get_private_mb(psutil.Process().memory_info()) - before
            traced = range(seconds[0].size, seconds[0].size + _TRACED_CALLS)
            peaks = np.median([[_trace_peak_bytes(call, n) for n in traced] for call in calls], 1)
            medians = np.median(seconds, axis=(1, 2))
            for i, count in enumerate(counts):
                yield {
                    "operation": name,
                    "rows": count,
                    "ms": 1e3 * medians[i],
                    "over the smallest's": medians[i] / medians[0],
                    "allocated kB": peaks[i] / 1e3,
                    "process growth MB": growth[i],
                }

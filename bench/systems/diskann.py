"""DiskANN, from the `diskannpy` wheel, with the paper's degree and code size."""

from functools import partial
from typing import Any

import diskannpy
import numpy as np

from .job import Job, Setting, Sweep

DIMENSIONS_PER_CODE_BYTE = 4
GIB = 2**30


def build_index(job: Job) -> None:
    code_bytes = max(job.dim // DIMENSIONS_PER_CODE_BYTE, 1)
    diskannpy.build_disk_index(
        data=job.base,
        vector_dtype=np.dtype(job.dtype).type,
        distance_metric="mips" if job.metric == "dot" else "l2",
        index_directory=job.directory,
        graph_degree=64,
        complexity=100,
        # The 0.1% margin prevents rounding from shortening each code by a byte.
        search_memory_maximum=1.001 * job.count * code_bytes / GIB,
        build_memory_maximum=16.0,
        num_threads=job.threads,
    )


def sweep_settings(job: Job) -> Sweep:
    # With num_threads=1, loading the node cache hangs. Each query still runs on one thread.
    index = diskannpy.StaticDiskIndex(
        job.directory, max(job.threads, 2), num_nodes_to_cache=job.count // 1000
    )

    def search_query(size: int, beam: int, query: np.ndarray) -> Any:
        return index.search(query, job.k, size, beam).identifiers

    def search_batch(size: int, beam: int, queries: np.ndarray) -> Any:
        return index.batch_search(queries, job.k, size, job.threads, beam).identifiers

    for beam, size in job.make_beam_grid((2, 4, 8), (10, 14, 20, 30, 50, 80, 140, 280)):
        calls = partial(search_query, size, beam), partial(search_batch, size, beam)
        yield Setting(f"L={size} beam={beam}", *calls)

"""SymphonyQG in RAM, from the `rabitqlib` wheel, with the settings of its authors' benchmark."""

from functools import partial
from typing import Any

import numpy as np
from rabitqlib import SymqgIndex

from .job import Job, Setting, Sweep

QUERY_DTYPE = "float32"
INDEX_FILE = "index.symqg"


def build_index(job: Job) -> None:
    metric = "ip" if job.metric == "dot" else "l2"
    degree = job.options["degree"]
    index = SymqgIndex(job.dim, max_degree=degree, ef_construction=200, metric=metric, seed=0)
    index.add(np.asarray(job.map_vectors(), np.float32), num_threads=job.threads)
    index.save(f"{job.directory}/{INDEX_FILE}")


def sweep_settings(job: Job) -> Sweep:
    index = SymqgIndex.load(f"{job.directory}/{INDEX_FILE}")

    def search_query(size: int, query: np.ndarray) -> Any:
        return index.search(query[None], job.k, size)[0][0]

    def search_batch(size: int, queries: np.ndarray) -> Any:
        return index.search(queries, job.k, size, num_threads=job.threads)[0]

    for size in job.scale_sizes(10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320, 480, 800):
        yield Setting(
            f"ef={size}",
            partial(search_query, size),
            partial(search_batch, size),
            releases_gil=True,
        )

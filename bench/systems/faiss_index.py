"""faiss in RAM: HNSW, or IVF with 4-bit fast-scan codes refined by the full vectors."""

import math
from typing import Any

import faiss
import numpy as np

from .job import Job, Setting, Sweep

QUERY_DTYPE = "float32"
INDEX_FILE, ROWS_PER_ADD = "index.faiss", 100_000


def build_index(job: Job) -> None:
    metric = faiss.METRIC_INNER_PRODUCT if job.metric == "dot" else faiss.METRIC_L2
    vectors = job.map_vectors()
    if job.options["kind"] == "hnsw":
        index = faiss.index_factory(job.dim, "HNSW32", metric)
        index.hnsw.efConstruction = 100
    else:
        list_count = min(round(4 * math.sqrt(job.count)), job.count // 40)
        subvectors = job.dim // 2 if job.dim % 2 == 0 else job.dim
        index = faiss.index_factory(job.dim, f"IVF{list_count},PQ{subvectors}x4fs,RFlat", metric)
        index.train(vectors[:: max(job.count // (40 * list_count), 1)].astype(np.float32))
    for start in range(0, job.count, ROWS_PER_ADD):
        index.add(vectors[start : start + ROWS_PER_ADD].astype(np.float32))
    faiss.write_index(index, f"{job.directory}/{INDEX_FILE}")


def sweep_settings(job: Job) -> Sweep:
    index = faiss.read_index(f"{job.directory}/{INDEX_FILE}")
    if job.options["kind"] == "hnsw":
        sizes = job.scale_sizes(10, 16, 24, 32, 48, 64, 128, 256)
        settings = [f"efSearch={size}" for size in sizes]
    else:
        nprobes = (8, 16, 32, 64, 128, 256)
        settings = [f"nprobe={n},k_factor_rf={factor}" for factor in (4, 12) for n in nprobes]

    def search_query(query: np.ndarray) -> Any:
        return index.search(query[None], job.k)[1][0]

    for setting in settings:
        faiss.ParameterSpace().set_index_parameters(index, setting)
        yield Setting(setting, search_query, lambda queries: index.search(queries, job.k)[1])

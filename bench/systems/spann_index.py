"""SPANN, through its public search API, and its ablation variants."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from spann import Hits, Index
from spann.config import BuildSettings, IoMode, SearchSettings
from spann.dense.centroids.search import GraphSearchState, find_nearest_centroids
from spann.dense.search.executor import QueryExecutor
from spann.dense.search.planner import plan_search
from spann.dense.search.workspace import ResultBuffer, SearchParams
from spann.ingest.sources import open_source
from spann.shard import builder
from spann.storage.directory import IndexDirectory
from spann.system import get_core_count

from .job import Job, Setting, Sweep

# A target is a lower bound, which ordinary queries exceed, so a measured 0.9 needs a far lower one.
RECALL_SETTINGS = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995)


def build_index(job: Job) -> None:
    settings = BuildSettings.parse(metric=job.metric, **job.options.get("build", {}))
    build_input = builder.make_build_input(open_source(job.base), job.metric)
    builder.build_index(Path(job.directory), build_input, settings, overwrite=False)


def sweep_settings(job: Job) -> Sweep:
    io: IoMode = "direct" if job.cold else "cached"
    if job.options.get("rule") == "epsilon":
        yield from _sweep_epsilon(job, io)
        return
    index = Index.open(job.directory, io=io)
    if job.options.get("rule") == "fixed":
        for nprobe in (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 96, 128):
            yield Setting(f"nprobe={nprobe}", partial(index.search, k=job.k, nprobe=nprobe))
        return
    caller_count = max(job.threads // get_core_count(), 1)  # each batch has a thread per core
    with ThreadPoolExecutor(caller_count) as pool:

        def search_batch(recall: float, queries: np.ndarray) -> list[Hits]:
            search_part = partial(index.search_batch, k=job.k, recall=recall)
            parts = pool.map(search_part, np.array_split(queries, caller_count))
            return [hits for part in parts for hits in part]

        for recall in RECALL_SETTINGS:
            search = partial(index.search, k=job.k, recall=recall)
            yield Setting(
                f"recall={recall}", search, partial(search_batch, recall), releases_gil=True
            )


def _sweep_epsilon(job: Job, io: IoMode) -> Sweep:
    """Sweep the paper's pruning rule.

    It skips a centroid whose squared distance exceeds 1 + epsilon times that of the nearest.
    """
    with IndexDirectory(Path(job.directory)).begin_read() as txn:
        executor = QueryExecutor(txn, io, None)
        _, space, centroids, _ = executor.searcher.snapshot

        def search_query(
            params: SearchParams, state: GraphSearchState, ratio: float, query: np.ndarray
        ) -> Hits:
            route = np.full((1, params.initial_lists), -1)
            find_nearest_centroids(centroids, state, space.project_rows(query[None]), route)
            distances = (route[route >= 0] >> 32).astype(np.int32).view(np.float32)
            params = params._replace(initial_lists=int((distances <= ratio * distances[0]).sum()))
            results = ResultBuffer.allocate(1, job.k)
            executor.searcher.search_into(query[None].astype(np.float64), params, results)
            return executor.make_hits(results, with_payloads=False)[0]

        for nprobe in (8, 16, 32, 128):
            plan = plan_search(txn.version, SearchSettings(k=job.k, nprobe=nprobe))
            assert plan is not None
            state = GraphSearchState.allocate(centroids, 2 * nprobe)
            for epsilon in (0.15, 0.3, 0.45, 0.7):
                search = partial(search_query, plan, state, 1 + epsilon)
                yield Setting(f"epsilon={epsilon} of {nprobe}", search)

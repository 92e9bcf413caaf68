"""The measured recall and cost of each recall target, by kind of query and by k."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from ...index import Index
from ..dataset import Dataset
from ..launcher import SPANN, Worker
from ..timing import Metrics

_K_VALUES, _RECALL_TARGETS = (1, 10, 100), (0.8, 0.9, 0.95, 0.99)
_DIRECT_QUERIES = 100


def derive_query_kinds(queries: np.ndarray) -> dict[str, np.ndarray]:
    """Return `queries` and three harder kinds, in float64.

    The calibration derives its own kinds in other ways, so these test how it generalizes.
    """
    rng, vectors = np.random.default_rng(0), queries.astype(np.float64)
    # A Gaussian vector with this standard deviation has the mean norm of the queries.
    scale = np.linalg.norm(vectors, axis=1).mean() / np.sqrt(vectors.shape[1])
    return {
        "ordinary": vectors,
        "mixed": (vectors + np.roll(vectors, 1, axis=0)) / 2,
        "noisy": vectors + rng.normal(scale=1.5 * scale, size=vectors.shape),
        "shifted": 0.6 * vectors + rng.normal(scale=scale, size=vectors.shape[1]),
    }


def measure_recall(data: Dataset, _: Path, builds_directory: Path) -> Iterator[Metrics]:
    """Search the default benchmark's index in `builds_directory`, which is built if absent."""
    Worker(SPANN, data, builds_directory).build_index()
    path = builds_directory / SPANN.name / "index"
    with Index.open(path, io="cached") as cached, Index.open(path, io="direct") as direct:
        for kind, queries in derive_query_kinds(data.queries).items():
            workload = replace(data, queries=queries)
            true_keys = workload.compute_true_keys(max(_K_VALUES))
            for k, target in product(_K_VALUES, _RECALL_TARGETS):
                results = cached.search_batch(queries, k, target)
                # Only single direct searches show what the disk reads: a cached one counts no
                # padding between rows, and a direct batch shares reads among its queries.
                sample = [direct.search(query, k, target) for query in queries[:_DIRECT_QUERIES]]
                yield {
                    "queries": kind,
                    "k": k,
                    "target": target,
                    "recall": workload.evaluate_results(results, true_keys[:, :k]),
                    "lists": np.mean([hits.cost.postings for hits in results]),
                    "kB": np.mean([hits.cost.bytes_read for hits in sample]) / 1e3,
                }

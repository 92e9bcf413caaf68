"""Measure recall against exact search, on any reader."""

import time
from collections.abc import Sequence

import numpy as np

from ..config import SearchOptions
from ..dense.search.calibration import count_matches
from ..results import Hits, Id
from .reader import PointReader
from .scores import exclude_id, get_score_sign


def compute_recall(hits: Hits, exact_keys: np.ndarray, metric: str) -> float:
    """`exact_keys` are the neighbors' scores times `get_score_sign`. Ties do not lower recall."""
    if not len(exact_keys):
        return 1.0
    keys = get_score_sign(metric) * np.array([hits.scores])
    return min(float(count_matches(keys, exact_keys[-1:])[0]) / len(exact_keys), 1.0)


def measure_recall(
    reader: PointReader, queries: np.ndarray, query_ids: list[Id], k: int, targets: Sequence[float]
) -> list[dict[str, float]]:
    """Return the mean recall, latency and cost of each recall target.

    `query_ids` are the queries' own ids, if they are points that `reader` can return. Each search
    then asks for one more hit, and the query's own does not count.
    """

    def drop_own_hits(results: list[Hits]) -> list[Hits]:
        pairs = zip(results, query_ids, strict=True)
        return [exclude_id(hits, id_, k) for hits, id_ in pairs] if query_ids else results

    options, points = SearchOptions(k + bool(query_ids), with_payloads=False), []
    exact = drop_own_hits(reader.search_batch(queries, options._replace(exact=True)))
    exact_keys = [get_score_sign(reader.metric) * np.array(hits.scores) for hits in exact]
    for target in targets if any(exact) else ():
        options, started = options._replace(recall=target), time.perf_counter()
        results = [reader.search(query, options) for query in queries]
        milliseconds = 1e3 * (time.perf_counter() - started) / len(queries)
        pairs = zip(drop_own_hits(results), exact_keys, strict=True)
        recall = float(np.mean([compute_recall(*pair, reader.metric) for pair in pairs]))
        lists, byte_count, _, shards = np.mean([hits.cost for hits in results], axis=0).tolist()
        costs = {"ms": milliseconds, "lists": lists, "bytes": byte_count, "shards": shards}
        points.append({"target": target, "recall": recall, **costs})
    return points

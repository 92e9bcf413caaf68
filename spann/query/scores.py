"""Order, merge and compare hits by their scores."""

import numpy as np

from ..ingest.records import hash_ids
from ..results import Hits, sum_costs


def get_score_sign(metric: str) -> int:
    """Return the factor that turns a score into a key, of which smaller is nearer."""
    return 1 if metric == "l2" else -1


def normalize_vectors(vectors: np.ndarray, metric: str = "cosine") -> np.ndarray:
    """Return float64 vectors, which under cosine have unit length."""
    vectors = np.asarray(vectors, np.float64)
    if metric != "cosine":
        return vectors
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-300)


def concatenate_hits(results: list[Hits]) -> Hits:
    return Hits(
        [id_ for hits in results for id_ in hits.ids],
        [score for hits in results for score in hits.scores],
        [payload for hits in results for payload in hits.payloads],
        sum_costs(hits.cost for hits in results),
        tuple(sorted({shard for hits in results for shard in hits.missing_shards})),
    )


def merge_hits(results: list[Hits], metric: str, k: int | None = None) -> Hits:
    """Return the best `k` distinct hits, with ties in the order that one index gives them."""
    if len(results) == 1:
        return results[0]
    hits, sign = concatenate_hits(results), get_score_sign(metric)
    distinct = {id_: position for position, id_ in enumerate(hits.ids)}
    order = list(distinct.values())
    if len({hits.scores[position] for position in order}) < len(order):
        order = [order[i] for i in hash_ids(distinct).argsort().tolist()]
    order.sort(key=hits.scores.__getitem__, reverse=sign < 0)
    return hits.take(order[:k])


def apply_threshold(hits: Hits, threshold: float | None, metric: str) -> Hits:
    """Keep the hits that score strictly better than `threshold`."""
    if threshold is None:
        return hits
    sign = get_score_sign(metric)
    return hits.take([i for i, score in enumerate(hits.scores) if sign * score < sign * threshold])


def exclude_id(hits: Hits, excluded_id: object, k: int) -> Hits:
    """Return the first `k` hits other than `excluded_id`."""
    return hits.take([i for i, id_ in enumerate(hits.ids) if id_ != excluded_id][:k])

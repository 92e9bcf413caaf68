"""Find the points with the highest scores. For a score that is no distance, by its gradient."""

from collections.abc import Sequence
from heapq import heappush, heapreplace
from itertools import count
from typing import NamedTuple

import numpy as np

from ...config import SearchOptions
from ...parallel import make_slices
from ...results import Cost, Filter, Id, Payload, Row, sum_costs
from ..reader import PointReader
from ..scores import normalize_vectors
from .regression import Scorer

ROWS_PER_BATCH = 8192
_CENTROID_COUNT, _LLOYD_STEPS, _BACKGROUND_STARTS = 32, 3, 512
_MAX_ROUNDS, _CONVERGED_FRACTION = 12, 0.02
_RECALL, _STEP_SIZE = 0.8, 3.0


def stack_vectors(rows: Sequence[Row], metric: str) -> np.ndarray:
    return normalize_vectors(np.array([row.vector for row in rows]), metric)


class Member(NamedTuple):
    score: float
    tiebreaker: int  # keeps ties in arrival order, so that later fields are never compared
    id: Id
    payload: Payload | None
    vector: np.ndarray | None


class Audience:
    """The `size` candidates with the highest scores, apart from those in `excluded_ids`."""

    def __init__(self, score: Scorer, metric: str, size: int, excluded_ids: Sequence[Id]) -> None:
        self.score, self.metric, self.size = score, metric, size
        self.members: list[Member] = []  # a min-heap
        self.excluded_ids, self.cost = set(excluded_ids), Cost(0, 0, 0)
        self._tiebreakers = count(0, -1)

    def add_candidates(self, rows: Sequence[Row], keep_vectors: bool = False) -> int:
        """Return how many of `rows` became members."""
        if not (rows := [row for row in rows if row.id not in self.excluded_ids]):
            return 0
        vectors, members, added = stack_vectors(rows, self.metric), self.members, 0
        scores = self.score(vectors)
        for i in np.argsort(-scores, kind="stable")[: self.size].tolist():
            if (is_full := len(members) == self.size) and scores[i] <= members[0].score:
                break
            vector, row = vectors[i].astype(np.float32) if keep_vectors else None, rows[i]
            member = Member(float(scores[i]), next(self._tiebreakers), row.id, row.payload, vector)
            (heapreplace if is_full else heappush)(members, member)
            added += 1
        return added


def _compute_centroids(vectors: np.ndarray) -> np.ndarray:
    count = min(_CENTROID_COUNT, len(vectors))
    means = vectors[np.linspace(0, len(vectors) - 1, count, dtype=int)]
    for _ in range(_LLOYD_STEPS):
        labels = (np.square(means).sum(1) - 2 * np.einsum("nd,kd->nk", vectors, means)).argmin(1)
        means = np.array([vectors[labels == label].mean(0) for label in np.unique(labels)])
    return means


def search_candidates(
    reader: PointReader, audience: Audience, queries: np.ndarray, options: SearchOptions
) -> int:
    """Score the hits of `queries`, and return how many became members."""
    results = reader.search_batch(queries, options._replace(with_payloads=False))
    costs = [audience.cost, *(hits.cost for hits in results)]
    audience.cost = sum_costs(costs)._replace(shards=max(cost.shards for cost in costs))
    ids = dict.fromkeys(id_ for hits in results for id_ in hits.ids)
    new_ids, added = [id_ for id_ in ids if id_ not in audience.excluded_ids], 0
    for part in make_slices(len(new_ids), ROWS_PER_BATCH):
        added += audience.add_candidates([*filter(None, reader.retrieve(new_ids[part]))], True)
    audience.excluded_ids.update(new_ids)
    return added


def search_by_gradient(
    reader: PointReader,
    audience: Audience,
    seeds: np.ndarray,
    background: np.ndarray,
    filter_: Filter | None,
) -> None:
    """Search near the seeds, then along the gradient from the members, until few more are found."""
    step_size = _STEP_SIZE * np.sqrt(background.var(0).sum())

    def ascend_gradient(points: np.ndarray) -> np.ndarray:
        directions = normalize_vectors(audience.score.compute_gradient(points))
        return points + step_size * directions if reader.metric == "l2" else directions

    # A trained scorer may have maxima far from any seed; the best background rows lead to them.
    starts = background[np.argsort(-audience.score(background), kind="stable")[:_BACKGROUND_STARTS]]
    queries = np.concatenate([_compute_centroids(seeds), ascend_gradient(starts)])
    for round_number in range(_MAX_ROUNDS):
        k = audience.size if round_number else -(-audience.size // len(queries))
        added = search_candidates(
            reader, audience, queries, SearchOptions(k, _RECALL, filter=filter_)
        )
        has_converged = round_number > 1 and added <= _CONVERGED_FRACTION * audience.size
        if has_converged or not audience.members:
            return
        vectors = np.array([member.vector for member in sorted(audience.members)], np.float64)
        queries = ascend_gradient(_compute_centroids(vectors))

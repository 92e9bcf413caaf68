"""Choose the candidates whose stored vectors a query reads next."""

import numpy as np

from ...kernels.jit import inline, jitable
from ...kernels.topk import push_value
from ..centroids.search import unpack_distance
from .candidates import SIZE, Candidates, partition_best, unpack_index

_TAIL_DECAY = 1.7  # of the log of the normal tail probability, per standard deviation


@inline
def _select_candidate(candidates: Candidates, index: int, count: int) -> None:
    push_value(candidates.selected, count, candidates.records[index].row)
    candidates.is_scored[index] = 1


@jitable
def select_best(candidates: Candidates, beam: int, count: int) -> int:
    """Add the unscored among the `beam` best to `count` selected ones. Return the new count."""
    for packed in candidates.pool[: partition_best(candidates, beam)]:
        if not candidates.is_scored[unpack_index(packed)]:
            _select_candidate(candidates, unpack_index(packed), count)
            count += 1
    return count


@jitable
def count_unscored(candidates: Candidates, beam: int) -> int:
    """Return how many of the `beam` best candidates are unscored."""
    count = 0
    for packed in candidates.pool[: partition_best(candidates, beam)]:
        count += not candidates.is_scored[unpack_index(packed)]
    return count


@jitable
def measure_exposure(candidates: Candidates, k: int) -> tuple[float, float]:
    """Return the k-th best distance, and how many of the k best are about as far as that.

    An estimate of such a row can easily exceed the k-th distance. A row that is nearer, by some
    standard errors, counts exponentially less.
    """
    if partition_best(candidates, k) < k:
        return np.inf, 0.0
    limit, exposure = unpack_distance(candidates.pool[k - 1]), 0.0
    for packed in candidates.pool[:k]:
        gap = (limit - unpack_distance(packed)) / candidates.deviations[unpack_index(packed)]
        exposure += np.exp(-_TAIL_DECAY * gap)
    return limit, exposure


@inline
def compute_normal_quantile(tail: float) -> float:
    """Return the z that a standard normal value exceeds with probability `tail`, and at least 0.

    The error is under 0.003 (Abramowitz and Stegun, 26.2.22).
    """
    t = np.sqrt(-2 * np.log(min(max(tail, 1e-12), 0.5)))
    return t - (2.30753 + 0.27061 * t) / (1 + 0.99229 * t + 0.04481 * t * t)


@inline
def _is_uncertain(candidates: Candidates, index: int, limit: np.float32, z: np.float32) -> bool:
    is_within = candidates.distances[index] - z * candidates.deviations[index] <= limit
    return is_within & (candidates.is_scored[index] == 0)


@jitable
def has_uncertain(candidates: Candidates, limit: float, z: float) -> bool:
    """Return whether an unscored candidate is within `z` standard errors of `limit`."""
    count = 0
    for index in range(candidates.counts[SIZE]):
        count += _is_uncertain(candidates, index, np.float32(limit), np.float32(z))
    return count > 0


@jitable
def select_uncertain(candidates: Candidates, limit: float, z: float, count: int) -> int:
    """Add those candidates to `count` selected ones, and return the new count."""
    for index in range(candidates.counts[SIZE]):
        if _is_uncertain(candidates, index, np.float32(limit), np.float32(z)):
            _select_candidate(candidates, index, count)
            count += 1
    return count

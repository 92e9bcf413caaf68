"""The rows that a query has seen in lists, and what they say about those that it has not seen.

A row has copies in several posting lists, and is in the neighbor lists of several rows. Each
*sighting* gives another estimate of its distance, and shows how easy the row was to find.
"""

from typing import NamedTuple

import numpy as np

from ...kernels.jit import inline, jitable, to_int64
from ...kernels.topk import select_smallest
from ..centroids.search import unpack_distance

NEIGHBOR_LIST = -1
"""The rank of a sighting in a row's neighbor list."""

_CANDIDATE = np.dtype(
    [
        ("row", np.int64),
        ("weight", np.float64),  # the sum of the estimates' inverse variances
        ("weighted_sum", np.float64),  # of the estimates
        ("rank_product", np.float64),  # of 0.5 + the rank of each posting list that held it
        ("link_count", np.float32),  # sightings in neighbor lists, where a short link counts less
        ("last_rank", np.int32),
        ("bucket", np.int32),
        ("sightings", np.uint8),
        ("list_sightings", np.uint8),  # those in posting lists
    ],
    align=True,
)
_INDEX_BITS = 27  # the other bits of a bucket hold a row

SIZE, _POOL_SIZE = range(2)

_MAX_SIGHTINGS = 30  # more would change no decision
_ERROR_CORRELATION = 0.25
"""Of two estimates for one row, whose codes are relative to different centroids."""
_CAUTION = 0.7
"""The lowest estimates are mostly too low, so candidates rank by this many standard errors more."""
_FULL_LINK_RATIO = 0.67
"""A link counts fully from this squared length, relative to its row's distance from the query.

Near duplicates all link to each other, which says nothing about the other rows around a query.
"""
_LINK_EXPONENT = 1.2


class Candidates(NamedTuple):
    """The *tracked* candidates are the best `tracked_count`, by a cautious distance."""

    tracked_count: int
    records: np.ndarray  # (capacity,) _CANDIDATE. At the capacity, further rows are lost.
    distances: np.ndarray  # (capacity,) float32: the mean estimate of each squared distance
    deviations: np.ndarray  # (capacity,) float32: its standard error
    is_scored: np.ndarray  # (capacity,) uint8
    buckets: np.ndarray  # (power of 2,) int64: a hash table of `1 + row << _INDEX_BITS | index`
    # (capacity,) int64: `cautious distance as float32 << 32 | index`, of the tracked candidates as
    # of the last `rank_candidates`, and of new ones within the bound
    pool: np.ndarray
    bound: np.ndarray  # (1,) float32: the worst tracked candidate's cautious distance
    counts: np.ndarray  # (2,) int64: the candidates, and the entries of `pool`
    selected: np.ndarray  # (capacity,) int64: a min-heap of the rows to score exactly

    @staticmethod
    def allocate(tracked_count: int, capacity: int) -> Candidates:
        return Candidates(
            tracked_count=tracked_count,
            records=np.empty(capacity, _CANDIDATE),
            distances=np.empty(capacity, np.float32),
            deviations=np.empty(capacity, np.float32),
            is_scored=np.empty(capacity, np.uint8),
            buckets=np.zeros(1 << capacity.bit_length(), np.int64),
            pool=np.empty(capacity, np.int64),
            bound=np.zeros(1, np.float32),
            counts=np.zeros(2, np.int64),
            selected=np.empty(capacity, np.int64),
        )


@jitable
def clear_candidates(candidates: Candidates) -> None:
    for i in range(candidates.counts[SIZE]):
        candidates.buckets[np.uint32(candidates.records[i].bucket)] = 0
    candidates.counts[SIZE] = candidates.counts[_POOL_SIZE] = 0
    candidates.bound[0] = np.inf


@inline
def is_full(candidates: Candidates) -> bool:
    return candidates.counts[SIZE] == len(candidates.records)


@inline
def _find_bucket(candidates: Candidates, row: int) -> tuple[int, int]:
    """Return the bucket of `row` and its index, or the empty bucket where it belongs and 0."""
    buckets, tag = candidates.buckets, np.uint64(row + 1) << np.uint64(_INDEX_BITS)
    bucket = row * 0x2545F4914F6CDD1D >> 32
    while True:
        bucket &= len(buckets) - 1
        # One comparison covers both outcomes, so its branch is predictable.
        content = np.uint64(buckets[np.uint64(bucket)])
        index = min(content, content ^ tag)
        if index < np.uint64(1 << _INDEX_BITS):
            return bucket, to_int64(index)
        bucket += 1


@inline
def _pack_candidate(candidates: Candidates, index: int) -> int:
    i = np.uint64(index)
    caution = np.float32(_CAUTION) * np.float32(1 - candidates.is_scored[i])
    key = candidates.distances[i] + caution * candidates.deviations[i]
    return to_int64(np.float32(max(key, np.float32(0))).view(np.int32)) << 32 | index


@inline
def unpack_index(packed: int) -> int:
    return packed & 0xFFFFFFFF


@inline
def _pack_bound(bound: float) -> int:
    return to_int64(np.float32(bound).view(np.int32)) << 32 | 0xFFFFFFFF


@inline
def add_sighting(
    candidates: Candidates,
    row: int,
    estimate: float,
    deviation: float,
    rank: int,
    length_ratio: float,
) -> None:
    """Record that the list of `rank` estimates the squared distance of `row` as `estimate`.

    `length_ratio` is the row's squared distance from the list's centroid, over the query's.
    Whether a row is new is unpredictable, so nothing branches on it.
    """
    if is_full(candidates):
        return
    (bucket, index), size = _find_bucket(candidates, row), candidates.counts[SIZE]
    unused, is_new = candidates.records[np.uint64(size)], candidates.buckets[np.uint64(bucket)] == 0
    unused.row, unused.bucket, unused.last_rank = row, bucket, NEIGHBOR_LIST
    unused.weight = unused.weighted_sum = unused.link_count = 0.0
    unused.sightings = unused.list_sightings = candidates.is_scored[np.uint64(size)] = 0
    unused.rank_product, index = 1.0, index | size & -to_int64(is_new)
    candidates.buckets[np.uint64(bucket)] = row + 1 << _INDEX_BITS | index
    candidates.counts[SIZE], record = size + is_new, candidates.records[np.uint64(index)]
    # A posting list may still hold a stale entry beside the new one.
    if record.sightings == _MAX_SIGHTINGS or NEIGHBOR_LIST < rank == record.last_rank:
        return
    if rank == NEIGHBOR_LIST:
        record.link_count += min(length_ratio * (1 / _FULL_LINK_RATIO), 1.0)
    else:
        record.rank_product *= rank + 0.5
        record.list_sightings += 1
        record.last_rank = rank
    weight = 1 / (deviation * deviation)
    record.weight += weight
    record.weighted_sum += estimate * weight
    if not candidates.is_scored[np.uint64(index)]:
        variance, correlation = 1 / record.weight, _ERROR_CORRELATION * record.sightings
        candidates.distances[np.uint64(index)] = record.weighted_sum * variance
        candidates.deviations[np.uint64(index)] = np.sqrt(variance * (1 + correlation))
    record.sightings += 1


@inline
def set_distance(candidates: Candidates, row: int, distance: float) -> None:
    """Replace the estimates for the candidate `row` with its exact squared `distance`."""
    candidates.distances[_find_bucket(candidates, row)[1]] = distance


@inline
def _add_to_pool(candidates: Candidates, start: int, max_packed: int) -> None:
    size = candidates.counts[_POOL_SIZE]
    for index in range(start, candidates.counts[SIZE]):
        candidates.pool[np.uint64(size)] = packed = _pack_candidate(candidates, index)
        size += packed <= max_packed
    candidates.counts[_POOL_SIZE] = size


@jitable
def _shrink_pool(candidates: Candidates) -> None:
    count = candidates.tracked_count
    if candidates.counts[_POOL_SIZE] >= count:
        select_smallest(candidates.pool, candidates.counts[_POOL_SIZE], count)
        candidates.counts[_POOL_SIZE] = count
        candidates.bound[0] = unpack_distance(candidates.pool[count - 1])


@inline
def tighten_bound(candidates: Candidates, first_new: int) -> None:
    """Account for the candidates from index `first_new`, in constant amortized time for each."""
    _add_to_pool(candidates, first_new, _pack_bound(candidates.bound[0]))
    if 2 * candidates.counts[_POOL_SIZE] > 3 * candidates.tracked_count:
        _shrink_pool(candidates)


@jitable
def rank_candidates(candidates: Candidates) -> None:
    """Track the best candidates by their current estimates."""
    max_packed = _pack_bound(np.inf)
    if candidates.counts[_POOL_SIZE] >= candidates.tracked_count:
        max_packed = 0  # any `tracked_count` candidates give an upper bound
        for i in range(candidates.tracked_count):
            index = unpack_index(candidates.pool[i])
            max_packed = max(max_packed, _pack_candidate(candidates, index))
    candidates.counts[_POOL_SIZE] = 0
    _add_to_pool(candidates, 0, max_packed)
    _shrink_pool(candidates)


@inline
def partition_best(candidates: Candidates, count: int) -> int:
    """Move the best `count` tracked candidates to the front of the pool, with the worst last.

    Return their number, which may be smaller. Call `rank_candidates` first.
    """
    size = candidates.counts[_POOL_SIZE]
    select_smallest(candidates.pool, size, min(count, size))
    return min(count, size)


@jitable
def compute_miss_score(
    candidates: Candidates, list_count: int, linked_rows: int, linked_weight: float
) -> float:
    """Return how narrowly the tracked candidates were found, after `list_count` posting lists.

    If many were seen only once, and late, then many as good are still unseen (compare the
    Good-Turing estimate). A candidate's score starts at 2. A sighting in a posting list multiplies
    it by half the square root of that list's relative rank, and one in a neighbor list by 0.3.
    The rows below `linked_rows` count `linked_weight` times.
    """
    total = float(candidates.tracked_count - candidates.counts[_POOL_SIZE])
    for i in range(candidates.counts[_POOL_SIZE]):
        record = candidates.records[unpack_index(candidates.pool[i])]
        product = record.rank_product
        for _ in range(record.list_sightings):
            product *= 0.25 / list_count
        score = min(2 * np.sqrt(product) * np.exp(-_LINK_EXPONENT * record.link_count), 1.0)
        total += score * (linked_weight if record.row < linked_rows else 1.0)
    return total / candidates.tracked_count

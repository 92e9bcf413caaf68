"""Assign every row one primary list, from which it is never dropped."""

from collections.abc import Callable

import numpy as np

from ...kernels.jit import kernel, to_int64
from ...parallel import map_chunks
from ..centroids.search import GraphSearchState, find_nearest_centroids, unpack_centroid
from ..centroids.vectors import Centroids

_BEAM = 16
_CANDIDATE_COUNT = 4


def label_rows(sizes: np.ndarray, max_lists: int, row_count: int) -> np.ndarray:
    """Return each row's list: one for each of the `max_lists` largest clusters, otherwise -1."""
    largest = np.sort(np.argsort(-sizes, kind="stable")[:max_lists])
    list_ids, labels = np.full(len(sizes), -1, np.int32), np.full(row_count, -1, np.int32)
    list_ids[largest] = np.arange(len(largest))
    labels[: sizes.sum()] = np.repeat(list_ids, sizes)
    return labels


def compute_means(points: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Return the mean of each of `count` clusters, or zero for an empty one. Skip labels of -1."""
    means = np.zeros((count, points.shape[1]), np.float32)
    _accumulate_means(points, labels, np.zeros(count, np.int64), means)
    return means


@kernel
def _accumulate_means(
    points: np.ndarray, labels: np.ndarray, counts: np.ndarray, means: np.ndarray
) -> None:
    for row in range(len(points)):
        if labels[row] < 0:
            continue
        counts[labels[row]] += 1
        mean, point = means[labels[row]], points[row]
        weight = np.float32(1.0 / counts[labels[row]])
        for i in range(len(point)):
            mean[i] += weight * (point[i] - mean[i])


def measure_distortion(points: np.ndarray, labels: np.ndarray, means: np.ndarray) -> float:
    """Estimate the fraction of rows whose centroid's int8 error is large next to their residual."""
    rows = np.arange(0, len(points), max(len(points) // min(4096, (1 << 20) // points.shape[1]), 1))
    rows = rows[labels[rows] >= 0]
    centroids = means[labels[rows]].astype(np.float64)
    distances = np.square(points[rows] - centroids).sum(axis=1)
    errors = centroids.shape[1] * np.square(np.abs(centroids).max(axis=1) / 127) / 12
    # A row that equals its centroid, to float32 precision, gains nothing from more bits.
    is_distorted = (errors > 0.05 * distances) & (distances > 1e-7 * errors)
    return float(is_distorted.sum() / max(len(rows), 1))


def update_primary_lists(
    centroids: Centroids,
    points: np.ndarray,
    primary_lists: np.ndarray,
    sizes: np.ndarray,
    max_rows: int,
    on_progress: Callable[[int], object],
) -> None:
    """Reassign `points`, and update `primary_lists` and the per-list `sizes` in place."""
    candidates = np.empty((len(points), _CANDIDATE_COUNT), np.int64)
    candidates[:, 0] = primary_lists

    def search_chunk(chunk: slice) -> None:
        state = GraphSearchState.allocate(centroids, _BEAM)
        find_nearest_centroids(centroids, state, points[chunk], candidates[chunk])

    map_chunks(len(points), 8192, search_chunk, on_progress)
    _reassign_rows(candidates, primary_lists, sizes, max_rows)


@kernel
def _reassign_rows(
    candidates: np.ndarray, primary_lists: np.ndarray, sizes: np.ndarray, max_rows: int
) -> None:
    """Move each row to its nearest candidate with fewer than `max_rows` rows, if there is one."""
    for row in range(len(primary_lists)):
        list_id = to_int64(primary_lists[row])
        if list_id >= 0:
            sizes[list_id] -= 1
        for packed in candidates[row]:
            if packed >= 0 and sizes[unpack_centroid(packed)] < max_rows:
                list_id = unpack_centroid(packed)
                break
        if list_id < 0:
            list_id = unpack_centroid(candidates[row, 0])
            while sizes[list_id] >= max_rows:  # lists with adjacent ids are close in space
                list_id = (list_id + 1) % len(sizes)
        primary_lists[row] = list_id
        sizes[list_id] += 1

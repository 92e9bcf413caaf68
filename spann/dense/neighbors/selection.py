"""Choose each row's neighbors: near rows in different directions, and rows that chose it."""

import numpy as np

from ...kernels.distances import approximate_l2
from ...kernels.jit import inline, jitable, kernel, to_int64
from ...kernels.memory import get_address
from ...parallel import map_balanced

NO_ROW = -1

_OVERLAP_PENALTY = 1.0


def order_by_diversity(
    points: np.ndarray, sources: np.ndarray, candidates: np.ndarray, count: int
) -> None:
    """Move the `count` best of each row of `candidates` to its front, by the SOAR rule.

    `sources` and `candidates` are indices into float32 `points`, and NO_ROW is padding.
    """

    def order_chunk(chunk: slice) -> None:
        buffer = np.empty((2, candidates.shape[1]))
        _order_by_diversity(points, sources[chunk], candidates[chunk], count, buffer)

    map_balanced(len(sources), order_chunk, min_size=64)


@inline
def _compute_distance(points: np.ndarray, left: int, right: int) -> float:
    return approximate_l2(get_address(points[left]), get_address(points[right]), points.shape[1])


@kernel
def _order_by_diversity(
    points: np.ndarray, sources: np.ndarray, candidates: np.ndarray, count: int, buffer: np.ndarray
) -> None:
    distances, overlaps = buffer[0], buffer[1]
    for row, source in enumerate(sources):
        near, size = candidates[row], 0
        for i in range(len(near)):
            candidate, near[i] = near[i], NO_ROW
            if candidate != NO_ROW and candidate != source:
                near[size], overlaps[size] = candidate, 0.0
                distances[size] = _compute_distance(points, source, candidate)
                size += 1
        for done in range(size):
            best = done
            for i in range(done + 1, size):
                loss = distances[i] + _OVERLAP_PENALTY * overlaps[i]
                best = i if loss < distances[best] + _OVERLAP_PENALTY * overlaps[best] else best
            near[done], near[best] = near[best], near[done]
            distances[done], distances[best] = distances[best], distances[done]
            overlaps[best] = overlaps[done]
            for i in range(done + 1, size if done < count - 1 else 0):
                pair_distance = _compute_distance(points, near[done], near[i])
                product = max(0.5 * (distances[i] + distances[done] - pair_distance), 0.0)
                overlaps[i] = max(overlaps[i], product * product / (distances[done] + 1e-30))


def add_reverse_neighbors(forward: np.ndarray, first_row: int) -> np.ndarray:
    """Return the neighbors of the rows from `first_row`, whose ordered choices are `forward`.

    Half are a row's own first choices. Then come rows that chose it, so that few rows lack an
    incoming link, and then its other choices.
    """
    neighbors, half = np.full_like(forward, NO_ROW), forward.shape[1] // 2
    neighbors[:, :half] = forward[:, :half]
    _add_reverse_neighbors(forward, first_row, neighbors)
    return neighbors


@jitable
def _append_neighbor(neighbors: np.ndarray, row: int) -> None:
    for i in range(len(neighbors)):
        if neighbors[i] == NO_ROW or neighbors[i] == row:
            neighbors[i] = row
            return


@kernel
def _add_reverse_neighbors(forward: np.ndarray, first_row: int, neighbors: np.ndarray) -> None:
    for rank in range(forward.shape[1]):
        for index in range(len(forward)):
            target = to_int64(forward[index, rank])
            if rank >= forward.shape[1] // 2 and target != NO_ROW:
                _append_neighbor(neighbors[index], target)
            elif first_row <= target < first_row + len(forward):
                _append_neighbor(neighbors[target - first_row], first_row + index)

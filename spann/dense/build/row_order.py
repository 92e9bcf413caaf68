"""Order rows for storage, so that one read often fetches several of a query's neighbors."""

import numpy as np

from ...kernels.distances import approximate_l2
from ...kernels.jit import kernel
from ...kernels.memory import get_address
from ...parallel import map_balanced

_MAX_CHOICES = 128  # for each next row, which keeps the time linear in a long list


def order_rows(points: np.ndarray, primary_lists: np.ndarray) -> np.ndarray:
    """Return the indices of `points` by primary list, each followed by the nearest one left."""
    order = np.argsort(primary_lists, kind="stable")
    starts = np.append(np.flatnonzero(np.diff(primary_lists[order], prepend=-1)), len(order))

    def order_chunk(chunk: slice) -> None:
        _chain_rows(points, starts[chunk.start : chunk.stop + 1], order)

    map_balanced(len(starts) - 1, order_chunk, min_size=256)
    return order


@kernel
def _chain_rows(points: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    for group in range(len(starts) - 1):
        end = starts[group + 1]
        for position in range(starts[group] + 1, end - 1):
            previous, best, min_distance = (
                get_address(points[order[position - 1]]),
                position,
                np.inf,
            )
            for i in range(position, min(position + _MAX_CHOICES, end)):
                distance = approximate_l2(previous, get_address(points[order[i]]), points.shape[1])
                if distance < min_distance:
                    best, min_distance = i, distance
            order[position], order[best] = order[best], order[position]

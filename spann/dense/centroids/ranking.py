"""Predict how near a posting list's rows come to a query, from its centroid and its spread.

With y the query's residual from the centroid, and a row's at the spread s, their squared distance
is y.y + s - 2 cos |y| sqrt(s). `distance` below is y.y.
"""

from typing import NamedTuple

import numpy as np

from ...kernels.floats import from_bfloat16
from ...kernels.jit import inline
from .vectors import Centroids

NO_CLASS, WIDE, TIGHT = range(3)
"""A list is tight if its spread is small beside its distance from the query.

The ranking is reliable within each class. Between them it depends on the unknown cosine.
"""

_TIGHT_RATIO = 5.4  # of a list's key to its spread
_SPREAD_WEIGHT = 0.4
"""The mean of a wide list is nearer to most queries than any of its rows is."""
_FAR_RATIO, _FAR_WEIGHT = 1.5, 0.6
"""But from beyond this many of its radii, the nearest rows are extreme ones, which it holds."""
# The best cosine that a list's rows plausibly have. A tight list's residuals are mostly noise.
_MAX_WIDE_COSINE, _MAX_TIGHT_COSINE = 0.85, 0.4


class ListGraph(NamedTuple):
    centroids: Centroids
    spreads: np.ndarray  # `Tables.list_spreads`


@inline
def get_spread(graph: ListGraph, list_id: int) -> float:
    return from_bfloat16(graph.spreads[np.uint64(list_id)])


@inline
def compute_list_key(distance: float, spread: float) -> float:
    """Return the non-negative key by which lists are read, smallest first."""
    key = distance + _SPREAD_WEIGHT * spread
    if distance > _FAR_RATIO**2 * spread:
        key -= _FAR_WEIGHT * (np.sqrt(distance * spread) - _FAR_RATIO * spread)
    return key


@inline
def classify_list(key: float, spread: float) -> int:
    return TIGHT if key > _TIGHT_RATIO * spread else WIDE


@inline
def predict_min_distance(distance: float, spread: float, list_class: int) -> float:
    """Return an optimistic squared distance for the nearest row of a list."""
    cosine = _MAX_TIGHT_COSINE if list_class == TIGHT else _MAX_WIDE_COSINE
    return distance + spread - 2 * cosine * np.sqrt(distance * spread)

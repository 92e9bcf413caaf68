"""Convert a caller's search settings to search parameters, or to an exact scan."""

import math

import numpy as np

from ...config import DEFAULT_RECALL, SearchSettings
from ...filters.matcher import FilterResult
from ...storage.layout import get_list_bytes, get_row_stride
from ...storage.version import CalibrationCurve, Version
from .workspace import MAX_MARGIN, SearchParams

_READ_COST = 16 << 10
"""The cost of one read. Costs are in bytes that an exact scan processes in the same time."""
_MAPPED_ROW_COST = 512
_VISITS_PER_SCAN = 32  # where the lists with no match are cached, and so are read only once
_MIN_TRACKED = 24
_MIN_SIGHTINGS = 3 * _MIN_TRACKED
_MIN_CAPACITY, _CAPACITY_PER_TRACKED = 4096, 16
_MISS_SCORE_AT_95, _MISS_SCORE_EXPONENT = 0.18, 0.42
"""The miss score at which a search has a recall of 0.95, and its growth with the miss rate.

Both were measured to hold, within about 0.01 of recall, across data sets and kinds of query.
"""
_LOST_PER_MISS = 0.32  # the share of the allowed misses that goes to the rerank
_FILTERED_MISS_FRACTION = 0.5
_MIN_EXPANDED_SELECTIVITY = 0.5  # below it, too few of a row's neighbors match
_LISTS_WITHOUT_EXPANSION = 3  # relative to those with it


def to_nines(recall: float | np.ndarray) -> np.ndarray:
    """Return -log10(1 - recall): 2 for 0.99, and 3 for 0.999."""
    return -np.log10(np.maximum(1 - np.asarray(recall), 1e-9))


def make_params(version: Version, k: int, nominal_recall: float, lists: float) -> SearchParams:
    """Return the parameters that give `nominal_recall` on typical data, with no limit on lists."""
    miss_rate, nines = 1 - nominal_recall, float(to_nines(nominal_recall))
    # Near a recall of 1, a wider beam finds more neighbors for its bytes than more lists do.
    beam = round(1.1 * max(k, 10) + 2 + 3.5 / math.sqrt(max(miss_rate, 1e-3)))
    tracked_count = max(2 * k, beam, _MIN_TRACKED)
    # A row with few copies is seldom seen twice, so the same recall has a higher miss score.
    copies = max(version.entry_count / max(version.meta.count, 1), 1)
    score = _MISS_SCORE_AT_95 * (miss_rate / 0.05) ** _MISS_SCORE_EXPONENT * (1 + 1.3 / copies**2)
    list_count = len(version.tables.list_counts)
    return SearchParams(
        k=k,
        tracked_count=tracked_count,
        capacity=_MIN_CAPACITY + _CAPACITY_PER_TRACKED * tracked_count,
        initial_lists=min(max(round(lists), 1), list_count),
        max_miss_score=score,
        margin=min(1.3 + 0.9 * nines, MAX_MARGIN),
        max_lost=_LOST_PER_MISS * k * miss_rate,
        linked_rows=version.meta.linked_rows,
        beam=beam,
        max_scanned=2**62,
        max_visited=2**62,
    )


def count_affordable_lists(version: Version, k: int, match_count: int, is_direct: bool) -> int:
    """Return how many lists cost as much as an exact scan of `match_count` of the live rows."""
    layout, count = version.meta.layout, version.meta.count
    row_bytes, list_length = get_row_stride(layout), version.entry_count // version.list_count
    row_cost = row_bytes + (_READ_COST if is_direct else _MAPPED_ROW_COST)
    scan_cost = min(match_count * row_cost, count * row_bytes)
    fixed_cost = 4 * _READ_COST + k * (row_bytes + _READ_COST // 4)
    if 4 * k > match_count:
        return 0
    return (scan_cost - fixed_cost) // (get_list_bytes(layout, list_length) + _READ_COST)


def plan_search(
    version: Version,
    settings: SearchSettings,
    matches: FilterResult | None = None,
    is_direct: bool = False,
) -> SearchParams | None:
    """Return the parameters that satisfy `settings` among `matches`, or None for an exact scan."""
    match_count = version.meta.count if matches is None else matches.rows.count
    k = min(settings.k, match_count)
    if settings.exact or not version.list_count or not k:
        return None
    if settings.nprobe:
        # The rerank should lose far fewer neighbors than that many lists do.
        params = make_params(
            version, k, 1 - 0.1 / min(max(settings.nprobe, 10), 1000), settings.nprobe
        )
        params = params._replace(max_miss_score=np.inf)
    else:
        nominal_recall, lists = _interpolate_curves(version, k, settings.recall or DEFAULT_RECALL)
        if matches is not None:  # calibration has tried no filter
            nominal_recall = 1 - _FILTERED_MISS_FRACTION * (1 - nominal_recall)
        max_lists = count_affordable_lists(version, k, match_count, is_direct)
        # Uniformly distributed matches need about lists / sqrt(selectivity) lists.
        sparsity = math.sqrt(version.meta.count / match_count)
        # And a list must be read for each of their sightings, which is more if they are few.
        lists_per_match = version.list_count / max(version.entry_count, 1) * sparsity**2
        if (
            max(lists * sparsity, _MIN_SIGHTINGS * lists_per_match) > max_lists
            or match_count < 2 * _MIN_TRACKED
        ):
            return None
        params = make_params(version, k, nominal_recall, lists)
        visits = _VISITS_PER_SCAN if matches is None or matches.rows.is_wide else 1
        params = params._replace(max_scanned=max_lists, max_visited=visits * max_lists)
    if matches is None:
        return params
    if params.linked_rows and match_count < _MIN_EXPANDED_SELECTIVITY * version.meta.count:
        factor = 1 if settings.nprobe else _LISTS_WITHOUT_EXPANSION
        initial_lists = min(factor * params.initial_lists, params.max_scanned)
        params = params._replace(linked_rows=0, initial_lists=initial_lists)
    return params._replace(empty_lists=matches.lists_without_matches)


def get_max_calibrated_recall(version: Version, k: int) -> float:
    """Return the highest recall at `k` that needs no exact scan."""
    return min((curve.points[-1].recall for curve in _get_adjacent_curves(version, k)), default=1.0)


def _get_adjacent_curves(version: Version, k: int) -> list[CalibrationCurve]:
    """Return the curves that are nearest to `k` from below and from above."""
    below = [curve for curve in version.curves if curve.k <= k][-1:]
    return below + [curve for curve in version.curves if curve.k >= k][:1]


def _interpolate_curves(version: Version, k: int, recall: float) -> tuple[float, float]:
    """Return the nominal recall that gives `recall`, and the lists of the first round.

    Calibration only ever makes the check stricter: a query may be unlike all that it tried.
    The list count is infinite if no operating point reaches `recall`.
    """
    curves, nines, log_lists = _get_adjacent_curves(version, k), to_nines(recall), []
    if not curves or recall > get_max_calibrated_recall(version, k):
        return 1.0, math.inf
    nominal = [to_nines(np.array([p.nominal_recall for p in curve.points])) for curve in curves]
    for curve, nominal_nines in zip(curves, nominal, strict=True):
        measured = to_nines(np.array([point.recall for point in curve.points]))
        nines = max(nines, np.interp(to_nines(recall), measured, nominal_nines, left=0))
    for curve, nominal_nines in zip(curves, nominal, strict=True):
        log_lists.append(np.interp(nines, nominal_nines, np.log([p.lists for p in curve.points])))
    lists = math.exp(np.interp(math.log(k), np.log([curve.k for curve in curves]), log_lists))
    return float(1 - 10**-nines), lists * math.sqrt(max(k / curves[-1].k, 1))

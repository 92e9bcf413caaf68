"""Measure the recall of increasing strictness, on several kinds of query, and keep the worst."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from ...kernels.bits import set_bits
from ...parallel import open_progress_bar
from ...storage.version import CalibrationCurve, OperatingPoint, Version
from .planner import count_affordable_lists, make_params
from .query_kinds import ORDINARY, QueryBatch, make_query_batches
from .searcher import Searcher
from .workspace import BYTES, LISTS, NEEDS_EXACT_SCAN, STATUS

MAX_CALIBRATION_QUERIES = 2000
MIN_CALIBRATION_QUERIES = 50

# Recall varies less between queries at a larger k, so fewer queries give the same precision.
# These are the counts of ordinary queries, and of each other kind.
_QUERIES_BY_K = {10: (MAX_CALIBRATION_QUERIES, 120), 100: (200, 30), 1000: (30, 0)}
_NOMINAL_RECALLS = (0.6, 0.8, 0.9, 0.95, 0.98, 0.994, 0.999, 0.9999, 0.99999, 0.999999)
_FIRST_ROUND_QUANTILE = 0.75  # of the number of lists that ordinary queries read
_FIRST_ROUND_QUERIES = 100
_STANDARD_ERRORS = 3.0
_MAX_RECALL = 0.9965
_DERIVED_TOLERANCE = 0.005  # a few misses among derived queries must not force exact scans
_MAX_DERIVED_BYTES = 2 << 20  # for each query. Beyond it, its misses are extrapolated.
_MAX_LISTS = 1500  # a query that needs more lists has passed calibration, since it reads on

SearcherFactory = Callable[[], AbstractContextManager[tuple[Version, Searcher]]]
"""Opens a short-lived searcher, since a long read transaction stops writers from reusing pages."""


def count_matches(keys: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return, for each query, how many of its `keys` are at most its bound.

    `keys` has shape (queries, k), and smaller keys are nearer. `bounds` has shape (queries,).
    With each query's k-th exact key as its bound, the count over k is its recall, and a row that
    ties with a true neighbor counts as one.
    """
    return (keys <= bounds[:, None]).sum(axis=1)


class _CurveBuilder:
    """The recall of each query, by kind, at each nominal recall of one k."""

    def __init__(self, k: int) -> None:
        self.k, self._initial_lists = k, list[float]()
        # Each sweep has the shape (points, 2, queries): the recall at k, and at 1.
        self._sweeps: dict[str, list[np.ndarray]] = {}

    def count_needed(self, kind: str) -> int:
        done_count = sum(sweep.shape[2] for sweep in self._sweeps.get(kind, []))
        return _QUERIES_BY_K[self.k][kind != ORDINARY] - done_count

    def sweep_points(
        self, version: Version, searcher: Searcher, batch: QueryBatch, exact_keys: np.ndarray
    ) -> None:
        """Record the recall of `batch` at each nominal recall, until it saturates."""
        k, queries = self.k, batch.queries[: self.count_needed(batch.kind)]
        max_lists = count_affordable_lists(version, k, version.meta.count, False)
        max_lists = min(max_lists, _MAX_LISTS + 4 * k)
        recalls, sweep = np.zeros((2, len(queries))), []
        for point, nominal_recall in enumerate(_NOMINAL_RECALLS):
            # A new point starts from the first round of the one before it, and measures its own.
            is_new = point == len(self._initial_lists)
            lists = [2, *self._initial_lists][point + (not is_new)]
            params = make_params(version, k, nominal_recall, lists)._replace(max_scanned=max_lists)
            # A later point only adds lists, so a query with a recall of 1 keeps it.
            is_sampled = is_new & (np.arange(len(queries)) < _FIRST_ROUND_QUERIES)
            pending = np.flatnonzero((recalls[0] < 1) | is_sampled)
            results = searcher.search(queries[pending], k, params, may_scan=False)
            keys, is_exact = results.best.keys, results.costs[:, STATUS] == NEEDS_EXACT_SCAN
            if is_new:
                counts = np.where(is_exact, max_lists + 1, results.costs[:, LISTS])
                lists = float(np.quantile(counts[:_FIRST_ROUND_QUERIES], _FIRST_ROUND_QUANTILE))
                self._initial_lists.append(lists)
            recalls[0, pending] = count_matches(keys, exact_keys[pending, k - 1]) / k
            recalls[1, pending] = keys[:, 0] <= exact_keys[pending, 0]
            recalls[:, pending[is_exact]] = 1
            sweep.append(recalls.copy())
            if min(recalls[0].mean(), nominal_recall) > _MAX_RECALL:
                break
            mean_bytes = results.costs[:, BYTES].sum() / len(queries)
            if batch.kind != ORDINARY and mean_bytes > _MAX_DERIVED_BYTES:
                sweep.extend(1 - (1 - recalls) * self._predict_misses(point)[:, None, None])
                break
        self._sweeps.setdefault(batch.kind, []).append(np.array(sweep))

    def _get_recalls(self, kind: str, point: int) -> np.ndarray:
        return np.hstack([sweep[min(point, len(sweep) - 1)] for sweep in self._sweeps[kind]])

    def _predict_misses(self, point: int) -> np.ndarray:
        """Return the misses of each later point, relative to those of `point`.

        They fall no faster than those of ordinary queries, which is slowly if the check is weak.
        """
        nominal = 1 - np.array(_NOMINAL_RECALLS[point:])
        points = range(point, len(_NOMINAL_RECALLS))
        measured = 1 - np.array([self._get_recalls(ORDINARY, p)[0].mean() for p in points])
        measured[measured < 1 - _MAX_RECALL] = 0  # too few to show a trend
        return np.maximum(nominal / nominal[0], measured / max(measured[0], 1e-9))[1:].clip(max=1)

    def _measure_recall(self, kind: str, point: int, k: int) -> float:
        at_k, at_one = self._get_recalls(kind, point)
        if kind != ORDINARY:
            return float(at_k.mean()) + _DERIVED_TOLERANCE
        bound_at_one = compute_recall_lower_bound(at_one, 1) if k == 1 else 1
        return min(compute_recall_lower_bound(at_k, self.k), bound_at_one)

    def build_curve(self, k: int) -> CalibrationCurve:
        """`k` is that of the sweeps, or 1: a search reads the same lists for any k up to 10."""
        points: list[OperatingPoint] = []
        for point, lists in enumerate(self._initial_lists):
            recall = min(self._measure_recall(kind, point, k) for kind in self._sweeps)
            if not points or recall > points[-1].recall:
                fields = {"nominal_recall": _NOMINAL_RECALLS[point], "lists": lists}
                points.append(OperatingPoint(recall=recall, **fields))
        return CalibrationCurve(k=k, points=points)


def calibrate_recall(
    open_searcher: SearcherFactory, queries: np.ndarray, rows: np.ndarray | None
) -> list[CalibrationCurve]:
    """Return a curve for each k at which probing can be cheaper than an exact scan.

    `rows` holds the row numbers of `queries`, if they are rows of the index.
    """
    with open_searcher() as (version, _):
        spec, count = version.meta.layout.spec, version.meta.count
        k_values = [
            k
            for k in _QUERIES_BY_K
            if version.list_count and count_affordable_lists(version, k, count, False) > 1
        ]
    if len(queries) < MIN_CALIBRATION_QUERIES or not k_values:
        return []
    curves, batches = list(map(_CurveBuilder, k_values)), make_query_batches(spec, queries, rows)
    with open_progress_bar("calibrating", sum(len(batch.queries) for batch in batches)) as bar:
        for batch in batches:
            active = [curve for curve in curves if curve.count_needed(batch.kind) > 0]
            with open_searcher() as (version, searcher):
                searcher = _hide_rows(searcher, batch.hidden_rows)
                exact_keys = searcher.search(batch.queries, active[-1].k, None).best.keys
                for curve in active:
                    curve.sweep_points(version, searcher, batch, exact_keys)
            bar.update(len(batch.queries))
    return [curves[0].build_curve(1), *(curve.build_curve(curve.k) for curve in curves)]


def _hide_rows(searcher: Searcher, rows: np.ndarray) -> Searcher:
    live = searcher.snapshot.tables.live.copy()
    set_bits(live, rows, False)
    return searcher.with_live_rows(live)


def compute_recall_lower_bound(recalls: np.ndarray, k: int) -> float:
    """Return the mean less its sampling error. One added miss keeps a perfect sample below 1."""
    smoothed = np.append(recalls, 1 - 1 / k)
    standard_error = smoothed.std() / np.sqrt(len(smoothed))
    return float(min(recalls.mean(), smoothed.mean()) - _STANDARD_ERRORS * standard_error)

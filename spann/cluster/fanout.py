"""Send each query to the few shards that matter, and merge their hits.

The first round assumes that the k-th neighbor is at a typical distance. The k-th hit then bounds
that distance, and a second round goes to any other shards that may have rows within it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..config import DEFAULT_RECALL, SearchOptions
from ..dense.search.planner import to_nines
from ..errors import SpannError
from ..kernels.distances import METRICS
from ..query.scores import merge_hits
from ..results import Cost, Hits
from ..wire import to_json_value
from .generation import RouterState
from .messages import SearchRequest
from .routing import Routes, Routing
from .transport import REPLICA_ERRORS, ShardTransport

ROUTING_MISS_SHARE = 0.6
"""The share of the allowed misses that routing may cause. The shards' searches have the rest."""
_FIRST_ROUND_RADIUS = 0.9  # relative to the typical one
_MAX_SHARD_FRACTION = 0.75  # a query that needs more has flat priorities, so it goes to all


def compute_first_radii(routes: Routes, remoteness: float) -> np.ndarray:
    return _FIRST_ROUND_RADIUS * remoteness * routes.reference_distances


class FanoutPlan(NamedTuple):
    threshold: float
    """The lowest priority for which a shard is searched."""
    remoteness: float
    shard_recall: float


def plan_fanout(state: RouterState, k: int, recall: float) -> FanoutPlan:
    """Interpolate between the calibration curves of the nearest smaller and larger k.

    Beyond the largest, its curve still holds: the greater radius raises the priorities.
    """
    ks, shard_recall = list(state.curves), 1 - (1 - ROUTING_MISS_SHARE) * (1 - recall)
    adjacent_ks = [n for n in ks if n <= k][-1:] + [n for n in ks if n >= k][:1]
    tables = [state.curves[n].thresholds for n in adjacent_ks]
    if not tables or any(recall > max(table, default=0) for table in tables):
        return FanoutPlan(0.0, 0.0, shard_recall)
    log_threshold = min(
        np.interp(to_nines(recall), to_nines(np.array([*table])), np.log([*table.values()]))
        for table in tables
    )
    remoteness = np.interp(math.log(k), np.log(ks), [state.curves[n].remoteness for n in ks])
    return FanoutPlan(math.exp(log_threshold), float(remoteness), shard_recall)


class Fanout:
    """Searches with one set of options."""

    def __init__(
        self,
        routing: Routing,
        transport: ShardTransport,
        get_plan: Callable[[int, float], FanoutPlan],
        options: SearchOptions,
    ) -> None:
        self._routing, self._transport = routing, transport
        settings = options.parse_settings()
        self._k, recall = settings.k, settings.recall or DEFAULT_RECALL
        self._plan = get_plan(self._k, 1.0 if settings.exact else recall)
        self._metric, self._partial = METRICS[routing.spec.metric], options.partial
        has_target = not (settings.exact or settings.nprobe)
        self._options = SearchOptions(
            self._k,
            self._plan.shard_recall if has_target else None,
            settings.nprobe,
            settings.exact,
            None if options.filter is None else to_json_value(options.filter, "filter"),
            bool(options.with_payloads),
            min_recall=(options.min_recall or recall) if has_target else None,
        )

    def search(self, queries: np.ndarray) -> list[Hits]:
        routing, (threshold, remoteness, _) = self._routing, self._plan
        routes, request = routing.find_routes(queries), SearchRequest(queries, self._options)
        radii = compute_first_radii(routes, remoteness)
        is_first = routing.compute_priorities(routes, radii, remoteness) >= threshold
        gathered = self._gather_hits(request, is_first)
        results = [merge_hits(parts, self._metric, self._k) for parts in gathered]
        for i, hits in enumerate(results):
            is_full = len(hits) == self._k
            radii[i] = routing.compute_radius(queries[i], hits.scores[-1]) if is_full else np.inf
        is_needed = routing.compute_priorities(routes, radii, remoteness) >= threshold
        is_needed[is_needed.sum(axis=1) > _MAX_SHARD_FRACTION * routing.shard_count] = True
        if not (is_second := is_needed & ~is_first).any():
            return results
        pairs = zip(results, self._gather_hits(request, is_second), strict=True)
        return [merge_hits([hits, *more], self._metric, self._k) for hits, more in pairs]

    def _gather_hits(self, request: SearchRequest, selected: np.ndarray) -> list[list[Hits]]:
        """Return each query's hits from each shard that is set in its row of `selected`."""
        queries = request.queries
        positions: dict[int, list[int]] = {}
        for position, number in zip(*(axis.tolist() for axis in selected.nonzero()), strict=True):
            positions.setdefault(number, []).append(position)
        requests = {
            number: request
            if len(rows) == len(queries)
            else replace(request, queries=queries[rows])
            for number, rows in positions.items()
        }
        results: list[list[Hits]] = [[] for _ in range(len(queries))]
        for number, response in self._transport.try_send(requests).items():
            if isinstance(response, SpannError):
                if not (self._partial and isinstance(response, REPLICA_ERRORS)):
                    raise response
                no_cost = Cost(0, 0, 0, 0)
                response = [Hits([], [], [], no_cost, (number,)) for _ in positions[number]]
            for position, hits in zip(positions[number], response, strict=True):
                results[position].append(hits)
        return results

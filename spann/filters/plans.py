"""The nodes of a filter's plan. Each finds its matches among a set of candidate rows.

A cost is in payload checks: the time that it takes to read one payload and test it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap

from ..storage.terms import to_bitmap, to_rows

_FIRST_COST_LIMIT, _COST_LIMIT_GROWTH = 64, 8


class Plan(NamedTuple):
    measure_cost: Callable[[float], float]
    """Takes a limit. Returns the cost with no payload checks, or any cost above the limit."""
    find_rows: Callable[[BitMap], BitMap]
    """Takes the candidates, which it must not modify, and returns those that match."""


def make_unindexed_plan(find_rows: Callable[[BitMap], BitMap]) -> Plan:
    """Return a plan that reads the payloads of its candidates, and so runs after all others."""
    return Plan(lambda _: math.inf, find_rows)


def negate_plan(plan: Plan) -> Plan:
    return Plan(plan.measure_cost, lambda candidates: candidates - plan.find_rows(candidates))


def intersect_plans(plans: Sequence[Plan]) -> Plan:
    """The cheapest run first, so that an expensive one checks only the rows that they leave."""

    def measure_cost(limit: float) -> float:
        for plan in plans:
            if (cost := plan.measure_cost(limit)) <= limit:
                return cost
        return math.inf if plans else 0

    def find_rows(candidates: BitMap) -> BitMap:
        pending, limit = plans, _FIRST_COST_LIMIT
        while pending:
            deferred = []
            for plan in pending:
                if not candidates:
                    return candidates
                if limit < len(candidates) and plan.measure_cost(limit) > limit:
                    deferred.append(plan)
                else:
                    candidates = plan.find_rows(candidates)
            pending, limit = deferred, limit * _COST_LIMIT_GROWTH
            if limit >= len(candidates):  # the last pass, in which payload checks come last
                pending = sorted(pending, key=lambda plan: plan.measure_cost(len(candidates)))
        return candidates

    return plans[0] if len(plans) == 1 else Plan(measure_cost, find_rows)


def unite_plans(plans: Sequence[Plan], min_count: int = 1) -> Plan:
    """Return a plan for the rows that match at least `min_count` of `plans`."""

    def measure_cost(limit: float) -> float:
        total = 0.0
        for plan in plans:
            if (total := total + plan.measure_cost(limit - total)) > limit:
                break
        return total

    def find_rows(candidates: BitMap) -> BitMap:
        bitmaps = [BitMap(), *(plan.find_rows(candidates) for plan in plans)]
        if min_count == 1:
            return BitMap.union(*bitmaps)
        rows, counts = np.unique(np.concatenate([*map(to_rows, bitmaps)]), return_counts=True)
        return to_bitmap(rows[counts >= min_count])

    return Plan(measure_cost, find_rows)

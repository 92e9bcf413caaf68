"""Combine and rewrite filters in their JSON form. What is malformed is left for the parser."""

from collections.abc import Callable
from typing import Any

from ..config import MAX_FILTER_DEPTH
from ..results import Filter

_CLAUSES = ("must", "should", "must_not", "min_should", "conditions")
_KEYED_CONDITIONS = ("nested", "is_empty", "is_null")


def intersect_filters(first: Filter | None, second: Filter | None) -> Filter | None:
    if first is None or second is None:
        return second if first is None else first
    return {"must": [first, second]}


def rewrite_conditions(filter_: Any, convert: Callable[[Filter], Filter], depth: int = 0) -> Any:
    """Return a copy in which `convert` has replaced each condition, the innermost first.

    The conditions inside `nested` are not visited, since they test array items and not points.
    """
    if depth > MAX_FILTER_DEPTH or not isinstance(filter_, dict | list | tuple):
        return filter_
    if not isinstance(filter_, dict):
        return [rewrite_conditions(item, convert, depth + 1) for item in filter_]
    rewritten = dict(filter_)
    for name, value in filter_.items():
        if name in _CLAUSES or name in _KEYED_CONDITIONS:
            rewritten[name] = rewrite_conditions(value, convert, depth + 1)
    return convert(rewritten)


def rewrite_filter(filter_: Any, field: str, convert: Callable[[Any], Any]) -> Any:
    """Return a copy in which `convert` has replaced each condition's `field`, such as "has_id"."""

    def convert_field(condition: Filter) -> Filter:
        value = condition.get(field)
        return condition if value is None else {**condition, field: convert(value)}

    return rewrite_conditions(filter_, convert_field)

"""Group hits by a key: a payload value for `Groups`, or the record that a passage belongs to."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ..filters.parser import check_key
from ..filters.paths import get_path_values, parse_key
from ..results import Hits, Id, Payload
from .planner import SearchPlan
from .scores import concatenate_hits, merge_hits

_OVERFETCH = 1.5
_LIMITS = 16, 10_000
"""The most rounds, and hits per round, in a search for payload groups."""


def find_best_per_key(
    search: Callable[[int, list[Any]], Hits],
    get_keys: Callable[[Id, Payload | None], Iterable[Any]],
    key_count: int,
    metric: str,
    first_hits: Hits | None = None,
    limits: tuple[int, int] = (sys.maxsize, sys.maxsize),
) -> Hits:
    """Return the best hit of each of the best `key_count` keys, with the keys as `group_keys`.

    `search(k, keys_found)` is repeated with a growing k until there are enough keys. `first_hits`
    is its result for a k of `key_count` or more. `limits` bounds the rounds, and k.
    """
    (rounds_left, max_k), k = limits, min(key_count, limits[1])
    merged = latest = search(k, []) if first_hits is None else first_hits
    while True:
        positions: dict[Any, int] = {}
        for position, keys in enumerate(map(get_keys, merged.ids, merged.payloads, strict=True)):
            for key in keys:
                positions.setdefault(key, position)
        if len(positions) >= key_count or len(latest) < k or not (rounds_left := rounds_left - 1):
            best = merged.take(list(positions.values())[:key_count])
            best.cost = best.cost._replace(shards=latest.cost.shards)
            best.group_keys = list(positions)[:key_count]
            return best
        k = min(int(_OVERFETCH * k * min(key_count / (len(positions) or 0.5), 2)) + 1, max_k)
        latest = search(k, list(positions))
        merged = merge_hits([merged, latest], metric)


def search_groups(plan: SearchPlan, key: str, group_count: int, group_size: int) -> Hits:
    """Return the best `group_size` hits for each of the best `group_count` values of `key`."""
    path, is_excerpted = parse_key(check_key(key)), plan.reader.is_excerpted(key)

    @cache
    def retrieve_payload(id_: Id) -> Payload | None:
        return row.payload if (row := plan.reader.retrieve([id_])[0]) else None

    def get_values(id_: Id, payload: Payload | None) -> list[Any]:
        """A point that has any value other than an integer or a string is in no group."""
        payload = retrieve_payload(id_) if is_excerpted else payload
        lists = (v if type(v) is list else [v] for v in get_path_values(payload, path))
        values = [value for items in lists for value in items]
        return values if all(type(value) in (int, str) for value in values) else []

    def get_member_ids(id_: Id, payload: Payload | None) -> list[Id]:
        return [id_] if get_values(id_, payload) else []

    def search_others(k: int, values: list[Any]) -> Hits:
        return plan.search(k, True, {"key": key, "match": {"except": values}})

    def search_members(value: Any, k: int, _: object) -> Hits:
        return plan.search(k, True, {"key": key, "match": {"value": value}})

    find_best = partial(find_best_per_key, metric=plan.reader.metric, limits=_LIMITS)
    first_hits = search_others(min(group_count * group_size, _LIMITS[1]), [])
    best = find_best(search_others, get_values, group_count, first_hits=first_hits)
    searches = {value: partial(search_members, value) for value in best.group_keys or ()}
    groups = {value: find_best(searches[value], get_member_ids, group_size) for value in searches}
    keys = [value for value, hits in groups.items() for _ in hits.ids]
    return replace(concatenate_hits([best.take([]), *groups.values()]), group_keys=keys)

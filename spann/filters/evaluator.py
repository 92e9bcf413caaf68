"""Translate a condition to a plan over a source of payloads.

To add a condition, declare its field on `Condition` in parser.py, then add a branch to
`PayloadSource._plan_fields` that yields its plan. One from `_plan_terms` uses payload indexes and
the column cache; one from `make_unindexed_plan` reads its candidates' payloads.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from pyroaring import BitMap

from ..results import Id
from ..storage.terms import Postings, TermRanges, collect_rows, to_rows
from . import columns
from .columns import PayloadBatches, select_range, select_terms
from .parser import Condition, Match, Nested, PayloadField, Range
from .paths import (
    KeyPath,
    find_text_index,
    find_tokenizer,
    get_column_name,
    get_path_values,
    parse_key,
)
from .plans import Plan, intersect_plans, make_unindexed_plan, negate_plan, unite_plans


class PayloadSource(ABC):
    """Payloads by row, for the evaluation of one filter."""

    def __init__(self, indexed_columns: Sequence[str], path: KeyPath = ()) -> None:
        """`indexed_columns` hold the tokenizer options. `path` leads to these from a payload."""
        self._indexed_columns, self._path = indexed_columns, path
        self._checked: dict[str, tuple[BitMap, Postings]] = {}  # by column: rows, and their terms

    @abstractmethod
    def iterate_payloads(self, rows: BitMap) -> PayloadBatches: ...

    @abstractmethod
    def find_ids(self, ids: list[Id], candidates: BitMap) -> BitMap: ...

    def plan_lookup(self, name: str, ranges: TermRanges) -> Plan | None:
        """Return a plan that finds the terms of the column `name` without payload checks."""
        return None

    def plan_condition(self, condition: Condition) -> Plan:
        return intersect_plans(list(self._plan_fields(condition)))

    def _plan_fields(self, condition: Condition) -> Iterator[Plan]:
        """Yield the plans to intersect: one branch for each field of `Condition`."""
        for required in condition.must or []:
            yield from self._plan_fields(required)
        if condition.should:
            yield unite_plans(list(map(self.plan_condition, condition.should)))
        for excluded in condition.must_not or []:
            yield negate_plan(self.plan_condition(excluded))
        if clause := condition.min_should:
            yield unite_plans(list(map(self.plan_condition, clause.conditions)), clause.min_count)
        if (ids := condition.has_id) is not None:
            yield Plan(lambda _: len(ids) / 4, partial(self.find_ids, ids))
        if condition.nested:
            yield make_unindexed_plan(partial(self._find_nested, condition.nested))
        key = condition.key or ""
        if condition.match:
            yield from self._plan_match(key, condition.match)
        if bounds := condition.range:
            kind = columns.TIMESTAMP if bounds.has_dates() else columns.NUMBER
            yield self._plan_terms(get_column_name(key), select_range(kind, bounds))
        if condition.values_count:
            yield self._plan_value_count(key, condition.values_count)
        for operand, make_plan, is_inverse in (
            (condition.is_empty, self._plan_non_empty, True),
            (condition.is_null, self._plan_nulls, False),
        ):
            if operand is not None:
                plan = make_plan(operand.key if isinstance(operand, PayloadField) else key)
                yield negate_plan(plan) if (operand is False) != is_inverse else plan

    def _plan_terms(self, name: str, ranges: TermRanges) -> Plan:
        """Look the terms up, or check the candidates' payloads if that is cheaper."""
        check_payloads = partial(self._check_payloads, name, ranges)
        if (lookup := self.plan_lookup(name, ranges)) is None:
            return make_unindexed_plan(check_payloads)

        def find_rows(candidates: BitMap) -> BitMap:
            is_cheaper = lookup.measure_cost(len(candidates)) <= len(candidates)
            return lookup.find_rows(candidates) if is_cheaper else check_payloads(candidates)

        return Plan(lookup.measure_cost, find_rows)

    def _check_payloads(self, name: str, ranges: TermRanges, candidates: BitMap) -> BitMap:
        if name not in self._checked or not candidates.issubset(self._checked[name][0]):
            entries = columns.build_entries(name, self.iterate_payloads(candidates))
            self._checked[name] = candidates, Postings.from_entries(entries)
        return collect_rows(self._checked[name][1].select_rows(ranges)) & candidates

    def _plan_non_empty(self, key: str) -> Plan:
        text_index = None if self._path else find_text_index(self._indexed_columns, parse_key(key))
        name = text_index or get_column_name(key)
        return self._plan_terms(name, select_terms([columns.NOT_EMPTY]))

    def _plan_nulls(self, key: str) -> Plan:
        return self._plan_terms(get_column_name(key), select_terms([columns.NULL]))

    def _plan_match(self, key: str, match: Match) -> Iterator[Plan]:
        if match.text is not None:
            yield from self._plan_words(key, match.text)
        elif match.except_ is not None:
            yield self._plan_terms(get_column_name(key), columns.select_other_values(match.except_))
        else:
            values = [match.value] if match.any is None else match.any
            yield self._plan_terms(get_column_name(key), columns.select_values(values))

    def _plan_words(self, key: str, text: str) -> Iterator[Plan]:
        """All words must be in one string, which only the payload shows if it has several."""
        path = parse_key(key)
        tokenizer = find_tokenizer(self._indexed_columns, (*self._path, *path))
        name, tokens = get_column_name(key, tokenizer), set(tokenizer.tokenize_query(text))

        def drop_split_matches(candidates: BitMap) -> BitMap:
            plan = self._plan_terms(name, select_terms([columns.MANY_STRINGS]))
            for rows, payloads in self.iterate_payloads(plan.find_rows(candidates)):
                values = (get_path_values(payload, path) for payload in payloads)
                is_split = (not columns.has_words(tokenizer, tokens, items) for items in values)
                candidates = candidates - BitMap(compress(rows.tolist(), is_split))
            return candidates

        for token in sorted(tokens):
            yield self._plan_terms(name, select_terms([columns.encode_string(token)]))
        if len(tokens) != 1:
            yield make_unindexed_plan(drop_split_matches) if tokens else unite_plans([])

    def _plan_value_count(self, key: str, bounds: Range) -> Plan:
        """A row with no COUNT term has a count of 1 if it is not empty, and otherwise 0."""
        plan_terms = partial(self._plan_terms, get_column_name(key))
        is_implicit = negate_plan(plan_terms(select_range(columns.COUNT)))
        non_empty = plan_terms(select_terms([columns.NOT_EMPTY]))
        plans = [plan_terms(select_range(columns.COUNT, bounds))]
        for count, plan in enumerate([negate_plan(non_empty), non_empty]):
            if columns.is_within_range(count, bounds):
                plans.append(intersect_plans([plan, is_implicit]))
        return unite_plans(plans)

    def _find_nested(self, nested: Nested, candidates: BitMap) -> BitMap:
        path, matches = (*parse_key(nested.key.removesuffix("[]")), None), BitMap()
        for rows, payloads in self.iterate_payloads(candidates):
            items = [
                (row, item)
                for row, payload in zip(rows.tolist(), payloads, strict=True)
                for item in get_path_values(payload, path)
                if type(item) is dict
            ]
            objects = [item for _, item in items]
            source = ListSource(objects, self._indexed_columns, (*self._path, *path))
            matches.update(items[i][0] for i in source.find_matches(nested.filter))
        return matches


class ListSource(PayloadSource):
    """Objects in memory that have no ids, such as the array items that a nested filter tests."""

    def __init__(
        self, items: list[Any], indexed_columns: Sequence[str], path: KeyPath = ()
    ) -> None:
        super().__init__(indexed_columns, path)
        self._items = items

    def iterate_payloads(self, rows: BitMap) -> PayloadBatches:
        return [(to_rows(rows).astype(np.int64), [self._items[row] for row in rows])]

    def find_ids(self, ids: list[Id], candidates: BitMap) -> BitMap:
        return BitMap()

    def find_matches(self, condition: Condition) -> BitMap:
        """Return the positions of the items that satisfy `condition`."""
        return self.plan_condition(condition).find_rows(BitMap(range(len(self._items))))

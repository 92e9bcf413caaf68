"""Make a condition on the text key test each record's whole text, not its passages.

The row of a short record holds its whole text, and is tested as it is. The passages of a long
record may be on different shards, so the long records that match are found first, and the
condition is rewritten to select their rows.
"""

import hashlib
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import batched
from typing import Any
from uuid import UUID

from cachetools import LRUCache

from ...filters.evaluator import ListSource
from ...filters.parser import Condition, parse_filter
from ...filters.paths import find_tokenizer
from ...filters.rewrite import rewrite_conditions, rewrite_filter
from ...query.reader import iterate_pages
from ...results import Filter, Id
from ...wire import dump_json, to_json_value
from ..backend import CollectionReader, FilterState
from ..recipe import PASSAGE, PASSAGE_NUMBER
from .passages import Cuts, assemble_records, get_record_id

_ROWS_PER_PAGE, _RECORDS_PER_BATCH = 16_384, 128
_MAX_CACHED_IDS, _MIN_CACHED_SIZE = 1_000_000, 1000
_IS_LONG = {"key": PASSAGE_NUMBER, "is_empty": False}
_VALUE_OPERATORS = ("match", "range")
"""The other operators, such as `is_empty`, give the same result for any string."""


def is_text_key(key: Any, field: str) -> bool:
    return key == f'"{field}"' or (key == field and set(field).isdisjoint(".[]"))


def has_text_key(filter_: Any, field: str) -> bool:
    keys: list[Any] = []
    rewrite_filter(filter_, "key", keys.append)
    return any(is_text_key(key, field) for key in keys)


class RecordCache:
    """An LRU cache of the ids of the long records that match a condition. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[Any, list[Id]] = LRUCache(
            _MAX_CACHED_IDS, lambda ids: min(len(ids) + _MIN_CACHED_SIZE, _MAX_CACHED_IDS)
        )

    def get(self, key: Any) -> list[Id] | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Any, ids: list[Id]) -> None:
        with self._lock:
            self._entries[key] = ids


class TextFilterRewriter:
    """Rewrites one valid filter. `rows` must not change until that filter has been evaluated."""

    def __init__(self, rows: CollectionReader, field: str, cache: RecordCache) -> None:
        self._rows, self._field, self._cache = rows, field, cache

    @cached_property
    def _state(self) -> FilterState:
        return self._rows.get_filter_state()

    def rewrite(self, filter_: Filter | None) -> Filter | None:
        return rewrite_conditions(filter_, self._rewrite_condition)

    def _rewrite_condition(self, condition: Filter) -> Filter:
        if not is_text_key(key := condition.get("key"), self._field):
            return condition
        others = {name: value for name, value in condition.items() if value is not None}
        leaves = [{"key": key, op: others.pop(op)} for op in _VALUE_OPERATORS if op in others]
        if not leaves:
            return condition
        flags = others.get("is_empty"), others.get("is_null")
        if "values_count" not in others and all(isinstance(f, dict | None) for f in flags):
            del others["key"]
        return {"must": [others, *map(self._rewrite_leaf, leaves)]}

    def _rewrite_leaf(self, leaf: Filter) -> Filter:
        leaf = to_json_value(leaf, "filter")
        if (excluded := leaf.get("match", {}).get("except")) is None:
            long_records = self._select_matches(leaf)
        else:
            equal_records = self._select_matches({**leaf, "match": {"any": excluded}})
            long_records = {"must": _IS_LONG, "must_not": equal_records}
        return {"should": [{"must": leaf, "must_not": _IS_LONG}, long_records]}

    def _select_matches(self, leaf: Filter) -> Filter:
        """Return a filter for the rows of the long records that match `leaf`."""
        cache_key = self._state, self._field, hashlib.blake2b(dump_json(leaf, "filter")).digest()
        if (ids := self._cache.get(cache_key)) is None:
            self._cache.put(cache_key, ids := self._find_matches(leaf["key"], parse_filter(leaf)))
        return _select_records(ids)

    def _find_matches(self, key: str, condition: Condition) -> list[Id]:
        second_passage: list[Filter] = [{"key": PASSAGE_NUMBER, "match": {"value": 1}}]
        if (match := condition.match) and match.text is not None:
            if (ids := self._find_by_words(key, match.text, condition)) is not None:
                return ids
        elif match:  # a text is at least as long as the offset of its second passage
            lengths = [len(value) for value in match.any or [match.value] if type(value) is str]
            max_start = {"lte": max(lengths, default=0)}
            second_passage.append({"key": f"{PASSAGE}.start", "range": max_start})
        return list(self._test_records(self._list_records(second_passage), condition))

    def _find_by_words(self, key: str, text: str, condition: Condition) -> list[Id] | None:
        """Intersect the records that have each word. None if the words depend on their context."""
        tokenizer = find_tokenizer(self._state.indexed_columns, (self._field,))
        if not (tokens := tokenizer.tokenize_query(text)):
            return []
        words = list(filter(tokenizer.tokenize_query, tokenizer.split_words(text)))
        if list(map(tokenizer.tokenize_query, words)) != [[token] for token in tokens]:
            return None
        max_cuts = Cuts.AT_SPACES if tokenizer.tokenizer == "whitespace" else Cuts.OVERLAPPED
        may_hide_words = {"must_not": {"key": f"{PASSAGE}.cuts", "range": {"lte": int(max_cuts)}}}
        word_filters = [
            {"must": _IS_LONG, "should": [{"key": key, "match": {"text": word}}, may_hide_words]}
            for word in dict.fromkeys(words)
        ]
        rarest, *others = sorted(word_filters, key=self._rows.count)
        candidates = self._list_records([rarest])
        for word_filter in others:
            if candidates:
                candidates = self._list_records([word_filter, _select_records(candidates)])
        certain = [id_ for id_, cuts in candidates.items() if cuts == Cuts.AT_SPACES]
        uncertain = [id_ for id_, cuts in candidates.items() if cuts != Cuts.AT_SPACES]
        return [*certain, *self._test_records(uncertain, condition)]

    def _list_records(self, conditions: list[Filter]) -> dict[Id, int | None]:
        """Return the `Cuts` of each long record that has a passage that satisfies `conditions`."""
        pages = iterate_pages(self._rows, {"must": conditions}, _ROWS_PER_PAGE)
        return {
            get_record_id(id_, payload): (payload or {})[PASSAGE].get("cuts")
            for page in pages
            for id_, _, payload in page
        }

    def _test_records(self, ids: Iterable[Id], condition: Condition) -> Iterator[Id]:
        """Yield the `ids` of the records whose whole text satisfies `condition`."""
        retrieve = self._rows.retrieve
        for batch in batched(ids, _RECORDS_PER_BATCH, strict=False):
            records = assemble_records(retrieve(list(batch)), retrieve, self._field)
            payloads = [record and record.payload for record in records]
            source = ListSource(payloads, self._state.indexed_columns)
            yield from (batch[position] for position in source.find_matches(condition))


def _select_records(ids: Iterable[Id]) -> Filter:
    """Return a filter for all rows of the long records `ids`."""
    values_by_key: dict[str, list[int | str]] = {}
    for id_ in ids:
        if isinstance(id_, UUID):
            values_by_key.setdefault(f"{PASSAGE}.record.uuid", []).append(str(id_))
        else:
            values_by_key.setdefault(f"{PASSAGE}.record", []).append(id_)
    conditions = [{"key": key, "match": {"any": values}} for key, values in values_by_key.items()]
    return {"should": conditions} if conditions else {"has_id": []}

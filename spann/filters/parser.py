"""The filter language: Qdrant's JSON form, without geo conditions and named vectors.

To add a condition:

1. Declare it as an optional field of `Condition`. If it applies to the sibling field `key`, as
   `match` does, also list it in `_KEYED_FIELDS`.
2. Add its branch to `PayloadSource._plan_fields` in evaluator.py, or it matches every row.
3. Add it to the table in docs/filters.md.
"""

import datetime
import re
import sys
from itertools import islice
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, Field, StrictBool, StrictInt, StrictStr, model_validator

from ..config import MAX_FILTER_CONDITIONS, MAX_FILTER_DEPTH, Settings
from ..errors import InvalidInputError
from ..ingest.records import check_id, iterate_json_levels
from .paths import parse_key

_NANOSECONDS_PATTERN = re.compile(r"[.,][0-9]{6}([0-9]{1,3})")


def parse_timestamp(text: str) -> int | None:
    """Return nanoseconds since 1970 for ISO 8601 `text` (UTC by default), or None if invalid."""
    text = text.strip()
    # `fromisoformat` takes any separator, so it would read the zone of "2024-01-05+02" as a time.
    if len(text) < 10 or text[4] != "-" or text[10:11] in ("+", "-"):
        return None
    # SQL Server and Snowflake write a space before the zone.
    text = text[:11] + text[11:].replace(" +", "+").replace(" -", "-")
    try:
        timestamp = datetime.datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        return None
    epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC if timestamp.tzinfo else None)
    microseconds = (timestamp - epoch) // datetime.timedelta(microseconds=1)
    digits = _NANOSECONDS_PATTERN.search(text)  # `datetime` truncates them
    return 1000 * microseconds + (int(digits[1].ljust(3, "0")) if digits else 0)


def _validate_key(key: str) -> str:
    parse_key(key)
    return key


def _validate_bound(bound: Any) -> Any:
    is_finite = type(bound) in (int, float) and abs(bound) <= sys.float_info.max
    if is_finite or (type(bound) is str and parse_timestamp(bound) is not None):
        return bound
    raise ValueError("expected a finite number or an ISO 8601 date")


def _validate_term(term: Any) -> Any:
    if type(term) not in (str, int, bool):
        raise ValueError("expected a string, an integer or a boolean; use range for other numbers")
    return term


Key = Annotated[StrictStr, AfterValidator(_validate_key)]
Term = Annotated[Any, AfterValidator(_validate_term)]
Bound = Annotated[Any, AfterValidator(_validate_bound)]


class _FilterNode(Settings):
    def get_non_null_fields(self) -> set[str]:
        return {name for name, value in self if value is not None}


class Match(_FilterNode):
    value: Term | None = None
    any: list[Term] | None = None
    except_: list[Term] | None = Field(None, alias="except")
    text: StrictStr | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if len(self.get_non_null_fields()) != 1:
            raise ValueError("expected one of value, any, except and text")
        return self


class Range(_FilterNode):
    gt: Bound | None = None
    gte: Bound | None = None
    lt: Bound | None = None
    lte: Bound | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if len({isinstance(bound, str) for _, bound in self if bound is not None}) != 1:
            raise ValueError("expected at least one bound, and only numbers or only dates")
        return self

    def has_dates(self) -> bool:
        return any(isinstance(bound, str) for _, bound in self)


class PayloadField(_FilterNode):
    key: Key


class Nested(PayloadField):
    filter: Condition


_WRAP_IN_LIST = pydantic.BeforeValidator(lambda item: [item] if isinstance(item, dict) else item)
Conditions = Annotated[list["Condition"], _WRAP_IN_LIST]


class MinShould(_FilterNode):
    conditions: Conditions
    min_count: Annotated[StrictInt, Field(ge=1)]


_KEYED_FIELDS = ("match", "range", "values_count")


class Condition(_FilterNode):
    """The conjunction of all fields that are not None. A top-level filter is also a Condition."""

    must: Conditions | None = None
    should: Conditions | None = None
    must_not: Conditions | None = None
    min_should: MinShould | None = None
    key: Key | None = None
    match: Match | None = None
    range: Range | None = None
    values_count: Range | None = None
    is_empty: PayloadField | StrictBool | None = None
    is_null: PayloadField | StrictBool | None = None
    has_id: list[Annotated[Any, AfterValidator(check_id)]] | None = None
    nested: Nested | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        fields = self.get_non_null_fields()
        if self.model_fields_set and not fields:  # or a filter of nulls would match every row
            raise ValueError("expected something other than null; {} matches every row")
        has_flag = isinstance(self.is_empty, bool) or isinstance(self.is_null, bool)
        if (self.key is not None) != (has_flag or not fields.isdisjoint(_KEYED_FIELDS)):
            raise ValueError(f"expected key together with one of {', '.join(_KEYED_FIELDS)}")
        if self.values_count and self.values_count.has_dates():
            raise ValueError("values_count: expected numbers")
        return self


def parse_filter(filter_: Any) -> Condition:
    if not isinstance(filter_, dict):
        raise InvalidInputError(f"filter: expected a JSON object, received {filter_!r:.80}")
    levels = list(islice(iterate_json_levels(filter_), MAX_FILTER_DEPTH + 1))
    object_count = sum(isinstance(value, dict) for level in levels for value in level)
    if len(levels) > MAX_FILTER_DEPTH or object_count > MAX_FILTER_CONDITIONS:
        limits = f"{MAX_FILTER_DEPTH} levels of nesting and {MAX_FILTER_CONDITIONS:,} objects"
        raise InvalidInputError(f"filter: expected at most {limits}")
    try:
        return Condition.model_validate(filter_)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, ["filter", *detail["loc"]]))
        cause = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            cause = "unknown or unsupported here"
        raise InvalidInputError(f"{location}: {cause}, received {detail['input']!r:.80}") from None


def check_key(key: Any) -> str:
    return PayloadField.parse(key=key).key

"""The formats in which a CSV cell can spell a number, a date or a boolean.

DuckDB's casts would not do: they do not check digit groups, and read "25/03/55" as the year 55.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from ..errors import InvalidInputError

CellParser = Callable[[str], Any]
"""Returns the value of a cell, or None if the cell is not in the parser's format."""

NUMBER_FORMATS, DATE_FORMATS = ("decimal-point", "decimal-comma"), ("day-first", "month-first")
FORMAT_PATTERN = r"text|boolean|decimal-(point|comma)|(day|month)-first(:[12][0-9]{3})?"
"""What `column_formats` accepts. A date format may give the first year that two digits denote."""

_MAX_CELL_CHARACTERS = 400
# Excel reads the years 30 to 99 as 19xx, and POSIX only those from 69 on.
_EXCEL_FIRST_YEAR, _POSIX_FIRST_YEAR = 1930, 1969
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d\S{0,20}( (UTC|[-+][\d:]{2,5}))?)?")
_DATE_AND_TIME = re.compile(r"(.{6,20}?)(?:,? (\d\d?:[\d:.]+(?:\s?[AaPp][Mm])?))?")
_TIME_PATTERNS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")
_UNAMBIGUOUS_PATTERNS = (
    "%Y-%m-%d|%Y/%m/%d|%Y年%m月%d日|%d-%b-%Y|%d-%b-%y|%d %b %Y|%d %B %Y|%b %d, %Y|%B %d, %Y"
)
_DATE_PATTERNS = {
    "day-first": f"%d/%m/%Y|%d/%m/%y|%d-%m-%Y|%d-%m-%y|%d.%m.%Y|%d.%m.%y|{_UNAMBIGUOUS_PATTERNS}",
    "month-first": f"%m/%d/%Y|%m/%d/%y|%m-%d-%Y|%m-%d-%y|{_UNAMBIGUOUS_PATTERNS}",
}


def _make_number_parser(group_separators: str, decimal_mark: str) -> CellParser:
    groups = rf"[1-9]\d{{0,2}}(?:[{group_separators}]\d{{3}})+"
    fraction = rf"(?:[{decimal_mark}](\d+))?"
    pattern = re.compile(rf"([-+]?(?:{groups}|\d*)){fraction}([eE][-+]?\d+)?", re.ASCII)
    remove_groups = str.maketrans("", "", group_separators)

    def parse_number(cell: str) -> int | float | None:
        if cell.isdigit() and cell.isascii() and len(cell) <= _MAX_CELL_CHARACTERS:
            return int(cell)
        if len(cell) > _MAX_CELL_CHARACTERS or not (match := pattern.fullmatch(cell)):
            return None
        integer, decimals, exponent = match.groups("")
        integer = integer.translate(remove_groups)
        with suppress(ValueError):  # no digits
            if not exponent and not decimals.strip("0"):  # pandas writes 12 as 12.0 beside a gap
                return int(integer)
            number = float(f"{integer}.{decimals}{exponent}")
            return number if math.isfinite(number) else None
        return None

    return parse_number


def _get_shape(date_text: str) -> str:
    """Return the layout of a date, such as "n/n/nn" for "1/12/2024"."""
    return re.sub(r"\d\d?", "n", re.sub("[A-Za-z]+", "a", date_text))


@lru_cache
def _group_date_patterns(order: str) -> dict[str, list[str]]:
    """Return the `strptime` patterns by shape, since trying one that does not match is slow."""
    patterns: dict[str, list[str]] = {}
    for pattern in _DATE_PATTERNS[order].split("|"):
        patterns.setdefault(_get_shape(f"{datetime(2000, 1, 1):{pattern}}"), []).append(pattern)
    return patterns


@lru_cache(1 << 16)
def _parse_day(text: str, order: str, first_year: int) -> str | None:
    for pattern in _group_date_patterns(order).get(_get_shape(text), ()):
        with suppress(ValueError):
            day = datetime.strptime(text, pattern).date()
            year = first_year + (day.year - first_year) % 100 if "%y" in pattern else day.year
            return str(day.replace(year=year))
    return None


@lru_cache(1 << 16)
def _parse_time(text: str) -> str | None:
    for pattern in _TIME_PATTERNS:
        with suppress(ValueError):
            return str(datetime.strptime("".join(text.split()), pattern).time())
    return None


def _parse_date(cell: str, order: str, first_year: int) -> str | None:
    """Return `cell` in ISO 8601. A two-digit year is in the century from `first_year`."""
    if ISO_DATE.fullmatch(cell):
        return cell
    match = _DATE_AND_TIME.fullmatch(cell)
    if not match or not (day := _parse_day(match[1], order, first_year)):
        return None
    return (time := _parse_time(match[2])) and f"{day}T{time}" if match[2] else day


PARSERS: dict[str, CellParser] = {
    "boolean": lambda cell: {"true": True, "false": False}.get(cell.lower()),
    "decimal-point": _make_number_parser(", \u00a0\u202f\u2019'", "."),
    "decimal-comma": _make_number_parser(". \u00a0\u202f", ","),
    **{o: partial(_parse_date, order=o, first_year=_POSIX_FIRST_YEAR) for o in DATE_FORMATS},
}


def get_parser(format_name: str, column: str) -> CellParser:
    """Return the parser of a format. It rejects a two-digit year whose century is ambiguous."""
    order, _, first_year = format_name.partition(":")
    if order not in DATE_FORMATS:
        return PARSERS[format_name]
    if first_year:
        return partial(_parse_date, order=order, first_year=int(first_year))

    def parse_date(cell: str) -> str | None:
        later = PARSERS[order](cell)
        earlier = later if later == cell else _parse_date(cell, order, _EXCEL_FIRST_YEAR)
        if earlier != later:
            raise InvalidInputError(
                f"{cell!r} in column {column!r} may be {earlier} or {later}: the century is "
                f"ambiguous; pass --column-format '{column}={order}:1930' for 1930 to 2029, "
                "or another first year"
            )
        return later

    return parse_date

"""Infer the format of each untyped column from all of its cells, and convert the cells.

A column is text unless one format parses every cell. Where two formats give different values, or
a few cells keep a column from being typed, the input is rejected instead.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InvalidInputError
from .cell_formats import DATE_FORMATS, ISO_DATE, NUMBER_FORMATS, PARSERS, CellParser, get_parser

_SAMPLED_CELLS = 200
_FORMAT_GROUPS = {"number": NUMBER_FORMATS, "date": DATE_FORMATS}
"""What is recorded of a column whose cells fit both formats of a kind, such as 1, 2 and 3."""
_NULL_MARKER = re.compile(
    r"|-|n/?a|na[nt]|<na>|null|none|\\n|[-+]?inf(inity)?|#(n/a|name\?|(div/0|value|ref|num|null)!)",
    re.IGNORECASE,
)
"""Cells that denote a missing value in a column that is not text."""
_CODE = re.compile(r"0\d+|(?!1[0-8])\d{20}|\d{21,}")
"""Digits that make their whole column text: a postal code, or a number well beyond 64 bits."""
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_POSSIBLE_CODE = re.compile(
    rf"{_CODE.pattern}|\+\d+|\d+[eE]\d+|\d+( \d+){{2,}}|\d\d?([-.])\d\d?\2\d\d|0\d+[.,]\d+"
    rf"|{_OCTET}(?:\.{_OCTET}){{3}}"
)
"""Also phone numbers, hashes, versions and IP addresses. Only an explicit format parses them."""
_PADDED_SHORT_DATE = re.compile(r"\d\d([-.])\d\d\1\d\d")
_INTEGER = r"-?(0|[1-9][0-9]{0,17})"
_NEUTRAL_CELLS: dict[tuple[str, ...], re.Pattern[str]] = {
    NUMBER_FORMATS: re.compile(_INTEGER),
    ("decimal-point",): re.compile(rf"{_INTEGER}(\.[0-9]{{1,20}})?"),
    DATE_FORMATS: ISO_DATE,
    ("boolean",): re.compile("true|false", re.IGNORECASE | re.ASCII),
}
"""By remaining formats, the common cells that cannot change them, and so need no parsing."""


def is_null_marker(cell: str) -> bool:
    return bool(_NULL_MARKER.fullmatch(cell))


def infer_value_format(value: Any) -> str | None:
    """Return the format, or group of formats, in which a cell would give the stored `value`."""
    if isinstance(value, str):
        return "date" if PARSERS["day-first"](value) == value else "text"
    return {bool: "boolean", int: "number", float: "number"}.get(type(value))


class ColumnProfile:
    """The formats that parse every cell of one column so far."""

    def __init__(self, name: str, stored_format: str | None) -> None:
        """`stored_format` is the column's format in the destination index, if it has one."""
        self._name, self._stored_format = name, stored_format
        self._stored_base = stored_format and stored_format.partition(":")[0]
        self._kind: Iterable[str] = PARSERS
        if self._stored_base:
            groups = (g for n, g in _FORMAT_GROUPS.items() if self._stored_base in (n, *g))
            self._kind = next(groups, [self._stored_base])
        self.formats = list(self._kind)
        self._sample: list[str] = []
        self._neutral_cell: re.Pattern[str] | None = None
        self._first_mismatches: dict[str, tuple[str, str]] = {}
        self._conflict: tuple[str, str, list[Any]] | None = None

    def add_cell(self, location: str, cell: str) -> None:
        is_sampled = len(self._sample) < _SAMPLED_CELLS
        if not is_sampled and self._neutral_cell and self._neutral_cell.fullmatch(cell):
            return
        if not (self.formats or is_sampled) or is_null_marker(cell := cell.strip()):
            return
        if is_sampled:
            self._sample.append(cell[:80])
        values = {name: self._parse_cell(name, cell) for name in self.formats}
        for name, value in values.items():
            if value is None:
                self.formats.remove(name)
                self._first_mismatches[name] = location, cell[:80]
        self._neutral_cell = _NEUTRAL_CELLS.get(tuple(self.formats))
        if len(self.formats) == 2:
            first, second = (values[name] for name in self.formats)
            # A cell with a comma is ambiguous even where a decimal point is preferred.
            if first != second and (not self._conflict or "," in cell):
                self._conflict = location, cell, [first, second]

    def _parse_cell(self, format_name: str, cell: str) -> Any:
        value = PARSERS[format_name](cell)
        is_code = self._stored_base not in DATE_FORMATS and _POSSIBLE_CODE.fullmatch(cell)
        return None if is_code else value

    def choose_format(self, prefers_point: bool) -> str | None:
        """Return the format or group of formats, or None if every cell is null.

        With `prefers_point`, a cell such as 1.200 has a decimal point unless another one decides.
        """
        if not self._sample or self._stored_base in self.formats:
            return self._stored_format
        if not self.formats:
            self._check_text_column()
            self._check_short_dates()
            return "text"
        if len(self.formats) == 1:
            return self.formats[0]
        if self._conflict is None:
            return "number" if self.formats[0] in NUMBER_FORMATS else "date"
        location, cell, values = self._conflict
        if prefers_point and self.formats[0] == "decimal-point" and "," not in cell:
            return "decimal-point"
        cause = f"{location}: {cell!r} in column {self._name!r} may be {values[0]} or {values[1]}"
        raise self._make_ambiguity_error(cause, self.formats)

    def _check_short_dates(self) -> None:
        """Reject a column of only cells such as 25.03.24, which may be dates or versions."""
        if not all(map(_PADDED_SHORT_DATE.fullmatch, self._sample)):
            return
        if formats := [name for name in DATE_FORMATS if all(map(PARSERS[name], self._sample))]:
            location, cell = self._first_mismatches[formats[0]]
            cause = f"{location}: {cell!r} in column {self._name!r} may be a date or a code"
            raise self._make_ambiguity_error(cause, formats)

    def _make_ambiguity_error(self, cause: str, formats: list[str]) -> InvalidInputError:
        options = " or ".join(f"'{self._name}={name}'" for name in formats)
        return InvalidInputError(
            f"{cause}, and no other cell decides; pass --column-format {options}, or "
            f"--as-text {self._name!r}"
        )

    def _check_text_column(self) -> None:
        """Reject a column that is mostly typed. As text, filters on it would match no row."""
        match_counts = {
            name: sum(self._parse_cell(name, cell) not in (None, cell) for cell in self._sample)
            for name in self._kind
        }
        best = max(match_counts, key=lambda name: (match_counts[name], name == self._stored_base))
        location, cell = self._first_mismatches[best]
        expected = "as the index has in this column"
        if not self._stored_format:
            has_digit = any(map(str.isdigit, cell))
            is_minority = 2 * match_counts[best] + has_digit <= len(self._sample)
            if (
                is_minority
                or not match_counts[best]
                or any(map(_CODE.fullmatch, [cell, *self._sample]))
            ):
                return
            expected = "like the column's other cells"
        kind = next((kind for kind, names in _FORMAT_GROUPS.items() if best in names), best)
        hint = "correct or empty the cell"
        if PARSERS[best](cell) is not None:
            hint = f"pass --column-format '{self._name}={best}'"
        raise InvalidInputError(
            f"{location}: expected a {kind} in column {self._name!r}, {expected}, received "
            f"{cell!r}; {hint}, or pass --as-text {self._name!r}"
        )


def make_converter(column: str, format_name: str | None) -> CellParser:
    """Return a function from a cell to its payload value. It rejects a cell in another format."""
    if format_name in (None, "text"):
        return lambda cell: cell or None
    parse = get_parser(_FORMAT_GROUPS.get(format_name, [format_name])[0], column)

    def convert_cell(cell: str) -> Any:
        if (value := parse(cell := cell.strip())) is None and not is_null_marker(cell):
            raise InvalidInputError(
                f"expected the format {format_name} in column {column!r}, received {cell!r:.80}"
            )
        return value

    return convert_cell


def refine_formats(stored: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Return the `new` formats that agree with `stored`: a format can only become more specific."""

    def is_compatible(old: str | None, format_name: str) -> bool:
        return old is None or format_name.partition(":")[0] in _FORMAT_GROUPS.get(old, [old])

    return {key: name for key, name in new.items() if is_compatible(stored.get(key), name)}

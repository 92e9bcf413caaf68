"""Read the rows of several tables as typed values. CSV cells and partition values need a format."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..errors import InvalidInputError, prefix_errors
from ..results import Row
from .column_types import ColumnProfile, infer_value_format, is_null_marker, make_converter
from .csv_files import CsvReader
from .json_files import JsonReader
from .parquet_files import ParquetReader
from .tables import convert_float_id, parse_id, parse_partitions
from .text import normalize_name

Table = CsvReader | ParquetReader | JsonReader
FormatGetter = Callable[[], Mapping[str, str]]
"""Returns the column formats of the destination index, by normalized name."""

_ID_KEY, _DOTTED_IDS = "", "dotted"
"""The ids' key among the formats, and the format of ids such as 1.0 and 1.1, which are strings."""
_DOTTED_ID = re.compile(r"\d+\.\d+")
_FLOAT_ID = re.compile(r"(0|[1-9]\d*)\.(?!000$)0+|\d(\.\d+)?[eE]\+\d\d")
_PARTITION_LITERAL = re.compile(r"|true|false|-?(0|[1-9]\d{0,18})(\.\d+)?", re.IGNORECASE)
_TOTAL_LABEL = re.compile(r"(grand |sub)?totals?:?|summ?e?:?|gesamt:?|合计|合計", re.IGNORECASE)
_CODE_FENCE = "```"
_AMOUNT = re.compile(r"\W*\d[\d\W]*")


def infer_stored_formats(rows: Iterable[Row]) -> dict[str, str]:
    """Return the formats that `rows` imply, for the columns of an index that no CSV supplied."""
    formats: dict[str, set[str | None]] = {}
    has_integer_id = has_digit_string_id = False
    for row in rows:
        if isinstance(row.id, int):
            has_integer_id = True
            formats.setdefault(_ID_KEY, {"number"})
        elif isinstance(row.id, str) and _DOTTED_ID.fullmatch(row.id):
            formats[_ID_KEY] = {_DOTTED_IDS}
        elif isinstance(row.id, str) and isinstance(parse_id(row.id), int):
            has_digit_string_id = True
        for key, value in (row.payload or {}).items():
            is_null = value is None or (isinstance(value, str) and is_null_marker(value))
            if key.strip() and not is_null:
                formats.setdefault(normalize_name(key), set()).add(infer_value_format(value))
    if has_digit_string_id and not has_integer_id:  # the cell 7 must replace the row "7"
        formats[_ID_KEY] = {"text"}
    return {key: name for key, (name, *others) in formats.items() if name and not others}


class TypedRows:
    """The rows of `tables`. A column has one format in all of them.

    That is the one in `explicit_formats`, or else the destination index's, or else inferred.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        id_column: str,
        content_column: str,
        explicit_formats: Mapping[str, str],
        get_stored_formats: FormatGetter,
        infers_formats: bool,
    ) -> None:
        self._infers_formats = infers_formats
        self._tables, self._get_stored_formats = tables, get_stored_formats
        self._id_column, self._content_column = map(normalize_name, (id_column, content_column))
        self._explicit_formats = {self._get_key(k): v for k, v in explicit_formats.items()}
        self.column_names: set[str] = set()
        """The normalized names of the untyped columns, once `formats` has been read."""

    def _get_key(self, column: str) -> str:
        return _ID_KEY if (name := normalize_name(column)) == self._id_column else name

    @cached_property
    def formats(self) -> dict[str, str]:
        """The format of each untyped column, by normalized name."""
        csv_tables = [table for table in self._tables if isinstance(table, CsvReader)]
        partitions = [(table, parse_partitions(table.path)) for table in self._tables]
        if not csv_tables and not any(cells for _, cells in partitions):
            return {}
        stored = self._get_stored_formats()
        formats = dict.fromkeys(self._list_text_partitions(partitions) - {*stored}, "text")
        formats |= {key: name for key, name in stored.items() if name in ("text", _DOTTED_IDS)}
        formats |= self._explicit_formats
        keys: dict[str, str] = {}
        profiles: dict[str, ColumnProfile] = {}
        rows = [(str(table.path), cells) for table, cells in partitions]
        for source in (rows, *map(self._check_totals, csv_tables)):
            for location, row in source:
                for name, cell in row.items():
                    if (key := keys.get(name)) is None:
                        key = keys[name] = self._get_key(name)
                        is_payload = key not in (_ID_KEY, self._content_column)
                        if (
                            self._infers_formats
                            and is_payload
                            and key not in formats
                            and key not in profiles
                        ):
                            profiles[key] = ColumnProfile(name, stored.get(key))
                    if profile := profiles.get(key):
                        profile.add_cell(location, cell)
                    elif key == _ID_KEY and _is_dotted_id(cell):
                        formats.setdefault(_ID_KEY, _DOTTED_IDS)
        self.column_names = set(map(normalize_name, keys))
        # Where the decimal mark is a comma, spreadsheets choose another delimiter.
        prefers_point = all(table.delimiter == "," for table in csv_tables) and not any(
            profile.formats == ["decimal-comma"] for profile in profiles.values()
        )
        inferred = {key: profile.choose_format(prefers_point) for key, profile in profiles.items()}
        used_keys = set(keys.values()) - {self._content_column}
        return {
            key: name for key, name in (inferred | formats).items() if name and key in used_keys
        }

    def _list_text_partitions(self, partitions: list[tuple[Table, dict[str, str]]]) -> set[str]:
        """Return the partition columns that were strings when they were written."""
        names = set()
        for table, cells in partitions:
            strings = table.list_string_columns() if isinstance(table, ParquetReader) else ()
            names |= {
                k for k, v in cells.items() if k in strings or not _PARTITION_LITERAL.fullmatch(v)
            }
        return set(map(normalize_name, names)) - {self._id_column}

    def _check_totals(self, table: CsvReader) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the rows of `table`, and reject a row that is a summary instead of a record."""
        id_name = content_name = None
        integer_id_count = 0
        for number, (location, row) in enumerate(table, 1):
            if content_name is None:
                names = {normalize_name(name): name for name in row}
                id_name, content_name = names.get(self._id_column), names[self._content_column]
            has_integer_id = id_name is not None and row[id_name].strip().isdecimal()
            is_last, is_empty = number == table.count_rows(), not row[content_name].strip()
            if number > 1 and not has_integer_id and (is_last or is_empty):
                label, *others = filter(None, map(str.strip, row.values()))
                has_amounts = all(_AMOUNT.fullmatch(c) or is_null_marker(c) for c in others)
                is_total = _TOTAL_LABEL.fullmatch(label) and has_amounts and (others or is_empty)
                is_footer = is_last and is_empty and integer_id_count == number - 1 > 1
                if is_total or is_footer or (is_last and label == _CODE_FENCE):
                    column = next(name for name, cell in row.items() if cell.strip())
                    raise InvalidInputError(
                        f"{location} looks like a totals row or a footer, with {label!r:.80} in "
                        f"column {column!r}; delete it"
                    )
            integer_id_count += has_integer_id
            yield location, row

    def _make_converter(self, name: str) -> Callable[[str], Any]:
        if (key := self._get_key(name)) == self._content_column:
            return str
        if key != _ID_KEY:
            return make_converter(name, self.formats.get(key))
        if self.formats.get(key) == "text":
            return str
        return parse_id if self.formats.get(key) == _DOTTED_IDS else _parse_id_cell

    def read_rows(self, table: Table) -> Iterator[tuple[str, Any]]:
        """Yield the (location, row) pairs of one of the tables, with its partition values."""
        with prefix_errors(str(table.path)):
            partitions = parse_partitions(table.path).items()
            values = {name: self._make_converter(name)(cell) for name, cell in partitions}
        converters = None
        for location, row in table:
            if isinstance(table, CsvReader):
                converters = converters or list(map(self._make_converter, row))
                with prefix_errors(location):
                    cells = zip(converters, row.items(), strict=True)
                    row = {name: convert(cell) for convert, (name, cell) in cells}
            if values and isinstance(row, dict):
                row |= {name: value for name, value in values.items() if name not in row}
            yield location, row


def _is_dotted_id(cell: str) -> bool:
    return bool(_DOTTED_ID.fullmatch(cell)) and not _FLOAT_ID.fullmatch(cell)


def _parse_id_cell(cell: str) -> int | str:
    if not _FLOAT_ID.fullmatch(cell := cell.strip()):
        return parse_id(cell)
    if "+" in cell:
        raise InvalidInputError(
            f"the id {cell!r} is in exponent notation, and may have lost digits; write it in "
            "full, or name the id column in --as-text"
        )
    return convert_float_id(float(cell))

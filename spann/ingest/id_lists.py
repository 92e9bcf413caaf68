"""Read a file of ids: one per line, or one column of a table."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InvalidInputError, prefix_errors
from ..parallel import make_slices
from ..results import Id, Row
from .csv_files import CsvReader
from .json_files import JsonReader
from .parquet_files import ParquetReader
from .records import check_id
from .sources import read_ids
from .tables import CSV_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES, convert_float_id, parse_id
from .text import normalize_name, read_lines

_MAX_HEADER_ROW, _IDS_PER_BATCH = 20, 1024

Retrieve = Callable[[list[Id]], list[Row | None]]


def read_id_list(path: Path, column: str | None = None) -> Iterator[Id]:
    """Yield the ids in `path`. An untyped format yields strings, which `resolve_ids` converts."""
    if (suffix := path.suffix.lower()) == ".npy":
        yield from read_ids(path)
        return
    is_typed = suffix in (*JSON_SUFFIXES, *PARQUET_SUFFIXES)
    for location, value in (_read_typed_values if is_typed else _read_cell_values)(path, column):
        with prefix_errors(location):
            yield check_id(convert_float_id(value))


def _read_typed_values(path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    name = column or "id"
    is_json = path.suffix.lower() in JSON_SUFFIXES
    table = JsonReader(path) if is_json else ParquetReader(path, [name], name)
    for location, row in table:
        if isinstance(row, dict):
            keys = [key for key in row if normalize_name(key) == normalize_name(name)]
            keys = keys or ([] if column else [*row])
            if len(keys) != 1:
                raise InvalidInputError(f"{location}: expected {name!r}, found {[*row]!r:.200}")
            row = row[keys[0]]
        yield location, row


def _read_cell_values(path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    def read_rows() -> Iterator[tuple[str, list[str]]]:
        if path.suffix.lower() in CSV_SUFFIXES:
            return CsvReader(path).read_cells()
        return ((location, [line]) for location, line in read_lines(path))

    name = normalize_name(column or "id")
    first_rows = [[*map(normalize_name, row)] for _, row in islice(read_rows(), _MAX_HEADER_ROW)]
    headers = ((n, cells.index(name)) for n, cells in enumerate(first_rows, 1) if name in cells)
    header_row, column_index = next(headers, (0, 0))
    if not column and header_row > 1 and not any(map(any, (cells[1:] for cells in first_rows))):
        header_row = 0  # in a single column, "id" is a header only on the first row
    if column and not header_row:
        raise InvalidInputError(f"{path}: expected a header with {column!r}")
    for location, cells in islice(read_rows(), header_row, None):
        if not header_row and any(cells[1:]):
            raise InvalidInputError(
                f"{location}: expected one id, or a header that names its column"
            )
        if column_index < len(cells) and cells[column_index]:
            yield location, cells[column_index]


def resolve_ids(retrieve: Retrieve, ids: list[Id]) -> list[Id]:
    """Return the ids as stored. Digits name the integer id if it exists, or else the string."""

    def list_variants(id_: Id) -> list[Id]:
        text = id_.removeprefix('"').removesuffix('"') if isinstance(id_, str) else str(id_)
        # pandas writes a column of integers with gaps as floats.
        integer = parse_id(text.removesuffix(".0"))
        parsed = [parse_id(id_)] if isinstance(id_, str) else []
        return list(dict.fromkeys([*parsed, id_, text, *[integer] * (type(integer) is int)]))

    resolved = []
    for part in make_slices(len(ids), _IDS_PER_BATCH):
        candidates = list(map(list_variants, ids[part]))
        rows = iter(retrieve([id_ for variants in candidates for id_ in variants]))
        for variants in candidates:
            stored_ids = [row.id for row in islice(rows, len(variants)) if row]
            resolved.append((stored_ids or variants)[0])
    return resolved

"""Read an edge list: a file of links between records."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import InvalidInputError
from ..results import Id
from .csv_files import CsvReader
from .json_files import JsonReader
from .parquet_files import ParquetReader
from .tables import JSON_SUFFIXES, PARQUET_SUFFIXES, convert_float_id, parse_id
from .text import normalize_name

_ENDPOINT_NAMES = (("source", "target"), ("src", "dst"), ("from", "to"))


def read_edges(path: Path, ids: Iterable[Id]) -> dict[Id, list[Id]]:
    """Return each source's targets, in file order. A source must be in `ids`; a target need not."""
    id_by_text = {str(id_): id_ for id_ in ids}
    # pandas writes an integer column that has missing values as floats.
    id_by_text = {f"{id_}.0": id_ for id_ in id_by_text.values() if type(id_) is int} | id_by_text
    adjacency: dict[Id, dict[Id, None]] = {}
    for location, (source, target) in _read_endpoints(path, id_by_text):
        target = id_by_text.get(str(target), target)
        if isinstance(target, str) and target not in id_by_text:
            integer = parse_id(target.removesuffix(".0"))
            target = integer if type(integer) is int and target.endswith(".0") else target
        if str(source) not in id_by_text or type(target) not in (int, str) or target == "":
            raise InvalidInputError(
                f"{location}: expected a record's id and then another id, received {source!r:.80} "
                f"and {target!r:.80}"
            )
        adjacency.setdefault(id_by_text[str(source)], {})[target] = None
    if not adjacency:
        raise InvalidInputError(f"{path} has no edge whose source is one of the records' ids")
    return {source: list(targets) for source, targets in adjacency.items()}


def _find_endpoint_columns(names: Iterable[str]) -> tuple[int, int] | None:
    """Return the indexes of the source and target columns, or None if `names` lacks them."""
    names = list(map(normalize_name, names))
    pairs = ((names.index(a), names.index(b)) for a, b in _ENDPOINT_NAMES if {a, b} <= {*names})
    return next(pairs, None)


def _read_endpoints(path: Path, ids: Container[str]) -> Iterator[tuple[str, list[Any]]]:
    """Yield (location, [source, target]), from the named columns or else from the first two."""
    suffix, columns = path.suffix.lower(), None
    if suffix in (*JSON_SUFFIXES, *PARQUET_SUFFIXES):
        table = JsonReader(path) if suffix in JSON_SUFFIXES else ParquetReader(path, ())
        for location, row in table:
            columns = _find_endpoint_columns(row) if isinstance(row, dict) else None
            values = list(row.values()) if isinstance(row, dict) else row
            if not isinstance(values, list) or len(values) < 2:
                raise InvalidInputError(f"{location}: expected a source and a target")
            yield location, [convert_float_id(values[column]) for column in columns or (0, 1)]
        return
    for location, cells in CsvReader(path).read_cells():
        cells = cells if any(cells[1:]) else [*cells[0].split(), ""]  # whitespace-delimited
        if columns is None:  # skip title rows and the header
            if (columns := _find_endpoint_columns(cells)) or all(c not in ids for c in cells[:2]):
                continue
            columns = 0, 1
        yield location, [parse_id(cells[i]) if i < len(cells) else "" for i in columns]

"""Stream the rows of a Parquet file through DuckDB."""

import glob
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from ..errors import InvalidInputError
from .json_files import JSON_DECODER
from .text import normalize_name

_OFFLINE_CONFIG = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_ROWS_PER_BATCH = 256
_VECTOR_DTYPES = {"TINYINT[]": "int8", "UTINYINT[]": "uint8"}
_FLOAT_TYPE = re.compile(r'("[^"]*")|\bFLOAT\b(?! )')  # in a DuckDB type, but not as a field name
_DECIMAL_TYPE = re.compile(r"DECIMAL\(\d+,\d+\)")
_UNNAMED_INDEX = re.compile(r"__index_level_(\d+)__")
_FLOAT16_DECODER = json.JSONDecoder(
    parse_constant=lambda _: None, parse_float=lambda text: float(str(np.float16(text)))
)


class _Column(NamedTuple):
    name: str
    sql_type: str
    is_float16: bool
    """Whether its floats are float16, which DuckDB widens to FLOAT."""


def _quote_sql(text: str, quote: str = "'") -> str:
    return quote + text.replace(quote, 2 * quote) + quote


@contextmanager
def _connect_duckdb(path: Path) -> Iterator[Any]:
    """Yield an in-memory DuckDB connection, and report its errors as failures to read `path`."""
    import duckdb

    if not path.is_file():
        raise InvalidInputError(f"cannot read {path}: no such file")
    config: dict[str, Any] = {**_OFFLINE_CONFIG, "threads": 1, "temp_directory": ""}
    try:
        with duckdb.connect(config=config) as database:
            database.execute("SET TimeZone='UTC'; SET enable_progress_bar=false")
            yield database
    except duckdb.Error as error:
        cause = " ".join(line[:200] for line in str(error).split("\n\n")[0].splitlines()[:3])
        raise InvalidInputError(f"cannot read {path}: {cause}") from None


def _stream_rows(database: Any, query: str) -> Iterator[tuple]:
    result = database.execute(query)
    while rows := result.fetchmany(_ROWS_PER_BATCH):
        yield from rows


def _select_payload(column: _Column) -> tuple[str, Callable[[Any], Any]]:
    """Return SQL for `column`, and a function from its result to a JSON value.

    A float32 passes through text, so 19.99 stays 19.99.
    """
    value = _quote_sql(column.name, '"')
    if _DECIMAL_TYPE.fullmatch(column.sql_type):  # `to_json` would round it to a float64
        return value, _convert_decimal
    for new_type in ("VARCHAR", "DOUBLE"):
        sql_type = _FLOAT_TYPE.sub(lambda match: match[1] or new_type, column.sql_type)  # noqa: B023
        if sql_type != column.sql_type:
            value = f"CAST({value} AS {sql_type})"
    return f"to_json({value})", _FLOAT16_DECODER.decode if column.is_float16 else _decode_json


def _convert_decimal(value: Decimal) -> int | float:
    return int(value) if value == int(value) else float(value)


def _decode_json(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:  # the slower decoder reads NaN as None
        return JSON_DECODER.decode(text)


class ParquetReader:
    """Reads (location, row) pairs. `raw_columns` keep their type; others become JSON values.

    An unnamed pandas index of strings becomes `id_column`, if the file has no such column.
    """

    def __init__(self, path: Path, raw_columns: Sequence[str], id_column: str = "id") -> None:
        self.path, self._raw_columns = path, set(map(normalize_name, raw_columns))
        self._id_column = id_column
        quoted_path = _quote_sql(glob.escape(str(path.absolute())))
        self._source = f"read_parquet({quoted_path}, hive_partitioning=false)"
        with _connect_duckdb(path) as database:
            query = f"SELECT value FROM parquet_kv_metadata({quoted_path}) WHERE key = 'pandas'"
            self._pandas_json = (database.execute(query).fetchone() or [b"{}"])[0]
            fields = "name, num_children, logical_type, type"
            nodes = database.execute(
                f"SELECT {fields} FROM parquet_schema({quoted_path})"
            ).fetchall()
            leaf_types = _read_children(path, iter(nodes[1:]), nodes[0][1])
            columns = database.execute(f"DESCRIBE FROM {self._source}").fetchall()
            self._columns = [
                _Column(name, sql_type, _is_float16(types))
                for (name, sql_type, *_), types in zip(columns, leaf_types, strict=True)
            ]
            self._row_count = database.execute(f"SELECT count(*) FROM {self._source}").fetchone()[0]

    @cached_property
    def _pandas_metadata(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._pandas_json))
        except (ValueError, TypeError) as error:
            raise InvalidInputError(f"{self.path} has invalid pandas metadata: {error}") from None

    def count_rows(self) -> int:
        return self._row_count

    def get_vector_dtype(self, name: str) -> str:
        """Return the dtype in which to store the vectors of column `name`."""
        for column in self._columns:
            if normalize_name(column.name) == normalize_name(name):
                default = "float16" if column.is_float16 else "float32"
                return _VECTOR_DTYPES.get(column.sql_type, default)
        return "float32"

    def list_string_columns(self) -> list[str]:
        """Return the columns that were strings in pandas, including the partition columns."""
        columns = self._pandas_metadata.get("columns", ())
        return [
            str(c["name"]) for c in columns if c.get("numpy_type") in ("object", "str", "string")
        ]

    def _get_output_name(self, column: _Column) -> str | None:
        """Return the key of `column`. An unnamed index is named as by pandas' `reset_index`."""
        if not (match := _UNNAMED_INDEX.fullmatch(column.name)):
            return column.name
        names = {normalize_name(other.name) for other in self._columns}
        if len(self._pandas_metadata.get("index_columns", ())) > 1 or "index" in names:
            return f"level_{match[1]}"
        if normalize_name(self._id_column) in names:  # integers are then leftover row numbers
            return None if column.sql_type == "BIGINT" else "index"
        return self._id_column if column.sql_type == "VARCHAR" else "index"

    def _read_range_index(self) -> dict[str, range]:
        """Return any RangeIndex by its key. pandas stores one as metadata instead of a column."""
        match self._pandas_metadata.get("index_columns"):
            case [{"name": name, "start": int(start), "stop": int(stop), "step": int(step)}]:
                values = range(start, stop, step)
            case _:
                return {}
        # Each partition or slice of a table has the metadata of the whole table.
        is_complete = len(values) == self._row_count
        if name is None:
            is_id = normalize_name(self._id_column) == "index"
            is_needed = is_id or values != range(self._row_count)
            key = self._get_output_name(_Column("__index_level_0__", "BIGINT", False))
            return {key: values} if key and is_needed and is_complete else {}
        if any(column.name == name for column in self._columns):
            return {}
        if not is_complete:
            raise InvalidInputError(
                f"{self.path} has {self._row_count:,} of the {len(values):,} rows of the pandas "
                f"index {name!r}, but not their values; write it with to_parquet(index=True)"
            )
        return {str(name): values}

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        decoders: dict[str, Callable[[Any], Any] | None] = {}
        select, ranges = [], self._read_range_index()
        for column in self._columns:
            if (name := self._get_output_name(column)) is None:
                continue
            if normalize_name(name) in self._raw_columns:
                sql, decoders[name] = _quote_sql(column.name, '"'), None
            else:
                sql, decoders[name] = _select_payload(column)
            select.append(sql)
        with _connect_duckdb(self.path) as database:
            rows = _stream_rows(database, f"SELECT {', '.join(select)} FROM {self._source}")
            for number, row in enumerate(rows, 1):
                fields: dict[str, Any] = {
                    name: values[number - 1] for name, values in ranges.items()
                }
                for (name, decode), value in zip(decoders.items(), row, strict=True):
                    is_null = value is None or (type(value) is float and value != value)
                    fields[name] = None if is_null else decode(value) if decode else value
                yield f"row {number} of {self.path}", fields


def _read_children(path: Path, nodes: Iterator[tuple], count: int) -> list[set[str]]:
    """Consume `count` siblings of a depth-first Parquet schema, and return their leaf types."""
    types_by_name: dict[bytes, set[str]] = {}
    for name, child_count, logical_type, physical_type in islice(nodes, count):
        if (key := name.encode().lower()) in types_by_name:  # DuckDB would rename it
            raise InvalidInputError(f"{path} has two columns named {name!r}, ignoring case")
        children = _read_children(path, nodes, child_count or 0)
        types_by_name[key] = set().union(*children) or {logical_type or physical_type}
    return list(types_by_name.values())


def _is_float16(leaf_types: set[str]) -> bool:
    return leaf_types & {"Float16Type()", "FLOAT", "DOUBLE"} == {"Float16Type()"}

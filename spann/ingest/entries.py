"""Read unvalidated records from the rows of tables or from the files in directories."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from ..config import MAX_TEXT_CHARACTERS, Settings
from ..errors import InvalidInputError, prefix_errors
from ..results import Id, Payload
from .cell_formats import FORMAT_PATTERN
from .csv_files import CsvReader
from .json_files import JsonReader, parse_json
from .parquet_files import ParquetReader
from .records import check_id
from .table_rows import FormatGetter, Table, TypedRows
from .tables import (
    CSV_SUFFIXES,
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    convert_float_id,
    list_files,
    list_table_files,
)
from .text import normalize_name, open_text

_EXPORT_KEYS = {"id", "vector", "payload"}
_VECTOR_SYNTAX = "a JSON list, such as a NumPy array's tolist()"


class Entry(NamedTuple):
    """One input record. `content` is text, a file's Path or bytes, or a vector."""

    location: str  # the file and row, for error messages
    id: Id
    content: Any
    payload: Payload | None


class Columns(Settings):
    """The names of a table's id and content columns. The others' formats override inference."""

    id: str | None = None
    vector: str | None = None
    text: str | None = None
    image: str | None = None
    file: str | None = None
    as_text: tuple[str, ...] = ()
    column_formats: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_single_content(self) -> Self:
        if sum(name is not None for name in (self.vector, self.text, self.image, self.file)) > 1:
            raise ValueError("pass only one of vector, text, image and file")
        return self

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        for name, format_name in self.column_formats.items():
            if not re.fullmatch(FORMAT_PATTERN, format_name):
                raise ValueError(
                    "column_formats: expected text, boolean, decimal-point, decimal-comma, "
                    f"day-first[:YEAR] or month-first[:YEAR] for {name!r}, received {format_name!r}"
                )
        return self

    @property
    def file_column(self) -> str | None:
        return self.file or self.image

    @property
    def document_column(self) -> str | None:
        return self.text or self.file_column

    @property
    def content_column(self) -> str:
        return self.document_column or self.vector or "vector"


class TableReader:
    """Reads the rows of CSV, Parquet and JSON files as entries.

    Without an id column, a row's id is its number. An upsert passes `get_stored_formats`, and
    requires ids. Without `has_typed_payloads`, CSV payloads stay text, so none is ambiguous.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        columns: Columns,
        get_stored_formats: FormatGetter | None = None,
        has_typed_payloads: bool = True,
    ) -> None:
        self._columns, self._id_column = columns, columns.id or "id"
        self._is_upsert = get_stored_formats is not None
        self._needs_ids = self._is_upsert or bool(columns.id)
        self._explicit_formats = columns.column_formats | dict.fromkeys(columns.as_text, "text")
        self._tables = [self._open_table(file) for path in paths for file in list_table_files(path)]
        names = self._id_column, columns.content_column
        self._rows = TypedRows(
            self._tables,
            *names,
            self._explicit_formats,
            get_stored_formats or dict,
            has_typed_payloads,
        )
        self.formats = self._rows.formats
        """The formats of the untyped columns, which the index records for later upserts."""
        has_only_csv = all(isinstance(table, CsvReader) for table in self._tables)
        for name in (*columns.column_formats, *(columns.as_text if has_only_csv else ())):
            if normalize_name(name) not in self._rows.column_names and self.count_rows():
                option = "as_text" if name in columns.as_text else "column_formats"
                raise InvalidInputError(f"{option}: no CSV file has a column {name!r}")

    def _open_table(self, path: Path) -> Table:
        names, suffix = [self._columns.content_column, self._id_column], path.suffix.lower()
        if suffix in CSV_SUFFIXES:
            text_columns = [name for name, f in self._explicit_formats.items() if f == "text"]
            return CsvReader(path, names[: 1 + self._needs_ids], [names[0], *text_columns])
        if suffix in PARQUET_SUFFIXES:
            return ParquetReader(path, names, self._id_column)
        return JsonReader(path)

    def count_rows(self) -> int:
        return sum(table.count_rows() for table in self._tables)

    def get_vector_dtype(self) -> str:
        """Return the dtype that every table declares for its vectors, or else float32."""
        name = self._columns.content_column
        dtypes = {
            table.get_vector_dtype(name) if isinstance(table, ParquetReader) else "float32"
            for table in self._tables
        }
        return dtypes.pop() if len(dtypes) == 1 else "float32"

    def __iter__(self) -> Iterator[Entry]:
        row_numbers = itertools.count()
        has_ids: bool | None = self._needs_ids or None
        for table in self._tables:
            for location, row in self._rows.read_rows(table):
                with prefix_errors(location):
                    id_, content, payload = self._split_row(row, table)
                    has_ids = id_ is not None if has_ids is None else has_ids
                    if has_ids != (id_ is not None):
                        scope = "every row" if self._needs_ids else "every row, or in none"
                        raise InvalidInputError(f"expected an {self._id_column!r} in {scope}")
                    id_ = check_id(convert_float_id(id_)) if has_ids else next(row_numbers)
                yield Entry(location, id_, content, payload)

    def _split_row(self, row: Any, table: Table) -> tuple[Any, Any, Any]:
        """Return the id, content and payload of a `row` of `table`."""
        if not isinstance(row, dict):
            hint = "; name a file with one array .json" * isinstance(row, list)
            raise InvalidInputError(f"expected an object, received {row!r:.80}{hint}")
        fields, columns, is_csv = dict(row), self._columns, isinstance(table, CsvReader)
        id_key = find_key(fields, self._id_column)
        id_ = fields.pop(id_key, None)
        if is_csv and id_ == "":
            raise InvalidInputError(f"column {self._id_column!r} is empty")
        has_payload = not is_csv and find_key(fields, "payload")
        is_export = has_payload and {*map(normalize_name, row)} <= _EXPORT_KEYS
        payload = fields.pop(find_key(fields, "payload")) if is_export else fields
        objects = (value for value in (fields, payload, row) if isinstance(value, dict))
        parent = next((value for value in objects if find_key(value, columns.content_column)), None)
        if parent is None and self._is_upsert and is_export and "vector" in fields:
            return id_, fields["vector"], payload  # exported without its text
        if parent is None:
            raise InvalidInputError(
                f"expected a column {columns.content_column!r}, found {list(row)!r:.200}; "
                "name one as text, image, file or vector"
            )
        content = parent.pop(find_key(parent, columns.content_column))
        if columns.file_column:
            content, name = parse_file_cell(content, table.path.parent)
            payload = {**(payload or {}), columns.file_column: name} if name else payload
        elif columns.text:
            if isinstance(content, dict | list | bytes):
                raise InvalidInputError(f"expected text, received {content!r:.80}")
            content = "" if content is None else str(content)
        elif content is None or (isinstance(content, str) and not content.strip()):
            raise InvalidInputError(
                f"expected a vector, but column {columns.content_column!r} is empty"
            )
        elif isinstance(content, str):
            content = parse_json(f"column {columns.content_column!r}", content, _VECTOR_SYNTAX)
        return id_, content, None if payload is fields and not fields else payload


def find_key(fields: dict[str, Any], name: str) -> Any:
    """Return the key of `fields` that matches `name`, exactly or else ignoring case, or None."""
    if name in fields:
        return name
    return next((key for key in fields if normalize_name(key) == normalize_name(name)), None)


def parse_file_cell(cell: Any, directory: Path) -> tuple[Path | bytes, str | None]:
    """Return (content, name). `cell` has a name, bytes, or both (as in Hugging Face datasets)."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    name = cell.get("path") if isinstance(cell, dict) else cell
    name = name.strip() if isinstance(name, str) else None
    if isinstance(content, bytes):
        return content, name
    if not name:
        raise InvalidInputError(f"expected a file's name, received {cell!r:.80}")
    return directory / name.replace("\\", "/"), name


class FileReader:
    """Reads each file as one entry, whose id is its path relative to the directory in `paths`."""

    def __init__(self, paths: Sequence[Path], suffixes: Sequence[str], is_text: bool) -> None:
        self._is_text, self._files = is_text, list[tuple[str, Path]]()
        for path in paths:
            if not path.is_dir():
                if is_text and path.suffix.lower() not in suffixes:
                    expected = f"a directory, or one of {', '.join((*TABLE_SUFFIXES, *suffixes))}"
                    raise InvalidInputError(f"cannot read {path}: expected {expected}")
                self._files.append((path.name, path))
                continue
            files = list(list_files(path))
            matches = [file for file in files if file.suffix.lower() in suffixes]
            if not matches:
                raise InvalidInputError(f"{path} has no file that ends in {', '.join(suffixes)}")
            if skipped := Counter(file.suffix.lower() for file in {*files} - {*matches}):
                logging.getLogger("spann").warning("Skipped files in %s: %s", path, dict(skipped))
            prefix = Path(path.resolve().name if len(paths) > 1 else "")
            self._files += (((prefix / f.relative_to(path)).as_posix(), f) for f in matches)

    def __iter__(self) -> Iterator[Entry]:
        for id_, path in self._files:
            yield Entry(str(path), check_id(id_), _read_text(path) if self._is_text else path, None)


def _read_text(path: Path) -> str:
    """Read one character past the limit, so that validation can reject a longer file."""
    with open_text(path) as file:
        return file.read(MAX_TEXT_CHARACTERS + 1)

"""Reading, validation and hashing of training input, shared by all models."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import InvalidInputError
from ..ingest.entries import Columns, Entry, FileReader, TableReader
from ..ingest.tables import is_table
from ..ingest.vectors import extract_paths


def open_entries(files: Any, columns: Columns, suffixes: Sequence[str]) -> Iterable[Entry]:
    """Return a reader of `files`: as tables if any is a table, or else as files and directories."""
    if not (paths := extract_paths(files)):
        raise InvalidInputError(f"expected files or directories, received {files!r:.80}")
    if any(map(is_table, paths)):
        return TableReader(paths, columns, has_typed_payloads=False)
    return FileReader(paths, suffixes, is_text=bool(columns.text))


def require_unique_ids(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield `entries`, and raise InvalidInputError at the first duplicate id."""
    seen_ids = set()
    for entry in entries:
        if entry.id in seen_ids:
            raise InvalidInputError(f"{entry.location} repeats the id {entry.id!r}")
        seen_ids.add(entry.id)
        yield entry


def open_reference_table(path: Any, id_column: str | None, text_column: str) -> TableReader:
    """Open a table in which each row has a text and the id of a record stored elsewhere."""
    columns = Columns.parse(id=id_column or "id", text=text_column)
    return TableReader([Path(path)], columns, has_typed_payloads=False)


def check_min_count(count: int, min_count: int, description: str) -> None:
    if count < min_count:
        raise InvalidInputError(f"expected at least {min_count} {description}, found {count}")


def compute_digest(values: Iterable[Any]) -> str:
    """Return the SHA-256 of strings and arrays. A checkpoint is resumed only if this matches."""
    digest = hashlib.sha256()
    for value in values:
        content = value.encode(errors="replace") if isinstance(value, str) else value.tobytes()
        digest.update(b"%d:%b" % (len(content), content))
    return digest.hexdigest()

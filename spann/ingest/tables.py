"""Find the table files of an input, their partition values, and the ids that their cells spell."""

import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import InvalidInputError

CSV_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".tab"), (".parquet", ".pq")
JSONL_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (*JSONL_SUFFIXES, ".json")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *PARQUET_SUFFIXES, *JSON_SUFFIXES)

_UNSIGNED_INTEGER = re.compile(r"0|[1-9][0-9]{0,19}")
_PARTITION_DIRECTORY, _NULL_PARTITION = re.compile(r"([^=]+)=(.*)"), "__HIVE_DEFAULT_PARTITION__"
# Their Parquet files include deleted or uncommitted rows.
_UNREADABLE_DATASET_MARKERS = ("_delta_log", ".hoodie", "_temporary")
_MAX_EXACT_FLOAT = 2**53


def parse_id(text: str) -> int | str:
    """Return `text` as an integer if it round-trips as one, so that "007" stays a string."""
    text = text.strip()
    return int(text) if _UNSIGNED_INTEGER.fullmatch(text) and int(text) < 2**64 else text


def convert_float_id(id_: Any) -> Any:
    """Return a whole float as an integer, as pandas writes a column of integers that had a gap."""
    if type(id_) is not float or not id_.is_integer():
        return id_
    if id_ >= _MAX_EXACT_FLOAT:
        raise InvalidInputError(
            f"the id {id_!r} is a float that may have lost digits; write ids as integers or text"
        )
    return int(id_)


def list_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, recursively and in sorted order, except hidden ones."""

    def raise_error(error: OSError) -> None:
        raise InvalidInputError(f"cannot read {error.filename}: {error.strerror}")

    for parent, children, files in os.walk(directory, onerror=raise_error):
        children[:] = sorted(name for name in children if name[0] != "." and name != "__MACOSX")
        yield from (Path(parent, name) for name in sorted(files) if name[0] != ".")


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES


def _list_dataset_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, except a writer's markers such as _SUCCESS."""
    return (file for file in list_files(directory) if _is_parquet(file) or file.name[0] != "_")


def is_table(path: Path) -> bool:
    """Return whether `path` is a table file, or a directory of only Parquet files."""
    if not path.is_dir():
        return path.suffix.lower() in TABLE_SUFFIXES
    if any((path / name).is_dir() for name in _UNREADABLE_DATASET_MARKERS):
        return any(map(_is_parquet, list_files(path)))
    are_parquet = map(_is_parquet, _list_dataset_files(path))
    return next(are_parquet, False) and all(are_parquet)


def list_table_files(path: Path) -> list[Path]:
    """Return `path` if it is a table file, or the Parquet files under it if it is a directory."""
    if not is_table(path):
        expected = f"one of {', '.join(TABLE_SUFFIXES)}, or a directory of only Parquet files"
        raise InvalidInputError(f"cannot read {path} as a table: expected {expected}")
    for name in _UNREADABLE_DATASET_MARKERS:
        if (path / name).is_dir():
            raise InvalidInputError(
                f"{path} has {name}, so its files may hold deleted or uncommitted rows; "
                "export it as plain Parquet"
            )
    return list(_list_dataset_files(path)) if path.is_dir() else [path]


def parse_partitions(path: Path) -> dict[str, str]:
    """Return the cells that the directories directly above `path` name, as in tenant=a/part.pq."""
    names = (parent.name for parent in Path(os.path.abspath(path)).parents)  # noqa: PTH100
    pairs = [
        match.groups()
        for match in takewhile(bool, map(_PARTITION_DIRECTORY.fullmatch, names))
        if match
    ]
    return {
        unquote(key): "" if value == _NULL_PARTITION else unquote(value)
        for key, value in reversed(pairs)
    }

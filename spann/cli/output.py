"""Atomic output files and JSON Lines formatting."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

import spann


@contextmanager
def open_atomic_file(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file, and rename it to `path` if the block succeeds."""
    from ..storage.errors import translate_write_errors
    from ..storage.temporary import make_temporary_directory

    if path.exists() and not overwrite:
        raise click.ClickException(f"{path} exists; pass --overwrite to replace it")
    with (
        translate_write_errors(path.absolute()),
        make_temporary_directory(path.parent) as directory,
    ):
        with (temporary_path := directory / path.name).open("wb") as file:
            yield file
        temporary_path.replace(path)


def format_json_line(**fields: object) -> bytes:
    """Serialize `fields` as printable ASCII, so that user data cannot inject terminal escapes."""
    from pydantic_core import to_json

    return to_json(fields, ensure_ascii=True).replace(b"\x7f", b"\\u007f") + b"\n"


def format_row(row: spann.Row) -> bytes:
    return format_json_line(id=row.id, vector=row.vector.tolist(), payload=row.payload)

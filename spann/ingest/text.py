"""Decode text files: by their byte-order mark, or else as UTF-8 or in the caller's encoding."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TextIO

from ..errors import InvalidInputError

# UTF-32 comes before UTF-16, whose little-endian mark is a prefix of its own.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ENCODING_HINT = "name its encoding with --encoding (encoding=), such as cp1252 or utf-16-le"

_encoding = ContextVar[str | None]("text_encoding", default=None)


@contextmanager
def use_encoding(encoding: str | None) -> Iterator[None]:
    """Decode the text files that the block opens as `encoding`. None changes nothing."""
    try:
        if encoding is not None:
            io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError, TypeError, ValueError:
        raise InvalidInputError(
            f"encoding: expected a text encoding such as cp1252, received {encoding!r:.80}"
        ) from None
    with _encoding.set(encoding or _encoding.get()):
        yield


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Open `path` for reading. `newline` is as in `open`."""
    try:
        if path.exists() and not path.is_file():  # it is read more than once
            raise InvalidInputError(f"{path} must be a regular file, not a pipe or directory")
        with path.open("rb") as file:
            start = file.peek()[:4]
            marked = (name for mark, name in _ENCODING_BY_MARK.items() if start.startswith(mark))
            encoding = next(marked, _encoding.get())
            if encoding is None and b"\0" in start:  # ASCII in UTF-16 is also valid UTF-8
                raise UnicodeError("it has a NUL byte")
            with io.TextIOWrapper(file, encoding or "utf-8", newline=newline) as text_file:
                yield text_file
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = f"{error.reason} in {error.object[max(error.start - 20, 0) : error.end + 20]!r}"
        raise InvalidInputError(
            f"cannot read {path}: expected {encoding or 'UTF-8'} text ({cause}); {_ENCODING_HINT}"
        ) from None


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (location, line) for each non-blank line. The location is for error messages."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line := line.strip().lstrip("\ufeff"):
                yield f"line {number} of {path}", line


def normalize_name(name: str) -> str:
    """Normalize a column name for case-insensitive comparison."""
    return name.strip().casefold()

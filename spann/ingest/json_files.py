"""Stream the values of a JSON Lines file, or the items of a .json file's array."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from ..errors import InvalidInputError
from .text import open_text, read_lines

_CHUNK_CHARACTERS, _MAX_ITEM_CHARACTERS = 1 << 16, 64 << 20
_WHITESPACE, _ITEM_END = re.compile(r"\s*"), re.compile(r"\s*([,\]])")
# Python and pandas write a missing number as NaN, which JSON does not have.
JSON_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


def parse_json(location: str, text: str, expected: str) -> Any:
    """Parse `text`, with NaN and the infinities as None. `expected` is for the error message."""
    try:
        return JSON_DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(
            f"{location}: expected {expected}, received {text!r:.80} ({error})"
        ) from None


class JsonReader:
    """Reads (location, value) pairs."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_array = path, False
        if path.suffix.lower() == ".json":
            with open_text(path) as file:
                self._is_array = file.read(_CHUNK_CHARACTERS).lstrip().startswith("[")

    def read_sized_values(self) -> Iterator[tuple[str, Any, int]]:
        """Yield each value with its location and its length in characters."""
        if self._is_array:
            with open_text(self.path) as file:
                yield from _read_array(file, self.path)
            return
        expected = "one JSON value per line, or a .json file with one array"
        for location, line in read_lines(self.path):
            yield location, parse_json(location, line, expected), len(line)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((location, value) for location, value, _ in self.read_sized_values())

    def count_rows(self) -> int:
        return sum(1 for _ in (self if self._is_array else read_lines(self.path)))


def _read_array(file: TextIO, path: Path) -> Iterator[tuple[str, Any, int]]:
    """Decode one item at a time, so that memory does not grow with the size of the file."""
    buffer, position = file.read(_CHUNK_CHARACTERS).lstrip()[1:].lstrip(), 0
    is_last = buffer.startswith("]")
    for number in count(1):
        if is_last:
            break
        location = f"item {number} of {path}"
        while True:
            start = _WHITESPACE.match(buffer, position).end()  # type: ignore[union-attr]
            try:
                value, end = JSON_DECODER.raw_decode(buffer, start)
                if item_end := _ITEM_END.match(buffer, end):
                    break
                cause = "expected ',' or ']' after it"
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", str(error))
            # The item may be cut off by the end of the buffer, which doubles to stay linear.
            buffer, position = buffer[start:], 0
            if len(buffer) > _MAX_ITEM_CHARACTERS or not (
                chunk := file.read(max(len(buffer), _CHUNK_CHARACTERS))
            ):
                raise InvalidInputError(
                    f"{location} is invalid JSON, or over 64 MiB: {cause}, in {buffer[:80]!r}"
                )
            buffer += chunk
        yield location, value, end - start
        position, is_last = item_end.end(), item_end[1] == "]"
    if rest := (buffer[position or 1 :] + file.read(_CHUNK_CHARACTERS)).strip():
        raise InvalidInputError(
            f"{path}: expected nothing after its array, received {rest!r:.80}; "
            "name a file with one value per line .jsonl"
        )

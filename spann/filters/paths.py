"""Keys into a payload, such as `city`, `address.city`, `tags[0]` and `parts[].size`.

Also the names of the columns that hold a key's values or words.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..sparse.tokenizer import DEFAULT_TOKENIZER, Tokenizer

_NAME, _INDEX = r'(?:"[^"]*"|[^.\[\]"]+)', r"\[[0-9]{0,9}\]"
_KEY_PATTERN = re.compile(rf"{_NAME}(?:{_INDEX}|\.{_NAME})*")
_COMPONENT_PATTERN = re.compile(rf"{_INDEX}|{_NAME}")
MAX_KEY_BYTES = 400
_VALUES, _WORDS = "values", "words"

KeyPath = tuple[str | int | None, ...]
"""A parsed key. Each component is a field name, an array index, or None for every element."""


@lru_cache(1024)
def parse_key(key: str) -> KeyPath:
    if len(key.encode()) > MAX_KEY_BYTES or not _KEY_PATTERN.fullmatch(key):
        raise ValueError(f"expected a key such as a.b or a[].b, of up to {MAX_KEY_BYTES} bytes")
    return tuple(
        part.strip('"') if part[0] != "[" else int(part[1:-1]) if part != "[]" else None
        for part in _COMPONENT_PATTERN.findall(key)
    )


def get_path_values(payload: Any, path: KeyPath) -> list[Any]:
    values = [payload]
    for part in path:
        if isinstance(part, str):
            values = [value[part] for value in values if type(value) is dict and part in value]
        elif part is None:
            values = [item for value in values if type(value) is list for item in value]
        else:
            values = [value[part] for value in values if type(value) is list and part < len(value)]
    return values


def get_column_name(key: str, text: bool | Tokenizer = False) -> str:
    """Return the stored name of the column of `key`'s values or, with `text`, of its words.

    It includes the options of any tokenizer but the default, on which the words depend.
    """
    if isinstance(text, bool) or text == DEFAULT_TOKENIZER:
        return f"{_WORDS if text else _VALUES} of {key}"
    options = json.dumps([value for _, value in text], separators=(",", ":"))
    return f"{_WORDS}{options} of {key}"


def get_column_key(name: str) -> str:
    return name.split(" ", 2)[2]


@lru_cache(1024)
def get_column_tokenizer(name: str) -> Tokenizer | None:
    """Return the tokenizer of a column of words, or None for a column of values."""
    if not name.startswith(_WORDS):
        return None
    options = json.loads(name.split(" ", 1)[0].removeprefix(_WORDS) or "[]")
    return Tokenizer.parse(**dict(zip(Tokenizer.model_fields, options, strict=False)))


def find_text_index(indexed_columns: Iterable[str], path: KeyPath) -> str | None:
    """Return the name of the column of words at `path`. There is at most one."""
    names = filter(get_column_tokenizer, indexed_columns)
    return next((name for name in names if parse_key(get_column_key(name)) == path), None)


def find_tokenizer(indexed_columns: Iterable[str], path: KeyPath) -> Tokenizer:
    """Return the tokenizer of text matches at `path`: its text index's, or else the default."""
    name = find_text_index(indexed_columns, path)
    return (get_column_tokenizer(name) if name else None) or DEFAULT_TOKENIZER

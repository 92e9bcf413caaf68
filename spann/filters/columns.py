"""The terms of a column, which is one payload key's values or words. A condition is term ranges.

A payload index stores a column's terms. Without one, the same terms are computed from the
payloads, so the results are identical. docs/file-format.md specifies their bytes.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..sparse.tokenizer import Tokenizer
from ..storage.terms import TERM_BYTES, TermRanges, make_entries, make_ranges, merge_entries
from .parser import Range, parse_timestamp
from .paths import get_column_key, get_column_tokenizer, get_path_values, parse_key

PayloadBatches = Iterable[tuple[np.ndarray, list[Any]]]
"""Batches of rows and their payloads."""

# A term's first byte is its kind. The lowercase kinds are the non-null values themselves.
COUNT, TIMESTAMP, NUMBER, _STRING, _HASH = b"C", b"D", b"n", b"s", b"t"
NULL, NOT_EMPTY, MANY_STRINGS, _FALSE, _TRUE, _OTHER = (
    prefix.ljust(TERM_BYTES, b"\0") for prefix in (b"M0", b"M1", b"M2", b"b0", b"b1", b"o")
)
_FIRST_VALUE, _LAST_VALUE = b"a" * TERM_BYTES, b"z" * TERM_BYTES

# A number's last byte is its type. Range bounds use the bytes on either side.
_BELOW, _INTEGER, _FLOAT, _HUGE_INTEGER, _ABOVE = b"\0", b"\1", b"\2", b"\3", b"\4"
_MAX_EXACT_INTEGER = 2**106
_MAX_INLINE_BYTES = TERM_BYTES - 2
_pack_float = struct.Struct(">d").pack
_INVERTED_BYTES = bytes(range(255, -1, -1))


def _encode_float(number: float) -> bytes:
    """Return 8 bytes that sort in numeric order."""
    if number < 0:
        return _pack_float(number).translate(_INVERTED_BYTES)
    return _pack_float(-abs(number))  # the sign bit puts it after the negative numbers


_ZERO = _encode_float(0.0)


def _encode_number(number: float) -> bytes:
    """Return the nearest float64, and then its rounding error.

    That is the exact order of any mix of floats and integers of up to 106 bits.
    """
    if type(number) is float or -(2**53) <= number <= 2**53:
        return _encode_float(float(number)) + _ZERO
    try:
        return _encode_float(nearest := float(number)) + _encode_float(float(number - int(nearest)))
    except OverflowError:
        return _encode_float(math.inf if number > 0 else -math.inf) + _ZERO


def _hash_term(text: bytes) -> bytes:
    return _HASH + hashlib.blake2b(text, digest_size=TERM_BYTES - 1).digest()


def encode_string(string: str) -> bytes:
    if len(text := string.encode()) > _MAX_INLINE_BYTES:
        return _hash_term(_STRING + text)
    return b"%b%b%c" % (_STRING, text.ljust(_MAX_INLINE_BYTES, b"\0"), len(text))


def _encode_value(value: Any) -> tuple[bytes, ...]:
    """Return the terms of `value`. The first identifies a string, an integer or a boolean."""
    type_ = type(value)
    if type_ is str:
        return (encode_string(value),)
    if type_ is float:
        return (NUMBER + _encode_number(value) + _FLOAT,)
    if type_ is not int:
        return (NULL if value is None else _OTHER if type_ is not bool else (_FALSE, _TRUE)[value],)
    if abs(value) < _MAX_EXACT_INTEGER:
        return (NUMBER + _encode_number(value) + _INTEGER,)
    return _hash_term(b"%b%x" % (NUMBER, value)), NUMBER + _encode_number(value) + _HUGE_INTEGER


def select_terms(terms: Iterable[bytes]) -> TermRanges:
    return make_ranges((term, term) for term in sorted(set(terms)))


def select_values(values: Iterable[Any]) -> TermRanges:
    return select_terms(_encode_value(value)[0] for value in values)


def select_other_values(values: Iterable[Any]) -> TermRanges:
    """Return the ranges of every non-null value but `values`."""

    def add_to_term(term: bytes, step: int) -> bytes:
        return (int.from_bytes(term) + step).to_bytes(TERM_BYTES)

    terms = sorted(set(chain.from_iterable(map(_encode_value, values))))
    lows = [_FIRST_VALUE, *(add_to_term(term, 1) for term in terms)]
    highs = [*(add_to_term(term, -1) for term in terms), _LAST_VALUE]
    return make_ranges(zip(lows, highs, strict=True))


def select_range(kind: bytes, bounds: Range | None = None) -> TermRanges:
    """Return the range of the terms of `kind` that are within `bounds`."""
    low, high = kind.ljust(TERM_BYTES, b"\0"), kind.ljust(TERM_BYTES, b"\xff")
    for name, bound in bounds or ():
        if bound is not None:
            value: Any = parse_timestamp(bound) if isinstance(bound, str) else bound
            term = kind + _encode_number(value) + (_ABOVE if name in ("gt", "lte") else _BELOW)
            low, high = (max(low, term), high) if name[0] == "g" else (low, min(high, term))
    return make_ranges([(low, high)])


def _encode_count(count: int) -> bytes:
    return COUNT + _encode_number(count) + _INTEGER


def is_within_range(count: int, bounds: Range) -> bool:
    (lows, highs), term = select_range(COUNT, bounds), _encode_count(count)
    return bool(((lows <= term) & (term <= highs)).any())


def _list_value_terms(values: list[Any]) -> set[bytes]:
    """A single non-null scalar has no COUNT term."""
    if len(values) == 1 and values[0] is not None and type(values[0]) is not list:
        items, terms = values, {NOT_EMPTY}
    else:
        items, terms = _flatten_values(values), _list_presence_terms(values)
        for value in values:
            length = len(value) if type(value) is list else int(value is not None)
            terms.add(_encode_count(length))
    for item in items:
        terms.update(_encode_value(item))
        if type(item) is str and (timestamp := parse_timestamp(item)) is not None:
            terms.add(TIMESTAMP + _encode_number(timestamp) + _INTEGER)
    return terms


def _list_word_terms(tokenizer: Tokenizer, values: list[Any]) -> set[bytes]:
    strings = [item for item in _flatten_values(values) if type(item) is str]
    tokens = set(chain.from_iterable(map(tokenizer.tokenize_document, strings)))
    markers = [*_list_presence_terms(values), *[MANY_STRINGS] * (len(strings) > 1)]
    return {*map(encode_string, tokens), *markers}


def has_words(tokenizer: Tokenizer, tokens: set[str], values: list[Any]) -> bool:
    """Return whether a single string among `values` has all of `tokens`."""
    strings = (item for item in _flatten_values(values) if type(item) is str)
    return any(tokens.issubset(tokenizer.tokenize_document(string)) for string in strings)


def extract_entries(name: str, rows: np.ndarray, payloads: list[Any]) -> np.ndarray:
    """Return the entries of the column `name` for these `rows`, in no order."""
    path, tokenizer = parse_key(get_column_key(name)), get_column_tokenizer(name)
    list_terms: Callable[[list[Any]], set[bytes]]
    list_terms = partial(_list_word_terms, tokenizer) if tokenizer else _list_value_terms
    terms = [list_terms(get_path_values(payload, path)) for payload in payloads]
    return make_entries(list(chain.from_iterable(terms)), rows.repeat(list(map(len, terms))))


def build_entries(name: str, batches: PayloadBatches) -> np.ndarray:
    """Return the sorted entries of the column `name`."""
    return merge_entries(extract_entries(name, rows, payloads) for rows, payloads in batches)


def _list_presence_terms(values: list[Any]) -> set[bytes]:
    return {NOT_EMPTY for value in values if value is not None and value != []}


def _flatten_values(values: list[Any]) -> list[Any]:
    return [item for value in values for item in (value if type(value) is list else [value])]

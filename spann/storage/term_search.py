"""The kernels that search a stored term index, in the file's memory map.

`list_values` precedes the verification of the tree pages that it visits, so it stays within bounds
whatever they hold. The other kernels take only blocks that have passed their checksums.
"""

import numpy as np

from ..kernels.bits import has_bit
from ..kernels.jit import inline, jitable, monomorphic_kernel, to_int64
from ..kernels.memory import copy_bytes, get_address, view_memory
from .terms import TERM_BYTES
from .tree_search import NO_NODE, compare_bytes, find_ceiling, locate_entry

BITMAPS = 255
"""In a key, the level number of a bitmap."""

PREFIX_BYTES = 13
MAX_KEY_BYTES = PREFIX_BYTES + 1 + TERM_BYTES + 4

LEVEL, KEY_START, KEY_END, VALUE_START, VALUE_END, FIRST_RANGE, END_RANGE = range(7)
"""The columns that describe a value: its file offsets, and the ranges that it may have terms of."""

LEVEL_INDEX, _RANGE_INDEX, _KEY_BYTES = range(3)
"""The state of a search. With no key bytes, it next seeks the start of its range."""


@monomorphic_kernel
def list_values(
    pages: np.ndarray,
    root: int,
    levels: np.ndarray,
    bounds: np.ndarray,
    state: np.ndarray,
    key: np.ndarray,
    paths: np.ndarray,
    values: np.ndarray,
) -> int:
    """Continue a search for the values that may have a term in range, and return their count.

    `bounds` is (2, ranges, TERM_BYTES) uint8, and `key` starts with the index's prefix. Each seek
    writes the pages that it visits to a row of `paths`, and at most one row of `values`.
    """
    count, lows, highs, term_start = 0, bounds[0], bounds[1], PREFIX_BYTES + 1
    for path in paths:
        if state[LEVEL_INDEX] == len(levels):
            break
        first, key[PREFIX_BYTES] = state[_RANGE_INDEX], levels[state[LEVEL_INDEX]]
        if not state[_KEY_BYTES]:
            copy_bytes(get_address(key) + term_start, get_address(lows[first]), TERM_BYTES)
            state[_KEY_BYTES] = term_start + TERM_BYTES
        number, node = find_ceiling(pages, root, key[: state[_KEY_BYTES]], path)
        index, end, state[_KEY_BYTES] = len(lows), len(lows), 0
        found, key_start, value_start, value_bytes = locate_entry(pages, number, node)
        is_valid = node != NO_NODE and term_start + TERM_BYTES <= len(found) <= MAX_KEY_BYTES
        if is_valid and compare_bytes(found[:term_start], key[:term_start]) == 0:
            term, index = found[term_start : term_start + TERM_BYTES], first
            while index < len(lows) and compare_bytes(highs[index], term) < 0:
                index += 1
            end = index + (index < len(lows) and compare_bytes(lows[index], term) <= 0)
            if index < end:  # the next key may be in the same range
                copy_bytes(get_address(key), get_address(found), len(found))
                key[len(found)], state[_KEY_BYTES] = 0, len(found) + 1
            if index < end or key[PREFIX_BYTES] != BITMAPS:  # a block's key is its upper bound
                value, count = values[count], count + 1
                value[LEVEL], value[FIRST_RANGE], value[END_RANGE] = key[PREFIX_BYTES], first, end
                value[KEY_START], value[KEY_END] = key_start, key_start + len(found)
                value[VALUE_START], value[VALUE_END] = value_start, value_start + value_bytes
        state[LEVEL_INDEX] += index == len(lows)
        state[_RANGE_INDEX] = index % len(lows)
    return count


@inline
def _view_block(address: int) -> tuple[np.ndarray, int, np.ndarray]:
    """Return the offsets, the address of the terms and the rows that `Postings.to_bytes` wrote."""
    count = to_int64(view_memory(address, 1, np.uint16)[0])
    offsets, terms = view_memory(address + 2, count + 1, np.uint16), address + 4 + 2 * count
    rows = view_memory(terms + TERM_BYTES * count, to_int64(offsets[count]), np.uint32)
    return offsets, terms, rows


@jitable
def _count_terms_before(terms: int, count: int, bound: np.ndarray, is_inclusive: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        term = view_memory(terms + TERM_BYTES * middle, TERM_BYTES, np.uint8)
        if compare_bytes(term, bound) < is_inclusive:
            low = middle + 1
        else:
            high = middle
    return low


@monomorphic_kernel
def copy_matches(
    map_address: int,
    blocks: np.ndarray,
    bounds: np.ndarray,
    row_filter: np.ndarray,
    out: np.ndarray,
) -> int:
    """Return the size of the matches in `blocks`, and write them to the bytes `out` if they fit.

    If `row_filter` is empty, they are uint32 rows. Otherwise they are whole entries, and only those
    whose row is set in `row_filter`, modulo its bit count, which is a power of two.
    """
    size = 0
    for block in blocks:
        offsets, terms, rows = _view_block(map_address + block[VALUE_START])
        for index in range(block[FIRST_RANGE], block[END_RANGE]):
            start = _count_terms_before(terms, len(offsets) - 1, bounds[0, index], to_int64(0))
            stop = _count_terms_before(terms, len(offsets) - 1, bounds[1, index], to_int64(1))
            if not len(row_filter):
                matches = rows[offsets[start] : offsets[stop]]
                if size + 4 * len(matches) <= len(out):
                    copy_bytes(get_address(out) + size, get_address(matches), 4 * len(matches))
                size += 4 * len(matches)
                continue
            for term in range(start, stop):
                for row in rows[offsets[term] : offsets[term + 1]]:
                    if has_bit(row_filter, to_int64(row) & 64 * len(row_filter) - 1):
                        size = _append_entry(terms + TERM_BYTES * term, to_int64(row), out, size)
    return size


@inline
def _append_entry(term: int, row: int, out: np.ndarray, size: int) -> int:
    if size + TERM_BYTES + 4 <= len(out):
        copy_bytes(get_address(out) + size, term, TERM_BYTES)
        for i in range(4):
            out[size + TERM_BYTES + i] = row >> 24 - 8 * i & 255
    return size + TERM_BYTES + 4

"""Search LMDB's main tree for a batch of keys, in the file's memory map.

The search precedes verification, so it stays within bounds whatever a page holds. Its result is
valid only once every page on its paths has matched its checksum.
"""

from typing import NamedTuple

import numpy as np

from ..kernels.jit import inline, jitable, monomorphic_kernel, to_int64
from .pages import GAP_OFFSET, NODE_HAS_OVERFLOW, NODE_HEADER_BYTES, PAGE_HEADER_BYTES

NO_VALUE = NO_NODE = -1


class TreeSearch(NamedTuple):
    paths: np.ndarray  # (depth, keys) int64: page numbers, from the root to each key's leaf
    leaf_bytes: np.ndarray  # (keys,) int64: the used bytes of that leaf
    values: np.ndarray  # (keys,) int64: each key's 8-byte big-endian value, or NO_VALUE


def search_tree(pages: np.ndarray, root: int, depth: int, keys: list[bytes]) -> TreeSearch:
    """Search for `keys` in `pages`, a uint8 array with a row for each page of the file."""
    out = np.empty((depth + 2, len(keys)), np.int64)
    key_bytes = np.frombuffer(b"".join(keys), np.uint8)
    _search_keys(pages, root, key_bytes, np.fromiter(map(len, keys), np.int64, len(keys)), out)
    return TreeSearch(out[:depth], out[depth], out[depth + 1])


@inline
def _read_uint16(page: np.ndarray, offset: int) -> int:
    offset = min(offset, len(page) - 2)
    return to_int64(page[offset]) | to_int64(page[offset + 1]) << 8


@inline
def _get_node(page: np.ndarray, index: int) -> int:
    return _read_uint16(page, PAGE_HEADER_BYTES + 2 * index)


@inline
def _get_key(page: np.ndarray, node: int) -> tuple[np.ndarray, int]:
    """Return the key of `node`, and its offset in `page`."""
    start = node + NODE_HEADER_BYTES
    return page[start : start + _read_uint16(page, start - 2)], start


@inline
def _read_uint32(page: np.ndarray, offset: int) -> int:
    return _read_uint16(page, offset) | _read_uint16(page, offset + 2) << 16


@inline
def _count_nodes(page: np.ndarray) -> int:
    return (_read_uint16(page, GAP_OFFSET) - PAGE_HEADER_BYTES) // 2


@inline
def compare_bytes(left: np.ndarray, right: np.ndarray) -> int:
    """Return a negative number, 0 or a positive number as `left` is <, == or > `right`."""
    for i in range(min(len(left), len(right))):
        if left[i] != right[i]:
            return to_int64(left[i]) - to_int64(right[i])
    return len(left) - len(right)


@inline
def _compare_key(page: np.ndarray, node: int, key: np.ndarray) -> int:
    return compare_bytes(_get_key(page, node)[0], key)


@inline
def _find_index(page: np.ndarray, key: np.ndarray) -> int:
    """Return the index of the last node whose key is at most `key`, or else 0."""
    low, high = 0, _count_nodes(page)
    while high - low > 1:
        middle = (low + high) >> 1
        if _compare_key(page, _get_node(page, middle), key) <= 0:
            low = middle
        else:
            high = middle
    return low


@jitable
def find_ceiling(
    pages: np.ndarray, root: int, key: np.ndarray, paths: np.ndarray
) -> tuple[int, int]:
    """Return the leaf and the node offset of the first key that is at least `key`, or NO_NODE.

    The visited pages go to `paths`, of shape (2, depth): those to the leaf of `key`, and those to
    the next leaf if that is needed.
    """
    depth, number, next_level, next_number = paths.shape[1], root, 0, 0
    for level in range(depth - 1):
        paths[0, level], page = number, pages[min(number, len(pages) - 1)]
        index = _find_index(page, key)
        if index + 1 < _count_nodes(page):
            next_level, next_number = level + 1, _read_uint32(page, _get_node(page, index + 1))
        number = _read_uint32(page, _get_node(page, index))
    paths[0, depth - 1], page = number, pages[min(number, len(pages) - 1)]
    index = _find_index(page, key)
    index += _compare_key(page, _get_node(page, index), key) < 0
    if index < _count_nodes(page):
        return number, _get_node(page, index)
    node = NO_NODE
    for level in range(next_level or depth, depth):
        number = paths[1, level] = next_number
        page = pages[min(number, len(pages) - 1)]
        node = _get_node(page, 0)
        next_number = _read_uint32(page, node)
    return number, node


@inline
def locate_entry(pages: np.ndarray, number: int, node: int) -> tuple[np.ndarray, int, int, int]:
    """Return a leaf node's key, the file offsets of that and of its value, and the value's size."""
    page = pages[min(number, len(pages) - 1)]
    key, start = _get_key(page, node)
    value_offset = number * len(page) + start + len(key)
    if _read_uint16(page, node + 4) & NODE_HAS_OVERFLOW:
        value_offset = _read_uint32(page, start + len(key)) * len(page) + PAGE_HEADER_BYTES
    return key, number * len(page) + start, value_offset, _read_uint32(page, node)


@monomorphic_kernel
def _search_keys(
    pages: np.ndarray, root: int, key_bytes: np.ndarray, key_sizes: np.ndarray, out: np.ndarray
) -> None:
    """Write the fields of a TreeSearch to the rows of `out`."""
    depth, key_start = len(out) - 2, 0
    for i, key_size in enumerate(key_sizes):
        key, number = key_bytes[key_start : key_start + key_size], root
        key_start += key_size
        page, node, value = pages[0], 0, NO_VALUE
        for level in range(depth):
            out[level, i] = number  # if it is beyond the file, it fails verification
            page = pages[min(number, len(pages) - 1)]
            node = _get_node(page, _find_index(page, key))
            number = _read_uint32(page, node)
        if _compare_key(page, node, key) == 0:
            value = 0
            for byte in page[node + NODE_HEADER_BYTES + key_size :][:8]:
                value = value << 8 | to_int64(byte)
        gap_bytes = _read_uint16(page, GAP_OFFSET + 2) - _read_uint16(page, GAP_OFFSET)
        out[depth, i], out[depth + 1, i] = len(page) - gap_bytes, value

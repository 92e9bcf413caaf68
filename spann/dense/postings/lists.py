"""Write and delete posting lists, and read them back with their deltas as unpacked entries."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...kernels.jit import kernel, to_int64
from ...kernels.memory import view_memory
from ...parallel import map_balanced
from ...storage import layout as list_format
from ...storage.database import LIST, make_key
from ...storage.layout import FREE_LIST, Layout, Tables, compute_offsets, get_list_bytes
from ...storage.store import ReadTransaction, WriteTransaction
from .deltas import copy_chain, count_deltas
from .entries import allocate_entries, copy_entry, view_squared_norms

_PER_LIST_ARRAYS = (
    "heads",
    "links",
    "eras",
    "list_offsets",
    "list_counts",
    "list_spreads",
    "rewrites",
    "newest",
)


class PostingLists(NamedTuple):
    """The unpacked entries of several lists, concatenated."""

    list_ids: np.ndarray  # (lists,) int64
    counts: np.ndarray  # (lists,) int64
    created_at: np.ndarray  # (lists,) int64: the index's row count when each centroid was computed
    entries: np.ndarray

    def get_entry_groups(self) -> np.ndarray:
        """Return the index in `list_ids` of each entry's list."""
        return np.repeat(np.arange(len(self.list_ids)), self.counts)


@kernel
def _pack_lists(layout: Layout, lists: PostingLists, addresses: np.ndarray) -> None:
    start = 0
    for i, address in enumerate(addresses):
        count, header = lists.counts[i], view_memory(address, 3, np.int64)
        header[1], header[2] = count, lists.created_at[i]
        for index in range(count):
            copy_entry(lists.entries[start + index], address, count, index, True)
        list_format.write_checksum(address, get_list_bytes(layout, count), lists.list_ids[i])
        start += count


def pack_lists(layout: Layout, lists: PostingLists) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated bytes of `lists`, and the offset of each, followed by the end."""
    starts = compute_offsets(lists.counts)
    offsets = compute_offsets(get_list_bytes(layout, lists.counts.astype(np.int64)))
    buffer = np.zeros(offsets[-1], np.uint8)

    def pack_chunk(chunk: slice) -> None:
        list_ids, counts, created_at = (column[chunk] for column in lists[:3])
        batch = PostingLists(list_ids, counts, created_at, lists.entries[starts[chunk.start] :])
        _pack_lists(layout, batch, buffer.ctypes.data + offsets[chunk])

    map_balanced(len(lists.list_ids), pack_chunk, min_size=64)
    return buffer, offsets


def write_lists(txn: WriteTransaction, lists: PostingLists) -> None:
    buffer, offsets = pack_lists(txn.meta.layout, lists)
    spans, file_offsets = pairwise(offsets.tolist()), txn.edit_array("list_offsets", lists.list_ids)
    for list_id, (start, end) in zip(lists.list_ids.tolist(), spans, strict=True):
        file_offsets[list_id] = txn.write_fixed_value(make_key(LIST, list_id), buffer[start:end])
    _set_list_counts(txn, lists.list_ids, lists.counts)
    txn.edit_array("list_spreads", lists.list_ids)[lists.list_ids] = _measure_spreads(lists)
    txn.edit_array("rewrites", lists.list_ids)[lists.list_ids] += 1


def _measure_spreads(lists: PostingLists) -> np.ndarray:
    """Return the geometric mean of each list's squared norms, which an outlier hardly changes.

    The bits of a positive float are about linear in its logarithm, so their mean is that bfloat16.
    """
    bits = view_squared_norms(lists.entries).view(np.int32) >> 16
    totals = compute_offsets(bits)[compute_offsets(lists.counts)]
    return np.diff(totals) // lists.counts.clip(1)


def _set_list_counts(txn: WriteTransaction, list_ids: np.ndarray, counts: np.ndarray) -> None:
    growth = int(counts.sum() - txn.arrays["list_counts"][list_ids].sum())
    txn.set_array_items("list_counts", list_ids, counts)
    longest = max(txn.meta.longest_list, int(counts.max(initial=0)))
    txn.update_meta(stored_entries=txn.meta.stored_entries + growth, longest_list=longest)


def allocate_list_ids(txn: WriteTransaction, count: int) -> np.ndarray:
    """Return `count` ids: unused ones first, then new ones, for which the per-list arrays grow."""
    unused_count, end = txn.meta.unused_list_count, len(txn.arrays["list_offsets"])
    reused_ids = txn.arrays["unused_lists"][max(unused_count - count, 0) : unused_count]
    txn.update_meta(unused_list_count=unused_count - len(reused_ids))
    new_ids = np.arange(end, end + count - len(reused_ids))
    for name in _PER_LIST_ARRAYS:
        txn.grow_array(name, end + len(new_ids))
    txn.set_array_items("links", new_ids, -1)
    return np.append(reused_ids, new_ids)


def delete_lists(txn: WriteTransaction, list_ids: np.ndarray) -> None:
    for list_id in list_ids:
        txn.delete_value(make_key(LIST, list_id))
    txn.set_array_items("list_offsets", list_ids, FREE_LIST)
    _set_list_counts(txn, list_ids, np.zeros_like(list_ids))
    start = txn.meta.unused_list_count
    txn.grow_array("unused_lists", end := start + len(list_ids))
    txn.set_array_items("unused_lists", np.arange(start, end), list_ids)
    txn.update_meta(unused_list_count=end)


def read_lists(txn: ReadTransaction, list_ids: np.ndarray) -> PostingLists:
    """Verify and return the entries and deltas of `list_ids`, which must be active lists."""
    layout, tables = txn.version.meta.layout, txn.version.tables
    counts = tables.list_counts[list_ids] + count_deltas(tables, list_ids)
    entries = allocate_entries(layout, int(counts.sum()))
    lists = PostingLists(list_ids, counts, np.zeros_like(counts), entries)
    _unpack_lists(layout, tables, txn.map_address, lists)
    return lists


@kernel
def _unpack_lists(layout: Layout, tables: Tables, base_address: int, lists: PostingLists) -> None:
    start = 0
    for i, list_id in enumerate(lists.list_ids):
        address = base_address + tables.list_offsets[list_id]
        count, delta = to_int64(tables.list_counts[list_id]), to_int64(tables.newest[list_id])
        list_format.verify_checksum(address, get_list_bytes(layout, count), list_id)
        lists.created_at[i] = view_memory(address, 3, np.int64)[2]
        for index in range(count):
            copy_entry(lists.entries[start + index], address, count, index, False)
        start = copy_chain(tables.deltas, delta, lists.entries, start + count)

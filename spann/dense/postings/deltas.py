"""Deltas: the entries that are not yet flushed to their lists, as one chain for each list.

A delta's extra fields are its predecessor and the length of its chain. The first of a chain has the
complement of its list id in place of that length, so the lists with deltas are found without a pass
over all lists.
"""

import numpy as np

from ...kernels.jit import jitable, kernel, to_int64
from ...kernels.memory import copy_bytes, get_address, view_memory
from ...storage.layout import Tables
from ...storage.store import WriteTransaction
from .entries import allocate_entries, get_previous_delta, view_extra_fields


def count_deltas(tables: Tables, list_ids: np.ndarray) -> np.ndarray:
    """Return the number of deltas of each of `list_ids`."""
    counts = tables.newest[list_ids].astype(np.int64)
    has_deltas = counts > 0
    counts[has_deltas] = view_extra_fields(tables.deltas)[counts[has_deltas] - 1, 1].clip(1)
    return counts


def find_lists_with_deltas(tables: Tables) -> np.ndarray:
    """Return their ids, in ascending order."""
    fields = view_extra_fields(tables.deltas)[:, 1]
    list_ids = np.sort(~fields[fields < 0]).astype(np.int64)
    return list_ids[(tables.newest[list_ids] > 0) & (np.diff(list_ids, prepend=-1) > 0)]


@jitable
def copy_chain(deltas: np.ndarray, delta: int, out: np.ndarray, index: int) -> int:
    """Copy the chain that starts at `delta` to `out[index:]`, and return the end index."""
    while delta:
        copy_bytes(get_address(out[index]), get_address(deltas[delta - 1]), out.shape[1])
        delta, index = get_previous_delta(deltas, delta), index + 1
    return index


def add_deltas(txn: WriteTransaction, entries: np.ndarray, list_ids: np.ndarray) -> None:
    start, deltas = len(txn.arrays["deltas"]), txn.append_array("deltas", entries)
    newest = txn.edit_array("newest", list_ids)
    longest = _link_deltas(deltas, start, list_ids.astype(np.int64), newest)
    txn.update_meta(
        unfolded_entries=txn.meta.unfolded_entries + len(entries),
        longest_chain=max(txn.meta.longest_chain, longest),
    )


@kernel
def _link_deltas(deltas: np.ndarray, start: int, list_ids: np.ndarray, newest: np.ndarray) -> int:
    """Push each of `deltas[start:]` onto the chain of its list. Return the longest one's length."""
    longest = 0
    for i, list_id in enumerate(list_ids):
        last, link = newest[list_id], view_memory(get_address(deltas[start + i]) + 16, 2, np.int32)
        length = 1
        if last:
            length += max(view_memory(get_address(deltas[last - 1]) + 20, 1, np.int32)[0], 1)
        link[0], link[1], newest[list_id] = last, length if last else ~list_id, start + i + 1
        longest = max(longest, length)
    return longest


def drop_deltas(txn: WriteTransaction, list_ids: np.ndarray, pending_ids: np.ndarray) -> None:
    """Discard the deltas of `list_ids`, and compact the array once over half of it is garbage.

    `pending_ids` are all the lists that have deltas.
    """
    txn.set_array_items("newest", list_ids, 0)
    counts = count_deltas(tables := txn.tables, pending_ids)
    total, longest = int(counts.sum()), int(counts.max(initial=0))
    txn.update_meta(unfolded_entries=total, longest_chain=longest)
    if 2 * total < len(tables.deltas):
        remaining = allocate_entries(txn.meta.layout, total)
        _copy_chains(tables.deltas, tables.newest[pending_ids], remaining)
        txn.put_array("deltas", remaining[:0])
        txn.update_meta(unfolded_entries=0)
        txn.set_array_items("newest", pending_ids, 0)
        add_deltas(txn, remaining, np.repeat(pending_ids, counts))


@kernel
def _copy_chains(deltas: np.ndarray, last_deltas: np.ndarray, out: np.ndarray) -> None:
    index = 0
    for delta in last_deltas:
        index = copy_chain(deltas, to_int64(delta), out, index)

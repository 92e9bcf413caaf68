"""Flush deltas into their lists, sweep deleted entries, and enforce the bounds on list size."""

import numpy as np

from ...kernels.bits import get_bits
from ...storage.layout import EPOCH_COUNT, FREE_LIST, compute_offsets, get_entry_bytes
from ...storage.store import WriteTransaction
from ...storage.version import Version
from ..build import sizing
from ..centroids.vectors import is_float32
from ..postings.deltas import count_deltas, drop_deltas, find_lists_with_deltas
from ..postings.entries import unpack_labels, view_squared_norms
from ..postings.lists import PostingLists, read_lists, write_lists
from ..snapshot import make_snapshot
from .rebalance import rebalance_lists

_DELTA_BYTES_PER_ROW, _MIN_DELTA_BYTES, _MAX_DELTA_BYTES = 64, 16 << 20, 64 << 20
"""The limit on deltas. A flush rewrites a whole list, so more deltas per list cost less each."""
_MIN_STEP_BYTES, _STEPS_PER_DELTA_LIMIT = 8 << 20, 3
"""The lists of one step. It also passes over the deltas, so it grows with their limit."""
_DELETED_FRACTION_PER_SWEEP = 1 / 7
_MIN_LISTS = 16
# A list is hot if its deltas exceed these multiples of its target rows, and of the mean.
_HOT_CHAIN_ROWS, _HOT_CHAIN_MEANS = 4, 8
# Multiples of the target number of primary rows per list.
_SPLIT_THRESHOLD, _MERGE_THRESHOLD = 1.5, 0.3
_RECENTER_FRACTION = 0.6  # of a list's primary rows that are newer than its centroid


def schedule_sweep(txn: WriteTransaction, deleted_count: int) -> None:
    """Schedule lists for the sweep, which visits all of them once per seventh of the rows deleted.

    A deleted row's entries may be in any list.
    """
    list_count, meta = len(txn.arrays["links"]), txn.meta
    visits = deleted_count * list_count / (_DELETED_FRACTION_PER_SWEEP * max(meta.count, 1))
    txn.update_meta(sweep_debt=min(meta.sweep_debt + visits, list_count))


class FlushBacklog:
    """The pending flush and sweep work of one version."""

    def __init__(self, version: Version) -> None:
        self._meta, self._tables = meta, tables = version.meta, version.tables
        self._list_count = len(tables.list_counts)
        use_float32, layout = is_float32(make_snapshot(version).centroids), meta.layout
        memory = sizing.subtract_document_memory(
            meta.serving_memory, meta.count, meta.has_documents
        )
        list_count = sizing.count_lists(layout, meta.count, use_float32, memory)
        self.target_rows = max(meta.count // max(list_count, 1), sizing.get_rows_per_list(layout))
        copies = sizing.count_copies(layout, meta.copies, self._list_count)
        self._target_entries = self.target_rows * copies
        max_bytes = max(_DELTA_BYTES_PER_ROW * meta.count, _MIN_DELTA_BYTES)
        self._max_delta_bytes = min(
            max_bytes, _MAX_DELTA_BYTES, (meta.serving_memory or 2**63) // 8
        )
        step_bytes = max(self._max_delta_bytes // _STEPS_PER_DELTA_LIMIT, _MIN_STEP_BYTES)
        self._step_entries = step_bytes // get_entry_bytes(layout)
        self._step_lists = max(self._step_entries // self._target_entries, 1)
        mean_chain = meta.unfolded_entries / max(self._list_count, 1)
        hot_chain = max(_HOT_CHAIN_ROWS * self.target_rows, _HOT_CHAIN_MEANS * mean_chain)
        self._hot_chain = min(hot_chain, 3 * self._target_entries)

    def has_hot_list(self) -> bool:
        """Return whether so many new rows are in one list that its centroid may hide them."""
        return self._meta.longest_chain > self._hot_chain

    def get_pressure(self) -> float:
        """Return the backlog relative to its limits. Above 1, writers flush before they write."""
        meta, delta_count = self._meta, self._meta.unfolded_entries
        memory_ratio = delta_count * self._tables.deltas.shape[1] / self._max_delta_bytes
        scan_ratio = delta_count / (0.5 * self._target_entries * max(self._list_count, 1))
        sweep_ratio = meta.sweep_debt / max(self._list_count / 2, _MIN_LISTS)
        return max(memory_ratio, scan_ratio, sweep_ratio)

    def is_empty(self) -> bool:
        return not self._meta.unfolded_entries and not self._count_sweep_lists()

    def _count_sweep_lists(self) -> int:
        is_due = self._meta.sweep_debt >= min(self._step_lists, max(self._list_count / 8, 1))
        return min(int(self._meta.sweep_debt), self._step_lists) if is_due else 0

    def select_lists(self, pending_ids: np.ndarray, is_idle: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return those of `pending_ids` with the most deltas, and the next lists to sweep."""
        counts = count_deltas(self._tables, pending_ids)
        order = np.argsort(-counts, kind="stable")
        if not is_idle and len(order):  # a list with few deltas can accumulate more first
            min_count = self._hot_chain / 2 if self.has_hot_list() else counts.mean()
            order = order[counts[order] >= min_count]
        to_flush = pending_ids[order]
        sizes = np.cumsum(self._tables.list_counts[to_flush] + counts[order])
        to_sweep = self._meta.sweep_next + np.arange(self._count_sweep_lists())
        to_flush = to_flush[: sizes.searchsorted(self._step_entries) + 1]
        return to_flush, to_sweep % max(self._list_count, 1)


def flush_deltas(txn: WriteTransaction, is_idle: bool) -> None:
    """Flush, sweep and rebalance one bounded batch of lists."""
    meta, backlog = txn.meta, FlushBacklog(txn.base.version)
    pending_ids = find_lists_with_deltas(txn.tables)
    to_flush, to_sweep = backlog.select_lists(pending_ids, is_idle)
    visits = len(to_sweep)
    txn.update_meta(sweep_debt=meta.sweep_debt - visits, sweep_next=meta.sweep_next + visits)
    list_ids = np.union1d(to_flush, to_sweep)
    list_ids = list_ids[txn.arrays["list_offsets"][list_ids] != FREE_LIST]
    had_deltas = txn.arrays["newest"][list_ids] > 0
    lists = read_lists(txn.base, list_ids)
    drop_deltas(txn, list_ids, pending_ids)

    rows, primary_lists, entry_epochs = unpack_labels(lists.entries)
    groups, epochs = lists.get_entry_groups(), txn.arrays["eras"]

    def count_per_list(mask: np.ndarray) -> np.ndarray:
        return np.bincount(groups[mask], minlength=len(list_ids))

    is_valid = get_bits(txn.arrays["live"], rows) & (entry_epochs == epochs[primary_lists])
    is_primary = is_valid & (primary_lists == list_ids[groups])
    row_counts = count_per_list(is_primary)
    new_counts = count_per_list(is_primary & (rows >= lists.created_at[groups]))
    is_rebalanced, is_merged = _plan_rebalance(txn, row_counts, new_counts, backlog.target_rows)

    if len(parent_ids := list_ids[is_rebalanced]):
        txn.set_array_items("eras", parent_ids, (epochs[parent_ids] + 1) % EPOCH_COUNT)
        is_valid &= is_primary | (entry_epochs == txn.arrays["eras"][primary_lists])
        parents = _filter_lists(lists, groups, is_rebalanced, is_valid)
        max_rows = int(_SPLIT_THRESHOLD * backlog.target_rows)
        write_lists(txn, rebalance_lists(txn, parents, is_merged[is_rebalanced], max_rows))
        # Later flushes remove most of the invalidated copies, so only a seventh are scheduled.
        schedule_sweep(txn, int(row_counts[is_rebalanced].sum()) // 7)

    copies = sizing.count_copies(meta.layout, meta.copies, len(txn.arrays["eras"]))
    max_length = int(sizing.MAX_LENGTH_RATIO * copies * backlog.target_rows)
    offsets, norms = compute_offsets(lists.counts), view_squared_norms(lists.entries)
    # An oversized list drops its farthest copies, but never a primary entry.
    for group in np.flatnonzero(count_per_list(is_valid) > max_length):
        indices = offsets[group] + np.flatnonzero(is_valid[offsets[group] : offsets[group + 1]])
        excess = indices[np.argsort(np.where(is_primary[indices], -1, norms[indices]))][max_length:]
        is_valid[excess] = is_primary[excess]
    is_rewritten = ~is_rebalanced & (had_deltas | (count_per_list(~is_valid) > 0.05 * lists.counts))
    write_lists(txn, _filter_lists(lists, groups, is_rewritten, is_valid))


def _plan_rebalance(
    txn: WriteTransaction, row_counts: np.ndarray, new_counts: np.ndarray, target_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the lists to rebalance, and of those among them to merge into others.

    `row_counts` counts each list's primary rows, and `new_counts` those newer than its centroid.
    """
    # A list with few new rows, even one that the build made long, gains little from rebalancing.
    has_changed = new_counts >= _MERGE_THRESHOLD * target_rows
    needs_split = row_counts > _SPLIT_THRESHOLD * target_rows * np.where(has_changed, 1, 3)
    needs_recenter = has_changed & (new_counts > _RECENTER_FRACTION * row_counts)
    is_undersized = row_counts < _MERGE_THRESHOLD * target_rows
    max_merges = txn.base.version.list_count - _MIN_LISTS
    is_merged = is_undersized & (np.cumsum(is_undersized) <= max_merges)
    return needs_split | needs_recenter | is_merged, is_merged


def _filter_lists(
    lists: PostingLists, groups: np.ndarray, list_mask: np.ndarray, entry_mask: np.ndarray
) -> PostingLists:
    indices = np.flatnonzero(entry_mask & list_mask[groups])
    counts = np.bincount(groups[indices], minlength=len(list_mask))[list_mask]
    entries = lists.entries.take(indices, axis=0)
    return PostingLists(lists.list_ids[list_mask], counts, lists.created_at[list_mask], entries)

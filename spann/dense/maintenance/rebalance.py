"""Split, recenter or merge lists, and reassign their rows: SPFresh's LIRE (Xu et al., 2023).

A rebalanced list (a parent) is replaced by child lists, or by none if it is merged. Its primary
rows are reassigned, which also adapts old rows to a denser index. The copies that it stored for
other lists' rows move to its nearest child.
"""

import numpy as np

from ...kernels.jit import kernel
from ...storage.rows import read_records
from ...storage.store import WriteTransaction
from ..build.primary_lists import compute_means
from ..centroids import vectors
from ..centroids.assignment import NO_LIST
from ..centroids.repair import repair_graph, sample_entry_points
from ..centroids.vectors import Centroids, Target, compute_distance, prepare_target
from ..postings.entries import encode_entries, project_records, unpack_labels, view_labels
from ..postings.lists import PostingLists, allocate_list_ids, delete_lists
from ..snapshot import make_snapshot
from .bisection import bisect_groups
from .insertion import assign_rows


def rebalance_lists(
    txn: WriteTransaction, parents: PostingLists, is_merged: np.ndarray, max_rows: int
) -> PostingLists:
    """Return the children of `parents`, which hold only live entries and have new epochs.

    `is_merged` marks the parents with no children. A child has at most `max_rows` primary rows,
    which are added as deltas.
    """
    entry_rows, primary_lists, _ = unpack_labels(parents.entries)
    rows, indices = np.unique(entry_rows, return_inverse=True)
    records = read_records(txn.base, rows, documents=False)
    points = project_records(make_snapshot(txn), records)
    layout, groups = txn.meta.layout, parents.get_entry_groups()

    is_primary, has_children = primary_lists == parents.list_ids[groups], ~is_merged[groups]
    members, orphans = indices[is_primary & has_children], indices[is_primary & ~has_children]
    sizes = np.bincount(groups[is_primary & has_children], minlength=len(is_merged))[~is_merged]
    order, child_sizes = bisect_groups(points[members], sizes, max_rows)
    count = len(child_sizes)
    members, children = members[order], np.repeat(np.arange(count), child_sizes)
    first_children = np.cumsum(child_sizes).searchsorted(np.cumsum(sizes) - sizes, "right")

    list_ids = _choose_child_ids(txn, count, first_children, parents.list_ids[~is_merged])
    means = _compute_child_means(txn, rows[members], points[members], children, count)
    centroids = _update_centroids(txn, list_ids, means, parents.list_ids[is_merged])

    reassigned = np.append(members, orphans)
    primary_lists = np.append(list_ids[children], np.full(len(orphans), NO_LIST))
    assign_rows(txn, rows[reassigned], points[reassigned], primary_lists)

    copies = np.flatnonzero(~is_primary & has_children)
    child_ranges = np.column_stack([first_children, np.append(first_children, count)[1:]])
    ranges = child_ranges[(np.cumsum(~is_merged) - 1)[groups[copies]]]
    nearest, target = np.empty(len(copies), np.int64), Target.allocate(layout.width)
    _find_nearest_children(centroids, target, points, indices[copies], ranges, list_ids, nearest)
    copies, nearest = copies[np.argsort(nearest, kind="stable")], np.sort(nearest)
    labels, sources = np.zeros(len(rows), np.int64), indices[copies]
    labels[sources] = view_labels(parents.entries)[copies]
    entries = encode_entries(layout, centroids, points, labels, sources, list_ids[nearest])
    created_at = np.full(count, txn.meta.row_count)
    return PostingLists(list_ids, np.bincount(nearest, minlength=count), created_at, entries)


def _choose_child_ids(
    txn: WriteTransaction, count: int, first_children: np.ndarray, parent_ids: np.ndarray
) -> np.ndarray:
    """Return `count` ids. A first child reuses its parent's; others take free, then new ids."""
    list_ids = np.full(count, -1)
    list_ids[first_children] = parent_ids
    list_ids[list_ids < 0] = allocate_list_ids(txn, count - len(parent_ids))
    return list_ids


def _compute_child_means(
    txn: WriteTransaction, rows: np.ndarray, points: np.ndarray, children: np.ndarray, count: int
) -> np.ndarray:
    """Exclude the rows held out for calibration from each mean, unless the child has no others."""
    is_held_out = np.isin(rows, txn.arrays["reservoir"])
    has_other_rows = np.bincount(children[~is_held_out], minlength=count) > 0
    labels = np.where(is_held_out & has_other_rows[children], -1, children)
    return compute_means(points, labels.astype(np.int32), count)


def _update_centroids(
    txn: WriteTransaction, list_ids: np.ndarray, means: np.ndarray, removed_ids: np.ndarray
) -> Centroids:
    """Move the centroids of `list_ids` to `means`, free `removed_ids`, and repair the graph."""
    txn.edit_array("heads", np.append(list_ids, removed_ids))
    txn.edit_array("links", removed_ids)
    centroids = make_snapshot(txn).centroids
    centroids.records[list_ids] = vectors.encode_centroids(means, vectors.is_float32(centroids))
    vectors.deactivate_centroids(centroids, removed_ids)
    delete_lists(txn, removed_ids)
    # Entry points are resampled from the current centroids, so that they follow data drift.
    txn.put_array(
        "entries", sample_entry_points(centroids, np.random.default_rng(txn.meta.changes))
    )
    centroids, old = make_snapshot(txn).centroids, make_snapshot(txn.base.version).centroids
    txn.edit_array("links", repair_graph(centroids, old, list_ids, removed_ids))
    return centroids


@kernel
def _find_nearest_children(
    centroids: Centroids,
    target: Target,
    points: np.ndarray,
    indices: np.ndarray,
    ranges: np.ndarray,
    list_ids: np.ndarray,
    nearest: np.ndarray,
) -> None:
    """Set `nearest[i]` to the child in `range(*ranges[i])` nearest to `points[indices[i]]`."""
    for i, index in enumerate(indices):
        prepare_target(centroids, points[index], target)
        min_distance, nearest[i] = np.inf, ranges[i, 0]
        for child in range(ranges[i, 0], ranges[i, 1]):
            distance = compute_distance(centroids, target, list_ids[child])
            if distance < min_distance:
                min_distance, nearest[i] = distance, child

"""Assign rows to posting lists, and append their entries as deltas."""

import numpy as np

from ...storage.store import WriteTransaction
from ..build.sizing import count_copies, get_assignment_beam
from ..centroids.assignment import assign_lists
from ..postings.deltas import add_deltas
from ..postings.entries import encode_entries, make_labels
from ..snapshot import make_snapshot


def assign_rows(
    txn: WriteTransaction, rows: np.ndarray, points: np.ndarray, primary_lists: np.ndarray
) -> None:
    """Add the deltas for `rows`. A primary list of NO_LIST means that of the nearest centroid."""
    layout, _, centroids, _ = make_snapshot(txn)
    copies = count_copies(layout, txn.meta.copies, len(centroids.links))
    beam = get_assignment_beam(layout, copies)
    lists = assign_lists(centroids, points, primary_lists, copies, beam)
    labels = make_labels(rows, lists[:, 0].astype(np.int64), txn.arrays["eras"])
    indices, list_ids = np.nonzero(lists >= 0)[0], lists[lists >= 0]
    entries = encode_entries(layout, centroids, points, labels, indices, list_ids)
    add_deltas(txn, entries, list_ids)

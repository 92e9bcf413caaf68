"""Assign every row to its lists, and spill the entries to one bucket file per range of lists."""

import numpy as np

from ...config import BuildSettings
from ...kernels.jit import kernel
from ...parallel import make_slices
from ..centroids.assignment import NO_LIST, assign_lists
from ..postings import entries as entry_format
from ..postings.entries import encode_entries, make_labels, view_extra_fields
from ..postings.lists import PostingLists
from ..snapshot import Snapshot
from .parts import Part, Parts
from .sizing import MAX_LENGTH_RATIO, count_copies, get_assignment_beam


class PostingBuckets:
    """The bucket files. An entry's extra fields are its list id and its rank among the copies."""

    def __init__(
        self, snapshot: Snapshot, parts: Parts, settings: BuildSettings, bucket_bytes: int
    ) -> None:
        self._layout, self._centroids, self._parts = snapshot.layout, snapshot.centroids, parts
        layout, row_count, list_count = self._layout, parts.count, len(self._centroids.links)
        self._copies = count_copies(layout, settings.copies, list_count)
        self._entry_bytes = entry_format.get_unpacked_entry_bytes(layout)
        mean_length = self._copies * row_count / max(list_count, 1)
        self._max_length = int(MAX_LENGTH_RATIO * mean_length) if settings.bounded else row_count
        self._rows_per_batch = max(bucket_bytes // (self._copies * self._entry_bytes), 1)
        self._lists_per_bucket = max(int(bucket_bytes / max(mean_length * self._entry_bytes, 1)), 1)
        self._list_ranges = make_slices(list_count, self._lists_per_bucket)
        directory = parts.checkpoints.directory
        self.files = [directory / f"entries-{bucket}" for bucket in range(len(self._list_ranges))]

    def truncate(self, counts: np.ndarray) -> None:
        """Keep `counts` entries per list, which discards those of an interrupted step."""
        for path, list_range in zip(self.files, self._list_ranges, strict=True):
            with path.open("ab") as file:
                file.truncate(int(counts[list_range].sum()) * self._entry_bytes)

    def add_part(
        self, part: Part, rows: np.ndarray, primary_lists: np.ndarray, counts: np.ndarray
    ) -> None:
        """Spill the entries of `part`, whose row numbers are `rows`, and update list `counts`."""
        beam = get_assignment_beam(self._layout, self._copies)
        labels = make_labels(rows, primary_lists.astype(np.int64), np.zeros(len(counts), np.uint8))
        for batch in make_slices(len(rows), self._rows_per_batch):
            points, primaries = part.points[batch], primary_lists[batch]
            lists = assign_lists(self._centroids, points, primaries, self._copies, beam)
            # The exact bound needs all of a list's entries. This one keeps a bucket within memory.
            lists[:, 1:][counts[lists[:, 1:]] >= 2 * self._max_length] = NO_LIST
            starts, order = _group_indices(lists // self._lists_per_bucket, len(self.files))
            (indices, ranks), list_ids = np.divmod(order, self._copies), lists.ravel()[order]
            entries = encode_entries(
                self._layout, self._centroids, part.points, labels, batch.start + indices, list_ids
            )
            view_extra_fields(entries).T[:] = list_ids, ranks
            np.add.at(counts, list_ids, 1)
            for bucket in np.flatnonzero(np.diff(starts)):
                with self.files[bucket].open("ab") as file:
                    file.write(entries[starts[bucket] : starts[bucket + 1]].data)
            self._parts.advance(len(lists))

    def read_lists(self, bucket: int, row_count: int) -> PostingLists:
        """Return a bucket's lists. An oversized list drops non-primary copies, last rank first."""
        entries = np.fromfile(self.files[bucket], np.uint8).reshape(-1, self._entry_bytes)
        list_ids = np.arange(self._list_ranges[bucket].start, self._list_ranges[bucket].stop)
        entry_lists, ranks = view_extra_fields(entries).T
        keys = (entry_lists - list_ids[0]) * self._copies + ranks
        starts, order = _group_indices(keys, len(list_ids) * self._copies)
        offsets = starts[:: self._copies]
        lengths, primary_counts = np.diff(offsets), starts[1 :: self._copies] - offsets[:-1]
        counts = np.maximum(np.minimum(lengths, self._max_length), primary_counts)
        retained = order[np.arange(len(order)) < np.repeat(offsets[:-1] + counts, lengths)]
        created_at = np.full(len(list_ids), row_count)
        return PostingLists(list_ids, counts, created_at, entries.take(retained, axis=0))


def _group_indices(keys: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `key_count + 1` group offsets, and the flat indices of `keys`, sorted stably.

    Keys of -1 are omitted.
    """
    keys, starts = np.ascontiguousarray(keys, np.int32).ravel(), np.zeros(key_count + 2, np.int64)
    indices = np.zeros(np.count_nonzero(keys >= 0), np.int64)
    _sort_indices(keys, starts, indices)
    return starts[:-1], indices


@kernel
def _sort_indices(keys: np.ndarray, starts: np.ndarray, indices: np.ndarray) -> None:
    """Fill `indices` and the zeroed `starts` by a counting sort of `keys`."""
    for key in keys:
        if key >= 0:
            starts[key + 2] += 1
    for i in range(1, len(starts)):
        starts[i] += starts[i - 1]
    # `starts[key + 1]` advances from the start of the key's group to the start of the next group.
    for index, key in enumerate(keys):
        if key >= 0:
            indices[starts[key + 1]] = index
            starts[key + 1] += 1

"""Bulk-load a new data file, in transactions of a bounded size."""

from functools import partial
from pathlib import Path

import numpy as np

from ..config import BuildSettings
from ..dense.build.copies import PostingBuckets
from ..dense.build.ingestion import read_sorted_ids
from ..dense.build.partition import Partition
from ..dense.build.parts import Part, Parts
from ..dense.build.row_order import order_rows
from ..dense.postings.entries import allocate_entries
from ..dense.postings.lists import write_lists
from ..dense.snapshot import make_snapshot
from ..kernels.bits import allocate_bits, list_set_bits
from ..parallel import open_progress_bar, slice_by_size
from ..storage.documents import make_document_arrays
from ..storage.ids import write_ids
from ..storage.layout import get_row_stride
from ..storage.rows import append_rows
from ..storage.store import ReadTransaction, Store
from ..storage.version import COPIED, IndexMetadata, Version

_PYTHON_OVERHEAD_BYTES_PER_ROW = 64


def write_empty_index(
    store: Store, meta: IndexMetadata, partition: Partition, settings: BuildSettings
) -> None:
    """Commit the first version: the routing space, the centroids and empty posting lists."""
    space, centroids = partition.parts.space, partition.get_centroids()
    list_count = len(centroids.links)
    arrays = {
        "centre": space.center,
        "shuffles": space.shuffles,
        "signs": space.signs,
        "heads": centroids.records,
        "links": centroids.links,
        "entries": centroids.entry_points,
        "eras": np.zeros(list_count, np.uint8),
        "list_offsets": np.zeros(list_count, np.int64),
        "list_counts": np.zeros(list_count, np.int32),
        "unused_lists": np.zeros(0, np.int32),
        "list_spreads": np.zeros(list_count, np.int16),
        "rewrites": np.zeros(list_count, np.uint8),
        "newest": np.zeros(list_count, np.int32),
        "deltas": allocate_entries(meta.layout),
        "block_offsets": np.zeros(0, np.int64),
        "stored": allocate_bits(0),
        "live": allocate_bits(0),
        "outlier_rows": np.zeros(0, np.int64),
        "reservoir": np.zeros(0, np.int64),
        "calibration": np.zeros(0, np.uint8),
    }
    with store.begin_write(meta) as txn:
        for name, array in (arrays | make_document_arrays()).items():
            txn.put_array(name, array)
        if settings.is_shard:
            txn.put_array(COPIED, allocate_bits(0))


def _read_latest_version(store: Store) -> Version:
    with ReadTransaction(store) as txn:
        txn.drop_mapped_pages()
        return txn.version


def write_contents(
    store: Store, partition: Partition, ids_path: Path, settings: BuildSettings, txn_bytes: int
) -> None:
    """Write the rows, the id table and the posting lists, in transactions of about `txn_bytes`.

    An interrupted step can be rerun.
    """
    snapshot, parts = make_snapshot(_read_latest_version(store)), partition.parts
    buckets, checkpoints = PostingBuckets(snapshot, parts, settings, txn_bytes), parts.checkpoints
    row_count, reservoir = 0, np.zeros(0, np.int64)
    list_lengths = np.zeros(len(snapshot.centroids.links), np.int64)

    def write_part(number: int, first_row: int) -> tuple:
        """Store a part's rows, spill their posting entries, and return the checkpoint's arrays."""
        part, training_count = partition.load_part(number)
        primary_lists, prior_count = partition.get_primary_lists(number), parts.sizes[:number].sum()
        rows = _write_rows(store, part, primary_lists, int(prior_count), first_row, txn_bytes)
        buckets.truncate(lengths := list_lengths.copy())
        buckets.add_part(part, rows, primary_lists, lengths)
        checkpoints.sync(buckets.files)
        positions, changed = part.rows["position"].copy(), np.flatnonzero(lengths != list_lengths)
        end_row = _read_latest_version(store).meta.row_count
        return positions, rows, rows[training_count:], end_row, changed, lengths[changed]

    for number in parts.iterate_parts("assigning copies"):
        step = partial(write_part, number, row_count)
        *_, held_out, end_row, changed, lengths = checkpoints.run_once(f"placed-{number}", step)
        row_count, reservoir = int(end_row), np.append(reservoir, held_out)
        list_lengths[changed] = lengths
        parts.remove_part(number)
    checkpoints.run_once("ids", partial(_write_id_table, store, parts, ids_path, txn_bytes))

    def write_bucket(number: int) -> None:
        with store.begin_write() as txn:
            write_lists(txn, buckets.read_lists(number, row_count))
            txn.base.drop_mapped_pages()

    with open_progress_bar("writing lists", len(buckets.files)) as bar:
        for number, path in enumerate(buckets.files):
            checkpoints.run_once(f"lists-{number}", partial(write_bucket, number))
            path.unlink(missing_ok=True)
            bar.update()
    with store.begin_write() as txn:
        txn.update_meta(listed_rows=row_count)
        txn.put_array("reservoir", np.sort(reservoir))


def _write_rows(
    store: Store, part: Part, labels: np.ndarray, prior_count: int, first_row: int, max_bytes: int
) -> np.ndarray:
    """Store the rows of `part` that are not stored yet, and return the row numbers of all.

    `labels` holds each row's primary list, and `prior_count` counts the rows of earlier parts.
    A transaction writes about `max_bytes`.
    """
    order = order_rows(part.points, labels)
    pending = order[_read_latest_version(store).meta.count - prior_count :]
    fixed_bytes = (
        get_row_stride(_read_latest_version(store).meta.layout) + _PYTHON_OVERHEAD_BYTES_PER_ROW
    )
    for batch in slice_by_size(part.rows["length"][pending] + fixed_bytes, max_bytes):
        with store.begin_write() as txn:
            append_rows(txn, part.spool.read_records(part.rows[pending[batch]]))
            txn.base.drop_mapped_pages()
    rows, tables = np.empty_like(order), _read_latest_version(store).tables
    rows[order] = list_set_bits(tables.live, first_row, tables.row_count)
    return rows


def _write_id_table(store: Store, parts: Parts, ids_path: Path, txn_bytes: int) -> None:
    rows = np.empty(parts.count, np.int64)  # the row number of each input position
    for number in parts.nonempty_ids:
        positions, part_rows, *_ = parts.checkpoints.load(f"placed-{number}")
        rows[positions] = part_rows
    with open_progress_bar("writing ids", len(rows)) as bar:
        for keys, positions in read_sorted_ids(ids_path, txn_bytes // 2):
            with store.begin_write() as txn:  # append mode skips keys from an earlier attempt
                write_ids(txn, keys, rows[positions], append=True)
                txn.base.drop_mapped_pages()
            bar.update(len(keys))

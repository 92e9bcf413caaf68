"""Verify an index's checksums and invariants."""

from contextlib import closing
from pathlib import Path

import numpy as np

from ..dense.centroids.graph import find_unreachable_centroids
from ..dense.postings.entries import unpack_labels
from ..dense.postings.lists import read_lists
from ..dense.snapshot import make_snapshot
from ..errors import DamagedIndexError
from ..kernels.bits import allocate_bits, count_bits, get_bits, list_set_bits, set_bits
from ..parallel import make_slices, open_progress_bar
from ..storage.database import ANCHOR, DOCUMENTS, INTEGER_ID, LIST, ROWS
from ..storage.document_reads import read_documents
from ..storage.ids import ABSENT, encode_id, find_rows, scan_ids
from ..storage.layout import FREE_LIST
from ..storage.pages import Overflow
from ..storage.rows import read_neighbors, read_records
from ..storage.store import ReadTransaction, Store

_ROWS_PER_BATCH = _LISTS_PER_BATCH = 256


def verify_index(txn: ReadTransaction) -> None:
    """Check all of `txn`'s snapshot, and raise DamagedIndexError at the first failure."""
    _verify_values(txn)
    _verify_rows(txn)
    _verify_lists(txn)


def verify_copy(path: Path, source: Path) -> None:
    """Verify the unpublished data file at `path`, which is a copy of the index at `source`."""
    try:
        store = Store(path)
        with closing(store.database), ReadTransaction(store) as txn:
            verify_index(txn)
            txn.version.page_table.write_record()  # the copy may have preceded the writer's
    except DamagedIndexError as error:
        cause = str(error).removeprefix(f"{path} is damaged: ").removesuffix("; restore a backup")
        raise DamagedIndexError(
            f"the copy of {source} is damaged: {cause}; nothing was replaced"
        ) from None


def _verify_values(txn: ReadTransaction) -> None:
    """Check the pages before the id table, and each value that ends in a CRC-32."""
    txn.tree.verify_free_list()
    for key, value in txn.tree.iterate_entries(b""):
        if key >= INTEGER_ID:
            break
        if isinstance(value, Overflow):
            txn.store.database.file.verify_overflow_header(value)
        if key[:1] not in (ANCHOR, DOCUMENTS, LIST, ROWS):
            txn.read_value(key)


def _check_empty(numbers: np.ndarray, description: str) -> None:
    """Raise with `description` if there are any row or list `numbers`, naming the first ten."""
    if len(numbers):
        raise DamagedIndexError(f"{len(numbers):,} {description}; first: {numbers[:10].tolist()}")


def _verify_rows(txn: ReadTransaction) -> None:
    """Check that the row count, the bitmaps, the stored rows and the id table agree."""
    meta, tables = txn.version.meta, txn.version.tables
    if (live_count := count_bits(tables.live)) != meta.count:
        raise DamagedIndexError(f"expected {meta.count:,} live rows, found {live_count:,}")
    unstored_rows = list_set_bits(tables.live & ~tables.stored, 0, 64 * len(tables.live))
    _check_empty(unstored_rows, "live rows are not stored")
    with open_progress_bar("checking rows", meta.row_count) as bar:
        for batch in make_slices(meta.row_count, _ROWS_PER_BATCH):
            rows = list_set_bits(tables.stored, batch.start, batch.stop)
            is_live = get_bits(tables.live, rows)
            if meta.layout.neighbors:
                read_neighbors(txn, rows)
            # The cached columns of filters also read the documents of deleted rows.
            read_documents(txn, np.setdiff1d(np.arange(batch.start, batch.stop), rows, True))
            ids = read_records(txn, rows).take(np.flatnonzero(is_live)).unpack_ids()
            expected, actual = rows[is_live], find_rows(txn, map(encode_id, ids))
            for i in np.flatnonzero(expected != actual):
                target = "no row" if actual[i] == ABSENT else f"row {actual[i]}"
                raise DamagedIndexError(f"id {ids[i]!r} maps to {target}, not row {expected[i]}")
            bar.update(batch.stop - batch.start)
    if (id_count := sum(1 for _ in scan_ids(txn))) != meta.count:
        raise DamagedIndexError(f"expected {meta.count:,} ids in the id table, found {id_count:,}")


def _verify_lists(txn: ReadTransaction) -> None:
    """Check that each assigned live row is in its primary list, and each centroid is reachable."""
    _, _, centroids, tables = make_snapshot(txn.version)
    list_ids = np.flatnonzero(tables.list_offsets != FREE_LIST)
    has_primary, list_epochs = allocate_bits(tables.row_count), txn.version.arrays["eras"]
    with open_progress_bar("checking lists", len(list_ids)) as bar:
        for batch in make_slices(len(list_ids), _LISTS_PER_BATCH):
            lists = read_lists(txn, list_ids[batch])
            rows, primaries, epochs = unpack_labels(lists.entries)
            entry_lists = np.repeat(lists.list_ids, lists.counts)
            is_primary = (primaries == entry_lists) & (epochs == list_epochs[primaries])
            set_bits(has_primary, rows[is_primary], True)
            bar.update(len(lists.list_ids))
    missing_rows = list_set_bits(tables.live & ~has_primary, 0, tables.listed_rows)
    missing_rows = np.setdiff1d(missing_rows, tables.outlier_rows)
    _check_empty(missing_rows, "live rows are missing from their primary posting list")
    unreachable = find_unreachable_centroids(centroids)
    _check_empty(unreachable, "posting lists are unreachable in the centroid graph")

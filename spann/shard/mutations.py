"""Apply upserts, deletes and payload edits to a write transaction."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress
from operator import ne

import numpy as np

from ..dense.centroids.assignment import NO_LIST
from ..dense.maintenance.flush import schedule_sweep
from ..dense.maintenance.insertion import assign_rows
from ..dense.postings.entries import project_records
from ..dense.search.calibration import MAX_CALIBRATION_QUERIES
from ..dense.snapshot import make_snapshot
from ..errors import InvalidInputError
from ..filters.payload_index import PayloadChanges, update_payload_indexes
from ..ingest.records import Records, join_documents, pack_document, unpack_documents
from ..ingest.sources import check_write_size
from ..kernels.bits import get_bits
from ..kernels.distances import DOT
from ..results import Id, Payload
from ..storage.document_reads import (
    iterate_payloads,
    parse_payloads,
    read_documents,
    read_payloads,
    slice_documents,
)
from ..storage.documents import write_documents
from ..storage.ids import ABSENT, encode_id, find_rows, write_ids
from ..storage.layout import MAX_OUTLIER_ROWS
from ..storage.row_sets import RowSet
from ..storage.rows import append_rows, iterate_records, read_records, remove_rows
from ..storage.store import WriteTransaction
from ..storage.version import COPIED
from .limits import check_free_rows, count_free_rows

MIN_ROWS_FOR_LISTS = 2048

PayloadEdit = Callable[[Payload | None], Payload | None]


def upsert_records(txn: WriteTransaction, records: Records, deleted_ids: Sequence[Id] = ()) -> None:
    """Insert or replace `records`, and delete `deleted_ids`."""
    records = records.deduplicate()
    keys = list(map(encode_id, records.unpack_ids()))
    deleted_keys = list(map(encode_id, deleted_ids))
    old_rows, prior_count = find_rows(txn.base, keys + deleted_keys), txn.meta.count
    if COPIED not in txn.arrays:  # a router checks its shards before it records a write
        new_row_count = len(keys) - len(np.unique(old_rows[old_rows != ABSENT]))
        check_free_rows("the index", new_row_count, count_free_rows(txn.base.version))
    txn.delete_small_values(deleted_keys)
    _tombstone_rows(txn, old_rows := np.unique(old_rows[old_rows != ABSENT]))
    is_assignable = _can_assign_rows(txn, len(records), prior_count)
    rows = append_rows(txn, records)
    write_ids(txn, keys, rows)
    new_payloads = _iterate_written_payloads(txn, rows, records.documents, is_update=False)
    update_payload_indexes(txn, chain(_iterate_deleted_payloads(txn, old_rows), new_payloads))
    _update_reservoir(txn, rows)
    if is_assignable:
        _add_to_lists(txn, rows, records)


def _can_assign_rows(txn: WriteTransaction, new_count: int, prior_count: int) -> bool:
    """Return whether new rows can enter posting lists.

    If they cannot, every query scans them until the index is rebuilt.
    """
    if txn.meta.listed_rows < txn.meta.row_count or len(txn.arrays["links"]) < 16:
        return False
    return new_count <= max(prior_count, MIN_ROWS_FOR_LISTS)  # or a rebuild clusters them better


def _add_to_lists(txn: WriteTransaction, rows: np.ndarray, records: Records) -> None:
    """Assign `rows` to lists, unless that would leave too many outliers beside the lists."""
    spec = txn.meta.layout.spec
    if (
        spec.metric == DOT
        and (is_outlier := spec.compute_norms(records.bodies) > txn.meta.longest).any()
    ):
        outliers = np.append(txn.arrays["outlier_rows"], rows[is_outlier])
        if len(outliers := outliers[get_bits(txn.arrays["live"], outliers)]) > MAX_OUTLIER_ROWS:
            return
        txn.put_array("outlier_rows", outliers)
        rows, records = rows[~is_outlier], records.take(np.flatnonzero(~is_outlier))
    if len(rows):
        points = project_records(make_snapshot(txn), records)
        assign_rows(txn, rows, points, np.full(len(rows), NO_LIST))
    txn.update_meta(listed_rows=txn.meta.row_count)


def _update_reservoir(txn: WriteTransaction, rows: np.ndarray) -> None:
    """Add a share of `rows` to the reservoir, a uniform sample of the live rows.

    They never move a centroid, so they are unbiased calibration queries.
    """
    rng, reservoir = np.random.default_rng(int(rows[0])), txn.arrays["reservoir"]
    sampled = rows[rng.random(len(rows)) < min(MAX_CALIBRATION_QUERIES / txn.meta.count, 0.1)]
    if len(sampled):
        reservoir = reservoir[get_bits(txn.arrays["live"], reservoir)]
        sampled = rng.permutation(sampled)[:MAX_CALIBRATION_QUERIES]
        reservoir = rng.permutation(reservoir)[: MAX_CALIBRATION_QUERIES - len(sampled)]
        txn.put_array("reservoir", np.sort(np.append(reservoir, sampled)))


def _tombstone_rows(txn: WriteTransaction, rows: np.ndarray) -> None:
    schedule_sweep(txn, len(rows))
    remove_rows(txn, rows)


def _iterate_deleted_payloads(txn: WriteTransaction, rows: np.ndarray) -> Iterator[PayloadChanges]:
    for batch, payloads in iterate_payloads(txn.base, rows):
        yield PayloadChanges(batch, payloads, [])


def _iterate_written_payloads(
    txn: WriteTransaction, rows: np.ndarray, documents: list[bytes], is_update: bool
) -> Iterator[PayloadChanges]:
    for span in slice_documents(txn.arrays, rows):
        old = read_payloads(txn.base, rows[span]) if is_update else []
        yield PayloadChanges(rows[span], old, parse_payloads(join_documents(documents[span])))


def delete_rows(txn: WriteTransaction, rows: np.ndarray) -> int:
    """Delete `rows`, which must be live and in ascending order, and return their count."""
    for batch in iterate_records(txn.base, RowSet(rows, txn.meta.row_count)):
        txn.delete_small_values(list(map(encode_id, batch.unpack_ids())))
    update_payload_indexes(txn, _iterate_deleted_payloads(txn, rows))
    _tombstone_rows(txn, rows)
    return len(rows)


def edit_payloads(txn: WriteTransaction, rows: np.ndarray, edit: PayloadEdit) -> int:
    """Replace the payload of each of ascending `rows` with `edit(payload)`. Return their count."""
    _replace_payloads(txn, rows, lambda _, payload: edit(payload))
    return len(rows)


def set_payloads(txn: WriteTransaction, ids: list[Id], payloads: list[Payload | None]) -> int:
    """Replace the payloads of those of `ids` that exist, and return their count."""
    by_row = dict(zip(find_rows(txn.base, map(encode_id, ids)).tolist(), payloads, strict=True))
    by_row.pop(ABSENT, None)
    _replace_payloads(txn, np.array(sorted(by_row), np.int64), lambda row, _: by_row[row])
    return len(by_row)


def _replace_payloads(
    txn: WriteTransaction,
    rows: np.ndarray,
    make_payload: Callable[[int, Payload | None], Payload | None],
) -> None:
    """Store `make_payload(row, old payload)` for each of `rows`. No vector is read or written."""
    documents, is_changed, total_bytes = list[bytes](), np.zeros(len(rows), bool), 0
    for span in slice_documents(txn.arrays, rows):
        old, new = read_documents(txn.base, rows[span]), []
        ids, payloads = [0] * len(old), [None] * len(old)  # an integer id is not in its document
        unpack_documents(join_documents(old), ids, payloads)
        for row, id_, payload in zip(rows[span].tolist(), ids, payloads, strict=True):
            try:
                new.append(pack_document(id_, make_payload(row, payload)))
            except InvalidInputError as error:
                (stored_id,) = read_records(txn.base, np.array([row])).unpack_ids()
                raise InvalidInputError(f"the payload of id {stored_id!r}: {error}") from None
        check_write_size(total_bytes := total_bytes + sum(map(len, new)))
        is_changed[span] = list(map(ne, old, new, strict=True))
        documents += compress(new, is_changed[span])
    if documents:
        write_documents(txn, rows := rows[is_changed], documents)
        update_payload_indexes(txn, _iterate_written_payloads(txn, rows, documents, is_update=True))

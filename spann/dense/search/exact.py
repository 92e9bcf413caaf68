"""Exact scores from the stored vectors, for a query's candidates or for every live row."""

import numpy as np

from ...kernels.bits import find_next_set_bits, has_bit
from ...kernels.distances import compute_distance_key, exceeds_bound, keys_to_scores, prepare_query
from ...kernels.jit import inline, jitable, monomorphic_kernel
from ...kernels.memory import get_address, view_memory
from ...kernels.topk import Heap, can_insert, clear_heap, get_heap, replace_worst, sort_heap
from ...storage.batched_io import BYTES_READ, READS
from ...storage.layout import ROW_HEADER_BYTES
from ...storage.row_reads import copy_rows
from ..snapshot import Snapshot
from .workspace import BYTES, REQUESTS, ResultBuffer, Workspace


@inline
def insert_record(best: Heap, key: float, record: int) -> None:
    """Keep the record at the address `record`, if its distance `key` is among the best."""
    header = view_memory(record, 3, np.int64)
    if can_insert(best, key, header[1]):
        replace_worst(best, key, header[1], header[2])


@jitable
def score_records(
    snapshot: Snapshot, scratch: Workspace, query: np.ndarray, count: int, best: Heap
) -> None:
    """Score the first `count` staged records, and keep the nearest in `best`."""
    spec, start, size = snapshot.layout.spec, get_address(scratch.records), scratch.records.shape[1]
    prepared = prepare_query(spec, query, scratch.query_buffer)
    for record in range(start, start + count * size, size):
        if exceeds_bound(spec, prepared, record + ROW_HEADER_BYTES, best.keys[0]):
            continue
        insert_record(best, compute_distance_key(spec, prepared, record + ROW_HEADER_BYTES), record)


@jitable
def score_unlisted_rows(
    snapshot: Snapshot, scratch: Workspace, query: np.ndarray, best: Heap
) -> None:
    """Score every live row that is in no posting list, and keep the nearest in `best`."""
    tables, count = snapshot.tables, 0
    for row in tables.outlier_rows:
        scratch.rows[count] = row
        count += has_bit(tables.live, row)
    if count:
        copy_rows(
            snapshot.layout, tables, scratch.reader, scratch.rows[:count], scratch.records, False
        )
        score_records(snapshot, scratch, query, count, best)
    start = tables.listed_rows
    while start < tables.row_count:
        count, start = stage_live_rows(snapshot, scratch, start)
        score_records(snapshot, scratch, query, count, best)


@jitable
def stage_live_rows(snapshot: Snapshot, scratch: Workspace, start: int) -> tuple[int, int]:
    """Copy live rows from `start` to `scratch.records`. Return their count and the next start."""
    tables = snapshot.tables
    count = find_next_set_bits(tables.live, start, scratch.rows)
    copy_rows(snapshot.layout, tables, scratch.reader, scratch.rows[:count], scratch.records, False)
    return count, scratch.rows[count - 1] + 1 if count == len(scratch.rows) else tables.row_count


@jitable
def stage_rows(
    snapshot: Snapshot, scratch: Workspace, rows: np.ndarray, start: int
) -> tuple[int, int]:
    """Like `stage_live_rows`, but unless `rows` is empty, for those from its index `start`."""
    if not len(rows):
        return stage_live_rows(snapshot, scratch, start)
    batch = rows[start : start + len(scratch.rows)]
    copy_rows(snapshot.layout, snapshot.tables, scratch.reader, batch, scratch.records, False)
    return len(batch), start + len(batch)


@jitable
def finalize_result(snapshot: Snapshot, results: ResultBuffer, index: int) -> None:
    """Sort the hits of query `index`, and convert their keys to scores."""
    sort_heap(get_heap(results.best, index))
    keys_to_scores(snapshot.layout.spec, results.best.keys[index], results.scores[index])


@jitable
def finalize_batch(snapshot: Snapshot, scratch: Workspace, results: ResultBuffer) -> None:
    for index in range(len(results.costs)):
        finalize_result(snapshot, results, index)
        results.costs[index, BYTES] += scratch.reader.state[BYTES_READ]
        results.costs[index, REQUESTS] += scratch.reader.state[READS]


@monomorphic_kernel
def search_exact(
    snapshot: Snapshot,
    scratch: Workspace,
    rows: np.ndarray,
    queries: np.ndarray,
    results: ResultBuffer,
) -> None:
    """Score the ascending `rows`, or if it is empty every live row, against all `queries`."""
    state, start = scratch.reader.state, 0
    state[BYTES_READ] = state[READS] = 0
    for index in range(len(queries)):
        clear_heap(get_heap(results.best, index))
    while start < (len(rows) or snapshot.tables.row_count):
        count, start = stage_rows(snapshot, scratch, rows, start)
        for index in range(len(queries)):
            score_records(snapshot, scratch, queries[index], count, get_heap(results.best, index))
    finalize_batch(snapshot, scratch, results)

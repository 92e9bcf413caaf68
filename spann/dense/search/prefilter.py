"""Exact search for many queries, where a float32 matrix product first rejects almost every pair.

A pair is rejected if `bias + row . column > scale * threshold`. A row supplies the bias and scale,
and a query the column and threshold. They are chosen so that this means "the key exceeds the k-th
best by more than the float32 error". A NaN rejects nothing.
"""

from typing import NamedTuple

import numpy as np

from ...kernels import distances
from ...kernels.distances import COSINE, L2, PreparedQuery, VectorSpec
from ...kernels.jit import jitable, monomorphic_kernel, to_int64
from ...kernels.memory import allocate_aligned, get_address, round_up, view_memory
from ...kernels.simd import TILE_LANES, TILE_ROWS, count_trailing_zeros, prefilter_tile
from ...kernels.topk import Heap, can_insert, clear_heap, get_heap, replace_worst
from ...storage.batched_io import BYTES_READ, READS
from ...storage.layout import ROW_HEADER_BYTES
from ..snapshot import Snapshot
from .exact import finalize_batch, stage_rows
from .workspace import ResultBuffer, Workspace

MIN_PREFILTER_QUERIES = 4
_MIN_SQUARED_NORM, _MAX_SQUARED_NORM = 1e-30, 1e30  # products of these stay within float32


class Prefilter(NamedTuple):
    error: float  # the float32 error bound, relative to the sum of the two squared norms
    queries: np.ndarray  # (queries, dim) float64
    inverse_norms: np.ndarray  # (queries,) float64
    offsets: np.ndarray  # (queries,) float64: a threshold is the k-th key less this
    columns: np.ndarray  # (groups, dim, TILE_LANES) float32
    thresholds: np.ndarray  # (groups, TILE_LANES) float32
    rows: np.ndarray  # (staged, 2 + dim) float32: bias, scale, values
    masks: np.ndarray  # (TILE_ROWS,) uint16: a bit for each lane that is not rejected

    @staticmethod
    def allocate(spec: VectorSpec, queries: np.ndarray, staged_count: int) -> Prefilter:
        error, squared_norms = (spec.dim + 8) * 2.0**-22, np.square(queries).sum(axis=1)
        inverse_norms, is_l2 = 1 / np.sqrt(squared_norms.clip(_MIN_SQUARED_NORM)), spec.metric == L2
        factors = inverse_norms[:, None] if spec.metric == COSINE else 1.0 + is_l2
        offsets = (0 if spec.metric == COSINE else is_l2 - error) * squared_norms
        offsets[(squared_norms < _MIN_SQUARED_NORM) | (squared_norms > _MAX_SQUARED_NORM)] = np.nan
        group_count = round_up(len(queries), TILE_LANES) // TILE_LANES
        columns = allocate_aligned((group_count, spec.dim, TILE_LANES), np.float32)
        group, lane = np.divmod(np.arange(len(queries)), TILE_LANES)
        columns[group, :, lane] = np.where(np.isnan(offsets)[:, None], 0, -factors * queries)
        thresholds = np.full((group_count, TILE_LANES), -np.inf, np.float32)
        rows = np.zeros((round_up(staged_count, TILE_ROWS), 2 + spec.dim), np.float32)
        masks = np.zeros(TILE_ROWS, np.uint16)
        return Prefilter(error, queries, inverse_norms, offsets, columns, thresholds, rows, masks)


@jitable
def _prepare_rows(spec: VectorSpec, records: np.ndarray, count: int, state: Prefilter) -> None:
    for i in range(count):
        row = state.rows[i]
        body = get_address(records[i]) + ROW_HEADER_BYTES
        squared_norm = distances.copy_as_float32(spec, body, get_address(row) + 8)
        row[1] = np.sqrt(squared_norm) if spec.metric == COSINE else 1.0
        magnitude = row[1] if spec.metric == COSINE else squared_norm
        row[0] = ((spec.metric == L2) - state.error) * magnitude
        if not _MIN_SQUARED_NORM <= squared_norm <= _MAX_SQUARED_NORM:
            row[0] = np.nan


@jitable
def _score_pair(spec: VectorSpec, record: int, state: Prefilter, index: int, best: Heap) -> None:
    """Score the row at address `record` exactly for query `index`, and update its threshold."""
    address = get_address(state.queries[index])
    query = PreparedQuery(address, to_int64(0), to_int64(0), state.inverse_norms[index])
    key = distances.compute_distance_key(spec, query, record + ROW_HEADER_BYTES)
    header = view_memory(record, 3, np.int64)
    if can_insert(best, key, header[1]):
        replace_worst(best, key, header[1], header[2])
        threshold = best.keys[0] - state.offsets[index]
        state.thresholds[index // TILE_LANES, index % TILE_LANES] = threshold


@monomorphic_kernel
def search_prefiltered(
    snapshot: Snapshot,
    scratch: Workspace,
    rows: np.ndarray,
    state: Prefilter,
    results: ResultBuffer,
) -> None:
    """Fill `results` exactly as `search_exact` does."""
    spec, query_count, start = snapshot.layout.spec, len(state.queries), 0
    scratch.reader.state[BYTES_READ] = scratch.reader.state[READS] = 0
    for index in range(query_count):
        clear_heap(get_heap(results.best, index))
        # Recomputed here, so that keys are bit-identical to those of `search_exact`.
        state.inverse_norms[index] = distances.compute_inverse_norm(state.queries[index])
        state.thresholds[index // TILE_LANES, index % TILE_LANES] = np.inf
    while start < (len(rows) or snapshot.tables.row_count):
        count, start = stage_rows(snapshot, scratch, rows, start)
        _prepare_rows(spec, scratch.records, count, state)
        for group in range(len(state.columns)):
            columns = get_address(state.columns[group])
            thresholds = get_address(state.thresholds[group])
            lane_mask = (1 << min(TILE_LANES, query_count - group * TILE_LANES)) - 1
            for row in range(0, count, TILE_ROWS):
                tile, masks = get_address(state.rows[row]), get_address(state.masks)
                if not prefilter_tile(tile, columns, spec.dim, thresholds, masks) & lane_mask:
                    continue
                for i in range(min(TILE_ROWS, count - row)):
                    mask, record = state.masks[i] & lane_mask, get_address(scratch.records[row + i])
                    while mask:
                        index = group * TILE_LANES + count_trailing_zeros(np.uint64(mask))
                        _score_pair(spec, record, state, index, get_heap(results.best, index))
                        mask &= mask - 1
    finalize_batch(snapshot, scratch, results)

"""Scan one posting list and its deltas, or one neighbor list, for a query's candidates."""

from typing import NamedTuple

import numpy as np

from ...kernels.bits import has_bit
from ...kernels.code_simd import CODE_LANES, compute_block_products, estimate_block
from ...kernels.codes import ERROR_PER_SCALE, TABLE_ERROR_PER_SCALE, tabulate_query
from ...kernels.distances import approximate_dot
from ...kernels.floats import from_bfloat16
from ...kernels.jit import inline, jitable, to_int64
from ...kernels.memory import get_address, prefetch, view_memory
from ...kernels.simd import count_trailing_zeros
from ...storage import layout as list_format
from ...storage.layout import ROW_MASK, Tables, get_code_bytes, get_list_bytes
from ..centroids.search import unpack_centroid
from ..centroids.vectors import subtract_centroid
from ..postings.entries import copy_entry, get_previous_delta
from ..snapshot import Snapshot
from .candidates import NEIGHBOR_LIST, SIZE, add_sighting, tighten_bound
from .workspace import DELTAS_PER_BATCH, ENTRIES_PER_MASK, Workspace

_PREFETCH_BYTES = 2048
_BFLOAT16_ERROR, _FLOAT32_ERROR = 2.0**-9, 2.0**-22  # relative
_MIN_DEVIATION = 1e-30


class _Chunk(NamedTuple):
    """Entries in the layout of a list: a stored list, or a batch of its deltas."""

    address: int
    capacity: int
    length: int
    rank: int  # of their list, among those that the query scans; or NEIGHBOR_LIST


class TabulatedQuery(NamedTuple):
    """A vector's lookup tables."""

    address: int
    step: float
    squared_norm: float


@inline
def tabulate_vector(vector: np.ndarray, bits: int, tables: np.ndarray) -> TabulatedQuery:
    squared_norm = np.float64(
        approximate_dot(get_address(vector), get_address(vector), len(vector))
    )
    step = tabulate_query(vector, np.sqrt(squared_norm), bits, tables)
    return TabulatedQuery(get_address(tables), step, squared_norm)


@inline
def is_live(tables: Tables, label: int) -> bool:
    return label & ROW_MASK < tables.row_count and has_bit(tables.live, label & ROW_MASK)


@jitable
def has_live_delta(tables: Tables, list_id: int) -> bool:
    delta = to_int64(tables.newest[list_id])
    while delta:
        if is_live(tables, view_memory(get_address(tables.deltas[delta - 1]), 1, np.int64)[0]):
            return True
        delta = get_previous_delta(tables.deltas, delta)
    return False


@jitable
def has_live_entry(tables: Tables, list_id: int, address: int) -> bool:
    for label in list_format.view_list(address, to_int64(tables.list_counts[list_id]))[0]:
        if is_live(tables, label):
            return True
    return False


@inline
def _scan_codes(
    snapshot: Snapshot,
    scratch: Workspace,
    margin: float,
    query: TabulatedQuery,
    y_squared: float,
    chunk: _Chunk,
) -> None:
    """With y the query's residual and r a row's, the squared distance is y.y + r.r - 2 y.r.

    `query` is y, or for a neighbor list the query itself: each entry's bias makes up for that.
    """
    candidates, code_bytes = scratch.candidates, get_code_bytes(snapshot.layout)
    labels, r_squared, scales, codes = list_format.view_list(chunk.address, chunk.capacity)
    variance = ERROR_PER_SCALE**2 * y_squared + TABLE_ERROR_PER_SCALE**2 * query.squared_norm
    base_error, inverse_y_squared = (
        _FLOAT32_ERROR * y_squared + _MIN_DEVIATION,
        1 / (y_squared + 1e-30),
    )
    constants = (
        np.float32(y_squared),
        np.float32(2 * query.step),
        np.float32(2 * np.sqrt(variance)),
        np.float32(_BFLOAT16_ERROR),
        np.float32(base_error),
        np.float32(margin),
    )
    products, zeros = get_address(scratch.products), get_address(scratch.block_values[2])
    estimates, deviations = scratch.block_values[0], scratch.block_values[1]
    for first in range(0, chunk.length, ENTRIES_PER_MASK):
        length, mask, first_new = (
            min(ENTRIES_PER_MASK, chunk.length - first),
            0,
            candidates.counts[SIZE],
        )
        for lane in range(0, length, CODE_LANES):
            start = first + lane
            biases = codes + chunk.capacity * code_bytes + 4 * start
            if chunk.rank != NEIGHBOR_LIST:
                biases, ahead = zeros, start + ENTRIES_PER_MASK
                prefetch(get_address(labels) + 8 * start, 8 * CODE_LANES)
                prefetch(get_address(r_squared) + 2 * ahead, 1)
                prefetch(get_address(scales) + 2 * ahead, 1)
                prefetch(codes + start * code_bytes + _PREFETCH_BYTES, CODE_LANES * code_bytes)
            compute_block_products(query.address, codes + start * code_bytes, code_bytes, products)
            inputs = (
                products,
                get_address(r_squared) + 2 * start,
                get_address(scales) + 2 * start,
                biases,
            )
            outputs = get_address(estimates) + 4 * lane, get_address(deviations) + 4 * lane
            mask |= estimate_block(inputs, (*constants, candidates.bound[0]), *outputs) << lane
        bits = np.uint64(mask) & ~np.uint64(0) >> np.uint64(ENTRIES_PER_MASK - length)
        while bits:
            offset = np.uint64(count_trailing_zeros(bits))
            i, bits = np.uint64(first) + offset, bits & bits - np.uint64(1)
            if is_live(snapshot.tables, labels[i]):
                estimate, deviation = np.float64(estimates[offset]), np.float64(deviations[offset])
                row, ratio = labels[i] & ROW_MASK, from_bfloat16(r_squared[i]) * inverse_y_squared
                add_sighting(candidates, row, estimate, deviation, chunk.rank, ratio)
        tighten_bound(candidates, first_new)


@jitable
def scan_list(
    snapshot: Snapshot, scratch: Workspace, margin: float, packed: int, address: int, rank: int
) -> None:
    """Record each live row that is within `margin` standard errors of the tracked candidates."""
    layout, tables, list_id = snapshot.layout, snapshot.tables, unpack_centroid(packed)
    length, delta = to_int64(tables.list_counts[list_id]), to_int64(tables.newest[list_id])
    chunk = _Chunk(address, length, length, rank)
    subtract_centroid(snapshot.centroids, list_id, scratch.point, scratch.residual)
    query = tabulate_vector(scratch.residual, layout.bits, scratch.lookup_tables[0])
    while True:
        _scan_codes(snapshot, scratch, margin, query, query.squared_norm, chunk)
        if delta == 0:
            # Verify last, when the bytes are in the CPU cache. The scan trusts no value in them.
            list_format.verify_checksum(address, get_list_bytes(layout, length), list_id)
            return
        buffer, count = get_address(scratch.deltas), 0
        while delta and count < DELTAS_PER_BATCH:
            copy_entry(tables.deltas[delta - 1], buffer, DELTAS_PER_BATCH, count, True)
            delta, count = get_previous_delta(tables.deltas, delta), count + 1
        chunk = _Chunk(buffer, to_int64(DELTAS_PER_BATCH), count, rank)


@inline
def scan_neighbors(
    snapshot: Snapshot,
    scratch: Workspace,
    margin: float,
    query: TabulatedQuery,
    squared_distance: float,
    address: int,
) -> None:
    """Scan the verified neighbor list at `address`, whose row is at `squared_distance`."""
    count, capacity = view_memory(address, 2, np.int64)[1], snapshot.layout.neighbors
    chunk = _Chunk(address, capacity, count, to_int64(NEIGHBOR_LIST))
    _scan_codes(snapshot, scratch, margin, query, squared_distance, chunk)

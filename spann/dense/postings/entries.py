"""Posting list entries. Unpacked, each is one record; a stored list interleaves their codes."""

import numpy as np

from ...ingest.records import Records
from ...kernels.code_simd import CODE_LANES
from ...kernels.codes import encode_residual
from ...kernels.floats import from_bfloat16, to_bfloat16
from ...kernels.jit import inline, jitable, kernel, to_int64
from ...kernels.memory import get_address, view_memory
from ...parallel import map_balanced
from ...storage import layout as list_format
from ...storage.layout import ENTRY_HEADER_BYTES, PRIMARY_LIST_BITS, ROW_BITS, Layout
from ..centroids.vectors import Centroids, subtract_centroid
from ..snapshot import Snapshot


def project_records(snapshot: Snapshot, records: Records) -> np.ndarray:
    """Return the vectors of `records` in the routing space."""
    return snapshot.space.project_rows(snapshot.layout.spec.unpack(records.bodies))


def get_unpacked_entry_bytes(layout: Layout) -> int:
    return ENTRY_HEADER_BYTES + list_format.get_code_bytes(layout)


def allocate_entries(layout: Layout, count: int = 0) -> np.ndarray:
    return np.zeros((count, get_unpacked_entry_bytes(layout)), np.uint8)


def make_labels(rows: np.ndarray, primary_lists: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    """Pack each row, its primary list and that list's epoch into an int64.

    Rebalancing increments a list's epoch, which invalidates every copy of its primary rows.
    """
    epoch_bits = epochs[primary_lists].astype(np.int64) << PRIMARY_LIST_BITS
    return rows | (primary_lists | epoch_bits) << ROW_BITS


def unpack_labels(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, primary list and epoch of each unpacked entry."""
    labels = view_labels(entries).copy()
    primary_lists = labels >> ROW_BITS & (1 << PRIMARY_LIST_BITS) - 1
    epochs = labels >> ROW_BITS + PRIMARY_LIST_BITS & list_format.EPOCH_COUNT - 1
    return labels & list_format.ROW_MASK, primary_lists, epochs


def view_labels(entries: np.ndarray) -> np.ndarray:
    return entries.view(np.int64)[:, 0]


def view_squared_norms(entries: np.ndarray) -> np.ndarray:
    return entries.view(np.float32)[:, 2]


def view_extra_fields(entries: np.ndarray) -> np.ndarray:
    """Return the two int32 fields of each entry that a stored list omits.

    In a delta, they are the previous delta of its list, and the length of its chain or, in the
    first of a chain, the complement of its list id.
    """
    return entries.view(np.int32)[:, 4:6]


@inline
def get_previous_delta(deltas: np.ndarray, delta: int) -> int:
    """Follow a list's chain of deltas. They are numbered from 1, and 0 ends the chain."""
    return to_int64(view_memory(get_address(deltas[delta - 1]) + 16, 1, np.int32)[0])


def encode_entries(
    layout: Layout,
    centroids: Centroids,
    points: np.ndarray,
    labels: np.ndarray,
    indices: np.ndarray,
    list_ids: np.ndarray,
) -> np.ndarray:
    """Return the entry for each pair of an index into `points` and `labels`, and a list id."""
    entries = allocate_entries(layout, len(indices))
    indices, list_ids = indices.astype(np.int64), list_ids.astype(np.int64)

    def encode_chunk(chunk: slice) -> None:
        buffer, sources, out = (
            np.empty((2, layout.width), np.float32),
            indices[chunk],
            entries[chunk],
        )
        _encode_codes(layout.bits, centroids, points, sources, list_ids[chunk], out, buffer)

    map_balanced(len(indices), encode_chunk, min_size=4096, max_size=1 << 16)
    view_labels(entries)[:] = labels[indices]
    return entries


@kernel
def _encode_codes(
    bits: int,
    centroids: Centroids,
    points: np.ndarray,
    indices: np.ndarray,
    list_ids: np.ndarray,
    entries: np.ndarray,
    buffer: np.ndarray,
) -> None:
    for i in range(len(indices)):
        subtract_centroid(centroids, list_ids[i], points[indices[i]], buffer[0])
        encode_entry(buffer[0], bits, entries[i], buffer[1])


@inline
def encode_entry(residual: np.ndarray, bits: int, entry: np.ndarray, levels: np.ndarray) -> None:
    """Fill the unpacked `entry`, except its label. `levels` is that of `encode_residual`."""
    _, factors, code = _view_fields(entry)
    factors[0], factors[1] = encode_residual(residual, bits, get_address(code), levels)


@inline
def _view_fields(entry: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an unpacked entry's label, its squared norm and scale, and its code."""
    address = get_address(entry)
    code = view_memory(address + ENTRY_HEADER_BYTES, len(entry) - ENTRY_HEADER_BYTES, np.uint8)
    return view_memory(address, 1, np.int64), view_memory(address + 8, 2, np.float32), code


@jitable
def copy_entry(entry: np.ndarray, address: int, count: int, index: int, to_list: bool) -> None:
    """Copy unpacked `entry` to or from `index` of the list of `count` entries at `address`."""
    labels, squared_norms, scales, codes = list_format.view_list(address, count)
    label, factors, code = _view_fields(entry)
    if to_list:
        labels[index] = label[0]
        squared_norms[index], scales[index] = to_bfloat16(factors[0]), to_bfloat16(factors[1])
    else:
        label[0] = labels[index]
        factors[0], factors[1] = from_bfloat16(squared_norms[index]), from_bfloat16(scales[index])
    first_byte = (index // CODE_LANES * len(code)) * CODE_LANES + index % CODE_LANES
    lane = view_memory(codes + first_byte, len(code) * CODE_LANES, np.uint8)
    for start in range(0, len(code), 8):  # the inner loop is unrolled
        for i in range(8):
            source, target = np.uint64(start + i), np.uint64((start + i) * CODE_LANES)
            if to_list:
                lane[target] = code[source]
            else:
                code[source] = lane[target]

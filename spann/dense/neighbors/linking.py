"""Find the neighbors of a range of rows by searching for them, and encode those as lists."""

import numpy as np

from ...kernels.bits import get_bits, list_set_bits
from ...kernels.distances import approximate_dot
from ...kernels.jit import kernel, monomorphic_kernel
from ...kernels.memory import get_address, view_memory
from ...parallel import map_balanced
from ...storage.layout import Layout, get_list_bytes, get_neighbor_bytes
from ...storage.version import Version
from ..postings.entries import allocate_entries, copy_entry, encode_entry
from ..search.candidates import partition_best, rank_candidates, unpack_index
from ..search.list_reads import read_lists, start_search
from ..search.planner import make_params
from ..search.searcher import Searcher
from ..search.workspace import SearchParams, Workspace
from ..snapshot import Snapshot
from .selection import NO_ROW, order_by_diversity

_SEARCHED_LISTS, _CANDIDATE_COUNT = 6, 32
_NOMINAL_RECALL = 0.5


def _read_points(
    searcher: Searcher, rows: np.ndarray, neighbors: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the distinct rows, their points, and indices into those for `rows` and `neighbors`."""
    distinct = np.union1d(rows, neighbors[neighbors != NO_ROW])
    points = searcher.snapshot.space.project_rows(searcher.read_vectors(distinct))
    indices = np.where(neighbors == NO_ROW, NO_ROW, distinct.searchsorted(neighbors))
    return distinct, points, distinct.searchsorted(rows), indices


@monomorphic_kernel
def _find_candidates(
    snapshot: Snapshot,
    scratch: Workspace,
    params: SearchParams,
    points: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the rows whose codes are nearest to each of `points` to its row of `out`."""
    for index, point in enumerate(points):
        for i in range(len(point)):
            scratch.point[i] = point[i]
        start_search(snapshot, scratch, params)
        read_lists(snapshot, scratch, params, params.initial_lists)
        rank_candidates(scratch.candidates)
        for i in range(partition_best(scratch.candidates, params.k)):
            out[index, i] = scratch.candidates.records[unpack_index(scratch.candidates.pool[i])].row


def find_neighbors(version: Version, searcher: Searcher, span: slice) -> np.ndarray:
    """Return the choices of each row in `span`, best first. A deleted row has only NO_ROW."""
    degree, tables = version.meta.layout.neighbors, version.tables
    # Every query scores the outliers, so no row may link back to one.
    rows = np.setdiff1d(list_set_bits(tables.live, span.start, span.stop), tables.outlier_rows)
    params = make_params(version, _CANDIDATE_COUNT, _NOMINAL_RECALL, _SEARCHED_LISTS)
    params = params._replace(tracked_count=params.k)
    queries = searcher.snapshot.space.project_rows(searcher.read_vectors(rows))
    candidates = np.full((len(rows), params.k), NO_ROW)

    def search_chunk(chunk: slice) -> None:
        with searcher.use_workspace(params, chunk.stop - chunk.start) as scratch:
            _find_candidates(searcher.snapshot, scratch, params, queries[chunk], candidates[chunk])

    map_balanced(len(rows), search_chunk, min_size=64)
    distinct, points, sources, indices = _read_points(searcher, rows, candidates)
    order_by_diversity(points, sources, indices, degree // 2)
    choices = np.full((span.stop - span.start, degree), NO_ROW)
    choices[rows - span.start] = np.where(indices == NO_ROW, NO_ROW, distinct[indices])[:, :degree]
    return choices


def encode_neighbors(searcher: Searcher, first_row: int, neighbors: np.ndarray) -> np.ndarray:
    """Return the neighbor list of each row from `first_row`. Its centroid is the row itself."""
    layout, _, _, tables = searcher.snapshot
    rows = first_row + np.flatnonzero(get_bits(tables.live, first_row + np.arange(len(neighbors))))
    chosen = neighbors[rows - first_row]
    chosen[~get_bits(tables.live, chosen.clip(0))] = NO_ROW
    distinct, points, sources, indices = _read_points(searcher, rows, chosen)
    encoded = np.zeros((len(neighbors), get_neighbor_bytes(layout)), np.uint8)
    addresses = encoded.ctypes.data + (rows - first_row) * encoded.shape[1]
    buffer, entry = np.empty((2, layout.width), np.float32), allocate_entries(layout, 1)[0]
    _encode_lists(layout, points, distinct, (sources, indices, addresses), entry, buffer)
    return encoded


@kernel
def _encode_lists(
    layout: Layout,
    points: np.ndarray,
    rows: np.ndarray,
    lists: tuple[np.ndarray, np.ndarray, np.ndarray],
    entry: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """`lists` are each list's own index in `points` and `rows`, its neighbors', and its address.

    With c the list's row and u an entry's levels, its bias is 2 c.u. A search can then tabulate
    the query once, instead of its residual from each row.
    """
    residual, levels, capacity = buffer[0], buffer[1], layout.neighbors
    for source, indices, address in zip(*lists):  # noqa: B905
        origin, count = points[source], 0
        biases = view_memory(address + get_list_bytes(layout, capacity), capacity, np.float32)
        for index in indices:
            if index != NO_ROW:
                point = points[index]
                for i in range(len(residual)):
                    residual[i] = point[i] - origin[i]
                encode_entry(residual, layout.bits, entry, levels)
                view_memory(get_address(entry), 1, np.int64)[0] = rows[index]
                copy_entry(entry, address, capacity, count, True)
                product = approximate_dot(get_address(origin), get_address(levels), len(levels))
                biases[count], count = 2 * product, count + 1
        view_memory(address, 2, np.int64)[1] = count

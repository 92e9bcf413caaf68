"""Parameters derived from the data: code size, list count, copies per row and list length."""

from ...errors import InvalidInputError
from ...kernels.distances import VectorSpec
from ...storage.buffers import HUGE_PAGE
from ...storage.layout import Layout, get_entry_bytes, get_row_stride
from ...storage.pages import PAGE_HEADER_BYTES
from ..centroids.graph import DEGREE
from ..centroids.space import get_space_width
from ..centroids.vectors import get_record_bytes

MAX_LENGTH_RATIO = 2.5  # of a list's entry count to the mean
_COPIES, _COPIES_WITH_NEIGHBORS, _COMPACT_COPIES = 12, 8, 4
_MAX_SHORT_WIDTH = 256  # above it, neighbor lists save more reads than more copies would
_NEIGHBORS = 16
_BLOCK_PAGES = range(6, 11)  # near the size of a list, so that either can reuse freed pages
_MIN_ROWS_PER_BLOCK = 8
_TABLE_BYTES_PER_LIST = 24  # the per-list arrays, and a visited tag for each of a few threads
_DOCUMENT_BYTES_PER_ROW = 1.25
_FIXED_BYTES = 2 * HUGE_PAGE  # one thread's read buffer and workspace, and the routing space


def choose_layout(spec: VectorSpec, compact: bool) -> Layout:
    width = get_space_width(spec)
    # A code's error falls with its total bits, so long vectors need fewer bits per dimension.
    bits = 4 if width <= 64 else 2 if width <= _MAX_SHORT_WIDTH else 1
    neighbors = 0 if compact or width <= _MAX_SHORT_WIDTH else _NEIGHBORS
    layout = Layout(spec, width, bits, 0, neighbors, int(compact))
    stride = get_row_stride(layout)
    capacities = (4096 * pages - PAGE_HEADER_BYTES for pages in _BLOCK_PAGES)
    block_bytes = min(capacities, key=lambda capacity: capacity % stride / capacity)
    return layout._replace(rows_per_block=max(block_bytes // stride, _MIN_ROWS_PER_BLOCK))


def count_lists(layout: Layout, rows: int, use_float32: bool, serving_memory: int | None) -> int:
    """Return the list count. It exceeds `serving_memory` if lists of the maximum length would."""
    default_count = -(-rows // get_rows_per_list(layout))
    if serving_memory is None:
        return default_count
    available_bytes = serving_memory - _get_base_memory(layout, rows)
    max_count = available_bytes // get_memory_per_list(layout, use_float32)
    # The longest list must fit the budgeted read buffer, which bounds the mean rows per list.
    max_bytes_per_row = MAX_LENGTH_RATIO * _COPIES * get_entry_bytes(layout)
    max_rows = max(int(0.98 * HUGE_PAGE / max_bytes_per_row), get_rows_per_list(layout))
    return min(max(max_count, -(-rows // max_rows)), default_count)


def estimate_serving_bytes(layout: Layout, rows: int, serving_memory: int | None) -> int:
    list_count = count_lists(layout, rows, False, serving_memory)
    return list_count * get_memory_per_list(layout, False) + _get_base_memory(layout, rows)


def check_serving_memory(
    layout: Layout, rows: int, limit: int | None, shards: int = 1, has_documents: bool = False
) -> None:
    """Raise InvalidInputError if `limit` bytes cannot serve `shards` shards of `rows` rows each."""
    document_bytes = int(_DOCUMENT_BYTES_PER_ROW * rows) * has_documents
    minimum = shards * (estimate_serving_bytes(layout, rows, 0) + document_bytes)
    if limit is not None and limit < minimum:
        raise InvalidInputError(
            f"serving_memory: expected at least {minimum:,} bytes for this many rows, "
            f"received {int(limit):,}"
        )


def subtract_document_memory(
    serving_memory: int | None, rows: int, has_documents: bool
) -> int | None:
    """Return what is left of `serving_memory` beside the tables that locate ids and payloads."""
    if serving_memory is None or not has_documents:
        return serving_memory
    return max(serving_memory - int(_DOCUMENT_BYTES_PER_ROW * rows), 1)


def get_memory_per_list(layout: Layout, use_float32: bool) -> int:
    return get_record_bytes(layout.width, use_float32) + 4 * DEGREE + _TABLE_BYTES_PER_LIST


def _get_base_memory(layout: Layout, rows: int) -> int:
    """Return the serving memory, in bytes, that does not depend on the list count."""
    return _FIXED_BYTES + 8 * -(-rows // layout.rows_per_block) + rows // 4


def get_rows_per_list(layout: Layout) -> int:
    """Return the mean number of primary rows per list when memory is not limited."""
    return 29 + layout.width // 20


def count_copies(layout: Layout, requested: int | None, list_count: int) -> int:
    """Return the lists per row, capped so that no row is in most of the lists."""
    default = _COPIES_WITH_NEIGHBORS if layout.neighbors else _COPIES
    default = _COMPACT_COPIES if layout.is_compact else default
    return max(min(requested or default, list_count // 8), 1)


def get_assignment_beam(layout: Layout, copies: int) -> int:
    """Return the beam for list assignment. More dimensions need a wider one for the same recall."""
    return max(4 * copies, 16 if layout.width <= _MAX_SHORT_WIDTH else 36)


def estimate_built_bytes(layout: Layout, rows: int, copies: int | None) -> int:
    """Estimate the size of a newly built index, excluding ids and payloads."""
    entry_bytes = count_copies(layout, copies, rows) * get_entry_bytes(layout)
    return rows * (get_row_stride(layout) + entry_bytes)

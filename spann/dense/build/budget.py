"""The memory and disk space that a build needs, and how many rows it may load at once."""

import shutil
from pathlib import Path
from typing import NamedTuple

from ...config import MAX_ROWS, BuildSettings
from ...errors import InvalidInputError, StorageError
from ...parallel import get_thread_count
from ...storage.layout import Layout, get_entry_bytes, get_row_stride
from ...system import get_memory_limit
from ..postings.entries import get_unpacked_entry_bytes
from .sizing import count_copies, count_lists, get_memory_per_list
from .spool import get_spool_row_bytes

PROCESS_BYTES = 480 << 20
"""Python, faiss, LLVM while it compiles, and one batch of the input."""
_THREAD_BYTES = 16 << 20
_MIN_WORKING_BYTES = 96 << 20
_MAX_PART_ROWS = 1 << 20  # so that an interruption loses under a minute of work
_MIN_TRANSACTION_BYTES = 32 << 20
_CENTROID_COPIES = 3  # in memory during their commit: the build's, the version's and LMDB's
_ID_BYTES = 30
_CHECKPOINT_BYTES_PER_ROW = 90  # sorted ids and checkpoints, excluding the centroids
_PADDING_BYTES_PER_LIST = 2450


class BuildBudget(NamedTuple):
    working_bytes: int  # for the current step
    centroid_bytes: int  # for the centroids, which stay in memory through all steps
    part_rows: int
    transaction_bytes: int

    @staticmethod
    def from_settings(layout: Layout, rows: int, settings: BuildSettings) -> BuildBudget:
        if rows > MAX_ROWS:
            raise InvalidInputError(
                f"expected at most {MAX_ROWS:,} rows in one index, received {rows:,}; use shards"
            )
        min_bytes = estimate_min_memory(layout, rows, settings.serving_memory)
        surplus = choose_memory_limit(settings.memory, min_bytes, f"{rows:,} rows") - min_bytes
        working_bytes = _get_min_working_bytes(rows) + surplus * 3 // 4
        centroid_bytes = _get_centroid_bytes(layout, rows, settings.serving_memory) + surplus // 4
        # Sorting a part makes a second copy of it.
        row_bytes = 2 * get_spool_row_bytes(layout.spec) + 8 * layout.width + 128
        part_rows = min(working_bytes // row_bytes, _MAX_PART_ROWS)
        # A commit copies arrays that grow with the row count, so transactions must grow too.
        transaction_bytes = min(working_bytes // 16, max(_MIN_TRANSACTION_BYTES, 4 * rows))
        return BuildBudget(working_bytes, centroid_bytes, part_rows, transaction_bytes)

    def get_max_lists(self, layout: Layout, use_float32: bool) -> int:
        return self.centroid_bytes // (_CENTROID_COPIES * get_memory_per_list(layout, use_float32))


def _get_min_working_bytes(rows: int) -> int:
    return _MIN_WORKING_BYTES + 8 * rows  # the step that writes ids holds every row number


def _get_centroid_bytes(layout: Layout, rows: int, serving_memory: int | None) -> int:
    list_count = count_lists(layout, rows, False, serving_memory)
    return _CENTROID_COPIES * (list_count + 1) * get_memory_per_list(layout, False)


def estimate_min_memory(layout: Layout, rows: int, serving_memory: int | None) -> int:
    base_bytes = PROCESS_BYTES + _THREAD_BYTES * get_thread_count() + _get_min_working_bytes(rows)
    return base_bytes + _get_centroid_bytes(layout, rows, serving_memory)


def choose_memory_limit(requested: int | None, min_bytes: int, workload: str) -> int:
    """Return `requested`, or by default the larger of `min_bytes` and half the system's memory.

    Raise InvalidInputError, naming `workload`, if `min_bytes` is not available.
    """
    if requested is None:
        if min_bytes - PROCESS_BYTES // 2 > get_memory_limit():  # PROCESS_BYTES is a worst case
            raise InvalidInputError(
                f"memory: {workload} need about {min_bytes:,} bytes, but this machine or "
                f"container has {get_memory_limit():,}; use more shards"
            )
        return max(get_memory_limit() // 2, min_bytes)
    if (limit := int(requested)) < min_bytes:
        raise InvalidInputError(
            f"memory: expected at least {min_bytes:,} bytes for {workload}, received {limit:,}"
        )
    return limit


def estimate_index_bytes(layout: Layout, rows: int, settings: BuildSettings) -> int:
    """Estimate the size of the data file, excluding payloads and string ids."""
    list_count = count_lists(layout, rows, False, settings.serving_memory)
    entry_bytes = count_copies(layout, settings.copies, list_count) * get_entry_bytes(layout)
    row_bytes = get_row_stride(layout) + _ID_BYTES + entry_bytes
    return rows * row_bytes + list_count * _PADDING_BYTES_PER_LIST


def estimate_peak_disk_bytes(layout: Layout, rows: int, settings: BuildSettings) -> int:
    """Estimate peak disk usage, given that temporary files are removed as the data file grows."""
    list_count = count_lists(layout, rows, False, settings.serving_memory)
    copies = count_copies(layout, settings.copies, list_count)
    spill_bytes = rows * (get_row_stride(layout) + copies * get_unpacked_entry_bytes(layout))
    output_bytes = max(estimate_index_bytes(layout, rows, settings), spill_bytes)
    row_bytes = get_spool_row_bytes(layout.spec)
    peak_bytes = max(2 * rows * row_bytes, output_bytes + min(rows, _MAX_PART_ROWS) * row_bytes)
    return peak_bytes + rows * (_CHECKPOINT_BYTES_PER_ROW + layout.width // 8)


def check_disk_space(staging_directory: Path, required_bytes: int) -> None:
    """Raise StorageError unless the free and already staged bytes cover `required_bytes`."""
    staged_bytes = sum(path.stat().st_size for path in staging_directory.rglob("*"))
    if required_bytes > (free_bytes := shutil.disk_usage(staging_directory).free + staged_bytes):
        raise StorageError(
            f"cannot build in {staging_directory.parent}: the disk is full, or would be; "
            f"the build needs about {required_bytes:,} bytes, and {free_bytes:,} are free"
        )

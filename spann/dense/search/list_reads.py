"""Read a query's next posting lists, nearest first, and scan those that hold a live row."""

from ...kernels.jit import inline, jitable, to_int64
from ...storage.batched_io import QUEUE_DEPTH, fetch_range
from ...storage.layout import Tables, get_list_bytes, verify_checksum
from ..centroids.ranking import NO_CLASS, ListGraph
from ..centroids.search import unpack_centroid
from ..centroids.traversal import (
    EXHAUSTED,
    find_next_centroid,
    prioritize_minority,
    set_priority,
    start_traversal,
)
from ..snapshot import Snapshot
from .candidates import clear_candidates, rank_candidates
from .scan import has_live_delta, has_live_entry, scan_list
from .selection import measure_exposure
from .workspace import IS_EXHAUSTED, READ, SCANNED, VISITED, SearchParams, Workspace


@inline
def start_search(snapshot: Snapshot, scratch: Workspace, params: SearchParams) -> None:
    """Reset `scratch` for the query in `scratch.point`, and find the nearest centroids."""
    for i in range(len(scratch.counters)):
        scratch.counters[i] = 0
    clear_candidates(scratch.candidates)
    graph = ListGraph(snapshot.centroids, snapshot.tables.list_spreads)
    start_traversal(graph, scratch.traversal, scratch.point, params.initial_lists)


@inline
def _get_version(tables: Tables, list_id: int) -> int:
    """Return a number that changes whenever the list is rewritten."""
    return tables.list_offsets[list_id] ^ to_int64(tables.rewrites[list_id]) << 41


@jitable
def _queue_lists(snapshot: Snapshot, scratch: Workspace, params: SearchParams, count: int) -> int:
    """Queue reads for up to `count` lists that may hold a live row, and return how many."""
    tables, reader, counters = snapshot.tables, scratch.reader, scratch.counters
    graph = ListGraph(snapshot.centroids, tables.list_spreads)
    queued, depth, empty_lists = 0, counters[VISITED] + count, params.empty_lists
    while queued < min(count, QUEUE_DEPTH) and counters[VISITED] < params.max_visited:
        counters[VISITED] += 1
        depth = max(depth, counters[VISITED])
        packed = find_next_centroid(graph, scratch.traversal, depth)
        if packed == EXHAUSTED:
            counters[IS_EXHAUSTED] = 1
            break
        list_id = unpack_centroid(packed)
        is_cached = len(empty_lists) > 0 and empty_lists[list_id] == _get_version(tables, list_id)
        if not is_cached or has_live_delta(tables, list_id):
            scratch.queued_lists[queued] = packed
            reader.offsets[queued] = tables.list_offsets[list_id]
            reader.lengths[queued] = get_list_bytes(snapshot.layout, tables.list_counts[list_id])
            queued += 1
    return queued


@jitable
def read_lists(snapshot: Snapshot, scratch: Workspace, params: SearchParams, target: int) -> bool:
    """Scan lists until there are `target`, or no more. Return False past the limits of `params`."""
    tables, reader, counters = snapshot.tables, scratch.reader, scratch.counters
    while counters[SCANNED] < target and not counters[IS_EXHAUSTED]:
        if target > params.max_scanned or counters[VISITED] >= params.max_visited:
            return False
        queued = _queue_lists(snapshot, scratch, params, target - counters[SCANNED])
        counters[READ] += queued
        # Scan in request order, so that the result does not depend on I/O timing.
        for i in range(queued):
            packed, address = scratch.queued_lists[i], fetch_range(reader, i, queued)
            list_id = unpack_centroid(packed)
            if not has_live_entry(tables, list_id, address):
                verify_checksum(address, reader.lengths[i], list_id)
                if len(params.empty_lists):
                    params.empty_lists[list_id] = _get_version(tables, list_id)
                if not has_live_delta(tables, list_id):
                    continue
            scan_list(snapshot, scratch, params.margin, packed, address, counters[SCANNED])
            counters[SCANNED] += 1
    return True


@jitable
def read_minority_lists(snapshot: Snapshot, scratch: Workspace, params: SearchParams) -> bool:
    """Like `read_lists`, for those that `prioritize_minority` finds due, and rank again."""
    graph = ListGraph(snapshot.centroids, snapshot.tables.list_spreads)
    limit = measure_exposure(scratch.candidates, params.k)[0]
    count = prioritize_minority(graph, scratch.traversal, limit)
    if not count:
        return True
    is_read = read_lists(snapshot, scratch, params, scratch.counters[SCANNED] + count)
    set_priority(graph, scratch.traversal, to_int64(NO_CLASS))
    rank_candidates(scratch.candidates)
    return is_read

"""Calibrate a data file on its tuning queries or, without any, on its held-out rows."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..dense.search.calibration import SearcherFactory, calibrate_recall
from ..dense.search.searcher import ScratchPool, Searcher, open_direct_file
from ..dense.snapshot import make_snapshot
from ..kernels.bits import get_bits, list_set_bits
from ..storage.database import TUNING
from ..storage.rows import read_records
from ..storage.store import ReadTransaction, Store
from ..storage.version import CURVES, CalibrationCurve, IndexMetadata, Version

_MIN_HELD_OUT_ROWS = 300


class Calibration(NamedTuple):
    curves: list[CalibrationCurve]
    meta: IndexMetadata  # as it was when the measurement began
    list_count: int
    tuning_queries: np.ndarray | None  # new ones, to be stored


def read_tuning_queries(txn: ReadTransaction) -> np.ndarray | None:
    """Return the queries that `tune` stored, or None if there are none."""
    value, dim = txn.read_value(TUNING), txn.version.meta.layout.spec.dim
    return np.frombuffer(value, np.float32).reshape(-1, dim).copy() if value else None


def make_searcher_factory(
    store: Store,
    read_context: Callable[[], AbstractContextManager[None]] = nullcontext,
    max_mmap_bytes: int = 2**63,
) -> SearcherFactory:
    """Return a factory of searchers, each of whose transactions runs inside `read_context()`.

    A file larger than `max_mmap_bytes` is read with direct I/O.
    """
    with ReadTransaction(store) as txn:
        file = open_direct_file(txn, "auto", max_mmap_bytes)
    get_pool = lru_cache(1)(ScratchPool)  # a write may move the memory map

    @contextmanager
    def open_searcher() -> Iterator[tuple[Version, Searcher]]:
        with read_context(), ReadTransaction(store) as txn:
            pool = get_pool(file or txn.map_address)
            version = txn.version
            yield version, Searcher(make_snapshot(version), pool, version.meta.longest_list)

    return open_searcher


def measure_calibration(
    store: Store, open_searcher: SearcherFactory, tuning_queries: np.ndarray | None = None
) -> Calibration:
    """Measure the calibration curves, on `tuning_queries` if given. Nothing is stored."""
    queries, rows = tuning_queries, None
    with open_searcher() as (_, searcher), ReadTransaction(store) as txn:
        meta, list_count = txn.version.meta, txn.version.list_count
        if queries is None:
            queries, rows = read_calibration_queries(txn, searcher.is_direct)
    curves = calibrate_recall(open_searcher, queries, rows)
    return Calibration(curves, meta, list_count, tuning_queries)


def read_calibration_queries(
    txn: ReadTransaction, drop_pages: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the calibration queries and, if they are rows of the index, their row numbers."""
    if (tuning_queries := read_tuning_queries(txn)) is not None:
        return tuning_queries, None
    rows = get_held_out_rows(txn)
    batches = (np.sort(rows)[part] for part in txn.iterate_random_reads(len(rows), drop_pages))
    bodies = np.concatenate([read_records(txn, batch, documents=False).bodies for batch in batches])
    return txn.version.meta.layout.spec.unpack(bodies[rows.argsort().argsort()]), rows


def get_held_out_rows(txn: ReadTransaction) -> np.ndarray:
    """Return, in random order, the live rows that were held out of clustering."""
    meta, rng = txn.version.meta, np.random.default_rng(0)
    live, rows = txn.version.arrays["live"], txn.version.arrays["reservoir"]
    rows = rows[get_bits(live, rows)]
    min_count = min(_MIN_HELD_OUT_ROWS, meta.count // 10)
    if len(rows) < min_count:  # after many deletes, fall back on any live rows
        rows = np.union1d(rows, rng.choice(list_set_bits(live, 0, meta.row_count), min_count))
    return rng.permutation(rows)


def store_calibration(store: Store, calibration: Calibration) -> None:
    """Commit the curves, and the counters that decide when the next calibration is due."""
    curves, meta, list_count, tuning_queries = calibration
    with store.begin_write() as txn:
        txn.put_array("calibration", np.frombuffer(CURVES.dump_json(curves), np.uint8))
        txn.update_meta(
            calibrated_changes=meta.changes,
            calibrated_count=meta.count,
            calibrated_lists=list_count,
        )
        if tuning_queries is not None:
            txn.write_value(TUNING, tuning_queries.astype(np.float32).tobytes())

"""Describe an index. This imports little, so that `spann info` is quick."""

from pathlib import Path

import numpy as np

from ..config import RECIPE_KEY
from ..filters.paths import get_column_key
from ..kernels.distances import DTYPES, METRICS
from ..results import Stats
from ..storage.directory import IndexDirectory
from ..storage.layout import FREE_LIST
from ..storage.manifest import read_manifest
from ..storage.store import ReadTransaction


def read_quick_stats(path: Path) -> Stats | None:
    """Return None where records have to be counted: across shards, or among passages."""
    if read_manifest(path).is_sharded:
        return None
    with IndexDirectory(path).begin_read() as txn:
        return None if RECIPE_KEY in txn.version.meta.metadata else compute_stats(txn, None)


def compute_stats(txn: ReadTransaction, maintenance_error: str | None) -> Stats:
    meta, tables = txn.version.meta, txn.version.tables
    spec, entry_count = meta.layout.spec, txn.version.entry_count
    lengths = tables.list_counts[tables.list_offsets != FREE_LIST]
    return Stats.parse(
        count=meta.count,
        dim=spec.dim,
        dtype=DTYPES[spec.element],
        metric=METRICS[spec.metric],
        lists=len(lengths),
        list_lengths=np.histogram(lengths, 20, (0, lengths.max(initial=1)))[0].tolist(),
        copies=round(entry_count / max(meta.count, 1), 2),
        longest_list=int(tables.list_counts.max(initial=0)),
        code_bits=meta.layout.bits,
        memory_bytes=sum(array.nbytes for array in txn.version.arrays.values()),
        disk_bytes=txn.store.database.get_used_bytes(),
        unfolded_entries=meta.unfolded_entries,
        payload_indexes=sorted(set(map(get_column_key, meta.indexed_columns))),
        shard_rows=[meta.count],
        upkeep_error=maintenance_error,
        read_error=txn.store.read_error,
    )

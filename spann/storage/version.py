"""One committed version of an index: its metadata, and the arrays that stay in RAM.

Field names and array names are stored on disk, so they change only with a migration. The arrays,
which docs/file-format.md specifies in full, are:

    centre           the center of the routing space
    shuffles, signs  the permutations and sign flips of its random rotation
    heads            the centroid of each posting list
    links            the adjacency lists of the centroid graph
    entries          the entry points of a graph search
    eras             each list's epoch, which counts the reuses of its id
    list_offsets     each list's file offset, or FREE_LIST
    list_counts      each list's stored entry count
    unused_lists     a stack of the list ids that are not in use
    list_spreads     each list's typical squared distance from its centroid to its rows
    rewrites         each list's write count, modulo 256
    deltas           the entries that are not yet flushed to their lists
    newest           1 + the index in `deltas` of each list's last delta, or 0
    block_offsets    each row block's file offset
    document_*       the locations of documents, as in `DocumentTables`
    stored           a bitset of the rows that their block still holds
    live             a bitset of the rows that are not deleted
    copied           only in a shard: a bitset of the rows whose primary shard is another
    outlier_rows     the written rows that are too long for the routing space, under dot product
    reservoir        the rows held out of clustering, to serve as calibration queries
    calibration      the calibration curves, as JSON
    page_checksums   the log of the checksums of LMDB's tree pages
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from pydantic import JsonValue, TypeAdapter

from ..config import Settings
from .layout import PRIMARY_LIST_BITS, Layout, Tables
from .page_table import PageTable


class OperatingPoint(Settings):
    """One strictness of the search's self-check, and the recall that calibration measured."""

    nominal_recall: float
    """The recall that this strictness gives on typical data. It sets the search parameters."""
    lists: float
    """The number of posting lists that a query reads in its first round."""
    recall: float
    """The recall of the worst kind of calibration query."""


class CalibrationCurve(Settings):
    k: int
    points: list[OperatingPoint]
    """The operating points, in order of increasing nominal recall."""


class ColumnState(Settings):
    """The stored levels of one payload index, and the progress of its build."""

    level_sizes: list[int] = []  # noqa: RUF012
    """The entry count of each level."""
    level_cursors: list[str] = []  # noqa: RUF012
    """In hex, the upper bound of the block that each level last passed on to the next."""
    next_row: int | None = 0
    """The first row that is not indexed yet, or None once filters can use the index."""
    next_level: int | None = 0
    """The level that the build moves to the next one after that, or None once it has ended."""


COPIED = "copied"

MAX_LISTS, MAX_ROW_NUMBERS = 1 << PRIMARY_LIST_BITS, (1 << 32) - 1  # filters use 32-bit rows

CURVES = TypeAdapter(list[CalibrationCurve])
_parse_curves = lru_cache(16)(CURVES.validate_json)


class IndexMetadata(Settings):
    """The settings and counters of the points and one vector field, which fields.py stores."""

    layout: Layout
    """The vector format, the code format and the number of rows per block."""
    longest: float
    """The maximum vector norm at build time, to which the dot metric pads every row."""
    scale: float
    """The scale factor of the routing space."""
    serving_memory: int | None
    """The RAM budget for serving in bytes, or None for no limit."""
    copies: int | None
    """The maximum number of posting lists per row, or None for the default."""
    count: int = 0
    """The number of live rows."""
    row_count: int = 0
    """The number of row numbers allocated, including deleted ones."""
    listed_rows: int = 0
    """The first row that is in no posting list yet. Every query scans the rows from it on."""
    linked_rows: int = 0
    """The first row that has never had a neighbor list."""
    linked_changes: int = 0
    """The value of `changes` when the neighbor lists were last rewritten."""
    relink_next: int = 0
    """The next row of an unfinished rewrite of the neighbor lists, or 0."""
    has_documents: bool = False
    """Whether any row has had a document: a payload or a string id."""
    indexed_columns: tuple[str, ...] = ()
    """The column names of the payload indexes."""
    column_states: dict[str, ColumnState] = {}  # noqa: RUF012
    """By column name. One that is absent has the default state."""
    metadata: dict[str, JsonValue] = {}  # noqa: RUF012
    """The application's metadata, and the encoder and shard settings."""
    changes: int = 0
    """The cumulative number of rows added or deleted."""
    calibrated_changes: int = 0
    """The value of `changes` at the last calibration."""
    calibrated_count: int = 0
    """The value of `count` at the last calibration."""
    calibrated_lists: int = 0
    """The number of posting lists at the last calibration."""
    unfolded_entries: int = 0
    """The number of delta entries that are not yet flushed to their lists."""
    longest_chain: int = 0
    """The most deltas that one list has."""
    stored_entries: int = 0
    """The sum of the array `list_counts`."""
    longest_list: int = 0
    """The most entries that a stored list has ever had."""
    unused_list_count: int = 0
    """The size of the stack in the array `unused_lists`."""
    journal_start: int = 1
    """The first transaction whose journal entry is still stored."""
    page_log_version: int = 0
    """The last transaction that replaced the array `page_checksums`, and did not append to it."""
    sweep_debt: float = 0.0
    """The garbage collection backlog: how many lists to scan for entries of deleted rows."""
    sweep_next: int = 0
    """The round-robin cursor of that scan: the next list id, modulo the number of lists."""
    shapes: dict[str, tuple[str, tuple[int, ...]]] = {}  # noqa: RUF012
    """The dtype and shape of each stored array, by name."""


def make_tables(meta: IndexMetadata, arrays: Mapping[str, np.ndarray]) -> Tables:
    values = {**vars(meta), **arrays}
    return Tables(*(values[name] for name in Tables._fields))


@dataclass(frozen=True, eq=False)
class Version:
    number: int  # the id of the LMDB transaction that committed it
    meta: IndexMetadata
    arrays: Mapping[str, np.ndarray]
    page_table: PageTable

    @cached_property
    def tables(self) -> Tables:
        return make_tables(self.meta, self.arrays)

    @property
    def list_count(self) -> int:
        return len(self.arrays["list_offsets"]) - self.meta.unused_list_count

    @property
    def entry_count(self) -> int:
        return self.meta.stored_entries + self.meta.unfolded_entries

    @property
    def list_growth(self) -> float:
        """The ratio of the list count to that at calibration. Splits can lag far behind writes."""
        return self.list_count / (self.meta.calibrated_lists or self.list_count or 1)

    @cached_property
    def curves(self) -> list[CalibrationCurve]:
        return _parse_curves(self.arrays["calibration"].tobytes() or b"[]")

"""What the public calls return."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from pydantic import Field

from .config import Metric, Settings

Id = int | str | UUID
Payload = dict[str, Any]
Filter = dict[str, Any]


class Cost(NamedTuple):
    """What one query read."""

    postings: int
    """Posting lists read. It is 0 when rows were scored directly."""
    bytes_read: int
    reads: int
    """Read requests to the disk or the memory map, for lists, rows and payloads."""
    shards: int = 1


def sum_costs(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


@dataclass(slots=True)
class Hits:
    """One query's neighbors, nearest first."""

    ids: list[Id]
    scores: list[float]
    """Distance (not squared), cosine similarity or dot product, from the stored vectors."""
    payloads: list[Payload | None]
    cost: Cost = field(compare=False)
    missing_shards: tuple[int, ...] = ()
    """The shards that gave no answer. There are none unless the search was `partial`."""
    vectors: list[np.ndarray] | None = field(default=None, compare=False, repr=False)
    """Each hit's stored vector, if the query asked for them."""
    group_keys: list[Any] | None = field(default=None, repr=False)
    """Each hit's group, in a grouped query. The hits of one group are adjacent."""

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, positions: Sequence[int]) -> Hits:
        """Return the hits at `positions`, in that order."""
        columns: Any = self.ids, self.scores, self.payloads, self.vectors, self.group_keys
        ids, scores, payloads, vectors, keys = [c and [c[i] for i in positions] for c in columns]
        return Hits(ids, scores, payloads, self.cost, self.missing_shards, vectors, keys)


class Row(NamedTuple):
    """One stored point."""

    id: Id
    vector: np.ndarray
    payload: Payload | None


def make_rows(ids: Iterable[Id], vectors: np.ndarray, payloads: Iterable[Any]) -> list[Row]:
    # Row's own constructor is Python, and would take most of an export's time.
    return list(map(partial(tuple.__new__, Row), zip(ids, vectors, payloads, strict=True)))


class Page(NamedTuple):
    """One page of a scroll."""

    rows: list[Row]
    next_offset: Id | None
    """The id that starts the next page, or None after the last."""


class RecallAudit(Settings):
    """The latest comparison of live queries with exact search, for one recall target."""

    target: float = Field(gt=0, lt=1)
    recall: float
    """The mean recall that the audited queries got."""
    queries: int
    setting: float = Field(gt=0, le=1)
    """The recall that is asked of the engine since. Above `target`, it is a correction."""


class Stats(Settings):
    """The size and state of an index."""

    count: int
    dim: int
    dtype: str
    metric: Metric
    lists: int
    copies: float
    """Posting list entries per row, on average."""
    longest_list: int
    list_lengths: list[int]
    """A histogram of list lengths, in 20 equal bins up to `longest_list`."""
    code_bits: int
    """Bits per dimension in a list entry."""
    memory_bytes: int
    """RAM for the centroids and offset tables. Each searching thread adds a read buffer."""
    disk_bytes: int
    unfolded_entries: int
    """Entries of recent writes that are not flushed yet. They are durable and searchable."""
    payload_indexes: list[str]
    shard_rows: list[int]
    """The rows that each shard stores, including its copies of other shards' rows."""
    encoder: str | None = None
    passages: int | None = None
    """With an encoder, the number of rows that hold the `count` records."""
    upkeep_error: str | None = None
    """Why this handle's background maintenance last failed, until it succeeds again."""
    read_error: str | None = Field(None, exclude_if=lambda error: error is None)
    """The last corruption or I/O error that a read in this process met, until `verify` passes."""
    recall_audits: list[RecallAudit] = Field([], exclude_if=lambda audits: not audits)
    """The latest audit of each recall target that this handle's queries have often used."""

"""The requests that a router sends to a shard, and how the shard handles each.

A request's type parameter is the type of its response. A shard's metadata holds `owner`, the
router that may write to it, and `changes`, the number of rows that router has changed there.
`payload_changes` counts those of them that were payload updates, which need no recalibration.
"""

from dataclasses import dataclass
from types import get_original_bases
from typing import Any, ClassVar, NamedTuple, dataclass_transform, get_args

import numpy as np

from ..collection.backend import FilterState, ScanResult
from ..collection.operations import Operation, SetMetadata, SetPayloads
from ..config import SearchOptions
from ..errors import DamagedIndexError, IndexLockedError
from ..messages import FilterJson, HitsList, IdList, Matrix, RowList
from ..results import Hits, Id, Row, Stats
from ..shard.backend import LocalBackend
from ..shard.limits import count_free_rows
from ..shard.reader import LocalReader
from ..storage.ids import ABSENT, decode_id

REQUEST_TYPES: dict[str, type[ShardRequest]] = {}
"""By name, which is the last segment of the request's route."""


@dataclass_transform()
class ShardRequest[Response]:
    """A subclass overrides `read_snapshot` if one snapshot answers it, or else `run_on_shard`."""

    name: ClassVar[str]
    response_type: ClassVar[Any]
    is_write: ClassVar[bool]

    def __init_subclass__(cls, name: str, is_write: bool = False) -> None:
        super().__init_subclass__()
        cls.name, cls.is_write = name, is_write
        (cls.response_type,) = get_args(get_original_bases(cls)[0])
        REQUEST_TYPES[name] = dataclass(cls)

    def run_on_shard(self, shard: LocalBackend) -> Response:
        with shard.open_reader() as reader:
            return self.read_snapshot(reader)

    def read_snapshot(self, reader: LocalReader) -> Response:
        raise NotImplementedError


class SearchRequest(ShardRequest[HitsList], name="search"):
    queries: Matrix
    options: SearchOptions

    def read_snapshot(self, reader: LocalReader) -> list[Hits]:
        if len(self.queries) == 1:
            return [reader.search(self.queries[0], self.options)]
        return reader.search_batch(self.queries, self.options)


class ScanRequest(ShardRequest[ScanResult], name="scan"):
    queries: Matrix
    k: int
    filter: FilterJson | None
    start: int
    stop: int

    def read_snapshot(self, reader: LocalReader) -> ScanResult:
        return reader.scan_rows(self.queries, self.k, self.filter, self.start, self.stop)


class Counts(NamedTuple):
    primary_rows: int
    vector_changes: int


def _count_vector_changes(reader: LocalReader) -> int:
    metadata = reader.get_metadata()
    return metadata.get("changes", 0) - metadata.get("payload_changes", 0)


class CountRequest(ShardRequest[Counts], name="count"):
    filter: FilterJson | None = None

    def read_snapshot(self, reader: LocalReader) -> Counts:
        return Counts(reader.count_primary(self.filter), _count_vector_changes(reader))


class FilterStateRequest(ShardRequest[FilterState], name="filter-state"):
    def read_snapshot(self, reader: LocalReader) -> FilterState:
        return reader.get_filter_state()


class ListIdsRequest(ShardRequest[IdList], name="ids"):
    """The first `limit` matching ids from `offset`, or else those of all matching primary rows."""

    filter: FilterJson | None
    limit: int | None = None
    offset: int | str | None = None

    def read_snapshot(self, reader: LocalReader) -> list[Id]:
        if self.limit:
            pairs = reader.scan_keys(self.filter, self.limit, self.offset)
            return [decode_id(key) for key, _ in pairs]
        return [id_ for batch in reader.export_records(self.filter) for id_ in batch.unpack_ids()]


class RetrieveRequest(ShardRequest[RowList], name="retrieve"):
    ids: IdList

    def read_snapshot(self, reader: LocalReader) -> list[Row]:
        return reader.retrieve_primary(self.ids)


class PayloadsRequest(ShardRequest[SetPayloads], name="payloads"):
    """Those of `ids` that have a primary row here, and their payloads."""

    ids: IdList

    def read_snapshot(self, reader: LocalReader) -> SetPayloads:
        return SetPayloads(*reader.retrieve_primary_payloads(self.ids))


class SampleRequest(ShardRequest[RowList], name="sample"):
    """Primary rows that took no part in the shard's clustering, without their payloads."""

    count: int

    def read_snapshot(self, reader: LocalReader) -> list[Row]:
        return [row._replace(payload=None) for row in reader.sample_rows(self.count)]


class NeighborsRequest(ShardRequest[Matrix], name="neighbors"):
    """Search exactly, without `hidden_ids`. Return a row of distance keys and one of id hashes."""

    queries: Matrix
    hidden_ids: IdList
    k: int

    def read_snapshot(self, reader: LocalReader) -> np.ndarray:
        reader.hide_ids(self.hidden_ids)
        queries = self.queries.astype(np.float64)
        keys, id_hashes, _ = reader.executor.searcher.search(queries, self.k, None).best
        return np.stack([keys.ravel().view(np.int64), id_hashes.ravel()])


class StatsRequest(ShardRequest[Stats], name="stats"):
    def run_on_shard(self, shard: LocalBackend) -> Stats:
        count = CountRequest().run_on_shard(shard).primary_rows
        return shard.get_stats().model_copy(update={"count": count})


class VerifyRequest(ShardRequest[None], name="verify"):
    def run_on_shard(self, shard: LocalBackend) -> None:
        shard.verify()


class Location(NamedTuple):
    positions: list[int]
    changes: int
    free_rows: int
    vector_changes: int


class LocateRequest(ShardRequest[Location], name="locate", is_write=True):
    """Accept `owner` as the shard's router, and return the positions of the `ids` that are here."""

    ids: IdList
    owner: str
    """A generation's name, a slash and a token."""
    is_claimed: bool

    def run_on_shard(self, shard: LocalBackend) -> Location:
        shard.get_writer()
        if self.is_claimed:
            check_owner(shard, self.owner)
        elif shard.get_metadata().get("owner") != self.owner:
            shard.apply_operation(SetMetadata({}), self._claim)
        return super().run_on_shard(shard)

    def _claim(self, metadata: dict[str, Any]) -> dict[str, Any]:
        owner = str(metadata.get("owner"))
        if owner != self.owner and owner.partition("/")[0] == self.owner.partition("/")[0]:
            raise IndexLockedError(f"another router, {owner}, is these shards' one writer")
        return {"owner": self.owner}

    def read_snapshot(self, reader: LocalReader) -> Location:
        positions = np.flatnonzero(reader.find_rows(self.ids) != ABSENT).tolist()
        free_rows = count_free_rows(reader.executor.version)
        changes = reader.get_metadata().get("changes", 0)
        return Location(positions, changes, free_rows, _count_vector_changes(reader))


class ApplyRequest(ShardRequest[int], name="apply", is_write=True):
    operation: Operation
    changes: tuple[int, int] | None = None
    """The shard's `changes` before and after this write.

    A delayed request finds another value and is refused, so it cannot undo a later write.
    """

    def run_on_shard(self, shard: LocalBackend) -> int:
        def advance_changes(metadata: dict[str, Any]) -> dict[str, Any]:
            if self.changes and (actual := metadata.get("changes", 0)) != self.changes[0]:
                raise IndexLockedError(
                    f"{shard.path} has changed since this write was planned: "
                    f"expected {self.changes[0]:,} changes, found {actual:,}"
                )
            updates = {"changes": self.changes[1]} if self.changes else {}
            if self.changes and isinstance(self.operation, SetPayloads):
                count = self.changes[1] - self.changes[0]
                updates["payload_changes"] = metadata.get("payload_changes", 0) + count
            return updates

        return shard.apply_operation(self.operation, advance_changes)


class SettleRequest(ShardRequest[None], name="settle", is_write=True):
    is_closing: bool

    def run_on_shard(self, shard: LocalBackend) -> None:
        shard.get_writer().settle(self.is_closing)


class OptimizeRequest(ShardRequest[None], name="optimize", is_write=True):
    def run_on_shard(self, shard: LocalBackend) -> None:
        shard.get_writer().optimize()


class TuneRequest(ShardRequest[None], name="tune", is_write=True):
    queries: Matrix

    def run_on_shard(self, shard: LocalBackend) -> None:
        shard.tune(shard.encode(self.queries).read_all("float64"))


def check_owner(shard: LocalBackend, owner: str) -> None:
    if shard.get_metadata().get("owner") != owner:
        raise DamagedIndexError(
            f"{shard.path} is out of date: the writes of {owner} went to a copy of it elsewhere"
        )

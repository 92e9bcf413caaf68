"""Search and read a sharded index, by requests to its shards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..collection.backend import CollectionReader, FilterState, ScanResult
from ..collection.schema import CollectionSchema
from ..config import SearchOptions
from ..dense.search.calibration import MAX_CALIBRATION_QUERIES
from ..errors import UnsupportedError
from ..ingest.queries import check_query
from ..parallel import make_slices
from ..results import Filter, Hits, Id, Page, Row
from ..shard.reader import LocalReader
from ..storage.ids import align_rows, decode_id, encode_id
from .calibration import load_tuning_queries, sample_queries
from .fanout import Fanout, FanoutPlan
from .generation import Generation, RouterState
from .messages import (
    CountRequest,
    FilterStateRequest,
    ListIdsRequest,
    RetrieveRequest,
    ScanRequest,
    ShardRequest,
)
from .transport import ShardTransport, SnapshotTransport


class ClusterView(NamedTuple):
    """One state of one generation, and what is derived from it."""

    generation: Generation
    transport: ShardTransport
    state: RouterState
    schema: CollectionSchema
    get_plan: Callable[[int, float], FanoutPlan]

    def broadcast[Response](self, request: ShardRequest[Response]) -> list[Response]:
        return self.transport.broadcast(request, self.generation.shard_numbers)


class ShardedReader(CollectionReader):
    def __init__(
        self,
        view: ClusterView,
        block_writes: Callable[[], AbstractContextManager[None]] = nullcontext,
        resources: ExitStack | None = None,
    ) -> None:
        """Reads other than searches run within `block_writes`, unless the caller excludes writes.

        `resources` are the locks or transactions of a snapshot, which end with the reader.
        """
        self._view, self._block_writes, self._resources = view, block_writes, resources
        self.schema = view.schema

    def __exit__(self, *exception: Any) -> None:
        if self._resources:
            self._resources.__exit__(*exception)

    def _make_fanout(self, options: SearchOptions) -> Fanout:
        view = self._view
        return Fanout(view.generation.routing, view.transport, view.get_plan, options)

    def search(self, query: Any, options: SearchOptions) -> Hits:
        return self._make_fanout(options).search(check_query(query, self.dim))[0]

    def search_batch(self, queries: Any, options: SearchOptions) -> list[Hits]:
        fanout, results = self._make_fanout(options), []
        for batch in self.encode(queries).read_chunks():
            for part in make_slices(len(batch), self._view.generation.routing.batch_size):
                results += fanout.search(np.array(batch[part], np.float64, order="C"))
        return results

    def scan_rows(
        self, queries: np.ndarray, k: int, filter_: Filter | None, start: int, stop: int
    ) -> ScanResult:
        """One shard scans at a time, so that few queries wait behind the scan."""
        request = ScanRequest(queries, k, filter_, start, stop)
        keys, is_last = np.zeros((len(queries), 0)), True
        for number in self._view.generation.shard_numbers:
            part = self._view.transport.send({number: request})[number]
            keys, is_last = np.sort(np.hstack([keys, part.keys]))[:, :k], is_last and part.is_last
        return ScanResult(keys, is_last)

    def _retrieve(self, ids: list[Id]) -> list[Row | None]:
        return align_rows(chain(*self._view.broadcast(RetrieveRequest(ids))), ids)

    def retrieve(self, ids: list[Id]) -> list[Row | None]:
        with self._block_writes():
            return self._retrieve(ids)

    def count(self, filter_: Filter | None) -> int:
        with self._block_writes():
            return sum(rows for rows, _ in self._view.broadcast(CountRequest(filter_)))

    def scroll(self, filter_: Filter | None, limit: int, offset: Id | None) -> Page:
        start = offset if isinstance(offset, int | None) else str(offset)
        with self._block_writes():
            responses = self._view.broadcast(ListIdsRequest(filter_, limit + 1, start))
            keys = sorted({encode_id(id_) for ids in responses for id_ in ids})[: limit + 1]
            rows = self._retrieve(ids := list(map(decode_id, keys)))
        # A read-only router can see another router's delete in progress, so a row may be absent.
        next_offset = (last.id if (last := rows[-1]) else ids[-1]) if len(ids) > limit else None
        return Page(list(filter(None, rows[:limit])), next_offset)

    def get_filter_state(self) -> FilterState:
        states = self._view.broadcast(FilterStateRequest())
        version_ids = self._view.generation.name, *(state.version_id for state in states)
        return FilterState(" ".join(version_ids), states[0].indexed_columns)

    def get_shard_readers(self) -> list[LocalReader]:
        """Return each shard's reader. This needs a snapshot of shards in this process."""
        if not isinstance(transport := self._view.transport, SnapshotTransport):
            raise UnsupportedError("this needs the shards' own files, which a router does not have")
        return transport.readers

    def get_version_id(self) -> object:
        return [reader.get_version_id() for reader in self.get_shard_readers()]

    def export(self, filter_: Filter | None) -> Iterator[Row]:
        return (row for reader in self.get_shard_readers() for row in reader.export(filter_))

    def sample_rows(self) -> list[Row]:
        _, ids = sample_queries(*self._view[:2], MAX_CALIBRATION_QUERIES, use_tuning_queries=False)
        return list(filter(None, self.retrieve(ids)))

    def get_tuning_queries(self) -> np.ndarray | None:
        return load_tuning_queries(self._view.generation.directory, self.dim)

    def get_metadata(self) -> dict[str, Any]:
        return self._view.state.metadata

"""A collection of many shards, which may be in this process or behind servers."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import assert_never

import numpy as np

from ..collection import operations as ops
from ..collection.backend import CollectionBackend
from ..collection.schema import load_schema
from ..config import OpenSettings
from ..errors import DamagedIndexError, IndexClosedError, SpannError, UnsupportedError
from ..parallel import open_progress_bar, show_progress
from ..query.recall import measure_recall
from ..results import Id, Stats
from ..storage.directory import RELOAD_INTERVAL_SECONDS
from ..storage.ids import encode_id
from ..storage.locks import LazyWriter, WriterLock
from ..storage.manifest import read_current_manifest, read_manifest
from . import maintenance, messages
from .calibration import sample_queries
from .fanout import plan_fanout
from .generation import PENDING, Generation
from .reader import ClusterView, ShardedReader
from .transport import LocalTransport, ShardTransport, SnapshotTransport
from .writer import ShardedWriter, block_writes

_REFRESH_SECONDS = 10 * RELOAD_INTERVAL_SECONDS
_MAX_CACHED_PLANS = 16


class ShardedBackend(CollectionBackend):
    path: Path

    def __init__(
        self, settings: OpenSettings, connect: Callable[[Generation], ShardTransport] | None = None
    ) -> None:
        """A router gives `connect`. Otherwise the shards are opened in this process."""
        self.path, self._is_router = settings.path.absolute(), connect is not None
        self._connect = connect or partial(LocalTransport, io=settings.io)
        self._writer = LazyWriter[ShardedWriter](self.path, bool(settings.writable))
        self._view: ClusterView | None = self._open_latest()
        self._next_view: ClusterView | None = None
        self._refresh_time, self._last_refresh_error = 0.0, ""
        self.finish_pending_write()

    def _open_latest(self, *open_views: ClusterView | None) -> ClusterView:
        manifest = read_current_manifest(self.path)
        if not manifest.is_sharded:
            if self._is_router:
                raise DamagedIndexError(f"the new version of {self.path} was built without shards")
            raise IndexClosedError(f"{self.path} is no longer sharded; open it again")
        for view in filter(None, open_views):
            if view.generation.name == manifest.data_file:
                return view
        try:
            generation = Generation(self.path / manifest.data_file)
        except DamagedIndexError:
            if read_manifest(self.path) == manifest:
                raise
            return self._open_latest(*open_views)
        return _make_view(generation, self._connect(generation))

    def _get_view(self, require_latest: bool = False) -> ClusterView:
        """A new generation replaces the current one once all of its shards can answer."""
        if (view := self._view) is None:
            raise IndexClosedError(f"the index at {self.path} is closed")
        if (now := time.monotonic()) > self._refresh_time or require_latest:
            self._refresh_time = now + _REFRESH_SECONDS
            try:
                view.generation.reload_state()
                latest = self._next_view = self._open_latest(view, self._next_view)
                if latest is not view and (require_latest or latest.transport.is_ready()):
                    view = self._view = latest
            except (OSError, DamagedIndexError) as error:
                if require_latest:
                    raise
                if self._last_refresh_error != str(error):
                    logging.getLogger("spann").warning("%s; the open version still serves", error)
                self._last_refresh_error = str(error)
        if view.state is not view.generation.state:
            stale, view = view, _make_view(view.generation, view.transport)
            if self._view is stale:
                self._view = view
        return view

    def _block_writes(self, view: ClusterView) -> AbstractContextManager[None]:
        return block_writes(view.generation, view.transport, self._writer.current is not None)

    def is_ready(self) -> bool:
        return self._get_view().transport.is_ready()

    def finish_pending_write(self) -> None:
        """Finish a write that was interrupted, if the shards allow that now."""
        if ((view := self._get_view()).generation.directory / PENDING).exists():
            with suppress(SpannError), self._block_writes(view):
                pass

    def open_reader(self, snapshot: bool = False) -> ShardedReader:
        view = self._get_view()
        if not snapshot:
            return ShardedReader(view, partial(self._block_writes, view))
        with ExitStack() as resources:
            if isinstance(transport := view.transport, LocalTransport):
                with self._block_writes(view):
                    shards = map(transport.get_shard, view.generation.shard_numbers)
                    readers = [resources.enter_context(shard.open_reader()) for shard in shards]
                snapshots = SnapshotTransport(view.generation.directory, readers)
                view = view._replace(transport=snapshots)
            else:
                resources.enter_context(self._block_writes(view))
            return ShardedReader(view, resources=resources.pop_all())

    def get_writer(self) -> ShardedWriter:
        return self._writer.acquire(self._create_writer)

    def _create_writer(self) -> ShardedWriter:
        self._get_view().transport.check_writable()  # first, since the lock excludes new versions
        return ShardedWriter(WriterLock(self.path), *self._get_view(require_latest=True)[:2])

    def apply_operation(self, operation: ops.Operation) -> int:
        writer = self.get_writer()
        if isinstance(operation, ops.CreatePayloadIndex | ops.DropPayloadIndex):
            writer.claim_shards()
            self._get_view().broadcast(messages.ApplyRequest(operation))
            return 0
        with writer.lock_writes():
            view = self._get_view()
            match operation:
                case ops.Upsert():
                    writer.commit_write(_normalize_upsert(view, operation))
                case ops.Delete(selector):
                    ids = _select_ids(view, selector)
                    delete = ops.Upsert([], np.zeros((0, 0)), deleted_ids=ids)
                    return writer.commit_write(delete) if ids else 0
                case ops.UpdatePayload() | ops.SetPayloads():
                    update = _plan_payload_update(view, operation)
                    return writer.commit_write(update.normalize()) if update.ids else 0
                case ops.SetMetadata(values):
                    view.generation.update_state(metadata=view.state.metadata | values)
                case _:
                    assert_never(operation)
        return 0

    def stop_writing(self) -> None:
        self._writer.stop()

    def measure_recall(
        self, k: int, targets: Sequence[float], query_count: int
    ) -> list[dict[str, float]]:
        queries, ids = sample_queries(*self._get_view()[:2], query_count)
        with self.open_reader() as reader:
            return measure_recall(reader, queries, ids, k, targets)

    def verify(self) -> None:
        generation, transport, *_ = self._get_view()
        maintenance.verify_router_files(generation.directory)
        numbers = generation.shard_numbers
        with open_progress_bar("shards", len(numbers)) as bar, show_progress(False):
            for number in numbers:
                transport.send({number: messages.VerifyRequest()})
                bar.update()
        if not self._is_router:
            with self.open_reader(snapshot=True) as reader:
                maintenance.verify_copies(self.path, reader.get_shard_readers())

    def backup(self, path: Path, overwrite: bool) -> None:
        if not isinstance(transport := (view := self._get_view()).transport, LocalTransport):
            raise UnsupportedError("a backup needs the shards' own files, which a router lacks")
        with self._block_writes(view):
            maintenance.backup_shards(view.generation, transport, path, overwrite)

    def get_stats(self) -> Stats:
        view, writer = self._get_view(), self._writer.current
        with self._block_writes(view):
            shard_stats = view.broadcast(messages.StatsRequest())
        return maintenance.merge_stats(shard_stats, writer.maintenance_error if writer else None)

    def close(self, settle: bool) -> None:
        self._view = self._next_view = None
        self._writer.close(settle)


def _make_view(generation: Generation, transport: ShardTransport) -> ClusterView:
    state = generation.state
    get_plan = lru_cache(_MAX_CACHED_PLANS)(partial(plan_fanout, state))
    schema = load_schema(generation.routing.spec, state.metadata)
    return ClusterView(generation, transport, state, schema, get_plan)


def _select_ids(view: ClusterView, selector: ops.Selector) -> list[Id]:
    """Return distinct ids. The caller excludes other writes."""
    if selector.ids is not None:
        return list({encode_id(id_): id_ for id_ in selector.ids}.values())
    ops.check_match_count(ShardedReader(view).count(selector.filter))
    return [id_ for ids in view.broadcast(messages.ListIdsRequest(selector.filter)) for id_ in ids]


def _plan_payload_update(
    view: ClusterView, update: ops.UpdatePayload | ops.SetPayloads
) -> ops.SetPayloads:
    """Return the new payloads, which can be validated in advance and applied more than once."""
    if isinstance(update, ops.SetPayloads):
        return update
    responses = view.broadcast(messages.PayloadsRequest(_select_ids(view, update.selector)))
    payloads = [update.edit_payload(old) for response in responses for old in response.payloads]
    return ops.SetPayloads([id_ for response in responses for id_ in response.ids], payloads)


def _normalize_upsert(view: ClusterView, upsert: ops.Upsert) -> ops.Upsert:
    """Validate as a shard would, and drop repeated ids, whose rows may go to different shards."""
    spec = view.generation.routing.spec
    records = upsert.pack(spec).deduplicate()
    ids, payloads = records.unpack_ids_and_payloads()
    return ops.Upsert(ids, spec.unpack(records.bodies), payloads, upsert.deleted_ids)

"""The one writer of a sharded index.

A write is recorded in the `pending` file before any shard sees it. Its rows are then stored in
their shards, and only after that deleted from all others. Repeating it changes nothing, so
whoever finds a `pending` file finishes that write.
"""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ..collection.operations import Delete, Selector, SetPayloads, Upsert
from ..errors import SpannError, UnavailableError
from ..kernels.distances import DOT
from ..results import Id
from ..shard.limits import check_free_rows
from ..storage.errors import translate_write_errors
from ..storage.locks import DirectoryLock, WriterLock
from ..system import lower_thread_priority
from ..wire import pack_frame, tag_id, unpack_frame, untag_id
from . import messages
from .calibration import calibrate_router, save_tuning_queries, split_queries
from .generation import PENDING, ROUTING, Generation, read_checksummed, write_checksummed
from .transport import ShardTransport

_CHANGE_FRACTION_TO_CALIBRATE, _MIN_CALIBRATED_ROWS = 0.25, 2048
_MAX_NORM_GROWTH = 1.02

Write = Upsert | SetPayloads

_log = logging.getLogger("spann")


def _lock_generation(generation: Generation, shared: bool = False) -> DirectoryLock:
    """Waiters hold a second lock, so that overlapping readers cannot starve a write."""
    with DirectoryLock(generation.directory / ROUTING, shared, wait=True):
        return DirectoryLock(generation.directory, shared, wait=True)


def _locate_ids(
    generation: Generation, transport: ShardTransport, ids: list[Id]
) -> list[messages.Location]:
    request = messages.LocateRequest(ids, generation.owner, generation.state.is_claimed)
    return transport.broadcast(request, generation.shard_numbers)


def _list_ids(write: Write) -> list[Id]:
    return write.ids + write.deleted_ids if isinstance(write, Upsert) else write.ids


def _save_pending(generation: Generation, write: Write) -> None:
    """The file is a frame. In that of an upsert, the ids after the last vector are to delete."""
    header = {"kind": write.kind, "ids": list(map(tag_id, _list_ids(write)))}
    vectors = write.vectors if isinstance(write, Upsert) else np.zeros((0, 0))
    frame = pack_frame(header | ({"payloads": write.payloads} if write.ids else {}), vectors)
    write_checksummed(generation.directory / PENDING, frame)


def _finish_pending(generation: Generation, transport: ShardTransport) -> None:
    if frame := read_checksummed(generation.directory / PENDING):
        header, vectors = unpack_frame(frame)
        ids = list(map(untag_id, header["ids"]))
        if header["kind"] == SetPayloads.kind:
            write: Write = SetPayloads(ids, header["payloads"])
        else:
            write = Upsert(
                ids[: len(vectors)], vectors, header.get("payloads"), ids[len(vectors) :]
            )
        generation.reload_state()
        try:
            _apply_write(generation, transport, write, _locate_ids(generation, transport, ids))
        except SpannError as error:
            message = f"an earlier write to index {generation.directory.parent.name!r}"
            raise UnavailableError(f"{message} cannot be finished yet: {error}") from error


def _apply_write(
    generation: Generation,
    transport: ShardTransport,
    write: Write,
    locations: list[messages.Location],
) -> None:
    if isinstance(write, Upsert):
        rounds = _plan_upsert(generation, write, locations)
    else:
        rounds = [_plan_payloads(write, locations)]
    for requests in rounds:
        transport.send(requests)
    (generation.directory / PENDING).unlink()


def _plan_payloads(
    write: SetPayloads, locations: list[messages.Location]
) -> dict[int, messages.ApplyRequest]:
    """Return a request for each shard that has any of the rows, which stay where they are."""
    return {
        number: messages.ApplyRequest(
            SetPayloads([write.ids[i] for i in positions], [write.payloads[i] for i in positions]),
            (changes, changes + len(positions)),
        )
        for number, (positions, changes, *_) in enumerate(locations)
        if positions
    }


def _plan_upsert(
    generation: Generation, write: Upsert, locations: list[messages.Location]
) -> list[dict[int, messages.ApplyRequest]]:
    """Return the requests that store the new rows, and then those that delete the old ones."""
    rows, shards, is_copy = generation.routing.assign_shards(write.vectors)
    ids, upserts, deletes = write.ids + write.deleted_ids, {}, {}
    for number, (old_rows, changes, *_) in enumerate(locations):
        if new_rows := rows[shards == number].tolist():
            points = [ids[i] for i in new_rows], write.vectors[new_rows]
            payloads = [write.payloads[i] for i in new_rows]
            upsert = Upsert(*points, payloads, is_copy=is_copy[shards == number].tolist())
            upserts[number] = messages.ApplyRequest(upsert, (changes, changes + len(new_rows)))
            changes += len(new_rows)
        if stale_ids := [ids[i] for i in set(old_rows).difference(new_rows)]:
            delete = Delete(Selector(stale_ids))
            deletes[number] = messages.ApplyRequest(delete, (changes, changes + len(stale_ids)))
    return [upserts, deletes]


@contextmanager
def block_writes(
    generation: Generation, transport: ShardTransport, is_writer: bool
) -> Iterator[None]:
    """Finish any pending write, and make others wait, for a read that must see each id once."""
    while True:
        try:
            lock = _lock_generation(generation, shared=True)
        except FileNotFoundError:  # a generation that was replaced has no more writes
            yield
            return
        with lock:
            if not (generation.directory / PENDING).exists():
                yield
                return
        with _lock_generation(generation):
            try:
                _finish_pending(generation, transport)
            finally:
                if not is_writer:
                    transport.stop_writing()


class ShardedWriter:
    def __init__(self, lock: WriterLock, generation: Generation, transport: ShardTransport) -> None:
        self._lock, self._generation, self._transport = lock, generation, transport
        self._calibration_mutex = threading.Lock()
        self._invalidation_count = 0
        self.maintenance_error: str | None = None

    @contextmanager
    def lock_writes(self) -> Iterator[None]:
        """Wait for other writes and consistent reads, and finish any pending write."""
        self._lock.check_held()
        with _lock_generation(self._generation):
            self._lock.check_held()
            self._generation.reload_state()
            _finish_pending(self._generation, self._transport)
            yield

    def _locate_as_owner(self, ids: list[Id]) -> list[messages.Location]:
        generation = self._generation
        self._transport.check_writable()
        if not generation.state.owner:
            generation.update_state(owner=secrets.token_hex(8))
        locations = _locate_ids(generation, self._transport, ids)
        if not generation.state.is_claimed:
            generation.update_state(is_claimed=True)
        return locations

    def claim_shards(self) -> None:
        """Become the shards' owner. This must precede any other change to them."""
        with self.lock_writes():
            self._locate_as_owner([])

    def commit_write(self, write: Write) -> int:
        """Apply a validated write of distinct ids within `lock_writes`. Return how many existed."""
        generation = self._generation
        # If a shard is down, this fails before anything is recorded.
        locations = self._locate_as_owner(_list_ids(write))
        if isinstance(write, Upsert):
            self._check_free_rows(write, locations)
            self._check_norms(write.vectors)
        _save_pending(generation, write)
        try:
            with translate_write_errors(generation.directory):
                _apply_write(generation, self._transport, write, locations)
        except SpannError as error:
            raise type(error)(f"{error}; the write is recorded, and will be finished") from error
        if self._needs_calibration(sum(location.vector_changes for location in locations)):
            threading.Thread(target=self._calibrate_in_background, daemon=True).start()
        return len({i for location in locations for i in location.positions})

    def _check_free_rows(self, write: Upsert, locations: list[messages.Location]) -> None:
        if len(write.ids) > min(location.free_rows for location in locations):
            rows, shards, _ = self._generation.routing.assign_shards(write.vectors)
            for number, (old_rows, _, free_rows, _) in enumerate(locations):
                new_rows = np.setdiff1d(rows[shards == number], old_rows)
                check_free_rows(f"shard {number}", len(new_rows), free_rows)

    def _check_norms(self, vectors: np.ndarray) -> None:
        """Discard the calibration if a row's norm exceeds the routing space's maximum.

        Under dot product, such a row can be a query's best hit whichever shard it is in.
        """
        routing = self._generation.routing
        if routing.spec.metric == DOT:
            max_norm = np.linalg.norm(vectors.astype(np.float64), axis=1).max(initial=0)
            if max_norm > _MAX_NORM_GROWTH * routing.partitions.space.max_norm:
                self._invalidation_count += 1
                if self._generation.state.curves:
                    self._generation.update_state(curves={})

    def _needs_calibration(self, changes: int) -> bool:
        state = self._generation.state
        limit = _CHANGE_FRACTION_TO_CALIBRATE * max(state.calibrated_count, _MIN_CALIBRATED_ROWS)
        return changes - state.calibrated_changes > limit and not self._calibration_mutex.locked()

    def _calibrate_in_background(self) -> None:
        lower_thread_priority()
        try:
            self._calibrate()
        except Exception as error:
            if self._lock.release.alive and threading.main_thread().is_alive():
                self.maintenance_error, path = str(error), self._generation.directory.parent
                _log.warning("calibration of %s failed; the next write retries: %r", path, error)

    def _calibrate(self) -> None:
        with self._calibration_mutex:
            invalidations = self._invalidation_count
            state = calibrate_router(self._generation, self._transport)
            with self.lock_writes():
                is_valid = invalidations == self._invalidation_count
                self._generation.update_state(**state | ({} if is_valid else {"curves": {}}))
        self.maintenance_error = None

    def tune(self, queries: np.ndarray) -> None:
        self.claim_shards()
        subsets = split_queries(self._generation.routing, queries)
        self._transport.send({n: messages.TuneRequest(subset) for n, subset in subsets.items()})
        save_tuning_queries(self._generation.directory, queries)
        self._calibrate()

    def settle(self, is_closing: bool = False) -> None:
        with self.lock_writes():  # which finishes a pending write
            pass
        with self._calibration_mutex:
            numbers = self._generation.shard_numbers
            self._transport.broadcast(messages.SettleRequest(is_closing), numbers)
            counts = self._transport.broadcast(messages.CountRequest(), numbers)
        if self._needs_calibration(sum(count.vector_changes for count in counts)):
            self._calibrate()

    def optimize(self) -> None:
        """Rebuild one shard at a time, so that the others keep their speed and free disk."""
        self.claim_shards()
        for number in self._generation.shard_numbers:
            self._transport.send({number: messages.OptimizeRequest()})
        self._calibrate()

    def close(self) -> None:
        if not self._lock.is_inherited:
            with suppress(FileNotFoundError), _lock_generation(self._generation):
                self._lock.release()
            self._lock.release()
            with self._calibration_mutex:
                self._transport.stop_writing()

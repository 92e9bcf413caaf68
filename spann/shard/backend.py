"""A collection in one data file, which is a whole index or one shard of a sharded one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, assert_never

import numpy as np

from ..collection import operations as ops
from ..collection.backend import CollectionBackend
from ..collection.schema import CollectionSchema, load_schema
from ..config import OpenSettings
from ..dense.search.executor import QueryExecutor
from ..errors import IndexClosedError, ReadOnlyError, SpannError
from ..filters.paths import get_column_name
from ..filters.payload_index import add_column, drop_key_columns
from ..query.recall import measure_recall
from ..results import Stats
from ..storage.directory import IndexDirectory, stage_index
from ..storage.errors import MapFullError
from ..storage.locks import LazyWriter
from ..storage.store import ReadTransaction, WriteTransaction
from ..storage.version import COPIED
from . import mutations, verify
from .reader import LocalReader
from .stats import compute_stats
from .writer import Writer

Precondition = Callable[[dict[str, Any]], dict[str, Any]]
"""Takes the metadata within a write's transaction. It raises, or returns the keys to set."""


class LocalBackend(CollectionBackend):
    path: Path

    def __init__(
        self, settings: OpenSettings, max_mapped_bytes: int = 2**63, is_shard: bool = False
    ) -> None:
        """Under `io="auto"`, a file larger than `max_mapped_bytes` is read with direct I/O."""
        self.path, self._io, self._is_shard = settings.path.absolute(), settings.io, is_shard
        self._max_mapped_bytes = max_mapped_bytes
        self._directory: IndexDirectory | None = IndexDirectory(self.path)
        self._writer = LazyWriter[Writer](self.path, bool(settings.writable))
        self._cached: tuple[QueryExecutor, CollectionSchema] | None = None
        with self.open_reader():  # so that a damaged file or an unsupported `io` fails now
            pass

    def _get_directory(self) -> IndexDirectory:
        if (directory := self._directory) is None:
            raise IndexClosedError(f"the index at {self.path} is closed")
        return directory

    def open_reader(self, snapshot: bool = False) -> LocalReader:
        txn = ReadTransaction((self._directory or self._get_directory()).get_store())
        cached = self._cached
        if cached and cached[0].version is txn.version and cached[0].env is txn.env:
            return LocalReader(txn, cached[0], cached[1])
        with ExitStack() as cleanup:
            reader = self._create_reader(cleanup.enter_context(txn))
            cleanup.pop_all()
        return reader

    def _create_reader(self, txn: ReadTransaction) -> LocalReader:
        meta, previous = txn.version.meta, cached[0] if (cached := self._cached) else None
        schema = load_schema(meta.layout.spec, meta.metadata, meta.indexed_columns)
        executor = QueryExecutor(txn, self._io, previous, self._max_mapped_bytes)
        self._cached = (executor, schema) if self._directory else None
        return LocalReader(txn, executor, schema)

    def get_writer(self) -> Writer:
        return self._writer.acquire(self._create_writer)

    def _create_writer(self) -> Writer:
        with self._get_directory().begin_read() as txn:
            if COPIED in txn.version.arrays and not self._is_shard:
                raise ReadOnlyError(f"{self.path} is a shard; write to the index that contains it")
        return Writer(self._get_directory())

    def apply_operation(
        self, operation: ops.Operation, precondition: Precondition | None = None
    ) -> int:
        while True:
            with suppress(MapFullError):
                return self._commit_operation(operation, precondition)

    def _commit_operation(self, operation: ops.Operation, precondition: Precondition | None) -> int:
        writer, count = self.get_writer(), 0
        if isinstance(operation, ops.Upsert):  # before the transaction, so that maintenance goes on
            records = operation.pack(self.schema.default_field.spec)
        with writer.begin_write() as txn:
            if precondition:
                txn.update_meta(metadata=txn.meta.metadata | precondition(txn.meta.metadata))
            match operation:
                case ops.Upsert():
                    mutations.upsert_records(txn, records, operation.deleted_ids)
                case ops.Delete(selector):
                    count = mutations.delete_rows(txn, self._select_rows(txn, selector))
                case ops.UpdatePayload(selector):
                    rows = self._select_rows(txn, selector)
                    count = mutations.edit_payloads(txn, rows, operation.edit_payload)
                case ops.SetPayloads(ids, payloads):
                    count = mutations.set_payloads(txn, ids, payloads)
                case ops.CreatePayloadIndex(key, text):
                    add_column(txn, get_column_name(key, text))
                case ops.DropPayloadIndex(key):
                    drop_key_columns(txn, key)
                case ops.SetMetadata(values):
                    txn.update_meta(metadata=txn.meta.metadata | values)
                case _:
                    assert_never(operation)
        has_steps = isinstance(operation, ops.CreatePayloadIndex | ops.DropPayloadIndex)
        while has_steps and writer.advance_index_build():
            pass
        return count

    def _select_rows(self, txn: WriteTransaction, selector: ops.Selector) -> np.ndarray:
        return self._create_reader(txn.base).select_rows(selector.ids, selector.filter)

    def stop_writing(self) -> None:
        self._writer.stop()

    def measure_recall(
        self, k: int, targets: Sequence[float], query_count: int
    ) -> list[dict[str, float]]:
        with self.open_reader() as reader:
            return measure_recall(reader, reader.hold_out_queries(query_count), [], k, targets)

    def verify(self) -> None:
        with self._get_directory().begin_read() as txn:
            verify.verify_index(txn)
        txn.store.read_error = None

    def has_read_error(self) -> bool:
        with suppress(SpannError):
            return self._get_directory().get_store().read_error is not None
        return True

    def backup(self, path: Path, overwrite: bool) -> None:
        """Copy the data file and verify the copy. Compaction would move the stored offsets."""
        txn = self._get_directory().begin_read()
        with txn, stage_index(path, overwrite) as staged:
            with staged.open("wb") as file:
                txn.store.database.file.copy_to(file)
            verify.verify_copy(staged, self.path)

    def get_stats(self) -> Stats:
        writer = self._writer.current
        with self._get_directory().begin_read() as txn:
            return compute_stats(txn, writer.maintenance_error if writer else None)

    def close(self, settle: bool) -> None:
        self._directory = self._cached = None
        self._writer.close(settle)

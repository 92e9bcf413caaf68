"""Wrap a local or sharded backend, and store documents in it whenever its schema has an encoder.

With or without one, searches go through the recall auditor.
A rebuild may add or remove the encoder while the index is open, so each call checks the schema.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...config import COLUMN_FORMATS_KEY, SearchOptions
from ...dense.search.calibration import MIN_CALIBRATION_QUERIES
from ...errors import InvalidInputError, SpannError, UnsupportedError
from ...ingest.column_types import refine_formats
from ...ingest.documents import is_document
from ...ingest.entries import Entry
from ...ingest.sources import FileInput, open_source
from ...ingest.table_rows import infer_stored_formats
from ...ingest.vectors import VectorReader, extract_paths
from ...parallel import open_progress_bar, show_progress, track_progress
from ...results import Filter, Hits, Stats
from .. import operations as ops
from ..audit import AuditedReader, RecallAuditor
from ..backend import CollectionBackend, CollectionReader, CollectionWriter
from ..recipe import Recipe, is_same_encoding
from ..schema import DEFAULT_FIELD
from . import ingestion
from .encoding import Encoding
from .links import to_json_id
from .passages import Record
from .reader import DocumentReader
from .spans import MIN_CALIBRATED_ROWS, SpanSampler
from .text_filters import RecordCache, has_text_key
from .writer import RowWrite, WritePlanner

_CHANGE_FRACTION_TO_RESAMPLE = 0.5
_SAMPLED_PAYLOADS = 100

_log = logging.getLogger("spann")


def set_encoder(backend: CollectionBackend, recipe: Recipe) -> None:
    """Give an empty collection an encoder."""
    indexes = map(ops.CreatePayloadIndex, recipe.get_indexed_keys())
    backend.apply_operations([*indexes, ops.SetMetadata(recipe.to_metadata())])


class DocumentBackend(CollectionBackend):
    """Encoding may load a model or take minutes, so it never runs within a read transaction."""

    def __init__(self, rows: CollectionBackend, is_writable: bool = False) -> None:
        self.rows, self.path = rows, rows.path
        self.auditor = RecallAuditor(rows, is_writable)
        self._close_auditor = weakref.finalize(self, self.auditor.close)
        self._write_mutex, self._rows_since_sample = threading.Lock(), 0
        self._encoding: Encoding | None = None
        self._record_cache = RecordCache()

    def wrap_reader(self, rows: CollectionReader) -> DocumentReader | None:
        """Return a reader of records, or None if there is no encoder."""
        if (field := rows.schema.default_field).recipe is None:
            return None
        encoding = self._encoding
        if not encoding or not is_same_encoding(encoding.recipe, field.recipe):
            encoding = self._encoding = Encoding(field.recipe, field.dim)
        return DocumentReader(self._audit_reader(rows), encoding, self._record_cache)

    def _audit_reader(self, rows: CollectionReader) -> CollectionReader:
        return cast(CollectionReader, AuditedReader(rows, self.auditor))

    def open_reader(self, snapshot: bool = False) -> CollectionReader:
        with ExitStack() as cleanup:
            rows = cleanup.enter_context(self.rows.open_reader(snapshot))
            reader = self.wrap_reader(rows) or self._audit_reader(rows)
            cleanup.pop_all()
        return reader

    def needs_snapshot(self, filter_: Filter | None) -> bool:
        recipe = self.rows.schema.default_field.recipe if filter_ is not None else None
        return recipe is not None and recipe.is_text and has_text_key(filter_, recipe.field)

    def encode(self, queries: Any) -> VectorReader:
        return (self.wrap_reader(self.rows) or self.rows).encode(queries)

    def search(self, query: Any, options: SearchOptions) -> Hits:
        vector, encoding, snapshot = query, None, False
        while True:  # again after encoding, or if a rebuild has changed the encoder meanwhile
            with self.rows.open_reader(snapshot) as rows:
                has_encoder = rows.schema.fields[DEFAULT_FIELD].recipe  # inlined: the fast path
                if not has_encoder or (reader := self.wrap_reader(rows)) is None:
                    return self.auditor.search(rows, query, options)
                is_encoded = reader.encoding is encoding or not is_document(query)
                needs_snapshot = has_text_key(options.filter, reader.encoding.recipe.field)
                if is_encoded and (snapshot or not needs_snapshot):
                    return reader.search(vector, options)
            snapshot = needs_snapshot
            if not is_encoded:
                vector, encoding = reader.encoding.encode_queries([query]), reader.encoding

    def search_batch(self, queries: Any, options: SearchOptions) -> list[Hits]:
        return super().search_batch(self.encode(queries), options)

    def _start_write(self) -> WritePlanner | None:
        """Take the writer's lock, after which the encoder cannot change."""
        self.rows.get_writer()
        return WritePlanner(reader) if (reader := self.wrap_reader(self.rows)) else None

    def apply_operation(self, operation: ops.Operation) -> int:
        if planner := self._start_write():
            match operation:
                case ops.Upsert(deleted_ids=[]):
                    spec = self.schema.default_field.spec
                    rows = enumerate(operation.pack(spec).unpack_rows(spec))
                    entries = (Entry(f"row {i}", *row) for i, row in rows)
                    return self._upsert_records(planner, map(planner.encoding.make_record, entries))
                case ops.Upsert():
                    raise UnsupportedError("deleted_ids: with an encoder, use a Delete instead")
                case ops.SetPayloads():
                    raise UnsupportedError("set_payloads: with an encoder, use an UpdatePayload")
                case ops.Delete():
                    return self._commit_plan(planner.plan_delete, operation)
                case ops.UpdatePayload():
                    return self._commit_plan(planner.plan_payload_update, operation)
        return self.rows.apply_operation(operation)

    def upsert_documents(self, ids: Any, documents: Any, payloads: Any) -> None:
        if (planner := self._start_write()) is None:
            return super().upsert_documents(ids, documents, payloads)
        entries = ingestion.make_entries(ids, documents, payloads)
        self._upsert_records(planner, map(planner.encoding.make_record, entries))

    def _upsert_records(self, planner: WritePlanner, records: Iterable[Record]) -> int:
        latest = list({to_json_id(record.id): record for record in records}.values())
        if not planner.encoding.recipe.has_links:  # the slow step, which then needs no lock
            latest = planner.encoding.encode_records(latest)
        return self._commit_plan(planner.plan_upsert, latest)

    def _commit_plan[Change](self, plan_write: Callable[[Change], RowWrite], change: Change) -> int:
        with self._write_mutex:
            operation, match_count = plan_write(change)
            if operation:
                self.rows.apply_operation(operation)
        if isinstance(operation, ops.Upsert):
            self._rows_since_sample += len(operation.ids)
            try:
                self._resample_spans()
            except SpannError as error:  # the write is committed
                _log.warning("calibration of %s on spans failed: %s", self.path, error)
        return match_count

    def _resample_spans(self) -> None:
        """Calibrate on new spans of the text once half of the rows are new since the last ones."""
        recipe, reader = self.schema.default_field.recipe, self.wrap_reader(self.rows)
        if not reader or not recipe or recipe.is_tuned or not recipe.is_text:
            return
        count, sampled = self.rows.count(None), recipe.sampled_rows
        new_count = max(self._rows_since_sample, count - sampled)
        if count >= MIN_CALIBRATED_ROWS and new_count > _CHANGE_FRACTION_TO_RESAMPLE * sampled:
            self._rows_since_sample, sampler = 0, SpanSampler()
            self.rows.apply_operation(ops.SetMetadata(recipe.to_metadata(sampled_rows=count)))
            texts = ((row.payload or {}).get(recipe.field) for row in self.rows.sample_rows())
            sampler.add(text for text in texts if isinstance(text, str))
            if len(spans := sampler.get_texts()) >= MIN_CALIBRATION_QUERIES:
                self.rows.tune(reader.encoding.encode_queries(spans))

    def _get_column_formats(self) -> dict[str, str]:
        # String ids such as "12" sort after all integers, and after those with a leading zero.
        pages = (self.scroll(None, _SAMPLED_PAYLOADS, offset) for offset in (None, "1"))
        rows = [row for page in pages for row in page.rows]
        return infer_stored_formats(rows) | self.get_metadata().get(COLUMN_FORMATS_KEY, {})

    def _record_column_formats(self, formats: Mapping[str, str]) -> None:
        stored = self.get_metadata().get(COLUMN_FORMATS_KEY, {})
        merged = stored | refine_formats(self._get_column_formats(), formats) if formats else stored
        if merged != stored:
            self.rows.apply_operation(ops.SetMetadata({COLUMN_FORMATS_KEY: merged}))

    def upsert_files(self, files: FileInput) -> int:
        """Every file is validated before the first batch is written."""
        planner = self._start_write()
        has_vectors = files.columns.vector or files.ids is not None or files.payloads is not None
        if planner and not has_vectors and extract_paths(files.vectors):
            return self._upsert_document_files(planner, files)
        if files.edges:
            raise InvalidInputError("edges: they need an index whose encoder takes links")
        source = open_source(*files[:4], self._get_column_formats)
        spec = self.schema.default_field.spec
        for _ in track_progress(source.read_batches(spec), source.count, "checking"):
            pass
        self._record_column_formats(source.formats)
        with open_progress_bar("writing", source.count) as bar, show_progress(False):
            for points in source.read_points():
                self.apply_operation(ops.Upsert(*points))
                bar.update(len(points.ids))
        return source.count

    def _upsert_document_files(self, planner: WritePlanner, files: FileInput) -> int:
        encoding, (paths, _, _, columns, edges) = planner.encoding, files
        entries = ingestion.open_entries(paths, columns, encoding, self._get_column_formats)
        formats = ingestion.get_column_formats(entries)
        entries = ingestion.attach_edges(entries, edges, encoding, self.rows.retrieve)
        count = sum(1 for _ in ingestion.check_entries(entries, encoding))
        batches: Iterable[list[Record]]
        batches = ingestion.batch_records(map(encoding.make_record, entries))
        if not encoding.recipe.is_text:  # only the encoder can tell whether a file is readable
            batches = list(map(encoding.encode_records, track_progress(batches, count, "encoding")))
        self._record_column_formats(formats)
        for records in track_progress(batches, count, "writing"):
            with show_progress(False):
                self._upsert_records(planner, records)
        return count

    def tune(self, queries: np.ndarray) -> None:
        self.rows.tune(queries)
        if recipe := self.schema.default_field.recipe:
            self.rows.apply_operation(ops.SetMetadata(recipe.to_metadata(is_tuned=True)))

    def get_stats(self) -> Stats:
        stats = self.rows.get_stats().model_copy(update={"recall_audits": self.auditor.audits})
        if recipe := self.schema.default_field.recipe:
            records = {"count": self.count(None), "passages": stats.count, "encoder": recipe.label}
            return stats.model_copy(update=records)
        return stats

    def get_writer(self) -> CollectionWriter:
        return self.rows.get_writer()

    def stop_writing(self) -> None:
        self.rows.stop_writing()

    def measure_recall(
        self, k: int, targets: Sequence[float], query_count: int
    ) -> list[dict[str, float]]:
        return self.rows.measure_recall(k, targets, query_count)

    def verify(self) -> None:
        self.rows.verify()

    def backup(self, path: Path, overwrite: bool) -> None:
        self.rows.backup(path, overwrite)

    def close(self, settle: bool) -> None:
        self._close_auditor()
        self.rows.close(settle)

"""Build or rebuild one index: ingest and cluster the rows, bulk-load a file and calibrate it."""

from contextlib import closing
from functools import partial
from pathlib import Path

from ..config import BuildSettings
from ..dense.build.budget import BuildBudget, check_disk_space, estimate_peak_disk_bytes
from ..dense.build.checkpoints import Checkpoints
from ..dense.build.ingestion import BuildInput, Ingestion
from ..dense.build.partition import Partition
from ..dense.build.parts import Parts
from ..dense.build.sizing import check_serving_memory, choose_layout, subtract_document_memory
from ..filters.payload_index import advance_index_build
from ..ingest.sources import Source
from ..kernels.distances import METRICS, VectorSpec
from ..storage.directory import IndexDirectory, stage_index
from ..storage.row_sets import RowSet
from ..storage.rows import iterate_records
from ..storage.store import Store
from ..storage.version import COPIED, IndexMetadata
from .bulk_load import write_contents, write_empty_index
from .calibration import (
    make_searcher_factory,
    measure_calibration,
    read_tuning_queries,
    store_calibration,
)
from .linking import link_rows

_TRANSACTIONS_OF_HEADROOM = 8
_NORM_HEADROOM = 1.25
"""Under dot product, later rows enter posting lists up to this multiple of the largest norm."""


def make_build_input(source: Source, metric: str) -> BuildInput:
    spec = VectorSpec.from_names(source.dtype, metric, source.dim)
    return BuildInput(spec, source.count, partial(source.read_batches, spec))


def build_index(
    directory: Path, source: BuildInput, settings: BuildSettings, overwrite: bool
) -> None:
    """Build and publish an index in `directory`. A build of several parts is resumable."""
    layout = choose_layout(source.spec, settings.compact)
    if settings.enforce_serving_memory:
        check_serving_memory(layout, source.count, settings.serving_memory)
    has_parts = source.count > BuildBudget.from_settings(layout, source.count, settings).part_rows
    with stage_index(directory, overwrite, resume=has_parts) as path:
        write_index(path, source, settings)


def write_index(
    path: Path, source: BuildInput, settings: BuildSettings, norm_headroom: float = 1.0
) -> None:
    """Write a calibrated data file at `path`, skipping steps that an earlier attempt completed.

    Under dot product, the routing space admits norms up to `norm_headroom` times the largest.
    """
    layout, row_count = choose_layout(source.spec, settings.compact), source.count
    budget = BuildBudget.from_settings(layout, row_count, settings)
    disk_bytes = estimate_peak_disk_bytes(layout, row_count, settings)
    check_disk_space(path.parent, disk_bytes)
    checkpoints = Checkpoints(path.parent, is_durable=row_count > budget.part_rows)
    ingestion = Ingestion(source, (settings, budget), checkpoints, budget.working_bytes)
    check_disk_space(path.parent, disk_bytes + 2 * ingestion.document_bytes)
    has_documents, limit = ingestion.document_bytes > 0, settings.serving_memory
    if settings.enforce_serving_memory and not settings.is_shard:
        check_serving_memory(layout, row_count, limit, has_documents=has_documents)
    vector_memory = subtract_document_memory(limit, row_count, has_documents)
    space = ingestion.fit_space(norm_headroom)
    parts = Parts(ingestion.spool, row_count, budget.part_rows, space, checkpoints)
    partition = Partition(
        layout, parts, settings.model_copy(update={"serving_memory": vector_memory}), budget
    )
    meta = IndexMetadata(
        layout=layout,
        longest=space.max_norm,
        scale=space.scale,
        serving_memory=settings.serving_memory,
        copies=settings.copies,
        metadata=settings.metadata,
        indexed_columns=settings.indexed_columns,
    )
    if not checkpoints.has_step("start"):
        path.unlink(missing_ok=True)
    store = Store(path, create=True)
    store.database.min_headroom = _TRANSACTIONS_OF_HEADROOM * budget.transaction_bytes
    with closing(store.database):
        checkpoints.run_once("start", lambda: write_empty_index(store, meta, partition, settings))
        write_contents(store, partition, ingestion.ids_path, settings, budget.transaction_bytes)
        open_searcher = make_searcher_factory(store, max_mmap_bytes=budget.working_bytes)
        with open_searcher() as (version, _):
            meta = version.meta
        if layout.neighbors:  # an interrupted build has linked some of the rows
            first_row, max_bytes = meta.linked_rows, budget.working_bytes
            link_rows(meta, open_searcher, store.begin_write, first_row, max_bytes, drop_pages=True)
        store_calibration(store, measure_calibration(store, open_searcher, source.tuning_queries))
        has_next_step = bool(settings.indexed_columns)
        while has_next_step:
            with store.begin_write() as txn:
                has_next_step = advance_index_build(txn)
                txn.base.drop_mapped_pages()
    checkpoints.remove()


def compact_index(directory: IndexDirectory) -> None:
    """Rebuild `directory`. The caller holds the write lock, so only searches run meanwhile."""
    with (
        stage_index(directory.path, overwrite=True, is_writer=True) as path,
        directory.begin_read() as txn,
    ):
        meta, arrays = txn.version.meta, txn.version.arrays
        batches = partial(iterate_records, txn, RowSet(arrays["live"], meta.row_count))
        source = BuildInput(meta.layout.spec, meta.count, batches, read_tuning_queries(txn))
        settings = BuildSettings.parse(
            metric=METRICS[source.spec.metric],
            serving_memory=meta.serving_memory,
            copies=meta.copies,
            compact=meta.layout.is_compact,
            metadata=meta.metadata,
            indexed_columns=meta.indexed_columns,
            is_shard=COPIED in arrays,
            enforce_serving_memory=False,
        )
        write_index(path, source, settings, _NORM_HEADROOM)

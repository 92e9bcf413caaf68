"""Build an index in the current format from the rows and settings of one in format 1."""

import fcntl
import logging
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from ..cluster.backend import ShardedBackend
from ..cluster.builder import build_shards
from ..cluster.capacity import PlanSettings, estimate_resources
from ..cluster.partitioning import MIN_ROWS_PER_SHARD
from ..collection.operations import Delete, Selector
from ..config import BuildSettings, OpenSettings, ShardSettings
from ..dense.build.ingestion import BuildInput
from ..errors import InvalidInputError, ReadOnlyError, StorageError
from ..ingest.records import Records
from ..kernels.distances import VectorSpec
from ..shard.builder import build_index
from ..storage.directory import clear_directory, stage_index
from ..storage.manifest import FORMAT_VERSION, MANIFEST_NAME, read_manifest
from .source import Format1Index

_log = logging.getLogger("spann")


def migrate_index(path: Path, memory: Any = None) -> None:
    """Migrate the index at `path` in place, if it is outdated.

    If another process or thread is migrating it, wait for that one.
    """
    if not read_manifest(path).is_outdated:
        return
    if not (os.access(path, os.W_OK) and os.access(path / MANIFEST_NAME, os.W_OK)):
        command = f"spann migrate {shlex.quote(str(path))}"
        raise ReadOnlyError(
            f"{path} has format version 1 and is read-only, so it cannot be migrated to version "
            f"{FORMAT_VERSION}; run `{command}` with write access, or `{command} DESTINATION` to "
            "write a migrated copy"
        )
    with ExitStack() as resources:
        # On NFS, only a lock on a file that is open for writing excludes other machines.
        fcntl.flock(resources.enter_context((path / MANIFEST_NAME).open("r+b")), fcntl.LOCK_EX)
        if not read_manifest(path).is_outdated:
            return
        source = Format1Index(path, resources)
        if source.is_shard:
            raise ReadOnlyError(f"{path} is a shard; migrate the index that contains it")
        _log.warning("migrating %s to format version %d, which rebuilds it", path, FORMAT_VERSION)
        _publish_rebuild(source, path, memory, overwrite=True, in_place=True)


def write_migrated_copy(path: Path, target: Path, overwrite: bool, memory: Any = None) -> None:
    """Build `target` from the format 1 index at `path`, which is only read."""
    with ExitStack() as resources:
        _publish_rebuild(Format1Index(path, resources), target, memory, overwrite, in_place=False)


def _publish_rebuild(
    source: Format1Index, target: Path, memory: Any, overwrite: bool, in_place: bool
) -> None:
    """The source stays locked, and intact, until the manifest names the new data."""
    settings = BuildSettings.parse(
        metric=source.metric,
        memory=memory,
        serving_memory=source.serving_memory,
        enforce_serving_memory=False,
        copies=source.copies,
        metadata=source.metadata,
        indexed_columns=source.indexed_columns,
    )
    spec = VectorSpec.from_names(source.dtype, source.metric, source.dim)

    def read_records() -> Iterator[Records]:
        for ids, vectors, payloads in source.read_batches():
            yield Records.pack(spec.pack(vectors), ids, payloads)

    rows = BuildInput(spec, source.count_rows(), read_records, source.tuning_queries)
    try:
        with stage_index(target, overwrite, is_writer=in_place, resume=True) as staged:
            # Remove a killed migration's output, but keep its checkpoints, to resume from.
            built = staged.with_name("migrated")
            for leftover in (staged, built):
                shutil.rmtree(leftover, ignore_errors=True)
            staged.unlink(missing_ok=True)
            try:
                _build_rows(built, rows, settings, len(source.files))
            except Exception:  # the checkpoints would keep a full disk full
                clear_directory(staged.parent)
                raise
            (built / read_manifest(built).data_file).rename(staged)
            shutil.rmtree(built)
            if in_place:
                _copy_permissions(source.files[0].path, staged)
    except StorageError as error:
        cause = str(error)
        if "the disk is full" in cause and "needs about" not in cause:
            cause += f"; the build needs about {_estimate_disk_bytes(source, rows):,} bytes"
        raise StorageError(f"cannot migrate {source.path}, which is intact: {cause}") from error
    except InvalidInputError as error:
        raise InvalidInputError(f"cannot migrate {source.path}, which is intact: {error}") from None


def _build_rows(path: Path, rows: BuildInput, settings: BuildSettings, shard_count: int) -> None:
    if shard_count == 1:
        build_index(path, rows, settings, overwrite=False)
    elif (padding_count := MIN_ROWS_PER_SHARD * shard_count - rows.count) <= 0:
        build_shards(path, rows, settings, ShardSettings(shards=shard_count), overwrite=False)
    else:
        # Deletes left too few rows to train a routing on, so add random rows and then delete them.
        ids: list[Any] = [uuid4() for _ in range(padding_count)]
        vectors = np.random.default_rng(0).integers(1, 100, (padding_count, rows.spec.dim))
        padding = Records.pack(rows.spec.pack(vectors), ids, None)
        padded_rows = replace(
            rows, count=rows.count + padding_count, batches=lambda: chain(rows.batches(), [padding])
        )
        shutil.rmtree(padded_path := path.with_name("padded"), ignore_errors=True)
        _build_rows(padded_path, padded_rows, settings, shard_count)
        backend = ShardedBackend(OpenSettings(path=padded_path, writable=True))
        try:
            backend.apply_operation(Delete(Selector(ids)))
            backend.get_writer().optimize()
            backend.backup(path, overwrite=False)  # unlike the original, it has no owner
        finally:
            backend.close(settle=False)
        shutil.rmtree(padded_path)


def _copy_permissions(original: Path, data: Path) -> None:
    """Give `data` the owner and mode of `original`, whichever user runs the migration."""
    file_status, directory_status = original.stat(), original.parent.stat()
    for path in (data, *data.rglob("*")):
        status = directory_status if path.is_dir() else file_status
        with suppress(PermissionError):  # only root can give a file away
            os.chown(path, status.st_uid, status.st_gid)
        path.chmod(status.st_mode)


def _estimate_disk_bytes(source: Format1Index, rows: BuildInput) -> int:
    shape = {"count": max(rows.count, 1), "dim": source.dim, "dtype": source.dtype}
    shards = max(min(len(source.files), rows.count // MIN_ROWS_PER_SHARD), 1)
    plan = PlanSettings.parse(**shape, shards=shards, copies=source.copies)
    document_bytes = sum(len(text) for batch in rows.batches() for text in batch.documents)
    return estimate_resources(plan).peak_disk_bytes + 3 * document_bytes

"""Routes for background jobs that build a collection from files under `--import-dir`."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import Request

from ... import errors
from ...collection.recipe import Recipe
from ...index import Index
from ...ingest.sources import open_source
from ...ingest.tables import is_table, list_table_files
from ...parallel import report_progress, reserve_one_core
from ..catalog import Catalog
from ..schemas.native import BuildStatus, StartBuild
from .base import WRITE, CatalogDep, create_router

_MAX_FINISHED_JOBS = 100

router = create_router("builds", "/collections/{name}/spann/build")


@router.post("", openapi_extra=WRITE)
def start_build(request: Request, catalog: CatalogDep, name: str, body: StartBuild) -> BuildStatus:
    """Start building a new collection. One build runs at a time."""
    import_dir, options, state = catalog.settings.import_dir, dict(body), request.app.state
    files = [file for name in options.pop("files") for file in _list_import_files(import_dir, name)]
    for field in ("ids", "payloads", "edges"):
        file = options[field]
        options[field] = _resolve_import_path(import_dir, file) if file else None
    options["encoder"] = None
    if body.encoder or body.text:
        options["encoder"] = catalog.find_encoder(body.encoder or "text")
        if not Recipe.from_encoder(options["encoder"]).is_text and any(map(is_table, files)):
            message = "files: a table's cells could name any file here, so list them"
            raise errors.InvalidInputError(message)
    elif not is_table(files[0]):
        open_source(files[:1])  # Reject an unsupported file type before the job starts.
    job = BuildStatus(status="running", stage="starting", progress=0.0, error=None)
    with catalog.lock:
        path = catalog.get_new_path(name)
        if catalog.building_name:
            raise errors.IndexLockedError("another build is running; try again when it ends")
        catalog.building_name = name
        state.build_jobs = dict([*state.build_jobs.items()][-_MAX_FINISHED_JOBS:]) | {name: job}
    catalog.tasks.start_task(partial(_run_build, catalog, job, path, files, **options))
    return job.copy()


@router.get("")
def get_build_status(request: Request, name: str) -> BuildStatus:
    if job := request.app.state.build_jobs.get(name):
        return job.copy()
    raise errors.IndexNotFoundError(f"Not found: no build of `{name}` has been started")


def _run_build(catalog: Catalog, job: Any, path: Path, files: list[Path], **options: Any) -> None:
    def update_progress(stage: str, fraction: float) -> None:
        catalog.tasks.exit_if_cancelled()
        job.update(stage=stage, progress=fraction)

    try:
        with reserve_one_core(), report_progress(update_progress):
            Index.build(path, files, **options).close()
        outcome = {"status": "done", "progress": 1.0}
    except Exception as error:
        outcome = {"status": "failed", "error": str(error)}
        if not isinstance(error, errors.SpannError):
            logging.getLogger("spann").exception("a build failed")
    catalog.building_name = None
    job.update(outcome)


def _list_import_files(import_dir: Path | None, name: str) -> list[Path]:
    """Return the file `name`, or each file of the Parquet directory `name`."""
    path = _resolve_import_path(import_dir, name, allows_dataset=True)
    files = list_table_files(path) if path.is_dir() else []
    return [_resolve_import_path(import_dir, str(file)) for file in files] or [path]


def _resolve_import_path(import_dir: Path | None, name: str, allows_dataset: bool = False) -> Path:
    """Return the file `name` under `import_dir`. Paths and symlinks that leave it are rejected."""
    if import_dir is None:
        raise errors.ReadOnlyError("building from files needs a server started with --import-dir")
    with suppress(OSError, ValueError, RuntimeError):
        path = (import_dir / name).resolve()
        if path.is_relative_to(import_dir.resolve()) and (
            path.is_file() or (allows_dataset and path.is_dir() and is_table(path))
        ):
            return path
    message = f"files: expected a file inside the import directory, received {name!r:.80}"
    raise errors.InvalidInputError(message)

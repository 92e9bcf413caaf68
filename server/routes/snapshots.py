"""Routes for snapshots. A snapshot is a tar archive of a collection's directory."""

import re
import secrets
import shutil
import subprocess
import sys
import tarfile
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from starlette.datastructures import UploadFile

from ...collection.recipe import is_same_model
from ...errors import IndexNotFoundError, InvalidInputError, SpannError, StorageError
from ...index import Index
from ...storage.errors import translate_write_errors
from ...storage.manifest import MANIFEST_NAME, read_manifest, sync_path
from ...storage.temporary import make_temporary_directory
from ..catalog import Catalog, check_name
from ..cleanup import SNAPSHOTS_NAME
from ..responses import make_result_response
from ..schemas.collections import SnapshotInfo
from .base import MAINTENANCE, WRITE, CatalogDep, check_write_access, create_router

_SHARDED_FILES = r"/(routing\.npz|state|tuning|shard-\d{1,4}/(manifest\.json|data-[0-9a-f]+\.mdb))"
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_UPLOAD_SCHEMA = {"type": "object", "properties": {"snapshot": _FILE_SCHEMA}}
_UPLOAD_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _UPLOAD_SCHEMA}}}

router = create_router("snapshots", "/collections/{name}/snapshots")


@router.post("", openapi_extra=MAINTENANCE)
def create_snapshot(catalog: CatalogDep, name: str) -> SnapshotInfo:
    index, directory = catalog.get_collection(name).index, _get_directory(catalog, name)
    path = directory / f"{datetime.now(UTC):%Y-%m-%d-%H-%M-%S}-{secrets.token_hex(4)}.snapshot"
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with make_temporary_directory(directory) as staging:
            backup_path, archive_path = staging / "index", staging / "archive"
            index.backup(backup_path)
            with tarfile.open(archive_path, "w") as archive:
                for member in (MANIFEST_NAME, read_manifest(backup_path).data_file):
                    archive.add(backup_path / member, member)
            sync_path(archive_path)
            archive_path.replace(path)
        sync_path(directory)
    return _describe_snapshot(path)


@router.get("")
def list_snapshots(catalog: CatalogDep, name: str) -> list[SnapshotInfo]:
    return list(map(_describe_snapshot, sorted(_get_directory(catalog, name).glob("*.snapshot"))))


@router.get("/{snapshot}")
def download_snapshot(catalog: CatalogDep, name: str, snapshot: str) -> FileResponse:
    path = _find_snapshot(catalog, name, snapshot)
    return FileResponse(path, media_type="application/octet-stream", filename=path.name)


@router.delete("/{snapshot}", openapi_extra=WRITE)
def delete_snapshot(catalog: CatalogDep, name: str, snapshot: str) -> bool:
    _find_snapshot(catalog, name, snapshot).unlink(missing_ok=True)
    return True


@router.post("/upload", openapi_extra={"requestBody": _UPLOAD_BODY})
async def upload_snapshot(request: Request, catalog: CatalogDep, name: str) -> Response:
    """Create or replace a collection from the multipart field `snapshot`."""
    check_write_access(request)  # A declared form parameter would be spooled before this check.
    async with request.form(max_files=1, max_fields=8) as form:
        if not isinstance(upload := form.get("snapshot"), UploadFile):
            raise InvalidInputError("snapshot: expected a file in a multipart form")
        await run_in_threadpool(_restore_snapshot, catalog, name, upload.file)
    return make_result_response(request.scope, True)


def _get_directory(catalog: Catalog, name: str) -> Path:
    """Snapshots are stored outside their collection, so that a deleted one can be restored."""
    return catalog.path / SNAPSHOTS_NAME / check_name(catalog.resolve_alias(name))


def _find_snapshot(catalog: Catalog, name: str, snapshot: str) -> Path:
    if not (path := _get_directory(catalog, name) / check_name(snapshot)).is_file():
        raise IndexNotFoundError(f"Not found: Snapshot `{snapshot}` doesn't exist!")
    return path


def _describe_snapshot(path: Path) -> SnapshotInfo:
    status = path.stat()
    creation_time = f"{datetime.fromtimestamp(status.st_mtime, UTC):%Y-%m-%dT%H:%M:%S}"
    return {"name": path.name, "creation_time": creation_time, "size": status.st_size}


def _restore_snapshot(catalog: Catalog, name: str, file: IO[bytes]) -> None:
    name, root = check_name(catalog.resolve_alias(name)), catalog.path
    with translate_write_errors(root), make_temporary_directory(root) as staging:
        try:
            _extract_archive(file, staging)
            _verify_in_subprocess(staging)
        except StorageError:
            raise
        except (tarfile.TarError, KeyError, SpannError) as error:
            raise InvalidInputError(f"snapshot: expected one of this server's ({error})") from None
        with Index.open(staging) as index:
            recipe, allowed = index.recipe, catalog.iter_encoders()
            if recipe and not any(is_same_model(recipe.encoder, other) for other in allowed):
                raise InvalidInputError(
                    f"snapshot: its encoder, {recipe.label!r:.80}, is not one of this server's at "
                    "that revision and with those settings"
                )
            catalog.restore_collection(name, index)


def _extract_archive(file: IO[bytes], directory: Path) -> None:
    """Extract only the regular files that the manifest implies, so none can escape `directory`."""
    with tarfile.open(fileobj=file, mode="r:") as archive:

        def extract_member(name: str) -> None:
            member = archive.getmember(name)
            is_regular = member.type == tarfile.REGTYPE and not member.sparse
            if not (source := is_regular and archive.extractfile(member)):
                raise KeyError(name)
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (directory / name).open("wb") as target:
                shutil.copyfileobj(source, target)

        extract_member(MANIFEST_NAME)
        manifest = read_manifest(directory)
        pattern = re.compile(re.escape(manifest.data_file) + _SHARDED_FILES * manifest.is_sharded)
        for name in filter(pattern.fullmatch, archive.getnames()):
            extract_member(name)


def _verify_in_subprocess(directory: Path) -> None:
    """Verify the index in `directory` in subprocesses, because a corrupt file can crash LMDB."""
    commands = [["lmdb", "-e", str(path), "verify"] for path in directory.rglob("*.mdb")]
    for command in (*commands, ["spann", "verify", "--quiet", str(directory)]):
        if subprocess.run([sys.executable, "-P", "-m", *command], capture_output=True).returncode:
            raise InvalidInputError("it is damaged")

"""The manifest, which records an index's format version and the name of its data file."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import Field

from ..config import Settings
from ..errors import (
    DamagedIndexError,
    IndexClosedError,
    IndexNotFoundError,
    StorageError,
    UnsupportedError,
)

FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"


class Manifest(Settings):
    format: int = FORMAT_VERSION
    data_file: Annotated[str, Field(pattern=r"^(data-[0-9a-f]+\.mdb|shards-[0-9a-f]+)$")]
    """An LMDB file, or a directory of shards."""

    @property
    def is_sharded(self) -> bool:
        return self.data_file.startswith("shards-")

    @property
    def is_outdated(self) -> bool:
        """Whether only `spann.migration` can read the data."""
        return self.format < FORMAT_VERSION


def _compute_checksum(fields: dict[str, object]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_NAME
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format"]) > FORMAT_VERSION:
            limit = f"this SPANN reads up to {FORMAT_VERSION}; upgrade spann-search"
            raise UnsupportedError(f"{directory} has format version {version}, but {limit}")
        if (checksum := fields.pop("checksum")) != _compute_checksum(fields):
            raise ValueError(f"checksum {checksum} does not match its fields")
        return Manifest(**fields)
    except FileNotFoundError, NotADirectoryError:
        raise IndexNotFoundError(f"no index at {directory}: it has no {MANIFEST_NAME}") from None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedIndexError(f"{path} is damaged or not a SPANN manifest: {error}") from error


def read_current_manifest(directory: Path) -> Manifest:
    """Read the manifest of an index that was migrated, if necessary, when it was opened."""
    if (manifest := read_manifest(directory)).is_outdated:
        cause = f"{directory} was replaced by an index of format version {manifest.format}"
        raise IndexClosedError(f"{cause}; reopen it")
    return manifest


def write_manifest(directory: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    with write_atomically(directory / MANIFEST_NAME) as file:
        file.write(json.dumps({**fields, "checksum": _compute_checksum(fields)}).encode())


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically and durably replaces `path` on success."""
    temporary = path.with_name(f".{path.name}")
    try:
        with temporary.open("wb") as file:
            yield file
        sync_path(temporary)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Remove the files that killed processes left in a served directory."""

import logging
from pathlib import Path

from ..storage.directory import remove_abandoned_files
from ..storage.temporary import remove_abandoned

SNAPSHOTS_NAME, DELETED_PREFIX = ".snapshots", ".deleted-"


def remove_abandoned_copies(path: Path) -> None:
    """Remove interrupted snapshots, uploads, deletions and builds that are directly in `path`."""
    for pattern in (f"{SNAPSHOTS_NAME}/*/.*", f"{DELETED_PREFIX}*", ".upload-*"):
        remove_abandoned(path.glob(pattern))
    remove_abandoned_files(path)


def clean_served_directory(path: Path, index_paths: list[Path]) -> None:
    """Clean `path`, its indexes and their shards, and log the builds that can be resumed."""
    remove_abandoned_copies(path)
    for index_path in index_paths:
        for directory in (index_path, *index_path.glob("shards-*/shard-*")):
            remove_abandoned_files(directory)
    for staging in (*path.glob(".*.building"), *path.glob("*/.building")):
        message = "a build is unfinished; run it again to resume, or delete this directory"
        logging.getLogger("spann").warning(message, extra={"directory": str(staging)})

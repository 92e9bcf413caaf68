"""Translate kernel, LMDB and OS errors into errors that name the path and the root cause."""

import errno
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb
from lmdb import CorruptedError, InvalidError, PageNotFoundError, VersionMismatchError

from ..errors import DamagedIndexError, SpannError, StorageError

_LMDB_CORRUPTION = CorruptedError, InvalidError, PageNotFoundError, VersionMismatchError
_MIN_FREE_BYTES = 16 << 20

LIST_CHECKSUM, ROW_CHECKSUM, DOCUMENT_CHECKSUM, NEIGHBOR_CHECKSUM = range(4)
_CHECKSUM_SUBJECTS = "posting list", "row", "the document of row", "the neighbor list of row"


def _describe_corruption(error: BaseException) -> str:
    """Kernels cannot format a message, so their errors have a kind and a number, or nothing."""
    match error.args:
        case int(kind), int(number):
            return f"{_CHECKSUM_SUBJECTS[kind]} {number % 2**64} fails its checksum"
    return str(error) or "the file is truncated within a posting list, row or document"


class MapFullError(StorageError):
    """A write did not fit the memory map, and changed nothing. Its retry gets a larger map."""


class ReadError(StorageError):
    """A read of a data file failed. `translate_read_error` adds the path."""


def translate_read_error(path: Path, error: BaseException) -> None:
    """Raise a storage `error` again with `path` in its message. Return for any other error.

    Every ReadTransaction calls this on exit, so code inside one raises only the cause.
    """
    is_corruption = isinstance(error, (DamagedIndexError, *_LMDB_CORRUPTION))
    if is_corruption and " is damaged" not in str(error):
        cause = _describe_corruption(error)
        raise DamagedIndexError(f"{path} is damaged: {cause}; restore a backup") from None
    if isinstance(error, ReadError):
        raise StorageError(f"cannot read {path}: {str(error) or 'a direct read failed'}") from None
    if isinstance(error, lmdb.Error):
        raise StorageError(f"cannot read {path}: {error}") from error


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (SpannError, *_LMDB_CORRUPTION):
        raise
    except (OSError, lmdb.Error) as error:
        # LMDB reports a partial write as a plain I/O error.
        existing = next(path for path in (directory, *directory.parents) if path.exists())
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        is_full = is_full or shutil.disk_usage(existing).free < _MIN_FREE_BYTES
        cause = "the disk is full" if is_full else getattr(error, "strerror", None) or error
        if not is_full and (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) >= 0:
            cause = f"{cause}; this process has a file size limit of {limit:,} bytes"
        raise StorageError(f"cannot write {directory}: {cause}") from error

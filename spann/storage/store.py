"""Versions of one data file. Readers see a snapshot of the latest; one writer adds the next."""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import lmdb

from ..errors import DamagedIndexError, StorageError
from .buffers import release_spares
from .database import Database
from .errors import MapFullError, ReadError, translate_read_error, translate_write_errors
from .locks import get_file_id
from .transactions import ReadTransaction, WriteTransaction
from .version import IndexMetadata, Version

__all__ = ["ReadTransaction", "Store", "WriteTransaction"]

_SPARE_LIFETIME_SECONDS = 30
"""After this long with no new version, the next read frees the buffers of earlier versions."""


class Store:
    """An open data file. All handles in one process share one Store, and so share its arrays."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self.path, self.database = path, Database(path, create)
        self.file_id = get_file_id(path)
        self._latest: Version | None = None
        self._committing: Version | None = None
        self._version_lock = threading.Lock()
        self._spare_expiry_time = 0.0  # 0 if there are no spare buffers
        self.read_error: str | None = None
        """The last failure to read this file, until a verification passes."""

    def report_error(self, error: BaseException) -> None:
        """Call `translate_read_error`, and record `error` if it is corruption or a failed read."""
        try:
            translate_read_error(self.path, error)
        except (DamagedIndexError, StorageError) as translated:
            if isinstance(error, ReadError) or isinstance(translated, DamagedIndexError):
                self.read_error = str(translated)
            raise
        # An error that is translated already may be about another index.
        if isinstance(error, DamagedIndexError) and str(self.path.parent) in str(error):
            self.read_error = str(error)

    @staticmethod
    def open(path: Path) -> Store:
        with _stores_lock:
            try:
                store = _stores.get(get_file_id(path)) or Store(path)
            except (DamagedIndexError, ReadError, lmdb.Error) as error:
                translate_read_error(path, error)
                raise
            _stores[store.file_id] = store
            store.path = store.database.path = path  # its directory may have been renamed
            return store

    def get_version(self, txn: ReadTransaction) -> Version | None:
        """Return the version of `txn`, or None to retry because a later one is committed."""
        number = txn.lmdb_txn.id()
        for version in (self._committing, self._latest):
            if version and version.number == number:
                if self._spare_expiry_time and self._spare_expiry_time < time.monotonic():
                    self._spare_expiry_time = 0.0
                    release_spares(version.arrays.values())
                return version
        with self._version_lock:
            if not self._latest or self._latest.number < number:
                meta_pages = self.database.file.read_meta_pages()
                meta_page, other = meta_pages[number % 2], meta_pages[1 - number % 2]
                if meta_page.txn_id != number or (other.txn_id > number and other.record):
                    return None
                self._set_latest(txn.load_version(meta_page, self._latest))
            return self._latest if self._latest and self._latest.number == number else None

    def _set_latest(self, version: Version) -> None:
        if self._latest:
            self._spare_expiry_time = time.monotonic() + _SPARE_LIFETIME_SECONDS
        self._latest = version

    @contextmanager
    def begin_write(self, initial_meta: IndexMetadata | None = None) -> Iterator[WriteTransaction]:
        """Yield a transaction that commits atomically and durably. The caller is the only writer.

        `initial_meta` is for the first transaction on a new file, which has no base version.
        """
        database = self.database
        with translate_write_errors(self.path.parent):
            database.prepare_write()
        snapshot = nullcontext() if initial_meta else ReadTransaction(self)
        with snapshot as base, translate_write_errors(self.path.parent):
            try:
                with database.env.lmdb_env.begin(write=True, buffers=True) as lmdb_txn:
                    txn = WriteTransaction(database, lmdb_txn, base, initial_meta)
                    yield txn
                    # Set before the commit, so that no reader in this process has to load it.
                    version = self._committing = txn.write_version()
                # The map is faster than pread, but would enlarge a build's resident set.
                mapped = txn.base.view_map() if txn.has_random_writes else None
                version.page_table.load_state(mapped=mapped)
                version.page_table.verify_removed_pages(base.tree.verified_pages if base else ())
                version.page_table.write_record()
                with self._version_lock:
                    self._set_latest(version)
            except lmdb.MapFullError:
                database.request_larger_map()
                raise MapFullError(f"a write to {self.path} exceeded its memory map") from None
            finally:
                self._committing = None


_stores_lock = threading.Lock()
_stores: weakref.WeakValueDictionary[object, Store] = weakref.WeakValueDictionary()

"""A snapshot of a data file, and the write that makes its next version."""

import ctypes
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, Self

import lmdb
import numpy as np

from ..errors import DamagedIndexError, StorageError
from ..kernels.bits import set_bits
from ..parallel import make_slices
from .arrays import find_chunks, write_chunks
from .buffers import copy_array, extend_array, fork_array, retire_array
from .database import (
    ANCHOR,
    CHUNK_BYTES,
    JOURNAL,
    METADATA,
    Database,
    append_checksum,
    make_key,
    strip_checksum,
)
from .fields import encode_metadata
from .layout import Tables
from .page_checksums import NO_ENTRIES, PageChecksums
from .page_table import PAGE_LOG, PageTable
from .pages import MetaPage
from .tree import MAX_KEY, TreeReader
from .version import MAX_LISTS, MAX_ROW_NUMBERS, IndexMetadata, Version, make_tables
from .version_reads import read_page_table, read_version

_RANDOM_READS_PER_BATCH = 16
_MIN_JOURNAL_LENGTH = 128
_JOURNAL_DELETE_BATCH = 16  # since a delete verifies four more leaves


class VersionSource(Protocol):
    """The part of a Store that a read transaction and its users need."""

    path: Path
    database: Database
    read_error: str | None

    @property
    def file_id(self) -> object: ...

    def get_version(self, txn: ReadTransaction) -> Version | None: ...

    def report_error(self, error: BaseException) -> None: ...


class ReadTransaction:
    """A read transaction and its version. File offsets are valid only until it ends."""

    __slots__ = ("_has_verified_meta", "_tree", "env", "lmdb_txn", "store", "version")
    version: Version

    def __init__(self, store: VersionSource) -> None:
        """Begin the transaction. A `with` block ends it."""
        self.store, database, rejected_id = store, store.database, None
        self.lmdb_txn: Any = None
        self._tree: TreeReader | None = None
        self._has_verified_meta = False
        try:
            while True:
                database.open_transactions.add(self)
                if database.is_resizing:
                    database.wait_for_resize(self)
                self.env = database.env
                try:
                    self.lmdb_txn = self.env.lmdb_env.begin(buffers=True)
                except lmdb.MapResizedError:  # another process has written beyond this map
                    database.open_transactions.discard(self)
                    database.grow_map(self.env)
                    continue
                if version := store.get_version(self):
                    self.version = version
                    return
                if rejected_id == (rejected_id := self.lmdb_txn.id()):
                    raise DamagedIndexError(
                        f"its lock file names a stale transaction, {rejected_id}"
                    )
                self.lmdb_txn.abort()
                self._tree, self._has_verified_meta = None, False
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.lmdb_txn is not None:
            self.lmdb_txn.abort()
        self.store.database.open_transactions.discard(self)
        if error is not None:
            self.store.report_error(error)

    def _get_tree(self) -> TreeReader:
        if self._tree is None:
            table = self.version.page_table
            self._tree = TreeReader(table.file, table.load_state().meta, table)
        return self._tree

    @property
    def tree(self) -> TreeReader:
        """LMDB must not look up a key until this has verified the pages on its path."""
        if not self._has_verified_meta:
            self.store.database.file.read_meta_pages()  # LMDB has read its roots from one again
            self._has_verified_meta = True
        return self._get_tree()

    def read_small_values(self, keys: list[bytes]) -> np.ndarray:
        """Return each key's 8-byte big-endian value, or NO_VALUE, without calling LMDB."""
        return self._get_tree().search(keys, self.view_map()).values

    def load_version(self, meta_page: MetaPage, old: Version | None) -> Version:
        table = read_page_table(self.store.database.file, meta_page, old)
        self._tree, self._has_verified_meta = TreeReader(table.file, meta_page, table), True
        version = read_version(self.get_stored_value, meta_page.txn_id, table, old)
        if old is None:
            self.drop_mapped_pages()
        return version

    def get_stored_value(self, key: bytes) -> Any:
        self.tree.verify_path(key)
        return self.lmdb_txn.get(key)

    def read_value(self, key: bytes, verify: bool = True) -> memoryview | None:
        """Return the value that `write_value` stored. Without `verify`, it ends in its checksum."""
        stored = self.get_stored_value(key)
        return strip_checksum(key, stored) if stored and verify else stored

    def drop_mapped_pages(self) -> None:
        self.store.database.drop_mapped_pages(self.map_address)

    def iterate_random_reads(self, count: int, drop_pages: bool) -> Iterator[slice]:
        """Yield slices of `count` random reads, each of which may map 2 MiB into the process.

        With `drop_pages`, the mapped pages are released after each slice.
        """
        for part in make_slices(count, _RANDOM_READS_PER_BATCH) or [slice(0, 0)]:
            yield part
            if drop_pages:
                self.drop_mapped_pages()

    @property
    def map_address(self) -> int:
        if not (env := self.env).map_address:
            env.map_address = self.store.database.find_map_address(self.get_stored_value(ANCHOR))
        return env.map_address

    def view_map(self) -> memoryview:
        """Return the file's whole pages in the memory map. Reading beyond them raises SIGBUS."""
        file, map_bytes = self.store.database.file, self.env.map_bytes
        buffer, size = (ctypes.c_char * map_bytes).from_address(self.map_address), file.get_size()
        return memoryview(buffer).cast("B")[: size - size % file.page_bytes]


class WriteTransaction:
    """The next version. Values are read through `base`, so it never sees its own writes."""

    def __init__(
        self,
        database: Database,
        lmdb_txn: Any,
        base: ReadTransaction | None,
        initial_meta: IndexMetadata | None,
    ) -> None:
        self.database, self.lmdb_txn, self._base = database, lmdb_txn, base
        self.meta = initial_meta or self.base.version.meta
        self._base_arrays = base.version.arrays if base else {}
        self.arrays = dict(self._base_arrays)
        self._owned_arrays: set[str] = set()  # those that share no memory with the base version
        self._forked_arrays: set[str] = set()
        self._changed_chunks: defaultdict[str, set[int]] = defaultdict(set)
        self._written_sizes: dict[bytes, int] = {}
        self.has_random_writes = False
        """Whether it modifies scattered leaves, which it has therefore mapped into the process."""
        if base:
            base.tree.verify_free_list()
        else:  # the anchor holds its own offset, and its second write reuses its page
            offset = self.write_fixed_value(ANCHOR, np.zeros(8, np.uint8))
            self.write_fixed_value(ANCHOR, np.array([offset], "<u8").view(np.uint8))

    @property
    def base(self) -> ReadTransaction:
        assert self._base is not None
        return self._base

    @property
    def number(self) -> int:
        """The number of the version that it makes."""
        return self.lmdb_txn.id()

    @property
    def tables(self) -> Tables:
        return make_tables(self.meta, self.arrays)

    def _put_value(self, key: bytes, value: Any) -> None:
        if len(value) < self._written_sizes.get(key, 0):
            self.delete_value(key)  # LMDB would keep the page count of the longer value
        if self._base:
            self._base.tree.verify_overwrite(key)
        self.lmdb_txn.put(key, value)
        self._written_sizes[key] = len(value)

    def write_value(self, key: bytes, value: bytes | memoryview) -> None:
        self._put_value(key, append_checksum(key, value))

    def write_fixed_value(self, key: bytes, value: np.ndarray) -> int:
        """Write `value` at a fixed file offset, and return that offset."""
        self._put_value(key, self.database.pad_fixed_value(value))
        return self.database.locate_value(key, self.lmdb_txn.get(key))[1]

    def write_small_values(self, keys: list[bytes], values: Iterable[bytes], append: bool) -> None:
        """Write values of at most 8 bytes. With `append`, skip any key below the last."""
        self.base.tree.search([MAX_KEY] if append else keys, self.base.view_map())
        self.has_random_writes |= not append
        self.lmdb_txn.cursor().putmulti(zip(keys, values, strict=True), append=append)

    def delete_small_values(self, keys: list[bytes]) -> None:
        if keys:
            self.base.tree.verify_small_deletes(keys, self.base.view_map())
            self.has_random_writes = True
        for key in keys:
            self.lmdb_txn.delete(key)

    def delete_value(self, key: bytes) -> None:
        if self._base:
            self._base.tree.verify_overwrite(key)
            self._base.tree.verify_neighbors(key)
        self.lmdb_txn.delete(key)

    def update_meta(self, **fields: Any) -> None:
        self.meta = self.meta.model_copy(update=fields)

    def _mark_changed(self, name: str, indices: np.ndarray | range) -> None:
        self._changed_chunks[name].update(find_chunks(self.arrays[name], indices))

    def put_array(self, name: str, array: np.ndarray) -> None:
        """Replace all of array `name` with a copy of `array`."""
        self.arrays[name] = copy_array(array, len(array))
        self._owned_arrays.add(name)
        self._forked_arrays.discard(name)
        self._changed_chunks[name] = set(find_chunks(array, range(len(array))))

    def edit_array(self, name: str, indices: np.ndarray | range) -> np.ndarray:
        """Return array `name` for writing at the non-negative `indices`.

        A write at an index that no call in this transaction names is not stored.
        """
        if name not in self._owned_arrays:
            old, array = self._base_arrays[name], self.arrays[name]
            self.arrays[name] = extend_array(fork_array(old), len(array))
            self.arrays[name][len(old) :] = array[len(old) :]
            self._owned_arrays.add(name)
            self._forked_arrays.add(name)
        self._mark_changed(name, indices)
        return self.arrays[name]

    def set_array_items(self, name: str, indices: np.ndarray, values: Any) -> None:
        self.edit_array(name, indices)[indices] = values

    def set_array_bits(self, name: str, bits: np.ndarray, value: bool) -> None:
        if len(bits):
            set_bits(self.edit_array(name, bits >> 6), bits, value)

    def grow_array(self, name: str, length: int) -> None:
        """Pad array `name` with zeros to at least `length` items."""
        if length > (start := len(self.arrays[name])):
            self.arrays[name] = extend_array(self.edit_array(name, range(start, length)), length)
            self.arrays[name][start:] = 0

    def append_array(self, name: str, items: np.ndarray) -> np.ndarray:
        """Append `items` to array `name`, usually without a copy. Only they may be modified."""
        start = len(self.arrays[name])
        self.arrays[name] = extend_array(self.arrays[name], start + len(items), growth=1)
        self.arrays[name][start:] = items
        self._mark_changed(name, range(start, start + len(items)))
        return self.arrays[name]

    def _log_page_table(self) -> PageChecksums:
        """Store the base version's page table, as its changes if they are few, and return it."""
        if not self._base:
            self.put_array(PAGE_LOG, NO_ENTRIES)
            return PageChecksums()
        _, checksums, added, removed = self._base.version.page_table.load_state()
        log = self.append_array(PAGE_LOG, np.concatenate([added, removed]))
        if len(log) > 2 * checksums.page_count:
            self.put_array(PAGE_LOG, checksums.list_entries())
            self.update_meta(page_log_version=self.number)
        return checksums

    def _trim_journal(self) -> None:
        """Keep so many entries that a reader's full reload is a small cost per commit missed."""
        chunk_count = sum(array.nbytes for array in self.arrays.values()) // CHUNK_BYTES
        start, length = self.meta.journal_start, max(chunk_count // 4, _MIN_JOURNAL_LENGTH)
        if (end := start + _JOURNAL_DELETE_BATCH) <= self.number - length:
            for number in range(start, end):
                self.delete_value(make_key(JOURNAL, number))
            self.update_meta(journal_start=end)

    def write_version(self) -> Version:
        """Write the changed array chunks, their journal entry and the metadata."""
        list_count, row_count = len(self.arrays["list_offsets"]), self.meta.row_count
        if list_count > MAX_LISTS or row_count > MAX_ROW_NUMBERS:  # labels would overflow
            raise StorageError(
                f"{self.database.path} cannot address {list_count:,} posting lists and "
                f"{row_count:,} row numbers; run optimize, or build with more shards"
            )
        txn_id, journal = self.lmdb_txn.id(), {}
        page_table = PageTable(self.database.file, txn_id, self._log_page_table())
        for name, chunks in self._changed_chunks.items():
            array, journal[name] = self.arrays[name], sorted(chunks)
            old = self._base_arrays.get(name)
            write_chunks(self, name, array, journal[name], 0 if old is None else old.nbytes)
            if old is not None and (name in self._forked_arrays or array.base is old.base):
                retire_array(old, array, chunks)
        self.update_meta(shapes={name: (a.dtype.str, a.shape) for name, a in self.arrays.items()})
        self.write_value(make_key(JOURNAL, txn_id), json.dumps(journal).encode())
        self._trim_journal()
        self.write_value(METADATA, encode_metadata(self.meta))
        return Version(txn_id, self.meta, self.arrays, page_table)

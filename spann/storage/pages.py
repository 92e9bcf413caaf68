"""The page format of LMDB 0.9, read with pread so that a corrupt page cannot crash the process."""

import os
import struct
import time
import weakref
from bisect import bisect_right
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..errors import DamagedIndexError
from .errors import ReadError

PAGE_HEADER_BYTES, NODE_HEADER_BYTES = 16, 8
FLAGS_OFFSET = 10
GAP_OFFSET = 12
"""Where a tree page has the start and end of the gap between its node offsets and its nodes."""

NO_PAGE = 2**64 - 1
"""The root of an empty tree."""

BRANCH, LEAF, OVERFLOW = 1, 2, 4
_META, _MAGIC, _DATA_VERSION = 8, 0xBEEFC0DE, 1
NODE_HAS_OVERFLOW = 1

_PAGE_HEADER = struct.Struct("<Q2xHI")  # page number, flags, and an overflow page's page count
_NODE_HEADER = struct.Struct("<IHH")  # value size, flags, key size
# Page number, flags, magic, version, page size, free list root, main depth and root, txn id.
_META_PAGE = struct.Struct("<Q2xH4xII16xI36xQ6xH32xQ8xQ")
_COMMIT_RECORD = struct.Struct("<QII")
_META_READ_BYTES = _META_PAGE.size + _COMMIT_RECORD.size + 4
_MAX_PAGE_BYTES = 32768
_COPY_BYTES = 4 << 20
_RETRY_DELAYS_SECONDS = (0.001, 0.02)


class CommitRecord(NamedTuple):
    """The checksums of a commit. They follow LMDB's fields in its meta page."""

    txn_id: int
    meta_checksum: int
    table_checksum: int


class MetaPage(NamedTuple):
    txn_id: int
    main_root: int
    main_depth: int
    free_root: int
    page_bytes: int
    checksum: int
    record: CommitRecord | None  # None if the writer has not written it, or crashed first


class Overflow(NamedTuple):
    """The location of a value that is stored outside its leaf."""

    page_number: int
    size: int


class PageFile:
    """A descriptor of a data file. It closes when garbage collected."""

    def __init__(self, path: Path, flags: int) -> None:
        self._descriptor = os.open(path, flags, 0o666)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False  # a writer may commit at exit
        self.page_bytes = 0

    def get_size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def _read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._descriptor, size, offset) if offset < 2**62 else b""
        except OSError as error:
            raise ReadError(f"pread at offset {offset:,} failed: {error.strerror}") from error
        if len(data) < size:
            raise DamagedIndexError(f"the file is truncated before offset {offset + size:,}")
        return data

    def read_page(self, number: int) -> bytes:
        return self._read(number * self.page_bytes, self.page_bytes)

    def read_overflow(self, value: Overflow) -> bytes:
        """Return the page header, followed by the value."""
        offset = value.page_number * self.page_bytes
        if value.size > self.page_bytes and offset + value.size > self.get_size():
            raise DamagedIndexError(f"overflow page {value.page_number} ends beyond the file")
        return self._read(offset, PAGE_HEADER_BYTES + value.size)

    def verify_overflow_header(self, value: Overflow) -> None:
        """LMDB frees the pages that this header names, so it must match the value's node."""
        number, page_count = (
            value.page_number,
            -(-(value.size + PAGE_HEADER_BYTES) // self.page_bytes),
        )
        header = _PAGE_HEADER.unpack(self._read(number * self.page_bytes, PAGE_HEADER_BYTES))
        if header != (expected := (number, OVERFLOW, page_count)):
            raise DamagedIndexError(
                f"an overflow page's number, flags and page count are {header}, not {expected}"
            )

    def read_meta_pages(self) -> tuple[MetaPage, MetaPage]:
        """Return both meta pages. Transaction n is in the one at index `n % 2`."""
        for delay in _RETRY_DELAYS_SECONDS:
            with suppress(DamagedIndexError):  # the read may have overlapped a commit
                return self._read_meta_pages_once()
            time.sleep(delay)
        return self._read_meta_pages_once()

    def _read_meta_pages_once(self) -> tuple[MetaPage, MetaPage]:
        page_bytes = self.page_bytes or _parse_meta(self._read(0, _META_READ_BYTES), 0).page_bytes
        data = self._read(0, page_bytes + _META_READ_BYTES)
        even, odd = _parse_meta(data[:_META_READ_BYTES], 0), _parse_meta(data[page_bytes:], 1)
        older, newer = (even, odd) if even.txn_id < odd.txn_id else (odd, even)
        if newer.txn_id and (even.txn_id % 2 or newer.txn_id != older.txn_id + 1):
            raise DamagedIndexError(
                f"the meta pages have nonconsecutive transactions, {even.txn_id} and {odd.txn_id}"
            )
        if newer.record and newer.record.meta_checksum != newer.checksum:
            raise DamagedIndexError(f"meta page {newer.txn_id % 2} fails its checksum")
        self.page_bytes = newer.page_bytes
        return even, odd

    def copy_to(self, target: BinaryIO) -> None:
        """Copy the latest version. The caller's read transaction keeps its pages from reuse.

        LMDB's own copy needs the write lock, and deadlocks with a transaction that aborts.
        """
        offset = 2 * self.page_bytes
        while (meta_pages := self._read(0, offset)) != self._read(0, offset):
            pass  # a read overlapped a commit
        target.write(meta_pages)
        for start in range(offset, size := self.get_size(), _COPY_BYTES):
            target.write(self._read(start, min(_COPY_BYTES, size - start)))

    def write_commit_record(self, record: CommitRecord) -> None:
        """Write `record` with no sync. If it is lost, the pages of its commit are trusted."""
        data, offset = _COMMIT_RECORD.pack(*record), record.txn_id % 2 * self.page_bytes
        with suppress(OSError):  # the commit is durable, so it must not be reported as failed
            data += crc32(data).to_bytes(4, "little")
            os.pwrite(self._descriptor, data, offset + _META_PAGE.size)


@lru_cache(16)
def _parse_meta(data: bytes, number: int) -> MetaPage:
    *header, page_bytes, free_root, depth, main_root, txn_id = _META_PAGE.unpack_from(data)
    if header != [number, _META, _MAGIC, _DATA_VERSION] or not 0 < page_bytes <= _MAX_PAGE_BYTES:
        raise DamagedIndexError(f"meta page {number} has an invalid header")
    stored, checksum = (
        data[_META_PAGE.size : _META_READ_BYTES - 4],
        data[_META_READ_BYTES - 4 :][:4],
    )
    record = CommitRecord(*_COMMIT_RECORD.unpack(stored))
    if int.from_bytes(checksum, "little") != (crc32(stored) if any(record) else 0):
        raise DamagedIndexError(f"the commit record in meta page {number} fails its checksum")
    if record.txn_id > txn_id:
        raise DamagedIndexError(
            f"meta page {number} has transaction {txn_id}, but {record.txn_id} was committed"
        )
    current = record if record.txn_id == txn_id > 0 else None
    checksum_of_page = crc32(data[: _META_PAGE.size])
    return MetaPage(txn_id, main_root, depth, free_root, page_bytes, checksum_of_page, current)


class TreePage:
    """A branch or leaf page: nodes in key order. The first key of a branch is unused."""

    __slots__ = ("data", "is_leaf", "offsets", "words")

    def __init__(self, data: bytes, number: int) -> None:
        stored_number, flags, _ = _PAGE_HEADER.unpack_from(data)
        if stored_number != number or flags not in (BRANCH, LEAF):
            raise DamagedIndexError(f"tree page {number} has an invalid header")
        self.data, self.is_leaf, self.words = data, flags == LEAF, memoryview(data).cast("H")
        self.offsets = self.words[PAGE_HEADER_BYTES // 2 : self.words[GAP_OFFSET // 2] // 2]

    def _get_key_at(self, offset: int) -> bytes:
        return self.data[offset + 8 : offset + 8 + self.words[(offset >> 1) + 3]]

    def get_key(self, index: int) -> bytes:
        return self._get_key_at(self.offsets[index])

    def find_node(self, key: bytes, start: int = 0) -> int:
        """Return the index of the last node whose key is at most `key`, or else `start`."""
        return bisect_right(self.offsets, key, start + 1, key=self._get_key_at) - 1

    def get_child(self, index: int) -> int:
        offset = self.offsets[index]
        return int.from_bytes(self.data[offset : offset + 6], "little")

    def list_children(self) -> np.ndarray:
        """A data file has fewer than 2**32 pages, so the high bits of a child's number are 0."""
        words, starts = np.asarray(self.words), np.asarray(self.offsets) >> 1
        return words[starts] | words[starts + 1].astype(np.int64) << 16

    def get_entry(self, index: int) -> tuple[bytes, bytes | Overflow]:
        data, offset = self.data, self.offsets[index]
        size, flags, key_size = _NODE_HEADER.unpack_from(data, offset)
        start = offset + 8 + key_size
        key = data[offset + 8 : start]
        if flags & NODE_HAS_OVERFLOW:
            return key, Overflow(int.from_bytes(data[start : start + 8], "little"), size)
        return key, data[start : start + size]

"""A checksum for every page of LMDB's two trees, which LMDB itself would dereference unchecked.

The pages of a commit exist only after it, so their checksums cannot be stored in it. Each commit
stores the table of the previous one instead. Pages are copy-on-write, so a reachable page that is
not in that table is new, and its checksum is computed when the snapshot is loaded. The commit
record then verifies the whole table.
"""

import struct
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..errors import DamagedIndexError
from .page_checksums import NO_ENTRIES, PageChecksums, compute_checksum
from .pages import (
    FLAGS_OFFSET,
    LEAF,
    NO_PAGE,
    PAGE_HEADER_BYTES,
    CommitRecord,
    MetaPage,
    Overflow,
    PageFile,
    TreePage,
)

PAGE_LOG = "page_checksums"
"""The array that stores the table. An entry that occurs an odd number of times is in the table."""


class TableState(NamedTuple):
    """Each array holds entries of `page number << 32 | CRC-32`."""

    meta: MetaPage
    checksums: PageChecksums  # one for each tree page and free list value
    added: np.ndarray  # the entries that this commit added
    removed: np.ndarray  # the entries that it removed

    def make_record(self) -> CommitRecord:
        return CommitRecord(self.meta.txn_id, self.meta.checksum, self.checksums.checksum_sum)


@contextmanager
def report_malformed_pages() -> Iterator[None]:
    """Convert the errors of parsing pages whose checksums are not known yet."""
    try:
        yield
    except (IndexError, ValueError, RecursionError, struct.error) as error:
        raise DamagedIndexError(f"a tree page is malformed ({error})") from None


def _make_entry(number: int, data: bytes | memoryview) -> int:
    return number << 32 | compute_checksum(data)


def _make_checksum_error(number: int) -> DamagedIndexError:
    return DamagedIndexError(f"tree page {number} fails its checksum")


class PageTable:
    """The page checksums of the snapshot `txn_id`, given those of the previous snapshot."""

    def __init__(self, file: PageFile, txn_id: int, previous: PageChecksums) -> None:
        self.file, self._txn_id, self._previous = file, txn_id, previous
        self._lock = threading.Lock()
        self._state: TableState | None = None

    def load_state(
        self, meta: MetaPage | None = None, mapped: memoryview | None = None
    ) -> TableState:
        """Return the table. The first call must precede the next commit, or else pass `meta`.

        New pages are read from `mapped`, the file's memory map, if it is given.
        """
        if self._state:
            return self._state
        with self._lock, report_malformed_pages():
            if not self._state:
                self._state = self._compute_state(
                    meta or self.file.read_meta_pages()[self._txn_id % 2], mapped
                )
                self._previous = PageChecksums()
            return self._state

    def _compute_state(self, meta: MetaPage, mapped: memoryview | None) -> TableState:
        added: dict[int, int] = {}
        freed = NO_ENTRIES
        self._add_new_pages(meta.main_root, added, mapped)
        for leaf_number in self._add_new_pages(meta.free_root, added, mapped):
            leaf = TreePage(self.file.read_page(leaf_number), leaf_number)
            for key, value in map(leaf.get_entry, range(len(leaf.offsets))):
                if isinstance(value, Overflow):
                    number = value.page_number
                    if self._previous.get_checksum(number):
                        continue
                    data = self.file.read_overflow(value)
                    added[number], value = _make_entry(number, data), data[PAGE_HEADER_BYTES:]
                if int.from_bytes(key, "little") == meta.txn_id:
                    freed = np.frombuffer(value, np.int64)[1:]  # after their count
        checksums, new = self._previous.get_checksums(freed), np.array([*added.values()], np.int64)
        removed = (freed << 32 | checksums)[checksums != 0]
        state = TableState(meta, self._previous.apply_changes(new, removed), new, removed)
        if meta.record and meta.record != state.make_record():
            raise DamagedIndexError(f"a tree page of transaction {meta.txn_id} fails its checksum")
        return state

    def _add_new_pages(
        self, root: int, added: dict[int, int], mapped: memoryview | None
    ) -> list[int]:
        """Put the entry of each new page below `root` in `added`, and return the new leaves."""
        leaves: list[int] = []
        size, read_page = self.file.page_bytes, self.file.read_page
        level = [] if root == NO_PAGE or self._previous.get_checksum(root) else [root]
        while level:
            branches = []
            for number in level:
                if number in added:
                    raise DamagedIndexError(f"tree page {number} has two parents")
                data = mapped[number * size : number * size + size] if mapped else read_page(number)
                added[number] = _make_entry(number, data)
                if data[FLAGS_OFFSET] == LEAF:
                    leaves.append(number)
                else:
                    branches.append(TreePage(bytes(data), number).list_children())
            if not branches:
                break
            children = np.concatenate(branches)
            level = children[self._previous.get_checksums(children) == 0].tolist()
        return leaves

    def verify_page(self, number: int, data: bytes) -> None:
        checksums = (self._state or self.load_state()).checksums
        if checksums.get_checksum(number) != compute_checksum(data):
            raise _make_checksum_error(number)

    def verify_mapped_pages(self, numbers: list[int], mapped: memoryview) -> None:
        """Like `verify_page`, for the ascending `numbers` of pages in the file's memory map."""
        size, expected = self.file.page_bytes, self.load_state().checksums
        actual = [compute_checksum(mapped[n * size : n * size + size]) for n in numbers]
        is_corrupt = expected.get_checksums(np.array(numbers, np.int64)) != actual
        if is_corrupt.any():
            raise _make_checksum_error(numbers[is_corrupt.argmax()])

    def write_record(self) -> None:
        self.file.write_commit_record(self.load_state().make_record())

    def verify_removed_pages(self, verified_pages: Container[int]) -> None:
        """Verify the pages that the commit copied or freed, other than `verified_pages`.

        If one is corrupt, write an invalid commit record, so that its copy is never trusted.
        """
        state = self.load_state()
        for entry in state.removed.tolist():
            number = entry >> 32
            if (
                number in verified_pages
                or _make_entry(number, self.file.read_page(number)) == entry
            ):
                continue
            self.file.write_commit_record(state.make_record()._replace(table_checksum=0))
            raise _make_checksum_error(number)

"""Traverse LMDB's B+ trees, verifying each page before LMDB or this module dereferences it.

Every page on the path to a key matches its checksum, so a key that is not found is absent.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from .page_table import PageTable
from .pages import NO_PAGE, PAGE_HEADER_BYTES, MetaPage, Overflow, PageFile, TreePage
from .tree_search import TreeSearch, search_tree

_REBALANCED_NEIGHBORS = 2
"""How many leaves on each side of a deleted key are verified, since LMDB may merge them."""

_MIN_FILL = 1 / 3  # LMDB rebalances a leaf that is less than a quarter full
_MAX_NODE_OVERHEAD_BYTES = 20  # an offset, a header, padding and a value of 8 bytes
_MAX_CACHED_PAGES = 1024

MAX_KEY = b"\xff"
"""Above every stored key, since those start with an ASCII byte."""


class TreeReader:
    """The trees of one snapshot. A page that it has verified is trusted for its lifetime."""

    def __init__(self, file: PageFile, meta: MetaPage, table: PageTable | None) -> None:
        """With no `table`, nothing is verified. That is how the table itself is read."""
        self._file, self.meta, self._table = file, meta, table
        self.verified_pages: set[int] = set()
        self._pages: dict[int, TreePage] = {}  # branches, and leaves that `_find_leaf` returned
        self._delete_counts: Counter[int] = Counter()  # by leaf
        self._max_deleted_key_bytes = 0
        self._rebalanced_leaves: set[int] = set()
        self._last_leaf: tuple[bytes, bytes, int, TreePage] | None = None  # after its key range
        self._last_search: tuple[list[bytes], TreeSearch] | None = None

    def _read_page(self, number: int) -> TreePage:
        if cached := self._pages.get(number):
            return cached
        data = self._file.read_page(number)
        if self._table:
            self._table.verify_page(number, data)
        if not (page := TreePage(data, number)).is_leaf:
            self._pages[number] = page
            self.verified_pages.add(number)
        return page

    def _find_leaf(self, key: bytes) -> tuple[int, TreePage]:
        if (last := self._last_leaf) and last[0] <= key <= last[1]:
            return last[2:]
        number = self.meta.main_root
        while not (page := self._read_page(number)).is_leaf:
            number = page.get_child(page.find_node(key))
        self._last_leaf = page.get_key(0), page.get_key(-1), number, page
        if len(self._pages) < _MAX_CACHED_PAGES:
            self._pages[number] = page
        self.verified_pages.add(number)
        return number, page

    def verify_path(self, key: bytes) -> None:
        """Verify the pages that a lookup of `key` reads. Unlike `search`, it needs no kernel."""
        self._find_leaf(key)

    def search(self, keys: list[bytes], mapped: memoryview) -> TreeSearch:
        """Look up `keys` in the file's memory map, and verify the pages on their paths."""
        if self._last_search and self._last_search[0] == keys:  # an upsert reads, then writes them
            return self._last_search[1]
        meta = self.meta
        pages = np.frombuffer(mapped, np.uint8).reshape(-1, meta.page_bytes)
        result = search_tree(pages, meta.main_root, meta.main_depth, keys)
        self.verify_pages(result.paths, mapped)
        self._last_search = keys, result
        return result

    def verify_pages(self, paths: np.ndarray, mapped: memoryview) -> None:
        """Verify the pages that a kernel has visited in the file's memory map."""
        assert self._table
        if numbers := set(paths.ravel().tolist()) - self.verified_pages:
            self._table.verify_mapped_pages(sorted(numbers), mapped)
            self.verified_pages |= numbers

    def verify_overwrite(self, key: bytes) -> None:
        """Verify what LMDB reads to replace the value of `key`, which may be in overflow pages."""
        _, leaf = self._find_leaf(key)
        found_key, value = leaf.get_entry(leaf.find_node(key))
        if found_key == key and isinstance(value, Overflow):
            self._file.verify_overflow_header(value)

    def verify_neighbors(self, key: bytes) -> None:
        """Verify the pages that LMDB may rebalance after it deletes `key`."""
        number, _ = self._find_leaf(key)
        if number not in self._rebalanced_leaves:
            for step in (1, -1):
                leaves = self._iterate_leaves(self.meta.main_root, key, step)
                self.verified_pages.update(n for n, _ in islice(leaves, 1 + _REBALANCED_NEIGHBORS))
            self._rebalanced_leaves.add(number)

    def verify_small_deletes(self, keys: list[bytes], mapped: memoryview) -> None:
        """Verify what LMDB reads to delete `keys`, whose values have at most 8 bytes."""
        if self._last_search and set(self._last_search[0]) == set(keys):
            keys = self._last_search[0]  # a delete has looked them up in another order
        paths, leaf_bytes, _ = self.search(keys, mapped)
        self._delete_counts.update(leaves := paths[-1].tolist())
        self._max_deleted_key_bytes = max(self._max_deleted_key_bytes, *map(len, keys))
        counts = np.fromiter(map(self._delete_counts.get, leaves), np.int64, len(leaves))
        deleted_bytes = counts * (self._max_deleted_key_bytes + _MAX_NODE_OVERHEAD_BYTES)
        may_underflow = leaf_bytes - deleted_bytes < _MIN_FILL * self._file.page_bytes
        for i in np.flatnonzero(may_underflow).tolist():
            if leaves[i] not in self._rebalanced_leaves:
                self.verify_neighbors(keys[i])

    def verify_free_list(self) -> None:
        """Verify the tree of free pages. A wrong number in it would overwrite a live page."""
        if self._table and self.meta.free_root != NO_PAGE:
            for number, leaf in self._iterate_leaves(self.meta.free_root, None):
                self.verified_pages.add(number)
                for _, value in map(leaf.get_entry, range(len(leaf.offsets))):
                    if isinstance(value, Overflow):
                        self._table.verify_page(value.page_number, self._file.read_overflow(value))
                        self.verified_pages.add(value.page_number)

    def _iterate_leaves(
        self, number: int, key: bytes | None, step: int = 1
    ) -> Iterator[tuple[int, TreePage]]:
        """Yield the leaves below page `number`, from that of `key` in the direction of `step`."""
        if (page := self._read_page(number)).is_leaf:
            yield number, page
            return
        start = 0 if key is None else page.find_node(key)
        for index in range(start, len(page.offsets) if step > 0 else -1, step):
            yield from self._iterate_leaves(page.get_child(index), key, step)

    def iterate_entries(self, start_key: bytes) -> Iterator[tuple[bytes, bytes | Overflow]]:
        """Yield the keys from `start_key` on, with their values or where those are."""
        for _, leaf in self._iterate_leaves(self.meta.main_root, start_key):
            start = leaf.find_node(start_key)
            start += leaf.get_key(start) < start_key
            yield from map(leaf.get_entry, range(start, len(leaf.offsets)))

    def read_value(self, key: bytes) -> bytes | None:
        """Return a copy of the value of `key`, without calling LMDB."""
        found_key, value = next(self.iterate_entries(key), (None, b""))
        if found_key != key:
            return None
        if isinstance(value, Overflow):
            return self._file.read_overflow(value)[PAGE_HEADER_BYTES:]
        return value

"""Flip single bits in copies of an index, and compare what each copy answers with a dict."""

import multiprocessing
import shutil
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np

import spann
from spann.storage.pages import PAGE_HEADER_BYTES, Overflow, PageFile, TreePage

DIM = 8
FILTER = {"key": "group", "match": {"value": 1}}
NAMED_ERRORS = spann.DamagedIndexError, spann.UnsupportedError, spann.UnavailableError


def make_id(number):
    """Long string ids give a small index a tree of three levels."""
    return number if number % 2 else f"{number:04}" * 75


class FlipWorkload:
    """A small index with a history of writes. `rows` maps each id to its vector and payload."""

    def __init__(self, path, **settings):
        self.path, self._rng, self.rows = path, np.random.default_rng(0), {}
        ids, vectors, payloads = self._make_write(range(600), self.rows)
        with spann.Index.build(path, vectors, ids, payloads, "l2", **settings) as index:
            index.create_payload_index("group")
            index.tune(self._rng.normal(size=(300, DIM)))
            for _ in range(6):
                index.upsert(*self._make_write(self._rng.choice(700, 30, False), self.rows))
                deleted_ids = list(map(make_id, self._rng.integers(700, size=10).tolist()))
                index.delete(deleted_ids)
                self.rows = {id_: row for id_, row in self.rows.items() if id_ not in deleted_ids}
        self._queries = self._rng.normal(size=(4, DIM))
        self._written_rows = dict(self.rows)
        self._upsert = self._make_write(range(5, 800, 41), self._written_rows)
        self._deleted_ids = list(map(make_id, range(100, 140)))
        for id_ in self._deleted_ids:
            self._written_rows.pop(id_, None)
        with spann.Index.open(path) as index:
            self._hits = [hits.ids for hits in index.search_batch(self._queries)]

    def _make_write(self, numbers, rows):
        ids = [make_id(int(number)) for number in numbers]
        vectors = self._rng.normal(size=(len(ids), DIM)).astype(np.float32)
        payloads = [{"group": int(group)} for group in self._rng.integers(4, size=len(ids))]
        rows.update(zip(ids, zip(vectors, payloads, strict=True), strict=True))
        return ids, vectors, payloads

    def _check_reads(self, index, rows):
        """Assert that each read is right or raises a named error. Return the number of errors."""
        ids = list(map(make_id, range(800)))
        matches = [id_ for id_, (_, payload) in rows.items() if payload["group"] == 1]
        distances = np.linalg.norm([rows[id_][0] for id_ in matches] - self._queries[0], axis=1)

        def check_get():
            actual = [row and (row.vector.tobytes(), row.payload) for row in index.get(ids)]
            assert actual == [row and (row[0].tobytes(), row[1]) for row in map(rows.get, ids)]

        def check_scroll():
            actual = [row.id for row in index.scroll(limit=1000).rows]
            assert actual == sorted(rows, key=lambda id_: (isinstance(id_, str), id_))

        def check_count():
            assert index.count() == len(rows)

        def check_filter():
            assert index.count(FILTER) == len(matches)
            hits = index.search(self._queries[0], 5, filter=FILTER, exact=True)
            assert hits.ids == [matches[i] for i in distances.argsort()[:5]]

        def check_search():
            actual = [hits.ids for hits in index.search_batch(self._queries)]
            assert actual == self._hits if rows is self.rows else set(actual[0]) <= rows.keys()

        checks = check_get, check_scroll, check_count, check_filter, check_search
        return sum(map(_raises_named_error, checks))

    def check_copy(self, path):
        """Return "correct", "found by verify" or "found at open" for the index at `path`."""
        try:
            index = spann.Index.open(path, writable=True)
        except NAMED_ERRORS:
            return "found at open"
        with _close_without_settling(index):
            is_found = _raises_named_error(index.verify)
            error_count, is_written = self._check_reads(index, self.rows), False
            with suppress(*NAMED_ERRORS):
                index.upsert(*self._upsert)
                index.delete(self._deleted_ids)
                is_written = True
            if is_written:
                error_count += self._check_reads(index, self._written_rows)
        assert is_found or (is_written and not error_count), "verify missed a flip in live data"
        return "found by verify" if is_found else "correct"

    def run_flips(self, flips):
        """Check each (file, bit) in a child process, so that a crash fails only this test."""
        copy = shutil.copytree(self.path, self.path.with_name("intact"))
        assert self.check_copy(copy) == "correct"  # and the child inherits the loaded kernels
        shutil.rmtree(copy)
        context = multiprocessing.get_context("fork")
        with (
            warnings.catch_warnings(action="ignore"),  # Python warns of forking with threads.
            ProcessPoolExecutor(1, context, _set_workload, (self,)) as executor,
        ):
            return Counter(executor.map(_check_flip, flips))

    def list_files(self):
        return sorted(path for path in self.path.rglob("*") if path.is_file())


def _raises_named_error(function):
    try:
        function()
    except NAMED_ERRORS:
        return True
    return False


@contextmanager
def _close_without_settling(index):
    try:
        yield
    finally:
        index.backend.close(settle=False)


def _set_workload(workload):
    global _workload
    _workload = workload


def _check_flip(flip):
    (file, bit), path = flip, _workload.path
    copy = shutil.copytree(path, path.with_name("flipped"))
    try:
        flip_bit(copy / file.relative_to(path), bit)
        return _workload.check_copy(copy)
    except Exception as error:
        error.add_note(f"after flipping bit {bit} of {file}")
        raise
    finally:
        shutil.rmtree(copy)


def flip_bit(path, bit):
    with path.open("r+b") as file:
        file.seek(bit // 8)
        (value,) = file.read(1)
        file.seek(bit // 8)
        file.write(bytes([value ^ 1 << bit % 8]))


def list_structure_ranges(data_file):
    """Return {kind of LMDB structure: its byte ranges} for the latest snapshot of `data_file`."""
    file, ranges = PageFile(data_file, 0), defaultdict(list)
    meta = max(file.read_meta_pages(), key=lambda page: page.txn_id)
    ranges["meta page"].append(range(start := meta.txn_id % 2 * file.page_bytes, start + 172))
    pending = [("main", meta.main_root), ("free list", meta.free_root)]
    for tree, number in pending:
        page, start = TreePage(file.read_page(number), number), number * file.page_bytes
        lower, upper = page.words[6:8]
        kind = f"{tree} {'leaf' if page.is_leaf else 'branch'}"
        ranges["tree page header"].append(range(start, start + PAGE_HEADER_BYTES))
        ranges[kind] += [range(start, start + lower), range(start + upper, start + file.page_bytes)]
        if not page.is_leaf:
            pending += [(tree, child) for child in page.list_children().tolist()]
            ranges["child pointer"] += [range(start + o, start + o + 1) for o in page.offsets]
            continue
        for _, value in map(page.get_entry, range(len(page.offsets))):
            if isinstance(value, Overflow):
                offset = value.page_number * file.page_bytes
                ranges["overflow header"].append(range(offset, offset + 8))
                ranges["overflow header"].append(range(offset + 10, offset + PAGE_HEADER_BYTES))
    return ranges


def choose_bits(rng, ranges, count):
    """Return `count` random bits, each of a random one of the byte `ranges`."""
    chosen = [ranges[i] for i in rng.integers(len(ranges), size=count)]
    return [int(rng.integers(8 * span.start, 8 * span.stop)) for span in chosen]

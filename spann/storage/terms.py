"""Sorted pairs of a term and a row, which are the contents of a payload index.

A term is TERM_BYTES bytes, whose meaning is up to `filters`. An entry is a term followed by a
big-endian row number, so that entries sort as byte strings.
"""

from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap

TERM_BYTES = 18
TERM, ENTRY = np.dtype(f"S{TERM_BYTES}"), np.dtype(f"S{TERM_BYTES + 4}")
ENTRY_FIELDS = np.dtype([("term", TERM), ("row", ">u4")])
NO_ENTRIES = np.zeros(0, ENTRY)

TermRanges = np.ndarray
"""(2, ranges) TERM: the inclusive low and high bounds of disjoint ranges, in ascending order."""


def to_bitmap(rows: np.ndarray) -> BitMap:
    values = array("I")
    values.frombytes(rows.astype(np.uint32, order="C", copy=False).view(np.uint8).data)
    np.frombuffer(values, np.uint32).sort()  # unsorted insertion takes several times longer
    return BitMap(values)


def to_rows(bitmap: BitMap) -> np.ndarray:
    return np.frombuffer(bitmap.to_array(), np.uint32)


def parse_bitmap(stored: memoryview) -> BitMap:
    return BitMap.deserialize(stored)  # type: ignore[arg-type]  # it takes any buffer


def make_entries(terms: np.ndarray | list[bytes], rows: np.ndarray) -> np.ndarray:
    fields = np.empty(len(rows), ENTRY_FIELDS)
    fields["term"], fields["row"] = terms, rows
    return fields.view(ENTRY)


def find_run_bounds(is_new_run: np.ndarray) -> np.ndarray:
    """Return each run's start and the last one's end. `is_new_run` omits the first item."""
    return np.concatenate([[True], is_new_run, [True]]).nonzero()[0]


def merge_entries(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return, in order, the entries that occur an odd number of times in all of `arrays`."""
    entries = np.concatenate([NO_ENTRIES, *arrays])
    entries.sort(kind="stable")  # merges sorted runs in linear time
    if (is_distinct := entries[1:] != entries[:-1]).all():
        return entries
    bounds = find_run_bounds(is_distinct)
    return entries[bounds[:-1][np.diff(bounds) % 2 == 1]]


def make_ranges(ranges: Iterable[tuple[bytes, bytes]]) -> TermRanges:
    """Return those of the ascending (low, high) `ranges` that are not empty."""
    pairs = np.array([(low, high) for low, high in ranges if low <= high], TERM)
    return pairs.reshape(-1, 2).T.copy()


class Postings(NamedTuple):
    """Sorted entries, grouped by term."""

    terms: np.ndarray  # (terms,) TERM, ascending
    offsets: np.ndarray  # (terms + 1,) unsigned: the bounds of each term's slice of `rows`
    rows: np.ndarray  # uint32

    @staticmethod
    def from_entries(entries: np.ndarray) -> Postings:
        terms, rows = (entries.view(ENTRY_FIELDS)[name] for name in ("term", "row"))
        offsets = find_run_bounds(terms[1:] != terms[:-1])[: len(entries) + 1]
        return Postings(terms[offsets[:-1]], offsets.astype(np.uint32), rows.astype(np.uint32))

    @staticmethod
    def from_bytes(stored: memoryview) -> Postings:
        count = int.from_bytes(stored[:2], "little")
        offsets = np.frombuffer(stored, "<u2", count + 1, 2)
        terms = np.frombuffer(stored, TERM, count, 4 + 2 * count)
        return Postings(terms, offsets, np.frombuffer(stored, "<u4", -1, 4 + 20 * count))

    def to_bytes(self) -> bytes:
        header = len(self.terms).to_bytes(2, "little") + self.offsets.astype("<u2").tobytes()
        return header + self.terms.tobytes() + self.rows.tobytes()

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)

    def to_entries(self) -> np.ndarray:
        counts = self.offsets[1:] - self.offsets[:-1]
        return make_entries(self.terms.repeat(counts), self.rows)

    def select_rows(self, ranges: TermRanges) -> Iterator[np.ndarray]:
        """Yield the rows of the terms within each of `ranges`."""
        starts = self.offsets[self.terms.searchsorted(ranges[0])].tolist()
        stops = self.offsets[self.terms.searchsorted(ranges[1], "right")].tolist()
        spans = zip(starts, stops, strict=True)
        return (self.rows[start:stop] for start, stop in spans if start < stop)


def collect_rows(arrays: Iterable[np.ndarray]) -> BitMap:
    """Return the uint32 rows of all `arrays`, without keeping their buffers in memory."""
    return to_bitmap(np.frombuffer(b"".join(map(np.ndarray.tobytes, arrays)), np.uint32))

"""A set of rows whose size and operations are in proportion to its count, not to the index."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..kernels.bits import allocate_bits, count_bits, get_bits, list_set_bits, set_bits
from ..parallel import make_slices

MIN_WIDE_FRACTION = 1 / 64
"""For this fraction of the rows, a bitset is as large as a list of their numbers."""


class RowSet:
    """Rows below `row_count`. `values` is a uint64 bitset, or else ascending int64 row numbers."""

    def __init__(self, values: np.ndarray, row_count: int) -> None:
        self.values, self.row_count = values, row_count
        self.is_wide = values.dtype == np.uint64

    @staticmethod
    def from_rows(rows: np.ndarray, row_count: int) -> RowSet:
        """Return the ascending `rows`, of any integer dtype, in the smaller of the two forms."""
        if len(rows) <= MIN_WIDE_FRACTION * row_count:
            return RowSet(rows.astype(np.int64), row_count)
        bits = allocate_bits(row_count)
        for batch in make_slices(len(rows), 1 << 16):
            set_bits(bits, rows[batch].astype(np.int64), True)
        return RowSet(bits, row_count)

    @cached_property
    def count(self) -> int:
        return count_bits(self.values) if self.is_wide else len(self.values)

    def to_bits(self) -> np.ndarray:
        if self.is_wide:
            return self.values
        set_bits(bits := allocate_bits(self.row_count), self.values, True)
        return bits

    def list_rows(self, start: int = 0, stop: int = 2**62) -> np.ndarray:
        """Return the rows in [start, stop), in ascending order."""
        if self.is_wide:
            return list_set_bits(self.values, min(start, self.row_count), min(stop, self.row_count))
        return self.values[self.values.searchsorted(start) : self.values.searchsorted(stop)]

    def iterate_batches(self, size: int) -> Iterator[np.ndarray]:
        """Yield the rows in ascending batches of 1 to `size`."""
        for span in make_slices(self.row_count, 1 << 16 if self.is_wide else self.row_count + 1):
            rows = self.list_rows(span.start, span.stop)
            yield from (rows[batch] for batch in make_slices(len(rows), size))

    def has_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` is in the set, which must not be empty."""
        if self.is_wide:
            return get_bits(self.values, rows)
        return self.values.take(self.values.searchsorted(rows), mode="clip") == rows

    def select(self, bits: np.ndarray, value: bool) -> RowSet:
        """Return the rows whose bit in `bits` equals `value`."""
        if self.is_wide:
            bits = bits[: len(self.values)]
            return RowSet(self.values & (bits if value else ~bits), self.row_count)
        return RowSet(self.values[get_bits(bits, self.values) == value], self.row_count)

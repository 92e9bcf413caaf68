"""A mock of `rabitqlib` for the benchmark: an exact search, which a higher degree delays."""

import time
from pathlib import Path

import numpy as np


class SymqgIndex:
    def __init__(self, dim, *, max_degree, **_):
        self.max_degree = max_degree

    def add(self, data, *, num_threads):
        self.rows = data

    def save(self, path):
        with Path(path).open("wb") as file:
            np.savez(file, rows=self.rows, max_degree=self.max_degree)

    @classmethod
    def load(cls, path):
        with np.load(path) as arrays:
            index = cls(None, max_degree=int(arrays["max_degree"]))
            index.rows = arrays["rows"]
        return index

    def search(self, queries, k, ef_search, *, num_threads=1):
        """Rank by inner product, so the rows must have unit length."""
        time.sleep(0.002 * len(queries) * (self.max_degree > 32))
        return np.argpartition(-queries @ self.rows.T, k)[:, :k], None

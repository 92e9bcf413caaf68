"""The job that the runner sends to a worker, and the types that an adapter returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

import numpy as np

Search = Callable[[np.ndarray], Any]
"""Takes one query and returns the row numbers of its neighbors, or SPANN's Hits."""

BatchSearch = Callable[[np.ndarray], Any]
"""Takes a matrix of queries and returns the result of each, using up to `Job.threads` threads."""

MAX_SIZE_PER_BEAM = 40


class Setting(NamedTuple):
    label: str
    search: Search
    search_batch: Optional[BatchSearch] = None
    releases_gil: bool = False  # True if Python threads can run `search` in parallel


Sweep = Iterator[Setting]
"""Search settings. Each is timed before the iterator is advanced."""


@dataclass(frozen=True)
class Job:
    adapter: str
    directory: str
    base: str  # a big-ann file: an 8-byte header, then the rows
    dtype: str
    count: int
    dim: int
    metric: str
    threads: int
    queries: str = ""
    k: int = 10
    cold: bool = True
    threads_per_core: int = 1  # for throughput; the runner sets `threads` to the core count
    max_settings: int = 1000
    options: dict[str, Any] = field(default_factory=dict)

    def map_vectors(self) -> np.ndarray:
        return np.memmap(self.base, self.dtype, "r", offset=8, shape=(self.count, self.dim))

    def scale_sizes(self, *sizes: int) -> list[int]:
        """Scale candidate list `sizes`, which are tuned for k=10, to this job's k."""
        return [size * max(self.k, 10) // 10 for size in sizes]

    def make_beam_grid(
        self, beams: tuple[int, ...], sizes: tuple[int, ...]
    ) -> list[tuple[int, int]]:
        """Return pairs of a beam width and a scaled candidate list size, for a graph on disk.

        A narrow beam with a long list is omitted: it needs many rounds of reads, and saves few.
        """
        return [
            (beam, size)
            for beam in beams
            for size in self.scale_sizes(*(s for s in sizes if s <= MAX_SIZE_PER_BEAM * beam))
        ]

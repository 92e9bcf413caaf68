"""The reads that every query is made of."""

from collections.abc import Iterator
from typing import Any, Protocol

from ..config import SearchOptions
from ..results import Filter, Hits, Id, Page, Row


class PointReader(Protocol):
    """Reads a collection's points. Ids are valid already; queries and filters are not."""

    @property
    def dim(self) -> int: ...

    @property
    def metric(self) -> str: ...

    def search(self, query: Any, options: SearchOptions) -> Hits: ...

    def search_batch(self, queries: Any, options: SearchOptions) -> list[Hits]: ...

    def retrieve(self, ids: list[Id]) -> list[Row | None]: ...

    def count(self, filter_: Filter | None) -> int: ...

    def scroll(self, filter_: Filter | None, limit: int, offset: Id | None) -> Page: ...

    def is_excerpted(self, key: str) -> bool:
        """Return whether a hit's payload may have only a part of the value at `key`."""
        return False

    def sample_rows(self) -> list[Row]:
        """Return a uniform sample of at most a tenth of the points, and a few thousand."""


def iterate_pages(reader: PointReader, filter_: Filter | None, limit: int) -> Iterator[list[Row]]:
    """Yield every matching point in id order, `limit` at a time."""
    offset = None
    while True:
        rows, offset = reader.scroll(filter_, limit, offset)
        yield rows
        if offset is None:
            return

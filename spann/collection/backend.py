"""The interface between `Index` and a collection, whether it is local, sharded or over HTTP."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ..config import SearchOptions
from ..errors import RowNotFoundError, UnsupportedError
from ..ingest.queries import read_queries
from ..ingest.sources import FileInput
from ..ingest.vectors import VectorReader
from ..messages import Matrix
from ..query.executor import execute_query, load_query_model
from ..query.model import Query
from ..query.reader import PointReader
from ..results import Filter, Hits, Id, Page, Row, Stats
from .operations import Operation
from .schema import CollectionSchema


class FilterState(NamedTuple):
    """What the result of a filter depends on."""

    version_id: str
    """Changes with every write."""
    indexed_columns: tuple[str, ...]


class ScanResult(NamedTuple):
    keys: Matrix
    """For each query, ascending, the scores of its nearest rows times `get_score_sign`."""
    is_last: bool
    """Whether no row follows those that were scanned."""


class CollectionReader(PointReader, Protocol):
    """Use it in a `with` block, which releases its snapshot."""

    schema: CollectionSchema

    @property
    def dim(self) -> int:
        return self.schema.default_field.dim

    @property
    def metric(self) -> str:
        return self.schema.default_field.metric

    def encode(self, queries: Any) -> VectorReader:
        """Return the vectors of `queries`, which may be documents if there is an encoder."""
        return read_queries(queries, self.dim)

    def scan_rows(
        self, queries: np.ndarray, k: int, filter_: Filter | None, start: int, stop: int
    ) -> ScanResult:
        """Search exactly, on one core, among each shard's row numbers in `range(start, stop)`."""
        raise UnsupportedError("scan_rows needs the rows of a local or sharded index")

    def export(self, filter_: Filter | None) -> Iterator[Row]: ...

    def get_metadata(self) -> dict[str, Any]: ...

    def get_filter_state(self) -> FilterState: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        return


class CollectionWriter(Protocol):
    """The maintenance that needs the writer's lock. The methods are as in `Index`."""

    def settle(self) -> None: ...

    def optimize(self) -> None: ...

    def tune(self, queries: np.ndarray) -> None: ...


class CollectionBackend(CollectionReader, Protocol):
    """Any thread may call one. It is itself a reader, each of whose calls opens a new snapshot.

    Methods with no docstring are as in `Index`.
    """

    path: Path | None = None

    def open_reader(self, snapshot: bool = False) -> CollectionReader:
        """With `snapshot`, all of the reader's calls see the same writes.

        That is always so for one local file. On a router it makes writes wait. HTTP ignores it,
        and sends a whole query in one request instead.
        """

    def needs_snapshot(self, filter_: Filter | None) -> bool:
        """Return whether evaluating `filter_` takes several reads of the same version."""
        return False

    def query(self, queries: Sequence[Query]) -> list[Hits]:
        results = []
        for query in queries:
            model = load_query_model(query)
            with self.open_reader(
                query.needs_snapshot or self.needs_snapshot(query.filter)
            ) as reader:
                try:
                    results.append(execute_query(reader, query, model))
                except RowNotFoundError as error:
                    raise RowNotFoundError(
                        f"index {self.path and self.path.name!r}: {error}"
                    ) from None
        return results

    @property
    def schema(self) -> CollectionSchema:  # type: ignore[override]
        with self.open_reader() as reader:
            return reader.schema

    def search(self, query: Any, options: SearchOptions) -> Hits:
        with self.open_reader() as reader:
            return reader.search(query, options)

    def search_batch(self, queries: Any, options: SearchOptions) -> list[Hits]:
        with self.open_reader(self.needs_snapshot(options.filter)) as reader:
            return reader.search_batch(queries, options)

    def retrieve(self, ids: list[Id]) -> list[Row | None]:
        with self.open_reader() as reader:
            return reader.retrieve(ids)

    def count(self, filter_: Filter | None) -> int:
        with self.open_reader(self.needs_snapshot(filter_)) as reader:
            return reader.count(filter_)

    def scroll(self, filter_: Filter | None, limit: int, offset: Id | None) -> Page:
        with self.open_reader(self.needs_snapshot(filter_)) as reader:
            return reader.scroll(filter_, limit, offset)

    def export(self, filter_: Filter | None) -> Iterator[Row]:
        with self.open_reader(snapshot=True) as reader:
            yield from reader.export(filter_)

    def sample_rows(self) -> list[Row]:
        with self.open_reader() as reader:
            return reader.sample_rows()

    def get_metadata(self) -> dict[str, Any]:
        with self.open_reader() as reader:
            return reader.get_metadata()

    def get_filter_state(self) -> FilterState:
        with self.open_reader() as reader:
            return reader.get_filter_state()

    def apply_operation(self, operation: Operation) -> int:
        """Apply a write durably. Return how many points a delete or a payload update matched."""

    def apply_operations(self, operations: Sequence[Operation]) -> list[int]:
        """Apply writes in order, and stop at the first that fails."""
        return list(map(self.apply_operation, operations))

    def upsert_documents(self, ids: Any, documents: Any, payloads: Any) -> None:
        """Encode text or files, and upsert them. An `Operation` holds only vectors."""
        raise UnsupportedError(f"the index at {self.path} has no encoder")

    def upsert_files(self, files: FileInput) -> int:
        raise UnsupportedError("upsert_files needs an index from Index.open, not a remote one")

    def get_writer(self) -> CollectionWriter:
        """Take the writer's lock, unless this backend has it."""

    def stop_writing(self) -> None: ...

    def tune(self, queries: np.ndarray) -> None:
        self.get_writer().tune(queries)

    def measure_recall(
        self, k: int, targets: Sequence[float], query_count: int
    ) -> list[dict[str, float]]: ...

    def verify(self) -> None: ...

    def backup(self, path: Path, overwrite: bool) -> None: ...

    def get_stats(self) -> Stats: ...

    def close(self, settle: bool) -> None:
        """With `settle`, a writer first finishes its maintenance."""

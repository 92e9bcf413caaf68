"""The public class. It checks input, and passes each call to its backend.

In the examples, `index` holds the ids 0 to 3 at [0, 0], [1, 0], [2, 0] and [3, 0], with payloads
{"n": id}, under the metric "l2".
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from . import config, factory
from .collection import operations as ops
from .collection.backend import CollectionBackend
from .collection.recipe import Recipe, check_user_metadata
from .collection.schema import CollectionSchema
from .config import Dtype, IoMode, Metric, SearchOptions
from .dense.search.calibration import MAX_CALIBRATION_QUERIES, MIN_CALIBRATION_QUERIES
from .errors import InvalidInputError, UnsupportedError
from .filters.parser import check_key
from .ingest.documents import has_documents
from .ingest.entries import Columns
from .ingest.records import check_id, check_ids, check_list
from .ingest.sources import FileInput, open_source
from .ingest.text import use_encoding
from .ingest.vectors import is_empty_list
from .parallel import show_progress
from .query.lookalike.seeds import load_seed_ids
from .query.model import Lookalike, Nearest, Query, Related
from .results import Filter, Hits, Id, Page, Payload, Row, Stats
from .sparse.tokenizer import Tokenizer

PathLike = str | os.PathLike[str]


class Index:
    """A collection of vectors, from `build`, `create`, `open` or `spann.connect(url).open(name)`.

    Any thread may use it, and it is a context manager. Besides the errors that each method lists,
    any may raise `IndexClosedError`, `DamagedIndexError`, `StorageError` or, over HTTP,
    `RemoteError`. A write may also raise `ReadOnlyError`, or `IndexLockedError` if another
    handle is the writer.
    """

    def __init__(self, backend: CollectionBackend) -> None:
        self.backend = backend

    @staticmethod
    def open(
        path: PathLike, *, writable: bool | Literal["on demand"] = False, io: IoMode = "auto"
    ) -> Index:
        """Open an index.

        Args:
            path: Its directory.
            writable: True takes the writer's lock now, and "on demand" at the first write.
            io: "direct" bypasses the page cache, "cached" maps the file, and "auto" maps it if it
                fits in memory.

        Raises:
            IndexNotFoundError: `path` holds no index.
            UnsupportedError: Its format is newer than this version, or `io` is unavailable.

        Example:
            >>> with Index.open(index.path) as reader:
            ...     len(reader)
            4
        """
        settings = config.OpenSettings.parse(path=path, writable=writable, io=io)
        return Index(factory.open_backend(settings))

    @staticmethod
    def build(
        path: PathLike,
        vectors: Any = None,
        ids: Any = None,
        payloads: Any = None,
        metric: Metric | None = None,
        *,
        id: str | None = None,
        vector: str | None = None,
        text: str | None = None,
        image: str | None = None,
        file: str | None = None,
        as_text: Sequence[str] = (),
        column_formats: Mapping[str, str] | None = None,
        encoding: str | None = None,
        documents: Any = None,
        edges: PathLike | None = None,
        encoder: Any = None,
        encoder_settings: dict[str, Any] | None = None,
        memory: int | str | None = None,
        serving_memory: int | str | None = None,
        shards: int = 1,
        ray: str | None = None,
        copies: int | None = None,
        compact: bool = False,
        dtype: Dtype | None = None,
        metadata: dict[str, Any] | None = None,
        overwrite: bool = False,
        progress: bool = False,
    ) -> Index:
        """Build an index, which appears whole or not at all, and open it.

        Args:
            path: The directory to create.
            vectors: An array, nested lists, or the paths of vector files, tables, directories of
                documents or other indexes.
            ids: A sequence or a file of distinct ids. By default they are row numbers.
            payloads: A sequence or a JSON Lines file, with an object or None for each row.
            metric: "l2", "cosine" or "dot". It is required unless the input or encoder names one.
            id, vector: The columns of a table that hold the ids and the vectors.
            text, image, file: The column of a table that holds what to encode.
            as_text: CSV columns to keep as they are typed.
            column_formats: The format of CSV columns that are ambiguous, by name: "decimal-point",
                "decimal-comma", "day-first" or "month-first". "day-first:1930" reads two-digit
                years as 1930 to 2029.
            encoding: The encoding of text files that have no byte-order mark. By default, UTF-8.
            documents: A list of texts or files to encode, in place of `vectors`.
            edges: A table of links between records, for an encoder that takes them.
            encoder: An encoder's name, or a model's name or directory.
            encoder_settings: The encoder's own settings.
            memory: RAM for the build, in bytes or as text such as "8GB". By default, half.
            serving_memory: RAM for searching, in the same form.
            shards: How many shards to partition the rows into.
            ray: The address of a Ray cluster on which to build the shards.
            copies: How many posting lists hold each row, from 1 to 24.
            compact: Whether to use less disk space, and search more slowly.
            dtype: The type to store. By default it is the input's, or else float32.
            metadata: The application's own JSON settings.
            overwrite: Whether to replace an index at `path`.
            progress: Whether to show progress bars.

        Returns:
            The index, which takes the writer's lock at its first write.

        Raises:
            InvalidInputError: The input or a setting is invalid, or a memory budget is too small.
            IndexExistsError: `path` is taken.

        Example:
            >>> with Index.build("shop", [[0, 1], [1, 0]], ["a", "b"], metric="cosine") as shop:
            ...     shop.search([1, 0.1], k=1).ids
            ['b']
        """
        names = {"id": id, "vector": vector, "text": text, "image": image, "file": file}
        columns = Columns.parse(as_text=as_text, column_formats=column_formats or {}, **names)
        files = FileInput(vectors, ids, payloads, columns, Path(edges) if edges else None)
        inputs = factory.BuildSource(files, documents, encoder, encoder_settings)
        sharding = config.ShardSettings.parse(shards=shards, ray=ray)
        budgets = {"memory": memory, "serving_memory": serving_memory}
        options = {
            "metric": metric,
            "copies": copies,
            "compact": compact or None,  # by default, as in the source indexes
            "metadata": metadata,
            **budgets,
        }
        with show_progress(progress), use_encoding(encoding):
            factory.build_collection(Path(path), inputs, sharding, dtype, overwrite, **options)
        return Index.open(path, writable="on demand")

    @staticmethod
    def create(
        path: PathLike,
        dim: int | None = None,
        metric: Metric | None = None,
        *,
        encoder: Any = None,
        encoder_settings: dict[str, Any] | None = None,
        dtype: Dtype = "float32",
        serving_memory: int | str | None = None,
        compact: bool = False,
        metadata: dict[str, Any] | None = None,
        overwrite: bool = False,
    ) -> Index:
        """Create an empty index, and open it for writing.

        Args:
            dim: The vectors' dimension. Give either this or `encoder`.
            path, metric, encoder, encoder_settings, dtype, serving_memory, compact, metadata,
                overwrite: As in `build`.

        Raises:
            InvalidInputError: A setting is invalid.
            IndexExistsError: `path` is taken.

        Example:
            >>> with Index.create("empty", 384, "cosine") as empty:
            ...     len(empty), empty.dim
            (0, 384)
        """
        options: dict[str, Any] = {"metric": metric, "metadata": metadata}
        options |= {"serving_memory": serving_memory, "compact": compact}
        if encoder is None:
            shape = config.CreateSettings.parse(dim=dim, dtype=dtype)
            options["vectors"] = np.zeros((0, shape.dim), shape.dtype)
        elif dim is None:
            options |= {"documents": [], "encoder": encoder, "dtype": dtype}
        else:
            raise InvalidInputError("dim: the encoder sets it, so pass only one of them")
        Index.build(path, encoder_settings=encoder_settings, overwrite=overwrite, **options)
        return Index.open(path, writable=True)

    @property
    def path(self) -> Path:
        """The index's directory. A remote index has none, and raises `UnsupportedError`."""
        if self.backend.path is None:
            raise UnsupportedError("path: a remote index has no directory")
        return self.backend.path

    @property
    def schema(self) -> CollectionSchema:
        """The vector fields and the payload indexes."""
        return self.backend.schema

    @property
    def dim(self) -> int:
        """The vectors' dimension."""
        return self.schema.default_field.dim

    @property
    def dtype(self) -> str:
        """The type in which vectors are stored."""
        return self.schema.default_field.dtype

    @property
    def metric(self) -> Metric:
        """One of "l2", "cosine" and "dot"."""
        return self.schema.default_field.metric

    @property
    def recipe(self) -> Recipe | None:
        """How documents are encoded, or None if there is no encoder."""
        return self.schema.default_field.recipe

    def search(
        self,
        query: Any,
        k: int = 10,
        recall: float | None = None,
        filter: Filter | None = None,
        exact: bool = False,
        *,
        nprobe: int | None = None,
        with_payloads: bool = True,
        partial: bool = False,
    ) -> Hits:
        """Find the `k` nearest rows. Give at most one of `recall`, `nprobe` and `exact`.

        Args:
            query: A vector or, with an encoder, a text or a file.
            k: How many rows to return.
            recall: The mean recall to reach. By default it is 0.95.
            filter: A condition on payloads and ids, in Qdrant's JSON form.
            exact: Whether to score every row.
            nprobe: A fixed number of posting lists to read.
            with_payloads: False saves a round of reads when the ids are integers.
            partial: Whether to answer without the shards that are down.

        Raises:
            InvalidInputError: The query, the filter or a setting is invalid.
            UnavailableError: A shard that is needed is down, and `partial` is false.

        Example:
            >>> hits = index.search([0, 0], k=2, filter={"key": "n", "range": {"gt": 0}})
            >>> hits.ids, hits.scores
            ([1, 2], [1.0, 2.0])
        """
        options = k, recall, nprobe, exact, filter, with_payloads, partial, None
        # The named tuple's own constructor is Python code, and every call counts here.
        return self.backend.search(query, tuple.__new__(SearchOptions, options))

    def search_batch(
        self,
        queries: Any,
        k: int = 10,
        recall: float | None = None,
        filter: Filter | None = None,
        exact: bool = False,
        *,
        nprobe: int | None = None,
        with_payloads: bool = True,
        partial: bool = False,
        encoding: str | None = None,
    ) -> list[Hits]:
        """Return what `search` would for each query, using all cores.

        Args:
            queries: An array, a file or, with an encoder, a list of texts or files.
            k, recall, filter, exact, nprobe, with_payloads, partial: As in `search`.
            encoding: As in `build`, for a text file.

        Raises:
            InvalidInputError: A query, the filter or a setting is invalid.

        Example:
            >>> [hits.ids for hits in index.search_batch([[0, 0], [9, 0]], k=1)]
            [[0], [3]]
        """
        options = SearchOptions(k, recall, nprobe, exact, filter, with_payloads, partial)
        with use_encoding(encoding):
            return self.backend.search_batch(queries, options)

    def execute_queries(self, queries: Sequence[Query]) -> list[Hits]:
        """Run query trees, each on one snapshot. The trees may change between releases.

        Args:
            queries: Trees of the nodes in `spann.query.model`.

        Raises:
            InvalidInputError: A vector, a filter or a setting is invalid.
            RowNotFoundError: A query names an id that is not stored.

        Example:
            >>> from spann.query.model import Examples, Nearest, Query, Recommend
            >>> source = Nearest(target=Recommend(positive=Examples(ids=[0, 1])))
            >>> index.execute_queries([Query(source=source, k=1, offset=1)])[0].ids
            [3]
        """
        if not all(isinstance(query, Query) for query in queries):
            raise InvalidInputError(f"queries: expected a list of Query, received {queries!r:.80}")
        return self.backend.query(queries)

    def related(
        self,
        id: Id,
        k: int = 10,
        *,
        with_payloads: bool = True,
        partial: bool = False,
        **settings: Any,
    ) -> Hits:
        """Find the `k` records nearest to a stored one, which is left out.

        Args:
            id: The stored record's id.
            k, with_payloads, partial: As in `search`.
            **settings: `recall`, `filter`, `exact` and `nprobe`, as in `search`.

        Raises:
            RowNotFoundError: No record has this id.

        Example:
            >>> index.related(0, k=2).ids
            [1, 2]
        """
        source = Nearest.parse(target=Related(ids=[check_id(id)]), **settings)
        flags = {"with_payloads": bool(with_payloads), "partial": bool(partial)}
        query = Query.parse(source=source, k=k, **flags)
        return self.backend.query([query])[0]

    def lookalike(
        self,
        seeds: Any,
        k: int = 100,
        filter: Filter | None = None,
        *,
        with_payloads: bool = True,
        encoding: str | None = None,
        **settings: Any,
    ) -> Hits:
        """Rank the `k` records most like the seeds, which are left out. Scores are log-odds.

        Args:
            seeds: A list of ids, or the `Path` of a file of them.
            k, filter, with_payloads: As in `search`.
            encoding: As in `build`, for a text file.
            **settings: `model` is a directory from `train_metaheac` or, over HTTP, the name of one
                that the server has. `exact` scores every row. `skip_missing` ignores unknown seeds.

        Raises:
            RowNotFoundError: A seed is not stored, and `skip_missing` is false.

        Example:
            >>> index.lookalike([2, 3], k=1).ids
            [1]
        """
        with use_encoding(encoding):
            seed_ids = load_seed_ids(self.get, seeds)
        source = Lookalike.parse(seeds=seed_ids, filter=filter, **settings)
        return self.backend.query([Query.parse(source=source, k=k, with_payloads=with_payloads)])[0]

    def encode(self, queries: Any, *, encoding: str | None = None) -> np.ndarray:
        """Return the vectors that `search_batch` would search for.

        Args:
            queries, encoding: As in `search_batch`.

        Raises:
            InvalidInputError: A query is invalid, or the encoder cannot read it.

        Example:
            >>> index.encode([[1, 2]]).shape
            (1, 2)
        """
        with use_encoding(encoding):
            return self.backend.encode(queries).read_all("float32")

    def get(self, ids: Any) -> list[Row | None]:
        """Return the row for each id, or None where there is none.

        Args:
            ids: Integers, strings or UUIDs.

        Raises:
            InvalidInputError: An id is invalid.

        Example:
            >>> [row and row.payload for row in index.get([1, 99])]
            [{'n': 1}, None]
        """
        return self.backend.retrieve(check_ids(ids))

    def count(self, filter: Filter | None = None) -> int:
        """Return the number of records.

        Args:
            filter: If given, only the records that match it count.

        Raises:
            InvalidInputError: The filter is invalid.

        Example:
            >>> index.count({"key": "n", "range": {"gte": 2}})
            2
        """
        return self.backend.count(filter)

    def scroll(
        self, filter: Filter | None = None, *, limit: int = 100, offset: Id | None = None
    ) -> Page:
        """Return one page of rows in id order, integers first.

        Args:
            filter: If given, only the rows that match it.
            limit: The page's size.
            offset: The id to start from, which is the previous page's `next_offset`.

        Raises:
            InvalidInputError: An argument is invalid.

        Example:
            >>> page = index.scroll(limit=2, offset=1)
            >>> [row.id for row in page.rows], page.next_offset
            ([1, 2], 3)
        """
        start = None if offset is None else check_id(offset)
        return self.backend.scroll(filter, config.ScrollSettings.parse(limit=limit).limit, start)

    def export(self, filter: Filter | None = None) -> Iterator[Row]:
        """Yield the rows of one snapshot, in no set order. Over HTTP, each page has its own.

        Exhaust or drop the iterator: until then, a writer cannot reuse space.

        Args:
            filter: If given, only the rows that match it.

        Raises:
            InvalidInputError: The filter is invalid.

        Example:
            >>> sorted(row.id for row in index.export())
            [0, 1, 2, 3]
        """
        return self.backend.export(filter)

    def upsert(self, ids: Any, vectors: Any, payloads: Any = None) -> None:
        """Add or replace whole rows, all or none. They are durable and searchable on return.

        Args:
            ids: An id for each row. If one repeats, the last wins.
            vectors: An array or, with an encoder, a list of texts or files.
            payloads: A JSON object or None for each row.

        Raises:
            InvalidInputError: An id, a vector or a payload is invalid. Nothing was written.

        Example:
            >>> index.upsert(["new"], [[9, 9]], [{"n": 9}])
            >>> index.search([8, 8], k=1).ids
            ['new']
        """
        self.backend.get_writer()
        if is_empty_list(ids) and is_empty_list(vectors):
            return
        if has_documents(vectors) and self.recipe:
            if ids is None:
                raise InvalidInputError("ids: expected one for each document, received none")
            self.backend.upsert_documents(ids, vectors, payloads)
        elif (source := open_source(vectors, ids, payloads, get_stored_formats=dict)).count:
            points = source.read_all(self.schema.default_field.spec)
            self.backend.apply_operation(ops.Upsert(*points))

    def upsert_files(
        self,
        files: Any,
        ids: Any = None,
        payloads: Any = None,
        *,
        edges: PathLike | None = None,
        encoding: str | None = None,
        progress: bool = False,
        **columns: Any,
    ) -> int:
        """Validate files of any size, then upsert them in atomic batches.

        Args:
            files: The paths of vector files, tables or directories of documents.
            ids, payloads, edges, encoding, progress: As in `build`.
            **columns: `id`, `vector`, `text`, `image`, `file`, `as_text` and `column_formats`, as
                in `build`. By default, a CSV column is read as it was before.

        Returns:
            The number of records.

        Raises:
            InvalidInputError: A file is invalid. Nothing was written.
            UnsupportedError: The index is remote.

        Example:
            >>> _ = Path("more.jsonl").write_text('{"id": 4, "vector": [4, 0]}')
            >>> index.upsert_files("more.jsonl")
            1
        """
        links = Path(edges) if edges else None
        inputs = FileInput(files, ids, payloads, Columns.parse(**columns), links)
        with show_progress(progress), use_encoding(encoding):
            return self.backend.upsert_files(inputs)

    def delete(self, ids: Any = None, *, filter: Filter | None = None) -> int:
        """Delete records, and return how many there were.

        Args:
            ids: The records' ids. Those that are not stored are ignored.
            filter: A condition, in place of `ids`. `{}` matches every record.

        Raises:
            InvalidInputError: Neither or both are given, or one is invalid.

        Example:
            >>> index.delete([0, 99])
            1
        """
        return self.backend.apply_operation(ops.Delete(_make_selector(ids, filter)))

    def update_payload(
        self,
        ids: Any = None,
        payload: Payload | None = None,
        *,
        filter: Filter | None = None,
        remove: Any = (),
        replace: bool = False,
        at: str | None = None,
    ) -> int:
        """Edit the payloads of records, and return how many there were.

        Args:
            ids, filter: The records, as in `delete`.
            payload: The top-level keys to set.
            remove: Keys to drop first, such as "a.b".
            replace: Whether `payload` becomes the whole payload, so that None clears it.
            at: The key of a nested object to set or replace, in place of the whole payload.

        Raises:
            InvalidInputError: An argument or a resulting payload is invalid. Nothing was written.

        Example:
            >>> index.update_payload([1], {"color": "red"}, remove=["n"])
            1
            >>> index.get([1])[0].payload
            {'color': 'red'}
        """
        edit = payload, check_list(remove, "remove"), replace, at
        return self.backend.apply_operation(ops.UpdatePayload(_make_selector(ids, filter), *edit))

    def create_payload_index(self, key: str, *, text: bool | Mapping[str, Any] = False) -> None:
        """Store a key's values sorted on disk, so that new filters on it are fast.

        Args:
            key: A payload key, such as "city" or "address.city".
            text: Whether to index its words, for text matches. A dict also sets how they are
                tokenized, by `tokenizer`, `lowercase`, `ascii_folding`, `min_token_len` and
                `max_token_len`. It replaces the key's previous options.

        Raises:
            InvalidInputError: The key or an option is invalid, or there are too many indexes.

        Example:
            >>> index.create_payload_index("n")
            >>> index.stats().payload_indexes
            ['n']
        """
        words = (
            Tokenizer.parse(**dict(text)) if isinstance(text, Mapping | Tokenizer) else bool(text)
        )
        self.backend.apply_operation(ops.CreatePayloadIndex(check_key(key), words))

    def drop_payload_index(self, key: str) -> None:
        """Drop a key's payload indexes, if it has any. Text matches revert to the default options.

        Args:
            key: As in `create_payload_index`.

        Raises:
            InvalidInputError: The key is invalid.

        Example:
            >>> index.drop_payload_index("n")
        """
        self.backend.apply_operation(ops.DropPayloadIndex(check_key(key)))

    def metadata(self) -> dict[str, Any]:
        """Return the application's own JSON settings. Do not modify them in place.

        Raises:
            UnsupportedError: The index is remote.

        Example:
            >>> index.metadata()
            {}
        """
        metadata = self.backend.get_metadata()
        return {key: value for key, value in metadata.items() if key != config.COLUMN_FORMATS_KEY}

    def set_metadata(self, values: dict[str, Any]) -> None:
        """Set top-level keys of the application's own settings.

        Args:
            values: JSON values by key.

        Raises:
            InvalidInputError: A value is not JSON, or a key is reserved.
            UnsupportedError: The index is remote.

        Example:
            >>> index.set_metadata({"owner": "search team"})
            >>> index.metadata()
            {'owner': 'search team'}
        """
        self.backend.apply_operation(ops.SetMetadata(check_user_metadata(values)))

    def settle(self) -> None:
        """Wait until every write is flushed into its posting lists, and calibration is current.

        Example:
            >>> index.settle()
            >>> index.stats().unfolded_entries
            0
        """
        self.backend.get_writer().settle()

    def optimize(self, *, progress: bool = False) -> None:
        """Rebuild from the live rows into the smallest file. Searches continue; writes wait.

        Args:
            progress: Whether to show progress bars.

        Raises:
            StorageError: The disk has no room for a second copy. The index is unchanged.

        Example:
            >>> index.optimize()
        """
        with show_progress(progress):
            self.backend.get_writer().optimize()

    def tune(self, queries: Any, *, encoding: str | None = None, progress: bool = False) -> None:
        """Calibrate on real queries in place of rows, now and at each later calibration.

        Args:
            queries: At least 50, as in `search_batch`. A sample of 2,000 is kept.
            encoding: As in `build`, for a text file.
            progress: Whether to show progress bars.

        Raises:
            InvalidInputError: The queries are too few, or invalid.

        Example:
            >>> index.tune(np.random.default_rng(0).normal(size=(100, 2)))
        """
        with use_encoding(encoding):
            sample = self.backend.encode(queries).read_sample(MAX_CALIBRATION_QUERIES)
        if (count := len(sample)) < MIN_CALIBRATION_QUERIES:
            raise InvalidInputError(
                f"expected at least {MIN_CALIBRATION_QUERIES} queries to tune on, received {count}"
            )
        with show_progress(progress):
            self.backend.tune(sample)

    def measure_recall(
        self, k: int = 10, targets: Sequence[float] = (0.8, 0.9, 0.95, 0.99), queries: int = 200
    ) -> list[dict[str, float]]:
        """Measure each recall target against exact search, on the calibration's own queries.

        Args:
            k: How many neighbors to search for.
            targets: The values of `recall` to try.
            queries: How many queries to use.

        Returns:
            For each target: `target`, `recall`, and the mean `ms`, `lists`, `bytes` and `shards`.
            It is empty if there are too few rows to take queries from.

        Raises:
            InvalidInputError: `k` or a target is invalid.

        Example:
            >>> index.measure_recall(targets=[0.9])
            []
        """
        return self.backend.measure_recall(k, targets, max(queries, 0))

    def verify(self, *, progress: bool = False) -> None:
        """Check every checksum, id and posting list.

        Args:
            progress: Whether to show progress bars.

        Raises:
            DamagedIndexError: At the first inconsistency.

        Example:
            >>> index.verify()
        """
        with show_progress(progress):
            self.backend.verify()

    def backup(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Make a consistent, verified copy, which is an index. Only with shards do writes wait.

        Args:
            path: The directory to create.
            overwrite: Whether to replace an index there.

        Raises:
            DamagedIndexError: The copy fails verification. `path` is unchanged.
            IndexExistsError: `path` is taken.
            UnsupportedError: The index is remote.

        Example:
            >>> index.backup("copy")
            >>> len(Index.open("copy"))
            4
        """
        self.backend.backup(Path(path), overwrite)

    def stats(self) -> Stats:
        """Return the index's size and the state of its maintenance.

        Example:
            >>> index.stats().count
            4
        """
        return self.backend.get_stats()

    def stop_writing(self) -> None:
        """Release the writer's lock now, without finishing maintenance. A write takes it again.

        Example:
            >>> index.stop_writing()
            >>> Index.open(index.path, writable=True).close()
        """
        self.backend.stop_writing()

    def close(self) -> None:
        """Finish the maintenance of its own writes, and release the files after running calls.

        Example:
            >>> index.close()
        """
        self.backend.close(settle=True)

    def __len__(self) -> int:
        return self.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.backend.close(settle=error_type is None)


def _make_selector(ids: Any, filter_: Filter | None) -> ops.Selector:
    return ops.Selector(None if ids is None else check_ids(ids), filter_)

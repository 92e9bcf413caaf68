"""Search and read records, given a reader of the rows that hold their passages."""

from collections.abc import Iterable, Iterator
from itertools import batched, chain
from typing import Any

import numpy as np

from ...config import SearchOptions
from ...errors import InvalidInputError
from ...filters.parser import parse_filter
from ...filters.paths import parse_key
from ...filters.rewrite import rewrite_filter
from ...ingest.documents import extract_documents
from ...ingest.queries import check_query
from ...ingest.records import check_ids
from ...ingest.vectors import VectorReader
from ...parallel import make_slices
from ...query.grouping import find_best_per_key
from ...query.reader import iterate_pages
from ...results import Filter, Hits, Id, Page, Payload, Row
from ...wire import to_json_value
from ..backend import CollectionReader, FilterState
from ..recipe import PASSAGE
from . import passages
from .encoding import Encoding
from .text_filters import RecordCache, TextFilterRewriter, is_text_key

_RECORDS_PER_BATCH, _RECORDS_PER_PAGE = 1024, 16_384
_MAX_FILTER_ROW_IDS = 1_000_000


class DocumentReader(CollectionReader):
    """A record's first row has the record's id, and stands for it outside searches."""

    def __init__(
        self,
        rows: CollectionReader,
        encoding: Encoding,
        cache: RecordCache,
    ) -> None:
        self.rows, self.schema, self.encoding = rows, rows.schema, encoding
        self._cache = cache
        self.text_field = encoding.recipe.field if encoding.recipe.is_text else None

    def __exit__(self, *exception: Any) -> None:
        self.rows.__exit__(*exception)

    def encode(self, queries: Any) -> VectorReader:
        documents = extract_documents(queries, self.encoding.recipe.is_text)
        vectors = queries if documents is None else self.encoding.encode_queries(documents)
        return self.rows.encode(vectors)

    def search(self, query: Any, options: SearchOptions) -> Hits:
        (vector,) = check_query(query, self.dim)
        row_options = self._to_row_options(options)
        hits = self.rows.search(vector, row_options)
        return self._group_by_record(hits, vector, row_options, options.with_payloads)

    def search_batch(self, queries: Any, options: SearchOptions) -> list[Hits]:
        row_options, with_payloads = self._to_row_options(options), options.with_payloads
        results = self.rows.search_batch([], row_options)  # validates the options
        for batch in self.encode(queries).read_chunks():
            for hits, vector in zip(self.rows.search_batch(batch, row_options), batch, strict=True):
                results.append(self._group_by_record(hits, vector, row_options, with_payloads))
        return results

    def _group_by_record(
        self, row_hits: Hits, vector: np.ndarray, options: SearchOptions, with_payloads: bool
    ) -> Hits:
        """Keep each record's best passage, and search for more rows until there are k records."""

        def search_rows(k: int, _: object) -> Hits:
            return self.rows.search(vector, options._replace(k=k))

        hits = find_best_per_key(search_rows, _get_keys, int(options.k), self.metric, row_hits)
        hits.ids, hits.group_keys = hits.group_keys or [], None
        if not with_payloads:
            hits.payloads = [None] * len(hits)
        for payload in filter(None, hits.payloads):
            for name in ("record", "cuts"):
                payload.get(PASSAGE, {}).pop(name, None)
        return hits

    def _to_row_options(self, options: SearchOptions) -> SearchOptions:
        """In the filter, a record's id stands for all of its rows."""
        total = 0

        def expand_ids(ids: Any) -> list[Id]:
            nonlocal total
            row_ids, distinct = list[Id](), list(dict.fromkeys(check_ids(ids)))
            for part in make_slices(len(distinct), _RECORDS_PER_BATCH):
                for first in filter(None, self.retrieve_first_rows(distinct[part])):
                    row_ids += passages.get_row_ids(first)
                    if total + len(row_ids) > _MAX_FILTER_ROW_IDS:
                        raise InvalidInputError(
                            f"filter: expected ids of at most {_MAX_FILTER_ROW_IDS:,} passages"
                        )
            total += len(row_ids)
            return row_ids

        filter_ = rewrite_filter(_check_filter(options.filter), "has_id", expand_ids)
        return options._replace(filter=self._rewrite_text(filter_), with_payloads=True)

    def _rewrite_text(self, filter_: Filter | None) -> Filter | None:
        if filter_ is None or self.text_field is None:
            return filter_
        return TextFilterRewriter(self.rows, self.text_field, self._cache).rewrite(filter_)

    def is_excerpted(self, key: str) -> bool:
        return self.text_field is not None and is_text_key(key, self.text_field)

    def to_first_row_filter(self, filter_: Filter | None) -> Filter | None:
        """Return a filter for the first row of each record that matches `filter_`."""

        def check_record_key(key: str) -> str:
            if parse_key(key)[0] == PASSAGE:
                raise InvalidInputError(
                    f"filter: {key!r} differs between passages, so only a search can test it"
                )
            return key

        if self.text_field is None:
            return filter_
        filter_ = rewrite_filter(_check_filter(filter_), "key", check_record_key)
        conditions: Any = [] if filter_ is None else self._rewrite_text(filter_)
        return {"must": conditions, "must_not": passages.LATER_PASSAGE_FILTER}

    def retrieve_first_rows(self, ids: list[Id]) -> list[Row | None]:
        rows = self.rows.retrieve(ids)
        return [row if row and not passages.is_passage_id(row.id) else None for row in rows]

    def iterate_first_rows(self, filter_: Filter | None) -> Iterator[Row]:
        pages = iterate_pages(self.rows, self.to_first_row_filter(filter_), _RECORDS_PER_PAGE)
        return chain.from_iterable(pages)

    def assemble_records(self, first_rows: Iterable[Row | None]) -> list[passages.Record | None]:
        return passages.assemble_records(first_rows, self.rows.retrieve, self.text_field)

    def _to_rows(self, first_rows: Iterable[Row | None]) -> list[Row]:
        return [record.to_row() for record in self.assemble_records(first_rows) if record]

    def retrieve(self, ids: list[Id]) -> list[Row | None]:
        records = self.assemble_records(self.retrieve_first_rows(ids))
        return [record and record.to_row() for record in records]

    def count(self, filter_: Filter | None) -> int:
        return self.rows.count(self.to_first_row_filter(filter_))

    def scroll(self, filter_: Filter | None, limit: int, offset: Id | None) -> Page:
        first_rows, next_offset = self.rows.scroll(self.to_first_row_filter(filter_), limit, offset)
        return Page(self._to_rows(first_rows), next_offset)

    def export(self, filter_: Filter | None) -> Iterator[Row]:
        first_rows = self.rows.export(self.to_first_row_filter(filter_))
        for batch in batched(first_rows, _RECORDS_PER_BATCH, strict=False):
            yield from self._to_rows(batch)

    def sample_rows(self) -> list[Row]:
        return self._to_rows(r for r in self.rows.sample_rows() if not passages.is_passage_id(r.id))

    def get_metadata(self) -> dict[str, Any]:
        return self.rows.get_metadata()

    def get_filter_state(self) -> FilterState:
        return self.rows.get_filter_state()


def _get_keys(row_id: Id, payload: Payload | None) -> list[Id]:
    return [passages.get_record_id(row_id, payload)]


def _check_filter(filter_: Filter | None) -> Filter | None:
    """Parse it before it is rewritten, so that an error names the caller's own fields."""
    if filter_ is not None:
        parse_filter(to_json_value(filter_, "filter"))
    return filter_

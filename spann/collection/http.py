"""A collection on a server, reached through its REST routes."""

import base64
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np

from .. import wire
from ..config import SearchOptions
from ..errors import IndexClosedError, InvalidInputError, UnsupportedError
from ..ingest.documents import extract_documents, is_document, read_file_bytes
from ..ingest.queries import check_query, read_queries
from ..ingest.records import check_list
from ..ingest.sources import batch_by_size, read_ids
from ..ingest.vectors import VectorReader
from ..messages import HitsList, decode_message, encode_message
from ..parallel import make_slices
from ..query.model import Query
from ..query.reader import iterate_pages
from ..results import Filter, Hits, Id, Page, Row, Stats
from ..storage.ids import align_rows
from . import operations as ops
from .backend import CollectionBackend, FilterState
from .recipe import Recipe
from .schema import DEFAULT_FIELD, CollectionSchema, DenseField

_HITS_PER_REQUEST, _DOCUMENTS_PER_REQUEST, _CHARACTERS_PER_REQUEST = 100_000, 1000, 500_000
_ROWS_PER_PAGE = 400

SendRequest = Callable[[str, str, Any], Any]
"""Takes a method, a path and a body. Returns the JSON result, or the bytes of a binary one."""


def quote_segment(text: str) -> str:
    """Escape one segment of a URL's path. Dots are escaped too, or ".." would leave it."""
    if not text:
        raise InvalidInputError("name: expected at least one character")
    return quote(text, safe="").replace(".", "%2E")


class HttpBackend(CollectionBackend):
    """Each request sees its own snapshot."""

    def __init__(self, send_request: SendRequest, name: str) -> None:
        self._send_request, self._name, self._is_closed = send_request, name, False
        self._prefix = f"/collections/{quote_segment(name)}"
        self._recipe = self.schema.default_field.recipe

    @cached_property
    def schema(self) -> CollectionSchema:  # type: ignore[override]
        form = self.request("GET", "/spann/form")
        recipe = Recipe.parse(**form["recipe"]) if "recipe" in form else None
        field = DenseField(form["dim"], form["dtype"], form["metric"], recipe)
        return CollectionSchema({DEFAULT_FIELD: field})

    def request(self, method: str, path: str, body: Any = None) -> Any:
        if self._is_closed:
            raise IndexClosedError(f"the remote index {self._name!r} is closed")
        return self._send_request(method, self._prefix + path, body)

    def open_reader(self, snapshot: bool = False) -> Self:
        return self

    def query(self, queries: Sequence[Query]) -> list[Hits]:
        body = encode_message(list(queries), list[Query])
        return decode_message(self.request("POST", "/spann/query", body), HitsList)

    def apply_operation(self, operation: ops.Operation) -> int:
        match operation:
            case ops.Upsert(ids, vectors, payloads, [], None):
                frame = wire.pack_frame(_make_upsert_header(ids, payloads), vectors)
                self.request("PUT", "/spann/points", frame)
            case ops.Delete(selector):
                body = {"points": selector.ids, "filter": selector.filter}
                return self.request("POST", "/points/delete", body)["count"]
            case ops.UpdatePayload(selector, payload, remove, replace, at, False):
                body = {"points": selector.ids, "filter": selector.filter}
                edit = {"payload": payload, "key": at, "remove": remove}
                method = "PUT" if replace else "POST"
                return self.request(method, "/points/payload", body | edit)["count"]
            case ops.CreatePayloadIndex(key, text):
                options = {} if isinstance(text, bool) else text.model_dump()
                schema = {"type": "text", **options} if text else "keyword"
                self.request("PUT", "/index", {"field_name": key, "field_schema": schema})
            case ops.DropPayloadIndex(key):
                self.request("DELETE", f"/index/{quote_segment(key)}")
            case _:
                raise UnsupportedError(f"{operation.kind} needs an index from Index.open")
        return 0

    def upsert_documents(self, ids: Any, documents: Any, payloads: Any) -> None:
        payloads = None if payloads is None else check_list(payloads, "payloads")
        header = _make_upsert_header(read_ids(ids), payloads)
        self.request("PUT", "/spann/points", _pack_documents(self.schema, header, documents))

    def get_writer(self) -> Self:
        return self

    def stop_writing(self) -> None:
        return  # the server holds the writer's lock

    def settle(self) -> None:
        self.request("POST", "/spann/settle")

    def optimize(self) -> None:
        self.request("POST", "/spann/optimize")

    def tune(self, queries: np.ndarray) -> None:
        self.request("POST", "/spann/tune", wire.pack_frame({}, queries))

    def measure_recall(
        self, k: int, targets: Sequence[float], query_count: int
    ) -> list[dict[str, float]]:
        body = {"k": k, "targets": targets, "queries": query_count}
        return self.request("POST", "/spann/recall", body)

    def verify(self) -> None:
        self.request("POST", "/spann/verify")

    def backup(self, path: Path, overwrite: bool) -> None:
        raise UnsupportedError(f"the index {self._name!r} is remote, so it has no backup")

    def get_filter_state(self) -> FilterState:
        raise UnsupportedError(f"the index {self._name!r} is remote; its server evaluates filters")

    def get_stats(self) -> Stats:
        return Stats(**self.request("GET", "/spann/stats"))

    def close(self, settle: bool) -> None:
        self._is_closed = True

    def _post_frame(self, path: str, body: Any) -> tuple[dict[str, Any], np.ndarray]:
        return wire.unpack_frame(self.request("POST", path, body))

    def _pack_queries(self, header: dict[str, Any], queries: Any, limit: int) -> Iterator[bytes]:
        """Yield frames of at most `limit` queries."""
        documents = self._recipe and extract_documents(queries, self._recipe.is_text)
        if documents is None:
            for batch in read_queries(queries, self.dim).read_chunks():
                for part in make_slices(len(batch), limit):
                    yield wire.pack_frame(header, batch[part])
            return
        sizes = ((item, len(item) if isinstance(item, str) else 1 << 16) for item in documents)
        for items in batch_by_size(sizes, _CHARACTERS_PER_REQUEST):
            for part in make_slices(len(items), min(limit, _DOCUMENTS_PER_REQUEST)):
                yield _pack_documents(self.schema, header, items[part])

    def encode(self, queries: Any) -> VectorReader:
        if self._recipe and extract_documents(queries, self._recipe.is_text):
            frames = self._pack_queries({}, queries, _DOCUMENTS_PER_REQUEST)
            queries = np.concatenate([self._post_frame("/spann/encode", f)[1] for f in frames])
        return super().encode(queries)

    def search(self, query: Any, options: SearchOptions) -> Hits:
        if self._recipe and self._recipe.is_text and isinstance(query, os.PathLike):
            raise InvalidInputError(f"the query: expected text or a vector, received {query!r}")
        queries = [query] if self._recipe and is_document(query) else check_query(query, self.dim)
        return self.search_batch(queries, options)[0]

    def search_batch(self, queries: Any, options: SearchOptions) -> list[Hits]:
        settings = options.parse_settings()
        filter_ = wire.to_json_value(options.filter, "filter")
        header = options._asdict() | dict(settings) | {"filter": filter_}
        del header["min_recall"]  # only the server sets it
        frames = self._pack_queries(header, queries, max(_HITS_PER_REQUEST // settings.k, 1))
        responses = (self._post_frame("/spann/search", frame) for frame in frames)
        return [hits for response in responses for hits in wire.unpack_hits(*response)]

    def retrieve(self, ids: list[Id]) -> list[Row | None]:
        return align_rows(wire.unpack_rows(*self._post_frame("/spann/get", {"ids": ids})), ids)

    def count(self, filter_: Filter | None) -> int:
        return self.request("POST", "/points/count", {"filter": filter_})["count"]

    def scroll(self, filter_: Filter | None, limit: int, offset: Id | None) -> Page:
        body = {"filter": filter_, "limit": limit, "offset": offset}
        header, vectors = self._post_frame("/spann/scroll", body)
        return Page(wire.unpack_rows(header, vectors), wire.untag_id(header["next_page_offset"]))

    def export(self, filter_: Filter | None) -> Iterator[Row]:
        return chain.from_iterable(iterate_pages(self, filter_, _ROWS_PER_PAGE))

    def sample_rows(self) -> list[Row]:
        raise UnsupportedError("a remote index cannot be sampled")

    def get_metadata(self) -> dict[str, Any]:
        raise UnsupportedError("metadata needs an index from Index.open, not a remote one")


def _make_upsert_header(ids: list[Id], payloads: list[Any] | None) -> dict[str, Any]:
    numbered = enumerate(payloads or ())
    values = [wire.to_json_value(payload, f"the payload of row {i}") for i, payload in numbered]
    return {"ids": list(map(wire.tag_id, ids)), "payloads": None if payloads is None else values}


def _pack_documents(schema: CollectionSchema, header: dict[str, Any], documents: Any) -> bytes:
    dim, _, _, recipe = schema.default_field

    def to_json(item: Any) -> Any:
        if not is_document(item):
            return check_query(item, dim)[0].tolist()
        if recipe and recipe.is_text and isinstance(item, str):
            return {"text": item}
        return {"file": base64.b64encode(read_file_bytes(item)).decode()}

    items = wire.to_json_value(list(map(to_json, documents)), "documents")
    return wire.pack_frame({**header, "documents": items}, np.zeros((0, 0)))

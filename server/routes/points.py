"""Routes that read and write points by id or by filter."""

from typing import Any

from ...collection.operations import Selector, UpdatePayload
from ...errors import InvalidInputError, RowNotFoundError
from ...ingest.records import check_ids
from ...ingest.tables import parse_id
from ...results import Row
from ..dialect import Collection
from ..inference import adopt_encoder, decode_inputs
from ..schemas import points as schemas
from ..schemas.common import COMPLETED, UpdateResult
from ..schemas.points import OutputSelector, PointSelector, Record
from .base import WRITE, CatalogDep, CollectionDep, create_router

router = create_router("points", "/collections/{name}/points")


@router.put("", openapi_extra=WRITE)
def upsert_points(
    catalog: CatalogDep, collection: CollectionDep, body: schemas.UpsertPoints
) -> UpdateResult:
    if (body.points is None) == (body.batch is None):
        raise InvalidInputError("body: expected either points or batch")
    if body.batch:
        ids, payloads = body.batch.ids, body.batch.payloads
        inputs = _unwrap_named_vector(collection, body.batch.vectors, "vectors")
    else:
        points = body.points or []
        ids, payloads = [point.id for point in points], [point.payload for point in points]
        inputs = [_unwrap_named_vector(collection, point.vector, "vector") for point in points]
    payloads = payloads and [payload or None for payload in payloads]
    adopt_encoder(catalog, collection, inputs)
    collection.index.upsert(collection.decode_ids(ids), decode_inputs(collection, inputs), payloads)
    return COMPLETED


@router.post("")
def retrieve_points(collection: CollectionDep, body: schemas.RetrievePoints) -> list[Record]:
    rows = collection.retrieve_rows(body.ids, body.with_vector)
    return [_make_record(collection, row, body) for row in rows]


@router.get("/{id:path}")
def get_point(collection: CollectionDep, id: str) -> Record:
    """An `id` of digits is the integer id if that exists, and otherwise the string id."""
    if not (rows := collection.retrieve_rows([id if id != id.strip() else parse_id(id), id], True)):
        raise RowNotFoundError(f"Not found: no point has the id {id!r}")
    return _make_record(collection, rows[0], OutputSelector(with_vector=True))


@router.post("/scroll")
def scroll_points(collection: CollectionDep, body: schemas.ScrollPoints) -> schemas.ScrollResult:
    rows, next_offset = collection.scroll_rows(body, body.with_vector)
    points = [_make_record(collection, row, body) for row in rows]
    return {"points": points, "next_page_offset": collection.encode_id(next_offset)}


@router.post("/count")
def count_points(collection: CollectionDep, body: schemas.CountPoints) -> schemas.CountResult:
    return {"count": collection.index.count(collection.decode_filter(body.filter))}


@router.post("/delete", openapi_extra=WRITE)
def delete_points(collection: CollectionDep, body: PointSelector) -> UpdateResult:
    selector = _decode_selector(collection, body)
    return {**COMPLETED, "count": collection.index.delete(selector.ids, filter=selector.filter)}


@router.post("/payload", openapi_extra=WRITE)
def set_payload(collection: CollectionDep, body: schemas.SetPayload) -> UpdateResult:
    """A null value removes its key, except with `verbatim`."""
    edit = {"payload": body.payload, "at": body.key, "remove": body.remove}
    return _update_payload(collection, body, **edit, remove_nulls=not collection.verbatim)


@router.put("/payload", openapi_extra=WRITE)
def overwrite_payload(collection: CollectionDep, body: schemas.SetPayload) -> UpdateResult:
    edit = {"payload": body.payload, "at": body.key, "remove": body.remove}
    return _update_payload(collection, body, **edit, replace=True)


@router.post("/payload/delete", openapi_extra=WRITE)
def delete_payload(collection: CollectionDep, body: schemas.DeletePayload) -> UpdateResult:
    return _update_payload(collection, body, remove=body.keys)


@router.post("/payload/clear", openapi_extra=WRITE)
def clear_payload(collection: CollectionDep, body: PointSelector) -> UpdateResult:
    return _update_payload(collection, body, replace=True)


def _make_record(collection: Collection, row: Row, selector: OutputSelector) -> Record:
    return {
        "id": collection.encode_id(row.id),
        "payload": collection.select_payload(row.payload, selector.with_payload),
        "vector": collection.select_vector(row.vector, selector.with_vector),
    }


def _unwrap_named_vector(collection: Collection, value: Any, field: str) -> Any:
    """Return `value`, or its one item if it is a dict by vector name."""
    by_name = value if isinstance(value, dict) else {"": value}
    if len(by_name) != 1:
        raise InvalidInputError(f"{field}: expected one vector, received {len(by_name)}")
    ((name, vector),) = by_name.items()
    collection.check_vector_name(name, field)
    return vector


def _decode_selector(collection: Collection, body: PointSelector) -> Selector:
    ids = None if body.points is None else check_ids(collection.decode_ids(body.points))
    return Selector(ids, collection.decode_filter(body.filter))


def _update_payload(collection: Collection, body: PointSelector, **edit: Any) -> UpdateResult:
    selector = _decode_selector(collection, body)
    count = collection.index.backend.apply_operation(UpdatePayload(selector, **edit))
    if count < len(set(selector.ids or ())) and not collection.verbatim:
        message = "Not found: some of the points do not exist; the others were updated"
        raise RowNotFoundError(message)
    return {**COMPLETED, "count": count}

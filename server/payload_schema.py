"""Translate between Qdrant's field indexes and a collection's payload indexes."""

from contextlib import suppress

from ..collection.recipe import PASSAGE_NUMBER
from ..collection.schema import PayloadIndex
from ..errors import DamagedIndexError, InvalidInputError
from ..sparse.tokenizer import Tokenizer
from .dialect import Collection
from .schemas.collections import FieldParams
from .schemas.common import JsonObject


def _list_payload_indexes(collection: Collection) -> list[PayloadIndex]:
    names = collection.index.backend.get_filter_state().indexed_columns
    return list(map(PayloadIndex.from_column_name, names))


def create_field_index(collection: Collection, key: str, params: FieldParams) -> None:
    options = params.model_dump(include=set(Tokenizer.model_fields), exclude_none=True)
    if params.type == "text":
        return collection.index.create_payload_index(key, text=options)
    if options:
        raise InvalidInputError(
            f"field_schema.{min(options)}: expected the type 'text', received {params.type!r}"
        )
    # In Qdrant a field has one index, so another type ends the options of its text index.
    indexes = () if collection.verbatim else _list_payload_indexes(collection)
    if any(index.key == key and index.text for index in indexes):
        collection.index.drop_payload_index(key)
    collection.index.create_payload_index(key)


def describe_payload_indexes(collection: Collection) -> dict[str, JsonObject]:
    """Return each indexed key's type and options, and how many points have a value there."""
    field_types, schema = collection.config.get("field_types", {}), dict[str, JsonObject]()
    for key, text in _list_payload_indexes(collection):  # a key's text index sorts last
        if key == PASSAGE_NUMBER and collection.index.recipe:  # rows have it, but no point does
            continue
        stored_type = field_types.get(key, "text")
        data_type = "text" if text else "keyword" if stored_type == "text" else stored_type
        schema[key] = {"data_type": data_type, "points": 0}
        with suppress(DamagedIndexError):  # the collection's status reports it
            schema[key]["points"] = collection.index.count({"key": key, "is_empty": False})
        if isinstance(text, Tokenizer):
            schema[key]["params"] = {"type": "text", **text.model_dump(exclude_none=True)}
    return schema

"""The stored form of IndexMetadata, which separates the points from their vector fields.

Points and the rows of every field share one number space. So IndexMetadata, Version and the
transactions are a view of the points together with one field, and are all that `dense` sees.
docs/file-format.md specifies the keys and arrays of further fields.
"""

from pydantic_core import from_json

from ..errors import UnsupportedError
from .version import IndexMetadata

_POINT_KEYS = {
    "row_count",
    "has_documents",
    "indexed_columns",
    "column_states",
    "metadata",
    "serving_memory",
    "journal_start",
    "page_log_version",
    "shapes",
}
"""Any other key belongs to a field. Both have a `count`, since a point may lack a field."""


def encode_metadata(meta: IndexMetadata) -> bytes:
    points = meta.model_dump_json(include={*_POINT_KEYS, "count"})
    dense = meta.model_dump_json(exclude=_POINT_KEYS)
    return f'{{"points":{points},"fields":[{{"name":"","number":0,"dense":{dense}}}]}}'.encode()


def decode_metadata(stored: bytes) -> IndexMetadata:
    """Refuse any other set of fields, which a write would leave inconsistent."""
    match from_json(stored):
        case {"points": points, "fields": [{"name": "", "number": 0, "dense": dense}]} if (
            points["count"] == dense["count"]
        ):
            return IndexMetadata.model_validate(points | dense)
        case other:
            names = [field["name"] for field in other.get("fields", ())]
            raise UnsupportedError(
                f"the index has the vector fields {names}, but this SPANN reads only one unnamed "
                "dense field that every point has; upgrade spann-search"
            )

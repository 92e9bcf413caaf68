"""The stored metadata separates the points from their vector fields."""

import json

import pytest
from support.oracle import make_embeddings

from spann.errors import UnsupportedError
from spann.storage.database import METADATA
from spann.storage.directory import IndexDirectory
from spann.storage.fields import decode_metadata


def test_only_one_unnamed_field_of_all_points_is_read(build_index):
    index = build_index(make_embeddings(10, 4), metadata={"large": 2**70, "ratio": 1.0})
    with index, IndexDirectory(index.path).begin_read() as txn:
        stored, meta = bytes(txn.read_value(METADATA)), txn.version.meta
    assert decode_metadata(stored).model_dump_json() == meta.model_dump_json()
    points, (field,) = json.loads(stored).values()
    assert points.keys() & field["dense"].keys() == {"count"} and "layout" in field["dense"]
    for other in (
        {"points": points, "fields": [field, field | {"name": "image", "number": 1}]},
        {"points": points | {"count": 11}, "fields": [field]},
    ):
        with pytest.raises(UnsupportedError, match=r"vector fields \[''.*upgrade"):
            decode_metadata(json.dumps(other).encode())

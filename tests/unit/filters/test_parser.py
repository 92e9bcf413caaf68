"""Validation of filters."""

import pytest

import spann


def make_nested_filter(levels):
    return {"must": [make_nested_filter(levels - 1)]} if levels else {}


@pytest.mark.parametrize(
    ("filter_", "message"),
    [
        ("colour = red", "expected a JSON object"),
        ({"colour": "red"}, "filter.colour: unknown"),
        ({"must": [{"key": "a"}]}, "filter.must.0: expected key together with"),
        ({"match": {"value": 1}}, "expected key"),
        ({"key": "a", "match": {"value": 1.5}}, "use range"),
        ({"key": "a", "match": {}}, "expected one of"),
        ({"key": "a..b", "match": {"value": 1}}, "expected a key"),
        ({"key": "a", "range": {"gt": "soon"}}, "ISO 8601"),
        ({"key": "a", "range": {"gt": 1, "lt": "2024-01-01"}}, "only numbers or only dates"),
        ({"key": "a", "geo_radius": {}}, "geo_radius: unknown or unsupported"),
        ({"has_id": [-1]}, "expected an id"),
        ({"must": [{"has_id": None}]}, "other than null"),
        ({"key": "a", "range": {"lt": None}}, "at least one bound"),
        (make_nested_filter(40), "levels of nesting"),
    ],
)
def test_invalid_filter_is_reported(index, queries, filter_, message):
    with pytest.raises(spann.InvalidInputError, match=message):
        index.search(queries[0], filter=filter_)

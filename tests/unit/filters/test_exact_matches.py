"""Filters on Unicode text, 64-bit numbers and dates, against a plain Python oracle."""

import random

import numpy as np
import pytest
from support.filter_oracle import is_match, make_filter, make_payload
from support.filters import shrink_payload_indexes

import spann


@pytest.fixture
def small_segments(monkeypatch):
    shrink_payload_indexes(monkeypatch)


def find_ids(index, filter_):
    return [row.id for row in index.scroll(filter_, limit=9999).rows]


def match_text(text, key="t"):
    return {"key": key, "match": {"text": text}}


def build_from_values(build_index, values):
    return build_index(np.ones((len(values), 1)), payloads=[{"t": value} for value in values])


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_random_filters_match_the_oracle(build_index, small_segments, is_indexed, shards):
    rng, match_counts = random.Random(2 * shards + is_indexed), set()
    payloads = [make_payload(rng) for _ in range(500)]
    vectors = np.random.default_rng(0).normal(size=(500, 4))
    with build_index(vectors, payloads=payloads, shards=shards) as index:
        for key in ("title", "number", "date") * is_indexed:
            index.create_payload_index(key, text=key == "title")
        for step in range(200):
            if step % 50 == 49:
                payloads[step] = make_payload(rng)
                index.update_payload([step], payloads[step], replace=True)
            filter_ = make_filter(rng)
            expected = [id_ for id_, payload in enumerate(payloads) if is_match(filter_, payload)]
            assert find_ids(index, filter_) == expected, filter_
            assert sorted(index.search(vectors[0], 500, filter=filter_).ids) == expected
            match_counts.add(len(expected))
    assert len(match_counts) > 70


def test_delete_by_word_keeps_a_word_with_another_vowel_sign(build_index):
    with build_from_values(build_index, ["दिन", "दान"]) as index:
        assert index.delete(filter=match_text("दिन")) == 1
        assert find_ids(index, None) == [1]


def test_integers_beyond_float64_compare_exactly(build_index):
    bound = 18 * 10**17 + 1
    with build_from_values(build_index, [bound, bound + 1, bound + 2, -(10**400)]) as index:
        assert find_ids(index, {"key": "t", "range": {"gt": bound}}) == [1, 2]
        assert find_ids(index, {"key": "t", "range": {"lte": np.uint64(bound + 1)}}) == [0, 1, 3]
        assert find_ids(index, {"key": "t", "range": {"gt": 1.8e18}}) == [0, 1, 2]


TEXTS = ["a cat", "the elephant", "Straße Łódź Ærø", "C++ user_id", "Йод दिन", "Cre\u0300me"]


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        ({}, {"a": [0], "lodz": [], "c": [3], "ID": [3], "crème": [5], "creme": [], "ele": []}),
        ({"ascii_folding": True}, {"lodz AERO": [2], "créme": [5], "иод": [], "दन": []}),
        ({"lowercase": False}, {"Straße": [2], "straße": [], "Crème": [5], "CAT": []}),
        (
            {"min_token_len": 2, "max_token_len": 5},
            {"a": [], "elephant": [], "x cat elephant": [0], "crème": [5]},
        ),
        ({"tokenizer": "whitespace"}, {"c++": [3], "c": [], "user": [], "STRASSE": [2]}),
        ({"tokenizer": "prefix"}, {"e": [1], "th ELE": [1], "elephant": [1], "elephants": []}),
        (
            {"tokenizer": "prefix", "min_token_len": 2, "max_token_len": 4},
            {"e": [], "el": [1], "elepxx": [1], "x cat": [0], "łó": [2]},
        ),
        ({"tokenizer": "multilingual"}, {"दिन йод": [4], "ele": []}),
    ],
)
def test_text_index_options_apply_until_dropped(build_index, small_segments, options, expected_ids):
    def find_all(index):
        return {text: find_ids(index, match_text(text)) for text in expected_ids}

    # The two copies of the texts are in different segments.
    with build_from_values(build_index, TEXTS + [None] * 122 + TEXTS) as index:
        expected = {text: ids + [128 + id_ for id_ in ids] for text, ids in expected_ids.items()}
        default_ids = find_all(index)
        index.create_payload_index("t", text={"min_token_len": 99})
        index.create_payload_index("t", text=options)
        assert find_all(index) == expected and len(index.schema.payload_indexes) == 1
        with spann.Index.build(index.path.with_name("rebuilt"), index.path) as rebuilt:
            assert find_all(rebuilt) == expected
        index.drop_payload_index("t")
        assert find_all(index) == default_ids and not index.schema.payload_indexes


def test_text_index_options_apply_inside_nested(build_index):
    with build_from_values(build_index, [[{"name": "Łódź"}], [{"name": "Kraków"}]]) as index:
        index.create_payload_index("t[].name", text={"ascii_folding": True})
        assert find_ids(index, {"nested": {"key": "t", "filter": match_text("lodz", "name")}}) == [
            0
        ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "code"}, "tokenizer: .*received 'code'"),
        ({"stopwords": "english"}, "stopwords"),
        ({"min_token_len": -1}, "min_token_len"),
        ({"min_token_len": 5, "max_token_len": 4}, "max_token_len: expected 5 or more"),
    ],
)
def test_invalid_text_index_options_are_refused(build_index, options, message):
    with build_from_values(build_index, ["a"]) as index:
        with pytest.raises(spann.InvalidInputError, match=message):
            index.create_payload_index("t", text=options)
        assert not index.schema.payload_indexes

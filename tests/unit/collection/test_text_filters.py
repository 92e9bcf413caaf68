"""Filters on the text of records that have several passages, against a plain Python oracle."""

import random
import sys
import uuid

import pytest
from support.filter_oracle import is_match, make_filter, make_query, make_text
from support.plugin import embed_text

import spann
from spann.collection.documents.text_filters import TextFilterRewriter
from spann.query.model import Groups, Nearest, Query, Vector

LONG_TEXT = "alpha " + "filler " * 30 + "omega"


def match_text(text):
    return {"key": "text", "match": {"text": text}}


def split_at_fixed_offsets(overlap):
    def split(_, text):
        return [(start, min(start + 20 + overlap, len(text))) for start in range(0, len(text), 20)]

    return split


@pytest.mark.parametrize(
    ("shards", "overlap", "is_indexed"), [(1, None, True), (1, 0, False), (2, 12, True)]
)
def test_random_filters_test_whole_records(
    plugin_encoder, tmp_path, monkeypatch, shards, overlap, is_indexed
):
    rng, match_counts = random.Random(overlap or 0), set()
    if overlap is not None:
        spann.encoders.load(plugin_encoder)
        monkeypatch.setattr(
            sys.modules["words_plugin"].Words, "split", split_at_fixed_offsets(overlap)
        )
    ids = [[n, str(n - 1), uuid.UUID(int=n)][n % 3] for n in range(150)]
    texts = {id_: make_text(rng, 30) for id_ in ids}

    def make_leaf(_):
        values = rng.sample(list(texts.values()), 9)
        matches = [{"value": values[0]}, {"any": values}, {"except": values}]
        return {"key": "text", "match": rng.choice(matches + [{"text": make_query(rng)}] * 6)}

    options = {"documents": list(texts.values()), "encoder": plugin_encoder, "shards": shards}
    with spann.Index.build(tmp_path / "index", ids=ids, **options) as index:
        assert index.stats().passages > 200
        if is_indexed:
            index.create_payload_index("text", text=True)
        for step in range(40):
            filter_ = make_filter(rng, make_leaf, depth=1)
            if step % 10 == 0:  # a cached result must not outlive a write
                index.count(filter_)
                texts |= (changes := {id_: make_text(rng, 30) for id_ in rng.sample(ids, 20)})
                index.upsert(list(changes), list(changes.values()))
            expected = {id_ for id_, text in texts.items() if is_match(filter_, {"text": text})}
            assert index.count(filter_) == len(expected), filter_
            assert {row.id for row in index.scroll(filter_, limit=999).rows} == expected
            assert {row.id for row in index.export(filter_)} == expected
            assert set(index.search("creme", 999, filter=filter_).ids) == expected
            match_counts.add(len(expected))
    assert len(match_counts) > 15


@pytest.fixture
def index(plugin_encoder, tmp_path):
    texts = [LONG_TEXT, "alpha", "filler " * 30, LONG_TEXT]
    with spann.Index.build(tmp_path / "index", documents=texts, encoder=plugin_encoder) as built:
        yield built


def test_must_not_excludes_a_long_record_in_every_call(index):
    filter_ = {"must_not": match_text("omega")}
    assert sorted(index.search("alpha", filter=filter_).ids) == [1, 2]
    assert sorted(index.search_batch(["alpha"], filter=filter_)[0].ids) == [1, 2]
    assert index.related(1, filter=filter_).ids == index.lookalike([1], filter=filter_).ids == [2]
    assert index.update_payload(payload={"n": 1}, filter=filter_) == 2
    assert index.delete(filter=filter_) == 2
    assert [row.payload for row in index.export()] == [{"text": LONG_TEXT}] * 2


def test_words_may_be_in_different_passages(index):
    assert sorted(index.search("alpha", filter=match_text("omega alpha")).ids) == [0, 3]
    assert index.count({**match_text("omega"), "is_empty": False, "has_id": [1, 3]}) == 1
    assert index.count({**match_text("omega"), "is_null": {"key": "text"}}) == 0
    assert index.count({"is_empty": {"key": "text"}}) == 0
    index.create_payload_index("text", text={"tokenizer": "prefix", "min_token_len": 2})
    assert index.count(match_text("om x al")) == 2


def test_groups_by_the_text_key_use_the_whole_text(index):
    source = Groups(source=Nearest(target=Vector(values=embed_text("alpha"))), key="text")
    (hits,) = index.execute_queries([Query(source=source, k=2)])
    groups = dict(zip(hits.ids, hits.group_keys, strict=True))
    assert groups == {1: "alpha", 0: LONG_TEXT, 3: LONG_TEXT}


def test_repeated_filter_reads_no_passages(index, monkeypatch):
    expected = index.search("alpha", filter=match_text("omega"))
    monkeypatch.delattr(TextFilterRewriter, "_list_records")
    assert index.search("alpha", filter=match_text("omega")) == expected

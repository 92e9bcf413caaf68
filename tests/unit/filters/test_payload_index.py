"""Payload indexes and filter caches under writes, against filters on payloads in a list."""

import random

import numpy as np
import pytest
from support.filters import KEYS, make_random_filter, make_random_payload, shrink_payload_indexes

import spann
from spann.filters import payload_index
from spann.filters.evaluator import ListSource
from spann.filters.parser import parse_filter
from spann.shard.writer import Writer
from spann.storage.database import COLUMN


def find_ids(index, filter_):
    return [row.id for row in index.scroll(filter_, limit=9999).rows]


def find_expected_ids(payloads, filter_):
    """`ListSource` has no index and no cache, and test_evaluator.py compares it with Qdrant."""
    ids = sorted(payloads)
    source = ListSource([payloads[id_] for id_ in ids], ())
    return [ids[position] for position in source.find_matches(parse_filter(filter_))]


def make_filter_without_ids(rng):
    while "has_id" in str(filter_ := make_random_filter(rng)):
        pass
    return filter_


def apply_random_write(rng, index, payloads):
    ids, action = rng.sample(range(900), rng.choice([1, 3, 40, 300])), rng.randrange(4)
    if action < 2:
        new = [make_random_payload(rng) if rng.random() < 0.9 else None for _ in ids]
        index.upsert(ids, np.ones((len(ids), 2)), new)
        payloads.update(zip(ids, new, strict=True))
    elif action == 2:
        index.update_payload(ids, new := make_random_payload(rng), replace=True)
        payloads.update(dict.fromkeys(payloads.keys() & ids, new))
    else:
        index.delete(ids)
        for id_ in ids:
            payloads.pop(id_, None)


@pytest.mark.parametrize("is_indexed", [False, True])
def test_new_and_cached_filters_follow_random_writes(build_index, monkeypatch, is_indexed):
    shrink_payload_indexes(monkeypatch)
    rng = random.Random(is_indexed)
    payloads = {id_: make_random_payload(rng) for id_ in range(600)}
    repeated_filters = [make_filter_without_ids(rng) for _ in range(8)]
    with (
        build_index(np.ones((600, 2)), payloads=list(payloads.values())) as index,
        spann.Index.open(index.path) as reader,
    ):
        for key in KEYS[:4] * is_indexed:
            index.create_payload_index(key)
            index.create_payload_index(key, text=True)
        for _ in range(40):
            apply_random_write(rng, index, payloads)
            new_filters = [make_filter_without_ids(rng) for _ in range(6)]
            for filter_ in rng.sample(repeated_filters, 4) + new_filters:
                assert find_ids(reader, filter_) == find_expected_ids(payloads, filter_), filter_
        index.verify()


def test_writes_between_the_steps_of_a_build_are_indexed(build_index, monkeypatch):
    shrink_payload_indexes(monkeypatch)
    rng, advance, step_count = random.Random(0), Writer.advance_index_build, 0
    payloads = {id_: make_random_payload(rng) for id_ in range(600)}
    filters = [{"key": "a", "is_empty": False}, {"key": "a", "range": {"gte": 1}}]

    def write_and_advance(writer):
        nonlocal step_count
        if (step_count := step_count + 1) < 20:
            apply_random_write(rng, index, payloads)
        for filter_ in filters:
            filter_ = {"must": [filter_], "must_not": {"has_id": [1000 + step_count]}}
            assert find_ids(index, filter_) == find_expected_ids(payloads, filter_)
        return advance(writer)

    monkeypatch.setattr(Writer, "advance_index_build", write_and_advance)
    monkeypatch.setattr("spann.shard.writer.find_unbuilt_column", lambda _: None)
    with build_index(np.ones((600, 2)), payloads=list(payloads.values())) as index:
        index.create_payload_index("a")
        assert step_count > 5
        for filter_ in filters:
            assert find_ids(index, filter_) == find_expected_ids(payloads, filter_)


def test_interrupted_build_is_finished_by_maintenance(build_index, monkeypatch):
    shrink_payload_indexes(monkeypatch)
    with build_index(np.ones((600, 2)), payloads=[{"n": n} for n in range(600)]) as index:
        with monkeypatch.context() as patch:
            patch.setattr(Writer, "advance_index_build", lambda _: False)
            index.create_payload_index("n")
            assert find_ids(index, {"key": "n", "range": {"gt": 597}}) == [598, 599]
        index.settle()
        with index.backend.rows.open_reader() as reader:
            meta = reader.executor.version.meta
        assert payload_index.find_unbuilt_column(meta) is None
        assert not any(meta.column_states["values of n"].level_sizes[:-1])
        assert find_ids(index, {"key": "n", "range": {"gt": 596}}) == [597, 598, 599]


def count_index_values(index):
    with index.backend.rows.open_reader() as reader:
        return sum(key.startswith(COLUMN) for key, _ in reader._txn.tree.iterate_entries(COLUMN))


@pytest.mark.parametrize("is_created_again", [False, True])
def test_interrupted_drop_is_finished_in_bounded_steps(build_index, monkeypatch, is_created_again):
    shrink_payload_indexes(monkeypatch)
    monkeypatch.setattr(payload_index, "DELETED_VALUES_PER_STEP", 2)
    monkeypatch.setattr("spann.shard.writer.find_unbuilt_column", lambda _: None)
    advance = Writer.advance_index_build
    with build_index(np.ones((600, 2)), payloads=[{"n": n} for n in range(600)]) as index:
        index.create_payload_index("n")
        value_count = count_index_values(index)
        with monkeypatch.context() as patch:
            patch.setattr(Writer, "advance_index_build", lambda writer: not advance(writer))
            index.drop_payload_index("n")
        assert count_index_values(index) == value_count - 2 > 0
        assert not index.stats().payload_indexes
        index.update_payload([598], {"n": 0})
        assert find_ids(index, {"key": "n", "range": {"gt": 597}}) == [599]
        if is_created_again:
            index.create_payload_index("n")
        else:
            monkeypatch.undo()
            index.settle()
        assert bool(count_index_values(index)) == is_created_again
        assert find_ids(index, {"key": "n", "range": {"gt": 596}}) == [597, 599]
        index.verify()


def test_update_to_an_equal_value_of_another_type_is_indexed(build_index):
    with build_index(np.ones((100, 1)), payloads=[{"t": 1}] * 100) as index:
        index.create_payload_index("t")
        index.update_payload([3], {"t": True})
        index.update_payload([4], {"t": 1.0})
        assert find_ids(index, {"key": "t", "match": {"value": True}}) == [3]
        assert index.count({"key": "t", "match": {"value": 1}}) == 98


def test_numbers_and_strings_at_the_limits_of_their_terms(build_index):
    values = [0, -0.0, 2**106, 2**106 + 1, -(2**70) - 1, -(2**70), "a" * 16, "a" * 17, "a\0", "a"]
    with build_index(np.ones((100, 1)), payloads=[{"t": value} for value in values] * 10) as index:
        index.create_payload_index("t")
        for position, value in enumerate(values):
            if type(value) is not float:
                assert index.count({"key": "t", "match": {"except": [value]}}) == 90
                ids = find_ids(index, {"key": "t", "match": {"value": value}})
                assert ids == list(range(position, 100, 10))
        assert index.count({"key": "t", "range": {"gte": 0, "lte": 0}}) == 20
        assert index.count({"key": "t", "range": {"lt": -(2**70)}}) == 10

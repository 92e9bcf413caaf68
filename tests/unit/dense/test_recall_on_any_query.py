"""The recall target holds for queries and regions that calibration has never seen."""

import shutil

import numpy as np
import pytest
from support.topics import UNUSUAL_KINDS, Topics, assert_recall_holds

import spann

QUERY_COUNT = 400
BUILT, NEW = range(100), range(100, 110)


@pytest.fixture(scope="module")
def built_topics(tmp_path_factory):
    topics, path = Topics(110), tmp_path_factory.mktemp("topics") / "index"
    labels = topics.rng.choice(BUILT, 20_000)
    rows = topics.sample_labeled(labels)
    spann.Index.build(path, rows, metric="l2").close()
    return path, rows, labels


@pytest.fixture
def topic_index(built_topics, tmp_path):
    """Yield a writable copy of the index, with its rows, their labels and a new sampler."""
    path, rows, labels = built_topics
    topics = Topics(110)
    topics.rng = np.random.default_rng(1)
    with spann.Index.open(shutil.copytree(path, tmp_path / "copy"), writable=True) as index:
        yield index, rows, labels, topics


def test_ordinary_queries_are_never_under_the_target(topic_index):
    index, rows, _, topics = topic_index
    assert_recall_holds(index, rows, topics.sample(QUERY_COUNT, BUILT), tolerance=0)


@pytest.mark.parametrize("kind", UNUSUAL_KINDS)
def test_queries_unlike_the_rows(topic_index, kind):
    index, rows, _, topics = topic_index
    assert_recall_holds(index, rows, topics.sample_unusual(kind, QUERY_COUNT, BUILT))


def test_new_topics_before_and_after_maintenance(topic_index):
    index, rows, _, topics = topic_index
    added, queries = topics.sample(1600, NEW), topics.sample(QUERY_COUNT, NEW)
    index.upsert(range(len(rows), len(rows) + len(added)), added)
    assert_recall_holds(index, np.vstack([rows, added]), queries)
    index.settle()
    assert_recall_holds(index, np.vstack([rows, added]), queries)


def test_deleted_region_before_and_after_maintenance(topic_index):
    index, rows, labels, topics = topic_index
    index.delete(np.flatnonzero(labels < 10).tolist())
    ids, queries = np.flatnonzero(labels >= 10), topics.sample(QUERY_COUNT, range(10))
    assert_recall_holds(index, rows[ids], queries, ids)
    index.settle()
    assert_recall_holds(index, rows[ids], queries, ids)


def test_random_deletes_before_maintenance(topic_index):
    index, rows, _, topics = topic_index
    is_deleted = topics.rng.random(len(rows)) < 0.45
    index.delete(np.flatnonzero(is_deleted).tolist())
    ids = np.flatnonzero(~is_deleted)
    assert_recall_holds(index, rows[ids], topics.sample(QUERY_COUNT, BUILT), ids)


def test_topics_upserted_in_sequence_into_an_empty_index(tmp_path):
    topics = Topics(100)
    rows = topics.sample_labeled(np.repeat(BUILT, 200))
    with spann.Index.create(tmp_path / "index", dim=64, metric="l2") as index:
        for start in range(0, len(rows), 200):
            index.upsert(range(start, start + 200), rows[start : start + 200])
        assert_recall_holds(index, rows, topics.sample(QUERY_COUNT, range(95, 100)))


@pytest.mark.parametrize(("item_count", "repeats"), [(1500, 10), (500, 50)])
def test_new_items_among_near_duplicates(build_index, item_count, repeats):
    topics = Topics(20, latent_dim=32, separation=0.3)
    rows = np.repeat(topics.sample(item_count, range(20)), repeats, axis=0)
    rows += 0.05 * topics.rng.normal(size=rows.shape)
    assert_recall_holds(build_index(rows), rows, topics.sample(QUERY_COUNT, range(20)))


def test_query_between_well_separated_clusters(build_index):
    topics = Topics(20, separation=4)
    rows = topics.sample(30_000, range(20))
    queries = (topics.sample(QUERY_COUNT, range(20)) + topics.sample(QUERY_COUNT, range(20))) / 2
    assert_recall_holds(build_index(rows), rows, queries)


def test_rows_with_no_structure(build_index):
    rows, queries = np.split(np.random.default_rng(0).normal(size=(30_400, 128)), [30_000])
    assert_recall_holds(build_index(rows, "cosine"), rows, queries)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_queries_between_near_duplicates_and_other_rows(build_index, metric):
    """At some weight the duplicates tie with the other rows, and neither may hide the other."""
    topics = Topics(20)
    rows, center = topics.sample(16_000, range(20)), topics.rng.normal(size=64)
    rows = np.vstack([rows, center + 0.01 * topics.rng.normal(size=(2500, 64))])
    index, others = build_index(rows, metric), topics.sample(QUERY_COUNT, range(20))
    for weight in (0.35, 0.45, 0.55):
        assert_recall_holds(index, rows, weight * center + (1 - weight) * others)


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_queries_opposite_to_non_negative_rows(build_index, metric):
    topics = Topics(100)
    rows, queries = (np.square(topics.sample(n, BUILT)) for n in (20_000, QUERY_COUNT))
    assert_recall_holds(build_index(rows, metric), rows, -queries)


def test_concentrated_write_is_in_its_own_lists_when_it_returns(topic_index):
    index, rows, _, topics = topic_index
    center, list_count = topics.rng.normal(size=64), index.stats().lists
    added = center + 0.01 * topics.rng.normal(size=(600, 64))
    index.upsert(range(len(rows), len(rows) + len(added)), added)
    index.stop_writing()  # so that no background maintenance follows
    assert index.stats().lists >= list_count + 10
    queries = 0.5 * center + 0.5 * topics.sample(QUERY_COUNT, BUILT)
    assert_recall_holds(index, np.vstack([rows, added]), queries)

"""The router holds the recall target for queries and regions that calibration has never seen."""

import shutil

import numpy as np
import pytest
from support.topics import UNUSUAL_KINDS, Topics, assert_recall_holds

import spann

QUERY_COUNT = 200
BUILT, NEW = range(60), range(60, 70)


@pytest.fixture(scope="module", params=[(4, "cosine"), (16, "l2")], ids=str)
def built_topics(request, tmp_path_factory):
    (shards, metric), path = request.param, tmp_path_factory.mktemp("topics") / "index"
    topics = Topics(70)
    labels = topics.rng.choice(BUILT, 12_000)
    rows, payloads = topics.sample_labeled(labels), [{"topic": n} for n in labels.tolist()]
    spann.Index.build(path, rows, payloads=payloads, metric=metric, shards=shards).close()
    return path, rows, labels


@pytest.fixture
def topic_index(built_topics, tmp_path):
    """Yield a writable copy of the index, with its rows, their labels and a new sampler."""
    path, rows, labels = built_topics
    topics = Topics(70)
    topics.rng = np.random.default_rng(1)
    with spann.Index.open(shutil.copytree(path, tmp_path / "copy"), writable=True) as index:
        yield index, rows, labels, topics
        index.stop_writing()  # skips the remaining maintenance


def assert_routed_recall_holds(index, rows, queries, ids=None, **options):
    """These shards are small enough to be scanned, so `filter` disables the check for lists."""
    assert_recall_holds(index, rows, queries, ids, **{"filter": None} | options)


def test_ordinary_queries_reach_the_target_on_few_shards(topic_index):
    index, rows, _, topics = topic_index
    queries = topics.sample(QUERY_COUNT, BUILT)
    assert_routed_recall_holds(index, rows, queries, tolerance=0)
    assert np.mean([hits.cost.shards for hits in index.search_batch(queries)]) < 1.7


@pytest.mark.parametrize("kind", UNUSUAL_KINDS)
def test_queries_unlike_the_rows(topic_index, kind):
    index, rows, _, topics = topic_index
    assert_routed_recall_holds(index, rows, topics.sample_unusual(kind, QUERY_COUNT, BUILT))


def test_filter_that_correlates_with_the_topic(topic_index):
    index, rows, labels, topics = topic_index
    ids, filter_ = np.flatnonzero(labels < 18), {"key": "topic", "range": {"lt": 18}}
    queries = topics.sample(QUERY_COUNT, BUILT)
    assert_routed_recall_holds(index, rows[ids], queries, ids, filter=filter_)


def test_new_topics(topic_index):
    index, rows, _, topics = topic_index
    added = topics.sample(1600, NEW)
    index.upsert(range(len(rows), len(rows) + len(added)), added)
    assert_routed_recall_holds(index, np.vstack([rows, added]), topics.sample(QUERY_COUNT, NEW))


def test_deleted_region(topic_index):
    index, rows, labels, topics = topic_index
    index.delete(np.flatnonzero(labels < 10).tolist())
    ids = np.flatnonzero(labels >= 10)
    assert_routed_recall_holds(index, rows[ids], topics.sample(QUERY_COUNT, range(10)), ids)


def test_new_items_among_near_duplicates(build_index):
    topics = Topics(20, latent_dim=32, separation=0.3)
    rows = np.repeat(topics.sample(800, range(20)), 10, axis=0)
    rows += 0.05 * topics.rng.normal(size=rows.shape)
    with build_index(rows, shards=6) as index:
        assert_routed_recall_holds(index, rows, topics.sample(QUERY_COUNT, range(20)))

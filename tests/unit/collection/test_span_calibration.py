"""Calibration of a text index on spans of its documents, and correction from live queries."""

import time

import numpy as np
import pytest
from support.documents import make_random_text
from support.plugin import embed_text
from support.waiting import wait_until

import spann
from spann.collection import audit
from spann.dense.search import planner


def make_topic_texts(rng, count, length):
    """Return `count` texts of one topic each, so that rows cluster and short queries do not."""
    word_numbers = rng.integers(12, size=(count, length)) + 7 * rng.integers(150, size=(count, 1))
    return [" ".join(f"w{n}" for n in row) for row in word_numbers]


def measure_recall(index, queries, **settings):
    pairs = zip(
        index.search_batch(queries, **settings),
        index.search_batch(queries, exact=True),
        strict=True,
    )
    return np.mean(
        [np.mean(np.array(hits.scores) >= exact_hits.scores[-1]) for hits, exact_hits in pairs]
    )


@pytest.fixture(scope="module")
def topic_index_path(plugin_encoder, tmp_path_factory):
    path = tmp_path_factory.mktemp("topics") / "index"
    texts = make_topic_texts(np.random.default_rng(0), 12_000, 8)
    spann.Index.build(path, documents=texts, encoder=plugin_encoder).close()
    return path


def test_built_sharded_and_incremental_indexes_calibrate_on_spans(
    plugin_encoder, topic_index_path, tmp_path
):
    rng = np.random.default_rng(1)
    queries = make_topic_texts(rng, 300, 6)
    incremental_index = spann.Index.create(tmp_path / "incremental", encoder=plugin_encoder)
    (tmp_path / "more.csv").write_text(
        "id,text\n"
        + "\n".join(map("{},{}".format, range(3000), make_topic_texts(rng, 3000, 8), strict=True))
    )
    incremental_index.upsert_files(tmp_path / "more.csv")
    assert incremental_index.recipe.sampled_rows < 2100  # Sampled once, not after each batch.
    with (
        incremental_index,
        spann.Index.open(topic_index_path) as built_index,
        spann.Index.build(tmp_path / "shards", topic_index_path, shards=2) as sharded_index,
    ):
        for index in (built_index, sharded_index, incremental_index):
            with index.backend.rows.open_reader() as reader:
                norms = np.linalg.norm(reader.get_tuning_queries(), axis=1)
            assert np.quantile(norms, 0.05) < np.linalg.norm(embed_text("a b c d"))
            assert measure_recall(index, queries) > 0.94


def test_typed_queries_are_audited_and_corrected(topic_index_path, monkeypatch):
    monkeypatch.setattr(planner, "_MISS_SCORE_AT_95", 3 * planner._MISS_SCORE_AT_95)
    make_params = planner.make_params  # The calibrated first round would nearly suffice alone.
    monkeypatch.setattr(planner, "make_params", lambda *values: make_params(*values[:3], lists=1))
    monkeypatch.setattr(audit, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(audit, "_TIME_SHARE", 1e6)
    rng = np.random.default_rng(2)
    unusual_queries = [make_random_text(rng, 9, 10**6) for _ in range(700)]
    with spann.Index.open(topic_index_path) as index:
        assert measure_recall(index, unusual_queries[:400], recall=0.8) < 0.7
        for query in unusual_queries[400:]:
            index.search(query, recall=0.8)
            time.sleep(audit._SAMPLE_INTERVAL_SECONDS)
        wait_until(lambda: index.stats().recall_audits)
        assert measure_recall(index, unusual_queries[:400], recall=0.8) > 0.77

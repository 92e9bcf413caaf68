"""Filter evaluation, against Qdrant's local engine."""

import random

import numpy as np
import pytest
from qdrant_client import QdrantClient, models
from support.filters import KEYS, make_random_filter, make_random_payload, shrink_payload_indexes

import spann


@pytest.mark.parametrize("indexed", [False, True])
def test_random_filters_match_qdrant(tmp_path, monkeypatch, indexed):
    shrink_payload_indexes(monkeypatch)
    rng = random.Random(0)
    payloads = [make_random_payload(rng) for _ in range(300)]
    oracle = QdrantClient(":memory:")
    oracle.create_collection("c", models.VectorParams(size=1, distance="Dot"))
    oracle.upsert("c", models.Batch(ids=list(range(300)), vectors=[[1]] * 300, payloads=payloads))
    with spann.Index.build(tmp_path / "i", np.ones((300, 1)), None, payloads, "dot") as index:
        for key in KEYS * indexed:
            index.create_payload_index(key)
            index.create_payload_index(key, text=True)
        match_counts = set()
        for _ in range(500):
            filter_ = make_random_filter(rng)
            points, _ = oracle.scroll("c", models.Filter(**filter_), limit=300, with_payload=False)
            matching_ids = [row.id for row in index.scroll(filter_, limit=300).rows]
            assert matching_ids == [point.id for point in points], filter_
            match_counts.add(len(matching_ids))
    assert len(match_counts) > 100

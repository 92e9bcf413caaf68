"""An upsert past the row or list limit of a data file is refused, and changes nothing."""

import pytest
from support.oracle import make_embeddings

import spann


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_LISTS"])
def test_upsert_past_a_limit_is_refused(build_index, monkeypatch, shards, limit):
    vectors = make_embeddings(3000, 8)
    monkeypatch.setattr(f"spann.shard.limits.{limit}", 700)
    with build_index(vectors[:600], shards=shards) as index:
        with pytest.raises(spann.InvalidInputError, match=r"more rows.*build with more shards"):
            index.upsert(range(3000), vectors)
        assert (len(index), index.get([600])) == (600, [None])
        index.upsert(range(610), vectors[:610])
        assert len(index) == 610
        index.verify()


def test_commit_with_an_unaddressable_list_is_refused(build_index, monkeypatch):
    with build_index(make_embeddings(600, 8)) as index:
        monkeypatch.setattr("spann.storage.transactions.MAX_LISTS", 1)
        with pytest.raises(spann.StorageError, match="cannot address"):
            index.delete([1])
        assert len(index) == 600

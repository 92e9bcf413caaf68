"""Look-alike search from seed ids."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import spann
from spann.query.lookalike import ranking
from spann.query.lookalike.regression import LogisticScorer
from spann.query.lookalike.selection import fit_default_scorer
from spann.storage.directory import IndexDirectory


def test_logistic_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    seeds, background = rng.normal(0.5, 0.7, (20, 6)), rng.normal(size=(300, 6))
    rows = np.concatenate([seeds, background]) - background.mean(0)
    rows /= np.sqrt(np.square(rows).sum(1).mean())
    features = np.column_stack([rows, (np.square(rows).sum(1) - 1) / 2, np.ones(320)])
    model = LogisticRegression(
        alpha=320 / 20, class_weight="balanced", fit_intercept=False, tol=1e-8
    )
    expected = model.fit(features, np.arange(320) < 20).decision_function(features[20:])
    np.testing.assert_allclose(LogisticScorer(seeds, background)(background), expected, atol=0.01)


@pytest.mark.parametrize("path_fixture", ["index_path", "sharded_index_path"])
@pytest.mark.parametrize("seed_count", [20, 200])
def test_approximate_lookalike_matches_exact_scoring(
    path_fixture, seed_count, request, rows, monkeypatch
):
    monkeypatch.setattr(ranking, "_MAX_SCANNED_ROWS", 0)
    monkeypatch.setattr(ranking, "_MIN_AUDIENCE", 0)
    seeds = np.square(rows - rows[7]).sum(1).argsort()[: 3 * seed_count : 3].tolist()
    filter_ = {"must_not": {"has_id": list(range(0, 20_000, 5))}}
    with spann.Index.open(request.getfixturevalue(path_fixture)) as index:
        hits, exact_hits = (index.lookalike(seeds, 200, filter_, exact=e) for e in (False, True))
        assert index.lookalike(seeds[::-1], 200, filter_) == hits
    assert hits.cost.reads > 0 == exact_hits.cost.reads
    assert len({*hits.ids} & {*exact_hits.ids}) >= 180
    assert hits.scores == sorted(hits.scores, reverse=True)
    assert len({*hits.ids} - {*seeds} - {*range(0, 20_000, 5)}) == 200


def make_clusters(dim, cluster_count, seed=0):
    """Return 6,000 rows and their cluster labels. Clusters 0 to 2 are tighter than the others."""
    rng = np.random.default_rng(seed)
    labels, centers = (
        rng.integers(cluster_count, size=6000),
        3 * rng.normal(size=(cluster_count, dim)),
    )
    noise = rng.normal(size=(6000, dim)) * np.where(labels < 3, 0.1, 1)[:, None]
    return (centers[labels] + noise).astype(np.float32), labels


@pytest.mark.parametrize(("dim", "cluster_count"), [(2, 5), (4, 30), (8, 60), (64, 30)])
@pytest.mark.parametrize("seed_count", [1, 5, 20, 80])
def test_tight_group_is_ranked_no_worse_than_by_its_mean(dim, cluster_count, seed_count):
    for seed in range(4):
        vectors, labels = make_clusters(dim, cluster_count, seed)
        members = np.flatnonzero(labels == 0)
        seeds = vectors[members[:seed_count]]
        scores = fit_default_scorer(seeds, vectors[-2000:])(vectors)
        distances = np.linalg.norm(vectors - seeds.mean(0), axis=1)
        actual, expected = (
            (labels[np.argsort(keys)[: len(members)]] == 0).mean() for keys in (-scores, distances)
        )
        assert actual >= expected


def test_diffuse_audience_keeps_the_regression():
    vectors = np.random.default_rng(0).normal(size=(3000, 32))
    scorer = fit_default_scorer(vectors[vectors[:, 0] > 1.5][:20], vectors[-2000:])
    assert isinstance(scorer, LogisticScorer)


@pytest.mark.parametrize(("metric", "shards"), [("l2", 1), ("l2", 2), ("cosine", 1), ("dot", 1)])
def test_audience_of_tight_groups_is_within_them(build_index, monkeypatch, metric, shards):
    monkeypatch.setattr(ranking, "_MIN_AUDIENCE", 0)
    vectors, labels = make_clusters(8, 60)
    with build_index(vectors, metric, shards=shards) as index:
        for group_count in (1, 3):
            seeds = np.flatnonzero(labels < group_count)[:20].tolist()
            hits = index.lookalike(seeds, 60)
            assert len(hits) == 60 and labels[hits.ids].max() < group_count
            assert min(hits.scores) > 0
            assert (hits.cost.reads > 0) == (metric != "dot")


def test_model_is_loaded_outside_a_read_transaction(build_index, monkeypatch):
    open_counts = []
    with build_index(np.eye(4)) as index:
        transactions = IndexDirectory(index.path).get_store().database.open_transactions
        monkeypatch.setattr(
            "spann.encoders.metaheac.adaptation.load_learner",
            lambda _: open_counts.append(len(transactions)),
        )
        assert len(index.lookalike([0], model="model")) == 3
    assert open_counts == [0]


def test_lookalike_on_a_tiny_cosine_index_and_with_invalid_seeds(build_index):
    index = build_index(np.array([[1, 0], [90, 1], [0.01, 0.001], [0, 0], [-1, 0]]), "cosine")
    assert index.lookalike([0, 0, 1]).ids == [2, 3, 4]
    assert index.lookalike(range(5)).ids == []
    assert index.lookalike([0], filter={"has_id": [0, 4]}).ids == [4]
    assert index.lookalike([0, 1, 9], skip_missing=True) == index.lookalike([0, 1])
    with pytest.raises(spann.RowNotFoundError, match="1 of 2 are not in the index, such as '0'"):
        index.lookalike([1, "0"])
    with pytest.raises(spann.RowNotFoundError, match="none of them"):
        index.lookalike([9], skip_missing=True)
    for invalid_seeds in ([], "0", [1.5]):
        with pytest.raises(spann.InvalidInputError, match="expected"):
            index.lookalike(invalid_seeds)

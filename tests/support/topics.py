"""Clustered synthetic vectors, and a check of the recall target for any queries."""

import numpy as np

UNUSUAL_KINDS = ("mean", "noisy", "gaussian", "unit length", "shifted")


class Topics:
    """A topic is a center plus a random subspace of 64 dimensions."""

    def __init__(self, count, latent_dim=16, separation=0.7, seed=0):
        self.rng = np.random.default_rng(seed)
        self.centers = separation * self.rng.normal(size=(count, 64))
        self.bases = self.rng.normal(size=(count, latent_dim, 64)) / np.sqrt(latent_dim)

    def sample_labeled(self, labels):
        latent = self.rng.normal(size=(len(labels), 1, self.bases.shape[1]))
        noise = 0.1 * self.rng.normal(size=(len(labels), 64))
        return (self.centers[labels] + (latent @ self.bases[labels])[:, 0] + noise).astype("f4")

    def sample(self, count, topic_range):
        return self.sample_labeled(self.rng.choice(topic_range, count))

    def sample_unusual(self, kind, count, topic_range):
        """Return queries of one of UNUSUAL_KINDS, which are unlike the rows."""
        first, second = self.sample(count, topic_range), self.sample(count, topic_range)
        return {
            "mean": (first + second) / 2,
            "noisy": first + self.rng.normal(size=first.shape),
            "gaussian": self.rng.normal(size=first.shape),
            "unit length": first / np.linalg.norm(first, axis=1, keepdims=True),
            "shifted": 0.6 * first + self.rng.normal(size=64),
        }[kind]


def find_exact_neighbors(rows, queries, metric, k):
    rows, queries = rows.astype(np.float64), queries.astype(np.float64)
    if metric == "cosine":
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    keys = (0.5 * np.square(rows).sum(axis=1) if metric == "l2" else 0) - queries @ rows.T
    nearest = np.argpartition(keys, k, axis=1)[:, :k]
    return np.take_along_axis(nearest, np.take_along_axis(keys, nearest, 1).argsort(1), 1)


def assert_recall_holds(index, rows, queries, ids=None, tolerance=0.02, **options):
    """Check k = 1, 10 and 100 at three targets. `ids` are those of `rows`, the live matches."""
    truth = find_exact_neighbors(rows, queries, index.metric, 100)
    truth = truth if ids is None else np.asarray(ids)[truth]
    for k, count in ((1, len(queries)), (10, len(queries)), (100, len(queries) // 5)):
        for target in (0.9, 0.95, 0.99):
            results = index.search_batch(queries[:count], k, recall=target, **options)
            pairs = zip(results, truth[:count, :k].tolist(), strict=True)
            recall = np.mean([len(set(hits.ids) & set(expected)) / k for hits, expected in pairs])
            assert recall >= target - tolerance, f"recall@{k} is {recall:.3f} for {target}"
            if target == 0.9 and k == 10 and "filter" not in options:
                assert any(hits.cost.postings for hits in results), "expected no exact scan"

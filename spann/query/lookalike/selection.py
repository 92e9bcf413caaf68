"""Choose the scorer for a query without a model, by how well each ranks a seed that is left out.

A regression against a sample of the index extrapolates: it can rank other clusters above a tight
group of seeds. Distance cannot, but it ignores what sets a diffuse audience apart.
"""

import numpy as np

from .regression import LogisticScorer, Scorer, fit_log_odds

_MAX_EXEMPLARS = 64
# A distance is used only if at most this fraction of the background outranks the median seed.
_MAX_MEAN_RANK, _MAX_EXEMPLAR_RANK = 0.25, 0.05
# In mean log rank: by how much exemplars must beat the mean, and the regression a distance.
_EXEMPLAR_MARGIN, _REGRESSION_MARGIN = 0.6, 0.1


class DistanceScorer:
    """Scores a vector by its Euclidean distance to the nearest of `centers`."""

    def __init__(
        self, centers: np.ndarray, seed_distances: np.ndarray, background: np.ndarray
    ) -> None:
        """`seed_distances` are leave-one-out. With `background`, they scale scores to log-odds."""
        self.centers = centers
        self._seed_distances = seed_distances
        background_distances = _compute_distances(background, centers).min(1)
        distances = np.concatenate([seed_distances, background_distances])
        self._offset, self._scale = distances.mean(), distances.std() or 1.0
        features = ((self._offset - distances) / self._scale)[:, None]
        slope, self._bias = fit_log_odds(features, len(seed_distances))[0]
        self._slope = max(slope, 1e-3)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        distances = _compute_distances(vectors, self.centers).min(1)
        return self._slope * (self._offset - distances) / self._scale + self._bias

    def rank_left_out(self, others: np.ndarray) -> np.ndarray:
        """Return how many of `others` outrank each seed, when that seed is left out."""
        distances = _compute_distances(others, self.centers).min(1)
        return _count_outranking(-self._seed_distances, -distances)

    def compute_gradient(self, vectors: np.ndarray) -> np.ndarray:
        return self.centers[_compute_distances(vectors, self.centers).argmin(1)] - vectors


def _compute_distances(vectors: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the distance from each of `vectors` to each of `centers`."""
    vectors, centers = vectors - centers[0].astype(np.float64), centers - centers[0]
    squares = np.einsum("nd,nd->n", vectors, vectors)[:, None] + np.square(centers).sum(1)
    return np.sqrt((squares - 2 * np.einsum("nd,kd->nk", vectors, centers)).clip(0))


def _count_outranking(seed_scores: np.ndarray, background_scores: np.ndarray) -> np.ndarray:
    return (background_scores > seed_scores[:, None]).sum(1)


def _compute_loss(ranks: np.ndarray) -> float:
    return np.log1p(ranks).mean()


def fit_default_scorer(seeds: np.ndarray, background: np.ndarray) -> Scorer:
    """Return the regression, or the distance to the seeds' mean or to the nearest exemplar seed.

    `seeds` must be in random order, since the first few are the exemplars.
    """
    count, exemplars = len(seeds), seeds[:_MAX_EXEMPLARS].astype(np.float64)
    mean = seeds.mean(0, np.float64, keepdims=True)
    # Leaving a seed out moves the mean away from it by this factor.
    to_mean = _compute_distances(exemplars, mean)[:, 0] * count / max(count - 1, 1)
    by_mean = DistanceScorer(mean, to_mean, background)
    if count == 1:
        return by_mean
    between = _compute_distances(exemplars, exemplars)
    np.fill_diagonal(between, np.inf)
    by_exemplar = DistanceScorer(exemplars, between.min(1), background)
    # A seed in the background would count against the mean and the exemplars unequally.
    distances = _compute_distances(background, exemplars).min(1)
    others = background[distances > 1e-6 * distances.max()]
    best, ranks, max_rank = by_mean, by_mean.rank_left_out(others), _MAX_MEAN_RANK
    exemplar_ranks = by_exemplar.rank_left_out(others)
    if _compute_loss(exemplar_ranks) + _EXEMPLAR_MARGIN < _compute_loss(ranks):
        best, ranks, max_rank = by_exemplar, exemplar_ranks, _MAX_EXEMPLAR_RANK
    regression = LogisticScorer(seeds, background)
    regression_ranks = _count_outranking(regression.score_left_out(exemplars), regression(others))
    is_diffuse = np.median(ranks) > max_rank * len(background)
    is_beaten = _compute_loss(regression_ranks) + _REGRESSION_MARGIN < _compute_loss(ranks)
    return regression if is_diffuse or is_beaten else best

"""Logistic regression of seeds against background rows."""

from typing import Protocol

import numpy as np

_STEP_COUNT, _MOMENTUM = 60, 0.8
_L2_PENALTY, _MAX_EFFECTIVE_SEEDS = 1.0, 200
_DISTANCE_SCALE = 0.5


class Scorer(Protocol):
    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Return the log-odds that each of `vectors` is in the audience."""

    def compute_gradient(self, vectors: np.ndarray) -> np.ndarray:
        """Return the gradient of the score at each of `vectors`, up to a positive factor."""


class LogisticScorer:
    """Uses squared distance from the mean as an extra feature, to separate central seeds."""

    def __init__(self, seeds: np.ndarray, background: np.ndarray) -> None:
        rows, self._mean = np.concatenate([seeds, background]), background.mean(0, np.float64)
        self._scale = np.sqrt(np.square(rows - self._mean).sum(1).mean()) or 1.0
        features = np.column_stack(self._compute_features(rows))
        weights, self._seed_influence = fit_log_odds(features, len(seeds))
        self._weights, (self._distance_weight, self._bias) = weights[:-2], weights[-2:]

    def _compute_features(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = (vectors - self._mean) / self._scale
        return rows, _DISTANCE_SCALE * (np.einsum("nd,nd->n", rows, rows) - 1)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        rows, distances = self._compute_features(vectors)
        linear_term = np.einsum("nd,d->n", rows, self._weights)
        return linear_term + self._distance_weight * distances + self._bias

    def compute_gradient(self, vectors: np.ndarray) -> np.ndarray:
        rows, _ = self._compute_features(vectors)
        return self._weights + 2 * _DISTANCE_SCALE * self._distance_weight * rows

    def score_left_out(self, seeds: np.ndarray) -> np.ndarray:
        """Estimate the score of each of the fitted `seeds`, had it been left out of the fit.

        At the optimum the weights are a weighted sum of the rows, so this removes a seed's term.
        """
        (rows, distances), scores = self._compute_features(seeds), self(seeds)
        coefficients = self._seed_influence * np.exp(-np.logaddexp(0, scores))
        return scores - coefficients * (np.square(rows).sum(1) + np.square(distances))


def fit_log_odds(features: np.ndarray, seed_count: int) -> tuple[np.ndarray, float]:
    """Fit a regression of the first `seed_count` rows against the rest, with balanced classes.

    Return the weights, followed by the bias; and a seed's weight in the loss over the L2 penalty.
    """
    features = np.column_stack([features, np.ones(len(features))]).astype(np.float32)
    is_seed = np.arange(len(features)) < seed_count
    row_weights = 0.5 / np.where(is_seed, seed_count, len(features) - seed_count)
    penalty = _L2_PENALTY / min(seed_count, _MAX_EFFECTIVE_SEEDS)
    weights = _fit_weights(features, is_seed, row_weights.astype(np.float32), penalty)
    return weights, row_weights[0] / penalty


def _fit_weights(
    features: np.ndarray, is_seed: np.ndarray, row_weights: np.ndarray, penalty: float
) -> np.ndarray:
    """Minimize the weighted log loss with an L2 `penalty`, by gradient descent with momentum."""
    curvature = row_weights @ np.square(features).sum(1) / 4 + penalty  # an upper bound
    weights, velocity = np.zeros((2, features.shape[1]), np.float32)
    for _ in range(_STEP_COUNT):
        probabilities = np.exp(-np.logaddexp(0, -np.einsum("nd,d->n", features, weights)))
        errors = row_weights * (probabilities - is_seed)
        gradient = np.einsum("n,nd->d", errors, features) + penalty * weights
        velocity = _MOMENTUM * velocity - gradient / curvature
        weights = weights + velocity
    return weights

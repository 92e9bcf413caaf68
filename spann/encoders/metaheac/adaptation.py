"""Adapt a trained network to one audience, with a few gradient steps on the audience's seeds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from ...config import Metric, Settings
from ..training.trainer import Tensors, load_weights, open_trained_model
from .network import NETWORKS, PcaProjection, Variant

NAME = "metaheac"
_TYPICAL_SEED_COUNT, _MAX_EXAMPLES_PER_CLASS, _ROWS_IN_CACHE = 20, 512, 1024


class LearnerConfig(Settings):
    """The `shape` in config.json. `steps` and `rate` configure the fine-tuning."""

    kind: Variant
    dim: int
    metric: Metric
    most_seeds: int
    """The maximum seed count in training. The seed count feature is clipped to it."""
    steps: int
    rate: float


def compute_balanced_loss(logits: Tensor, positive_count: int) -> Tensor:
    """Return class-balanced cross-entropy. The first `positive_count` logits are positives."""
    positives, negatives = logits[:positive_count], logits[positive_count:]
    return (functional.softplus(-positives).mean() + functional.softplus(negatives).mean()) / 2


class Learner(nn.Module):
    """A PCA projection, `axes`, and a scoring network that is fine-tuned for each audience."""

    def __init__(self, config: LearnerConfig) -> None:
        super().__init__()
        self.config, self.axes = config, PcaProjection(config.dim)
        self.network = NETWORKS[config.kind](self.axes.out_dim)

    def compute_logits(
        self, weights: Tensors, rows: Tensor, centroids: Tensor, count: int
    ) -> Tensor:
        """Return logits for `rows` under `weights`, given the centroid of `count` seeds."""
        log_count = math.log(min(count, self.config.most_seeds) / _TYPICAL_SEED_COUNT)
        task = torch.cat([centroids.expand_as(rows), rows.new_full((len(rows), 1), log_count)], 1)
        return functional_call(self.network, weights, (rows, task))

    def take_gradient_step(
        self, weights: Tensors, seeds: Tensor, negatives: Tensor, rate: float, is_meta: bool = False
    ) -> Tensors:
        """Return `weights` after one gradient step with the learning rate `rate`.

        If `is_meta`, the step is differentiable, as second-order MAML requires.
        """
        # A seed is excluded from its own centroid, or it would be easier than an unseen member.
        leave_one_out = (seeds.sum(0) - seeds) / max(len(seeds) - 1, 1)
        count = min(len(seeds), _MAX_EXAMPLES_PER_CLASS)
        centroids = torch.cat([leave_one_out[:count], seeds.mean(0).expand_as(negatives)])
        rows = torch.cat([seeds[:count], negatives])
        logits = self.compute_logits(weights, rows, centroids, len(seeds))
        loss = compute_balanced_loss(logits, count)
        grads = torch.autograd.grad(loss, [*weights.values()], create_graph=is_meta)
        return {name: weights[name] - rate * g for name, g in zip(weights, grads, strict=True)}

    def fit_scorer(self, seeds: np.ndarray, background: np.ndarray) -> AdaptedScorer:
        """Fine-tune a copy of the weights on `seeds`, with `background` rows as negatives."""
        positives, negatives = self.axes(seeds), self.axes(background[:_MAX_EXAMPLES_PER_CLASS])
        weights: Tensors = dict(self.network.named_parameters())
        for _ in range(self.config.steps):
            weights = {name: values.detach().requires_grad_() for name, values in weights.items()}
            weights = self.take_gradient_step(weights, positives, negatives, self.config.rate)
        score = partial(self.compute_logits, weights, centroids=positives.mean(0), count=len(seeds))
        return AdaptedScorer(self.axes, score)


@dataclass(frozen=True)
class AdaptedScorer:
    """Scores vectors for one audience."""

    projection: PcaProjection
    compute_logits: Callable[[Tensor], Tensor]

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            batches = self.projection(vectors).split(_ROWS_IN_CACHE)
            return torch.cat([*map(self.compute_logits, batches)]).cpu().numpy()

    def compute_gradient(self, vectors: np.ndarray) -> np.ndarray:
        """Return the gradient of the score at each of `vectors`."""
        rows = self.projection(vectors).requires_grad_()
        (gradients,) = torch.autograd.grad(self.compute_logits(rows).sum(), rows)
        return (gradients @ self.projection.basis.T).cpu().numpy()


def load_learner(directory: Path) -> Learner | None:
    """Load the model in `directory`. Return None if training selected logistic regression."""
    files, saved_config = open_trained_model(NAME, str(directory.absolute()), None, {})
    if not saved_config["shape"]:
        return None
    config = LearnerConfig.parse(**saved_config["shape"])
    return load_weights(Learner(config), files.read_weights())

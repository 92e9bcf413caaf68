"""Meta-train on past audiences. Each is a task: given a few members as seeds, rank the rest."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from ...config import Metric
from ...errors import InvalidInputError
from ..training.metrics import compute_auc, compute_precision
from ..training.report import Report
from ..training.trainer import Stage, Tensors, Trainer, TrainSettings
from .adaptation import NAME, Learner, LearnerConfig, compute_balanced_loss
from .network import Variant

REGRESSION = "logistic regression"
SYSTEMS: dict[Variant, str] = {
    "perceptron": "pre-trained MLP + fine-tuning",
    "metaheac": "MetaHeac",
}
_TASKS_PER_STEP, _ROWS_PER_CLASS, _INNER_RATE, _OUTER_RATES = 5, 64, 0.05, {"network": 2e-3}
_MIN_SEEDS, _MAX_SEEDS, _TOP_FRACTION = 10, 50, 0.05
_FINE_TUNING_GRID = ((1, _INNER_RATE / 10), (1, _INNER_RATE), (5, _INNER_RATE))
_MIN_TRIALS, _MAX_HELD_OUT, _MAX_OVERLAP = 50, 200, 0.5

Fit = Callable[[np.ndarray, np.ndarray], Callable[[np.ndarray], np.ndarray]]
"""Maps seed vectors and background vectors to a scorer."""
Tasks = Sequence[np.ndarray]
"""For each audience, the row indices of its members."""


class AudienceSettings(TrainSettings):
    steps: Annotated[int, Field(ge=1)] = 3000
    keep_metaheac: bool = False


class Population(NamedTuple):
    vectors: np.ndarray
    background: np.ndarray
    """The row indices of a uniform sample. Every other row is a member of some audience."""
    metric: Metric


def _split_members(members: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Split `members` into seeds (the support set) and positives (the query set)."""
    count = min(int(rng.integers(_MIN_SEEDS, _MAX_SEEDS + 1)), len(members) // 2)
    return np.split(rng.permutation(members), [count])


def fit_model(kind: Variant, data: Population, tasks: Tasks, trainer: Trainer) -> Learner:
    """Train a learner. The perceptron is trained on the same tasks, but with no inner step."""
    vectors, background, metric = data
    config = LearnerConfig(
        kind=kind, dim=vectors.shape[1], metric=metric, most_seeds=_MAX_SEEDS, steps=0, rate=0
    )
    model = Learner(config).to(trainer.device)
    rows = model.axes.fit(vectors[background])(vectors)
    sizes = np.array(list(map(len, tasks)))

    def compute_task_loss(members: np.ndarray, rng: np.random.Generator) -> Tensor:
        seed_ids, positives = _split_members(members, rng)
        seeds = rows[seed_ids]
        weights: Tensors = dict(model.network.named_parameters())
        if kind == "metaheac":
            sample = rows[rng.choice(background, _ROWS_PER_CLASS)]
            weights = model.take_gradient_step(weights, seeds, sample, _INNER_RATE, is_meta=True)
        negatives = np.setdiff1d(background, members, assume_unique=True)
        batch = [rng.choice(indices, _ROWS_PER_CLASS) for indices in (positives, negatives)]
        logits = model.compute_logits(weights, rows[np.append(*batch)], seeds.mean(0), len(seeds))
        return compute_balanced_loss(logits, _ROWS_PER_CLASS)

    def compute_loss(rng: np.random.Generator) -> Tensor:
        sampled = rng.choice(len(tasks), _TASKS_PER_STEP, p=sizes / sizes.sum())
        return sum(compute_task_loss(tasks[i], rng) for i in sampled) / _TASKS_PER_STEP  # type: ignore[return-value]

    trainer.run(model, [Stage(kind, trainer.settings.steps, _OUTER_RATES, compute_loss)])
    return model


def evaluate_scorer(
    fit_scorer: Fit, data: Population, tasks: Tasks, seed: int
) -> dict[str, np.ndarray]:
    """Return each task's metrics, averaged over enough seed samples for `_MIN_TRIALS` in total."""
    (vectors, background, _), rng = data, np.random.default_rng(seed)

    def run_trials(members: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(-(-_MIN_TRIALS // len(tasks))):
            seeds, positives = _split_members(members, rng)
            candidates = np.append(positives, np.setdiff1d(background, members))
            logits = fit_scorer(vectors[seeds], vectors[background])(vectors[candidates])[None]
            labels = np.arange(len(candidates))[None] < len(positives)
            yield compute_auc(logits, labels), compute_precision(logits, labels, _TOP_FRACTION)

    means = np.array([np.mean([*run_trials(members)], (0, 2)) for members in tasks])
    return {"AUC": means[:, 0], "P@5%": means[:, 1]}


def choose_fine_tuning(model: Learner, data: Population, tasks: Tasks) -> None:
    """Set the fine-tuning steps and rate of `model` to those with the best AUC on `tasks`."""

    def evaluate_config(config: LearnerConfig) -> float:
        model.config = config
        return evaluate_scorer(model.fit_scorer, data, tasks, 0)["AUC"].mean()

    grid = [model.config.model_copy(update={"steps": n, "rate": r}) for n, r in _FINE_TUNING_GRID]
    model.config = max(grid, key=evaluate_config)


def _drop_overlapping_tasks(tasks: Tasks, held_out: Tasks, row_count: int) -> list[np.ndarray]:
    """Drop the `tasks` that mostly repeat a `held_out` audience, which would leak its members."""
    is_distinct = np.ones(len(tasks), bool)
    for members in held_out:
        (is_member := np.zeros(row_count, bool))[members] = True
        for index, task in enumerate(tasks):
            overlap = np.count_nonzero(is_member[task])
            is_distinct[index] &= overlap <= _MAX_OVERLAP * max(len(members), len(task))
    if not is_distinct.any():
        raise InvalidInputError("expected audiences that differ in half of their members or more")
    return list(compress(tasks, is_distinct))


def train_and_save(
    data: Population, tasks: Tasks, baseline: Fit, trainer: Trainer[AudienceSettings]
) -> Report:
    """Train each system, and save the best on held-out audiences. `baseline` needs no model."""
    order = np.random.default_rng(trainer.settings.seed).permutation(len(tasks))
    count = np.clip(len(tasks) // 5, 1, _MAX_HELD_OUT)
    held_out, train_tasks = ([tasks[i] for i in indices] for indices in np.split(order, [count]))
    train_tasks = _drop_overlapping_tasks(train_tasks, held_out, len(data.vectors))
    report, models = Report(f"{len(held_out):,} held-out audiences", REGRESSION), {}
    report.add(REGRESSION, evaluate_scorer(baseline, data, held_out, 1))
    for kind, name in SYSTEMS.items():
        model = models[name] = fit_model(kind, data, train_tasks, trainer)
        choose_fine_tuning(model, data, held_out)
        report.add(name, evaluate_scorer(model.fit_scorer, data, held_out, 1))
    systems = [SYSTEMS["metaheac"]] if trainer.settings.keep_metaheac else [REGRESSION, *models]
    best = models.get(report.select_system(systems))
    config = {"spann_encoder": NAME, "shape": best and dict(best.config)}
    trainer.publish(best or nn.Module(), config, {}, report)
    return report

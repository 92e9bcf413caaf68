"""Train YOLaT to match drawings that share a label, and each drawing with an augmented copy."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..training.metrics import compute_first_rank
from ..training.report import Report
from ..training.trainer import Stage, Trainer, TrainSettings, compute_matching_loss
from .encoder import NAME, encode_graphs
from .graph import Batch, Graph, collate_graphs
from .network import Yolat

OUTLINE, TRAINED = "outline alone", "YOLaT"
_LABELED_PAIRS, _COPY_PAIRS, _EDGES_PER_STEP = 64, 32, 16_384
_TEMPERATURE, _LEARNING_RATES, _SKEW, _SHIFT, _WARP = 0.1, {"streams": 3e-3}, 0.08, 0.05, 0.04
_MAX_HELD_OUT, _MAX_CANDIDATES = 1000, 20_000


class DrawingSettings(TrainSettings):
    steps: Annotated[int, Field(ge=1)] = 1000


def augment_batch(batch: Batch, is_mirrored: Tensor | None = None) -> Batch:
    """Apply a small random affine transform and warp to each drawing, and mirror some."""

    def sample_noise(scale: float, rows: int) -> Tensor:
        return scale * torch.randn(batch.size, rows, 2).to(batch.curves)[batch.edge_graphs]

    xy = batch.curves + batch.curves @ sample_noise(_SKEW, 2) + sample_noise(_SHIFT, 1)
    xy = xy + sample_noise(_WARP, 1) * (xy @ sample_noise(2, 2) + sample_noise(3, 1)).sin()
    if is_mirrored is not None:
        xy[is_mirrored[batch.edge_graphs], :, 0] *= -1
    return batch._replace(curves=xy)


def fit_model(graphs: list[Graph], labels: np.ndarray, trainer: Trainer[DrawingSettings]) -> Yolat:
    """Train a model. `labels` are integers, and each unlabeled drawing has a unique one."""
    model, order = Yolat(has_streams=True).to(trainer.device), labels.argsort()
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    groups = [group for group in groups if len(group) > 1]
    edge_counts = np.array([len(graph.ends) for graph in graphs])

    def compute_loss(rng: np.random.Generator) -> Tensor:
        sampled = rng.integers(len(groups) or 1, size=_LABELED_PAIRS if groups else 0)
        labeled = [rng.choice(groups[i], 2, replace=False) for i in sampled]
        copies = rng.integers(len(graphs), size=(_LABELED_PAIRS + _COPY_PAIRS - len(labeled), 1))
        pairs = rng.permutation([*labeled, *copies.repeat(2, 1)])
        pairs = pairs[: max(edge_counts[pairs].sum(1).cumsum().searchsorted(_EDGES_PER_STEP), 4)]
        # A mirrored pair is still positive, but is a different class from the rest of its label.
        is_mirrored = rng.random(len(pairs)) < 0.5
        classes = torch.tensor(2 * labels[pairs[:, 0]] + is_mirrored, device=trainer.device)
        batch = collate_graphs([graphs[i] for i in pairs.T.ravel()], trainer.device)
        assert model.streams
        left, right = model.streams(augment_batch(batch, (classes % 2 == 1).repeat(2))).chunk(2)
        scores, gains = left @ right.T / _TEMPERATURE, (classes[:, None] == classes).float()
        return (compute_matching_loss(scores, gains) + compute_matching_loss(scores.T, gains)) / 2

    trainer.run(model, [Stage("matching", trainer.settings.steps, _LEARNING_RATES, compute_loss)])
    return model


def save_model(model: Yolat, report: Report, trainer: Trainer) -> None:
    trainer.publish(model, {"spann_encoder": NAME, "has_streams": bool(model.streams)}, {}, report)


def compute_metrics(scores: np.ndarray, is_relevant: np.ndarray) -> dict[str, np.ndarray]:
    ranks = compute_first_rank(scores, is_relevant)
    return {"MRR": 1 / ranks, "R@10": ranks <= 10}


def train_and_save(
    graphs: list[Graph], labels: np.ndarray, trainer: Trainer[DrawingSettings]
) -> Report:
    """Train, evaluate on held-out drawings, and save the best system.

    A held-out drawing must retrieve another with its label. Without labels, an augmented copy
    must retrieve the original.
    """
    rng, device = np.random.default_rng(trainer.settings.seed), trainer.device
    has_shared_label = np.bincount(labels)[labels] > 1
    has_labels = has_shared_label.sum() >= 10
    eligible = np.flatnonzero(has_shared_label | ~has_labels)
    # Split by label if there are many, since a label seen in training would inflate the scores.
    groups = labels if len(np.unique(labels[eligible])) >= 100 else np.arange(len(labels))
    shuffled = rng.permutation(np.unique(groups[eligible]))
    is_held_out = np.isin(groups, shuffled[: np.clip(len(shuffled) // 10, 1, _MAX_HELD_OUT)])
    train_ids, query_ids = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)[:_MAX_HELD_OUT]
    trained = fit_model([graphs[i] for i in train_ids.tolist()], labels[train_ids], trainer)
    models = {OUTLINE: Yolat(has_streams=False), TRAINED: trained}
    corpus = np.union1d(np.flatnonzero(is_held_out), rng.permutation(train_ids)[:_MAX_CANDIDATES])
    report = Report(f"{len(query_ids):,} held-out drawings", OUTLINE)
    for name, model in models.items():
        torch.manual_seed(trainer.settings.seed)
        encode = model if has_labels else lambda batch, model=model: model(augment_batch(batch))
        queries = encode_graphs(encode, [graphs[i] for i in query_ids], device)
        scores = queries @ encode_graphs(model, [graphs[i] for i in corpus], device).T
        scores[(query_ids[:, None] == corpus) & has_labels] = -np.inf
        report.add(name, compute_metrics(scores, labels[query_ids, None] == labels[corpus]))
    save_model(models[report.select_system(list(models))], report, trainer)
    return report

"""GraphFormers and its baselines on FOLDOC's held-out links."""

import copy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...encoders import load
from ...encoders.graphformers import training
from ...encoders.graphformers.encoder import LinkedModel
from ...encoders.graphformers.links import Links, hold_out_links
from ...encoders.graphformers.network import GraphFormer
from ...encoders.graphformers.training import BASELINE, MEAN, NESTED, UNNESTED, Corpus
from ...encoders.training.report import Report
from ...encoders.training.trainer import Stage, Trainer, choose_device
from ...training.graphs import build_links
from ..timing import time_interleaved
from .foldoc import Foldoc

_TEST_LINKS, _VALIDATION_LINKS = 3000, 1500
_CASCADE_EPOCHS = 24  # about the same training time as GraphFormers
_LEARNING_RATE = 3e-5
_TIMED_RECORDS = 400
_Encode = Callable[[], np.ndarray]


class _MaxCascade(nn.Module):
    """PLM+Max, as defined by the authors of GraphFormers."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.cascade = nn.ModuleList([nn.Linear(dim, dim), nn.Linear(2 * dim, dim, bias=False)])

    def forward(self, vectors: Tensor, neighbors: Tensor, mask: Tensor) -> Tensor:
        pooled = (self.cascade[0](neighbors).relu() * mask[..., None]).amax(1)
        return self.cascade[1](torch.cat([vectors, pooled], 1)).relu()


def _train_max_cascade(corpus: Corpus, links: Links, trainer: Trainer) -> _Encode:
    head = _MaxCascade(corpus.base.dim).to(corpus.device)
    trainer.run(head, [corpus.make_head_stage("cascade", head, links, _CASCADE_EPOCHS)])
    return partial(corpus.encode_with_head, head, links)


def _fine_tune_model(corpus: Corpus, links: Links, trainer: Trainer) -> _Encode:
    """Train every layer on `links` without neighbors, and return a function that encodes."""
    model, batch_size = copy.deepcopy(corpus.base), training.PAIRS_PER_STEP

    def encode_nodes(nodes: np.ndarray, *_: Tensor) -> Tensor:
        return model(corpus.tokenize_nodes(nodes))[:, -1]

    steps = trainer.settings.pairs // batch_size
    compute_loss = partial(links.compute_loss, count=batch_size, encode=encode_nodes)
    trainer.run(model, [Stage("tuning", steps, {"layers": _LEARNING_RATE}, compute_loss)])
    return lambda: corpus.encode_without_neighbors(model, "tuned vectors").cpu().numpy()


def _measure_neighbor_cost(corpus: Corpus, links: Links, network: GraphFormer) -> str:
    model = LinkedModel(network, corpus.tokenizer.tokenizer, corpus.config)
    step = len(corpus.texts) // _TIMED_RECORDS + 1
    texts = corpus.texts[::step]
    contexts = [[corpus.texts[other] for other in nodes] for nodes in links.neighbors[::step]]
    model.cache.update(zip(corpus.texts, corpus.states, strict=True))
    calls = {
        "linked": partial(model.encode_linked, texts, contexts),
        "PyTorch": partial(model.encode_linked, texts, [[]] * len(texts)),
        "ONNX Runtime": partial(load("text").encode_documents, texts),
    }
    seconds = time_interleaved(calls)
    linked = seconds.pop("linked")
    ratios = (f"{linked / seconds[name]:.2f} times plain text's in {name}" for name in seconds)
    return f"With cached neighbors, encoding takes {' and '.join(ratios)}."


def run_scenario(directory: Path, out: Path, seed_count: int) -> str:
    foldoc, settings = Foldoc(directory), training.GraphSettings(out=out / "model")
    remaining, test = hold_out_links(foldoc.links, _TEST_LINKS, 0)
    train_links, validation = hold_out_links(remaining, _VALIDATION_LINKS, 0)
    texts = foldoc.get_texts([*test.tolist(), *validation.tolist()])
    report = Report(f"{len(test):,} links", BASELINE, UNNESTED)
    started = time.perf_counter()
    corpus = Corpus(texts, settings, choose_device())
    links = build_links(texts, train_links, settings.neighbours, corpus.device)
    report.add(BASELINE, links.evaluate_vectors(corpus.vectors.cpu().numpy(), test))
    model = training.fit_neighbor_mean(corpus, links, validation)
    report.add(MEAN, links.evaluate_vectors(training.encode_nodes(model, corpus, links), test))
    setup_seconds = time.perf_counter() - started

    def add_result(system: str, encode: _Encode, started: float) -> None:
        seconds = time.perf_counter() - started
        report.add(system, links.evaluate_vectors(encode(), test), training_seconds=seconds)
        (out / "graphformers.txt").write_text(str(report))  # partial results

    for seed in range(seed_count):
        with Trainer(settings.model_copy(update={"seed": seed}), time.time()) as trainer:
            started = time.perf_counter()
            cascade = training.fit_readout(corpus, links, trainer)
            add_result(UNNESTED, partial(training.encode_nodes, cascade, corpus, links), started)
            nested = training.fit_nested(corpus, links, cascade, trainer)
            add_result(NESTED, partial(training.encode_nodes, nested, corpus, links), started)
            started = time.perf_counter()
            add_result("PLM+Max (a cascade)", _train_max_cascade(corpus, links, trainer), started)
            started = time.perf_counter()
            add_result("tuned model", _fine_tune_model(corpus, links, trainer), started)
    report.note = (
        f"Means of {seed_count} seeds. The frozen vectors that all but the tuned model start "
        f"from took {setup_seconds:.0f} s. {_measure_neighbor_cost(corpus, links, nested)}"
    )
    return str(report)

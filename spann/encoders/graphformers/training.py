"""Train GraphFormers on a graph. The base model is frozen, so neighbors are encoded once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..hub import ModelFiles
from ..sentence import DEFAULT_MODEL, read_default_settings
from ..tokenizer_config import load_tokenizer
from ..training.report import Report
from ..training.trainer import Stage, Trainer, TrainSettings
from ..training.transformer import Transformer, encode_batched, load_base_model
from .encoder import NAME, GraphFormerConfig, LinkedModel
from .links import Links
from .network import GraphFormer

PAIRS_PER_STEP, _HEAD_PAIRS, _MAX_TRAINING_TOKENS = 32, 256, 48
_HEAD_EPOCHS, _MIN_HEAD_STEPS, _MAX_HEAD_STEPS = 8, 100, 20_000
_CORRUPTED_FRACTION, _MASK_RATIO, _SPAN_END_PROBABILITY, _MAX_SPAN = 0.3, 0.15, 0.2, 10
_NESTED_RATES = {"aggregation": 1e-3, "aggregation.biases": 0.03, "read_out": 5e-5}
BASELINE, MEAN = "stock model", "own vector + weighted neighbour mean"
UNNESTED, NESTED = "read-out alone (a cascade)", "GraphFormers"

Head = Callable[..., Tensor]
"""Maps center vectors, neighbor vectors and the neighbor mask to output vectors."""


class GraphSettings(TrainSettings):
    base: str = DEFAULT_MODEL
    pairs: Annotated[int, Field(ge=0)] = 6400
    neighbours: Annotated[int, Field(ge=1, le=64)] = 16
    neighbour_tokens: Annotated[int, Field(ge=4)] = 64
    keep_nesting: bool = False


def mask_spans(
    ids: list[int], rng: np.random.Generator, mask_id: int, vocab_size: int
) -> list[int]:
    """Apply span masking to `ids`, so that the model must use the neighbors."""
    body, is_selected = np.array(ids[1:-1], np.int64), np.zeros(len(ids) - 2, bool)
    while (remaining := round(_MASK_RATIO * len(body)) - is_selected.sum()) > 0:
        if (length := rng.geometric(_SPAN_END_PROBABILITY)) <= _MAX_SPAN:
            is_selected[rng.integers(len(body)) :][: min(length, remaining)] = True
    noise = rng.random(len(body))
    replacements = np.where(noise < 0.8, mask_id, rng.integers(vocab_size, size=len(body)))
    return [ids[0], *np.where(is_selected & (noise < 0.9), replacements, body).tolist(), ids[-1]]


class Corpus:
    """The nodes' texts, and the frozen base model's outputs for them."""

    def __init__(self, texts: Sequence[str], settings: GraphSettings, device: torch.device) -> None:
        self.texts, files, self.device = texts, ModelFiles(settings.base, None), device
        self.base = load_base_model(files).to(device)
        defaults = read_default_settings(files)
        max_tokens = min(settings.neighbour_tokens, defaults["window"])
        self.config = GraphFormerConfig(
            **defaults, neighbours=settings.neighbours, neighbour_tokens=max_tokens, is_nested=True
        )
        model = LinkedModel(GraphFormer(self.base), load_tokenizer(files), self.config)
        self.tokenizer = model.tokenizers.document
        self.vectors = self.encode_without_neighbors(self.base, "base vectors")
        self.states = model.compute_states(texts, "neighbors")

    def encode_without_neighbors(self, model: Transformer, label: str) -> Tensor:
        """Encode every text with `model`, without neighbors, under the progress bar `label`."""
        output = encode_batched(self.tokenizer, self.texts, lambda ids, _: model(ids)[:, -1], label)
        return torch.from_numpy(output).to(self.device)

    def tokenize_nodes(self, nodes: np.ndarray) -> list[list[int]]:
        """Return the token ids of the texts of `nodes`, truncated to the training length."""
        max_tokens = min(_MAX_TRAINING_TOKENS, self.config.window)
        return [self.tokenizer.tokenize_truncated(self.texts[node], max_tokens) for node in nodes]

    def _apply_head(self, head: Head, nodes: np.ndarray, neighbors: Tensor, mask: Tensor) -> Tensor:
        return head(self.vectors[nodes], self.states[:, -1][neighbors].float(), mask)

    @torch.no_grad()
    def encode_with_head(self, head: Head, links: Links) -> np.ndarray:
        """Encode every node by applying `head` to the frozen vectors."""
        batches = np.array_split(np.arange(len(self.texts)), len(self.texts) // 1024 + 1)
        outputs = [self._apply_head(head, ids, *links.gather_neighbors(ids)) for ids in batches]
        return torch.cat(outputs).cpu().numpy()

    def make_head_stage(
        self, name: str, head: Head, links: Links, epochs: int = _HEAD_EPOCHS
    ) -> Stage:
        """Return a stage that trains `head`, the submodule `name`, on the frozen vectors."""
        steps = epochs * len(links.links) // _HEAD_PAIRS
        steps = min(max(steps, _MIN_HEAD_STEPS), _MAX_HEAD_STEPS)
        encode = partial(self._apply_head, head)
        compute_loss = partial(links.compute_loss, count=_HEAD_PAIRS, encode=encode)
        return Stage(name.replace("_", "-"), steps, {name: 1e-3}, compute_loss)


def fit_neighbor_mean(corpus: Corpus, links: Links, held_out: np.ndarray) -> GraphFormer:
    """Return a model that only weights the neighbors' mean, with the best weight on `held_out`.

    A weight of 0 is the base model, so the result is never worse than that.
    """

    def build_model(weight: float) -> GraphFormer:
        model = GraphFormer(corpus.base, is_nested=False)
        model.read_out.around.weight.data = (weight - 1) * torch.eye(corpus.base.dim)
        return model.to(corpus.device)

    def evaluate_model(model: GraphFormer) -> float:
        return links.evaluate_vectors(encode_nodes(model, corpus, links), held_out)["P@1"].mean()

    return max(map(build_model, (0.25, 0.5, 1, 2, 0)), key=evaluate_model)


def fit_readout(corpus: Corpus, links: Links, trainer: Trainer) -> GraphFormer:
    """Train only the readout, as a cascade on the frozen vectors."""
    model = GraphFormer(corpus.base, is_nested=False).to(corpus.device)
    trainer.run(model, [corpus.make_head_stage("read_out", model.read_out, links)])
    return model


def fit_nested(corpus: Corpus, links: Links, cascade: GraphFormer, trainer: Trainer) -> GraphFormer:
    """Train the nested model from the readout of `cascade`: on corrupted text, and then clean."""
    model = GraphFormer(corpus.base).to(corpus.device)
    model.read_out.load_state_dict(cascade.read_out.state_dict())
    tokenizer = corpus.tokenizer.tokenizer
    mask_id = next(filter(None, map(tokenizer.token_to_id, ("[MASK]", "<mask>"))), 0)

    def make_stage(name: str, fraction: float, is_corrupted: bool) -> Stage:
        def compute_loss(rng: np.random.Generator) -> Tensor:
            def encode_nodes(nodes: np.ndarray, neighbors: Tensor, mask: Tensor) -> Tensor:
                batch = corpus.tokenize_nodes(nodes)
                if is_corrupted:
                    vocab_size = tokenizer.get_vocab_size()
                    batch = [mask_spans(ids, rng, mask_id, vocab_size) for ids in batch]
                return model(batch, corpus.states[neighbors], mask)

            return links.compute_loss(rng, PAIRS_PER_STEP, encode_nodes)

        steps = round(fraction * trainer.settings.pairs / PAIRS_PER_STEP)
        return Stage(name, steps, _NESTED_RATES, compute_loss)

    first_stage = make_stage("corrupted text", _CORRUPTED_FRACTION, True)
    trainer.run(model, [first_stage, make_stage("clean text", 1 - _CORRUPTED_FRACTION, False)])
    return model


def encode_nodes(network: GraphFormer, corpus: Corpus, links: Links) -> np.ndarray:
    """Encode every node of `corpus` with its neighbors."""
    if not network.is_nested:
        return corpus.encode_with_head(network.read_out, links)
    model = LinkedModel(network, corpus.tokenizer.tokenizer, corpus.config)
    forward = model.make_forward(corpus.states, links.neighbors)
    return encode_batched(corpus.tokenizer, corpus.texts, forward, "nested vectors")


def train_and_save(
    texts: list[str], links: Links, held_out: np.ndarray, trainer: Trainer[GraphSettings]
) -> Report:
    """Train each system, and save the best on `held_out`, unless `keep_nesting`."""
    corpus = Corpus(texts, settings := trainer.settings, trainer.device)
    report = Report(f"{len(held_out):,} held-out links", BASELINE)
    report.add(BASELINE, links.evaluate_vectors(corpus.vectors.cpu().numpy(), held_out))
    models = {MEAN: fit_neighbor_mean(corpus, links, held_out)}
    models[UNNESTED] = fit_readout(corpus, links, trainer)
    if settings.pairs:
        models[NESTED] = fit_nested(corpus, links, models[UNNESTED], trainer)
    for name, model in models.items():
        report.add(name, links.evaluate_vectors(encode_nodes(model, corpus, links), held_out))
    best = report.select_system([NESTED] if settings.keep_nesting and settings.pairs else [*models])
    model_config = dict(corpus.config, is_nested=best == NESTED)
    config = {"spann_encoder": NAME, "shape": model_config, "base": corpus.base.config}
    extra_files = {"tokenizer.json": corpus.tokenizer.tokenizer.to_str()}
    trainer.publish(models[best], config, extra_files, report)
    return report

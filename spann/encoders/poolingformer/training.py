"""Train PoolingFormer to match queries with documents. The frozen base's outputs are cached."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ...parallel import track_progress
from ..hub import ModelFiles
from ..sentence import DEFAULT_MODEL, read_default_settings
from ..tokenizer_config import load_tokenizer
from ..tokens import TokenizerPair
from ..training.metrics import compute_ndcg
from ..training.report import Report
from ..training.trainer import Stage, Trainer, TrainSettings, compute_matching_loss
from ..training.transformer import load_base_model, pad_sequences
from .encoder import NAME, WINDOW
from .network import PoolingFormer, TokenStates, Variant, strip_padding

BASELINE = "mean of chunks"
SYSTEMS: dict[Variant, str] = {
    "chunks": "chunks and the read-out",
    "sliding": "level 1 alone",
    "pooled": "PoolingFormer",
}
_CROP_TOKENS, _TEMPERATURE, _RUNS_PER_STEP, _RUN_LENGTH = 768, 0.05, 4, 8
_EPOCHS, _MIN_STEPS, _MAX_STEPS, _MAX_QUERIES_PER_STEP = 7, 100, 5000, 128
_MAX_QUERIES, _LEVEL_2_BATCH_SIZE, _LEVEL_2_RATES = 10_000, 6, {"second": 4e-4}
_READOUT_RATES = {
    f"{readout}.{parameter}": rate
    for readout in ("documents", "queries")
    for parameter, rate in (("by_counts", 0.03), ("by_state", 3e-3), ("change", 3e-4))
}


class LongSettings(TrainSettings):
    base: str = DEFAULT_MODEL
    documents: Annotated[int, Field(ge=10, le=5000)] = 1000
    steps: Annotated[int, Field(ge=0)] = 50
    keep_pooling: bool = False


class Pairs(NamedTuple):
    texts: Sequence[str]
    queries: Sequence[str]
    gains: np.ndarray  # (queries, texts): the relevance of each text to each query


def build_pairs(texts: list[str], queries: list[list[str]], indices: np.ndarray) -> Pairs:
    """Return the documents at `indices`, their distinct queries, and the relevance matrix."""
    indices, relevant = np.sort(indices), dict[str, list[int]]()
    for column, index in enumerate(indices):
        for query in queries[index][: _MAX_QUERIES // len(indices)]:
            relevant.setdefault(query, []).append(column)
    gains = np.zeros((len(relevant), len(indices)), np.float32)
    for row, columns in zip(gains, relevant.values(), strict=True):
        row[columns] = 1
    return Pairs([texts[i] for i in indices], list(relevant), gains)


class BaseModel:
    """The frozen base model, its tokenizers, and each token's IDF in the training `texts`."""

    def __init__(self, name: str, texts: Sequence[str], device: torch.device) -> None:
        files = ModelFiles(name, None)
        self._model = load_base_model(files).to(device)
        self._prefixes = read_default_settings(files)
        self.window = self._prefixes.pop("window")
        self.tokenizers = TokenizerPair(load_tokenizer(files), WINDOW, self._prefixes)
        document_counts = np.zeros(len(self._model.words))
        for text in texts:
            document_counts[self.tokenizers.document.tokenize_truncated(text, WINDOW)] += 1
        self._idf = torch.tensor(np.log((len(texts) + 1) / (document_counts + 1)))

    def build_model(self, kind: Variant) -> PoolingFormer:
        """Return a new model of the variant `kind`, with all parameters frozen."""
        model = PoolingFormer(self._model, kind, self.window)
        model.rarities.copy_(self._idf)
        return model.to(self._model.words.device).requires_grad_(False)

    def save_model(self, model: PoolingFormer, report: Report, trainer: Trainer) -> None:
        fields = {"kind": model.kind, "usual": model.window, "near": model.radius, **self._prefixes}
        config = {"spann_encoder": NAME, "shape": fields, "base": self._model.config}
        extra_files = {"tokenizer.json": self.tokenizers.document.tokenizer.to_str()}
        trainer.publish(model, config, extra_files, report)


def _crop_tokens(ids: list[int], rng: np.random.Generator) -> list[int]:
    """Return a random span of at most `_CROP_TOKENS` of `ids`, with the start and end tokens."""
    start = 1 + rng.integers(max(len(ids) - _CROP_TOKENS, 0) + 1)
    return [ids[0], *ids[start:-1][: _CROP_TOKENS - 2], ids[-1]]


class Corpus:
    """The frozen layers' outputs for `pairs`. If `is_sampled`, each text is randomly cropped."""

    def __init__(self, base: BaseModel, pairs: Pairs, is_sampled: bool) -> None:
        rng, self.gains = np.random.default_rng(0), pairs.gains
        sequences = [base.tokenizers.document.tokenize_truncated(t, WINDOW) for t in pairs.texts]
        self.ids = [_crop_tokens(ids, rng) for ids in sequences] if is_sampled else sequences
        self._frozen = base.build_model("sliding")
        tokenize = base.tokenizers.query.tokenize_truncated
        outputs = self._frozen.run_base([tokenize(text, base.window) for text in pairs.queries])
        self.query_states = [(ids, states.half()) for ids, states in outputs]

    def _map_texts(self, label: str, run: Callable[[int], list[TokenStates]]) -> list[TokenStates]:
        """Concatenate `run(index)` for each text, in float16, under the progress bar `label`."""
        batches = track_progress(([i] for i in range(len(self.ids))), len(self.ids), label)
        return [(ids, states.half()) for (i,) in batches for ids, states in run(i)]

    @cached_property
    def chunk_states(self) -> list[TokenStates]:
        return self._map_texts("chunks", lambda i: self._frozen.run_chunks([self.ids[i]]))

    @cached_property
    def _lower_states(self) -> list[TokenStates]:
        run = self._frozen.run_lower_layers
        return self._map_texts("lower layers", lambda i: strip_padding(*run([self.ids[i]])))

    @cached_property
    def _sliding_states(self) -> list[TokenStates]:
        return self._map_texts("upper layers", lambda i: self.run_upper_layers(self._frozen, [i]))

    def run_upper_layers(self, model: PoolingFormer, indices: Sequence[int]) -> list[TokenStates]:
        ids, states = zip(*(self._lower_states[i] for i in indices), strict=True)
        hidden, mask = pad_sequences(states)
        hidden = model.run_upper_layers(hidden.float(), mask)
        return strip_padding(pad_sequences(ids)[0], hidden, mask)

    def compute_states(self, model: PoolingFormer) -> list[TokenStates]:
        if model.kind == "pooled":
            return self._map_texts("level 2", lambda i: self.run_upper_layers(model, [i]))
        return self.chunk_states if model.kind == "chunks" else self._sliding_states

    def compute_vectors(self, model: PoolingFormer) -> tuple[Tensor, Tensor]:
        """Return the query vectors and the document vectors."""
        documents = model.documents(self.compute_states(model), model.rarities)
        return model.queries(self.query_states, model.rarities), documents

    def evaluate_model(self, model: PoolingFormer) -> dict[str, np.ndarray]:
        """Evaluate `model`, and return its metrics for each query."""
        queries, documents = self.compute_vectors(model)
        return self.compute_metrics(queries @ documents.T)

    def compute_metrics(self, scores: Tensor) -> dict[str, np.ndarray]:
        """Return the metrics for each query, from `scores` of shape (queries, documents)."""
        return {"nDCG@10": compute_ndcg(scores.cpu().numpy(), self.gains)}

    def sample_batch(self, rng: np.random.Generator, runs: int, length: int) -> tuple[list, list]:
        """Return the indices of `runs` runs of `length` consecutive texts, and of their queries.

        Adjacent texts are often similar, so they are hard negatives for each other.
        """
        starts = rng.choice(np.flatnonzero(self.gains.any(0)), (runs, 1))
        texts = np.unique((starts + np.arange(length)) % len(self.ids))
        queries = rng.permutation(np.flatnonzero(self.gains[:, texts].any(1)))
        return texts.tolist(), queries[:_MAX_QUERIES_PER_STEP].tolist()


def _fit_readout(kind: Variant, base: BaseModel, corpus: Corpus, trainer: Trainer) -> PoolingFormer:
    model = base.build_model(kind)
    states, gains = corpus.compute_states(model), torch.from_numpy(corpus.gains).to(trainer.device)

    def compute_loss(rng: np.random.Generator) -> Tensor:
        text_ids, query_ids = corpus.sample_batch(rng, _RUNS_PER_STEP, _RUN_LENGTH)
        documents = model.documents([states[i] for i in text_ids], model.rarities)
        queries = model.queries([corpus.query_states[i] for i in query_ids], model.rarities)
        scores = queries @ documents.T / _TEMPERATURE
        return compute_matching_loss(scores, gains[query_ids][:, text_ids])

    steps = np.clip(_EPOCHS * len(states) // (_RUNS_PER_STEP * _RUN_LENGTH), _MIN_STEPS, _MAX_STEPS)
    trainer.run(model, [Stage("read-out", int(steps), _READOUT_RATES, compute_loss)])
    return model


def _fit_level_2(
    level_1: PoolingFormer, base: BaseModel, corpus: Corpus, trainer: Trainer
) -> PoolingFormer:
    """Train level 2. A step encodes few texts; the rest are negatives with `level_1` vectors."""
    model = base.build_model("pooled")
    model.load_state_dict(level_1.state_dict(), strict=False)
    queries, cached_documents = corpus.compute_vectors(level_1)
    gains = torch.from_numpy(corpus.gains).to(trainer.device)

    def compute_loss(rng: np.random.Generator) -> Tensor:
        batch, _ = corpus.sample_batch(rng, _LEVEL_2_BATCH_SIZE, 1)
        documents = cached_documents.clone()
        documents[batch] = model.documents(corpus.run_upper_layers(model, batch), model.rarities)
        return compute_matching_loss(queries @ documents.T / _TEMPERATURE, gains)

    trainer.run(model, [Stage("level 2", trainer.settings.steps, _LEVEL_2_RATES, compute_loss)])
    return model


def fit_variants(base: BaseModel, corpus: Corpus, trainer: Trainer) -> dict[str, PoolingFormer]:
    """Train each variant, and return them by system name. Level 2 is skipped if `steps` is 0."""
    models = [_fit_readout(kind, base, corpus, trainer) for kind in ("chunks", "sliding")]
    models += [_fit_level_2(models[1], base, corpus, trainer)] if trainer.settings.steps else []
    return {SYSTEMS[model.kind]: model for model in models}


def train_and_save(pairs: Pairs, held_out: Pairs, trainer: Trainer[LongSettings]) -> Report:
    """Train each variant, and save the best on `held_out`, unless `keep_pooling`."""
    settings = trainer.settings
    base = BaseModel(settings.base, pairs.texts, trainer.device)
    models = fit_variants(base, Corpus(base, pairs, is_sampled=True), trainer)
    test = Corpus(base, held_out, is_sampled=False)
    report = Report(f"{len(test.gains):,} queries, {len(test.ids):,} held-out texts", BASELINE)
    baseline = {BASELINE: base.build_model("chunks")}
    for name, model in (baseline | models).items():
        report.add(name, test.evaluate_model(model))
    models |= baseline  # last, so that a trained variant wins a tie
    systems = [SYSTEMS["pooled"]] if settings.keep_pooling and settings.steps else list(models)
    base.save_model(models[report.select_system(systems)], report, trainer)
    return report

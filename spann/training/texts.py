"""Train on long documents, and the queries that they answer."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..collection.documents.spans import sample_span
from ..encoders.protocol import SUFFIXES
from ..encoders.training.report import Report
from ..errors import InvalidInputError, require_extra
from ..ingest.entries import Columns, Entry
from ..ingest.text import use_encoding
from ..parallel import show_progress
from . import inputs

_MIN_DOCUMENTS, _SPANS_PER_DOCUMENT = 20, 4
_MAX_DOCUMENT_CHARACTERS, _MAX_HELD_OUT_CHARACTERS = 100_000, 2_000_000


def _group_queries(entries: Iterable[Entry], indices: dict[str, int]) -> list[list[str]]:
    """Return the queries of each document. `indices` maps a document's id to its index."""
    queries: list[list[str]] = [[] for _ in indices]
    for entry in entries:
        if str(entry.id) not in indices:
            raise InvalidInputError(f"{entry.location}: no document has the id {entry.id!r}")
        queries[indices[str(entry.id)]] += filter(None, [entry.content.strip()])
    return queries


def train_poolingformer(
    files: Any,
    out: Any,
    *,
    queries: Any = None,
    text: str = "text",
    id: str | None = None,
    query: str = "query",
    encoding: str | None = None,
    progress: bool = False,
    **settings: Any,
) -> Report:
    """Train a PoolingFormer encoder on long documents.

    Args:
        files: One or more paths of tables, or of directories of text files.
        out: The output directory for the model.
        queries: The path of a table with a query and a document's id in each row. With None,
            short spans of each document are its queries.
        text: The table column with the documents' texts.
        id: The id column of both tables. With None, the documents' is chosen as for
            `spann build`, and the queries' is `"id"`.
        query: The column of `queries` with the queries.
        encoding: The encoding of text files that have no byte-order mark. By default, UTF-8.
        progress: Whether to show progress bars.
        **settings: `base`, `documents`, `steps`, `keep_pooling`, `seed`, `device` and
            `overwrite`, as for `spann train poolingformer`.

    Returns:
        The report of each system's metrics on held-out documents.

    Raises:
        InvalidInputError: A setting is invalid, an id is repeated or unknown, or there are too
            few documents.
        IndexExistsError: `out` has other files, or has a model and `overwrite` is not set.
        UnsupportedError: The `train` extra is not installed, or `base` or `device` is unsupported.

    Example:
        >>> report = train_poolingformer("documents.csv", "long-model", queries="queries.csv")
        >>> ndcg = report.scores("PoolingFormer")["nDCG@10"].mean()
    """
    with require_extra("training", "train"):
        from ..encoders.poolingformer.training import LongSettings, build_pairs, train_and_save
        from ..encoders.training.trainer import Trainer, check_output_directory
    check_output_directory(config := LongSettings.parse(out=out, **settings))
    indices, texts, columns = dict[str, int](), list[str](), Columns.parse(id=id, text=text)
    with use_encoding(encoding):
        entries = inputs.open_entries(files, columns, SUFFIXES["text"])
        for entry in inputs.require_unique_ids(entries):
            indices[str(entry.id)] = len(texts)
            texts.append(entry.content[:_MAX_DOCUMENT_CHARACTERS].strip())
    if queries is None:
        rng, spans = random.Random(config.seed), range(_SPANS_PER_DOCUMENT)
        query_lists = [[sample_span(body, rng) for _ in spans if body] for body in texts]
    else:
        with use_encoding(encoding):
            query_lists = _group_queries(inputs.open_reference_table(queries, id, query), indices)
    usable = [i for i, query_list in enumerate(query_lists) if query_list and texts[i]]
    inputs.check_min_count(len(usable), _MIN_DOCUMENTS, "documents with text and a query")
    order = np.random.default_rng(config.seed).permutation(usable)
    max_held_out = np.cumsum([len(texts[i]) for i in order]).searchsorted(_MAX_HELD_OUT_CHARACTERS)
    splits = np.split(order, [min(len(order) // 5, int(max_held_out), config.documents)])
    held_out, pairs = (build_pairs(texts, query_lists, s[: config.documents]) for s in splits)
    digest = inputs.compute_digest([*pairs.texts, *pairs.queries, pairs.gains])
    with show_progress(progress), Trainer(config, digest) as trainer:
        return train_and_save(pairs, held_out, trainer)

"""Train on records and the links between them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..collection.documents.links import JsonId, LinkGraph, Node
from ..encoders.training.report import Report
from ..errors import require_extra
from ..ingest.edges import read_edges
from ..ingest.entries import Columns, TableReader
from ..ingest.text import use_encoding
from ..parallel import show_progress
from .inputs import check_min_count, compute_digest, require_unique_ids

if TYPE_CHECKING:
    from ..encoders.graphformers.links import Links

_MIN_LINKS, _MAX_HELD_OUT = 50, 1500


def build_links(texts: Sequence[str], links: np.ndarray, max_neighbors: int, device: Any) -> Links:
    """Build the training graph. Neighbors are selected by the same rule as in an index."""
    from ..encoders.graphformers.links import Links

    nodes: dict[JsonId, Node] = {index: Node(text, []) for index, text in enumerate(texts)}
    for source, target in links.tolist():
        nodes[source].links.append(target)
    graph = LinkGraph(nodes)
    neighbors: Any = [graph.find_neighbors(index, max_neighbors + 1) for index in nodes]
    return Links(links, neighbors, max_neighbors, device)


def train_graphformers(
    nodes: Any,
    edges: Any,
    out: Any,
    *,
    text: str = "text",
    id: str | None = None,
    encoding: str | None = None,
    progress: bool = False,
    **settings: Any,
) -> Report:
    """Train a GraphFormers encoder on records and the links between them.

    Args:
        nodes: The path of a table of records.
        edges: The path of a file with a source id and a target id in each row.
        out: The output directory for the model.
        text: The column of `nodes` with the texts.
        id: The column of `nodes` with the ids. With None, it is chosen as for `spann build`.
        encoding: The encoding of text files that have no byte-order mark. By default, UTF-8.
        progress: Whether to show progress bars.
        **settings: `base`, `pairs`, `neighbours`, `neighbour_tokens`, `keep_nesting`, `seed`,
            `device` and `overwrite`, as for `spann train graphformers`.

    Returns:
        The report of each system's metrics on held-out links.

    Raises:
        InvalidInputError: A setting is invalid, an id is repeated, or there are too few links.
        IndexExistsError: `out` has other files, or has a model and `overwrite` is not set.
        UnsupportedError: The `train` extra is not installed, or `base` or `device` is unsupported.

    Example:
        >>> report = train_graphformers("nodes.csv", "edges.csv", "graph-model")
        >>> recall = report.scores("GraphFormers")["R@10"].mean()
    """
    with require_extra("training", "train"):
        from ..encoders.graphformers.links import hold_out_links
        from ..encoders.graphformers.training import GraphSettings, train_and_save
        from ..encoders.training.trainer import Trainer
    config = GraphSettings.parse(out=out, **settings)
    indices, texts = dict[Any, int](), list[str]()
    with use_encoding(encoding):
        columns = Columns.parse(id=id, text=text)
        for entry in require_unique_ids(
            TableReader([Path(nodes)], columns, has_typed_payloads=False)
        ):
            indices[entry.id] = len(texts)
            texts.append(entry.content)
        adjacency = read_edges(Path(edges), indices)
    pairs = ((a, b) for a, targets in adjacency.items() for b in targets)
    links = np.array([(indices[a], indices[b]) for a, b in pairs if b in indices and a != b])
    check_min_count(len(links), _MIN_LINKS, "links between the records")
    train_links, held_out = hold_out_links(links, min(len(links) // 10, _MAX_HELD_OUT), config.seed)
    with show_progress(progress), Trainer(config, compute_digest([*texts, links])) as trainer:
        graph = build_links(texts, train_links, config.neighbours, trainer.device)
        return train_and_save(texts, graph, held_out, trainer)

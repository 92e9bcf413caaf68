"""Train MetaHeac on a table of past audiences."""

from typing import Any

import numpy as np

from ..encoders.training.report import Report
from ..errors import InvalidInputError, require_extra
from ..index import Index
from ..ingest.id_lists import resolve_ids
from ..ingest.text import use_encoding
from ..parallel import show_progress
from ..query.lookalike.candidates import stack_vectors
from ..query.lookalike.ranking import sample_background_rows
from ..query.lookalike.seeds import read_seeds
from ..query.lookalike.selection import fit_default_scorer
from ..results import Id
from .inputs import check_min_count, compute_digest, open_reference_table

_MIN_AUDIENCES, _MIN_MEMBERS, _MAX_MEMBERS, _MAX_ROWS = 10, 20, 2000, 2_000_000


def train_metaheac(
    index: Any,
    audiences: Any,
    out: Any,
    *,
    audience: str = "audience",
    id: str | None = None,
    skip_missing: bool = False,
    encoding: str | None = None,
    progress: bool = False,
    **settings: Any,
) -> Report:
    """Train a look-alike model on past audiences.

    Args:
        index: A local index that holds the audiences' members.
        audiences: The path of a table with an audience's name and a member's id in each row.
        out: The directory to write the model to.
        audience, id: The names of those two columns.
        skip_missing: Whether to ignore members that are not in the index.
        encoding: The encoding of text files that have no byte-order mark. By default, UTF-8.
        progress: Whether to show progress bars.
        **settings: The options of `spann train metaheac`.

    Returns:
        The scores on held-out audiences.

    Raises:
        InvalidInputError: There are too few audiences or members, or a setting is invalid.
        RowNotFoundError: A member is not in the index, and `skip_missing` is false.

    Example:
        with spann.Index.open("customers") as index:
            print(train_metaheac(index, "past.csv", "model"))
    """
    with require_extra("training", "train"):
        from ..encoders.metaheac.training import AudienceSettings, Population, train_and_save
        from ..encoders.training.trainer import Trainer, check_output_directory
    check_output_directory(train_settings := AudienceSettings.parse(out=out, **settings))
    if not isinstance(index, Index) or index.backend.path is None:
        raise InvalidInputError(f"index: expected one from Index.open, received {index!r:.80}")
    members: dict[str, dict[Id, None]] = {}
    with use_encoding(encoding):
        for entry in open_reference_table(audiences, id, audience):
            if not (name := entry.content.strip()):
                raise InvalidInputError(f"{entry.location}: its {audience!r} is empty")
            members.setdefault(name, {})[entry.id] = None
    background = sample_background_rows(index.backend)
    check_min_count(len(background), 2 * _MIN_MEMBERS, "records in the index")
    size, positions = len(background), {row.id: i for i, row in enumerate(background)}
    vectors, tasks = [stack_vectors(background, index.metric)], []
    max_members = min(_MAX_MEMBERS, max(_MAX_ROWS // max(len(members), 1), _MIN_MEMBERS))
    for name, ids in members.items():
        resolved = resolve_ids(index.get, [*ids])
        stored_ids, rows = read_seeds(index.get, resolved, skip_missing, name, max_members)
        # A background row that is a member must not be used as a negative example.
        in_background = [i for i in map(positions.get, stored_ids) if i is not None and i < size]
        if len(rows) >= _MIN_MEMBERS and len(in_background) < len(background):
            if new_rows := [row for row in rows if row.id not in positions]:
                positions |= {row.id: i for i, row in enumerate(new_rows, len(positions))}
                vectors.append(stack_vectors(new_rows, index.metric))
            sampled = [positions[row.id] for row in rows]
            tasks.append(np.union1d(sampled, in_background).astype(np.int64))
    check_min_count(len(tasks), _MIN_AUDIENCES, f"audiences of {_MIN_MEMBERS} or more members")
    matrix = np.concatenate(vectors, dtype=np.float32)
    population = Population(matrix, np.arange(len(background)), index.metric)
    inputs = compute_digest([*vectors, *tasks])
    with show_progress(progress), Trainer(train_settings, inputs) as trainer:
        return train_and_save(population, tasks, fit_default_scorer, trainer)

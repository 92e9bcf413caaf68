"""Run a look-alike query: fit a scorer to the seeds, and find the points that it scores highest."""

from typing import TYPE_CHECKING

import numpy as np

from ...config import SearchOptions
from ...errors import InvalidInputError, RowNotFoundError, require_extra
from ...filters.rewrite import intersect_filters
from ...results import Hits, Row
from ..model import Lookalike
from ..reader import PointReader, iterate_pages
from .candidates import (
    ROWS_PER_BATCH,
    Audience,
    search_by_gradient,
    search_candidates,
    stack_vectors,
)
from .seeds import load_seed_ids, read_seeds
from .selection import DistanceScorer, fit_default_scorer

if TYPE_CHECKING:
    from ...encoders.metaheac.adaptation import Learner

_MAX_SCANNED_ROWS, _BACKGROUND_ROWS = 20_000, 2000
_MIN_AUDIENCE, _ROWS_SCORED_PER_MEMBER = 1000, 40
_MAX_NORM_SPREAD = 1.01


def sample_background_rows(reader: PointReader) -> list[Row]:
    """Return a uniform sample. A small index is scanned, since its own sample is too small."""
    if reader.count(None) <= _MAX_SCANNED_ROWS:
        rows = [row for page in iterate_pages(reader, None, ROWS_PER_BATCH) for row in page]
    else:
        rows = reader.sample_rows()
    return [rows[i] for i in np.random.default_rng(0).permutation(len(rows))[:_BACKGROUND_ROWS]]


def load_model(node: Lookalike) -> Learner | None:
    """Load the query's model. Return None if the default scorer is to be used."""
    if not node.model:
        return None
    with require_extra("a look-alike model", "train"):
        from ...encoders.metaheac.adaptation import load_learner
    return load_learner(node.model)


def rank_lookalikes(reader: PointReader, node: Lookalike, k: int, learner: Learner | None) -> Hits:
    if learner and (trained := (learner.config.dim, learner.config.metric)) != (
        reader.dim,
        reader.metric,
    ):
        raise InvalidInputError(
            f"model: {node.model} was trained on {trained[0]} dimensions and {trained[1]}, "
            f"but this index has {reader.dim} and {reader.metric}"
        )
    match_count, filter_, retrieve = reader.count(node.filter), node.filter, reader.retrieve
    seed_ids, rows = read_seeds(retrieve, load_seed_ids(retrieve, node.seeds), node.skip_missing)
    if not rows:
        raise RowNotFoundError("seeds: none of them is in the index")
    seeds = stack_vectors(rows, reader.metric)
    background = stack_vectors(sample_background_rows(reader), reader.metric)
    size = max(k, _MIN_AUDIENCE)  # fewer members give the gradient search too few starting points
    scorer = (learner.fit_scorer if learner else fit_default_scorer)(seeds, background)
    audience = Audience(scorer, reader.metric, size, seed_ids)
    centers = scorer.centers if isinstance(scorer, DistanceScorer) else None
    # A search by dot product finds the nearest rows only if all rows have one norm.
    norms = np.linalg.norm(background, axis=1)
    finds_nearest = reader.metric != "dot" or norms.max() <= _MAX_NORM_SPREAD * norms.min()
    is_searchable = centers is None or finds_nearest
    if node.exact or not is_searchable or match_count <= _ROWS_SCORED_PER_MEMBER * size:
        for page in iterate_pages(reader, filter_, ROWS_PER_BATCH):
            audience.add_candidates(page)
    else:
        if len(seed_ids) > size // 4:  # or else the seeds would fill the search results
            filter_ = intersect_filters(filter_, {"must_not": {"has_id": seed_ids}})
        if centers is None:
            search_by_gradient(reader, audience, seeds, background, filter_)
        else:
            options = SearchOptions(size + min(len(seed_ids), size // 4), filter=filter_)
            search_candidates(reader, audience, centers, options)
    best = sorted(audience.members, reverse=True)[:k]
    ids, scores = [member.id for member in best], [member.score for member in best]
    return Hits(ids, scores, [member.payload for member in best], audience.cost)

"""Run a query tree. Every step uses the same reader, and so the same snapshot."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import InvalidInputError
from ..results import Cost, Hits
from .grouping import search_groups
from .lookalike.ranking import load_model, rank_lookalikes
from .mmr import select_mmr
from .model import Groups, Lookalike, Mmr, Nearest, Query, Scan
from .paging import search_page
from .planner import plan_nearest
from .reader import PointReader

if TYPE_CHECKING:
    from ..encoders.metaheac.adaptation import Learner

_MAX_DEFAULT_MMR_CANDIDATES = 2000


def load_query_model(query: Query) -> Learner | None:
    """Return the `model` for `execute_query`. Call it before opening a reader, since it is slow."""
    return load_model(query.source) if isinstance(query.source, Lookalike) else None


def execute_query(reader: PointReader, query: Query, model: Learner | None) -> Hits:
    if query.offset:
        hits = _execute_page(reader, query, model)
    else:
        hits = _execute_source(reader, query, query.k, model)
    if not query.with_payloads:
        hits.payloads = [None] * len(hits)
    if query.with_vectors and hits.vectors is None:
        return _attach_vectors(reader, hits)
    hits.vectors = hits.vectors if query.with_vectors else None
    return hits


def _execute_page(reader: PointReader, query: Query, model: Learner | None) -> Hits:
    match query.source:
        case Groups():
            raise InvalidInputError(f"offset: expected 0 with groups, received {query.offset}")
        # For these, the hits for any k are a prefix of the hits for a larger k.
        case Scan() | Nearest(exact=True) | Lookalike(exact=True) | Mmr(candidate_count=int()):
            hits = _execute_source(reader, query, query.offset + query.k, model)
            return hits.take(range(query.offset, len(hits)))
    ids_query = query.model_copy(update={"with_payloads": False})

    def search(k: int, is_last: bool) -> Hits:
        return _execute_source(reader, query if is_last else ids_query, k, model)

    return search_page(search, query.offset, query.k)


def _execute_source(reader: PointReader, query: Query, k: int, model: Learner | None) -> Hits:
    """Return the best `k` hits of the query's source. It has a case for each node type."""
    match query.source:
        case Nearest() as node:
            return plan_nearest(reader, node, query.partial).search(k, query.with_payloads)
        case Mmr() as node:
            count = node.candidate_count or min(k, _MAX_DEFAULT_MMR_CANDIDATES)
            plan = plan_nearest(reader, node.source, query.partial)
            candidates = _attach_vectors(reader, plan.search(count, query.with_payloads))
            return select_mmr(candidates, reader.metric, node.diversity, k)
        case Groups() as node:
            plan = plan_nearest(reader, node.source, query.partial)
            return search_groups(plan, node.key, k, node.size)
        case Scan() as node:
            rows = reader.scroll(node.filter, k, None).rows
            ids, vectors, payloads = ([row[i] for row in rows] for i in range(3))
            return Hits(ids, [1.0] * len(rows), payloads, Cost(0, 0, 0), vectors=vectors)  # type: ignore[arg-type]
        case Lookalike() as node:
            return rank_lookalikes(reader, node, k, model)


def _attach_vectors(reader: PointReader, hits: Hits) -> Hits:
    """Drop a hit that has since been deleted, which only a read-only router can see."""
    rows = reader.retrieve(hits.ids)
    hits = hits.take([position for position, row in enumerate(rows) if row])
    return replace(hits, vectors=[row.vector for row in rows if row])

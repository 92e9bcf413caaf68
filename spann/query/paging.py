"""Page through an approximate search by offset, with no hit on two pages.

A search for 20 hits need not start with the hits of a search for 10, so a slice of it can repeat
those of the previous page. Instead, the ranking is defined in tiers that end after 1, 2, 4, ...
pages. Each tier is the hits of a search to its end, without those of the earlier tiers. A page
recomputes the earlier tiers, and so needs no state, only a search that is deterministic.
"""

from collections.abc import Callable
from dataclasses import replace

from ..results import Hits, Id
from .scores import concatenate_hits


def search_page(search: Callable[[int, bool], Hits], offset: int, k: int) -> Hits:
    """Return the `k` hits after the first `offset`, given that earlier pages also had size `k`.

    `search(count, is_last)` returns the best `count` hits. Only the last call needs payloads.
    If `offset` is not a multiple of `k`, the remainder is taken as the size of the first page.
    """
    seen_ids, summaries = set[Id](), list[Hits]()
    first_size = tier_end = offset % k or k
    while True:
        hits, tier_start = search(tier_end, tier_end > offset), len(seen_ids)
        summaries.append(hits.take([]))
        tier = [i for i, id_ in enumerate(hits.ids) if id_ not in seen_ids][: tier_end - tier_start]
        seen_ids.update(hits.ids[i] for i in tier)
        if tier_end > offset or len(seen_ids) < tier_end:  # a short tier is the last
            page, total = hits.take(tier[offset - tier_start :][:k]), concatenate_hits(summaries)
            cost = total.cost._replace(shards=page.cost.shards)
            return replace(page, cost=cost, missing_shards=total.missing_shards)
        tier_end += tier_end - first_size + k

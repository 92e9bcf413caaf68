"""Paging by offset through approximate searches."""

import numpy as np
import pytest

import spann
from spann.query.model import Examples, Mmr, Nearest, Query, Recommend, Related, Vector
from spann.query.paging import search_page
from spann.results import Cost, Hits


def make_unstable_search(row_count, calls):
    """Return a search whose ranking is a different permutation for each k."""

    def search(k, _):
        calls.append(k)
        ids = np.random.default_rng(k).permutation(row_count)[:k].tolist()
        return Hits(ids, [0.0] * len(ids), [None] * len(ids), Cost(1, 1, 1))

    return search


@pytest.mark.parametrize(("first_size", "k"), [(1, 1), (10, 10), (3, 10), (7, 7)])
def test_pages_have_every_hit_once(first_size, k):
    search = make_unstable_search(95, [])
    pages = [search(first_size, True)]
    pages += [search_page(search, offset, k) for offset in range(first_size, 200, k)]
    assert sorted(id_ for page in pages for id_ in page.ids) == list(range(95))
    sizes = [len(page) for page in pages[1:] if page.ids]
    assert set(sizes[:-1]) == {k}


def test_a_page_takes_logarithmically_many_searches():
    page = search_page(make_unstable_search(999, calls := []), 40, 10)
    assert calls == [10, 20, 40, 80] and page.cost == Cost(4, 4, 4, 1)


@pytest.mark.parametrize("fixture_name", ["index_path", "sharded_index_path"])
def test_approximate_pages_do_not_repeat_an_id(request, fixture_name, queries):
    with spann.Index.open(request.getfixturevalue(fixture_name)) as index:
        for n, query in enumerate(queries[:6]):
            nearest = Nearest(target=Vector(values=query))
            for source in (
                nearest,
                nearest.model_copy(update={"filter": {"has_id": list(range(0, 20_000, 4))}}),
                Nearest(target=Related(ids=[n]), recall=0.8),
                Nearest(target=Recommend(positive=Examples(ids=[n], vectors=[query]))),
                Mmr(source=nearest),
            ):
                pages = index.execute_queries(
                    [Query(source=source, offset=offset) for offset in range(0, 50, 10)]
                )
                assert len({id_ for page in pages for id_ in page.ids}) == 50, source
            (second_page,) = index.execute_queries([Query(source=nearest, offset=10)])
            first_ids, top_ids = index.search(query).ids, index.search(query, 20).ids
            assert second_page.ids == [id_ for id_ in top_ids if id_ not in first_ids][:10]

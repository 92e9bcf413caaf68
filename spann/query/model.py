"""The query tree. To add a query type, add its node to `Source`, and a case to executor.py.

Make a node with its `parse` method, which raises InvalidInputError. Nodes are immutable and
serializable. `kind` tells them apart in a message.
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ..config import Settings
from ..messages import FilterJson, IdList, Matrix
from ..results import Filter

Count = Annotated[int, Field(ge=1)]


class Vector(Settings):
    """A target given by its values."""

    kind: Literal["vector"] = "vector"
    values: Matrix


class Related(Settings):
    """A target that is the vector of one stored point, which is left out of the hits."""

    kind: Literal["related"] = "related"
    ids: Annotated[IdList, Field(min_length=1, max_length=1)]


class Examples(Settings):
    """Stored points and vectors, of which a recommendation takes the mean."""

    ids: IdList = []  # noqa: RUF012
    vectors: list[Matrix] = []  # noqa: RUF012


class Recommend(Settings):
    """The target `2 * mean(positive) - mean(negative)`. Stored examples are left out."""

    kind: Literal["recommend"] = "recommend"
    positive: Examples
    negative: Examples = Examples()


class Nearest(Settings):
    """The points nearest to `target`. The other fields are as in `Index.search`."""

    kind: Literal["nearest"] = "nearest"
    target: Annotated[Vector | Related | Recommend, Field(discriminator="kind")]
    filter: FilterJson | None = None
    recall: float | None = None
    nprobe: int | None = None
    exact: bool = False
    score_threshold: float | None = None
    """Only hits that score strictly better are kept."""


class Mmr(Settings):
    """Hits of `source` chosen by maximal marginal relevance."""

    kind: Literal["mmr"] = "mmr"
    source: Nearest
    diversity: Annotated[float, Field(ge=0, le=1)] = 0.5
    candidate_count: Count | None = None
    """How many hits of `source` to choose from. By default, as many as are asked for."""


class Groups(Settings):
    """The best `size` hits of `source` for each of the best k values of the payload's `key`."""

    kind: Literal["groups"] = "groups"
    source: Nearest
    key: str
    size: Count = 3


class Scan(Settings):
    """The points that match `filter` in id order, each with a score of 1."""

    kind: Literal["scan"] = "scan"
    filter: FilterJson | None = None


class Lookalike(Settings):
    """The points most like `seeds`. The fields are as in `Index.lookalike`."""

    kind: Literal["lookalike"] = "lookalike"
    seeds: IdList
    filter: FilterJson | None = None
    model: Path | None = None
    exact: bool = False
    skip_missing: bool = False


Source = Nearest | Mmr | Groups | Scan | Lookalike


class Query(Settings):
    """The root of a query: `k` hits of `source` after the first `offset`, or `k` groups."""

    source: Annotated[Source, Field(discriminator="kind")]
    k: Count = 10
    offset: Annotated[int, Field(ge=0)] = 0
    with_payloads: bool = True
    with_vectors: bool = False
    partial: bool = False

    @property
    def filter(self) -> Filter | None:
        source = self.source
        return (source.source if isinstance(source, Groups | Mmr) else source).filter

    @property
    def needs_snapshot(self) -> bool:
        """Whether it reads points by id, which must be those of the snapshot that it searched.

        On shards a snapshot waits for a write in progress, which searches never do. Look-alike
        tolerates writes between its steps, and is too slow for a router to make them wait.
        """
        node = self.source.source if isinstance(self.source, Groups) else self.source
        only_searches = isinstance(node, Nearest) and isinstance(node.target, Vector)
        return self.with_vectors or not (only_searches or isinstance(node, Lookalike))

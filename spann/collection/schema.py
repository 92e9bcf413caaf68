"""What a collection holds: its vector fields, their encoders, and its payload indexes."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

from ..config import RECIPE_KEY, Metric
from ..filters.paths import get_column_key, get_column_tokenizer
from ..kernels.distances import DTYPES, METRICS, VectorSpec
from ..sparse.tokenizer import DEFAULT_TOKENIZER, Tokenizer
from .recipe import Recipe

DEFAULT_FIELD = ""


class DenseField(NamedTuple):
    """One dense vector per point."""

    dim: int
    dtype: str
    metric: Metric
    recipe: Recipe | None = None
    """How documents become these vectors, if the field has an encoder."""

    @property
    def spec(self) -> VectorSpec:
        return VectorSpec.from_names(self.dtype, self.metric, self.dim)


class PayloadIndex(NamedTuple):
    key: str
    text: bool | Tokenizer
    """False for whole values. For the words of strings, True or else non-default options."""

    @staticmethod
    def from_column_name(name: str) -> PayloadIndex:
        tokenizer = get_column_tokenizer(name)
        text = tokenizer == DEFAULT_TOKENIZER or tokenizer or False
        return PayloadIndex(get_column_key(name), text)


class CollectionSchema(NamedTuple):
    fields: Mapping[str, DenseField]
    """By name. An index stores one field, whose name is DEFAULT_FIELD."""
    payload_indexes: tuple[PayloadIndex, ...] | None = None
    """None on a router or a client, which would need a request to learn them."""

    @property
    def default_field(self) -> DenseField:
        return self.fields[DEFAULT_FIELD]


def load_schema(
    spec: VectorSpec, metadata: Mapping[str, Any], columns: Iterable[str] | None = None
) -> CollectionSchema:
    """Make the schema from its stored parts. `columns` are the payload indexes' stored names."""
    recipe = Recipe.parse(**stored) if (stored := metadata.get(RECIPE_KEY)) else None
    field = DenseField(spec.dim, DTYPES[spec.element], cast(Metric, METRICS[spec.metric]), recipe)
    indexes = tuple(map(PayloadIndex.from_column_name, columns or ()))
    return CollectionSchema({DEFAULT_FIELD: field}, None if columns is None else indexes)

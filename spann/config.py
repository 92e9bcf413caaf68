"""Validated settings and limits. An option has the same name in Python, JSON and the CLI."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic
from pydantic import ByteSize, Field, JsonValue, model_validator

from .errors import InvalidInputError

Metric = Literal["l2", "cosine", "dot"]
Dtype = Literal["float32", "float16", "int8", "uint8"]
IoMode = Literal["auto", "direct", "cached"]

RECIPE_KEY = "spann.encoding"
"""The metadata key under which an index stores its document encoding configuration."""
COLUMN_FORMATS_KEY = "spann.column_formats"
"""The metadata key under which an index stores the format in which each CSV column was read."""

DEFAULT_RECALL = 0.95
MAX_VECTOR_VALUE = 3.4028234663852886e38  # the largest finite float32
MAX_DIMENSIONS = 16_384
MAX_ROWS = 400_000_000
"""Rows in one shard, or in an unsharded index."""
MAX_SHARDS = 4096
MAX_ID_BYTES = 500
MAX_PAYLOAD_BYTES = 1 << 20
MAX_PAYLOAD_DEPTH = 64
MAX_PAYLOAD_INDEXES = 100
MAX_FILTER_DEPTH = 64
MAX_FILTER_CONDITIONS = 20_000
MAX_WRITE_BYTES = 4 << 30
"""Bytes of vectors and payloads in one write call."""
MAX_SELECTED_ROWS = 10_000_000
"""Rows that a filter may select for one write to a sharded or document index."""
MAX_SEEDS = 1_000_000
"""Seed ids in one lookalike query."""
MAX_TEXT_CHARACTERS = 20_000_000
MAX_QUERY_CHARACTERS = 100_000
MAX_FILE_BYTES = 256 << 20
"""Bytes in one file that an encoder reads."""
MAX_RECORD_BYTES = 256 << 20
"""Bytes of one record's id and payload, summed over all of its passages."""


class Settings(pydantic.BaseModel):
    """The base class of immutable settings that reject unknown fields."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """Validate `values`. An InvalidInputError names each invalid field and its value."""
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            raise InvalidInputError("; ".join(map(_format_error, error.errors()))) from None


def _format_error(error: Any) -> str:
    if not error["loc"]:
        return str(error["ctx"]["error"])
    return f"{error['loc'][0]}: {error['msg']}, received {error['input']!r:.80}"


class MetricSettings(Settings):
    metric: Metric


class MetadataSettings(Settings):
    metadata: dict[str, JsonValue] = Field(default_factory=dict)


class BuildSettings(MetricSettings, MetadataSettings):
    """Settings of one build.

    `memory` and `serving_memory` are the RAM budgets for building and for searching. `copies` is
    the number of posting lists per row, and `bounded` caps the length of a posting list. `compact`
    trades speed for disk space.
    """

    memory: ByteSize | None = None
    serving_memory: ByteSize | None = None
    copies: Annotated[int, Field(ge=1, le=24)] | None = None
    compact: bool = False
    bounded: bool = True
    enforce_serving_memory: bool = True
    """False admits rows that have outgrown `serving_memory`, as writes to an index may."""
    is_shard: bool = False
    indexed_columns: tuple[str, ...] = ()


class ShardSettings(Settings):
    shards: Annotated[int, Field(ge=1, le=MAX_SHARDS)] = 1
    ray: str | None = None

    @model_validator(mode="after")
    def _check_ray_has_shards(self) -> Self:
        if self.ray and self.shards == 1:
            raise ValueError("ray: Ray builds one shard per task, so give shards as well")
        return self


class OpenSettings(Settings):
    path: Path
    io: IoMode = "auto"
    writable: bool | Literal["on demand"] = False


class CreateSettings(Settings):
    """The dimension and dtype of an index's vectors."""

    dim: Annotated[int, Field(ge=1, le=MAX_DIMENSIONS)]
    dtype: Dtype


class ScrollSettings(Settings):
    limit: Annotated[int, Field(ge=1)]


class SearchSettings(Settings):
    """Settings of one search. `recall`, `nprobe` and `exact` are mutually exclusive."""

    k: Annotated[int, Field(ge=1)] = 10
    recall: Annotated[float, Field(gt=0, le=1)] | None = None
    nprobe: Annotated[int, Field(ge=1)] | None = None
    exact: bool = False

    @model_validator(mode="after")
    def _check_exclusive_options(self) -> Self:
        if (self.recall is not None) + (self.nprobe is not None) + self.exact > 1:
            raise ValueError("pass only one of recall, nprobe and exact")
        return self


class SearchOptions(NamedTuple):
    """The arguments of `Index.search`. They are validated only when no plan is cached for them."""

    k: int
    recall: float | None = None
    nprobe: int | None = None
    exact: bool = False
    filter: Any = None
    with_payloads: bool = True
    partial: bool = False
    min_recall: float | None = None
    """The caller's own target, if routing or an audit has raised `recall` above it.

    `recall` is lowered, as far as this value, where it would otherwise need an exact scan.
    """

    def parse_settings(self) -> SearchSettings:
        k, recall, nprobe, exact, *_ = self
        return SearchSettings.parse(k=k, recall=recall, nprobe=nprobe, exact=exact)

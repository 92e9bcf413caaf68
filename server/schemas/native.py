"""Bodies of the routes under `/spann`, and the JSON headers of their binary frames."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from fastapi import Body
from pydantic import Field

from ...config import MAX_SEEDS, Metric
from ...wire import CONTENT_TYPE
from ..settings import MAX_BATCH
from .common import JsonObject, PointId, Recall, RequestModel, VectorInput

BinaryBody = Annotated[bytes, Body(media_type=CONTENT_TYPE)]


class DocumentsHeader(RequestModel):
    documents: Annotated[list[VectorInput], Field(max_length=MAX_BATCH)] | None = None
    """Texts or files to encode, in place of the frame's matrix."""


class SearchHeader(DocumentsHeader):
    k: Any = 10
    recall: Any = None
    nprobe: Any = None
    exact: Any = False
    filter: Any = None
    with_payloads: bool = True
    partial: bool = False


class UpsertHeader(DocumentsHeader):
    ids: Annotated[list[Any], Field(max_length=MAX_BATCH)]
    payloads: list[Any] | None = None


class StartBuild(RequestModel):
    files: Annotated[list[str], Field(min_length=1, max_length=10_000)]
    ids: str | None = None
    payloads: str | None = None
    id: str | None = None
    vector: str | None = None
    text: str | None = None
    as_text: list[str] = Field(default_factory=list)
    column_formats: dict[str, str] = Field(default_factory=dict)
    encoding: str | None = None
    edges: str | None = None
    encoder: str | None = None
    metric: Metric | None = None
    memory: int | str | None = None
    shards: int = 1
    compact: bool = False
    serving_memory: int | str | None = None


class Lookalike(RequestModel):
    seeds: Annotated[list[PointId], Field(min_length=1, max_length=MAX_SEEDS)]
    k: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 100
    filter: JsonObject | None = None
    model: str | None = Field(None, description="The name of a --lookalike-model directory.")
    exact: bool = False
    skip_missing: bool = False
    with_payloads: bool = True


class MeasureRecall(RequestModel):
    k: Annotated[int, Field(ge=1, le=1000)] = 10
    targets: list[Recall] = Field([0.8, 0.9, 0.95, 0.99], max_length=16)
    queries: Annotated[int, Field(ge=1, le=2000)] = 200


class BuildStatus(TypedDict):
    status: Literal["running", "done", "failed"]
    stage: str
    progress: float
    error: str | None


class VectorInfo(TypedDict):
    dim: int
    dtype: str
    metric: str
    encoder: NotRequired[str]
    takes: NotRequired[str]
    recipe: NotRequired[JsonObject]

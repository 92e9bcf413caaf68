"""Bodies of the collection, payload index, alias and snapshot routes."""

from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, Field

from ...config import MAX_DIMENSIONS, Dtype
from .common import JsonObject, Recall, RequestModel, Unsupported


class VectorParams(RequestModel):
    size: Annotated[int, Field(ge=1, le=MAX_DIMENSIONS)]
    distance: Literal["Cosine", "Euclid", "Dot"]
    datatype: Dtype | None = None
    hnsw_config: JsonObject | None = None
    quantization_config: JsonObject | None = None
    on_disk: bool | None = None
    memory: Any = None


class Metadata(BaseModel, extra="allow"):
    """Arbitrary user metadata, and the SPANN settings that the dialect has no field for."""

    recall: Recall | None = None
    serving_memory: int | str | None = None
    encoder: str | None = None


class HnswConfig(BaseModel, extra="allow"):
    m: int | None = None
    ef_construct: int | None = None
    full_scan_threshold: int | None = None


class CollectionOptions(RequestModel):
    """Except for `metadata`, these tune Qdrant's engine. They are accepted and have no effect."""

    hnsw_config: HnswConfig | None = None
    optimizers_config: JsonObject | None = None
    quantization_config: JsonObject | str | None = None
    strict_mode_config: JsonObject | None = None
    rescoring_strategy: Any = None
    sparse_vectors: Unsupported = None
    metadata: Metadata | None = None


class CreateCollection(CollectionOptions):
    vectors: VectorParams | Annotated[dict[str, VectorParams], Field(max_length=1)] | None = None
    shard_number: int | None = None
    sharding_method: Literal["auto"] | None = None
    replication_factor: int | None = None
    write_consistency_factor: int | None = None
    on_disk_payload: bool | None = None
    wal_config: JsonObject | None = None
    payload: Any = None
    id_tracker: Any = None


class UpdateCollection(CollectionOptions):
    vectors: JsonObject | None = None
    params: JsonObject | None = None


FieldType = Literal["keyword", "integer", "float", "bool", "datetime", "uuid", "text"]


class FieldParams(RequestModel):
    type: FieldType
    # The options of a text index
    tokenizer: str | None = Field(
        default=None, description="word, multilingual, whitespace or prefix."
    )
    lowercase: bool | None = None
    ascii_folding: bool | None = None
    min_token_len: int | None = None
    max_token_len: int | None = None
    # Unsupported features, which may only be disabled
    stemmer: dict[Literal["type"], Literal["none"]] | None = None
    stopwords: None = None
    phrase_matching: Literal[False] | None = None
    scoring: Literal[False] | None = None
    prefix: Literal[False] | None = None
    nested: None = None
    # Storage hints for Qdrant's engine, on which no result depends
    on_disk: bool | None = None
    memory: Any = None
    enable_hnsw: bool | None = None
    is_tenant: bool | None = None
    is_principal: bool | None = None
    lookup: bool | None = None
    range: bool | None = None


class CreateFieldIndex(RequestModel):
    field_name: str
    field_schema: FieldType | FieldParams = "keyword"


class DeleteAlias(RequestModel):
    alias_name: str


class Alias(RequestModel):
    alias_name: str
    collection_name: str


class RenameAlias(RequestModel):
    old_alias_name: str
    new_alias_name: str


class AliasAction(RequestModel):
    create_alias: Alias | None = None
    delete_alias: DeleteAlias | None = None
    rename_alias: RenameAlias | None = None


class ChangeAliases(RequestModel):
    actions: Annotated[list[AliasAction], Field(max_length=1000)]


CollectionList = dict[Literal["collections"], list[dict[Literal["name"], str]]]


class CollectionInfo(TypedDict):
    status: Literal["green", "yellow", "red"]
    optimizer_status: Literal["ok"] | dict[Literal["error"], str]
    segments_count: int
    points_count: int
    indexed_vectors_count: int
    payload_schema: dict[str, JsonObject]
    config: JsonObject


class SnapshotInfo(TypedDict):
    name: str
    creation_time: str
    size: int

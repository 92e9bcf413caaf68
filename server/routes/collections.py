"""Routes for collections and their payload indexes."""

from typing import Any, Literal

from fastapi import Request

from ...collection.operations import merge_objects
from ...collection.recipe import Recipe
from ...errors import InvalidInputError
from ...index import Index
from ...wire import DISTANCE_NAMES, DISTANCES
from ..payload_schema import create_field_index, describe_payload_indexes
from ..schemas import collections as schemas
from ..schemas.collections import CreateFieldIndex
from ..schemas.common import COMPLETED, JsonObject, UpdateResult
from .base import MAINTENANCE, WRITE, CatalogDep, CollectionDep, create_router, is_verbatim

# Qdrant's defaults, because `QdrantClient.migrate` applies these sections to its destination.
_HNSW_DEFAULTS = {"m": 16, "ef_construct": 100, "full_scan_threshold": 10_000}
_OPTIMIZER_DEFAULTS = {"default_segment_number": 0, "flush_interval_sec": 5}
_WAL_DEFAULTS = {"wal_capacity_mb": 32, "wal_segments_ahead": 0}

router = create_router("collections", "/collections")


@router.get("")
def list_collections(catalog: CatalogDep) -> schemas.CollectionList:
    return {"collections": [{"name": name} for name in catalog.list_names()]}


@router.get("/{name}/exists")
def has_collection(catalog: CatalogDep, name: str) -> dict[Literal["exists"], bool]:
    return {"exists": catalog.has_collection(catalog.resolve_alias(name))}


@router.put("/{name}", openapi_extra=WRITE)
def create_collection(
    request: Request, catalog: CatalogDep, name: str, body: schemas.CreateCollection
) -> bool:
    metadata = body.metadata or schemas.Metadata()
    encoder = catalog.find_encoder(metadata.encoder) if metadata.encoder else None
    recipe = encoder and Recipe.from_encoder(encoder)
    if not body.vectors and not recipe:
        raise InvalidInputError("vectors: expected a size and a distance, or else metadata.encoder")
    is_named = isinstance(body.vectors, dict) and bool(body.vectors)
    vectors: Any = body.vectors if is_named else {"": body.vectors or None}
    ((vector_name, vector),) = vectors.items()
    if recipe and vector and vector.size != (dim := recipe.load_encoder().dim):
        raise InvalidInputError(f"vectors.size: {recipe.label} gives {dim}, received {vector.size}")
    config = {"created": not is_verbatim(request), "vector_name": vector_name, "is_named": is_named}
    with catalog.lock:
        Index.create(
            catalog.get_new_path(name),
            vector.size if vector and not recipe else None,
            vector and DISTANCES[vector.distance],
            encoder=encoder,
            dtype=(vector and vector.datatype) or "float32",
            serving_memory=metadata.serving_memory,
            metadata={"rest": _merge_options(config, body)},
        ).close()
    return True


@router.get("/{name}")
def get_collection(collection: CollectionDep) -> schemas.CollectionInfo:
    payload_schema = describe_payload_indexes(collection)  # first, so that stats has its errors
    stats, config = collection.index.stats(), collection.config
    vector: JsonObject = {"size": stats.dim, "distance": DISTANCE_NAMES[stats.metric]}
    vector |= {"datatype": stats.dtype} if stats.dtype in ("float16", "uint8") else {}
    vectors = {collection.vector_name: vector} if config.get("is_named") else vector
    error = stats.read_error or stats.upkeep_error
    return {
        "status": "red" if error else "yellow" if stats.unfolded_entries else "green",
        "optimizer_status": {"error": error} if error else "ok",
        "segments_count": 1,
        "points_count": stats.count,
        "indexed_vectors_count": stats.passages or stats.count,
        "payload_schema": payload_schema,
        "config": {
            "params": {"vectors": vectors, "shard_number": len(stats.shard_rows)},
            "hnsw_config": _HNSW_DEFAULTS | _get_options(config, "hnsw_config"),
            "optimizer_config": _OPTIMIZER_DEFAULTS | _get_options(config, "optimizers_config"),
            "wal_config": _WAL_DEFAULTS | _get_options(config, "wal_config"),
            "metadata": config.get("metadata"),
        },
    }


@router.patch("/{name}", openapi_extra=WRITE)
def update_collection(catalog: CatalogDep, name: str, body: schemas.UpdateCollection) -> bool:
    for field in ("serving_memory", "encoder"):
        if getattr(body.metadata, field, None) is not None:
            raise InvalidInputError(f"metadata.{field}: it is set when a collection is created")
    with catalog.lock:
        collection = catalog.get_collection(name)
        if (config := _merge_options(collection.config, body)) != collection.config:
            collection.update_config(**config)
    return True


@router.delete("/{name}", openapi_extra=WRITE)
def delete_collection(catalog: CatalogDep, name: str) -> bool:
    return catalog.delete_collection(name)


@router.put("/{name}/index", openapi_extra=MAINTENANCE)
def create_payload_index(catalog: CatalogDep, name: str, body: CreateFieldIndex) -> UpdateResult:
    key, schema = body.field_name, body.field_schema
    params = schemas.FieldParams(type=schema) if isinstance(schema, str) else schema
    create_field_index(catalog.get_collection(name), key, params)
    with catalog.lock:  # The config may have changed while the index was being built.
        collection = catalog.get_collection(name)
        field_types = collection.config.get("field_types", {})
        collection.update_config(field_types=field_types | {key: params.type})
    return COMPLETED


@router.delete("/{name}/index/{field:path}", openapi_extra=WRITE)
def delete_payload_index(collection: CollectionDep, field: str) -> UpdateResult:
    collection.index.drop_payload_index(field)
    return COMPLETED


def _merge_options(config: JsonObject, body: schemas.CollectionOptions) -> JsonObject:
    """Return `config` with the stored options that `body` sets.

    As in Qdrant, a null leaves an engine option unchanged, and in an update removes a metadata key.
    """
    stored_fields = {"hnsw_config", "optimizers_config", "wal_config", "metadata"}
    options = body.model_dump(include=stored_fields, exclude_unset=True)
    is_update, merged = isinstance(body, schemas.UpdateCollection), dict(config)
    for name in filter(options.get, options):
        changes = options[name] if name == "metadata" else _get_options(options, name)
        merged[name] = merge_objects(config.get(name, {}), changes, remove_nulls=is_update)
    return merged


def _get_options(config: JsonObject, section: str) -> JsonObject:
    """Return the options in `config[section]` that are set. Only a request may say "auto"."""
    options = config.get(section, {}).items()
    return {name: value for name, value in options if value not in (None, "auto")}

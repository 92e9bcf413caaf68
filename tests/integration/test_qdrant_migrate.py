"""`QdrantClient.migrate` to and from a server."""

import uuid
from contextlib import closing

import numpy as np
from qdrant_client import QdrantClient, models
from support.oracle import make_embeddings
from support.servers import run_server

import spann

IDS = [*range(140), 2**64 - 1, *(str(uuid.UUID(int=n)) for n in range(9))]


def read_points(client, name):
    points, _ = client.scroll(name, limit=1000, with_vectors=True)
    return {point.id: (point.vector, point.payload) for point in points}


def assert_same_collections(source, destination, names):
    for name in names:
        assert read_points(destination, name) == read_points(source, name)
        actual, expected = (client.get_collection(name).config for client in (destination, source))
        assert (actual.params.vectors, actual.metadata) == (
            expected.params.vectors,
            expected.metadata,
        )


def test_migration_from_and_to_qdrant_copies_collections(server):
    vector = models.VectorParams(size=4, distance="Dot")
    with (
        closing(QdrantClient(":memory:")) as source,
        closing(QdrantClient(":memory:")) as destination,
        closing(QdrantClient(server.url)) as client,
    ):
        source.create_collection("plain", vector, metadata={"owner": "shop"})
        source.create_collection("named", {"text": vector})
        source.create_collection("empty", vector)
        for id_, row in zip(IDS, make_embeddings(len(IDS), 4).tolist(), strict=True):
            source.upsert(
                "plain", [models.PointStruct(id=id_, vector=row, payload={"a": [row[0]]})]
            )
            source.upsert("named", [models.PointStruct(id=id_, vector={"text": row})])
        for existing in (client, destination):
            existing.create_collection("plain", models.VectorParams(size=2, distance="Euclid"))
        names = ["plain", "named", "empty"]
        source.migrate(client, recreate_on_collision=True)
        assert_same_collections(source, client, names)
        client.update_collection(
            "plain", optimizers_config=models.OptimizersConfigDiff(max_optimization_threads="auto")
        )
        client.migrate(destination, names, recreate_on_collision=True)
        assert_same_collections(source, destination, names)
        assert all(map(client.delete_collection, names))


def test_migration_between_servers_copies_built_indexes(server, plugin_encoder, tmp_path):
    rows, directory = make_embeddings(500, 4), tmp_path / "data"
    payloads = [{"n": n, "title": f"word{n} other"} for n in range(len(rows))]
    with spann.Index.build(directory / "indexed", rows, None, payloads, "cosine") as index:
        index.create_payload_index("n")
        index.create_payload_index("title", text=True)
    spann.Index.build(directory / "shards", rows, metric="l2", shards=2).close()
    spann.Index.build(directory / "bytes", (rows * 9).astype(np.uint8), metric="l2").close()
    with spann.Index.create(directory / "texts", encoder=plugin_encoder) as index:
        index.upsert([1, 2], ["w1 w2", "w3 " * 100])
    names = ["bytes", "indexed", "shards", "texts"]
    with (
        run_server(directory, tmp_path / "log", "--read-only") as source_server,
        closing(QdrantClient(source_server.url)) as source,
        closing(QdrantClient(server.url)) as destination,
    ):
        source.migrate(destination)
        assert_same_collections(source, destination, names)
        schema = destination.get_collection("indexed").payload_schema
        assert set(schema) == {"n", "title"} and schema["title"].data_type == "text"
        assert all(map(destination.delete_collection, names))

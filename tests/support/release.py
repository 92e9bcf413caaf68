"""The expected content of the indexes that the released commit ca7c758 wrote, in format 1."""

import json
import uuid

import numpy as np

from support.paths import DATA_DIRECTORY

ARCHIVE_PATH = DATA_DIRECTORY / "release-ca7c758.tar.xz"

# Fixture name: (dim, dtype, metric).
VECTOR_FORMATS = {
    "coded": (72, "float32", "cosine"),
    "unquantized": (63, "float16", "dot"),
    "sharded": (48, "float32", "l2"),
    "pending": (192, "uint8", "l2"),
    "passages": (12, "float32", "cosine"),
    "unmerged": (56, "float32", "l2"),
    "payload_columns": (3, "int8", "l2"),
    "served": (48, "float32", "l2"),
}


def parse_id(value):
    return uuid.UUID(value["uuid"]) if isinstance(value, dict) else value


class Oracle:
    """A fixture's expected records as dicts by id, with float64 brute-force search."""

    def __init__(self, directory):
        self.values = json.loads((directory / "expected.json").read_text())
        self.dim, self.dtype, self.metric = VECTOR_FORMATS[directory.name]
        self.queries = np.load(directory / "queries.npy")
        ids = list(map(parse_id, self.values["ids"]))
        offsets = np.cumsum(self.values["vector_counts"])[:-1]
        matrices = np.split(np.load(directory / "vectors.npy"), offsets)
        # A record has one vector for each passage.
        self.vectors = dict(zip(ids, matrices, strict=True))
        self.payloads = dict(zip(ids, self.values["payloads"], strict=True))
        self.deleted_ids = list(map(parse_id, self.values["deleted_ids"]))

    def upsert_record(self, record_id, vector, payload):
        self.vectors[record_id], self.payloads[record_id] = vector[None], payload

    def delete_record(self, record_id):
        del self.vectors[record_id], self.payloads[record_id]
        self.deleted_ids.append(record_id)

    def select_ids(self, predicate):
        return [key for key, payload in self.payloads.items() if predicate(payload or {})]

    def compute_distances(self, queries, ids):
        """Return a (query, id) matrix. Similarities are negated, so that lower is nearer."""
        matrices = [self.vectors[record_id] for record_id in ids]
        rows, queries = np.concatenate(matrices).astype(np.float64), queries.astype(np.float64)
        if self.metric == "l2":
            distances = np.array([np.linalg.norm(rows - query, axis=1) for query in queries])
        else:
            distances = -queries @ rows.T
        if self.metric == "cosine":
            distances /= np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
        offsets = np.cumsum([0, *map(len, matrices[:-1])])
        return np.minimum.reduceat(distances, offsets, axis=1)


def check_rows(index, oracle):
    ids = list(oracle.payloads)
    assert len(index) == len(ids)
    assert (index.dim, index.dtype, index.metric) == (oracle.dim, oracle.dtype, oracle.metric)
    index.verify()
    rows = index.get(ids)
    assert [row.id for row in rows] == ids
    assert {row.id: row.payload for row in rows} == oracle.payloads
    for row in rows:
        if len(vectors := oracle.vectors[row.id]) == 1:
            assert row.vector.tolist() == vectors[0].tolist(), row.id
        else:
            np.testing.assert_allclose(row.vector, vectors.mean(axis=0), atol=1e-5)
    exported = [(row.id, row.payload) for row in index.export()]
    assert len(exported) == len(ids) and dict(exported) == oracle.payloads
    assert index.get(oracle.deleted_ids) == [None] * len(oracle.deleted_ids)

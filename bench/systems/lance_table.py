"""LanceDB, with an IVF index of RaBitQ codes and refinement from the table's vectors."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import IvfPq, IvfRq

from .job import Job, Setting, Sweep

ROWS_PER_BATCH = 100_000


def _to_distance(metric: str) -> Any:
    return "dot" if metric == "dot" else "l2"


def to_column(vectors: np.ndarray) -> Any:
    return pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), vectors.shape[1])


def create_table(directory: Path, vectors: np.ndarray, metric: str, labels: dict[str, Any]) -> Any:
    columns = {"id": np.arange(len(vectors)), **labels}

    def iter_batches() -> Iterator[Any]:
        for start in range(0, len(vectors), ROWS_PER_BATCH):
            rows = slice(start, start + ROWS_PER_BATCH)
            scalars = {name: values[rows] for name, values in columns.items()}
            yield pa.record_batch({"vector": to_column(vectors[rows]), **scalars})

    schema = next(iter_batches()).schema
    table = lancedb.connect(directory).create_table("vectors", iter_batches(), schema=schema)
    create_vector_index(table, metric)
    return table


def create_vector_index(table: Any, metric: str) -> None:
    dim, partitions = table.schema.field("vector").type.list_size, math.sqrt(table.count_rows())
    index_type = IvfRq if dim % 8 == 0 else IvfPq  # LanceDB's RaBitQ needs a multiple of 8
    config = index_type(distance_type=_to_distance(metric), num_partitions=round(partitions))
    table.create_index("vector", config=config)


def build_query(
    table: Any, metric: str, k: int, where: str, nprobes: int, refine: int, query: np.ndarray
) -> Any:
    """Return a LanceDB query. If `nprobes` is 0, it scores every row that matches `where`."""
    request = table.search(query.astype(np.float32)).distance_type(_to_distance(metric)).limit(k)
    request = request.where(where, prefilter=True) if where else request
    if not nprobes:
        return request.bypass_vector_index()
    return request.nprobes(nprobes).refine_factor(refine)


def search_ids(*arguments: Any) -> Any:
    """Run `build_query(*arguments)`, and return the ids of its results."""
    return build_query(*arguments).select(["id", "_distance"]).to_arrow()["id"].to_numpy()


def build_index(job: Job) -> None:
    create_table(Path(job.directory), job.map_vectors(), job.metric, {})


def sweep_settings(job: Job) -> Sweep:
    table = lancedb.connect(job.directory).open_table("vectors")

    def search_batch(nprobes: int, refine: int, queries: np.ndarray) -> Any:
        request = build_query(table, job.metric, job.k, "", nprobes, refine, queries)
        rows = request.select(["id", "_distance"]).to_arrow()
        if len(queries) == 1:  # the result of a single query has no `query_index` column
            return [rows["id"].to_numpy()]
        rows = rows.sort_by([("query_index", "ascending"), ("_distance", "ascending")])
        starts = np.searchsorted(rows["query_index"].to_numpy(), np.arange(1, len(queries)))
        return np.split(rows["id"].to_numpy(), starts)

    for nprobes, refine in ((10, 4), (24, 6), (60, 10), (200, 20)):
        call = partial(search_ids, table, job.metric, job.k, "", nprobes, refine)
        yield Setting(
            f"nprobes={nprobes} refine={refine}",
            call,
            partial(search_batch, nprobes, refine),
            releases_gil=True,
        )

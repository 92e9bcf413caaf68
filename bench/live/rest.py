"""The overhead of REST over the library, and a comparison with PostgreSQL's pgvector."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from pydantic_core import from_json

from ...errors import UnsupportedError
from .. import servers
from ..dataset import Dataset
from ..report import RECALL_TARGETS, interpolate_metric
from ..timing import Metrics, time_each

_K, _ROUNDS = 10, 5


def measure_rest(data: Dataset, out: Path) -> Iterator[Metrics]:
    index = data.build_index(out / "index")
    with (
        servers.serve_index(index.path, "--read-only") as (server, remote),
        servers.run_server(out, out / "empty.log", module=f"{__package__}.empty_server") as empty,
    ):
        bodies = [servers.encode_query(query, _K, 0.95) for query in data.queries]
        calls: dict[str, Any] = {
            "library": (index.search, data.queries),
            "empty FastAPI route": (partial(servers.post_query, empty.open_connection()), bodies),
            "JSON query": (partial(servers.post_query, server.open_connection()), bodies),
            "spann.connect": (remote.search, data.queries),
            "library batch": (index.search_batch, [data.queries]),
            "binary batch": (remote.search_batch, [data.queries]),
        }
        rounds = [[time_each(*call)[1].sum() for call in calls.values()] for _ in range(_ROUNDS)]
    ms = dict(zip(calls, 1e3 * np.median(rounds, axis=0) / len(data.queries), strict=True))
    overhead_ms = ms["JSON query"] - ms["library"]
    ratios = {
        "JSON query": {"added over empty": overhead_ms / ms["empty FastAPI route"]},
        "binary batch": {"share of library QPS": ms["library batch"] / ms["binary batch"]},
    }
    for name, latency in ms.items():
        yield {"call": name, "ms a query": latency, **ratios.get(name, {})}


def measure_pgvector(data: Dataset, out: Path) -> Iterator[Metrics]:
    """The PG* environment variables select the server. Both clients' times include encoding."""
    try:
        import psycopg
        from pgvector.psycopg import register_vector
    except ImportError:
        raise UnsupportedError("pgvector needs: pip install pgvector 'psycopg[binary]'") from None
    data.build_index(out / "index").close()
    true_keys, table = data.compute_true_keys(_K), f"spann_bench_{secrets.token_hex(4)}"
    operator, opclass = ("<#>", "ip") if data.metric == "dot" else ("<->", "l2")

    def measure_search(search: Any) -> Metrics:
        time_each(search, data.queries)  # warm-up
        ids, seconds = time_each(search, data.queries)
        return {"recall": data.evaluate_results(ids, true_keys), "mean_ms": 1e3 * seconds.mean()}

    def search_pgvector(query: np.ndarray) -> list[int]:
        sql = f"SELECT id FROM {table} ORDER BY v {operator} %b LIMIT {_K}"
        return [row[0] for row in database.execute(sql, [query.astype(np.float32)], prepare=True)]

    def search_spann(recall: float, query: np.ndarray) -> list[int]:
        reply = servers.post_query(connection, servers.encode_query(query, _K, recall))
        return [point["id"] for point in from_json(reply)["result"]["points"]]

    with psycopg.connect(autocommit=True) as database:
        database.execute("CREATE EXTENSION IF NOT EXISTS vector")
        register_vector(database)
        try:
            build_seconds = _load_table(database, table, data, opclass)
            peer_points = []
            for ef_search in (10, 16, 24, 40, 64, 100, 200, 400, 800):
                database.execute(f"SET hnsw.ef_search = {ef_search}")
                peer_points.append(measure_search(search_pgvector))
            (size,) = database.execute(f"SELECT pg_total_relation_size('{table}')").fetchall()[0]
        finally:
            database.execute(f"DROP TABLE IF EXISTS {table}")
    with (
        servers.run_server(out / "index", out / "log", "--read-only", "--io=cached") as server,
        closing(server.open_connection()) as connection,
    ):
        targets = (0.6, 0.7, 0.8, 0.88, 0.92, 0.96, 0.98, 0.995)
        spann_points = [measure_search(partial(search_spann, target)) for target in targets]
        memory = psutil.Process(server.process.pid).memory_info()
    for target in RECALL_TARGETS:
        spann_ms = interpolate_metric(spann_points, target, "mean_ms")
        peer_ms = interpolate_metric(peer_points, target, "mean_ms")
        if spann_ms and peer_ms:
            row = {"recall": target, "SPANN QPS": 1e3 / spann_ms, "pgvector QPS": 1e3 / peer_ms}
            yield {**row, "ratio": peer_ms / spann_ms}
    yield {
        "SPANN private MB": servers.get_private_mb(memory),
        "SPANN with mapped MB": memory.rss / 1e6,
        "pgvector table and index MB": size / 1e6,
        "pgvector build s": build_seconds,
    }


def _load_table(database: Any, table: str, data: Dataset, opclass: str) -> float:
    """Copy `data` into a new `table`, and return the seconds to build its HNSW index."""
    database.execute(f"CREATE TABLE {table} (id bigint, v vector({data.vectors.shape[1]}))")
    with database.cursor().copy(f"COPY {table} FROM STDIN WITH (FORMAT BINARY)") as copy:
        copy.set_types(["bigint", "vector"])
        for row, vector in enumerate(data.vectors):
            copy.write_row((row, np.asarray(vector, np.float32)))
    started = time.perf_counter()
    database.execute("SET maintenance_work_mem = '4GB'")
    database.execute(f"CREATE INDEX ON {table} USING hnsw (v vector_{opclass}_ops)")
    database.execute(f"VACUUM ANALYZE {table}")
    return time.perf_counter() - started

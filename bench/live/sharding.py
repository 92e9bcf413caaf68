"""The number of shards that a query reads, and the latency that the router adds."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ...cluster.fanout import compute_first_radii, plan_fanout
from ...cluster.generation import Generation, get_shard_name
from ...cluster.messages import SearchRequest
from ...config import SearchOptions
from ...index import Index
from ...messages import encode_message
from ...server.replicas import SHARDS_PATH
from .. import servers
from ..dataset import Dataset
from ..report import RECALL_TARGETS, interpolate_metric
from ..timing import Metrics, time_each

_K, _ROUNDS, _RANDOM_SHARDS = 10, 5, 32
_PROXY = "empty FastAPI proxy"
_COLUMNS = ("recall", "lists", "kB", "reads", "shards")


def _search_indexes(
    data: Dataset, true_keys: np.ndarray, indexes: list[Index], **options: Any
) -> Metrics:
    """Search all `indexes`, and return the recall of the merged results and their total cost."""
    batches = [index.search_batch(data.queries, _K, **options) for index in indexes]
    merged_ids, sign = [], 1 if data.metric == "l2" else -1
    for results in zip(*batches, strict=True):
        order = np.argsort([sign * score for hits in results for score in hits.scores])
        merged_ids.append(np.concatenate([hits.ids for hits in results])[order[:_K]])
    costs = [[hits.cost for hits in batch] for batch in batches]
    lists, bytes_read, reads, shards = np.mean(costs, axis=1).sum(0)
    recall = data.evaluate_results(merged_ids, true_keys)
    return dict(zip(_COLUMNS, (recall, lists, bytes_read / 1e3, reads, shards), strict=True))


def measure_shards(data: Dataset, out: Path) -> Iterator[Metrics]:
    """Compare shards that are partitioned by position with shards of random rows."""
    true_keys = data.compute_true_keys(_K)
    for count in (1, 8, _RANDOM_SHARDS):
        with data.build_index(out / "index", shards=count) as index:
            shard_rows = index.stats().shard_rows
            for target in RECALL_TARGETS:
                yield {
                    "layout": f"{count} by position",
                    "asked": target,
                    **_search_indexes(data, true_keys, [index], recall=target),
                    "stored over rows": sum(shard_rows) / len(index),
                    "largest over mean": max(shard_rows) / np.mean(shard_rows),
                }
        shutil.rmtree(out / "index")
    order = np.random.default_rng(0).permutation(len(data.vectors))
    indexes = [
        Index.build(out / str(number), data.vectors[rows], rows, metric=data.metric)
        for number, rows in enumerate(map(np.sort, np.array_split(order, _RANDOM_SHARDS)))
    ]
    sweep: list[dict[str, Any]] = [{"nprobe": nprobe} for nprobe in (1, 2, 4)]
    sweep += [{"recall": recall} for recall in (0.6, 0.7, 0.8, 0.9)]
    points = [_search_indexes(data, true_keys, indexes, **options) for options in sweep]
    # Nothing is timed here, so the bytes order the Pareto frontier: an exact scan has few reads.
    points = [{**point, "mean_ms": point["kB"]} for point in points]
    metrics = {name: interpolate_metric(points, 0.9, name) for name in _COLUMNS}
    yield {"layout": f"{_RANDOM_SHARDS} at random", **metrics}


def _plan_calls(index: Path, queries: np.ndarray, urls: list[str]) -> list[list[tuple[str, str]]]:
    """Return the URL and hex body of each call in the first round of each query."""
    generation = Generation(next(index.glob("shards-*")))
    plan, calls = plan_fanout(generation.state, _K, 0.9), []
    options = SearchOptions(_K, plan.shard_recall, with_payloads=False, min_recall=0.9)
    routes = generation.routing.find_routes(queries)
    radii = compute_first_radii(routes, plan.remoteness)
    shard_priorities = generation.routing.compute_priorities(routes, radii, plan.remoteness)
    for query, priorities in zip(queries, shard_priorities, strict=True):
        body = encode_message(SearchRequest(query.astype(float), options), SearchRequest).hex()
        numbers = np.flatnonzero(priorities >= plan.threshold).tolist()
        shards = [(urls[n % len(urls)], get_shard_name(generation.name, n)) for n in numbers]
        calls.append([(f"{url}{SHARDS_PATH}/{shard}/search", body) for url, shard in shards])
    return calls


def measure_router(data: Dataset, out: Path) -> Iterator[Metrics]:
    """Compare the router with a proxy that makes the same, precomputed calls and merges nothing."""
    index = data.build_index(out / "index", shards=8)
    with ExitStack() as stack:

        def start_server(name: str, *options: Any, module: str = "spann") -> servers.Server:
            log = out / f"{name}.log"
            return stack.enter_context(servers.run_server(index.path, log, *options, module=module))

        urls = list(servers.start_shard_servers(stack, index.path, "--read-only"))
        calls, calls_file = _plan_calls(index.path, data.queries, urls), out / "calls.json"
        calls_file.write_text(json.dumps({"key": servers.CLUSTER_KEY, "calls": calls}))
        router_options = servers.CLUSTER_KEY_OPTION, *(f"--shard-url={url}" for url in urls)
        frontends = {
            _PROXY: start_server("proxy", calls_file, module=f"{__package__}.empty_server"),
            "router": start_server("router", *router_options),
            "shards in the server's process": start_server("standalone", "--read-only"),
        }
        bodies = [servers.encode_query(query, _K, 0.9) for query in data.queries]
        rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in frontends}
        for name, server in [*frontends.items()] * _ROUNDS:
            process = psutil.Process(server.process.pid)
            with closing(server.open_connection()) as connection:
                send_query = partial(servers.post_query, connection)
                cpu_start = sum(process.cpu_times()[:2])
                seconds = time_each(send_query, bodies)[1].sum()
                rounds[name].append((seconds, sum(process.cpu_times()[:2]) - cpu_start))
    ms = {name: 1e3 * np.median(times, axis=0) / len(bodies) for name, times in rounds.items()}
    for name, (latency, cpu) in ms.items():
        ratio, cpu_ratio = ms[name] / ms[_PROXY]
        row = {"server": name, "ms": latency, "ratio": ratio}
        yield {**row, "its CPU ms": cpu, "CPU ratio": cpu_ratio}
    search = partial(index.search, recall=0.9)
    seconds = min(time_each(search, data.queries)[1].mean() for _ in range(2))
    yield {"server": "none: the library", "ms": 1e3 * seconds, "calls": np.mean([*map(len, calls)])}

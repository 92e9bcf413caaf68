"""The entry point of `spann bench`: run scenarios, or build and time every system."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from ..config import Metric, Settings
from ..errors import InvalidInputError
from ..parallel import open_progress_bar, show_progress
from .dataset import Dataset, prepare_dataset
from .launcher import ABLATION, COLD, LATENCY, SPANN, System, Worker, parse_peer
from .report import write_report
from .scenarios import MODEL_SCENARIOS, run_model_scenario, run_scenarios
from .timing import Metrics

TINY_ROWS = 5000


class BenchSettings(Settings):
    files: list[Path]
    queries: Path | None = None
    metric: Metric | None = None
    out: Path
    peers: list[str] = Field(default_factory=list)
    ablation: bool = False
    scenarios: list[str] = Field(default_factory=list)
    sizes: list[float] = Field(default_factory=list)
    case: str = ""
    k: Annotated[int, Field(ge=1, le=1000)] = 10
    query_count: Annotated[int, Field(ge=1, le=100_000)] = 1000
    rounds: Annotated[int, Field(ge=1)] = 3
    threads_per_core: Annotated[int, Field(ge=1, le=64)] = 4


def run_benchmark(settings: BenchSettings) -> str:
    """Write the result files to `settings.out`, and return the tables."""
    files, scenarios, out = settings.files, settings.scenarios, settings.out
    if name := next((name for name in scenarios if name in MODEL_SCENARIOS), None):
        if len(scenarios) + len(files) > 2:
            raise InvalidInputError(f"the {name} scenario runs alone, on one directory")
        return run_model_scenario(name, files[0], out, settings.rounds)
    peers = map(parse_peer, dict.fromkeys(settings.peers))
    systems = [SPANN, *peers, *(ABLATION if settings.ablation else [])]
    data = prepare_dataset(files, settings.queries, settings.metric, settings.query_count, out)
    count, dim = data.vectors.shape
    if count < 2 * TINY_ROWS:
        raise InvalidInputError(f"expected at least {2 * TINY_ROWS:,} vectors, received {count:,}")
    if scenarios:
        return run_scenarios(scenarios, data, out, settings.sizes, settings.case)
    queries = out.absolute() / "queries.npy"
    np.save(queries, data.queries)
    with show_progress(True):
        results = _build_systems(systems, data, queries, settings)
        curves = _time_systems(systems, data, queries, settings)
    for (name, kind, mode), points in curves.items():
        results[name].setdefault(kind, {})[mode] = points
    metadata = {"vectors": count, "dim": dim, "metric": data.metric, "queries": len(data.queries)}
    return write_report({**metadata, "k": settings.k, "systems": results}, out)


def _build_systems(
    systems: list[System], data: Dataset, queries: Path, settings: BenchSettings
) -> dict[str, Metrics]:
    """Build each system's index, and return its build time, disk size and memory use.

    RAM per vector excludes fixed overhead: the resident memory with an index of TINY_ROWS rows.
    """
    out, results = settings.out, {}
    tiny_data = data.write_subset(TINY_ROWS, out / "tiny")
    with open_progress_bar("building", len(systems)) as bar:
        for system in systems:
            workers = Worker(system, tiny_data, out / "tiny"), Worker(system, data, out)
            _, build_metrics = map(Worker.build_index, workers)
            tiny, full = (
                worker.run_sweep(LATENCY, system.modes[0], queries, k=settings.k, max_settings=1)[0]
                for worker in workers
            )
            extra_bytes = full["resident_bytes"] - tiny["resident_bytes"]
            results[system.name] = build_metrics | {
                "is_baseline": system.is_baseline,
                "resident_bytes": full["resident_bytes"],
                "ram_bytes_per_vector": extra_bytes / (len(data.vectors) - TINY_ROWS),
                "startup_seconds": full["startup_seconds"],
            }
            bar.update()
    return results


def _time_systems(
    systems: list[System], data: Dataset, queries: Path, settings: BenchSettings
) -> dict[tuple[str, str, str], list[Metrics]]:
    """Return the median measurements of each search setting, by system name, kind and mode.

    Each round runs every system, so that a temporary slowdown of the machine affects all equally.
    """
    true_keys, sweeps = data.compute_true_keys(settings.k), defaultdict(list)
    schedule = [(system, *sweep) for system in systems for sweep in system.list_sweeps()]
    schedule *= settings.rounds
    with open_progress_bar("timing", len(schedule)) as bar:
        for system, kind, mode in schedule:
            threads_per_core = settings.threads_per_core if mode == COLD else 1
            points = Worker(system, data, settings.out).run_sweep(
                kind, mode, queries, k=settings.k, threads_per_core=threads_per_core
            )
            for point in points:
                result_ids = np.load(ids_file := Path(point.pop("ids_file")))
                point["recall"] = data.evaluate_results(result_ids, true_keys)
                point["recall_at_1"] = data.evaluate_results(result_ids, true_keys[:, :1])
                ids_file.unlink()
            sweeps[system.name, kind, mode].append(points)
            bar.update()
    return {key: list(map(_compute_medians, *runs, strict=True)) for key, runs in sweeps.items()}


def _compute_medians(*repeats: Metrics) -> Metrics:
    names = [name for name in repeats[0] if name not in ("setting", "startup_seconds")]
    point = {name: statistics.median(repeat[name] for repeat in repeats) for name in names}
    return {"setting": repeats[0]["setting"], **point, "qps": 1e3 / point["mean_ms"]}

"""Run the requested scenarios, each in a temporary directory."""

import json
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ..errors import require_extra
from ..parallel import show_progress
from ..storage.temporary import make_temporary_directory
from .cases.suite import measure_cases
from .dataset import Dataset
from .live import filtering, load, lookalike, recall_targets, rest, scale, sharding, upserts
from .live.collection_size import measure_collection_size
from .live.crash_recovery import measure_crash_recovery

MODEL_SCENARIOS = (
    *("encoding", "questions"),
    *("graphformers", "poolingformer", "unispeech", "yolat", "metaheac"),
)
"""Each is a module of `models` with a `run_scenario` function, and is imported on demand."""


def run_model_scenario(name: str, data: Path, out: Path, rounds: int) -> str:
    """Run the scenario `name`, whose input `data` is a directory of records, not vectors."""
    out.mkdir(parents=True, exist_ok=True)
    with require_extra(f"the {name} scenario", "test"):
        module = import_module(f".models.{name}", __package__)
    with make_temporary_directory(out) as directory, show_progress(True):
        table = module.run_scenario(data, directory, rounds)
    (out / f"{name}.txt").write_text(table)
    return table


def run_scenarios(names: list[str], data: Dataset, out: Path, sizes: list[float], case: str) -> str:
    """Write the rows of each scenario in `names` to `out`/NAME.json, and return the tables."""
    scenarios: dict[str, Any] = {
        "cases": partial(measure_cases, pattern=case),
        "recall": partial(recall_targets.measure_recall, builds_directory=out),
        "filters": filtering.measure_filters,
        "payloads": filtering.measure_payloads,
        "growth": upserts.measure_growth,
        "churn": upserts.measure_churn,
        "mixed": upserts.measure_mixed_load,
        "kills": measure_crash_recovery,
        "rest": rest.measure_rest,
        "pgvector": rest.measure_pgvector,
        "load": load.measure_load,
        "shards": sharding.measure_shards,
        "router": sharding.measure_router,
        "scale": partial(scale.measure_scale, sizes=sizes),
        "size": partial(measure_collection_size, sizes=sizes),
        "lookalike": lookalike.measure_lookalike,
    }
    tables = []
    for name in names:
        with make_temporary_directory(out) as directory:
            rows = []
            for row in scenarios[name](data, directory):
                rows.append(row)  # saved after each row, because a scenario can take an hour
                (out / f"{name}.json").write_text(json.dumps(rows, indent=1))
        tables.append(f"{name}\n{tabulate(rows, 'keys', floatfmt='.4g')}")
    return "\n\n".join(tables)

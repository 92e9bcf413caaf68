"""Write measurements as tables, a JSON file and a plot."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from .launcher import CACHED, COLD, LATENCY, SPANN, THROUGHPUT
from .timing import Metrics

RECALL_TARGETS = (0.9, 0.95, 0.99)
_POINT_COLUMNS = {
    "recall_at_1": ("recall@1", ".3f"),
    "mean_ms": ("mean ms", ".3f"),
    "p50_ms": ("p50 ms", ".3f"),
    "p99_ms": ("p99 ms", ".3f"),
    "qps": ("QPS", ",.0f"),
    "lists": ("lists", ".1f"),
    "reads": ("reads", ".1f"),
    "kb": ("kB", ",.0f"),
}


class _Measure(NamedTuple):
    """A quantity that is compared at equal recall."""

    title: str
    kind: str
    metric: str
    format_spec: str = ".3f"
    is_inverse: bool = False  # `metric` is in ms per query, and is shown as queries per second

    def interpolate(self, points: list[Metrics], recall: float) -> float | None:
        return interpolate_metric(points, recall, self.metric)

    def format_cell(self, points: list[Metrics], recall: float) -> str:
        if (value := self.interpolate(points, recall)) is None:
            return "not reached"
        value = 1e3 / value if self.is_inverse else value
        return f"{value:{self.format_spec}}{_mark_unbracketed(points, recall)}"


_SPEED_MEASURES = (
    _Measure("mean ms", LATENCY, "mean_ms"),
    _Measure("p99 ms", LATENCY, "p99_ms"),
    _Measure("concurrent QPS", THROUGHPUT, "mean_ms", ",.0f", is_inverse=True),
)
_COST_MEASURES = (
    _Measure("kB a query", LATENCY, "kb", ",.0f"),
    _Measure("lists", LATENCY, "lists", ".1f"),
)
_UNBRACKETED_NOTE = "* The system's fastest setting exceeds this recall, and is the one compared."


def _find_pareto_frontier(points: list[Metrics]) -> list[Metrics]:
    """Return the `points` whose recall no faster point reaches, fastest first."""
    frontier: list[Metrics] = []
    for point in sorted(points, key=lambda point: point["mean_ms"]):
        if not frontier or point["recall"] > frontier[-1]["recall"]:
            frontier.append(point)
    return frontier


def interpolate_metric(points: list[Metrics], recall: float, name: str) -> float | None:
    """Return the metric `name` at `recall`, or None if no point reaches that recall.

    The interpolation is along the Pareto frontier of `points`, and linear in -log(1 - recall).
    """
    frontier = _find_pareto_frontier(points)
    if recall > frontier[-1]["recall"] or name not in frontier[0]:
        return None
    if name == "recall":
        return max(recall, float(frontier[0]["recall"]))
    x = -np.log(1.0001 - np.array([recall, *(point["recall"] for point in frontier)]))
    return float(np.interp(x[0], x[1:], [point[name] for point in frontier]))


def _mark_unbracketed(points: list[Metrics], recall: float) -> str:
    return "*" if _find_pareto_frontier(points)[0]["recall"] > recall else ""


def compute_ratios(results: dict[str, Any]) -> list[Metrics]:
    """Compare SPANN with the fastest baseline for each mode, measure and recall that both reach.

    `ratio` is the baseline's time divided by SPANN's, so SPANN is faster if it exceeds 1.
    """
    systems, ratios = results["systems"], []
    for mode, measure, recall in product((COLD, CACHED), _SPEED_MEASURES, RECALL_TARGETS):
        times = {
            name: ms
            for name, curve_mode, points in _iter_curves(results, measure.kind)
            if curve_mode == mode and (ms := measure.interpolate(points, recall))
        }
        baselines = [name for name in times if systems[name]["is_baseline"]]
        if baselines and SPANN.name in times:
            fastest = min(baselines, key=times.__getitem__)
            row = {"mode": mode, "measure": measure.title, "recall": recall, "baseline": fastest}
            ratios.append({**row, "ratio": times[fastest] / times[SPANN.name]})
    return ratios


def write_report(results: dict[str, Any], out: Path) -> str:
    """Write results.json and results.png to `out`, and return the tables."""
    ratios = compute_ratios(results)
    (out / "results.json").write_text(json.dumps({**results, "ratios": ratios}, indent=1))
    _plot_curves(results).savefig(out / "results.png", dpi=130)
    tables = [
        _format_settings(results, LATENCY, list(_POINT_COLUMNS)),
        _format_settings(results, THROUGHPUT, ["qps", "reads", "kb"]),
        _format_equal_recall(results),
        _format_costs(results),
        *([_format_ratios(ratios)] if ratios else []),
    ]
    return "\n\n".join([*tables, f"Wrote results.json and results.png to {out}."])


def _iter_curves(results: dict[str, Any], kind: str) -> Iterator[tuple[str, str, list[Metrics]]]:
    for mode in (COLD, CACHED):
        for name, system in results["systems"].items():
            if points := system.get(kind, {}).get(mode):
                yield name, mode, points


def _format_settings(results: dict[str, Any], kind: str, columns: list[str]) -> str:
    """Tabulate the Pareto-optimal settings of each system, and the latency of all of SPANN's."""
    rows = [
        [name, mode, point["setting"], point["recall"], *map(point.get, columns)]
        for name, mode, points in _iter_curves(results, kind)
        for point in (
            points if (name, kind) == (SPANN.name, LATENCY) else _find_pareto_frontier(points)
        )
    ]
    titles, formats = zip(*map(_POINT_COLUMNS.__getitem__, columns), strict=True)
    headers = ["system", "mode", "setting", f"recall@{results['k']}", *titles]
    return f"{kind}\n{tabulate(rows, headers, floatfmt=['', '', '', '.3f', *formats])}"


def _format_equal_recall(results: dict[str, Any]) -> str:
    rows = [
        [measure.title, mode, name, *(measure.format_cell(points, r) for r in RECALL_TARGETS)]
        for measure in (*_SPEED_MEASURES, *_COST_MEASURES)
        for name, mode, points in _iter_curves(results, measure.kind)
        if measure.metric in points[0] and (mode == COLD or measure in _SPEED_MEASURES)
    ]
    headers = ["measure", "mode", "system", *(f"at {recall:.0%}" for recall in RECALL_TARGETS)]
    table = tabulate(rows, headers, disable_numparse=True)
    return f"at equal recall\n{table}" + (f"\n{_UNBRACKETED_NOTE}" if "*" in table else "")


def _format_ratios(ratios: list[Metrics]) -> str:
    cells: dict[tuple[str, str], dict[float, str]] = defaultdict(dict)
    for row in ratios:
        cells[row["mode"], row["measure"]][row["recall"]] = f"{row['ratio']:.2f}x {row['baseline']}"
    rows = [[*key, *map(by_recall.get, RECALL_TARGETS)] for key, by_recall in cells.items()]
    headers = ["mode", "measure", *(f"at {recall:.0%}" for recall in RECALL_TARGETS)]
    table = tabulate(rows, headers, missingval="not reached")
    return f"SPANN's speedup over the fastest baseline\n{table}"


def _format_costs(results: dict[str, Any]) -> str:
    rows = [
        {
            "system": name,
            "build s": system["seconds"],
            "CPU s": system["cpu_seconds"],
            "disk MB": system["disk_bytes"] / 1e6,
            "process MB": system["resident_bytes"] / 1e6,
            "RAM B a vector": system["ram_bytes_per_vector"],
            "start-up s": system["startup_seconds"],
        }
        for name, system in results["systems"].items()
    ]
    return tabulate(rows, "keys", floatfmt=",.1f")


def _plot_curves(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = dict(zip((COLD, CACHED), figure.subplots(1, 2, sharey=True), strict=True))
    colors = {name: f"C{number}" for number, name in enumerate(results["systems"])}
    for name, mode, points in _iter_curves(results, LATENCY):
        visible = [point for point in _find_pareto_frontier(points) if point["recall"] >= 0.75]
        curve = [[point[key] for point in visible] for key in ("recall", "mean_ms")]
        line_style = "--" if name.startswith("spann-") else "-o"
        panels[mode].plot(*curve, line_style, markersize=3, color=colors[name], label=name)
    for mode, panel in panels.items():
        panel.set(title=mode, xlabel=f"recall@{results['k']}", ylabel="mean ms", yscale="log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3, which="both")
        panel.legend()
    figure.suptitle(f"{results['vectors']:,} x {results['dim']}, {results['metric']}, one thread")
    return figure

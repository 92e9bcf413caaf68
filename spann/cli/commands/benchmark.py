"""Commands that measure recall and speed."""

import time
from pathlib import Path
from typing import Any

import click

import spann

from ...errors import require_extra
from .. import options

_DEMO_ROWS, _DEMO_QUERIES, _DEMO_DIM, _DEMO_RANK = 50_000, 500, 96, 16
_SCENARIOS = """
    cases recall filters payloads growth churn mixed kills rest pgvector load shards router scale
    size encoding questions graphformers poolingformer unispeech yolat metaheac lookalike
"""


@click.command()
@options.quiet
def demo(quiet: bool) -> None:
    """Build a small index of synthetic vectors, and measure its recall and latency."""
    import numpy as np

    from ...storage.temporary import make_temporary_directory

    # Like real embeddings, these vectors have a low intrinsic dimension.
    rng, count = np.random.default_rng(0), _DEMO_ROWS + _DEMO_QUERIES
    vectors = rng.normal(size=(count, _DEMO_RANK)) @ rng.normal(size=(_DEMO_RANK, _DEMO_DIM))
    vectors += rng.normal(scale=0.5, size=vectors.shape)
    rows, queries = vectors[:_DEMO_ROWS], vectors[_DEMO_ROWS:]
    click.echo(f"Indexing {_DEMO_ROWS:,} synthetic vectors.")
    with (
        make_temporary_directory() as directory,
        spann.Index.build(Path(directory, "demo"), rows, metric="l2", progress=not quiet) as index,
    ):
        ground_truth = index.search_batch(queries, exact=True)
        click.echo(f"\n{'target':<12}{'recall@10':>10}{'ms/query':>12}{'lists read':>12}")
        for target in (0.9, 0.95, 0.99, None):
            start_time = time.perf_counter()
            results = [index.search(query, recall=target, exact=not target) for query in queries]
            latency_ms = 1e3 * (time.perf_counter() - start_time) / len(queries)
            pairs = zip(results, ground_truth, strict=True)
            recall = np.mean([len({*a.ids} & {*b.ids}) / len(b) for a, b in pairs])
            lists = np.mean([hits.cost.postings for hits in results])
            click.echo(f"{target or 'exact':<12}{recall:>10.3f}{latency_ms:>12.3f}{lists:>12.1f}")


@click.command()
@options.files
@click.option("--queries", type=options.PATH, help="Query vectors. An HDF5 file has its own.")
@options.metric
@click.option("--out", type=options.PATH, required=True, help="The output directory.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    metavar="NAME[=PYTHON]",
    help="Also measure faiss-hnsw, faiss-ivf or lancedb; or, given the Python executable of its "
    "venv, sptag, diskann, alayalaser, alayalaser-5mb, symphonyqg or symphonyqg-64. Repeatable.",
)
@click.option("--ablation", is_flag=True, help="Disable each of SPANN's techniques in turn.")
@click.option(
    "--scenario",
    "scenarios",
    multiple=True,
    type=click.Choice(_SCENARIOS.split()),
    help="Run this scenario instead of the search benchmark. Repeatable.",
)
@click.option(
    "--size",
    "sizes",
    type=float,
    multiple=True,
    help="Rows for the scale and size scenarios, e.g. 1e7. Repeatable.",
)
@click.option("--case", default="", metavar="REGEX", help="Filter the cases scenario by name.")
@options.k
@click.option("--query-count", default=1000, show_default=True, help="Maximum queries to time.")
@click.option("--rounds", default=3, show_default=True, help="Timed passes, or training seeds.")
@click.option(
    "--threads-per-core", default=4, show_default=True, help="Concurrency of cold throughput."
)
def bench(**settings: Any) -> None:
    """Measure recall, latency, throughput, RAM, disk and build time on the vectors in FILES."""
    with require_extra("spann bench", "bench"):
        from ...bench.runner import BenchSettings, run_benchmark
    with require_extra("this scenario", "test"):
        click.echo(run_benchmark(BenchSettings.parse(**settings)))

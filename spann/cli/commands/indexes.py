"""Commands on a whole index: plan, build, describe, recalibrate, verify, back up and compact."""

import json
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

import spann

from .. import options


@click.command()
@options.index
@options.files
@options.columns
@options.encoder
@options.edges
@options.metric
@options.ids
@options.payloads
@options.memory
@options.serving_memory
@click.option("--shards", default=1, show_default=True, help="The number of shards.")
@click.option("--ray", metavar="ADDRESS", help="Build the shards on this Ray cluster.")
@options.copies
@options.compact
@click.option("--dtype", help="Store as float32, float16, int8 or uint8.  [default: as the input]")
@options.overwrite
@options.quiet
def build(index: Path, files: tuple[Path, ...], quiet: bool, **settings: Any) -> None:
    """Build INDEX from FILES: vectors, CSV, Parquet, JSON, directories or other indexes."""
    start_time = time.perf_counter()
    with spann.Index.build(index, files, progress=not quiet, **settings) as built:
        stats = built.stats()
    unit = f"records as {stats.passages:,} vectors" if stats.encoder else "vectors"
    click.echo(
        f"Indexed {stats.count:,} {unit} in {time.perf_counter() - start_time:.1f} s: "
        f"{_format_size(stats.disk_bytes)} on disk, {_format_size(stats.memory_bytes)} in RAM."
    )


@click.command()
@options.index
@options.json_object
def info(index: Path, as_json: bool) -> None:
    """Describe INDEX."""
    from ...shard.stats import read_quick_stats

    if _is_outdated(index):
        from ...migration.inspection import describe_index

        stats: spann.Stats | None = describe_index(index)
    else:
        stats = read_quick_stats(index)
    if stats is None:
        with spann.Index.open(index) as opened:
            stats = opened.stats()
    if as_json:
        click.echo(stats.model_dump_json())
        return
    codes = f"at {stats.code_bits} bits per dimension" if stats.code_bits else "unquantized"
    fields = {
        **({"records": f"{stats.count:,}", "encoder": stats.encoder} if stats.encoder else {}),
        "vectors": f"{stats.passages or stats.count:,} x {stats.dim} {stats.dtype}",
        "metric": stats.metric,
        "lists": f"{stats.lists:,}, the longest of {stats.longest_list:,} entries",
        "copies": f"{stats.copies} per vector, {codes}",
        "unfolded": f"{stats.unfolded_entries:,} entries",
        "indexes": ", ".join(stats.payload_indexes) or "none on payloads",
        "RAM": _format_size(stats.memory_bytes),
        "disk": _format_size(stats.disk_bytes),
    }
    if len(rows := stats.shard_rows) > 1:
        fields["shards"] = f"{len(rows)}, of {min(rows):,} to {max(rows):,} rows with their copies"
    _print_fields(fields)


@click.command()
@click.option("--count", type=float, required=True, help="The vector count, such as 1e9.")
@click.option("--dim", type=int, required=True, help="The vector dimension.")
@click.option("--dtype", default="float32", show_default=True, help="Or float16, int8 or uint8.")
@click.option("--shards", type=int, help="[default: one per 100 million rows]")
@click.option("--cores", type=int, help="Total build cores.  [default: this machine's]")
@options.serving_memory
@options.copies
@options.compact
@options.json_object
def plan(as_json: bool, **settings: Any) -> None:
    """Estimate the RAM, disk, shards and build time for --count vectors."""
    from ...cluster.capacity import PlanSettings, estimate_resources

    estimate = estimate_resources(PlanSettings.parse(**settings))
    if as_json:
        click.echo(json.dumps(estimate._asdict()))
        return
    peak_disk = _format_size(estimate.peak_disk_bytes)
    click.echo("A projection, without payloads or string ids:")
    fields = {
        "shards": f"{estimate.shards:,}, of about {estimate.rows_a_shard:,} rows",
        "RAM": f"{_format_size(estimate.serving_bytes)} to serve, and about 200 MB per process",
        "disk": f"{_format_size(estimate.disk_bytes)}; {peak_disk} while building",
        "--memory": f"at least {_format_size(estimate.least_build_bytes)} per build process",
        "build": f"about {timedelta(seconds=estimate.build_seconds)} on {estimate.cores:,} cores",
    }
    _print_fields(fields)


def _is_outdated(index: Path) -> bool:
    """Commands that inspect or copy an index must not migrate it: it may be a backup."""
    from ...storage.manifest import read_manifest

    return read_manifest(index).is_outdated


def _print_fields(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        click.echo(f"{name:<10}{value}")


@click.command()
@options.index
@options.files
@options.encoding
@options.quiet
def tune(index: Path, files: tuple[Path, ...], quiet: bool) -> None:
    """Recalibrate INDEX's recall on FILES of real queries: vectors, or one text per line."""
    with spann.Index.open(index, writable=True) as opened:
        opened.tune(files, progress=not quiet)
    click.echo(f"Recalibrated {index}.")


def _format_size(byte_count: int) -> str:
    from pydantic import ByteSize

    return ByteSize(byte_count).human_readable(decimal=True, separator=" ")


@click.command()
@options.index
@options.quiet
def verify(index: Path, quiet: bool) -> None:
    """Check every checksum of INDEX, and that each live row is in a posting list."""
    if _is_outdated(index):
        from ...migration.inspection import verify_index

        row_count = verify_index(index, not quiet)
    else:
        with spann.Index.open(index, io="cached") as opened:
            opened.verify(progress=not quiet)
            row_count = len(opened)
    click.echo(f"Verified {index}: {row_count:,} rows, no errors.")


@click.command()
@options.index
@click.argument("copy", type=options.PATH)
@options.overwrite
def backup(index: Path, copy: Path, overwrite: bool) -> None:
    """Make a consistent COPY of INDEX, which may be in use. The copy is itself an index."""
    _copy_index(index, copy, overwrite)
    click.echo(f"Copied {index} to {copy}.")


def _copy_index(index: Path, copy: Path, overwrite: bool, memory: str | None = None) -> None:
    from ...migration.rebuild import write_migrated_copy

    if _is_outdated(index):
        write_migrated_copy(index, copy, overwrite, memory)
    else:
        with spann.Index.open(index) as opened:
            opened.backup(copy, overwrite=overwrite)


@click.command()
@options.index
@click.argument("destination", type=options.PATH, required=False)
@options.memory
@options.overwrite
@options.quiet
def migrate(
    index: Path, destination: Path | None, memory: str | None, overwrite: bool, quiet: bool
) -> None:
    """Convert INDEX to the current file format: in place, or as a copy at DESTINATION."""
    from ...migration.rebuild import migrate_index
    from ...parallel import show_progress

    with show_progress(not quiet):
        if destination:
            _copy_index(index, destination, overwrite, memory)
        else:
            migrate_index(index, memory)
    click.echo(f"{destination or index} has the current format.")


@click.command()
@options.index
@options.quiet
def optimize(index: Path, quiet: bool) -> None:
    """Rebuild INDEX from its live rows, for the smallest file and the fastest searches."""
    with spann.Index.open(index, writable=True) as opened:
        opened.optimize(progress=not quiet)
    click.echo(f"Optimized {index}.")

"""Commands that upsert, delete or export rows."""

import sys
from pathlib import Path
from typing import Any

import click

import spann

from .. import options
from ..output import format_row, open_atomic_file


@click.command()
@options.index
@options.files
@options.columns
@options.edges
@options.ids
@options.payloads
@options.quiet
def upsert(index: Path, files: tuple[Path, ...], quiet: bool, **settings: Any) -> None:
    """Add or replace records of INDEX, from tables, directories, or vector FILES with --ids."""
    with spann.Index.open(index, writable=True) as opened:
        count = opened.upsert_files(files, progress=not quiet, **settings)
        click.echo(f"Upserted {count:,} rows. {index} has {len(opened):,}.")


@click.command()
@options.index
@options.ids
@options.filter_
@options.encoding
def delete(index: Path, ids: Path | None, filter: Any) -> None:
    """Delete the rows of INDEX that --ids lists or --filter matches."""
    from ...ingest.sources import read_ids

    with spann.Index.open(index, writable=True) as opened:
        count = opened.delete(ids and read_ids(ids), filter=filter)
        click.echo(f"Deleted {count:,} rows. {index} has {len(opened):,}.")


@click.command()
@options.index
@click.argument("out", type=options.PATH, required=False)
@options.filter_
@options.overwrite
def export(index: Path, out: Path | None, filter: Any, overwrite: bool) -> None:
    """Write INDEX's rows as JSON Lines, which build and upsert read, to OUT or to stdout."""
    from ...ingest.tables import JSONL_SUFFIXES

    if out and out.suffix.lower() not in JSONL_SUFFIXES:
        raise click.BadParameter("expected a name that ends in .jsonl", param_hint="OUT")
    with spann.Index.open(index) as opened:
        lines = map(format_row, opened.export(filter))
        if out is None:
            sys.stdout.buffer.writelines(lines)
        else:
            with open_atomic_file(out, overwrite) as file:
                file.writelines(lines)
        own_keys = opened.recipe.get_indexed_keys() if opened.recipe else ()
        if keys := [key for key in opened.stats().payload_indexes if key not in own_keys]:
            click.echo(
                f"The export has no payload indexes ({', '.join(keys)}). To keep them, build from "
                f"the index itself: spann build NEW {index} [--encoder NAME]",
                err=True,
            )

"""Commands that run queries."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

import spann

from .. import options
from ..output import format_json_line

_HEADER = "rank\tid\tscore\tpayload"


@click.command()
@options.index
@click.argument("queries", nargs=-1)
@click.option("--like", metavar="ID", help="Find the records related to the record with this id.")
@options.k
@click.option("--recall", type=float, help="The target mean recall.  [default: 0.95]")
@click.option("--nprobe", type=int, help="Posting lists to read, instead of --recall.")
@options.exact
@options.filter_
@click.option("--io", type=click.Choice(["auto", "direct", "cached"]), default="auto")
@options.encoding
@options.json_lines
def search(
    index: Path, queries: tuple[str, ...], like: str | None, io: Any, as_json: bool, **settings: Any
) -> None:
    """Search INDEX for QUERIES: text, files to encode, or vectors. I/O cost goes to stderr."""
    from ...ingest.id_lists import resolve_ids

    if bool(queries) == (like is not None):
        raise click.UsageError("Pass either QUERIES or --like.")
    with spann.Index.open(index, io=io) as opened:
        query_count = lists_read = bytes_read = 0
        if like is None:
            batches = _search_batches(opened, queries, settings)
        else:
            batches = [[opened.related(resolve_ids(opened.get, [like])[0], **settings)]]
        format_hits = _format_json_lines if as_json else _format_table
        for results in batches:
            if not as_json and not query_count:
                click.echo(f"query\t{_HEADER}")
            lines = (format_hits(hits, query=n) for n, hits in enumerate(results, query_count))
            click.echo("".join(lines), nl=False)
            query_count += len(results)
            lists_read += sum(hits.cost.postings for hits in results)
            bytes_read += sum(hits.cost.bytes_read for hits in results)
    if query_count:
        cost = f"{lists_read / query_count:.1f} lists and {bytes_read / query_count / 1e3:,.0f} kB"
        click.echo(f"{query_count:,} queries read {cost} each, on average.", err=True)


def _search_batches(
    index: spann.Index, arguments: Sequence[str], settings: Any
) -> Iterable[list[spann.Hits]]:
    from ...ingest.documents import is_vector_file

    def is_file(query: str) -> bool:
        if not (recipe := index.recipe) or not recipe.is_text:
            return True
        exists, is_txt = os.path.isfile(query), query.lower().endswith(".txt")  # noqa: PTH113
        if (exists and is_txt) or (is_vector_file(query) and (exists or " " not in query)):
            return True
        if exists or (is_txt and " " not in query):
            click.echo(f"{query!r} is not a .txt query file, so it is treated as text.", err=True)
        return False

    if not index.recipe and not all(Path(query).suffix for query in arguments):
        raise click.ClickException(f"{index.path.name} has no encoder, so it needs vector files")
    index.search_batch([], **settings)  # validate the settings before any output
    inputs = [Path(query) if is_file(query) else query for query in arguments]
    queries = index.backend.encode(inputs)
    for _ in queries.read_chunks():  # validate every row before any output
        pass
    return (index.search_batch(batch, **settings) for batch in queries.read_chunks())


@click.command()
@options.index
@click.option("--seeds", type=options.PATH, required=True, help="A file with one id per line.")
@options.id_column
@click.option("-k", default=100, show_default=True, help="The size of the audience.")
@options.filter_
@click.option("--model", type=options.PATH, help="A model directory from spann train metaheac.")
@options.exact
@options.skip_missing
@options.encoding
@options.json_lines
def lookalike(index: Path, seeds: Path, id: str | None, as_json: bool, **settings: Any) -> None:
    """Rank the records of INDEX by similarity to the seed records."""
    from ...query.lookalike.seeds import load_seed_ids

    with spann.Index.open(index) as opened:
        hits = opened.lookalike(load_seed_ids(opened.get, seeds, id), **settings)
    if not as_json:
        click.echo(_HEADER)
    click.echo(_format_json_lines(hits) if as_json else _format_table(hits), nl=False)


def _format_json_lines(hits: spann.Hits, **extra_fields: int) -> str:
    rows = zip(hits.ids, hits.scores, hits.payloads, strict=True)
    lines = (format_json_line(**extra_fields, id=id_, score=s, payload=p) for id_, s, p in rows)
    return b"".join(lines).decode()


def _format_table(hits: spann.Hits, **extra_fields: int) -> str:
    """Format ids and payloads as JSON, so that they cannot inject terminal escapes."""
    rows = enumerate(zip(hits.ids, hits.scores, hits.payloads, strict=True), 1)
    prefix = "".join(f"{value}\t" for value in extra_fields.values())
    return "".join(
        f"{prefix}{rank}\t{_format_cell(id_)}\t{score:.7g}\t{_format_cell(payload)}\n"
        for rank, (id_, score, payload) in rows
    )


def _format_cell(value: Any) -> str:
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value, default=str)

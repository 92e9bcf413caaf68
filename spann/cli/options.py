"""Arguments and options that several commands share."""

import json
from functools import reduce
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)

index = click.argument("index", type=PATH)
files = click.argument("files", type=PATH, nargs=-1, required=True)
metric = click.option(
    "--metric",
    type=click.Choice(["l2", "cosine", "dot"], case_sensitive=False),
    help="Required, unless the file or the encoder declares one.",
)
quiet = click.option("--quiet", "-q", is_flag=True, help="Hide progress bars.")


def _parse_json(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"expected JSON ({error})") from None


filter_ = click.option(
    "--filter", metavar="JSON", callback=_parse_json, help="Select only the matching rows."
)


def _use_encoding(context: click.Context, _: click.Parameter, name: str | None) -> None:
    if name is not None:
        from ..ingest.text import use_encoding

        try:
            context.with_resource(use_encoding(name))
        except ValueError as error:
            raise click.BadParameter(str(error).removeprefix("encoding: ")) from None


def _parse_formats(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    for item in items:
        if "=" not in item:
            raise click.BadParameter(f"expected COLUMN=FORMAT, received {item!r}")
    return dict(item.rsplit("=", 1) for item in items)


encoding = click.option(
    "--encoding",
    metavar="NAME",
    callback=_use_encoding,
    expose_value=False,
    help="The encoding of text files with no byte-order mark, such as cp1252.  [default: UTF-8]",
)
ids = click.option("--ids", type=PATH, help="A .npy file, or a JSON integer or string per line.")
payloads = click.option("--payloads", type=PATH, help="A file with a JSON object or null per line.")
json_lines = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
json_object = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
exact = click.option("--exact", is_flag=True, help="Score every row.")
k = click.option("-k", default=10, show_default=True, help="Neighbors per query.")
skip_missing = click.option("--skip-missing", is_flag=True, help="Ignore ids not in the index.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
memory = click.option("--memory", metavar="SIZE", help="Build RAM budget.  [default: half of RAM]")
serving_memory = click.option(
    "--serving-memory", metavar="SIZE", help="Search RAM budget, such as 8GB."
)
copies = click.option("--copies", type=int, help="Posting lists per row.  [default: 4 to 12]")
compact = click.option("--compact", is_flag=True, help="Use less disk, and search more slowly.")


def combine_options(*options: Any) -> Any:
    """Return one decorator that applies `options`, in the order that --help lists them."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def drop_unset(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that were not passed, so that the library's defaults apply."""
    return {name: value for name, value in settings.items() if value is not None}


def make_column_option(name: str, help: str, **attributes: Any) -> Any:
    return click.option(name, metavar="COLUMN", help=help, **attributes)


id_column = make_column_option("--id", "The record ids.  [default: id, if present]")
_vector_column = make_column_option("--vector", "The vectors.  [default: vector]")
document_columns = combine_options(
    make_column_option("--text", "Text to encode."),
    make_column_option("--image", "File names of images to encode."),
    make_column_option("--file", "File names of recordings, drawings or other files to encode."),
    make_column_option("--as-text", "Read this CSV column as text. Repeatable.", multiple=True),
    click.option(
        "--column-format",
        "column_formats",
        metavar="COLUMN=FORMAT",
        multiple=True,
        callback=_parse_formats,
        help="decimal-point, decimal-comma, day-first[:YEAR] or month-first[:YEAR], for an "
        "ambiguous CSV column. YEAR is the first that two digits denote. Repeatable.",
    ),
    encoding,
)
columns = combine_options(id_column, _vector_column, document_columns)
edges = click.option("--edges", type=PATH, help="An edge list: a source and a target id per row.")
encoder = combine_options(
    click.option(
        "--encoder",
        metavar="NAME|MODEL",
        help="An encoder name, or a model name or directory.  [default: chosen by file type]",
    ),
    click.option(
        "--encoder-settings", metavar="JSON", callback=_parse_json, help="Encoder options."
    ),
)

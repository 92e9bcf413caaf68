"""Commands that train a model."""

from pathlib import Path
from typing import Any

import click

import spann

from .. import options
from ..options import combine_options, make_column_option

_common_options = combine_options(
    click.option("--out", type=options.PATH, required=True, help="The model's output directory."),
    click.option("--seed", type=int, help="[default: 0]"),
    click.option("--device", help="A torch device, such as cpu or cuda.  [default: a GPU, if any]"),
    options.encoding,
    options.overwrite,
    options.quiet,
)
_text_column = make_column_option("--text", "The record text.  [default: text]")
_file_column = make_column_option("--file", "The file names in a table.  [default: file]")


def _make_base_option(default: str) -> Any:
    return click.option("--base", metavar="MODEL", help=f"The base model.  [default: {default}]")


def _make_steps_option(description: str, default: int) -> Any:
    return click.option("--steps", type=int, help=f"{description}  [default: {default}]")


def _make_keep_option(name: str, model: str) -> Any:
    return click.option(name, is_flag=True, help=f"Save {model} even if it loses on held-out data.")


def _run_training(name: str, quiet: bool, **settings: Any) -> None:
    from ... import training

    train_model = getattr(training, f"train_{name}")
    click.echo(str(train_model(**options.drop_unset(settings), progress=not quiet)))


@click.group()
def train() -> None:
    """Train a model on your data. Run it again to resume."""


@train.command()
@click.option("--nodes", type=options.PATH, required=True, help="A table of records.")
@click.option("--edges", type=options.PATH, required=True, help="Source and target id pairs.")
@options.id_column
@_text_column
@_make_base_option("all-MiniLM-L6-v2")
@click.option("--pairs", type=int, help="Edges to train the GNN layers on.  [default: 6400]")
@click.option("--neighbours", type=int, help="Neighbors aggregated per record.  [default: 16]")
@click.option("--neighbour-tokens", type=int, help="Tokens read per neighbor.  [default: 64]")
@_make_keep_option("--keep-nesting", "GraphFormers")
@_common_options
def graphformers(**settings: Any) -> None:
    """Train on records and the edges between them."""
    _run_training("graphformers", **settings)


@train.command()
@options.files
@options.id_column
@_text_column
@click.option("--queries", type=options.PATH, help="A table of query and document id pairs.")
@make_column_option("--query", "The query text in --queries.  [default: query]")
@_make_base_option("all-MiniLM-L6-v2")
@click.option("--documents", type=int, help="Maximum training documents.  [default: 1000]")
@_make_steps_option("Training steps for the pooled attention.", 50)
@_make_keep_option("--keep-pooling", "PoolingFormer")
@_common_options
def poolingformer(**settings: Any) -> None:
    """Train on the long documents in FILES: tables or directories."""
    _run_training("poolingformer", **settings)


@train.command()
@options.files
@_file_column
@make_column_option(
    "--transcript", "May be empty. For a directory: 'name' or 'folder'.  [default: transcript]"
)
@click.option("--lexicon", type=options.PATH, help="A word and its phonemes per line.")
@_make_base_option("wav2vec2-base-960h")
@click.option("--hours", type=float, help="Maximum hours of speech.  [default: 10]")
@_make_steps_option("Training steps per model.", 1000)
@_make_keep_option("--keep-joint", "the UniSpeech model")
@_common_options
def unispeech(**settings: Any) -> None:
    """Train on the recordings in FILES, a few of which have a transcript."""
    _run_training("unispeech", **settings)


@train.command()
@options.files
@_file_column
@make_column_option("--label", "The class of each drawing. For a directory: 'name' or 'folder'.")
@_make_steps_option("Training steps, of 96 pairs each.", 1000)
@_common_options
def yolat(**settings: Any) -> None:
    """Train on the SVG drawings in FILES: tables or directories."""
    _run_training("yolat", **settings)


@train.command()
@options.index
@click.option("--audiences", type=options.PATH, required=True, help="Audience and member id pairs.")
@make_column_option("--audience", "The audience names.  [default: audience]")
@make_column_option("--id", "The member ids.  [default: id]")
@options.skip_missing
@_make_steps_option("Training steps, of 5 audiences each.", 3000)
@_make_keep_option("--keep-metaheac", "MetaHeac")
@_common_options
def metaheac(index: Path, **settings: Any) -> None:
    """Train an audience expansion model for spann lookalike on past audiences in INDEX."""
    with spann.Index.open(index) as opened:
        _run_training("metaheac", index=opened, **settings)

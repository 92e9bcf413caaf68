"""Commands that list encoders, or run one without an index."""

from pathlib import Path
from typing import Any

import click

from ...errors import UnsupportedError
from .. import options
from ..output import format_row, open_atomic_file


@click.command()
def encoders() -> None:
    """List the installed encoders."""
    from ...encoders.registry import list_encoders, load_encoder_class

    for name in list_encoders():
        try:
            summary = (load_encoder_class(name).__doc__ or "").strip().partition("\n")[0]
        except UnsupportedError as error:
            summary = f"Unavailable: {error}"
        click.echo(f"{name:<15}{summary}")


@click.command()
@click.argument("out", type=options.PATH)
@options.files
@options.id_column
@options.document_columns
@options.encoder
@options.edges
@options.overwrite
@options.quiet
def embed(out: Path, files: tuple[Path, ...], overwrite: bool, quiet: bool, **kwargs: Any) -> None:
    """Encode the records in FILES, and write a vector for each to OUT, a .npy or .jsonl file."""
    import numpy as np

    from ...factory import BuildSource, open_documents
    from ...ingest.entries import Columns
    from ...ingest.sources import FileInput
    from ...ingest.tables import JSONL_SUFFIXES
    from ...parallel import show_progress, track_progress

    is_npy = out.suffix.lower() == ".npy"
    if not is_npy and out.suffix.lower() not in JSONL_SUFFIXES:
        raise click.BadParameter("expected a name that ends in .npy or .jsonl", param_hint="OUT")
    column_names = {name: kwargs.pop(name) for name in Columns.model_fields if name in kwargs}
    columns = Columns.parse(**column_names)
    with open_atomic_file(out, overwrite) as file, show_progress(not quiet):
        inputs = FileInput(files, None, None, columns, kwargs.pop("edges", None))
        source = open_documents(BuildSource(inputs, None, **kwargs))
        count = source.record_count
        if is_npy:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, source.dim)}
            np.lib.format.write_array_header_1_0(file, header)
        for records in track_progress(source.read_records(), count, "encoding"):
            for row in (record.to_row() for record in records):
                file.write(row.vector.astype("<f4").tobytes() if is_npy else format_row(row))
    click.echo(f"Wrote {count:,} vectors of {source.dim} dimensions to {out}.")

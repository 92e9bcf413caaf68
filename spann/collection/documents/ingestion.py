"""Read documents from lists, tables and files, and stream them to a build as encoded rows."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...dense.search.calibration import MIN_CALIBRATION_QUERIES
from ...errors import InvalidInputError, prefix_errors
from ...filters.paths import get_column_name
from ...ingest.edges import read_edges
from ...ingest.entries import Columns, Entry, FileReader, TableReader
from ...ingest.records import Records, check_ids, check_list, hash_ids
from ...ingest.sources import batch_by_size, pack_points, read_ids
from ...ingest.table_rows import FormatGetter
from ...ingest.tables import is_table, parse_id
from ...ingest.vectors import extract_paths
from ...kernels.distances import VectorSpec
from ...parallel import open_progress_bar
from ..recipe import LINKS
from .encoding import Encoding
from .links import LinkGraph, Node, parse_links, to_json_id
from .passages import Record, RowGetter, make_points
from .spans import MIN_CALIBRATED_ROWS, SpanSampler

_ROWS_PER_BATCH, _FILES_PER_BATCH = 512, 64


def make_entries(ids: Any, documents: Any, payloads: Any) -> list[Entry]:
    """Zip `ids`, `documents` and `payloads` into entries. Ids default to 0, 1, 2 and so on."""
    contents = check_list(documents, "documents")
    ids = read_ids(range(len(contents)) if ids is None else ids)
    payloads = [None] * len(contents) if payloads is None else check_list(payloads, "payloads")
    for name, values in (("ids", ids), ("payloads", payloads)):
        if len(values) != len(contents):
            raise InvalidInputError(
                f"expected {len(contents):,} {name}, one per document, received {len(values):,}"
            )
    locations = map("document {}".format, range(len(ids)))
    return list(map(Entry, locations, ids, contents, payloads, strict=True))


def open_entries(
    files: Any, columns: Columns, encoding: Encoding, get_stored_formats: FormatGetter | None = None
) -> Iterable[Entry]:
    """Return a reader of `files`, which are tables or one document each.

    An upsert passes `get_stored_formats`, so that CSV columns are read as they were before.
    """
    paths, recipe = extract_paths(files), encoding.recipe
    if not paths:
        raise InvalidInputError("expected files or directories; pass a list of texts as documents")
    if (columns.file_column if recipe.is_text else columns.text) or columns.vector:
        raise InvalidInputError(f"the encoder {recipe.label} takes {recipe.takes}, not that column")
    if columns == Columns() and not any(map(is_table, paths)):
        return FileReader(paths, encoding.encoder.suffixes, recipe.is_text)
    content = {"text" if recipe.is_text else "file": columns.document_column or recipe.field}
    columns = Columns.parse(**columns.model_dump(exclude={"text", "image", "file"}), **content)
    return TableReader(paths, columns, get_stored_formats)


def get_column_formats(entries: Iterable[Entry]) -> dict[str, str]:
    return entries.formats if isinstance(entries, TableReader) else {}


def attach_edges(
    entries: Iterable[Entry],
    edges: Path | None,
    encoding: Encoding,
    get_rows: RowGetter | None = None,
) -> Iterable[Entry]:
    """Set each entry's links from the edge list `edges`.

    A target that is not in `entries` is looked up with `get_rows`, as a string and as an integer.
    """
    if edges is None:
        return entries
    if not encoding.recipe.has_links:
        raise InvalidInputError(
            f"edges: the encoder {encoding.recipe.label} takes no links; "
            "train one that does with spann train graphformers"
        )
    entries = list(entries)
    for entry in entries:  # reject an unrelated column named LINKS instead of overwriting it
        with prefix_errors(entry.location):
            parse_links(entry.payload)
    targets = read_edges(edges, (entry.id for entry in entries))
    if get_rows:
        external = list(set().union(*targets.values()) - {entry.id for entry in entries})
        alternates = [parse_id(id_) if isinstance(id_, str) else str(id_) for id_ in external]
        lookups = zip(external, get_rows(external), get_rows(check_ids(alternates)), strict=True)
        aliases = {
            id_: alternate.id for id_, exact, alternate in lookups if alternate and not exact
        }
        targets = {id_: [aliases.get(t, t) for t in links] for id_, links in targets.items()}
    return [
        entry._replace(payload={**(entry.payload or {}), LINKS: targets.get(entry.id, [])})
        for entry in entries
    ]


def batch_records(records: Iterable[Record]) -> Iterator[list[Record]]:
    rows_per_file = _ROWS_PER_BATCH // _FILES_PER_BATCH
    sized = ((record, len(record.spans) or rows_per_file) for record in records)
    return batch_by_size(sized, limit=_ROWS_PER_BATCH)


def check_entries(entries: Iterable[Entry], encoding: Encoding) -> Iterator[Record]:
    """Validate `entries` without encoding them, so that a late error is found hours sooner."""
    with open_progress_bar("checking", None) as bar:
        for entry in entries:
            yield encoding.make_record(entry)
            bar.update()


class DocumentSource:
    """A build source that reads `entries` twice: to validate and count them, then to encode."""

    dtype = "float32"

    def __init__(
        self, entries: Iterable[Entry], encoding: Encoding, formats: dict[str, str]
    ) -> None:
        self.formats = formats
        self._entries, self._encoding, recipe = entries, encoding, encoding.recipe
        self.dim, self.count = encoding.encoder.dim, 0
        self.metric: str | None = encoding.encoder.metric
        self._span_sampler = SpanSampler()
        nodes, id_hashes, empty_texts = {}, [np.zeros(0, np.int64)], []
        for records in batch_records(check_entries(entries, encoding)):
            id_hashes.append(hash_ids(record.id for record in records))
            for record in records:
                self.count += record.row_count
                self._span_sampler.add(record.get_passages(recipe.field))
                if record.spans and not record.get_text(recipe.field).strip():
                    empty_texts.append(record.location)
                if recipe.has_links:
                    nodes[to_json_id(record.id)] = Node.from_record(record, recipe.field)
        if empty_texts:
            logger = logging.getLogger("spann")
            logger.warning("%d records have no text, such as %s", len(empty_texts), empty_texts[0])
        self.record_count = sum(map(len, id_hashes))
        _check_unique_ids(entries, np.concatenate(id_hashes))
        self._graph = LinkGraph(nodes)

    def make_calibration_queries(self) -> np.ndarray | None:
        texts = self._span_sampler.get_texts()
        can_calibrate = self.count >= MIN_CALIBRATED_ROWS and len(texts) >= MIN_CALIBRATION_QUERIES
        return self._encoding.encode_queries(texts) if can_calibrate else None

    def get_build_settings(self) -> dict[str, Any]:
        """Return the build settings that store the recipe and index its payload keys."""
        recipe = self._encoding.recipe
        return {
            "metadata": recipe.to_metadata(
                sampled_rows=self.count * (self.count >= MIN_CALIBRATED_ROWS)
            ),
            "indexed_columns": tuple(sorted(map(get_column_name, recipe.get_indexed_keys()))),
        }

    def _get_context(self, record: Record) -> list[str]:
        return self._graph.get_context(to_json_id(record.id), self._encoding.encoder.neighbours)

    def read_records(self) -> Iterator[Sequence[Record]]:
        context = self._get_context if self._encoding.recipe.has_links else None
        for records in batch_records(map(self._encoding.make_record, self._entries)):
            yield self._encoding.encode_records(records, context)

    def read_batches(self, spec: VectorSpec) -> Iterator[Records]:
        field = self._encoding.recipe.field
        return pack_points((make_points(batch, field) for batch in self.read_records()), spec)


def _check_unique_ids(entries: Iterable[Entry], id_hashes: np.ndarray) -> None:
    """Raise on a duplicate id. `entries` is read again only if two of `id_hashes` collide."""
    id_hashes.sort()
    collisions = set(id_hashes[1:][id_hashes[1:] == id_hashes[:-1]].tolist())
    locations: dict[Any, str] = {}
    for location, id_, _, _ in entries if collisions else ():
        if hash_ids([id_])[0] in collisions:
            if (key := to_json_id(id_)) in locations:
                raise InvalidInputError(f"{location} repeats the id {id_!r} of {locations[key]}")
            locations[key] = location

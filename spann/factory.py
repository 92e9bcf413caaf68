"""Open the backend that suits an index, or build an index from whichever input is given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .cluster.backend import ShardedBackend
from .cluster.builder import build_shards
from .collection.documents import ingestion
from .collection.documents.backend import DocumentBackend
from .collection.documents.encoding import Encoding
from .collection.documents.stored import StoredEntries
from .collection.recipe import PASSAGE_NUMBER, Recipe, check_user_metadata, is_same_encoding
from .config import COLUMN_FORMATS_KEY, BuildSettings, CreateSettings, OpenSettings, ShardSettings
from .encoders.protocol import DEFAULT_ENCODERS, SUFFIXES, EncoderIdentity
from .encoders.registry import identify_encoder
from .errors import IndexLockedError, InvalidInputError
from .filters.paths import get_column_name
from .ingest.entries import Columns, Entry, TableReader
from .ingest.records import Records, pack_vectors
from .ingest.sources import FileInput, PointSource, open_source, reject_extra_inputs
from .ingest.tables import is_table, list_files
from .ingest.vectors import choose_metric, extract_paths
from .kernels.distances import VectorSpec
from .migration.rebuild import migrate_index, write_migrated_copy
from .shard.backend import LocalBackend
from .shard.builder import build_index, make_build_input
from .storage.directory import check_target
from .storage.errors import translate_write_errors
from .storage.manifest import MANIFEST_NAME, read_manifest
from .storage.temporary import make_temporary_directory

_SAMPLED_FILES = 100
_DOCUMENT_COLUMNS = {"text", "image", "file"}


def open_backend(settings: OpenSettings) -> DocumentBackend:
    backend = _open_rows(settings)
    if settings.writable is True:
        backend.get_writer()
    return DocumentBackend(backend, bool(settings.writable))


def _open_rows(settings: OpenSettings) -> LocalBackend | ShardedBackend:
    migrate_index(settings.path)
    return (ShardedBackend if read_manifest(settings.path).is_sharded else LocalBackend)(settings)


def _open_source_rows(
    path: Path, target: Path, memory: Any, resources: ExitStack
) -> LocalBackend | ShardedBackend:
    """Open an index to build `target` from. Only `target` itself is migrated in place."""
    if read_manifest(path).is_outdated and path.resolve() != (target := target.resolve()):
        with translate_write_errors(target):
            parent = target if _is_index(target) else target.parent
            parent.mkdir(parents=True, exist_ok=True)
            copy = resources.enter_context(make_temporary_directory(parent)) / path.resolve().name
        write_migrated_copy(path, copy, overwrite=False, memory=memory)
        path = copy
    return _open_rows(OpenSettings(path=path, io="cached"))


def _is_index(path: Path) -> bool:
    return (path / MANIFEST_NAME).exists()


class _IndexSource:
    """The rows of other indexes, from one snapshot of each."""

    def __init__(self, paths: list[Path], target: Path, memory: Any, resources: ExitStack) -> None:
        backends = [_open_source_rows(path, target, memory, resources) for path in paths]
        snapshots: list[Any] = [resources.enter_context(b.open_reader(True)) for b in backends]
        self._shards = [shard for reader in snapshots for shard in reader.get_shard_readers()]
        pairs = zip(backends, snapshots, strict=True)
        self._overwritten = [pair for pair in pairs if pair[0].path.resolve() == target.resolve()]
        self._readers = list(zip(paths, map(DocumentBackend, backends), snapshots, strict=True))
        first, *others = (reader.schema.default_field for reader in snapshots)
        if not all(is_same_encoding(field.recipe, first.recipe) for field in others):
            raise InvalidInputError("expected indexes that have the same encoder and text column")
        self.dim, self.dtype, self.recipe = first.dim, first.dtype, first.recipe
        self.metric = first.metric if all(f.metric == first.metric for f in others) else None
        self.formats: Mapping[str, str] = {}  # they are in the metadata
        self.count = sum(shard.count_primary(None) for shard in self._shards)
        indexes = (index for shard in self._shards for index in shard.schema.payload_indexes or ())
        metas = [shard.executor.version.meta for shard in self._shards]
        budgets = [meta.serving_memory for meta in metas]
        self.settings = {
            "metadata": snapshots[0].get_metadata(),
            "indexed_columns": sorted({get_column_name(*index) for index in indexes}),
            "serving_memory": sum(budgets) if all(budgets) else None,
            "compact": all(meta.layout.is_compact for meta in metas),
        }
        self.tuning_queries = snapshots[0].get_tuning_queries()

    def open_entries(self, recipe: Recipe) -> Iterable[Entry]:
        """Return the records as documents for the encoder of `recipe`."""
        readers = [(path, b.wrap_reader(rows) or rows) for path, b, rows in self._readers]
        return StoredEntries(readers, recipe)

    def read_if_unchanged(self, read_batches: Callable[[], Iterable[Records]]) -> Iterator[Records]:
        for backend, snapshot in self._overwritten:  # only now does the build exclude its writers
            with backend.open_reader(snapshot=True) as latest:
                if latest.get_version_id() != snapshot.get_version_id():
                    raise IndexLockedError(f"{backend.path} changed after the build read it")
        yield from read_batches()

    def read_batches(self, spec: VectorSpec) -> Iterator[Records]:
        first_row = 0
        for shard in self._shards:
            for records in shard.export_records(None, drop_pages=True):
                vectors = shard.executor.spec.unpack(records.bodies)
                yield replace(records, bodies=pack_vectors(spec, vectors, first_row))
                first_row += len(records)


class BuildSource(NamedTuple):
    """The arguments of `Index.build` that say what to index, and how to encode it."""

    files: FileInput
    documents: Any
    encoder: Any
    encoder_settings: dict[str, Any] | None

    def needs_encoder(self) -> bool:
        if self.encoder or self.documents is not None or self.files.columns.document_column:
            return True
        if self.files.edges or self.encoder_settings:
            raise InvalidInputError("edges and encoder_settings need an encoder")
        paths = extract_paths(self.files.vectors)
        return any(path.is_dir() and not _is_index(path) and not is_table(path) for path in paths)


def open_documents(
    source: BuildSource, indexes: _IndexSource | None = None
) -> ingestion.DocumentSource:
    """`indexes` has the records, if the files of `source` are indexes."""
    files, ids, payloads, columns, edges = source.files
    paths = extract_paths(files)
    if (source.documents is None) == (files is None):
        raise InvalidInputError("expected either files or documents")
    if indexes is None and any(map(_is_index, paths)):
        raise InvalidInputError("expected tables or documents, received an index; export it first")
    if paths:
        reject_extra_inputs(paths[0], ids, payloads)
    identity = source.encoder or _choose_encoder(columns, paths)
    if not isinstance(identity, EncoderIdentity):
        identity = identify_encoder(identity, source.encoder_settings)
    old_field = indexes.recipe.field if indexes and indexes.recipe else None
    recipe = Recipe.from_encoder(identity, columns.document_column or old_field)
    encoding = Encoding(recipe, recipe.load_encoder().dim)
    if indexes:
        entries = indexes.open_entries(recipe)
    elif source.documents is None:
        entries = ingestion.open_entries(files, columns, encoding)
    else:
        entries = ingestion.make_entries(ids, source.documents, payloads)
    formats = ingestion.get_column_formats(entries)
    entries = ingestion.attach_edges(entries, edges, encoding)
    documents = ingestion.DocumentSource(entries, encoding, formats)
    if paths and not documents.count:
        raise InvalidInputError(f"{paths[0]} holds no records")
    return documents


def _choose_encoder(columns: Columns, paths: list[Path]) -> str:
    if columns.text or columns.image or not paths:
        return "image" if columns.image else "text"
    files: Iterator[Any] = (file for path in paths for file in list_files(path))
    if columns.file:
        entries = TableReader(paths, columns, has_typed_payloads=False)
        files = (entry.content for entry in islice(entries, _SAMPLED_FILES))
    suffixes = {file.suffix.lower() for file in files if isinstance(file, Path)}
    kinds = [kind for kind in SUFFIXES if suffixes.intersection(SUFFIXES[kind])]
    if len(kinds) != 1:
        raise InvalidInputError(
            f"{paths[0]} is no index, and holds {' and '.join(kinds) or 'no known kind of'} "
            f"files; name an encoder, such as {', '.join(DEFAULT_ENCODERS.values())}"
        )
    return DEFAULT_ENCODERS[kinds[0]]


def _replace_encoder_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return the `new` encoder's build settings, with the `old` metadata and payload indexes."""
    columns = set(old.get("indexed_columns", ())) - {get_column_name(PASSAGE_NUMBER)}
    return old | {
        "metadata": old["metadata"] | new["metadata"],
        "indexed_columns": sorted(columns.union(new["indexed_columns"])),
    }


def build_collection(
    path: Path,
    inputs: BuildSource,
    sharding: ShardSettings,
    dtype: str | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """`options` are fields of BuildSettings. Those that are None come from the input, if at all."""
    files, paths = inputs.files, extract_paths(inputs.files.vectors)
    metadata = check_user_metadata({} if options["metadata"] is None else options["metadata"])
    inherited: dict[str, Any] = {"metadata": {}}
    with ExitStack() as resources:
        source: _IndexSource | ingestion.DocumentSource | PointSource
        queries, label = None, "reading"
        indexes = None
        if paths and _is_index(paths[0]):
            columns = files.columns.model_dump(exclude_defaults=True, exclude=_DOCUMENT_COLUMNS)
            reject_extra_inputs(paths[0], files.ids, files.payloads, columns or None)
            indexes = _IndexSource(paths, path, options["memory"], resources)
            queries, inherited = indexes.tuning_queries, indexes.settings
        if inputs.needs_encoder():
            check_target(path.resolve(), overwrite)
            source, label = open_documents(inputs, indexes), "encoding"
            queries = source.make_calibration_queries()
            inherited = _replace_encoder_settings(inherited, source.get_build_settings())
        else:
            source = indexes or open_source(*files[:4])
        if source.formats:
            inherited["metadata"] = inherited["metadata"] | {COLUMN_FORMATS_KEY: source.formats}
        options["metric"] = choose_metric(options["metric"], source.metric)
        options["metadata"] = inherited["metadata"] | metadata
        explicit = {name: value for name, value in options.items() if value is not None}
        settings = BuildSettings.parse(**inherited | explicit)
        source.dtype = CreateSettings.parse(dim=source.dim, dtype=dtype or source.dtype).dtype
        rows = make_build_input(source, settings.metric)
        rows = replace(rows, tuning_queries=queries, label=label)
        if indexes:
            rows = replace(rows, batches=partial(indexes.read_if_unchanged, rows.batches))
        if sharding.shards == 1:
            build_index(path, rows, settings, overwrite)
        else:
            build_shards(path, rows, settings, sharding, overwrite)

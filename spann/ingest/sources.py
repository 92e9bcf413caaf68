"""A stream of points: vectors with separate ids and payloads, or tables that hold all three."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..config import MAX_WRITE_BYTES
from ..errors import InvalidInputError, prefix_errors
from ..kernels.distances import VectorSpec
from ..parallel import make_slices
from .entries import Columns, Entry, TableReader
from .files import drop_pages, open_vector_file
from .json_files import JsonReader
from .records import Records, check_ids, check_list, pack_vectors
from .table_rows import FormatGetter
from .tables import TABLE_SUFFIXES, convert_float_id, is_table
from .vectors import VectorReader, check_finite, extract_paths, to_numeric_array

_NO_COLUMNS = Columns()
_IDS_PER_BATCH, _CHARACTERS_PER_BATCH = 4096, 4 << 20


class FileInput(NamedTuple):
    """The arguments of `Index.build` and `Index.upsert_files` that name the input."""

    vectors: Any
    ids: Any
    payloads: Any
    columns: Columns
    edges: Path | None


class Points(NamedTuple):
    """A batch whose ids are valid and whose vectors are finite. Its payloads are not checked."""

    ids: Any
    vectors: np.ndarray
    payloads: list[Any] | None


class Source(Protocol):
    dim: int
    dtype: str
    metric: str | None
    count: int

    def read_batches(self, spec: VectorSpec) -> Iterator[Records]: ...


class PointSource(Source, Protocol):
    payload_file_bytes: int = 0
    formats: Mapping[str, str] = {}
    """As in `TableReader`."""

    def read_points(self) -> Iterator[Points]: ...

    def read_batches(self, spec: VectorSpec) -> Iterator[Records]:
        return pack_points(self.read_points(), spec)

    def read_all(self, spec: VectorSpec) -> Points:
        """Read one or more points as one write, after checking the dimension and the size."""
        pack_vectors(spec, np.zeros((0, self.dim)))
        check_write_size(self.count * spec.body_bytes + self.payload_file_bytes)
        ids, vectors, payloads = zip(*self.read_points(), strict=True)
        return Points([*chain(*ids)], np.concatenate(vectors), [*chain(*payloads)])


def pack_points(batches: Iterable[Points], spec: VectorSpec) -> Iterator[Records]:
    """Convert to the stored form, which checks the dimension, the dtype and each payload."""
    first_row = 0
    for ids, vectors, payloads in batches:
        bodies, count = pack_vectors(spec, vectors, first_row), len(ids)
        if isinstance(ids, range):  # row numbers with no payloads need no work per row
            id_hashes = np.arange(ids.start, ids.stop)
            yield Records(id_hashes, bodies, [b""] * count, np.zeros(count, bool))
        else:
            yield Records.pack(bodies, ids, payloads, first_row)
        first_row += count


def check_write_size(byte_count: int) -> None:
    if byte_count > MAX_WRITE_BYTES:
        raise InvalidInputError(
            f"expected at most {MAX_WRITE_BYTES:,} bytes of vectors and payloads in one write, "
            f"received {byte_count:,} or more; split it into smaller writes"
        )


def join_records(batches: Iterable[Records]) -> Records:
    """Concatenate `batches`, and raise once they exceed `MAX_WRITE_BYTES`."""
    parts, total_bytes = [], 0
    for part in batches:
        parts.append(part)
        total_bytes += part.bodies.nbytes + sum(map(len, part.documents))
        check_write_size(total_bytes)
    return Records.concatenate(parts)


def open_source(
    vectors: Any,
    ids: Any = None,
    payloads: Any = None,
    columns: Columns = _NO_COLUMNS,
    get_stored_formats: FormatGetter | None = None,
) -> PointSource:
    """Open the input. An upsert passes `get_stored_formats`."""
    paths = extract_paths(vectors)
    if columns.document_column:
        raise InvalidInputError("text and files need an index that has an encoder")
    if paths and is_table(paths[0]):
        reject_extra_inputs(paths[0], ids, payloads)
        source = _TableSource(TableReader(paths, columns, get_stored_formats), columns)
        if not source.count and get_stored_formats is None:
            raise InvalidInputError(
                f"{paths[0]} holds no records: expected a row with a {columns.content_column!r}"
            )
        return source
    if columns != _NO_COLUMNS:
        options = ", ".join(columns.model_dump(exclude_defaults=True))
        raise InvalidInputError(
            f"{options}: expected a table ({', '.join(TABLE_SUFFIXES)}), "
            f"received {paths[0] if paths else 'an array'}"
        )
    if get_stored_formats is not None and ids is None:
        raise InvalidInputError("ids: expected one for each vector, received none")
    return _VectorSource(VectorReader(vectors), ids, payloads)


def reject_extra_inputs(path: Path, *inputs: Any) -> None:
    if any(value is not None for value in inputs):
        raise InvalidInputError(f"{path} holds its own ids and payloads; pass no others")


def _open_ids(ids: Any) -> tuple[int, Callable[[], Iterator[Any]]]:
    """Return the count and an iterator factory, for a sequence, a .npy file or JSON Lines."""
    if isinstance(ids, set | frozenset):
        raise InvalidInputError("ids: expected a list in the vectors' order, received a set")
    if isinstance(ids, os.PathLike) and (path := Path(ids)).suffix.lower() != ".npy":
        reader = JsonReader(path)
        return reader.count_rows(), lambda: (convert_float_id(value) for _, value in reader)
    if isinstance(ids, os.PathLike):
        ids = open_vector_file(path, queries=False).matrix
        if ids.dtype == np.float64 and ids.ndim:
            return len(ids), lambda: map(convert_float_id, _iterate_array(ids))
    if isinstance(ids, np.ndarray) and ids.ndim:
        return len(ids), lambda: _iterate_array(ids)
    values = ids if isinstance(ids, range) else check_list(ids, "ids")
    return len(values), values.__iter__


def _iterate_array(array: np.ndarray) -> Iterator[Any]:
    for part in make_slices(len(array), _IDS_PER_BATCH):
        yield from array[part].tolist()
        drop_pages(array)


def read_ids(ids: Any) -> list[Any]:
    return check_ids(_open_ids(ids)[1]())


def batch_by_size(
    sized_items: Iterable[tuple[Any, int]], limit: int = _CHARACTERS_PER_BATCH
) -> Iterator[list[Any]]:
    """Group pairs of an item and its size into lists that end once their size exceeds `limit`."""
    batch, total = [], 0
    for item, size in sized_items:
        batch.append(item)
        if (total := total + size) > limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


class _VectorSource(PointSource):
    def __init__(self, vectors: VectorReader, ids: Any, payloads: Any) -> None:
        self._vectors, self._payloads = vectors, payloads
        self.dim, self.dtype = vectors.dim, vectors.dtype
        self.metric, self.count = vectors.metric, vectors.count
        self._has_only_vectors, lengths = ids is None and payloads is None, {}
        lengths["ids"], self._read_ids = _open_ids(range(self.count) if ids is None else ids)
        if isinstance(payloads, os.PathLike):
            lengths["payloads"] = JsonReader(Path(payloads)).count_rows()
            self.payload_file_bytes = Path(payloads).stat().st_size
        elif payloads is not None:
            self._payloads = check_list(payloads, "payloads")
            lengths["payloads"] = len(self._payloads)
        for name, length in lengths.items():
            if length != self.count:
                # A line that is not JSON is the likelier cause, so it is reported first.
                values = self._read_ids() if name == "ids" else self._read_payloads()
                deque(islice(values, length), 0)
                raise InvalidInputError(
                    f"expected {self.count:,} {name}, one for each vector, received {length:,}"
                )

    def _read_payloads(self) -> Iterator[tuple[Any, int]]:
        """Yield each payload and the length of its JSON, which is 0 for one in memory."""
        if isinstance(self._payloads, os.PathLike):
            values = JsonReader(Path(self._payloads)).read_sized_values()
            return ((value, size) for _, value, size in values)
        return zip(self._payloads or repeat(None), repeat(0))

    def read_points(self) -> Iterator[Points]:
        ids, payloads, row = self._read_ids(), self._read_payloads(), 0
        for vectors in self._vectors.read_chunks():
            start, end = row, row + len(vectors)
            if self._has_only_vectors:
                yield Points(range(start, row := end), vectors, None)
            for batch in batch_by_size(islice(payloads, end - row)):
                if len(batch_ids := check_ids(islice(ids, len(batch)))) < len(batch):
                    break
                yield Points(batch_ids, vectors[row - start :][: len(batch)], batch)
                row += len(batch)
            if row < end:
                raise InvalidInputError("the ids or payloads were truncated while they were read")


class _TableSource(PointSource):
    metric = None

    def __init__(self, tables: TableReader, columns: Columns) -> None:
        self._tables, self.count, self._column = tables, tables.count_rows(), columns.content_column
        self.dtype, self.formats = tables.get_vector_dtype(), tables.formats
        self.dim = next((len(_parse_vector(entry, self._column, 0)) for entry in tables), 0)

    def read_points(self) -> Iterator[Points]:
        sizes = ((entry, 8 * self.dim + len(str(entry.payload))) for entry in self._tables)
        for entries in batch_by_size(sizes):
            _, ids, _, payloads = map(list, zip(*entries, strict=True))
            yield Points(ids, _parse_matrix(entries, self._column, self.dim), payloads)


def _parse_vector(entry: Entry, column: str, dim: int) -> np.ndarray:
    with prefix_errors(f"{entry.location}, column {column!r}"):
        for position, value in enumerate(check_list(entry.content, "its vector")):
            if not isinstance(value, int | float | list) or value != value:
                raise InvalidInputError(
                    f"expected a finite number at position {position}, received {value!r:.80}"
                )
        (vector,) = next(VectorReader(np.array([entry.content], ndmin=2)).read_chunks())
        if dim and len(vector) != dim:
            raise InvalidInputError(f"expected {dim} dimensions, received {len(vector)}")
    return vector


def _parse_matrix(entries: list[Entry], column: str, dim: int) -> np.ndarray:
    with suppress(ValueError):
        matrix = to_numeric_array([entry.content for entry in entries], "")
        check_finite(matrix, "")
        if matrix.shape == (len(entries), dim):
            return matrix
    return np.array([_parse_vector(e, column, dim) for e in entries])  # names the invalid entry

"""Stream validated vectors from arrays, nested lists or files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..config import MAX_DIMENSIONS, MAX_VECTOR_VALUE
from ..errors import InvalidInputError
from ..kernels.distances import DTYPES
from ..parallel import make_slices
from .files import NamedMatrix, drop_pages, open_vector_file

_VALUES_PER_CHUNK, _MAX_CHUNK_ROWS = 1 << 20, 1 << 15


def to_numeric_array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype == object:  # such as a pandas column of arrays
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"{name}: expected rows of equal length ({error})") from None
    _check_numeric(array.dtype, name)
    return array


def _check_numeric(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "fiub":
        raise InvalidInputError(f"{name}: expected real numbers, received {dtype.name} values")


def check_finite(rows: np.ndarray, name: str, first_row: int = 0) -> None:
    # A NaN fails the comparison too.
    if rows.dtype.kind == "f" and rows.size and not float(np.abs(rows).max()) <= MAX_VECTOR_VALUE:
        row, column = np.argwhere(~(np.abs(rows.astype(np.float64)) <= MAX_VECTOR_VALUE))[0]
        raise InvalidInputError(
            f"row {first_row + row} of {name} has {rows[row, column]} at position {column}, "
            "expected a finite number within float32's range"
        )


class VectorReader:
    """Reads `source` in chunks: an array, nested lists, a file or a list of files."""

    def __init__(self, source: Any, queries: bool = False) -> None:
        self._parts = [_check_matrix(part, queries) for part in _open_matrices(source, queries)]
        first = self._parts[0]
        self.dim: int = first.matrix.shape[1]
        self.dtype = _get_stored_dtype(first)
        self.count: int = sum(part.matrix.shape[0] for part in self._parts)
        self.metric = first.metric if all(p.metric == first.metric for p in self._parts) else None
        for part in self._parts:
            dim, dtype = part.matrix.shape[1], _get_stored_dtype(part)
            if (dim, dtype) != (self.dim, self.dtype):
                raise InvalidInputError(
                    f"{part.name} has {dim}-dimension {dtype} vectors, "
                    f"but {first.name} has {self.dim}-dimension {self.dtype}"
                )

    def read_chunks(self) -> Iterator[np.ndarray]:
        """Yield the rows in order, in the dtype of the input."""
        size = min(_VALUES_PER_CHUNK // self.dim, _MAX_CHUNK_ROWS)
        for name, matrix, _ in self._parts:
            for chunk in make_slices(matrix.shape[0], size):
                try:
                    rows = np.asarray(matrix[chunk])
                except OSError as error:
                    raise InvalidInputError(f"cannot read {name}: {error}") from error
                check_finite(rows, name, chunk.start)
                yield rows
                drop_pages(matrix)

    def read_all(self, min_dtype: str) -> np.ndarray:
        """Return every row, in the common type of the input dtype and `min_dtype`."""
        return np.concatenate([np.zeros((0, self.dim), min_dtype), *self.read_chunks()])

    def read_sample(self, max_rows: int) -> np.ndarray:
        """Return a uniform sample of up to `max_rows` rows, in random order."""
        size = min(max_rows, self.count)
        indexes = np.random.default_rng(0).choice(self.count, size, replace=False)
        sample, offset = np.zeros((size, self.dim)), 0
        for rows in self.read_chunks():
            in_chunk = (indexes >= offset) & (indexes < offset + len(rows))
            sample[in_chunk] = rows[indexes[in_chunk] - offset]
            offset += len(rows)
        return sample


def choose_metric(requested: str | None, file_metric: str | None) -> str:
    """Return `requested`, or else `file_metric`. A default would silently give wrong neighbors."""
    if (metric := requested or file_metric) is None:
        raise InvalidInputError('metric: expected "l2", "cosine" or "dot", received none')
    return metric


def is_empty_list(value: Any) -> bool:
    """Return whether `value` is an empty sequence: valid input that has no dimension to check."""
    return isinstance(value, list | tuple | range) and not value


def extract_paths(source: Any) -> list[Path]:
    """Return `source` as a list of paths, or an empty list if it is in-memory data."""
    paths = source if isinstance(source, list | tuple) else [source]
    are_paths = all(isinstance(path, str | os.PathLike) for path in paths)
    return list(map(Path, paths)) if are_paths else []


def _open_matrices(source: Any, queries: bool) -> list[NamedMatrix]:
    if paths := extract_paths(source):
        return [open_vector_file(path, queries) for path in paths]
    name = "the queries" if queries else "the vectors"
    dtype = getattr(source, "dtype", None)
    is_lazy = isinstance(dtype, np.dtype) and dtype.kind != "O" and hasattr(source, "shape")
    return [NamedMatrix(name, source if is_lazy else to_numeric_array(source, name))]


def _check_matrix(part: NamedMatrix, queries: bool) -> NamedMatrix:
    if queries and len(part.matrix.shape) == 1:
        part = part._replace(matrix=np.asarray(part.matrix)[None])
    shape = part.matrix.shape
    _check_numeric(part.matrix.dtype, part.name)
    if len(shape) != 2:
        raise InvalidInputError(f"{part.name}: expected (rows, dimensions), received shape {shape}")
    if not 0 < shape[1] <= MAX_DIMENSIONS:
        expected = f"1 to {MAX_DIMENSIONS:,} dimensions"
        raise InvalidInputError(f"{part.name}: expected {expected}, received {shape[1]:,}")
    return part


def _get_stored_dtype(part: NamedMatrix) -> str:
    name = part.matrix.dtype.name
    return name if name in DTYPES else "float32"

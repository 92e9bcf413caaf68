"""Open a vector file as a matrix that is read lazily, one slice at a time."""

import mmap
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config import MAX_DIMENSIONS
from ..errors import InvalidInputError, UnsupportedError

BIG_ANN_DTYPES = {".fbin": "float32", ".f16bin": "float16", ".u8bin": "uint8", ".i8bin": "int8"}
_VECS_DTYPES = {".fvecs": "float32", ".bvecs": "uint8"}
HDF5_SUFFIXES = (".hdf5", ".h5")
VECTOR_SUFFIXES = (".npy", *BIG_ANN_DTYPES, *_VECS_DTYPES, *HDF5_SUFFIXES)
_METRICS = {"euclidean": "l2", "angular": "cosine", "cosine": "cosine", "ip": "dot", "dot": "dot"}
"""The metric for each value of an HDF5 file's `distance` attribute."""
_CROP_SUFFIX = re.compile(r"\.crop_nb_(\d+)$")
"""What big-ann-benchmarks appends to the name of a file's first rows."""


class NamedMatrix(NamedTuple):
    """One input matrix, with its name for error messages and the metric that its file declares."""

    name: str
    matrix: Any  # has `shape` and `dtype`, and returns an array for a slice of rows
    metric: str | None = None


def get_format_suffix(path: Path) -> str:
    return Path(_CROP_SUFFIX.sub("", path.name)).suffix.lower()


def open_vector_file(path: Path, queries: bool) -> NamedMatrix:
    """Open a vector file. In an HDF5 file, `queries` selects "test" instead of "train"."""
    suffix = get_format_suffix(path)
    try:
        if not path.is_file():
            raise ValueError("it is a directory, not a file" if path.is_dir() else "no such file")
        if suffix == ".npy":
            return NamedMatrix(str(path), np.lib.format.open_memmap(path, "r"))
        if suffix in BIG_ANN_DTYPES:
            return NamedMatrix(str(path), _open_big_ann(path, BIG_ANN_DTYPES[suffix]))
        if suffix in _VECS_DTYPES:
            return NamedMatrix(str(path), _VecsFile(path, _VECS_DTYPES[suffix]))
        if suffix in HDF5_SUFFIXES:
            return _open_hdf5(path, "test" if queries else "train")
        raise ValueError(f"expected a name that ends in one of {', '.join(VECTOR_SUFFIXES)}")
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot read {path}: {error}") from error


def drop_pages(matrix: Any) -> None:
    """Release the resident pages of a memory-mapped `matrix`, to bound the process's RSS."""
    mapped = matrix.rows if isinstance(matrix, _VecsFile) else matrix
    # A copy-on-write map would lose the caller's changes.
    if isinstance(mapped, np.memmap) and mapped.mode in ("r", "r+", "w+"):
        mapped._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]


def _read_header(path: Path, field_count: int) -> list[int]:
    if (size := path.stat().st_size) < 4 * field_count:
        raise ValueError(f"expected a header of {4 * field_count} bytes, found {size}")
    return np.fromfile(path, "<u4", field_count).tolist()


def _open_big_ann(path: Path, dtype: str) -> np.ndarray:
    count, dim = _read_header(path, 2)
    if crop := _CROP_SUFFIX.search(path.name):  # a partial download keeps the full file's header
        count = min(count, int(crop[1]))
    expected, actual = 8 + count * dim * np.dtype(dtype).itemsize, path.stat().st_size
    if actual != expected:
        raise ValueError(
            f"header declares {count:,} x {dim:,} {dtype}: expected {expected:,} bytes, "
            f"found {actual:,}"
        )
    return np.memmap(path, dtype, "r", offset=8, shape=(count, dim))


class _VecsFile:
    """A .fvecs or .bvecs file. Each row starts with its dimension, which is checked on read."""

    def __init__(self, path: Path, dtype: str) -> None:
        (dim,), size = _read_header(path, 1), path.stat().st_size
        if not 0 < dim <= MAX_DIMENSIONS:
            raise ValueError(f"expected 1 to {MAX_DIMENSIONS:,} dimensions, found {dim:,}")
        row_dtype = np.dtype([("dim", "<u4"), ("values", dtype, (dim,))])
        if size % row_dtype.itemsize:
            raise ValueError(f"{size:,} bytes is not a multiple of a {dim}-dimension {dtype} row")
        self._path, self.rows = path, np.memmap(path, row_dtype, "r")
        self.shape, self.dtype = (len(self.rows), dim), np.dtype(dtype)

    def __getitem__(self, row_slice: slice) -> np.ndarray:
        rows = self.rows[row_slice]
        for position in np.flatnonzero(rows["dim"] != self.shape[1])[:1]:
            raise InvalidInputError(
                f"row {row_slice.start + position} of {self._path} has {rows['dim'][position]} "
                f"dimensions, expected {self.shape[1]}"
            )
        return rows["values"]


def _open_hdf5(path: Path, name: str) -> NamedMatrix:
    try:
        import h5py
    except ImportError:
        raise UnsupportedError("reading HDF5 needs h5py: pip install h5py") from None
    file = h5py.File(path, "r")
    if not isinstance(file.get(name), h5py.Dataset):
        raise ValueError(f"expected an ann-benchmarks dataset {name!r}, found {list(file)}")
    distance = np.asarray(file.attrs.get("distance", "")).astype(str).item()
    return NamedMatrix(str(path), file[name], _METRICS.get(distance.lower()))

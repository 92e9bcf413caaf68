"""The binary frame of the REST batch routes, and the JSON form that preserves an id's type.

A frame is a uint32 length, that many bytes of JSON header, and then a little-endian matrix.
"""

from typing import Any
from uuid import UUID

import numpy as np
from pydantic_core import from_json, to_json

from . import errors
from .config import Metric
from .errors import InvalidInputError
from .ingest.records import encode_json
from .results import Cost, Hits, Row, make_rows

CONTENT_TYPE = "application/octet-stream"
ERROR_HEADER = "x-spann-error"
DISTANCES: dict[str, Metric] = {"Euclid": "l2", "Cosine": "cosine", "Dot": "dot"}
DISTANCE_NAMES: dict[str, str] = {metric: name for name, metric in DISTANCES.items()}

_DTYPE_NAMES = ("float64", "float32", "float16", "int64", "int8", "uint8")
_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in _DTYPE_NAMES}
_NAMES_BY_TYPE = {dtype.type: name for name, dtype in _DTYPES.items()}  # `dtype.name` is slow
_OPTIONAL_HIT_FIELDS = ("missing_shards", "group_keys")


def pack_frame(header: dict[str, Any], matrix: np.ndarray) -> bytes:
    dtype = _NAMES_BY_TYPE.get(matrix.dtype.type, "float64")
    text = to_json({**header, "dtype": dtype, "shape": matrix.shape})
    return len(text).to_bytes(4, "little") + text + np.asarray(matrix, _DTYPES[dtype]).tobytes()


def unpack_frame(frame: bytes) -> tuple[dict[str, Any], np.ndarray]:
    end = 4 + int.from_bytes(frame[:4], "little")
    try:
        header = from_json(frame[4:end])
        dtype, (rows, columns) = header.pop("dtype"), header.pop("shape")
        if dtype not in _DTYPES or min(rows, columns) < 0:
            raise ValueError(f"dtype is one of {', '.join(_DTYPES)}")
        return header, np.frombuffer(frame, _DTYPES[dtype], offset=end).reshape(rows, columns)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise InvalidInputError(
            f"body: expected a length, a JSON header with dtype and shape, and a matrix ({error!r})"
        ) from None


def tag_id(id_: Any) -> Any:
    """Wrap a UUID in an object, so that JSON can tell it from a string."""
    return {"uuid": str(id_)} if type(id_) is UUID else id_


def untag_id(id_: Any) -> Any:
    try:
        return UUID(id_["uuid"]) if type(id_) is dict else id_
    except KeyError, ValueError, AttributeError, TypeError:
        raise InvalidInputError(f"expected an id, received {id_!r:.80}") from None


def dump_json(value: Any, name: str) -> bytes:
    """Accept and refuse the same values as a local index. `name` is for the error."""
    try:
        return encode_json(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{name}: {error}") from None


def to_json_value(value: Any, name: str) -> Any:
    """Replace NumPy values, dates and UUIDs by their JSON forms."""
    text = dump_json(value, name)
    with errors.prefix_errors(name):
        return from_json(text)


def pack_hits(results: list[Hits], typed: bool = True) -> tuple[dict[str, Any], np.ndarray]:
    """Return a header, and the scores as a matrix in which NaN pads a short result."""
    ids, payloads = [hits.ids for hits in results], [hits.payloads for hits in results]
    width = max(map(len, ids), default=0)
    scores = [hits.scores + [np.nan] * (width - len(hits.ids)) for hits in results]
    if typed and any(UUID in map(type, row) for row in ids):
        ids = [list(map(tag_id, row)) for row in ids]
    has_payloads = any(row.count(None) < len(row) for row in payloads)
    costs = [tuple(hits.cost) for hits in results]
    header: Any = {"ids": ids, "payloads": payloads if has_payloads else None, "costs": costs}
    for name in _OPTIONAL_HIT_FIELDS:
        if any(column := [getattr(hits, name) for hits in results]):
            header[name] = column
    if any(hits.vectors for hits in results):
        header["vectors"] = [[(v.tolist(), v.dtype.name) for v in h.vectors or ()] for h in results]
    return header, np.array(scores, np.float64).reshape(len(results), width)


def unpack_hits(header: dict[str, Any], scores: np.ndarray) -> list[Hits]:
    ids = header["ids"]
    if any(dict in map(type, row) for row in ids):
        ids = [list(map(untag_id, row)) for row in ids]
    payloads = header["payloads"] or [[None] * len(row) for row in ids]
    rows = [row[: len(hits)] for row, hits in zip(scores.tolist(), ids, strict=True)]
    results = list(map(Hits, ids, rows, payloads, map(Cost._make, header["costs"]), strict=True))
    for name in header.keys() & _OPTIONAL_HIT_FIELDS:
        for hits, value in zip(results, header[name], strict=True):
            setattr(hits, name, tuple(value) if name == "missing_shards" else value)
    for hits, vectors in zip(results, header.get("vectors", ()), strict=False):
        hits.vectors = [np.array(*vector) for vector in vectors] or None
    return results


def pack_rows(rows: list[Row], typed: bool = True) -> tuple[dict[str, Any], np.ndarray]:
    ids, vectors, payloads = zip(*rows, strict=True) if rows else ((), np.zeros((0, 0)), ())
    header = {"ids": list(map(tag_id, ids) if typed else ids), "payloads": payloads}
    return header, np.array(vectors)


def unpack_rows(header: dict[str, Any], vectors: np.ndarray) -> list[Row]:
    return make_rows(map(untag_id, header["ids"]), vectors.copy(), header["payloads"])


def parse_error(status: int, kind: str, body: bytes) -> errors.SpannError:
    """Return the error that a server raised. `kind` is the value of its ERROR_HEADER."""
    if isinstance(error_type := getattr(errors, kind, None), type):
        return error_type(from_json(body)["status"]["error"])
    text = body[:200].decode(errors="replace")
    return errors.RemoteError(f"the server answered {status}: {text}")

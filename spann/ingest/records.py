"""Validate ids, vectors and payloads, and convert them to and from their stored form."""

import datetime
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
from pydantic_core import from_json

from ..config import MAX_ID_BYTES, MAX_PAYLOAD_BYTES, MAX_PAYLOAD_DEPTH
from ..errors import InvalidInputError
from ..kernels.distances import DTYPES, VectorSpec
from ..results import Id, Payload, Row, make_rows


@dataclass(frozen=True)
class Records:
    """A batch of rows in stored form, as parallel columns."""

    id_hashes: np.ndarray  # int64: the bits of an integer id, or a hash of any other
    bodies: np.ndarray  # (rows, body_bytes) uint8
    # JSON: [string id or null, payload], and a third item if the id is a UUID. It is empty for
    # an integer id with no payload.
    documents: list[bytes]
    is_copy: np.ndarray  # bool: whether this is a boundary copy of a row from another primary shard

    def __len__(self) -> int:
        return len(self.id_hashes)

    def __getitem__(self, key: slice) -> Records:
        documents = self.documents[key]
        return Records(self.id_hashes[key], self.bodies[key], documents, self.is_copy[key])

    def take(self, rows: np.ndarray) -> Records:
        documents = [self.documents[row] for row in rows.tolist()]
        return Records(self.id_hashes[rows], self.bodies[rows], documents, self.is_copy[rows])

    @staticmethod
    def concatenate(batches: Sequence[Records]) -> Records:
        return Records(
            np.concatenate([batch.id_hashes for batch in batches]),
            np.concatenate([batch.bodies for batch in batches]),
            list(chain.from_iterable(batch.documents for batch in batches)),
            np.concatenate([batch.is_copy for batch in batches]),
        )

    @staticmethod
    def pack(
        bodies: np.ndarray, ids: Sequence[Id], payloads: Sequence[Any] | None, first_row: int = 0
    ) -> Records:
        """Serialize rows with validated `ids`. Error messages number them from `first_row`."""
        pairs = zip(ids, [None] * len(ids) if payloads is None else payloads, strict=True)
        documents = []
        for row, (id_, payload) in enumerate(pairs, first_row):
            try:
                documents.append(pack_document(id_, payload))
            except InvalidInputError as error:
                raise InvalidInputError(f"the payload of row {row} (id {id_!r}): {error}") from None
        return Records(hash_ids(ids), bodies, documents, np.zeros(len(ids), bool))

    def deduplicate(self) -> Records:
        """Keep only the last row of each id."""
        keys = (id_ if type(id_) is int else str(id_) for id_ in self.unpack_ids())
        last_rows = list({key: row for row, key in enumerate(keys)}.values())
        return self if len(last_rows) == len(self) else self.take(np.array(last_rows))

    def has_string_id(self) -> np.ndarray:
        return np.array([text.startswith(b'["') for text in self.documents], bool)

    def unpack_ids_and_payloads(self) -> tuple[list[Id], list[Payload | None]]:
        ids, payloads = self.id_hashes.view(np.uint64).tolist(), [None] * len(self)
        unpack_documents(join_documents(self.documents), ids, payloads)
        return ids, payloads  # type: ignore[return-value]

    def unpack_ids(self) -> list[Id]:
        if not any(self.documents):
            return self.id_hashes.view(np.uint64).tolist()
        id_documents = [text if text.startswith(b'["') else b"" for text in self.documents]
        return replace(self, documents=id_documents).unpack_ids_and_payloads()[0]

    def unpack_rows(self, spec: VectorSpec) -> list[Row]:
        ids, payloads = self.unpack_ids_and_payloads()
        return make_rows(ids, spec.unpack(self.bodies).copy(), payloads)


def join_documents(documents: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(text or b"0" for text in documents)


def unpack_documents(array: bytes, ids: list, payloads: list) -> None:
    """Fill `ids` and `payloads` in place from a JSON `array` of documents; 0 is an empty one."""
    for position, document in enumerate(from_json(array)):
        if document:
            payloads[position] = document[1]
            if document[0] is not None:
                ids[position] = document[0] if len(document) == 2 else UUID(document[0])


def hash_ids(ids: Iterable[Id]) -> np.ndarray:
    hashes = [id_ if type(id_) is int else _hash_text_id(id_) for id_ in ids]
    return np.array(hashes, np.uint64).view(np.int64)


def _hash_text_id(id_: Id) -> int:
    return int.from_bytes(hashlib.blake2b(str(id_).encode(), digest_size=8).digest(), "little")


def check_id(id_: Any) -> Id:
    if isinstance(id_, int | np.integer) and not isinstance(id_, bool) and 0 <= id_ < 2**64:
        return int(id_)
    if isinstance(id_, Decimal) and id_.is_finite() and 0 <= id_ < 2**64 and id_ == int(id_):
        return int(id_)
    if isinstance(id_, UUID):
        return id_
    if isinstance(id_, str) and id_.encode(errors="replace").decode() == id_:
        if (size := len(id_.encode())) <= MAX_ID_BYTES:
            return str(id_)
        raise InvalidInputError(
            f"expected an id of at most {MAX_ID_BYTES} bytes, received {size:,}"
        )
    raise InvalidInputError(
        f"expected an id: an integer from 0 to 2**64 - 1, a string or a UUID; received {id_!r:.80}"
    )


def check_list(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidInputError(f"{name}: expected a list, received {values!r:.80}")
    return np.atleast_1d(values).tolist() if isinstance(values, np.ndarray) else list(values)


def check_ids(ids: Any) -> list[Id]:
    ids = check_list(ids, "ids")
    return [id_ if type(id_) is int and 0 <= id_ < 2**64 else check_id(id_) for id_ in ids]


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype in (np.float16, np.float32):  # through text, so 19.99 stays 19.99
            return value.astype(str).astype(float).tolist()
        if value.dtype.kind in "fiubU":
            return value.tolist()
        if value.dtype.kind == "M":
            return np.ma.masked_array(value.astype(str), np.isnat(value)).tolist()  # NaT is None
    if type(value).__name__ in ("NaTType", "NAType"):  # pandas' missing values
        return None
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    raise TypeError(f"{type(value).__name__} is not a JSON value")


encode_json = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_to_json_value
).encode


def _encode_document(document: list[Any]) -> bytes:
    """Serialize `document`. An error names the first key of its payload that has no JSON form."""
    try:
        return encode_json(document).encode()
    except TypeError, ValueError:
        for key, value in document[1].items():
            try:
                encode_json(value).encode()
            except (TypeError, ValueError) as error:
                hint = "; use None for a missing number" * ("Out of range" in str(error))
                raise ValueError(f"key {key!r:.80}: {error}{hint}") from None
        raise


def pack_document(id_: Id, payload: Any) -> bytes:
    """Validate `payload`, and serialize it with `id_` as an item of `Records.documents`."""
    if payload is None and type(id_) is int:
        return b""
    try:
        if payload is not None and not isinstance(payload, dict):
            raise TypeError(f"expected a JSON object or None, received {payload!r:.80}")
        document = [None if type(id_) is int else id_, payload, *[1] * isinstance(id_, UUID)]
        text = _encode_document(document)
        if (size := len(text)) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"expected at most {MAX_PAYLOAD_BYTES:,} bytes, received {size:,}")
        may_be_deep = text.count(b"[") + text.count(b"{") > MAX_PAYLOAD_DEPTH
        if may_be_deep and len([*iterate_json_levels(json.loads(text))]) > MAX_PAYLOAD_DEPTH + 1:
            raise ValueError(f"expected at most {MAX_PAYLOAD_DEPTH} levels of nesting")
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(str(error)) from None
    return text


def iterate_json_levels(value: Any) -> Iterator[list[Any]]:
    """Yield the objects and arrays of a JSON object, grouped by nesting depth."""
    level = [value]
    while level:
        yield level
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in chain.from_iterable(children) if isinstance(child, dict | list)]


def pack_vectors(spec: VectorSpec, vectors: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Convert finite `vectors` to the dtype of `spec`. Reject any change beyond float rounding."""
    dtype = np.dtype(DTYPES[spec.element])
    if vectors.shape[1] != spec.dim:
        raise InvalidInputError(f"expected {spec.dim} dimensions, received {vectors.shape[1]}")
    with np.errstate(over="ignore", invalid="ignore"):
        rows = vectors.astype(dtype, copy=False)
    if rows is not vectors:
        is_lossy = np.isinf(rows) if dtype.kind == "f" else rows != vectors
        for row, column in np.argwhere(is_lossy)[:1]:
            raise InvalidInputError(
                f"row {first_row + row} has {vectors[row, column]} at position {column}, "
                f"which this index's {dtype} cannot store"
            )
    return spec.pack(rows)

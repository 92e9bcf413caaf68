"""Read one format 1 data file, as docs/file-format.md specifies it.

Format 1 never changes, so this shares no decoding code with `storage`.
"""

import json
import os
import re
import struct
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from uuid import UUID

import lmdb
import lmdb.verify
import numpy as np

from ..errors import DamagedIndexError

_DTYPES, _METRICS = ("float32", "float16", "int8", "uint8"), ("l2", "cosine", "dot")
_KEY_PATTERN = re.compile(rb"[@FT]|[JLR].{8}|[AC].{9,}", re.DOTALL)
_FIRST_ID_KEY = b"i"
_ROW_HEADER_BYTES, _BATCH_BYTES = 24, 1 << 20


class Batch(NamedTuple):
    ids: list[int | str | UUID]
    vectors: np.ndarray
    payloads: list[dict[str, Any] | None]


def strip_crc(key: bytes, value: Any) -> bytes:
    """Verify the CRC-32 of `key` and the content, with which `value` ends. Return the content."""
    value = bytes(value or b"")
    if zlib.crc32(key + value[:-4]).to_bytes(4, "little") != value[-4:]:
        raise DamagedIndexError(f"the value of key {key!r} is missing or fails its checksum")
    return value[:-4]


def _verify_checksums(values: np.ndarray, numbers: np.ndarray, kind: str) -> None:
    """Verify the checksum in the first 8 bytes of each row of the uint8 matrix `values`."""
    words = values[:, 8:].view("<u4")
    sums = words @ np.arange(1, 2 * words.shape[1], 2, dtype=np.uint64)
    expected = sums + (numbers.astype(np.uint64) + 1) * 0x2545F4914F6CDD1D + 1
    if (is_corrupt := expected != values[:, :8].view("<u8")[:, 0]).any():
        raise DamagedIndexError(f"{kind} {numbers[is_corrupt][0]} fails its checksum")


def _read_transaction_ids(file: BinaryIO, page_bytes: int, meta_page: int) -> tuple[int, int]:
    """Return the transaction id in a meta page, and the last key of that page's free list.

    They are equal in an intact file, because each commit records the pages it freed under its id.
    """

    def unpack(layout: str, page: int, offset: int) -> tuple[int, ...]:
        content = os.pread(file.fileno(), struct.calcsize(layout), page * page_bytes + offset)
        return struct.unpack(layout, content)

    depth, page, txn_id = unpack("<H32xQ56xQ", meta_page, 46)
    last_key = 0
    for _ in range(depth):
        (pointers_end,) = unpack("<H", page, 12)
        (node_offset,) = unpack("<H", page, pointers_end - 2)
        page, last_key = unpack("<I4xQ", page, node_offset)
    return txn_id, last_key


def _verify_structure(path: Path) -> None:
    """LMDB has no checksums: a corrupt page can crash it, or select an older version."""
    # A leaked page holds no data.
    for problem in lmdb.verify.verify(str(path), subdir=False):
        if "leak" not in problem:
            raise DamagedIndexError(problem)
    with path.open("rb") as file:
        (page_bytes,) = struct.unpack("<40xI", file.read(44))
        older, newer = sorted(_read_transaction_ids(file, page_bytes, page) for page in (0, 1))
    if not older[1] < newer[1] == newer[0]:
        found = f"{older[0]} and {newer[0]}, but the data of {older[1]} and {newer[1]}"
        raise DamagedIndexError(f"its meta pages have the transaction ids {found}")


class DataFile:
    """An open file. The caller excludes its writers, so LMDB's lock file is not used."""

    def __init__(self, path: Path) -> None:
        _verify_structure(path)
        self.path = path
        self._env = lmdb.open(str(path), subdir=False, readonly=True, lock=False, lib_version=0)
        self._txn = self._env.begin(buffers=True)

    def close(self) -> None:
        self._env.close()

    @cached_property
    def meta(self) -> dict[str, Any]:
        return json.loads(strip_crc(b"F", self._txn.get(b"F")))

    @property
    def vector_format(self) -> tuple[str, str, int]:
        """The dtype, the metric and the dimension."""
        element, metric, dim, _ = self.meta["layout"][0]
        return _DTYPES[element], _METRICS[metric], dim

    def read_array(self, name: str) -> np.ndarray:
        dtype, shape = self.meta["shapes"][name]
        size, content, number = np.prod(shape) * np.dtype(dtype).itemsize, bytearray(), 0
        while len(content) < size:
            key = b"A" + name.encode() + number.to_bytes(8, "big")
            content += strip_crc(key, self._txn.get(key))
            number += 1
        return np.frombuffer(content, dtype).reshape(shape)

    def read_tuning_queries(self) -> np.ndarray | None:
        if (value := self._txn.get(b"T")) is None:
            return None
        return np.frombuffer(strip_crc(b"T", value), "<f4").reshape(-1, self.vector_format[2])

    def _read_primary_bits(self) -> np.ndarray:
        """Return the bitset of the live rows that are not copies from another shard."""
        live = self.read_array("live")
        return live & ~self.read_array("copied") if "copied" in self.meta["shapes"] else live

    def count_primary_rows(self) -> int:
        return _count_bits(self._read_primary_bits())

    def _iterate_values(self) -> Iterator[tuple[bytes, memoryview]]:
        """Yield every key and value before the id table."""
        for key, value in self._txn.cursor():
            if bytes(key) >= _FIRST_ID_KEY:
                break
            yield bytes(key), value

    def verify_counts(self) -> None:
        """Detect a corrupt key, whose value would otherwise seem absent."""
        id_count = self._env.stat()["entries"]
        for key, _ in self._iterate_values():
            if not _KEY_PATTERN.fullmatch(key):
                raise DamagedIndexError(f"it has the unknown key {key!r:.80}")
            id_count -= 1
        live_count = _count_bits(self.read_array("live"))
        if not id_count == live_count == self.meta["count"]:
            found = f"{live_count:,} live rows and {id_count:,} ids"
            raise DamagedIndexError(f"expected {self.meta['count']:,} rows, found {found}")

    def verify_derived_values(self) -> None:
        """Verify the checksums of the posting lists, arrays and columns. A migration needs none."""
        (*_, body_bytes), width, bits, _ = self.meta["layout"]
        entry_bytes = 16 + (width * bits // 8 if bits else 8 + body_bytes)
        list_counts = self.read_array("list_counts")
        for key, value in self._iterate_values():
            if key[:1] in b"AC":
                strip_crc(key, value)
            elif key[:1] == b"L":
                number = int.from_bytes(key[1:], "big")
                size = 32 + -(-int(list_counts[number]) // 8) * 8 * entry_bytes
                content = np.frombuffer(value, np.uint8, size)[None]
                _verify_checksums(content, np.array([number]), "posting list")

    def read_batches(self) -> Iterator[Batch]:
        """Yield the live primary rows."""
        (*_, body_bytes), _, _, block_rows = self.meta["layout"]
        dtype, _, dim = self.vector_format
        row_bytes = _ROW_HEADER_BYTES + body_bytes
        stored, primary = self.read_array("stored"), self._read_primary_bits()
        if (primary & ~stored).any():
            raise DamagedIndexError("some live rows are not stored")
        ids, payloads, matrices, batch_bytes = [], [], [], 0
        for block, start in enumerate(range(0, self.meta["row_count"], block_rows)):
            rows = np.arange(start, min(start + block_rows, self.meta["row_count"]))
            rows = rows[_get_bits(stored, rows)]
            if not len(positions := np.flatnonzero(_get_bits(primary, rows))):
                continue
            if (value := self._txn.get(b"R" + block.to_bytes(8, "big"))) is None:
                raise DamagedIndexError(f"row block {block} is missing")
            content = np.frombuffer(value, np.uint8)
            records = content[: len(rows) * row_bytes].reshape(len(rows), row_bytes)[positions]
            _verify_checksums(records, rows[positions], "row")
            headers = records.view("<u8")[:, 1:3].tolist()
            for position, (id_hash, pointer) in zip(positions.tolist(), headers, strict=True):
                id_, payload = id_hash, None
                if pointer:
                    offset = position * row_bytes + (pointer >> 20) * 8
                    document = content[offset : offset + (pointer >> 1 & 0x7FFFF) * 8]
                    id_, payload = _parse_document(document, id_hash)
                ids.append(id_)
                payloads.append(payload)
            matrices.append(records[:, _ROW_HEADER_BYTES:].view(dtype)[:, :dim])
            if (batch_bytes := batch_bytes + len(content)) >= _BATCH_BYTES:
                yield Batch(ids, np.concatenate(matrices), payloads)
                ids, payloads, matrices, batch_bytes = [], [], [], 0
        if ids:
            yield Batch(ids, np.concatenate(matrices), payloads)


def _count_bits(bitset: np.ndarray) -> int:
    return int(np.bitwise_count(bitset.view(np.uint8)).sum())


def _get_bits(bitset: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (bitset.view(np.uint8)[rows >> 3] >> (rows & 7) & 1).astype(bool)


def _parse_document(document: np.ndarray, id_hash: int) -> tuple[Any, Any]:
    """Return the id and the payload in a document."""
    _verify_checksums(document[None], np.array([id_hash], np.uint64), "the document of id hash")
    text_id, payload, *is_uuid = json.loads(document[8:-1].tobytes())
    return id_hash if text_id is None else UUID(text_id) if is_uuid else text_id, payload

"""Convert between a record and the rows that store it.

Each passage is a row with the record's payload and its own part of the text. The first has the
record's id, and the others have ids derived from it.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...encoders.protocol import Span
from ...errors import DamagedIndexError
from ...ingest.sources import Points
from ...results import Id, Payload, Row
from ...sparse.tokenizer import has_separator
from ...storage.ids import encode_id
from ...wire import tag_id, untag_id
from ..recipe import PASSAGE, PASSAGE_NUMBER

_PASSAGE_ID_PREFIX = "\x1f"
LATER_PASSAGE_FILTER = {"key": PASSAGE_NUMBER, "range": {"gt": 0}}

RowGetter = Callable[[list[Id]], list[Row | None]]
"""Fetches rows by id from one snapshot, with None for a missing id."""


class Cuts(IntEnum):
    """How the words of a record's passages relate to those of its text. The values are stored."""

    AT_SPACES = 0
    """They are the same."""
    OVERLAPPED = 1
    """Each word is whole in some passage, but a passage may start or end with a fragment."""
    IN_WORDS = 2
    """A word may be whole in no passage. This is assumed where no value is stored."""


def _classify_cuts(text: str, spans: Sequence[Span]) -> Cuts:
    overlaps = [(start, end) for (_, end), (start, _) in pairwise(spans)]
    if all(any(map(str.isspace, text[i - 1 : i + 1])) for pair in overlaps for i in pair):
        return Cuts.AT_SPACES
    is_overlapped = all(has_separator(text[start - 1 : end + 1]) for start, end in overlaps)
    return Cuts.OVERLAPPED if is_overlapped else Cuts.IN_WORDS


class Record(NamedTuple):
    id: Id
    payload: Payload | None
    """Includes the full text."""
    spans: Sequence[Span] = ()
    """The start and end offset of each passage. Empty unless the record is text."""
    vectors: np.ndarray | None = None
    """One vector per passage, or None until the record is encoded."""
    file: Any = None
    location: str = ""

    def get_text(self, field: str) -> str:
        return (self.payload or {})[field] if self.spans else ""

    def get_passages(self, field: str) -> list[str]:
        text = self.get_text(field)
        return [text[start:end] for start, end in self.spans]

    @property
    def row_count(self) -> int:
        return len(self.spans) or 1

    def to_row(self) -> Row:
        """Return the record as one row, whose vector is the mean of its passages' vectors."""
        assert self.vectors is not None
        mean = self.vectors.mean(axis=0, dtype=np.float64).astype(self.vectors.dtype)
        return Row(self.id, mean, self.payload)


def is_passage_id(id_: Id) -> bool:
    return type(id_) is str and id_.startswith(_PASSAGE_ID_PREFIX)


def make_row_ids(id_: Id, count: int) -> list[Id]:
    """Return the row ids of the record `id_`, which has `count` passages."""
    digest = hashlib.blake2b(encode_id(id_), digest_size=16).hexdigest() if count > 1 else ""
    return [id_, *(f"{_PASSAGE_ID_PREFIX}{digest}.{number}" for number in range(1, count))]


def get_row_ids(first_row: Row) -> list[Id]:
    return make_row_ids(first_row.id, (first_row.payload or {}).get(PASSAGE, {}).get("count", 1))


def get_record_id(id_: Id, payload: Payload | None) -> Id:
    return untag_id(payload[PASSAGE]["record"]) if payload and is_passage_id(id_) else id_


def _make_row_payloads(record: Record, field: str) -> list[Payload | None]:
    if len(record.spans) < 2:
        return [record.payload]
    cuts = _classify_cuts(record.get_text(field), record.spans)
    header = {"record": tag_id(record.id), "count": len(record.spans), "cuts": int(cuts)}
    passages = enumerate(zip(record.spans, record.get_passages(field), strict=True))
    return [
        {**(record.payload or {}), field: text, PASSAGE: {**header, "number": n, "start": start}}
        for n, ((start, _), text) in passages
    ]


def make_points(records: Sequence[Record], field: str) -> Points:
    """Return the rows of one or more encoded records."""
    ids = [id_ for record in records for id_ in make_row_ids(record.id, record.row_count)]
    payloads = [payload for record in records for payload in _make_row_payloads(record, field)]
    return Points(ids, np.concatenate([record.vectors for record in records]), payloads)


def _join_passages(rows: list[Row], field: str | None) -> Record:
    """Rebuild a record from its `rows`, dropping the overlap between consecutive passages."""
    first_row, vectors = rows[0], np.array([row.vector for row in rows])
    if len(rows) == 1:
        text = (first_row.payload or {}).get(field or "")
        spans = [(0, len(text))] if field and isinstance(text, str) else []
        return Record(first_row.id, first_row.payload, spans, vectors)
    payloads: list[Any] = [row.payload for row in rows]
    starts, texts = [p[PASSAGE]["start"] for p in payloads], [p[field] for p in payloads]
    pieces = (text[:length] for text, length in zip(texts, np.diff(starts), strict=False))
    payload = {**payloads[0], field: "".join(pieces) + texts[-1]}
    del payload[PASSAGE]
    spans = [(start, start + len(text)) for start, text in zip(starts, texts, strict=True)]
    return Record(first_row.id, payload, spans, vectors)


def assemble_records(
    first_rows: Iterable[Row | None], get_rows: RowGetter, field: str | None
) -> list[Record | None]:
    """Return the record that each of `first_rows` starts, or None where it does not exist.

    A record's rows are fetched in one call of `get_rows`, so that they are from one version. They
    are fetched again if a concurrent write changed the passage count.
    """
    groups: list[list[Any]] = [[first_row] for first_row in first_rows]
    while incomplete := {
        index: ids
        for index, rows in enumerate(groups)
        if rows[0] and len(ids := get_row_ids(rows[0])) != sum(map(bool, rows))
    }:
        fetched = iter(get_rows([id_ for ids in incomplete.values() for id_ in ids]))
        for index, ids in incomplete.items():
            rows = [next(fetched) for _ in ids]
            if rows[0] and get_row_ids(rows[0]) == ids and not all(rows):
                raise DamagedIndexError(f"record {ids[0]!r} is missing some of its passages")
            groups[index] = rows
    return [_join_passages(list(filter(None, rows)), field) if rows[0] else None for rows in groups]

"""Writes as data, so that they can be batched, sent and logged. Each is applied atomically.

To add one, add its class to `Operation`, and a case to each backend's `apply_operation`.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ..config import MAX_SELECTED_ROWS
from ..errors import InvalidInputError
from ..filters.parser import check_key
from ..filters.paths import KeyPath, get_path_values, parse_key
from ..ingest.records import Records
from ..ingest.sources import Points, join_records, pack_points
from ..ingest.vectors import check_finite
from ..kernels.distances import VectorSpec
from ..messages import FilterJson, IdList, Matrix, PayloadJson
from ..parallel import make_slices
from ..results import Payload
from ..sparse.tokenizer import Tokenizer

_ROWS_PER_BATCH = 1024


@dataclass(frozen=True)
class Upsert:
    """Add or replace one or more whole points. If an id repeats, the last wins."""

    ids: IdList
    vectors: Matrix
    payloads: PayloadJson = None
    """None, or a payload for each id."""
    deleted_ids: IdList = field(default_factory=list)
    """Other points to delete in the same transaction."""
    is_copy: list[bool] | None = None
    """Set by a router: whether each point's primary shard is another one."""
    kind: Literal["upsert"] = "upsert"

    def pack(self, spec: VectorSpec) -> Records:
        """Validate the points, and return their stored form. It stops early at the size limit."""
        ids, vectors, payloads = self.ids, self.vectors, self.payloads
        columns = vectors, payloads or ids, self.is_copy or ids
        if not ids or any(len(column) != len(ids) for column in columns):
            raise InvalidInputError(f"expected a vector and a payload for each of {len(ids):,} ids")
        check_finite(vectors, "the vectors")
        parts = make_slices(len(ids), _ROWS_PER_BATCH)
        batches = (Points(ids[part], vectors[part], payloads and payloads[part]) for part in parts)
        records = join_records(pack_points(batches, spec))
        return replace(records, is_copy=np.array(self.is_copy)) if self.is_copy else records


@dataclass(frozen=True)
class Selector:
    """The points that have one of `ids`, or that match `filter`."""

    ids: IdList | None = None
    filter: FilterJson | None = None

    def __post_init__(self) -> None:
        if (self.ids is None) == (self.filter is None):
            raise InvalidInputError("expected either ids or a filter")


@dataclass(frozen=True)
class Delete:
    selector: Selector
    kind: Literal["delete"] = "delete"


@dataclass(frozen=True)
class UpdatePayload:
    """The fields up to `at` are as in `Index.update_payload`."""

    selector: Selector
    payload: PayloadJson = None
    remove: list[str] = field(default_factory=list)
    replace: bool = False
    at: str | None = None
    remove_nulls: bool = False
    """Whether a null in `payload` removes its key instead of setting it, unless `replace`."""
    kind: Literal["update_payload"] = "update_payload"

    def __post_init__(self) -> None:
        if not isinstance(payload := self.payload, dict | None):
            raise InvalidInputError(f"payload: expected a JSON object, received {payload!r:.80}")
        for key in self.remove:
            if type(parse_key(check_key(key))[-1]) is int:
                raise InvalidInputError(f"remove: expected a key, received one array item, {key!r}")
        if self.at is not None:
            check_key(self.at)

    def edit_payload(self, old: Payload | None) -> Payload | None:
        """Return the payload that replaces `old`, which may be modified."""
        if self.replace and self.at is None:
            return self.payload
        for *path, last in map(parse_key, self.remove):
            for container in get_path_values(old, tuple(path)):
                if type(container) is dict:
                    container.pop(last, None)
                elif type(container) is list and last is None:
                    container.clear()
        if not self.payload and self.at is None:
            return old
        return self._merge_at(old, () if self.at is None else parse_key(self.at))

    def _merge_at(self, value: Any, path: KeyPath) -> Any:
        """Set the keys in the object at `path`. Missing objects are created; items are not."""
        old, new = value if type(value) is dict else {}, self.payload or {}
        if not path:
            return new if self.replace else merge_objects(old, new, self.remove_nulls)
        step, rest = path[0], path[1:]
        if isinstance(step, str):
            return {**old, step: self._merge_at(old.get(step), rest)}
        items = enumerate(value if type(value) is list else [])
        return [self._merge_at(item, rest) if step in (None, i) else item for i, item in items]


@dataclass(frozen=True)
class SetPayloads:
    """Replace the payload of each of `ids` that exists. If an id repeats, the last wins."""

    ids: IdList
    payloads: PayloadJson
    kind: Literal["set_payloads"] = "set_payloads"

    def __post_init__(self) -> None:
        if not isinstance(self.payloads, list) or len(self.payloads) != len(self.ids):
            raise InvalidInputError(f"expected a payload for each of {len(self.ids):,} ids")

    def normalize(self) -> SetPayloads:
        """Validate the payloads, and return them in their JSON form, once for each id."""
        parts = make_slices(len(self.ids), _ROWS_PER_BATCH)
        bodies = np.zeros((len(self.ids), 0), np.uint8)
        batches = (Records.pack(bodies[p], self.ids[p], self.payloads[p], p.start) for p in parts)
        return SetPayloads(*join_records(batches).deduplicate().unpack_ids_and_payloads())


@dataclass(frozen=True)
class CreatePayloadIndex:
    key: str
    text: bool | Tokenizer = False
    kind: Literal["create_payload_index"] = "create_payload_index"


@dataclass(frozen=True)
class DropPayloadIndex:
    key: str
    kind: Literal["drop_payload_index"] = "drop_payload_index"


@dataclass(frozen=True)
class SetMetadata:
    """Set top-level keys of the collection's metadata."""

    values: PayloadJson
    kind: Literal["set_metadata"] = "set_metadata"


Operation = Annotated[
    Upsert
    | Delete
    | UpdatePayload
    | SetPayloads
    | CreatePayloadIndex
    | DropPayloadIndex
    | SetMetadata,
    Field(discriminator="kind"),
]


def merge_objects(old: Payload, new: Payload, remove_nulls: bool) -> Payload:
    """Return `old` with the keys of `new` set or, with `remove_nulls`, removed if null."""
    removed = {key for key, value in new.items() if value is None} if remove_nulls else ()
    return {key: value for key, value in (old | new).items() if key not in removed}


def check_match_count(count: int, limit: int = MAX_SELECTED_ROWS) -> None:
    """Refuse a write whose filter matches more than `limit` points."""
    if count > limit:
        raise InvalidInputError(
            f"filter: expected at most {limit:,} rows in one write, but {count:,} match"
        )

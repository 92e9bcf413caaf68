"""Turn a change to records into one operation on rows.

It covers all of each record's passages, and the linked records whose vectors depend on it.
"""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from ...config import MAX_SELECTED_ROWS, MAX_WRITE_BYTES
from ...errors import InvalidInputError
from ...ingest.entries import Entry
from ...results import Id, Payload, Row
from ..operations import Delete, Selector, SetPayloads, UpdatePayload, Upsert, check_match_count
from ..recipe import LINKS, PASSAGE
from .links import JsonId, Node, find_affected_records, parse_links, to_json_id
from .passages import Record, get_row_ids, make_points
from .reader import DocumentReader

_SOURCES_PER_TARGET = 64


RowWrite = tuple[Upsert | Delete | SetPayloads | None, int]
"""The operation on rows, and how many records a selector matched."""


class WritePlanner:
    """The caller excludes other writes until the planned one is applied."""

    def __init__(self, reader: DocumentReader) -> None:
        self._reader, self.encoding, self._recipe = reader, reader.encoding, reader.encoding.recipe

    def plan_upsert(self, records: list[Record]) -> RowWrite:
        """`records` have distinct ids."""
        changes = {to_json_id(record.id): record for record in records}
        first_rows = list(filter(None, self._reader.retrieve_first_rows(list(changes))))
        for first in first_rows:
            record = changes[key := to_json_id(first.id)]
            changes[key] = record._replace(payload=self._keep_links(record.payload, first.payload))
        return self._plan_changes(changes, first_rows), 0

    def plan_delete(self, delete: Delete) -> RowWrite:
        # Of each payload, keep only the part that names the record's rows.
        first_rows = [
            Row(row.id, row.vector[:0].copy(), {PASSAGE: (row.payload or {}).get(PASSAGE, {})})
            for row in self._select_first_rows(delete.selector, MAX_SELECTED_ROWS)
        ]
        changes = dict.fromkeys(to_json_id(row.id) for row in first_rows)
        return self._plan_changes(changes, first_rows), len(first_rows)

    def plan_payload_update(self, update: UpdatePayload) -> RowWrite:
        required = [*filter(None, [self._reader.text_field]), *[LINKS] * self._recipe.has_links]
        probe = update.edit_payload({**dict.fromkeys(required, True), PASSAGE: True}) or {}
        for key in required if PASSAGE in probe else ():  # it is absent only after a replacement
            if probe.get(key) is None:
                raise InvalidInputError(f"payload: {key!r} can be set to be empty, but not removed")
        limit = MAX_WRITE_BYTES // self._reader.schema.default_field.spec.body_bytes
        first_rows = list(self._select_first_rows(update.selector, limit))
        records = filter(None, self._reader.assemble_records(first_rows))
        changes, needs_encoding = {}, False
        for old in records:
            changes[to_json_id(old.id)] = new = self._edit_record(old, update)
            needs_encoding |= new.vectors is None or (
                self._recipe.has_links and parse_links(new.payload) != parse_links(old.payload)
            )
        if changes and not needs_encoding:
            ids, _, payloads = make_points(list(changes.values()), self._recipe.field)
            return SetPayloads(list(ids), payloads), len(first_rows)
        return self._plan_changes(changes, first_rows), len(first_rows)

    def _select_first_rows(self, selector: Selector, limit: int) -> Iterator[Row]:
        if selector.ids is not None:
            distinct: list[Id] = list(dict.fromkeys(map(to_json_id, selector.ids)))
            return filter(None, self._reader.retrieve_first_rows(distinct))
        check_match_count(self._reader.count(selector.filter), limit)
        return self._reader.iterate_first_rows(selector.filter)

    def _keep_links(self, new: Payload | None, old: Payload | None) -> Payload | None:
        """Links change only when they are set, so that a new payload cannot drop them."""
        if self._recipe.has_links and old and LINKS in old and LINKS not in (new or {}):
            return {**(new or {}), LINKS: old[LINKS]}
        return new

    def _edit_record(self, old: Record, update: UpdatePayload) -> Record:
        """The text may be changed, which encodes the record again, but not removed."""
        field, location = self._recipe.field, f"the record {old.id!r}"
        payload = self._keep_links(update.edit_payload(deepcopy(old.payload)), old.payload)
        old_text, text = old.get_text(field), (payload or {}).get(field)
        if self._reader.text_field and text is not None and text != old_text:
            if not isinstance(text, str):
                raise InvalidInputError(
                    f"payload: expected a string for the text key {field!r}, received {text!r:.80}"
                )
            return self.encoding.make_record(Entry(location, old.id, text, payload))
        self.encoding.check_payload(Entry(location, old.id, None, payload), old.row_count)
        return old._replace(payload={**(payload or {}), field: old_text} if old.spans else payload)

    def _plan_changes(
        self, changes: Mapping[JsonId, Record | None], old_first_rows: list[Row]
    ) -> Upsert | Delete | None:
        """In `changes`, None stands for a record to delete."""
        if self._recipe.has_links:
            records = self._encode_with_neighbors(changes)
        else:
            records = self.encoding.encode_records(list(filter(None, changes.values())))
        old_ids = [id_ for row in old_first_rows for id_ in get_row_ids(row)]
        if not records:
            return Delete(Selector(old_ids)) if old_ids else None
        points = make_points(records, self._recipe.field)
        new_ids = set(map(to_json_id, points.ids))
        return Upsert(*points, [id_ for id_ in old_ids if to_json_id(id_) not in new_ids])

    def _find_link_sources(self, targets: list[JsonId], min_count: int | None) -> Iterable[Row]:
        """With `min_count`, a target that has very many sources gets only its first ones."""
        reader, filter_ = self._reader, {"key": LINKS, "match": {"any": targets}}
        if min_count is None or not targets:
            return reader.iterate_first_rows(filter_) if targets else ()
        limit = min_count + _SOURCES_PER_TARGET * len(targets) * (len(targets) > 1)
        if len(targets) == 1 or reader.count(filter_) <= limit:
            return reader.rows.scroll(reader.to_first_row_filter(filter_), limit, None).rows
        halves = targets[: len(targets) // 2], targets[len(targets) // 2 :]
        return [row for half in halves for row in self._find_link_sources(half, min_count)]

    def _encode_with_neighbors(self, changes: Mapping[JsonId, Record | None]) -> list[Record]:
        """Return the changed records, and the others whose context the change alters."""
        field, limit = self._recipe.field, self.encoding.encoder.neighbours
        retrieve: Any = self._reader.retrieve_first_rows
        nodes = {key: record and Node.from_record(record, field) for key, record in changes.items()}
        graph, affected = find_affected_records(
            nodes, retrieve, self._find_link_sources, field, limit
        )
        others = self._reader.assemble_records(retrieve([k for k in affected if k not in changes]))
        records = {to_json_id(r.id): r for r in (*changes.values(), *others) if r}
        for key in affected:
            if records[key].spans:
                records[key] = records[key]._replace(vectors=None)
        return self.encoding.encode_records(
            list(records.values()), lambda record: graph.get_context(to_json_id(record.id), limit)
        )

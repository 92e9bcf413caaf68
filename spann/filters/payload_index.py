"""Payload indexes: build and delete them in bounded steps, and update them with each write."""

from collections.abc import Iterable
from itertools import compress
from operator import ne
from typing import Any, NamedTuple

import numpy as np

from ..config import MAX_PAYLOAD_INDEXES
from ..errors import InvalidInputError
from ..kernels.bits import list_set_bits
from ..storage.document_reads import iterate_payloads
from ..storage.store import WriteTransaction
from ..storage.term_index import TermIndexWriter, delete_index_values
from ..storage.terms import ENTRY_FIELDS, merge_entries
from ..storage.version import ColumnState, IndexMetadata
from .columns import extract_entries
from .paths import find_text_index, get_column_key, get_column_tokenizer, get_path_values, parse_key

ENTRIES_PER_STEP = 1 << 16
"""One step of a build reads at most this many rows, and adds or moves about as many entries."""

DELETED_VALUES_PER_STEP = 1024


class PayloadChanges(NamedTuple):
    rows: np.ndarray
    old: list[Any]  # a payload for each row, or empty for new rows
    new: list[Any]  # a payload for each row, or empty for deleted rows


def _get_state(meta: IndexMetadata, name: str) -> ColumnState:
    return meta.column_states.get(name) or ColumnState()


def _set_state(txn: WriteTransaction, name: str, state: ColumnState) -> None:
    txn.update_meta(column_states=txn.meta.column_states | {name: state})


def update_payload_indexes(txn: WriteTransaction, changes: Iterable[PayloadChanges]) -> None:
    """Call this only once per `txn`. With no payload index, it does not iterate `changes`."""
    arrays: dict[str, list[np.ndarray]] = {name: [] for name in txn.meta.indexed_columns}
    for batch in changes if arrays else ():
        for name, entries in arrays.items():
            entries += _extract_toggles(name, batch)
    for name in txn.meta.indexed_columns:
        toggles, state = merge_entries(arrays.pop(name)), _get_state(txn.meta, name)
        if state.next_row is not None:  # the build will read the later rows
            toggles = toggles[toggles.view(ENTRY_FIELDS)["row"] < state.next_row]
        if len(toggles):
            _set_state(txn, name, TermIndexWriter(txn, name, state).toggle_entries(toggles))


def _extract_toggles(name: str, changes: PayloadChanges) -> list[np.ndarray]:
    rows, old, new = changes
    if old and new:
        path = parse_key(get_column_key(name))
        # Unlike ==, repr distinguishes 1 from 1.0 and from True.
        values = ([repr(get_path_values(payload, path)) for payload in side] for side in (old, new))
        is_changed = list(map(ne, *values, strict=True))
        rows, old, new = (
            rows[is_changed],
            [*compress(old, is_changed)],
            [*compress(new, is_changed)],
        )
    return [extract_entries(name, rows, payloads) for payloads in (old, new) if payloads]


def find_unbuilt_column(meta: IndexMetadata) -> str | None:
    """Return a column to build, or a dropped one, which keeps a state until it is deleted."""
    names = (*meta.indexed_columns, *meta.column_states)
    return next((name for name in names if _get_state(meta, name).next_level is not None), None)


def advance_index_build(txn: WriteTransaction) -> bool:
    """Do one step of building or deleting a payload index. Return whether there is another."""
    if name := find_unbuilt_column(txn.meta):
        state = _get_state(txn.meta, name)
        # Before the first row is read, any stored values belong to a dropped index of this name.
        if state.next_row == 0 and delete_index_values(txn, name, DELETED_VALUES_PER_STEP):
            return True
        if name in txn.meta.indexed_columns:
            _set_state(txn, name, _extend_index(txn, name, state))
        else:
            states = {key: other for key, other in txn.meta.column_states.items() if key != name}
            txn.update_meta(column_states=states)
    return find_unbuilt_column(txn.meta) is not None


def _extend_index(txn: WriteTransaction, name: str, state: ColumnState) -> ColumnState:
    """Index the next rows, or after the last one merge levels. Return the new state."""
    writer, level = TermIndexWriter(txn, name, state), state.next_level or 0
    if state.next_row is None:  # with a single level, a lookup reads the fewest blocks
        state = writer.drain_level(level, ENTRIES_PER_STEP)
    else:
        entries, next_row = _extract_next_entries(txn, name, state.next_row)
        state = writer.toggle_entries(entries).model_copy(update={"next_row": next_row})
    if state.next_row is None:
        levels = (i for i, size in enumerate(state.level_sizes[:-1]) if size and i >= level)
        state = state.model_copy(update={"next_level": next(levels, None)})
    return state


def _extract_next_entries(
    txn: WriteTransaction, name: str, start: int
) -> tuple[np.ndarray, int | None]:
    """Return one step's entries from row `start`, and the next row or None after the last."""
    row_count = txn.meta.row_count if txn.meta.has_documents else 0
    arrays, end = [], min(start + ENTRIES_PER_STEP, row_count)
    for rows, payloads in iterate_payloads(txn.base, list_set_bits(txn.arrays["live"], start, end)):
        arrays.append(extract_entries(name, rows, payloads))
        if sum(map(len, arrays)) >= ENTRIES_PER_STEP:
            end = int(rows[-1]) + 1
            break
    return merge_entries(arrays), end if end < row_count else None


def add_column(txn: WriteTransaction, name: str) -> None:
    """A column of words replaces one that has the same key and other tokenizer options."""
    if get_column_tokenizer(name):
        previous = find_text_index(txn.meta.indexed_columns, parse_key(get_column_key(name)))
        _drop_columns(txn, {previous} - {name} if previous else set())
    names = {*txn.meta.indexed_columns, name}
    if len(names) > MAX_PAYLOAD_INDEXES:
        raise InvalidInputError(f"expected at most {MAX_PAYLOAD_INDEXES} payload indexes")
    txn.update_meta(indexed_columns=tuple(sorted(names)))


def drop_key_columns(txn: WriteTransaction, key: str) -> None:
    _drop_columns(txn, {name for name in txn.meta.indexed_columns if get_column_key(name) == key})


def _drop_columns(txn: WriteTransaction, names: set[str]) -> None:
    """Stop using the columns `names`. `advance_index_build` deletes their stored values."""
    txn.update_meta(
        indexed_columns=tuple(name for name in txn.meta.indexed_columns if name not in names),
        column_states=txn.meta.column_states | dict.fromkeys(sorted(names), ColumnState()),
    )

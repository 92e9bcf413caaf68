"""Load a committed version from its data file."""

import json
from collections import defaultdict

from ..errors import DamagedIndexError
from .arrays import ValueGetter, read_array, read_changes
from .database import JOURNAL, METADATA, make_key, strip_checksum
from .fields import decode_metadata
from .page_checksums import PageChecksums
from .page_table import PAGE_LOG, PageTable, report_malformed_pages
from .pages import MetaPage, PageFile
from .tree import TreeReader
from .version import IndexMetadata, Version


def _read_metadata(get_value: ValueGetter) -> IndexMetadata:
    return decode_metadata(bytes(strip_checksum(METADATA, get_value(METADATA))))


def _read_previous_checksums(
    get_value: ValueGetter, txn_id: int, old: Version | None
) -> PageChecksums:
    """Return the page table of transaction `txn_id - 1`, by extending that of `old` if possible."""
    if old and old.number == txn_id - 1:
        return old.page_table.load_state().checksums
    meta, checksums, start = _read_metadata(get_value), PageChecksums(), 0
    if old and old.meta.page_log_version == meta.page_log_version:
        _, checksums, added, removed = old.page_table.load_state()
        start = len(old.arrays[PAGE_LOG]) + len(added) + len(removed)
    return checksums.replay_log(read_array(get_value, PAGE_LOG, *meta.shapes[PAGE_LOG], start))


def read_page_table(file: PageFile, meta_page: MetaPage, old: Version | None = None) -> PageTable:
    """Read the table through unverified pages. A wrong table then fails the commit record."""
    get_value, txn_id = TreeReader(file, meta_page, None).read_value, meta_page.txn_id
    with report_malformed_pages():
        if get_value(make_key(JOURNAL, txn_id)) is None:
            raise DamagedIndexError(f"meta page {txn_id % 2} names a tree of another transaction")
        table = PageTable(file, txn_id, _read_previous_checksums(get_value, txn_id, old))
    table.load_state(meta_page)
    return table


def read_version(
    get_value: ValueGetter, number: int, table: PageTable, old: Version | None
) -> Version:
    """Load version `number`, incrementally from `old` if the journal covers it."""
    meta = _read_metadata(get_value)
    if old is None or old.number + 1 < meta.journal_start:
        arrays = {name: read_array(get_value, name, *shape) for name, shape in meta.shapes.items()}
        return Version(number, meta, arrays, table)
    changed: dict[str, set[int]] = defaultdict(set)
    for txn_id in range(old.number + 1, number + 1):
        key = make_key(JOURNAL, txn_id)
        for name, chunks in json.loads(bytes(strip_checksum(key, get_value(key)))).items():
            changed[name].update(chunks)
    arrays = dict(old.arrays)
    for name, chunks in changed.items():
        dtype, shape = meta.shapes[name]
        if name in arrays:
            arrays[name] = read_changes(get_value, name, arrays[name], shape[0], chunks)
        else:
            arrays[name] = read_array(get_value, name, dtype, shape)
    return Version(number, meta, arrays, table)

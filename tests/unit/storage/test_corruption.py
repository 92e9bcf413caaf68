"""Corrupt files are detected and reported."""

import json
import os

import numpy as np
import pytest
from support.paths import get_data_file

import spann
from spann.storage.database import LIST, ROWS
from spann.storage.directory import IndexDirectory
from spann.storage.ids import encode_id, find_rows
from spann.storage.pages import PAGE_HEADER_BYTES, Overflow
from spann.storage.rows import remove_rows


@pytest.mark.parametrize("remaining_fraction", [0, 0.5])
def test_truncated_data_file_is_reported(index_copy, remaining_fraction):
    os.truncate(
        get_data_file(index_copy),
        int(get_data_file(index_copy).stat().st_size * remaining_fraction),
    )
    with pytest.raises(spann.DamagedIndexError, match="damaged"):
        spann.Index.open(index_copy)


def test_bit_flips_never_cause_wrong_results(index_copy, index, queries):
    expected, error_count = index.search_batch(queries), 0
    file_bytes = np.memmap(get_data_file(index_copy), np.uint8, "r+")
    with IndexDirectory(index.path).begin_read() as txn:  # a flip elsewhere may fail the open
        page_bytes = txn.store.database.page_bytes
        entries = txn.tree.iterate_entries(LIST)
        values = [v for key, v in entries if key[:1] in (LIST, ROWS) and isinstance(v, Overflow)]
    rng = np.random.default_rng(0)
    for page_number, size in rng.choice(values, 60, replace=False):
        file_bytes[page_number * page_bytes + PAGE_HEADER_BYTES + rng.integers(size)] ^= 4
    file_bytes.flush()
    corrupt_index = spann.Index.open(index_copy)
    with pytest.raises(spann.DamagedIndexError, match="is damaged"):
        corrupt_index.verify()
    for query, hits in zip(queries, expected, strict=True):
        try:
            assert corrupt_index.search(query) == hits
        except spann.DamagedIndexError:
            error_count += 1
    assert 0 < error_count < len(queries)


def test_modified_or_newer_manifest_is_rejected(index_copy):
    path = index_copy / "manifest.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps({**fields, "data_file": "data-0.mdb"}))
    with pytest.raises(spann.DamagedIndexError, match="checksum"):
        spann.Index.open(index_copy)
    path.write_text(json.dumps({**fields, "format": 99}))
    with pytest.raises(spann.UnsupportedError, match="version 99"):
        spann.Index.open(index_copy)


def test_corrupt_index_does_not_affect_another(index_copy, index, queries):
    os.truncate(get_data_file(index_copy), 100_000)
    with pytest.raises(spann.DamagedIndexError, match="truncated"):
        spann.Index.open(index_copy)
    assert len(index.search(queries[0])) == 10


def test_id_that_maps_to_a_deleted_row_is_named(index_copy):
    with IndexDirectory(index_copy).get_store().begin_write() as txn:
        remove_rows(txn, rows := find_rows(txn.base, [encode_id(7)]))
    expected = f"{index_copy}.* is damaged: id 7 maps to deleted row {rows[0]}; restore a backup"
    with (
        spann.Index.open(index_copy) as index,
        pytest.raises(spann.DamagedIndexError, match=expected),
    ):
        index.get([7])

"""The page table follows LMDB's trees through splits, merges and reuse of pages."""

import os
from contextlib import ExitStack

import numpy as np
import pytest
from support.bit_flips import flip_bit, list_structure_ranges
from support.oracle import make_embeddings
from support.paths import get_data_file

import spann
from spann.storage.directory import IndexDirectory
from spann.storage.page_table import PageTable
from spann.storage.store import ReadTransaction
from spann.storage.version_reads import read_page_table


def test_table_matches_the_trees_after_random_writes(build_index, monkeypatch):
    """Every page that a commit copies must also have been verified before LMDB read it."""
    unverified_pages, verify_removed_pages = [], PageTable.verify_removed_pages

    def record_unverified_pages(table, verified_pages):
        unverified_pages.extend(
            set((table.load_state().removed >> 32).tolist()) - {*verified_pages}
        )
        verify_removed_pages(table, verified_pages)

    store = IndexDirectory(build_index(make_embeddings(10, 4)).path).get_store()
    monkeypatch.setattr(PageTable, "verify_removed_pages", record_unverified_pages)
    rng, expected, file = np.random.default_rng(0), {}, store.database.file
    with ExitStack() as long_read:
        for step in range(60):
            if step == 10:  # so that the free list grows to several pages, with overflow values
                long_read.enter_context(ReadTransaction(store))
            elif step == 40:
                long_read.close()
            with store.begin_write() as txn:
                for number in rng.integers(3000, size=rng.integers(600)).tolist():
                    key = b"X" + b"%05d" % number * (1 + number % 60)
                    expected[key] = rng.bytes(
                        rng.choice([1, 50, 5000, 9000], p=[0.5, 0.4, 0.05, 0.05])
                    )
                    txn.write_value(key, expected[key])
                start = rng.integers(len(expected) + 1)
                for key in rng.permutation(sorted(expected)[start : start + rng.integers(900)]):
                    txn.delete_value(bytes(key))
                    del expected[bytes(key)]
            with store.begin_write() as txn:
                keys = [b"Y" + b"%05d" % n * (1 + n % 60) for n in range(1500)]
                start, fraction = rng.integers(1500), rng.random()
                txn.delete_small_values([k for k in keys[start:] if rng.random() < fraction])
                txn.write_small_values(keys[:start:2], [bytes(8)] * len(keys[:start:2]), False)
            meta = max(file.read_meta_pages(), key=lambda page: page.txn_id)
            pages = read_page_table(file, meta).load_state().checksums.list_entries() >> 32
            headers = list_structure_ranges(store.path)["tree page header"]
            assert {span.start // file.page_bytes for span in headers} <= set(pages.tolist())
            assert len(pages) < len(headers) + 60
    assert not unverified_pages
    with ReadTransaction(store) as txn:
        assert {key: bytes(txn.read_value(key)) for key in expected} == expected


def test_commit_without_its_record_is_opened(build_index, monkeypatch):
    """A crash may separate a commit from its record."""
    with build_index(make_embeddings(10, 4)) as index:
        monkeypatch.setattr(os, "pwrite", lambda *_: 0)
        index.upsert([10], make_embeddings(1, 4))
        index.backup(index.path.with_name("backup"))
    monkeypatch.undo()
    with spann.Index.open(index.path.with_name("backup"), writable=True) as reopened:
        reopened.upsert([11], make_embeddings(1, 4))
        reopened.verify()
        assert len(reopened) == 12


@pytest.mark.parametrize("kind", ["meta page", "main leaf", "free list leaf"])
def test_flip_in_an_open_index_is_found_by_the_next_write(build_index, kind):
    with build_index(make_embeddings(10, 4)) as index:
        index.upsert([10], make_embeddings(1, 4))
        index.settle()
        for span in list_structure_ranges(data_file := get_data_file(index.path))[kind]:
            flip_bit(data_file, 8 * min(span.start + 128, span.stop - 1))
        with pytest.raises(spann.DamagedIndexError, match="fails its checksum"):
            index.upsert([3], make_embeddings(1, 4))

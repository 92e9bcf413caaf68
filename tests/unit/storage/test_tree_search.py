"""The batched search agrees with a dict, and stays within its pages whatever they hold."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from pyroaring import BitMap
from support.bit_flips import flip_bit, list_structure_ranges
from support.filters import shrink_payload_indexes
from support.oracle import make_embeddings
from support.paths import get_data_file

import spann
from spann.storage.directory import IndexDirectory
from spann.storage.store import ReadTransaction
from spann.storage.term_index import TermIndexWriter
from spann.storage.term_reads import TermLookup
from spann.storage.terms import make_entries, make_ranges
from spann.storage.tree_search import NO_VALUE
from spann.storage.version import ColumnState


def test_search_matches_a_dict(build_index):
    store = IndexDirectory(build_index(make_embeddings(10, 4)).path).get_store()
    rng = np.random.default_rng(0)
    suffixes = (
        rng.choice(np.uint8([0, 127, 128, 255]), size) for size in rng.geometric(0.03, 6000)
    )
    keys = [b"Y" + suffix.tobytes()[:400] for suffix in suffixes]
    keys += [key[:-1] for key in keys]
    expected = {key: int(rng.integers(2**63)) for key in keys[::2]}
    with store.begin_write() as txn:
        txn.write_small_values(list(expected), (n.to_bytes(8) for n in expected.values()), False)
    keys += [b"\0", b"\xff", b"Y" * 5000]
    with ReadTransaction(store) as txn:
        result = txn.tree.search(keys, txn.view_map())
        assert result.values.tolist() == [expected.get(key, NO_VALUE) for key in keys]
        assert len(result.paths) == 3 and set(result.paths.flat) <= txn.tree.verified_pages
        assert txn.tree.search([], txn.view_map()).values.size == 0


def test_term_lookup_matches_a_set_of_entries(build_index, monkeypatch):
    shrink_payload_indexes(monkeypatch)
    store, rng = (
        IndexDirectory(build_index(make_embeddings(10, 4)).path).get_store(),
        random.Random(0),
    )
    terms = sorted(rng.randbytes(17) + bytes([n % 2]) for n in range(12_000))
    state, expected = ColumnState(), set()
    for count in [40_000, 700, 700, 60, 60, 60, 5, 5, 5]:
        pairs = {
            (rng.choice(rng.choice([terms, terms[7:9]])), rng.randrange(999)) for _ in range(count)
        }
        pairs |= set(rng.sample(sorted(expected), min(count, len(expected)) // 3))
        expected ^= pairs
        entries = make_entries([term for term, _ in pairs], np.array([row for _, row in pairs]))
        with store.begin_write() as txn:
            state = TermIndexWriter(txn, "name", state).toggle_entries(np.sort(entries))
    assert sum(map(bool, state.level_sizes)) > 2
    with ReadTransaction(store) as txn:
        assert txn.tree.meta.main_depth == 3
        for _ in range(40):
            starts = sorted(rng.sample(range(0, 12_000, 5), rng.choice([1, 3, 900])))
            spans = [terms[start : start + rng.randint(1, 5)] for start in starts]
            ranges, selected = make_ranges((s[0], s[-1]) for s in spans), set().union(*spans)
            actual = TermLookup(txn, "name", state.level_sizes, ranges).find_rows(
                BitMap(range(900))
            )
            assert set(actual) == {row for term, row in expected if term in selected and row < 900}


def test_search_of_random_pages_stays_in_bounds(tmp_path):
    script = """
import numpy as np
from spann.storage.tree_search import search_tree
from spann.storage.term_search import list_values
rng = np.random.default_rng(0)
for limit in (1, 2, 16, 256):
    pages = rng.integers(limit, size=(50, 4096)).astype(np.uint8)
    keys = [rng.integers(limit, size=size).astype(np.uint8).tobytes() for size in range(600)]
    for root in range(60):
        assert (search_tree(pages, root, 3, keys).paths[0] == root).all()
        bounds = rng.integers(limit, size=(2, 9, 18)).astype(np.uint8)
        search = np.arange(3), bounds, np.zeros(3, int), np.zeros(37, np.uint8)
        outputs = np.zeros((8, 2, 3), int), np.zeros((8, 7), int)
        assert list_values(pages, root, *search, *outputs) <= 8
"""
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.parametrize("kind", ["main leaf", "child pointer", "truncation"])
def test_corruption_of_an_open_index_is_found_by_the_next_get(build_index, kind):
    with build_index(make_embeddings(1000, 4)) as index:
        assert None not in index.get(range(1000))
        ranges = list_structure_ranges(data_file := get_data_file(index.path))
        if kind == "truncation":
            os.truncate(data_file, min(span.start for span in ranges["main branch"]))
        else:
            for span in ranges[kind]:
                flip_bit(data_file, 8 * span.stop - 1)
        with pytest.raises(spann.DamagedIndexError, match=r"fails its checksum|truncated"):
            index.get(range(1000))

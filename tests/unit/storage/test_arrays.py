"""Each version's arrays match a plain copy, although their buffers are reused."""

from contextlib import suppress

import numpy as np
from support.oracle import make_embeddings

from spann.storage.directory import IndexDirectory
from spann.storage.store import ReadTransaction


def edit_randomly(txn, expected, rng):
    """Apply one random edit to the array "test", and return `expected` with the same edit."""
    items = rng.integers(256, size=(rng.integers(1, 5), expected.shape[1]), dtype=np.uint8)
    match rng.choice(["set", "grow", "append", "put"], p=[0.6, 0.2, 0.17, 0.03]):
        case "set":
            indices, expected = rng.permutation(len(expected))[: len(items)], expected.copy()
            txn.set_array_items("test", indices, items)
            expected[indices] = items
        case "grow":
            expected = np.pad(expected, [(0, rng.integers(40)), (0, 0)])
            txn.grow_array("test", len(expected))
        case "append":
            expected = np.vstack([expected, items])
            txn.append_array("test", items)
        case "put":
            expected = rng.permutation(expected)[: rng.integers(200, 400)]
            txn.put_array("test", expected)
    return expected


def test_versions_are_isolated_under_random_edits_and_aborts(build_index):
    store = IndexDirectory(build_index(make_embeddings(10, 4)).path).get_store()
    rng = np.random.default_rng(0)
    expected, retained = rng.integers(256, size=(300, 1000), dtype=np.uint8), []
    with ReadTransaction(store) as txn:
        followed = txn.load_version(
            store.database.file.read_meta_pages()[txn.lmdb_txn.id() % 2], None
        )
    with store.begin_write() as txn:
        txn.put_array("test", expected)
    for _ in range(300):
        with suppress(KeyboardInterrupt), store.begin_write() as txn:
            edited = expected
            for _ in range(rng.integers(1, 4)):
                edited = edit_randomly(txn, edited, rng)
            if rng.random() < 0.1:
                raise KeyboardInterrupt
            expected = edited
        with ReadTransaction(store) as txn:
            retained.append((txn.version.arrays["test"][1:], expected[1:]))
            if rng.random() < 0.6:  # as a reader in another process does
                meta_page = store.database.file.read_meta_pages()[txn.version.number % 2]
                if meta_page.txn_id > followed.number:
                    followed = txn.load_version(meta_page, followed)
                retained.append((followed.arrays["test"], expected))
        assert all(np.array_equal(*pair) for pair in retained)
        retained = [pair for pair in retained if rng.random() < 0.3]

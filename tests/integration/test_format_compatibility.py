"""An index stored in format 1 must open in every later version."""

import shutil

import numpy as np
from support.paths import DATA_DIRECTORY

import spann


def test_format_1_index_opens_intact(tmp_path):
    """data/make_format_1.py generated the archive, which must never be regenerated."""
    shutil.unpack_archive(DATA_DIRECTORY / "format-1.tar.xz", tmp_path, filter="data")
    expected = np.load(tmp_path / "vectors.npy")
    with spann.Index.open(tmp_path / "index", writable=True) as index:
        assert index.stats().payload_indexes == ["n"]
        for operation in (index.verify, index.settle):
            operation()
            assert len(index) == len(expected) - 100 and index.get([0]) == [None]
            for n in range(100, len(expected), 7):
                hits = index.search(expected[n], 1, exact=True)
                assert (hits.ids, hits.payloads) == ([n if n % 2 else f"id-{n}"], [{"n": n}])

"""Coalesced row reads, for blocks in any order in the file."""

from itertools import permutations

import numpy as np
import pytest

from spann import UnsupportedError
from spann.kernels.distances import VectorSpec
from spann.storage.batched_io import DirectFile
from spann.storage.layout import Layout, get_row_bytes
from spann.storage.row_reads import copy_rows_in_batches


def make_record(row, word_count):
    words = np.arange(word_count, dtype=np.uint32) + 1000 * row
    total = sum((2 * i + 1) * word for i, word in enumerate(words[2:].tolist()))
    words.view(np.uint64)[0] = (total + (row + 1) * 0x2545F4914F6CDD1D + 1) % 2**64
    return words.view(np.uint8)


def test_block_within_the_gap_of_an_earlier_read(index, tmp_path):
    layout = Layout(VectorSpec.from_names("float32", "l2", 8), 32, 4, 1, 0, 0)
    row_bytes, rows = get_row_bytes(layout.spec), np.arange(4)
    expected = np.array([make_record(row, row_bytes // 4) for row in range(4)])
    with index.backend.open_reader() as reader:
        tables = reader.executor.searcher.snapshot.tables
    for pages in permutations([0, 1, 2, 200]):
        content = np.zeros((201, 4096), np.uint8)
        content[pages, :row_bytes] = expected
        content.tofile(tmp_path / "rows")
        try:
            file = DirectFile(tmp_path / "rows")
        except UnsupportedError as error:
            pytest.skip(str(error))
        placed = tables._replace(block_offsets=4096 * np.array(pages))
        actual = np.zeros_like(expected)
        copy_rows_in_batches(layout, placed, file.create_reader(1 << 20), rows, actual)
        assert np.array_equal(actual, expected)

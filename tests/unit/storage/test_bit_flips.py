"""A flipped bit gives right answers or a named error: never a crash, a lost id or an old state."""

import mmap

import numpy as np
import pytest
from support.bit_flips import FlipWorkload, choose_bits, list_structure_ranges
from support.paths import get_data_file


@pytest.mark.parametrize(("shards", "flip_count"), [(1, 850), (2, 150)])
def test_random_flips_in_any_file(tmp_path, shards, flip_count):
    workload = FlipWorkload(tmp_path / "index", shards=shards)
    rng, files = np.random.default_rng(shards), workload.list_files()
    sizes = np.array([file.stat().st_size for file in files])
    weights = np.sqrt(sizes)  # so that small files get some flips too
    chosen = rng.choice(len(files), flip_count, p=weights / weights.sum())
    outcomes = workload.run_flips([(files[i], int(rng.integers(8 * sizes[i]))) for i in chosen])
    assert outcomes.total() == flip_count
    assert outcomes.keys() == {"correct", "found by verify", "found at open"}


def test_every_flip_in_lmdb_structure_is_found(tmp_path):
    workload, rng = FlipWorkload(tmp_path / "index"), np.random.default_rng(0)
    data_file = get_data_file(workload.path)
    ranges = list_structure_ranges(data_file)
    assert {"main branch", "main leaf", "free list leaf", "overflow header"} <= ranges.keys()
    bits = [bit for spans in ranges.values() for bit in choose_bits(rng, spans, 20)]
    transaction_id_bits = [
        8 * (page + 144) + bit for page in (0, mmap.PAGESIZE) for bit in range(8)
    ]
    bits.append(8 * ranges["overflow header"][0].start + 63)  # the anchor's page number
    outcomes = workload.run_flips([(data_file, bit) for bit in bits + transaction_id_bits])
    assert outcomes.keys() == {"found by verify", "found at open"}

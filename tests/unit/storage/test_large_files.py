"""File offsets that do not fit in 32 bits."""

import os

import numpy as np
from support.oracle import make_embeddings

import spann
from spann.ingest.vectors import VectorReader


def test_input_and_index_offsets_beyond_four_gibibytes(tmp_path, index_copy):
    row_count, dim = 2**22 + 8, 256
    with (tmp_path / "big.fbin").open("wb") as file:  # A sparse file uses no disk space.
        np.array([row_count, dim], "<u4").tofile(file)
        file.truncate(8 + 4 * row_count * dim)
    sparse_matrix = np.memmap(tmp_path / "big.fbin", np.float32, "r+", 8, (row_count, dim))
    sparse_matrix[[2**21 + 1, 2**22 + 1], 0] = 1
    first_values = [rows[:, 0] for rows in VectorReader(tmp_path / "big.fbin").read_chunks()]
    assert np.flatnonzero(np.concatenate(first_values)).tolist() == [2**21 + 1, 2**22 + 1]

    # Raising the last page number in both LMDB meta pages puts new pages beyond 4 GiB.
    path, page_bytes = next(index_copy.glob("*.mdb")), os.sysconf("SC_PAGE_SIZE")
    os.truncate(path, 2**32 + 2**20)
    meta_pages = np.memmap(path, np.uint64, "r+", shape=(2, page_bytes // 8))
    meta_pages[:, 17], meta_pages[:, 19:] = 2**32 // page_bytes, 0  # and clear the commit records
    new_rows = make_embeddings(3000, 72, seed=6)
    with spann.Index.open(index_copy, writable=True) as index:
        index.upsert([f"m{n}" for n in range(3000)], new_rows)
    assert path.stat().st_size > 2**32 + 10**7
    with spann.Index.open(index_copy) as index:
        results = index.search_batch(new_rows, 1, nprobe=4)
        assert [hits.ids[0] for hits in results] == [f"m{n}" for n in range(3000)]

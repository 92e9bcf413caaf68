"""Compile or load every kernel, so that no request waits for JIT compilation."""

import numpy as np

from .index import Index
from .storage.temporary import make_temporary_directory


def warm_kernels(writes: bool = True) -> None:
    """Build and search a small temporary index. With `writes`, also run the write kernels."""
    rows = np.random.default_rng(0).normal(size=(3000, 24))
    with make_temporary_directory() as directory:
        payloads = [{"n": n} for n in range(len(rows))]
        with Index.build(directory / "index", rows, None, payloads, "l2") as index:
            if writes:
                index.delete(range(500))
                index.upsert(range(3000, 3600), rows[:600] / 8 + 1)
                index.settle()
            index.get([0])
            index.search(rows[0], nprobe=2)
            index.search(rows[0], nprobe=20, filter={"key": "n", "range": {"gt": 9}})
            index.create_payload_index("n")
            index.count({"key": "n", "range": {"gt": 9}})
            index.search(rows[0], exact=True)
            index.search_batch(rows, exact=True)
        if writes:  # only long vectors have neighbor lists
            Index.build(directory / "long", np.tile(rows[:100], 12), metric="l2").close()

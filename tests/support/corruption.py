"""Corrupt an index's files in place."""

import numpy as np


def flip_vector_bit(directory, vector):
    """Flip one bit in each stored copy of `vector` under `directory`. A second call undoes it."""
    pattern = vector[1:].tobytes()
    for path in directory.rglob("*.mdb"):
        if (offset := path.read_bytes().find(pattern)) >= 0:
            np.memmap(path, np.uint8, "r+")[offset - 1] ^= 1

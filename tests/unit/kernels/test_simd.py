"""SIMD intrinsics, against plain Python."""

import numpy as np
from support.kernels import compile_kernel

from spann.kernels.memory import get_address
from spann.kernels.simd import sum_weighted_words


@compile_kernel
def compute_checksum(words):
    return sum_weighted_words(get_address(words), len(words))


def test_checksum_matches_the_documented_formula():
    for word_count in [*range(0, 80, 2), 100_006]:
        words = np.random.default_rng(word_count).integers(0, 2**32, word_count, np.uint32)
        expected = sum((2 * i + 1) * word for i, word in enumerate(words.tolist()))
        assert compute_checksum(words) % 2**64 == expected % 2**64

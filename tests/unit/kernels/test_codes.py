"""Quantized codes, against NumPy."""

import numpy as np
import pytest
from support.kernels import compile_kernel

from spann.kernels.code_simd import CODE_LANES, compute_block_products, estimate_block
from spann.kernels.codes import (
    ERROR_PER_SCALE,
    TABLE_ERROR_PER_SCALE,
    encode_residual,
    tabulate_query,
)
from spann.kernels.memory import get_address


@compile_kernel
def encode_rows(residuals, bits, codes, levels, scales):
    for lane in range(CODE_LANES):
        scales[lane] = encode_residual(
            residuals[lane], bits, get_address(codes[lane]), levels[lane]
        )[1]


@compile_kernel
def score_block(query, norm, bits, tables, block, products):
    step = tabulate_query(query, norm, bits, tables)
    compute_block_products(
        get_address(tables), get_address(block), len(block), get_address(products)
    )
    return step


@compile_kernel
def estimate_distances(addresses, constants, out):
    return estimate_block(addresses, constants, get_address(out[0]), get_address(out[1]))


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("width", [64, 192, 384, 4096])
def test_product_estimates_have_the_documented_error(width, bits):
    rng, errors, table_errors, code_bytes = np.random.default_rng(0), [], [], width * bits // 8
    for _ in range(30):
        residuals = rng.normal(size=(CODE_LANES, width)).astype(np.float32)
        codes, levels = np.zeros((CODE_LANES, code_bytes), np.uint8), np.empty_like(residuals)
        encode_rows(residuals, bits, codes, levels, scales := np.zeros(CODE_LANES))
        stored = (codes[:, :, None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(CODE_LANES, -1)
        assert np.array_equal(levels, stored - (2**bits - 1) / 2)

        query = rng.normal(size=width).astype(np.float32)
        norm, products = float(np.linalg.norm(query)), np.zeros(CODE_LANES, np.int32)
        tables = np.zeros(32 * code_bytes, np.uint8)
        step = score_block(query, norm, bits, tables, codes.T.copy(), products)
        table_errors.append((step * products - levels @ query) / norm)
        errors.append((scales * step * products - residuals @ query) / scales / norm)
    assert abs(np.mean(errors)) < 0.05
    assert np.std(errors) == pytest.approx(ERROR_PER_SCALE, rel=0.2)
    assert np.std(table_errors) < (1.15 * TABLE_ERROR_PER_SCALE if bits == 1 else 0.1)


def test_saturated_tables_do_not_overflow_the_sums_of_a_long_code():
    query, products = np.ones(8192, np.float32), np.zeros(CODE_LANES, np.int32)
    block = np.tile(np.array([255, 0] * 8, np.uint8), (1024, 1))
    score_block(query, 1.0, 1, np.zeros(32 * 1024, np.uint8), block, products)
    assert products.tolist() == [2048 * 127, 2048 * -128] * 8


def test_block_estimates_follow_their_formula():
    rng = np.random.default_rng(0)
    products, biases = rng.integers(-99, 99, CODE_LANES, np.int32), rng.random(CODE_LANES, "f4")
    squared_norms, scales = factors = (rng.integers(1, 99, (2, CODE_LANES)) / 8).astype("f4")
    stored = (factors.view(np.int32) >> 16).astype(np.int16)
    addresses = tuple(array.ctypes.data for array in (products, *stored, biases))
    constants, out = (
        tuple(np.float32([3, 0.02, 0.5, 0.1, 0.25, 2, 1])),
        np.zeros((2, CODE_LANES), "f4"),
    )
    mask = estimate_distances(addresses, constants, out)
    estimates = 3 + squared_norms - scales * (0.02 * products - biases)
    deviations = 0.5 * scales + 0.1 * squared_norms + 0.25
    assert out == pytest.approx(np.array([estimates, deviations]), abs=1e-4)
    assert 0 < mask == (estimates - 2 * deviations <= 1) @ 2 ** np.arange(CODE_LANES) < 2**16 - 1

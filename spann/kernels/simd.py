"""SIMD loops, as LLVM IR. Each takes raw addresses and requires no alignment.

They are portable IR, which LLVM lowers to AVX-512, AVX2 or NEON. Only the float16 load uses
target-specific instructions, and it has a bit-identical portable fallback.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from .jit import cgutils, intrinsic, types
from .vector_ir import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    broadcast_value,
    call_llvm,
    extend_lanes,
    has_feature,
    load_vector,
    make_constant,
    shuffle_lanes,
    store_vector,
)

HADAMARD_POINTS = 32

TILE_ROWS, TILE_LANES = 6, 16
"""The tile shape of the matrix product. Its accumulators fill the AVX2 registers."""


def _add(builder: Any, left: Any, right: Any) -> Any:
    return (builder.fadd if left.type.element in (F32, F64) else builder.add)(left, right)


def _add_adjacent(builder: Any, vector: Any) -> Any:
    lanes = vector.type.count
    even, odd = (shuffle_lanes(builder, vector, range(start, lanes, 2)) for start in (0, 1))
    return builder.add(even, odd)


def _sum_terms(builder: Any, count: Any, lanes: int, zero: Any, emit_term: Callable) -> Any:
    """Sum `emit_term(index, lanes)` over full vectors, then `emit_term(index, 1)` over the tail.

    The order of additions is fixed, so rounding is identical on every CPU.
    """
    tail_start = builder.and_(count, I64(-lanes))
    sums = cgutils.alloca_once_value(builder, zero)
    with cgutils.for_range_slice(builder, I64(0), tail_start, I64(lanes)) as (index, _):
        builder.store(_add(builder, builder.load(sums), emit_term(index, lanes)), sums)
    total = builder.load(sums)
    while (half := total.type.count // 2) > 0:
        low, high = (
            shuffle_lanes(builder, total, range(start, start + half)) for start in (0, half)
        )
        total = _add(builder, low, high)
        if half == 4 and total.type.element == I32:
            total = extend_lanes(
                builder, total, I64
            )  # the lanes fit 32 bits, but their sum may not
    result = cgutils.alloca_once_value(builder, total)
    with cgutils.for_range_slice(builder, tail_start, count, I64(1)) as (index, _):
        tail_term = emit_term(index, 1)
        tail_term = (
            tail_term if tail_term.type == total.type else extend_lanes(builder, tail_term, I64)
        )
        builder.store(_add(builder, builder.load(result), tail_term), result)
    return builder.extract_element(builder.load(result), I32(0))


def _load_f64(context: Any, builder: Any, address: Any, index: Any, dtype: str, lanes: int) -> Any:
    vector_type = ir.VectorType(F64, lanes)
    if dtype == "float32":
        return builder.fpext(load_vector(builder, address, index, F32, lanes), vector_type)
    if dtype != "float16":
        values = load_vector(builder, address, index, I8, lanes)
        return builder.sitofp(extend_lanes(builder, values, I32, dtype == "int8"), vector_type)
    if has_feature(context, "f16c") or has_feature(context, "fp-armv8"):
        return builder.fpext(
            load_vector(builder, address, index, ir.HalfType(), lanes), vector_type
        )
    # Move sign, exponent and fraction into a float32, then correct the exponent's bias.
    bits = extend_lanes(builder, load_vector(builder, address, index, I16, lanes), I32)
    bits = builder.and_(
        builder.shl(bits, make_constant(I32, lanes, 13)), make_constant(I32, lanes, 0x8FFFE000)
    )
    unscaled = builder.fpext(builder.bitcast(bits, ir.VectorType(F32, lanes)), vector_type)
    return builder.fmul(unscaled, make_constant(F64, lanes, 2.0**112))


def make_float64_sum(dtype: str, squared_difference: bool) -> Any:
    """Return `f(query, row, dim)`: the dot product or squared distance for a float64 query."""

    def emit_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        query, row, dim = arguments

        def emit_term(index: Any, lanes: int) -> Any:
            left = load_vector(builder, query, index, F64, lanes)
            right = _load_f64(context, builder, row, index, dtype, lanes)
            if squared_difference:
                left = right = builder.fsub(left, right)
            return builder.fmul(left, right)

        return _sum_terms(builder, dim, 16, make_constant(F64, 16, 0.0), emit_term)

    return intrinsic(lambda _, query, row, dim: (types.float64(*[types.int64] * 3), emit_ir))


def make_float32_copy(dtype: str) -> Any:
    """Return `f(row, out, dim)`, which copies `row` as float32 and returns its squared norm."""

    def emit_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        row, out, dim = arguments

        def emit_term(index: Any, lanes: int) -> Any:
            values = _load_f64(context, builder, row, index, dtype, lanes)
            narrowed = builder.fptrunc(values, ir.VectorType(F32, lanes))
            store_vector(builder, narrowed, out, index)
            return builder.fmul(values, values)

        return _sum_terms(builder, dim, 16, make_constant(F64, 16, 0.0), emit_term)

    return intrinsic(lambda _, row, out, dim: (types.float64(*[types.int64] * 3), emit_ir))


@intrinsic
def prefilter_tile(_: Any, rows: Any, columns: Any, dim: Any, thresholds: Any, passed: Any) -> Any:
    """Set bit `lane` of `passed[row]` for each pair that `dense.search.prefilter` keeps.

    Return the bitwise OR of `passed` over all rows.
    """

    def emit_ir(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        rows, columns, dim, thresholds, passed = arguments
        starts = [builder.mul(builder.add(dim, I64(2)), I64(row)) for row in range(TILE_ROWS)]

        def load_value(start: Any, index: Any) -> Any:
            value = load_vector(builder, rows, builder.add(start, index), F32, 1)
            return shuffle_lanes(builder, value, [0] * TILE_LANES)

        sums = [cgutils.alloca_once_value(builder, load_value(start, I64(0))) for start in starts]
        with cgutils.for_range(builder, dim) as loop:
            offset = builder.mul(loop.index, I64(TILE_LANES))
            column = load_vector(builder, columns, offset, F32, TILE_LANES)
            for start, total in zip(starts, sums, strict=True):
                value = load_value(start, builder.add(loop.index, I64(2)))
                name, terms = f"llvm.fmuladd.v{TILE_LANES}f32", (value, column, builder.load(total))
                builder.store(call_llvm(builder, name, column.type, *terms), total)
        limits, any_row = load_vector(builder, thresholds, I64(0), F32, TILE_LANES), I16(0)
        for row, (start, total) in enumerate(zip(starts, sums, strict=True)):
            operands = builder.load(total), builder.fmul(limits, load_value(start, I64(1)))
            bits = builder.bitcast(builder.fcmp_unordered("<=", *operands), I16)
            builder.store(bits, builder.gep(builder.inttoptr(passed, I16.as_pointer()), [I64(row)]))
            any_row = builder.or_(any_row, bits)
        return builder.zext(any_row, I64)

    return types.int64(*[types.int64] * 5), emit_ir


def make_float32_sum(squared_difference: bool) -> Any:
    """Like `make_float64_sum`, for two float32 vectors and in float32 arithmetic."""

    def emit_ir(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        def emit_term(index: Any, lanes: int) -> Any:
            left, right = (
                load_vector(builder, start, index, F32, lanes) for start in arguments[:2]
            )
            if squared_difference:
                left = right = builder.fsub(left, right)
            return builder.fmul(left, right)

        return _sum_terms(builder, arguments[2], 32, make_constant(F32, 32, 0.0), emit_term)

    return intrinsic(lambda _, query, row, dim: (types.float32(*[types.int64] * 3), emit_ir))


def make_integer_sum(dtype: str, squared_difference: bool) -> Any:
    """Like `make_float64_sum`, for an int16 query and an 8-bit row, in exact integer arithmetic."""

    def emit_ir(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        query, row, dim = arguments

        def emit_term(index: Any, lanes: int) -> Any:
            left = load_vector(builder, query, index, I16, lanes)
            right = extend_lanes(
                builder, load_vector(builder, row, index, I8, lanes), I16, dtype == "int8"
            )
            if squared_difference:
                left = right = builder.sub(left, right)
            products = builder.mul(
                extend_lanes(builder, left, I32), extend_lanes(builder, right, I32)
            )
            # LLVM lowers this pattern to one pairwise multiply-add (pmaddwd, or VNNI's dpwssd).
            return products if lanes == 1 else _add_adjacent(builder, products)

        return _sum_terms(builder, dim, 32, make_constant(I32, 16, 0), emit_term)

    return intrinsic(lambda _, query, row, dim: (types.int64(*[types.int64] * 3), emit_ir))


@intrinsic
def transform_hadamard(_: Any, address: Any) -> Any:
    """Replace 32 float32 values by their Walsh-Hadamard transform, unnormalized."""

    def emit_ir(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        values = load_vector(builder, arguments[0], I64(0), F32, HADAMARD_POINTS)
        lanes = range(HADAMARD_POINTS)
        for step in (1, 2, 4, 8, 16):
            signs = ir.Constant(values.type, [-1.0 if lane & step else 1.0 for lane in lanes])
            swapped = shuffle_lanes(builder, values, (lane ^ step for lane in lanes))
            values = builder.fadd(swapped, builder.fmul(values, signs))
        store_vector(builder, values, arguments[0], I64(0))

    return types.void(types.int64), emit_ir


@intrinsic
def sum_weighted_words(_: Any, address: Any, count: Any) -> Any:
    """Sum an even `count` of 32-bit words, word i weighted by 2i + 1, modulo 2^64.

    The loop only adds, as Fletcher's checksum does: a sum of running sums weights each term by its
    distance from the end. The words of a pair are summed together, and the high one alone too.
    """
    lanes = 8

    def emit_ir(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        def weigh_pairs(sums: Any, weights: Any, high_weight: int) -> Any:
            """Weight the words of each pair by `weights`, the high one by `high_weight` more."""
            pairs, highs = sums
            shift, extra = (make_constant(I64, pairs.type.count, n) for n in (32, high_weight))
            words = builder.add(builder.sub(pairs, builder.shl(highs, shift)), highs)
            terms = builder.add(builder.mul(words, weights), builder.mul(highs, extra))
            return call_llvm(builder, f"llvm.vector.reduce.add.v{pairs.type.count}i64", I64, terms)

        def load_pairs(index: Any, count: int) -> tuple[Any, Any]:
            pairs = load_vector(builder, arguments[0], index, I64, count)
            return pairs, builder.lshr(pairs, make_constant(I64, count, 32))

        pair_count, zero = builder.lshr(arguments[1], I64(1)), make_constant(I64, lanes, 0)
        tail_start = builder.and_(pair_count, I64(-lanes))
        sums, totals = (
            [cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in range(2)
        )
        with cgutils.for_range_slice(builder, I64(0), tail_start, I64(lanes)) as (index, _):
            for term, sum_, total in zip(load_pairs(index, lanes), sums, totals, strict=True):
                builder.store(builder.add(builder.load(sum_), term), sum_)
                builder.store(builder.add(builder.load(total), builder.load(sum_)), total)
        end = broadcast_value(builder, builder.shl(tail_start, I64(2)), lanes)
        weights = builder.add(end, ir.Constant(zero.type, [4 * lane + 1 for lane in range(lanes)]))
        excess = weigh_pairs(map(builder.load, totals), make_constant(I64, lanes, 4 * lanes), 0)
        body = builder.sub(weigh_pairs(map(builder.load, sums), weights, 2), excess)
        result = cgutils.alloca_once_value(builder, body)
        with cgutils.for_range_slice(builder, tail_start, pair_count, I64(1)) as (index, _):
            weight = broadcast_value(builder, builder.add(builder.shl(index, I64(2)), I64(1)), 1)
            builder.store(
                builder.add(builder.load(result), weigh_pairs(load_pairs(index, 1), weight, 2)),
                result,
            )
        return builder.load(result)

    return types.int64(types.int64, types.int64), emit_ir


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, words: builder.ctpop(words[0])


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    def emit_ir(_: Any, builder: Any, __: Any, words: Any) -> Any:
        return builder.cttz(words[0], cgutils.false_bit)

    return types.int64(types.uint64), emit_ir

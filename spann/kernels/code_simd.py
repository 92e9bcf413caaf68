"""The SIMD loops that make and scan codes. Each gives bit-identical results on every CPU.

A scan looks up each four bits of a code in a table of 16 bytes, which holds their products with the
query (André et al., 2015). One byte shuffle does 32 such lookups.
"""

from functools import reduce
from typing import Any

from llvmlite import ir

from .jit import cgutils, intrinsic, types
from .vector_ir import (
    F32,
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

CODE_LANES = 16
"""Codes are interleaved in blocks of this many entries, one byte of each at a time."""

TABLE_BYTES_PER_CODE_BYTE = 32
_TABLE_OFFSET = 128  # the byte that stands for a product of 0
_MAX_BYTES_PER_SUM = 256  # of a code. The lookups of half as many bytes fit a 16-bit sum.


def _quantize(builder: Any, values: Any, max_level: int) -> Any:
    """Round float32 `values` down to int32 in [0, `max_level`]."""
    for operator, limit in ((">", 0), ("<", max_level)):
        limits = make_constant(F32, values.type.count, limit)
        values = builder.select(builder.fcmp_ordered(operator, values, limits), values, limits)
    return builder.fptosi(values, ir.VectorType(I32, values.type.count))


def make_code_encoder(bits: int) -> Any:
    """Return `f(residual, width, inverse_step, code, levels)`, where `levels` are float32.

    It writes each value's grid level to `code`, and that level less the middle one to `levels`.
    """
    lanes, max_level = 32 // bits, 2**bits - 1
    shifts = ir.Constant(ir.VectorType(I32, lanes), list(range(0, 32, bits)))

    def emit_ir(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        residual, width, inverse_step, code, out = arguments
        with cgutils.for_range(builder, builder.udiv(width, I64(lanes))) as loop:
            start = builder.mul(loop.index, I64(lanes))
            values = load_vector(builder, residual, start, F32, lanes)
            values = builder.fmul(values, broadcast_value(builder, inverse_step, lanes))
            values = builder.fadd(values, make_constant(F32, lanes, (max_level + 1) / 2))
            levels = _quantize(builder, values, max_level)
            middle = make_constant(F32, lanes, max_level / 2)
            store_vector(
                builder, builder.fsub(builder.sitofp(levels, values.type), middle), out, start
            )
            word = call_llvm(
                builder, f"llvm.vector.reduce.or.v{lanes}i32", I32, builder.shl(levels, shifts)
            )
            store_vector(builder, broadcast_value(builder, word, 1), code, loop.index)

    def get_signature() -> Any:
        return types.void(types.int64, types.int64, types.float32, types.int64, types.int64)

    return intrinsic(lambda _, residual, width, inverse_step, code, out: (get_signature(), emit_ir))


def make_table_builder(bits: int) -> Any:
    """Return `f(query, code_bytes, inverse_step, tables)`, which tabulates a float32 query.

    For each two bytes of a code come the tables of their low nibbles, then of their high ones.
    """
    field_count, max_level = 4 // bits, 2**bits - 1
    centered_levels = [
        ir.Constant(
            ir.VectorType(F32, 16),
            [(nibble >> bits * field & max_level) - max_level / 2 for nibble in range(16)],
        )
        for field in range(field_count)
    ]

    def emit_ir(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        query, code_bytes, inverse_step, tables = arguments
        factors = [
            builder.fmul(levels, broadcast_value(builder, inverse_step, 16))
            for levels in centered_levels
        ]
        with cgutils.for_range(builder, builder.lshr(code_bytes, I64(1))) as loop:
            first_value = builder.mul(loop.index, I64(4 * field_count))
            for table, nibble in enumerate((0, 2, 1, 3)):
                total = make_constant(F32, 16, _TABLE_OFFSET + 0.5)
                for field, factor in enumerate(factors):
                    index = builder.add(first_value, I64(nibble * field_count + field))
                    value = shuffle_lanes(
                        builder, load_vector(builder, query, index, F32, 1), [0] * 16
                    )
                    total = builder.fadd(total, builder.fmul(value, factor))
                entries = builder.trunc(_quantize(builder, total, 255), ir.VectorType(I8, 16))
                offset = builder.add(builder.mul(loop.index, I64(64)), I64(16 * table))
                store_vector(builder, entries, tables, offset)

    def get_signature() -> Any:
        return types.void(types.int64, types.int64, types.float32, types.int64)

    return intrinsic(lambda _, query, code_bytes, inverse_step, tables: (get_signature(), emit_ir))


def _look_up_nibbles(context: Any, builder: Any, tables: Any, values: Any) -> Any:
    """Look up the low nibble of each of 32 bytes, in its own half of the 32 bytes of `tables`."""
    nibbles = builder.and_(values, make_constant(I8, 32, 15))
    if has_feature(context, "avx2"):
        return call_llvm(builder, "llvm.x86.avx2.pshuf.b", tables.type, tables, nibbles)
    halves = []
    for lanes in (range(16), range(16, 32)):  # LLVM lowers each to one pshufb or tbl
        table, indices = (shuffle_lanes(builder, vector, lanes) for vector in (tables, nibbles))
        half = make_constant(I8, 16, 0)
        for lane in map(I32, range(16)):
            entry = builder.extract_element(table, builder.extract_element(indices, lane))
            half = builder.insert_element(half, entry, lane)
        halves.append(half)
    return builder.shuffle_vector(*halves, ir.Constant(ir.VectorType(I32, 32), list(range(32))))


def _sum_lookups(context: Any, builder: Any, tables: Any, block: Any, start: Any, end: Any) -> Any:
    """Return, as int32, each entry's sum of lookups for the code bytes from `start` to `end`."""
    zero, eight = make_constant(I16, 16, 0), make_constant(I16, 16, 8)
    # A 16-bit lane holds two entries. The odd one is summed alone too, and subtracted later.
    pair_sums, odd_sums = (cgutils.alloca_once_value(builder, zero) for _ in range(2))
    with cgutils.for_range_slice(builder, start, end, I64(2)) as (index, _):
        codes = load_vector(builder, block, builder.mul(index, I64(CODE_LANES)), I8, 32)
        for half in (0, 1):
            offset = builder.add(builder.mul(index, I64(TABLE_BYTES_PER_CODE_BYTE)), I64(32 * half))
            values = builder.lshr(codes, make_constant(I8, 32, 4 * half))
            table = load_vector(builder, tables, offset, I8, 32)
            pairs = builder.bitcast(_look_up_nibbles(context, builder, table, values), zero.type)
            for total, term in ((pair_sums, pairs), (odd_sums, builder.lshr(pairs, eight))):
                builder.store(builder.add(builder.load(total), term), total)
    odd = builder.load(odd_sums)
    even = builder.sub(builder.load(pair_sums), builder.shl(odd, eight))
    orders = ([first + lane // 2 + 16 * (lane % 2) for lane in range(16)] for first in (0, 8))
    masks = (ir.Constant(ir.VectorType(I32, 16), order) for order in orders)
    halves = (builder.shuffle_vector(even, odd, mask) for mask in masks)
    return reduce(builder.add, (extend_lanes(builder, half, I32, signed=False) for half in halves))


@intrinsic
def compute_block_products(_: Any, tables: Any, block: Any, code_bytes: Any, out: Any) -> Any:
    """Write the int32 product of the tabulated query with each code of `block`, in table steps."""

    def emit_ir(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        tables, block, code_bytes, out = arguments
        offset = builder.mul(builder.trunc(code_bytes, I32), I32(-2 * _TABLE_OFFSET))
        total = cgutils.alloca_once_value(builder, broadcast_value(builder, offset, CODE_LANES))
        with cgutils.for_range_slice(builder, I64(0), code_bytes, I64(_MAX_BYTES_PER_SUM)) as (
            start,
            _,
        ):
            end = builder.add(start, I64(_MAX_BYTES_PER_SUM))
            end = builder.select(builder.icmp_signed("<", end, code_bytes), end, code_bytes)
            sums = _sum_lookups(context, builder, tables, block, start, end)
            builder.store(builder.add(builder.load(total), sums), total)
        store_vector(builder, builder.load(total), out, I64(0))

    return types.void(*[types.int64] * 4), emit_ir


def _load_bfloat16(builder: Any, address: Any) -> Any:
    bits = extend_lanes(builder, load_vector(builder, address, I64(0), I16, CODE_LANES), I32, False)
    values = builder.shl(bits, make_constant(I32, CODE_LANES, 16))
    return builder.bitcast(values, ir.VectorType(F32, CODE_LANES))


@intrinsic
def estimate_block(_: Any, inputs: Any, constants: Any, estimates: Any, deviations: Any) -> Any:
    """Write a block's float32 estimates and deviations. Return a bit for each that may be in bound.

    `inputs` are the addresses of its int32 products, its bfloat16 squared norms and scales, and
    its float32 biases. `constants` are these float32 values, in order of appearance:

        estimate = base + squared norm - scale * (gain * product - bias)
        deviation = scale * scale_error + squared norm * norm_error + base_error
        bit = estimate - margin * deviation <= bound
    """

    def emit_ir(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        addresses, values = (cgutils.unpack_tuple(builder, tuple_) for tuple_ in arguments[:2])
        vectors = (broadcast_value(builder, value, CODE_LANES) for value in values)
        base, gain, scale_error, norm_error, base_error, margin, bound = vectors
        product = builder.sitofp(
            load_vector(builder, addresses[0], I64(0), I32, CODE_LANES), base.type
        )
        squared_norm, scale = (_load_bfloat16(builder, address) for address in addresses[1:3])
        bias = load_vector(builder, addresses[3], I64(0), F32, CODE_LANES)
        cross_term = builder.fmul(scale, builder.fsub(builder.fmul(gain, product), bias))
        estimate = builder.fadd(base, builder.fsub(squared_norm, cross_term))
        errors = (
            builder.fmul(scale, scale_error),
            builder.fmul(squared_norm, norm_error),
            base_error,
        )
        deviation = reduce(builder.fadd, errors)
        store_vector(builder, estimate, arguments[2], I64(0))
        store_vector(builder, deviation, arguments[3], I64(0))
        lower_bound = builder.fsub(estimate, builder.fmul(margin, deviation))
        is_within = builder.fcmp_ordered("<=", lower_bound, bound)
        return builder.zext(builder.bitcast(is_within, ir.IntType(CODE_LANES)), I64)

    tuples = types.UniTuple(types.int64, 4), types.UniTuple(types.float32, 7)
    return types.int64(*tuples, types.int64, types.int64), emit_ir

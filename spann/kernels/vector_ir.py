"""Helpers that emit LLVM vector instructions, for the SIMD intrinsics."""

from typing import Any

from llvmlite import ir

from .jit import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


def has_feature(context: Any, feature: str) -> bool:
    # An instruction that the target lacks aborts the process, so query Numba's target, not the CPU.
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def make_constant(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def get_pointer(builder: Any, address: Any, index: Any, element: Any, lanes: int) -> Any:
    pointer = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
    return builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer())


def load_vector(builder: Any, address: Any, index: Any, element: Any, lanes: int) -> Any:
    return builder.load(get_pointer(builder, address, index, element, lanes), align=1)


def shuffle_lanes(builder: Any, vector: Any, lanes: Any) -> Any:
    mask = list(lanes)
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, len(mask)), mask))


def broadcast_value(builder: Any, value: Any, lanes: int) -> Any:
    vector = builder.insert_element(make_constant(value.type, 1, 0), value, I32(0))
    return shuffle_lanes(builder, vector, [0] * lanes)


def extend_lanes(builder: Any, vector: Any, element: Any, signed: bool = True) -> Any:
    extend = builder.sext if signed else builder.zext
    return extend(vector, ir.VectorType(element, vector.type.count))


def store_vector(builder: Any, vector: Any, address: Any, index: Any) -> None:
    pointer = get_pointer(builder, address, index, vector.type.element, vector.type.count)
    builder.store(vector, pointer, align=1)


def call_llvm(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)

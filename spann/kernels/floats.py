"""bfloat16: the high 16 bits of a float32, so it has the same range and 8 bits of precision."""

import numpy as np

from .jit import inline, to_int64


@inline
def to_bfloat16(value: float) -> int:
    """Round finite `value` to the nearest bfloat16."""
    return to_int64(np.float32(value).view(np.int32)) + 0x8000 >> 16


@inline
def from_bfloat16(bits: int) -> float:
    return np.float64(np.int32(np.int32(bits) << 16).view(np.float32))

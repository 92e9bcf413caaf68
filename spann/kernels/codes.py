"""RaBitQ codes: a row's residual from its list's centroid, in a few bits per dimension.

The routing space is randomly rotated, so a residual's coordinates are close to Gaussian and one
uniform grid fits them all, with no training. With u the centered grid levels of a residual r,
y.r is estimated without bias by `scale * y.u`, where `scale = r.r / u.r`.
"""

import numpy as np

from .code_simd import make_code_encoder, make_table_builder
from .distances import approximate_dot
from .jit import jitable
from .memory import get_address

ERROR_PER_SCALE = 0.32
"""The estimate's standard deviation over `scale * |y|`. It is 0.30 to 0.33 at 1, 2 and 4 bits."""
TABLE_ERROR_PER_SCALE = 0.006
"""The same for the rounding of the lookup tables alone, at 1 bit."""

_encode_1bit, _encode_2bit, _encode_4bit = map(make_code_encoder, (1, 2, 4))
_tabulate_1bit, _tabulate_2bit, _tabulate_4bit = map(make_table_builder, (1, 2, 4))


@jitable
def encode_residual(
    residual: np.ndarray, bits: int, code: int, levels: np.ndarray
) -> tuple[float, float]:
    """Write the code of `residual` to the address `code`, and its u to float32 `levels`.

    Return its squared norm and its scale.
    """
    address, width = get_address(residual), len(residual)
    squared_norm = np.float64(approximate_dot(address, address, width))
    # The step sizes that minimize a unit Gaussian's squared error (Max, 1960).
    step = 1.596 if bits == 1 else 0.9957 if bits == 2 else 0.3352
    inverse_step = np.float32(1.0 / max(step * np.sqrt(squared_norm / width), 1e-30))
    if bits == 1:
        _encode_1bit(address, width, inverse_step, code, get_address(levels))
    elif bits == 2:
        _encode_2bit(address, width, inverse_step, code, get_address(levels))
    else:
        _encode_4bit(address, width, inverse_step, code, get_address(levels))
    product = approximate_dot(address, get_address(levels), width)
    return squared_norm, squared_norm / product if product > 0 else 0.0


@jitable
def tabulate_query(query: np.ndarray, norm: float, bits: int, tables: np.ndarray) -> float:
    """Write the lookup tables of float32 `query`, whose L2 norm is `norm`. Return their step."""
    # In standard deviations of a coordinate. It is exceeded in about one table in 100,000.
    max_product = 5.1 if bits == 1 else 9.8 if bits == 2 else 34.0
    step = max(norm / np.sqrt(len(query)), 1e-30) * max_product / 127
    address, code_bytes, out = get_address(query), len(query) * bits // 8, get_address(tables)
    if bits == 1:
        _tabulate_1bit(address, code_bytes, np.float32(1.0 / step), out)
    elif bits == 2:
        _tabulate_2bit(address, code_bytes, np.float32(1.0 / step), out)
    else:
        _tabulate_4bit(address, code_bytes, np.float32(1.0 / step), out)
    return step

"""Copies float8 operands to where tensor cores can read them, which is only along the axis that they sum."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of, empty, strides_of
from tilewright.tensor_ops.products.gemm import aligned_copy
from tilewright.tensor_ops.products.gemm_costs import LINE_BYTES, VECTOR_BYTES

FLOAT8 = tw.float8_e4m3fn, tw.float8_e5m2


def with_aligned_rows(x: Array) -> Array:
    """The matrix, or a copy of it, with contiguous rows that start at multiples of 16 bytes."""
    (rows, columns), (pitch, step) = x.shape, strides_of(x)
    if (step == 1 and (pitch * dtype_of(x).size % VECTOR_BYTES == 0 or rows == 1)) or not rows * columns:
        return x
    side = LINE_BYTES // dtype_of(x).size  # square pieces, since the copy may transpose
    return aligned_copy(x, empty, (side, side))

"""Running sums, by the tensors' kernels."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, dtype_of, require, swapped
from tilewright.tensor_ops.scanning.scan_rules import sums
from tilewright.tensor_ops.scanning.scans import scan_middle_axis


def check_cumsum(x: Array, axis: int, reverse: bool) -> None:
    require(dtype_of(swapped(x, axis)).is_real, f"cumsum takes real numbers, not {dtype_of(x)}")


def cumsum(x: Array, axis: int, reverse: bool) -> Array:
    """With `reverse` the sums start from the far end, which is the backward pass."""
    check_cumsum(x, axis, reverse)
    moved, dtype = swapped(x, axis), dtype_of(x)
    y = scan_middle_axis(as_rows(moved)[:, :, None], sums(dtype if dtype.is_float else tw.int64), reverse=reverse)
    return swapped(y.reshape(moved.shape), axis)

"""`@` on tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.language.functions import cdiv, next_power_of_2
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.creation import zeros
from tilewright.tensor_ops.mapping import as_operand, common_device
from tilewright.tensors.geometry import row_major_strides
from tilewright.tensors.tensor import Tensor, allocate

_ENOUGH_PIECES = 96  # to keep most of a large GPU busy


@kernel
def _product(c: Out, a: In, b: In, BK: Const, SUMS: Const) -> None:
    (*_, BM, BN), (*batch, i, j) = c.shape, c.index

    def matrix(x: In) -> Any:
        """An axis of length 1 serves the whole batch."""
        return x[tuple(min(place, length - 1) for place, length in zip(batch, x.shape, strict=False))]

    rows, cols = matrix(a).tiles((BM, BK)), matrix(b).tiles((BK, BN))
    total = zeros((BM, BN), SUMS)
    for k in range(rows.count[1]):
        total += rows[i, k] @ cols[k, j]
    c.store(total.astype(c.dtype))


def matmul(a: Any, b: Any) -> Any:
    """With NumPy's rules for vectors and batches. Floats keep their type, and narrow integers give int32."""
    own = (a if isinstance(a, Tensor) else b)._geometry
    a, b = as_operand(a, own.device, own.dtype), as_operand(b, own.device, own.dtype)
    if a is NotImplemented or b is NotImplemented:
        return NotImplemented
    if not getattr(a, "ndim", 0) or not getattr(b, "ndim", 0):
        raise ValueError("`@` needs tensors with at least one axis; use `*` to scale")
    dtype = dtypes.require_numeric(dtypes.promote(a.dtype, b.dtype))
    left = a._borrow((1, *a.shape), (0, *a.strides)) if a.ndim == 1 else a
    right = b._borrow((*b.shape, 1), (*b.strides, 0)) if b.ndim == 1 else b
    (m, k), n = left.shape[-2:], right.shape[-1]
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2]) if k == right.shape[-2] else None
    except ValueError:
        batch = None
    if batch is None:
        raise ValueError(f"tensors of shapes {a.shape} and {b.shape} do not multiply")

    sums = dtypes.accumulator(dtype)
    out = allocate((*batch, m, n), dtype if dtype.is_float else sums, common_device([a, b]))
    bm, bn, bk = _tile_sizes(dtype, int(np.prod(batch)), m, n)
    padded = (
        x._borrow((1,) * (out.ndim - x.ndim) + x.shape, (0,) * (out.ndim - x.ndim) + x.strides) for x in (left, right)
    )
    _product(out.partition((*(1,) * len(batch), bm, bn)), *padded, bk, sums)
    shape = (*batch, *(m,) * (a.ndim > 1), *(n,) * (b.ndim > 1))
    return out._view(shape, row_major_strides(shape))


def matmul_in_place(target: Tensor, other: Any) -> Any:
    product = matmul(target, other)
    if product is NotImplemented:
        return NotImplemented
    if product.shape != target.shape:
        raise ValueError(f"`@=` cannot change the shape {target.shape} to {product.shape}")
    target[...] = product
    return target


def _tile_sizes(dtype: DType, batches: int, m: int, n: int) -> tuple[int, int, int]:
    """The largest tile that still makes enough pieces."""
    choices = {2: [(128, 256), (128, 128)], 1: [(128, 128)], 4: [(128, 128)]}.get(dtype.size, [])
    enough = (tile for tile in choices if batches * cdiv(m, tile[0]) * cdiv(n, tile[1]) >= _ENOUGH_PIECES)
    bm, bn = next(enough, (32, 32) if dtype.kind == "complex" else (64, 64))
    bm, bn = (min(size, max(next_power_of_2(length), 16)) for size, length in ((bm, m), (bn, n)))
    return bm, bn, min(max(128 // dtype.size, 16), 64)

"""The matrix product of tiles."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes
from tilewright.errors import CompileError
from tilewright.hints import TileOrTensor
from tilewright.ir.core import Value
from tilewright.ir.ops.tiles import Dot
from tilewright.language import complex_math, conversions, operands, shapes, trace
from tilewright.language.tile import Tile
from tilewright.on_host import OnHost


def matmul(a: Any, b: Any) -> TileOrTensor:
    """`a @ b`, with NumPy's rules for vectors and batches, accumulated in float32 or int32 at least."""
    if isinstance(a, OnHost) or isinstance(b, OnHost):
        return a @ b
    dtype = dtypes.require_numeric(operands.common_type(a, b))
    if dtype.kind == "complex":
        z, w = (conversions.promoted(x, dtype) for x in (a, b))
        return complex_math.make(z.real @ w.real - z.imag @ w.imag, z.real @ w.imag + z.imag @ w.real)
    if not operands.shape_of(a) or not operands.shape_of(b):
        raise CompileError("`@` needs tiles, not scalars", "Use `*` to scale.")
    left = a[None, :] if a.ndim == 1 else a
    right = b[:, None] if b.ndim == 1 else b
    m, k = left.shape[-2:]
    n = right.shape[-1]
    if k != right.shape[-2]:
        raise CompileError(f"tiles of shapes {a.shape} and {b.shape} do not multiply: {k} is not {right.shape[-2]}")
    batch = operands.common_shape(left.shape[:-2], right.shape[:-2])
    rows = (m,) if a.ndim > 1 else ()
    columns = (n,) if b.ndim > 1 else ()
    result_shape = operands.tile_shape((*batch, *rows, *columns))
    real_batch = tuple(size for size in batch if size > 1)

    are_float8 = all(x.dtype.is_float and x.dtype.size == 1 for x in (a, b))

    def matrices(x: Tile) -> Value:
        matrix = x.shape[-2:]
        operand = x if are_float8 else conversions.promoted(x, dtype)
        return operand.broadcast_to((*batch, *matrix)).reshape((*real_batch, *matrix))._value

    # Only a product of untyped floats may widen. Tensor cores sum in float32, wherever the result goes.
    start = conversions.promoted if dtype is dtypes.float32 else conversions.astype
    zero = shapes.full((*real_batch, m, n), start(0, dtypes.accumulator(dtype)))._value
    product = trace.current().builder.shared(Dot(matrices(left), matrices(right), zero), zero.dtype, zero.shape)
    return Tile(product).reshape(result_shape)

"""Rotary positions, and the gradients of their tables."""

from __future__ import annotations

import math

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, empty, require_shape, reshaped, wide
from tilewright.ops.kernels.rows import widened
from tilewright.ops.kernels.sizes import rows_within, tile_size

_BLOCK = 2048  # pairs
_SUMMED = 512  # pairs, fewer since each block goes over every head


def _as_pairs(x: Array) -> Array:
    """Reshape to (batch, heads, length, 2, size / 2). Up to four axes need no copy, whatever their strides."""
    *outer, length, size = x.shape
    if len(outer) <= 2:
        return x.reshape(*[1] * (2 - len(outer)), *outer, length, 2, size // 2)
    return reshaped(x, math.prod(outer[:-1]), outer[-1], length, 2, size // 2)


@tw.kernel
def _rope(y: tw.Out, x: tw.In, cos: tw.In, sin: tw.In, INVERSE: tw.Const) -> None:
    """The last two axes are a head's halves."""
    c, s = (widened(table.load((y.offset[2], 0), (y.shape[2], y.shape[4])))[:, None] for table in (cos, sin))
    direct = x.load_like(y) * c
    partner = x[:, :, :, ::-1].load_like(y)
    sign = 2 * tw.arange(2)[:, None] - 1
    y.store(direct + partner * (s * (-sign if INVERSE else sign)))


def check_rope(x: Array, cos: Array, sin: Array, inverse: bool) -> None:
    arrays.require_floats(x=x)
    if x.ndim < 2 or x.shape[-1] % 2 != 0:
        raise ValueError(f"`x` must be (..., length, size), with an even size, not {tuple(x.shape)}")
    shape = x.shape[-2], x.shape[-1] // 2
    require_shape("cos", cos, shape)
    require_shape("sin", sin, shape)
    if shape[1] > _BLOCK:
        raise ValueError(f"a head's size may be {2 * _BLOCK} at most")


def rope(x: Array, cos: Array, sin: Array, inverse: bool) -> Array:
    """With `inverse` it turns the other way, which is the backward pass."""
    check_rope(x, cos, sin, inverse)
    y = empty(x)
    width = tile_size(x.shape[-1] // 2)
    _rope(tw.partition(_as_pairs(y), (1, 1, rows_within(_BLOCK, width), 2, width)), _as_pairs(x), cos, sin, inverse)
    return y


@tw.kernel
def _sum_over_heads(dcos: tw.Out, dsin: tw.Out, grad: tw.In, x: tw.In) -> None:
    along = across = tw.zeros(dcos.shape, wide(x.dtype))
    heads = x.shape[1]
    for i in range(x.shape[0] * heads):
        g_low, g_high, low, high = (
            widened(t[i // heads, i % heads, :, half].load(dcos.offset, dcos.shape))
            for t in (grad, x)
            for half in (0, 1)
        )
        along += g_low * low + g_high * high
        across += g_high * low - g_low * high
    dcos.store(along)
    dsin.store(across)


def table_gradients(grad: Array, x: Array) -> tuple[Array, Array]:
    """The gradients of `cos` and `sin`, in float32 at least."""
    require_shape("grad", grad, x.shape)
    shape = x.shape[-2], x.shape[-1] // 2
    dcos, dsin = (empty(x, shape, wide(arrays.dtype_of(x))) for _ in range(2))
    width = min(tile_size(shape[1]), _SUMMED)
    piece = rows_within(_SUMMED, width), width
    _sum_over_heads(tw.partition(dcos, piece), tw.partition(dsin, piece), _as_pairs(grad), _as_pairs(x))
    return dcos, dsin

"""Operations that touch each element once."""

from __future__ import annotations

import math

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, empty, require, require_shape, reshaped
from tilewright.ops.decorator import operation
from tilewright.ops.kernels.rows import widened
from tilewright.ops.kernels.sizes import rows_within, tile_size

_BLOCK = 2048


@tw.kernel
def _swiglu(y: tw.Out, gate: tw.In, up: tw.In) -> None:
    g = widened(gate.load_like(y))
    y.store(g / (1 + tw.exp(-g)) * up.load_like(y))


@operation
def swiglu(gate: Array, up: Array) -> Array:
    """silu(gate) * up."""
    arrays.require_floats(gate=gate, up=up)
    require_shape("up", up, gate.shape)
    rows = as_rows(gate)
    y = empty(rows)
    width = min(tile_size(rows.shape[1]), _BLOCK // 4)
    _swiglu(tw.partition(y, (rows_within(_BLOCK, width), width)), rows, as_rows(up))
    return y.reshape(gate.shape)


@tw.kernel
def _rope(y: tw.Out, x: tw.In, cos: tw.In, sin: tw.In) -> None:
    """The last two axes are a head's halves."""
    c, s = (widened(table.load((y.offset[1], 0), (y.shape[1], y.shape[3])))[:, None] for table in (cos, sin))
    direct = x.load_like(y) * c
    partner = x[:, :, ::-1].load_like(y)
    sign = 2 * tw.arange(2)[:, None] - 1
    y.store(direct + partner * (s * sign))


@operation
def rope(x: Array, cos: Array, sin: Array) -> Array:
    """Rotary positions for `x` of shape (..., length, size): element i pairs with i + size / 2.

    `cos` and `sin` have the shape (length, size / 2).
    """
    arrays.require_floats(x=x)
    require(
        x.ndim >= 2 and x.shape[-1] % 2 == 0,
        f"`x` must be (..., length, size), with an even size, not {tuple(x.shape)}",
    )
    length, half = x.shape[-2], x.shape[-1] // 2
    require_shape("cos", cos, (length, half))
    require_shape("sin", sin, (length, half))
    pairs = reshaped(x, math.prod(x.shape[:-2]), length, 2, half)
    y = empty(pairs)
    width = tile_size(half)
    require(width <= _BLOCK, f"a head's size may be {2 * _BLOCK} at most")
    _rope(tw.partition(y, (1, rows_within(_BLOCK, width), 2, width)), pairs, cos, sin)
    return y.reshape(x.shape)


@tw.kernel
def _embed(y: tw.Out, ids: tw.In, table: tw.In) -> None:
    y.store(table[ids[y.index[0]]].load(y.offset[1], y.shape[1]))


@operation
def embedding(ids: Array, table: Array) -> Array:
    """The rows of `table` that `ids` number. One that is out of range is a BoundsError."""
    arrays.require_integers("ids", ids)
    arrays.require_tensor(table)
    require(table.ndim == 2, f"`table` must be a matrix, not of shape {tuple(table.shape)}")
    y = empty(table, (math.prod(ids.shape), table.shape[1]))
    _embed(tw.partition(y, (1, min(tile_size(table.shape[1]), 2 * _BLOCK))), reshaped(ids, y.shape[0]), table)
    return y.reshape(*ids.shape, table.shape[1])


@tw.kernel
def _drop(y: tw.Out, x: tw.In, seed: int, threshold: int, scale: float) -> None:
    """Each draw of 32 bits serves two elements."""
    pairs = y.shape[0] // 2
    bits = tw.random.bits(seed, y.index[0] * pairs + tw.arange(pairs))[:, None]
    shifts = 16 * tw.arange(2, dtype=tw.uint32)
    chances = ((bits >> shifts) & 0xFFFF).reshape(y.shape)
    y.store(tw.where(chances >= tw.uint32(threshold), widened(x.load_like(y)) * scale, 0))


@operation
def dropout(x: Array, p: float, seed: int) -> Array:
    """Zeroes each element with chance `p`, in steps of 2**-16, and divides the rest by 1 - p.

    One seed always drops the same places, so the same call on a gradient is the backward pass.
    """
    arrays.require_floats(x=x)
    require(0 <= p <= 1, f"`p` must be from 0 to 1, not {p}")
    flat = reshaped(x, math.prod(x.shape))
    y = empty(flat)
    _drop(tw.partition(y, _BLOCK), flat, seed, round(p * 2**16), 1 / (1 - p) if p < 1 else 0.0)
    return y.reshape(x.shape)

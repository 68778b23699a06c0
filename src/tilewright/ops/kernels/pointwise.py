"""Operations that touch each element once."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, empty, require, require_shape, reshaped
from tilewright.ops.kernels.rows import widened
from tilewright.ops.kernels.sizes import rows_within, tile_size

_BLOCK = 2048


def _in_pieces(x: Array) -> Any:
    width = min(tile_size(x.shape[-1]), _BLOCK // 4)
    return tw.partition(as_rows(x), (rows_within(_BLOCK, width), width))


@tw.kernel
def _swiglu(y: tw.Out, gate: tw.In, up: tw.In) -> None:
    g = widened(gate.load_like(y))
    y.store(g / (1 + tw.exp(-g)) * up.load_like(y))


def check_swiglu(gate: Array, up: Array) -> None:
    arrays.require_floats(gate=gate, up=up)
    require_shape("up", up, gate.shape)
    require(gate.ndim, "this needs a tensor with at least one axis")


def swiglu(gate: Array, up: Array) -> Array:
    check_swiglu(gate, up)
    y = empty(gate)
    _swiglu(_in_pieces(y), as_rows(gate), as_rows(up))
    return y


def swiglu_slopes(grad: Any, gate: Any, up: Any) -> tuple[Any, Any]:
    """In a kernel, the gradients of the tiles `gate` and `up`."""
    g = widened(gate)
    sigmoid = 1 / (1 + tw.exp(-g))
    scaled = sigmoid * grad
    return scaled * up * (1 + g * (1 - sigmoid)), scaled * g


@tw.kernel
def _swiglu_backward(dgate: tw.Out, dup: tw.Out, grad: tw.In, gate: tw.In, up: tw.In) -> None:
    of_gate, of_up = swiglu_slopes(*(x.load_like(dgate) for x in (grad, gate, up)))
    dgate.store(of_gate)
    dup.store(of_up)


@tw.kernel
def _gate_backward(dgate: tw.Out, grad: tw.In, gate: tw.In, up: tw.In) -> None:
    dgate.store(swiglu_slopes(*(x.load_like(dgate) for x in (grad, gate, up)))[0])


def swiglu_gradients(grad: Array, gate: Array, up: Array, of_up: bool) -> tuple[Array, Array]:
    dgate, dup = empty(gate), empty(up) if of_up else None
    inputs = as_rows(grad), as_rows(gate), as_rows(up)
    if of_up:
        _swiglu_backward(_in_pieces(dgate), _in_pieces(dup), *inputs)
    else:
        _gate_backward(_in_pieces(dgate), *inputs)
    return dgate, dup


@tw.kernel
def _drop(y: tw.Out, x: tw.In, seed: int, threshold: int, scale: float) -> None:
    """Each draw of 32 bits serves two elements."""
    pairs = y.shape[0] // 2
    bits = tw.random.bits(seed, y.index[0] * pairs + tw.arange(pairs))[:, None]
    shifts = 16 * tw.arange(2, dtype=tw.uint32)
    chances = ((bits >> shifts) & 0xFFFF).reshape(y.shape)
    y.store(tw.where(chances >= tw.uint32(threshold), widened(x.load_like(y)) * scale, 0))


def check_dropout(x: Array, p: float, seed: int) -> None:
    arrays.require_floats(x=x)
    if not 0 <= p <= 1:
        raise ValueError(f"`p` must be from 0 to 1, not {p}")


def dropout(x: Array, p: float, seed: int) -> Array:
    check_dropout(x, p, seed)
    y, size = empty(x), math.prod(x.shape)
    _drop(
        tw.partition(y.reshape(size), _BLOCK), reshaped(x, size), seed, round(p * 2**16), 1 / (1 - p) if p < 1 else 0.0
    )
    return y

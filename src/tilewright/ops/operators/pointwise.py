"""`swiglu`, `rope`, `embedding` and `dropout`."""

from __future__ import annotations

from typing import Any

from tilewright.ops.arrays import Array
from tilewright.ops.batching import leading
from tilewright.ops.declaration import Autocast, Operator, declare, public
from tilewright.ops.kernels import embedding as embedding_kernels
from tilewright.ops.kernels import pointwise as kernels
from tilewright.ops.kernels import rope as rope_kernels
from tilewright.ops.operators.results import like, wide
from tilewright.ops.options import number


def _swiglu_backward(ctx: Any, grad: Array, gate: Array, up: Array) -> tuple[Array, ...]:
    if not ctx.needs_input_grad[0]:
        return None, _SWIGLU.call(gate, grad)
    return _SWIGLU_BACKWARD.call(grad, gate, up, ctx.needs_input_grad[1])


_SWIGLU = declare(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    kernels.swiglu,
    like,
    kernels.check_swiglu,
    backward=_swiglu_backward,
    linear_in=(1,),
    batch=leading(2),
    autocast=Autocast("widest", 2),
)
_SWIGLU_BACKWARD = declare(
    "swiglu_backward(Tensor grad, Tensor gate, Tensor up, bool of_up) -> (Tensor, Tensor)",
    kernels.swiglu_gradients,
    lambda grad, gate, up, of_up: (like(gate), like(up) if of_up else None),
    wanted_if=(None, "of_up"),
    is_gradient=True,
    batch=leading(3),
)


@public
def swiglu(gate: Array, up: Array) -> Array:
    """silu(gate) * up."""
    return _SWIGLU.call(gate, up)


def _keep_for_rope(ctx: Any, y: Array, x: Array, cos: Array, sin: Array, inverse: bool) -> tuple[Array, ...]:
    return x if ctx.needs_input_grad[1] or ctx.needs_input_grad[2] else None, cos, sin


def _rope_backward(ctx: Any, grad: Array, x: Array, cos: Array, sin: Array, inverse: bool) -> tuple[Array, ...]:
    dx = _ROPE.call(grad, cos, sin, not inverse) if ctx.needs_input_grad[0] else None
    if x is None:
        return (dx,)
    # Exchanging the two negates the gradient of `sin`, and leaves that of `cos`.
    return dx, *(_ROPE_BACKWARD.call(x, grad) if inverse else _ROPE_BACKWARD.call(grad, x))


_ROPE = declare(
    "rope(Tensor x, Tensor cos, Tensor sin, bool inverse) -> Tensor",
    rope_kernels.rope,
    like,
    rope_kernels.check_rope,
    keep=_keep_for_rope,
    backward=_rope_backward,
    linear_in=(0,),
    batch=leading(1),
)
_ROPE_BACKWARD = declare(
    "rope_backward(Tensor grad, Tensor x) -> (Tensor, Tensor)",
    rope_kernels.table_gradients,
    lambda grad, x: tuple(x.new_empty((x.shape[-2], x.shape[-1] // 2), dtype=wide(x)) for _ in range(2)),
    is_gradient=True,
)


@public
def rope(x: Array, cos: Array, sin: Array) -> Array:
    """Rotary positions for `x` of shape (..., length, size): element i pairs with i + size / 2.

    `cos` and `sin` have the shape (length, size / 2).
    """
    return _ROPE.call(x, cos, sin, False)


def _keep_for_embedding(ctx: Any, y: Array, ids: Array, table: Array) -> tuple[Array, ...]:
    ctx.rows = table.shape[0]
    return (ids,)


_EMBEDDING = declare(
    "embedding(Tensor ids, Tensor table) -> Tensor",
    embedding_kernels.embedding,
    lambda ids, table: table.new_empty((*ids.shape, table.shape[1])),
    embedding_kernels.check_embedding,
    keep=_keep_for_embedding,
    backward=lambda ctx, grad, ids: (None, _EMBEDDING_BACKWARD.call(grad, ids, ctx.rows)),
    linear_in=(1,),
    batch=leading(1),
)
_EMBEDDING_BACKWARD: Operator = declare(
    "embedding_backward(Tensor grad, Tensor ids, SymInt rows) -> Tensor",
    embedding_kernels.embedding_gradient,
    lambda grad, ids, rows: grad.new_empty((rows, grad.shape[-1])),
    keep=lambda ctx, dtable, grad, ids, rows: (ids,),
    backward=lambda ctx, grad, ids, rows: (_EMBEDDING.call(ids, grad),),
    linear_in=(0,),
)


@public
def embedding(ids: Array, table: Array) -> Array:
    """The rows of `table` that `ids` number. One that is out of range is a BoundsError."""
    return _EMBEDDING.call(ids, table)


_DROPOUT: Operator = declare(
    "dropout(Tensor x, float p, SymInt seed) -> Tensor",
    kernels.dropout,
    like,
    kernels.check_dropout,
    keep=lambda *unused: (),
    backward=lambda ctx, grad, p, seed: (_DROPOUT.call(grad, p, seed),),
    linear_in=(0,),
)


@public
def dropout(x: Array, p: float, seed: int) -> Array:
    """Zeroes each element with chance `p`, in steps of 2**-16, and divides the rest by 1 - p.

    One seed always drops the same places, so the same call on a gradient is the backward pass.
    """
    return _DROPOUT.call(x, number("p", p), seed)

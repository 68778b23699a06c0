"""`matmul` and `grouped_matmul`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from tilewright.ops.arrays import Array, is_transposed
from tilewright.ops.declaration import Autocast, Operator, declare, public
from tilewright.ops.kernels import grouped_matmul as grouped_kernels
from tilewright.ops.kernels import matmul as kernels
from tilewright.ops.options import number_or_item


def _batches(a: Array, b: Array) -> list[tuple[int, int]]:
    """The lengths that the two have along each axis of the batch."""
    return list(zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1))[::-1]


def _check(a: Array, b: Array, split_k: int | None) -> None:
    kernels.check_matmul(a, b, split_k)
    if any(left != 1 and right != 1 and left != right for left, right in _batches(a, b)):
        raise ValueError(f"the batches of shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be broadcast")


def _allocate(a: Array, b: Array, split_k: int | None) -> Array:
    batch = (right if left == 1 else left for left, right in _batches(a, b))
    dtype = getattr(sys.modules["torch"], kernels.result_type(a, b).name)
    return a.new_empty((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())), dtype=dtype)


def _batch(operator: Operator, size: int, is_batched: Sequence[bool], a: Array, b: Array, split_k: int | None) -> Array:
    """Make matrices of vectors, and put the samples before every other axis of the batch."""
    is_row, is_column = a.ndim - is_batched[0] == 1, b.ndim - is_batched[1] == 1
    if is_batched[0] and not is_batched[1] and b.ndim <= 2:
        return operator.call(a, b, split_k)
    operands = a.unsqueeze(-2) if is_row else a, b.unsqueeze(-1) if is_column else b
    left, right = (x if has else x[None] for x, has in zip(operands, is_batched, strict=False))
    rank = max(left.ndim, right.ndim)
    c = operator.call(*(x[:, *[None] * (rank - x.ndim)] for x in (left, right)), split_k)
    c = c.squeeze(-2) if is_row else c
    return c.squeeze(-1) if is_column else c


def _keep_operands(ctx: Any, c: Array, a: Array, b: Array, *unused: Any) -> tuple[Array, ...]:
    """Each gradient needs the other operand, and is laid out as its own is, which spares PyTorch a copy."""
    needs = ctx.needs_input_grad
    ctx.layouts = a.shape, a.stride(), b.shape, b.stride()
    return a if needs[1] else None, b if needs[0] else None


def _keep_for_matmul(ctx: Any, c: Array, a: Array, b: Array, split_k: int | None) -> tuple[Array, ...]:
    if c.is_complex():
        ctx.are_complex = a.is_complex(), b.is_complex()
    return _keep_operands(ctx, c, a, b)


def _summed_product(left: Array, right: Array, shape: Sequence[int], transposed: bool) -> Array:
    """`left @ right`, summed over the axes of the batch along which a tensor of `shape` was broadcast.

    Those axes join the one that the product sums, so that there is no large intermediate, and only one rounding.
    """
    if transposed:
        return _summed_product(right.mT, left.mT, (*shape[:-2], shape[-1], shape[-2]), False).mT
    rank = max(left.ndim, right.ndim)
    if rank == 2:
        return _MATMUL.call(left, right, None)
    own = (1,) * (rank - len(shape)) + tuple(shape)
    summed = [axis for axis in range(rank - 2) if own[axis] == 1]
    if summed:
        left, right = (x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in (left, right))
        kept = [axis for axis in range(rank - 2) if axis not in summed]
        depth = math.prod([left.shape[axis] for axis in summed]) * left.shape[-1]
        left, right = (
            x.permute(*kept, *summed, -2, -1).reshape(*[x.shape[axis] for axis in kept], depth, x.shape[-1])
            for x in (left.mT, right)
        )
        return _MATMUL.call(left.mT, right, None).view(shape)
    return _MATMUL.call(left, right, None)


def _backward(ctx: Any, grad: Array, a: Array, b: Array, split_k: int | None) -> tuple[Array, ...]:
    """Autograd casts each gradient to its input's type, but would not drop an imaginary part."""
    if not grad.is_complex():
        return _gradients(ctx, grad, a, b)
    gradients = _gradients(ctx, grad, *(x if x is None else x.conj_physical() for x in (a, b)))
    return tuple(x if x is None or keeps else x.real for x, keeps in zip(gradients, ctx.are_complex, strict=False))


def _gradients(ctx: Any, grad: Array, a: Array, b: Array) -> tuple[Array, ...]:
    a_shape, a_strides, b_shape, b_strides = ctx.layouts
    a_transposed, b_transposed = is_transposed(a_strides), is_transposed(b_strides)
    if len(a_shape) == len(b_shape) == 2 and not a_transposed:  # the usual cases, with the fewest views
        da = None if b is None else _MATMUL.call(grad, b.mT, None)
        if a is None:
            return (da,)
        return da, _MATMUL.call(grad.mT, a, None).mT if b_transposed else _MATMUL.call(a.mT, grad, None)
    is_row, is_column = len(a_shape) == 1, len(b_shape) == 1
    if is_column:
        grad, b_shape = grad.unsqueeze(-1), (*b_shape, 1)
    if is_row:
        grad, a_shape = grad.unsqueeze(-2), (1, *a_shape)
    da = db = None
    if b is not None:
        da = _summed_product(grad, b[None] if is_column else b.mT, a_shape, a_transposed)
        da = da.squeeze(0) if is_row else da
    if a is not None:
        db = _summed_product(a[:, None] if is_row else a.mT, grad, b_shape, b_transposed)
        db = db.squeeze(1) if is_column else db
    return da, db


_MATMUL = declare(
    "matmul(Tensor a, Tensor b, int? split_k) -> Tensor",
    kernels.matmul,
    _allocate,
    _check,
    keep=_keep_for_matmul,
    backward=_backward,
    linear_in=(0, 1),
    batch=_batch,
    autocast=Autocast("narrow", 2),
    takes_host_data=True,
)


@public
def matmul(a: Array, b: Array, *, split_k: int | None = None) -> Array:
    """`a @ b`, of any types that `@` takes. `split_k` blocks share each sum of the last wave."""
    return _MATMUL.call(a, b, None if split_k is None else number_or_item("split_k", split_k, int))


def _grouped_backward(ctx: Any, grad: Array, a: Array, b: Array, offsets: Array) -> tuple[Array, ...]:
    da = None if b is None else _GROUPED.call(grad, b.mT, offsets)
    if a is None:
        return (da,)
    if is_transposed(ctx.layouts[3]):
        return da, _GROUPED_BACKWARD.call(grad, a, offsets).mT
    return da, _GROUPED_BACKWARD.call(a, grad, offsets)


_GROUPED = declare(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    grouped_kernels.grouped_matmul,
    lambda a, b, offsets: a.new_empty((a.shape[0], b.shape[2])),
    grouped_kernels.check_grouped_matmul,
    keep=lambda ctx, c, a, b, offsets: (*_keep_operands(ctx, c, a, b), offsets),
    backward=_grouped_backward,
    linear_in=(0, 1),
    autocast=Autocast("narrow", 2),
)
_GROUPED_BACKWARD = declare(
    "grouped_matmul_backward(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    grouped_kernels.grouped_outer,
    lambda a, b, offsets: a.new_empty((offsets.shape[0] - 1, a.shape[1], b.shape[1])),
    is_gradient=True,
)


@public
def grouped_matmul(a: Array, b: Array, offsets: Array) -> Array:
    """Rows `offsets[g]` to `offsets[g + 1]` of `a`, times the matrix `b[g]`. The offsets run from 0 to all the rows."""
    return _GROUPED.call(a, b, offsets)

"""`softmax`."""

from __future__ import annotations

from tilewright.ops.arrays import Array, require_floats, require_shape, swapped
from tilewright.ops.batching import leading
from tilewright.ops.declaration import Autocast, Operator, declare, public
from tilewright.ops.kernels import softmax as softmax_kernels
from tilewright.ops.kernels.copy import copy
from tilewright.ops.operators.results import along


def _softmax(x: Array, axis: int) -> Array:
    if axis == -1:
        return softmax_kernels.softmax_forward(x)
    return swapped(softmax_kernels.softmax_forward(swapped(x, axis)), axis)


def _check_softmax(x: Array, axis: int) -> None:
    require_floats(x=swapped(x, axis))


def _check_softmax_backward(grad: Array, y: Array, axis: int) -> None:
    require_floats(grad=grad, y=y)
    require_shape("grad", grad, y.shape)
    swapped(y, axis)


def _contiguous_axis(rows: Array) -> int:
    """The last axis, unless the rows lie across memory."""
    across = (axis for axis in range(rows.ndim - 1) if rows.stride(axis) == 1 and rows.shape[axis] != 1)
    return -1 if rows.stride(-1) == 1 else next(across, -1)


def _allocate_rows(x: Array, axis: int) -> Array:
    rows = x.transpose(axis, -1)
    return along(rows, _contiguous_axis(rows)).transpose(axis, -1)


def _as_allocated(result: Array, x: Array, axis: int) -> Array:
    """The kernels give up the contiguous axis of `x` if it is short, which a tracer cannot know without a guard."""
    if axis == -1 and x.stride(-1) == 1:
        return result
    rows = x.transpose(axis, -1)
    if result.transpose(axis, -1).transpose(_contiguous_axis(rows), -1).is_contiguous():
        return result
    return copy(_allocate_rows(x, axis), result)


_SOFTMAX = declare(
    "softmax(Tensor x, int axis=-1) -> Tensor",
    _softmax,
    _allocate_rows,
    _check_softmax,
    run_as_allocated=lambda x, axis: _as_allocated(_softmax(x, axis), x, axis),
    keep=lambda ctx, y, x, axis: (y,),
    backward=lambda ctx, grad, y, axis: (_SOFTMAX_BACKWARD.call(grad, y, axis),),
    batch=leading(1),
    autocast=Autocast("float32", 1, like="softmax.int"),
)
_SOFTMAX_BACKWARD: Operator = declare(
    "softmax_backward(Tensor grad, Tensor y, int axis=-1) -> Tensor",
    softmax_kernels.softmax_backward,
    lambda grad, y, axis: _allocate_rows(y, axis),
    _check_softmax_backward,
    run_as_allocated=lambda grad, y, axis: _as_allocated(softmax_kernels.softmax_backward(grad, y, axis), y, axis),
    is_gradient=True,
    batch=leading(2),
    autocast=Autocast("widest", 2),
)


@public
def softmax(x: Array, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along `axis`."""
    return _SOFTMAX.call(x, axis)


@public
def softmax_backward(grad: Array, y: Array, axis: int = -1) -> Array:
    """The gradient of softmax's input, from that of its result `y`."""
    return _SOFTMAX_BACKWARD.call(grad, y, axis)

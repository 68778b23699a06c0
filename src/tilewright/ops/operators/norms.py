"""`layer_norm` and `rms_norm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ops.arrays import Array, require, require_floats, require_shape
from tilewright.ops.batching import leading
from tilewright.ops.declaration import Autocast, Operator, declare, public
from tilewright.ops.kernels.norms import norm_forward, norm_gradients
from tilewright.ops.operators.results import like


def _check(x: Array, weight: Array, bias: Array, *unused: Any) -> None:
    require_floats(x=x)
    require(x.ndim, "this needs a tensor with at least one axis")
    require_shape("weight", weight, x.shape[-1:])
    require_shape("bias", bias, x.shape[-1:])


def _check_gradients(grad: Array, x: Array, weight: Array, *unused: Any) -> None:
    require_floats(grad=grad, x=x)
    require_shape("grad", grad, x.shape)
    _check(x, weight, None)


def _allocate_gradients(
    grad: Array, x: Array, weight: Array, eps: float, centre: bool, of_weight: bool, of_bias: bool
) -> tuple[Array, ...]:
    typed, width = x if weight is None else weight, x.shape[-1]
    dweight = typed.new_empty((width,)) if of_weight else None
    return like(x), dweight, typed.new_empty((width if centre else 0,)) if of_bias else None


def _batch_gradients(operator: Operator, size: int, is_batched: Sequence[bool], *args: Any) -> Any:
    """The gradients of the weight and the bias would be summed over the batch."""
    of_weight, of_bias = args[-2:]
    return None if of_weight or of_bias else leading(2)(operator, size, is_batched, *args)


def _backward(ctx: Any, grad: Array, x: Array, weight: Array, eps: float, centre: bool = False) -> tuple[Array, ...]:
    """This serves `rms_norm` too, whose third argument is `eps`, which needs no gradient."""
    needs = ctx.needs_input_grad
    return _GRADIENTS.call(grad, x, weight, eps, centre, needs[1], needs[2])


_NORMALISE = declare(
    "normalise(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centre) -> Tensor",
    norm_forward,
    like,
    _check,
    keep=lambda ctx, y, x, weight, *unused: (x, weight),
    backward=_backward,
    batch=leading(1),
    autocast=Autocast("float32", 3, like="layer_norm"),
)
_RMS_NORM = declare(  # apart from `normalise`, since autocast may treat them differently
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    lambda x, weight, eps: norm_forward(x, weight, None, eps, False),
    like,
    lambda x, weight, eps: _check(x, weight, None),
    backward=_backward,
    batch=leading(1),
    autocast=Autocast("float32", 2, like="rms_norm"),
)
_GRADIENTS = declare(
    "normalise_backward(Tensor grad, Tensor x, Tensor? weight, float eps, bool centre, bool of_weight=True, "
    "bool of_bias=True) -> (Tensor, Tensor, Tensor)",
    norm_gradients,
    _allocate_gradients,
    _check_gradients,
    wanted_if=(None, "of_weight", "of_bias"),
    is_gradient=True,
    batch=_batch_gradients,
    autocast=Autocast("widest", 2),
)


@public
def layer_norm(x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""
    return _NORMALISE.call(x, weight, bias, eps, True)


@public
def rms_norm(x: Array, weight: Array = None, eps: float = 1e-6) -> Array:
    """x / sqrt(mean(x ** 2) + eps) * weight, along the last axis."""
    return _RMS_NORM.call(x, weight, eps)


@public
def layer_norm_backward(grad: Array, x: Array, weight: Array = None, eps: float = 1e-5) -> tuple[Array, Array, Array]:
    """The gradients of `x`, the weight and the bias."""
    return _GRADIENTS.call(grad, x, weight, eps, True, True, True)


@public
def rms_norm_backward(grad: Array, x: Array, weight: Array = None, eps: float = 1e-6) -> tuple[Array, Array]:
    """The gradients of `x` and the weight."""
    return _GRADIENTS.call(grad, x, weight, eps, False, True, False)[:2]

"""`moe`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ops.arrays import Array, is_transposed
from tilewright.ops.batching import with_batch
from tilewright.ops.declaration import Autocast, Operator, declare, public
from tilewright.ops.kernels import moe as kernels
from tilewright.ops.kernels.moe_backward import moe_gradients
from tilewright.ops.operators.results import along, like

_TENSORS = "Tensor x, Tensor gate, Tensor up, Tensor down, Tensor experts, Tensor weights"
_FLAGS = ("of_x", "of_gate", "of_up", "of_down")


def _batch(operator: Operator, size: int, is_batched: Sequence[bool], *args: Array) -> Array:
    """Samples that share the matrices are only more tokens."""
    if any(is_batched[1:4]):
        return None
    x, experts, weights = (with_batch(args[i], size, is_batched[i]) for i in (0, 4, 5))
    return operator.call(x, *args[1:4], experts, weights)


def _backward(ctx: Any, grad: Array, *inputs: Array) -> tuple[Array, ...]:
    dweights, *others = _MOE_BACKWARD.call(grad, *inputs, *ctx.needs_input_grad[:4])
    return *others, None, dweights if ctx.needs_input_grad[5] else None


def _allocate_gradients(
    grad: Array, x: Array, gate: Array, up: Array, down: Array, experts: Array, weights: Array, *wanted: bool
) -> tuple[Array, ...]:
    matrices = (along(each, -2 if is_transposed(each.stride()) else -1) for each in (gate, up, down))
    return like(weights), *(y if is_wanted else None for y, is_wanted in zip((like(x), *matrices), wanted, strict=True))


_MOE = declare(
    f"moe({_TENSORS}) -> Tensor",
    kernels.moe,
    like,
    kernels.check_moe,
    backward=_backward,
    batch=_batch,
    autocast=Autocast("narrow", 4),
)
_MOE_BACKWARD = declare(
    f"moe_backward(Tensor grad, {_TENSORS}, bool {', bool '.join(_FLAGS)}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    moe_gradients,
    _allocate_gradients,
    wanted_if=(None, *_FLAGS),
    is_gradient=True,
)


@public
def moe(x: Array, gate: Array, up: Array, down: Array, experts: Array, weights: Array) -> Array:
    """For each token, the sum over its `experts` e of weight * (silu(x @ gate[e]) * (x @ up[e])) @ down[e].

    `x` is (..., width), and `experts` and `weights` are (..., chosen). `gate` and `up` are (experts, width, inner), and
    `down` is (experts, inner, width).
    """
    return _MOE.call(x, gate, up, down, experts, weights)

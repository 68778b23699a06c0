"""`cross_entropy`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright.ops.arrays import Array
from tilewright.ops.declaration import Operator, declare, public
from tilewright.ops.kernels import cross_entropy as kernels
from tilewright.ops.kernels.cross_entropy import Criterion
from tilewright.ops.operators.results import like, wide
from tilewright.ops.options import number, number_or_item

CRITERION = "Tensor? weight, str reduction, SymInt ignored, float smoothing"


def _with_criterion(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gather an operator's last arguments into a `Criterion`."""
    count = len(Criterion._fields)
    return lambda *args: function(*args[:-count], Criterion(*args[-count:]))


def _allocate(logits: Array, targets: Array, criterion: Criterion) -> tuple[Array, ...]:
    shapes = criterion.shape_of_loss(targets), (math.prod(targets.shape), criterion.summary_length), ()
    return tuple(logits.new_empty(shape, dtype=wide(logits)) for shape in shapes)


def numbers_of_loss(ignore_index: Any, label_smoothing: Any) -> tuple[int, float]:
    return number("ignore_index", ignore_index, int), number_or_item("label_smoothing", label_smoothing)


def refuse_gradient_of_weight(is_needed: bool) -> None:
    if is_needed:
        raise TypeError("the `weight` of a loss has no gradient; detach it")


def _backward(ctx: Any, grad: Array, *args: Any) -> tuple[Array, ...]:
    refuse_gradient_of_weight(ctx.needs_input_grad[2])
    return (_BACKWARD.call(grad, *args),)


# Autocast has nothing to do: the loss of narrow logits is already computed and returned in float32.
_LOSS: Operator = declare(
    f"class_loss(Tensor logits, Tensor targets, {CRITERION}) -> (Tensor, Tensor, Tensor)",
    _with_criterion(kernels.cross_entropy_forward),
    _with_criterion(_allocate),
    _with_criterion(kernels.check_cross_entropy),
    keep=lambda ctx, result, logits, targets, weight, *unused: (logits, targets, *result[1:], weight),
    backward=_backward,
    public_name="cross_entropy",
    supersedes=(
        "cross_entropy(Tensor logits, Tensor targets, str reduction, SymInt ignored) -> (Tensor, Tensor, Tensor)",
        lambda logits, targets, reduction, ignored: _LOSS.call(logits, targets, None, reduction, ignored, 0.0),
    ),
)
_BACKWARD: Operator = declare(
    f"class_loss_backward(Tensor grad, Tensor logits, Tensor targets, Tensor summary, Tensor share, {CRITERION}) "
    "-> Tensor",
    _with_criterion(kernels.cross_entropy_gradient),
    lambda grad, logits, *unused: like(logits),
    is_gradient=True,
    public_name="cross_entropy_backward",
    supersedes=(
        "cross_entropy_backward(Tensor grad, Tensor logits, Tensor targets, Tensor summary, Tensor weight, "
        "SymInt ignored) -> Tensor",
        lambda *args: _BACKWARD.call(*args[:5], None, "none", args[5], 0.0),  # the share stands for the reduction
    ),
)
_BACKWARD_FROM_INPUTS: Operator = declare(
    f"class_loss_backward_from_inputs(Tensor grad, Tensor logits, Tensor targets, {CRITERION}) -> Tensor",
    _with_criterion(kernels.cross_entropy_backward),
    lambda grad, logits, *unused: like(logits),
    _with_criterion(kernels.check_cross_entropy_backward),
    is_gradient=True,
    public_name="cross_entropy_backward",
    supersedes=(
        "cross_entropy_backward_from_inputs(Tensor grad, Tensor logits, Tensor targets, str reduction, SymInt ignored) "
        "-> Tensor",
        lambda *args: _BACKWARD_FROM_INPUTS.call(*args[:3], None, *args[3:], 0.0),
    ),
)


@public
def cross_entropy(
    logits: Array,
    targets: Array,
    *,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    """-log(softmax(logits)[target]), in float32 at least. Classes lie along the last axis.

    The options are PyTorch's: `weight` has an entry for each class, and the mean divides by the targets' weights.
    """
    return _LOSS.call(logits, targets, weight, reduction, *numbers_of_loss(ignore_index, label_smoothing))[0]


@public
def cross_entropy_backward(
    grad: Array,
    logits: Array,
    targets: Array,
    *,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    """The gradient of the logits, from that of the loss."""
    numbers = numbers_of_loss(ignore_index, label_smoothing)
    return _BACKWARD_FROM_INPUTS.call(grad, logits, targets, weight, reduction, *numbers)

"""`linear_cross_entropy`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of, empty
from tilewright.ops.declaration import Autocast, declare, public
from tilewright.ops.kernels import linear_cross_entropy as kernels
from tilewright.ops.kernels.cross_entropy import Criterion
from tilewright.ops.operators.cross_entropy import CRITERION, numbers_of_loss, refuse_gradient_of_weight
from tilewright.ops.operators.results import like, wide


def _made_ahead(x: Array, reduction: str, *expected: bool) -> list[bool]:
    """Which of the expected gradients the forward pass makes, for the backward pass only to scale.

    That spares making the logits again. It needs a loss of one number, and a type in which nothing underflows for lack
    of the loss's scale.
    """
    return [each and reduction != "none" and dtype_of(x) is not tw.float16 for each in expected]


def _or_empty(results: Sequence[Array], x: Array) -> tuple[Array, ...]:
    return tuple(empty(x, (0,)) if each is None else each for each in results)


def _forward(x: Array, head: Array, targets: Array, *options: Any) -> tuple[Array, ...]:
    criterion = Criterion(*options[:-2])
    wanted = _made_ahead(x, criterion.reduction, *options[-2:])
    return _or_empty(kernels.loss_and_gradients(None, x, head, targets, criterion, *wanted), x)


def _allocate_gradients(x: Array, head: Array, *wanted: bool) -> tuple[Array, ...]:
    return tuple(like(each) if is_wanted else x.new_empty(0) for each, is_wanted in zip((x, head), wanted, strict=True))


def _allocate(x: Array, head: Array, targets: Array, *options: Any) -> tuple[Array, ...]:
    criterion = Criterion(*options[:-2])
    loss = x.new_empty(criterion.shape_of_loss(targets), dtype=wide(x))
    return loss, *_allocate_gradients(x, head, *_made_ahead(x, criterion.reduction, *options[-2:]))


def _keep(ctx: Any, result: Any, x: Array, head: Array, targets: Array, *options: Any) -> tuple[Array, ...]:
    criterion = Criterion(*options[:-2])
    are_made = _made_ahead(x, criterion.reduction, *options[-2:])
    ahead = (each if is_made else None for each, is_made in zip(result[1:], are_made, strict=True))
    return x, head, targets, *ahead, criterion.weight


def _suffice(ahead: Sequence[Array], wanted: Sequence[bool]) -> bool:
    """The call may not have foreseen a gradient, as under `vmap`, or in a program that was exported without any."""
    return all(x is not None or not is_wanted for x, is_wanted in zip(ahead, wanted, strict=True))


def _is_last_use(*tensors: Array) -> bool:
    """Whether this is an ordinary backward pass that frees what was saved, and that nothing records."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack():
        return False
    are_plain = all(x is None or (type(x) is torch.Tensor and torch._C._has_storage(x)) for x in tensors)
    return are_plain and not torch._C._autograd._get_current_graph_task_keep_graph()


def _backward(
    ctx: Any, grad: Array, x: Array, head: Array, targets: Array, dx: Array, dhead: Array, *options: Any
) -> tuple[Array, ...]:
    refuse_gradient_of_weight(ctx.needs_input_grad[3])
    ahead, needed = (dx, dhead), ctx.needs_input_grad[:2]
    if _suffice(ahead, needed) and _is_last_use(grad, *ahead):  # a copy of the head's would set the peak of memory
        gradients = [each if each is None else kernels.scaled(each, grad, in_place=True) for each in ahead]
    else:
        gradients = _BACKWARD.call(grad, x, head, targets, *ahead, *options[:-2], *needed)
    return tuple(each if is_needed else None for each, is_needed in zip(gradients, needed, strict=True))


def _gradients(
    grad: Array, x: Array, head: Array, targets: Array, dx: Array, dhead: Array, *options: Any
) -> tuple[Array, ...]:
    ahead, criterion, wanted = (dx, dhead), Criterion(*options[:-2]), options[-2:]
    if not _suffice(ahead, wanted):
        return _or_empty(kernels.loss_and_gradients(grad, x, head, targets, criterion, *wanted)[1:], x)
    pairs = zip(ahead, wanted, strict=True)
    return _or_empty([kernels.scaled(each, grad) if is_wanted else None for each, is_wanted in pairs], x)


_LOSS = declare(
    f"linear_cross_entropy(Tensor x, Tensor head, Tensor targets, {CRITERION}, bool of_x, bool of_head) "
    "-> (Tensor, Tensor, Tensor)",
    _forward,
    _allocate,
    lambda x, head, targets, *options: kernels.check_linear_cross_entropy(x, head, targets, Criterion(*options[:-2])),
    keep=_keep,
    backward=_backward,
    autocast=Autocast("narrow", 2),
)
_BACKWARD = declare(
    "linear_cross_entropy_backward(Tensor grad, Tensor x, Tensor head, Tensor targets, Tensor? dx, Tensor? dhead, "
    f"{CRITERION}, bool of_x, bool of_head) -> (Tensor, Tensor)",
    _gradients,
    lambda grad, x, head, *others: _allocate_gradients(x, head, *others[-2:]),
    is_gradient=True,
)


def _expects_gradient(x: Array) -> bool:
    return getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()


@public
def linear_cross_entropy(
    x: Array,
    head: Array,
    targets: Array,
    *,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    """`cross_entropy(x @ head.T, targets, ...)`, holding the logits of only some tokens at a time."""
    expected = _expects_gradient(x), _expects_gradient(head)
    numbers = numbers_of_loss(ignore_index, label_smoothing)
    return _LOSS.call(x, head, targets, weight, reduction, *numbers, *expected)[0]

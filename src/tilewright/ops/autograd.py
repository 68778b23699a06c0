"""The operations that have a backward pass, as PyTorch operators. Importing this imports PyTorch."""

from typing import Any

from torch import Tensor

from tilewright.ops.kernels.attention import attention_forward, attention_gradients
from tilewright.ops.kernels.cross_entropy import cross_entropy_forward, cross_entropy_gradient
from tilewright.ops.kernels.norms import norm_forward, norm_gradients
from tilewright.ops.kernels.softmax import softmax_backward, softmax_forward
from tilewright.torch import custom_op


def _untracked(*values: Any) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) else x for x in values]


def _save(ctx: Any, *values: Any) -> None:
    """Save tensors and constants alike. A saved result cannot be changed in place, so save only what is needed."""
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values))
    ctx.others = [None if isinstance(x, Tensor) else x for x in values]


def _saved(ctx: Any) -> list[Any]:
    return [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


@custom_op("tilewright::softmax_backward")
def _softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    return softmax_backward(*_untracked(grad, y))


def _keep_result(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)


@custom_op(
    "tilewright::softmax",
    backward=lambda ctx, grad: _softmax_backward(grad, *ctx.saved_tensors),
    setup_context=_keep_result,
)
def softmax(x: Tensor) -> Tensor:
    return softmax_forward(x)


@custom_op("tilewright::cross_entropy_backward")
def _loss_gradient(
    grad: Tensor, logits: Tensor, targets: Tensor, summary: Tensor, weight: Tensor, ignored: int
) -> Tensor:
    return cross_entropy_gradient(grad, logits, targets, summary, weight, ignored)


def _loss_backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Any, ...]:
    logits, targets, _, ignored, summary, weight = _saved(ctx)
    return _loss_gradient(grad, logits, targets, summary, weight, ignored), None, None, None


@custom_op(
    "tilewright::cross_entropy",
    backward=_loss_backward,
    setup_context=lambda ctx, inputs, output: _save(ctx, *inputs, *output[1:]),
)
def cross_entropy(logits: Tensor, targets: Tensor, reduction: str, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    return cross_entropy_forward(logits, targets, reduction, ignored)


@custom_op("tilewright::normalise_backward")
def _norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, centre: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return norm_gradients(grad, x, weight, eps, centre)


def _norm_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, weight, bias, eps, centre = _saved(ctx)
    dx, dweight, dbias = _norm_gradients(grad, x, weight, eps, centre)
    return dx, None if weight is None else dweight, None if bias is None else dbias, None, None


@custom_op(
    "tilewright::normalise",
    backward=_norm_backward,
    setup_context=lambda ctx, inputs, output: _save(ctx, *inputs),
)
def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
    return norm_forward(x, weight, bias, eps, centre)


@custom_op("tilewright::attention_backward")
def _attention_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, summary: Tensor, offsets: Tensor | None, causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return attention_gradients(grad, q, k, v, o, summary, offsets, causal, scale)


def _attention_backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Any, ...]:
    q, k, v, offsets, causal, scale, o, summary = _saved(ctx)
    return *_attention_gradients(grad, q, k, v, o, summary, offsets, causal, scale), None, None, None


@custom_op(
    "tilewright::attention",
    backward=_attention_backward,
    setup_context=lambda ctx, inputs, output: _save(ctx, *inputs, *output),
)
def attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    return attention_forward(q, k, v, offsets, causal, scale)

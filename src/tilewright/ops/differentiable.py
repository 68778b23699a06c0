"""The operations that have a backward pass. Each goes through its PyTorch operator when PyTorch must see it."""

from __future__ import annotations

import sys
from types import ModuleType

from tilewright.ops.arrays import Array, is_pytorch, swapped
from tilewright.ops.decorator import operation
from tilewright.ops.kernels.attention import attention_forward
from tilewright.ops.kernels.cross_entropy import cross_entropy_forward
from tilewright.ops.kernels.norms import norm_forward
from tilewright.ops.kernels.softmax import softmax_forward


def _wants_autograd(*arrays: Array) -> bool:
    given = [x for x in arrays if is_pytorch(x)]
    if not given:
        return False
    torch = sys.modules["torch"]
    return torch.compiler.is_compiling() or (torch.is_grad_enabled() and any(x.requires_grad for x in given))


def _operators() -> ModuleType:
    from tilewright.ops import autograd  # only now, since it imports PyTorch

    return autograd


@operation(differentiable=True)
def attention(
    q: Array, k: Array, v: Array, *, causal: bool = False, scale: float | None = None, offsets: Array = None
) -> Array:
    """softmax(q @ k.T * scale) @ v, with `scale` by default 1 / sqrt(size). With `causal`, query i sees keys 0 to i.

    Several heads of `q` may share one of `k` and `v`. With `offsets`, which run from 0 to the number of tokens, the
    sequences are packed end to end.
    """
    forward = _operators().attention if _wants_autograd(q, k, v) else attention_forward
    return forward(q, k, v, offsets, bool(causal), scale)[0]


@operation(differentiable=True)
def softmax(x: Array, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along `axis`."""
    forward = _operators().softmax if _wants_autograd(x) else softmax_forward
    return swapped(forward(swapped(x, axis)), axis)


@operation(differentiable=True)
def cross_entropy(logits: Array, targets: Array, *, reduction: str = "mean", ignore_index: int = -100) -> Array:
    """-log(softmax(logits)[target]), in float32 at least. Classes lie along the last axis."""
    forward = _operators().cross_entropy if _wants_autograd(logits) else cross_entropy_forward
    return forward(logits, targets, reduction, ignore_index)[0]


@operation(differentiable=True)
def layer_norm(x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""
    forward = _operators().normalise if _wants_autograd(x, weight, bias) else norm_forward
    return forward(x, weight, bias, eps, centre=True)


@operation(differentiable=True)
def rms_norm(x: Array, weight: Array = None, eps: float = 1e-6) -> Array:
    """x / sqrt(mean(x ** 2) + eps) * weight, along the last axis."""
    forward = _operators().normalise if _wants_autograd(x, weight) else norm_forward
    return forward(x, weight, None, eps, centre=False)

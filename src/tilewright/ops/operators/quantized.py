"""`quantized_matmul`."""

from __future__ import annotations

from typing import Any

from tilewright.ops.arrays import Array
from tilewright.ops.batching import leading
from tilewright.ops.declaration import Autocast, declare, public
from tilewright.ops.kernels import quantized_matmul as kernels

_WEIGHTS = "Tensor qweight, Tensor scales, Tensor qzeros, Tensor? g_idx, int bits, int? group_size, str format"


def _keep_weights(ctx: Any, y: Array, x: Array, *weights: Any) -> tuple[Array, ...]:
    return weights[:4]


def _backward(ctx: Any, grad: Array, *weights: Any) -> tuple[Array, ...]:
    if ctx.needs_input_grad[2]:
        raise TypeError("ops.quantized_matmul has a gradient for `x` alone; detach `scales`")
    return (_TRANSPOSED.call(grad, *weights[:7]),)


def _allocate_gradient(
    grad: Array, qweight: Array, scales: Array, qzeros: Array, g_idx: Array, bits: int, *unused: Any
) -> Array:
    return grad.new_empty((*grad.shape[:-1], qweight.shape[0] * (32 // bits)))


_QUANTIZED_MATMUL = declare(
    f"quantized_matmul(Tensor x, {_WEIGHTS}) -> Tensor",
    kernels.quantized_matmul,
    lambda x, qweight, *unused: x.new_empty((*x.shape[:-1], qweight.shape[1])),
    kernels.check_quantized_matmul,
    keep=_keep_weights,
    backward=_backward,
    linear_in=(0,),
    batch=leading(1),
    autocast=Autocast("narrow", 1),
)
_TRANSPOSED = declare(
    f"quantized_matmul_backward(Tensor grad, {_WEIGHTS}) -> Tensor",
    kernels.quantized_matmul_backward,
    _allocate_gradient,
    keep=_keep_weights,
    backward=lambda ctx, grad, *weights: (_QUANTIZED_MATMUL.call(grad, *weights[:7]),),
    linear_in=(0,),
    batch=leading(1),
)


@public
def quantized_matmul(
    x: Array,
    qweight: Array,
    scales: Array,
    qzeros: Array,
    *,
    bits: int = 4,
    g_idx: Array | None = None,
    group_size: int | None = None,
    format: str = "gptq",
) -> Array:
    """`x @ ((codes - zero points) * scales)`, from the tensors of a GPTQ checkpoint.

    The `format` is the checkpoint's: "gptq" stores each zero point less one, and "gptq_v2" as it is. `g_idx` gives each
    row's group, for `desc_act`. Without it, groups are runs of rows, whose `group_size` follows from the shapes.
    """
    return _QUANTIZED_MATMUL.call(x, qweight, scales, qzeros, g_idx, bits, group_size, format)

"""`attention` and `paged_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ops.arrays import Array, require_floats, require_shape
from tilewright.ops.batching import each_result, with_batch
from tilewright.ops.declaration import Autocast, Operator, declare, public
from tilewright.ops.kernels import attention as kernels
from tilewright.ops.kernels import paged_attention as paged_kernels
from tilewright.ops.operators.results import like, wide

_PYTORCHS = "scaled_dot_product_attention"


def _fold_into_batch(operator: Operator, size: int, is_batched: Sequence[bool], *args: Any) -> Any:
    """Make one batch of all the samples' batches. A `summary` has two tensors in one, so its batch is second."""
    at = operator.parameters.index("offsets")
    if args[at] is not None:
        return None
    tensors = [with_batch(x, size, has) for x, has in zip(args[:at], is_batched, strict=False)]
    folded = (
        x.transpose(0, 1).flatten(1, 2) if name == "summary" else x.flatten(0, 1)
        for name, x in zip(operator.parameters, tensors, strict=False)
    )
    results, sizes = operator.call(*folded, *args[at:]), tensors[0].shape[:2]
    if operator is _ATTENTION:
        return results[0].unflatten(0, sizes), results[1].unflatten(1, sizes).transpose(0, 1)
    return each_result(lambda x: x.unflatten(0, sizes), results)


def _backward(
    ctx: Any, grad: Array, q: Array, k: Array, v: Array, o: Array, summary: Array, offsets: Array, causal: bool,
    scale: float | None,
) -> tuple[Array, ...]:  # fmt: skip
    needs = ctx.needs_input_grad
    return _BACKWARD.call(grad, q, k, v, o, summary, offsets, causal, scale, needs[1] or needs[2])


def _allocate_gradients(grad: Array, q: Array, k: Array, v: Array, *rest: Any) -> tuple[Array, ...]:
    of_keys = rest[-1]
    return (like(q), like(k), like(v)) if of_keys else (like(q), None, None)


def _check_gradients(
    grad: Array, q: Array, k: Array, v: Array, offsets: Array, causal: bool, scale: float | None
) -> None:
    require_floats(grad=grad, q=q)
    require_shape("grad", grad, q.shape)
    kernels.check_attention(q, k, v, offsets, scale)


_ATTENTION = declare(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? offsets, bool causal, float? scale) -> (Tensor, Tensor)",
    kernels.attention_forward,
    lambda q, *unused: (like(q), q.new_empty((2, *q.shape[:-1]), dtype=wide(q))),
    lambda q, k, v, offsets, causal, scale: kernels.check_attention(q, k, v, offsets, scale),
    keep=lambda ctx, result, q, k, v, offsets, *unused: (q, k, v, *result, offsets),
    backward=_backward,
    batch=_fold_into_batch,
    autocast=Autocast("narrow", 3, like=_PYTORCHS),
)
_BACKWARD = declare(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor o, Tensor summary, Tensor? offsets, "
    "bool causal, float? scale, bool of_keys=True) -> (Tensor, Tensor, Tensor)",
    kernels.attention_gradients,
    _allocate_gradients,
    wanted_if=(None, "of_keys", "of_keys"),
    is_gradient=True,
    batch=_fold_into_batch,
)
_BACKWARD_FROM_INPUTS = declare(
    "attention_backward_from_inputs(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? offsets, bool causal, "
    "float? scale) -> (Tensor, Tensor, Tensor)",
    kernels.gradients_from_inputs,
    lambda grad, q, k, v, *unused: (like(q), like(k), like(v)),
    _check_gradients,
    is_gradient=True,
    batch=_fold_into_batch,
    autocast=Autocast("narrow", 4, like=_PYTORCHS),
)


@public
def attention(
    q: Array, k: Array, v: Array, *, causal: bool = False, scale: float | None = None, offsets: Array = None
) -> Array:
    """softmax(q @ k.T * scale) @ v, with `scale` by default 1 / sqrt(size). With `causal`, query i sees keys 0 to i.

    Several heads of `q` may share one of `k` and `v`. With `offsets`, which run from 0 to the number of tokens, the
    sequences are packed end to end.
    """
    return _ATTENTION.call(q, k, v, offsets, bool(causal), scale)[0]


@public
def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    offsets: Array = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `q`, `k` and `v`. It runs the forward pass again, which PyTorch's autograd spares."""
    return _BACKWARD_FROM_INPUTS.call(grad, q, k, v, offsets, bool(causal), scale)


_PAGED = declare(
    "paged_attention(Tensor q, Tensor keys, Tensor values, Tensor pages, Tensor lengths, float? scale) -> Tensor",
    paged_kernels.paged_attention,
    like,
    paged_kernels.check_paged_attention,
    autocast=Autocast("second", 1, like=_PYTORCHS),  # a cache is too large to cast at each token
)


@public
def paged_attention(
    q: Array, keys: Array, values: Array, pages: Array, lengths: Array, *, scale: float | None = None
) -> Array:
    """`q` is (batch, heads, size), and the caches are (pages, page size, heads, size), perhaps with fewer heads.

    Sequence b has `lengths[b]` tokens, in the pages that `pages[b]` lists. One with none gives zeros.
    """
    return _PAGED.call(q, keys, values, pages, lengths, scale)

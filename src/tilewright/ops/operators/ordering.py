"""`argmax`, `sort`, `topk`, `cumsum` and `histogram`."""

from __future__ import annotations

from typing import Any

from tilewright.ops.arrays import Array
from tilewright.ops.batching import leading
from tilewright.ops.declaration import Autocast, Operator, declare, public
from tilewright.ops.kernels import argmax as argmax_kernels
from tilewright.ops.kernels import cumsum as cumsum_kernels
from tilewright.ops.kernels import histogram as histogram_kernels
from tilewright.ops.kernels import sort as sort_kernels
from tilewright.ops.operators.results import along, int64
from tilewright.ops.options import number, number_or_item

_ARGMAX = declare(
    "argmax(Tensor x, int axis) -> Tensor",
    argmax_kernels.argmax,
    lambda x, axis: along(x, axis, 1, int64()).squeeze(axis),
    argmax_kernels.check_argmax,
    is_constant=True,
    batch=leading(1),
)


@public
def argmax(x: Array, axis: int = -1) -> Array:
    """The position of the first greatest element along `axis`."""
    return _ARGMAX.call(x, axis)


def _keep_places(ctx: Any, result: Any, x: Array, k: int | None, axis: int, descending: bool) -> tuple[Array, ...]:
    ctx.length = x.shape[axis]
    return (result[1],)


_TOPK = declare(
    "topk(Tensor x, SymInt? k, int axis, bool descending) -> (Tensor, Tensor)",
    sort_kernels.topk,
    lambda x, k, axis, descending: (along(x, axis, k), along(x, axis, k, int64())),
    sort_kernels.check_topk,
    keep=_keep_places,
    backward=lambda ctx, grad, places, k, axis, descending: (_TOPK_BACKWARD.call(grad, places, ctx.length, axis),),
    batch=leading(1),
)
_TOPK_BACKWARD: Operator = declare(
    "topk_backward(Tensor grad, Tensor places, SymInt length, int axis) -> Tensor",
    sort_kernels.topk_gradient,
    lambda grad, places, length, axis: along(grad, axis, length),
    is_gradient=True,
    batch=leading(2),
)


@public
def sort(x: Array, axis: int = -1, *, descending: bool = False) -> tuple[Array, Array]:
    """The elements in order along `axis`, and where each came from."""
    return _TOPK.call(x, None, axis, bool(descending))


@public
def topk(x: Array, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` greatest or least elements along `axis`, in order, and where each came from."""
    return _TOPK.call(x, number_or_item("k", k, int), axis, bool(largest))


_CUMSUM: Operator = declare(
    "cumsum(Tensor x, int axis, bool reverse) -> Tensor",
    cumsum_kernels.cumsum,
    lambda x, axis, reverse: along(x, axis, dtype=x.dtype if x.is_floating_point() else int64()),
    cumsum_kernels.check_cumsum,
    keep=lambda *unused: (),
    backward=lambda ctx, grad, axis, reverse: (_CUMSUM.call(grad, axis, not reverse),),
    linear_in=(0,),
    batch=leading(1),
    autocast=Autocast("float32", 1, like="cumsum"),
)


@public
def cumsum(x: Array, axis: int = -1) -> Array:
    """Running sums along `axis`, which have the same bits each time. Integers and bools give int64.

    Floats are summed in twice their bits where there is such a type, since each sum inherits all earlier errors.
    """
    return _CUMSUM.call(x, axis, False)


_HISTOGRAM = declare(
    "histogram(Tensor x, SymInt bins, float low, float high) -> Tensor",
    histogram_kernels.histogram,
    lambda x, bins, low, high: x.new_empty((bins,), dtype=int64()),
    histogram_kernels.check_histogram,
    is_constant=True,
)


@public
def histogram(x: Array, bins: int, low: float, high: float) -> Array:
    """How many elements lie in each of `bins` equal steps from `low` to `high`. The last step includes `high`."""
    low, high = number_or_item("low", low, is_constant=True), number_or_item("high", high, is_constant=True)
    return _HISTOGRAM.call(x, number("bins", bins, int), low, high)

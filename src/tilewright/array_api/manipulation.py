"""Manipulation functions. Those that only rearrange axes give views."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

import tilewright as tw
from tilewright.array_api.conversion import asarray
from tilewright.array_api.indexing import along, take
from tilewright.array_api.statistics import cumulative_sum
from tilewright.axes import Axes, axis_number
from tilewright.tensor_ops import joining
from tilewright.tensors import views
from tilewright.tensors.geometry import Shape, distinct_axes, integers
from tilewright.tensors.tensor import Tensor

__all__ = [
    "broadcast_arrays", "broadcast_to", "concat", "expand_dims", "flip", "moveaxis", "permute_dims", "repeat",
    "reshape", "roll", "squeeze", "stack", "tile", "unstack",
]  # fmt: skip


def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    """Views of the tensors, all of their common shape."""
    tensors = [asarray(x) for x in arrays]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    return [x.broadcast_to(shape) for x in tensors]


def broadcast_to(x: Tensor, /, shape: Shape) -> Tensor:
    """A view that repeats `x` along new leading axes and along axes of size 1."""
    return asarray(x).broadcast_to(shape)


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis, or flattened and joined."""
    return joining.concatenate(_some(arrays), axis)


def expand_dims(x: Tensor, /, axis: int = 0) -> Tensor:
    """A view with a new axis of size 1."""
    x = asarray(x)
    if not -x.ndim - 1 <= operator.index(axis) <= x.ndim:
        raise IndexError(f"axis {axis} is out of range for a result with {x.ndim + 1} axes")
    return x[along(axis % (x.ndim + 1), None)]


def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """A view that is reversed along `axis`, or along every axis."""
    x = asarray(x)
    axes = range(x.ndim) if axis is None else distinct_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if a in axes else 1) for a in range(x.ndim))]


def moveaxis(x: Tensor, source: int | Shape, destination: int | Shape, /) -> Tensor:
    """A view with some axes moved, and the others in their order."""
    x = asarray(x)
    moved, places = distinct_axes(source, x.ndim), distinct_axes(destination, x.ndim)
    if len(moved) != len(places):
        raise ValueError(f"the source {source} and the destination {destination} must name as many axes")
    arriving = dict(zip(places, moved, strict=True))
    others = (a for a in range(x.ndim) if a not in moved)
    return x.permute([arriving[a] if a in arriving else next(others) for a in range(x.ndim)])


def permute_dims(x: Tensor, /, axes: Shape) -> Tensor:
    """The view whose axis i is axis `axes[i]` of `x`."""
    return asarray(x).permute(axes)


def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Each slice along `axis`, or each element, `repeats` times. A tensor of counts is waited for."""
    x = asarray(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_number(axis, x.ndim)
    if not isinstance(repeats, int | np.integer):
        counts = asarray(repeats, device=x.device)
        if not counts.dtype.is_integer:
            raise TypeError(f"repeats must be integers, not {counts.dtype}")
        if counts.shape not in ((), (1,), (x.shape[axis],)):
            raise ValueError(f"repeats of shape {counts.shape} do not fit an axis of size {x.shape[axis]}")
        if counts.size != 1:
            return take(x, _sources(counts), axis=axis)
        repeats = counts.item()
    _require_counts([operator.index(repeats)])
    runs = [[(size, stride)] for size, stride in zip(x.shape, x.strides, strict=True)]
    runs[axis].append((operator.index(repeats), 0))
    return _spread(x, runs)


def _sources(counts: Tensor) -> Tensor:
    """Return each position i, `counts[i]` times."""
    if not counts.size:
        return tw.zeros(0, tw.int64, counts.device)
    counts = asarray(counts, dtype=tw.int64)
    ends = cumulative_sum(counts)
    least, total = tw.stack([counts.min(), ends[-1]]).tolist()
    _require_counts([least])
    return tw.searchsorted(ends, tw.arange(total, device=counts.device), "right")


def reshape(x: Tensor, /, shape: Shape, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order: a view where the strides and `copy` allow one, and else a copy."""
    x = asarray(x)
    sizes, strides = views.reshape(x._geometry, shape)
    if copy is False and strides is None:
        raise ValueError(f"copy=False, but no view of shape {x.shape} and strides {x.strides} has shape {sizes}")
    return (x.copy() if copy else x).reshape(sizes)


def roll(x: Tensor, /, shift: int | Shape, *, axis: Axes = None) -> Tensor:
    """A copy that is shifted along `axis`, or in row-major order. What leaves at one end enters at the other."""
    x = asarray(x)
    if axis is None:
        return roll(x.reshape(-1), shift, axis=0).reshape(x.shape)
    shifts, axes = integers(shift, "a shift"), [axis_number(a, x.ndim) for a in integers(axis, "an axis")]
    if len(shifts) not in (1, len(axes)):
        raise ValueError(f"the shift {shift} must have one entry for each axis of {axis}")
    out = x
    for steps, a in zip(shifts * len(axes), axes, strict=False):
        if x.size and (cut := -steps % x.shape[a]):
            out = tw.concatenate([out[along(a, slice(cut, None))], out[along(a, slice(cut))]], a)
    return x.copy() if out is x else out


def squeeze(x: Tensor, /, axis: int | Shape) -> Tensor:
    """A view without these axes, which must have size 1."""
    x = asarray(x)
    axes = distinct_axes(axis, x.ndim)
    if any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"only axes of size 1 can be squeezed, not axis {axis} of shape {x.shape}")
    return x[tuple(0 if a in axes else slice(None) for a in range(x.ndim))]


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    return tw.stack(_some(arrays), axis)


def tile(x: Tensor, repetitions: Shape, /) -> Tensor:
    """The whole of `x`, repeated along each axis. The shorter of its shape and `repetitions` gets leading ones."""
    x, counts = asarray(x), integers(repetitions, "a repetition")
    _require_counts(counts)
    x = x[(None,) * (len(counts) - x.ndim)]
    counts = (1,) * (x.ndim - len(counts)) + counts
    return _spread(x, [[(n, 0), (size, stride)] for n, size, stride in zip(counts, x.shape, x.strides, strict=True)])


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view of each slice along `axis`."""
    return tuple(moveaxis(x, operator.index(axis), 0))


def _spread(x: Tensor, runs: list[list[tuple[int, int]]]) -> Tensor:
    """Copy `x` in one launch. Each axis of the result walks through several, each given by a size and a stride."""
    shape = [math.prod(size for size, _ in run) for run in runs]
    if 0 in shape:
        return tw.empty(shape, x.dtype, x.device)
    axes = [axis for run in runs for axis in run if axis[0] != 1]
    return x._borrow(tuple(size for size, _ in axes), tuple(stride for _, stride in axes)).copy().reshape(shape)


def _require_counts(counts: Sequence[int]) -> None:
    if min(counts, default=0) < 0:
        raise ValueError(f"nothing can be repeated {min(counts)} times")


def _some(arrays: Sequence[Tensor]) -> list[Tensor]:
    tensors = [asarray(x) for x in arrays]
    if not tensors:
        raise ValueError("there must be at least one tensor to join")
    return tensors

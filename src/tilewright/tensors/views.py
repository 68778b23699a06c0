"""NumPy's view arithmetic: each function gives a new shape and strides, and `index` an offset too."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from tilewright.axes import axis_order, expand_key
from tilewright.dtypes import DType
from tilewright.errors import BoundsError
from tilewright.runtime.overlap import Strided
from tilewright.tensors.geometry import Geometry, Shape, as_shape, integers, row_major_strides


def index(old: Geometry, key: Any) -> tuple[Shape, Shape, int]:
    entries = expand_key(key, len(old.shape))
    axes = []
    offset = 0
    remaining = enumerate(zip(old.shape, old.strides, strict=True))
    for entry in entries:
        if entry is None:
            axes.append((1, 0))
            continue
        axis, (size, stride) = next(remaining)
        if isinstance(entry, slice):
            span = range(size)[entry]
            axes.append((len(span), stride * (span.step if len(span) > 1 else 1)))
            if span:
                offset += stride * span.start
        elif isinstance(entry, int | np.integer) and not isinstance(entry, bool):
            if not -size <= entry < size:
                raise out_of_range(entry, axis, size)
            offset += stride * (operator.index(entry) % size)
        else:
            raise TypeError(f"a view is indexed by integers, slices, None and ..., not by {type(entry).__name__}")
    return tuple(size for size, _ in axes), tuple(stride for _, stride in axes), offset


def is_basic(key: Any) -> bool:
    """Whether a subscript has only integers, slices, None and `...`, and so gives a view."""
    if isinstance(key, tuple):
        return all(not isinstance(entry, tuple) and is_basic(entry) for entry in key)
    return key is None or key is ... or (isinstance(key, int | np.integer | slice) and not isinstance(key, bool))


def out_of_range(index: Any, axis: int, size: int) -> BoundsError:
    return BoundsError(f"index {index} is out of range for axis {axis}, which has size {size}")


def permute(old: Geometry, order: Any) -> tuple[Shape, Shape]:
    axes = axis_order(integers(order, "an axis"), len(old.shape))
    return tuple(old.shape[axis] for axis in axes), tuple(old.strides[axis] for axis in axes)


def broadcast(old: Geometry, shape: Any) -> tuple[Shape, Shape]:
    shape = as_shape(shape)
    lead = len(shape) - len(old.shape)
    if lead < 0 or any(size not in (1, new) for size, new in zip(old.shape, shape[lead:], strict=True)):
        raise ValueError(f"a tensor of shape {old.shape} does not broadcast to {shape}")
    axes = zip(old.shape, old.strides, shape[lead:], strict=True)
    return shape, (0,) * lead + tuple(stride if size == new else 0 for size, stride, new in axes)


def reshape(old: Geometry, shape: Any) -> tuple[Shape, Shape | None]:
    """The strides are None if no view has this shape."""
    sizes = list(integers(shape, "a size"))
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = old.size // -math.prod(sizes)
    if math.prod(sizes) != old.size or any(size < 0 for size in sizes):
        raise ValueError(f"reshape must preserve the tensor's size: {old.shape} cannot become {shape}")
    if old.size <= 1:
        return tuple(sizes), row_major_strides(tuple(sizes))
    try:
        view = Strided(1, old.shape, old.strides, 1).as_array().reshape(sizes, copy=False)
    except ValueError:
        return tuple(sizes), None
    return tuple(sizes), view.strides


def reinterpret(old: Geometry, pointer: int, target: DType) -> tuple[Shape, Shape]:
    source = old.dtype
    problem = f"cannot reinterpret {source} as {target}"
    if not source.no_padding:
        raise TypeError(f"{problem}: {source} may have bytes that are no part of its value")
    if not target.any_bits:
        raise TypeError(f"{problem}: not every bit pattern is a {target}")
    if old.size and pointer % target.align:
        raise ValueError(f"{problem}: the data lacks the alignment of {target.align} bytes")
    if source.size == target.size:
        return old.shape, old.strides
    if not old.shape or not target.size or old.shape[-1] * source.size % target.size:
        raise ValueError(f"{problem}: the length of the last axis of {old.shape} is not a whole number of them")
    shape = (*old.shape[:-1], old.shape[-1] * source.size // target.size)
    if 0 in shape:
        return shape, row_major_strides(shape)
    # In bytes. An axis of length 1 never takes its step.
    steps = [stride * source.size if size > 1 else 0 for size, stride in zip(old.shape, old.strides, strict=True)]
    is_contiguous = old.shape[-1] == 1 or old.strides[-1] == 1
    if not is_contiguous or any(step % target.size for step in steps[:-1]):
        raise ValueError(f"{problem}: the strides {old.strides} do not keep each one whole and aligned")
    return shape, (*(step // target.size for step in steps[:-1]), 1)

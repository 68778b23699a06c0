"""Formats a tensor like NumPy's `repr`, under its print options. Of a large tensor, only the edges are fetched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import host_data
from tilewright.tensors.geometry import Geometry, Shape

_PREFIX = "tensor("


def format_tensor(own: Geometry, read_view: Callable[[Shape, Shape], Any]) -> str:
    """`read_view(shape, strides)` copies a view of the tensor to a NumPy array."""
    options = np.get_printoptions()
    is_summary = own.size > options["threshold"]
    keep = options["edgeitems"] + 1  # one more than is shown, so that NumPy still puts dots between the ends
    sizes, strides, shown = [], [], []
    for size, stride in zip(own.shape, own.strides, strict=True):
        if is_summary and size > 2 * keep:  # one axis picks an end, and another runs along it
            sizes += [2, keep]
            strides += [(size - keep) * stride, stride]
            shown.append(2 * keep)
        else:
            sizes.append(size)
            strides.append(stride)
            shown.append(size)
    array = read_view(tuple(sizes), tuple(strides)).reshape((*shown, *own.dtype.numpy.shape))
    if own.dtype.is_float and own.dtype.numpy not in (np.float16, np.float64):
        array = array.astype(np.float32)
    elif own.dtype.kind == "int128":
        array = np.array(host_data.to_python(array, own.dtype), object)
    body = np.array2string(array, separator=", ", prefix=_PREFIX, threshold=0 if is_summary else array.size)
    hides_shape = is_summary or (not own.size and len(own.shape) > 1)
    shape = f", shape={own.shape}" if hides_shape else ""
    return f"{_PREFIX}{body}{shape}, dtype={own.dtype}, device={own.device.name!r})"

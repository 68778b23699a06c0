"""A tensor as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilewright.dtypes import host_data

if TYPE_CHECKING:
    from tilewright.tensors.tensor import Tensor

_PREFIX = "tensor("


def format_tensor(tensor: Tensor) -> str:
    """Like NumPy's `repr`, under its print options. Of a large tensor, only the edges are fetched."""
    options = np.get_printoptions()
    summary = tensor.size > options["threshold"]
    keep = options["edgeitems"] + 1  # one more than is shown, so that NumPy still puts dots between the ends
    axes: list[tuple[int, int]] = []
    shown = []
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        cut = summary and size > 2 * keep
        axes += [(2, (size - keep) * stride), (keep, stride)] if cut else [(size, stride)]
        shown.append(2 * keep if cut else size)
    edges = tensor._borrow(tuple(size for size, _ in axes), tuple(stride for _, stride in axes)).numpy()
    array = edges.reshape((*shown, *tensor.dtype.numpy.shape))
    if tensor.dtype.is_float and tensor.dtype.numpy not in (np.float16, np.float64):
        array = array.astype(np.float32)
    elif tensor.dtype.kind == "int128":
        array = np.array(host_data.to_python(array, tensor.dtype), object)
    body = np.array2string(array, separator=", ", prefix=_PREFIX, threshold=0 if summary else array.size)
    shape = f", shape={tensor.shape}" if summary or (not tensor.size and tensor.ndim > 1) else ""
    return f"{_PREFIX}{body}{shape}, dtype={tensor.dtype}, device={tensor.device!r})"

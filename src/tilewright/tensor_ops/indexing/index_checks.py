"""Finds the indices that are out of range.

A fault would damage what its kernel writes. So a launch of its own notes a bad index in `findings`, which has an entry
for each index array, and the host raises. An index of 0 is never bad, so 0 means none. The gather or the scatter is
queued before the host waits, so that the device stays busy. A scatter writes nothing if `findings` has a bad index.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import int64, uint64
from tilewright.language.atomics import Atomic
from tilewright.language.checks import refuse_if
from tilewright.language.functions import cdiv
from tilewright.language.shapes import arange
from tilewright.language.views import In, block_index
from tilewright.launch.decorators import kernel, thread_kernel
from tilewright.launch.signature import Const
from tilewright.runtime.recording import is_recording
from tilewright.tensor_ops.indexing.index_arrays import (
    as_arguments,
    element,
    flattest,
    from_arguments,
    from_start,
    shape_carrier,
    size_of,
)
from tilewright.tensor_ops.indexing.readback import read_later
from tilewright.tensors.geometry import Shape
from tilewright.tensors.tensor import Tensor, allocate
from tilewright.tensors.views import out_of_range

_PIECE, _WARPS = 1024, 4


class IndexedAxis(NamedTuple):
    number: int  # as the user counts
    size: int
    stride: int
    array: Tensor  # of indices


def position_of(entry: Any, axes: In, indices: Sequence[Any]) -> Any:
    """The row-major number, among the indexed axes, of the element that an entry of the indices names."""
    position = 0
    for index, size in zip(indices, axes.shape[:-1], strict=True):
        position = position * size + from_start(element(index, entry), size)[0]
    return position


@kernel
def _survey(findings: Atomic, axes: In, first: In, second: In, third: In, others: In, ORDER: Const) -> None:
    indices = from_arguments(first, second, third, others, axes.ndim - 1)
    entries = block_index()[0] * _PIECE + arange(_PIECE)
    for which, index in enumerate(indices):
        given = element(index, entries)
        findings.max(which, given.astype(uint64), mask=~from_start(given, axes.shape[which])[1])
    if ORDER:
        descends = position_of(entries, axes, indices) <= position_of(entries - 1, axes, indices)
        findings.store(len(indices), 1, mask=(descends & (entries > 0) & (entries < size_of(first))).any())


@thread_kernel(threads=1)
def _fault(findings: Atomic, which: int, axis: int, size: int, TYPE: Const) -> None:
    index = findings.exchange(which, 0).astype(TYPE)
    refuse_if(index != 0, "entry", f"index {index} is out of range for axis {axis}, which has size {size}", "")


def flat_arguments(axes: Sequence[IndexedAxis], shape: Shape) -> tuple[Any, ...]:
    """Give the parameters from `axes` to `others` of a kernel that takes the indices' entries by number."""
    sizes = shape_carrier(tuple(axis.size for axis in axes), axes[0].array)
    return sizes, *as_arguments(flattest([axis.array for axis in axes], shape))


class Check:
    """A check of indices that broadcast to `shape`. It is queued at once, and `finish` gives the outcome.

    With `order`, the entry of `findings` after those of the arrays says whether the indices ever fail to ascend.
    """

    def __init__(self, axes: Sequence[IndexedAxis], shape: Shape, *, order: bool = False) -> None:
        device = axes[0].array._geometry.device
        self._axes = axes
        self.findings = allocate((len(axes) + 1,), uint64, device)
        launch = _survey.using(warps=_WARPS, grid=cdiv(math.prod(shape), _PIECE))
        launch(self.findings, *flat_arguments(axes, shape), order)
        self._wait = None if is_recording(device) else read_later(self.findings)

    def finish(self) -> bool:
        """Wait for the check alone, and raise for a bad index. Return whether the indices may fail to ascend.

        A graph cannot wait, so it gets launches that fault instead, which damages `findings`.
        """
        found = self._wait() if self._wait else None
        for which, axis in enumerate(self._axes):
            dtype = uint64 if axis.array.dtype is uint64 else int64
            if found is None:
                _fault.using(grid=1)(self.findings, which, axis.number, axis.size, dtype)
            elif found[which]:
                raise out_of_range(np.uint64(found[which]).astype(dtype.numpy), axis.number, axis.size)
        return found is None or bool(found[-1])

"""Finds the indices that are out of range.

A kernel that meets a bad index does not fault, which would damage what it writes. It notes the index in `findings`,
which has an entry for each index array, and the host raises. An index of 0 is never bad, so 0 means none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import int64, uint64
from tilewright.language.atomics import Atomic
from tilewright.language.checks import refuse_if
from tilewright.language.functions import cdiv
from tilewright.language.shapes import arange
from tilewright.language.views import In, block_index
from tilewright.launch.decorators import kernel, thread_kernel
from tilewright.launch.signature import Const
from tilewright.runtime.recording import is_recording
from tilewright.tensor_ops.index_arrays import (
    as_arguments,
    element,
    flattest,
    from_arguments,
    from_start,
    shape_carrier,
    size_of,
)
from tilewright.tensors.geometry import Shape
from tilewright.tensors.tensor import Tensor, allocate
from tilewright.tensors.views import out_of_range

_PIECE, _WARPS = 1024, 4


class IndexedAxis(NamedTuple):
    number: int  # as the user counts
    size: int
    stride: int
    array: Tensor  # of indices


def note_if_bad(findings: Atomic, which: int, index: Any, is_inside: Any) -> None:
    findings.max(which, index.astype(uint64), mask=~is_inside)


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
        note_if_bad(findings, which, given, from_start(given, axes.shape[which])[1])
    if ORDER:
        descends = position_of(entries, axes, indices) <= position_of(entries - 1, axes, indices)
        findings.store(len(indices), 1, mask=(descends & (entries > 0) & (entries < size_of(first))).any())


@thread_kernel(threads=1)
def _fault(findings: Atomic, which: int, axis: int, size: int, TYPE: Const) -> None:
    index = findings.exchange(which, 0).astype(TYPE)
    refuse_if(index != 0, "entry", f"index {index} is out of range for axis {axis}, which has size {size}", "")


def new_findings(axes: Sequence[IndexedAxis]) -> Tensor:
    """The entry after those of the arrays says whether the indices ever fail to ascend."""
    return allocate((len(axes) + 1,), uint64, axes[0].array._geometry.device)


def flat_arguments(axes: Sequence[IndexedAxis], shape: Shape) -> tuple[Any, ...]:
    """Give the parameters from `axes` to `others` of a kernel that takes the indices' entries by number."""
    sizes = shape_carrier(tuple(axis.size for axis in axes), axes[0].array._geometry.device)
    return sizes, *as_arguments(flattest([axis.array for axis in axes], shape))


def survey(axes: Sequence[IndexedAxis], shape: Shape, *, order: bool = False) -> Tensor:
    """Give the findings for indices that broadcast to `shape`."""
    findings = new_findings(axes)
    _survey.using(warps=_WARPS, grid=cdiv(math.prod(shape), _PIECE))(findings, *flat_arguments(axes, shape), order)
    return findings


def raise_if_bad(findings: Tensor, axes: Sequence[IndexedAxis]) -> bool:
    """Wait, and raise for a bad index. Return whether the indices may fail to ascend.

    A graph cannot wait, so it gets launches that fault instead, which damages `findings`.
    """
    types = [uint64 if axis.array.dtype is uint64 else int64 for axis in axes]
    if is_recording(findings._geometry.device):
        for which, axis in enumerate(axes):
            _fault.using(grid=1)(findings, which, axis.number, axis.size, types[which])
        return True
    found = findings.numpy()
    for which, axis in enumerate(axes):
        if found[which]:
            raise out_of_range(found[which].astype(types[which].numpy), axis.number, axis.size)
    return bool(found[-1])

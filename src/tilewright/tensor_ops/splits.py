"""The table behind `partition(shape, splits=)`, which says where each piece lies along axis 0.

Segment s has the slots from `offsets[s] // size + s` on, which is room enough and needs no running sum. The slots that
are left over hold empty pieces.
"""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import int64
from tilewright.language.arithmetic import where
from tilewright.language.atomics import Atomic
from tilewright.language.checks import require
from tilewright.language.functions import cdiv, clz, minimum
from tilewright.language.shapes import stack
from tilewright.language.views import SPLIT_COLUMNS, In, Out, block_index
from tilewright.launch.decorators import kernel
from tilewright.tensor_ops.creation import arange, zeros
from tilewright.tensors import foreign, pytorch
from tilewright.tensors.geometry import Shape
from tilewright.tensors.tensor import Tensor

_BLOCK = 256


def _count_ordered(offsets: In, first: Any, length: int) -> Any:
    """Count the valid offsets among a block of them, and report one that is not."""
    own, previous = (offsets.load(first - shift, _BLOCK).astype(int64) for shift in (0, 1))
    number, last = first + arange(_BLOCK), offsets.shape[0] - 1
    ends_right = ((number > 0) | (own == 0)) & ((number < last) | (own == length))
    in_order = (previous <= own) & (own <= length) & ends_right
    wrong = (number <= last) & ~in_order
    message = "the offsets that split the rows must ascend from 0 to {1}, and entry {0} does not"
    require(~wrong.any(), "bounds", message, first + wrong.argmax(), length)
    return ((number <= last) & in_order).sum()


@kernel
def _check(ordered: Atomic, offsets: In, length: int) -> None:
    ordered.add(0, _count_ordered(offsets, block_index()[0] * _BLOCK, length))


@kernel
def _lay_out(table: Out, offsets: In, ordered: In, length: int, size: int) -> None:
    """Each slot finds its segment by binary search, and then its piece within that.

    There are no pieces unless all the offsets are `ordered`. With None for that, each block checks them itself.
    """
    slot = table.offset[0] + arange(_BLOCK)
    segments = offsets.shape[0] - 1
    valid = _count_ordered(offsets, 0, length) if ordered is None else ordered[0]

    def offset(segment: Any) -> Any:
        return offsets.gather(segment.clip(0, segments)).astype(int64)

    segment = zeros(_BLOCK, int64)
    for bit in range(63 - clz(segments), -1, -1):
        further = segment + (1 << bit)
        segment = where((further < segments) & (offset(further) // size + further <= slot), further, segment)
    index = slot - (offset(segment) // size + segment)
    start = offset(segment) + index * size
    extent = minimum(offset(segment + 1) - start, size)
    inside = (start >= 0) & (start <= length - extent)  # even if another library has just changed the offsets
    exists = (index >= 0) & (extent > 0) & inside & (valid == segments + 1)
    table.store(where(exists[:, None], stack((start, extent, segment, index), 1), 0))


def piece_table(splits: Any, shape: Shape, piece: tuple[int | None, ...], device: str) -> Tensor:
    if not shape:
        raise ValueError("a tensor with no axes cannot be split")
    offsets, length, size = _offsets(splits, device), shape[0], piece[0]
    step = length + 1 if size is None else size
    slots, ordered = length // step + offsets.shape[0] - 1, None
    if offsets.shape[0] > _BLOCK or not slots:
        ordered = zeros(1, int64, device)
        _check.using(grid=cdiv(offsets.shape[0], _BLOCK))(ordered, offsets, length)
    table = zeros((slots, len(SPLIT_COLUMNS)), int64, device)
    _lay_out(table.partition((_BLOCK, len(SPLIT_COLUMNS))), offsets, ordered, length, step)
    return table


def _offsets(splits: Any, device: str) -> Any:
    """Check the splits. The usual ones of PyTorch's go to the launch as they are, which is quicker."""
    is_plain = type(splits) in pytorch.PLAIN_CLASSES and str(splits.dtype) in ("torch.int32", "torch.int64")
    if is_plain and splits.ndim == 1 and splits.shape[0] and str(splits.device) == device:
        return splits
    if not foreign.is_array(splits):
        raise TypeError(f"`splits` must be a tensor of integers, not {type(splits).__name__}")
    offsets = foreign.borrow(splits)
    if not offsets.dtype.is_integer:
        raise TypeError(f"`splits` must hold integers, not {offsets.dtype}")
    if offsets.ndim != 1 or not offsets.shape[0]:
        raise ValueError(f"`splits` must have one axis, with at least one entry, not the shape {offsets.shape}")
    if offsets.device != device:
        raise ValueError(f"`splits` is on {offsets.device}, and the tensor on {device}")
    return offsets

"""The text under which a tuning result is stored. It must be the same in the next process."""

from __future__ import annotations

from typing import Any

from tilewright.backends.cuda.setting import Memory
from tilewright.tensors.partitions import Partition, SplitPartition
from tilewright.tensors.tensor import Tensor


def shape_class(value: Any) -> str:
    """Describe an argument coarsely, so that similar shapes share a result. A scalar's value does not count."""
    is_partition = isinstance(value, Partition)
    tensor = value._tensor if is_partition else value
    if not isinstance(tensor, Tensor):
        return str(tensor is None)
    words = tensor._geometry.in_words()
    memory = Memory.of(words.shape, words.strides, words.skew, words.dtype.size)
    lengths = [_rounded_up(length) for length in tensor.shape]
    piece = value.shape if is_partition else ""
    if isinstance(value, SplitPartition):
        piece = f"{piece} in {_rounded_up(value.grid[0])} slots"
    return f"{tensor.dtype} {lengths} {(memory.order, memory.contiguous, memory.alignment)} {piece}"


def exact_shape(value: Any) -> str:
    """Describe an argument exactly, for a shape that its class's result does not fit."""
    tensor = value._tensor if isinstance(value, Partition) else value
    return str(tensor.shape) if isinstance(tensor, Tensor) else stable_text(value)


def stable_text(value: Any) -> str:
    """Describe a constant without its address."""
    if isinstance(value, dict):
        return stable_text(list(value.items()))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(stable_text, value))})"
    return getattr(value, "__qualname__", None) or repr(value)


def _rounded_up(length: int) -> int:
    """Round up to two significant bits: 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    step = 2 ** max(length.bit_length() - 2, 0)
    return -(-length // step) * step

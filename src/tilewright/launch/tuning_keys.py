"""The classes of arguments that share a tuning result. The text of one must be the same in the next process."""

from __future__ import annotations

import functools
import math
from typing import Any

from tilewright.backends.cuda.setting import Memory
from tilewright.frontend.constants import constant_key
from tilewright.launch.tuning_partitions import table_lengths
from tilewright.tensors import foreign, pytorch
from tilewright.tensors.geometry import Shape, SymbolicGrid, as_shape
from tilewright.tensors.listings import Distinct, Segments
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor

_REMEMBERED = 256


def shape_class(value: Any) -> str:
    """Describe an argument coarsely, so that similar shapes share a result. A scalar's value does not count."""
    if isinstance(value, Distinct | Segments):
        return f"{_rounded_up(len(value))} checked indices"
    is_partition = isinstance(value, Partition)
    tensor = value._tensor if is_partition else value
    if not isinstance(tensor, Tensor):
        return str(tensor is None)
    words = tensor._geometry.in_words()
    memory = Memory.of(words.shape, words.strides, words.skew, words.dtype.size)
    lengths = [_rounded_up(length) for length in tensor.shape]
    piece = value.shape if is_partition else ""
    if tables := _tables_class(value):
        piece = f"{piece} with tables of {tables}"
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


def grid_class(grid: Any) -> Any:
    if grid is None or callable(grid):
        return stable_text(grid)
    sizes = as_shape(grid, is_grid=True)
    return sizes if sizes.__class__ is SymbolicGrid else tuple(map(_rounded_up, sizes))


def _quick_class(value: Any) -> Any:
    """A key that is quick to get, and that nearly always settles `shape_class`. An unusual argument raises."""
    kind = value.__class__
    if kind in pytorch.PLAIN_CLASSES:
        strides = value.is_contiguous() or _strides_class(value.stride())
        return _lengths_class(value.shape), strides, value.dtype, value.get_device(), value.data_ptr() & 15
    if kind is Tensor:
        geometry = value._geometry
        return _lengths_class(geometry.shape), _strides_class(geometry.strides), geometry.family
    if value is None:
        return None
    if (whole := foreign.whole(value)) is value:
        raise TypeError
    return kind, value.shape, _quick_class(whole), kind in foreign.LISTED and _tables_class(value)


def listing_class(value: Any) -> Any:
    """Like `_quick_class`, for a call's `splits` or `rows`."""
    if value.__class__ is dict:
        return tuple([(name, listing_class(each)) for name, each in value.items()])
    return _rounded_up(len(value)) if isinstance(value, Distinct | Segments) else _quick_class(value)


def _tables_class(partition: Any) -> tuple[int | None, ...]:
    return tuple([length and _rounded_up(length) for length in table_lengths(partition)])


QUICK_CLASSIFIERS = {"in": _quick_class, "out": _quick_class, "atomic": _quick_class, "const": constant_key}


@functools.lru_cache(_REMEMBERED)
def _lengths_class(shape: Shape) -> Any:
    """Where the tensor is contiguous, its last length decides how its rows are aligned."""
    return *map(_rounded_up, shape), len(shape) > 1 and math.gcd(shape[-1], 16)


@functools.lru_cache(_REMEMBERED)
def _strides_class(strides: Shape) -> Any:
    return *map(_rounded_up, strides), math.gcd(16, *(stride for stride in strides if stride != 1))


def _rounded_up(length: int) -> int:
    """Round up to two significant bits: 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    step = 1 << length.bit_length() >> 2 or 1
    return -(-length // step) * step

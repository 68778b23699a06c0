"""Everything about a tensor but its address. Geometries are interned, so that a launch can use one as a key."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from tilewright.axes import MAX_LENGTH, axis_number
from tilewright.dtypes import DType, words_of
from tilewright.runtime.device import Device
from tilewright.runtime.overlap import Strided, reach
from tilewright.tensors import pytorch

Shape = tuple[int, ...]
MAX_RANK = 32
_MAX_CUTS = 64


class Geometry:
    """`skew` is the address modulo 16. `low` and `high` bound the tensor's bytes, from its first element's address."""

    __slots__ = ("cuts", "device", "dtype", "family", "high", "low", "readonly", "shape", "size", "skew", "strides")

    def __init__(self, device: Device, dtype: DType, shape: Shape, strides: Shape, skew: int, readonly: bool) -> None:
        self.size = math.prod(shape)
        if len(shape) > MAX_RANK:
            raise ValueError(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
        if math.prod(max(size, 1) for size in shape) > MAX_LENGTH:
            raise ValueError(f"the size of shape {shape} overflows: a tensor has at most 2**56 elements")
        self.device, self.dtype, self.shape, self.strides = device, dtype, shape, strides
        self.skew, self.readonly = skew, readonly
        self.family = device, dtype, skew, readonly  # all but the sizes
        self.low, self.high = reach(shape, strides, dtype.size)
        self.cuts: dict[Any, Cut] = {}

    def at(self, pointer: int) -> Strided:
        return Strided(pointer, self.shape, self.strides, self.dtype.size)

    def in_words(self) -> Geometry:
        """Describe the same memory as real numbers. A composite element is one word, or several along a new axis."""
        if self.dtype.is_real:
            return self
        word, count = words_of(self.dtype)
        shape, strides = self.shape, self.strides
        if count != 1:
            shape, strides = (*shape, count), (*(stride * count for stride in strides), 1)
        return Geometry(self.device, word, shape, strides, self.skew, self.readonly)

    def cut(self, piece: Any) -> Cut:
        sizes = piece_shape(piece, self.shape)
        if len(self.cuts) > _MAX_CUTS:
            self.cuts.clear()
        cut = self.cuts.get(sizes)
        if cut is None:
            cut = self.cuts.setdefault(sizes, Cut(self, sizes))
        if not isinstance(piece, tuple | list):
            self.cuts[sizes[0]] = cut  # `Tensor.partition` looks it up as the user spells it
        return cut


geometry = functools.lru_cache(maxsize=8192)(Geometry)


class Cut:
    """A geometry together with the shape of its pieces: everything about a partition but its address."""

    __slots__ = ("family", "geometry", "grid", "piece")

    def __init__(self, whole: Geometry, piece: tuple[int | None, ...]) -> None:
        self.geometry, self.piece, self.family = whole, piece, (whole.family, piece)
        self.grid = tuple(map(piece_count, whole.shape, piece))


def piece_count(length: int, size: int | None) -> int:
    return 1 if size is None else -(-length // size)


def piece_shape(piece: Any, shape: Shape) -> tuple[int | None, ...]:
    sizes = tuple(piece) if isinstance(piece, tuple | list) else (piece,)
    if len(sizes) != len(shape):
        raise ValueError(f"a partition needs one size for each axis of shape {tuple(shape)}, not {piece!r}")
    sizes = tuple([size if size is None else _integer(size, "a piece's size") for size in sizes])
    for size in sizes:
        if size is not None and not 0 < size <= MAX_LENGTH:
            raise ValueError(f"a piece's size must be a positive integer, or None for the whole axis, not {piece!r}")
    return sizes


def _integer(number: Any, what: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {number!r}") from None


def integers(numbers: Any, what: str) -> Shape:
    return tuple(_integer(n, what) for n in (numbers if isinstance(numbers, tuple | list) else (numbers,)))


def distinct_axes(axis: Any, ndim: int) -> list[int]:
    """The numbers of an axis, or of several, in the order given."""
    axes = [axis_number(a, ndim) for a in integers(axis, "an axis")]
    if len(set(axes)) != len(axes):
        raise ValueError(f"{axis} names an axis twice")
    return axes


class SymbolicGrid(tuple[Any, ...]):
    """A grid with sizes that PyTorch is tracing. Those have no hash, and comparing them would fix their values."""

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other


def as_shape(shape: Any, is_grid: bool = False) -> Shape:
    if shape.__class__ is int and shape >= 0:
        return (shape,)
    if shape.__class__ is tuple:
        for size in shape:
            if size.__class__ is not int or size < 0:
                break
        else:
            return shape
    if is_grid and pytorch.is_symbolic(shape):
        return SymbolicGrid(shape if isinstance(shape, tuple | list) else (shape,))
    sizes = integers(shape, "a size of the grid" if is_grid else "a size")
    if any(size < 0 for size in sizes):
        raise ValueError(f"a size cannot be negative, as in {sizes}")
    return sizes


def row_major_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def dense_like(device: Device, dtype: DType, shape: Shape, model: Shape | None) -> Geometry:
    """Return a geometry with no gaps, whose axes lie in the order of the `model` strides, or else row-major."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(model[axis]) if model else 0)
    strides = dict(zip(order, row_major_strides(tuple(shape[axis] for axis in order)), strict=True))
    return geometry(device, dtype, shape, tuple(strides[axis] for axis in range(len(shape))), 0, False)

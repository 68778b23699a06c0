"""Reductions and scans of tiles."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.errors import CompileError
from tilewright.hints import TileOrTensor
from tilewright.ir.core import Label, Region, Value
from tilewright.ir.predicate import without_branches
from tilewright.language import arithmetic, composite, operands, shapes, trace
from tilewright.language.dispatch import on_tensors
from tilewright.language.tile import Axes, Tile

Combine = Callable[[Sequence[Tile], Sequence[Tile]], Sequence[Any]]


def _combiner(combine: Combine, tiles: list[Tile]) -> tuple[Region, Label]:
    builder, label = trace.current().builder, Label()
    with builder.inside(Region([Value(value.dtype) for value in _values(tiles) * 2])) as region:
        params = iter(region.params)
        results = combine(*([composite.from_values(tile.dtype, (), params) for tile in tiles] for _ in range(2)))
        if len(results) != len(tiles) or builtins.any(map(operands.shape_of, results)):
            raise CompileError("a combining function must return one scalar for each tile that it combines")
        what = "the combining function's result"
        builder.exit(
            label, _values([operands.to_stored(x, t.dtype, what) for x, t in zip(results, tiles, strict=True)])
        )
    return without_branches(region, label), label


def _emit(kind: str, combine: Combine, tiles: list[Tile], shape: tuple[int, ...], **attrs: Any) -> list[Tile]:
    region, label = _combiner(combine, tiles)
    types = [(value.dtype, shape) for value in _values(tiles)]
    results = iter(trace.current().builder.emit(kind, _values(tiles), types, [region], label=label, **attrs).results)
    return [composite.from_values(tile.dtype, shape, results) for tile in tiles]


def _reduce(combine: Combine, given: Sequence[Any], axis: Axes, keepdims: bool, commutative: bool = True) -> list[Tile]:
    tiles = _same_shape(given)
    shape = tiles[0].shape
    named = range(len(shape)) if axis is None else operands.as_tuple(axis)
    axes = tuple(sorted(operands.axis_number(each, len(shape)) for each in named))
    if len(set(axes)) != len(axes):
        raise CompileError(f"{axis} names an axis twice")
    kept = tuple(1 if i in axes else size for i, size in enumerate(shape))
    if kept != shape:
        # A complex product is commutative only until it is fused and rounded, and copies of it must agree exactly.
        exact = commutative and builtins.all(tile.dtype.is_real for tile in tiles)
        tiles = _emit("reduce", combine, tiles, kept, axes=axes, commutative=exact)
    final = kept if keepdims else tuple(size for i, size in enumerate(shape) if i not in axes)
    return [tile.reshape(final) for tile in tiles]


def _scan(combine: Combine, given: Sequence[Any], axis: int | None) -> list[Tile]:
    tiles = _same_shape([shapes.reshape(tile, -1) for tile in given] if axis is None else given)
    return _emit("scan", combine, tiles, tiles[0].shape, axis=operands.axis_number(axis or 0, tiles[0].ndim))


def _same_shape(tiles: Sequence[Any]) -> list[Tile]:
    shape = operands.common_shape(*map(operands.shape_of, tiles))
    return [shapes.broadcast_to(tile, shape) for tile in tiles]


def _values(tiles: Sequence[Tile]) -> list[Value]:
    return [value for tile in tiles for value in composite.values_of(tile)]


def _row(name: str) -> Combine:
    return lambda a, b: [arithmetic.elementwise(name, a[0], b[0])]


def _user(function: Callable[[Any, Any], Any], several: bool) -> Combine:
    call = trace.current().call
    if several:
        return lambda a, b: operands.as_tuple(call(function, tuple(a), tuple(b)))
    return lambda a, b: [call(function, a[0], b[0])]


def _accumulating(x: Any) -> Tile:
    return arithmetic.promoted(x, dtypes.accumulator(operands.common_type(x)))


def _widened(x: Any) -> Tile:
    dtype = dtypes.require_numeric(operands.common_type(x))
    if not dtype.is_real:
        raise TypeError("complex numbers have no order")
    return arithmetic.promoted(x, dtypes.widened(dtype))


def reduce(fn: Callable[[Any, Any], Any], tile: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Combine elements, in order, with an associative `fn(a, b)`. Given a tuple of tiles, `fn` works on tuples."""
    several = isinstance(tile, tuple)
    results = _reduce(_user(fn, several), operands.as_tuple(tile), axis, keepdims, commutative=False)
    return tuple(results) if several else results[0]


def scan(fn: Callable[[Any, Any], Any], tile: Any, axis: int | None = None) -> Any:
    """Each element combined with all before it by an associative `fn(a, b)`. Tuples work as in `reduce`."""
    several = isinstance(tile, tuple)
    results = _scan(_user(fn, several), operands.as_tuple(tile), axis)
    return tuple(results) if several else results[0]


@on_tensors
def sum(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The sum, in float32 or int32 at least."""
    return _reduce(_row("add"), [_accumulating(x)], axis, keepdims)[0]


@on_tensors
def prod(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The product, in float32 or int32 at least."""
    return _reduce(_row("mul"), [_accumulating(x)], axis, keepdims)[0]


@on_tensors
def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The mean of all elements along `axis`, filled ones too."""
    total = sum(arithmetic.promoted(x, operands.common_type(x, 1.0)), axis, keepdims=keepdims)
    return total * (total.size / operands.to_tile(x).size)


@on_tensors
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The least element, or NaN if there is one."""
    return arithmetic.promoted(_reduce(_row("minimum"), [_widened(x)], axis, keepdims)[0], operands.common_type(x))


@on_tensors
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The greatest element, or NaN if there is one."""
    return arithmetic.promoted(_reduce(_row("maximum"), [_widened(x)], axis, keepdims)[0], operands.common_type(x))


@on_tensors
def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """Whether any element is true."""
    return _reduce(_row("or"), [arithmetic.astype(x, dtypes.bool_)], axis, keepdims)[0]


@on_tensors
def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """Whether every element is true."""
    return _reduce(_row("and"), [arithmetic.astype(x, dtypes.bool_)], axis, keepdims)[0]


def first_extreme(better: Callable[[Any, Any], Any], a: Sequence[Tile], b: Sequence[Tile]) -> tuple[Tile, Tile]:
    """Of two (value, position) pairs, the better value's; a NaN is best, and the lower position breaks ties."""
    (x, i), (y, j) = a, b
    x_wins, y_wins = better(x, y) | ((x != x) & (y == y)), better(y, x) | ((y != y) & (x == x))
    first = x_wins | (~y_wins & (i < j))
    return arithmetic.where(first, x, y), arithmetic.where(first, i, j)


def _position(better: Callable[[Any, Any], Any], x: Any, axis: int | None, keepdims: bool) -> Tile:
    tile = _widened(x)
    if axis is None:
        places = shapes.arange(tile.size).reshape(tile.shape)
    else:
        places = shapes.positions(tile.shape, operands.axis_number(axis, tile.ndim))
    found = _reduce(lambda a, b: first_extreme(better, a, b), [tile, places.astype(dtypes.int32)], axis, keepdims)
    return found[1].astype(dtypes.int64)


@on_tensors
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> TileOrTensor:
    """The position of the first NaN, or else of the first least element."""
    return _position(operator.lt, x, axis, keepdims)


@on_tensors
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> TileOrTensor:
    """The position of the first NaN, or else of the first greatest element."""
    return _position(operator.gt, x, axis, keepdims)


def cumsum(x: Any, axis: int | None = None) -> TileOrTensor:
    """Running sums, in float32 or int32 at least."""
    return _scan(_row("add"), [_accumulating(x)], axis)[0]


def cumprod(x: Any, axis: int | None = None) -> TileOrTensor:
    """Running products, in float32 or int32 at least."""
    return _scan(_row("mul"), [_accumulating(x)], axis)[0]

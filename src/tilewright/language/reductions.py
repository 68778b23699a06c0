"""Reductions and scans of tiles."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.axes import Axes
from tilewright.errors import CompileError
from tilewright.hints import TileOrTensor
from tilewright.ir.core import Label, Region, Value
from tilewright.ir.ops.tiles import Combining, Reduce, Scan
from tilewright.ir.predicate import without_branches
from tilewright.language import arithmetic, composite, conversions, functions, operands, shapes, trace
from tilewright.language.dispatch import also_on_tensors, on_tensors
from tilewright.language.tile import Tile

Combine = Callable[[Sequence[Tile], Sequence[Tile]], Sequence[Any]]


def _combiner(combine: Combine, tiles: list[Tile]) -> tuple[Region, Label]:
    """Trace `combine` on two scalars of each tile's type, into a region that exits to the label."""
    builder = trace.current().builder
    label = Label()
    with builder.inside(Region([Value(value.dtype) for value in _values(tiles) * 2])) as region:
        params = iter(region.params)
        earlier = [composite.from_values(tile.dtype, (), params) for tile in tiles]
        later = [composite.from_values(tile.dtype, (), params) for tile in tiles]
        results = combine(earlier, later)
        if len(results) != len(tiles) or builtins.any(map(operands.shape_of, results)):
            raise CompileError("a combining function must return one scalar for each tile that it combines")
        what = "the combining function's result"
        converted = [conversions.to_stored(x, tile.dtype, what) for x, tile in zip(results, tiles, strict=True)]
        builder.exit(label, _values(converted))
    return without_branches(region, label), label


def _insert(op: Combining, tiles: list[Tile], shape: tuple[int, ...]) -> list[Tile]:
    """Append `op`, and group its results as the leaves of `tiles` are grouped."""
    trace.current().builder.insert(op, [(value.dtype, shape) for value in op.tiles])
    results = iter(op.results)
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
        region, label = _combiner(combine, tiles)
        tiles = _insert(Reduce(_values(tiles), region, label, axes, commutative=exact), tiles, kept)
    final = kept if keepdims else tuple(size for i, size in enumerate(shape) if i not in axes)
    return [tile.reshape(final) for tile in tiles]


def _scan(combine: Combine, given: Sequence[Any], axis: int | None) -> list[Tile]:
    tiles = _same_shape([shapes.reshape(tile, -1) for tile in given] if axis is None else given)
    axis = operands.axis_number(axis or 0, tiles[0].ndim)
    region, label = _combiner(combine, tiles)
    return _insert(Scan(_values(tiles), region, label, axis), tiles, tiles[0].shape)


def _same_shape(tiles: Sequence[Any]) -> list[Tile]:
    shape = operands.common_shape(*map(operands.shape_of, tiles))
    return [shapes.broadcast_to(tile, shape) for tile in tiles]


def _values(tiles: Sequence[Tile]) -> list[Value]:
    return [value for tile in tiles for value in composite.values_of(tile)]


def _elementwise(name: str) -> Combine:
    return lambda a, b: [functions.elementwise(name, a[0], b[0])]


def _inlined(function: Callable[[Any, Any], Any], is_tuple: bool) -> Combine:
    call = trace.current().call
    if is_tuple:
        return lambda a, b: operands.as_tuple(call(function, tuple(a), tuple(b)))
    return lambda a, b: [call(function, a[0], b[0])]


def _to_accumulator(x: Any) -> Tile:
    return conversions.promoted(x, dtypes.accumulator(operands.common_type(x)))


def _to_comparable(x: Any) -> Tile:
    dtype = dtypes.require_numeric(operands.common_type(x))
    if not dtype.is_real:
        raise TypeError("complex numbers have no order")
    return conversions.promoted(x, dtypes.widened(dtype))


def reduce(fn: Callable[[Any, Any], Any], tile: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """Combine elements, in order, with an associative `fn(a, b)`. Given a tuple of tiles, `fn` works on tuples."""
    is_tuple = isinstance(tile, tuple)
    results = _reduce(_inlined(fn, is_tuple), operands.as_tuple(tile), axis, keepdims, commutative=False)
    return tuple(results) if is_tuple else results[0]


def scan(fn: Callable[[Any, Any], Any], tile: Any, axis: int | None = None) -> Any:
    """Each element combined with all before it by an associative `fn(a, b)`. Tuples work as in `reduce`."""
    is_tuple = isinstance(tile, tuple)
    results = _scan(_inlined(fn, is_tuple), operands.as_tuple(tile), axis)
    return tuple(results) if is_tuple else results[0]


@on_tensors
def sum(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The sum, in float32 or int32 at least."""
    return _reduce(_elementwise("add"), [_to_accumulator(x)], axis, keepdims)[0]


@on_tensors
def prod(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The product, in float32 or int32 at least."""
    return _reduce(_elementwise("mul"), [_to_accumulator(x)], axis, keepdims)[0]


@on_tensors
def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The mean of all elements along `axis`, filled ones too."""
    total = sum(conversions.promoted(x, operands.common_type(x, 1.0)), axis, keepdims=keepdims)
    return total * (total.size / conversions.to_tile(x).size)


@on_tensors
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The least element, or NaN if there is one."""
    return conversions.promoted(
        _reduce(_elementwise("minimum"), [_to_comparable(x)], axis, keepdims)[0], operands.common_type(x)
    )


@on_tensors
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """The greatest element, or NaN if there is one."""
    return conversions.promoted(
        _reduce(_elementwise("maximum"), [_to_comparable(x)], axis, keepdims)[0], operands.common_type(x)
    )


@on_tensors
def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """Whether any element is true."""
    return _reduce(_elementwise("or"), [conversions.astype(x, dtypes.bool_)], axis, keepdims)[0]


@on_tensors
def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> TileOrTensor:
    """Whether every element is true."""
    return _reduce(_elementwise("and"), [conversions.astype(x, dtypes.bool_)], axis, keepdims)[0]


def only_hit(x: Tile, hit: Tile, axes: tuple[int, ...]) -> Tile:
    """Reduce `axes` to the one element along them where `hit` holds. It keeps its bits."""

    def combine(a: Sequence[Tile], b: Sequence[Tile]) -> list[Tile]:
        return [a[0] | b[0], *(arithmetic.where(a[0], *pair) for pair in zip(a[1:], b[1:], strict=True))]

    hits, *leaves = _reduce(combine, [hit.broadcast_to(x.shape), *x._leaves], axes, keepdims=False)
    return composite.assemble(x.dtype, hits.shape, leaves)


def _position(extreme: str, x: Any, axis: int | None, keepdims: bool) -> Tile:
    """Find the extreme and then its first place, in under half the instructions of one reduction over pairs."""
    tile = _to_comparable(x)
    if axis is None:
        places = shapes.arange(tile.size).reshape(tile.shape)
    else:
        places = shapes.positions(tile.shape, operands.axis_number(axis, tile.ndim))
    (best,) = _reduce(_elementwise(extreme), [tile], axis, keepdims=True)
    last = tile.size // best.size - 1  # there is always a hit, and this keeps the result's range for the proofs
    hits = arithmetic.where((tile == best) | (tile != tile), places.astype(dtypes.int32), last)
    return _reduce(_elementwise("minimum"), [hits], axis, keepdims)[0].astype(dtypes.int64)


@on_tensors
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> TileOrTensor:
    """The position of the first NaN, or else of the first least element."""
    return _position("minimum", x, axis, keepdims)


@on_tensors
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> TileOrTensor:
    """The position of the first NaN, or else of the first greatest element."""
    return _position("maximum", x, axis, keepdims)


@also_on_tensors
def cumsum(x: Any, axis: int | None = None) -> TileOrTensor:
    """Running sums, with the type that `tw.sum` gives. With no `axis`, they run through all elements, flattened."""
    return _scan(_elementwise("add"), [_to_accumulator(x)], axis)[0]


@also_on_tensors
def cumprod(x: Any, axis: int | None = None) -> TileOrTensor:
    """Running products, as `tw.cumsum` gives sums."""
    return _scan(_elementwise("mul"), [_to_accumulator(x)], axis)[0]

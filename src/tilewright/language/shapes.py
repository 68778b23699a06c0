"""Making tiles and rearranging them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from tilewright import dtypes
from tilewright.axes import expand_key
from tilewright.errors import CompileError
from tilewright.hints import TileOrTensor
from tilewright.ir.core import Shape, Value
from tilewright.ir.ops.tiles import Arange, Broadcast, Permute, Slice, Take
from tilewright.ir.ops.values import Cast
from tilewright.language import arithmetic, conversions, operands, trace
from tilewright.language.dispatch import also_on_tensors, on_tensors
from tilewright.language.tile import Composite, Tile
from tilewright.language.trace import Function

_MAX_STACKED_SLICES = 8  # with more, one trip through shared memory for each part is cheaper


def _leafwise(function: Function) -> Function:
    """Extend a function that only rearranges its first argument's elements to tiles whose elements have parts."""

    @functools.wraps(function)
    def rearrange(x: Any, *args: Any, **options: Any) -> Tile:
        x = conversions.to_tile(x)
        if not isinstance(x, Composite):
            return function(x, *args, **options)
        leaves = tuple(function(leaf, *args, **options) for leaf in x._leaves)
        sample = leaves[0] if leaves else function(zeros(x.shape), *args, **options)
        return Composite(x.dtype, sample.shape, leaves)

    return cast(Function, rearrange)


def full(shape: Any, value: Any, dtype: Any = None) -> Tile:
    return broadcast_to(value if dtype is None else conversions.astype(value, dtype), shape)


def zeros(shape: Any, dtype: Any = None) -> Tile:
    return full(shape, 0, dtypes.float32 if dtype is None else dtype)


def ones(shape: Any, dtype: Any = None) -> Tile:
    return full(shape, 1, dtypes.float32 if dtype is None else dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tile:
    if stop is None:
        start, stop = 0, start
    span = range(*(operands.constant_int(bound, "a bound of tw.arange") for bound in (start, stop, step)))
    steps = Tile(trace.current().builder.shared(Arange(), dtypes.int64, operands.tile_shape(len(span))))
    return conversions.astype(steps * span.step + span.start, dtype or dtypes.int64)


def positions(shape: tuple[int, ...], axis: int) -> Tile:
    """Give each element's coordinate along `axis`, in a tile that broadcasts to `shape`."""
    return reshape(arange(shape[axis]), tuple(size if i == axis else 1 for i, size in enumerate(shape)))


@on_tensors
@_leafwise
def broadcast_to(x: Any, shape: Any) -> Tile:
    """`x` repeated along new leading axes and along axes of size 1."""
    value = operands.to_value(x)
    shape = operands.tile_shape(shape)
    if operands.common_shape(value.shape, shape) != shape:
        raise CompileError(f"a tile of shape {value.shape} does not broadcast to {shape}")
    return Tile(trace.current().builder.broadcast(value, shape))


@on_tensors
@_leafwise
def reshape(x: Any, shape: Any) -> Tile:
    """The same elements, in row-major order, with another shape. One size may be -1."""
    value = operands.to_value(x)
    sizes = [operands.constant_int(size, "a tile's size") for size in operands.as_tuple(shape)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = value.size // math.prod(size for size in sizes if size != -1)
    if math.prod(sizes) != value.size:
        raise CompileError(f"reshape must preserve the tile's size: {value.shape} cannot become {shape}")
    return Tile(trace.current().builder.reshape(value, operands.tile_shape(sizes)))


@on_tensors
@_leafwise
def permute(x: Any, order: Any) -> Tile:
    """The tile whose axis i is axis `order[i]` of `x`."""
    value = operands.to_value(x)
    order = operands.axis_order(order, len(value.shape))
    shape = tuple(value.shape[axis] for axis in order)
    moved = [axis for axis in order if value.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Tile(trace.current().builder.shared(Permute(value, order), value.dtype, shape))


@_leafwise
def sliced(x: Tile, key: Any) -> Tile:
    """NumPy's basic indexing, with constants."""
    spans: list[range] = []
    shape = []
    for entry in expand_key(key, x.ndim):
        if entry is None:
            shape.append(1)
            continue
        whole = range(x.shape[len(spans)])
        if isinstance(entry, slice):
            given = (entry.start, entry.stop, entry.step)
            bounds = [None if bound is None else operands.constant_int(bound, "a tile's slice") for bound in given]
            spans.append(whole[slice(*bounds)])
            shape.append(len(spans[-1]))
        else:
            at = operands.constant_int(entry, "an index into a tile")
            if not -len(whole) <= at < len(whole):
                raise CompileError(f"index {at} is out of range for a tile's axis of size {len(whole)}")
            spans.append(range(whole[at], whole[at] + 1))
    sizes = operands.tile_shape([len(span) for span in spans])
    value = _enough_of(operands.to_value(x), spans)
    starts = tuple(span.start for span in spans)
    steps = tuple(span.step if len(span) > 1 else 1 for span in spans)
    if sizes != value.shape or any(starts):
        value = trace.current().builder.shared(Slice(value, starts, steps), value.dtype, sizes)
    return reshape(Tile(value), shape)


def _enough_of(value: Value, spans: Sequence[range]) -> Value:
    """The tile, or a cheaper one that ends sooner, and has the same elements at these positions."""
    tracing = trace.current()
    if value in tracing.prefixes:
        axis, first = tracing.prefixes[value]
        if (prefix := first(max(spans[axis][0], spans[axis][-1]) + 1)) is not None:
            return operands.to_value(prefix)
    elif isinstance(value.op, Cast) and value.dtype.is_integer:
        source = _enough_of(value.op.source, spans)
        return value if source is value.op.source else tracing.builder.cast(source, value.dtype)
    return value


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@_leafwise
def taken(x: Tile, at: Tile, axis: int) -> Tile:
    """The elements at positions along `axis`, which are not checked. Along the other axes, `x` and `at` broadcast."""
    builder = trace.current().builder
    shape = operands.common_shape(with_size(x.shape, axis, 1), at.shape)
    value = operands.to_value(x)
    if isinstance(value.op, Broadcast) and (not value.op.source.shape or value.op.source.shape[axis] == 1):
        return broadcast_to(Tile(value.op.source), shape)
    if x.shape[axis] == 1:
        return broadcast_to(x, shape)
    places = [at if each == axis else positions(x.shape, each) for each in range(x.ndim)]
    indices = [builder.broadcast(operands.to_value(place, dtypes.int32), shape) for place in places]
    return Tile(builder.shared(Take(value, indices), value.dtype, shape))


def selected(parts: Sequence[Tile], number: Tile, where: Callable[[Tile, Tile, Tile], Tile]) -> Tile:
    """The part that `number` names, by a tree of selects on its bits. A number out of range gives any part."""
    level, bit = list(parts), 1
    while len(level) > 1:
        is_set = (number & bit) != 0
        unpaired = level[-1:] if len(level) % 2 else []
        level = [where(is_set, high, low) for low, high in zip(level[::2], level[1::2], strict=False)] + unpaired
        bit *= 2
    return level[0]


@also_on_tensors
def stack(tiles: Sequence[Any], axis: int = 0) -> TileOrTensor:
    """Tiles or tensors of one shape, joined along a new axis."""
    parts = [conversions.to_tile(tile) for tile in tiles]
    if not parts or any(part.shape != parts[0].shape for part in parts):
        raise CompileError(f"stack needs tiles of one shape, not {[part.shape for part in parts]}")
    axis = operands.axis_number(axis, parts[0].ndim + 1)
    before, after = parts[0].shape[:axis], parts[0].shape[axis:]
    shape = operands.tile_shape((*before, len(parts), *after))
    # As selects, this costs nothing where the new axis lies within a thread, and needs no exchange where not.
    return selected([reshape(part, (*before, 1, *after)) for part in parts], positions(shape, axis), arithmetic.where)


@also_on_tensors
def concatenate(tiles: Sequence[Any], axis: int | None = 0) -> TileOrTensor:
    """Tiles or tensors joined along an axis, or flattened and joined if that is None."""
    parts = [conversions.to_tile(tile) for tile in tiles]
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    if not parts:
        raise CompileError("concatenate needs at least one tile")
    axis = operands.axis_number(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise CompileError(f"tiles of shapes {[part.shape for part in parts]} do not join along axis {axis}")
    sizes = [part.shape[axis] for part in parts]
    shape = operands.tile_shape(with_size(parts[0].shape, axis, sum(sizes)))
    unit = min(size & -size for size in sizes)  # the largest power of two that divides them all
    are_powers_of_two = all(size.bit_count() == 1 for size in (*sizes, shape[axis]))
    if are_powers_of_two or shape[axis] // unit <= max(len(parts), _MAX_STACKED_SLICES):
        leading = [slice(None)] * axis
        equal = [
            sliced(part, (*leading, slice(start, start + unit)))
            for part, size in zip(parts, sizes, strict=True)
            for start in range(0, size, unit)
        ]
        return reshape(stack(equal, axis), shape)
    position = positions(shape, axis)
    joined = taken(parts[0], position, axis)
    for part, start in zip(parts[1:], itertools.accumulate(sizes), strict=False):
        joined = arithmetic.where(position >= start, taken(part, position - start, axis), joined)
    return joined

"""Appends operations to a region, folding constants and identities on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewright.dtypes import DType, bool_, int32, int64, literal
from tilewright.errors import Location
from tilewright.ir.core import AnyOp, Label, Op, Region, Shape, Type, Value, types_of
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.ops.control import Exit, For, If, Loop, Scope
from tilewright.ir.ops.memory import View
from tilewright.ir.ops.threads import Join, Pick
from tilewright.ir.ops.tiles import Broadcast, Reduce, Reshape
from tilewright.ir.ops.values import Apply, Bitcast, Cast, Const, LaunchArgument, Pointwise
from tilewright.ir.roots import Argument

Operand = Value | int | float
_FOLDABLE = (Pointwise, Pick, Join)


def _binary(kind: str) -> Callable[[Builder, Operand, Operand], Value]:
    return lambda builder, a, b: builder.apply(kind, a, b)


class Builder:
    """With `share`, a pure operation that an enclosing region already holds is not made again."""

    def __init__(self, region: Region, *, share: bool = True) -> None:
        self.region = region
        self.location: Location | None = None
        self.on_emit: Callable[[], None] = lambda: None
        self._share = share
        self._known: list[dict[Any, Value]] = [{}]

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        outer = self.region
        self.region = region
        self._known.append({})
        try:
            yield region
        finally:
            self._known.pop()
            self.region = outer

    def recall(self, key: Any) -> Value | None:
        """The value remembered under `key`, if it is in reach from here."""
        for known in reversed(self._known):
            if (value := known.get(key)) is not None:
                return value
        return None

    def remember(self, key: Any, value: Value) -> Value:
        self._known[-1][key] = value
        return value

    def insert(self, op: AnyOp, types: Sequence[Type] = ()) -> AnyOp:
        """Append an operation, and give it results of these types."""
        op.location = self.location
        op.results = [Value(dtype, shape, op) for dtype, shape in types]
        self.region.ops.append(op)
        self.on_emit()
        return op

    def result(self, op: Op, dtype: DType, shape: Shape = ()) -> Value:
        """Append an operation that has one result."""
        return self.insert(op, [(dtype, shape)]).result

    def shared(self, op: Op, dtype: DType, shape: Shape = ()) -> Value:
        """The result of an operation that has no effects: a constant, an equal one's result, or else its own."""
        operands = op.operands
        if isinstance(op, _FOLDABLE) and all(isinstance(x.op, Const) for x in operands):
            op.add_result(dtype, shape)
            with np.errstate(all="ignore"):
                folded = EVALUATORS[op.kind](op, *(x.op.value[None] for x in operands if isinstance(x.op, Const)))
            return self.table(folded[0], dtype)
        if not self._share:
            return self.result(op, dtype, shape)
        key = (op.kind, *operands, dtype, shape, *op.attributes.values())
        known = self.recall(key)
        return self.remember(key, self.result(op, dtype, shape)) if known is None else known

    def const(self, number: Any, dtype: DType = int32) -> Value:
        return self.table(literal(number, dtype), dtype)

    def table(self, numbers: Any, dtype: DType = int32) -> Value:
        """A constant for each register, or just one."""
        array = np.asarray(numbers, dtype.numpy)
        if array.size == 1:
            array = array.reshape(())
        key = (dtype, array.tobytes())
        known = self.recall(key) if self._share else None
        return self.remember(key, self.result(Const(array), dtype, array.shape)) if known is None else known

    def argument(self, which: Argument, dtype: DType = int64) -> Value:
        return self.shared(LaunchArgument(which), dtype)

    def apply(self, kind: str, *operands: Operand) -> Value:
        """An element-wise operation. Python numbers take the type of the other operands."""
        typed = operands[1:] if kind == "where" else operands
        dtype = next((x.dtype for x in typed if isinstance(x, Value)), int32)
        args = [x if isinstance(x, Value) else self.const(x, dtype) for x in operands]
        if shape := _widest_shape(args):
            args = [_unsplat(arg) for arg in args]
        result = self._identity(kind, args)
        if result is None:
            inner = shape and _widest_shape(args)
            result = self.shared(Apply(kind, args), ELEMENTWISE[kind].result_type(dtype), inner)
        return self.broadcast(result, shape)

    def _identity(self, kind: str, args: list[Value]) -> Value | None:
        if kind == "where":
            return self._select_identity(*args)
        if len(args) != 2 or args[0].dtype.is_float:
            return None
        x, y = args
        if x.constant is not None and kind in ("add", "mul", "and", "or", "xor"):
            x, y = y, x
        number = y.constant
        if x is y and kind in ("minimum", "maximum", "and", "or"):
            return x
        if number is None or x.constant is not None:
            return None
        ones = -1 if y.dtype.kind == "int" else y.dtype.limits[1]
        neutral = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "floordiv": 1, "and": ones}
        if neutral.get(kind) == number:
            return x
        if {"mul": 0, "and": 0, "or": ones}.get(kind) == number:
            return y
        if kind in ("floordiv", "mod") and number > 0 and number.bit_count() == 1:
            return self.shr(x, number.bit_length() - 1) if kind == "floordiv" else self.and_(x, number - 1)
        return None

    def _select_identity(self, condition: Value, a: Value, b: Value) -> Value | None:
        if a is b:
            return a
        if condition.constant is not None:
            return a if condition.constant else b
        if b is condition or b.constant is False:
            return self.and_(condition, a)
        if a is condition or a.constant is True:
            return self.or_(condition, b)
        return None

    add, sub, mul = _binary("add"), _binary("sub"), _binary("mul")
    and_, or_, xor = _binary("and"), _binary("or"), _binary("xor")
    shl, shr, floordiv, mod = _binary("shl"), _binary("shr"), _binary("floordiv"), _binary("mod")
    lt, le, eq, ne = _binary("lt"), _binary("le"), _binary("eq"), _binary("ne")
    minimum, maximum = _binary("minimum"), _binary("maximum")

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.apply("where", condition, a, b)

    def true(self) -> Value:
        return self.const(True, bool_)

    def cast(self, value: Value, dtype: DType) -> Value:
        if isinstance(value.op, Cast) and _keeps_every_value(value.op.source.dtype, value.dtype, dtype):
            value = value.op.source
        if value.dtype is dtype:
            return value
        inner = _unsplat(value)
        return self.broadcast(self.shared(Cast(inner), dtype, inner.shape), value.shape)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.shared(Bitcast(value), dtype, value.shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        if isinstance(value.op, Reshape):
            value = value.op.source
        if value.shape == shape:
            return value
        inner = _unsplat(value)
        return self.shared(Reshape(value), value.dtype, shape) if inner.shape else self.broadcast(inner, shape)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        value = _unsplat(value)
        if value.shape:
            value = self.reshape(value, (1,) * (len(shape) - len(value.shape)) + value.shape)
        return value if value.shape == shape else self.shared(Broadcast(value), value.dtype, shape)

    def reduce(self, kind: str, tile: Value, axes: Sequence[int]) -> Value:
        """Combine along `axes`, which keep a length of 1, by a commutative element-wise operation."""
        is_idle = all(tile.shape[axis] == 1 for axis in axes)
        return tile if is_idle else self.reduce_together([kind], [tile], axes).result

    def reduce_together(self, kinds: Sequence[str], tiles: Sequence[Value], axes: Sequence[int]) -> Reduce:
        """One reduction of several tiles of one shape, each by its own operation."""
        shape, label = tuple(1 if axis in axes else size for axis, size in enumerate(tiles[0].shape)), Label()
        with self.inside(Region([Value(tile.dtype) for tile in (*tiles, *tiles)])) as combine:
            self.exit(label, [self.apply(kind, *combine.params[i :: len(tiles)]) for i, kind in enumerate(kinds)])
        reduce = Reduce(list(tiles), combine, label, tuple(axes), commutative=True)
        return self.insert(reduce, [(tile.dtype, shape) for tile in tiles])

    def coordinates_in(self, window: View, starts: Sequence[Value], indices: Sequence[Value]) -> list[Value]:
        """Where the element at these indices of a view lies in its tensor, if the view begins at `starts`."""
        coordinates = list(starts)
        for axis, step, index in zip(window.axes, window.steps, indices, strict=True):
            if axis is not None:
                coordinates[axis] = self.add(coordinates[axis], self.mul(index, step))
        return coordinates

    def exit(self, target: Label, values: Sequence[Value] = ()) -> Exit:
        return self.insert(Exit(list(values), target))

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = lambda: None,
    ) -> list[Value]:
        """An `if` whose two sides are built by calling these functions, which return the sides' results."""
        if condition.constant is not None:
            taken = then if condition.constant else otherwise
            return list(taken() or ())
        label = Label()
        regions = [Region(), Region()]
        for region, build in zip(regions, (then, otherwise), strict=True):
            with self.inside(region):
                values = self.exit(label, build() or ()).values
        return list(self.insert(If(condition, regions[0], regions[1], label), types_of(values)).results)

    def count(
        self,
        start: Value,
        stop: Value,
        initial: Sequence[Value],
        body: Callable[..., Sequence[Value] | None],
        step: int = 1,
    ) -> list[Value]:
        """A `for` whose body is built by `body(index, *carried)`, which returns the next carried values."""
        label = Label()
        region = Region([Value(v.dtype, v.shape) for v in (start, *initial)])
        with self.inside(region):
            self.exit(label, body(*region.params) or ())
        return list(self.insert(For(start, stop, list(initial), region, label, step), types_of(initial)).results)

    def repeat(self, initial: Sequence[Value], body: Callable[..., tuple[Value, Sequence[Value]]]) -> list[Value]:
        """A loop whose `body(*carried)` gives whether to go round again, and the next values, which are its results."""
        done, again = Label(), Label()
        scope = Region()
        trip = Region([Value(v.dtype, v.shape) for v in initial])
        with self.inside(trip):
            going, values = body(*trip.params)
            sides = [Region(), Region()]
            for side, target in zip(sides, (again, done), strict=True):
                with self.inside(side):
                    self.exit(target, values)
            self.insert(If(going, sides[0], sides[1], Label()))
        with self.inside(scope):
            self.insert(Loop(list(initial), trip, again))
        return list(self.insert(Scope(scope, done), types_of(initial)).results)


def _keeps_every_value(source: DType, middle: DType, target: DType) -> bool:
    """Whether converting through `middle` changes nothing."""
    is_small = source.is_integer and source.size == 1 and middle.is_float and middle.size >= 2 and target.is_float
    return is_small or (source is int32 and middle is int64)


def _widest_shape(values: Sequence[Value]) -> Shape:
    widest: Shape = ()
    for value in values:  # `max` with a key takes several times as long, and every operation comes this way
        if len(value.shape) > len(widest):
            widest = value.shape
    return widest


def _unsplat(value: Value) -> Value:
    """The scalar that fills a tile, or the tile itself."""
    return value.op.source if isinstance(value.op, Broadcast) and not value.op.source.shape else value

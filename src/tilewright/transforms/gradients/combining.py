"""The reverse of reductions and scans, with any combining function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ir.core import Value
from tilewright.ir.ops.tiles import Combining, Reduce, Scan
from tilewright.ir.ops.values import Apply, Bitcast
from tilewright.ir.rewrite import Rewriter
from tilewright.language import functions, reductions, shapes, trace
from tilewright.language.arithmetic import where
from tilewright.language.tile import Tile
from tilewright.transforms.gradients import pointwise
from tilewright.transforms.gradients.activity import Activity
from tilewright.transforms.gradients.finiteness import times
from tilewright.transforms.gradients.writing import wide, zero_gradient

Gradients = dict[Value, Tile]


def pull_back(
    op: Combining, primal: dict[Value, Value], gradients: Gradients, activity: Activity
) -> list[tuple[Value, Tile]]:
    """Give the gradients of its tiles, and of the scalars that its function takes from outside."""
    tiles, results = ([Tile(primal[value]) for value in values] for values in (op.tiles, op.results))
    given = [gradients[result] if result in gradients else zero_gradient(result) for result in op.results]
    if (simple := _of_builtin(op, tiles, results[0], given)) is not None:
        return list(zip(op.tiles, simple, strict=True))
    combiner = _Combiner(op, primal, activity)
    if isinstance(op, Scan):
        of_tiles, of_scalars = combiner.pull_scan(tiles, results, given, op.axis)
    else:
        assert isinstance(op, Reduce)
        of_tiles, of_scalars = combiner.pull_reduction(tiles, given, op.axes)
    return [*zip(op.tiles, of_tiles, strict=True), *of_scalars.items()]


def _of_builtin(op: Combining, tiles: list[Tile], result: Tile, given: list[Tile]) -> list[Tile] | None:
    first, (tile, *_) = op.combine.ops[-1].operands[0].op, tiles
    is_plain = isinstance(first, Apply) and set(first.inputs) == set(op.combine.params[:: len(tiles)])
    kind = first.kind if is_plain else None
    if isinstance(op, Scan):
        is_cumsum = kind == "add" and len(tiles) == 1
        return [_flipped(_flipped(given[0], op.axis).cumsum(op.axis), op.axis)] if is_cumsum else None
    assert isinstance(op, Reduce)
    if kind == "or" and op.commutative:  # `only_hit`'s, since no function of a user's is taken to commute
        return [where(tile, gradient, 0) for gradient in given]
    if kind == "add" and len(tiles) == 1:
        return [given[0].broadcast_to(tile.shape)]
    if kind in ("minimum", "maximum") and len(tiles) == 1:
        is_hit = ~(tile > result if kind == "minimum" else tile < result)
        hits = is_hit.astype(given[0].dtype)
        return [hits * (given[0] / hits.sum(op.axes, keepdims=True))]
    return None


def _flipped(tile: Tile, axis: int) -> Tile:
    return shapes.sliced(tile, (*[slice(None)] * axis, slice(None, None, -1)))


class _Combiner:
    """A combining function f, in the recurrence y[i] = f(y[i - 1], x[i])."""

    def __init__(self, op: Combining, primal: dict[Value, Value], activity: Activity) -> None:
        *self.ops, end = op.combine.ops
        self.params, self.results, self.primal, self.activity = op.combine.params, end.operands, primal, activity
        self.slots = [slot for slot, result in enumerate(op.results) if activity.has_gradient(result)]
        own = {*self.params, *(inner.result for inner in self.ops)}
        self.outside = list(dict.fromkeys(x for inner in op.combine.ops for x in inner.operands if x not in own))

    def pull_reduction(self, xs: list[Tile], given: list[Tile], axes: Sequence[int]) -> tuple[list[Tile], Gradients]:
        """A reduction is the last element of a scan."""
        shape = xs[0].shape
        order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
        moved = [shape[axis] for axis in order]
        xs, given = ([x.permute(order).reshape(*moved[: -len(axes)], -1) for x in each] for each in (xs, given))
        last, length = xs[0].ndim - 1, xs[0].shape[-1]
        ys = reductions.scan(self._combined, tuple(xs), last)
        given = [where(shapes.arange(length) == length - 1, gradient, 0) for gradient in given]
        of_tiles, of_scalars = self.pull_scan(xs, ys, given, last)
        back = [order.index(axis) for axis in range(len(shape))]
        return [gradient.reshape(moved).permute(back) for gradient in of_tiles], of_scalars

    def pull_scan(self, xs: list[Tile], ys: list[Tile], given: list[Tile], axis: int) -> tuple[list[Tile], Gradients]:
        """The whole gradient of y[i] is given[i] plus a matrix times that of y[i + 1]: a scan too, from the end."""
        shape, count = xs[0].shape, len(xs)
        place = shapes.positions(shape, axis)
        values = self._evaluated([shapes.taken(y, (place - 1).clip(0), axis) for y in ys], xs)
        ones = {slot: shapes.ones(shape, wide(xs[slot].dtype)) for slot in self.slots}
        columns = [self._pulled(values, {slot: one}) for slot, one in ones.items()]
        following = functions.minimum(shape[axis] - place, shape[axis] - 1)  # once flipped; the first needs none
        matrix = [
            shapes.taken(column.get(self.params[slot], ones[slot] * 0), following, axis)
            for slot in self.slots
            for column in columns
        ]
        scanned = reductions.scan(self._composed, (*(_flipped(given[i], axis) for i in self.slots), *matrix), axis)
        totals = {slot: _flipped(total, axis) for slot, total in zip(self.slots, scanned, strict=False)}
        pulled = self._pulled(values, {slot: where(place > 0, total, 0) for slot, total in totals.items()})
        of_tiles = [
            where(place > 0, pulled.get(later, 0), totals.get(slot, given[slot]))
            for slot, later in enumerate(self.params[count:])
        ]
        return of_tiles, {value: pulled[value] for value in self.outside if value in pulled}

    def _composed(self, first: Sequence[Tile], second: Sequence[Tile]) -> tuple[Any, ...]:
        """Each is an affine map: a vector, and then a matrix by rows."""
        size = len(self.slots)
        rows = [second[start : start + size] for start in range(size, len(second), size)]

        def applied(column: Sequence[Tile]) -> list[Any]:
            return [sum(map(times, column[1:], row[1:]), times(column[0], row[0])) for row in rows]

        vector = [term + own for term, own in zip(applied(first[:size]), second, strict=False)]
        columns = [applied(first[size + i :: size]) for i in range(size)]
        products = (*vector, *(column[i] for i in range(size) for column in columns))
        return tuple(x.astype(old.dtype) for x, old in zip(products, first, strict=True))

    def _combined(self, earlier: Sequence[Tile], later: Sequence[Tile]) -> tuple[Tile, ...]:
        values = self._evaluated(earlier, later)
        return tuple(values[result] for result in self.results)

    def _evaluated(self, earlier: Sequence[Tile], later: Sequence[Tile]) -> dict[Value, Tile]:
        """Run the function on all elements at once."""
        copier = Rewriter(trace.current().builder)
        mapped = {value: self.primal[value] for value in self.outside}
        mapped |= {param: tile._value for param, tile in zip(self.params, (*earlier, *later), strict=True)}
        for op in self.ops:
            operands = [mapped[value] for value in op.operands]
            if isinstance(op, Bitcast):
                mapped[op.result] = copier.builder.bitcast(operands[0], op.result.dtype)
            else:
                (mapped[op.result],) = copier.rewrite(op, operands)
        return {value: Tile(copy) for value, copy in mapped.items()}

    def _pulled(self, values: dict[Value, Tile], given: dict[int, Tile]) -> Gradients:
        gradients: Gradients = {}

        def add(value: Value, term: Tile | None) -> None:
            if term is not None and self.activity.has_gradient(value):
                gradients[value] = gradients[value] + term if value in gradients else term

        for slot, gradient in given.items():
            add(self.results[slot], gradient)
        for op in reversed(self.ops):
            if op.result in gradients:
                operands = [values[value] for value in op.operands]
                terms = pointwise.pull_back(op, operands, values[op.result], gradients[op.result])
                for operand, term in zip(op.operands, terms, strict=True):
                    add(operand, term)
        return gradients

"""Where a block's tiles lie in a tensor: whether they stay inside one piece of it, and whether any two may meet."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dtypes import int64
from tilewright.ir.core import Op, Region, Value, users
from tilewright.ir.ops.control import For, If
from tilewright.ir.ops.memory import Load, MemoryAccess, Store, View, partial_axes
from tilewright.ir.ops.tiles import Arange, BlockIndex, Broadcast, Reshape, Stepped
from tilewright.ir.program import Program
from tilewright.ir.rewrite import defined_in
from tilewright.ir.roots import Root
from tilewright.safety.bounds.ranges import Ranges

Form = Counter[Value | None]  # a sum of values with constant factors; None stands for 1
Around = tuple[tuple[Op, Region], ...]  # the operations that hold one, outermost first, with the region in each
_MOST_COMPARED = 64  # stores, since every pair is


class Anchor(NamedTuple):
    """A block stays within the `size` elements from `size` times its index along a grid axis, or else from 0."""

    grid_axis: int | None
    size: int


def enclosing(body: Region, around: Around = ()) -> dict[Op, Around]:
    found = dict.fromkeys(body.ops, around)
    for op in body.ops:
        for region in op.regions:
            found |= enclosing(region, (*around, (op, region)))
    return found


def linear(value: Value, *, by_trips: bool = False) -> Form:
    """It holds modulo 2**64. With `by_trips`, a computed loop index is taken apart too."""
    form, pending = Form(), Counter({value: 1})
    while pending:
        value = max(pending, key=lambda each: each.serial)  # all that use it are done, so it comes up only once
        factor = pending.pop(value)
        if value.constant is not None:
            form[None] += factor * value.constant
        elif value.dtype is int64 and (terms := _terms(value.op, by_trips)):
            for operand, scale in terms:
                pending[operand] += factor * scale
        else:
            form[value] = factor
    return Form({leaf: count for leaf, count in form.items() if count})


def _terms(op: Op, by_trips: bool) -> list[tuple[Value, int]]:
    match op.kind, op.operands:
        case "add", [a, b]:
            return [(a, 1), (b, 1)]
        case "sub", [a, b]:
            return [(a, 1), (b, -1)]
        case "mul", [a, b] if b.constant is not None:
            return [(a, b.constant)]
        case "mul", [a, b] if a.constant is not None:
            return [(b, a.constant)]
    return [(op.value, 1)] if isinstance(op, Stepped) and by_trips else []


def placed(store: Store, axis: int, *, by_trips: bool = False) -> tuple[Form, int]:
    """The coordinate of a tile's first element along an axis of the tensor, and the distance to its last."""
    window = store.window
    form = linear(window.starts[axis], by_trips=by_trips)
    if axis not in window.axes:
        return form, 0
    own = window.axes.index(axis)
    step = window.steps[own]
    form.update({leaf: count * step for leaf, count in linear(store.offsets[own], by_trips=by_trips).items()})
    return form, (store.shape[own] - 1) * step


def anchor_of(stores: Sequence[Store], axis: int, ranges: Ranges) -> Anchor | None:
    first, *others = (_anchor(store, axis, ranges) for store in stores)
    return first if all(other == first for other in others) else None


def _anchor(store: Store, axis: int, ranges: Ranges) -> Anchor | None:
    form, span = placed(store, axis)
    low, high, blocks = min(span, 0), max(span, 0), []
    for leaf, count in form.items():
        if leaf is not None and isinstance(leaf.op, BlockIndex):
            blocks.append(Anchor(leaf.op.axis, count))
        else:
            ends = [count * end for end in ((1, 1) if leaf is None else ranges.of(leaf))]
            low, high = low + min(ends), high + max(ends)
    anchor, *others = blocks or [Anchor(None, span + 1)]
    return anchor if not others and low >= 0 and high < anchor.size else None


def touch_once(program: Program, stores: Sequence[Store]) -> bool:
    """Whether a block surely reaches no element twice through these."""
    if len(stores) > _MOST_COMPARED:
        return False
    around = enclosing(program.body)
    are_apart = all(_are_apart(a, b, around) for a, b in itertools.combinations(stores, 2))
    loops = {store: [op for op, _ in around[store] if isinstance(op, For)] for store in stores}
    return are_apart and all(_moves_on(store, loop, loops[store][0]) for store in stores for loop in loops[store])


def _are_apart(a: Store, b: Store, around: dict[Op, Around]) -> bool:
    """Whether they are in different sides of a branch, or a constant distance apart. No loop may hold both."""
    for (op, side), (other, other_side) in zip(around[a], around[b], strict=False):
        if op is not other:
            break
        if not isinstance(op, If) or side is not other_side:
            return isinstance(op, If)
    for axis in range(a.root.ndim):
        (form, span), (other_form, other_span) = placed(a, axis), placed(b, axis)
        form.subtract(other_form)
        gap = form.pop(None, 0)
        is_after, is_before = gap + min(span, 0) > max(other_span, 0), gap + max(span, 0) < min(other_span, 0)
        if not any(form.values()) and (is_after or is_before):
            return True
    return False


def _moves_on(store: Store, loop: For, outermost: For) -> bool:
    """Whether along some axis each trip moves the tile by at least its size, and nothing else moves it."""
    varying = defined_in(outermost)
    for op in outermost.body.walk():
        if not op.effects and not op.regions and varying.isdisjoint(op.operands):
            varying.difference_update(op.results)
    for axis in range(store.root.ndim):
        form, span = placed(store, axis, by_trips=True)
        stride = abs(form.pop(loop.index, 0) * loop.step)
        if stride > abs(span) and varying.isdisjoint((*form, loop.start)):
            return True
    return False


def conjuncts(condition: Value) -> list[Value]:
    found, pending = {}, [condition]
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = value.op.kind != "and"
            pending += [] if found[value] else value.op.operands
    return [value for value, is_leaf in found.items() if is_leaf]


def split_output_around(program: Program, name: str) -> Root | None:
    """The output with splits, if there is one, whose `load_like` is the only access to this input.

    Such a tile may reach into the next piece, but a select then discards that part, so its gradient there is zero.
    """
    loads = [op for op in program.body.find(MemoryAccess) if op.root.name == name]
    if len(loads) != 1 or not isinstance(load := loads[0], Load) or partial_axes(load.window):
        return None
    readers = users(program.body).get(load.result, [])
    is_selected = len(readers) == 1 and readers[0].kind == "where" and readers[0].operands[1] is load.result
    if not is_selected or load.window.axes != tuple(range(load.root.ndim)) or set(load.window.steps) != {1}:
        return None
    for piece in (view for view in program.body.find(View) if view.axes == load.window.axes):
        is_there = piece.is_piece and (piece.starts, piece.root.piece) == (load.offsets, load.shape)
        if is_there and piece.root.splits and any(_bounds_rows(x, piece) for x in conjuncts(readers[0].operands[0])):
            return piece.root
    return None


def _bounds_rows(condition: Value, piece: View) -> bool:
    """Whether it is `row < the piece's extent`, for the tile's own rows."""
    while isinstance(condition.op, Broadcast):
        condition = condition.op.source
    if condition.op.kind != "lt":
        return False
    rows, extent = condition.op.operands
    is_column = rows.shape == (rows.size, *[1] * (piece.root.ndim - 1))
    counts = isinstance((rows.op.source if isinstance(rows.op, Reshape) else rows).op, Arange)
    return is_column and counts and extent is piece.extents[0]

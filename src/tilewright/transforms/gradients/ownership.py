"""Gives each block its own piece of an input's gradient, where it reads the input only within that piece.

Such a gradient needs no atomics, and has the same bits in every run. The launch checks that its pieces match the grid.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.ir.core import Op, Shape, Value
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.memory import Atomic, Load, Store, partial_axes
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.roots import Root
from tilewright.language.tile import Tile
from tilewright.language.views import Out
from tilewright.safety.bounds.ranges import Ranges, any_launch
from tilewright.transforms.gradients.footprints import anchor_of, conjuncts, placed, touch_once
from tilewright.transforms.gradients.writing import empty_like, finish, plain_root, view_on, writing


class Input(NamedTuple):
    dtype: DType
    like: Root | None  # see `split_output_around`


class Footprint:
    """Where a program's blocks add to the gradient `root`, of the input `of`."""

    def __init__(self, program: Program, root: Root, of: Input, ranges: Ranges) -> None:
        self.root, self._like = root, of.like
        stores = [op for op in program.body.find(Store) if op.root == root]
        self._is_scattered = any(op.root == root for op in program.body.find(Atomic)) or not stores
        if not self._is_scattered:
            self._anchors = [anchor_of(stores, axis, ranges) for axis in range(root.ndim)]
            self.is_written_once = touch_once(program, stores)
            # One more term for a single element, as for a loss's target, is not worth a wide copy of the tensor.
            is_nearly_once = len(stores) == 2 and any(store.tile.size == 1 for store in stores) and of.dtype.size > 1
            is_nearly_once = is_nearly_once and all(touch_once(program, [store]) for store in stores)
            self._dtype = of.dtype if self.is_written_once or is_nearly_once else root.dtype

    def owned(self, name: str, shapes: Mapping[str, Shape], grid: Shape) -> Root | None:
        """The gradient as an output with a piece for each block, if no two blocks of this launch meet in it."""
        shape, like = shapes[name], self._like
        if self._is_scattered:
            return None
        if like and shapes[like.name] == shape and self.is_written_once:
            return replace(like, name=self.root.name, element=self._dtype, dtype=self._dtype)
        piece: list[int | None] = []
        grid_axes: list[int | None] = []
        for anchor, length in zip(self._anchors, shape, strict=True):
            along, size = anchor or (None, 0)
            fits = size and -(-length // size) == (1 if along is None else grid[along])
            is_cut = fits and (along is None or along not in grid_axes)
            piece.append(size if is_cut else None)
            grid_axes.append(along if is_cut else None)
        if any(count > 1 and axis not in grid_axes for axis, count in enumerate(grid)):
            return None
        return plain_root(self.root.name, self._dtype, len(shape), piece=tuple(piece), grid_axes=tuple(grid_axes))


def footprints_in(program: Program, gradients: Iterable[tuple[str, Input]]) -> list[Footprint]:
    """For those of these gradients that the program adds to."""
    ranges, inputs = Ranges(program, any_launch, ()), dict(gradients)
    return [Footprint(program, root, inputs[name], ranges) for name, root in program.roots.items() if name in inputs]


def with_owned(program: Program, owned: Sequence[tuple[Footprint, Root]]) -> Program:
    result = empty_like(program)
    result.roots |= {root.name: root for _, root in owned}
    with writing(result) as builder:
        owner = _Owner(builder)
        owner.owned = {footprint.root: (root, footprint.is_written_once) for footprint, root in owned}
        owner.inline(program.body.ops)
    return finish(result)


def filled_by(program: Program) -> set[str]:
    """The tensors that it writes all of, unless a check fails."""
    stores = (op for op in program.body.ops if isinstance(op, Store) and op.window.is_piece and not op.root.splits)
    return {
        store.root.name
        for store in stores
        if store.shape == store.root.piece
        and all(x.constant is True or isinstance(x.op, Check) for x in conjuncts(store.mask))
    }


class _Owner(Rewriter):
    owned: dict[Root, tuple[Root, bool]]

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, Store) or op.root not in self.owned:
            return super().rewrite(op, operands)
        builder, store, (root, is_written_once) = self.builder, op.with_operands(operands), self.owned[op.root]
        if is_written_once and (root.splits or _covers_piece(store, root)):
            # Written so, it needs no zeros beforehand, and TMA can store it.
            Out(root).store(_as_piece(store, root), mask=Tile(store.mask) & Tile(store.window.enabled))
            return []
        store.view, store.adds = view_on(root, store.window), False
        if not is_written_once:
            load = Load(store.view, builder.const(0, root.dtype), store.offsets, store.forward)
            so_far = builder.cast(builder.result(load, root.dtype, store.shape), store.tile.dtype)
            store.tile = builder.add(so_far, store.tile)
        store.tile = builder.cast(store.tile, root.dtype)
        builder.insert(store)
        return []


def _covers_piece(store: Store, root: Root) -> bool:
    window = store.window
    if store.mask.shape or None in window.axes or any(step != 1 for step in window.steps):
        return False
    for axis, size in enumerate(root.piece or ()):
        form, span = placed(store, axis)
        if span + 1 != size or not all(leaf and isinstance(leaf.op, BlockIndex) for leaf in +form + -form):
            return False
    return not partial_axes(window)


def _as_piece(store: Store, root: Root) -> Tile:
    axes = store.window.axes
    return Tile(store.tile).permute(sorted(range(len(axes)), key=lambda axis: axes[axis] or 0)).reshape(root.piece)

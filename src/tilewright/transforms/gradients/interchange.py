"""Takes a gradient that blocks would sum atomically out of a loop of products, and gives it a launch of its own.

    block (i, j): for k:                         block (i, j): saved[i, j] = g
        da[i, k] += g @ b[k, j].T       ->       block (i, k): da[i, k] = the sum over j of saved[i, j] @ b[k, j].T

Each axis of a tile is labelled with the index that moves it. Whatever depends on the indices only through labelled axes
is the same function of the coordinates in tiles of any size, so the new launch chooses its own.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.dtypes import int64
from tilewright.ir.core import Effect, Op, Shape, Value
from tilewright.ir.ops.control import For
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.memory import Load, MemoryAccess, Store
from tilewright.ir.ops.tiles import BlockIndex, Broadcast, Dot, Permute, Reshape, is_zeros
from tilewright.ir.ops.values import Apply, Cast, LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, simplify
from tilewright.ir.roots import Root
from tilewright.language import functions, shapes
from tilewright.language.arithmetic import where
from tilewright.language.tile import Tile
from tilewright.language.views import Out, block_index, whole
from tilewright.transforms.gradients.activity import Activity
from tilewright.transforms.gradients.footprints import conjuncts, linear
from tilewright.transforms.gradients.names import forward_blocks, unused_name
from tilewright.transforms.gradients.writing import empty_like, finish, plain_root, stored_as, writing

_TRIP = -1  # the label of the loop's index; the others are the grid's axes
_LEAST_SIZE, _STEP_BYTES = 16, 128
Labels = tuple[int | None, ...]


class _RefusedError(Exception):
    """Something depends on an index other than through a labelled axis. The gradient is then summed atomically."""


class Moved(NamedTuple):
    """A new launch. Its grid has the `kept` axes of the old one, and then the gradient's axes that are `cut`."""

    program: Program
    kept: tuple[int, ...]
    cut: tuple[int, ...]


class Interchanged(NamedTuple):
    rest: Program  # the old launch, which also fills the `saved` tensors
    saved: list[Root]
    moved: dict[Root, Moved]


def interchange(program: Program, tiles: Sequence[tuple[Root, Shape]], given: Collection[str]) -> Interchanged:
    """Try each of these gradients, with its new tiles' size along each axis. `given` names the outputs' gradients."""
    hoisted, saved, moved = _with_invariants_hoisted(program), dict[Value, Root](), {}
    gradients = Activity(hoisted, given).values
    for root, sizes in tiles:
        store, *others = (op for op in hoisted.body.find(MemoryAccess) if op.root == root)
        loop = next((op for op in hoisted.body.ops if isinstance(op, For) and store in op.body.ops), None)
        if not others and isinstance(store, Store) and loop and loop.start.constant == 0 and loop.step > 0:
            with contextlib.suppress(_RefusedError, RecursionError):  # too long a computation to repeat
                moved[root] = _Interchanger(hoisted, loop, gradients, saved).run(store, sizes)
    return Interchanged(_saving(hoisted, moved, saved) if moved else program, list(saved.values()), moved)


class _Interchanger:
    def __init__(self, program: Program, loop: For, gradients: Collection[Value], saved: dict[Value, Root]) -> None:
        self.old, self.new, self.loop, self.gradients = program, empty_like(program), loop, gradients
        self.known, self.saved = saved, dict[Value, Root]()
        self.sizes: dict[int, tuple[int, int]] = {}  # for each label, the old tiles' and the new ones'
        self.places: dict[int, Tile] = {}  # for each label, where the new tile starts; for a kept axis, its index
        self.summed_over = _TRIP  # the axis of the old grid that a loop now walks
        self.folded: list[int] = []  # those along which only the products' operands move, which outer loops walk
        self.indices = _indices_in(program, loop)

    def run(self, store: Store, sizes: Shape) -> Moved:
        labels = tuple(self._label(offset, size) for offset, size in zip(store.offsets, store.shape, strict=True))
        cut = {x: axis for x, axis in zip(labels, store.window.axes, strict=True) if x is not None and axis is not None}
        _require(_TRIP in cut and len(cut) == len(labels) - labels.count(None) <= 2)
        _require(store.mask.constant is True and not self.indices[self.loop.stop])
        others = [axis for axis in range(self.old.rank) if axis not in cut]
        moves_store = frozenset().union(*(self.indices[x] for x in (store.view, *store.offsets)))
        for may_fold, axis in itertools.product((True, False), others):
            self.sizes = {label: (store.shape[labels.index(label)], sizes[own]) for label, own in cut.items()}
            self.new, self.saved, self.summed_over = empty_like(self.old), {}, axis
            self.folded = [other for other in others if may_fold and other != axis and other not in moves_store]
            kept = tuple(other for other in others if other not in (*self.folded, axis))
            with contextlib.suppress(_RefusedError):
                self._write(store, labels, kept)
                self.known |= self.saved
                return Moved(finish(self.new), kept, tuple(cut.values()))
        raise _RefusedError

    def _write(self, store: Store, labels: Labels, kept: tuple[int, ...]) -> None:
        factors = dict.fromkeys(kept, 1) | {label: size for label, (_, size) in self.sizes.items()}
        self.new.rank = len(factors)
        with writing(self.new) as self.builder:
            self.builder.location = store.location
            self.places = {label: index * factors[label] for label, index in zip(factors, block_index(), strict=True)}
            tile = self._tile(store.tile, labels)
            _require(self.saved)
            trips = functions.cdiv(Tile(self._scalar(self.loop.stop)), self.loop.step)
            position = self.places[_TRIP] + shapes.positions(tile.shape, labels.index(_TRIP))
            tile = where(position < trips * self.sizes[_TRIP][0], tile, 0)
            view, offsets = self._place(store, labels)
            self.builder.insert(Store(view, tile._value, self.builder.true(), offsets, forward=True, adds=True))

    def _label(self, offset: Value, size: int) -> int | None:
        """The index that moves a tile by its own size, if that is all of its offset."""
        (leaf, factor), *others = linear(offset).items() or [(None, 0)]
        if others or leaf is None or size < _LEAST_SIZE:
            return None
        if leaf is self.loop.index and factor * self.loop.step == size:
            return _TRIP
        return leaf.op.axis if isinstance(leaf.op, BlockIndex) and factor == size else None

    def _is_fixed(self, value: Value) -> bool:
        return self.indices[value].isdisjoint([*self.sizes, self.summed_over])

    def _scalar(self, value: Value) -> Value:
        """Compute again what is the same in all the old blocks and trips that a new block stands for."""
        op = value.op
        _require(self._is_fixed(value) and not op.regions)
        _require(not (isinstance(op, MemoryAccess) and op.root.writable))
        if isinstance(op, BlockIndex):
            _require(op.axis in self.places)
            return self.places[op.axis]._value
        if isinstance(op, LaunchArgument) and op.which.kind == "grid":
            return forward_blocks(op.which.axis)._value
        if known := self.builder.recall(value):
            return known
        copy = op.with_operands(list(map(self._scalar, op.operands)))
        return self.builder.remember(value, self.builder.result(copy, *value.type))

    def _place(self, access: Load | Store, labels: Labels) -> tuple[Value, list[Value]]:
        """The view and the offsets in the new launch."""
        window, offsets = access.window, []
        for offset, size, label in zip(access.offsets, access.shape, labels, strict=True):
            _require(label is None or (self._label(offset, size), size) == (label, self.sizes[label][0]))
            offsets.append(self._scalar(offset) if label is None else self.places[label]._value)
        enabled = self.builder.true()
        for condition in conjuncts(window.enabled):
            # A check of a tile's number guards no address, since the view clips. The old launch still makes it.
            if not (isinstance(condition.op, Check) and self._checks_tile_number(condition.op)):
                enabled = self.builder.and_(enabled, self._scalar(condition))
        view = window.with_operands([enabled, *map(self._scalar, window.operands[1:])])
        return self.builder.shared(view, window.root.dtype), offsets

    def _checks_tile_number(self, check: Check) -> bool:
        is_index = check.index is self.loop.index or isinstance(check.index.op, BlockIndex)
        return is_index and not self._is_fixed(check.index) and self._is_fixed(check.limit)

    def _tile(self, value: Value, labels: Labels) -> Tile:
        """Compute a tile again, with its labelled axes in their new sizes."""
        key = value, labels
        return Tile(self.builder.recall(key) or self.builder.remember(key, self._computed(value, labels)._value))

    def _computed(self, value: Value, labels: Labels) -> Tile:
        op = value.op
        if not value.shape:
            return Tile(self._scalar(value))
        shape = tuple(old if x is None else self.sizes[x][1] for old, x in zip(value.shape, labels, strict=True))
        match op:
            case Broadcast():
                inner = tuple(label if size > 1 else None for label, size in zip(labels, op.source.shape, strict=False))
                return self._tile(op.source, inner).broadcast_to(shape)
            case Permute():
                inner = tuple(labels[op.order.index(axis)] for axis in range(len(labels)))
                return self._tile(op.source, inner).permute(op.order)
            case Reshape() if _without_ones(op.source.shape) == _without_ones(value.shape):
                kept = (label for label, size in zip(labels, value.shape, strict=True) if size > 1)
                inner = tuple(next(kept) if size > 1 else None for size in op.source.shape)
                return self._tile(op.source, inner).reshape(shape)
        if value in self.gradients and self.summed_over in labels and _TRIP not in self.indices[value]:
            return self._saved(value, labels, shape)
        match op:
            case Load() if not op.root.writable:
                view, offsets = self._place(op, labels)
                return Tile(self.builder.result(Load(view, self._scalar(op.fill), offsets, True), value.dtype, shape))
            case Dot():
                return self._product(op, labels, shapes.zeros(shape, value.dtype))
            case Apply(kind="add", inputs=[first, second]) if isinstance(second.op, Dot):
                return self._product(second.op, labels, self._tile(first, labels).broadcast_to(shape))
            case Apply():
                return Tile(self.builder.apply(op.kind, *(self._tile(x, labels)._value for x in op.inputs)))
            case Cast():
                return self._tile(op.source, labels).astype(value.dtype)
        raise _RefusedError

    def _product(self, dot: Dot, labels: Labels, start: Tile) -> Tile:
        """The old blocks along one axis each summed a part of K. A loop now takes it all."""
        _require(dot.result in self.gradients and self.summed_over not in self.places)
        _require(is_zeros(dot.accumulator) and not dot.subtracts)
        over, depth, (*batch, rows, columns) = self.summed_over, dot.left.shape[-1], labels
        step = min(depth & -depth, _STEP_BYTES // dot.left.dtype.size)
        _require(step >= _LEAST_SIZE)
        self.sizes[over] = depth, step

        def summed(axes: list[int], total: Tile) -> Tile:
            if not axes:
                return total + self._tile(dot.left, (*batch, rows, over)) @ self._tile(
                    dot.right, (*batch, over, columns)
                )
            (axis, *inner), (size, trips) = axes, (step, depth // step) if axes[0] == over else (1, 1)

            def trip(number: Value, so_far: Value) -> list[Value]:
                self.places[axis] = Tile(number) * size
                result = summed(inner, Tile(so_far))
                del self.places[axis]
                return [result._value]

            stop = forward_blocks(axis) * trips
            return Tile(self.builder.count(self.builder.const(0, int64), stop._value, [total._value], trip)[0])

        return summed([*self.folded, over], start)

    def _saved(self, value: Value, labels: Labels, shape: Shape) -> Tile:
        """The tensor has an axis for each of the grid's that labels none of the tile's, and then the tile's."""
        _require(all(label in labels for label in self.sizes if label != _TRIP) and _TRIP not in labels)
        _require(all(x is None or size == self.sizes[x][0] for size, x in zip(value.shape, labels, strict=True)))
        _require(not any(value in op.results for op in self.loop.body.walk()))
        others = [axis for axis in range(self.old.rank) if axis not in labels]
        cut = {"piece": (*[1] * len(others), *value.shape), "grid_axes": (*others, *labels)}
        name = unused_name([*self.new.roots, *(root.name for root in self.known.values())], "saved")
        fresh = plain_root(name, stored_as(value.dtype), len(cut["piece"]), **cut)
        root = self.saved.get(value) or self.known.get(value) or fresh
        _require(root.grid_axes == cut["grid_axes"])
        self.saved[value], self.new.roots[root.name] = root, plain_root(root.name, root.dtype, root.ndim)
        offset = [0 if label is None else self.places[label] for label in root.grid_axes]
        tile = whole(self.new.roots[root.name])._load(tuple(offset), (*[1] * len(others), *shape), 0)
        return tile.reshape(shape).astype(value.dtype)


def _with_invariants_hoisted(original: Program) -> Program:
    """Move out of the outermost loops of products what is computed alike in every trip, so that it can be saved."""
    program = simplify(original)
    for loop in [op for op in program.body.ops if isinstance(op, For) and op.body.find(Dot)]:
        varying, hoisted = set(loop.body.params), []
        for op in loop.body.ops:
            if op.effects is Effect.NONE and not op.regions and varying.isdisjoint(op.operands):
                hoisted.append(op)
            else:
                varying.update(op.results)
        loop.body.ops = [op for op in loop.body.ops if op not in hoisted]
        at = program.body.ops.index(loop)
        program.body.ops[at:at] = hoisted
    return program


def _require(condition: object) -> None:
    if not condition:
        raise _RefusedError


def _indices_in(program: Program, loop: For) -> dict[Value, frozenset[int]]:
    """For each value outside or directly inside the loop, the labels of all that it depends on."""
    found = dict.fromkeys(loop.body.params, frozenset([_TRIP]))
    at = program.body.ops.index(loop)
    for op in (*program.body.ops[:at], *loop.body.ops):
        own = frozenset(inner.axis for inner in op.walk() if isinstance(inner, BlockIndex))
        read = (found.get(value, own) for inner in op.walk() for value in inner.operands)
        found |= dict.fromkeys(op.results, own.union(*read))
    return found


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]


def _saving(program: Program, gone: Collection[Root], saved: dict[Value, Root]) -> Program:
    """The old launch, which now stores the saved tiles instead of adding to these gradients."""
    result = empty_like(program)
    result.roots |= {root.name: root for root in saved.values()}
    with writing(result) as builder:
        copier = _Dropper(builder)
        copier.gone = gone
        for op in program.body.ops:
            copier.inline([op])
            for value in (value for value in op.results if value in saved):
                Out(saved[value]).store(Tile(copier.mapped[value]).astype(saved[value].dtype))
    return finish(result)


class _Dropper(Rewriter):
    gone: Collection[Root]

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return [] if isinstance(op, Store) and op.root in self.gone else super().rewrite(op, operands)

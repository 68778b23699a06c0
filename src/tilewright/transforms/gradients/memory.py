"""The reverse of loads and stores.

The reverse of a load from an input adds to that input's gradient, atomically until `ownership` knows better. The
reverse of a store reads the output's gradient. If the kernel reads what it stored, or overwrites it, that gradient
changes as the sweep goes back, so the block works on its own piece of a copy.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.dtypes import DType
from tilewright.ir.core import Op, Shape, Value, types_of
from tilewright.ir.ops.control import For
from tilewright.ir.ops.memory import Gather, Load, Store, View, ViewAccess
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.roots import ROW_BIAS, Root
from tilewright.language import checks, operands, shapes, trace
from tilewright.language.arithmetic import where
from tilewright.language.tile import Tile
from tilewright.language.views import whole
from tilewright.transforms.gradients.activity import Activity
from tilewright.transforms.gradients.footprints import enclosing, touch_once
from tilewright.transforms.gradients.names import add_root
from tilewright.transforms.gradients.scratch import Scratch, add_atomically
from tilewright.transforms.gradients.writing import inside, trip_number, view_on, wide

TileRead = Load | Gather
Access = TypeVar("Access", bound=ViewAccess)
_FULL_LOG = "the backward pass has room for {1} iterations of a loop that reads its output, and this is number {0}"


class Memory:
    """The tensors of a backward pass. Each keeps the name of the kernel's parameter that it belongs to as its key."""

    def __init__(self, forward: Program, activity: Activity, wrt: Collection[str], given: Mapping[str, DType]) -> None:
        self.program, self.forward = trace.current().program, forward
        self.given: dict[str, Root] = {}  # the outputs' gradients, as the caller passes them
        self.summed: dict[str, Root] = {}  # the inputs' gradients
        self.changing: dict[str, Root] = {}  # the outputs' gradients, in copies
        self.rewritten: dict[str, Root] = {}  # copies of outputs, on which the kernel runs again to fill the logs
        self.logs: dict[Op, Scratch] = {}
        self._loops = {
            op: [x for x, _ in around if isinstance(x, For)] for op, around in enclosing(forward.body).items()
        }
        self.program.roots = {name: _as_input(root) for name, root in forward.roots.items()}
        for name, root in forward.roots.items():
            if name in given:
                self.given[name] = add_root(self.program, f"{name}_given", given[name], root.ndim)
            if root.piece is not None:
                self._add_output(root, name in wrt, name in activity.tensors)
            elif name in wrt:
                self.summed[name] = add_root(self.program, f"{name}_grad", wide(root.dtype), root.ndim, scope="device")

    def _add_output(self, root: Root, is_wanted: bool, is_active: bool) -> None:
        accesses = [op for op in self.forward.body.find(ViewAccess) if op.root.name == root.name]
        stores = [op for op in accesses if isinstance(op, Store)]
        reads = [op for op in accesses if isinstance(op, TileRead)]
        is_reread = any(
            accesses.index(store) < accesses.index(read) or set(self._loops[store]) & set(self._loops[read])
            for store in stores
            for read in reads
        )
        if reads and (is_reread or root.is_scattered):
            self.rewritten[root.name] = self._piece_like(root, "copy", root.dtype)
            for read in reads:
                trace.current().builder.location = read.location
                self.logs[read] = Scratch.add("log", self._loops[read], *read.result.type)
        is_overwritten = root.name in self.given and (root.is_scattered or not touch_once(self.forward, stores))
        if is_active and root.element.is_float and (is_wanted or is_reread or is_overwritten):
            self.changing[root.name] = self._piece_like(root, "grad", wide(root.dtype))

    def _piece_like(self, root: Root, role: str, dtype: DType) -> Root:
        fields = {name: getattr(root, name) for name in ("piece", "splits", "rows", "grid_axes")}
        return add_root(self.program, f"{root.name}_{role}", dtype, root.ndim, **fields)

    def has_gradient(self, store: Store) -> bool:
        return store.root.name in self.given or store.root.name in self.changing

    def fill_logs(self) -> None:
        if self.logs:
            _Logger(self).inline(self.forward.body.ops)

    def slots(self, read: Op, primal: dict[Value, Value]) -> list[Tile]:
        return [trip_number(loop, primal) for loop in self._loops[read]]

    def read_again(self, read: TileRead, primal: dict[Value, Value]) -> Value:
        """What a load from an output gave."""
        if log := self.logs.get(read):
            return log.load(self.slots(read, primal))._value
        copy = _on(self.program.roots[read.root.name], _copied(read, primal))
        return trace.current().builder.result(copy, *read.result.type)

    def pull_store(self, store: Store, primal: dict[Value, Value]) -> Tile:
        """Give the gradient of the stored tile."""
        copy = _copied(store, primal)
        if root := self.changing.get(store.root.name):
            gradient = _load(root, copy)
            _store(root, copy, shapes.zeros(store.shape, root.dtype), copy.mask)
        elif copy.covers_piece:  # then the tensor's own edges clip it alike, and TMA can load it
            starts = tuple(map(Tile, copy.window.starts))
            gradient = whole(self.given[store.root.name])._load(starts, store.shape, 0)
        else:
            gradient = _load(self.given[store.root.name], copy)
        return where(Tile(copy.mask), gradient.astype(wide(store.tile.dtype)), 0)

    def pull_read(self, read: TileRead, primal: dict[Value, Value], gradient: Tile) -> Tile:
        """Add to the gradient of the tensor, and give that of the fill."""
        copy, builder = _copied(read, primal), trace.current().builder
        window, root = copy.window, self.summed.get(read.root.name) or self.changing.get(read.root.name)
        if isinstance(copy, Load):
            is_read = inside(window, copy.offsets, read.result.shape)
        else:
            is_read = Tile(copy.mask) & Tile(window.enabled)
        if root and isinstance(copy, Load):
            _store(root, copy, gradient if root.scope else _load(root, copy, gradient.shape) + gradient, builder.true())
        elif root and isinstance(copy, Gather) and root.scope and not gradient.shape:
            element = gradient.reshape((1,) * len(copy.indices))._value
            builder.insert(Store(view_on(root, window), element, copy.mask, copy.indices, forward=False, adds=True))
        elif root and isinstance(copy, Gather):
            add_atomically(root, _coordinates(window, copy.indices), is_read, gradient)
        if read.root.is_scattered:  # a row of -1 reads as the fill too
            is_read &= self._has_row(copy, gradient)
        return where(is_read, 0, gradient)

    def _has_row(self, read: TileRead, like: Tile) -> Tile:
        places = read.indices if isinstance(read, Gather) else [
            (Tile(offset) + shapes.positions(like.shape, axis))._value for axis, offset in enumerate(read.offsets)
        ]  # fmt: skip
        row, table = _coordinates(read.window, places)[0], whole(self.program.roots[read.root.rows])
        return table.gather(row, mask=(row >= 0) & (row < table.shape[0])) >= ROW_BIAS


class _Logger(Rewriter):
    """Runs the kernel on copies of the outputs that it reads back, and logs what each of those loads gives."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(trace.current().builder)
        self.memory = memory

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        memory = self.memory
        if not isinstance(op, ViewAccess) or op.root.piece is None:
            return super().rewrite(op, operands)
        if (root := memory.rewritten.get(op.root.name)) is None:
            return [memory.read_again(op, self.mapped)] if isinstance(op, TileRead) else []
        results = self.builder.insert(_on(root, op.with_operands(operands)), types_of(op.results)).results
        if log := memory.logs.get(op):
            slots = memory.slots(op, self.mapped)
            for depth, slot in enumerate(slots):
                checks.in_range(slot, log.slots(depth), _FULL_LOG, advice="Carry the value in a variable instead.")
            log.store(slots, Tile(results[0]))
        return results


def _as_input(root: Root) -> Root:
    return replace(root, piece=None, splits="", rows="", grid_axes=(), scope="")


def _copied(access: Access, primal: dict[Value, Value]) -> Access:
    """The access with its operands' copies. It is not emitted, so a store's tile need not have one."""
    return access.with_operands([primal.get(value, value) for value in access.operands])


def _on(root: Root, access: Access) -> Access:
    access.view = view_on(root, access.window)
    return access


def _load(root: Root, place: Load | Store, shape: Shape | None = None) -> Tile:
    builder = trace.current().builder
    load = Load(view_on(root, place.window), builder.const(0, root.dtype), place.offsets, place.forward)
    return Tile(builder.result(load, root.dtype, place.shape if shape is None else shape))


def _store(root: Root, place: Load | Store, tile: Tile, mask: Value) -> None:
    view, value = view_on(root, place.window), operands.to_value(tile, root.dtype)
    trace.current().builder.insert(Store(view, value, mask, place.offsets, place.forward, adds=bool(root.scope)))


def _coordinates(window: View, indices: Sequence[Value]) -> list[Tile]:
    return list(map(Tile, trace.current().builder.coordinates_in(window, window.starts, indices)))

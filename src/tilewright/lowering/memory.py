"""Loads, stores and gathers in global memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.backends.cuda.setting import Setting
from tilewright.dtypes import int32, int64
from tilewright.ir.core import Op, Value
from tilewright.ir.program import Window
from tilewright.ir.roots import Argument, Root
from tilewright.lowering import atomics
from tilewright.lowering.access import Access
from tilewright.lowering.emitter import Emitter, Held, is_narrow, vector
from tilewright.lowering.layouts import Layout, axis_bits


class GlobalMemory:
    """`scalar` gives the thread's value for a scalar of the tile program."""

    def __init__(self, emit: Emitter, setting: Setting, scalar: Callable[[Value], Value]) -> None:
        self.emit, self.setting, self.scalar = emit, setting, scalar

    def load(self, op: Op, access: Access, layout: Layout) -> Value:
        emit, fill = self.emit, self.scalar(op.args[1])

        def move(bits: list[int]) -> list[Value]:
            ordered = layout.leading(bits)
            args = [*self._locate(op, access, ordered.lacking(bits)), fill]
            attrs = {"root": access.window.root, "width": 1 << len(bits)}
            loaded = emit.emit("load_global", args, [(fill.dtype, vector(layout.count))], (), **attrs).result
            return [emit.renamed(Held(loaded, ordered), layout.registers)]

        return self._widest(op, access, access.vector_bits(layout), move)[0]

    def store(self, op: Op, access: Access, held: Held, mask: Value) -> None:
        emit, layout = self.emit, held.layout

        def move(bits: list[int]) -> list[Value]:
            ordered = layout.leading(bits)
            offsets, inside = self._locate(op, access, ordered.lacking(bits))
            allowed = emit.and_(emit.and_(mask, emit.is_owner(layout.copies)), inside)
            args = [offsets, allowed, emit.renamed(held, ordered.registers)]
            root, adds = access.window.root, op.attrs["adds"]
            if adds and not bits:
                atomics.update(emit, self.setting.target, root, "add", "relaxed", [*args, args[2]])
            else:
                emit.emit("store_global", args, root=root, width=1 << len(bits), adds=adds)
            return []

        self._widest(op, access, [] if mask.shape else access.vector_bits(layout), move)

    def gather(self, op: Op, mask: Value, indices: Sequence[Value], count: int) -> Value:
        emit, window = self.emit, Window.of(op.args[0])
        offsets = self._origin(window)
        for axis, index in enumerate(indices):
            offsets = emit.add(offsets, emit.mul(index, self._stride(window, axis)))
        args = [
            emit.broadcast(offsets, vector(count)),
            emit.and_(mask, self.scalar(window.enabled)),
            self.scalar(op.args[2]),
        ]
        return emit.value("load_global", args, op.result.dtype, vector(count), root=window.root, width=1)

    def update(self, op: Op, operands: list[Value], coordinates: Sequence[Value], count: int) -> Value:
        emit, (root, operation, order) = self.emit, op.attrs.values()
        offsets = emit.const(0, int64)
        for axis, coordinate in enumerate(coordinates):
            offsets = emit.add(offsets, emit.mul(coordinate, root_stride(emit, self.setting, root, axis)))
        args = [emit.broadcast(offsets, vector(count)), *operands]
        return atomics.update(emit, self.setting.target, root, operation, order, args)

    def _widest(self, op: Op, access: Access, bits: list[int], move: Callable[[list[int]], list[Value]]) -> list[Value]:
        """Move vectors, except in a tile whose edge may cut through one."""
        if not bits or access.whole or access.inner is None:
            return move(bits)
        uncut = self.emit.eq(self.emit.and_(self._room(op, access, access.inner), (1 << len(bits)) - 1), 0)
        return self.emit.branch(uncut, lambda: move(bits), lambda: move([]))

    def _locate(self, op: Op, access: Access, layout: Layout) -> tuple[Value, Value]:
        """For each register of `layout`, its element's offset in the tensor, and whether that is inside the view."""
        emit, window = self.emit, access.window
        start, spread, inside = self._origin(window), emit.const(0, int64), self.scalar(window.enabled)
        for axis, bits in enumerate(axis_bits(access.shape)):
            offset, stride = self.scalar(access.offsets[axis]), self._stride(window, axis)
            own, registers = emit.coordinate_parts(layout, bits)
            start = emit.add(start, emit.mul(emit.add(offset, emit.cast(own, int64)), stride))
            if any(registers):
                spread = emit.add(spread, emit.mul(emit.table(registers, int64), stride))
            coordinates = emit.add(own, emit.table(registers)) if any(registers) else own
            inside = emit.and_(inside, emit.lt(coordinates, self._room(op, access, axis)))
            if not op.attrs["forward"]:
                skipped = emit.cast(emit.minimum(emit.maximum(offset, -access.shape[axis]), 0), int32)
                inside = emit.and_(inside, emit.le(emit.apply("neg", skipped), coordinates))
        return emit.broadcast(emit.add(start, spread), vector(layout.count)), inside

    def _room(self, op: Op, access: Access, axis: int) -> Value:
        """How many of the tile's coordinates along `axis` lie before the view's end, as int32."""
        emit, size = self.emit, access.shape[axis]
        extent, offset = self.scalar(access.window.extents[axis]), self.scalar(access.offsets[axis])
        if op.attrs["forward"] and is_narrow(extent) and is_narrow(offset):
            return emit.minimum(emit.sub(emit.cast(extent, int32), emit.cast(offset, int32)), size)
        # This can wrap only for an offset so far below zero that the tile is outside anyway.
        return emit.cast(emit.minimum(emit.maximum(emit.sub(extent, offset), 0), size), int32)

    def _origin(self, window: Window) -> Value:
        total = self.emit.const(0, int64)
        for axis, start in enumerate(window.starts):
            total = self.emit.add(total, self.emit.mul(self.scalar(start), self._root_stride(window, axis)))
        return total

    def _stride(self, window: Window, axis: int) -> Value:
        root_axis = window.axes[axis]
        if root_axis is None:
            return self.emit.const(0, int64)
        return self.emit.mul(self._root_stride(window, root_axis), window.steps[axis])

    def _root_stride(self, window: Window, axis: int) -> Value:
        return root_stride(self.emit, self.setting, window.root, axis)


def root_stride(emit: Emitter, setting: Setting, root: Root, axis: int) -> Value:
    memory = setting.memory_of(root.name)
    if memory.contiguous and memory.order[0] == axis:
        return emit.const(1, int64)
    return emit.argument(Argument("stride", root.name, axis))

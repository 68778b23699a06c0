"""What is known about a load or a store before it runs: its order in memory, and its alignment."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.backends.cuda.setting import Setting
from tilewright.ir.core import Op, Shape, Value
from tilewright.ir.program import Window
from tilewright.lowering.layouts import Layout, axis_bits, dealt, log2, without

_MAX_FACTOR = 16
_SECTOR_BYTES = 32


class Access(NamedTuple):
    window: Window
    shape: Shape
    offsets: list[Value]
    order: list[int]  # the tile's index bits, fastest in memory first
    inner: int | None  # the tile's axis that is contiguous in memory
    width: int  # elements that one aligned instruction may move along it
    whole: bool  # whether such a run lies all inside the view or all outside

    @property
    def inner_bits(self) -> list[int]:
        return [] if self.inner is None else axis_bits(self.shape)[self.inner]

    def vector_bits(self, layout: Layout) -> list[int]:
        return layout.run(self.inner_bits[: log2(self.width)])

    def suits(self, layout: Layout) -> bool:
        """Whether a warp in this layout uses the whole of each sector that it touches."""
        owned = len(layout.run(self.inner_bits))
        shared = len(self.vector_bits(layout))
        while shared < len(self.inner_bits) and self.inner_bits[shared] in layout.lanes:
            shared += 1
        needed = min(log2(_SECTOR_BYTES // self.window.root.dtype.size), len(self.inner_bits))
        return layout.count <= 2 or max(owned, shared) >= needed

    def natural_layout(self, thread_bits: int) -> Layout:
        return dealt(self.order, self.width, thread_bits)

    def nearest_layout(self, layout: Layout) -> Layout:
        """`layout` if it suits, or else one that does, keeping each element in its warp if that is possible."""
        if self.suits(layout):
            return layout
        local = dealt(without(self.order, layout.warps), self.width, len(layout.lanes))
        # Beyond 128 contiguous bytes, lanes do as well on other rows, and the exchange then needs less memory.
        line = self.inner_bits[log2(128 // self.window.root.dtype.size) :]
        if set(line) <= set(layout.registers):
            local = dealt([*without(self.order, layout.warps, line), *line], self.width, len(layout.lanes))
        candidate = Layout(local.registers, local.threads + layout.warps)
        return candidate if self.suits(candidate) else self.natural_layout(len(layout.threads))


class Accesses:
    def __init__(self, setting: Setting, ops: list[Op]) -> None:
        self._setting = setting
        self._factors: dict[Value, int] = {}
        for op in ops:
            if op.kind == "for":
                self._factors[op.regions[0].params[0]] = math.gcd(self.factor(op.args[0]), op.attrs["step"])
            elif len(op.results) == 1 and op.result.dtype.is_integer and not op.result.shape:
                self._factors[op.result] = math.gcd(self._factor_of(op), _MAX_FACTOR)

    def factor(self, value: Value) -> int:
        """A power of two that divides `value`. Wrapping keeps it so."""
        return self._factors.get(value, 1)

    def _factor_of(self, op: Op) -> int:
        factors = [self.factor(arg) for arg in op.args]
        if op.kind == "const":
            return int(op.result.constant)
        if op.kind == "argument":
            kind, name, axis = op.attrs["which"]
            if kind == "shape":
                memory = self._setting.memory_of(name)
                return memory.alignment if memory.whole and memory.order[0] == axis else 1
            return _MAX_FACTOR if kind == "scalar" and name in self._setting.multiples else 1
        if op.kind in ("add", "sub", "neg", "minimum", "maximum", "where", "cast"):
            return min(factors[op.kind == "where" :])
        if op.kind == "shl" and 0 <= (op.args[1].constant or -1) < 64:
            return factors[0] << op.args[1].constant
        return {"mul": math.prod(factors), "and": max(factors, default=1)}.get(op.kind, 1)

    def of(self, op: Op) -> Access:
        window = Window.of(op.args[0])
        shape, offsets = (op.result.shape, op.args[2:]) if op.kind == "load" else (op.args[1].shape, op.args[3:])
        memory, bits = self._setting.memory_of(window.root.name), axis_bits(shape)
        axes = [window.axes.index(axis) for axis in memory.order if axis in window.axes]
        order = [
            bit for axis in (*axes, *(a for a, root in enumerate(window.axes) if root is None)) for bit in bits[axis]
        ]
        inner = next((axis for axis in axes if shape[axis] > 1), None)
        if inner is None or not memory.contiguous or window.axes[inner] != memory.order[0]:
            return Access(window, shape, offsets, order, None, 1, True)
        start, offset, extent = window.starts[memory.order[0]], offsets[inner], window.extents[inner]
        width = min(memory.alignment, self.factor(start), self.factor(offset), shape[inner])
        width = width if window.steps[inner] == 1 else 1
        width = min(width, self._setting.target.widest_add(window.root.dtype)) if op.attrs.get("adds") else width
        return Access(window, shape, offsets, order, inner, width, self.factor(extent) >= width)

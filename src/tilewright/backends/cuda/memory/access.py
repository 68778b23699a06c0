"""What is known about a load or a store before it runs: its order in memory, and its alignment."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Op, Region, Shape, Value
from tilewright.ir.layout import Layout, axis_bits, dealt, log2, without
from tilewright.ir.ops.control import For
from tilewright.ir.ops.memory import Load, Read, Store, View, Write
from tilewright.ir.ops.values import Apply, Cast, Const, LaunchArgument

_MAX_FACTOR = 16
_SECTOR_BYTES, _LINE_BYTES = 32, 128


class Access(NamedTuple):
    window: View
    shape: Shape
    offsets: list[Value]
    order: list[int]  # the tile's index bits, fastest in memory first
    inner: int | None  # the tile's axis that is contiguous in memory
    width: int  # elements that one aligned instruction may move along it
    whole: bool  # whether such a run lies all inside the view or all outside

    @property
    def inner_bits(self) -> list[int]:
        return [] if self.inner is None else axis_bits(self.shape)[self.inner]

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) == 2 and not self.window.root.has_word_axis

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
        line = self.inner_bits[log2(_LINE_BYTES // self.window.root.dtype.size) :]
        if set(line) <= set(layout.registers):
            local = dealt([*without(self.order, layout.warps, line), *line], self.width, len(layout.lanes))
        candidate = Layout(local.registers, local.threads + layout.warps)
        return candidate if self.suits(candidate) else self.natural_layout(len(layout.threads))


class Accesses:
    """The alignment analysis: a power of two that divides each integer scalar."""

    def __init__(self, setting: Setting, body: Region) -> None:
        self._setting = setting
        self._factors: dict[Value, int] = {}
        for op in body.walk():
            if isinstance(op, For):
                self._factors[op.index] = math.gcd(self.factor(op.start), op.step)
            elif len(op.results) == 1 and op.result.dtype.is_integer and not op.result.shape:
                self._factors[op.result] = math.gcd(self._factor_of(op), _MAX_FACTOR)

    def factor(self, value: Value) -> int:
        """A power of two that divides `value`. Wrapping keeps it so."""
        return self._factors.get(value, 1)

    def _factor_of(self, op: Op) -> int:
        match op:
            case Const():
                return int(op.constant)
            case LaunchArgument(which=which) if which.kind == "shape":
                memory = self._setting.memory_of(which.name)
                return memory.alignment if memory.whole and memory.order[0] == which.axis else 1
            case LaunchArgument(which=which) if which.kind == "scalar" and which.name in self._setting.multiples:
                return _MAX_FACTOR
            case Cast(source=source):
                return self.factor(source)
            case Apply("add" | "sub" | "neg" | "minimum" | "maximum", inputs) | Apply("where", [_, *inputs]):
                return min(map(self.factor, inputs))
            case Apply("mul", [a, b]):
                return self.factor(a) * self.factor(b)
            case Apply("and", inputs):
                return max(map(self.factor, inputs))
            case Apply("shl", [value, shift]) if shift.constant is not None and 0 <= shift.constant < 64:
                return self.factor(value) << shift.constant
        return 1

    def of(self, op: Load | Store) -> Access:
        window, shape, offsets = op.window, op.tile.shape, op.offsets
        memory, bits = self._setting.memory_of(op.root.name), axis_bits(shape)
        axes = [window.axes.index(axis) for axis in memory.order if axis in window.axes]
        added = [axis for axis, root_axis in enumerate(window.axes) if root_axis is None]
        order = [bit for axis in (*axes, *added) for bit in bits[axis]]
        inner = next((axis for axis in axes if shape[axis] > 1), None)
        if inner is None or not memory.contiguous or window.axes[inner] != memory.order[0]:
            return Access(window, shape, offsets, order, None, 1, True)
        start = window.starts[memory.order[0]]
        width = min(memory.alignment, self.factor(start), self.factor(offsets[inner]), shape[inner])
        if window.steps[inner] != 1:
            width = 1
        if isinstance(op, Store) and op.adds:
            width = min(width, self._setting.target.widest_add(op.root.dtype))
        return Access(window, shape, offsets, order, inner, width, self.factor(window.extents[inner]) >= width)

    def widths_of_run(self, op: Read | Write, count: int) -> tuple[int, int]:
        """How many of a thread's run of elements one instruction can surely move, and how many if it proves aligned."""
        root = op.root
        if op.axis is None or op.step != 1 or root.space == "local" or (root.array and root.scope):
            return 1, 1
        if root.array is None:
            memory = self._setting.memory_of(root.name)
            widest = math.gcd(count, memory.alignment) if memory.contiguous and memory.order[0] == op.axis else 1
        else:
            *outer, row = root.array.sizes
            widest = math.gcd(count, VECTOR_BYTES // root.dtype.size) if op.axis == len(outer) else 1
            widest = math.gcd(widest, row) if math.prod(outer) > 1 else widest
        return math.gcd(widest, self.factor(op.coordinates[op.axis])), widest

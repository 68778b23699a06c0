"""What is known about a load or a store before it runs: its order in memory, and its alignment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.abi import LINE_BYTES
from tilewright.backends.cuda.memory.alignment import Alignment
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Region, Shape, Value, users
from tilewright.ir.layout import LANE_BITS, Layout, axis_bits, dealt, log2, without
from tilewright.ir.ops.memory import Atomic, Gather, Load, Read, Store, Write
from tilewright.ir.ops.scheduled import CopyTile, ReadShifted
from tilewright.ir.roots import Root
from tilewright.lazy import cached_property

_SECTOR_BYTES = 32
_ROW_ELEMENTS = 32  # for each thread
SHORTEST_RUN = 64  # bytes of a row that a warp touches at once
_MIN_SHIFTED = 4  # elements in a vector that takes two loads


class Access(NamedTuple):
    root: Root
    shape: Shape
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
        needed = min(log2(_SECTOR_BYTES // self.root.dtype.size), len(self.inner_bits))
        return layout.count <= 2 or max(owned, shared) >= needed

    def natural_layout(self, thread_bits: int) -> Layout:
        return dealt(self.order, self.width, thread_bits)

    def nearest_layout(self, layout: Layout) -> Layout:
        """`layout` if it suits, or else one that does, keeping each element in its warp if that is possible."""
        if self.suits(layout):
            return layout
        local = dealt(without(self.order, layout.warps), self.width, len(layout.lanes))
        # Beyond 128 contiguous bytes, lanes do as well on other rows, and the exchange then needs less memory.
        line = self.inner_bits[log2(LINE_BYTES // self.root.dtype.size) :]
        if set(line) <= set(layout.registers):
            local = dealt([*without(self.order, layout.warps, line), *line], self.width, len(layout.lanes))
        candidate = Layout(local.registers, local.threads + layout.warps)
        return candidate if self.suits(candidate) else self.natural_layout(len(layout.threads))


class Accesses:
    def __init__(self, setting: Setting, body: Region) -> None:
        self._setting, self._body = setting, body
        self._alignment = Alignment(setting, body)
        self.factor = self._alignment.factor

    @cached_property
    def _used(self) -> set[Value]:
        return set(users(self._body))

    def of(self, op: Load | Store | CopyTile | ReadShifted) -> Access:
        window, shape, offsets = op.window, op.shape, op.offsets
        memory, bits = self._setting.memory_of(op.root.name), axis_bits(shape)
        axes = [window.axes.index(axis) for axis in memory.order if axis in window.axes]
        added = [axis for axis, root_axis in enumerate(window.axes) if root_axis is None]
        order = [bit for axis in (*axes, *added) for bit in bits[axis]]
        inner = next((axis for axis in axes if shape[axis] > 1), None)
        if inner is None or not memory.contiguous or window.axes[inner] != memory.order[0]:
            return Access(op.root, shape, order, None, 1, True)
        start = window.starts[memory.order[0]]
        width = min(memory.alignment, self.factor(start), self.factor(offsets[inner]), shape[inner])
        width = math.gcd(width, (op.sizes or shape)[inner])
        if window.steps[inner] != 1:
            width = 1
        if isinstance(op, Store) and op.adds:
            width = min(width, self._setting.target.widest_add(op.root.dtype))
        return Access(op.root, shape, order, inner, width, self.factor(window.extents[inner]) >= width)

    def of_indexed(self, op: Gather | Atomic) -> Access:
        """A run moves at once if its index along the contiguous axis counts up, and all else is the same along it."""
        return _along(op, self._run_of(op) if op.result.shape else ())

    def unaligned(self, op: Load | Gather) -> Access | None:
        """The access in vectors that may start and end anywhere, if it has contiguous runs that are worth shifting."""
        size = op.root.dtype.size
        if isinstance(op, Gather):
            axis = self._contiguous_axis(op)
            run = () if axis is None or not op.result.shape else self._counting(op.indices, axis, VECTOR_BYTES // size)
            access = _along(op, run)
        elif (access := self.of(op)).inner is not None and op.window.steps[access.inner] == 1:
            access = access._replace(width=min(VECTOR_BYTES // size, op.shape[access.inner]))
        return access._replace(whole=False) if access.width >= _MIN_SHIFTED else None

    def why_not_in_vectors(self, op: Gather) -> str:
        """What holds a gather to an element at a time."""
        memory, window = self._setting.memory_of(op.root.name), op.window
        if not memory.contiguous or memory.order[0] not in window.axes:
            return "none of its axes is contiguous in memory"
        if min(memory.alignment, self.factor(window.starts[memory.order[0]])) == 1:
            return "the tensor's rows do not start at multiples of two elements"
        run = self._alignment.of(op.indices[window.axes.index(memory.order[0])]).counting
        if not run:
            return "its index along the contiguous axis is not known to count up from an even number"
        if not self._alignment.of(op.mask).constant_along(run):
            return "its mask or its bounds check may cut between neighbours; use `<` with a multiple of 16"
        return "another of its indices, or a step, moves along with the contiguous one"

    def _run_of(self, op: Gather | Atomic) -> tuple[int, ...]:
        """The index bits that walk through one aligned vector."""
        memory = self._setting.memory_of(op.root.name)
        if not memory.contiguous:
            return ()
        fastest, widest = memory.order[0], memory.alignment
        if isinstance(op, Gather):
            axis, indices = self._contiguous_axis(op), op.indices
            if axis is None:
                return ()
            widest = min(widest, self.factor(op.window.starts[fastest]))
        elif op.operation in ("store", "add") and op.order == "relaxed" and op.result not in self._used:
            axis, indices = fastest, op.coordinates
            if op.operation == "add":
                widest = min(widest, self._setting.target.widest_add(op.root.dtype))
        else:
            return ()
        return self._alignment.of(op.mask).constant_along(self._counting(indices, axis, widest))

    def _contiguous_axis(self, op: Gather) -> int | None:
        """The view's axis along which neighbours are adjacent in memory."""
        memory, window = self._setting.memory_of(op.root.name), op.window
        if not memory.contiguous or memory.order[0] not in window.axes:
            return None
        axis = window.axes.index(memory.order[0])
        return axis if window.steps[axis] == 1 else None

    def _counting(self, indices: list[Value], axis: int, widest: int) -> tuple[int, ...]:
        """The index bits along which one index counts up, to `widest` at most, and the others stay the same."""
        run = self._alignment.of(indices[axis]).counting[: log2(widest)]
        for other in (*indices[:axis], *indices[axis + 1 :]):
            run = self._alignment.of(other).constant_along(run)
        return run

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


def _along(op: Gather | Atomic, run: tuple[int, ...]) -> Access:
    shape, axes = op.result.shape, axis_bits(op.result.shape)
    row_major = [bit for axis in reversed(axes) for bit in axis]
    inner = next((axis for axis, bits in enumerate(axes) if run and run[0] in bits[:1]), None)
    if inner is None:
        return Access(op.root, shape, row_major, None, 1, True)
    length = max(n for n in range(len(run) + 1) if list(run[:n]) == axes[inner][:n])
    return Access(op.root, shape, [*axes[inner], *without(row_major, axes[inner])], inner, 1 << length, True)


def by_short_rows(columns: Sequence[int], others: Sequence[int], width: int, fewest_lanes: int) -> list[int]:
    """An order of index bits that gives a row to few lanes, with many elements each.

    Its reductions then take few shuffles, and its padding lies in whole registers.
    """
    lanes = min(max(len(columns) - log2(_ROW_ELEMENTS), log2(fewest_lanes)), LANE_BITS)
    return [*columns[: log2(width) + lanes], *others, *columns[log2(width) + lanes :]]

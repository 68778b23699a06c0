"""Plans a kernel's backward pass for one launch: its programs, their grids, and the memory that they need.

    structure → adjoint → interchange → ownership → coarsening

The first two see only the kernel. The others make it fast for the launch's sizes, and keep its meaning.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from tilewright.dtypes import DType
from tilewright.errors import compiling
from tilewright.ir.core import Shape
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument, Root
from tilewright.language.functions import next_power_of_2
from tilewright.tile_sizes import piece_to_copy
from tilewright.transforms.gradients import copies
from tilewright.transforms.gradients.activity import refuse_irreversible
from tilewright.transforms.gradients.adjoint import Adjoint, adjoint_of
from tilewright.transforms.gradients.coarsening import blocks_to_fill_an_sm, coarsen, should_coarsen, trips_of_a_block
from tilewright.transforms.gradients.footprints import split_output_around
from tilewright.transforms.gradients.interchange import interchange
from tilewright.transforms.gradients.ownership import Footprint, Input, filled_by, footprints_in, with_owned
from tilewright.transforms.gradients.scratch import Scratch
from tilewright.transforms.gradients.structure import without_jumps
from tilewright.transforms.gradients.tapes import TapeBudget
from tilewright.transforms.gradients.writing import plain_root

_LEAST_TILE = 32
T = TypeVar("T")
Way = Literal["owned", "interchanged", "summed", "zero"]  # in which an input gets its gradient


class Sizes(NamedTuple):
    """What a plan depends on. `argument` gives a launch's integers, and None for one that may be any."""

    grid: Shape
    shapes: Mapping[str, Shape]
    argument: Callable[[Argument], Any]
    multiprocessors: int
    has_wgmma: bool


class Buffer(NamedTuple):
    dtype: DType
    shape: Shape
    is_zeroed: bool = False  # if not, the launches write each element before anything reads it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class Launch(NamedTuple):
    program: Program
    grid: Shape


class Derivative:
    """The backward pass of one form of a kernel, for the gradients of `wrt`, from those of the outputs in `given`."""

    def __init__(self, forward: Program, wrt: Collection[str], given: Mapping[str, DType]) -> None:
        refuse_irreversible(forward)
        self.forward, self.wrt, self.given = without_jumps(forward), wrt, given
        self.inputs = {name: Input(forward.roots[name].dtype, split_output_around(self.forward, name)) for name in wrt}
        self._results: dict[Any, Any] = {}

    def plan(self, sizes: Sizes) -> Plan:
        with compiling(self.forward.location):
            return Plan(self, sizes)

    def once(self, transform: Callable[..., T], *args: Any) -> T:
        """Sizes change more often than the choices that follow from them. A program here is never changed or freed."""
        key = transform, *(id(x) if isinstance(x, Program) else x for x in args)
        if key not in self._results:
            self._results[key] = transform(*args)
        return self._results[key]

    def adjoint(self, replays: bool) -> Adjoint:
        return adjoint_of(self.forward, self.wrt, self.given, replays=replays)


class Plan:
    """A launch's tensors are the kernel's own, the `given` gradients and the `buffers`, all by name."""

    def __init__(self, derivative: Derivative, sizes: Sizes) -> None:
        self.launches: list[Launch] = []
        self.buffers: dict[str, Buffer] = {}
        self.results: dict[str, str] = {}  # for each tensor whose gradient is wanted, its buffer
        self.ways: dict[str, Way] = {}
        self._derivative, self._sizes = derivative, sizes
        self._once, self._roots = derivative.once, derivative.forward.roots
        budget = TapeBudget(derivative.forward, sizes.grid, sizes.shapes, sizes.argument)
        adjoint = self._once(derivative.adjoint, False)
        if not budget.holds_every_trip(adjoint.scratch):
            adjoint = self._once(derivative.adjoint, True)
        self.scratch: dict[Scratch, Shape] = budget.slots(adjoint.scratch)
        self.replayed = {each for each in self.scratch if budget.lacks_slots(each, self.scratch[each])}
        self.given = {name: root.name for name, root in adjoint.memory.given.items()}
        self._summed = {root.name: name for name, root in adjoint.memory.summed.items()}
        self._prepare(adjoint)
        if math.prod(sizes.grid):
            self._run(adjoint.program)
        for name in derivative.wrt:
            self._finish(name, adjoint.memory.summed.get(name) or adjoint.memory.changing[name])

    def _prepare(self, adjoint: Adjoint) -> None:
        """Make the buffers that the adjoint finds filled, and its scratch."""
        memory, used = adjoint.memory, adjoint.program.roots
        for name, root in memory.rewritten.items():
            if root.name in used:
                self._copy(root.name, root.dtype, plain_root(name, root.dtype, root.ndim), self._sizes.shapes[name])
        for name, root in memory.changing.items():
            is_needed, shape = root.name in used or name in self._derivative.wrt, self._sizes.shapes[name]
            if is_needed and name in memory.given:
                self._copy(root.name, root.dtype, memory.given[name], shape)
            elif is_needed:
                self.buffers[root.name] = Buffer(root.dtype, shape, is_zeroed=True)
        for each, slots in self.scratch.items():
            # After a fault, the sweep may take another way than the run that filled a log.
            shape, is_zeroed = (*self._sizes.grid, *slots, *each.shape), each.kind == "log"
            self.buffers[each.root.name] = Buffer(each.root.dtype, shape, is_zeroed)

    def _run(self, program: Program) -> None:
        grid = self._sizes.grid
        shared = [each.root for each in self._footprints(program) if not self._owned(each, grid)]
        tiles = tuple((root, self._product_tile(self._summed[root.name])) for root in shared)
        found = self._once(interchange, program, tiles, frozenset(self.given.values()))
        for root in found.saved:
            counts = (1 if axis is None else grid[axis] for axis in root.grid_axes)
            shape = tuple(count * (size or 1) for count, size in zip(counts, root.piece or (), strict=True))
            self.buffers[root.name] = Buffer(root.dtype, shape)
        self._launch(found.rest, grid, "owned")
        for root, tile in tiles:
            if moved := found.moved.get(root):
                shape = self._sizes.shapes[self._summed[root.name]]
                counts = (-(-shape[axis] // tile[axis]) for axis in moved.cut)
                self._launch(moved.program, (*(grid[axis] for axis in moved.kept), *counts), "interchanged")

    def _product_tile(self, name: str) -> Shape:
        """For each axis of an input, the size of a tile of its gradient, if that is made by products."""
        shape, element = self._sizes.shapes[name], self._roots[name].dtype.size
        usual = 64 if element == 8 else 128
        last = 256 if element <= 2 and self._sizes.has_wgmma else usual
        most = [*[usual] * (len(shape) - 1), last]
        return tuple(min(size, max(next_power_of_2(n), _LEAST_TILE)) for size, n in zip(most, shape, strict=False))

    def _footprints(self, program: Program) -> list[Footprint]:
        inputs = tuple((buffer, self._derivative.inputs[name]) for buffer, name in self._summed.items())
        return self._once(footprints_in, program, inputs)

    def _owned(self, footprint: Footprint, grid: Shape) -> Root | None:
        return footprint.owned(self._summed[footprint.root.name], self._sizes.shapes, grid)

    def _launch(self, program: Program, grid: Shape, way: Way) -> None:
        owned = tuple((each, root) for each in self._footprints(program) if (root := self._owned(each, grid)))
        program = self._once(with_owned, program, owned)
        filled = self._once(filled_by, program)
        for root in program.roots.values():
            if name := self._summed.get(root.name):
                self.buffers[root.name] = Buffer(root.dtype, self._sizes.shapes[name], root.name not in filled)
                self.ways[name] = "summed" if root.scope else way
        if way == "owned":
            program, grid = self._coarsened(program, grid)
        if program.body.ops:
            self.launches.append(Launch(program, grid))

    def _coarsened(self, program: Program, grid: Shape) -> Launch:
        excess = -(-math.prod(grid) // (self._once(blocks_to_fill_an_sm, program) * self._sizes.multiprocessors))
        axes = [
            axis
            for axis, count in enumerate(grid)
            if min(count, excess) > 1 and self._once(should_coarsen, program, axis)
        ]
        if not axes:
            return Launch(program, grid)
        axis = max(axes, key=grid.__getitem__)
        factor = self._once(trips_of_a_block, program, next_power_of_2(min(excess, grid[axis])))
        coarse = (*grid[:axis], -(-grid[axis] // factor), *grid[axis + 1 :])
        return Launch(self._once(coarsen, program, axis, factor), coarse)

    def _finish(self, name: str, root: Root) -> None:
        """Bring a gradient to its tensor's type."""
        dtype, shape, self.results[name] = self._roots[name].dtype, self._sizes.shapes[name], root.name
        if (buffer := self.buffers.get(root.name)) is None:
            self.buffers[root.name], self.ways[name] = Buffer(dtype, shape, is_zeroed=True), "zero"
        elif buffer.dtype is not dtype:
            self.results[name] += "_rounded"
            self._copy(self.results[name], dtype, plain_root(root.name, buffer.dtype, root.ndim), shape)

    def _copy(self, target: str, dtype: DType, source: Root, shape: Shape) -> None:
        piece, self.buffers[target] = piece_to_copy(shape), Buffer(dtype, shape)
        program = self._once(copies.copy, target, dtype, source, piece, self._derivative.forward.location)
        self.launches.append(Launch(program, tuple(-(-n // size) for n, size in zip(shape, piece, strict=True))))

"""Has one block do the work of several along an axis of the grid, in a loop.

If they all add to the same tile of a gradient, as to that of a weight which every row reads, the block sums their
terms in registers first. And while it waits for many reductions, the loop already fetches the next tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.core import Op, Value
from tilewright.ir.ops.control import Control
from tilewright.ir.ops.memory import Atomic, MemoryAccess, Store, View
from tilewright.ir.ops.tiles import BlockIndex, Dot, Reduce
from tilewright.ir.ops.values import LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.roots import Argument, Root
from tilewright.language import functions, shapes
from tilewright.language.views import block_index
from tilewright.transforms.gradients.names import forward_blocks
from tilewright.transforms.gradients.writing import empty_like, finish, view_on, writing

_MOST_SUMMED = 32768  # elements that a block keeps in registers
_ELEMENTS_PER_SM, _FEWEST_BLOCKS, _MOST_BLOCKS = 16384, 4, 64
_MANY_REDUCTIONS = 4
_MOST_WAVES, _FEWEST_TRIPS, _FEWEST_ELEMENTS = 8, 8, 32768  # the last two are a block's


def should_coarsen(program: Program, axis: int) -> bool:
    """Whether it is possible along this axis, and worth it."""
    summed = sum(store.tile.size for store in _shared_additions(program, _repeated(program, axis)))
    waits_much = len(program.body.find(Reduce)) >= _MANY_REDUCTIONS and not program.body.find(Control)
    is_listed = any(root.splits or root.rows for root in program.roots.values())
    return (summed > 0 or waits_much) and summed <= _MOST_SUMMED and not is_listed and not _would_spill(program)


def _would_spill(program: Program) -> bool:
    """A loop keeps a long row from being spread over a cluster, and its running sums take registers too.

    A kernel with a product is never spread, so it loses nothing.
    """
    largest, adds = _largest_tile(program), any(store.adds for store in program.body.find(Store))
    is_too_long = largest >= _ELEMENTS_PER_SM if adds else largest > _ELEMENTS_PER_SM
    return is_too_long and not program.body.find(Dot)


def blocks_to_fill_an_sm(program: Program) -> int:
    return min(max(_ELEMENTS_PER_SM // _largest_tile(program), _FEWEST_BLOCKS), _MOST_BLOCKS)


def trips_of_a_block(program: Program, in_one_wave: int) -> int:
    """Several waves of shorter blocks are up to a sixth faster than one, if each block still pays for its start."""
    largest = _largest_tile(program)
    if largest >= _ELEMENTS_PER_SM // 2:  # `_FEWEST_BLOCKS` of those take several waves as it is
        return in_one_wave
    fewest = max(functions.next_power_of_2(_FEWEST_ELEMENTS // largest), _FEWEST_TRIPS)
    return max(in_one_wave // _MOST_WAVES, min(in_one_wave, fewest))


def _largest_tile(program: Program) -> int:
    return max((result.size for op in program.body.walk() for result in op.results), default=1)


def coarsen(program: Program, axis: int, factor: int) -> Program:
    repeated, result = _repeated(program, axis), empty_like(program)
    shared = _shared_additions(program, repeated)
    result.roots = {name: _enlarged(root, axis, factor) for name, root in program.roots.items()}
    with writing(result) as builder:
        copier = _Coarsener(builder)
        copier.roots, copier.axis = result.roots, axis
        copier.inline([op for op in program.body.ops if op not in repeated])

        def trip(index: Value, *totals: Value) -> list[Value]:
            copier.index = index
            copier.inline([op for op in program.body.ops if op in repeated and op not in shared])
            return [builder.add(total, copier.mapped[store.tile]) for total, store in zip(totals, shared, strict=True)]

        first = block_index()[axis] * factor
        stop = functions.minimum(first + factor, forward_blocks(axis))
        zeros = [shapes.zeros(store.shape, store.tile.dtype)._value for store in shared]
        for store, total in zip(shared, builder.count(first._value, stop._value, zeros, trip), strict=True):
            builder.location = store.location
            builder.insert(
                store.with_operands([total if x is store.tile else copier.mapped[x] for x in store.operands])
            )
    return finish(result)


def _repeated(program: Program, axis: int) -> set[Op]:
    """The outermost operations that must run for each of the old blocks."""
    found: set[Op] = set()
    for op in program.body.ops:
        changes = isinstance(op, Control | Atomic) or (isinstance(op, MemoryAccess) and op.root.writable)
        is_index = any(isinstance(inner, BlockIndex) and inner.axis == axis for inner in op.walk())
        if changes or is_index or any(x.op in found for inner in op.walk() for x in inner.operands):
            found.add(op)
    return found


def _shared_additions(program: Program, repeated: set[Op]) -> list[Store]:
    additions = (op for op in program.body.ops if isinstance(op, Store) and op.adds)
    return [op for op in additions if not any(x.op in repeated for x in (op.view, op.mask, *op.offsets))]


def _enlarged(root: Root, axis: int, factor: int) -> Root:
    if root.piece is None:
        return root
    piece = (size and size * factor if root.grid_axis(i) == axis else size for i, size in enumerate(root.piece))
    return replace(root, piece=tuple(piece))


class _Coarsener(Rewriter):
    roots: dict[str, Root]
    axis: int
    index: Value  # of the old block

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        match op:
            case BlockIndex() if op.axis == self.axis:
                return [self.index]
            case LaunchArgument() if op.which == Argument("grid", axis=self.axis):
                return [forward_blocks(self.axis)._value]
            case View() if op.root.piece is not None:
                return [view_on(self.roots[op.root.name], op.with_operands(operands))]
            case Atomic():
                return super().rewrite(_with_root(op, self.roots[op.root.name]), operands)
        return super().rewrite(op, operands)


def _with_root(atomic: Atomic, root: Root) -> Atomic:
    copy = atomic.with_operands(atomic.operands)
    copy.root, copy.results = root, atomic.results
    return copy

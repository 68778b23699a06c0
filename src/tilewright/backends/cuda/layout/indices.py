"""Lays out the index tiles of the gathers that threads copy.

Each thread computes for itself the indices and the mask of the vectors that it copies, from the loads that they start
with, so nothing passes between threads. No operation moves into a loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from tilewright.dtypes import bool_
from tilewright.errors import InternalError
from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Value
from tilewright.ir.layout import Layout
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.scheduled import CopyRows, Role
from tilewright.ir.ops.tiles import Rearrangement
from tilewright.ir.projections import source_bits
from tilewright.ir.rewrite import has_effect, prune
from tilewright.ir.scheduled import ScheduledProgram


def lay_out_indices(kernel: ScheduledProgram, moved_sites: Collection[int]) -> None:
    """The copies of a check report in its place if its site has moved, and otherwise do not report."""
    body = kernel.program.body
    wanted: dict[Value, dict[Layout, None]] = defaultdict(dict)
    for op in reversed(list(body.walk())):
        for layout in [op.plan.index_layout] if isinstance(op, CopyRows) else _layouts_of(op, wanted):
            for tile in (operand for operand in op.operands if operand.shape):
                wanted[tile][_for_operands(op, layout)] = None
    if wanted:
        _Copier(kernel, wanted, moved_sites).visit(body)
        replaced = {tile.op for tile in wanted if isinstance(tile.op, Check) and tile.op.site in moved_sites}
        prune(body, lambda op: has_effect(op) and op not in replaced)
    for producer in body.find(Role)[:1]:
        for tile in (result for op in producer.walk() for result in op.results if result.shape):
            if tile not in kernel.layouts:  # it would be laid out among the consumer's threads
                raise InternalError("the producer has a tile that none of its copies needs", tile.op.location)


def _layouts_of(op: Op, wanted: dict[Value, dict[Layout, None]]) -> list[Layout]:
    return [layout for result in op.results for layout in wanted.get(result, ())]


def _for_operands(op: Op, layout: Layout) -> Layout:
    return layout.through(source_bits(op)) if isinstance(op, Rearrangement) else layout


class _Copier:
    def __init__(
        self, kernel: ScheduledProgram, wanted: dict[Value, dict[Layout, None]], moved_sites: Collection[int]
    ) -> None:
        self.kernel, self.wanted, self.moved_sites = kernel, wanted, moved_sites
        self.builder = Builder(Region(), share=False)
        self.copies: dict[tuple[Value, Layout], Value] = {}

    def visit(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        with self.builder.inside(region):
            for op in ops:
                for inner in op.regions:
                    self.visit(inner)
                if isinstance(op, CopyRows):
                    op.set_operands(self._operands(op, op.plan.index_layout))
                region.ops.append(op)
                self.builder.location = op.location
                for layout in _layouts_of(op, self.wanted):
                    self._copy(op, layout)

    def _copy(self, op: Op, layout: Layout) -> None:
        copy = op.with_operands(self._operands(op, _for_operands(op, layout)))
        if isinstance(copy, Check) and copy.site not in self.moved_sites:
            copy.active = self.builder.const(False, bool_)
        tile = self.copies[op.result, layout] = self.builder.result(copy, *op.result.type)
        self.kernel.layouts[tile] = layout

    def _operands(self, op: Op, layout: Layout) -> list[Value]:
        return [self.copies[operand, layout] if operand.shape else operand for operand in op.operands]

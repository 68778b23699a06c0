"""Unrolls the short loops that load tiles, as a stencil's does, so that a trip's loads need not wait for the last's."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.core import Op, Value
from tilewright.ir.ops.control import Exit, For
from tilewright.ir.ops.memory import Gather, Load
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter

_MAX_TRIPS = 8
_MAX_ELEMENTS = 1 << 19  # that the unrolled operations compute in all, which bounds the code's size


def unroll_short_loops(program: Program) -> Program:
    """Not in a kernel with products, whose loops are pipelined."""
    if program.body.find(Dot) or not any(map(_is_short, program.body.walk())):
        return program
    return _Unroller().run(program)


def _is_short(op: Op) -> bool:
    if not isinstance(op, For) or not op.trips or op.trips > _MAX_TRIPS:
        return False
    *body, last = op.body.ops
    is_straight = isinstance(last, Exit) and last.target is op.label and not any(inner.regions for inner in body)
    loads = any(isinstance(inner, Load | Gather) and inner.result.shape and not inner.root.writable for inner in body)
    elements = sum(result.size for inner in body for result in inner.results)
    return is_straight and loads and op.trips * elements <= _MAX_ELEMENTS


class _Unroller(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, For) or not _is_short(op):
            return super().rewrite(op, operands)
        *body, last = op.body.ops
        carried = [self.mapped[value] for value in op.initial]
        for index in range(op.start.constant, op.stop.constant, op.step):
            self.mapped[op.index] = self.builder.const(index, op.index.dtype)
            self.mapped.update(zip(op.carried, carried, strict=True))
            self.inline(body)
            carried = [self.mapped[value] for value in last.operands]
        return carried

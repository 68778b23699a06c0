"""Keeps a warp together in a hopeful copy.

Inside a loop, ptxas regroups the threads after each branch even if some may jump out. Elsewhere it regroups them only
where all paths meet, so a jump to the original would leave them apart until the copy ends. So there, a thread that
gives up first goes to the end of its branch or loop with the others, and only then jumps.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from tilewright.dtypes import int32
from tilewright.ir.core import Label, Op, Region, Type, Value, types_of
from tilewright.ir.ops.control import Control, Exit, If, Scope, escapes
from tilewright.ir.ops.values import Asm
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


def keep_converged(program: Program, restarts: Collection[Label]) -> Program:
    copies = [scope for scope in program.body.find(Scope) if scope.label in restarts]
    return _Regrouper({op: copy.label for copy in copies for op in _parting(copy.body, copy.label)}).run(program)


def _parting(region: Region, restart: Label) -> list[Op]:
    """The branches and loops, outside any loop, in which a thread may give up, and after which work follows."""
    found: list[Op] = []
    for at, op in enumerate(region.ops):
        if isinstance(op, Control) and restart in escapes(op):
            is_one_test = isinstance(op, If) and all(len(side.ops) == 1 for side in op.regions)
            if not is_one_test and any(not isinstance(later, Exit) for later in region.ops[at + 1 :]):
                found.append(op)
            if not op.is_loop:
                found += [inner for side in op.regions for inner in _parting(side, restart)]
    return found


class _Regrouper(Rewriter):
    def __init__(self, parting: dict[Op, Label]) -> None:
        super().__init__()
        self._parting = parting
        self._detours: dict[Label, tuple[Label, list[Type]]] = {}

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Exit) and op.target in self._detours:
            self._give_up(op.target)
            return []
        if op not in self._parting:
            return super().rewrite(op, operands)
        builder, restart, end, outer = self.builder, self._parting[op], Label(), dict(self._detours)
        self._detours[restart] = end, types_of(op.results)
        with builder.inside(Region()) as body:
            builder.exit(end, [*super().rewrite(op, operands), builder.const(1)])
        self._detours = outer
        *results, goes_on = builder.insert(Scope(body, end), [*types_of(op.results), (int32, ())]).results
        hidden = builder.result(Asm([goes_on], "mov.b32 %0, %1;", np.copy), int32)  # or NVRTC would restore the jump
        label, stay, leave = Label(), Region(), Region()
        with builder.inside(stay):
            builder.exit(label)
        with builder.inside(leave):
            self._give_up(restart)
        builder.insert(If(builder.ne(hidden, 0), stay, leave, label))
        return results

    def _give_up(self, restart: Label) -> None:
        builder = self.builder
        if restart not in self._detours:
            builder.exit(restart)
            return
        end, types = self._detours[restart]
        unset = [builder.result(Asm([], "", int), dtype) for dtype, _ in types]  # a constant would take a move
        builder.exit(end, [*unset, builder.const(0)])

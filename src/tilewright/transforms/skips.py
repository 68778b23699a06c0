"""Lets a short kernel with splits or rows load its inputs while it waits to learn whether they passed their check.

A block leaves at once if they did not, and ptxas starts no load before that branch. Where writes are the kernel's only
effects, masking them does as well. A table that failed gives empty pieces and no rows, so every load stays in bounds.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.core import Op, Value, types_of
from tilewright.ir.ops.control import If
from tilewright.ir.ops.memory import Atomic, Store
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, has_effect


def skips_to_masks(program: Program) -> Program:
    ops = list(program.body.walk())
    if not any(map(_is_skip, ops)) or any(root.has_spare_blocks for root in program.roots.values()):
        return program
    if any(op.is_loop or isinstance(op, Dot) or (has_effect(op) and not isinstance(op, Store | Atomic)) for op in ops):
        return program
    return _Masker().run(program)


def _is_skip(op: Op) -> bool:
    return isinstance(op, If) and op.skips_block


class _Masker(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._runs = self.builder.true()

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if _is_skip(op):
            self._runs = builder.apply("not", operands[0])
            return []
        if isinstance(op, Store | Atomic):
            write = op.with_operands(operands)
            write.mask = builder.and_(write.mask, self._runs)
            return builder.insert(write, types_of(op.results)).results
        return super().rewrite(op, operands)

"""Gives a float32 tanh to the hardware's approximation, where nothing can magnify its relative error of 2**-11.

That is about one rounding to float16. Multiplying and dividing keep a relative error as it is, but a sum may cancel, as
`1 + tanh(x)` does, and `exp(cap * tanh(x))` multiplies it by `cap`. So only a short list of uses is allowed.
"""

from collections.abc import Sequence

from tilewright.dtypes import float32
from tilewright.ir.core import Op, Region, Value
from tilewright.ir.ops.memory import Store, Write
from tilewright.ir.ops.tiles import Dot, Rearrangement, Slice, Take
from tilewright.ir.ops.values import Apply, Cast
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


def approximate_tanh(program: Program) -> Program:
    chosen = _approximable(program.body)
    return _Approximator(chosen).run(program) if chosen else program


class _Approximator(Rewriter):
    def __init__(self, chosen: set[Op]) -> None:
        super().__init__()
        self.chosen = chosen

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.chosen:
            return [self.builder.apply("tanh_roughly", *operands)]
        return super().rewrite(op, operands)


def _approximable(body: Region) -> set[Op]:
    """Follow each tanh's error forward, and keep those whose every path ends in a store or a product of 16 bits."""
    chosen: set[Op] = set()
    errors: dict[Value, set[Op]] = {}  # whose errors each value would carry
    for op in body.walk():
        inexact = [operand for operand in op.operands if operand in errors]
        causes = set().union(*(errors[operand] for operand in inexact))
        if inexact and _keeps_relative_error(op, len(inexact)):
            errors[op.result] = causes
        elif not (_is_final(op) and all(operand.dtype.size <= 2 for operand in inexact)):
            chosen -= causes
        if isinstance(op, Apply) and op.kind == "tanh" and op.result.dtype is float32:
            chosen.add(op)
            errors[op.result] = {op}
    return chosen


def _keeps_relative_error(op: Op, inexact_operands: int) -> bool:
    if isinstance(op, Apply):
        # The errors of two factors add up, while a selection has only one of its operands'.
        return op.kind in ("neg", "abs", "where") or (op.kind in ("mul", "div") and inexact_operands == 1)
    return isinstance(op, Rearrangement | Slice | Take) or (isinstance(op, Cast) and op.result.dtype.is_float)


def _is_final(op: Op) -> bool:
    """A thread kernel's own arrays are only a stop on the way, and a store that adds is a sum."""
    if isinstance(op, Store):
        return not op.adds
    return isinstance(op, Dot) or (isinstance(op, Write) and op.root.array is None)

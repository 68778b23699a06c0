"""Takes the addition out of a loop's float8 products, so that they can run beside other work.

Tensor cores add such products in about 14 bits, so threads must add each one to its sum in any case. Once that is an
operation of its own, the product need not be waited for at once, and `acc * alpha + p @ v` takes one multiply-add.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilewright.backends.cuda.mma.choice import fits_one_run
from tilewright.backends.cuda.remarks import Remarks
from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.backends.cuda.schedule.three_warpgroups import fits_three_warpgroups
from tilewright.ir.core import Op, Value, users
from tilewright.ir.ops.control import For
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


def separate_partial_sums(program: Program, choices: Choices, remarks: Remarks) -> Program:
    """Return `program` itself if no product qualifies."""
    separated = set()
    for loop in program.body.find(For):
        dots = loop.body.find(Dot)
        for dot in dots if len(dots) > 1 else ():  # a lone product has no other work to overlap with
            if (
                choices.mma[dot].engine == "wgmma"
                and choices.mma[dot].promoted
                and fits_one_run(dot, in_parts=choices.may_take_three and fits_three_warpgroups(dot))
            ):
                separated.add(dot)
                remarks.note(dot, "each trip's product starts from zero, and is added to its sum in float32")
    return _Separator(program, separated).run(program) if separated else program


class _Separator(Rewriter):
    def __init__(self, program: Program, separated: Collection[Dot]) -> None:
        super().__init__()
        self.separated, self.readers = separated, users(program.body)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, Dot) or op not in self.separated:
            return super().rewrite(op, operands)
        builder, (left, right, total) = self.builder, operands
        zeros = builder.broadcast(builder.const(0, total.dtype), total.shape)
        partial = builder.result(Dot(left, right, zeros, sizes=op.sizes), *total.type)
        if op.subtracts:
            return [builder.sub(total, partial)]
        if total.op.kind == "mul" and self.readers[op.accumulator] == [op]:
            return [builder.apply("fma", *total.op.operands, partial)]
        return [builder.add(total, partial)]

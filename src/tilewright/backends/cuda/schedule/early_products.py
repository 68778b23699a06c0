"""Starts a trip's independent products together, so that the later ones run beside the work on the first one's result.

This moves the last line up:

    s = a @ b
    p = exp(s)
    t = c @ d
"""

from __future__ import annotations

from tilewright.backends.cuda.remarks import Refusal, Remarks
from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.backends.cuda.schedule.reordering import (
    fit_in_registers,
    independent_products,
    reads_an_output,
    trip_head,
)
from tilewright.ir.core import Op, Region
from tilewright.ir.ops.control import For, escapes
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, downstream, has_effect

_SPARE_REGISTERS = 24  # for addresses and counters


def start_products_early(program: Program, choices: Choices, remarks: Remarks) -> Program:
    """If no loop gains, this gives `program` itself."""
    reordered: dict[Region, Region] = {}
    for loop in program.body.find(For):
        body = loop.body.ops
        dots = [op for op in body if isinstance(op, Dot)]
        firsts = [dot for dot in independent_products(loop.body, dots) if choices.mma[dot].is_asynchronous]
        if len(firsts) < 2:
            continue
        awaiting = downstream(loop.body, [dot.result for dot in firsts])
        if awaiting.isdisjoint(body[: body.index(firsts[-1])]):
            continue
        head = trip_head(loop.body, firsts, awaiting)
        if not isinstance(head, Refusal):
            head = _why_not_early(program, loop, head, firsts, choices) or head
        if isinstance(head, Refusal):
            remarks.note(firsts[-1], f"the product does not start with the trip's first: {head.reason}")
            continue
        remarks.note(firsts[-1], "the product starts with the trip's first, and runs beside the work on that one")
        reordered[loop.body] = Region(loop.body.params)
        reordered[loop.body].ops = [*(op for op in body if op in head), *(op for op in body if op not in head)]
    return _Reorderer(reordered).run(program) if reordered else program


def _why_not_early(program: Program, loop: For, head: set[Op], firsts: list[Dot], choices: Choices) -> Refusal | None:
    if any(map(escapes, loop.body.ops[:-1])):
        return Refusal("a trip may end early")
    acts = any(has_effect(inner) and (op.regions or not isinstance(op, Fallible)) for op in head for inner in op.walk())
    if acts or reads_an_output(head):
        return Refusal("its operands must be made in order")
    # Half as much again as the first result stands for what is made from it.
    fresh = [dot.real_bytes for dot in firsts if dot.accumulator not in loop.carried]
    live_bytes = (
        sum(program.real_size(tile) * tile.dtype.size for tile in loop.carried) + sum(fresh) + firsts[0].real_bytes // 2
    )
    if not fit_in_registers(live_bytes, choices, _SPARE_REGISTERS):
        return Refusal("the tiles that are then alive together would not fit in registers")
    return None


class _Reorderer(Rewriter):
    def __init__(self, reordered: dict[Region, Region]) -> None:
        super().__init__()
        self.reordered = reordered

    def copy(self, region: Region) -> Region:
        return super().copy(self.reordered.get(region, region))

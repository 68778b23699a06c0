"""Has two warpgroups take turns to start their products, so that one's run beside the other's element-wise work."""

from __future__ import annotations

from tilewright.backends.cuda.remarks import Refusal, Remarks
from tilewright.backends.cuda.schedule.barriers import has_block_barrier
from tilewright.backends.cuda.schedule.trips import guards_of
from tilewright.backends.cuda.schedule.waits import carried_operands
from tilewright.ir.core import Op, Region
from tilewright.ir.ops.control import For
from tilewright.ir.ops.scheduled import FirstTurn, PassTurn, Product, Role, TakeTurn, WaitFull
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARPGROUP

_WORK_WORTH_TURNS = 256  # multiplications in a trip, for each element of its largest result


def insert_ping_pong(kernel: ScheduledProgram, remarks: Remarks) -> None:
    """It applies to rotated loops, which start all their products at the top of a trip."""
    body = kernel.program.body
    for loop in filter(carried_operands, body.find(For)):
        _, run = guards_of(loop.body)
        end = _end_of_turn(kernel, run)
        if isinstance(end, Refusal):
            remarks.note(loop, f"warpgroups do not take turns: {end.reason}")
            continue
        remarks.note(loop, "pipeline: the two warpgroups take turns")
        run.ops[:end] = [TakeTurn(), *run.ops[:end], PassTurn()]
    if body.find(TakeTurn):
        body.find(Role)[-1].body.ops.insert(0, FirstTurn())


def _end_of_turn(kernel: ScheduledProgram, trip: Region) -> int | Refusal:
    """How many of a trip's operations a warpgroup runs before it passes the turn."""
    if kernel.threads != 2 * WARPGROUP:
        return Refusal("there are not two")
    dots, ops = trip.find(Product), trip.ops
    end = 1 + max(at for at, op in enumerate(ops) if dots[-1] in op.walk())
    if any(op.regions for op in ops[:end]):
        return Refusal("a trip does not start its products in one straight run")
    work = sum(dot.result.size * dot.left.shape[-1] for dot in dots)
    if work < _WORK_WORTH_TURNS * max(dot.result.size for dot in dots):
        return Refusal("the element-wise work outlasts the products")
    return next((at for at in range(end) if _needs_the_other(kernel, ops[at], ops[:at])), end)


def _needs_the_other(kernel: ScheduledProgram, op: Op, earlier: list[Op]) -> bool:
    """Whether `op` waits for the other warpgroup's work in this trip, which cannot start without the turn."""
    if isinstance(op, WaitFull):  # a ring that has gone round needs both to release a stage
        taken = sum(isinstance(each, WaitFull) and each.ring is op.ring for each in earlier)
        return taken >= kernel.allocation.stages[op.ring]
    return has_block_barrier(kernel, op)

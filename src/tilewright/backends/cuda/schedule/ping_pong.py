"""Has warpgroups take turns, so that one's products run beside another's element-wise work.

Two warpgroups take turns to start their products. With three, the tensor cores are not the limit, so they take turns
at their exponentials.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from tilewright.backends.cuda.remarks import Refusal, Remarks
from tilewright.backends.cuda.schedule.barriers import has_block_barrier
from tilewright.backends.cuda.schedule.trips import guards_of
from tilewright.backends.cuda.schedule.waits import carried_operands
from tilewright.ir.core import Op, Region
from tilewright.ir.ops.control import For, escapes
from tilewright.ir.ops.engines import WgmmaWait
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.scheduled import AsyncDot, FirstTurn, PassTurn, Product, Role, TakeTurn, WaitFull
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARPGROUP

_WORK_WORTH_TURNS = 256  # multiplications in a trip, for each element of the result that threads work on


def insert_ping_pong(kernel: ScheduledProgram, remarks: Remarks) -> None:
    """A rotated loop's turn is the top of a trip. In another, it lasts from one trip's end into the next trip."""
    body = kernel.program.body
    for region in [region for op in body.walk() for region in op.regions]:
        for loop in [op for op in region.ops if isinstance(op, For) and not carried_operands(op)]:
            if between := _between_turns(kernel, loop):
                remarks.note(loop, "pipeline: the two warpgroups take turns")
                loop.body.ops[between] = [PassTurn(), *loop.body.ops[between], TakeTurn()]
                at = region.ops.index(loop)
                region.ops[at : at + 1] = [TakeTurn(), loop, PassTurn()]
            elif kernel.idle_threads and _take_turns_at_exponentials(kernel, loop):
                remarks.note(loop, "pipeline: the three warpgroups take turns")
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


def _between_turns(kernel: ScheduledProgram, loop: For) -> slice | None:
    """Find a trip's element-wise work, if it lies between two runs of products and feeds the second."""
    *ops, _ = loop.body.ops
    dots = [op for op in ops if isinstance(op, AsyncDot)]
    is_straight = dots == loop.body.find(Product) and not escapes(loop) and not any(map(escapes, ops))
    if kernel.threads != 2 * WARPGROUP or not is_straight:
        return None
    waits = [at for at, op in enumerate(ops) if isinstance(op, WgmmaWait) and op.values]
    places = map(ops.index, dots)
    gaps = [(a, b) for a, b in itertools.pairwise(places) if any(a < at < b for at in waits)]
    if len(gaps) != 1 or not dots[-1].mma.chained:
        return None
    if _work_of(dots) < _WORK_WORTH_TURNS * dots[0].result.size:
        return None
    # The warpgroup that has the turn waits for the next trip's stages, while the other still holds this trip's.
    stages = collections.Counter(op.ring for op in loop.body.find(WaitFull))
    is_shallow = any(kernel.allocation.stages[ring] <= 2 * count for ring, count in stages.items())
    if is_shallow or any(has_block_barrier(kernel, op) or isinstance(op, Faulted) for op in loop.walk()):
        return None
    return slice(gaps[0][0] + 1, gaps[0][1])


def _take_turns_at_exponentials(kernel: ScheduledProgram, loop: For) -> bool:
    """Insert turns, and return whether that was possible. A turn lasts until the trip's last product starts.

    Without turns the warpgroups fall into step, and all wait for the special function unit at once.
    """
    ops, dots = loop.body.ops, loop.body.find(Product)
    if len(dots) < 2 or dots[-1] not in ops or escapes(loop) or any(map(escapes, ops[:-1])):
        return False
    stop = ops.index(dots[-1])
    exponentials = (op for op in ops[:stop] if op.kind in ("exp", "exp2") and op.result.size == dots[0].result.size)
    turn = ops[next(map(ops.index, exponentials), stop) : stop]
    if not turn or any(op.regions or isinstance(op, Product) for op in turn):
        return False
    # The warpgroup with the turn must not wait for a stage that the others release only during or after their turns.
    taken = collections.Counter(op.ring for op in ops[:stop] if isinstance(op, WaitFull))
    if any(count > kernel.allocation.stages[ring] for ring, count in taken.items()):
        return False
    ops[stop - len(turn) : stop] = [TakeTurn(holds_back=True), *turn, PassTurn()]
    return True


def _work_of(dots: Sequence[Product]) -> int:
    return sum(dot.result.size * dot.left.shape[-1] for dot in dots)


def _end_of_turn(kernel: ScheduledProgram, trip: Region) -> int | Refusal:
    """How many of a trip's operations a warpgroup runs before it passes the turn."""
    if kernel.threads != 2 * WARPGROUP:
        return Refusal("there are not two")
    dots, ops = trip.find(Product), trip.ops
    end = 1 + max(at for at, op in enumerate(ops) if dots[-1] in op.walk())
    if any(op.regions for op in ops[:end]):
        return Refusal("a trip does not start its products in one straight run")
    if _work_of(dots) < _WORK_WORTH_TURNS * max(dot.result.size for dot in dots):
        return Refusal("the element-wise work outlasts the products")
    return next((at for at in range(end) if _needs_the_other(kernel, ops[at], ops[:at])), end)


def _needs_the_other(kernel: ScheduledProgram, op: Op, earlier: list[Op]) -> bool:
    """Whether `op` waits for the other warpgroup's work in this trip, which cannot start without the turn."""
    if isinstance(op, WaitFull):  # a ring that has gone round needs both to release a stage
        taken = sum(isinstance(each, WaitFull) and each.ring is op.ring for each in earlier)
        return taken >= kernel.allocation.stages[op.ring]
    return has_block_barrier(kernel, op)

"""Starts loads of inputs together, in a kernel that has no pipeline, so that their latencies overlap.

ptxas moves no load past a barrier or a branch, and a bounds check is a branch. An input never changes, so a load of
one may go anywhere that its operands allow. The price is the registers that its result holds meanwhile.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.backends.cuda.remarks import Remarks
from tilewright.ir.core import Effect, Op, Region
from tilewright.ir.ops.control import Control
from tilewright.ir.ops.memory import Gather, Load
from tilewright.ir.ops.scheduled import Product
from tilewright.ir.rewrite import needed_by
from tilewright.ir.scheduled import ScheduledProgram

_MAX_REGISTERS = 12  # that early loads may hold at any one place
_STAGED_DISCOUNT = 4


@dataclass
class _Stretch:
    """Loads that start together, and what follows them up to the next such."""

    loads: list[Op]  # with the arithmetic that they need
    rest: list[Op]
    room: int  # in registers, for more loads that start here or earlier


def start_loads_early(kernel: ScheduledProgram, remarks: Remarks) -> None:
    body = kernel.program.body
    if not kernel.rings and not body.find(Product):
        for region in [region for op in body.find(Control) for region in op.regions]:
            _reorder(region, kernel, remarks)


def _reorder(region: Region, kernel: ScheduledProgram, remarks: Remarks) -> None:
    stretches = [_Stretch([], [], room=0)]
    for op in region.ops:
        if not isinstance(op, Load | Gather):
            stretches[-1].rest.append(op)
            if isinstance(op, Control):  # it may leave the region, or run for long
                stretches[-1].room = 0
            continue
        registers = kernel.layout_of(op.result).count * op.result.dtype.size // 4 or 1
        if op in kernel.staged:  # it would otherwise wait behind a barrier
            registers = min(registers // _STAGED_DISCOUNT, _MAX_REGISTERS)
        if op.root.writable or not _join(op, registers, stretches):
            stretches.append(_Stretch([op], [], _MAX_REGISTERS))
        elif op.result.shape and any(other.effects for other in stretches[-1].rest):
            remarks.note(op, f"`{op.root.name}` is read early, together with an earlier load")
    region.ops = [op for stretch in stretches for op in (*stretch.loads, *stretch.rest)]


def _join(load: Op, registers: int, stretches: list[_Stretch]) -> bool:
    """Put a load with the earliest others that it can reach, if there are any."""
    moving, passed = [load], 0
    for stretch in reversed(stretches):
        later = stretches[-passed].loads if passed else []
        needed = needed_by(moving, [*stretch.rest, *later])
        if registers > stretch.room or not all(map(_is_free_to_move, needed)):
            break
        moving, passed = [*needed, *moving], passed + 1
    if not passed:
        return False
    for stretch in stretches[-passed:]:
        stretch.loads = [op for op in stretch.loads if op not in moving]
        stretch.rest = [op for op in stretch.rest if op not in moving]
        stretch.room -= registers
    stretches[-passed].loads += moving
    return True


def _is_free_to_move(op: Op) -> bool:
    return op.effects is Effect.NONE and not op.regions and not any(result.shape for result in op.results)

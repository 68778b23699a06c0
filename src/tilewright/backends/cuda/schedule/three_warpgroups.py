"""Gives 192 rows three warpgroups. Layouts count four, of which the last holds only padding, and is never started."""

from __future__ import annotations

from tilewright.ir.layout import is_padding, log2
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.scheduled import InShared, Role, WriteShared
from tilewright.ir.ops.threads import Barrier
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.resources import MmaChoice
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARP, WARPGROUP

_ROWS, _MOST_COLUMNS = range(129, 193), 256  # the columns of all products must fit a thread's registers
_MORE_IN_FLOAT8 = 8  # columns, since float8 left operands take fewer registers


def fits_three_warpgroups(dot: Dot) -> bool:
    """Whether each of three warpgroups could hold its share of this product's result, beside a sum as large."""
    rows, columns = dot.real_sizes[-3:-1]
    return rows in _ROWS and 2 * columns <= _MOST_COLUMNS + 2 * _MORE_IN_FLOAT8


def suits_three_warpgroups(mma: dict[Dot, MmaChoice]) -> bool:
    sides = [dot.real_sizes[:2][:: -1 if choice.swapped else 1] for dot, choice in mma.items()]
    are_plain = all(choice.is_asynchronous and len(dot.result.shape) == 2 for dot, choice in mma.items())
    most = _MOST_COLUMNS + _MORE_IN_FLOAT8 * all(choice.dtype.size == 1 for choice in mma.values())
    fit = all(rows in _ROWS for rows, _ in sides) and sum({columns for _, columns in sides}) <= most
    return bool(mma) and are_plain and fit


def needs_every_warpgroup(kernel: ScheduledProgram) -> bool:
    """Whether the fourth warpgroup must run, because others wait for it or it alone holds some real element."""
    program, consumer = kernel.program, kernel.program.body.find(Role)[-1]
    for op in consumer.walk():
        has_buffer = isinstance(op, WriteShared) or (op in kernel.scratch and not kernel.scratch[op].per_warp)
        if has_buffer or isinstance(op, Faulted) or (isinstance(op, Barrier) and op.threads > WARP):
            return True
        for tile in (result for result in op.results if result.shape and not isinstance(op, InShared)):
            low, high = kernel.layouts[tile].threads[log2(WARPGROUP) :]
            if low and high and not is_padding(low | high, tile.shape, program.real_shape(tile)):
                return True
    return False

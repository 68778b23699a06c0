"""Decides whether a loop with no product gains from a ring, which costs a barrier in each trip, or from a deep one."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.repeatable import why_not_trips_ahead
from tilewright.backends.cuda.schedule.transport import TileRead
from tilewright.ir.core import Op
from tilewright.ir.ops.control import AnyLoop
from tilewright.ir.ops.memory import Load
from tilewright.ir.program import Program

_MIN_TRIP_BYTES, _MAX_TRIP_BYTES = 512, 64 * 1024
_LONG_READ_BYTES = 64 * 1024
_FEW_BLOCKS = 2, 3, 4  # even one leaves room for a second, which may be a part of its loop or the next launch's


def streamed_inputs(program: Program) -> list[str]:
    """The inputs from which loops load tiles."""
    names = {op.root.name for op in program.body.looped() if isinstance(op, Load)}
    return [name for name, root in program.roots.items() if name in names and not root.writable]


def blocks_per_sm_if_few(pieces: int, multiprocessors: int, tensor_bytes: Iterable[int]) -> int | None:
    """A launch's `Setting.blocks_per_sm`, if each piece has much to read."""
    count = next((count for count in _FEW_BLOCKS if pieces <= count * multiprocessors), None)
    return count if count and sum(tensor_bytes) >= pieces * _LONG_READ_BYTES else None


def why_not_streamed(read: TileRead, loop: AnyLoop, stages: int | None) -> Refusal | None:
    if stages == 1:
        return Refusal("its loop has no product, and the hint is one stage")
    moving = _varying(loop) - loop.body.looped()
    if read not in moving:
        return Refusal("each trip reads the same tile, which the cache then holds")
    nbytes = sum(op.result.nbytes for op in moving if isinstance(op, TileRead) and not op.root.writable)
    if nbytes < _MIN_TRIP_BYTES:
        return Refusal(f"its loop has no product, and reads less than {_MIN_TRIP_BYTES} bytes in a trip")
    if nbytes > _MAX_TRIP_BYTES:
        return Refusal("its loop has no product, and a trip's own loads keep memory busy")
    return None


def could_stream(read: TileRead, refusal: Refusal, program: Program) -> bool:
    """Whether only the form of its loop keeps a read from a ring."""
    loops = [loop for loop in program.body.find(AnyLoop) if read in loop.walk()]
    return bool(loops) and read.result.nbytes >= _MIN_TRIP_BYTES and refusal == why_not_trips_ahead(read, loops)


def _varying(loop: AnyLoop) -> set[Op]:
    """The operations that may give something else in each trip."""
    values, found = set(loop.body.params), set()
    for op in loop.body.walk():
        if op.regions or not values.isdisjoint(op.operands):
            found.add(op)
            values.update(op.results)
    return found

"""Decides whether a loop that has no product gains from a ring, which costs it a barrier in each trip."""

from __future__ import annotations

from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.transport import TileRead
from tilewright.ir.core import Op
from tilewright.ir.ops.control import AnyLoop

_MIN_TRIP_BYTES, _MAX_TRIP_BYTES = 512, 64 * 1024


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


def _varying(loop: AnyLoop) -> set[Op]:
    """The operations that may give something else in each trip."""
    values, found = set(loop.body.params), set()
    for op in loop.body.walk():
        if op.regions or not values.isdisjoint(op.operands):
            found.add(op)
            values.update(op.results)
    return found

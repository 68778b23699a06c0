"""Refuses a kernel that needs more shared memory than its target has."""

from __future__ import annotations

from tilewright import wording
from tilewright.backends.cuda.target import Target
from tilewright.backends.cuda.unpadded import real_shape
from tilewright.errors import CompileError
from tilewright.ir.ops.scheduled import WriteShared
from tilewright.ir.ops.tiles import Slice, Take
from tilewright.ir.program import Program
from tilewright.ir.scheduled import ScheduledProgram

_SMALLEST_SHARE = 4  # a buffer is blamed if it is at least one part in so many of the whole


def require_room(program: Program, nbytes: int, target: Target) -> None:
    if nbytes > target.shared_bytes:
        advice = f"Use smaller {'arrays' if program.threads else 'tiles'}."
        raise CompileError(_shortage(nbytes, target), advice, program.location)


def require_room_for_buffers(kernel: ScheduledProgram, target: Target) -> None:
    """Point at the operation that has the largest."""
    program, nbytes = kernel.program, kernel.allocation.nbytes
    buffers = kernel.scratch | {op: op.buffer for op in program.body.find(WriteShared)}
    op = max(buffers, key=lambda op: buffers[op].nbytes, default=None)
    if nbytes <= target.shared_bytes or op is None or buffers[op].nbytes * _SMALLEST_SHARE < nbytes:
        return require_room(program, nbytes, target)
    tile = op.result if isinstance(op, Slice) else op.operands[0]
    shape = real_shape(tile, program)
    padding = f", padded to {tile.shape}" if shape != tile.shape else ""
    blame = f"{buffers[op].nbytes // 1024} KiB are for {wording.a(tile.dtype)} tile of shape {shape}{padding}"
    advice = "Use smaller tiles."
    if isinstance(op, Take):
        advice = "Use smaller tiles, or read just the elements that you need from their tensor, with `gather`."
    message = f"{_shortage(nbytes, target)}: {blame}, which passes through it here"
    raise CompileError(message, advice, op.location or program.location)


def _shortage(nbytes: int, target: Target) -> str:
    needed, limit = wording.amounts(nbytes, target.shared_bytes)
    return f"this kernel needs {needed} of shared memory, and {target.name} has {limit}"

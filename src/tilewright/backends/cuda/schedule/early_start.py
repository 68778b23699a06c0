"""Programmatic dependent launch: a kernel starts while the one before it runs, and then waits for that one to end.

Every block waits before it ends, so a kernel ends only after all those before it have. In a graph a kernel lets the
next one start even before its own wait, so any earlier one may be in flight. Before the wait a block writes nothing,
and reads only its *early inputs*, and those only if the launch says that nothing in flight writes them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.target import Target
from tilewright.ir.core import Effect, Op, Region
from tilewright.ir.ops.control import AnyLoop, Control, Exit
from tilewright.ir.ops.copies import CpAsyncCommit
from tilewright.ir.ops.engines import AwaitEarlierLaunch
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.memory import Atomic, Gather, Load, MemoryAccess, Read, Store, Write
from tilewright.ir.ops.scheduled import (
    Acquire,
    AsyncCopy,
    Commit,
    CopyTile,
    ForEachPiece,
    Product,
    Role,
    ThreadCopy,
    WaitFull,
)
from tilewright.ir.ops.threads import Barrier
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.program import Program
from tilewright.ir.resources import Ring
from tilewright.ir.rewrite import needed
from tilewright.ir.scheduled import ScheduledProgram

_FEW_BYTES = 2048  # loads of no more than this gain little from starting sooner
_THIN_PRODUCT = 64  # rows or columns; a larger one would gain too little


def why_not_early(program: Program, target: Target) -> Refusal | None:
    """An early start saves a microsecond, but rules out `ld.global.nc`, which ptxas can move past other work."""
    if not target.tma:
        return Refusal("the target cannot overlap launches")
    has_producer = bool(program.body.find(Role))
    for loop in program.body.find(AnyLoop):
        if not any(map(_reads_input, loop.walk())):
            continue
        if program.threads:
            return Refusal("a thread reads an input in a loop")
        if has_producer and loop.body.find(WaitFull):
            return Refusal("a pipelined loop has a load by threads")
        if not has_producer and any(map(_writes_tensor, loop.walk())):
            return Refusal("a loop both writes and reads an input that is not fetched ahead")
    late = sum(op.result.nbytes for op in _reads_after_a_write(program.body))
    if late > (0 if program.threads else _FEW_BYTES) and not has_producer:
        return Refusal("an input is read after a write")
    return None


def _reads_input(op: Op) -> bool:
    is_wide = isinstance(op, Read) or (isinstance(op, Load | Gather) and bool(op.result.shape))
    return is_wide and isinstance(op, MemoryAccess) and not op.root.writable


def _writes_tensor(op: Op) -> bool:
    return isinstance(op, Store | Write | Atomic) and op.root.array is None


def _reads_after_a_write(body: Region) -> list[Op]:
    ops = list(body.walk())
    first = next((i for i, op in enumerate(ops) if _writes_tensor(op)), len(ops))
    return list(filter(_reads_input, ops[first:]))


def choose_early_reads(kernel: ScheduledProgram, target: Target) -> None:
    """Choose the reads that may come before the wait. With no producer, move them to the start of the piece."""
    if why_not_early(kernel.program, target) or kernel.block_number:
        return
    if kernel.has_producer:
        kernel.early_reads = _first_lap(kernel)
    elif not kernel.scheduler.persistent and kernel.scheduler.spread == 1:
        _move_to_start(kernel)


def _first_lap(kernel: ScheduledProgram) -> list[MemoryAccess]:
    """The copies that a producer may issue before the wait, to fill a ring once. It must do nothing but copy."""
    body = kernel.program.body
    producer = body.find(Role)[0].body
    steps = (op for op in producer.walk() if not isinstance(op, Control | Exit | Acquire | Commit))
    copies = [op for op in steps if op.effects is not Effect.NONE]
    is_thin = all(min(product.result.shape[-2:]) <= _THIN_PRODUCT for product in body.find(Product))
    if not is_thin or not all(isinstance(op, AsyncCopy) or _is_plain_copy(op) for op in copies):
        return []
    own = [op for op in copies if ring_of(op).deep and not (isinstance(op, AsyncCopy) and op.sharers)]
    reads = _streamed(body, own)
    rings = {ring_of(op) for op in reads}
    return reads if len(rings) == 1 and 2 * sum(map(_nbytes, reads)) > rings.pop().stage_bytes else []


def ring_of(copy: Op) -> Ring:
    assert isinstance(copy, AsyncCopy | ThreadCopy) and isinstance(copy.stage.op, Acquire)
    return copy.stage.op.ring


def _move_to_start(kernel: ScheduledProgram) -> None:
    """Start the piece with the early reads, and then the wait.

    A copy thus joins an earlier group, so it has landed all the sooner. A ring's first barrier stays before it.
    """
    body = kernel.program.body
    piece = body.find(ForEachPiece)[0].body
    start = piece.ops[: next(i for i, op in enumerate(piece.ops) if not _may_be_passed(op, kernel))]

    def behind(reads: Iterable[Op]) -> set[Op]:
        return needed(body, set(reads).__contains__)[0].intersection(start)

    plain = (op for op in start if isinstance(op, CopyTile) or (isinstance(op, Load) and op.result.shape))
    reads = _streamed(body, [op for op in plain if all(x.effects is Effect.NONE for x in behind([op]) - {op})])
    if sum(map(_nbytes, reads)) <= _FEW_BYTES:
        return
    moved = behind(reads) | {op for op in start[: start.index(reads[-1])] if isinstance(op, Barrier)}
    wait = AwaitEarlierLaunch()
    piece.ops = [*(op for op in start if op in moved), wait, *(op for op in piece.ops if op not in moved)]
    kernel.early_reads = reads


def _may_be_passed(op: Op, kernel: ScheduledProgram) -> bool:
    """Whether it writes no tensor, and touches no shared memory but its own part of a stage."""
    if op.regions or op in kernel.scratch or op in kernel.staged:
        return False
    if isinstance(op, Load | Gather):
        return not op.root.writable
    return op.effects is Effect.NONE or isinstance(op, Fallible | Barrier | CpAsyncCommit) or _is_plain_copy(op)


def _is_plain_copy(op: Op) -> bool:
    return isinstance(op, CopyTile) and not (op.plan.by_registers or op.plan.is_shifted)


def _streamed(body: Region, reads: Sequence[Op]) -> list[MemoryAccess]:
    """The largest read, and those whose places follow the same axes of the grid: weights, with their scales."""

    def axes_of(read: Op) -> set[int]:
        return {op.axis for op in needed(body, {read}.__contains__)[0] if isinstance(op, BlockIndex)}

    axes = {op: axes_of(op) for op in reads if isinstance(op, MemoryAccess) and not op.root.table}
    own = [op for op in axes if axes[op]]
    largest = max(own, key=_nbytes, default=None)
    # A small tile that is loaded once, such as a residual, is likely to come from the launch before.
    is_long = (op for op in own if not isinstance(op, Load) or 8 * _nbytes(op) >= _nbytes(largest or op))
    return [op for op in is_long if largest and axes[op] == axes[largest]]


def _nbytes(read: Op) -> int:
    assert isinstance(read, Load | ThreadCopy | AsyncCopy)
    return math.prod(read.shape) * read.root.dtype.size

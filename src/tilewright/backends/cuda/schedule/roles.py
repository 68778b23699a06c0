"""Splits a pipelined kernel into a producer and a consumer, each with its own loop over the pieces.

The producer is the slice of the kernel that its copies depend on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.backends.cuda.schedule.repeatable import Reporting
from tilewright.backends.cuda.thread_builder import in_range
from tilewright.dtypes import float32
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.control import Exit
from tilewright.ir.ops.faults import Check, Fallible
from tilewright.ir.ops.scheduled import Acquire, AsyncCopy, Commit, FinishCopies, ForEachPiece, Role, ThreadCopy
from tilewright.ir.ops.threads import KnownUniform
from tilewright.ir.ops.values import Cast, Const, LaunchArgument, Pointwise
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, has_effect, prune, relabel


def assign_roles(program: Program, has_producer: bool, reporting: Reporting) -> Program:
    """A kernel with no producer has no roles, and gets only the loop over its pieces."""
    if not has_producer:
        return replace(program, body=_holding(_for_each_piece(program.body.ops)))

    def is_root(op: Op) -> bool:
        """A tile's check stays only if a copy needs it, since only a copy gives it a layout among these threads."""
        if isinstance(op, Fallible):
            return op.site in reporting.ahead and not any(result.shape for result in op.results)
        return _is_producers(op)

    producer = _Producer(reporting).run(program, is_root).body
    relabel(producer)
    roles = [
        Role(_closed([_for_each_piece(producer.ops)], label := Label()), label, "producer"),
        Role(_closed(_Consumer().copy_of(program, reporting), label := Label()), label, "consumer"),
    ]
    return replace(program, body=_holding(*roles))


def _is_producers(op: Op) -> bool:
    return isinstance(op, Acquire | AsyncCopy | ThreadCopy | FinishCopies | Commit)


def _holding(*ops: Op) -> Region:
    region = Region()
    region.ops += ops
    return region


def _closed(ops: Sequence[Op], label: Label) -> Region:
    return _holding(*ops, Exit([], label))


def _for_each_piece(ops: Sequence[Op]) -> ForEachPiece:
    label = Label()
    return ForEachPiece(_closed(ops, label), label)


class _Producer(Rewriter):
    def __init__(self, reporting: Reporting) -> None:
        super().__init__()
        self.reporting = reporting

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Check) and op.site not in self.reporting.ahead:  # the consumer reports it
            inside = in_range(self.builder, self.mapped[op.index], self.mapped[op.limit])
            return [self.builder.broadcast(inside, op.result.shape)]
        return super().rewrite(op, operands)


class _Consumer(Rewriter):
    """Floats that only the parameters decide are computed once, ahead of all pieces.

    Left alone, NVRTC repeats their float64 arithmetic in each trip, where the tensor cores wait for it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hoisted: set[Op] = set()

    def copy_of(self, program: Program, reporting: Reporting) -> list[Op]:
        def is_root(op: Op) -> bool:
            is_skipped = isinstance(op, Check) and op.site in reporting.moved
            return has_effect(op) and not _is_producers(op) and not is_skipped

        for op in program.body.walk():
            is_scalar = isinstance(op, Pointwise | Const | LaunchArgument) and not op.result.shape
            if is_scalar and op.result.dtype.is_float and self.hoisted.issuperset(x.op for x in op.operands):
                self._hoist(op)
        with self.builder.inside(Region()) as piece:
            self.inline(program.body.ops)
        self.builder.region.ops.append(_for_each_piece(piece.ops))
        prune(self.builder.region, is_root)
        return self.builder.region.ops

    def _hoist(self, op: Op) -> None:
        self.inline([op])
        self.hoisted.add(op)
        if isinstance(op, Cast) and op.result.dtype is float32:
            self.mapped[op.result] = self.builder.result(KnownUniform(self.mapped[op.result]), float32)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return [self.mapped[op.result]] if op in self.hoisted else super().rewrite(op, operands)

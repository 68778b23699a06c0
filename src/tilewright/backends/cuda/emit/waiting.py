"""Where a launch that starts early waits for the one before it, and lets the next one start."""

from __future__ import annotations

from tilewright.abi import LINE_BYTES
from tilewright.backends.cuda.target import Target
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.dtypes import int32, uint32
from tilewright.ir.core import Value
from tilewright.ir.ops.engines import AwaitEarlierLaunch, PrefetchLine, StartNextLaunch
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument


def reads_early(emit: ThreadBuilder) -> Value:
    """Whether this block may read its early inputs before it waits."""
    return emit.lt(emit.hardware("block"), emit.cast(emit.argument(Argument("early", "blocks")), int32))


def wait_if(emit: ThreadBuilder, condition: Value) -> None:
    def wait() -> None:
        emit.insert(AwaitEarlierLaunch())

    emit.branch(condition, wait)


def start_next_if_in_graph(emit: ThreadBuilder, program: Program, target: Target, *, prefetches: bool) -> None:
    """With `prefetches`, the first block also prefetches the small inputs into L2, which is safe before the wait."""

    def prefetch() -> None:
        distance = emit.cast(emit.mul(emit.hardware_thread, LINE_BYTES), uint32)
        for root in program.roots.values():
            if not root.writable and not root.table:
                nbytes = emit.cast(emit.argument(Argument("prefetch", root.name)), uint32)
                emit.insert(PrefetchLine(distance, emit.lt(distance, nbytes), root))

    def start() -> None:
        emit.insert(StartNextLaunch())
        if prefetches:
            emit.branch(emit.eq(emit.hardware("block"), 0), prefetch)

    if target.tma:
        emit.branch(emit.ne(emit.cast(emit.argument(Argument("early", "chained")), int32), 0), start)

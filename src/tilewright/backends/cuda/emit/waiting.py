"""Where a launch that starts early waits for the one before it, and lets the next one start."""

from __future__ import annotations

from tilewright.backends.cuda.target import Target
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.dtypes import int32
from tilewright.ir.core import Value
from tilewright.ir.ops.engines import AwaitEarlierLaunch, StartNextLaunch
from tilewright.ir.roots import Argument


def reads_early(emit: ThreadBuilder) -> Value:
    """Whether this block may read its early inputs before it waits."""
    return emit.lt(emit.hardware("block"), emit.cast(emit.argument(Argument("early", "blocks")), int32))


def wait_if(emit: ThreadBuilder, condition: Value) -> None:
    def wait() -> None:
        emit.insert(AwaitEarlierLaunch())

    emit.branch(condition, wait)


def start_next_if_in_graph(emit: ThreadBuilder, target: Target) -> None:
    def start() -> None:
        emit.insert(StartNextLaunch())

    if target.tma:
        emit.branch(emit.ne(emit.cast(emit.argument(Argument("early", "chained")), int32), 0), start)

"""Flattens structured control flow into basic blocks, numbered in program order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For, If, Loop, Scope
from tilewright.ir.ops.groups import Collective
from tilewright.ir.program import may_wait


@dataclass(eq=False)
class BasicBlock:
    params: Sequence[Value] = ()  # take the values that a jump to here passes
    position: int = 0
    ops: list[Op] = field(default_factory=list)
    terminator: Jump | Branch | LoopEntry | LoopLatch | None = None  # None ends the program


class Jump(NamedTuple):
    target: BasicBlock
    values: Sequence[Value] = ()
    spins: bool = False  # it is the back edge of a loop that may wait for other threads


class Branch(NamedTuple):
    condition: Value
    then: BasicBlock
    otherwise: BasicBlock


class LoopEntry(NamedTuple):
    """Starts the first trip of a `for`, unless it has none."""

    loop: For
    body: BasicBlock
    after: BasicBlock


class LoopLatch(NamedTuple):
    """Starts the next trip of a `for`, unless that was the last."""

    loop: For
    carried: Sequence[Value]
    body: BasicBlock
    after: BasicBlock


class ControlFlowGraph:
    """A method `on_x` turns the control operation of kind `x` into blocks."""

    def __init__(self, body: Region) -> None:
        self.blocks: list[BasicBlock] = []
        self.has_spin_loops = any(map(may_wait, body.walk()))
        self._exit_targets: dict[Label, BasicBlock] = {}
        self._fill(BasicBlock(), body)

    def on_exit(self, op: Exit) -> None:
        self._terminate(Jump(self._exit_targets[op.target], op.values))

    def on_if(self, op: If) -> None:
        after = self._exit_targets[op.label] = BasicBlock(op.results)
        then, otherwise = BasicBlock(), BasicBlock()
        self._terminate(Branch(op.condition, then, otherwise))
        self._fill(then, op.then)
        self._fill(otherwise, op.otherwise)
        self._begin(after)

    def on_scope(self, op: Scope) -> None:
        after = self._exit_targets[op.label] = BasicBlock(op.results)
        body = BasicBlock()
        self._terminate(Jump(body))
        self._fill(body, op.body)
        self._begin(after)

    def on_for(self, op: For) -> None:
        body = BasicBlock(op.body.params)
        after = BasicBlock(op.results)
        self._terminate(LoopEntry(op, body, after))
        latch = self._fill_loop(op, body)
        self._terminate(LoopLatch(op, latch.params, body, after))
        self._begin(after)

    def on_loop(self, op: Loop) -> None:
        body = BasicBlock(op.body.params)
        self._terminate(Jump(body, op.initial))
        latch = self._fill_loop(op, body)
        self._terminate(Jump(body, latch.params, spins=may_wait(op)))
        self._begin(BasicBlock())

    def _fill_loop(self, op: AnyLoop, body: BasicBlock) -> BasicBlock:
        """Add a loop's body, and then begin its latch, where the lanes meet at the end of each trip."""
        latch = self._exit_targets[op.label] = BasicBlock([Value(*carried.type) for carried in op.carried])
        self._fill(body, op.body)
        self._begin(latch)
        return latch

    def _fill(self, first: BasicBlock, region: Region) -> None:
        self._begin(first)
        for op in region.ops:
            if isinstance(op, Control | Exit):
                getattr(self, f"on_{op.kind}")(op)
                continue
            if self.has_spin_loops and isinstance(op, Collective):
                # Members may get here at different times, and can wait for each other only at the start of a block.
                meeting = BasicBlock()
                self._terminate(Jump(meeting))
                self._begin(meeting)
            self.blocks[-1].ops.append(op)

    def _begin(self, block: BasicBlock) -> None:
        block.position = len(self.blocks)
        self.blocks.append(block)

    def _terminate(self, terminator: Jump | Branch | LoopEntry | LoopLatch) -> None:
        self.blocks[-1].terminator = terminator

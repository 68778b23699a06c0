"""Structured control flow as numbered stretches of straight code, in program order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.ir.core import Label, Op, Region, Value, users
from tilewright.ir.operations import GROUP_OPERATIONS
from tilewright.ir.program import may_wait


@dataclass(eq=False)
class Stretch:
    """`slots` take the values that a jump to here passes. It ends with a jump, a branch or a turn of a loop.

    A jump passes `values` to `targets[0]`. The others have a second target: the `else`, or what follows the loop.
    """

    slots: Sequence[Value] = ()
    position: int = 0
    ops: list[Op] = field(default_factory=list)
    ending: str = "stop"
    control: Op | None = None
    values: Sequence[Value] = ()
    targets: Sequence[Stretch] = ()


class Flattened:
    def __init__(self, body: Region) -> None:
        self.stretches: list[Stretch] = []
        self.waits = any(map(may_wait, body.walk()))
        self.looped = body.looped()
        self.summands = {x.op for x, readers in users(body).items() if all(op.kind == "add" for op in readers)}
        self._labels: dict[Label, Stretch] = {}
        self._begin(Stretch())
        self._add(body)

    def _begin(self, stretch: Stretch) -> None:
        stretch.position = len(self.stretches)
        self.stretches.append(stretch)

    def _end(self, ending: str, control: Op | None, values: Sequence[Value], *targets: Stretch) -> None:
        last = self.stretches[-1]
        last.ending, last.control, last.values, last.targets = ending, control, values, targets

    def _add(self, region: Region) -> None:
        for op in region.ops:
            if op.kind == "exit":
                self._end("jump", op, op.args, self._labels[op.attrs["target"]])
            elif op.kind in ("if", "scope"):
                self._branch(op)
            elif op.is_loop:
                self._loop(op)
            else:
                if self.waits and op.kind in GROUP_OPERATIONS:  # members may then get here at different times
                    self._end("jump", None, (), meeting := Stretch())
                    self._begin(meeting)
                self.stretches[-1].ops.append(op)

    def _branch(self, op: Op) -> None:
        after = self._labels[op.attrs["label"]] = Stretch(op.results)
        sides = [Stretch() for _ in op.regions]
        self._end("branch" if op.args else "jump", op, op.args, *sides)
        for side, region in zip(sides, op.regions, strict=True):
            self._begin(side)
            self._add(region)
        self._begin(after)

    def _loop(self, op: Op) -> None:
        body, after = Stretch(op.regions[0].params), Stretch(op.results)
        turn = self._labels[op.attrs["label"]] = Stretch([Value(slot.dtype, slot.shape) for slot in op.carried])
        self._end("enter" if op.kind == "for" else "jump", op, op.initial, body, after)
        self._begin(body)
        self._add(op.regions[0])
        self._begin(turn)
        self._end("advance" if op.kind == "for" else "spin" if may_wait(op) else "jump", op, turn.slots, body, after)
        self._begin(after)

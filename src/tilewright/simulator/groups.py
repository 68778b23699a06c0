"""Votes and shuffles, for interpreters whose lanes are threads."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.ir.core import Op
from tilewright.ir.threads import BLOCK
from tilewright.simulator.interpreter import Interpreter, Mask
from tilewright.simulator.machine.races import MachineError


class Groups(Interpreter):
    def require_members(self, op: Op, active: Mask) -> None:
        if (active & ~self.whole_groups(active, op.attrs["present"])).any():
            raise MachineError(f"only some members of a group reach {op.attrs['name']}")

    def on_sync(self, op: Op, active: Mask) -> Any:
        self.require_members(op, active)

    def on_vote(self, op: Op, active: Mask, flags: Any) -> Any:
        self.require_members(op, active)
        rows = self.in_groups(flags & active, op.attrs["size"])
        ballots = rows.any(axis=1) if op.attrs["size"] == BLOCK else _as_bits(rows)
        return np.repeat(ballots.astype(np.uint32), rows.shape[1])

    def on_match(self, op: Op, active: Mask, words: Any) -> Any:
        self.require_members(op, active)
        rows = self.in_groups(words, op.attrs["size"])
        return _as_bits(rows[:, :, None] == rows[:, None, :]).reshape(-1)

    def on_shuffle(self, op: Op, active: Mask, values: Any, given: Any) -> Any:
        self.require_members(op, active)
        size = op.attrs["size"]
        own, given = np.arange(size), self.in_groups(given, size)
        source = {"index": given, "xor": own ^ given, "up": own - given, "down": own + given}[op.attrs["mode"]]
        return np.take_along_axis(
            self.in_groups(values, size), np.where((source >= 0) & (source < size), source, own), 1
        ).reshape(-1)


def _as_bits(flags: Any) -> Any:
    return (flags << np.arange(flags.shape[-1], dtype=np.uint32)).sum(axis=-1, dtype=np.uint32)

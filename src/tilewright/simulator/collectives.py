"""Votes and shuffles, for interpreters whose lanes are threads."""

from __future__ import annotations

import numpy as np

from tilewright.ir.ops.groups import Collective, Match, Shuffle, Vote
from tilewright.ir.threads import BLOCK
from tilewright.simulator.errors import MachineError
from tilewright.simulator.interpreter import Interpreter, Mask


class Collectives(Interpreter):
    """Each simulator has its own `sync` and `vote`, since those may reach beyond one warp."""

    def require_members(self, op: Collective, active: Mask) -> None:
        if (active & ~self.whole_groups(active, op.present)).any():
            raise MachineError(f"only some members of a group reach {op.name}")

    def ballot(self, op: Vote, active: Mask) -> np.ndarray:
        """Take a vote among this interpreter's lanes."""
        self.require_members(op, active)
        rows = self.in_groups(self.values[op.flag] & active, op.size)
        ballots = rows.any(axis=1) if op.size == BLOCK else _as_bits(rows)
        return np.repeat(ballots.astype(np.uint32), rows.shape[1])

    def on_match(self, op: Match, active: Mask) -> np.ndarray:
        self.require_members(op, active)
        rows = self.in_groups(self.values[op.value], op.size)
        return _as_bits(rows[:, :, None] == rows[:, None, :]).reshape(-1)

    def on_shuffle(self, op: Shuffle, active: Mask) -> np.ndarray:
        self.require_members(op, active)
        rank = np.arange(op.size)
        given = self.in_groups(self.values[op.source], op.size)
        source = {"index": given, "xor": rank ^ given, "up": rank - given, "down": rank + given}[op.mode]
        source = np.where((source >= 0) & (source < op.size), source, rank)
        return np.take_along_axis(self.in_groups(self.values[op.value], op.size), source, axis=1).reshape(-1)


def _as_bits(flags: np.ndarray) -> np.ndarray:
    """Pack the last axis into a uint32, the first flag lowest."""
    return (flags << np.arange(flags.shape[-1], dtype=np.uint32)).sum(axis=-1, dtype=np.uint32)

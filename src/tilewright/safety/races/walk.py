"""Follows a thread kernel's group operations, checks and accesses, in all the threads of a block at once."""

from __future__ import annotations

import numpy as np

from tilewright.ir.core import Op
from tilewright.ir.ops.faults import Check, Faulted, Require
from tilewright.ir.ops.groups import Agree, Collective, Shuffle, Sync, Vote
from tilewright.ir.ops.memory import Allocate, Atomic, Read, Write
from tilewright.ir.program import Program
from tilewright.ir.threads import BLOCK
from tilewright.safety.bounds.ranges import Ranges
from tilewright.safety.races import affine, divergence
from tilewright.safety.races.affine import Affine, Order, Unknown
from tilewright.safety.races.budget import Budget
from tilewright.safety.races.control import ControlWalk
from tilewright.safety.races.reach import Reach
from tilewright.safety.races.values import Values


class Walk(ControlWalk):
    """Each `_on_` method defines its operation's results. Those of any other may differ in every thread."""

    def __init__(
        self, program: Program, ranges: Ranges, trips: int, voters: dict[Faulted, int], budget: Budget
    ) -> None:
        super().__init__(program, Values(program.block_size, ranges, budget), trips, voters, budget)
        self.present: dict[Collective, int] = {}  # the widest group that always arrives together
        self.doubtful: set[int] = set()  # the sites that may fail

    def run(self) -> None:
        everyone = Reach(np.ones(self._program.block_size, bool))
        with np.errstate(all="ignore"):
            self._region(self._program.body, everyone)

    def _step(self, op: Op, reach: Reach) -> None:
        if isinstance(op, Collective):
            self.present[op] = min(self.present.get(op, BLOCK), reach.level)
            divergence.require_whole_groups(op, reach)
            divergence.require_together(op, op.name, op.size, reach)
        handler = getattr(self, "_on_" + op.kind, None)
        if handler is None:
            self._values.forget(op.results, 1)
        else:
            handler(op, reach)

    def _on_sync(self, op: Sync, reach: Reach) -> None:
        self.log.barrier(op.size, reach)

    def _on_vote(self, op: Vote, reach: Reach) -> None:
        if op.size == BLOCK:  # within a warp, a vote orders no memory
            self.log.barrier(BLOCK, reach)
        self._values.forget(op.results, op.size)

    def _on_shuffle(self, op: Shuffle, reach: Reach) -> None:
        is_broadcast = op.mode == "index" and self._values[op.source].level >= op.size
        was_uniform = not op.ragged and self._values[op.value].level >= op.size
        self._values.forget(op.results, op.size if is_broadcast or was_uniform else 1)

    def _on_agree(self, op: Agree, reach: Reach) -> None:
        divergence.require_agreement(op, self._values[op.value], reach)

    def _on_faulted(self, op: Faulted, reach: Reach) -> None:
        if op not in self.voters or not self._may_poll[-1]:
            self._values[op.result] = Affine(np.zeros(1, bool))
        else:
            self.voters[op] = min(self.voters[op], reach.level)
            self._values.forget(op.results, self.voters[op])

    def _on_check(self, op: Check, reach: Reach) -> None:
        index, limit, active = self._values.of([op.index, op.limit, op.active])
        if index.terms or limit.terms:
            self.doubtful.add(op.site)
            passes = Unknown(affine.least_level([index, limit]), (0, 1), op.location)
            if active.constant == 1:  # or else it may be dropped, and give True for any index
                passes.implies = Order(affine.number(0), index, 0), Order(index, limit, 1)
            self._values[op.result] = passes.as_affine()
            return
        inside = (index.numbers >= 0) & (index.numbers < limit.numbers)
        outside = reach.mask & ~inside
        if (outside & active.may_be(True)).any():
            self.doubtful.add(op.site)
        # A check that is dropped gives True, which equals `inside` only where the check is active.
        if active.constant == 1 or not outside.any():
            self._values[op.result] = Affine(inside)
        else:
            self._values.forget(op.results, affine.level_of(inside))

    def _on_require(self, op: Require, reach: Reach) -> None:
        if (reach.mask & self._values[op.condition].may_be(False)).any():
            self.doubtful.add(op.site)

    def _on_allocate(self, op: Allocate, reach: Reach) -> None:
        self.log.allocate(op.root)
        is_in_loop = bool(self._may_poll)
        if op.root.space == "shared" and is_in_loop:
            divergence.require_together(op, "`tw.shared`, which the block clears on each trip", BLOCK, reach)

    def _on_read(self, op: Read, reach: Reach) -> None:
        self.log.access(op, reach, len(op.results))
        if op.root.space == "local" or op.root.scope:
            level = 1
        else:  # with no race, threads that read one element see one value
            level = affine.least_level(self._values.of(op.operands))
        self._values.forget(op.results, level)

    def _on_write(self, op: Write, reach: Reach) -> None:
        self.log.access(op, reach, len(op.values))

    def _on_atomic(self, op: Atomic, reach: Reach) -> None:
        self.log.access(op, reach, 1)
        self._values.forget(op.results, 1)

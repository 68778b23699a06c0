"""The core of the reference interpreter: a chunk of blocks, their indices, their checks and their printing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.abi import Failure
from tilewright.ir.core import users
from tilewright.ir.evaluate import first_failure
from tilewright.ir.ops.faults import Check, Faulted, Print, Require
from tilewright.ir.ops.groups import Sync, ThreadRank, Vote
from tilewright.ir.ops.memory import Allocate, MemoryAccess
from tilewright.ir.ops.tiles import BlockIndex, Dot
from tilewright.ir.ops.values import Apply
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.ir.tables import bits_of
from tilewright.ir.threads import WARP
from tilewright.simulator.collectives import Collectives
from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.interpreter import Mask


class CheckFailedError(Exception):
    """Ends the run."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class Outline:
    """What the launches of one program have in common."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.tables = {name: bits_of(table) for name, table in program.tables.items()}
        self.graph = ControlFlowGraph(program.body)
        self.looped = program.body.looped()
        # A tile kernel's block is one lane. A thread kernel's is whole warps, whose last lanes may be idle.
        self.block_lanes = math.ceil(program.block_size / WARP) * WARP if program.threads else 1
        self.products_only_added = {
            value.op
            for value, readers in users(program.body).items()
            if isinstance(value.op, Dot) and all(isinstance(op, Apply) and op.kind == "add" for op in readers)
        }
        self.block_bytes = _block_bytes(program, self.block_lanes)


def _block_bytes(program: Program, lanes: int) -> int:
    """The memory that simulating one block takes."""
    ops = list(program.body.walk())
    total = lanes * sum(value.nbytes for op in ops for value in op.results)
    for root in {op.root for op in ops if isinstance(op, MemoryAccess | Allocate)}:
        if root.array:
            copies = lanes if root.space == "local" else 1
            total += copies * math.prod(root.array.sizes) * root.dtype.size
    return total


class Launch:
    """What the chunks of one launch have in common. `tensors` are NumPy arrays of raw unsigned bits."""

    def __init__(
        self, outline: Outline, tensors: dict[str, np.ndarray], argument: Callable[[Argument], Any], grid: Sequence[int]
    ) -> None:
        self.outline = outline
        self.tensors = tensors | outline.tables
        self.argument = argument
        self.grid = grid


class BlocksCore(Collectives):
    def __init__(self, launch: Launch, numbers: range) -> None:
        """`numbers` are those of this chunk's blocks, in the grid's row-major order."""
        self.launch = launch
        self.outline = outline = launch.outline
        self.program = outline.program
        self.numbers = numbers
        # For each lane, its block's place in the chunk, and its own in the block.
        self.block, self.rank = np.divmod(np.arange(len(numbers) * outline.block_lanes), outline.block_lanes)
        self.printed: list[tuple[int, str]] = []  # lanes, with their text
        super().__init__(outline.graph, launch.argument, self.rank < self.program.block_size, outline.block_lanes)

    def on_block_index(self, op: BlockIndex, active: Mask) -> np.ndarray:
        numbers = np.arange(self.numbers.start, self.numbers.stop)
        return np.unravel_index(numbers, self.launch.grid)[op.axis][self.block]

    def on_thread_rank(self, op: ThreadRank, active: Mask) -> np.ndarray:
        return self.rank.astype(np.int32)

    def on_sync(self, op: Sync, active: Mask) -> None:
        self.require_members(op, active)

    def on_vote(self, op: Vote, active: Mask) -> np.ndarray:
        return self.ballot(op, active)

    def on_check(self, op: Check, active: Mask) -> np.ndarray:
        self._stop_if_failed(op, active)
        return np.ones((1, *op.result.shape), bool)

    def on_require(self, op: Require, active: Mask) -> None:
        self._stop_if_failed(op, active)

    def _stop_if_failed(self, op: Check | Require, active: Mask) -> None:
        found = first_failure(op, self.arrays(op.operands), active)
        if found is not None:
            lane, numbers = found
            block, thread = divmod(lane, self.block_lanes)
            raise CheckFailedError(Failure(op.site, self.numbers[block] * self.program.block_size + thread, numbers))

    def on_faulted(self, op: Faulted, active: Mask) -> np.ndarray:
        return np.zeros(1, bool)  # a fault would have ended the run

    def on_print(self, op: Print, active: Mask) -> None:
        message = self.program.messages[op.message]
        arrays = [np.broadcast_to(array, (len(active), *array.shape[1:])) for array in self.arrays(op.values)]
        for lane in np.flatnonzero(active).tolist():
            self.printed.append((lane, message.render([array[lane, ...] for array in arrays])))

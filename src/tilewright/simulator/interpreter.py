"""Runs many blocks, or many threads, at once. Each is a lane, and a mask says which lanes are at an operation.

A value is a NumPy array with a leading axis over the lanes, where a length of 1 stands for all of them.

The lanes that are furthest behind run first, so all reconverge after a branch or a loop. Lanes that spin on an atomic
step aside until the others can go no further, as they would on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from tilewright.dtypes import DType, bool_
from tilewright.errors import DeviceError, describe
from tilewright.ir.core import Value
from tilewright.ir.evaluate import EVALUATORS, expand
from tilewright.ir.ops.groups import Collective
from tilewright.ir.ops.values import Asm, LaunchArgument
from tilewright.ir.roots import Argument
from tilewright.ir.threads import BLOCK
from tilewright.simulator.control_flow import BasicBlock, Branch, ControlFlowGraph, Jump, LoopEntry, LoopLatch
from tilewright.simulator.errors import MachineError

Mask = np.ndarray  # a bool for each lane
Queue = dict[int, Mask]  # lanes, by the position of the basic block that they run next


def from_bits(bits: np.ndarray, dtype: DType) -> np.ndarray:
    """View raw unsigned bits as elements. Another library's bool may be any byte."""
    return bits != 0 if dtype is bool_ else bits.view(dtype.numpy)


class Interpreter:
    """Runs control flow and the pure operations. Subclasses add the rest.

    A method `on_x(op, active)` runs the operation of kind `x`, and returns its result or its list of results. One that
    may have to wait for others is a generator, which yields while it waits.
    """

    spins_before_yielding = 1

    def __init__(
        self, graph: ControlFlowGraph, argument: Callable[[Argument], Any], lanes: Mask, block_lanes: int
    ) -> None:
        """`lanes` are those that exist, and each `block_lanes` of them belong to one block."""
        self.graph = graph
        self.argument = argument
        self.lanes = lanes
        self.block_lanes = block_lanes
        self.values: dict[Value, np.ndarray] = {}
        self._ready: Queue = {0: lanes}
        self._spinning: Queue = {}
        self._spins = 0

    def arrays(self, operands: Sequence[Value]) -> list[np.ndarray]:
        return [self.values[operand] for operand in operands]

    def run(self) -> Iterator[None]:
        """Run the program, yielding whenever these lanes have to wait for others."""
        while self._ready or self._spinning:
            chosen = self._choose_block()
            if chosen is None:
                self._wake_spinning_lanes()
                yield
                continue
            block, active = chosen
            values, keep_others = self.values, self.graph.has_spin_loops
            for op in block.ops:
                if evaluate := EVALUATORS.get(op.kind):
                    result = evaluate(op, *map(values.__getitem__, op.operands))
                    if not keep_others:  # most operations end here, so they are spared the calls below
                        values[op.results[0]] = result
                        continue
                else:
                    result = getattr(self, "on_" + op.kind)(op, active)
                    if isinstance(result, GeneratorType):
                        result = yield from result
                if result is not None:
                    results = result if isinstance(result, list) else [result]
                    self._assign(op.results, results, active, keep_others=keep_others)
            self._leave(block, active)

    def _choose_block(self) -> tuple[BasicBlock, Mask] | None:
        """Take the earliest block that some lanes can run, and those lanes."""
        for position in sorted(self._ready):
            block = self.graph.blocks[position]
            arrived = self._ready.pop(position)
            if not (self.graph.has_spin_loops and block.ops and isinstance(block.ops[0], Collective)):
                return block, arrived
            complete = arrived & self.whole_groups(arrived, block.ops[0].present)
            _enqueue(self._ready, position, arrived & ~complete)
            if complete.any():
                return block, complete
        return None

    def _wake_spinning_lanes(self) -> None:
        if not self._spinning:
            raise MachineError("deadlock: the members of a group wait in different places")
        while self._spinning:
            _enqueue(self._ready, *self._spinning.popitem())

    def in_groups(self, array: np.ndarray, size: int) -> np.ndarray:
        """Reshape a scalar's array to have a row for each group of `size` lanes."""
        return np.broadcast_to(array, self.lanes.shape).reshape(-1, self.block_lanes if size == BLOCK else size)

    def whole_groups(self, active: Mask, size: int) -> Mask:
        """Mark the lanes of the groups whose members are all active."""
        rows = self.in_groups(active | ~self.lanes, size)
        return np.repeat(rows.all(axis=1), rows.shape[1])

    def _assign(self, slots: Sequence[Value], arrays: Sequence[np.ndarray], active: Mask, *, keep_others: bool) -> None:
        """Set values. With `keep_others`, the inactive lanes still need what they had."""
        for slot, new in zip(slots, arrays, strict=False):
            if keep_others and slot in self.values:
                new = np.where(expand(active, new.ndim - 1), new, self.values[slot])
            self.values[slot] = new

    def _leave(self, block: BasicBlock, active: Mask) -> None:
        match block.terminator:
            case Jump(target, values, spins):
                queue = self._ready
                if spins:
                    self._spins += 1
                    if self._spins % self.spins_before_yielding == 0:
                        queue = self._spinning
                self._send(target, active, self.arrays(values), queue)
            case Branch(condition, then, otherwise):
                self._send(then, active & self.values[condition], (), self._ready)
                self._send(otherwise, active & ~self.values[condition], (), self._ready)
            case LoopEntry(loop) as entry:
                start, stop = self.values[loop.start], self.values[loop.stop]
                goes_on = start < stop if loop.step > 0 else start > stop
                self._start_trip(entry, active, goes_on, start, self.arrays(loop.initial))
            case LoopLatch(loop, carried) as latch:
                index, stop = self.values[loop.index], self.values[loop.stop]
                # The distance is exact in uint64, whereas the next index may wrap.
                distance = stop.astype(np.int64) - index if loop.step > 0 else index.astype(np.int64) - stop
                goes_on = distance.view(np.uint64) > abs(loop.step)
                step = np.array(loop.step % 2**64, np.uint64).astype(index.dtype)
                self._start_trip(latch, active, goes_on, index + step, self.arrays(carried))

    def _start_trip(
        self, edge: LoopEntry | LoopLatch, active: Mask, goes_on: Mask, index: np.ndarray, carried: list[np.ndarray]
    ) -> None:
        self._send(edge.after, active & ~goes_on, carried, self._ready)
        self._send(edge.body, active & goes_on, [index, *carried], self._ready)

    def _send(self, target: BasicBlock, lanes: Mask, arrays: Sequence[np.ndarray], queue: Queue) -> None:
        if lanes.any():
            keep_others = self.graph.has_spin_loops or target.position in self._ready
            self._assign(target.params, arrays, lanes, keep_others=keep_others)
            _enqueue(queue, target.position, lanes)

    def on_argument(self, op: LaunchArgument, active: Mask) -> np.ndarray:
        return np.array([self.argument(op.which)], op.result.dtype.numpy)

    def on_asm(self, op: Asm, active: Mask) -> list[np.ndarray]:
        if op.simulate is None:
            advice = "Run it on a GPU, or give asm a `simulate` function."
            raise DeviceError(describe("the cpu device cannot run inline PTX", op.location, advice))
        shape = op.result.shape if op.results else ()
        chosen = np.broadcast_to(expand(active, len(shape)), (len(active), *shape))
        inputs = [np.broadcast_to(expand(array, len(shape)), chosen.shape)[chosen] for array in self.arrays(op.inputs)]
        outputs = op.simulate(*inputs)
        if len(op.results) <= 1:
            outputs = [outputs]
        results = [np.zeros(chosen.shape, value.dtype.numpy) for value in op.results]
        for result, output in zip(results, outputs, strict=False):
            result[chosen] = output
        return results


def _enqueue(queue: Queue, position: int, lanes: Mask) -> None:
    if lanes.any():
        queue[position] = queue[position] | lanes if position in queue else lanes

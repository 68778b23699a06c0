"""The core of a simulated warp: its registers, and its reports to the host."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from tilewright.abi import Failure
from tilewright.ir.core import Op, Value
from tilewright.ir.evaluate import expand
from tilewright.ir.ops.engines import SetRegisters
from tilewright.ir.ops.threads import (
    Get,
    Hardware,
    KnownUniform,
    LaunchFaulted,
    Record,
    Report,
    Set,
    ShuffleXor,
    Variable,
)
from tilewright.ir.threads import WARP
from tilewright.simulator.collectives import Collectives
from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.errors import MachineError
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.machine.hardware import EARLY_BLOCKS, Block
from tilewright.simulator.machine.races import Clock

LANES = np.arange(WARP)
Waiting = Generator[None, None, None]  # yields to the other warps until it can go on


class WarpCore(Collectives):
    spins_before_yielding = 2 * WARP  # more than a warp's own compare-and-swap loop needs

    def __init__(self, block: Block, graph: ControlFlowGraph, number: int) -> None:
        self.launch = block.launch
        self.block = block
        self.number = number
        self.threads = number * WARP + LANES
        self.clock = Clock(block.rank * block.warps + number, block.cluster_warps)
        self.is_early = self.launch.lowered.starts_early  # until it has waited for the launch before
        super().__init__(graph, self.launch.argument, self.threads < self.launch.lowered.threads, WARP)

    def tensor(self, name: str) -> np.ndarray:
        """Return one that is about to be read or written."""
        if self.is_early and not (name in self.launch.lowered.early_inputs and self.block.number < EARLY_BLOCKS):
            raise MachineError(f"`{name}` is touched while the launch before may still be running")
        return self.launch.tensors[name]

    def per_lane(self, value: Value) -> np.ndarray:
        """Return a value with an entry for every lane."""
        array = self.values[value]
        return np.broadcast_to(array, (WARP, *array.shape[1:]))

    def registers(self, value: Value) -> np.ndarray:
        """Return a value with a row of registers for every lane, even if it is a scalar."""
        return expand(self.per_lane(value), 1)

    def scalar(self, value: Value, active: Mask) -> int:
        """Return an integer as the first active lane has it."""
        return int(self.per_lane(value)[active.argmax()])

    def on_hardware(self, op: Hardware, active: Mask) -> np.ndarray:
        known = {"thread": self.threads, "warp": self.number, "block": self.block.number, "blocks": self.launch.blocks}
        return np.array(known[op.register], op.result.dtype.numpy, ndmin=1)

    def on_known_uniform(self, op: KnownUniform, active: Mask) -> np.ndarray:
        return self.values[op.value]

    def on_variable(self, op: Variable, active: Mask) -> np.ndarray:
        return self.values[op.initial]

    def on_get(self, op: Get, active: Mask) -> np.ndarray:
        return self.values[op.variable]

    def on_set(self, op: Set, active: Mask) -> None:
        self.values[op.variable] = np.where(active, self.values[op.value], self.values[op.variable])

    def on_set_registers(self, op: SetRegisters, active: Mask) -> None:
        """A simulated warp has all the registers that it wants."""

    def on_shuffle_xor(self, op: ShuffleXor, active: Mask) -> np.ndarray:
        own = self.launch.lowered.threads // self.launch.lowered.pieces_per_block
        if own >= WARP or (active != active[LANES // own * own]).any():  # lanes that have no piece have left
            require_converged(op, active)
        return self.per_lane(op.value)[LANES ^ op.mask]

    def on_report(self, op: Report, active: Mask) -> None:
        failed = active & self.values[op.failed]
        if self.launch.failure is None and failed.any():
            numbers = tuple(self.scalar(number, failed) for number in op.numbers)
            self.launch.failure = Failure(op.site, self.scalar(op.block, failed), numbers)

    def on_launch_faulted(self, op: LaunchFaulted, active: Mask) -> np.ndarray:
        return np.array([self.launch.failure is not None])

    def on_record(self, op: Record, active: Mask) -> None:
        blocks = self.per_lane(op.block)
        sequences = self.per_lane(op.sequence)
        positions = self.registers(op.positions)
        bits = self.registers(op.bits)
        chosen = np.broadcast_to(active[:, None] & self.registers(op.mask), positions.shape)
        for lane in np.flatnonzero(chosen.any(axis=1)):
            head = int(blocks[lane]), int(sequences[lane]), op.message
            elements = zip(positions[lane, chosen[lane]].tolist(), bits[lane, chosen[lane]].tolist(), strict=True)
            self.launch.records += [(*head, *element) for element in elements]


def require_converged(op: Op, active: Mask) -> None:
    if not active.all():
        raise MachineError(f"only some lanes of a warp reach a `{op.kind}`")

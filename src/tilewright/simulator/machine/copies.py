"""A simulated warp's `cp.async`. A copy lands as late as it may: when some warp waits for it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tilewright.dtypes import bool_
from tilewright.ir.ops.copies import CpAsync, CpAsyncArrive, CpAsyncCommit, CpAsyncWait
from tilewright.ir.threads import WARP
from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.errors import MachineError
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.machine.asynchronous import CommitGroups
from tilewright.simulator.machine.hardware import Block
from tilewright.simulator.machine.memory import Memory
from tilewright.simulator.machine.warp import require_converged


class Copies(Memory):
    def __init__(self, block: Block, graph: ControlFlowGraph, number: int) -> None:
        super().__init__(block, graph, number)
        self._uncommitted: list[Callable[[], None]] = []
        self._groups = CommitGroups()
        self.unlanded: list[Callable[[], None]] = []

    def on_cp_async(self, op: CpAsync, active: Mask) -> None:
        dtype, shadow = op.root.dtype, self.block.shared_shadow
        written = self.access(op.addresses, op.mask, active, op.width, stride=dtype.size)
        bits = self._read(op, active)[written.chosen]
        memory, index = self.locate_shared(written.places, dtype, written.lanes, width=op.width, write=True)
        places = (written.places[:, None] + np.arange(dtype.size)).reshape(-1)
        shadow.start_thread_copy(places)

        @functools.cache  # a barrier and a group may both wait for it
        def land() -> None:
            memory[index] = bits
            shadow.in_flight[places] = False
            self.unlanded.remove(land)

        def finish() -> None:
            land()
            shadow.write_time[places] = self.clock.now  # other threads must order themselves after this wait

        self.unlanded.append(land)
        self._uncommitted.append(finish)

    def _read(self, op: CpAsync, active: Mask) -> np.ndarray:
        """Give each lane's vectors, with zeros for what is not valid."""
        counts = self.registers(op.valid) * (op.width if op.valid.dtype is bool_ else 1)
        counts = np.broadcast_to(counts, (WARP, op.offsets.size))[:, :, None]
        if ((counts < 0) | (counts > op.width)).any():
            raise MachineError("a copy reads more than it writes")
        starts = self.registers(op.offsets)[:, :, None]
        copying = np.broadcast_to(active[:, None] & self.registers(op.mask), starts.shape[:2])
        chosen = (np.arange(op.width) < counts) & copying[:, :, None]
        places, firsts = (starts + np.arange(op.width))[chosen], starts[copying]  # PTX exempts none from alignment
        memory, index = self.locate_global(op.root, places, firsts, op.width)
        bits = np.zeros(chosen.shape, memory.dtype)
        bits[chosen] = memory[index]
        return bits.reshape(WARP, -1)

    def on_cp_async_arrive(self, op: CpAsyncArrive, active: Mask) -> None:
        barrier = self.block.mbarriers[self.scalar(op.address, active)]
        earlier, seen, arrivals = list(self.unlanded), self.clock.seen.copy(), int(active.sum())
        self._uncommitted = list(earlier)  # others order themselves after the barrier, and not after this warp's wait
        self.clock.tick()

        def arrive() -> None:
            for land in earlier:
                land()
            barrier.update(seen, arrivals)
            self.launch.progress += 1

        barrier.copies.append(arrive)
        self.launch.progress += 1

    def on_cp_async_commit(self, op: CpAsyncCommit, active: Mask) -> None:
        require_converged(op, active)
        self._groups.commit(self._uncommitted)
        self._uncommitted = []

    def on_cp_async_wait(self, op: CpAsyncWait, active: Mask) -> None:
        require_converged(op, active)
        self._groups.wait(op.pending)

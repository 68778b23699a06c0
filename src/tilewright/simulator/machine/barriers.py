"""A simulated warp's named barriers, mbarriers and fences."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from tilewright.ir.core import Op, Value
from tilewright.ir.ops.engines import (
    AwaitEarlierLaunch,
    ClusterArrive,
    ClusterBarrier,
    ClusterWait,
    MbarrierArrive,
    MbarrierArriveIn,
    MbarrierExpect,
    MbarrierInit,
    MbarrierWait,
    PingPongSignal,
    PingPongWait,
    ProxyFence,
    StartNextLaunch,
)
from tilewright.ir.ops.groups import Sync, Vote
from tilewright.ir.ops.threads import Barrier, BarrierAny
from tilewright.ir.threads import BLOCK, WARP, WARPGROUP
from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.errors import MachineError
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.machine.hardware import BarrierState, Block
from tilewright.simulator.machine.warp import LANES, Waiting, WarpCore, require_converged


class Barriers(WarpCore):
    def __init__(self, block: Block, graph: ControlFlowGraph, number: int) -> None:
        super().__init__(block, graph, number)
        self._unfenced_mbarriers: list[BarrierState] = []

    def on_barrier(self, op: Barrier, active: Mask) -> Waiting:
        require_converged(op, active)
        yield from self._arrive_and_wait(self._barrier_of(op.threads // WARP))

    def on_barrier_any(self, op: BarrierAny, active: Mask) -> Generator[None, None, np.ndarray]:
        require_converged(op, active)
        barrier = self._barrier_of(op.threads // WARP)
        has_any = yield from self._arrive_and_wait(barrier, flag=bool(self.values[op.flag].any()))
        return np.array([has_any])

    def on_sync(self, op: Sync, active: Mask) -> Waiting:
        self.require_members(op, active)
        if op.size == BLOCK:
            yield from self._arrive_and_wait(self._barrier_of(self.block.warps))
        elif op.size == WARP:
            self.clock.tick()
        else:
            group = LANES // op.size
            together = (group[:, None] == group) & active[:, None] & active
            self.clock.tick(np.pad(together, (0, 1)))  # the extra lane stands for the whole warp

    def on_vote(self, op: Vote, active: Mask) -> Generator[None, None, np.ndarray]:
        ballot = self.ballot(op, active)
        if op.size != BLOCK:
            return ballot
        has_any = yield from self._arrive_and_wait(self._barrier_of(self.block.warps), flag=bool(ballot.any()))
        return np.array([has_any], np.uint32)

    def on_cluster_barrier(self, op: ClusterBarrier, active: Mask) -> Waiting:
        require_converged(op, active)
        yield from self._arrive_and_wait(self.block.cluster[0].named_barrier("cluster", self.block.cluster_warps))

    def on_cluster_arrive(self, op: ClusterArrive, active: Mask) -> None:
        self._arrive(self.block.cluster[0].named_barrier("cluster", self.block.cluster_warps))

    def on_cluster_wait(self, op: ClusterWait, active: Mask) -> Waiting:
        while not self.block.cluster[0].named_barrier("cluster", self.block.cluster_warps).phase:
            yield
        self.launch.progress += 1

    def on_ping_pong_wait(self, op: PingPongWait, active: Mask) -> Waiting:
        yield from self._arrive_and_wait(self._ping_pong_barrier(op.warpgroup, active))

    def on_ping_pong_signal(self, op: PingPongSignal, active: Mask) -> None:
        self._arrive(self._ping_pong_barrier(op.warpgroup, active))

    def on_await_earlier_launch(self, op: AwaitEarlierLaunch, active: Mask) -> None:
        self.is_early = False

    def on_start_next_launch(self, op: StartNextLaunch, active: Mask) -> None:
        """Simulated launches never overlap."""

    def on_prefetch_line(self, op: Op, active: Mask) -> None:
        """There are no caches."""

    on_prefetch_maps = on_prefetch_line

    def on_proxy_fence(self, op: ProxyFence, active: Mask) -> None:
        if not op.of_global:
            while self._unfenced_mbarriers:
                self._unfenced_mbarriers.pop().is_fenced = True
        if active.all():  # the clocks cannot tell one lane's fence from another's
            self.clock.fence(of_global=op.of_global)

    def on_mbarrier_init(self, op: MbarrierInit, active: Mask) -> None:
        barrier = self.block.mbarriers[self.scalar(op.address, active)] = BarrierState(op.count)
        self._unfenced_mbarriers.append(barrier)

    def on_mbarrier_expect(self, op: MbarrierExpect, active: Mask) -> None:
        barrier, threads = self._mbarrier(op.address, active), int(active.sum())
        if op.arrives:
            self._arrive(barrier, threads, op.nbytes)
        else:
            barrier.update(self.clock.seen, arrivals=0, nbytes=op.nbytes * threads)

    def on_mbarrier_arrive(self, op: MbarrierArrive, active: Mask) -> None:
        arrivals = int((active & self.values[op.mask]).sum())
        if arrivals:
            self._arrive(self._mbarrier(op.address, active), arrivals)

    def on_mbarrier_arrive_in(self, op: MbarrierArriveIn, active: Mask) -> None:
        address = self.scalar(op.address, active)
        for rank in self.per_lane(op.block)[active & self.values[op.mask]]:
            if not self.block.cluster[rank].running_warps:
                raise MachineError("an arrival at a barrier of a block that has ended")
            self._arrive(self.block.cluster[rank].mbarriers[address])

    def on_mbarrier_wait(self, op: MbarrierWait, active: Mask) -> Waiting:
        barrier = self._mbarrier(op.address, active)
        parity = self.scalar(op.parity, active)
        while barrier.phase % 2 == parity:
            if barrier.copies:
                self.launch.progress += 1
            yield  # the other warps go first, as far as they can without these copies
            while barrier.copies and barrier.phase % 2 == parity:
                land = barrier.copies.pop()
                land()
        self._acquire(barrier)

    def _barrier_of(self, warps: int) -> BarrierState:
        """Return the barrier of this warp's aligned group of `warps` warps."""
        return self.block.named_barrier((warps, self.number // warps), warps)

    def _ping_pong_barrier(self, warpgroup: Value, active: Mask) -> BarrierState:
        return self.block.named_barrier(("ping-pong", self.scalar(warpgroup, active)), 2 * WARPGROUP // WARP)

    def _mbarrier(self, address: Value, active: Mask) -> BarrierState:
        return self.block.mbarriers[self.scalar(address, active)]

    def _arrive_and_wait(self, barrier: BarrierState, *, flag: bool = False) -> Generator[None, None, bool]:
        """Wait for the other warps, and return whether any had the flag."""
        phase = barrier.phase
        barrier.votes[phase] |= flag
        self._arrive(barrier)
        while barrier.phase == phase:
            yield
        self._acquire(barrier)
        return barrier.votes[phase]

    def _arrive(self, barrier: BarrierState, arrivals: int = 1, nbytes: int = 0) -> None:
        barrier.update(self.clock.seen, arrivals, nbytes)
        self.clock.tick()
        self.launch.progress += 1

    def _acquire(self, barrier: BarrierState) -> None:
        self.clock.acquire(barrier.published)
        self.launch.progress += 1

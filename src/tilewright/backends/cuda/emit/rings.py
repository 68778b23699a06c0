"""A role's position in a ring, and the barriers through which the roles hand its stages to each other."""

from __future__ import annotations

from tilewright.backends.cuda.memory.allocate import BARRIER_BYTES
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.dtypes import int32, uint32
from tilewright.ir.core import Value
from tilewright.ir.ops.copies import CpAsyncArrive
from tilewright.ir.ops.engines import MbarrierArrive, MbarrierArriveIn, MbarrierInit, MbarrierWait, ProxyFence
from tilewright.ir.ops.threads import LoadShared, StoreShared
from tilewright.ir.resources import Ring
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARP


def initialise_barriers(emit: ThreadBuilder, kernel: ScheduledProgram) -> None:
    for ring, stages in kernel.allocation.stages.items():
        warps = kernel.computing_threads // WARP
        releases = warps * kernel.scheduler.cluster_size if ring.multicast else 0
        releases = releases + kernel.computing_threads if _threads_refill(kernel, ring) else max(releases, warps)
        if ring is kernel.scheduler.queue and kernel.copying_threads > 1:  # a lone producer thread only sends
            releases += kernel.copying_threads
        filling = (kernel.copying_threads if ring.threads_store else 1) + kernel.copying_threads * ring.threads_copy
        for i, count in enumerate([filling] * stages + [releases] * stages):
            emit.insert(MbarrierInit(emit.const(kernel.allocation.barriers[ring] + i * BARRIER_BYTES), count))
    if kernel.has_async_proxy:
        emit.insert(ProxyFence())


def _threads_refill(kernel: ScheduledProgram, ring: Ring) -> bool:
    return ring.threads_copy or ring is kernel.scheduler.queue


def stage_address(emit: ThreadBuilder, kernel: ScheduledProgram, ring: Ring, stage: Value, offset: int) -> Value:
    return emit.add(emit.mul(stage, ring.stage_bytes), kernel.allocation.starts[ring] + offset)


class PipelineState:
    """The next stage, and the parity of the lap that it is in."""

    def __init__(self, emit: ThreadBuilder, kernel: ScheduledProgram, ring: Ring) -> None:
        self.emit, self.ring, self._cluster_size = emit, ring, kernel.scheduler.cluster_size
        self._stages = kernel.allocation.stages[ring]
        self._kernel, self._barriers = kernel, kernel.allocation.barriers[ring]
        self._stage, self._phase = emit.variable(emit.const(0)), emit.variable(emit.const(0))

    def address(self, stage: Value, offset: int = 0) -> Value:
        return stage_address(self.emit, self._kernel, self.ring, stage, offset)

    def full_barrier(self, stage: Value) -> Value:
        return self.emit.add(self.emit.mul(stage, BARRIER_BYTES), self._barriers)

    def _empty_barrier(self, stage: Value) -> Value:
        return self.full_barrier(self.emit.add(stage, self._stages))

    def next_stage(self) -> Value:
        return self.emit.get(self._stage)

    def wait_empty(self, stage: Value) -> None:
        """A barrier that was just made counts as having finished the phase before, so the first lap does not wait."""
        emit = self.emit
        self._wait(self._empty_barrier(stage), emit.xor(emit.get(self._phase), 1))

    def wait_until_drained(self) -> None:
        for _ in range(self._stages):
            self.wait_empty(self.next_stage())
            self.advance()

    def wait_full(self) -> tuple[Value, MbarrierWait]:
        """Give the stage, and the wait itself."""
        stage, phase = self.emit.get(self._stage), self.emit.get(self._phase)
        return stage, self._wait(self.full_barrier(stage), phase)

    def _wait(self, barrier: Value, parity: Value) -> MbarrierWait:
        return self.emit.insert(MbarrierWait(barrier, parity, polls=not self._kernel.has_async_proxy))

    def release(self, stage: Value, when: Value) -> None:
        """One lane arrives for its warp, or one for each of the cluster's blocks.

        Where threads refill the stage, every lane does. That costs nothing, and racecheck cannot follow one lane's
        arrival for the others.
        """
        emit = self.emit
        lane, empty = emit.and_(emit.thread, WARP - 1), self._empty_barrier(stage)
        if every_lane := _threads_refill(self._kernel, self.ring):
            emit.insert(MbarrierArrive(empty, when))
        if self.ring.multicast:
            emit.insert(MbarrierArriveIn(empty, emit.and_(when, emit.lt(lane, self._cluster_size)), lane))
        elif not every_lane:
            emit.insert(MbarrierArrive(empty, emit.and_(when, emit.eq(lane, 0))))

    def commit(self) -> None:
        """Each thread arrives once its `cp.async`s have landed, and at once too if it has plain stores to publish.

        Otherwise thread 0 alone arrives at once, since it has said what to expect from TMA.
        """
        emit = self.emit
        if self.ring.threads_store and self._kernel.has_async_proxy:
            emit.insert(ProxyFence())
        if self.ring.threads_copy:
            full = self.full_barrier(self.next_stage())
            emit.insert(MbarrierArrive(full, emit.true() if self.ring.threads_store else emit.eq(emit.thread, 0)))
            emit.insert(CpAsyncArrive(full))
        self.advance()

    def advance(self) -> None:
        emit = self.emit
        following = emit.add(emit.get(self._stage), 1)
        wraps = emit.eq(following, self._stages)
        emit.set(self._stage, emit.where(wraps, 0, following))
        emit.set(self._phase, emit.xor(emit.get(self._phase), emit.cast(wraps, int32)))

    def send(self, number: Value) -> Value:
        """The producer tells the consumer a number."""
        emit, stage = self.emit, self.next_stage()
        self.wait_empty(stage)
        emit.insert(StoreShared(self.address(stage), emit.true(), number, width=1))
        emit.insert(MbarrierArrive(self.full_barrier(stage), emit.true()))
        self.advance()
        return number

    def receive(self) -> Value:
        emit, (stage, _) = self.emit, self.wait_full()
        number = emit.result(LoadShared(self.address(stage), emit.true(), width=1), uint32)
        self.release(stage, emit.true())
        self.advance()
        return emit.known_uniform(number)

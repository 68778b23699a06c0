"""Emits a scheduled program: what sets the block up, and then its roles."""

from __future__ import annotations

from dataclasses import replace

from tilewright.backends.cuda.emit.grid import Grid
from tilewright.backends.cuda.emit.parts import slot_bytes
from tilewright.backends.cuda.emit.rings import initialise_barriers
from tilewright.backends.cuda.emit.tiles import TileEmitter
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.tma import Tma
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.ir.ops.control import AnyLoop
from tilewright.ir.ops.copies import CpAsyncCommit, CpAsyncWait
from tilewright.ir.ops.engines import AwaitEarlierLaunch, ClusterArrive, ClusterWait, MbarrierInit, SetRegisters
from tilewright.ir.ops.memory import Gather, Load
from tilewright.ir.ops.scheduled import Role, WaitFull
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARP, WARPGROUP, ThreadProgram


def emit_tile_kernel(kernel: ScheduledProgram, setting: Setting) -> ThreadProgram:
    emit, scheduler, body = (
        ThreadBuilder(kernel.threads, kernel.scheduler.spread),
        kernel.scheduler,
        kernel.program.body,
    )
    accesses, grid, tma = Accesses(setting, body), Grid(emit, scheduler), Tma(emit, setting, scheduler)
    threads, copying, split = (
        kernel.computing_threads * scheduler.pieces_per_block,
        kernel.copying_threads,
        kernel.register_split,
    )
    if kernel.block_number:
        grid.number_in_order(emit.const(kernel.allocation.starts[kernel.block_number]), emit.barrier)

    def produce(role: Role) -> None:
        numbering = emit.thread
        if kernel.idle_threads:
            emit.thread = emit.and_(emit.hardware_thread, WARPGROUP - 1)
        if split:
            emit.insert(SetRegisters(split.producer, grow=False))
        takes_part = (
            emit.lt(emit.hardware_thread, kernel.computing_threads + copying) if copying < WARPGROUP else emit.true()
        )

        def fill_rings() -> None:
            emitter = TileEmitter(kernel, accesses, grid, tma, produces=True)
            emitter.run(role.body.ops[:-1])
            for state in emitter.states.values():
                if state.ring.multicast:  # a block must outlive its partners' arrivals
                    emit.branch(emit.eq(emit.thread, 0) if copying > 1 else emit.true(), state.wait_until_drained)

        emit.branch(takes_part, fill_rings)
        if copying > 1:  # a thread must outlive its copies
            emit.insert(CpAsyncCommit())
            emit.insert(CpAsyncWait(pending=0))
        emit.thread = numbering

    def consume(role: Role) -> None:
        if split:
            emit.insert(SetRegisters(split.consumer, grow=True))
        TileEmitter(kernel, accesses, grid, tma, produces=False).run(role.body.ops[:-1])

    if kernel.has_producer:
        threads += WARPGROUP if split else max(copying, WARP)  # registers change hands only between whole warpgroups
        emit.branch(emit.eq(emit.hardware_thread, 0), lambda: initialise_barriers(emit, kernel))
        if scheduler.cluster:
            emit.insert(ClusterArrive())
            emit.insert(ClusterWait())
        else:
            emit.barrier(threads)
        if kernel.has_async_proxy:
            emit.insert(AwaitEarlierLaunch())
        producer, consumer = body.find(Role)
        emit.branch(
            emit.le(kernel.computing_threads // WARP, emit.warp), lambda: produce(producer), lambda: consume(consumer)
        )
    else:
        if scheduler.spread > 1:
            emit.branch(emit.eq(emit.hardware_thread, 0), lambda: _initialise_counters(emit, kernel))
            emit.insert(ClusterArrive())
        TileEmitter(kernel, accesses, grid, tma, produces=False).run(body.ops)
    return ThreadProgram(
        replace(kernel.program, body=emit.region),
        threads,
        kernel.allocation.nbytes,
        scheduler.pieces_per_block,
        scheduler.persistent,
        tma.maps,
        cluster=scheduler.cluster_size,
        blocks_per_piece=scheduler.spread,
        starts_early=starts_early(kernel),
        converts_float8=setting.target.float8_mma,
        slot_bytes=slot_bytes(kernel),
    )


def _initialise_counters(emit: ThreadBuilder, kernel: ScheduledProgram) -> None:
    for address in kernel.allocation.counters.values():
        emit.insert(MbarrierInit(emit.const(address), 1))


def starts_early(kernel: ScheduledProgram) -> bool:
    """It saves microseconds once, but rules out read-only loads, which ptxas can move among a pipeline's products."""
    for loop in kernel.program.body.find(AnyLoop):
        reads = (op for op in loop.walk() if isinstance(op, Load | Gather))
        if loop.body.find(WaitFull) and any(op.result.shape and not op.root.writable for op in reads):
            return False
    return kernel.has_producer and kernel.has_async_proxy

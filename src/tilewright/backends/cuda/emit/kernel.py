"""Emits a scheduled program: what sets the block up, and then its roles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.backends.cuda.emit.first_lap import AfterTheWait, BeforeTheWait
from tilewright.backends.cuda.emit.grid import Grid
from tilewright.backends.cuda.emit.parts import slot_bytes
from tilewright.backends.cuda.emit.rings import initialise_barriers
from tilewright.backends.cuda.emit.tiles import TileEmitter
from tilewright.backends.cuda.emit.waiting import reads_early, start_next_if_in_graph, wait_if
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.tma import Tma
from tilewright.backends.cuda.schedule.early_start import why_not_early
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.ir.core import Value
from tilewright.ir.ops.copies import CpAsyncCommit, CpAsyncWait
from tilewright.ir.ops.engines import (
    AwaitEarlierLaunch,
    ClusterArrive,
    ClusterWait,
    MbarrierInit,
    PrefetchMaps,
    SetRegisters,
    StartNextLaunch,
)
from tilewright.ir.ops.scheduled import Role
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
    starts_early = why_not_early(kernel.program, setting.target) is None
    start_next_if_in_graph(emit, kernel.program, setting.target, prefetches=starts_early)
    if starts_early and not kernel.has_producer:
        wait_if(emit, emit.not_(reads_early(emit)) if kernel.early_reads else emit.true())
    if kernel.block_number:
        grid.number_in_order(emit.const(kernel.allocation.starts[kernel.block_number]), emit.barrier)

    def in_copying_threads(build: Callable[[], None]) -> None:
        numbering = emit.thread
        if kernel.idle_threads:
            emit.thread = emit.and_(emit.hardware_thread, WARPGROUP - 1)
        takes_part = (
            emit.lt(emit.hardware_thread, kernel.computing_threads + copying) if copying < WARPGROUP else emit.true()
        )
        emit.branch(takes_part, build)
        emit.thread = numbering

    def copy_first_lap(role: Role, ahead: Value) -> None:
        in_copying_threads(lambda: BeforeTheWait(kernel, accesses, grid, tma, ahead).run_lap(role.body.ops[:-1]))

    def produce(role: Role, ahead: Value | None) -> None:
        if split:
            emit.insert(SetRegisters(split.producer, grow=False))

        def fill_rings() -> None:
            common = kernel, accesses, grid, tma
            emitter = AfterTheWait(*common, ahead) if ahead else TileEmitter(*common, produces=True)
            emitter.run(role.body.ops[:-1])
            for state in emitter.states.values():
                if state.ring.multicast:  # a block must outlive its partners' arrivals
                    emit.branch(emit.eq(emit.thread, 0) if copying > 1 else emit.true(), state.wait_until_drained)

        in_copying_threads(fill_rings)
        if copying > 1:  # a thread must outlive its copies
            emit.insert(CpAsyncCommit())
            emit.insert(CpAsyncWait(pending=0))

    def consume(role: Role) -> None:
        if split:
            emit.insert(SetRegisters(split.consumer, grow=True))
        TileEmitter(kernel, accesses, grid, tma, produces=False).run(role.body.ops[:-1])

    if kernel.has_producer:
        threads += WARPGROUP if split else max(copying, WARP)  # registers change hands only between whole warpgroups
        emit.branch(emit.eq(emit.hardware_thread, 0), lambda: _prepare_rings(emit, kernel))
        if scheduler.cluster:
            emit.insert(ClusterArrive())
            emit.insert(ClusterWait())
        else:
            emit.barrier(threads)
        producer, consumer = body.find(Role)
        produces = emit.le(kernel.computing_threads // WARP, emit.warp)
        if ahead := emit.variable(emit.const(0)) if kernel.early_reads else None:
            emit.branch(emit.and_(produces, reads_early(emit)), lambda: copy_first_lap(producer, ahead))
        if kernel.has_async_proxy:
            emit.insert(AwaitEarlierLaunch())
            emit.insert(StartNextLaunch())  # on a stream too
        emit.branch(produces, lambda: produce(producer, ahead), lambda: consume(consumer))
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
        starts_early=starts_early,
        early_inputs=tuple(dict.fromkeys(read.root.name for read in kernel.early_reads)),
        has_producer=kernel.has_producer,
        converts_float8=setting.target.float8_mma,
        slot_bytes=slot_bytes(kernel),
    )


def _prepare_rings(emit: ThreadBuilder, kernel: ScheduledProgram) -> None:
    emit.insert(PrefetchMaps())
    initialise_barriers(emit, kernel)


def _initialise_counters(emit: ThreadBuilder, kernel: ScheduledProgram) -> None:
    for address in kernel.allocation.counters.values():
        emit.insert(MbarrierInit(emit.const(address), 1))

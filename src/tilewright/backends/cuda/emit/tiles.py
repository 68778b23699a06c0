"""Emits one role of a scheduled program, an operation at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.backends.cuda.emit.faults import Reporter
from tilewright.backends.cuda.emit.grid import Grid, Place
from tilewright.backends.cuda.emit.parts import PartCombiner
from tilewright.backends.cuda.emit.rings import PipelineState, stage_address
from tilewright.backends.cuda.emit.waiting import reads_early, wait_if
from tilewright.backends.cuda.layout import exchange
from tilewright.backends.cuda.layout.reductions import Combiner
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.copies import Copier
from tilewright.backends.cuda.memory.elements import Elements
from tilewright.backends.cuda.memory.shared import SharedTile, read_shared, shared_store, swizzled
from tilewright.backends.cuda.memory.staged_tiles import StagedTile
from tilewright.backends.cuda.memory.tiles import GlobalTiles
from tilewright.backends.cuda.memory.tma import Tma
from tilewright.backends.cuda.mma import fma, mma_sync, wgmma
from tilewright.backends.cuda.mma.fragments import Staged, staged
from tilewright.backends.cuda.thread_builder import Held, vector
from tilewright.dtypes import bool_, int32
from tilewright.ir.core import AnyOp, Op, Region, Value
from tilewright.ir.layout import Layout, axis_bits
from tilewright.ir.ops import scheduled
from tilewright.ir.ops.control import Control, Exit
from tilewright.ir.ops.engines import (
    AwaitEarlierLaunch,
    ClusterBarrier,
    MbarrierExpect,
    MbarrierWait,
    PingPongSignal,
    PingPongWait,
    TmaStoreWait,
)
from tilewright.ir.ops.faults import Check, Faulted, Print, Require
from tilewright.ir.ops.memory import Atomic, Gather, Load, Store, View
from tilewright.ir.ops.parts import CombineParts, PartCount, PartIndex
from tilewright.ir.ops.threads import Barrier, BarrierAny, LaunchFaulted
from tilewright.ir.ops.tiles import Arange, BlockIndex, Rearrangement, Reduce, Scan, Slice, Take
from tilewright.ir.ops.values import Apply, Bitcast, Cast, Const, LaunchArgument
from tilewright.ir.program import may_wait
from tilewright.ir.projections import source_bits
from tilewright.ir.resources import Buffer
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARP, WARPGROUP


class TileEmitter:
    """A method `on_x` emits an `x`, and gives its result.

    `values` has a thread's own for each of the program's: its registers of a tile, or a shared tile's address.
    """

    def __init__(self, kernel: ScheduledProgram, accesses: Accesses, grid: Grid, tma: Tma, *, produces: bool) -> None:
        self.kernel, self.accesses, self.grid, self.tma, self.produces = kernel, accesses, grid, tma, produces
        self.emit = emit = grid.emit
        self.values: dict[Value, Value] = {}
        self.elements = Elements(emit, tma.setting, {})
        self.tiles = GlobalTiles(self.elements, self.values.__getitem__)
        self.copier = Copier(self.tiles, kernel.copy_registers)
        self.states = {ring: PipelineState(emit, kernel, ring) for ring in kernel.allocation.barriers}
        self.reporter = Reporter(emit, remembers=bool(kernel.program.body.find(Faulted)))
        self._waits: dict[Value, MbarrierWait] = {}  # for each of the consumer's stages
        self._unfinished: dict[Value, StagedTile] = {}

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.emit.location = op.location or self.emit.location
            result = getattr(self, "on_apply" if isinstance(op, Apply) else f"on_{op.kind}")(op)
            if result is not None:
                self.values[op.result] = result

    def _layout(self, value: Value) -> Layout:
        return self.kernel.layout_of(value)

    def _held(self, value: Value) -> Held:
        return Held(self.values[value], self._layout(value))

    def _registers_for(self, value: Value) -> Value:
        return Value(value.dtype, vector(self._layout(value).count))

    def _own(self, op: AnyOp, regions: Sequence[Region] = ()) -> AnyOp:
        """The same operation on the thread's own values."""
        return op.with_operands([self.values[operand] for operand in op.operands], regions)

    def _copy(self, op: Op, regions: Sequence[Region] = ()) -> None:
        types = [self._registers_for(result).type for result in op.results]
        self.values.update(zip(op.results, self.emit.insert(self._own(op, regions), types).results, strict=True))

    on_exit = on_asm = on_proxy_fence = on_wgmma_wait = on_known_uniform = _copy
    on_cp_async_commit = on_cp_async_wait = on_cluster_wait = _copy

    def on_barrier(self, op: Barrier) -> None:
        self.emit.insert(ClusterBarrier() if op.threads > self.kernel.threads else Barrier(op.threads))

    def on_await_earlier_launch(self, op: AwaitEarlierLaunch) -> None:
        """Any other block has waited already."""
        wait_if(self.emit, reads_early(self.emit))

    # Control.

    def _control(self, op: Control) -> None:
        regions = [Region([self._registers_for(param) for param in region.params]) for region in op.regions]
        for region, own in zip(op.regions, regions, strict=True):
            self.values.update(zip(region.params, own.params, strict=True))
            with self.emit.inside(own):
                self.run(region.ops)
        self.emit.location = op.location
        self._copy(op, regions)

    on_if = on_scope = on_for = on_loop = _control

    def on_for_each_piece(self, op: scheduled.ForEachPiece) -> None:
        def run_piece(place: Place) -> None:
            self.position, self.reporter.number, self.part = place
            self.run(op.body.ops[:-1])

        queue = self.kernel.scheduler.queue
        if queue is None:
            self.grid.for_each_piece(run_piece)
        elif self.produces and self.kernel.copying_threads > 1:
            self.grid.for_each_piece(
                run_piece, functools.partial(self._share_next_piece, PipelineState(self.emit, self.kernel, queue))
            )
        elif self.produces:
            self.grid.for_each_piece(run_piece, lambda: self.states[queue].send(self.grid.next_unclaimed()))
        else:
            self.grid.for_each_piece(run_piece, self.states[queue].receive)

    def _share_next_piece(self, sender: PipelineState) -> Value:
        """One of the producer's threads draws the number, and all get it as the consumer does."""
        assert self.kernel.scheduler.queue is not None
        self._in_one_thread(lambda: sender.send(self.grid.next_unclaimed()))
        return self.states[self.kernel.scheduler.queue].receive()

    def _in_one_thread(self, build: Callable[[], object]) -> None:
        def alone() -> None:
            build()

        emit = self.emit
        emit.branch(emit.eq(emit.thread, 0) if self.kernel.copying_threads > 1 else emit.true(), alone)

    # Values.

    def on_const(self, op: Const) -> Value:
        return self.emit.table(op.value, op.result.dtype)

    def on_argument(self, op: LaunchArgument) -> Value:
        return self.emit.argument(op.which, op.result.dtype)

    def on_block_index(self, op: BlockIndex) -> Value:
        return self.position[op.axis]

    def on_apply(self, op: Apply) -> Value:
        return self.emit.apply(op.kind, *(self.values[value] for value in op.inputs))

    def on_cast(self, op: Cast) -> Value:
        return self.emit.cast(self.values[op.source], op.result.dtype)

    def on_bitcast(self, op: Bitcast) -> Value:
        return self.emit.bitcast(self.values[op.source], op.result.dtype)

    def on_arange(self, op: Arange) -> Value:
        (bits,) = axis_bits(op.result.shape)
        return self.emit.cast(self.emit.coordinates(self._layout(op.result), bits), op.result.dtype)

    def _rearrange(self, op: Rearrangement) -> Value:
        bits = source_bits(op)
        return self.emit.renamed(self._held(op.source), [bits.get(bit, 0) for bit in self._layout(op.result).registers])

    on_broadcast = on_reshape = on_permute = _rearrange

    # Between threads.

    def _address(self, buffer: Buffer) -> Value:
        emit, allocation = self.emit, self.kernel.allocation
        start = emit.const(allocation.starts[buffer])
        return emit.add(start, emit.mul(emit.warp, allocation.warp_stride)) if buffer.per_warp else start

    def _scratch(self, op: Op) -> exchange.Scratch | None:
        return self._required_scratch(op) if op in self.kernel.scratch else None

    def _required_scratch(self, op: Op) -> exchange.Scratch:
        buffer = self.kernel.scratch[op]
        mbarrier = self.emit.const(self.kernel.allocation.counters[buffer]) if buffer.is_counted else None
        return exchange.Scratch(self.emit, buffer, self._address(buffer), mbarrier)

    def on_convert_layout(self, op: scheduled.ConvertLayout) -> Value:
        if op.by_shuffles:
            return exchange.convert_by_shuffles(self.emit, self._held(op.tile), self._layout(op.result))
        return exchange.convert(
            self.emit, [self.values[op.tile]], self._layout(op.tile), self._layout(op.result), self._scratch(op)
        )[0]

    def on_from_owners(self, op: scheduled.FromOwners) -> Value:
        return exchange.from_owners(self.emit, self._held(op.tile), self._required_scratch(op))

    def on_slice(self, op: Slice) -> Value:
        return exchange.take_slice(self.emit, op, self._held(op.source), self._layout(op.result), self._scratch(op))

    def on_take(self, op: Take) -> Value:
        scratch, count = self._required_scratch(op), self._layout(op.result).count
        return exchange.take(self.emit, self._held(op.source), op.source.shape, self._own(op).indices, count, scratch)

    def _combine(self, op: Reduce | Scan) -> None:
        *body, last = op.combine.ops
        assert isinstance(last, Exit)

        def combine(earlier: list[Value], later: list[Value]) -> list[Value]:
            self.values.update(zip(op.combine.params, [*earlier, *later], strict=True))
            self.run(body)
            return [self.emit.broadcast(self.values[value], earlier[0].shape) for value in last.values]

        tiles = [self.values[tile] for tile in op.tiles]
        results = Combiner(self.emit, combine, self._scratch(op)).run(op, tiles, self._layout(op.tiles[0]))
        self.values.update(zip(op.results, results, strict=True))

    on_reduce = on_scan = _combine

    # The parts of a split loop.

    def on_part_index(self, op: PartIndex) -> Value:
        return self.part.number

    def on_part_count(self, op: PartCount) -> Value:
        return self.part.parts

    def on_combine_parts(self, op: CombineParts) -> None:
        own = self._own(op)
        results = PartCombiner(self.emit, self.kernel, op, self.part).run(own.parts, own.sums)
        self.values.update(zip(op.results, results, strict=True))

    # Global memory.

    def on_view(self, op: View) -> Value:
        """A view is no code. Each access reads its parts."""
        return op.result

    def on_load(self, op: Load) -> Value | None:
        access, layout = self.accesses.of(op), self._layout(op.result)
        if op in self.kernel.realigned:
            assert access.inner is not None
            return self.tiles.load_realigned(op, access.inner, layout)
        if op not in self.kernel.staged:
            return self.tiles.load(op, access, layout)
        self._unfinished[op.result] = self._staged_tile(op)
        self._unfinished[op.result].start_load(self.values[op.fill])
        return None

    def on_finish_load(self, op: scheduled.FinishLoad) -> Value:
        return self._unfinished.pop(op.tile).finish_load(self._address(self.kernel.scratch[op]), op.result.dtype)

    def on_store(self, op: Store) -> None:
        if op in self.kernel.staged:
            self._staged_tile(op).store(
                self._address(self.kernel.scratch[op]), self.values[op.tile], self.values[op.mask]
            )
        else:
            self.tiles.store(op, self.accesses.of(op), self._held(op.tile), self.values[op.mask])

    def on_read_shifted(self, op: scheduled.ReadShifted) -> Value:
        return self._staged_tile(op).read(self.values[op.stored], op.result.dtype)

    def _staged_tile(self, op: Load | Store | scheduled.ReadShifted) -> StagedTile:
        return StagedTile(self.tiles, op, self.accesses.of(op), self._layout(op.tile))

    def on_gather(self, op: Gather) -> Value:
        return self.tiles.gather(op, self.accesses.of_indexed(op), self._layout(op.result))

    def on_atomic(self, op: Atomic) -> Value | None:
        """Of the threads that hold copies of an element, one acts."""
        layout = self._layout(op.result)
        if bits := self.accesses.of_indexed(op).vector_bits(layout):  # nothing uses the result
            self.tiles.scatter(op, bits, layout)
            return None
        mask = self.emit.and_(self.values[op.mask], self.emit.is_owner(layout.copies))
        return self.elements.update(self._own(op), mask, layout.count)

    def on_async_store(self, op: scheduled.AsyncStore) -> None:
        own = self._own(op)
        self.tma.store(op, self._held(op.tile), own.origin, own.mask, self.kernel.allocation.store_boxes)

    def on_wait_stores(self, op: scheduled.WaitStores) -> None:
        self.emit.insert(TmaStoreWait(self.emit.is_owner(WARP - 1), pending=0))

    # Rings.

    def _state(self, stage: Value) -> PipelineState:
        assert isinstance(stage.op, scheduled.Acquire | scheduled.WaitFull)
        return self.states[stage.op.ring]

    def _stage_address(self, stage: Value, offset: int) -> Value:
        assert isinstance(stage.op, scheduled.NamesStage)
        return stage_address(self.emit, self.kernel, stage.op.ring, self.values[stage], offset)

    def on_stage(self, op: scheduled.Stage) -> Value:
        return self.values[op.number]

    def on_acquire(self, op: scheduled.Acquire) -> Value:
        state = self.states[op.ring]
        stage = state.next_stage()

        def wait_and_expect() -> None:
            state.wait_empty(stage)
            self.emit.insert(MbarrierExpect(state.full_barrier(stage), op.nbytes))

        if op.ring.threads_copy:
            state.wait_empty(stage)
        else:  # a thread that does not arrive must not wait either, or it could fall a whole lap behind
            self._in_one_thread(wait_and_expect)
        return stage

    def on_async_copy(self, op: scheduled.AsyncCopy) -> None:
        state, own = self._state(op.stage), self._own(op)

        def start() -> None:
            if state.ring.threads_copy:
                self.emit.insert(MbarrierExpect(state.full_barrier(own.stage), op.nbytes, arrives=False))
            self.tma.load(op, own.origin, state.address(own.stage, op.offset), state.full_barrier(own.stage))

        self._in_one_thread(start)

    def _thread_copy(self, op: scheduled.CopyTile | scheduled.CopyRows) -> None:
        plan, dtype = op.plan, op.fill.dtype
        tile = SharedTile(self._stage_address(op.stage, plan.offset), dtype, swizzled(op.shape, plan.inner, dtype))
        if isinstance(op, scheduled.CopyTile) and plan.is_shifted:
            self.copier.start_shifted(op, self.accesses.of(op), tile.base)
        else:
            self.copier.start(op, tile, self.emit.is_owner(plan.starts.copies % self.kernel.copying_threads))

    on_copy_tile = on_copy_rows = _thread_copy

    def on_finish_copies(self, op: scheduled.FinishCopies) -> None:
        self.copier.finish(op.stage)

    def on_commit(self, op: scheduled.Commit) -> None:
        self.states[op.ring].commit()

    def on_advance(self, op: scheduled.Advance) -> None:
        self.states[op.ring].advance()

    def on_wait_full(self, op: scheduled.WaitFull) -> Value:
        stage, self._waits[op.result] = self.states[op.ring].wait_full()
        return stage

    def on_wait_again(self, op: scheduled.WaitAgain) -> None:
        self.emit.insert(replace(self._waits[op.stage]))

    def on_release(self, op: scheduled.Release) -> None:
        emit, stage = self.emit, self.values[op.stage]
        exists = emit.true() if isinstance(op.stage.op, scheduled.WaitFull) else emit.ne(stage, scheduled.NO_STAGE)
        self.states[op.ring].release(stage, exists)

    # Tiles in shared memory, and products.

    def _staged(self, tile: Value) -> Staged:
        return staged(tile, self.values[tile])

    def on_stage_tile(self, op: scheduled.StageTile) -> Value:
        return self._stage_address(op.stage, op.offset)

    def on_write_shared(self, op: scheduled.WriteShared) -> None:
        self.values[op.result] = self._address(op.buffer)
        self.emit.insert(shared_store(self.emit, self._staged(op.result).tile, self._held(op.tile)))

    def on_read_shared(self, op: scheduled.ReadShared) -> Value:
        return read_shared(self.emit, self._staged(op.tile).tile, self._layout(op.result))

    def _product(self, op: scheduled.Product) -> Value:
        (left, right), accumulator = op.factors, self._held(op.accumulator)
        if op.mma.engine == "fma":
            return fma.multiply(self.emit, op, self._staged(left), self._staged(right), accumulator)
        multiply = wgmma.multiply if op.mma.engine == "wgmma" else mma_sync.multiply
        first = self._staged(left) if isinstance(left.op, scheduled.InShared) else self._held(left)
        return multiply(self.emit, op, first, self._staged(right), accumulator)

    on_sync_dot = on_async_dot = _product

    def on_join_parts(self, op: scheduled.JoinParts) -> Value:
        return self.emit.join([self.emit.split(self.values[tile], len(op.parts))[i] for i, tile in enumerate(op.parts)])

    def on_first_turn(self, op: scheduled.FirstTurn) -> None:
        emit = self.emit
        last = self.kernel.computing_threads // WARPGROUP - 1
        later = (emit.cast(emit.le(i * WARPGROUP // WARP, emit.warp), int32) for i in range(1, last + 1))
        self.warpgroup = functools.reduce(emit.add, later)
        emit.branch(emit.eq(self.warpgroup, last), self._signal_next_warpgroup)

    def on_take_turn(self, op: scheduled.TakeTurn) -> None:
        self.emit.insert(PingPongWait(self.warpgroup, op.holds_back))

    def on_pass_turn(self, op: scheduled.PassTurn) -> None:
        self._signal_next_warpgroup()

    def _signal_next_warpgroup(self) -> None:
        emit, own, count = self.emit, self.warpgroup, self.kernel.computing_threads // WARPGROUP
        emit.insert(
            PingPongSignal(emit.xor(own, 1) if count == 2 else emit.where(emit.eq(own, count - 1), 0, emit.add(own, 1)))
        )

    # Faults and printing.

    def on_check(self, op: Check) -> Value:
        return self.reporter.check(self._own(op), self._layout(op.result).count)

    def on_require(self, op: Require) -> None:
        self.reporter.require(self._own(op))

    def on_print(self, op: Print) -> None:
        self.reporter.print(
            op.message, [self._held(value) for value in op.values], self.kernel.scalar_layout, op.shapes
        )

    def on_faulted(self, op: Faulted) -> Value:
        emit, program = self.emit, self.kernel.program
        assert self.reporter.has_failed is not None
        failed = emit.get(self.reporter.has_failed)
        if any(map(may_wait, program.body.walk())):  # the loop may wait for a block that failed
            failed = emit.or_(failed, emit.result(LaunchFaulted(), bool_))
        elif not any(check.result.shape for check in program.body.find(Check)):
            return failed  # every thread makes the scalar checks, so they agree
        return emit.result(BarrierAny(failed, self.kernel.threads), bool_)

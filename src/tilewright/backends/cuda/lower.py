"""The lowering passes, in order."""

from __future__ import annotations

from dataclasses import replace

from tilewright.backends.cuda.setting import Setting
from tilewright.errors import CompileError
from tilewright.ir.core import Level, Op, Value
from tilewright.ir.program import Program, root_of
from tilewright.ir.rewrite import prune
from tilewright.ir.threads import WARP, WARPGROUP, ThreadProgram
from tilewright.ir.verify import verify
from tilewright.lowering.assignment import assign_layouts
from tilewright.lowering.emitter import Emitter
from tilewright.lowering.grid import Grid
from tilewright.lowering.layouts import Layout
from tilewright.lowering.plan import REGISTER_SPLIT, Plan
from tilewright.lowering.rings import Buffers, Depths
from tilewright.lowering.roles import Copier
from tilewright.lowering.rotation import rotate
from tilewright.lowering.stores import Boxes, plan_store
from tilewright.lowering.threads import lower_threads
from tilewright.lowering.tour import plan_tour
from tilewright.lowering.worker import Worker
from tilewright.transforms.fusion import fuse

_DEFAULT_STAGES, _MAX_STAGES = 5, 8
_MAX_STORE_BUFFERS = 4


def lower(program: Program, setting: Setting) -> ThreadProgram:
    fused, limit = fuse(program), setting.target.shared_bytes
    lowered = lower_threads(fused, setting) if program.threads else _Tiles(_rotated(Plan(fused, setting))).fitted()
    if lowered.shared_bytes > limit and lowered.maps:
        # Without rings, all the products share one area.
        lowered = _Tiles(Plan(fused, setting, no_streams="its ring would not fit in shared memory")).fitted()
    if lowered.shared_bytes > limit:
        sizes = f"{lowered.shared_bytes // 1024} KiB of shared memory, and {setting.target.name} has {limit // 1024}"
        advice = f"Use smaller {'arrays' if program.threads else 'tiles'}."
        raise CompileError(f"this kernel needs {sizes} KiB", advice, program.location)
    prune(lowered.program.body)
    verify(lowered.program, Level.THREAD)
    return lowered


def _rotated(plan: Plan) -> Plan:
    program, notes = rotate(plan)
    plan = plan if program is plan.program else Plan(program, plan.setting)
    for loop, text in notes:
        plan.note(loop, text)
    return plan


def _starts_early(plan: Plan) -> bool:
    """It saves microseconds once, but rules out read-only loads, which ptxas can move among a pipeline's products."""
    for loop in (op for op in plan.ops if op.is_loop):
        loads = (op for op in loop.walk() if op.kind in ("load", "gather") and op.result.shape)
        if {op in plan.streams.batch_of for op in loads if not root_of(op).writable} == {True, False}:
            return False
    return bool(plan.streams.rings)


class _Tiles:
    """A tile kernel's decisions that do not depend on how shared memory is divided."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.tour, self.layouts = plan, plan_tour(plan), assign_layouts(plan)
        stores = [op for op in plan.ops if op.kind == "store" and plan.streams.rings]
        self.stores: dict[Op, Boxes | str] = {op: plan_store(plan, op, self.layouts.get(op.args[1])) for op in stores}

    def fitted(self) -> ThreadProgram:
        """The kernel with the deepest buffers that fit, or else with the shallowest."""
        scratch, limit = 0, self.plan.setting.target.shared_bytes
        while True:  # the scratch memory is known only once the code has been made, so a tight fit takes two rounds
            buffers = self._deepest(limit - scratch)
            lowered = self._build(buffers)
            if lowered.shared_bytes <= limit or lowered.shared_bytes - buffers.nbytes <= scratch:
                lowered.notes = self._describe(buffers)
                return lowered
            scratch = lowered.shared_bytes - buffers.nbytes

    def _deepest(self, room: int) -> Buffers:
        def size(depths: Depths) -> int:
            return Buffers(self.plan, self.tour, depths).nbytes

        boxes = max((1 << len(how.rest) for how in self.stores.values() if isinstance(how, Boxes)), default=0)
        stages = min(self.plan.setting.hints.stages or _DEFAULT_STAGES, _MAX_STAGES)
        # A stage is worth more than a second store buffer, and a second stage more than a store by TMA.
        choices = [Depths(n, 1, min(boxes, k)) for n in range(stages, 0, -1) for k in (2, 1, 0) if k or n <= 2]
        depths = next((choice for choice in choices if size(choice) <= room), choices[-1])
        if 2 * size(depths) > room:  # a second block would not fit, so the rest is free
            for more in ({"once": 2}, {"stored": min(boxes, _MAX_STORE_BUFFERS)}):
                depths = depths._replace(**more) if size(depths._replace(**more)) <= room else depths
        return Buffers(self.plan, self.tour, depths)

    def _build(self, buffers: Buffers) -> ThreadProgram:
        plan, tour = self.plan, self.tour
        emit = Emitter(plan.threads, plan.pieces_per_block, buffers.nbytes)
        split = REGISTER_SPLIT.get(plan.threads) if plan.streams.rings else None
        threads = plan.threads * plan.pieces_per_block
        grid = Grid(emit, tour)
        if plan.program.ordered:
            grid.number_in_order(emit.scratch(4), emit.barrier)
        stores = {op: how for op, how in self.stores.items() if isinstance(how, Boxes) and buffers.depths.stored}

        def compute() -> None:
            if split:
                emit.emit("set_registers", count=split[1], grow=True)
            worker = Worker(emit, plan, buffers, self.layouts, stores)
            grid.for_each_piece(worker.run, worker.pieces.receive if worker.pieces else None)
            if stores:
                emit.emit("tma_store_wait", [emit.is_owner(WARP - 1)], pending=0)

        def fetch() -> None:
            copier = Copier(emit, plan, buffers)
            pieces = copier.pieces
            grid.for_each_piece(copier.run, (lambda: pieces.send(grid.next_unclaimed())) if pieces else None)

        def copy() -> None:
            if split:
                emit.emit("set_registers", count=split[0], grow=False)
            emit.branch(emit.eq(emit.hardware_thread, plan.threads), fetch)

        if plan.streams.rings:
            threads += WARPGROUP if split else WARP  # registers change hands only between whole warpgroups
            emit.branch(emit.eq(emit.hardware_thread, 0), lambda: buffers.initialise(emit))
            emit.emit("cluster_barrier") if tour.cluster else emit.barrier(threads)
            emit.emit("await_earlier_launch")
            emit.branch(emit.le(plan.threads // WARP, emit.warp), copy, compute)
            if tour.cluster:
                emit.emit("cluster_barrier")  # a block must outlive its partners' arrivals
        else:
            compute()
        return ThreadProgram(
            replace(plan.program, body=emit.region),
            threads,
            emit.finish(),
            plan.pieces_per_block,
            tour.resident,
            buffers.maps,
            cluster=tour.cluster_size,
            starts_early=_starts_early(plan),
        )

    def _describe(self, buffers: Buffers) -> list[str]:
        plan = self.plan
        for op in plan.ops:
            tile = op.args[1] if op.kind == "store" else op.result if op.kind in ("load", "gather", "dot") else None
            if tile is not None and tile in self.layouts:
                plan.note(op, self._describe_layout(op, tile, self.layouts[tile], buffers))
        for ring in plan.streams.rings:
            names = " and ".join(f"`{root_of(load).name}`" for load in ring.batches[0].loads)
            stages = f"{buffers.stages[ring]} stage{'s' * (buffers.stages[ring] > 1)} of {ring.stage_bytes // 1024} KiB"
            plan.note(ring.loads[0], f"pipeline: {names} by TMA, in {stages}")
        for loop in plan.overlapped if buffers.depths.streamed > 1 else ():
            plan.note(loop, "pipeline: products stay in flight from one trip into the next")
        early = ["the launch starts while the one before it ends, and waits before it touches memory"]
        return list(dict.fromkeys([*plan.notes, *self.tour.notes, *early * _starts_early(plan)]))

    def _describe_layout(self, op: Op, tile: Value, layout: Layout, buffers: Buffers) -> str:
        what = "product" if op.kind == "dot" else f"{op.kind} of `{root_of(op).name}`"
        text = f"{what}, {'x'.join(map(str, tile.shape))} {tile.dtype}: layout {layout.describe(tile.shape)}"
        how = self.stores.get(op, "")
        if isinstance(how, Boxes) and buffers.depths.stored:
            return f"{text}; by TMA, beside the next piece's work"
        if op.kind in ("load", "store") and op not in self.plan.streams.batch_of:
            access = self.plan.accesses.of(op)
            text += f"; {tile.dtype.size << len(access.vector_bits(access.nearest_layout(layout)))}-byte accesses"
        return text + (f"; not by TMA: {how if isinstance(how, str) else 'shared memory is full'}" if how else "")

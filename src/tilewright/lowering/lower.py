"""The lowering passes, in order."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.ir.core import Value
from tilewright.ir.program import Program
from tilewright.ir.rewrite import prune
from tilewright.ir.threads import WARP, WARPGROUP, ThreadProgram
from tilewright.ir.verify import verify
from tilewright.lowering import grid
from tilewright.lowering.assignment import assign_layouts
from tilewright.lowering.emitter import Emitter
from tilewright.lowering.fusion import fuse
from tilewright.lowering.layouts import Layout
from tilewright.lowering.plan import Plan
from tilewright.lowering.rings import Buffers
from tilewright.lowering.roles import Copier
from tilewright.lowering.target import Setting
from tilewright.lowering.threads import lower_threads
from tilewright.lowering.worker import Worker

_DEFAULT_STAGES, _MAX_STAGES = 5, 8
# For this many computing threads, the registers that each copying and each computing thread keeps.
_REGISTER_SPLIT = {256: (40, 232), 512: (32, 112)}


def lower(program: Program, setting: Setting) -> ThreadProgram:
    fused, limit = fuse(program), setting.target.shared_bytes
    lowered = lower_threads(fused, setting) if program.threads else _fitted(Plan(fused, setting))
    if lowered.shared_bytes > limit and lowered.maps:
        # Without rings, all the products share one area.
        lowered = _fitted(Plan(fused, setting, no_streams="its ring would not fit in shared memory"))
    if lowered.shared_bytes > limit:
        sizes = f"{lowered.shared_bytes // 1024} KiB of shared memory, and {setting.target.name} has {limit // 1024}"
        raise CompileError(
            f"this kernel needs {sizes} KiB",
            f"Use smaller {'arrays' if program.threads else 'tiles'}.",
            program.location,
        )
    prune(lowered.program.body)
    verify(lowered.program, "thread")
    return lowered


def _fitted(plan: Plan) -> ThreadProgram:
    """The kernel with as many stages as fit, or else with one."""
    layouts, limit = assign_layouts(plan), plan.setting.target.shared_bytes
    stages = min(plan.setting.hints.stages or _DEFAULT_STAGES, _MAX_STAGES)
    scratch = 0  # known only once the code has been made, so a tight fit takes a second round
    while True:
        while stages > 1 and Buffers(plan, stages).nbytes + scratch > limit:
            stages -= 1
        buffers = Buffers(plan, stages)
        lowered = _build(plan, layouts, buffers)
        scratch = lowered.shared_bytes - buffers.nbytes
        if lowered.shared_bytes <= limit or stages == 1:
            lowered.notes = _describe(plan, layouts, buffers)
            return lowered


def _build(plan: Plan, layouts: dict[Value, Layout], buffers: Buffers) -> ThreadProgram:
    emit = Emitter(plan.threads, plan.pieces_per_block, buffers.nbytes)
    split = _REGISTER_SPLIT.get(plan.threads) if plan.streams.rings else None
    threads, tour = plan.threads * plan.pieces_per_block, grid.Tour.of(plan)
    turn = grid.take_turn(emit, tour, emit.scratch(4), emit.barrier) if plan.program.ordered else None

    def compute() -> None:
        if split:
            emit.emit("set_registers", count=split[1], grow=True)
        grid.for_each_piece(emit, tour, Worker(emit, plan, buffers, layouts).run, turn)

    def copy() -> None:
        if split:
            emit.emit("set_registers", count=split[0], grow=False)
        first = emit.eq(emit.hardware_thread, plan.threads)
        emit.branch(first, lambda: grid.for_each_piece(emit, tour, Copier(emit, plan, buffers).run))

    if plan.streams.rings:
        threads += WARPGROUP if split else WARP  # registers change hands only between whole warpgroups
        emit.branch(emit.eq(emit.hardware_thread, 0), lambda: buffers.initialise(emit))
        emit.barrier(threads)
        emit.branch(emit.le(plan.threads // WARP, emit.warp), copy, compute)
    else:
        compute()
    program = replace(plan.program, body=emit.region)
    return ThreadProgram(program, threads, emit.finish(), plan.pieces_per_block, tour.resident, buffers.maps)


def _describe(plan: Plan, layouts: dict[Value, Layout], buffers: Buffers) -> list[str]:
    notes, plan.notes = plan.notes, []
    for op in plan.ops:
        tile = op.args[1] if op.kind == "store" else op.result if op.kind in ("load", "gather", "dot") else None
        if tile is not None and tile in layouts:
            what = "product" if op.kind == "dot" else f"{op.kind} of `{op.args[0].op.attrs['root'].name}`"
            text = f"{what}, {'x'.join(map(str, tile.shape))} {tile.dtype}: layout {layouts[tile].describe(tile.shape)}"
            if op.kind in ("load", "store"):
                access = plan.accesses.of(op)
                width = tile.dtype.size << len(access.vector_bits(access.nearest_layout(layouts[tile])))
                text += f"; {width}-byte accesses"
            plan.note(op, text)
    for ring, stages in buffers.stages.items():
        names = " and ".join(f"`{load.args[0].op.attrs['root'].name}`" for load in ring.loads)
        plan.note(ring.loads[0], f"pipeline: {names} by TMA, in {stages} stages of {ring.stage_bytes // 1024} KiB")
    for loop in plan.overlapped if any(stages > 1 for stages in buffers.stages.values()) else ():
        plan.note(loop, "pipeline: products stay in flight from one trip into the next")
    if band := grid.band_axes(plan):
        plan.notes.append(f"blocks stay resident, and walk grid axes {band[0]} and {band[1]} in bands")
    return notes + plan.notes

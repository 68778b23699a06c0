"""The back end's passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.backends.cuda import describe
from tilewright.backends.cuda.conversions.small_integers import convert_small_integers
from tilewright.backends.cuda.emit.kernel import emit_tile_kernel
from tilewright.backends.cuda.emit.threads import emit_thread_kernel
from tilewright.backends.cuda.layout.assign import assign_layouts
from tilewright.backends.cuda.layout.byte_operands import pack_as_fragments
from tilewright.backends.cuda.layout.convert import insert_conversions
from tilewright.backends.cuda.layout.deferral import defer_reductions
from tilewright.backends.cuda.layout.indices import lay_out_indices
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.allocate import DEFAULT_WITHOUT_PRODUCER, allocate, room_for_rings
from tilewright.backends.cuda.memory.room import require_room, require_room_for_buffers
from tilewright.backends.cuda.memory.tables import fold_table_arguments, with_tables
from tilewright.backends.cuda.occupancy import enough_registers, min_blocks
from tilewright.backends.cuda.remarks import Remarks
from tilewright.backends.cuda.schedule.barriers import insert_barriers
from tilewright.backends.cuda.schedule.choices import choose
from tilewright.backends.cuda.schedule.early_loads import start_loads_early
from tilewright.backends.cuda.schedule.early_products import start_products_early
from tilewright.backends.cuda.schedule.early_start import choose_early_reads
from tilewright.backends.cuda.schedule.multistage import insert_multistage
from tilewright.backends.cuda.schedule.partial_sums import separate_partial_sums
from tilewright.backends.cuda.schedule.ping_pong import insert_ping_pong
from tilewright.backends.cuda.schedule.pipeline import insert_pipeline
from tilewright.backends.cuda.schedule.prefetch import NoRoom
from tilewright.backends.cuda.schedule.promotion import schedule_promotions
from tilewright.backends.cuda.schedule.roles import assign_roles
from tilewright.backends.cuda.schedule.rotation import rotate_loops
from tilewright.backends.cuda.schedule.split import apply_split
from tilewright.backends.cuda.schedule.stores import store_by_tma
from tilewright.backends.cuda.schedule.three_warpgroups import needs_every_warpgroup
from tilewright.backends.cuda.schedule.tile_scheduler import choose_tile_scheduler
from tilewright.backends.cuda.schedule.waits import insert_waits
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Level
from tilewright.ir.ops.threads import Barrier
from tilewright.ir.program import Program
from tilewright.ir.resources import Buffer
from tilewright.ir.rewrite import prune, simplify
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARP, ThreadProgram
from tilewright.ir.verify import verify
from tilewright.transforms.accumulators import reshape_accumulators
from tilewright.transforms.checks.cheapen import cheapen_checks
from tilewright.transforms.counters import count_while_loops
from tilewright.transforms.fast_tanh import approximate_tanh
from tilewright.transforms.fusion import fuse
from tilewright.transforms.guards import exits_to_guards
from tilewright.transforms.hoisting import hoist_divisions
from tilewright.transforms.inductions import expand_inductions
from tilewright.transforms.interleaving import interleave_trips
from tilewright.transforms.padding import pad_tiles
from tilewright.transforms.reductions import merge_reductions
from tilewright.transforms.skips import skips_to_masks
from tilewright.transforms.unrolling import unroll_short_loops
from tilewright.transforms.vector_products import expand_vector_products

Observer = Callable[[str, Program | ScheduledProgram], None]  # sees the IR after each pass, by the pass's name
_REORDERINGS = {"partial_sums": separate_partial_sums, "rotation": rotate_loops, "early_products": start_products_early}


def lower(program: Program, setting: Setting, observe: Observer = lambda name, ir: None) -> ThreadProgram:
    setting = with_tables(setting, program)
    program = approximate_tanh(program)
    program = expand_vector_products(program)
    observe("vector_products", program)
    program = apply_split(program, setting)
    observe("split", program)
    program = count_while_loops(program)
    program = unroll_short_loops(program)
    program = skips_to_masks(program)
    program = exits_to_guards(program)
    program = fuse(program)
    program = reshape_accumulators(program)
    observe("fusion", program)
    program = expand_inductions(program)
    observe("inductions", program)
    program = hoist_divisions(program)
    observe("hoisting", program)
    if setting.blocks_per_sm:
        program = interleave_trips(program, room_for_rings(setting) // DEFAULT_WITHOUT_PRODUCER)
    observe("interleaving", program)
    unpadded, program = program, pad_tiles(program)
    program = merge_reductions(program)
    observe("padding", program)
    if program.threads:
        cheapened = cheapen_checks(program)
        observe("checks", cheapened.program)
        lowered, remarks = emit_thread_kernel(cheapened.program, setting), Remarks()
        describe.describe_thread_kernel(program, cheapened, setting, remarks)
    else:
        kernel, remarks = _schedule(program, setting, observe, NoRoom())
        require_room_for_buffers(kernel, setting.target)
        lowered = emit_tile_kernel(kernel, setting)
        describe.describe_depths(unpadded, program, remarks)
        describe.describe_schedule(kernel, setting, remarks)
        lowered.enough_registers = enough_registers(kernel, program)
        lowered.largest_tile = describe.largest_tile(kernel)
    require_room(program, lowered.shared_bytes, setting.target)
    lowered.notes, lowered.limits = [*lowered.notes, *remarks.notes], remarks.limits
    fold_table_arguments(lowered.program, program.tables)
    convert_small_integers(lowered)
    prune(lowered.program.body)
    lowered.min_blocks = min_blocks(lowered, setting.target)
    verify(lowered.program, Level.THREAD)
    observe("emit", lowered.program)
    return lowered


def _schedule(
    program: Program, setting: Setting, observe: Observer, no_room: NoRoom
) -> tuple[ScheduledProgram, Remarks]:
    remarks = Remarks()
    choices = choose(program, setting, no_room)
    ordered = program
    for name, reorder in _REORDERINGS.items():
        if (changed := reorder(ordered, choices, remarks)) is not ordered:
            ordered, choices = changed, choose(changed, setting, no_room)
        observe(name, ordered)
    describe.describe_choices(ordered, setting, choices, remarks)

    scheduler, multicast = choose_tile_scheduler(ordered, setting, choices, remarks)
    scheduler = replace(scheduler, spread=choices.spread)
    pipelined = insert_pipeline(ordered, choices, multicast)
    if pipelined is program and (choices.threads < WARP or choices.spread > 1):
        pipelined = simplify(program)  # later passes change it in place, and it may be needed again
    observe("pipeline", pipelined)
    block_number = Buffer(VECTOR_BYTES) if program.ordered else None
    kernel = ScheduledProgram(
        assign_roles(pipelined, choices.prefetch.has_producer, choices.reporting),
        choices.threads,
        scheduler,
        choices.prefetch.rings,
        block_number,
        choices.prefetch.has_producer,
        choices.copying_threads,
        choices.register_split,
        idle_threads=choices.idle_threads,
        has_async_proxy=setting.target.tma,
    )
    observe("roles", kernel)

    lay_out_indices(kernel, choices.reporting.moved)
    accesses = Accesses(setting, kernel.program.body)
    layouts = assign_layouts(kernel, accesses)
    pack_as_fragments(kernel.program.body, layouts)
    defer_reductions(kernel.program.body, layouts, remarks)
    store_by_tma(kernel, setting, layouts, accesses, remarks)
    observe("stores", kernel)
    insert_conversions(kernel, layouts, accesses)
    schedule_promotions(kernel)
    start_loads_early(kernel, remarks)
    observe("layout", kernel)
    kernel.allocation = allocate(kernel, setting)
    if _starves_producer(kernel, setting, choices.prefetch.needs_producer):
        kernel, remarks = _schedule(program, setting, observe, no_room._replace(producer=True))
        remarks.note(None, "no producer warps: shared memory has no room for two stages of each of their rings")
        return kernel, remarks
    if kernel.allocation.nbytes > setting.target.shared_bytes and kernel.rings:
        # Not even one stage of each ring fits. Threads must load the largest tile, which changes the other choices.
        largest = max(choices.prefetch.batch_of, key=lambda load: load.result.nbytes)
        return _schedule(program, setting, observe, no_room._replace(tensors=(*no_room.tensors, largest.root.name)))
    if kernel.allocation.nbytes > setting.target.shared_bytes and choices.spread > 1 and not no_room.cluster_buffers:
        return _schedule(program, setting, observe, no_room._replace(cluster_buffers=True))
    observe("allocate", kernel)

    insert_multistage(kernel, choices.reporting.moved, setting)
    observe("multistage", kernel)
    insert_waits(kernel, remarks)
    observe("waits", kernel)
    insert_barriers(kernel)
    observe("barriers", kernel)
    insert_ping_pong(kernel, remarks)
    observe("ping_pong", kernel)
    if kernel.idle_threads and needs_every_warpgroup(kernel):
        return _schedule(program, setting, observe, no_room._replace(three_warpgroups=True))
    if kernel.threads < WARP and (kernel.scratch or kernel.program.body.find(Barrier)):
        return _schedule(program, setting, observe, no_room._replace(part_of_a_warp=True))
    choose_early_reads(kernel, setting.target)
    observe("early_start", kernel)
    verify(kernel.program, Level.SCHEDULED)
    return kernel, remarks


def _starves_producer(kernel: ScheduledProgram, setting: Setting, is_needed: bool) -> bool:
    """Whether the computing warps would do better to fill the rings themselves, which `wgmma`'s cannot."""
    if not kernel.has_producer or setting.target.wgmma or setting.hints.stages == 1:
        return False
    is_shallow = any(ring.deep and kernel.allocation.stages[ring] == 1 for ring in kernel.rings)
    return (is_shallow and not is_needed) or kernel.allocation.nbytes > setting.target.shared_bytes

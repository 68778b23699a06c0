"""Says, for `explain`, what became of each access and product, and what is likely to limit the kernel's speed.

These are judgements from the code's shape. Nothing is measured.
"""

from __future__ import annotations

import math

from tilewright import wording
from tilewright.backends.cuda.layout.assign import recomputed_tiles
from tilewright.backends.cuda.layout.exchange import flipped_bit
from tilewright.backends.cuda.memory import atomics
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.coalescing import uncoalesced
from tilewright.backends.cuda.remarks import Cost, Refusal, Remarks, counted, dimensions, is_hidden, listed
from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.backends.cuda.schedule.early_start import why_not_early
from tilewright.backends.cuda.schedule.prefetch import loads_behind
from tilewright.backends.cuda.schedule.streaming import could_stream
from tilewright.backends.cuda.schedule.transport import TileRead, Transport, fills_swizzle
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES, Target
from tilewright.backends.cuda.unpadded import describe_layout, extents, operand_shape, real_shape
from tilewright.errors import Location
from tilewright.ir.core import Effect, Op, Region, Shape, Value
from tilewright.ir.ops.control import For, Loop
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.memory import Atomic, Gather, Load, MemoryAccess, Read, Store, Write
from tilewright.ir.ops.scheduled import (
    Acquire,
    AsyncCopy,
    AsyncStore,
    ConvertLayout,
    NamesStage,
    Product,
    ThreadCopy,
    WriteShared,
)
from tilewright.ir.ops.tiles import Dot, Reduce, Slice
from tilewright.ir.program import Program
from tilewright.ir.resources import MmaChoice
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.transforms.checks.cheapen import Cheapened
from tilewright.transforms.checks.restartable import obstacle_in

_WIDE_ENOUGH = 8  # bytes in one thread's access, with which a kernel can reach the memory's bandwidth
_FEW_ROWS = 16  # with which a product waits for memory, whatever its engine
_ENOUGH_REUSE = 64  # that of 128x128 tiles, with which L2 can keep the tensor cores busy
_MUCH_PADDING = 1.1  # times the real rows
_MANY_EXCHANGES = 16


def describe_choices(program: Program, setting: Setting, choices: Choices, remarks: Remarks) -> None:
    """What is fetched ahead and what is not, and each product's engine."""
    looped = program.body.looped()
    awaited: dict[Refusal, list[Load | Gather]] = {}
    for load, refusal in choices.prefetch.refusals.items():
        remarks.note(load, f"`{load.root.name}` is not fetched ahead: {refusal.reason}")
        is_matrix = sum(size > 1 for size in load.result.shape) > 1
        if choices.mma and is_matrix and load in looped and not (choices.prefetch.is_lookup(load) or is_hidden(load)):
            awaited.setdefault(refusal, []).append(load)
        elif not choices.mma and could_stream(load, refusal, program):
            remarks.limit(load, Cost.TENTHS, f"each trip waits for `{load.root.name}`: {refusal.reason}")
    for refusal, loads in awaited.items():
        names = listed(f"`{load.root.name}`" for load in loads)
        remarks.limit(loads[0], Cost.MOST, f"each trip waits for {names}, not fetched ahead: {refusal.reason}")
    for dot, mma in sorted(choices.mma.items(), key=lambda pair: pair[0] not in looped):
        slower = choices.slower_engines.get(dot)
        details = [*([slower.reason] if slower else []), *_details(dot, mma)]
        sizes = dimensions(*dot.real_sizes)
        reason = f" ({'; '.join(details)})" if details else ""
        remarks.note(dot, f"{sizes} {dot.left.dtype} product through {mma.engine}{reason}")
        if slower and mma.engine == "fma":
            remarks.limit(dot, Cost.MOST, f"the product does not use tensor cores: {slower.reason}")
        elif slower and setting.target.wgmma and dot.result.shape[-2] > _FEW_ROWS:
            remarks.limit(dot, Cost.HALF, f"the product uses mma.sync, which is slower than wgmma: {slower.reason}")
        elif dot in looped and _reuse(dot, looped) < _ENOUGH_REUSE:
            uses = f"{_reuse(dot, looped):.0f} multiply-adds for each element that it loads"
            remarks.limit(dot, Cost.NONE, f"memory's bandwidth, since tiles this small give the product only {uses}")
        else:
            remarks.limit(dot, Cost.NONE, "the tensor cores' own rate, or memory's if the matrices are thin")
    for read, transport in choices.prefetch.transports.items():
        _describe_transport(read, transport, program, remarks)


def _describe_transport(read: TileRead, transport: Transport, program: Program, remarks: Remarks) -> None:
    parts = f" (parts of {read.root.element})" if read.root.has_word_axis else ""
    tile = _type(read.result, real_shape(read.result, program))
    what = f"{read.kind} of `{read.root.name}`, {tile}{parts}: fetched ahead by"
    if transport.why_not_only_tma is None:
        remarks.note(read, f"{what} TMA")
    elif transport.by_tma:
        remarks.note(read, f"{what} TMA, and at its slice's edge by cp.async")
    elif transport.staging:
        remarks.note(read, f"{what} cp.async, {VECTOR_BYTES} bytes at a time, and shifted as it is read")
    elif transport.why_not_cp_async:
        remarks.note(read, f"{what} threads, through their registers ({transport.why_not_cp_async.reason})")
        if fills_swizzle(transport.access):
            reason = transport.why_not_cp_async.reason
            remarks.limit(read, Cost.TENTHS, f"`{read.root.name}` is copied through registers: {reason}")
    else:
        nbytes = transport.access.width * read.root.dtype.size
        remarks.note(read, f"{what} cp.async, {nbytes} bytes at a time ({transport.why_not_only_tma.reason})")
        if nbytes < VECTOR_BYTES and fills_swizzle(transport.access) and not parts:
            reason = "its rows are not known to be contiguous, and to start at multiples of 16 bytes"
            remarks.limit(read, Cost.TENTHS, f"`{read.root.name}` is copied {nbytes} bytes at a time: {reason}")


def _reuse(dot: Dot, looped: set[Op]) -> float:
    """A product's multiply-adds, over the elements of its operands that each trip loads."""
    loaded = (load for operand in (dot.left, dot.right) for load in loads_behind(operand) if load in looped)
    return dot.result.size * dot.left.shape[-1] / max(sum(load.result.size for load in loaded), 1)


def _details(dot: Dot, mma: MmaChoice) -> list[str]:
    details = ["with K in the order of the packed words"] if mma.k_order else []
    if mma.swapped:
        details.append("as its transpose, which suits the instruction's shapes and registers")
    if mma.promoted:
        details.append("partial sums are added up in float32")
    if mma.parts > 1:
        details.append(f"in {mma.parts} parts, each of which is added to its sum before the next starts")
    if mma.dtype is not dot.left.dtype:
        needs = (
            "its right operand fetched ahead, and both"
            if mma.engine == "wgmma"
            else "sm_89 or sm_120, and operands 32 deep,"
        )
        details.append(f"as float16: float8 needs {needs} contiguous along K")
    return details


def describe_depths(unpadded: Program, padded: Program, remarks: Remarks) -> None:
    """The products whose operands `transforms.padding` masked."""
    looped = padded.body.looped()
    for written, dot in zip(unpadded.body.find(Dot), padded.body.find(Dot), strict=False):
        depth, whole = written.left.shape[-1], dot.real_sizes[-1]
        if depth != whole:
            text = f"K is {depth}, and not {whole}, so both operands pass through registers, to be masked"
            remarks.note(dot, text)
            remarks.limit(dot, Cost.TENTHS if dot in looped else Cost.PERCENTS, text)


def describe_schedule(kernel: ScheduledProgram, setting: Setting, remarks: Remarks) -> None:
    body = kernel.program.body
    accesses, looped = Accesses(setting, body), body.looped()
    for op in body.walk():
        match op:
            case Load() | Store() if op.tile.shape:
                _describe_access(op, kernel, accesses, setting.target, remarks)
            case Gather() | Atomic() if op.result.shape:
                _describe_indexed(op, kernel, accesses, setting, remarks)
            case AsyncStore():
                beside = "the work that follows" if op.adds or op in looped else "the next piece's work"
                remarks.note(op, f"{_access(op, kernel)}; by TMA, beside {beside}")
            case Product():
                _describe_product(op, kernel, remarks)
            case WriteShared() if op in looped:
                operand = f"{wording.a(_type(op.result, operand_shape(op.result, kernel.program)))} operand"
                remarks.limit(op, Cost.TENTHS, f"each trip moves {operand} from registers to shared memory, and waits")
            case ConvertLayout() if op in kernel.scratch:
                remarks.note(op, f"{_a(op.tile, kernel)} tile changes its layout, through shared memory")
                if op in looped and not kernel.scratch[op].per_warp:
                    remarks.limit(op, Cost.TENTHS, f"each trip passes {_a(op.tile, kernel)} tile between the warps")
    _describe_rings(kernel, looped, remarks)
    _describe_arithmetic(kernel, remarks)
    _describe_common(body, setting, remarks)
    if kernel.scheduler.spread > 1:
        remarks.note(None, f"each piece's tiles are spread over a cluster of {kernel.scheduler.spread} blocks")
    if kernel.has_producer:
        remarks.note(None, f"a producer of {counted(kernel.copying_threads, 'thread')} makes the copies")
    _describe_start(kernel.program, setting, remarks, kernel)
    for name, read in {read.root.name: read for read in kernel.early_reads}.items():
        remarks.note(read, f"in a graph that has not written `{name}`, its first tiles are read before the wait")


def _describe_start(
    program: Program, setting: Setting, remarks: Remarks, kernel: ScheduledProgram | None = None
) -> None:
    if refusal := why_not_early(program, setting.target):
        if setting.target.tma:
            remarks.note(None, f"the launch waits for the one before it to end: {refusal.reason}")
        return
    where = "" if kernel and kernel.has_producer else "in a graph, "
    until = "before it touches any other memory" if kernel and kernel.early_reads else "before it touches memory"
    remarks.note(None, f"{where}the launch starts while the one before it ends, and waits {until}")


def describe_thread_kernel(program: Program, cheapened: Cheapened, setting: Setting, remarks: Remarks) -> None:
    accesses, looped = Accesses(setting, program.body), program.body.looped()
    for op in program.body.find(Read):
        if op in looped and op.root.array is None:
            _, widest = accesses.widths_of_run(op, len(op.results))
            how = f"{widest * op.root.dtype.size}-byte accesses; not fetched ahead: a thread reads where its code says"
            remarks.note(op, f"load of `{op.root.name}`, {how}")
    for access in uncoalesced(program, setting):
        text = f"neighbouring threads touch different rows of `{access.root.name}`, so accesses do not coalesce"
        remarks.limit(access, Cost.HALF, text)
    loops = {check: op for op in program.body.walk() if op.is_loop for check in op.regions[0].find(Check)}  # innermost
    for check in program.body.find(Check):
        if check.site in cheapened.before_loop:
            remarks.note(check, "an index is checked once, before its loop")
        elif check in looped and check.site in cheapened.hoped_for:
            remarks.note(check, "an index is checked by one comparison in each trip, at most")
        elif check in looped:
            why = obstacle_in(loops[check])
            remarks.limit(check, Cost.TENTHS, f"an index is checked in full in each trip, since its loop {why}")
    reads = (read for loop in program.body.find(Loop) for read in loop.body.find(Read) if read.root.array is None)
    if waited_for := next(reads, None):
        text = f"memory's latency, since each trip of a `while` waits for `{waited_for.root.name}`"
        remarks.limit(waited_for, Cost.PERCENTS, text)
    _describe_common(program.body, setting, remarks, is_tiled=False)
    _describe_start(program, setting, remarks)


def largest_tile(kernel: ScheduledProgram) -> str:
    """The tile that takes the most registers, which is the first to blame for a spill. Ranges and masks take none."""
    cheap = recomputed_tiles(kernel.program.body)
    placed = [tile for tile in kernel.layouts if tile.op.location and tile not in cheap]
    tile = max(placed, key=lambda tile: kernel.layouts[tile].count * max(tile.dtype.size, 4), default=None)
    return tile.op.location.remark(f"{_a(tile, kernel)} tile") if tile and tile.op.location else ""


def _kind(op: Load | Store | AsyncStore) -> str:
    if isinstance(op, Load):
        return "load"
    return "atomic add" if op.adds else "store"


def _type(tile: Value, sizes: Shape) -> str:
    return f"{dimensions(*sizes) or 'one'} {tile.dtype}"


def _a(tile: Value, kernel: ScheduledProgram) -> str:
    return wording.a(_type(tile, real_shape(tile, kernel.program)))


def _tile(tile: Value, sizes: Shape, kernel: ScheduledProgram) -> str:
    return f"{_type(tile, sizes)}: layout {describe_layout(tile, sizes, kernel)}"


def _access(op: Load | Store | AsyncStore, kernel: ScheduledProgram) -> str:
    return f"{_kind(op)} of `{op.root.name}`, {_tile(op.tile, op.sizes or op.tile.shape, kernel)}"


def _describe_product(op: Product, kernel: ScheduledProgram, remarks: Remarks) -> None:
    sizes, axis = op.real_sizes[:-1], -1 if op.mma.swapped else -2
    remarks.note(op, f"product, {_tile(op.result, sizes, kernel)}")
    computed = math.prod(counts[axis] for counts in extents(op.result, sizes, kernel).values())
    if op.mma.engine == "wgmma" and computed > sizes[axis]:
        text = f"the product computes {computed} {'columns' if op.mma.swapped else 'rows'} for its {sizes[axis]}"
        text += ", since wgmma's warps cannot skip their padding"
        remarks.note(op, text)
        remarks.limit(op, Cost.TENTHS if computed > _MUCH_PADDING * sizes[axis] else Cost.PERCENTS, text)


def _describe_arithmetic(kernel: ScheduledProgram, remarks: Remarks) -> None:
    """Much work on what is in registers already, as in a sort or a top-k."""
    body = kernel.program.body
    for loop in body.find(For):
        reductions = loop.body.find(Reduce)
        if reductions and all(op.effects in (Effect.NONE, Effect.CONTROL, Effect.SYNCHRONIZES) for op in loop.walk()):
            tile = _a(reductions[0].tiles[0], kernel)
            remarks.limit(loop, Cost.TENTHS, f"a loop that loads nothing, as in a top-k, reduces {tile} tile each trip")
    exchanges: dict[Location | None, list[Slice]] = {}
    for op in filter(flipped_bit, body.find(Slice)):
        exchanges.setdefault(op.location, []).append(op)
    for first, *others in exchanges.values():
        if len(others) >= _MANY_EXCHANGES:
            remarks.limit(first, Cost.HALF, f"a whole tile is exchanged {len(others) + 1} times, as in a sort")


def _describe_access(
    op: Load | Store, kernel: ScheduledProgram, accesses: Accesses, target: Target, remarks: Remarks
) -> None:
    access, layout, name = accesses.of(op), kernel.layouts[op.tile], op.root.name
    if op in kernel.staged | kernel.realigned:
        how = f"{VECTOR_BYTES}-byte accesses, shifted in {'shared memory' if op in kernel.staged else 'registers'}"
        remarks.note(op, f"{_access(op, kernel)}; {how}")
        return
    is_masked = isinstance(op, Store) and bool(op.mask.shape)
    nbytes = op.tile.dtype.size << (0 if is_masked else len(access.vector_bits(layout)))
    what = f"{_access(op, kernel)}; {nbytes}-byte accesses"
    if nbytes >= _WIDE_ENOUGH or layout.count * op.tile.dtype.size < 2 * _WIDE_ENOUGH or layout.copies:
        remarks.note(op, what)
        return
    if access.inner is None or op.window.steps[access.inner] != 1:
        cost, reason = Cost.HALF, "none of the tile's axes is contiguous in memory"
    elif is_masked:
        cost, reason = Cost.PERCENTS, "it has a mask"
    elif isinstance(op, Store) and op.adds and access.width == target.widest_add(op.root.dtype):
        cost, reason = Cost.TENTHS, f"{target.name} has no wider one"
    elif access.width * op.tile.dtype.size == nbytes:
        cost, reason = Cost.TENTHS, "its rows are not known to start at multiples of 16 bytes"
    else:
        cost, reason = Cost.PERCENTS, "it keeps the layout of the tiles that it is used with"
    remarks.note(op, f"{what}: {reason}")
    remarks.limit(op, cost, f"the {_kind(op)} of `{name}` moves {counted(nbytes, 'byte')} at a time: {reason}")


def _indexed_kind(op: Gather | Atomic) -> str:
    """A piece of chosen rows is loaded by a gather, and any output is scattered by a store that need not be atomic."""
    if isinstance(op, Gather):
        return "load" if op.root.is_scattered else "gather"
    return f"atomic {op.operation}" if op.root.scope else op.operation


def _describe_indexed(
    op: Gather | Atomic, kernel: ScheduledProgram, accesses: Accesses, setting: Setting, remarks: Remarks
) -> None:
    layout, name = kernel.layouts[op.result], op.root.name
    tile = _tile(op.result, kernel.program.real_shape(op.result), kernel)
    what = f"{_indexed_kind(op)} of `{name}`, {tile}"
    if bits := accesses.of_indexed(op).vector_bits(layout):
        remarks.note(op, f"{what}; {op.result.dtype.size << len(bits)}-byte accesses")
        return
    remarks.note(op, f"{what}; an element at a time")
    if op.root.is_scattered and op.result.size == op.result.shape[0]:
        return  # one element of each chosen row, and no kernel can make those neighbours
    if isinstance(op, Gather) and layout.count > 2:
        is_strided = op.root.is_scattered and setting.memory_of(name).order[0] == 0
        reason = "its rows are not contiguous in memory" if is_strided else accesses.why_not_in_vectors(op)
        remarks.limit(op, Cost.TENTHS, f"`{name}` is gathered an element at a time: {reason}")


def _describe_rings(kernel: ScheduledProgram, looped: set[Op], remarks: Remarks) -> None:
    copies = [op for op in kernel.program.body.walk() if isinstance(op, AsyncCopy | ThreadCopy)]
    acquires = kernel.program.body.find(Acquire)
    for ring in kernel.rings:
        own = [copy for copy in copies if isinstance(copy.stage.op, NamesStage) and copy.stage.op.ring is ring]
        names = listed(f"`{copy.root.name}`" for copy in own)
        stages = kernel.allocation.stages[ring]
        size = f"{counted(stages, 'stage')} of {ring.stage_bytes // 1024} KiB"
        means = listed(sorted(map(_means, own)))
        remarks.note(own[0], f"pipeline: {names} by {means}, in {size}")
        if stages == 1 and ring.deep and not looped.isdisjoint(own):
            remarks.limit(own[0], Cost.HALF, f"each trip waits for {names}, whose ring has only {size}")
        elif stages == 2 and any(2 * op.nbytes <= ring.stage_bytes for op in acquires if op.ring is ring):
            remarks.limit(own[0], Cost.TENTHS, f"loops share only {size}, since a stage must hold the largest tiles")


def _means(copy: AsyncCopy | ThreadCopy) -> str:
    if isinstance(copy, AsyncCopy):
        return "TMA"
    return "registers" if copy.plan.by_registers and not copy.plan.is_shifted else "cp.async"


def _describe_common(body: Region, setting: Setting, remarks: Remarks, *, is_tiled: bool = True) -> None:
    """What limits tile and thread kernels alike."""
    looped = body.looped()
    for op in body.walk():
        if isinstance(op, Atomic) and not atomics.has_instruction(op.operation, op.root.dtype, setting.target):
            remarks.limit(op, Cost.HALF, f"an atomic {op.operation} of {op.root.dtype} is a loop of compare-and-swap")
        elif isinstance(op, Atomic) and op.operation not in ("load", "store"):
            remarks.limit(op, Cost.PERCENTS, f"atomic updates of `{op.root.label}` queue where they hit one element")
        elif isinstance(op, Check) and op in looped and is_tiled:
            remarks.limit(op, Cost.PERCENTS, "an index is checked on the device, in each trip")
    moves = [op for op in body.find(MemoryAccess) if op.root.array is None and op.location and not is_hidden(op)]
    if main := max(moves, key=lambda op: (op in looped, _bytes_moved(op)), default=None):
        remarks.limit(
            main, Cost.NONE, f"memory's bandwidth, for `{main.root.name}`, unless the arithmetic takes longer"
        )


def _bytes_moved(op: MemoryAccess) -> int:
    if isinstance(op, AsyncCopy | ThreadCopy):
        return math.prod(op.shape) * op.root.dtype.size
    if isinstance(op, Write):
        return sum(value.nbytes for value in op.values)
    return op.tile.nbytes if isinstance(op, Store | AsyncStore) else sum(value.nbytes for value in op.results)

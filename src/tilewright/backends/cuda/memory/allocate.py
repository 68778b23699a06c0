"""Places a tile kernel's buffers in shared memory, and gives what is left to its rings.

Buffers that are never live together share their bytes. A producer's ring is live throughout, since the producer runs
ahead into the next piece; loops that follow one another share one ring instead. Any other ring is live in its loop.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tilewright.backends.cuda.setting import Setting
from tilewright.ir.layout import without
from tilewright.ir.ops.control import For
from tilewright.ir.ops.scheduled import Acquire, AsyncStore, Product, Release, ThreadCopy, WriteShared
from tilewright.ir.ops.tiles import Reduce
from tilewright.ir.resources import Buffer, Ring
from tilewright.ir.scheduled import STORE_BOX_BYTES, SWIZZLE_REPEAT, Allocation, ScheduledProgram
from tilewright.ir.threads import WARP

BARRIER_BYTES = 8
_DEFAULT_STAGES, _MAX_STAGES = 5, 8
DEFAULT_WITHOUT_PRODUCER = 3  # such a kernel hides its prologue only behind a second block, so it leaves room for one
_BYTES_IN_FLIGHT = 128  # for each thread, which is about its share of the shared memory of a full SM
_BESIDE_A_RING = 3 * 1024  # bytes, for a block's buffers and what the driver reserves
_QUEUE_STAGES = 2
_MAX_STORE_BOXES = 4
_SMALL_BYTES, _MOST_KEPT = 256, 4


class Live(NamedTuple):
    """The first and the last operation that use a buffer, numbered in program order."""

    first: int
    last: int


class _Depths(NamedTuple):
    """The stages of deep rings and of shallow ones, and each warp's boxes for stores."""

    deep: int
    shallow: int
    boxes: int


def allocate(kernel: ScheduledProgram, setting: Setting) -> Allocation:
    """The allocation with the deepest rings that fit, or else with the shallowest, which is then too large."""
    ranges = _live_ranges(kernel)
    block = pack({buffer: live for buffer, live in ranges.items() if not buffer.per_warp})
    warp = pack({buffer: live for buffer, live in ranges.items() if buffer.per_warp})

    def arranged(depths: _Depths) -> Allocation:
        allocation = _arrange(kernel, depths, block, warp)
        if not kernel.has_producer:
            _overlay_rings(kernel, depths, ranges, allocation)
        return allocation

    limit, boxes = setting.target.shared_bytes, _boxes_in_a_store(kernel)
    default = _DEFAULT_STAGES if kernel.has_producer else _stages_to_fill_memory(kernel, setting)
    stages = min(setting.hints.stages or default, _MAX_STAGES)
    # A stage is worth more than a second box.
    choices = [_Depths(deep, 1, min(boxes, most)) for deep in range(stages, 0, -1) for most in (2, 1)]
    depths = next((choice for choice in choices if arranged(choice).nbytes <= limit), choices[-1])
    if kernel.has_producer and 2 * arranged(depths).nbytes > limit:  # a second block would not fit, so the rest is free
        if arranged(deeper := depths._replace(shallow=2)).nbytes <= limit:
            depths = deeper
        if arranged(deeper := depths._replace(boxes=min(boxes, _MAX_STORE_BOXES))).nbytes <= limit:
            depths = deeper
    return arranged(depths)


def only_streams(kernel: ScheduledProgram) -> bool:
    """Whether it has no product, and no copy that takes registers, so that its rings may be deep."""
    body = kernel.program.body
    return not body.find(Product) and not any(copy.plan.by_registers for copy in body.find(ThreadCopy))


def room_for_rings(setting: Setting) -> int:
    """The bytes that still let all of a launch's few blocks be resident."""
    return setting.target.shared_bytes // (setting.blocks_per_sm or 1) - _BESIDE_A_RING


def _stages_to_fill_memory(kernel: ScheduledProgram, setting: Setting) -> int:
    """With no product, enough that the blocks on each SM keep memory busy, and not so many that they exclude others."""
    body = kernel.program.body
    stage_bytes = [ring.stage_bytes for ring in kernel.rings if ring.deep]
    if not stage_bytes or not only_streams(kernel):
        return DEFAULT_WITHOUT_PRODUCER
    trips = [loop.trips for loop in body.find(For) if any(isinstance(op, Acquire) for op in loop.body.ops)]
    ahead = _BYTES_IN_FLIGHT * kernel.threads // max(stage_bytes)
    if setting.blocks_per_sm:
        ahead = room_for_rings(setting) // max(stage_bytes) - 1
    useful = max((ahead if count is None else count for count in trips), default=0)
    return max(1 + min(ahead, useful), DEFAULT_WITHOUT_PRODUCER)


def pack(ranges: dict[Buffer, Live]) -> dict[Buffer, int]:
    """Give each buffer the lowest offset at which it meets none that is live with it. They come by first use."""
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer, (first, _) in ranges.items():
        live = sorted((other for other in live if ranges[other].last >= first), key=offsets.__getitem__)
        offset = 0
        for other in live:
            if offset + buffer.nbytes <= offsets[other]:
                break
            offset = aligned(offsets[other] + other.nbytes, buffer.alignment)
        offsets[buffer] = offset
        live.append(buffer)
    return offsets


def aligned(nbytes: int, alignment: int) -> int:
    return -(-nbytes // alignment) * alignment


def _live_ranges(kernel: ScheduledProgram) -> dict[Buffer, Live]:
    """An operand's buffer dies with its product, since `schedule.waits` waits for that before the next buffer's use."""
    ops = list(kernel.program.body.walk())
    ranges = {kernel.block_number: Live(0, len(ops))} if kernel.block_number else {}
    # Another block may write to a cluster's buffer at any time. A small one that shares no bytes spares barriers.
    small = [
        x for op, x in kernel.scratch.items() if isinstance(op, Reduce) and x.nbytes <= _SMALL_BYTES and not x.per_warp
    ]
    kept = [
        *(buffer for buffer in kernel.scratch.values() if buffer.in_cluster),
        *([] if kernel.has_producer else small[:_MOST_KEPT]),
    ]
    ranges |= dict.fromkeys(kept, Live(0, len(ops)))
    for at, op in enumerate(ops):
        if (buffer := op.buffer if isinstance(op, WriteShared) else kernel.scratch.get(op)) and buffer not in kept:
            ranges[buffer] = Live(at, at)
        for operand in op.operands:
            if isinstance(operand.op, WriteShared):
                ranges[operand.op.buffer] = ranges[operand.op.buffer]._replace(last=at)
    return ranges


def _boxes_in_a_store(kernel: ScheduledProgram) -> int:
    stores = kernel.program.body.find(AsyncStore)
    choosing = (without(kernel.layouts[store.tile].registers, store.columns, store.rows) for store in stores)
    return max((1 << len(bits) for bits in choosing), default=0)


def _arrange(
    kernel: ScheduledProgram, depths: _Depths, block: dict[Buffer, int], warp: dict[Buffer, int]
) -> Allocation:
    """The most strictly aligned come first: store boxes, rings, the block's buffers, the warps', and barriers."""
    warps = kernel.computing_threads // WARP * kernel.scheduler.pieces_per_block
    result = Allocation(store_boxes=depths.boxes, warp_stride=_extent(warp.items()))
    end = warps * depths.boxes * STORE_BOX_BYTES
    for ring in kernel.rings if kernel.has_producer else ():
        result.starts[ring], result.stages[ring] = end, depths.deep if ring.deep else depths.shallow
        end += result.stages[ring] * ring.stage_bytes
    result.starts.update({buffer: end + offset for buffer, offset in block.items()})
    end += _extent(block.items())
    result.starts.update({buffer: end + offset for buffer, offset in warp.items()})
    end += warps * result.warp_stride
    if queue := kernel.scheduler.queue:
        result.starts[queue], result.stages[queue] = end, _QUEUE_STAGES
        end += _QUEUE_STAGES * queue.stage_bytes
    for ring, stages in result.stages.items():
        result.barriers[ring] = end
        end += 2 * stages * BARRIER_BYTES
    for buffer in block:
        if buffer.is_counted:
            result.counters[buffer] = end
            end += BARRIER_BYTES
    result.nbytes = end
    return result


def _overlay_rings(kernel: ScheduledProgram, depths: _Depths, ranges: dict[Buffer, Live], result: Allocation) -> None:
    """Put each ring above all that is live with it."""
    last_warp = (kernel.threads // WARP - 1) * result.warp_stride
    ends = [(live, result.starts[x] + x.nbytes + last_warp * x.per_warp) for x, live in ranges.items()]
    for ring, own in _ring_ranges(kernel).items():
        below = max((end for live, end in ends if live.first <= own.last and own.first <= live.last), default=0)
        result.starts[ring], result.stages[ring] = aligned(below, SWIZZLE_REPEAT), depths.deep if ring.deep else 1
        end = result.starts[ring] + result.stages[ring] * ring.stage_bytes
        ends.append((own, end))
        result.nbytes = max(result.nbytes, end)


def _ring_ranges(kernel: ScheduledProgram) -> dict[Ring, Live]:
    """A ring that a loop streams through is live in all of the loop, and any other from its copy to its release."""
    order = {op: at for at, op in enumerate(kernel.program.body.walk())}
    ranges: dict[Ring, Live] = {}
    for op, at in order.items():
        if isinstance(op, For):
            streamed = (inner.ring for inner in op.body.ops if isinstance(inner, Acquire) and inner.ring.deep)
            ranges |= dict.fromkeys(streamed, Live(at, order[op.body.ops[-1]]))
        elif isinstance(op, Acquire | Release) and not op.ring.deep:
            ranges[op.ring] = Live(ranges.get(op.ring, Live(at, at)).first, at)
    return ranges


def _extent(offsets: Iterable[tuple[Buffer, int]]) -> int:
    return max((aligned(offset + buffer.nbytes, Buffer.alignment) for buffer, offset in offsets), default=0)

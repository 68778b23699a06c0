"""Chooses a kernel's launch bounds: how many blocks ptxas must leave registers for on each multiprocessor."""

from __future__ import annotations

import math

from tilewright.backends.cuda.schedule.spreading import held_tiles
from tilewright.backends.cuda.target import REGISTER_FILE_BYTES, Target
from tilewright.ir.layout import is_padding, span
from tilewright.ir.ops.engines import MbarrierInit, Mma, Wgmma
from tilewright.ir.ops.scheduled import Product
from tilewright.ir.ops.tiles import Reduce
from tilewright.ir.program import Program
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import BLOCK, ThreadProgram

_GRANULE = 8  # registers are given to threads in multiples of this
_ENOUGH_BLOCKS = 4
_MOST_EXCESS = 1.2
_MOST_BLOCKS = 16  # that any multiprocessor takes
_SPARE_REGISTERS = 16
_THREADS_WITH_ALL_REGISTERS = 256


def min_blocks(lowered: ThreadProgram, target: Target) -> int:
    """One, or 0 to leave it to ptxas.

    A kernel with a producer must say so, or ptxas ignores `setmaxnreg`. So must one whose shared memory leaves every
    thread all its registers, or ptxas may spill to fit more blocks than can ever run.
    """
    most_threads = target.shared_bytes // max(lowered.shared_bytes, 1) * lowered.threads
    return int(
        most_threads <= _THREADS_WITH_ALL_REGISTERS
        or (bool(lowered.program.body.find(MbarrierInit)) and lowered.blocks_per_piece == 1)
    )


def enough_registers(kernel: ScheduledProgram, unscheduled: Program) -> int:
    """For a kernel whose threads hold long runs of rows across a reduction: those, and a few more. Otherwise 0."""
    program = kernel.program
    if not (program.unpadded or kernel.staged or kernel.scheduler.spread > 1) or program.body.find(Product):
        return 0
    tile = max(kernel.layouts, key=program.real_size, default=None)
    if tile is None or not program.body.find(Reduce):
        return 0
    sizes = program.real_shape(tile)
    count = sum(not is_padding(index, tile.shape, sizes) for index in span(kernel.layouts[tile].registers))
    return count * held_tiles(unscheduled, math.prod(sizes)) + _SPARE_REGISTERS


def blocks_within_reach(lowered: ThreadProgram, registers: int, target: Target) -> list[int]:
    """More than now fit, the most first: one more if that takes just a few registers fewer, or what should be enough.

    Only for a tile kernel with no producer and no tensor cores, where only other blocks hide latency.
    """
    program = lowered.program
    if program.threads or lowered.min_blocks or any(isinstance(op, Mma | Wgmma) for op in program.body.walk()):
        return []
    granules = REGISTER_FILE_BYTES // 4 // lowered.threads // _GRANULE  # for each thread of a block that is alone
    room = min(target.shared_bytes // max(lowered.shared_bytes, 1), BLOCK // lowered.threads, _MOST_BLOCKS)
    more = granules // max(math.ceil(registers / _GRANULE), 1) + 1
    if lowered.enough_registers:
        most = min(granules // math.ceil(lowered.enough_registers / _GRANULE), room)
        return [blocks for blocks in dict.fromkeys([most, most * 3 // 4, most // 2]) if blocks >= more]
    is_near = registers <= _MOST_EXCESS * (granules // more * _GRANULE)
    return [more] if more <= min(_ENOUGH_BLOCKS, room) and is_near else []

"""Chooses a kernel's launch bounds: how many blocks ptxas must leave registers for on each multiprocessor."""

from __future__ import annotations

import math

from tilewright.backends.cuda.target import REGISTER_FILE_BYTES, Target
from tilewright.ir.ops.copies import CpAsync
from tilewright.ir.ops.engines import MbarrierInit, Mma, Wgmma
from tilewright.ir.threads import BLOCK, ThreadProgram

_GRANULE = 8  # registers are given to threads in multiples of this
_ENOUGH_BLOCKS = 4
_MOST_EXCESS = 1.2
_THREADS_WITH_ALL_REGISTERS = 256


def min_blocks(lowered: ThreadProgram, target: Target) -> int:
    """One, or 0 to leave it to ptxas.

    A kernel with a producer must say so, or ptxas ignores `setmaxnreg`. So must one whose shared memory leaves every
    thread all its registers, or ptxas may spill to fit more blocks than can ever run.
    """
    most_threads = target.shared_bytes // max(lowered.shared_bytes, 1) * lowered.threads
    return int(most_threads <= _THREADS_WITH_ALL_REGISTERS or bool(lowered.program.body.find(MbarrierInit)))


def blocks_within_reach(lowered: ThreadProgram, registers: int, target: Target) -> int | None:
    """One more than now fit, if that takes just a few registers fewer, which ptxas only sometimes sees.

    Only for a tile kernel with no pipeline and no tensor cores, where only other blocks hide latency.
    """
    program = lowered.program
    if program.threads or any(isinstance(op, CpAsync | MbarrierInit | Mma | Wgmma) for op in program.body.walk()):
        return None
    granules = REGISTER_FILE_BYTES // 4 // lowered.threads // _GRANULE  # for each thread of a block that is alone
    blocks = granules // max(math.ceil(registers / _GRANULE), 1) + 1
    fits = blocks * lowered.shared_bytes <= target.shared_bytes and blocks * lowered.threads <= BLOCK
    is_near = registers <= _MOST_EXCESS * (granules // blocks * _GRANULE)
    return blocks if blocks <= _ENOUGH_BLOCKS and fits and is_near else None

"""Finds when a few registers fewer would fit one more block on a multiprocessor, which ptxas only sometimes sees."""

from __future__ import annotations

import math

from tilewright.backends.cuda.target import REGISTER_FILE_BYTES, Target
from tilewright.ir.ops.copies import CpAsync
from tilewright.ir.ops.engines import MbarrierInit, Mma, Wgmma
from tilewright.ir.threads import BLOCK, ThreadProgram

_GRANULE = 8  # registers are given to threads in multiples of this
_ENOUGH_BLOCKS = 4
_MOST_EXCESS = 1.2


def blocks_within_reach(lowered: ThreadProgram, registers: int, target: Target) -> int | None:
    """Only for a tile kernel with no pipeline and no tensor cores, where only other blocks hide latency."""
    program = lowered.program
    if program.threads or any(isinstance(op, CpAsync | MbarrierInit | Mma | Wgmma) for op in program.body.walk()):
        return None
    granules = REGISTER_FILE_BYTES // 4 // lowered.threads // _GRANULE  # for each thread of a block that is alone
    blocks = granules // max(math.ceil(registers / _GRANULE), 1) + 1
    fits = blocks * lowered.shared_bytes <= target.shared_bytes and blocks * lowered.threads <= BLOCK
    is_near = registers <= _MOST_EXCESS * (granules // blocks * _GRANULE)
    return blocks if blocks <= _ENOUGH_BLOCKS and fits and is_near else None

"""Runs a kernel as it was written, for a chunk of blocks at a time. This is the "cpu" device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.abi import Failure
from tilewright.ir.core import Value
from tilewright.ir.ops.memory import Allocate, MemoryAccess
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.simulator.reference.core import CheckFailedError, Launch
from tilewright.simulator.reference.memory import Memory
from tilewright.simulator.reference.tiles import Tiles

_CHUNK_BYTES = 16 * 2**20
_MAX_CHUNK_LANES = 2**16
_MAX_WAITING_BLOCKS = 64  # each link of a chain of waits costs a pass over all of them


class Blocks(Memory, Tiles):
    """Runs every operation of tile IR but `agree`, which the proof of uniformity has removed."""


def run_blocks(
    program: Program,
    tensors: dict[str, np.ndarray],
    argument: Callable[[Argument], Any],
    grid: Sequence[int],
    make_blocks: Callable[[Launch, range], Blocks] = Blocks,
) -> Failure | None:
    """Run every block on `tensors`, NumPy arrays of raw unsigned bits. The first failed check ends the run."""
    launch = Launch(program, tensors, argument, grid)
    total = math.prod(grid)
    chunk = _blocks_per_chunk(launch)
    values: dict[Value, np.ndarray] = {}
    for start in range(0, total, chunk):
        blocks = make_blocks(launch, range(start, min(start + chunk, total)))
        if not launch.graph.has_spin_loops:
            blocks.values = values  # freeing them all between chunks would make the system take the pages back
        try:
            with np.errstate(all="ignore"):
                for _ in blocks.run():
                    pass  # a chunk waits only for its own lanes
        except CheckFailedError as error:
            return error.failure
        finally:
            if blocks.printed:
                print("".join(text for _, text in sorted(blocks.printed, key=lambda line: line[0])), end="")
    return None


def _blocks_per_chunk(launch: Launch) -> int:
    ops = list(launch.program.body.walk())
    lanes = launch.block_lanes
    block_bytes = lanes * sum(value.nbytes for op in ops for value in op.results)
    for root in {op.root for op in ops if isinstance(op, MemoryAccess | Allocate)}:
        if root.array:
            copies = lanes if root.space == "local" else 1
            block_bytes += copies * math.prod(root.array.sizes) * root.dtype.size
    most = _MAX_WAITING_BLOCKS if launch.graph.has_spin_loops else _MAX_CHUNK_LANES // lanes
    return min(max(_CHUNK_BYTES // max(block_bytes, 1), 1), most)

"""Runs a kernel as it was written, for a chunk of blocks at a time. This is the "cpu" device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.abi import Failure
from tilewright.ir.core import Value
from tilewright.ir.roots import Argument
from tilewright.simulator.reference.core import CheckFailedError, Launch, Outline
from tilewright.simulator.reference.memory import Memory
from tilewright.simulator.reference.tiles import Tiles

_CHUNK_BYTES = 16 * 2**20
_MAX_CHUNK_LANES = 2**16
_MAX_WAITING_BLOCKS = 64  # each link of a chain of waits costs a pass over all of them


class Blocks(Memory, Tiles):
    """Runs every operation of tile IR but `agree`, which the proof of uniformity has removed."""


def run_blocks(
    outline: Outline,
    tensors: dict[str, np.ndarray],
    argument: Callable[[Argument], Any],
    grid: Sequence[int],
    make_blocks: Callable[[Launch, range], Blocks] = Blocks,
) -> Failure | None:
    """Run every block on `tensors`, NumPy arrays of raw unsigned bits. The first failed check ends the run."""
    launch = Launch(outline, tensors, argument, grid)
    total = math.prod(grid)
    chunk = _blocks_per_chunk(outline)
    values: dict[Value, np.ndarray] = {}
    for start in range(0, total, chunk):
        blocks = make_blocks(launch, range(start, min(start + chunk, total)))
        if not outline.graph.has_spin_loops:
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


def _blocks_per_chunk(outline: Outline) -> int:
    most = _MAX_WAITING_BLOCKS if outline.graph.has_spin_loops else _MAX_CHUNK_LANES // outline.block_lanes
    return min(max(_CHUNK_BYTES // max(outline.block_bytes, 1), 1), most)

"""A lowered kernel, which describes one thread, and the hardware descriptions that its operations carry."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.abi import TensorMap as TensorMap
from tilewright.ir.program import Program

WARP, WARPGROUP = 32, 128
BLOCK = 1024  # the most threads in a block; as the size of a group it means the whole block


@dataclass
class ThreadProgram:
    program: Program
    threads: int
    shared_bytes: int
    pieces_per_block: int = 1
    resident: bool = False  # blocks loop over pieces, so any number of blocks will do
    maps: list[TensorMap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the passes decided, for `explain`
    limits: list[str] = field(default_factory=list)  # what most limits its speed, worst first, for `explain`
    largest_tile: str = ""  # what `explain` blames for spills, as a `Location.remark`
    cluster: int = 1  # blocks that run together, and reach each other's shared memory
    blocks_per_piece: int = 1  # of a cluster, over which its tiles are spread
    starts_early: bool = False  # it waits for the stream's earlier work itself, so it may be launched before that ends
    early_inputs: tuple[str, ...] = ()  # which it reads before that wait, if the launch allows
    has_producer: bool = False
    min_blocks: int = 0  # that ptxas must leave registers for on each multiprocessor
    enough_registers: int = 0  # an estimate, for a kernel in which ptxas takes far more to start loads early
    converts_float8: bool = False  # the target has instructions for that, which came with its float8 products
    slot_bytes: int = 0  # what each part of a split loop takes of the workspace

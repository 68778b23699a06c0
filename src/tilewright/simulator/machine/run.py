"""Runs a lowered kernel as a GPU would, one generator for each warp, and stops at a race or a deadlock.

It is slow, and meant for tests on small shapes.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.errors import MachineError
from tilewright.simulator.machine.barriers import Barriers
from tilewright.simulator.machine.copies import Copies
from tilewright.simulator.machine.hardware import Block, Launch
from tilewright.simulator.machine.mma import TensorCores
from tilewright.simulator.machine.tma import Tma

_FINISHED = object()


class Warp(Barriers, Copies, TensorCores, Tma):
    """A warp with all its instructions."""

    def run(self) -> Iterator[None]:
        yield from super().run()
        self.block.running_warps -= 1
        if self.is_early and self.number == 0:
            raise MachineError("a block ended before the launch before it, so the next launch could overtake that one")
        if self.pending_stores:
            raise MachineError("a warp ended while the copy engine was still reading its shared memory")
        if self.unlanded:
            raise MachineError("a warp ended before its copies had landed")


def run_launch(launch: Launch) -> None:
    graph = ControlFlowGraph(launch.lowered.program.body)
    with np.errstate(all="ignore"):
        for first_block in range(0, launch.blocks, launch.lowered.cluster):
            _run_cluster(launch, graph, first_block)
        for land in launch.additions:
            land()
    if launch.counter:
        raise MachineError("the launch did not leave its counter at zero")
    launch.workspace.require_reset()


def _run_cluster(launch: Launch, graph: ControlFlowGraph, first_block: int) -> None:
    cluster: list[Block] = []
    for rank in range(launch.lowered.cluster):
        cluster.append(Block(launch, first_block + rank, cluster))
    running = [Warp(block, graph, number).run() for block in cluster for number in range(block.warps)]
    while running:
        progress = launch.progress
        waiting = [warp for warp in running if next(warp, _FINISHED) is not _FINISHED]
        if len(waiting) == len(running) and launch.progress == progress:
            raise MachineError("deadlock: every warp waits")
        running = waiting
    if any(block.shared_shadow.in_flight.any() for block in cluster):
        raise MachineError("a block ended while a copy to its shared memory was in flight")

"""What the warps of a simulated launch have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.abi import Failure
from tilewright.ir.roots import Argument
from tilewright.ir.threads import WARP, ThreadProgram
from tilewright.simulator.machine.races import MachineError, Shadow, SharedShadow


@dataclass
class Launch:
    """One launch, and what it reported. `tensors` are NumPy arrays of raw unsigned bits."""

    lowered: ThreadProgram
    tensors: dict[str, Any]
    argument: Callable[[Argument], Any]
    blocks: int
    failure: Failure | None = None
    records: list[tuple[int, ...]] = field(default_factory=list)
    turns: int = 0
    events: int = 0  # if it stands still while every warp waits, that is a deadlock


@dataclass
class Barrier:
    """A phase ends when `count` have arrived and no bytes are outstanding; waiters then learn what they all did."""

    count: int
    arrived: int = 0
    outstanding: int = 0
    phase: int = 0
    gathered: Any = 0
    published: Any = 0
    votes: list[bool] = field(default_factory=lambda: [False])
    is_fenced: bool = False  # whether the copy engine can see that it was initialised
    copies: list[Callable[[], None]] = field(default_factory=list)  # each lands one copy that will complete on it

    def update(self, seen: Any, arrivals: int, nbytes: int = 0) -> None:
        self.gathered = np.maximum(self.gathered, seen)
        self.arrived, self.outstanding = self.arrived + arrivals, self.outstanding + nbytes
        if self.arrived > self.count:
            raise MachineError("a barrier got more arrivals than it expects")
        if self.arrived == self.count and not self.outstanding:
            self.arrived, self.phase, self.published = 0, self.phase + 1, self.gathered
            self.votes.append(False)


class Block:
    """`cluster` has the blocks that run together, this one too. Their warps all have a place in each clock."""

    def __init__(self, launch: Launch, number: int, cluster: list[Block]) -> None:
        self.launch, self.number, self.cluster, self.rank = launch, number, cluster, number % launch.lowered.cluster
        self.warps = -(-launch.lowered.threads // WARP)
        self.clock_size = self.warps * launch.lowered.cluster
        self.shared = np.full(launch.lowered.shared_bytes, 0xFF, np.uint8)
        self.shared_shadow = SharedShadow(len(self.shared), self.clock_size)
        self.shadows: dict[str, Shadow] = {}  # of the outputs
        self.barriers: dict[Any, Barrier] = {}

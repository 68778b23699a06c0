"""The state that simulated warps share: their launch, their block, and its barriers."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.abi import WORKSPACE, Dealing, Failure
from tilewright.ir.roots import Argument
from tilewright.ir.tables import bits_of
from tilewright.ir.threads import WARP, ThreadProgram
from tilewright.simulator.errors import MachineError
from tilewright.simulator.machine.races import GlobalShadow, SharedShadow
from tilewright.simulator.machine.workspace import Workspace

EARLY_BLOCKS = 1  # that read their early inputs before they wait, so that a launch takes both paths


@dataclass
class Launch:
    """One launch, and what it reported. `tensors` are NumPy arrays of raw unsigned bits."""

    lowered: ThreadProgram
    tensors: dict[str, np.ndarray]
    given: Callable[[Argument], Any]
    dealing: Dealing
    failure: Failure | None = None
    records: list[tuple[int, ...]] = field(default_factory=list)
    additions: list[Callable[[], object]] = field(default_factory=list)  # each lands one that TMA has read
    counter: int = 0  # what `draw_number` increments

    progress: int = 0  # if it stands still while every warp waits, that is a deadlock

    def __post_init__(self) -> None:
        self.blocks = self.dealing.blocks
        self.workspace = Workspace(self.dealing.workspace_bytes)
        tables = {name: bits_of(table) for name, table in self.lowered.program.tables.items()}
        self.tensors = self.tensors | tables | {WORKSPACE: self.workspace.words}

    def argument(self, which: Argument) -> Any:
        if which.kind == "prefetch":
            return 0
        if which.kind == "early":
            return EARLY_BLOCKS
        return getattr(self.dealing, which.name) if which.kind == "split" else self.given(which)


@dataclass
class BarrierState:
    """A named barrier or an mbarrier. A phase ends when `count` have arrived and no bytes are outstanding."""

    count: int
    arrived: int = 0
    outstanding_bytes: int = 0
    phase: int = 0
    gathered: np.ndarray | int = 0  # the arrivals' vector clocks, joined
    published: np.ndarray | int = 0  # the same when the last phase ended, which waiters acquire
    votes: list[bool] = field(default_factory=lambda: [False])  # for each phase, whether any thread had the flag
    is_fenced: bool = False  # whether TMA can see that it was initialised
    copies: list[Callable[[], None]] = field(default_factory=list)  # each lands one copy that will complete on it

    def update(self, seen: np.ndarray, arrivals: int, nbytes: int = 0) -> None:
        self.gathered = np.maximum(self.gathered, seen)
        self.arrived += arrivals
        self.outstanding_bytes += nbytes
        if self.arrived > self.count:
            raise MachineError("a barrier got more arrivals than it expects")
        if self.arrived == self.count and not self.outstanding_bytes:
            self.arrived = 0
            self.phase += 1
            self.published = self.gathered
            self.votes.append(False)


class Block:
    def __init__(self, launch: Launch, number: int, cluster: list[Block]) -> None:
        lowered = launch.lowered
        self.launch = launch
        self.number = number
        self.cluster = cluster  # the blocks that run together, this one too
        self.rank = number % lowered.cluster
        self.warps = self.running_warps = math.ceil(lowered.threads / WARP)
        self.cluster_warps = self.warps * lowered.cluster  # each has a place in every vector clock
        self.shared = np.full(lowered.shared_bytes, 0xFF, np.uint8)
        self.shared_shadow = SharedShadow(len(self.shared), self.cluster_warps)
        self.output_shadows: dict[str, GlobalShadow] = cluster[0].output_shadows if cluster else {}
        self.mbarriers: dict[int, BarrierState] = {}  # by address
        self._named_barriers: dict[Hashable, BarrierState] = {}

    def named_barrier(self, name: Hashable, warps: int) -> BarrierState:
        if name not in self._named_barriers:
            self._named_barriers[name] = BarrierState(warps)
        return self._named_barriers[name]

"""Groups the tiles that are fetched ahead into batches, which share a stage, and the batches into rings."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tilewright.backends.cuda.memory.allocate import aligned
from tilewright.backends.cuda.schedule.transport import TileRead
from tilewright.ir.core import Op, Region
from tilewright.ir.ops.control import For
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.resources import Ring
from tilewright.ir.scheduled import SWIZZLE_REPEAT

_FEW_TRIPS = 2  # a loop this short gains nothing from a deep ring


@dataclass(eq=False)
class Batch:
    """Loads that share a stage: they are filled, used and released together."""

    dots: list[Dot]
    last_use: Op  # in the loads' own region
    loops: tuple[Op, ...]  # those round the loads, outermost first
    reused: bool  # whether a whole inner loop uses the tiles
    offsets: dict[TileRead, int] = field(default_factory=dict)
    nbytes: int = 0

    @property
    def loads(self) -> list[TileRead]:
        return list(self.offsets)

    @property
    def trips(self) -> float:
        """How often a piece loads it. A count that is not a constant is taken to be large."""
        counts = (loop.trips if isinstance(loop, For) else None for loop in self.loops)
        return math.prod(math.inf if count is None else max(count, 1) for count in counts)

    def add(self, load: TileRead) -> None:
        self.offsets[load] = self.nbytes
        self.nbytes += aligned(load.result.nbytes, SWIZZLE_REPEAT)


def form_rings(body: Region, batches: list[Batch]) -> dict[Batch, Ring]:
    """Batches share a ring if they are never live together, and load the same tiles or belong to different loops."""
    order = {op: at for at, op in enumerate(body.walk())}

    def precedes(a: Batch, b: Batch) -> bool:
        return max(order[op] for op in a.last_use.walk()) < order[b.loads[0]]

    groups: list[list[Batch]] = []
    latest: dict[object, list[Batch]] = {}
    for batch in batches:
        tiles = tuple((load.root, load.result.shape) for load in batch.loads)
        if tiles not in latest or not precedes(latest[tiles][-1], batch):
            latest[tiles] = []
            groups.append(latest[tiles])
        latest[tiles].append(batch)

    def can_join(guest: list[Batch], host: list[Batch]) -> bool:
        if not _is_streamed(guest) or not _is_streamed(host):
            return False
        if _trips(guest) <= _FEW_TRIPS and _stage_bytes(guest) > _stage_bytes(host):  # it would cost the host stages
            return False
        return all(a.loops[-1:] != b.loops[-1:] and (precedes(a, b) or precedes(b, a)) for a in guest for b in host)

    merged: list[list[Batch]] = []
    for group in sorted(groups, key=_trips, reverse=True):
        if host := next((host for host in merged if can_join(group, host)), None):
            host += group
        else:
            merged.append(group)

    has_long_loop = any(_trips(group) > _FEW_TRIPS for group in merged)
    ring_of: dict[Batch, Ring] = {}
    for group in merged:
        name = "+".join(dict.fromkeys(load.root.name for batch in group for load in batch.loads))
        deep = _is_streamed(group) and (_trips(group) > _FEW_TRIPS or not has_long_loop)
        ring_of |= dict.fromkeys(group, Ring(name, _stage_bytes(group), deep))
    return {batch: ring_of[batch] for batch in batches}


def _is_streamed(group: list[Batch]) -> bool:
    return not all(batch.reused for batch in group)


def _trips(group: list[Batch]) -> float:
    return sum(batch.trips for batch in group)


def _stage_bytes(group: list[Batch]) -> int:
    return max(batch.nbytes for batch in group)

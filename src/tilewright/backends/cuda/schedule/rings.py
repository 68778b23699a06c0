"""Groups the tiles that are fetched ahead into batches, which share a stage, and the batches into rings."""

from __future__ import annotations

import math
from collections.abc import Callable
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
    first_use: Op  # in the loads' own region
    last_use: Op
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

    def place(self, sizes: dict[TileRead, int]) -> None:
        """Lay out these loads, of so many bytes each."""
        self.offsets, self.nbytes = {}, 0
        for load, nbytes in sizes.items():
            self.offsets[load] = self.nbytes
            self.nbytes += aligned(nbytes, SWIZZLE_REPEAT)

    def absorb(self, other: Batch, position: Callable[[Op], int]) -> None:
        """Take in another batch of the same region, whose operations have these positions."""
        self.place({load: load.result.nbytes for load in sorted([*self.offsets, *other.offsets], key=position)})
        self.dots += [dot for dot in other.dots if dot not in self.dots]
        self.first_use = min(self.first_use, other.first_use, key=position)
        self.last_use = max(self.last_use, other.last_use, key=position)


def rings_for_each_loop(body: Region, batches: list[Batch]) -> dict[Batch, Ring]:
    """With no producer, a loop's batches take turns in one ring, so those that are in use together become one."""
    order = {op: at for at, op in enumerate(body.walk())}
    groups: dict[object, list[Batch]] = {}
    for batch in sorted(batches, key=lambda batch: order[batch.first_use]):
        group = groups.setdefault(batch if batch.reused else batch.loops[-1], [])
        if group and order[batch.first_use] <= order[group[-1].last_use]:
            group[-1].absorb(batch, order.__getitem__)
        else:
            group.append(batch)
    ring_of: dict[Batch, Ring] = {}
    for group in groups.values():
        ring_of |= dict.fromkeys(group, Ring(_name(group), _stage_bytes(group), _is_streamed(group)))
    return ring_of


def rings_for_producer(body: Region, batches: list[Batch]) -> dict[Batch, Ring]:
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
        deep = _is_streamed(group) and (_trips(group) > _FEW_TRIPS or not has_long_loop)
        ring_of |= dict.fromkeys(group, Ring(_name(group), _stage_bytes(group), deep))
    return {batch: ring_of[batch] for batch in batches}


def _name(group: list[Batch]) -> str:
    return "+".join(dict.fromkeys(load.root.name for batch in group for load in batch.loads))


def _is_streamed(group: list[Batch]) -> bool:
    return not all(batch.reused for batch in group)


def _trips(group: list[Batch]) -> float:
    return sum(batch.trips for batch in group)


def _stage_bytes(group: list[Batch]) -> int:
    return max(batch.nbytes for batch in group)

"""Chooses the loads that a producer fetches ahead with TMA, and groups them into rings."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.allocate import aligned
from tilewright.backends.cuda.mma.choice import Source
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Op, Region, Value, users
from tilewright.ir.layout import axis_bits, source_bits
from tilewright.ir.ops.control import For, escapes
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.memory import Atomic, Gather, Load, View
from tilewright.ir.ops.tiles import Dot, Permute, Reshape
from tilewright.ir.ops.values import Asm, Const, LaunchArgument, Pointwise
from tilewright.ir.program import Program
from tilewright.ir.resources import Ring
from tilewright.ir.rewrite import needed
from tilewright.ir.roots import Argument
from tilewright.ir.scheduled import SWIZZLE_REPEAT

_FEW_TRIPS = 2  # a loop this short gains nothing from a deep ring


@dataclass(eq=False)
class Batch:
    """Loads that share a stage: they are filled, used and released together."""

    dots: list[Dot]
    last_use: Op  # in the loads' own region
    loops: tuple[Op, ...]  # those round the loads, outermost first
    reused: bool  # whether a whole inner loop uses the tiles
    offsets: dict[Load, int] = field(default_factory=dict)
    nbytes: int = 0

    @property
    def loads(self) -> list[Load]:
        return list(self.offsets)

    @property
    def trips(self) -> float:
        """How often a piece loads it. A count that is not a constant is taken to be large."""
        counts = (loop.trips if isinstance(loop, For) else None for loop in self.loops)
        return math.prod(math.inf if count is None else max(count, 1) for count in counts)

    def add(self, load: Load) -> None:
        self.offsets[load] = self.nbytes
        self.nbytes += aligned(load.result.nbytes, SWIZZLE_REPEAT)


@dataclass
class Prefetch:
    """What is fetched ahead. Products read most such tiles in place; threads read the `converted` ones."""

    batch_of: dict[Load, Batch] = field(default_factory=dict)
    ring_of: dict[Batch, Ring] = field(default_factory=dict)
    inner: dict[Load, int] = field(default_factory=dict)  # each one's contiguous axis
    converted: set[Load] = field(default_factory=set)
    refusals: dict[Load | Gather, Refusal] = field(default_factory=dict)

    @property
    def rings(self) -> list[Ring]:
        return list(dict.fromkeys(self.ring_of.values()))

    def batches_of(self, ring: Ring) -> list[Batch]:
        return [batch for batch, own in self.ring_of.items() if own is ring]

    def in_place(self, tile: Value) -> Load | None:
        """The load that `tile` is, but for transposition and axes of length 1, if it never enters registers."""
        while _keeps_matrix(tile.op):
            (tile,) = tile.op.operands
        load = tile.op
        return load if isinstance(load, Load) and load in self.batch_of and load not in self.converted else None

    def source_of(self, operand: Value) -> Source:
        load = self.in_place(operand)
        if load is None:
            return Source(converted=not self.converted.isdisjoint(loads_behind(operand)))
        # Follow the operand's lowest column bit back to the load.
        bit = 1
        while isinstance(operand.op, Permute | Reshape):
            bit, operand = source_bits(operand.op)[bit], operand.op.source
        return Source(inner=1 if bit in axis_bits(load.result.shape)[self.inner[load]] else 0)


def choose_prefetch(program: Program, setting: Setting, too_large: Collection[str] = ()) -> Prefetch:
    """`too_large` names tensors for whose tiles shared memory has no room."""
    return _Chooser(program, setting, too_large).choose()


def _keeps_matrix(op: Op) -> bool:
    if isinstance(op, Reshape):
        return [size for size in op.result.shape if size > 1] == [size for size in op.source.shape if size > 1]
    return isinstance(op, Permute)


def loads_behind(tile: Value) -> list[Load | Gather]:
    """The reads that a tile is computed from, element by element."""
    pending = [tile.op]
    seen: dict[Op, None] = {}
    while pending:
        op = pending.pop()
        if op not in seen:
            seen[op] = None
            if isinstance(op, Pointwise) or _keeps_matrix(op):
                pending += [operand.op for operand in op.operands if operand.shape]
            elif isinstance(op, Dot):
                pending.append(op.accumulator.op)
    return [op for op in seen if isinstance(op, Load | Gather)]


class _Chooser:
    def __init__(self, program: Program, setting: Setting, too_large: Collection[str]) -> None:
        self.program, self.setting, self.too_large = program, setting, too_large
        self.accesses, self.users = Accesses(setting, program.body), users(program.body)
        self.chosen = Prefetch()
        self.batches: list[Batch] = []
        self.feeds: dict[Op, list[Dot]] = {}  # the products that each read is, or goes into, a factor of
        for dot in program.body.find(Dot):
            for read in dict.fromkeys([*loads_behind(dot.left), *loads_behind(dot.right)]):
                self.feeds.setdefault(read, []).append(dot)

    def choose(self) -> Prefetch:
        self._scan(self.program.body, ())
        self.chosen.ring_of = _form_rings(self.program.body, self.batches)
        return self.chosen

    def _scan(self, region: Region, loops: tuple[Op, ...]) -> None:
        for at, op in enumerate(region.ops):
            for inner in op.regions:
                self._scan(inner, (*loops, op) if op.is_loop else loops)
            if not isinstance(op, Load | Gather) or not (loops or op in self.feeds):
                continue
            if refusal := self._consider(op, region, at, loops):
                self.chosen.refusals[op] = refusal

    def _consider(self, load: Load | Gather, region: Region, at: int, loops: tuple[Op, ...]) -> Refusal | None:
        """Put the load that is `at` this place in its region into a batch, or say why not."""
        if load not in self.feeds:
            return Refusal("only the operands of products are")
        if isinstance(load, Gather):
            return Refusal("TMA cannot gather")
        dots = self.feeds[load]
        if refusal := self._why_not_pipelined() or self._why_not_tma(load, dots) or self._why_not_ahead(load):
            return refusal
        in_place = all(self._uses_as_factor(load.result))
        last_dot = max(i for i, op in enumerate(region.ops) if any(inner in dots for inner in op.walk()))
        last = last_dot if in_place else at
        if any(map(escapes, region.ops[at : last + 1])):
            return Refusal("control may leave between the load and its last use")
        if load.root.name in self.too_large:
            return Refusal("its ring would not fit in shared memory")

        reused = not loops and not isinstance(region.ops[last_dot], Dot)
        batch = self._open_batch(region.ops[:at], dots, reused)
        if batch is None:
            self.batches.append(batch := Batch([], region.ops[last], loops, reused))
        batch.add(load)
        batch.dots += [dot for dot in dots if dot not in batch.dots]
        batch.last_use = max(batch.last_use, region.ops[last], key=region.ops.index)
        inner = self.accesses.of(load).inner
        assert inner is not None
        self.chosen.batch_of[load], self.chosen.inner[load] = batch, inner
        if not in_place:
            self.chosen.converted.add(load)
        return None

    def _open_batch(self, earlier: list[Op], dots: list[Dot], reused: bool) -> Batch | None:
        """The latest batch, if a load for these products that follows `earlier` in its region can join it."""
        if not self.batches:
            return None
        batch = self.batches[-1]
        if set(dots).isdisjoint(batch.dots) or batch.reused != reused or batch.loads[0] not in earlier:
            return None
        return None if any(map(escapes, earlier[earlier.index(batch.loads[0]) :])) else batch

    def _uses_as_factor(self, tile: Value) -> Iterator[bool]:
        """For each final user of a tile, whether it is a product that takes the tile as a factor."""
        for user in self.users.get(tile, []):
            if _keeps_matrix(user):
                yield from self._uses_as_factor(user.result)
            else:
                yield isinstance(user, Dot) and user.accumulator is not tile

    def _why_not_pipelined(self) -> Refusal | None:
        target = self.setting.target
        if not target.tma:
            return Refusal(f"{target.name} has no TMA")
        if not target.setmaxnreg:
            return Refusal(f"the pipeline needs sm_90a, whose setmaxnreg {target.name} lacks")
        if self.program.ordered:
            return Refusal("the kernel is ordered")
        return None

    def _why_not_tma(self, load: Load, dots: list[Dot]) -> Refusal | None:
        access, tile, fill = self.accesses.of(load), load.result, load.fill.op
        if load.root.writable:
            return Refusal("it reads an output, which may have just been written")
        if not self.setting.memory_of(load.root.name).describable:
            return Refusal("TMA needs a non-empty tensor with one contiguous axis, and the rest aligned to 16 bytes")
        if not isinstance(fill, Const) or any(fill.value.tobytes()):
            return Refusal("TMA fills only with zero")
        if not _is_unsliced(load.window):
            return Refusal("TMA clips to a whole tensor, not to a slice, so slice it on the host if you can")
        if not access.is_matrix or any(len(dot.result.shape) != 2 for dot in dots):
            return Refusal("the tile is not one matrix")
        if access.inner is None or tile.shape[access.inner] * tile.dtype.size < 32:
            return Refusal("the tile has less than 32 contiguous bytes")
        if access.width * tile.dtype.size < VECTOR_BYTES:
            return Refusal("its offset is not known to be a multiple of 16 bytes")
        if tile.size < 8 * tile.shape[access.inner]:
            return Refusal("the tile has fewer than 8 rows")
        if tile.dtype.kind == "bool":
            return Refusal("a bool is converted on the way")
        return None

    def _why_not_ahead(self, load: Load) -> Refusal | None:
        """The producer repeats for itself all that leads to the load, so that must be scalars, and repeatable."""
        ops, values = needed(self.program.body, lambda op: op is load)
        once_only = (
            isinstance(op, Faulted | Atomic | Asm) or (isinstance(op, Gather) and op.root.writable) for op in ops
        )
        if any(once_only) or any(value.shape for value in values):
            return Refusal("whether or where it loads depends on what the block computes")
        return None


def _is_unsliced(window: View) -> bool:
    for axis, step, extent in zip(window.axes, window.steps, window.extents, strict=True):
        if axis is None or step != 1 or window.starts[axis].constant != 0:
            return False
        if not isinstance(extent.op, LaunchArgument) or extent.op.which != Argument("shape", window.root.name, axis):
            return False
    return True


def _form_rings(body: Region, batches: list[Batch]) -> dict[Batch, Ring]:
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

"""Chooses the loads and gathers that are fetched ahead into rings in shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.shared import swizzled
from tilewright.backends.cuda.mma.choice import Source
from tilewright.backends.cuda.mma.unpacking import choose_unpacking
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.repeatable import why_not_in_producer, why_not_repeatable, why_not_trips_ahead
from tilewright.backends.cuda.schedule.rings import Batch, rings_for_each_loop, rings_for_producer
from tilewright.backends.cuda.schedule.streaming import why_not_streamed
from tilewright.backends.cuda.schedule.transport import (
    TileRead,
    Transport,
    choose_transport,
    copied_shape,
    has_long_rows,
    is_small,
    shifted_transport,
    small_tile_by_tma,
)
from tilewright.backends.cuda.setting import Setting
from tilewright.dtypes import float32, float64
from tilewright.ir.core import Op, Region, Value, users
from tilewright.ir.layout import axis_bits
from tilewright.ir.ops.control import AnyLoop, For, escapes
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.memory import Gather, Load
from tilewright.ir.ops.tiles import Broadcast, Dot, Permute, Reshape
from tilewright.ir.ops.values import Pointwise
from tilewright.ir.program import Program
from tilewright.ir.projections import source_bits
from tilewright.ir.resources import Ring, Trimming
from tilewright.ir.rewrite import needed

_LONG_LOOP = 4  # trips
_SMALL_RESULT = 64 * 128  # elements, which one warpgroup computes
_RESULTS_BESIDE_A_PRODUCER = 96 * 1024  # bytes, for which eight warps then have registers
_GAIN_WORTH_A_PRODUCER = 1.25


@dataclass
class Prefetch:
    """What is fetched ahead. Products read the `factors` where they lie, and threads read the `converted` tiles."""

    batch_of: dict[TileRead, Batch] = field(default_factory=dict)
    ring_of: dict[Batch, Ring] = field(default_factory=dict)
    transports: dict[TileRead, Transport] = field(default_factory=dict)
    factors: dict[Value, TileRead] = field(default_factory=dict)  # with the read that each is a rearrangement of
    converted: set[TileRead] = field(default_factory=set)
    compact: set[TileRead] = field(default_factory=set)  # padded, with no room for that in their stage
    refusals: dict[TileRead, Refusal] = field(default_factory=dict)
    has_producer: bool = False  # if not, the computing warps fill the rings themselves
    needs_producer: bool = False  # whether they could then fetch much less

    @property
    def rings(self) -> list[Ring]:
        return list(dict.fromkeys(self.ring_of.values()))

    @property
    def streamed_bytes(self) -> int:
        """Of the tiles that loops fetch in each trip."""
        return sum(read.result.nbytes for read, batch in self.batch_of.items() if batch.loops)

    def batches_of(self, ring: Ring) -> list[Batch]:
        return [batch for batch, own in self.ring_of.items() if own is ring]

    def trimming(self, read: TileRead) -> Trimming | None:
        inner = self.transports[read].inner
        copied = copied_shape(read, inner)
        if copied == read.result.shape:
            return None
        return Trimming(copied, math.prod(copied) // copied[inner] if read in self.compact else None)

    def copied_bytes(self, read: TileRead) -> int:
        return math.prod(copied_shape(read, self.transports[read].inner)) * read.result.dtype.size

    def stored_bytes(self, read: TileRead) -> int:
        if staging := self.transports[read].staging:
            return staging.nbytes
        return self.copied_bytes(read) if read in self.compact else read.result.nbytes

    def in_place(self, tile: Value) -> TileRead | None:
        """The read that `tile` is, but for its shape and the order of its axes, if only products use it."""
        while isinstance(tile.op, Permute | Reshape):
            tile = tile.op.source
        read = tile.op
        return read if isinstance(read, TileRead) and read in self.batch_of and read not in self.converted else None

    def is_lookup(self, read: TileRead) -> bool:
        """Whether it gathers from a table, at indices that threads compute from a tile that is fetched ahead."""
        indices = read.indices if isinstance(read, Gather) else []
        return any(load in self.converted for index in indices for load in loads_behind(index))

    def source_of(self, operand: Value) -> Source:
        read = self.factors.get(operand)
        if read is None:
            reads = loads_behind(operand)
            return Source(converted=any(read in self.converted or self.is_lookup(read) for read in reads))
        return Source(inner=_contiguous_axis(operand, self.transports[read].inner) or -1)

    def regrouping(self, factor: Value) -> tuple[tuple[int, int], ...] | None:
        """Where each index bit of a factor leads in its stage, unless it lies there as a matrix would."""
        inner = self.transports[self.factors[factor]].inner
        return None if _contiguous_axis(factor, inner) else tuple(_places(factor, inner).items())


class NoRoom(NamedTuple):
    """What an earlier attempt to schedule the kernel found no room for."""

    tensors: tuple[str, ...] = ()
    producer: bool = False
    three_warpgroups: bool = False  # since some tile needs the fourth
    part_of_a_warp: bool = False  # since buffers and barriers are for whole warps
    rings: bool = False  # since the tiles are spread over a cluster
    cluster_buffers: bool = False  # of as many blocks as were wanted


def choose_prefetch(program: Program, setting: Setting, no_room: NoRoom) -> Prefetch:
    """A producer that cannot hand its registers on is the last resort, for loops that only it can run ahead in."""
    target, dots = setting.target, program.body.find(Dot)
    if dots and target.wgmma:
        return _Chooser(program, setting, no_room, with_producer=True).choose()
    alone = _Chooser(program, setting, no_room, with_producer=False).choose()
    if not dots or no_room.producer:
        return alone
    produced = _Chooser(program, setting, no_room, with_producer=True).choose()
    produced.needs_producer = produced.streamed_bytes > _GAIN_WORTH_A_PRODUCER * alone.streamed_bytes
    if target.setmaxnreg or (produced.needs_producer and result_bytes(dots) <= _RESULTS_BESIDE_A_PRODUCER):
        return produced
    if produced.needs_producer:
        limit = f"a producer leaves registers for only {_RESULTS_BESIDE_A_PRODUCER // 1024} KiB of products' results"
        for read in alone.refusals.keys() & produced.batch_of.keys():
            alone.refusals[read] = Refusal(f"{alone.refusals[read].reason}, and {limit}")
    return alone


def result_bytes(dots: Iterable[Dot]) -> int:
    """Rotation makes copies of a product, which are never live together."""
    return sum({dot.location: dot.real_bytes for dot in dots}.values())


def loads_behind(tile: Value) -> list[TileRead]:
    """The reads that a tile is computed from, element by element.

    Those that are broadcast, such as scales and packed weights, count only if no product goes into the tile too.
    """
    behind = _ops_behind(tile, (Pointwise, Permute, Reshape, Broadcast))
    if any(isinstance(op, Dot) or op.regions for op in behind):
        behind = _ops_behind(tile, (Pointwise, Permute, Reshape))
    return [op for op in behind if isinstance(op, TileRead)]


def _is_broadcast(read: TileRead, dot: Dot) -> bool:
    return all(read not in _ops_behind(factor, (Pointwise, Permute, Reshape)) for factor in (dot.left, dot.right))


def _ops_behind(tile: Value, through: tuple[type[Op], ...]) -> list[Op]:
    pending = [tile.op]
    seen: dict[Op, None] = {}
    while pending:
        op = pending.pop()
        if op not in seen:
            seen[op] = None
            if isinstance(op, through):
                pending += [operand.op for operand in op.operands if operand.shape]
            elif isinstance(op, Dot):
                pending.append(op.accumulator.op)
    return list(seen)


def _places(matrix: Value, inner: int) -> dict[int, int]:
    """Map the index bits of a rearranged read, whose own contiguous axis is `inner`, to byte offsets in its stage."""
    bits, tile = {bit: bit for axis in axis_bits(matrix.shape) for bit in axis}, matrix
    while isinstance(tile.op, Permute | Reshape):
        bits, tile = {bit: source_bits(tile.op)[old] for bit, old in bits.items()}, tile.op.source
    stored = swizzled(tile.shape, inner, tile.dtype)
    return {bit: stored[old] for bit, old in bits.items()}


def _contiguous_axis(matrix: Value, inner: int) -> int | None:
    """That of a rearranged read whose own is `inner`, or None if it does not lie in its stage as a matrix would."""
    places = _places(matrix, inner)
    return next((axis for axis in (-1, -2) if swizzled(matrix.shape, axis, matrix.dtype) == places), None)


def _reads_any_arrangement(dot: Op, read: TileRead) -> bool:
    """Whether threads load the product's operands themselves, as for exact floats and beside packed weights."""
    by_threads = (
        isinstance(dot, Dot) and not dot.sizes and (dot.left.dtype in (float32, float64) or choose_unpacking(dot))
    )
    return bool(by_threads) and isinstance(read, Load) and not read.sizes


class _Uses(NamedTuple):
    """How a tile in a stage is used, from which operation of its load's region to which."""

    factors: list[Value]
    by_threads: bool
    first: Op
    last: Op


class _Chooser:
    def __init__(self, program: Program, setting: Setting, no_room: NoRoom, with_producer: bool) -> None:
        self.program, self.setting, self.no_room, self.with_producer = program, setting, no_room, with_producer
        self.accesses, self.users = Accesses(setting, program.body), users(program.body)
        self.chosen = Prefetch()
        self.batches: list[Batch] = []
        self.feeds: dict[Op, list[Dot]] = {}  # the products that each read is, or goes into, a factor of
        looped = program.body.looped()
        # Only a producer runs ahead of what follows the loops.
        last = itertools.takewhile(lambda op: op not in looped, reversed(list(program.body.walk())))
        late_checks = set() if with_producer else {op for op in last if isinstance(op, Fallible)}
        _, self.steering = needed(program.body, lambda op: op not in late_checks and self._may_run_ahead(op))
        for dot in program.body.find(Dot):
            if dot not in looped and choose_unpacking(dot):  # its weights go straight to registers, so it needs no ring
                continue
            for read in dict.fromkeys([*loads_behind(dot.left), *loads_behind(dot.right)]):
                if read in looped or not _is_broadcast(read, dot):
                    self.feeds.setdefault(read, []).append(dot)
        self.loops_without_loading = with_producer and self._loops_without_loading(looped)

    def _may_run_ahead(self, op: Op) -> bool:
        """Whether the code that fetches ahead may need `op`. It needs a tile's check only by way of a read."""
        if isinstance(op, Gather) and not is_small(op):  # a large lookup is never fetched ahead
            return self.accesses.of_indexed(op).inner is not None or self.accesses.unaligned(op) is not None
        return isinstance(op, TileRead) or (isinstance(op, Fallible) and not any(x.shape for x in op.results))

    def _loops_without_loading(self, looped: set[Op]) -> bool:
        """Whether the products are small, and there is a long loop, but none has a use for tiles from memory."""
        body = self.program.body
        fed = (dot for dots in self.feeds.values() for dot in dots)
        if not looped.isdisjoint([*fed, *body.find(Load), *body.find(Gather)]):
            return False
        trips = (loop.trips if isinstance(loop, For) else None for loop in body.find(AnyLoop))
        is_long = any(count is None or count >= _LONG_LOOP for count in trips)
        return is_long and all(dot.result.size <= _SMALL_RESULT for dot in body.find(Dot))

    def choose(self) -> Prefetch:
        self._scan(self.program.body, ())
        self.chosen.has_producer = bool(self.batches) and self.with_producer
        if self.chosen.has_producer:
            self._leave_all_to_tma()
        form = rings_for_producer if self.chosen.has_producer else rings_for_each_loop
        self.chosen.ring_of = form(self.program.body, self.batches)
        self.chosen.batch_of = {read: batch for batch in self.chosen.ring_of for read in batch.loads}
        for read, batch in self.chosen.batch_of.items():
            ring, transport = self.chosen.ring_of[batch], self.chosen.transports[read]
            ring.threads_copy |= transport.by_threads
            ring.threads_store |= transport.by_registers or transport.stores_fill
        return self.chosen

    def _leave_all_to_tma(self) -> None:
        """If it can take the small tiles too. The producer is then one thread, whose trips are far shorter."""
        by_threads = [(read, each) for read, each in self.chosen.transports.items() if each.by_threads]
        found = {read: small_tile_by_tma(read, each, self.accesses, self.setting) for read, each in by_threads}
        if all(found.values()):
            self.chosen.transports |= {read: transport for read, transport in found.items() if transport}

    def _scan(self, region: Region, loops: tuple[AnyLoop, ...]) -> None:
        for at, op in enumerate(region.ops):
            for inner in op.regions:
                self._scan(inner, (*loops, op) if isinstance(op, AnyLoop) else loops)
            if not isinstance(op, TileRead) or not (loops or op in self.feeds):
                continue
            if refusal := self._consider(op, region, at, loops):
                self.chosen.refusals[op] = refusal

    def _consider(self, read: TileRead, region: Region, at: int, loops: tuple[AnyLoop, ...]) -> Refusal | None:
        """Put the read that is `at` this place in its region into a batch, or say why not."""
        transport = self._transport(read, loops)
        if isinstance(transport, Refusal):
            return transport
        dots = self.feeds.get(read, [])
        uses = self._uses(read, transport, region, at)
        if isinstance(uses, Refusal):
            return uses
        if read.root.name in self.no_room.tensors:
            return Refusal("its ring would not fit in shared memory")

        if self.with_producer:
            refusal = why_not_in_producer(self.program, read)
            reused = not loops and any(isinstance(op, AnyLoop) and op.body.find(Dot) for op in region.ops[at:])
        else:
            refusal = why_not_trips_ahead(read, loops)
            reused = bool(refusal) and bool(uses.factors) and not region.looped().isdisjoint(dots)
            refusal = None if reused else refusal
        if refusal:
            return refusal

        own = Batch(list(dots), uses.first, uses.last, loops, reused)
        own.place({read: read.result.nbytes})
        if batch := self._open_batch(region.ops[:at], dots, reused):
            batch.absorb(own, region.ops.index)
        else:
            self.batches.append(own)
        self.chosen.transports[read] = transport
        self.chosen.factors |= dict.fromkeys(uses.factors, read)
        if uses.by_threads:
            self.chosen.converted.add(read)
        return None

    def _transport(self, read: TileRead, loops: tuple[AnyLoop, ...]) -> Transport | Refusal:
        dots = self.feeds.get(read, [])
        if not dots and read.result in self.steering:
            return Refusal("an index, a check or another load depends on it")
        has_products = dots or loops[-1].body.find(Dot)
        if not has_products and (refusal := why_not_streamed(read, loops[-1], self.setting.hints.stages)):
            return refusal
        if self.chosen.is_lookup(read):
            return Refusal("it is a lookup, whose indices are fetched ahead instead")
        if self.loops_without_loading:
            return Refusal("the time goes into a loop that loads nothing, where more blocks gain more than a producer")
        if self.no_room.rings:
            return Refusal("the piece is spread over a cluster")
        if self.program.ordered:
            return Refusal("the kernel is ordered")
        shifted = None if self.program.body.find(Dot) else shifted_transport(read, self.accesses)
        transport = shifted or choose_transport(read, self.accesses, self.setting, self.with_producer)
        if isinstance(transport, Refusal):
            return transport
        if not has_long_rows(transport.access) and not all(_is_broadcast(read, dot) for dot in dots):
            return Refusal("the tile has less than 32 contiguous bytes")
        return why_not_repeatable(self.program, read, fetched=self.feeds) or transport

    def _uses(self, read: TileRead, transport: Transport, region: Region, at: int) -> _Uses | Refusal:
        """Threads read the tile when they first need it, so that it takes no registers until then."""
        factors, products, others = [], set(), set()
        for tile, user in self._final_users(read.result):
            is_factor = isinstance(user, Dot) and user.accumulator is not tile and has_long_rows(transport.access)
            if is_factor and (_contiguous_axis(tile, transport.inner) or _reads_any_arrangement(user, read)):
                factors.append(tile)
                products.add(user)
            else:
                others.add(user)

        def places(ops: set[Op]) -> list[int]:
            return [i for i, op in enumerate(region.ops) if not ops.isdisjoint(op.walk())]

        reads = [*places(products), *places(others)[:1]]
        if not any(map(escapes, region.ops[at : max(reads) + 1])):
            return _Uses(factors, bool(others), region.ops[min(reads)], region.ops[max(reads)])
        return _Uses([], True, read, read) if others else Refusal("control may leave between the load and its last use")

    def _final_users(self, tile: Value) -> Iterator[tuple[Value, Op]]:
        """Each operation that uses the tile or a rearrangement of it, with what it uses."""
        for user in self.users.get(tile, []):
            if isinstance(user, Permute | Reshape):
                yield from self._final_users(user.result)
            else:
                yield tile, user

    def _open_batch(self, earlier: list[Op], dots: list[Dot], reused: bool) -> Batch | None:
        """The latest batch, if a load for these products, or for none, can join it after `earlier` in its region."""
        if not self.batches or (reused and not self.with_producer):
            return None
        batch = self.batches[-1]
        is_apart = dots and batch.dots and set(dots).isdisjoint(batch.dots)
        if is_apart or batch.reused != reused or batch.loads[0] not in earlier:
            return None
        return None if any(map(escapes, earlier[earlier.index(batch.loads[0]) :])) else batch

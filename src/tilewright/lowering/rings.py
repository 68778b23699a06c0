"""Rings of buffers that a copy warp fills with TMA while the other warps compute.

Each stage has a `full` barrier, which the copy engine completes, and an `empty` one, on which every computing warp
arrives: those of the whole cluster, if it shares the ring. Both roles run the same control flow, so each counts the
same turns.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.backends.cuda.target import TMA_MAX_LENGTH
from tilewright.dtypes import int32, uint32
from tilewright.ir.core import Op, Value
from tilewright.ir.threads import WARP, TensorMap
from tilewright.lowering.emitter import Emitter
from tilewright.lowering.grid import cluster_rank
from tilewright.lowering.layouts import axis_bits, log2, span
from tilewright.lowering.plan import Plan
from tilewright.lowering.shared import SharedTile, swizzle_bytes, swizzled
from tilewright.lowering.stores import BOX_BYTES
from tilewright.lowering.streams import SWIZZLE_REPEAT, Ring, tile_bytes
from tilewright.lowering.tour import Tour

_BARRIER_BYTES = 8
_MAX_BOX_ROWS = 256


class Depths(NamedTuple):
    """Stages for tiles that a loop streams and for those that a piece loads once, and each warp's store buffers."""

    streamed: int
    once: int
    stored: int


class Buffers:
    """Where the rings lie, at the start of shared memory. The ring of `pieces` carries their numbers, on demand."""

    def __init__(self, plan: Plan, tour: Tour, depths: Depths) -> None:
        self.plan, self.tour, self.depths = plan, tour, depths
        self.stages = {ring: depths.streamed if ring.deep else depths.once for ring in plan.streams.rings}
        self.start: dict[Ring, int] = {}
        self.barriers: dict[Ring, int] = {}
        self.maps: list[TensorMap] = []
        self.store_area, end = (0, depths.stored), plan.threads // WARP * depths.stored * BOX_BYTES
        self.pieces = Ring(_BARRIER_BYTES) if tour.on_demand else None
        self.stages |= {self.pieces: 2} if self.pieces else {}
        for ring, count in self.stages.items():
            self.start[ring], end = end, end + count * ring.stage_bytes
        for ring, count in self.stages.items():
            self.barriers[ring], end = end, end + 2 * count * _BARRIER_BYTES
        self.nbytes = -(-end // SWIZZLE_REPEAT) * SWIZZLE_REPEAT

    def initialise(self, emit: Emitter) -> None:
        for ring, stages in self.stages.items():
            readers = self.plan.threads // WARP * (self.tour.cluster_size if self.tour.is_shared(ring) else 1)
            for i in range(2 * stages):
                address = emit.const(self.barriers[ring] + i * _BARRIER_BYTES)
                emit.emit("mbarrier_init", [address], count=1 if i < stages else readers)
        emit.emit("proxy_fence")


class Position(NamedTuple):
    cursor: Cursor
    stage: Value
    phase: Value


class Cursor:
    """One role's position in one ring."""

    def __init__(self, emit: Emitter, buffers: Buffers, ring: Ring) -> None:
        self.emit, self.buffers, self.ring, self.stages = emit, buffers, ring, buffers.stages[ring]
        self._stage, self._phase = (emit.value("variable", [emit.const(0)], int32) for _ in range(2))

    def stage(self) -> Value:
        return self._get(self._stage)

    def previous_stage(self) -> Value:
        emit, stage = self.emit, self.stage()
        return emit.sub(emit.where(emit.eq(stage, 0), self.stages, stage), 1)

    def tile(self, load: Op) -> SharedTile:
        """Where `load` lies in the current stage."""
        tile, plan = load.result, self.buffers.plan
        inner = plan.accesses.of(load).inner
        assert inner is not None
        base = self._address(plan.streams.batch_of[load].starts[load])
        return SharedTile(base, tile.dtype, swizzled(tile.shape, inner, tile.dtype))

    def position(self) -> Position:
        return Position(self, self.stage(), self._get(self._phase))

    def await_full(self, position: Position | None = None) -> None:
        _, stage, phase = position or self.position()
        self.emit.emit("mbarrier_wait", [self._barrier(stage), phase])

    def release(self, stage: Value, when: Value | None = None) -> None:
        emit, plan, tour = self.emit, self.buffers.plan, self.buffers.tour
        by_wgmma = [plan.is_read_by_wgmma(load) for load in self.ring.loads]
        if not all(by_wgmma):
            emit.emit("proxy_fence")  # or TMA could refill the stage while these threads' reads are outstanding
        if not by_wgmma or not all(by_wgmma):
            emit.barrier(WARP)  # one lane speaks for the reads of all
        lane, empty, when = (
            emit.and_(emit.thread, WARP - 1),
            self._barrier(emit.add(stage, self.stages)),
            when or emit.true(),
        )
        if tour.is_shared(self.ring):
            emit.emit("mbarrier_arrive_in", [empty, emit.and_(when, emit.lt(lane, tour.cluster_size)), lane])
        else:
            emit.emit("mbarrier_arrive", [empty, emit.and_(when, emit.eq(lane, 0))])

    def advance(self) -> None:
        emit = self.emit
        following = emit.add(self.stage(), 1)
        wraps = emit.eq(following, self.stages)
        emit.emit("set", [self._stage, emit.where(wraps, 0, following)])
        emit.emit("set", [self._phase, emit.xor(self._get(self._phase), emit.cast(wraps, int32))])

    def send(self, number: Value) -> Value:
        """The copy warp tells the others a number."""
        emit = self.emit
        self._await_empty()
        emit.emit("store_shared", [self._address(0), emit.true(), number], width=1)
        emit.emit("mbarrier_arrive", [self._full(), emit.true()])
        self.advance()
        return number

    def receive(self) -> Value:
        emit = self.emit
        self.await_full()
        number = emit.value("load_shared", [self._address(0), emit.true()], uint32, width=1)
        self.release(self.stage())
        self.advance()
        return emit.known_uniform(number)

    def fetch(self, load: Op, scalar: Callable[[Value], Value]) -> None:
        """The copy warp's part in one load."""
        loads = self.buffers.plan.streams.batch_of[load].loads
        if load is loads[0]:
            self._await_empty()
            self.emit.emit("mbarrier_expect", [self._full()], nbytes=sum(tile_bytes(each.result) for each in loads))
        self._copy_boxes(load, scalar)
        if load is loads[-1]:
            self.advance()

    def _await_empty(self) -> None:
        # A barrier that was just made counts as having finished the phase before, so the first lap does not wait.
        emit = self.emit
        emit.emit(
            "mbarrier_wait", [self._barrier(emit.add(self.stage(), self.stages)), emit.xor(self._get(self._phase), 1)]
        )

    def _copy_boxes(self, load: Op, scalar: Callable[[Value], Value]) -> None:
        """Blocks that share a tile each fetch some of its boxes, for all of them."""
        emit, plan, tour, tile = self.emit, self.buffers.plan, self.buffers.tour, self.tile(load)
        access, sharers = plan.accesses.of(load), tour.multicast.get(load, 0)
        window, shape, bits = access.window, access.shape, axis_bits(access.shape)
        assert access.inner is not None
        width = swizzle_bytes(shape, access.inner, tile.dtype)
        rows = min(tile_bytes(load.result) // width >> sharers.bit_count(), _MAX_BOX_ROWS)
        box = [width // tile.dtype.size if a == access.inner else min(size, rows) for a, size in enumerate(shape)]
        order = plan.setting.memory_of(window.root.name).order
        axes = [window.axes.index(root) if root in window.axes else None for root in order]
        recipe = TensorMap(window.root.name, order, tuple(1 if axis is None else box[axis] for axis in axes), width)
        self.buffers.maps += [recipe] * (recipe not in self.buffers.maps)
        origins = [
            scalar(window.starts[root] if a is None else access.offsets[a]) for root, a in zip(order, axes, strict=True)
        ]
        clamped = [emit.cast(emit.minimum(emit.maximum(x, -TMA_MAX_LENGTH), TMA_MAX_LENGTH), int32) for x in origins]
        beyond = [bit for axis, size in zip(bits, box, strict=True) for bit in axis[log2(size) :]]
        rank = emit.cast(cluster_rank(emit, tour), int32)
        dealt = [beyond.pop() if sharers >> i & 1 else 0 for i in range(len(tour.cluster))]

        def moves(index: int) -> list[int]:
            return [0 if a is None or not bits[a] else index // bits[a][0] % shape[a] for a in axes]

        corner = [emit.add(x, emit.linear(rank, [moves(bit)[i] for bit in dealt])) for i, x in enumerate(clamped)]
        base = emit.add(tile.base, emit.linear(rank, [tile.places.get(bit, 0) for bit in dealt]))
        ranks = sum(1 << other for other in range(tour.cluster_size) if not other & ~sharers)
        receivers = emit.shl(emit.const(ranks), emit.and_(rank, ~sharers)) if sharers else emit.const(0)
        for index, offset in zip(span(beyond), span(tile.places[bit] for bit in beyond), strict=True):
            coordinates = [emit.add(origin, move) for origin, move in zip(corner, moves(index), strict=True)]
            args = [emit.add(base, offset), self._full(), receivers, *coordinates]
            emit.emit("tma_load", args, map=self.buffers.maps.index(recipe))

    def _address(self, offset: int) -> Value:
        return self.emit.add(self.emit.mul(self.stage(), self.ring.stage_bytes), self.buffers.start[self.ring] + offset)

    def _get(self, variable: Value) -> Value:
        return self.emit.value("get", [variable], int32)

    def _full(self) -> Value:
        return self._barrier(self.stage())

    def _barrier(self, number: Value) -> Value:
        return self.emit.add(self.emit.mul(number, _BARRIER_BYTES), self.buffers.barriers[self.ring])

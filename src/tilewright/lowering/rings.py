"""Rings of buffers that a copy warp fills with TMA while the other warps compute.

Each stage has a `full` barrier, which the copy engine completes, and an `empty` one, on which every computing warp
arrives. Both roles run the same control flow, so each counts the same turns.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright.dtypes import int32
from tilewright.ir.core import Op, Value
from tilewright.ir.threads import WARP, TensorMap
from tilewright.lowering.emitter import Emitter
from tilewright.lowering.layouts import axis_bits, log2, span
from tilewright.lowering.plan import Plan
from tilewright.lowering.shared import SharedTile, swizzle_bytes, swizzled
from tilewright.lowering.streams import SWIZZLE_REPEAT, Ring, tile_bytes
from tilewright.lowering.target import TMA_MAX_LENGTH

_BARRIER_BYTES = 8
_MAX_BOX_ROWS = 256


class Buffers:
    """Where the rings lie, at the start of shared memory."""

    def __init__(self, plan: Plan, stages: int) -> None:
        self.plan = plan
        self.stages = {ring: stages if ring.deep else 1 for ring in plan.streams.rings}
        self.start: dict[Ring, int] = {}
        self.barriers: dict[Ring, int] = {}
        self.maps: list[TensorMap] = []
        end = 0
        for ring, count in self.stages.items():
            self.start[ring], end = end, end + count * ring.stage_bytes
        for ring, count in self.stages.items():
            self.barriers[ring], end = end, end + 2 * count * _BARRIER_BYTES
        self.nbytes = -(-end // SWIZZLE_REPEAT) * SWIZZLE_REPEAT

    def initialise(self, emit: Emitter) -> None:
        for ring, stages in self.stages.items():
            for i in range(2 * stages):
                address = emit.const(self.barriers[ring] + i * _BARRIER_BYTES)
                emit.emit("mbarrier_init", [address], count=1 if i < stages else self.plan.threads // WARP)
        emit.emit("proxy_fence")


class Cursor:
    """One role's position in one ring."""

    def __init__(self, emit: Emitter, buffers: Buffers, ring: Ring) -> None:
        self.emit, self.buffers, self.ring, self.stages = emit, buffers, ring, buffers.stages[ring]
        self._stage, self._phase = (emit.value("variable", [emit.const(0)], int32) for _ in range(2))

    def tile(self, load: Op) -> SharedTile:
        """Where `load` lies in the current stage."""
        emit, tile, inner = self.emit, load.result, self.buffers.plan.accesses.of(load).inner
        assert inner is not None
        start = self.buffers.start[self.ring] + self.ring.starts[load]
        base = emit.add(emit.mul(self._get(self._stage), self.ring.stage_bytes), start)
        return SharedTile(base, tile.dtype, swizzled(tile.shape, inner, tile.dtype))

    def await_full(self) -> None:
        self.emit.emit("mbarrier_wait", [self._full(), self._get(self._phase)])

    def release(self, when: Value, *, previous: bool = False) -> None:
        emit, stage = self.emit, self._get(self._stage)
        if previous:
            stage = emit.sub(emit.where(emit.eq(stage, 0), self.stages, stage), 1)
        if any(self.buffers.plan.engines[dot] != "wgmma" for dot in self.ring.dots):
            emit.barrier(WARP)  # one lane speaks for the reads of all
        emit.emit(
            "mbarrier_arrive", [self._barrier(emit.add(stage, self.stages)), emit.and_(when, emit.is_owner(WARP - 1))]
        )

    def advance(self) -> None:
        emit = self.emit
        following = emit.add(self._get(self._stage), 1)
        wraps = emit.eq(following, self.stages)
        emit.emit("set", [self._stage, emit.where(wraps, 0, following)])
        emit.emit("set", [self._phase, emit.xor(self._get(self._phase), emit.cast(wraps, int32))])

    def fetch(self, load: Op, scalar: Callable[[Value], Value]) -> None:
        """The copy warp's part in one load."""
        emit, ring = self.emit, self.ring
        if load is ring.loads[0]:
            # A barrier that was just made counts as having finished the phase before, so the first lap does not wait.
            empty = self._barrier(emit.add(self._get(self._stage), self.stages))
            emit.emit("mbarrier_wait", [empty, emit.xor(self._get(self._phase), 1)])
            emit.emit("mbarrier_expect", [self._full()], bytes=sum(tile_bytes(each.result) for each in ring.loads))
        self._copy_boxes(load, scalar)
        if load is ring.loads[-1]:
            self.advance()

    def _copy_boxes(self, load: Op, scalar: Callable[[Value], Value]) -> None:
        emit, plan, tile = self.emit, self.buffers.plan, self.tile(load)
        access = plan.accesses.of(load)
        window, shape = access.window, access.shape
        assert access.inner is not None
        width = swizzle_bytes(shape, access.inner, tile.dtype)
        box = [
            width // tile.dtype.size if a == access.inner else min(size, _MAX_BOX_ROWS) for a, size in enumerate(shape)
        ]
        order = plan.setting.memory_of(window.root.name).order
        axes = [window.axes.index(root) if root in window.axes else None for root in order]
        recipe = TensorMap(window.root.name, order, tuple(1 if axis is None else box[axis] for axis in axes), width)
        if recipe not in self.buffers.maps:
            self.buffers.maps.append(recipe)

        origins = [
            scalar(window.starts[root] if a is None else access.offsets[a]) for root, a in zip(order, axes, strict=True)
        ]
        clamped = [emit.cast(emit.minimum(emit.maximum(x, -TMA_MAX_LENGTH), TMA_MAX_LENGTH), int32) for x in origins]
        bits = axis_bits(shape)
        beyond = [bit for axis, size in zip(bits, box, strict=True) for bit in axis[log2(size) :]]
        for index, offset in zip(span(beyond), span(tile.places[bit] for bit in beyond), strict=True):
            moves = [0 if a is None or not bits[a] else index // bits[a][0] % shape[a] for a in axes]
            coordinates = [emit.add(origin, move) for origin, move in zip(clamped, moves, strict=True)]
            args = [emit.add(tile.base, offset), self._full(), *coordinates]
            emit.emit("tma_load", args, map=self.buffers.maps.index(recipe))

    def _get(self, variable: Value) -> Value:
        return self.emit.value("get", [variable], int32)

    def _full(self) -> Value:
        return self._barrier(self._get(self._stage))

    def _barrier(self, number: Value) -> Value:
        return self.emit.add(self.emit.mul(number, _BARRIER_BYTES), self.buffers.barriers[self.ring])

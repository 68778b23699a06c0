"""Puts a barrier between accesses by different threads that conflict, and a proxy fence at each hand-over.

It follows two kinds of memory: the buffers in shared memory, and the block's pieces of its outputs. Threads use the
generic proxy, and TMA and `wgmma` the asynchronous one.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Shape, Value, users
from tilewright.ir.ops.control import Control
from tilewright.ir.ops.engines import ClusterWait, ProxyFence
from tilewright.ir.ops.memory import Atomic, Gather, Load, Store
from tilewright.ir.ops.scheduled import (
    Acquire,
    AsyncCopy,
    AsyncDot,
    AsyncStore,
    ForEachPiece,
    FromOwners,
    Product,
    Release,
    Role,
    StageTile,
    ThreadCopy,
    WaitFull,
    WriteShared,
)  # fmt: skip
from tilewright.ir.ops.threads import Barrier
from tilewright.ir.resources import Buffer, Ring
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARP

_RELEASING, _ACQUIRING = ("release", "acq_rel", "seq_cst"), ("acquire", "acq_rel", "seq_cst")


class _Tile(NamedTuple):
    """Which thread touches which element of a tile."""

    place: tuple[Value, ...]  # the view and the offsets
    shape: Shape
    threads: tuple[int, ...]


class Touch(NamedTuple):
    """An access to a buffer, or to the output of this name.

    Two that have one `pattern` touch each element from the same thread, or commute.
    """

    memory: Buffer | str
    writes: bool
    pattern: Hashable = None


def insert_barriers(kernel: ScheduledProgram) -> None:
    _Barriers(kernel).visit(kernel.program.body)
    if kernel.scheduler.spread > 1:
        _wait_for_cluster(kernel)


def _wait_for_cluster(kernel: ScheduledProgram) -> None:
    """Once, and as late as may be, so that the first loads do not wait for the other blocks to start."""

    def crosses(op: Op) -> bool:
        is_wide = isinstance(op, Barrier) and op.threads > kernel.threads
        return is_wide or (op in kernel.scratch and kernel.scratch[op].in_cluster)

    region = kernel.program.body if kernel.scheduler.persistent else kernel.program.body.find(ForEachPiece)[0].body
    at = next((at for at, op in enumerate(region.ops) if any(map(crosses, op.walk()))), 0)
    region.ops.insert(at, ClusterWait())


def has_block_barrier(kernel: ScheduledProgram, op: Op) -> bool:
    """Whether all of a block's computing threads meet in this operation."""
    if buffer := kernel.scratch.get(op):
        return kernel.sharers(buffer) >= kernel.threads
    return isinstance(op, Barrier) and op.threads >= kernel.threads


def _is_wgmma(op: Op) -> bool:
    return isinstance(op, Product) and op.mma.engine == "wgmma"


def _from_earlier_trips(loop: Control, touches: set[Touch]) -> set[Touch]:
    """A pattern that names a value of the loop's own meant other elements then, so it matches nothing."""
    own = {value for op in loop.walk() for value in op.results}
    own.update(param for op in loop.walk() for region in op.regions for param in region.params)
    return {
        touch._replace(pattern=None) if isinstance(touch.pattern, _Tile) and own & {*touch.pattern.place} else touch
        for touch in touches
    }


class _Barriers:
    def __init__(self, kernel: ScheduledProgram) -> None:
        self.kernel, self.builder, self.users = kernel, Builder(Region()), users(kernel.program.body)
        stages = ((op.stage.op, op.plan.offset) for op in kernel.program.body.find(ThreadCopy))
        self.copied = {(stage.ring, offset) for stage, offset in stages if isinstance(stage, Acquire)}  # by threads
        self.kept_apart = {ring for ring in kernel.rings if self._keeps_proxies_apart(ring)}
        self.unordered: set[Touch] = set()  # what no barrier has followed yet
        if kernel.block_number:
            self.unordered.add(Touch(kernel.block_number, writes=False))

    def visit(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        last_readers = self._last_readers(ops)
        with self.builder.inside(region):
            for op in ops:
                self.builder.location = op.location
                if isinstance(op, Control):
                    self._control(op)
                    region.ops.append(op)
                else:
                    self._before(op)
                    region.ops.append(op)
                    self._after(op)
                if op in last_readers and self.kernel.has_async_proxy:
                    # Or TMA could refill the stage while these reads are outstanding. One lane releases it for all.
                    self.builder.insert(ProxyFence())
                    self._barrier(WARP)

    def _last_readers(self, ops: list[Op]) -> set[Op]:
        """For each stage that these operations wait for, the last of them in which threads read it.

        If products start between that and the release, it is the last of those, so that the fence costs them no time.
        """
        found = set()
        for stage in (op.result for op in ops if isinstance(op, WaitFull) and op.ring not in self.kept_apart):
            if readers := self._readers_in_threads(stage):
                last = max(at for at, op in enumerate(ops) if not readers.isdisjoint(op.walk()))
                end = next((at for at, op in enumerate(ops) if isinstance(op, Release) and op.stage is stage), last)
                found.add([ops[last], *(op for op in ops[last:end] if isinstance(op, AsyncDot))][-1])
        return found

    def _control(self, op: Control) -> None:
        """A barrier in a region may be skipped, and a loop's accesses also precede those of its next trip."""
        if isinstance(op, Role) and op.name == "producer":
            return
        before = self.unordered
        inside = {touch for inner in op.walk() for touch in self._touches(inner)}
        repeated = _from_earlier_trips(op, inside) if op.is_loop else set()
        if isinstance(op, ForEachPiece) and self.kernel.scheduler.persistent:  # each piece has outputs of its own
            repeated = {touch for touch in inside if isinstance(touch.memory, Buffer)}
        for region in op.regions:
            self.unordered = before | repeated
            self.visit(region)
        self.unordered = before | inside

    def _before(self, op: Op) -> None:
        touches = list(self._touches(op))
        if _is_wgmma(op) and touches:
            self.builder.insert(ProxyFence())
            self._barrier(self.kernel.threads)
        elif isinstance(op, AsyncStore) and self._is_read(op.root.name):
            self.builder.insert(ProxyFence(of_global=True))
            self._barrier(self.kernel.threads)
        elif isinstance(op, Atomic) and op.order in _RELEASING:  # barriers extend an atomic's order to the whole piece
            self._barrier(self.kernel.piece_threads)
        for touch in touches:
            if any(self._conflict(earlier, touch) for earlier in self.unordered):
                self._barrier(self._sharers(touch))

    def _after(self, op: Op) -> None:
        if isinstance(op, Barrier):
            self._order(op.threads)
        elif has_block_barrier(self.kernel, op) and not self.kernel.scratch[op].is_counted:
            self._order(self.kernel.sharers(self.kernel.scratch[op]))
        self.unordered.update(self._touches(op))
        if (
            isinstance(op, WaitFull)
            and op.ring.threads_copy
            and self.kernel.has_async_proxy
            and self._needs_fence_first(op)
        ):
            self.builder.insert(ProxyFence())
        is_spread = any(isinstance(user, FromOwners) for result in op.results for user in self.users.get(result, []))
        if isinstance(op, Atomic) and op.order in _ACQUIRING and not is_spread:
            self._barrier(self.kernel.piece_threads)

    def _barrier(self, threads: int) -> None:
        self.builder.insert(Barrier(threads))
        self._order(threads)

    def _order(self, threads: int) -> None:
        self.unordered = {touch for touch in self.unordered if self._sharers(touch) > threads}

    def _sharers(self, touch: Touch) -> int:
        return self.kernel.sharers(touch.memory) if isinstance(touch.memory, Buffer) else self.kernel.piece_threads

    def _conflict(self, a: Touch, b: Touch) -> bool:
        if isinstance(a.memory, Buffer) and isinstance(b.memory, Buffer):
            meet = a.memory.per_warp == b.memory.per_warp and self.kernel.allocation.overlap(a.memory, b.memory)
        else:
            meet = a.memory == b.memory
        return meet and (a.writes or b.writes) and (a.pattern is None or a.pattern != b.pattern)

    def _touches(self, op: Op) -> Iterator[Touch]:
        if buffer := op.buffer if isinstance(op, WriteShared) else self.kernel.scratch.get(op):
            yield Touch(buffer, writes=True)
        if isinstance(op, Product):
            yield from (Touch(x.op.buffer, writes=False) for x in op.factors if isinstance(x.op, WriteShared))
        elif isinstance(op, Load | Store | Gather | Atomic) and op.root.writable:
            writes = op.operation != "load" if isinstance(op, Atomic) else isinstance(op, Store)
            yield Touch(op.root.name, writes, self._pattern(op))

    def _pattern(self, op: Load | Store | Gather | Atomic) -> Hashable:
        if isinstance(op, Atomic):
            if op.operation == "add" and op.result not in self.users:
                return "adds"
            return None if op.result.shape else "the first thread"
        if isinstance(op, Store) and op.adds:
            return "adds"
        if isinstance(op, Gather) or op in self.kernel.staged or (layout := self.kernel.layout_of(op.tile)).copies:
            return None
        return _Tile((op.view, *op.offsets), op.tile.shape, layout.threads)

    def _tiles_in(self, stage: Value) -> list[StageTile]:
        return [user for user in self.users.get(stage, []) if isinstance(user, StageTile)]

    def _readers_in_threads(self, stage: Value) -> set[Op]:
        return {reader for tile in self._tiles_in(stage) for reader in self.users[tile.result] if not _is_wgmma(reader)}

    def _needs_fence_first(self, wait: WaitFull) -> bool:
        """Whether `wgmma` reads what threads copied, or TMA may overwrite that with no later fence."""
        copied = [tile for tile in self._tiles_in(wait.result) if (wait.ring, tile.offset) in self.copied]
        by_wgmma = any(_is_wgmma(reader) for tile in copied for reader in self.users[tile.result])
        return by_wgmma or not self._readers_in_threads(wait.result)

    def _keeps_proxies_apart(self, ring: Ring) -> bool:
        """Whether TMA fills some of a ring, but never the bytes that threads touch, such as a product's scales."""
        body = self.kernel.program.body

        def in_ring(stage: Value) -> bool:
            return isinstance(stage.op, Acquire | WaitFull) and stage.op.ring is ring

        by_tma = [
            (op.offset, math.prod(op.shape) * op.root.dtype.size) for op in body.find(AsyncCopy) if in_ring(op.stage)
        ]
        tiles = [tile for tile in body.find(StageTile) if in_ring(tile.stage)]
        touched = [
            (tile.offset, tile.result.nbytes)
            for tile in tiles
            if (ring, tile.offset) in self.copied or not all(map(_is_wgmma, self.users.get(tile.result, [])))
        ]
        return bool(by_tma) and all(a + m <= b or b + n <= a for a, m in by_tma for b, n in touched)

    def _is_read(self, output: str) -> bool:
        return any(
            isinstance(op, Load | Gather) and op.root.name == output for ops in self.users.values() for op in ops
        )

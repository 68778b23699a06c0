"""The operations that only scheduled IR has: roles, rings, tiles in shared memory, and products on a chosen engine.

A `stage` is an int32 that numbers one stage of a ring. `barrier`, `proxy_fence` and `wgmma_wait` are the same
operations here as in thread IR.
"""

from __future__ import annotations

import math
from typing import Literal

from tilewright.dtypes import int32, int64
from tilewright.ir.core import Effect, Label, Level, Op, Region, Shape, Value, operation
from tilewright.ir.ops.control import Control
from tilewright.ir.ops.engines import Synchronization
from tilewright.ir.ops.memory import MemoryAccess, ViewAccess
from tilewright.ir.ops.rules import are_flags, are_scalars, fit, is_mask
from tilewright.ir.ops.tiles import is_product
from tilewright.ir.resources import Buffer, CopyPlan, MmaChoice, Ring, Trimming
from tilewright.ir.roots import Root

NO_STAGE = -1  # what a loop carries into its first trip, in place of the trip before's stage


@operation("role", Level.SCHEDULED, Effect.CONTROL)
class Role(Control):
    """Code for some of a block's warps. The roles run at the same time."""

    body: Region
    label: Label
    name: Literal["producer", "consumer"]

    def is_well_typed(self) -> bool:
        return not self.body.params and not self.results


@operation("for_each_piece", Level.SCHEDULED, Effect.CONTROL)
class ForEachPiece(Control):
    """Runs its body for each piece that the tile scheduler gives this block."""

    body: Region
    label: Label

    def is_well_typed(self) -> bool:
        return not self.body.params and not self.results


class NamesStage(Op):
    """An operation whose result is a stage of `ring`."""

    ring: Ring


@operation("stage", Level.SCHEDULED)
class Stage(NamesStage):
    """The stage of this number, where the computing warps fill the ring themselves."""

    number: Value
    ring: Ring

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.number, self.result)


# The producer's side of a ring.


@operation("acquire", Level.SCHEDULED, Effect.SYNCHRONIZES)
class Acquire(NamesStage):
    """Waits until the producer's next stage is empty, and gives it. Its copies come to `nbytes`."""

    ring: Ring
    nbytes: int

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.result) and 0 < self.nbytes <= self.ring.stage_bytes


@operation("async_copy", Level.SCHEDULED, Effect.READS | Effect.WRITES)
class AsyncCopy(MemoryAccess):
    """Starts to copy a tile by TMA, from `origin` in the root to `offset` bytes into a stage."""

    stage: Value
    origin: list[Value]
    root: Root
    shape: Shape
    axes: tuple[int | None, ...]  # the root's axis for each of the tile's
    inner: int  # the tile's contiguous axis
    offset: int
    sharers: int  # a mask of the bits of a cluster rank along which blocks want the same tile
    trimming: Trimming | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.trimming.copied if self.trimming else self.shape) * self.root.dtype.size

    def is_well_typed(self) -> bool:
        located = len(self.origin) == self.root.ndim and are_scalars(int64, *self.origin)
        return located and isinstance(self.stage.op, Acquire) and len(self.shape) == len(self.axes)


class ThreadCopy(ViewAccess):
    """Threads start to copy a tile into a stage, with `fill` for what is not read."""

    stage: Value
    fill: Value
    plan: CopyPlan

    @property
    def shape(self) -> Shape:
        return self.plan.shape


@operation("copy_tile", Level.SCHEDULED, Effect.READS | Effect.WRITES)
class CopyTile(ThreadCopy):
    """The copy for a `load`. Unless it is `whole`, the view's end may cut through a vector."""

    stage: Value
    view: Value
    fill: Value
    offsets: list[Value]
    forward: bool
    whole: bool
    sizes: Shape
    plan: CopyPlan

    def is_well_typed(self) -> bool:
        located = self._indexes_view(self.offsets) and len(self.shape) == len(self.offsets)
        return located and are_scalars(int32, self.stage)


@operation("copy_rows", Level.SCHEDULED, Effect.READS | Effect.WRITES)
class CopyRows(ThreadCopy):
    """The copy for a `gather`."""

    stage: Value
    view: Value
    fill: Value
    mask: Value
    indices: list[Value]
    plan: CopyPlan

    def is_well_typed(self) -> bool:
        located = self._indexes_view(self.indices) and fit(self.shape, *self.indices)
        return located and are_scalars(int32, self.stage) and is_mask(self.mask, self.shape)


@operation("finish_copies", Level.SCHEDULED, Effect.WRITES)
class FinishCopies(Op):
    """Writes to a stage all that its copies still hold in registers."""

    stage: Value

    def is_well_typed(self) -> bool:
        return isinstance(self.stage.op, Acquire | Stage)


@operation("commit", Level.SCHEDULED, Effect.WRITES)
class Commit(Synchronization):
    """Moves the producer on to the ring's next stage."""

    ring: Ring


# The consumer's side.


@operation("wait_full", Level.SCHEDULED, Effect.SYNCHRONIZES)
class WaitFull(NamesStage):
    """Waits until the consumer's next stage is full, and gives it."""

    ring: Ring

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.result)


@operation("advance", Level.SCHEDULED, Effect.WRITES)
class Advance(Synchronization):
    """Moves the consumer on to the ring's next stage."""

    ring: Ring


@operation("release", Level.SCHEDULED, Effect.SYNCHRONIZES)
class Release(Op):
    """Lets the producer fill a stage again. `NO_STAGE` is ignored."""

    stage: Value
    ring: Ring

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.stage)


@operation("wait_again", Level.SCHEDULED, Effect.SYNCHRONIZES)
class WaitAgain(Op):
    """Waits for a stage that is still full. That loop ends at once, but ptxas moves nothing across it."""

    stage: Value

    def is_well_typed(self) -> bool:
        return isinstance(self.stage.op, WaitFull)


# Tiles in shared memory. Such a value has no layout: it lies swizzled, contiguous along axis `inner`.


class InShared(Op):
    """An operation whose result is a tile in shared memory."""

    inner: int


@operation("stage_tile", Level.SCHEDULED)
class StageTile(InShared):
    """The tile that lies `offset` bytes into a stage."""

    stage: Value
    offset: int
    inner: int
    box_rows: int | None = None  # if it takes less room than its shape says
    places: tuple[tuple[int, int], ...] | None = None  # each index bit and its bytes, if not those of a matrix

    def is_well_typed(self) -> bool:
        named, end = self.stage.op, self.offset + (0 if self.box_rows else self.result.nbytes)
        return isinstance(named, WaitFull | Stage) and end <= named.ring.stage_bytes


@operation("write_shared", Level.SCHEDULED, Effect.WRITES)
class WriteShared(InShared):
    tile: Value
    buffer: Buffer
    inner: int

    def is_well_typed(self) -> bool:
        return self.result.type == self.tile.type and self.tile.nbytes <= self.buffer.nbytes


@operation("read_shared", Level.SCHEDULED, Effect.READS)
class ReadShared(Op):
    tile: Value

    def is_well_typed(self) -> bool:
        return isinstance(self.tile.op, InShared) and self.result.type == self.tile.type


@operation("read_shifted", Level.SCHEDULED, Effect.READS)
class ReadShifted(ViewAccess):
    """Reads a tile whose rows lie in their stage as misaligned as they do in the view. The rest is as in `load`."""

    stored: Value
    view: Value
    offsets: list[Value]
    forward: bool
    sizes: Shape

    @property
    def tile(self) -> Value:
        return self.result

    @property
    def shape(self) -> Shape:
        return self.result.shape

    def is_well_typed(self) -> bool:
        return isinstance(self.stored.op, StageTile) and self._places(self.result, self.offsets)


@operation("convert_layout", Level.SCHEDULED)
class ConvertLayout(Op):
    """The same tile in another layout."""

    tile: Value
    by_shuffles: bool = False

    def is_well_typed(self) -> bool:
        return self.result.type == self.tile.type


@operation("finish_load", Level.SCHEDULED)
class FinishLoad(Op):
    """Gives the elements of a staged load, which until then are still in aligned vectors."""

    tile: Value

    def is_well_typed(self) -> bool:
        return self.result.type == self.tile.type


@operation("from_owners", Level.SCHEDULED)
class FromOwners(Op):
    """Gives each thread that holds a copy of an element the value that the element's owner has."""

    tile: Value

    def is_well_typed(self) -> bool:
        return self.result.type == self.tile.type


# Products. The right operand is in shared memory, and the left one there or in the engine's own layout.


class Product(Op):
    left: Value
    right: Value
    accumulator: Value
    mma: MmaChoice
    subtracts: bool
    sizes: Shape  # as in `dot`

    @property
    def real_sizes(self) -> Shape:
        return self.sizes or (*self.result.shape, self.left.shape[-1])

    @property
    def factors(self) -> tuple[Value, Value]:
        """The engine's left operand, and its right one."""
        return (self.right, self.left) if self.mma.swapped else (self.left, self.right)

    def is_well_typed(self) -> bool:
        fits = is_product(self.left, self.right, self.accumulator) and self.result.type == self.accumulator.type
        return fits and self.left.dtype is self.mma.dtype and isinstance(self, AsyncDot) == self.mma.is_asynchronous


@operation("sync_dot", Level.SCHEDULED, Effect.READS)
class SyncDot(Product):
    left: Value
    right: Value
    accumulator: Value
    mma: MmaChoice
    subtracts: bool
    sizes: Shape


@operation("async_dot", Level.SCHEDULED, Effect.READS | Effect.SYNCHRONIZES)
class AsyncDot(Product):
    """Until a `wgmma_wait`, its operands must stay as they are, and its result can only be another's accumulator."""

    left: Value
    right: Value
    accumulator: Value
    mma: MmaChoice
    subtracts: bool
    sizes: Shape
    part: int | None = None  # if it computes only this one of `mma.parts` equal runs of each thread's registers


@operation("join_parts", Level.SCHEDULED)
class JoinParts(Op):
    """Takes the first run of each thread's registers from the first tile, the second from the second, and so on."""

    parts: list[Value]

    def is_well_typed(self) -> bool:
        return all(part.type == self.result.type for part in self.parts)


# Stores by TMA.


@operation("async_store", Level.SCHEDULED, Effect.WRITES)
class AsyncStore(MemoryAccess):
    """If `mask` holds, each warp hands its share of a tile to TMA, which writes or `adds` it at `origin` in the root.

    The share goes in boxes, whose index bits are `columns` and `rows`.
    """

    tile: Value
    mask: Value
    origin: list[Value]
    root: Root
    axes: tuple[int | None, ...]  # the root's axis for each of the tile's
    columns: tuple[int, ...]
    rows: tuple[int, ...]
    adds: bool
    sizes: Shape  # as in `store`

    def is_well_typed(self) -> bool:
        located = len(self.origin) == self.root.ndim and are_scalars(int64, *self.origin)
        return located and are_flags(self.mask) and len(self.tile.shape) == len(self.axes)


@operation("wait_stores", Level.SCHEDULED, Effect.SYNCHRONIZES)
class WaitStores(Synchronization):
    """Waits until TMA has read all that this warp handed to it."""


# The consumer's warpgroups take turns, as in CUTLASS's ping-pong schedule.


@operation("first_turn", Level.SCHEDULED, Effect.SYNCHRONIZES)
class FirstTurn(Synchronization):
    """Gives warpgroup 0 the turn."""


@operation("take_turn", Level.SCHEDULED, Effect.SYNCHRONIZES)
class TakeTurn(Synchronization):
    """Waits until it is this warpgroup's turn. Arithmetic may start before that, unless it `holds_back`."""

    holds_back: bool = False


@operation("pass_turn", Level.SCHEDULED, Effect.SYNCHRONIZES)
class PassTurn(Synchronization):
    """Gives the next warpgroup the turn."""

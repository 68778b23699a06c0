"""Thread IR's tensor cores and copy engine, and the barriers that order them."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.dtypes import DType, int32, uint32
from tilewright.ir.core import Effect, Level, Op, Value, operation, types_of
from tilewright.ir.ops.rules import are_flags, are_scalars, multiply_as_they_are
from tilewright.ir.roots import Root

_ALSO_SCHEDULED = Level.SCHEDULED | Level.THREAD
_LANES = 32


class SharedOperand(NamedTuple):
    """How `wgmma` finds a matrix in shared memory: rows of `swizzle` bytes, in boxes `box_stride` bytes apart."""

    transposed: bool  # M or N is contiguous, rather than K
    swizzle: int
    box_stride: int


class WgmmaStep(NamedTuple):
    """One instruction: its first accumulator register, and its operands' byte offsets or first register."""

    accumulator: int
    left: int
    right: int


class WgmmaGroup(NamedTuple):
    """m64 instructions that are committed together, each of `columns` columns and 32 bytes of K."""

    dtype: DType
    columns: int
    left: SharedOperand | None  # None if it is in registers
    right: SharedOperand
    steps: tuple[WgmmaStep, ...]
    from_zero: bool  # whether the accumulators' old values are ignored
    subtracts: bool = False  # whether the product is negated, which only floats can be
    right_dtype: DType | None = None  # if it is not `dtype`, as one type of float8 may meet the other


@operation("mma", Level.THREAD, Effect.READS)
class Mma(Op):
    """`mma.sync`. For each instruction's registers of `accumulator`, `fragments` numbers a left and a right one.

    None stands for padding, which is left as it is.
    """

    left: Value
    right: Value
    accumulator: Value
    fragments: tuple[tuple[int, int] | None, ...]
    instruction: tuple[int, int, int]  # its M, N and K

    def is_well_typed(self) -> bool:
        m, n, _ = self.instruction
        fits = self.accumulator.size == m * n // _LANES * len(self.fragments)
        return fits and self.result.type == self.accumulator.type and multiply_as_they_are(self.left, self.right)


@operation("wgmma", Level.THREAD, Effect.READS | Effect.SYNCHRONIZES)
class Wgmma(Op):
    """Its result is in flight until a `wgmma_wait`. An operand in shared memory is given by its address."""

    accumulator: Value
    left: Value
    right: Value
    product: WgmmaGroup

    def is_well_typed(self) -> bool:
        left = are_scalars(int32, self.left) if self.product.left else self.left.dtype is self.product.dtype
        return left and are_scalars(int32, self.right) and self.result.type == self.accumulator.type


@operation("wgmma_wait", _ALSO_SCHEDULED, Effect.SYNCHRONIZES)
class WgmmaWait(Op):
    """Waits until only the last `pending` products are in flight. Its results are `values`, now safe to use."""

    values: list[Value]
    pending: int

    def is_well_typed(self) -> bool:
        return self.pending >= 0 and types_of(self.values) == types_of(self.results)


class Synchronization(Op):
    """An operation that has no operands and no results."""

    def is_well_typed(self) -> bool:
        return not self.results


@operation("proxy_fence", _ALSO_SCHEDULED, Effect.SYNCHRONIZES)
class ProxyFence(Synchronization):
    """Orders this thread's accesses to shared memory, or else to global memory, with those of TMA and `wgmma`."""

    of_global: bool = False


@operation("set_registers", Level.THREAD, Effect.SYNCHRONIZES)
class SetRegisters(Synchronization):
    """`setmaxnreg`: the warpgroup grows, or else shrinks, to `count` registers for each thread."""

    count: int
    grow: bool

    def is_well_typed(self) -> bool:
        return 24 <= self.count <= 256 and self.count % 8 == 0 and not self.results


@operation("cluster_barrier", Level.THREAD, Effect.SYNCHRONIZES)
class ClusterBarrier(Synchronization):
    """Of all the threads of all the cluster's blocks."""


@operation("cluster_arrive", Level.THREAD, Effect.SYNCHRONIZES)
class ClusterArrive(Synchronization):
    """Says that this thread has started, and has initialised its mbarriers. It orders nothing else."""


@operation("cluster_wait", _ALSO_SCHEDULED, Effect.SYNCHRONIZES)
class ClusterWait(Synchronization):
    """Waits for every `cluster_arrive`, as a thread must before it touches another block."""


@operation("await_earlier_launch", _ALSO_SCHEDULED, Effect.SYNCHRONIZES)
class AwaitEarlierLaunch(Synchronization):
    """Waits for the stream's earlier work."""


@operation("start_next_launch", Level.THREAD, Effect.SYNCHRONIZES)
class StartNextLaunch(Synchronization):
    """Lets the next launch start, if that one waits for this one itself, once every block has come here."""


@operation("prefetch_line", Level.THREAD, Effect.SYNCHRONIZES)
class PrefetchLine(Op):
    """Where `mask` holds, has L2 fetch the line that lies so many bytes past a tensor's pointer."""

    distance: Value
    mask: Value
    root: Root

    def is_well_typed(self) -> bool:
        return are_scalars(uint32, self.distance) and are_flags(self.mask)


@operation("prefetch_maps", Level.THREAD, Effect.SYNCHRONIZES)
class PrefetchMaps(Synchronization):
    """Has TMA fetch all of the kernel's descriptors."""


@operation("ping_pong_wait", Level.THREAD, Effect.SYNCHRONIZES)
class PingPongWait(Op):
    """A warpgroup waits for another's signal, on a named barrier of its own. `holds_back` is as in `take_turn`."""

    warpgroup: Value
    holds_back: bool = False

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.warpgroup)


@operation("ping_pong_signal", Level.THREAD, Effect.SYNCHRONIZES)
class PingPongSignal(Op):
    """Lets `warpgroup` go on."""

    warpgroup: Value

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.warpgroup)


@operation("mbarrier_init", Level.THREAD, Effect.WRITES)
class MbarrierInit(Op):
    """Each phase of the barrier completes after `count` arrivals."""

    address: Value
    count: int

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.address) and self.count > 0


@operation("mbarrier_expect", Level.THREAD, Effect.SYNCHRONIZES)
class MbarrierExpect(Op):
    """Makes the phase wait for `nbytes` more from TMA, and then `arrives`."""

    address: Value
    nbytes: int
    arrives: bool = True

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.address) and self.nbytes > 0


@operation("mbarrier_arrive", Level.THREAD, Effect.SYNCHRONIZES)
class MbarrierArrive(Op):
    address: Value
    mask: Value

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.address) and are_flags(self.mask)


@operation("mbarrier_arrive_in", Level.THREAD, Effect.SYNCHRONIZES)
class MbarrierArriveIn(Op):
    """Arrives on the barrier of the cluster's block of rank `block`."""

    address: Value
    mask: Value
    block: Value

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.address, self.block) and are_flags(self.mask)


@operation("mbarrier_wait", Level.THREAD, Effect.SYNCHRONIZES)
class MbarrierWait(Op):
    """Waits until the phase of this parity has completed. Where a thread cannot sleep until then, it `polls`."""

    address: Value
    parity: Value
    polls: bool = False

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.address, self.parity)


@operation("tma_load", Level.THREAD, Effect.READS | Effect.WRITES)
class TmaLoad(Op):
    """Copies a box of tensor map number `map` to `address`, and counts its bytes on `barrier`.

    `receivers` is a mask of the cluster's blocks, or the constant 0 for this block alone. If `is_local`, the
    instruction cannot name another block at all, which spares a target with no multicast a call into the driver.
    """

    address: Value
    barrier: Value
    receivers: Value
    coordinates: list[Value]
    map: int
    is_local: bool = False

    def is_well_typed(self) -> bool:
        return are_scalars(int32, *self.operands) and 1 <= len(self.coordinates) <= 5


@operation("tma_store", Level.THREAD, Effect.READS | Effect.WRITES)
class TmaStore(Op):
    """Where `mask` holds, copies a box from `address` through tensor map number `map`, or atomically `adds` it."""

    address: Value
    mask: Value
    coordinates: list[Value]
    map: int
    adds: bool = False

    def is_well_typed(self) -> bool:
        located = are_scalars(int32, self.address, *self.coordinates) and 1 <= len(self.coordinates) <= 5
        return located and are_flags(self.mask)


@operation("tma_store_wait", Level.THREAD, Effect.SYNCHRONIZES)
class TmaStoreWait(Op):
    """Waits until only this thread's last `pending` stores still read shared memory."""

    mask: Value
    pending: int

    def is_well_typed(self) -> bool:
        return are_flags(self.mask) and self.pending >= 0

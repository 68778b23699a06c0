"""Thread IR's asynchronous copies by threads, `cp.async`, which write shared memory through the generic proxy."""

from __future__ import annotations

from tilewright.dtypes import bool_, int32, int64
from tilewright.ir.core import Effect, Level, Op, Value, operation
from tilewright.ir.ops.engines import Synchronization
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.ops.rules import are_scalars, fit, is_mask
from tilewright.ir.roots import Root

_ALSO_SCHEDULED = Level.SCHEDULED | Level.THREAD


@operation("cp_async", Level.THREAD, Effect.READS | Effect.WRITES)
class CpAsync(MemoryAccess):
    """Where `mask` holds, starts to copy `width` elements from each of `offsets` to each of `addresses`.

    `valid` says whether a vector is read, or how many of its first elements are. The rest are written as zeros.
    """

    addresses: Value
    offsets: Value
    valid: Value
    mask: Value
    root: Root
    width: int

    def is_well_typed(self) -> bool:
        typed = (self.addresses.dtype, self.offsets.dtype) == (int32, int64) and self.valid.dtype in (bool_, int32)
        fits = self.addresses.shape == self.offsets.shape and fit(self.addresses.shape, self.valid)
        is_masked = is_mask(self.mask, self.addresses.shape)
        return typed and fits and is_masked and self.width * self.root.dtype.size in (4, 8, 16)


@operation("cp_async_arrive", Level.THREAD, Effect.SYNCHRONIZES)
class CpAsyncArrive(Op):
    """Arrives on an mbarrier once this thread's earlier copies have landed."""

    address: Value

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.address)


@operation("cp_async_commit", _ALSO_SCHEDULED, Effect.SYNCHRONIZES)
class CpAsyncCommit(Synchronization):
    """Makes a group of this thread's copies since the last one. It may be empty."""


@operation("cp_async_wait", _ALSO_SCHEDULED, Effect.SYNCHRONIZES)
class CpAsyncWait(Synchronization):
    """Waits until only this thread's last `pending` groups have not landed."""

    pending: int

    def is_well_typed(self) -> bool:
        return self.pending >= 0 and not self.results

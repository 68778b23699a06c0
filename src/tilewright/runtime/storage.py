"""One allocation, and what must happen before a stream may use it."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable
from typing import Any, Protocol

from tilewright.errors import OwnershipError
from tilewright.runtime.damage import Damage
from tilewright.runtime.device import BLOCK_ALIGNMENT, EVERYWHERE, Block, Device, Queue, Use
from tilewright.runtime.overlap import Strided
from tilewright.runtime.recording import CAPTURES, PyTorch, current_recording

_MAX_USES = 64
_new = object.__new__


class Lender(Protocol):
    """Another library's array, which can take its memory away again."""

    def check(self) -> None:
        """Raise unless the memory is still there."""

    def note_write(self) -> None: ...


class Storage:
    """The memory behind tensors. Most fields keep their defaults, which live in the class to make allocation fast."""

    device: Device
    address: int
    nbytes: int
    block: Block | None = None  # None for another library's memory
    uses: tuple[Use, ...] = ()
    # A stream that may read, or write, all of this storage with no bookkeeping. A launch's fast path tests these.
    readable_on: Queue | None = None
    writable_on: Queue | None = None
    unfilled = False  # it reads as zeros, but holds whatever it held before
    is_foreign = False
    is_pinned = False
    owner: Any = None  # of another library's memory
    lender: Lender | None = None
    twins: tuple[Storage, ...] = ()  # the keepers of the same addresses, which hear of this one's uses
    damage: Damage | None = None
    share: Callable[[], Any] | None = None  # a weak reference to what read-only aliases hold
    export: Callable[[], Any] | None = None  # the same for what other libraries hold
    moves = 0  # how often it has been moved between plain and atomic
    born_in: Any = None  # the capture that allocated it, until that has recorded its first use
    written_in = 0  # the last capture of another library's that recorded a write

    def __del__(self) -> None:
        block = self.block
        if block is None:
            if self.uses and not self.device.is_synchronous:
                self.device.imports.drop(self.owner, self.address, self.address + self.nbytes, self.uses)
        elif block.home is not None:
            block.uses = self.uses
            block.home.append(block)

    def is_shared(self) -> bool:
        """Whether a read-only alias is alive. One that only a garbage cycle holds is not."""
        if self.share is not None and self.share() is not None:
            gc.collect()
        with self.device.lock:
            if self.share is not None and self.share() is None:
                self.share = None
            return self.share is not None

    def refuse_if_shared(self) -> None:
        if self.is_shared():
            advice = "drop what share() gave, run or drop the deferred operation that holds it, or write a copy"
            raise OwnershipError(f"this tensor is shared, so it cannot be written; {advice}")

    def expect_overwriting(self) -> None:
        """Let a launch that surely fills this fresh storage, before anybody sees it, take the fast path."""
        device = self.device
        if self.uses is device.written_by_default and not CAPTURES and not self.born_in:
            self.unfilled = False
            self.readable_on = self.writable_on = device.default_queue

    def known_damage(self) -> Damage:
        if self.damage is None:
            self.damage = Damage(self.address, self.nbytes)
        return self.damage

    def raise_if_damaged(self, region: Strided) -> None:
        if self.damage and (fault := self.damage.fault_in(region)):
            error = fault()
            error.add_note("This tensor holds the results of that kernel, until it is wholly overwritten.")
            raise error

    def prepare(self, queue: Queue, low: int, high: int, *, write: bool, replaces_all: bool = False) -> None:
        """Order `queue` after the conflicting uses of some addresses, and note this one. The caller holds the lock."""
        whole = low <= self.address and high >= self.address + self.nbytes
        if self.unfilled and not replaces_all:
            # Filled on a stream of its own, so that streams which go on to use different parts do not meet here.
            apart = not whole and queue is not self.device.default_queue and not self.device.is_synchronous
            filler = self.device.service_queue if apart or queue.device is not self.device else queue
            self._note(filler, 0, EVERYWHERE, write=True)
            filler.device.zero(filler.handle, self.address, self.nbytes)
        self.unfilled = False
        for twin in self.twins:
            twin.prepare(queue, low, high, write=write)
        # Until a second stream comes, the default one claims everything, so that any view takes the fast path.
        if queue is self.device.default_queue and all(use.queue is queue for use in self.uses):
            whole = True
        if whole:
            low, high = 0, EVERYWHERE
        self._note(queue, low, high, write=write)
        if whole and not self.damage and not self.twins and not queue.is_foreign:
            self.readable_on = queue
            if write and not self.share:
                self.writable_on = queue

    def _note(self, queue: Queue, low: int, high: int, *, write: bool) -> None:
        """Make `queue` wait for the uses that conflict with a new one, and replace those that it supersedes."""
        if write:
            self.readable_on = self.writable_on = None
        elif self.writable_on is not queue:
            self.writable_on = None
        kept = []
        is_covered = False  # by this stream's use of everything
        for use in self.uses:
            if max(low, use.low) < min(high, use.high):
                is_own = use.queue is queue
                if not is_own and (write or (use.writes and queue not in use.ordered)):
                    queue.wait_for(use.queue, use.until)
                    waiters = use.ordered if len(use.ordered) < _MAX_USES else frozenset()
                    use = use._replace(ordered=waiters | {queue})
                if low <= use.low and use.high <= high and (write or (is_own and not use.writes)):
                    continue
                if not write and is_own and use.high == EVERYWHERE:
                    is_covered = True
            kept.append(use)
        if low < high and not is_covered:
            until = math.inf if high == EVERYWHERE else queue.issued + 1
            kept.append(Use(low, high, queue, write, until))
        uses = tuple(kept)
        usual = self.device.written_by_default  # the allocator tests for this very object
        self.uses = usual if uses == usual else uses
        if len(uses) > _MAX_USES:
            self.uses = _summarised(uses)
            self.readable_on = self.writable_on = None

    def writers(self, low: int, high: int) -> set[Queue]:
        """Return the streams that may still be writing some addresses."""
        if self.unfilled:
            return set()
        uses = (use for storage in (self, *self.twins) for use in storage.uses)
        return {use.queue for use in uses if use.writes and max(low, use.low) < min(high, use.high)}


def allocate_storage(device: Device, nbytes: int, align: int = 1, block: Block | None = None) -> Storage:
    """Allocate memory that reads as zeros. It is filled only if its first use does not overwrite it."""
    if block is None:
        block = device.allocate(nbytes + align if align > BLOCK_ALIGNMENT else nbytes)
    storage = _new(Storage)
    storage.device = device
    storage.block = block
    storage.nbytes = nbytes
    storage.uses = block.uses
    storage.address = block.address + -block.address % align
    storage.unfilled = not block.zeroed and nbytes > 0
    if CAPTURES and (recording := current_recording()) is not None:
        storage.born_in = recording
    elif PyTorch.current_stream(device.dlpack_id[1]) or device.queue.get().is_foreign:
        storage.born_in = device.foreign_capture(device.queue.get())
    return storage


def foreign_storage(device: Device, low: int, high: int, owner: Any, lender: Lender | None = None) -> Storage:
    """Wrap another library's memory, which `owner` keeps alive."""
    storage = _new(Storage)
    storage.device = device
    storage.address = low
    storage.nbytes = high - low
    storage.owner = owner
    storage.is_foreign = True
    storage.lender = lender
    if not device.is_synchronous:
        with device.lock:
            queue = device.queue.get()
            if owner is not None and device.foreign_capture(queue):
                queue = device.default_queue  # the import outlives the capture, whose stream runs nothing now
            elif owner is not None and queue.is_foreign:
                queue.last_marker = device.record(queue, sleepy=True)
            storage.uses = (Use(0, EVERYWHERE, queue, True),)  # its library has put its own work before this stream's
            device.imports.link(storage, queue)
    return storage


def borrowed_storage(queue: Queue, address: int, nbytes: int) -> Storage:
    """Stand for another library's memory in one launch. That library orders it on `queue`, and keeps it alive."""
    storage = _new(Storage)
    storage.device = device = queue.device
    storage.address, storage.nbytes, storage.is_foreign = address, nbytes, True
    if not device.is_synchronous:
        device.imports.link(storage, queue)
    if not storage.twins:
        storage.readable_on = storage.writable_on = queue
    return storage


def _summarised(uses: tuple[Use, ...]) -> tuple[Use, ...]:
    """Merge all but the last use into one range for each busy stream's reads, and one for its writes."""
    ranges: dict[tuple[Queue, bool], tuple[int, int]] = {}
    for use in uses[:-1]:
        low, high = ranges.get((use.queue, use.writes), (use.low, use.high))
        ranges[use.queue, use.writes] = min(low, use.low), max(high, use.high)
    busy = (Use(*span, queue, writes) for (queue, writes), span in ranges.items() if not queue.device.is_idle(queue))
    return (*busy, uses[-1])

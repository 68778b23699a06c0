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
    """Most fields keep their defaults for life, so they live in the class, and an allocation sets only a few."""

    device: Device
    address: int
    nbytes: int
    block: Block | None = None  # None for another library's memory
    uses: tuple[Use, ...] = ()
    # A stream whose reading, or writing, of all this storage needs no bookkeeping, which is what makes launches quick.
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
    moves = 0  # between plain and atomic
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
        # Until a second stream comes, the default one claims everything, and its later launches are quick on any view.
        whole = whole or (queue is self.device.default_queue and all(use.queue is queue for use in self.uses))
        self._note(queue, *((0, EVERYWHERE) if whole else (low, high)), write=write)
        if whole and not self.damage and not self.twins and not queue.is_foreign:
            self.readable_on = queue
            self.writable_on = queue if write and not self.share else self.writable_on

    def _note(self, queue: Queue, low: int, high: int, *, write: bool) -> None:
        if write or self.writable_on is not queue:
            self.writable_on = None
            self.readable_on = None if write else self.readable_on
        kept, covered = [], False
        for use in self.uses:
            if max(low, use.low) < min(high, use.high):
                if use.queue is not queue and (write or (use.writes and queue not in use.ordered)):
                    queue.wait_for(use.queue, use.until)
                    use = use._replace(ordered=(use.ordered if len(use.ordered) < _MAX_USES else frozenset()) | {queue})
                own = use.queue is queue
                if low <= use.low and use.high <= high and (write or (own and not use.writes)):
                    continue
                covered |= not write and own and use.high == EVERYWHERE
            kept.append(use)
        until = math.inf if high == EVERYWHERE else queue.issued + 1
        uses = (*kept, Use(low, high, queue, write, until)) if low < high and not covered else tuple(kept)
        usual = self.device.written_by_default
        self.uses = usual if uses == usual else uses
        if len(uses) > _MAX_USES:
            self.uses, self.readable_on, self.writable_on = _summarised(uses), None, None

    def writers(self, low: int, high: int) -> set[Queue]:
        """The streams that may still be writing some addresses."""
        uses = (use for storage in (self, *self.twins) for use in storage.uses)
        return set() if self.unfilled else {u.queue for u in uses if u.writes and max(low, u.low) < min(high, u.high)}


def allocate_storage(device: Device, nbytes: int, align: int = 1, block: Block | None = None) -> Storage:
    """Fresh memory. It reads as zeros, but is filled only if its first use does not overwrite it."""
    block = block or device.allocate(nbytes + align if align > BLOCK_ALIGNMENT else nbytes)
    storage = _new(Storage)
    storage.device, storage.block, storage.nbytes, storage.uses = device, block, nbytes, block.uses
    storage.address, storage.unfilled = block.address + -block.address % align, not block.zeroed and nbytes > 0
    if CAPTURES and (recording := current_recording()) is not None:
        storage.born_in = recording
    elif PyTorch.current_stream(device.dlpack_id[1]) or device.queue.get().is_foreign:
        storage.born_in = device.foreign_capture(device.queue.get())
    return storage


def foreign_storage(device: Device, low: int, high: int, owner: Any, lender: Lender | None = None) -> Storage:
    """Another library's memory, which `owner` keeps alive."""
    storage = _new(Storage)
    storage.device, storage.address, storage.nbytes = device, low, high - low
    storage.owner, storage.is_foreign, storage.lender = owner, True, lender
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


def _summarised(uses: tuple[Use, ...]) -> tuple[Use, ...]:
    """One range for each stream's reads and one for its writes, and none for a stream that is idle."""
    ranges: dict[tuple[Queue, bool], tuple[int, int]] = {}
    for use in uses[:-1]:
        low, high = ranges.get((use.queue, use.writes), (use.low, use.high))
        ranges[use.queue, use.writes] = min(low, use.low), max(high, use.high)
    busy = (Use(*span, *key) for key, span in ranges.items() if not key[0].device.is_idle(key[0]))
    return (*busy, uses[-1])

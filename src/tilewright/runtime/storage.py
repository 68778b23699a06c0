"""One allocation, and what must happen before a stream may use it."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from tilewright.errors import OwnershipError
from tilewright.runtime.device import BLOCK_ALIGNMENT, Device, Stream
from tilewright.runtime.faults import Damage
from tilewright.runtime.overlap import Strided


class Storage:
    """`readable_on` and `writable_on` name a stream whose use needs no bookkeeping, which makes launches quick."""

    __slots__ = (
        "__weakref__", "address", "damage", "device", "export", "is_foreign", "lent_copies", "nbytes", "owner",
        "readable_on", "readers", "share", "unfilled", "writable_on", "writer",
    )  # fmt: skip

    def __init__(self, device: Device, address: int, nbytes: int, owner: Any, *, is_foreign: bool = True) -> None:
        self.device, self.address, self.nbytes, self.owner, self.is_foreign = device, address, nbytes, owner, is_foreign
        self.writer: Stream | None = None
        self.readers: set[Stream] = set()
        self.readable_on: Stream | None = None
        self.writable_on: Stream | None = None
        self.unfilled = False
        self.damage = Damage()
        self.lent_copies: tuple[Any, ...] = ()
        self.share: Callable[[], Any] | None = None  # a weak reference to what read-only aliases hold
        self.export: Callable[[], Any] | None = None  # the same for what other libraries hold

    @staticmethod
    def allocate(device: Device, nbytes: int, align: int = 1) -> Storage:
        """Fresh memory. It reads as zeros, but is filled only if its first use does not overwrite it."""
        block = device.allocate(nbytes + align if align > BLOCK_ALIGNMENT else nbytes)
        storage = Storage(device, block.address + -block.address % align, nbytes, block, is_foreign=False)
        storage.readers, storage.unfilled = block.streams, not block.zeroed and nbytes > 0
        return storage

    def __del__(self) -> None:
        if self.owner is not None:
            self.device.release(self.owner, self.readers if self.writer is None else self.readers | {self.writer})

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
            raise OwnershipError(
                "this tensor is shared, so it cannot be written; drop what share() gave, or write a copy"
            )

    def prepare(self, stream: Stream, *, write: bool, replaces_all: bool = False) -> None:
        """Order `stream` after conflicting uses. The caller holds the device's lock, and calls `used` once it has."""
        if write or self.unfilled:
            for earlier in (self.writer, *self.readers):
                if earlier is not None and earlier is not stream:
                    self.device.order(stream, earlier)
            self.writer, self.readers, self.readable_on, self.writable_on = stream, set(), None, None
            if self.unfilled and not replaces_all:
                self.device.zero(self.address, self.nbytes, stream)
                self.unfilled = False
        elif stream is not self.writer and stream not in self.readers:
            if self.writer is not None:
                self.device.order(stream, self.writer)
            self.readers.add(stream)
            self.writable_on = None

    def used(self, stream: Stream) -> None:
        self.unfilled = False
        if not self.damage:
            self.readable_on = stream
            self.writable_on = stream if self.writer is stream and not self.readers and not self.share else None

    def upload(self, source: int) -> None:
        """Replace all of a fresh storage with host memory."""
        stream = self.device.stream.get()
        with self.device.lock:
            self.prepare(stream, write=True, replaces_all=True)
            self.device.upload(self.address, source, self.nbytes, stream)
            self.used(stream)

    def expose(self, stream: Stream, *, write: bool) -> None:
        """Make the contents real and complete for work that someone else will put on `stream`."""
        with self.device.lock:
            self.prepare(stream, write=write)
            self.used(stream)

    def raise_if_damaged(self, region: Strided) -> None:
        self.device.settle()
        if fault := self.damage.fault_in(region):
            error = fault()
            error.add_note("This tensor holds the results of that kernel, until it is wholly overwritten.")
            raise error

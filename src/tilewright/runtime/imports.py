"""Memory that another library can reach. It is known by address, because two imports of one buffer are one memory."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

from tilewright.runtime.intervals import IntervalMap


class _Lease(NamedTuple):
    """Keeps an owner alive until our work on its memory has ended."""

    owner: Any
    low: int
    high: int
    markers: list[Any]


class Imports:
    """Orders the uses of storages that alias one another, such as two imports of one buffer.

    Each address has one storage as its *keeper*, on which the others record their uses too.
    The caller holds the device's lock, except for `drop`.
    """

    def __init__(self) -> None:
        # The keepers, which were imported or exported. Launches ask if there are any, which a WeakSet is slow to say.
        self.visible: set[weakref.ref[Any]] = set()
        self._keepers: IntervalMap[weakref.ref[Any]] = IntervalMap()
        self._vacated: deque[tuple[int, int]] = deque()
        self._dropped: deque[tuple[Any, int, int, Any]] = deque()
        self._leases: list[_Lease] = []

    def drop(self, owner: Any, low: int, high: int, uses: Any) -> None:
        """Note that an import has died. This is called by a finaliser, which may not call the driver."""
        if owner is not None:
            self._dropped.append((owner, low, high, uses))

    @property
    def has_leases(self) -> bool:
        return bool(self._dropped or self._leases)

    def end_leases(self) -> None:
        while self._dropped:
            owner, low, high, uses = self._dropped.popleft()
            self._leases.append(_Lease(owner, low, high, [queue.position() for queue in {use.queue for use in uses}]))
        done = 0
        while done < len(self._leases) and all(marker.is_reached() for marker in self._leases[done].markers):
            done += 1
        del self._leases[:done]

    def export(self, storage: Any) -> None:
        if not storage.is_foreign and weakref.ref(storage) not in self.visible:
            self._keep(storage, storage.address, storage.address + storage.nbytes)

    def link(self, storage: Any, queue: Any) -> None:
        """Set a new import's `twins` to the keepers of its memory, and order `queue` after dead imports' work on it."""
        if storage.owner is None and not self.visible:
            return
        low, high = storage.address, storage.address + storage.nbytes
        pieces = [(start, end, keeper() if keeper else None) for start, end, keeper in self._keepers.pieces(low, high)]
        storage.twins = tuple(dict.fromkeys(keeper for _, _, keeper in pieces if keeper))
        if storage.owner is None:
            return  # lent for one launch, on its own library's stream
        for start, end, keeper in pieces:
            if not keeper:
                self._keep(storage.twins[0] if storage.twins else storage, start, end)
        self.end_leases()
        for lease in self._leases:
            if max(low, lease.low) < min(high, lease.high):
                for marker in lease.markers:
                    queue.device.order(queue, marker)

    def _keep(self, storage: Any, low: int, high: int) -> None:
        """Make `storage` the keeper of a range. It merges with adjacent ones, so that the map stays small."""
        for segment in self._keepers.overlapping(low - 1, high + 1):
            if segment.value() is storage:
                low, high = min(low, segment.low), max(high, segment.high)
        self._forget_dead_keepers()
        vacated = self._vacated
        self._keepers.assign(low, high, weakref.ref(storage, lambda _: vacated.append((low, high))))
        self.visible.add(weakref.ref(storage, self.visible.discard))

    def _forget_dead_keepers(self) -> None:
        while self._vacated:
            for low, high, keeper in self._keepers.overlapping(*self._vacated.popleft()):
                if keeper() is None:
                    self._keepers.assign(low, high, None)

"""Memory that another library can reach. It is known by address, because two imports of one buffer are one memory."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple


class _Lease(NamedTuple):
    """Keeps an owner alive until our work on its memory has ended."""

    owner: Any
    low: int
    high: int
    markers: list[Any]


class Imports:
    """The caller holds the device's lock, except for `drop`."""

    def __init__(self) -> None:
        self.visible: weakref.WeakSet[Any] = weakref.WeakSet()  # imported and exported storages
        self._dropped: deque[tuple[Any, int, int, Any]] = deque()
        self._leases: list[_Lease] = []

    def drop(self, owner: Any, low: int, high: int, uses: Any) -> None:
        """For a finaliser, which may not call the driver."""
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

    def link(self, storage: Any, queue: Any) -> None:
        """Introduce a new import, which `queue` will use first, to the earlier ones of the same memory."""
        low, high = storage.address, storage.address + storage.nbytes
        twins = [old for old in self.visible if max(low, old.address) < min(high, old.address + old.nbytes)]
        storage.twins = tuple(twins)
        if storage.owner is None:
            return  # lent for one launch, on its own library's stream
        if not any(old.address <= low and high <= old.address + old.nbytes for old in twins):
            self.visible.add(storage)
        self.end_leases()
        for lease in self._leases:
            for marker in lease.markers if max(low, lease.low) < min(high, lease.high) else ():
                queue.device.order(queue, marker)

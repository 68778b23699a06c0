"""Counts the owners of a storage.

Each tensor that a user can reach holds a `Handle`, and its views hold the same one. Work in flight holds none, and nor
do the views that an operation makes for itself, so neither ever looks like an owner.
"""

from __future__ import annotations

import gc
import sys
import weakref
from types import SimpleNamespace
from typing import Any

from tilewright.errors import OwnershipError
from tilewright.runtime.storage import Storage


class Handle:
    """The handle of a read-only alias or of an export keeps the plain one alive, as its `parent`."""

    __slots__ = ("__weakref__", "parent")
    parent: Handle | None


def _existing_or_new(reference: Any, parent: Handle | None) -> Handle:
    """Return the handle behind a weak reference, or a new one if it has died or was never made."""
    handle = reference() if reference else None
    if handle is None:
        handle = Handle()
        handle.parent = parent
    return handle


def share(storage: Storage, parent: Handle | None) -> Handle | None:
    """Return the handle for a read-only alias, or None if another library could write this memory."""
    with storage.device.lock:
        if storage.is_foreign or (storage.export and storage.export() is not None):
            return None
        handle = _existing_or_new(storage.share, parent)
        storage.share = weakref.ref(handle)
        storage.writable_on = None
        return handle


def export(storage: Storage, parent: Handle | None, *, for_ever: bool = False) -> Handle | None:
    """Return the handle for another library to hold, or None if that could change a shared tensor."""
    with storage.device.lock:
        if storage.is_shared():
            return None
        handle = _existing_or_new(storage.export, parent)
        if for_ever:  # nothing will tell us when the other library is done
            storage.export = lambda: handle
        elif not storage.export or storage.export() is None:
            storage.export = weakref.ref(handle)
        return handle


def refuse_unless_sole_owner(tensor: Any, storage: Storage) -> None:
    if storage.is_foreign:
        raise OwnershipError("another library holds this memory, so it cannot be moved; move a copy")
    if storage.is_shared():
        raise OwnershipError("this tensor is shared, so it cannot be moved; drop what share() gave, or move a copy")
    if _holders(tensor) > _ONE_HOLDER:
        gc.collect()
    if _holders(tensor) > _ONE_HOLDER:
        raise OwnershipError("moving a tensor needs the only handle, but this one is shared with a view or an export")


def _holders(tensor: Any) -> int:
    """Count a handle's holders by Python's reference count, so that making a view costs nothing extra."""
    return sys.getrefcount(tensor._handle)


_ONE_HOLDER = _holders(SimpleNamespace(_handle=Handle()))

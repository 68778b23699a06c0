"""The memory through which the blocks of a split loop pass their sums.

A launch leaves its workspace's counters at zero again, so launches that never overlap can share one. Each stream has
its own, and so has each stream of another library's capture, until that library destroys the graph.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

from tilewright.abi import COUNTERS
from tilewright.runtime import driver
from tilewright.runtime.device import Device
from tilewright.runtime.driver import check

_LEAST_BYTES = 1 << 20
_SEMAPHORE_WORDS = 8  # enough for a `sem_t`


class _Owner(NamedTuple):
    stream: int | None  # its id, since the driver reuses handles; in a capture, its handle
    capture: int | None = None


class _Workspace(NamedTuple):
    address: int
    nbytes: int


class _Loan(NamedTuple):
    """A workspace that a graph holds."""

    owner: _Owner
    workspace: _Workspace
    returned: Any  # a semaphore, which the driver posts once the graph is gone and its launches have ended


_DEFAULT_STREAM = _Owner(None)


class Workspaces:
    """The caller of each method holds the device's lock."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._current: dict[_Owner, _Workspace] = {}
        self._outgrown: list[_Workspace] = []  # which launches in flight may still use
        self._loans: list[_Loan] = []
        self._spare: list[_Workspace] = []  # which graphs have returned

    def address(self, nbytes: int, stream: int) -> int:
        """Return a workspace of at least this size, for a launch on `stream`."""
        owner = self._owner(stream) if stream else _DEFAULT_STREAM
        workspace = self._current.get(owner)
        if workspace is None or workspace.nbytes < nbytes:
            if workspace and owner.capture is None:  # first, since obtaining another may release it
                self._outgrown.append(self._current.pop(owner))
            workspace = self._obtain(nbytes)
            if owner.capture is not None:
                self._lend(owner, workspace, stream)
            self._current[owner] = workspace
        return workspace.address

    def stats(self) -> dict[str, int]:
        of_streams = [workspace for owner, workspace in self._current.items() if owner.capture is None]
        cached = sum(workspace.nbytes for workspace in (*of_streams, *self._outgrown, *self._spare))
        lent = sum(loan.workspace.nbytes for loan in self._loans)
        return {"allocated": lent, "cached": cached, "reserved": lent + cached}

    def release(self) -> None:
        """Free all that no graph holds. Freeing waits for the launches in flight."""
        self._take_back()
        of_streams = [self._current.pop(owner) for owner in list(self._current) if owner.capture is None]
        unused, self._outgrown, self._spare = [*of_streams, *self._outgrown, *self._spare], [], []
        for workspace in unused:
            with self._device.despite_capture() as api:
                check(api.cuMemFree(workspace.address))

    def _owner(self, stream: int) -> _Owner:
        if stream not in (driver.LEGACY_STREAM, driver.PER_THREAD_STREAM):
            return _identify(driver.api(), stream)  # it knows its context
        with self._device as api:
            return _identify(api, stream)

    def _obtain(self, nbytes: int) -> _Workspace:
        self._take_back()
        if fitting := [workspace for workspace in self._spare if workspace.nbytes >= nbytes]:
            self._spare.remove(found := min(fitting, key=lambda workspace: workspace.nbytes))
            return found
        size, queue = max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES), self._device.service_queue
        with self._device.despite_capture() as api:
            result = api.cuMemAlloc(size)
            if result[0] == driver.OUT_OF_MEMORY:
                self._device.empty_cache()
                result = api.cuMemAlloc(size)
            address = int(check(result))
            self._device.zero(queue.handle, address, 4 * COUNTERS)
            queue.position().wait()
        return _Workspace(address, size)

    def _lend(self, owner: _Owner, workspace: _Workspace, stream: int) -> None:
        """The driver calls back from a thread of its own, which must not need the GIL, so it calls only C."""
        semaphore = (ctypes.c_uint64 * _SEMAPHORE_WORDS).from_address(_libc().calloc(_SEMAPHORE_WORDS, 8))
        _libc().sem_init(semaphore, 0, 0)
        post = ctypes.cast(_libc().sem_post, ctypes.c_void_p).value
        with self._device.despite_capture() as api:
            graph = api.cuStreamGetCaptureInfo(stream)[3]
            flags = int(api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
            token = check(api.cuUserObjectCreate(ctypes.addressof(semaphore), api.CUhostFn(post), 1, flags))
            move = int(api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
            check(api.cuGraphRetainUserObject(graph, token, 1, move))
        self._loans.append(_Loan(owner, workspace, semaphore))

    def _take_back(self) -> None:
        for loan in [loan for loan in self._loans if _libc().sem_trywait(loan.returned) == 0]:
            self._loans.remove(loan)
            self._current.pop(loan.owner, None)
            self._spare.append(loan.workspace)
            _libc().free(loan.returned)


def _identify(api: Any, stream: int) -> _Owner:
    if check(api.cuStreamIsCapturing(stream)):
        return _Owner(stream, capture=int(api.cuStreamGetCaptureInfo(stream)[2]))
    return _Owner(int(check(api.cuStreamGetId(stream))))


@functools.cache
def _libc() -> Any:
    """Its memory outlives Python's, as a graph that is destroyed at exit may."""
    library = ctypes.CDLL(None)
    library.calloc.restype = ctypes.c_void_p
    return library

"""Checks that another library's memory covers its view of it. The library itself may free or resize that memory."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from typing import Any

import numpy as np

from tilewright.runtime.gpu import CudaDevice
from tilewright.tensors import pytorch

Span = tuple[int, int]
_MS_ASYNC = 1


class _Lender:
    """An array whose memory may shrink or move after it has been shared. `span` has its view's addresses."""

    def __init__(self, array: Any, span: Span) -> None:
        self.array, self.span = array, span
        self.check()

    def check(self) -> None:
        if self.span[0] < self.span[1]:
            require_covered(self.span, self.memory())

    def memory(self) -> Span:
        raise NotImplementedError

    def note_write(self) -> None:
        pass


class PyTorchLender(_Lender):
    def check(self) -> None:
        pytorch.refuse_while_tracing()
        super().check()

    def memory(self) -> Span:
        return _memory_of(self.array)

    def note_write(self) -> None:
        pytorch.mark_written()((self.array,))


class NumPyLender(_Lender):
    def memory(self) -> Span:
        """Follow the array's bases, and return the span of the innermost one that says where its memory is."""
        holder = innermost = self.array
        while holder is not None:
            if isinstance(holder, np.ndarray):
                innermost = holder
            last = holder
            holder = holder.obj if isinstance(holder, memoryview) else getattr(holder, "base", None)
        if isinstance(last, bytes | bytearray | mmap.mmap):
            is_closed = isinstance(last, mmap.mmap) and last.closed
            innermost = np.frombuffer(b"" if is_closed else last, np.uint8)
        elif pytorch.is_tensor(last):
            return _memory_of(last)
        return np.lib.array_utils.byte_bounds(innermost)


def _memory_of(tensor: Any) -> Span:
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    return (start, start + storage.nbytes()) if start else (0, 0)


def require_covered(span: Span, memory: Span) -> None:
    if not memory[0] <= span[0] <= span[1] <= memory[1]:
        sizes = f"its view spans {span[1] - span[0]} bytes, and its storage has {memory[1] - memory[0]}"
        cause = "It was freed or resized, or the view is wrong; pass one that holds its data"
        if memory[1] - memory[0] >= span[1] - span[0] and not memory[0] <= span[0] < memory[1]:
            sizes = "the storage has moved"
            cause = "Import it, or capture the graph, again"
        raise ValueError(f"this array's storage does not cover it: {sizes}. {cause}")


def require_mapped(span: Span, device: Any) -> None:
    """For an array of which only DLPack tells us anything, ask the system whether there is memory there at all."""
    low, high = span
    if isinstance(device, CudaDevice):
        is_mapped = device.is_mapped(low) and device.is_mapped(high - 1)
    else:
        start = low - low % mmap.PAGESIZE
        is_mapped = os.name != "posix" or _msync()(start, high - start, _MS_ASYNC) == 0
    if not is_mapped:
        raise ValueError(f"this array's storage does not cover it: {device} has no memory from {low:#x} to {high:#x}")


@functools.cache
def _msync() -> Any:
    """Return libc's `msync`, which fails on a range with an unmapped page, and otherwise has no visible effect."""
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("msync", ctypes.CDLL(None)))

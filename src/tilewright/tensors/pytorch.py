"""What we need to know about PyTorch. It is used only if the program has imported it already."""

from __future__ import annotations

import functools
import sys
from contextvars import ContextVar
from typing import Any

# Set while PyTorch traces an operator with fake tensors, to learn the shapes of its results.
TRACING: ContextVar[bool] = ContextVar("tracing", default=False)


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, getattr(sys.modules["torch"], "Tensor", ()))


def refuse_unusual(x: Any) -> None:
    if x.layout is not sys.modules["torch"].strided or x.is_neg() or x.is_conj():
        raise ValueError("a PyTorch tensor must be strided, with no pending negation or conjugation")


def plain_classes() -> dict[type, bool]:
    """Not the subclasses, whose memory may be anything or, as with fake tensors, nothing."""
    torch = sys.modules["torch"]
    return {torch.Tensor: True, torch.nn.Parameter: True}


def is_plain_on_gpu(x: Any) -> bool:
    """Whether its shape, strides, type, device and negation say everything about it."""
    return is_tensor(x) and type(x) in plain_classes() and x.is_cuda and not x.is_complex()


@functools.cache
def current_stream() -> Any:
    """A function from a device's number to its current stream's handle."""
    torch = sys.modules["torch"]
    # The private function, which Triton and TorchInductor use too, is some fifty times as fast as the public one.
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


@functools.cache
def mark_written() -> Any:
    """A function that bumps the version counters of a tuple of tensors."""
    torch = sys.modules["torch"]
    return getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


@functools.cache
def _stream(handle: int, index: int) -> Any:
    return sys.modules["torch"].cuda.current_stream(index)


def keep_for(handle: int, tensors: tuple[Any, ...]) -> None:
    """Stop PyTorch's allocator from reusing these before the current stream, which is not the default one, is done."""
    for tensor in tensors:
        tensor.record_stream(_stream(handle, tensor.get_device()))

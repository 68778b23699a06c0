"""What we need to know about PyTorch. It is used only if the program has imported it already."""

from __future__ import annotations

import functools
import sys
from contextvars import ContextVar
from typing import Any

from tilewright.runtime.recording import PyTorch
from tilewright.tensors.hooks import when_imported

# Set while PyTorch traces an operator with fake tensors, to learn the shapes of its results.
TRACING: ContextVar[bool] = ContextVar("tracing", default=False)
# The tensor classes whose memory we trust. A subclass's may be anything or, if it is fake, nothing.
PLAIN_CLASSES: dict[Any, bool] = {}
_MAKE_AN_OPERATOR = "launch the kernel in a function under tw.torch.custom_op"


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, getattr(sys.modules["torch"], "Tensor", ()))


def refuse_while_tracing() -> None:
    if sys.modules["torch"]._C._is_tracing() or (dispatch_modes()._is_in_torch_dispatch_mode and _is_making_a_graph()):
        advice = f"{_MAKE_AN_OPERATOR}, and trace with make_fx or torch.compile"
        raise TypeError(f"PyTorch is tracing, and would miss this work; {advice}")


def refuse_unusual(x: Any) -> None:
    """Refuse a tensor whose value is more than the strided memory that a kernel would see."""
    torch = sys.modules["torch"]
    refuse_while_tracing()
    if x.layout is not torch.strided or x.is_nested or x.is_neg() or x.is_conj():
        raise ValueError("a PyTorch tensor must be strided, with no pending negation or conjugation")
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        raise TypeError("a tensor inside torch.vmap or another torch.func transform has no memory of its own")
    if forward_mode()._current_level >= 0 and forward_mode().unpack_dual(x).tangent is not None:
        raise TypeError("a kernel would drop the tangent of a forward-mode dual tensor; pass its primal instead")


def address_of(x: Any) -> int:
    """Return a tensor's address. Fake, meta and distributed tensors have no memory of their own, and are refused."""
    may_lack_storage = type(x) not in PLAIN_CLASSES or x._is_zerotensor()
    if x.is_meta or (may_lack_storage and x.numel() and not _has_storage(x)):
        kind = "a meta tensor" if x.is_meta else f"this {type(x).__name__}"
        raise ValueError(f"{kind} has no memory of its own; pass a plain tensor, or {_MAKE_AN_OPERATOR}")
    return int(x.data_ptr())


def _has_storage(x: Any) -> bool:
    try:
        storage = x.untyped_storage()
        return storage.device.type != "meta" and bool(storage.data_ptr())
    except RuntimeError:
        return False


def _is_making_a_graph() -> bool:
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracer is not None and tracer.get_proxy_mode() is not None


def dispatch_modes() -> Any:
    return sys.modules["torch"].utils._python_dispatch


def forward_mode() -> Any:
    return sys.modules["torch"].autograd.forward_ad


def is_jit_tracing() -> Any:
    """A function that says whether `torch.jit.trace` is running."""
    return sys.modules["torch"]._C._is_tracing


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


def _adapt_to(torch: Any) -> None:
    PLAIN_CLASSES.update({torch.Tensor: True, torch.nn.Parameter: True})

    def start() -> None:
        PyTorch.is_capturing = torch._C._cuda_isCurrentStreamCapturing
        PyTorch.current_stream = current_stream()

    torch.cuda._lazy_call(start)  # not before PyTorch starts CUDA itself, which asking for a stream would do


when_imported("torch", _adapt_to)

"""What we need to know about PyTorch. It is used only if the program has imported it already."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Protocol

from tilewright.runtime.recording import PyTorch
from tilewright.tensors.hooks import when_imported

# Set while PyTorch traces an operator with fake tensors, to learn the shapes of its results.
TRACING: ContextVar[bool] = ContextVar("tracing", default=False)
# The tensor classes whose memory we trust. A subclass's may be anything or, if it is fake, nothing.
PLAIN_CLASSES: dict[Any, bool] = {}


class Interceptor(Protocol):
    """Takes over from host code while PyTorch traces it. A result of None or False leaves a call to the usual code."""

    def partition(self, array: Any, shape: Any, splits: Any, rows: Any) -> Any: ...
    def indices(self, function: str, array: Any, option: Any) -> Any: ...
    def launch(self, definition: Any, options: Any, grid: Any, values: list[Any]) -> bool: ...
    def launch_tuned(self, kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool: ...


class Interception:
    interceptor: Interceptor | None = None  # from `tilewright.tracing`, once PyTorch is imported


def interceptor() -> Interceptor | None:
    """Return the interceptor if PyTorch is making a graph of the Python code that runs, and otherwise None."""
    return Interception.interceptor if Interception.interceptor and _is_making_a_graph() else None


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, getattr(sys.modules["torch"], "Tensor", ()))


def is_symbolic(x: Any) -> bool:
    """Whether this is, or holds, a number that PyTorch is tracing, such as a dynamic size."""
    if isinstance(x, tuple | list):
        return any(map(is_symbolic, x))
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)


def refuse_while_tracing() -> None:
    if sys.modules["torch"]._C._is_tracing() or _is_making_a_graph():
        advice = "torch.compile, torch.export and make_fx record launches on PyTorch's own tensors"
        raise TypeError(f"PyTorch is tracing, and would miss this work; {advice}")


def refuse_unusual(x: Any) -> None:
    """Refuse a tensor whose value is more than the strided memory that a kernel would see."""
    torch = sys.modules["torch"]
    refuse_while_tracing()
    if x.layout is not torch.strided or x.is_nested or x.is_neg() or x.is_conj():
        advice = "pass its to_dense(), resolve_neg() or resolve_conj()"
        raise ValueError(f"a PyTorch tensor must be strided, with no pending negation or conjugation; {advice}")
    refuse_transformed(x)


def refuse_transformed(x: Any) -> None:
    """Refuse a tensor that carries a batch or a tangent."""
    if sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(x):
        raise TypeError("a tensor inside torch.vmap or another torch.func transform has no memory of its own")
    if forward_mode()._current_level >= 0 and forward_mode().unpack_dual(x).tangent is not None:
        raise TypeError("a kernel would drop the tangent of a forward-mode dual tensor; pass its primal instead")


def address_of(x: Any) -> int:
    """Return a tensor's address. Fake, meta and distributed tensors have no memory of their own, and are refused."""
    may_lack_storage = type(x) not in PLAIN_CLASSES or x._is_zerotensor()
    if x.is_meta or (may_lack_storage and x.numel() and not _has_storage(x)):
        kind = "a meta tensor" if x.is_meta else f"this {type(x).__name__}"
        raise ValueError(f"{kind} has no memory of its own; pass a plain tensor")
    return int(x.data_ptr())


def _has_storage(x: Any) -> bool:
    try:
        storage = x.untyped_storage()
        return storage.device.type != "meta" and bool(storage.data_ptr())
    except RuntimeError:
        return False


def _is_making_a_graph() -> bool:
    if not dispatch_modes()._is_in_torch_dispatch_mode:
        return False
    torch, tracer = sys.modules["torch"], sys.modules.get("torch.fx.experimental.proxy_tensor")
    if tracer is not None and tracer.get_proxy_mode() is not None:
        return True
    # A compiler first runs a function with no graph, to learn its results' shapes and what it writes.
    keys, mode = torch._C._TorchDispatchModeKey, torch._C._get_dispatch_mode
    is_compiling = torch._guards.TracingContext.try_get() is not None
    return mode(keys.FUNCTIONAL) is not None or (is_compiling and mode(keys.FAKE) is not None)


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


def matcher(*tensors: Any) -> Any:
    """A function that says whether other tensors are like these, or None unless these are plain ones of PyTorch's.

    It is the guard of `torch.compile`: it compares classes, dispatch keys, dtypes, devices, shapes and strides.
    """
    if not tensors or not all(type(x) in PLAIN_CLASSES for x in tensors):
        return None
    guards = sys.modules["torch"]._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def allocator(place: Any) -> Any:
    """A function from a shape, strides and a dtype to a fresh tensor on a `torch.device`."""
    torch = sys.modules["torch"]
    guards = torch._C._dynamo.guards  # Inductor's functions, which skip the dispatcher
    if place.type == "cpu":
        return guards._empty_strided_cpu
    current, ordinal, on_current = torch._C._cuda_getDevice, place.index, guards._empty_strided_cuda

    def empty(shape: Any, strides: Any, dtype: Any) -> Any:
        if current() == ordinal:
            return on_current(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=place)

    return empty


@functools.cache
def _stream(handle: int, index: int) -> Any:
    return sys.modules["torch"].cuda.current_stream(index)


def keep_for(handle: int, tensors: Iterable[Any]) -> None:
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

"""Lets one host function serve our tensors and PyTorch's: PyTorch makes and views its own, and computes nothing."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, overload

import tilewright as tw

Array = Any
Function = TypeVar("Function", bound=Callable[..., Any])


def is_pytorch(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def _is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def wants_autograd(*arrays: Any) -> bool:
    """Whether PyTorch must see this call as one operator."""
    given, torch = [x for x in arrays if is_pytorch(x)], sys.modules.get("torch")
    return bool(
        torch
        and given
        and (torch.compiler.is_compiling() or (torch.is_grad_enabled() and any(x.requires_grad for x in given)))
    )


def operators() -> Any:
    from tilewright.ops import autograd  # only now, since it imports PyTorch

    return autograd


@overload
def operation(function: Function) -> Function: ...
@overload
def operation(*, differentiable: bool) -> Callable[[Function], Function]: ...
def operation(function: Function | None = None, *, differentiable: bool = False) -> Any:
    """Other libraries' arrays become our tensors. PyTorch's stay, and may need a gradient only if there is one."""
    if function is None:
        return functools.partial(operation, differentiable=differentiable)

    def admit(x: Any) -> Any:
        if not is_pytorch(x):
            return tw.from_dlpack(x) if hasattr(type(x), "__dlpack__") and not isinstance(x, tw.Tensor) else x
        if not differentiable and x.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise TypeError(f"ops.{function.__name__} has no backward pass; detach its inputs, or use torch.no_grad()")
        return x

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if _is_compiling() and not (differentiable and any(map(is_pytorch, (*args, *options.values())))):
            return operators().outside_the_graph(run, *args, **options)
        return function(*[admit(x) for x in args], **{name: admit(x) for name, x in options.items()})

    return cast(Function, run)


def dtype_of(x: Array) -> tw.DType:
    if not is_pytorch(x) and not isinstance(x, tw.Tensor):
        raise TypeError(f"expected a tensor, not {type(x).__name__}")
    dtype = getattr(tw, str(x.dtype).removeprefix("torch."), None) if is_pytorch(x) else x.dtype
    if dtype is None:
        raise TypeError(f"{x.dtype} is not an element type")
    return dtype


def wide(dtype: tw.DType) -> tw.DType:
    """The float type that statistics are kept in."""
    return tw.float64 if dtype == tw.float64 else tw.float32


def empty(
    like: Array, shape: Sequence[int] | None = None, dtype: tw.DType | None = None, *, zeroed: bool = False
) -> Array:
    shape, dtype = tuple(like.shape if shape is None else shape), dtype or dtype_of(like)
    if not is_pytorch(like):
        return tw.empty(shape, dtype, like.device)
    return (like.new_zeros if zeroed else like.new_empty)(shape, dtype=getattr(sys.modules["torch"], dtype.name))


def strides_of(x: Array) -> tuple[int, ...]:
    return x.stride() if is_pytorch(x) else x.strides


def reshaped(x: Array, *shape: int) -> Array:
    """`x.reshape`. Where PyTorch must copy for that, it reads the storage without asking whether it is still there."""
    if type(x).__name__ in ("Tensor", "Parameter") and is_pytorch(x) and not x.is_contiguous():
        last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        if x.untyped_storage().nbytes() <= last * x.element_size():
            tw.from_dlpack(x)  # raises the error that a launch would
    return x.reshape(shape)


def as_rows(x: Array) -> Array:
    """A matrix with a row for each run along the last axis."""
    require(dtype_of(x) and x.ndim, "this needs a tensor with at least one axis")
    return reshaped(x, math.prod(x.shape[:-1]), x.shape[-1])


def swapped(x: Array, axis: int) -> Array:
    """`x`, or a view in which `axis` and the last have changed places."""
    require(dtype_of(x) and -x.ndim <= axis < x.ndim, f"axis {axis} is out of range for {x.ndim} axes")
    order = list(range(x.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    return x if order[-1] == x.ndim - 1 else x.permute(*order)


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_shape(name: str, x: Array | None, shape: Sequence[int]) -> None:
    if x is not None and dtype_of(x) and tuple(x.shape) != tuple(shape):
        raise ValueError(f"`{name}` must have the shape {tuple(shape)}, not {tuple(x.shape)}")


def require_floats(**named: Array) -> None:
    """They must also be of one type."""
    types = {name: dtype_of(x) for name, x in named.items()}
    if len(set(types.values())) > 1 or not all(dtype.is_float for dtype in types.values()):
        raise TypeError(f"this needs floats of one type, but {' and '.join(f'`{n}` is {t}' for n, t in types.items())}")


def require_integers(name: str, x: Array) -> None:
    if not dtype_of(x).is_integer:
        raise TypeError(f"`{name}` must hold integers, not {dtype_of(x)}")

"""`@operation`, which marks the library's public functions and imports their arguments."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import tilewright as tw
from tilewright.ops.arrays import is_pytorch

Function = TypeVar("Function", bound=Callable[..., Any])


def _is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


@overload
def operation(function: Function) -> Function: ...
@overload
def operation(*, differentiable: bool) -> Callable[[Function], Function]: ...
def operation(function: Function | None = None, *, differentiable: bool = False) -> Any:
    """Wrap a library function so that it also takes other libraries' arrays.

    DLPack arrays are imported as tensors. PyTorch tensors pass through unchanged, and unless the function is
    `differentiable`, one that requires a gradient is a TypeError.
    """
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
            from tilewright.ops.graph_break import outside_the_graph  # only now, since it imports PyTorch

            return outside_the_graph(run, *args, **options)
        return function(*[admit(x) for x in args], **{name: admit(x) for name, x in options.items()})

    run.__module__ = "tilewright.ops"  # so that pickles name nothing internal
    return cast(Function, run)

"""Kernels as PyTorch operators."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.tensors.pytorch import TRACING

__all__ = ["custom_op"]


def custom_op(
    name: str | Callable[..., Any] | None = None,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., Any] | None = None,
) -> Any:
    """Make a PyTorch operator of a function that launches kernels. It works under `torch.compile` and in CUDA graphs.

    The function has type annotations, and makes its results with PyTorch, for example with `torch.empty_like`. To learn
    their shapes, PyTorch runs it on fake tensors, and then its launches are skipped.

    `name` is "namespace::name", and by default comes from the function's. `backward(ctx, *gradients)` and
    `setup_context(ctx, inputs, output)` are as in `torch.library`; without the second, `ctx.saved_tensors` has the
    tensor inputs and `ctx.constants` the others. The result also has `register_autograd` and `register_fake`.
    """
    if callable(name):
        name, fn = None, name
    if fn is None:
        return functools.partial(
            custom_op, name, mutates_args=mutates_args, backward=backward, setup_context=setup_context
        )
    function = fn
    if not name:
        name = "tilewright::" + re.sub(r"\W+", "_", f"{fn.__module__}_{fn.__qualname__}", flags=re.ASCII).strip("_")
    operator = torch.library.custom_op(name, function, mutates_args=mutates_args)

    @operator.register_fake
    def shapes_only(*args: Any, **options: Any) -> Any:
        token = TRACING.set(True)
        try:
            return function(*args, **options)
        finally:
            TRACING.reset(token)

    if backward is not None:
        operator.register_autograd(backward, setup_context=setup_context or _save_inputs)
    return operator


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, torch.Tensor)))
    ctx.constants = tuple(x for x in inputs if not isinstance(x, torch.Tensor))

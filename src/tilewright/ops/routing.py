"""Chooses how a call reaches its kernels, now that PyTorch is there. Importing this imports PyTorch.

An eager call on ordinary tensors goes straight to them, by way of an `autograd.Function` if it needs a gradient. Only
what a tracer, a transform or a tensor subclass must see goes through the dispatcher, which takes several times as long.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled
from torch._C import _are_functorch_transforms_active, _has_storage, _is_any_autocast_enabled, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from tilewright.ops.autocast import cast, devices_of
from tilewright.ops.autograd import differentiable
from tilewright.ops.declaration import Operator
from tilewright.ops.registration import register

_PLAIN = {torch.Tensor, torch.nn.Parameter}


def connect(operator: Operator) -> None:
    operator.call = _router(operator, register(operator))


def _router(operator: Operator, dispatch: Callable[..., Any]) -> Callable[..., Any]:
    run, count = operator.run, operator.tensor_count
    rule = operator.autocast if operator.autocast and devices_of(operator.autocast) else None
    apply = run if operator.is_constant else differentiable(operator, in_dispatcher=False)

    def are_pytorchs(args: tuple[Any, ...]) -> bool:
        return all(x is None or isinstance(x, torch.Tensor) for x in args[:count])

    def lack_storage(args: tuple[Any, ...]) -> bool:
        """Nothing else gives away the wrappers of `is_grads_batched`, or those of a `torch.func` that has ended."""
        for x in args[:count]:  # noqa: SIM110, since a generator is slower
            if x is not None and not _has_storage(x):
                return True
        return False

    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            if are_pytorchs(args):
                return dispatch(*args)
            from tilewright.ops.graph_break import outside_the_graph  # only now, since it imports Dynamo

            return outside_the_graph(operator.call_on_arrays, *args)
        wants_grad = False
        for x in args[:count]:
            if type(x) in _PLAIN:
                if x.requires_grad:
                    wants_grad = True
            elif x is not None:
                is_subclass = isinstance(x, torch.Tensor) and are_pytorchs(args)
                return dispatch(*args) if is_subclass else operator.call_on_arrays(*args)
        if (
            _python_dispatch._is_in_torch_dispatch_mode
            or forward_ad._current_level >= 0
            or _are_functorch_transforms_active()
            or _is_tracing()
        ):
            return dispatch(*args)
        if rule is not None and _is_any_autocast_enabled():
            args = cast(rule, args)
        if wants_grad and is_grad_enabled():
            if operator.refuses_gradients:
                operator.refuse_gradient()
            return dispatch(*args) if lack_storage(args) else apply(*args)
        try:
            return run(*args)
        except (TypeError, ValueError, RuntimeError):  # rare, so not worth asking beforehand
            if not lack_storage(args):
                raise
        return dispatch(*args)

    return call

"""Chooses how a call reaches its kernels, now that PyTorch is there. Importing this imports PyTorch.

An eager call on ordinary tensors goes straight to them, by way of an `autograd.Function` if it needs a gradient. Only
what a tracer, a transform or a tensor subclass must see goes through the dispatcher, which takes several times as long.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from tilewright.launch.tapes import taped
from tilewright.ops.autocast import cast, devices_of
from tilewright.ops.autograd import differentiable
from tilewright.ops.declaration import Operator
from tilewright.ops.host_data import beside_pytorch
from tilewright.ops.memo import new_memo
from tilewright.ops.registration import register

# Written out for each operator, since `*args` and a loop over them would take half as long again.
# Only a lack of storage gives away the wrappers of `is_grads_batched`, and those of a `torch.func` that has ended.
_CALL = """
def call({args}):
    if is_dynamo_compiling() or not ({are_plain}):
        return call_on_others({args})
    if modes._is_in_torch_dispatch_mode or forward_ad._current_level >= 0 or is_transforming() or is_tracing():
        return dispatch({args})
    if {has_autocast} and is_any_autocast_enabled():
        {args} = cast(rule, ({args}))
    if ({require_grad}) and is_grad_enabled():
        return apply({args}) if {have_storage} else dispatch({args})
    try:
        return run({args})
    except (TypeError, ValueError, RuntimeError):
        if {have_storage}:
            raise
    return dispatch({args})
"""
_NAMES = {
    "PLAIN": {torch.Tensor, torch.nn.Parameter},
    "cast": cast,
    "forward_ad": forward_ad,
    "has_storage": torch._C._has_storage,
    "is_any_autocast_enabled": torch._C._is_any_autocast_enabled,
    "is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
    "is_grad_enabled": torch.is_grad_enabled,
    "is_tracing": torch._C._is_tracing,
    "is_transforming": torch._C._are_functorch_transforms_active,
    "modes": _python_dispatch,
}


def connect(operator: Operator) -> None:
    """Register the operator, and give it a `call` that knows PyTorch."""
    operator.run_on_pytorch = taped(operator.run, operator.tensor_count, new_memo())
    dispatch = register(operator)
    tensors = operator.parameters[: operator.tensor_count]

    def each(test: str, if_absent: str) -> list[str]:
        return [f"({{0}} {if_absent} {test})".format(x) if x in operator.optional else test.format(x) for x in tensors]

    source = _CALL.format(
        args=", ".join(operator.parameters) + ",",
        are_plain=" and ".join(each("type({0}) in PLAIN", "is None or")),
        have_storage=" and ".join(each("has_storage({0})", "is None or")),
        require_grad=not operator.is_constant and " or ".join(each("{0}.requires_grad", "is not None and")),
        has_autocast=bool(operator.autocast and devices_of(operator.autocast)),
    )
    refuses = operator.refuses_gradients
    names: dict[str, Any] = _NAMES | {
        "apply": operator.refuse_gradient if refuses else differentiable(operator, in_dispatcher=False),
        "call_on_others": functools.partial(_call_on_others, operator, dispatch),
        "dispatch": dispatch,
        "rule": operator.autocast,
        "run": operator.run_on_pytorch,
    }
    exec(compile(source, f"<the call of ops.{operator.name}>", "exec"), names)
    operator.call = names["call"]


def _call_on_others(operator: Operator, dispatch: Callable[..., Any], *args: Any) -> Any:
    """For a tensor subclass, for arrays that are not PyTorch's, and for everything that Dynamo traces."""
    for i in range(operator.tensor_count):
        is_absent = args[i] is None and operator.parameters[i] in operator.optional
        if not is_absent and not isinstance(args[i], torch.Tensor):
            if not torch.compiler.is_dynamo_compiling():
                return operator.call_on_arrays(*args)
            if operator.takes_host_data and (uploaded := beside_pytorch(*args[:2])):
                return operator.call(*uploaded, *args[2:])
            from tilewright.ops.graph_break import outside_the_graph  # only now, since it imports Dynamo

            return outside_the_graph(operator.call_on_arrays, *args)
    return dispatch(*args)

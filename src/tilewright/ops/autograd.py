"""An operator's node in PyTorch's autograd. Importing this imports PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import unwrap_if_dead

from tilewright.ops.declaration import Operator


def owned(result: Any) -> Any:
    """Make autograd forget that a result is a view of a temporary, or it would forbid changing it in place."""
    if type(result) is tuple:
        return tuple([x.detach() if x is not None and x._is_view() else x for x in result])
    return result.detach() if result._is_view() else result


def differentiable(operator: Operator, *, in_dispatcher: bool) -> Callable[..., Any]:
    """Return the `apply` of an `autograd.Function` for the operator.

    In the dispatcher it takes one more argument, a function that goes on below autograd. It then acts on one level of
    `torch.func`, as the autograd kernel of a built-in operator does.
    """
    run, keep, gradients, count = operator.run_on_pytorch, operator.keep, operator.backward, operator.tensor_count
    has_extras = operator.result_count > 1 and gradients is not None
    leading = operator.differentiable_results
    nothing = (None,) * (len(operator.parameters) + 1)  # PyTorch ignores a None too many

    def forward(ctx: Any, *args: Any) -> Any:
        if in_dispatcher:
            args, below = args[:-1], args[-1]
            result = owned(below(*args))
            ctx.set_materialize_grads(False)  # so that `jvp` sees which arguments have no tangent
            if operator.linear_in:
                ctx.save_for_forward(*args[:count])
        else:
            result = owned(run(*args))
        ctx.options = args[count:]
        if gradients is not None:
            ctx.save_for_backward(*(args[:count] if keep is None else keep(ctx, result, *args)))
        if has_extras:
            ctx.mark_non_differentiable(*result[leading:])
            ctx.set_materialize_grads(False)
        return result

    def backward(ctx: Any, *grads: Any) -> Any:
        if gradients is None:
            operator.refuse_gradient()
        if grads[0] is None and all(grad is None for grad in grads[:leading]):
            return nothing
        given = *grads[:leading], *ctx.saved_tensors
        if in_dispatcher:  # `torch.func.vjp` has left its level by now
            given = tuple(x if x is None else unwrap_if_dead(x) for x in given)
        return gradients(ctx, *given, *ctx.options) + nothing

    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _tangent(operator, ctx, tangents)

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    function = type(f"Tilewright{operator.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    return super(torch.autograd.Function, function).apply  # `Function.apply` adds only what our callers have done


def _tangent(operator: Operator, ctx: Any, tangents: tuple[Any, ...]) -> Any:
    """Where an operator is linear in an argument, it maps that argument's tangent as it does the argument."""
    if operator.is_constant:
        return None
    terms = []
    for i, tangent in enumerate(tangents):
        if tangent is None:
            continue
        if i not in operator.linear_in:
            name = operator.parameters[i]
            raise TypeError(f"ops.{operator.public_name} has no forward-mode derivative, and `{name}` has a tangent")
        args = [*ctx.saved_tensors, *ctx.options]
        args[i] = tangent
        terms.append(operator.call(*args))
    return functools.reduce(torch.add, terms)

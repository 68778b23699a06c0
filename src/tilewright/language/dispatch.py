"""Lets one name serve tiles in a kernel and tensors on the host."""

import functools
import inspect
from typing import Any, cast

from tilewright.language.trace import ACTIVE, Function
from tilewright.on_host import OnHost


def on_tensors(function: Function) -> Function:
    """Given a tensor first, call its method of the same name."""

    @functools.wraps(function)
    def dispatch(x: Any, *args: Any, **options: Any) -> Any:
        if isinstance(x, OnHost):
            return getattr(x, function.__name__)(*args, **options)
        return function(x, *args, **options)

    return cast(Function, dispatch)


def also_on_tensors(function: Function) -> Function:
    """Given a tensor, alone or in a list or a tuple, call the function of the same name in `tensor_ops.methods`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def dispatch(*args: Any, **options: Any) -> Any:
        for given in (*args, *options.values()):
            for x in given if isinstance(given, list | tuple) else [given]:
                if isinstance(x, OnHost):
                    bound = signature.bind(*args, **options)
                    bound.apply_defaults()
                    return x._call(function.__name__, *bound.arguments.values())
        if ACTIVE.get() is None:
            advice = "make one with tw.tensor or tw.from_dlpack, and pass several in a list"
            raise TypeError(f"outside a kernel, tw.{function.__name__} needs a tensor; {advice}")
        return function(*args, **options)

    return cast(Function, dispatch)


def elementwise_on_tensors(function: Function) -> Function:
    """Given any tensor, run the function on every element, in one kernel."""
    parameters = inspect.signature(function).parameters
    is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())

    @functools.wraps(function)
    def dispatch(*operands: Any) -> Any:
        if len(operands) != len(parameters) and not is_variadic:
            call = f"tw.{function.__name__}({', '.join(parameters)})"
            error = arity_error(call, len(parameters), len(operands))
            if function.__name__ == "where" and len(operands) == 1 and isinstance(operands[0], OnHost):
                error = TypeError(f"{error}; tw.nonzero(mask) gives the positions of the true elements")
            raise error
        for operand in operands:
            if isinstance(operand, OnHost):
                return operand._map(function, *operands)
        return function(*operands)

    return cast(Function, dispatch)


def arity_error(call: str, expected: int, given: int) -> TypeError:
    noun = "arguments" if expected > 1 else "argument"
    return TypeError(f"{call} takes {expected} {noun}, not {given}")

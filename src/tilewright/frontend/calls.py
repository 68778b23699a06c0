"""Decides what a call in a kernel means: a part of the language, a constant, or a function to inline."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import CompileError
from tilewright.frontend import library
from tilewright.frontend.frames import Closure
from tilewright.frontend.guards import Surroundings, admit
from tilewright.frontend.merging import Variables
from tilewright.frontend.source import find_source
from tilewright.language import composite, functions, operands, trace


def resolve(function: Any, args: tuple[Any, ...], surroundings: Surroundings) -> Closure | Callable[..., Any]:
    """A closure to inline, or something to call now."""
    if isinstance(function, Closure):
        return function
    module = getattr(function, "__module__", None) or ""
    if not callable(function):
        raise CompileError(f"{operands.name_of(function)} cannot be called")
    if isinstance(function, dtypes.DType) or (isinstance(function, type) and issubclass(function, np.generic)):
        return functools.partial(composite.construct, dtypes.as_dtype(function))
    if inspect.isroutine(function) or isinstance(function, type):
        tables = (trace.KERNEL_MEANINGS, library.ALWAYS, library.ON_TILES if library.is_symbolic(args) else {})
        for table in tables:
            if function in table:
                return table[function]
    if (
        module == "_operator"
        or module == "tilewright.dtypes.composites"
        or (module.startswith("tilewright.language") and inspect.isroutine(function))
    ):
        return function
    if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_fields"):
        return function
    name = getattr(function, "__name__", type(function).__name__)
    if library.is_pure(function):
        if library.is_symbolic(args) and not isinstance(getattr(function, "__self__", None), dict):
            advice = f"Use tw.{name}." if hasattr(functions, name) else "Use the tw function of the same meaning."
            raise CompileError(f"`{name}` works only on constants in a kernel", advice)
        return lambda *args, **options: _settled(function(*args, **options), name)
    package = module.partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("numpy", "torch", "cupy", "jax")
    ours = package == "tilewright" and not module.startswith(("tilewright.ops", "tilewright.tensor_ops"))
    if isinstance(function, FunctionType) and not foreign and not ours:
        return closure_of(function, surroundings)
    raise CompileError(
        f"a kernel cannot call `{name}`", "It can call tw and math functions, and plain Python functions."
    )


def unwrap(function: Any, args: tuple[Any, ...], options: Variables) -> tuple[Any, tuple[Any, ...], Variables]:
    """See through partial application, users' bound methods and users' callable objects."""
    while True:
        if isinstance(function, functools.partial):
            function, args, options = function.func, (*admit(function.args, "it"), *args), function.keywords | options
        elif isinstance(function, MethodType) and not _is_ours(function):
            function, args = function.__func__, (function.__self__, *args)
        elif isinstance(getattr(type(function), "__call__", None), FunctionType) and not _is_ours(function):  # noqa: B004
            function, args = type(function).__call__, (function, *args)
        else:
            return function, args, options


def _is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("tilewright.")


def _settled(result: Any, name: str) -> Any:
    if isinstance(result, Iterator) or type(result).__name__.startswith("dict_"):
        return library.items_of(result)
    if isinstance(result, np.ndarray):
        raise CompileError(
            f"`{name}` makes a NumPy array, which a kernel cannot hold", "Make a tile with tw functions."
        )
    return admit(result, name)


def closure_of(function: FunctionType, surroundings: Surroundings) -> Closure:
    surroundings.attribute(function, "__code__")
    defaults = admit(surroundings.attribute(function, "__defaults__") or (), function.__name__)
    keyword_defaults = function.__kwdefaults__ and surroundings.attribute(function, "__kwdefaults__")
    return Closure(find_source(function), function, defaults, keyword_defaults or {})


def bind(closure: Closure, args: tuple[Any, ...], options: Variables) -> Variables:
    """The variables that a call starts with."""
    spec: ast.arguments = closure.source.node.args
    kind, empty = inspect.Parameter, inspect.Parameter.empty
    positional = [(arg, kind.POSITIONAL_ONLY) for arg in spec.posonlyargs]
    ordered: list[tuple[ast.arg, Any]] = [*positional, *((arg, kind.POSITIONAL_OR_KEYWORD) for arg in spec.args)]
    defaults = dict(zip((arg.arg for arg, _ in reversed(ordered)), reversed(closure.defaults), strict=False))
    ordered += [(spec.vararg, kind.VAR_POSITIONAL)] if spec.vararg else []
    ordered += [(arg, kind.KEYWORD_ONLY) for arg in spec.kwonlyargs]
    ordered += [(spec.kwarg, kind.VAR_KEYWORD)] if spec.kwarg else []
    defaults |= closure.keyword_defaults
    signature = inspect.Signature([kind(arg.arg, how, default=defaults.get(arg.arg, empty)) for arg, how in ordered])
    try:
        bound = signature.bind(*args, **options)
    except TypeError as error:
        raise CompileError(f"cannot call {closure!r}, which takes {signature}: {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)

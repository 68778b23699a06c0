"""Decides what a call in a kernel means: a part of the language, a constant, or a function to inline."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import CompileError
from tilewright.frontend import constants, library, maths
from tilewright.frontend.constants import admit
from tilewright.frontend.frames import Closure
from tilewright.frontend.guards import Surroundings, is_kernel_value
from tilewright.frontend.merging import Variables
from tilewright.frontend.source import find_source
from tilewright.language import conversions, operands, trace

_WRITTEN_ON_TILES = ("tilewright.language", "tilewright.array_api.elementwise")  # these are called, not inlined
_INLINED = ("tilewright.ops", "tilewright.tensor_ops", "tilewright.array_api.kernels")  # as a user's code is


def resolve(function: Any, args: tuple[Any, ...], surroundings: Surroundings) -> Closure | Callable[..., Any]:
    """Turn the callee into a closure to inline, or into something to call now. `args` includes keywords' values."""
    if isinstance(function, Closure):
        return function
    module = getattr(function, "__module__", None) or ""
    if not callable(function):
        raise CompileError(f"{operands.name_of(function)} cannot be called")
    if isinstance(function, dtypes.DType) or (isinstance(function, type) and issubclass(function, np.generic)):
        return functools.partial(conversions.construct, dtypes.as_dtype(function))
    if inspect.isroutine(function) or isinstance(function, type):
        on_tiles = (library.ON_TILES, maths.ON_TILES) if library.is_symbolic(args) else ()
        for table in (trace.KERNEL_MEANINGS, library.ALWAYS, maths.ALWAYS, *on_tiles):
            if function in table:
                return table[function]
    if (
        module == "_operator"
        or module == "tilewright.dtypes.composites"
        or (module.startswith(_WRITTEN_ON_TILES) and inspect.isroutine(function))
    ):
        return functools.partial(_call_natively, function, surroundings)
    if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_fields"):
        return functools.partial(_make_named_tuple, function, surroundings)
    name = getattr(function, "__name__", type(function).__name__)
    if library.is_pure(function):
        if library.is_symbolic(args) and not isinstance(getattr(function, "__self__", None), dict):
            raise CompileError(f"`{name}` works only on constants in a kernel", _in_place_of(name))
        return functools.partial(_call_pure, function, surroundings)
    package = module.partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("numpy", "torch", "cupy", "jax")
    if isinstance(function, FunctionType) and not foreign and not _is_ours(function):
        return closure_of(function, surroundings)
    raise CompileError(
        f"a kernel cannot call `{name}`", "It can call the tw functions for kernels, math, and plain Python functions."
    )


def host_only(function: Any) -> CompileError | None:
    """Make the error for a call of one of the functions that work on tensors, streams and the like."""
    if not inspect.isfunction(function) or function in trace.KERNEL_MEANINGS:
        return None
    exporters = (vars(sys.modules[name]) for name in ("tilewright", "tilewright.ops") if name in sys.modules)
    is_public = any(names.get(function.__name__) is function for names in exporters)
    if not is_public or function.__module__.startswith("tilewright.language"):
        return None
    advice = "Call it before the launch. A tensor reaches a kernel as a tw.In parameter."
    return CompileError(f"a kernel cannot call `{function.__name__}`, which works only on the host", advice)


def _in_place_of(name: str) -> str:
    """Give advice for a function of Python's or NumPy's that was given a run-time value."""
    ours = getattr(sys.modules["tilewright"], name, None)
    if inspect.isfunction(ours) and not host_only(ours):
        return f"Use tw.{name}."
    return "tilewright has no function of that name. Compute it from those it has, in a plain Python function."


def _call_natively(function: Any, surroundings: Surroundings, /, *args: Any, **options: Any) -> Any:
    """The language's functions inline the callables that they are given, and may read any other operand."""
    given = (*args, *options.values())
    read = functools.partial(function, *args, **options)
    if function.__module__ == "_operator":
        constants.note_comparison(*given)
    return surroundings.result_of(read, given, (x for x in constants.contents(given) if not callable(x)))


def _make_named_tuple(kind: Any, surroundings: Surroundings, /, *args: Any, **options: Any) -> Any:
    made = kind(*args, **options)
    if any("_fields" not in vars(base) and "__new__" in vars(base) for base in kind.__mro__[:-2]):
        surroundings.repeat(functools.partial(kind, *args, **options), made, (args, options))
    elif len(args) + len(options) < len(made):
        surroundings.attribute(kind.__new__, "__defaults__")
    return made


def _call_pure(function: Any, surroundings: Surroundings, /, *args: Any, **options: Any) -> Any:
    owner = getattr(function, "__self__", None)
    name = function.__name__
    # A dict only hands its values on. Other functions may look at all of theirs, or call them.
    if isinstance(owner, dict):
        inspected = [owner, *constants.contents(args[:1])]
    else:
        inspected = [*constants.contents((owner, args, options))]
    constants.note_comparison(owner, args)

    def read() -> Any:
        result = function(*args, **options)
        is_lazy = isinstance(result, Iterator) or type(result).__name__.startswith(("dict_", "odict_"))
        return library.listed(result) if is_lazy else result

    result = surroundings.result_of(read, (args, options), inspected)
    if not isinstance(owner, dict) and (called := [x for x in inspected if _is_users_code(x)]):
        surroundings.repeat(read, result, (args, options))
        for each in called:
            constants.key_by_identity(each)
    if isinstance(result, np.ndarray) and not isinstance(owner, dict):
        raise CompileError(
            f"`{name}` makes a NumPy array, which a kernel cannot hold", "Make a tile with tw functions."
        )
    return admit(result, name)


def _is_users_code(value: Any) -> bool:
    return isinstance(value, FunctionType | functools.partial) and not _is_ours(value)


def unwrap(
    function: Any, args: tuple[Any, ...], options: Variables, surroundings: Surroundings
) -> tuple[Any, tuple[Any, ...], Variables]:
    """See through partial application, users' bound methods and users' callable objects."""
    while True:
        if isinstance(function, functools.partial):
            read = getattr if is_kernel_value(function) else surroundings.attribute
            given = constants.admit_keywords(read(function, "keywords"))
            args = (*admit(read(function, "args"), "it"), *args)
            options = given | options
            function = function.func
        elif isinstance(function, trace.Helper):
            function = function.__wrapped__
        elif isinstance(function, MethodType) and not _is_ours(function):
            args = (function.__self__, *args)
            function = function.__func__
        elif isinstance(getattr(type(function), "__call__", None), FunctionType) and not _is_ours(function):  # noqa: B004
            args = (function, *args)
            function = surroundings.attribute(type(function), "__call__")
        else:
            return function, args, options


def _is_ours(function: Any) -> bool:
    """The library and the tensors' kernels are written as a user's are, so they do not count."""
    module = str(getattr(function, "__module__", ""))
    return module.startswith("tilewright.") and not module.startswith(_INLINED)


def closure_of(function: FunctionType, surroundings: Surroundings) -> Closure:
    code = surroundings.attribute(function, "__code__")
    given, names = surroundings.attribute(function, "__defaults__") or (), code.co_varnames[: code.co_argcount]
    defaults = tuple(map(admit, reversed(given), reversed(names)))[::-1]
    keyword_defaults = {}
    if function.__kwdefaults__:
        keyword_defaults = constants.admit_keywords(surroundings.attribute(function, "__kwdefaults__"))
    return Closure(find_source(function), function, defaults, keyword_defaults)


def bind(closure: Closure, args: tuple[Any, ...], options: Variables) -> Variables:
    """Match a call's arguments to the parameters, and return the variables that the callee starts with."""
    signature = _signature_of(closure)
    try:
        bound = signature.bind(*args, **options)
    except TypeError as error:
        raise CompileError(f"cannot call {closure!r}, which takes {signature}: {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _signature_of(closure: Closure) -> Signature:
    spec: ast.arguments = closure.source.node.args
    positional = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
    defaults = dict(zip(reversed(positional), reversed(closure.defaults), strict=False)) | closure.keyword_defaults
    groups = {
        Parameter.POSITIONAL_ONLY: spec.posonlyargs,
        Parameter.POSITIONAL_OR_KEYWORD: spec.args,
        Parameter.VAR_POSITIONAL: [spec.vararg] if spec.vararg else [],
        Parameter.KEYWORD_ONLY: spec.kwonlyargs,
        Parameter.VAR_KEYWORD: [spec.kwarg] if spec.kwarg else [],
    }
    parameters = [
        Parameter(arg.arg, kind, default=defaults.get(arg.arg, Parameter.empty))
        for kind, group in groups.items()
        for arg in group
    ]
    return Signature(parameters)

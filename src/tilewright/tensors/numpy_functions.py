"""Runs NumPy's functions on tensors. Most get copies on the host, and what they write there is copied back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.tensors.reading import Reading

Function = Callable[..., Any]

# These answer from a tensor's attributes, or with its views and operators.
_TAKE_TENSORS = {
    np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.real, np.imag, np.flip, np.isreal, np.trim_zeros,
}  # fmt: skip
_WRITE_FIRST_ARGUMENT: dict[Function, str] = {
    np.copyto: "dst", np.put: "a", np.putmask: "a", np.place: "arr", np.put_along_axis: "arr", np.fill_diagonal: "a",
}  # fmt: skip
_ORDERED: dict[Function, str] = {
    np.min: "min", np.amin: "min", np.max: "max", np.amax: "max", np.argmin: "argmin", np.argmax: "argmax",
}  # fmt: skip
_REDUCTIONS: dict[Function, str] = {np.sum: "sum", np.prod: "prod", np.mean: "mean", np.any: "any", np.all: "all"}
_REDUCTIONS.update(_ORDERED)
_PLAIN_ARRAYS = np.ndarray.__array_function__


def call(function: Function, types: Collection[Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if not all(issubclass(kind, Reading) or kind.__array_function__ is _PLAIN_ARRAYS for kind in types):
        return NotImplemented  # the other library's turn
    undispatched = inspect.unwrap(function)
    if function in _TAKE_TENSORS:
        return undispatched(*args, **options)
    if function is np.result_type:
        return function(*(x.dtype.numpy if isinstance(x, Reading) else x for x in args))
    if function in (np.shares_memory, np.may_share_memory) and all(isinstance(x, Reading) for x in args[:2]):
        return args[0]._overlaps(args[1])
    if function in _REDUCTIONS and _reduces_on_device(function, args, options):
        axis = args[1] if len(args) > 1 else options.get("axis")
        return _reduce(_REDUCTIONS[function], args[0], axis, options.get("keepdims", False))
    return _on_host(undispatched, args, options, _target(function, args, options))


def _reduces_on_device(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    given = {key for key, value in options.items() if value is not None or key not in ("dtype", "out")}
    if len(args) not in (1, 2) or not given <= {"axis", "keepdims"} or type(options.get("keepdims", False)) is not bool:
        return False
    x = args[0]
    return x.ndim > 0 and dtypes.is_numeric(x.dtype) and not (x.dtype.kind == "complex" and function in _ORDERED)


def _reduce(name: str, x: Any, axis: Any, keepdims: bool) -> Any:
    """Reduce on the device, in NumPy's types. The array API's are the same, except for the mean of integers."""
    xp = x.__array_namespace__()
    if name == "mean" and x.dtype.kind in ("bool", "int", "uint"):
        totals = xp.sum(x, axis=axis, dtype=dtypes.float64, keepdims=keepdims).numpy()
        return totals / (x.size // max(totals.size, 1))
    return getattr(xp, name)(x, axis=axis, keepdims=keepdims).numpy()[()]


def _target(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return the argument that this call writes, or None."""
    if function is np.nan_to_num:
        return None if _argument(args, options, 1, "copy", True) else _argument(args, options, 0, "x")
    if function in _WRITE_FIRST_ARGUMENT:
        return _argument(args, options, 0, _WRITE_FIRST_ARGUMENT[function])
    return _argument(args, options, _position_of_out(function), "out")


def _argument(args: tuple[Any, ...], options: dict[str, Any], at: int | None, name: str, default: Any = None) -> Any:
    return args[at] if at is not None and at < len(args) else options.get(name, default)


@functools.cache
def _position_of_out(function: Function) -> int | None:
    if function in (np.dot, np.concatenate):  # older releases give functions in C no signature
        return 2
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return None
    is_positional = "out" in parameters and parameters["out"].kind is not inspect.Parameter.KEYWORD_ONLY
    return list(parameters).index("out") if is_positional else None


def _on_host(function: Function, args: tuple[Any, ...], options: dict[str, Any], target: Any) -> Any:
    copies: dict[int, Any] = {}

    def on_host(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(on_host, value))
        if not isinstance(value, Reading):
            return value
        if id(value) not in copies:
            copies[id(value)] = value.numpy()
        return copies[id(value)]

    result = function(*on_host(args), **{key: on_host(value) for key, value in options.items()})
    for written in target if isinstance(target, tuple) else [target]:
        if id(written) in copies:
            written[...] = copies[id(written)]
            if result is copies[id(written)]:
                result = written
    return result

"""`tw.fuse`: takes a call's arguments, and finds the launches that were prepared for others like them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from tilewright import dtypes, pickling
from tilewright.dtypes.promotion import python_kind
from tilewright.errors import OwnershipError
from tilewright.frontend.constants import constant_key, is_constant
from tilewright.frontend.source import remember_source
from tilewright.language.trace import Helper
from tilewright.launch.memo import remember
from tilewright.launch.signature import Const
from tilewright.runtime.device import Device
from tilewright.runtime.devices import get_device
from tilewright.tensor_ops import mapping
from tilewright.tensor_ops.fusing.staging import Overlaps, Staging
from tilewright.tensor_ops.fusing.survey import Operand, Survey, survey
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor

_MAX_PREPARED, _MAX_SURVEYS = 1024, 256
_PYTHON_NUMBERS = {
    bool: Operand("scalar", dtypes.bool_),
    int: Operand("int", dtypes.int64),
    float: Operand("scalar"),
    complex: Operand("complex", dtypes.complex128),
}


def fuse(fn: Callable[..., Any]) -> Fused:
    """Make a function of tensors and scalars that runs the element-wise code of `fn` in one launch.

    Each result may end in a reduction. A call takes `out`: a tensor or a tuple of them, which may be operands too.
    """
    if not callable(fn):
        raise TypeError(f"tw.fuse needs a function, not {type(fn).__name__}")
    return fn if isinstance(fn, Fused) else Fused(fn)


class _Constant:
    """An argument that is compiled in."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Fused(Helper):
    """What `tw.fuse` gives. A kernel, or another fused function, calls it as a plain helper."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, FunctionType):
            remember_source(function)
        functools.update_wrapper(self, function, updated=())
        self._signature = _signature_of(function)
        self._constants = _annotated_constant(self._signature)
        self._surveys: dict[Any, Survey] = {}
        self._prepared: dict[Any, Callable[..., Any]] = {}

    def __call__(self, /, *args: Any, out: Any = None, **keywords: Any) -> Any:
        names = tuple(keywords)
        operands = self._listed(args, keywords) if names or self._constants else args
        outs = () if out is None else out if isinstance(out, tuple | list) else (out,)
        if out is None or outs:
            key = _plain_key(operands)
            if key is not None and Tensor in map(type, operands) and all(y.__class__ is Tensor for y in outs):
                return self._run(key, operands, names, outs)
        with foreign.on_their_stream((*outs, *operands)):
            converted, ours = _converted(operands, out)
            results = self._run((_device_of((*converted, *ours)), *map(_key_of, converted)), converted, names, ours)
        if out is None:
            return results
        return tuple(outs) if isinstance(results, tuple) else outs[0]

    def explain(self, /, *args: Any, out: Any = None, target: str | None = None, **keywords: Any) -> str:
        """`explain` of each kernel that this call would launch."""
        operands, outs = _converted(self._listed(args, keywords), out)
        staging = self._stage(operands, tuple(keywords), outs, _overlaps(operands, outs))
        names = [
            f"{name}[{i}]" if self._signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL else name
            for name, given in self._signature.bind_partial(*range(len(args))).arguments.items()
            for i in range(len(given) if isinstance(given, tuple) else 1)
        ]
        return staging.explain([*names, *keywords], target)

    def _listed(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        given = itertools.chain(enumerate(args), keywords.items())
        return tuple(_Constant(x) if place in self._constants else x for place, x in given)

    def _run(self, key: Any, operands: Sequence[Any], names: tuple[str, ...], outs: Sequence[Tensor]) -> Any:
        overlaps: Overlaps = {}
        if outs:
            overlaps = _overlaps(operands, outs)
            key = key, *[y._geometry for y in outs], *overlaps.items()
        run = self._prepared.get((key, names))
        results = run and run(*operands, *outs)
        if results is None:  # this call is new, or the Python that the function read has changed
            run = self._stage(operands, names, outs, overlaps).build()
            results = remember(self._prepared, (key, names), run, _MAX_PREPARED)(*operands, *outs, is_new=True)
        return results

    def _stage(
        self, operands: Sequence[Any], names: tuple[str, ...], outs: Sequence[Tensor], overlaps: Overlaps
    ) -> Staging:
        found = self._survey(operands, names)
        if outs and len(outs) != len(found.results):
            raise ValueError(f"`out` must have a tensor for each of {len(found.results)} results, and has {len(outs)}")
        return Staging(found, operands, _device_of((*operands, *outs)), outs, overlaps=overlaps)

    def _survey(self, operands: Sequence[Any], names: tuple[str, ...]) -> Survey:
        shapes = list(dict.fromkeys(x.shape for x in operands if isinstance(x, Tensor)))
        described = tuple(_describe(x, shapes) for x in operands)
        constants = tuple(x.value for x in operands if isinstance(x, _Constant))
        key = described, constant_key(constants), names
        known = self._surveys.get(key)
        if known is not None and known.is_current():
            return known
        try:
            self._signature.bind(*operands[: len(operands) - len(names)], **dict.fromkeys(names))
        except TypeError as error:
            raise TypeError(f"{self!r} cannot take these arguments: {error}") from None
        if refused := [x for x in constants if not is_constant(x)]:
            choices = "a number, a dtype, a tuple, a string, None or a function"
            raise TypeError(f"a tw.Const takes {choices}, not {type(refused[0]).__name__}")
        return remember(self._surveys, key, survey(self.__wrapped__, described, constants, names), _MAX_SURVEYS)

    def __repr__(self) -> str:
        return f"<fused {getattr(self, '__name__', 'function')}>"

    def __reduce__(self) -> Any:
        function = self.__wrapped__
        is_named = isinstance(function, FunctionType) and pickling.named(function) is self
        return function.__qualname__ if is_named else pickling.public("fuse", function).__reduce__()


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    with contextlib.suppress(ValueError):  # some built-in functions have none
        return inspect.signature(function)
    return inspect.signature(lambda *args, **keywords: None)


def _annotated_constant(signature: inspect.Signature) -> set[int | str]:
    """The names and the positions of the parameters that are annotated `tw.Const`."""
    places: set[int | str] = set()
    for i, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.annotation is Const or str(parameter.annotation).rpartition(".")[2] == "Const":
            places |= {name} if parameter.kind is parameter.KEYWORD_ONLY else {name, i}
    return places


def _plain_key(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """Describe the operands, unless one needs converting."""
    key = []
    for x in operands:
        kind = x.__class__
        if kind is Tensor:
            key.append(x._geometry)
        elif kind is float or (kind is int and -(2**63) <= x < 2**63):
            key.append(kind)
        elif kind is _Constant:
            key.append(_key_of(x))
        else:
            return None
    return tuple(key)


def _key_of(x: Any) -> Any:
    return (constant_key(x.value),) if isinstance(x, _Constant) else mapping.key_of(x)


def _describe(x: Any, shapes: list[Any]) -> Operand:
    if isinstance(x, Tensor):
        return Operand("tile", x.dtype, shapes.index(x.shape))
    if isinstance(x, _Constant):
        return Operand("constant")
    return _PYTHON_NUMBERS.get(type(x)) or Operand("scalar", dtypes.as_dtype(x.dtype))


def _converted(operands: Sequence[Any], out: Any) -> tuple[list[Any], list[Tensor]]:
    """Make each operand a tensor, a number or a constant, and each `out` a tensor."""
    given = [] if out is None else out if isinstance(out, tuple | list) else [out]
    if out is not None and not given:
        raise ValueError("`out` must have a tensor for each result, and has none")
    if refused := [y for y in given if not foreign.is_array(y)]:
        raise TypeError(f"`out` takes a tensor or a tuple of them, not {type(refused[0]).__name__}")
    outs = [y if isinstance(y, Tensor) else foreign.borrow(y) for y in given]
    shared = [
        foreign.borrow(x) if foreign.is_array(x) and not isinstance(x, Tensor | np.ndarray) else x for x in operands
    ]
    device, beside = _device_of((*shared, *outs)), mapping.widest_type(shared)
    return [_as_operand(x, device, beside) for x in shared], outs


def _as_operand(x: Any, device: Device, beside: dtypes.DType | None) -> Any:
    operand = mapping.as_operand(x, device, beside)
    if isinstance(x, _Constant) or (operand is NotImplemented and is_constant(x)):
        return x if isinstance(x, _Constant) else _Constant(x)
    if operand is NotImplemented:
        raise TypeError(f"a fused function takes tensors, numbers and constants, not {type(x).__name__}")
    if isinstance(operand, Tensor | np.generic):
        return operand
    number = python_kind(operand)(operand)  # of Python's own class, and not an enum's
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        return np.uint64(number) if 0 < number < 2**64 else float(number)
    return number


def _device_of(values: Sequence[Any]) -> Device:
    tensors = [x for x in values if isinstance(x, Tensor)]
    return mapping.common_device(tensors) if tensors else get_device()


def _overlaps(operands: Sequence[Any], outs: Sequence[Tensor]) -> Overlaps:
    """Find which operands each `out` overlaps. Refuse now what a later launch would, when some are written already."""
    found = {}
    for j, y in enumerate(outs):
        if y._storage.share is not None:
            y._storage.refuse_if_shared()
        if j and any(map(y._overlaps, outs[:j])):
            raise OwnershipError("two tensors of `out` overlap")
        for i, x in enumerate(operands):
            if x is y:
                found[i, j] = True
            elif x.__class__ is Tensor and y._overlaps(x):
                found[i, j] = x._geometry is y._geometry and x._pointer == y._pointer
    return found

"""A kernel's parameters, and the values that they accept."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import operator
import reprlib
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import host_data
from tilewright.errors import CompileError, Location
from tilewright.frontend.build import Scalar
from tilewright.frontend.constants import MISSING, attribute_or_missing
from tilewright.language.atomics import Atomic
from tilewright.language.views import In, Out
from tilewright.tensors import foreign, pytorch

if TYPE_CHECKING:
    Const = Any
else:

    class Const:
        """Annotates a parameter that is known at compile time: a number, dtype, tuple, string, None or function."""


Kind = Literal["in", "out", "atomic", "const", "int", "float", "bool", "typed"]
_KINDS: dict[Any, Kind] = {
    In: "in",
    Out: "out",
    Atomic: "atomic",
    Const: "const",
    int: "int",
    float: "float",
    bool: "bool",
}
_SCALARS = {"int": Scalar(dtypes.int64), "float": Scalar(dtypes.float64, weak=True), "bool": Scalar(dtypes.bool_)}
ADAPTERS: dict[type, Callable[[Any], Any]] = {}
_MAX_VALUE_BYTES = 1024
_CHOICES = "Annotate it with tw.In, tw.Out, tw.Atomic, tw.Const, int, float, bool or an element type."


class Words(tuple[int, ...]):
    """A checked composite value, as the 64-bit words that a launch sends."""


class Parameter(NamedTuple):
    name: str
    kind: Kind
    scalar: Scalar | None
    default: Any
    keyword_only: bool
    splits: str = ""  # for an output, the hidden parameters that hold its tables
    rows: str = ""
    grid_axes: tuple[int | None, ...] | None = None  # for a generated kernel's output, as `Root.grid_axis` gives them

    def convert(self, value: Any) -> Any:
        """Check a scalar parameter's value, and return it in the form that a launch sends."""
        if value.__class__ is float and self.kind == "float":
            return value
        assert self.scalar is not None
        dtype = self.scalar.dtype
        if value is MISSING:
            raise KeyError(self.name)  # the launcher's slow path explains it
        value = adapted(value)
        try:
            if not dtype.is_real:
                return _as_words(value, dtype)
            kinds = {"bool": bool, "float": numbers.Real}.get(dtype.kind, numbers.Integral)
            typed = isinstance(value, np.generic) and dtypes.can_store(dtypes.as_dtype(value.dtype), dtype)
            if not typed and not isinstance(value, kinds):
                raise TypeError
            number = dtypes.literal(operator.index(value) if isinstance(value, np.integer) else value, dtype)
        except TypeError:
            if pytorch.is_symbolic(value):
                return value  # for the tracer, which the slow path calls
            shown = "a tensor; to pass one, make it a tw.In" if foreign.is_array(value) else reprlib.repr(value)
            raise TypeError(f"`{self.name}` takes {self.shown}, not {shown}") from None
        except (ValueError, OverflowError) as error:
            raise ValueError(f"`{self.name}`: {error}") from None
        return number if self.kind == "typed" else number.item()

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("in", "out", "atomic")

    @property
    def shown(self) -> str:
        """The annotation, as messages show it."""
        if self.scalar is None:
            return f"tw.{self.kind.capitalize()}"
        return f"tw.{self.scalar.dtype}" if self.kind == "typed" else self.kind


def adapted(value: Any) -> Any:
    """Apply the adapter that `tw.unsafe.register_argument` registered for this value's type, if there is one."""
    if ADAPTERS:
        for base in type(value).__mro__:
            if base in ADAPTERS:
                return ADAPTERS[base](value)
    return value


def _as_words(value: Any, dtype: dtypes.DType) -> Words:
    if isinstance(value, Words):
        return value
    array, _ = host_data.to_array(value, dtype)
    if host_data.element_shape(array, dtype):
        raise TypeError
    padding = bytes(-dtype.size % 8)
    return Words(np.frombuffer(array.tobytes() + padding, np.uint64).tolist())


def parameters_of(function: FunctionType, scope: dict[str, Any]) -> list[Parameter]:
    """Read a kernel's annotations. `scope` has the local names that one written as a string may use."""
    code = function.__code__
    location = Location(code.co_filename, code.co_firstlineno, code.co_name)
    found = []
    for name, given in inspect.signature(function, follow_wrapped=False).parameters.items():
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            raise CompileError(f"a kernel cannot take *{name}", "Name each parameter.", location)
        annotation = _resolved(given.annotation, function, scope)
        kind, scalar = _classify(annotation)
        if kind is None:
            problem = "has no annotation" if annotation is given.empty else f"is annotated {annotation!r}"
            raise CompileError(f"the parameter `{name}` {problem}", _CHOICES, location)
        if scalar and scalar.dtype.size > _MAX_VALUE_BYTES:
            message = f"`{name}` has {scalar.dtype.size} bytes, and a value may have {_MAX_VALUE_BYTES}"
            raise CompileError(message, "Pass it in a tensor.", location)
        default = MISSING if given.default is given.empty else given.default
        found.append(Parameter(name, kind, scalar, default, given.kind is given.KEYWORD_ONLY))
    return found


def _classify(annotation: Any) -> tuple[Kind | None, Scalar | None]:
    """Return the kind of parameter that an annotation declares, or None, and for a scalar its type."""
    if isinstance(annotation, type) and annotation in _KINDS:
        kind = _KINDS[annotation]
        return kind, _SCALARS.get(kind)
    if not isinstance(annotation, str):
        with contextlib.suppress(TypeError):
            return "typed", Scalar(dtypes.storable(annotation))
    return None, None


def _resolved(annotation: Any, function: FunctionType, scope: dict[str, Any]) -> Any:
    if isinstance(annotation, str):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        names = {name: attribute_or_missing(cell, "cell_contents") for name, cell in cells}
        with contextlib.suppress(Exception):
            annotation = eval(annotation, function.__globals__, {**scope, **names})
    return next((kind for kind in (In, Out, Atomic) if annotation == kind | None), annotation)

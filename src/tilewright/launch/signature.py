"""A kernel's parameters, and the values that they accept."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import operator
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tilewright import dtypes
from tilewright.errors import CompileError, Location
from tilewright.frontend.build import Scalar
from tilewright.frontend.guards import MISSING, getattr_or_missing
from tilewright.language.views import In, Out

if TYPE_CHECKING:
    Const = Any
else:

    class Const:
        """Annotates a parameter that is known at compile time: a number, dtype, tuple, string, None or function."""


Kind = Literal["in", "out", "const", "int", "float", "bool", "typed"]
_KINDS: dict[Any, Kind] = {In: "in", Out: "out", Const: "const", int: "int", float: "float", bool: "bool"}
_SCALARS = {"int": Scalar(dtypes.int64), "float": Scalar(dtypes.float64, weak=True), "bool": Scalar(dtypes.bool_)}
_CHOICES = "Annotate it with tw.In, tw.Out, tw.Const, int, float, bool or an element type."


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    scalar: Scalar | None
    default: Any
    keyword_only: bool

    def convert(self, value: Any) -> Any:
        """The value of a scalar parameter, as the launch sends it."""
        assert self.scalar is not None
        dtype = self.scalar.dtype
        if value is MISSING:
            raise KeyError(self.name)  # the launcher's slow path explains it
        kinds = {"bool": bool | np.bool_, "float": numbers.Real | np.generic}.get(
            dtype.kind, numbers.Integral | np.bool_
        )
        if not isinstance(value, kinds) or isinstance(value, np.complexfloating | np.flexible):
            raise TypeError(f"`{self.name}` takes {self.shown}, not {type(value).__name__}")
        try:
            number = dtypes.literal(operator.index(value) if isinstance(value, np.integer) else value, dtype)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"`{self.name}`: {error}") from None
        return number if self.kind == "typed" else number.item()

    @property
    def shown(self) -> str:
        named = {"in": "tw.In", "out": "tw.Out", "const": "tw.Const"}
        return named.get(self.kind) or (
            f"tw.{self.scalar.dtype}" if self.kind == "typed" and self.scalar else self.kind
        )


def parameters_of(function: FunctionType, scope: dict[str, Any]) -> list[Parameter]:
    """`scope` has the local names that an annotation written as a string may use."""
    code = function.__code__
    location = Location(code.co_filename, code.co_firstlineno, code.co_name)
    found = []
    for name, given in inspect.signature(function, follow_wrapped=False).parameters.items():
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            raise CompileError(f"a kernel cannot take *{name}", "Name each parameter.", location)
        annotation = _resolved(given.annotation, function, scope)
        kind, scalar = _KINDS.get(annotation) if isinstance(annotation, type) else None, None
        with contextlib.suppress(TypeError):
            if kind is None and not isinstance(annotation, str):
                kind, scalar = "typed", Scalar(dtypes.as_dtype(annotation))
        if kind is None:
            problem = "has no annotation" if annotation is given.empty else f"is annotated {annotation!r}"
            raise CompileError(f"the parameter `{name}` {problem}", _CHOICES, location)
        default = MISSING if given.default is given.empty else given.default
        found.append(Parameter(name, kind, scalar or _SCALARS.get(kind), default, given.kind is given.KEYWORD_ONLY))
    return found


def _resolved(annotation: Any, function: FunctionType, scope: dict[str, Any]) -> Any:
    if isinstance(annotation, str):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        names = {name: getattr_or_missing(cell, "cell_contents") for name, cell in cells}
        with contextlib.suppress(Exception):
            annotation = eval(annotation, function.__globals__, {**scope, **names})
    return In if annotation == In | None else annotation

"""What each reduction of a tensor computes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType, int64
from tilewright.language import reductions as on_tiles
from tilewright.language.functions import maximum, minimum
from tilewright.tensors.geometry import Shape, distinct_axes

# How each combines two tiles, how it folds one, and its identity, or None for an end of the type's range.
_RULES: dict[str, tuple[Callable[[Any, Any], Any], Callable[..., Any] | None, Any]] = {
    "sum": (operator.add, on_tiles.sum, 0),
    "mean": (operator.add, on_tiles.sum, 0),
    "prod": (operator.mul, on_tiles.prod, 1),
    "any": (operator.or_, on_tiles.any, 0),
    "all": (operator.and_, on_tiles.all, 1),
    "min": (minimum, on_tiles.min, None),
    "max": (maximum, on_tiles.max, None),
    "argmin": (operator.lt, None, None),
    "argmax": (operator.gt, None, None),
}
NAMES = tuple(_RULES)


class Reducer(NamedTuple):
    """A reduction for one type of element. One that locates has no `fold`, and its `combine` says which is better."""

    name: str
    combine: Callable[[Any, Any], Any]
    fold: Callable[..., Any] | None
    identity: Any
    working: DType  # what it accumulates in
    final: DType

    @staticmethod
    def of(name: str, dtype: DType) -> Reducer:
        dtypes.require_numeric(dtype)
        combine, fold, identity = _RULES[name]
        if identity is None:
            if dtype.kind == "complex":
                raise TypeError(f"{name} needs an order, and complex numbers have none")
            identity = _extreme(dtype, low=name.endswith("max"))
        return Reducer(name, combine, fold, identity, *_types(name, dtype))

    @property
    def partial_types(self) -> tuple[DType, ...]:
        """The types of the tensors in which one pass leaves its results for the next."""
        return (self.working,) if self.fold else (self.working, int64)

    def axes(self, shape: Shape, axis: Any) -> Shape:
        """Check that this reduction can run along `axis` of a tensor, and return the axes that it names."""
        if not self.fold and isinstance(axis, tuple | list):
            raise TypeError(f"{self.name} takes one axis or None, not {axis}")
        axes = reduced_axes(len(shape), axis)
        if self.name.endswith(("min", "max")) and any(shape[a] == 0 for a in axes):
            raise ValueError(f"{self.name} of no elements has no value")
        return axes


def reduced_axes(ndim: int, axis: Any) -> Shape:
    return tuple(range(ndim) if axis is None else sorted(distinct_axes(axis, ndim)))


def _types(name: str, dtype: DType) -> tuple[DType, DType]:
    """Return the type to accumulate in, and the result's."""
    inexact = dtype.is_float or dtype.kind == "complex"
    if name in ("any", "all"):
        return dtypes.bool_, dtypes.bool_
    if name in ("min", "max"):
        return dtypes.widened(dtype), dtype
    if name == "mean" and not inexact:
        return dtypes.float64, dtypes.float32
    if name.startswith("arg"):
        return dtype, int64
    return dtypes.accumulator(dtype), dtype if inexact else dtypes.accumulator(dtype)


def _extreme(dtype: DType, *, low: bool) -> Any:
    """Return the least or greatest value of `dtype`, converted to it because float8_e4m3fn has no infinity."""
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return dtype(least if low else greatest)

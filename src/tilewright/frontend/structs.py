"""Finds the methods and properties that a struct's class defines. Each look-up is guarded, as a global's is."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.frontend.constants import MISSING
from tilewright.language import conversions, trace
from tilewright.language.tile import Composite


def as_value(x: Any) -> Any:
    """Bring a struct that was made on the host into the kernel. Anything else stays as it is."""
    return conversions.to_tile(x) if isinstance(x, np.void) else x


def is_struct(x: Any) -> bool:
    """Whether `x` is a struct, or a tile of them."""
    return isinstance(x, Composite) and x.dtype.kind == "struct"


def member(dtype: DType, name: str) -> Any:
    """Get what the class's body binds to `name`, or MISSING."""
    return MISSING if dtype.namespace is None else trace.current().surroundings.item(dtype.namespace, name)


def method(x: Any, name: str) -> FunctionType | None:
    """Get the function, if `x` is a struct with such a method. Static and class methods do not count."""
    x = as_value(x)
    found = member(x.dtype, name) if is_struct(x) else None
    return found if isinstance(found, FunctionType) else None


def setter(x: Any, name: str) -> Any:
    """Get the function that assigns a struct's property, or None."""
    found = member(x.dtype, name) if is_struct(x) else None
    return found.fset if isinstance(found, property) else None


def is_method_of(x: Any, function: Any) -> bool:
    """Whether `x` is the `self` of this function, as its first argument."""
    x = as_value(x)
    if not is_struct(x) or x.dtype.namespace is None or not isinstance(function, FunctionType):
        return False
    members = x.dtype.namespace
    if any(function is each or function in _accessors(each) for each in members.values()):
        return True
    # A decorator hides the function that the class's body defined.
    *scopes, name = function.__code__.co_qualname.split(".")
    return scopes[-1:] == [x.dtype.name] and isinstance(members.get(name), FunctionType)


def _accessors(member: Any) -> tuple[Any, ...]:
    return (member.fget, member.fset) if isinstance(member, property) else ()

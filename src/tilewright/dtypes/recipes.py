"""Pickles an element type as the public name or call that gives it."""

import operator
import pkgutil

import numpy as np

from tilewright import pickling
from tilewright.dtypes.composites import scope_of
from tilewright.dtypes.element import NAMED, DType


def recipe(dtype: DType) -> pickling.Recipe:
    if NAMED.get(dtype.name) is dtype:
        return pickling.imported(f"tilewright:{dtype.name}")
    members = [field.dtype for field in dtype.fields]
    if dtype.kind in ("vector", "array"):
        return pickling.public(f"types.{dtype.kind}", members[0], dtype.count)
    if dtype.kind == "tuple":
        return pickling.public("types.tuple", *members)
    if dtype.kind == "atomic":
        return pickling.public("types.atomic", members[0], scope_of(dtype))
    if dtype._origin is None:  # made from a structured dtype of NumPy's, which only a tensor's creation does
        layout = np.dtype([(field.name, field.dtype.numpy) for field in dtype.fields], align=True)
        return pickling.Recipe(operator.attrgetter("dtype"), pickling.public("zeros", 0, layout, "cpu"))
    path = ":".join(dtype._origin)
    if not _names(path, dtype):
        raise TypeError(f"the struct type {dtype} cannot be pickled, since {path} does not name it; make it global")
    return pickling.imported(path)


def _names(path: str, dtype: DType) -> bool:
    try:
        return pkgutil.resolve_name(path) is dtype
    except (AttributeError, ImportError, ValueError):
        return False

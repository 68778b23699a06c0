"""A thread kernel's own memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.hints import KernelArray
from tilewright.ir.core import next_serial
from tilewright.ir.ops.memory import Allocate
from tilewright.ir.roots import Array, Root
from tilewright.language import conversions, elements, operands, trace, views
from tilewright.language.tile import Tile
from tilewright.language.windows import View

_MAX_BYTES = {"shared": 227 * 1024, "local": 16 * 1024}


def shared(shape: Any, dtype: Any = dtypes.float32) -> KernelArray:
    """An array that the block's threads share, of zeros. An atomic `dtype` gives it the methods of a `tw.Atomic`."""
    element = dtypes.storable(dtype)
    if element.kind == "atomic":
        return _allocate(new_root("shared", shape, element.fields[0].dtype, scope="block"))
    return _allocate(new_root("shared", shape, element))


def local(shape: Any, dtype: Any = dtypes.float32) -> KernelArray:
    """An array of zeros for this thread alone. It lives in registers if its indices are constant."""
    return _allocate(new_root("local", shape, dtypes.storable(dtype)))


def new_root(space: Literal["shared", "local"], shape: Any, element: DType, scope: str = "") -> Root:
    tracing = trace.of_threads(f"tw.{space}")
    sizes = tuple(operands.constant_int(size, "an array's size") for size in operands.as_tuple(shape))
    if any(size < 1 for size in sizes) or not element.size:
        raise CompileError(f"an array cannot be empty, as one of {element} with shape {sizes} is")
    if element.has_atomic:
        raise TypeError(f"a {space} array cannot hold {element}; only a shared array's whole element can be atomic")
    if (nbytes := math.prod(sizes) * element.size) > _MAX_BYTES[space]:
        limit = f"{_MAX_BYTES[space] // 1024} KiB"
        raise CompileError(f"this {space} array has {nbytes} bytes, and the limit is {limit}", "Make it smaller.")
    word, count = (element, 1) if element.is_real else dtypes.words_of(element)
    if count > 1:
        sizes += (count,)
    array = Array(space, sizes, tracing.builder.location)
    return Root(f"{space}{next_serial()}", element, word, (False,) * len(sizes), scope=scope, array=array)


def _allocate(root: Root) -> Any:
    trace.current().builder.insert(Allocate(root))
    return views.whole(root)


def holding(shape: tuple[int, ...], values: Sequence[Tile], flags: Sequence[Any] | None = None) -> Any:
    """Make a local array with these elements, in row-major order. `flags` say which of them are valid."""
    view: Any = local(shape, values[0].dtype)
    if flags is not None:
        view._root.array.validity = local(shape, dtypes.bool_)._root
    fill(view, values, flags)
    return view


def fill(view: View, values: Sequence[Tile], flags: Sequence[Any] | None) -> None:
    validity = elements.validity(view)
    for i, index in enumerate(_indices(view)):
        elements.write(view, index, True, [values[i]])
        if validity is not None:
            elements.write(validity, index, True, [conversions.to_tile(flags is None or flags[i])])


def contents(view: View) -> tuple[list[Tile], list[Tile] | None]:
    """Read a local array's elements, in row-major order, and their flags if some may be invalid."""
    validity = elements.validity(view)
    indices = _indices(view)
    flags = [elements.read(validity, index, True)[0] for index in indices] if validity else None
    return [elements.read(view, index, True)[0] for index in indices], flags


def is_whole_local(value: Any) -> bool:
    """Whether `value` is a view of all of a local array, with its axes in order."""
    if not isinstance(value, View) or value._root.space != "local" or value._root.unchecked:
        return False
    own = views.whole(value._root)
    constant = not any(isinstance(x, Tile) for x in (*value._starts, *value.shape, *(a.extent for a in value._axes)))
    return constant and value._enabled is True and (value._starts, value._axes) == (own._starts, own._axes)


def _indices(view: View) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(operands.constant_int(size, "the number of items")) for size in view.shape)))

"""Arithmetic on vectors: a function of numbers applies to each component, and a number beside a vector to all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from tilewright.dtypes import composites
from tilewright.language import composite, operands
from tilewright.language.operands import is_vector
from tilewright.language.tile import Tile
from tilewright.language.trace import Function


def componentwise(function: Function) -> Function:
    """Extend an element-wise function of numbers to vectors."""

    @functools.wraps(function)
    def extended(*xs: Any, **options: Any) -> Any:
        if not any(map(is_vector, xs)):
            return function(*xs, **options)
        return _on_components(functools.partial(function, **options), xs)

    return cast(Function, extended)


def _on_components(function: Callable[..., Any], xs: Sequence[Any]) -> Any:
    count = composites.common_length([x.dtype for x in xs if is_vector(x)])
    columns = [x._leaves if is_vector(x) else (x,) * count for x in xs]
    results = [function(*row) for row in zip(*columns, strict=True)]
    if isinstance(results[0], tuple):
        return tuple(map(_vector_of, zip(*results, strict=True)))
    return _vector_of(results)


def _vector_of(components: Sequence[Tile]) -> Tile:
    dtype = composites.vector(components[0].dtype, len(components))
    return composite.assemble(dtype, operands.common_shape(*(x.shape for x in components)), components)

"""The element-wise operations on complex numbers, in terms of those on their parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.language import arithmetic, composite, functions, operands
from tilewright.language.tile import Tile

_ENLARGED = 2.0**54  # lifts any subnormal among the normal numbers


def make(real: Any, imag: Any) -> Tile:
    """`complex(real, imag)`."""
    return composite.from_parts(operands.common_type(real, imag, 1j), (real, imag))


def _size(z: Tile) -> Tile:
    return functions.maximum(abs(z.real), abs(z.imag))


def _scale_for(z: Tile) -> tuple[Tile, Tile]:
    """`z` times an even power of two that keeps its modulus clear of overflow and of subnormals, and that power."""
    limits, size, one = np.finfo(z.dtype.numpy), _size(z), arithmetic.promoted(1, z.real.dtype)
    is_huge, is_tiny = size > float(limits.max) / 4, size < float(limits.tiny) * 4
    factor = arithmetic.where(is_huge, one / 4, arithmetic.where(is_tiny, _ENLARGED, one))
    return make(z.real * factor, z.imag * factor), factor


def _divide(z: Tile, w: Tile) -> Tile:
    """Smith's method, which squares nothing. Its sums could still overflow, so extreme operands are scaled."""
    (z, above), (w, below) = _scale_for(z), _scale_for(w)
    where, flat = arithmetic.where, abs(w.real) >= abs(w.imag)
    large, small = where(flat, w.real, w.imag), where(flat, w.imag, w.real)
    first, second = where(flat, z.real, z.imag), where(flat, z.imag, z.real)
    ratio = where(w == 0, 0, small / large)
    scale, imag = where(w == 0, 0, large + small * ratio), second - first * ratio
    return make(*(part / scale * (below / above) for part in (first + second * ratio, where(flat, imag, -imag))))


def _scaled(factor: Tile, x: Tile) -> Tile:
    """`factor * x`, where a zero stays zero even beside an infinite factor."""
    return arithmetic.where(x == 0, x, factor * x)


def _grown(function: Callable[[Tile], Tile], x: Tile, factor: Tile) -> Tile:
    """`function(x) * factor`, for one that grows as exp does, and may overflow where the product does not."""
    size, half = function(x), functions.exp(abs(x) / 2)
    in_halves = _scaled(half, _scaled(function(x / 2), factor))
    return arithmetic.where(functions.isinf(size), in_halves, _scaled(size, factor))


def _exp(z: Tile) -> Tile:
    return make(*(_grown(functions.exp, z.real, turn(z.imag)) for turn in (functions.cos, functions.sin)))


def _log(z: Tile, base: float = math.e) -> Tile:
    scaled, factor = _scale_for(z)
    large, small, modulus = _size(z), functions.minimum(abs(z.real), abs(z.imag)), abs(scaled)
    near_one = functions.log1p((large - 1) * (large + 1) + small * small) / 2
    real = arithmetic.where(abs(abs(z) - 1) < 0.25, near_one, functions.log(modulus) - functions.log(factor))
    return make(real / math.log(base), functions.atan2(z.imag, z.real) / math.log(base))


def _sqrt(z: Tile) -> Tile:
    where, (scaled, factor) = arithmetic.where, _scale_for(z)
    large = functions.sqrt((abs(scaled) + abs(scaled.real)) / 2) / functions.sqrt(factor)
    small = where(large == 0, 0, abs(z.imag) / (2 * large))
    large, small = (where(functions.isinf(z.imag), math.inf, part) for part in (large, small))
    return make(where(z.real >= 0, large, small), functions.copysign(where(z.real >= 0, small, large), z.imag))


def _power(z: Tile, w: Tile) -> Tile:
    at_zero = arithmetic.where((w.real > 0), 0, make(math.nan, math.nan))
    return arithmetic.where(w == 0, 1, arithmetic.where(z == 0, at_zero, _exp(w * _log(z))))


def _sinh(z: Tile) -> Tile:
    return make(
        _grown(functions.sinh, z.real, functions.cos(z.imag)), _grown(functions.cosh, z.real, functions.sin(z.imag))
    )


def _cosh(z: Tile) -> Tile:
    return make(
        _grown(functions.cosh, z.real, functions.cos(z.imag)), _grown(functions.sinh, z.real, functions.sin(z.imag))
    )


def _tanh(z: Tile) -> Tile:
    along, across = functions.tanh(z.real), functions.tan(z.imag)
    return make(along, across) / make(1, along * across)


def _turned(function: Callable[[Tile], Tile]) -> Callable[[Tile], Tile]:
    """z -> -i f(i z), which makes a circular function of a hyperbolic one."""

    def circular(z: Tile) -> Tile:
        w = function(make(-z.imag, z.real))
        return make(w.imag, -w.real)

    return circular


_RULES: dict[str, Callable[..., Tile]] = {
    "add": lambda z, w: make(z.real + w.real, z.imag + w.imag),
    "sub": lambda z, w: make(z.real - w.real, z.imag - w.imag),
    "mul": lambda z, w: make(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real),
    "div": _divide,
    "pow": _power,
    "fma": lambda a, b, c: a * b + c,
    "neg": lambda z: make(-z.real, -z.imag),
    "abs": lambda z: functions.hypot(z.real, z.imag),
    "eq": lambda z, w: (z.real == w.real) & (z.imag == w.imag),
    "ne": lambda z, w: (z.real != w.real) | (z.imag != w.imag),
    "exp": _exp,
    "log": _log,
    "log2": functools.partial(_log, base=2),
    "log10": functools.partial(_log, base=10),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _divide(arithmetic.promoted(1, z.dtype), _sqrt(z)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _turned(_sinh),
    "cos": lambda z: _cosh(make(-z.imag, z.real)),
    "tan": _turned(_tanh),
}


def elementwise(name: str, dtype: DType, xs: tuple[Any, ...]) -> Tile:
    if name not in _RULES:
        raise TypeError(f"`{name}` does not apply to complex numbers")
    return _RULES[name](*(arithmetic.promoted(x, dtype) for x in xs))

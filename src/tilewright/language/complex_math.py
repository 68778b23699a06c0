"""The element-wise operations on complex numbers, in terms of those on their parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.language import arithmetic, conversions, operands
from tilewright.language.arithmetic import is_infinite, where
from tilewright.language.tile import Tile

_ENLARGED = 2.0**54  # lifts any subnormal among the normal numbers


def make(real: Any, imag: Any) -> Tile:
    """`complex(real, imag)`."""
    return conversions.from_parts(operands.common_type(real, imag, 1j), (real, imag))


def _real(name: str, *xs: Tile) -> Tile:
    """Apply a row of the element-wise table to real tiles."""
    return arithmetic.apply(name, operands.common_type(*xs), xs)


def _larger_part(z: Tile) -> Tile:
    return _real("maximum", abs(z.real), abs(z.imag))


def _rescaled(z: Tile) -> tuple[Tile, Tile]:
    """Scale `z` by an even power of two that keeps its modulus clear of overflow and subnormals. Return both."""
    limits = np.finfo(z.dtype.numpy)
    size = _larger_part(z)
    one = conversions.promoted(1, z.real.dtype)
    is_huge = size > float(limits.max) / 4
    is_tiny = size < float(limits.tiny) * 4
    factor = where(is_huge, one / 4, where(is_tiny, _ENLARGED, one))
    return make(z.real * factor, z.imag * factor), factor


def _divide(z: Tile, w: Tile) -> Tile:
    """Smith's method, which squares nothing. Its sums could still overflow, so extreme operands are scaled."""
    z, z_factor = _rescaled(z)
    w, w_factor = _rescaled(w)
    mostly_real = abs(w.real) >= abs(w.imag)
    large, small = where(mostly_real, w.real, w.imag), where(mostly_real, w.imag, w.real)
    first, second = where(mostly_real, z.real, z.imag), where(mostly_real, z.imag, z.real)
    ratio = where(w == 0, 0, small / large)
    denominator = where(w == 0, 0, large + small * ratio)
    cross = second - first * ratio
    numerators = first + second * ratio, where(mostly_real, cross, -cross)
    return make(*(part / denominator * (w_factor / z_factor) for part in numerators))


def _scaled(factor: Tile, x: Tile) -> Tile:
    """Compute `factor * x`, where a zero stays zero even beside an infinite factor."""
    return where(x == 0, x, factor * x)


def _exponential_times(name: str, x: Tile, factor: Tile) -> Tile:
    """Compute exp, sinh or cosh of `x`, times `factor`. The function may overflow where the product does not."""
    whole = _real(name, x)
    half = _real("exp", abs(x) / 2)
    in_halves = _scaled(half, _scaled(_real(name, x / 2), factor))
    return where(is_infinite(whole), in_halves, _scaled(whole, factor))


def _exponential(along: str, across: str, z: Tile) -> Tile:
    """For z = x + iy, compute along(x) cos y + i across(x) sin y, which is the form of exp, sinh and cosh."""
    real = _exponential_times(along, z.real, _real("cos", z.imag))
    imag = _exponential_times(across, z.real, _real("sin", z.imag))
    return make(real, imag)


_exp = functools.partial(_exponential, "exp", "exp")
_sinh = functools.partial(_exponential, "sinh", "cosh")
_cosh = functools.partial(_exponential, "cosh", "sinh")


def _log(z: Tile, base: float = math.e) -> Tile:
    scaled, factor = _rescaled(z)
    large = _larger_part(z)
    small = _real("minimum", abs(z.real), abs(z.imag))
    modulus = abs(scaled)
    near_one = _real("log1p", (large - 1) * (large + 1) + small * small) / 2
    real = where(abs(abs(z) - 1) < 0.25, near_one, _real("log", modulus) - _real("log", factor))
    return make(real / math.log(base), _real("atan2", z.imag, z.real) / math.log(base))


def _sqrt(z: Tile) -> Tile:
    scaled, factor = _rescaled(z)
    large = _real("sqrt", (abs(scaled) + abs(scaled.real)) / 2) / _real("sqrt", factor)
    small = where(large == 0, 0, abs(z.imag) / (2 * large))
    large, small = (where(is_infinite(z.imag), math.inf, part) for part in (large, small))
    return make(where(z.real >= 0, large, small), _real("copysign", where(z.real >= 0, small, large), z.imag))


def _power(z: Tile, w: Tile) -> Tile:
    at_zero = where(w.real > 0, 0, make(math.nan, math.nan))
    return where(w == 0, 1, where(z == 0, at_zero, _exp(w * _log(z))))


def _tanh(z: Tile) -> Tile:
    along, across = _real("tanh", z.real), _real("tan", z.imag)
    return make(along, across) / make(1, along * across)


def _circular(function: Callable[[Tile], Tile]) -> Callable[[Tile], Tile]:
    """Make a circular function of a hyperbolic one, as z -> -i f(i z)."""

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
    "abs": lambda z: _real("hypot", z.real, z.imag),
    "eq": lambda z, w: (z.real == w.real) & (z.imag == w.imag),
    "ne": lambda z, w: (z.real != w.real) | (z.imag != w.imag),
    "exp": _exp,
    "log": _log,
    "log2": functools.partial(_log, base=2),
    "log10": functools.partial(_log, base=10),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _divide(conversions.promoted(1, z.dtype), _sqrt(z)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _circular(_sinh),
    "cos": lambda z: _cosh(make(-z.imag, z.real)),
    "tan": _circular(_tanh),
}


def apply(name: str, dtype: DType, xs: tuple[Any, ...]) -> Tile:
    if name not in _RULES:
        raise TypeError(f"`{name}` does not apply to complex numbers")
    return _RULES[name](*(conversions.promoted(x, dtype) for x in xs))

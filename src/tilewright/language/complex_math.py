"""The element-wise operations on complex numbers, in terms of those on their parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import DType, int32
from tilewright.language import complex_exponentials, complex_inverses, conversions, operands
from tilewright.language.arithmetic import is_infinite, where
from tilewright.language.complex_parts import larger_part, on_reals, rescaled, rounded_product
from tilewright.language.complex_parts import make as make
from tilewright.language.tile import Tile

_EXPONENT_BITS = 7  # a whole exponent of so many bits takes repeated squaring


def _multiply(z: Tile, w: Tile) -> Tile:
    real = rounded_product(z.real, w.real) - rounded_product(z.imag, w.imag)
    return make(real, rounded_product(z.real, w.imag) + rounded_product(z.imag, w.real))


def _divide(z: Tile, w: Tile) -> Tile:
    """Smith's method, which squares nothing. Its sums could still overflow, so extreme operands are scaled."""
    z, z_scale = rescaled(z)
    w, w_scale = rescaled(w)
    mostly_real = abs(w.real) >= abs(w.imag)
    large, small = where(mostly_real, w.real, w.imag), where(mostly_real, w.imag, w.real)
    first, second = where(mostly_real, z.real, z.imag), where(mostly_real, z.imag, z.real)
    ratio = where(w == 0, 0, small / large)
    denominator = where(w == 0, 0, large + rounded_product(small, ratio))
    cross = rounded_product(first, ratio)
    numerators = first + rounded_product(second, ratio), where(mostly_real, second - cross, cross - second)
    return make(*numerators) / denominator * (w_scale.mapped(float) * z_scale.mapped(lambda factor: 1 / factor))


def _power(z: Tile, w: Tile) -> Tile:
    """exp(w log z). For a small whole `w`, products are more exact, unless they leave the normal numbers."""
    count = abs(w.real).astype(int32)
    product, square = conversions.promoted(1, z.dtype), z
    for bit in range(_EXPONENT_BITS):
        product = where(count >> bit & 1, product * square, product)
        square = square * square
    size = larger_part(product)
    is_whole = (w.imag == 0) & (count == abs(w.real)) & (count < 1 << _EXPONENT_BITS)
    is_normal = (size >= float(np.finfo(z.dtype.numpy).tiny)) & (size < math.inf)
    general = where((z == 0) & (w.real > 0), 0, complex_exponentials.exp(w * complex_inverses.log(z)))
    return where(is_whole & is_normal, where(w.real < 0, 1 / product, product), general)


def sign(z: Tile) -> Tile:
    """z / |z|. Zero gives zero, and one infinite part gives the direction of its axis."""
    scaled, _ = rescaled(z)
    modulus = abs(scaled)

    def direction(part: Tile, other: Tile) -> Tile:
        is_axis = is_infinite(part) & (abs(other) < math.inf)
        quotient = where(is_axis, on_reals("copysign", 1, part), part / modulus)
        return where(z == 0, 0, quotient)

    return make(direction(scaled.real, scaled.imag), direction(scaled.imag, scaled.real))


def _rotated(function: Callable[[Tile], Tile]) -> Callable[[Tile], Tile]:
    """Turn an odd hyperbolic function into its circular one, or back, as z -> -i f(i z)."""

    def rotated(z: Tile) -> Tile:
        w = function(make(-z.imag, z.real))
        return make(w.imag, -w.real)

    return rotated


_RULES: dict[str, Callable[..., Tile]] = {
    "add": lambda z, w: make(z.real + w.real, z.imag + w.imag),
    "sub": lambda z, w: make(z.real - w.real, z.imag - w.imag),
    "mul": _multiply,
    "div": _divide,
    "pow": _power,
    "fma": lambda a, b, c: a * b + c,
    "neg": lambda z: make(-z.real, -z.imag),
    "abs": lambda z: on_reals("hypot", z.real, z.imag),
    "rint": lambda z: make(on_reals("rint", z.real), on_reals("rint", z.imag)),
    "eq": lambda z, w: (z.real == w.real) & (z.imag == w.imag),
    "ne": lambda z, w: (z.real != w.real) | (z.imag != w.imag),
    "exp": complex_exponentials.exp,
    "expm1": complex_exponentials.expm1,
    "sinh": complex_exponentials.sinh,
    "cosh": complex_exponentials.cosh,
    "tanh": complex_exponentials.tanh,
    "sin": _rotated(complex_exponentials.sinh),
    "cos": lambda z: complex_exponentials.cosh(make(-z.imag, z.real)),
    "tan": _rotated(complex_exponentials.tanh),
    "sqrt": complex_inverses.sqrt,
    "rsqrt": lambda z: _divide(conversions.promoted(1, z.dtype), complex_inverses.sqrt(z)),
    "log": complex_inverses.log,
    "log2": functools.partial(complex_inverses.log, name="log2"),
    "log10": functools.partial(complex_inverses.log, name="log10"),
    "log1p": complex_inverses.log1p,
    "asin": complex_inverses.asin,
    "acos": complex_inverses.acos,
    "atan": _rotated(complex_inverses.atanh),
    "asinh": _rotated(complex_inverses.asin),
    "acosh": complex_inverses.acosh,
    "atanh": complex_inverses.atanh,
}

# A real operand has no imaginary part. A zero in its place would change signed zeros, and make NaN of infinities.
_REAL_ON_THE_RIGHT: dict[str, Callable[[Tile, Tile], Tile]] = {
    "add": lambda z, x: make(z.real + x, z.imag),
    "sub": lambda z, x: make(z.real - x, z.imag),
    "mul": lambda z, x: make(z.real * x, z.imag * x),
    "div": lambda z, x: make(z.real / x, z.imag / x),
}
_REAL_ON_THE_LEFT: dict[str, Callable[[Tile, Tile], Tile]] = {
    "add": lambda x, z: make(x + z.real, z.imag),
    "sub": lambda x, z: make(x - z.real, -z.imag),
    "mul": lambda x, z: make(x * z.real, x * z.imag),
}


def apply(name: str, dtype: DType, xs: tuple[Any, ...]) -> Tile:
    if name not in _RULES:
        raise TypeError(f"`{name}` does not apply to complex numbers")
    zs = [conversions.promoted(x, dtype) for x in xs]
    if name in _REAL_ON_THE_RIGHT and operands.common_type(xs[1]).is_real:
        return _REAL_ON_THE_RIGHT[name](zs[0], zs[1].real)
    if name in _REAL_ON_THE_LEFT and operands.common_type(xs[0]).is_real:
        return _REAL_ON_THE_LEFT[name](zs[0].real, zs[1])
    return _RULES[name](*zs)

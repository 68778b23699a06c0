"""The exponential and hyperbolic functions of z = x + iy, with the special cases of C99's Annex G."""

from __future__ import annotations

import math

import numpy as np

from tilewright.language import conversions
from tilewright.language.arithmetic import is_infinite, where
from tilewright.language.complex_parts import make, on_reals
from tilewright.language.tile import Tile


def _split_exponent(x: Tile) -> tuple[Tile, Tile, Tile]:
    """Return (rest, first, second) with exp(x) = exp(rest) * first * second, so that exp(rest) need not overflow."""
    step = math.floor(math.log(np.finfo(x.dtype.numpy).max))
    once, twice = x > step, x > 2 * step
    one = conversions.promoted(1, x.dtype)
    rest = where(twice, x - 2 * step, where(once, x - step, x))
    return rest, where(once, math.exp(step), one), where(twice, math.exp(step), one)


def _scaled(factor: Tile, first: Tile, second: Tile, growth: Tile) -> Tile:
    """Multiply in an order that overflows only if the product does. A zero `factor` wins over infinity and NaN."""
    return where(factor == 0, factor, factor * first * second * growth)


def _defined(circular: Tile, condition: Tile) -> Tile:
    """The sine and the cosine of an infinity or a NaN are NaN. Where `condition` holds they count as 1."""
    return where(condition & (circular != circular), 1, circular)


def exp(z: Tile) -> Tile:
    x, y = z.real, z.imag
    rest, first, second = _split_exponent(x)
    growth = on_reals("exp", rest)
    cos, sin = _defined(on_reals("cos", y), is_infinite(x)), _defined(on_reals("sin", y), x == -math.inf)
    return make(_scaled(cos, first, second, growth), _scaled(sin, first, second, growth))


def expm1(z: Tile) -> Tile:
    x, y = z.real, z.imag
    power = exp(z)
    cos, sin = on_reals("cos", y), on_reals("sin", y)
    versine = where(cos > 0, sin * sin / (1 + cos), 1 - cos)
    near_zero = on_reals("expm1", x + 0.0) * cos - versine  # the sum turns -0 into +0
    return make(where(abs(x) < 1, near_zero, power.real - 1), power.imag)


def _hyperbolic_times(x: Tile, sinh_factor: Tile, cosh_factor: Tile) -> tuple[Tile, Tile]:
    """Return sinh(x) * sinh_factor and cosh(x) * cosh_factor."""
    rest, first, second = _split_exponent(abs(x))
    excess = on_reals("expm1", rest)
    growth = excess + 1
    is_split = first > 1
    sinh = where(is_split, growth, (excess + excess / growth) * 0.5)
    cosh = where(is_split, growth, (growth + 1 / growth) * 0.5)
    first = where(is_split, first * 0.5, first)
    signed = _defined(sinh_factor, x == 0) * on_reals("copysign", 1, x)
    return _scaled(signed, first, second, sinh), _scaled(cosh_factor, first, second, cosh)


def sinh(z: Tile) -> Tile:
    cos = _defined(on_reals("cos", z.imag), is_infinite(z.real))
    return make(*_hyperbolic_times(z.real, cos, on_reals("sin", z.imag)))


def cosh(z: Tile) -> Tile:
    cos = _defined(on_reals("cos", z.imag), is_infinite(z.real))
    imag, real = _hyperbolic_times(z.real, on_reals("sin", z.imag), cos)
    return make(real, imag)


def tanh(z: Tile) -> Tile:
    """(sinh 2x + i sin 2y) / (cosh 2x + cos 2y), in terms of exp(-2|x|) and tan y, which never overflow or cancel."""
    x, y = z.real, z.imag
    exponent = abs(x) * -2
    decay, gap = on_reals("exp", exponent), -on_reals("expm1", exponent)
    tan = on_reals("tan", y)
    weighted_gap = gap * (1 + tan * tan)
    denominator = gap * weighted_gap + 4 * decay
    is_far = is_infinite(x)
    real = where(is_far, 1, where(x == 0, x, (1 + decay) * weighted_gap / denominator))
    imag = where(is_far | (y == 0), on_reals("copysign", 0, y), 4 * tan * decay / denominator)
    return make(on_reals("copysign", real, x), imag)

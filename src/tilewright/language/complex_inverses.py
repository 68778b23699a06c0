"""The root, logarithms and inverse trigonometric functions of z = x + iy.

Branch cuts and special cases are those of C99's Annex G: on a cut, the sign of a zero chooses the side.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.language.arithmetic import is_infinite, where
from tilewright.language.complex_parts import make, on_reals, rescaled, rounded_product
from tilewright.language.tile import Tile

_LARGE = 2.0**30  # its square hides 1 in any float type, and overflows none
_LOG_OF_BASE = {"log": 1.0, "log2": math.log(2), "log10": math.log(10)}


def sqrt(z: Tile) -> Tile:
    scaled, scale = rescaled(z)
    large = on_reals("sqrt", (abs(scaled) + abs(scaled.real)) * 0.5) * scale.mapped(lambda factor: factor**-0.5)
    small = where(large == 0, 0, abs(z.imag) / (2 * large))
    large, small = (where(is_infinite(z.imag), math.inf, part) for part in (large, small))
    return make(where(z.real >= 0, large, small), on_reals("copysign", where(z.real >= 0, small, large), z.imag))


def _squared_modulus_plus(z: Tile, term: Tile | int) -> Tile:
    """x * x + y * y + term. The rounding errors of the squares and of their sum are added back, since it may cancel."""
    large, small = (on_reals(name, abs(z.real), abs(z.imag)) for name in ("maximum", "minimum"))
    large_square, small_square = rounded_product(large, large), rounded_product(small, small)
    both = large_square + small_square
    total = (both + term) + (small_square - (both - large_square))
    return total + on_reals("fma", large, large, -large_square) + on_reals("fma", small, small, -small_square)


def _logarithm(name: str, z: Tile, excess: Tile) -> Tile:
    """`excess` is |z|**2 - 1, which serves near the unit circle."""
    scaled, scale = rescaled(z)
    per_unit = 1 / _LOG_OF_BASE[name]
    far = on_reals(name, abs(scaled)) - scale.mapped(getattr(math, name))
    near = on_reals("log1p", excess) * (per_unit / 2)
    return make(where((excess > -0.5) & (excess < 2), near, far), on_reals("atan2", z.imag, z.real) * per_unit)


def log(z: Tile, name: str = "log") -> Tile:
    return _logarithm(name, z, _squared_modulus_plus(z, -1))


def log1p(z: Tile) -> Tile:
    return _logarithm("log", make(1 + z.real, z.imag), _squared_modulus_plus(z, 2 * z.real))


def _is_large(z: Tile) -> Tile:
    """An infinity counts, even beside a NaN."""
    return (abs(z.real) > _LARGE) | (abs(z.imag) > _LARGE)


def _half_modulus(z: Tile) -> Tile:
    return on_reals("hypot", z.real * 0.5, z.imag * 0.5)


class _Arc(NamedTuple):
    """The real parts of asin(z) and acos(z), and the size of the imaginary part that they share."""

    sine: Tile
    cosine: Tile
    height: Tile


def _arc(z: Tile) -> _Arc:
    """Kahan's formulas, from the roots of 1 - z and 1 + z. In the upper half plane no term is negative."""
    x, y = z.real, abs(z.imag)
    below, above = sqrt(make(1 - x, y)), sqrt(make(1 + x, y))
    is_large = _is_large(z)
    sine = on_reals("atan2", x, where(is_large, y, below.real * above.real + below.imag * above.imag))
    angle = on_reals("atan2", where(is_large, y, below.real), where(is_large, x, above.real))
    cosine = where(is_large, angle, 2 * angle)
    height = on_reals("asinh", where(is_large, _half_modulus(z), below.real * above.imag + below.imag * above.real))
    # On the imaginary axis the real parts are known, even if y is NaN.
    return _Arc(
        where(x == 0, x, sine), where(x == 0, math.pi / 2, cosine), where(is_large, height + math.log(2), height)
    )


def asin(z: Tile) -> Tile:
    arc = _arc(z)
    return make(arc.sine, on_reals("copysign", arc.height, z.imag))


def acos(z: Tile) -> Tile:
    arc = _arc(z)
    return make(arc.cosine, -on_reals("copysign", arc.height, z.imag))


def acosh(z: Tile) -> Tile:
    arc = _arc(z)
    return make(arc.height, on_reals("copysign", arc.cosine, z.imag))


def atanh(z: Tile) -> Tile:
    x, y = abs(z.real), abs(z.imag)
    real = on_reals("log1p", 4 * x / ((1 - x) * (1 - x) + y * y)) * 0.25
    imag = on_reals("atan2", 2 * y, (1 - x) * (1 + x) - y * y) * 0.5
    # Beside the pole y * y would underflow.
    real = where((x == 1) & (y < 1 / _LARGE), (math.log(2) - on_reals("log", y)) * 0.5, real)
    # Far out, atanh(z) is 1 / z + i pi / 2.
    half, is_large = _half_modulus(z), _is_large(z)
    across, up = (where(is_infinite(half), 0, part * 0.25 / half / half) for part in (x, y))
    real = where(x == 0, x, where(is_large, across, real))
    imag = where(is_large & (y == y), math.pi / 2 - up, imag)
    return make(on_reals("copysign", real, z.real), on_reals("copysign", imag, z.imag))

"""What the operations on complex numbers share: operations on their parts, and scaling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.language import arithmetic, conversions, operands
from tilewright.language.arithmetic import where
from tilewright.language.tile import Tile

_ENLARGED = 2.0**54  # lifts any subnormal among the normal numbers


def make(real: Any, imag: Any) -> Tile:
    """`complex(real, imag)`."""
    return conversions.from_parts(operands.common_type(real, imag, 1j), (real, imag))


def on_reals(name: str, *xs: Any) -> Tile:
    """Apply a row of the element-wise table to real tiles."""
    return arithmetic.apply(name, operands.common_type(*xs), xs)


def rounded_product(a: Tile, b: Tile) -> Tile:
    """`a * b`, which no sum may fuse with, so that equal products cancel exactly on every device."""
    return on_reals("mul_unfused", a, b)


def larger_part(z: Tile) -> Tile:
    return on_reals("maximum", abs(z.real), abs(z.imag))


class Scale(NamedTuple):
    """For each element, one of three even powers of two."""

    is_huge: Tile
    is_tiny: Tile
    dtype: DType

    def mapped(self, function: Callable[[float], float]) -> Tile:
        """`function` of that power, which is computed while compiling."""
        unscaled = conversions.promoted(function(1), self.dtype)
        return where(self.is_huge, function(0.25), where(self.is_tiny, function(_ENLARGED), unscaled))


def rescaled(z: Tile) -> tuple[Tile, Scale]:
    """Scale `z` so that its modulus is clear of overflow and of subnormals."""
    limits = np.finfo(z.dtype.numpy)
    size = larger_part(z)
    scale = Scale(size > float(limits.max) / 4, size < float(limits.tiny) * 4, z.real.dtype)
    return z * scale.mapped(float), scale

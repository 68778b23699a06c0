"""Random numbers in kernels. Each is a pure function of a seed and a counter (Philox4x32 with 10 rounds)."""

import math
from typing import Any

import ml_dtypes

from tilewright import dtypes
from tilewright.dtypes import DType, float32, float64, uint32, uint64
from tilewright.errors import CompileError
from tilewright.language import conversions, functions, operands
from tilewright.language.tile import Tile

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(x: Any) -> tuple[Tile, Tile]:
    wide = conversions.astype(x % 2**64 if isinstance(x, int) else operands.to_index(x, "a seed or counter"), uint64)
    return wide.astype(uint32), (wide >> 32).astype(uint32)


def _philox(seed: Any, counter: Any) -> tuple[Tile, ...]:
    zero = conversions.astype(0, uint32)
    words = (*_halves(counter), zero, zero)
    key = _halves(seed)
    for _ in range(10):
        low0, high0 = _halves(words[0].astype(uint64) * _MULTIPLIERS[0])
        low1, high1 = _halves(words[2].astype(uint64) * _MULTIPLIERS[1])
        words = (high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0)
        key = (key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1])
    return words


def _fraction(high: Tile, low: Tile, dtype: DType) -> Tile:
    """Make a float in [0, 1), with as many bits as `dtype` holds exactly, so that it never rounds up to 1."""
    if not dtype.is_float:
        raise CompileError(f"random fractions need a float type, not {dtype}")
    count = ml_dtypes.finfo(dtype.numpy).nmant + 1
    if count > 32:
        whole = ((high.astype(uint64) << 32) | low) >> (64 - count)
    else:
        whole = high >> (32 - count)
    return (whole.astype(dtypes.widened(dtype)) * 2.0**-count).astype(dtype)


def bits(seed: Any, counter: Any) -> Tile:
    """32 random bits, as uint32, for each element of the integer tile `counter`."""
    return _philox(seed, counter)[0]


def uniform(seed: Any, counter: Any, dtype: Any = float32) -> Tile:
    """A float in [0, 1) for each element of `counter`."""
    words = _philox(seed, counter)
    return _fraction(words[0], words[2], dtypes.as_dtype(dtype))


def normal(seed: Any, counter: Any, dtype: Any = float32) -> Tile:
    """A float from the standard normal distribution for each element of `counter`."""
    words = _philox(seed, counter)
    dtype = dtypes.as_dtype(dtype)
    working = dtype if dtype is float64 or not dtype.is_float else float32
    radius = functions.sqrt(-2 * functions.log(1 - _fraction(words[0], words[2], working)))
    return (radius * functions.cos(math.tau * _fraction(words[1], words[3], working))).astype(dtype)

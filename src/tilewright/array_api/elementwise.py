"""The standard's element-wise functions. Each is at most one launch, and takes tiles, in `tw.fuse` and in kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tilewright.array_api import elementwise_formulas as formulas
from tilewright.hints import TileOrTensor
from tilewright.language import float_parts, functions, trace
from tilewright.on_host import OnHost

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "conj", "copysign", "cos",
    "cosh", "divide", "equal", "exp", "expm1", "floor", "floor_divide", "greater", "greater_equal", "hypot", "imag",
    "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative", "nextafter", "not_equal",
    "positive", "pow", "real", "reciprocal", "remainder", "round", "sign", "signbit", "sin", "sinh", "sqrt", "square",
    "subtract", "tan", "tanh", "trunc",
]  # fmt: skip


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Without a tensor, an operator would be Python's or another library's, so that is refused."""
    if not any(isinstance(x, OnHost) for x in operands) and trace.ACTIVE.get(None) is None:
        given = " and ".join(type(x).__name__ for x in operands)
        raise TypeError(f"expected a tilewright tensor, not {given}; make one with asarray")
    return function(*operands)


def abs(x: Any, /) -> TileOrTensor:
    """The absolute value, or a complex number's modulus."""
    return _apply(operator.abs, x)


def acos(x: Any, /) -> TileOrTensor:
    """The inverse cosine."""
    return _apply(functions.acos, x)


def acosh(x: Any, /) -> TileOrTensor:
    """The inverse hyperbolic cosine."""
    return _apply(functions.acosh, x)


def add(x1: Any, x2: Any, /) -> TileOrTensor:
    """The sum."""
    return _apply(operator.add, x1, x2)


def asin(x: Any, /) -> TileOrTensor:
    """The inverse sine."""
    return _apply(functions.asin, x)


def asinh(x: Any, /) -> TileOrTensor:
    """The inverse hyperbolic sine."""
    return _apply(functions.asinh, x)


def atan(x: Any, /) -> TileOrTensor:
    """The inverse tangent."""
    return _apply(functions.atan, x)


def atan2(x1: Any, x2: Any, /) -> TileOrTensor:
    """The angle of the point (x2, x1)."""
    return _apply(functions.atan2, x1, x2)


def atanh(x: Any, /) -> TileOrTensor:
    """The inverse hyperbolic tangent."""
    return _apply(functions.atanh, x)


def bitwise_and(x1: Any, x2: Any, /) -> TileOrTensor:
    """The bits that are set in both."""
    return _apply(operator.and_, x1, x2)


def bitwise_invert(x: Any, /) -> TileOrTensor:
    """Each bit flipped."""
    return _apply(operator.invert, x)


def bitwise_left_shift(x1: Any, x2: Any, /) -> TileOrTensor:
    """`x1` shifted left by `x2` bits. A shift past the width gives 0."""
    return _apply(operator.lshift, x1, x2)


def bitwise_or(x1: Any, x2: Any, /) -> TileOrTensor:
    """The bits that are set in either."""
    return _apply(operator.or_, x1, x2)


def bitwise_right_shift(x1: Any, x2: Any, /) -> TileOrTensor:
    """`x1` shifted right by `x2` bits, keeping its sign."""
    return _apply(operator.rshift, x1, x2)


def bitwise_xor(x1: Any, x2: Any, /) -> TileOrTensor:
    """The bits that are set in just one."""
    return _apply(operator.xor, x1, x2)


def ceil(x: Any, /) -> TileOrTensor:
    """Round up, keeping the type."""
    return _apply(functions.ceil, x)


def clip(x: Any, /, min: Any = None, max: Any = None) -> TileOrTensor:
    """`x`, raised to `min` and lowered to `max`, in the type of `x`. Either may be None."""
    return _apply(lambda x: formulas.clip(x, min, max), x)


def conj(x: Any, /) -> TileOrTensor:
    """The complex conjugate. A real number is its own."""
    return _apply(functions.conjugate, x)


def copysign(x1: Any, x2: Any, /) -> TileOrTensor:
    """The size of `x1` with the sign of `x2`."""
    return _apply(functions.copysign, x1, x2)


def cos(x: Any, /) -> TileOrTensor:
    """The cosine."""
    return _apply(functions.cos, x)


def cosh(x: Any, /) -> TileOrTensor:
    """The hyperbolic cosine."""
    return _apply(functions.cosh, x)


def divide(x1: Any, x2: Any, /) -> TileOrTensor:
    """The quotient. Integers give float32."""
    return _apply(operator.truediv, x1, x2)


def equal(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether `x1` equals `x2`."""
    return _apply(operator.eq, x1, x2)


def exp(x: Any, /) -> TileOrTensor:
    """e to the power `x`."""
    return _apply(functions.exp, x)


def expm1(x: Any, /) -> TileOrTensor:
    """exp(x) - 1, accurate near 0."""
    return _apply(functions.expm1, x)


def floor(x: Any, /) -> TileOrTensor:
    """Round down, keeping the type."""
    return _apply(functions.floor, x)


def floor_divide(x1: Any, x2: Any, /) -> TileOrTensor:
    """The quotient, rounded down. Beside an infinity it is floor(x1 / x2), which Python's is not."""
    return _apply(functions.floor_of_quotient, x1, x2)


def greater(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether `x1` is greater than `x2`."""
    return _apply(operator.gt, x1, x2)


def greater_equal(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether `x1` is at least `x2`."""
    return _apply(operator.ge, x1, x2)


def hypot(x1: Any, x2: Any, /) -> TileOrTensor:
    """sqrt(x1 * x1 + x2 * x2), without overflow."""
    return _apply(functions.hypot, x1, x2)


def imag(x: Any, /) -> TileOrTensor:
    """A view of the imaginary parts."""
    return _apply(operator.attrgetter("imag"), x)


def isfinite(x: Any, /) -> TileOrTensor:
    """Whether no part of `x` is infinite or NaN."""
    return _apply(functions.isfinite, x)


def isinf(x: Any, /) -> TileOrTensor:
    """Whether any part of `x` is infinite."""
    return _apply(functions.isinf, x)


def isnan(x: Any, /) -> TileOrTensor:
    """Whether any part of `x` is NaN."""
    return _apply(functions.isnan, x)


def less(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether `x1` is less than `x2`."""
    return _apply(operator.lt, x1, x2)


def less_equal(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether `x1` is at most `x2`."""
    return _apply(operator.le, x1, x2)


def log(x: Any, /) -> TileOrTensor:
    """The natural logarithm."""
    return _apply(functions.log, x)


def log1p(x: Any, /) -> TileOrTensor:
    """log(1 + x), accurate near 0."""
    return _apply(functions.log1p, x)


def log2(x: Any, /) -> TileOrTensor:
    """The logarithm to base 2."""
    return _apply(functions.log2, x)


def log10(x: Any, /) -> TileOrTensor:
    """The logarithm to base 10."""
    return _apply(functions.log10, x)


def logaddexp(x1: Any, x2: Any, /) -> TileOrTensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    return _apply(formulas.logaddexp, x1, x2)


def logical_and(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether both are true."""
    return _apply(formulas.logical_and, x1, x2)


def logical_not(x: Any, /) -> TileOrTensor:
    """Whether `x` is false."""
    return _apply(formulas.logical_not, x)


def logical_or(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether either is true."""
    return _apply(formulas.logical_or, x1, x2)


def logical_xor(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether just one is true."""
    return _apply(formulas.logical_xor, x1, x2)


def maximum(x1: Any, x2: Any, /) -> TileOrTensor:
    """The greater, or NaN if either is."""
    return _apply(functions.maximum, x1, x2)


def minimum(x1: Any, x2: Any, /) -> TileOrTensor:
    """The lesser, or NaN if either is."""
    return _apply(functions.minimum, x1, x2)


def multiply(x1: Any, x2: Any, /) -> TileOrTensor:
    """The product."""
    return _apply(operator.mul, x1, x2)


def negative(x: Any, /) -> TileOrTensor:
    """`x` with the other sign."""
    return _apply(operator.neg, x)


def nextafter(x1: Any, x2: Any, /) -> TileOrTensor:
    """The next float after `x1`, in the direction of `x2`."""
    return _apply(float_parts.nextafter, x1, x2)


def not_equal(x1: Any, x2: Any, /) -> TileOrTensor:
    """Whether `x1` differs from `x2`."""
    return _apply(operator.ne, x1, x2)


def positive(x: Any, /) -> TileOrTensor:
    """A copy of `x`."""
    return _apply(operator.pos, x)


def pow(x1: Any, x2: Any, /) -> TileOrTensor:
    """`x1` to the power `x2`."""
    return _apply(operator.pow, x1, x2)


def real(x: Any, /) -> TileOrTensor:
    """A view of the real parts."""
    return _apply(operator.attrgetter("real"), x)


def reciprocal(x: Any, /) -> TileOrTensor:
    """1 / x."""
    return _apply(formulas.reciprocal, x)


def remainder(x1: Any, x2: Any, /) -> TileOrTensor:
    """The remainder of floor division, which has the sign of `x2`."""
    return _apply(operator.mod, x1, x2)


def round(x: Any, /) -> TileOrTensor:
    """Round each part to the nearest whole number, ties to even, keeping the type."""
    return _apply(functions.rint, x)


def sign(x: Any, /) -> TileOrTensor:
    """-1, 0 or 1, or for a complex number x / abs(x)."""
    return _apply(functions.sign, x)


def signbit(x: Any, /) -> TileOrTensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return _apply(formulas.signbit, x)


def sin(x: Any, /) -> TileOrTensor:
    """The sine."""
    return _apply(functions.sin, x)


def sinh(x: Any, /) -> TileOrTensor:
    """The hyperbolic sine."""
    return _apply(functions.sinh, x)


def sqrt(x: Any, /) -> TileOrTensor:
    """The square root."""
    return _apply(functions.sqrt, x)


def square(x: Any, /) -> TileOrTensor:
    """x * x."""
    return _apply(formulas.square, x)


def subtract(x1: Any, x2: Any, /) -> TileOrTensor:
    """The difference."""
    return _apply(operator.sub, x1, x2)


def tan(x: Any, /) -> TileOrTensor:
    """The tangent."""
    return _apply(functions.tan, x)


def tanh(x: Any, /) -> TileOrTensor:
    """The hyperbolic tangent."""
    return _apply(functions.tanh, x)


def trunc(x: Any, /) -> TileOrTensor:
    """Round toward zero, keeping the type."""
    return _apply(functions.trunc, x)

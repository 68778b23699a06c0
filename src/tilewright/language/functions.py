"""Element-wise functions, under NumPy's names."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from tilewright import dtypes
from tilewright.hints import TileOrTensor
from tilewright.ir.elementwise import CLIPS, ELEMENTWISE
from tilewright.language import arithmetic, complex_math, conversions, operands
from tilewright.language.dispatch import arity_error, elementwise_on_tensors
from tilewright.language.tile import Tile
from tilewright.language.vectors import componentwise


@componentwise
def elementwise(name: str, *xs: Any) -> Any:
    """Apply a row of the element-wise table to any numbers, with promotion and broadcasting."""
    if all(isinstance(x, (int, float)) and operands.is_weak(x) for x in xs):
        return arithmetic.on_literals(name, xs)
    dtype = dtypes.require_numeric(operands.common_type(*xs))
    if name == "pow" and dtype is not dtypes.bool_:
        base, exponent = xs
        if type(exponent) in (int, float) and exponent == 2:
            base = conversions.promoted(base, dtype)
            return elementwise("mul", base, base)
    if dtype.kind == "complex":
        return complex_math.apply(name, dtype, xs)
    return arithmetic.apply(name, dtype, xs)


def _function(row: str, doc: str, name: str = "") -> Callable[..., TileOrTensor]:
    arity = ELEMENTWISE[row].arity

    def function(*xs: Any) -> Any:
        if len(xs) != arity:
            raise arity_error(f"{function.__name__}()", arity, len(xs))
        return elementwise(row, *xs)

    function.__name__ = function.__qualname__ = name or row
    function.__doc__ = doc
    return elementwise_on_tensors(function)


abs = _function("abs", "The absolute value.")
minimum = _function("minimum", "The lesser of two values, or NaN if either is.")
maximum = _function("maximum", "The greater of two values, or NaN if either is.")
exp = _function("exp", "e to the power x.")
exp2 = _function("exp2", "2 to the power x. On the GPU, float32 results below 2**-126 are 0.")
expm1 = _function("expm1", "exp(x) - 1, accurate near 0.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2.")
log10 = _function("log10", "The logarithm to base 10.")
log1p = _function("log1p", "log(1 + x), accurate near 0.")
sqrt = _function("sqrt", "The square root.")
rsqrt = _function("rsqrt", "1 / sqrt(x).")
cbrt = _function("cbrt", "The cube root.")
power = _function("pow", "x ** y.", "power")
sin = _function("sin", "The sine.")
cos = _function("cos", "The cosine.")
tan = _function("tan", "The tangent.")
asin = _function("asin", "The inverse sine.")
acos = _function("acos", "The inverse cosine.")
atan = _function("atan", "The inverse tangent.")
atan2 = _function("atan2", "The angle of the point (x, y), given y and x.")
sinh = _function("sinh", "The hyperbolic sine.")
cosh = _function("cosh", "The hyperbolic cosine.")
tanh = _function("tanh", "The hyperbolic tangent.")
asinh = _function("asinh", "The inverse hyperbolic sine.")
acosh = _function("acosh", "The inverse hyperbolic cosine.")
atanh = _function("atanh", "The inverse hyperbolic tangent.")
erf = _function("erf", "The error function.")
erfc = _function("erfc", "1 - erf(x), accurate for large x.")
gamma = _function("gamma", "The gamma function. It is infinite at zeros, and NaN at negative integers.")
lgamma = _function("lgamma", "The logarithm of the size of the gamma function.")
floor = _function("floor", "Round down, keeping the type.")
ceil = _function("ceil", "Round up, keeping the type.")
trunc = _function("trunc", "Round toward zero, keeping the type.")
rint = _function("rint", "Round to the nearest whole number, ties to even, keeping the type.")
hypot: Callable[..., TileOrTensor] = _function("hypot", "sqrt(x * x + y * y), without overflow.")
copysign = _function("copysign", "The size of x with the sign of y.")
fmod = _function("fmod", "The remainder of float division toward zero, which has the sign of x.")
popcount = _function("popcount", "The number of one bits in an integer.")
clz = _function("clz", "The number of zero bits above an integer's highest one bit.")

# NumPy's other names for them.
arcsin = asin
arccos = acos
arctan = atan
arctan2 = atan2
arcsinh = asinh
arccosh = acosh
arctanh = atanh
round = rint


@elementwise_on_tensors
@componentwise
def fma(a: Any, b: Any, c: Any) -> TileOrTensor:
    """a * b + c, rounded once."""
    return elementwise("fma", a, b, c) if operands.common_type(a, b, c).is_float else a * b + c


def clip(x: Any, low: Any = None, high: Any = None) -> TileOrTensor:
    """`x`, raised to `low` and then lowered to `high`. Either may be None."""
    if low is None and high is None:
        return +x
    if low is None:
        return _at_most(x, high)
    if high is None:
        return _at_least(x, low)
    return _between(x, low, high)


def _bounded(row: str, x: Any, bound: Any) -> Any:
    is_float = (isinstance(x, Tile) or isinstance(bound, Tile)) and operands.common_type(x, bound).is_float
    return elementwise(row if is_float else CLIPS[row], x, bound)


@elementwise_on_tensors
def _at_most(x: Any, high: Any) -> Any:
    return _bounded("at_most", x, high)


@elementwise_on_tensors
def _at_least(x: Any, low: Any) -> Any:
    return _bounded("at_least", x, low)


@elementwise_on_tensors
def _between(x: Any, low: Any, high: Any) -> Any:
    return _at_most(_at_least(x, low), high)


@elementwise_on_tensors
def isnan(x: Any) -> TileOrTensor:
    """Whether `x` is NaN."""
    return x != x


@elementwise_on_tensors
@componentwise
def isinf(x: Any) -> TileOrTensor:
    """Whether `x` is infinite."""
    if not isinstance(x, Tile):
        return math.isinf(x)
    return arithmetic.is_infinite(x.real) | arithmetic.is_infinite(x.imag)


@elementwise_on_tensors
def isfinite(x: Any) -> TileOrTensor:
    """Whether `x` is neither infinite nor NaN."""
    return x * 0 == 0  # the product is NaN for both


@elementwise_on_tensors
@componentwise
def sign(x: Any) -> TileOrTensor:
    """-1, 0 or 1 in the type of `x`, or NaN. For a complex number, x / abs(x)."""
    dtype = operands.common_type(x)
    if dtype.kind == "complex":
        return complex_math.sign(conversions.to_tile(x))
    positive = arithmetic.where(x > 0, 1, abs(x) if dtype.is_float else x)  # -0.0 gives 0.0
    return positive if positive.dtype.kind in ("uint", "bool") else arithmetic.where(x < 0, -1, positive)


@elementwise_on_tensors
def sigmoid(x: Any) -> TileOrTensor:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + exp(x * -1.0))


@elementwise_on_tensors
@componentwise
def conjugate(x: Any) -> TileOrTensor:
    """The complex conjugate. A real number is its own."""
    operands.require_numbers(x)
    return x.conjugate()


conj = conjugate


@elementwise_on_tensors
def floor_of_quotient(a: Any, b: Any) -> TileOrTensor:
    """`a // b`, except that beside an infinity it is floor(a / b), as the array API standard prefers."""
    if not operands.common_type(a, b).is_float:
        return elementwise("floordiv", a, b)
    return arithmetic.where(isinf(a) | isinf(b), elementwise("div", a, b), elementwise("floordiv", a, b))


def cdiv(a: Any, b: Any) -> Any:
    """Integer division that rounds up, on the host or in a kernel."""
    if isinstance(a, Tile) or isinstance(b, Tile):
        return elementwise("cdiv", a, b)
    return -(-_integer(a) // _integer(b))


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`, which must be a constant."""
    n, power = _integer(n), 1
    while power < n:  # a tracer then holds a symbolic size only to lie between two powers
        power *= 2
    return power


def _integer(n: Any) -> Any:
    """Like `operator.index`, which would fix the value of a size that PyTorch is tracing."""
    return n if isinstance(n, int) or type(n).__name__ == "SymInt" else operator.index(n)


def log_to_base(x: Any, base: Any = math.e) -> Any:
    return log(x) if base is math.e else log(x) / log(base)

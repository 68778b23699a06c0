"""The element-wise operations: one row each, with its types, its meaning, its CUDA spelling and its derivative.

Operands have one type, and floats are float32 or float64: the language widens the narrow ones first.
In a spelling, `T` is the operands' C type and `U` an unsigned type at least as wide, in which integers wrap.
A derivative takes `f`, which has these operations as methods, then the result `y`, then the operands. It gives the
partial derivative by each operand, and at ties and kinks the one that PyTorch takes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import DType, bfloat16, bool_, float16, float32, float64, uint32, widened
from tilewright.ir import special

Derivative = Callable[..., Any]
_LN2, _LN10, _ERF_SCALE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)


@dataclass(frozen=True)
class Elementwise:
    """`cuda` is keyed by dtype, by kind, by "integer" or by "any"; its keys are the types that the row accepts."""

    name: str
    arity: int
    numpy: Callable[..., Any]
    cuda: dict[Any, str]
    derivative: Derivative | None = None  # None if it is constant between its steps, or not for floats
    predicate: bool = False

    def spelling(self, dtype: DType) -> str | None:
        keys = (dtype, dtype.kind, "integer" if dtype.is_integer else None, "any")
        return next((self.cuda[key] for key in keys if key in self.cuda), None)

    def accepts(self, dtype: DType) -> bool:
        return self.spelling(dtype) is not None and (widened(dtype) is dtype or self.name in ("where", "detach"))

    def result_type(self, dtype: DType) -> DType:
        return bool_ if self.predicate else dtype


def _libm(
    name: str, numpy: Callable[..., Any], derivative: Derivative | None = None, arity: int = 1, single: str = ""
) -> Elementwise:
    """A function of CUDA's math library. `single` names its float32 form, where that is not `name` plus "f"."""
    operands = "(" + ", ".join(f"{{{i}}}" for i in range(arity)) + ")"
    cuda = {float32: (single or name + "f") + operands, float64: name + operands}
    return Elementwise(name, arity, numpy, cuda, derivative)


def _wrapping(name: str, symbol: str, numpy: Callable[..., Any], derivative: Derivative) -> Elementwise:
    integer = "({T})(({U}){0} " + symbol + " ({U}){1})"
    return Elementwise(name, 2, numpy, {"float": f"{{0}} {symbol} {{1}}", "integer": integer}, derivative)


def _extreme(name: str, is_greater: bool, at_tie: float) -> Elementwise:
    """Where the operands are equal, the first gets the share `at_tie` of the gradient."""

    def derivative(f: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
        share = f.where(a == b, at_tie, f.where(a < b if is_greater else a > b, 0, f.ones_like(a)))
        return share, 1 - share

    numpy, helper, symbol = (np.maximum, "greatest", ">") if is_greater else (np.minimum, "least", "<")
    cuda = {"float": f"{helper}({{0}}, {{1}})", "any": f"{{0}} {symbol} {{1}} ? {{0}} : {{1}}"}
    return Elementwise(name, 2, numpy, cuda, derivative)


def _of_product(f: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return b, a


def _of_power(f: Any, y: Any, base: Any, exponent: Any) -> tuple[Any, Any]:
    by_base = f.where(exponent == 0, 0, exponent * f.pow(base, exponent - 1))
    return by_base, f.where((base == 0) & (exponent >= 0), 0, y * f.log(base))


def _bitwise(name: str, symbol: str, numpy: Callable[..., Any]) -> Elementwise:
    return Elementwise(name, 2, numpy, dict.fromkeys(("bool", "integer"), f"{{0}} {symbol} {{1}}"))


def _comparison(name: str, symbol: str, numpy: Callable[..., Any]) -> Elementwise:
    return Elementwise(name, 2, numpy, {"any": f"{{0}} {symbol} {{1}}"}, predicate=True)


def _in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: np.asarray(function(*(np.asarray(x, np.float64) for x in xs))).astype(xs[0].dtype)


def _on_integers(function: Callable[..., int], arity: int) -> Callable[..., Any]:
    """Apply a function of Python's integers, and wrap its results."""
    each = np.frompyfunc(lambda *numbers: function(*map(int, numbers)) % 2**64, arity, 1)
    return lambda *xs: np.asarray(each(*xs), np.uint64).astype(xs[0].dtype)


def _combinations(n: Any, k: Any) -> Any:
    return _on_integers(functools.partial(special.comb, greatest=int(np.iinfo(n.dtype).max)), 2)(n, k)


def _bits(x: Any) -> Any:
    return np.asarray(x).view(f"u{x.itemsize}")


def _leading_zeros(x: Any) -> Any:
    smeared = _bits(x)
    for distance in (1, 2, 4, 8, 16, 32):  # copy the highest one bit into all the bits below it
        smeared = smeared | (smeared >> distance)
    return (8 * x.itemsize - np.bitwise_count(smeared)).astype(x.dtype)


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "u":
        return np.power(base, exponent)
    if base.dtype.kind == "f":
        # NumPy may take a square root, which differs from C's power at -0 and at -infinity.
        differs = (exponent == 0.5) & ((base == 0) | np.isinf(base))
        return np.where(differs, np.abs(base), np.power(base, exponent))
    # A negative power is a fraction, which truncates to 0 unless the base is 1 or -1.
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, whole)


def _fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    if a.dtype == np.float32:
        return (np.asarray(a, np.float64) * b + c).astype(a.dtype)
    total = np.asarray(a, np.longdouble) * b + c
    # A long double holds only the top of the product, and where the sum cancels the rest would show.
    cancels = np.abs(total) < np.abs(c) / 16
    if cancels.any():
        (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
        total = np.where(cancels, a_high * b_high + c + (a_high * b_low + a_low * b_high) + a_low * b_low, total)
    return total.astype(a.dtype)


def _halves(x: Any) -> tuple[Any, Any]:
    """Split float64 numbers into two long doubles of about 27 bits, whose products are exact."""
    high = (_bits(x) >> 27 << 27).view(np.float64).astype(np.longdouble)
    return high, x - high


def _permute_bytes(low: Any, high: Any, selector: Any) -> Any:
    """Each hexadecimal digit of the selector numbers one of the eight bytes of two words."""
    both = low.astype(np.uint64) | high.astype(np.uint64) << 32
    chosen = [(both >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4)]
    return np.bitwise_or.reduce(chosen).astype(np.uint32)


def _on_pairs(dtype: DType, one: int) -> list[Elementwise]:
    """Arithmetic on two 16-bit floats in a word. `one` is the bits of 1.0. Before sm_90, bfloat16 has only an FMA."""

    def row(name: str, function: Callable[..., Any], operands: str, arity: int = 2) -> Elementwise:
        def half(words: Any, shift: int) -> Any:
            return np.asarray(words >> shift).astype(np.uint16).view(dtype.numpy).astype(np.float32)

        def on_halves(*words: Any) -> Any:
            results = (np.asarray(function(*(half(each, shift) for each in words))) for shift in (0, 16))
            low, high = (result.astype(dtype.numpy).view(np.uint16).astype(np.uint32) for result in results)
            return low | high << 16

        return Elementwise(f"{name}_{dtype}x2", arity, on_halves, {uint32: f"fma_{dtype}x2({operands})"})

    ones, signs = one * 0x10001, 0x80008000
    return [
        row("add", np.add, f"{{0}}, {ones:#x}u, {{1}}"),
        row("sub", np.subtract, f"{{1}}, {ones | signs:#x}u, {{0}}"),
        row("mul", np.multiply, f"{{0}}, {{1}}, {signs:#x}u"),  # adding -0 keeps the sign of a zero
        row("fma", lambda a, b, c: a * b + c, "{0}, {1}, {2}", 3),  # used only where the result is exact
    ]


_ROWS = [
    _wrapping("add", "+", np.add, lambda f, y, a, b: (1, 1)),
    _wrapping("sub", "-", np.subtract, lambda f, y, a, b: (1, -1)),
    _wrapping("mul", "*", np.multiply, _of_product),
    # This one is rounded before any sum.
    Elementwise("mul_unfused", 2, np.multiply, {"float": "{0} * {1}"}, _of_product),
    Elementwise("div", 2, np.divide, {"float": "{0} / {1}"}, lambda f, y, a, b: (1 / b, a * (1 / b) * -(1 / b))),
    Elementwise("floordiv", 2, np.floor_divide, {
        "uint": "{1} ? {0} / {1} : 0", "int": "floor_divide<{T}, {U}>({0}, {1})", "float": "floor_quotient({0}, {1})",
    }),
    Elementwise("mod", 2, np.remainder, {
        "uint": "{1} ? {0} % {1} : 0", "int": "floor_modulo<{T}>({0}, {1})", "float": "floor_remainder({0}, {1})",
    }, lambda f, y, a, b: (1, -(a // b))),
    Elementwise("cdiv", 2, lambda a, b: np.floor_divide(a, b) + (np.remainder(a, b) != 0), {
        "integer": "ceil_divide<{T}, {U}>({0}, {1})",
    }),
    Elementwise("pow", 2, _power, {
        float32: "powf({0}, {1})", float64: "pow({0}, {1})", "integer": "integer_power<{T}, {U}>({0}, {1})",
    }, _of_power),
    Elementwise("neg", 1, np.negative, {"float": "-{0}", "integer": "({T})(0 - ({U}){0})"}, lambda f, y, x: -1),
    Elementwise("abs", 1, np.abs, {
        float32: "fabsf({0})", float64: "fabs({0})", "int": "{0} < 0 ? ({T})(0 - ({U}){0}) : {0}",
        "uint": "{0}", "bool": "{0}",
    }, lambda f, y, x: f.sign(x)),
    _extreme("minimum", is_greater=False, at_tie=0.5),
    _extreme("maximum", is_greater=True, at_tie=0.5),
    _extreme("at_most", is_greater=False, at_tie=1),
    _extreme("at_least", is_greater=True, at_tie=1),
    Elementwise("where", 3, np.where, {"any": "{0} ? {1} : {2}"}),
    Elementwise("detach", 1, np.asarray, {"float": "{0}"}),
    _bitwise("and", "&", np.bitwise_and),
    _bitwise("or", "|", np.bitwise_or),
    _bitwise("xor", "^", np.bitwise_xor),
    Elementwise("not", 1, np.invert, {"bool": "!{0}", "integer": "~{0}"}),
    Elementwise("shl", 2, np.left_shift, {"integer": "({U}){1} < {bits} ? ({T})(({U}){0} << {1}) : 0"}),
    Elementwise("shr", 2, np.right_shift, {
        "uint": "{1} < {bits} ? {0} >> {1} : 0", "int": "{0} >> (({U}){1} < {bits} ? {1} : {bits} - 1)",
    }),
    Elementwise("popcount", 1, lambda x: np.bitwise_count(_bits(x)).astype(x.dtype), {
        "integer": "count_ones(({U})(u{bits}){0})",
    }),
    Elementwise("clz", 1, _leading_zeros, {"integer": "leading_zeros(({U})(u{bits}){0}) - (8 * sizeof({U}) - {bits})"}),
    Elementwise("gcd", 2, _on_integers(math.gcd, 2), {"integer": "common_divisor<{T}, {U}>({0}, {1})"}),
    Elementwise("isqrt", 1, _on_integers(special.isqrt, 1), {"integer": "integer_root<{T}, {U}>({0})"}),
    Elementwise("perm", 2, _on_integers(special.perm, 2), {"integer": "permutations<{T}, {U}>({0}, {1})"}),
    Elementwise("comb", 2, _combinations, {"integer": "combinations<{T}>({0}, {1})"}),
    _comparison("lt", "<", np.less),
    _comparison("le", "<=", np.less_equal),
    _comparison("eq", "==", np.equal),
    _comparison("ne", "!=", np.not_equal),
    _libm("exp", np.exp, lambda f, y, x: y),
    _libm("exp2", np.exp2, lambda f, y, x: y * _LN2, single="fast_exp2"),
    _libm("expm1", np.expm1, lambda f, y, x: f.exp(x)),
    _libm("log", np.log, lambda f, y, x: 1 / x),
    _libm("log2", np.log2, lambda f, y, x: 1 / (x * _LN2)),
    _libm("log10", np.log10, lambda f, y, x: 1 / (x * _LN10)),
    _libm("log1p", np.log1p, lambda f, y, x: 1 / (1 + x)),
    _libm("sqrt", np.sqrt, lambda f, y, x: 0.5 / y),
    _libm("rsqrt", _in_double(lambda x: 1 / np.sqrt(x)), lambda f, y, x: -0.5 * y * y * y),
    _libm("cbrt", np.cbrt, lambda f, y, x: 1 / (3 * y * y)),
    _libm("sin", np.sin, lambda f, y, x: f.cos(x)),
    _libm("cos", np.cos, lambda f, y, x: -f.sin(x)),
    _libm("tan", np.tan, lambda f, y, x: 1 + y * y),
    _libm("asin", np.arcsin, lambda f, y, x: f.rsqrt(1 - x * x)),
    _libm("acos", np.arccos, lambda f, y, x: -f.rsqrt(1 - x * x)),
    _libm("atan", np.arctan, lambda f, y, x: 1 / (1 + x * x)),
    _libm("sinh", np.sinh, lambda f, y, x: f.cosh(x)),
    _libm("cosh", np.cosh, lambda f, y, x: f.sinh(x)),
    _libm("tanh", np.tanh, lambda f, y, x: 1 - y * y),
    _libm("asinh", np.arcsinh, lambda f, y, x: f.rsqrt(x * x + 1)),
    _libm("acosh", np.arccosh, lambda f, y, x: f.rsqrt(x * x - 1)),
    _libm("atanh", np.arctanh, lambda f, y, x: 1 / (1 - x * x)),
    _libm("erf", _in_double(np.frompyfunc(math.erf, 1, 1)), lambda f, y, x: _ERF_SCALE * f.exp(-x * x)),
    _libm("erfc", _in_double(np.frompyfunc(math.erfc, 1, 1)), lambda f, y, x: -_ERF_SCALE * f.exp(-x * x)),
    Elementwise("gamma", 1, _in_double(np.frompyfunc(special.gamma, 1, 1)), {
        float32: "tgammaf({0})", float64: "tgamma({0})",
    }, lambda f, y, x: y * f.digamma(x)),
    _libm("lgamma", _in_double(np.frompyfunc(special.lgamma, 1, 1)), lambda f, y, x: f.digamma(x)),
    _libm("floor", np.floor),
    _libm("ceil", np.ceil),
    _libm("trunc", np.trunc),
    _libm("rint", np.rint),
    _libm("atan2", np.arctan2, lambda f, y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)), 2),
    _libm("hypot", np.hypot, lambda f, y, a, b: (a / y, b / y), 2),
    _libm("copysign", np.copysign, lambda f, y, a, b: (f.sign(a) * f.sign(y), 0), 2),
    _libm("fmod", np.fmod, lambda f, y, a, b: (1, f.rint((y - a) / b)), 2),
    _libm(
        "remainder", _in_double(np.frompyfunc(special.remainder, 2, 1)), lambda f, y, a, b: (1, f.rint((y - a) / b)), 2
    ),
    _libm("nextafter", np.nextafter, lambda f, y, a, b: (1, 0), 2),
    # Exponents are small whole numbers, held as floats.
    Elementwise("ldexp", 2, lambda x, n: np.ldexp(x, n.astype(np.int32)), {
        "float": "scaled({0}, (int){1})",
    }, lambda f, y, x, n: (f.ldexp(1, n), 0)),
    Elementwise("exponent", 1, lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0).astype(x.dtype), {
        "float": "({T})split({0}).exponent",
    }),
    Elementwise("mantissa", 1, lambda x: np.frexp(x)[0], {
        "float": "split({0}).mantissa",
    }, lambda f, y, x: f.ldexp(1, -f.exponent(x))),
    Elementwise("fraction", 1, lambda x: np.modf(x)[0], {"float": "fraction({0})"}, lambda f, y, x: 1),
    _libm("fma", _fused_multiply_add, lambda f, y, a, b, c: (b, a, 1), 3),
    # Only the compiler makes these.
    Elementwise("tanh_roughly", 1, np.tanh, {float32: "tanh_roughly({0})"}),
    Elementwise("mul_unless_zero", 2, lambda a, b: np.where(a == 0, a, a * b), {
        "float": "{0} == 0 ? {0} : {0} * {1}",
    }, _of_product),
    Elementwise("mul_unless_either_zero", 2, lambda a, b: np.where((a == 0) | (b == 0), 0, a * b), {
        "float": "({0} == 0) | ({1} == 0) ? 0 : {0} * {1}",
    }, _of_product),
    Elementwise("and_xor", 3, lambda a, b, c: a & b ^ c, {uint32: "and_xor({0}, {1}, {2})"}),
    Elementwise("permute_bytes", 3, _permute_bytes, {uint32: "__byte_perm({0}, {1}, {2})"}),
    *_on_pairs(float16, one=0x3C00),
    *_on_pairs(bfloat16, one=0x3F80),
]  # fmt: skip

ELEMENTWISE = {row.name: row for row in _ROWS}
# `tw.clip`'s rows differ from these only in their derivatives, so no pass after the proofs sees them.
CLIPS = {"at_most": "minimum", "at_least": "maximum"}

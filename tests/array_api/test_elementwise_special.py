"""The standard's special cases, and the accuracy of complex functions. Each test runs many functions in one kernel."""

import math
from fractions import Fraction

import numpy as np
import pytest

import tilewright as tw
from tilewright.array_api import elementwise as xp

INF, NAN = math.inf, math.nan
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, INF, -INF, NAN]
TRANSCENDENTAL = (
    "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh",
    "asin", "acos", "atan", "asinh", "acosh", "atanh",
)  # fmt: skip
COMPLEX_TYPES = [np.complex64, np.complex128]


@tw.kernel
def _apply_each(out: tw.Out, a: tw.In, b: tw.In, functions: tw.Const):
    operands = [x.load(out.offset[1], 128) for x in (a, b) if x is not None]
    for i, function in enumerate(functions):
        out[i].store(function(*operands))


def each(names, a, b=None):
    """Map each name to that function's results, in the type of `a`."""
    out = tw.zeros((len(names), len(a)), a.dtype)
    functions = tuple(getattr(xp, name) for name in names)
    _apply_each(out.partition((len(names), 128)), tw.tensor(a), None if b is None else tw.tensor(b), functions)
    return dict(zip(names, out.numpy(), strict=True))


def grid(values, dtype):
    return [axis.ravel() for axis in np.meshgrid(np.array(values, dtype), np.array(values, dtype))]


def joined(real, imag, dtype):
    z = np.empty(np.broadcast(real, imag).shape, dtype)
    z.real, z.imag = real, imag
    return z


def assert_parts_match(name, inputs, result, expected, signs_matter=True, units=12):
    """Each part is within so many units in its last place, and zeros and infinities have the right sign."""
    limits = np.finfo(result.dtype)
    with np.errstate(all="ignore"):
        expected = expected.astype(result.dtype)
        for ours, theirs in ((result.real, expected.real), (result.imag, expected.imag)):
            ours, theirs = (np.where(signs_matter, part, abs(part)) for part in (ours, theirs))
            close = np.isclose(ours, theirs, rtol=units * limits.eps, atol=units * limits.smallest_subnormal)
            good = np.where(np.isnan(theirs), np.isnan(ours), close & (np.signbit(ours) == np.signbit(theirs)))
            assert good.all(), f"{name} of {inputs[~good][0]} is {result[~good][0]}, not {expected[~good][0]}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_functions_of_one_operand(device, dtype):
    limits = np.finfo(dtype)
    x = np.array([*SPECIAL, -NAN, 1.5, 2.5, limits.max, limits.smallest_subnormal, -limits.tiny], dtype)
    others = ("abs", "ceil", "floor", "round", "trunc", "sign", "signbit", "square", "reciprocal", "negative")
    with np.errstate(all="ignore"):
        for name, result in each((*TRANSCENDENTAL, *others, "isfinite", "isinf", "isnan"), x).items():
            assert_parts_match(name, x, result, getattr(np, name)(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_functions_of_two_operands(device, dtype):
    a, b = grid([*SPECIAL, -NAN, np.finfo(dtype).max * 0.75, -np.finfo(dtype).smallest_subnormal], dtype)
    names = (
        "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "atan2", "hypot", "copysign",
        "nextafter", "logaddexp", "minimum", "maximum", "equal", "not_equal", "less", "greater_equal",
    )  # fmt: skip
    with np.errstate(all="ignore"):
        for name, result in each(names, a, b).items():
            expected = getattr(np, name)(a, b)
            if name == "floor_divide":  # the standard allows NumPy's results too, but prefers these
                expected = np.where(np.isinf(a) | np.isinf(b), np.floor(a / b), expected)
            has_no_order = name in ("minimum", "maximum") and (a == 0) & (b == 0)
            assert_parts_match(name, np.c_[a, b], result, expected, np.logical_not(has_no_order))


def test_a_power_of_one_half_is_not_a_square_root(real_device):
    roots = (tw.tensor([-INF, -0.0, 4]) ** 0.5).numpy()
    assert roots.tolist() == [INF, 0, 2] and not np.signbit(roots).any()


def standard(name, z):
    """NumPy's results are C's, except where the standard asks for others."""
    x, y = z.real, z.imag
    if name == "expm1":
        power = np.exp(z)
        return joined(np.where(np.isfinite(z), np.expm1(z).real + 0.0, power.real - 1), power.imag, z.dtype)
    if name == "log1p":
        shifted = np.log(joined(1 + x, y, z.dtype))
        return joined(np.where(abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, shifted.real), shifted.imag, z.dtype)
    if name == "tan":
        turned = standard("tanh", joined(-y, x, z.dtype))
        return joined(turned.imag, -turned.real, z.dtype)
    result = getattr(np, name)(z)
    if name == "tanh":
        result = np.where((x == 0) & ~np.isfinite(y), joined(x, NAN, z.dtype), result)
        return np.where(np.isinf(x), joined(np.sign(x), np.copysign(0, y), z.dtype), result)
    return result


@pytest.mark.parametrize("dtype", COMPLEX_TYPES)
def test_complex_special_cases_and_branch_cuts(device, dtype):
    z = joined(*grid(SPECIAL, float), dtype)
    with np.errstate(all="ignore"):
        for name, result in each(TRANSCENDENTAL, z).items():
            expected = standard(name, z.astype(complex))
            # Beside a NaN, in the operand or in the result, the next test has the signs that are specified.
            is_open = np.isnan(z) | np.isnan(expected) | (name.startswith("exp") & np.isinf(z.imag))
            assert_parts_match(name, z, result, expected, ~is_open)


SIGNED = {
    "exp": [((-INF, INF), (0, 0)), ((INF, INF), (INF, NAN)), ((INF, NAN), (INF, NAN)), ((NAN, 0), (NAN, 0))],
    "expm1": [((-0.0, 0), (0, 0)), ((-INF, NAN), (-1, 0)), ((INF, 0), (INF, 0)), ((NAN, 0), (NAN, 0))],
    "sinh": [((0, INF), (0, NAN)), ((INF, NAN), (INF, NAN)), ((NAN, 0), (NAN, 0))],
    "cosh": [((INF, INF), (INF, NAN)), ((INF, NAN), (INF, NAN))],
    "tanh": [((0, INF), (0, NAN)), ((0, NAN), (0, NAN)), ((INF, 2), (1, 0)), ((NAN, 0), (NAN, 0))],
    "sqrt": [((NAN, INF), (INF, INF)), ((INF, NAN), (INF, NAN))],
    "log": [((-INF, NAN), (INF, NAN)), ((NAN, INF), (INF, NAN))],
    "acos": [((-0.0, NAN), (math.pi / 2, NAN)), ((NAN, INF), (NAN, -INF))],
    "acosh": [((-INF, NAN), (INF, NAN)), ((NAN, INF), (INF, NAN))],
    "asinh": [((NAN, 0), (NAN, 0)), ((INF, NAN), (INF, NAN))],
    "atanh": [((0, NAN), (0, NAN)), ((INF, NAN), (0, NAN)), ((NAN, INF), (0, math.pi / 2))],
    "sign": [((-0.0, -0.0), (0, 0)), ((INF, NAN), (NAN, NAN)), ((-INF, 2), (-1, 0)), ((-3, 4), (-0.6, 0.8))],
    "round": [((2.5, -0.5), (2, -0.0)), ((NAN, INF), (NAN, INF))],
    "abs": [((NAN, -INF), (INF, 0)), ((-0.0, -2), (2, 0))],
}


@pytest.mark.parametrize("name", SIGNED)
def test_the_signs_that_the_standard_gives_beside_a_nan(real_device, name):
    z, expected = (np.array([complex(*pair) for pair in column]) for column in zip(*SIGNED[name], strict=True))
    assert_parts_match(name, z, getattr(xp, name)(tw.tensor(z)).numpy().astype(complex), expected)


def hard_parts(rng, dtype, count):
    """Of any size, ordinary, beside the branch points, near the overflow of exp, and extreme."""
    limits = np.finfo(dtype)
    kinds = [
        2.0 ** rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, count),
        2.0 ** rng.uniform(-35, 35, count),
        rng.uniform(0, 3, count),
        1 + rng.choice([-1, 1], count) * 2.0 ** rng.uniform(-limits.nmant - 3, 0, count),
        rng.uniform(0, 2.3 * math.log(limits.max), count),
        rng.choice([0, 1, limits.max, limits.smallest_subnormal, math.pi / 2], count),
    ]
    return np.choose(rng.integers(len(kinds), size=count), kinds) * rng.choice([-1, 1], count)


@pytest.mark.parametrize("dtype", COMPLEX_TYPES)
def test_each_part_is_accurate_over_the_whole_range(real_device, dtype):
    rng = np.random.default_rng(0)
    z = joined(hard_parts(rng, dtype, 4001), hard_parts(rng, dtype, 4001), dtype)
    z[:200] = np.exp(1j * rng.uniform(-4, 4, 200))
    with np.errstate(all="ignore"):
        for name, result in each(TRANSCENDENTAL, z).items():
            expected = standard(name, z.astype(np.clongdouble))
            # Where a real part vanishes by cancellation, it is accurate only beside the imaginary one.
            cancels = name in ("expm1", "log1p") and abs(expected.real) < np.minimum(abs(z) ** 2, 1) / 2
            kept = ~np.isnan(expected) & np.logical_not(cancels)
            assert_parts_match(name, z[kept], result[kept], expected[kept], name != "expm1", units=24)


@pytest.mark.parametrize("dtype", COMPLEX_TYPES)
def test_log1p_beside_the_circle_where_its_real_part_vanishes(real_device, dtype):
    z = (np.exp(1j * np.geomspace(1e-3, 3, 50)) - 1).astype(dtype)
    excess = [(1 + Fraction(w.real)) ** 2 + Fraction(w.imag) ** 2 - 1 for w in z.tolist()]
    assert_parts_match("log1p", z, xp.log1p(tw.tensor(z)).numpy().real, np.log1p(np.float64(excess)) / 2)


@pytest.mark.parametrize("dtype", COMPLEX_TYPES)
def test_complex_products_round_alike_on_every_device(device, dtype):
    rng = np.random.default_rng(0)
    z = joined(*rng.normal(size=(2, 100)) * 1e9, dtype)
    product = each(("multiply",), z, z.conj())["multiply"]
    np.testing.assert_array_equal(product, z.real * z.real + z.imag * z.imag)


@pytest.mark.parametrize("dtype", COMPLEX_TYPES)
def test_complex_powers(real_device, dtype):
    huge = float(np.finfo(dtype).max)
    exact = [(1j, 2, -1), (-2, 3, -8), (1 + 1j, -4, -0.25), (1j, 127, -1j), (NAN, 0, 1), (0, 0, 1), (0, 2.5 + 1j, 0)]
    close = [(-1, 0.5, 1j), (complex(-1, -0.0), 0.5, -1j), (1j, 1j, math.exp(-math.pi / 2)), (huge * 1j, -2, 0)]
    z, w, expected = np.array([*exact, *close, (1j, 128, 1)], dtype).T
    result = each(("pow",), z.copy(), w.copy())["pow"]
    np.testing.assert_array_equal(result[: len(exact)], expected[: len(exact)])
    np.testing.assert_allclose(result, expected, rtol=256 * np.finfo(dtype).eps)


def test_a_real_operand_meets_each_part_alone(real_device):
    z, x = np.array([complex(INF, -0.0), complex(-0.0, 0), complex(NAN, 3)]), np.array([2.0, -0.0, INF])
    with np.errstate(all="ignore"):
        expected = {
            "add": (z.real + x, z.imag),
            "subtract": (z.real - x, z.imag),
            "multiply": (z.real * x, z.imag * x),
            "divide": (z.real / x, z.imag / x),
        }
    for name, result in each(tuple(expected), z, x).items():
        assert_parts_match(name, z, result, joined(*expected[name], complex))


def test_fma_gives_the_whole_rounding_error_of_a_float64_product(real_device):
    a, b = np.random.default_rng(0).normal(size=(2, 64))
    errors = [float(Fraction(p) * Fraction(q) - Fraction(p * q)) for p, q in zip(a, b, strict=True)]
    assert tw.fma(tw.tensor(a), tw.tensor(b), tw.tensor(-a * b)).tolist() == errors


def test_a_real_number_meets_each_part_of_a_tensor_alone(real_device):
    z = tw.tensor([complex(INF, 1)])
    assert (z * 2).item() == (2 * z).item() == (z / 0.5).item() == complex(INF, 2)
    z *= 2
    assert z.item() == complex(INF, 2)

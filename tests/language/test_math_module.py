"""Every function of `math` takes run-time values, and gives what Python does, or where Python raises what C does."""

import inspect
import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import on_threads, on_tiles

import tilewright as tw
from tilewright.types import vector

INF, NAN = math.inf, math.nan
FUNCTIONS = [name for name in dir(math) if inspect.isbuiltin(getattr(math, name))]
needs_3_12 = pytest.mark.skipif(not hasattr(math, "sumprod"), reason="needs Python 3.12")

# How each function that does not take one float is called.
OF_FLOATS = {
    **dict.fromkeys(("atan2", "copysign", "fmod", "nextafter", "pow", "remainder"), lambda f, x, y, n: f(x, y)),
    "ldexp": lambda f, x, y, n: f(x, n),
    "hypot": lambda f, x, y, n: (f(x), f(x, y), f(x, 2, y)),
    "isclose": lambda f, x, y, n: (f(x, y), f(x, y, rel_tol=0.45), f(x, y, abs_tol=1.1)),
    "dist": lambda f, x, y, n: f((x, 1), [0, y]),
    "fsum": lambda f, x, y, n: f([x, y, 0.25]),
    "prod": lambda f, x, y, n: f([x, y], start=-1),
    "sumprod": lambda f, x, y, n: f([x, y], [0.5, -0.25]),
    "fma": lambda f, x, y, n: f(x, 0.5, y),
}
OF_INTEGERS = {
    "gcd": lambda f, n, k: (f(n), f(n, k), f(n, k, 6)),
    "lcm": lambda f, n, k: (f(n), f(n, k)),
    "isqrt": lambda f, n, k: f(n),
    "comb": lambda f, n, k: f(n, k),
    "perm": lambda f, n, k: f(n, k),
    "factorial": lambda f, n, k: f(n),
}
EXACT = ("ceil", "copysign", "fabs", "floor", "fmod", "frexp", "ldexp", "modf", "nextafter", "remainder", "sqrt", "ulp")


@tw.kernel
def in_tiles(out: tw.Out, a: tw.In, b: tw.In, c: tw.In, function: tw.Const):
    size = out.shape[1]
    for i, result in enumerate(function(*(x.load(0, size) for x in (a, b, c) if x is not None))):
        out[i] = result


@tw.thread_kernel(threads=1)
def in_threads(out: tw.Out, a: tw.In, b: tw.In, c: tw.In, function: tw.Const):
    t = tw.this_block().rank
    for i, result in enumerate(function(*(x[t] for x in (a, b, c) if x is not None))):
        out[i, t] = result


def run(kind, function, count, *arrays, dtype=None):
    """The `count` results of `function` at each position of the arrays."""
    out = tw.zeros((count, len(arrays[0])), dtype or arrays[0].dtype)
    kernel = in_tiles.using(warps=8) if kind == "tiles" else in_threads.using(threads=len(arrays[0]))
    kernel(out.partition(out.shape), *[*map(tw.tensor, arrays), None, None][:3], function)
    return out.numpy()


def flat(results):
    return [x for result in results for x in (result if isinstance(result, tuple) else (result,))]


def of_one(f, x, y, n):
    return f(x)


def edges(dtype):
    limits = ml_dtypes.finfo(dtype)
    tiny, least, greatest = (float(x) for x in (limits.smallest_subnormal, limits.tiny, limits.max))
    return np.array(
        [0, -0.0, INF, -INF, NAN, tiny, -3 * tiny, least / 2, greatest, 1, -1, 0.3, -0.7, 2.5, -2, 9], dtype
    )


def model(name, dtype):
    """Python's function, for floats of this type, and with C's results in place of exceptions."""
    function, kind = getattr(math, name), np.dtype(dtype).type
    special = {
        "nextafter": lambda x, y: np.nextafter(kind(x), kind(y)),
        "ulp": lambda x: (
            abs(x) if math.isinf(x) else np.spacing(min(kind(abs(x)), np.nextafter(kind(INF), 0) * kind(0.9)))
        ),
    }
    instead = {
        **dict.fromkeys(("floor", "ceil", "trunc"), lambda x: 0 if x != x else math.copysign(2**63, x)),
        "gamma": lambda x: NAN if x < -0.5 else math.copysign(INF, x),
        "lgamma": lambda x: INF,
        "remainder": lambda x, y: NAN,
        "fsum": sum,
    }

    def modelled(*args, **options):
        try:
            result = special.get(name, function)(*args, **options)
        except (ValueError, OverflowError):
            return (instead.get(name) or getattr(np, name))(*args)
        return min(max(result, -(2**63)), 2**63) if type(result) is int else result

    return modelled


@pytest.mark.parametrize("kind", ["tiles", "threads"])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_every_function_of_floats(device, kind, dtype, rtol):
    names = [name for name in FUNCTIONS if name not in OF_INTEGERS]
    x, y = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    n = np.repeat([0, 1, -1, 2, -24, -127, -149, -150, 128, 276, -277, -1074, -1075, 2097, 2**40, -(2**63)], 16)
    labels, expected = [], []
    with np.errstate(all="ignore"):
        for name in names:
            call, function = OF_FLOATS.get(name, of_one), model(name, dtype)
            rows = [flat([call(function, *row)]) for row in zip(x.tolist(), y.tolist(), n.tolist(), strict=True)]
            labels += [name] * len(rows[0])
            expected += list(np.array(rows, np.float64).astype(dtype).T)

    calls = tuple((OF_FLOATS.get(name, of_one), getattr(math, name)) for name in names)
    results = run(kind, lambda *xs: flat([call(f, *xs) for call, f in calls]), len(labels), x, y, n)
    slack, greatest = 4 * float(np.finfo(dtype).smallest_subnormal), np.finfo(dtype).max
    wrong = []
    for name, result, right in zip(labels, results, expected, strict=True):
        if name in EXACT:
            same = np.where(
                np.isnan(right), np.isnan(result), (result == right) & (np.signbit(result) == np.signbit(right))
            )
        else:  # an error of one place may overflow
            finite = np.where(abs(right) == greatest, result.clip(-greatest, greatest), result)
            same = np.isclose(finite, right, rtol, slack, equal_nan=True)
        wrong += [(name, x[i], y[i], n[i], result[i], right[i]) for i in np.flatnonzero(~same)[:3]]
    assert wrong == []


def wrapped(number, dtype):
    return np.array(number % 2**64, np.uint64).astype(dtype)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("tiles", np.int64), ("threads", np.int64), ("threads", np.uint64), ("tiles", np.int8)]
)
def test_every_function_of_integers(device, kind, dtype):
    wide = np.uint64 if dtype is np.uint64 else np.int64
    numbers = [0, 1, 2, 12, 20, 21, 33, 65, 66, 67, -18, 2**32 - 1, 3037000499**2 - 1, 3037000499**2, 2**63 - 1, -1]
    n, k = (grid.ravel() for grid in np.meshgrid(*[np.array([wrapped(number, dtype) for number in numbers])] * 2))
    greatest = int(np.iinfo(wide).max)
    models = {
        "isqrt": lambda n: math.isqrt(max(n, 0)),
        "comb": lambda n, k: min(math.comb(n, min(k, n - k, 70)), greatest) if 0 <= k <= n else 0,
        "perm": lambda n, k: math.perm(n, min(k, 70)) if 0 <= k <= n else 0,
        "factorial": lambda n: math.factorial(min(n, 70)) if n >= 0 else 0,
    }
    expected = [
        [
            wrapped(x, wide)
            for x in flat(call(models.get(name, getattr(math, name)), *row) for name, call in OF_INTEGERS.items())
        ]
        for row in zip(n.tolist(), k.tolist(), strict=True)
    ]
    calls = tuple((call, getattr(math, name)) for name, call in OF_INTEGERS.items())
    results = run(kind, lambda *xs: flat([call(f, *xs) for call, f in calls]), len(expected[0]), n, k, dtype=wide)
    np.testing.assert_array_equal(results.T, expected)


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float8_e5m2, tw.float8_e4m3fn], ids=str)
def test_narrow_floats_have_their_own_neighbours(device, dtype):
    def parts(x, y):
        assert (
            math.ldexp(x, 1).dtype == math.degrees(x).dtype == math.modf(x)[0].dtype == math.hypot(x, y).dtype == dtype
        )
        return math.nextafter(x, y), math.ulp(x), math.ldexp(*math.frexp(x)), math.fsum(math.modf(x))

    x, y = (grid.ravel() for grid in np.meshgrid(edges(dtype.numpy), edges(dtype.numpy)))
    limits, wide = ml_dtypes.finfo(dtype.numpy), x.astype(np.float64)
    with np.errstate(all="ignore"):
        ulp = 2.0 ** (np.floor(np.log2(np.maximum(abs(wide), float(limits.tiny)))) - limits.nmant)
        expected = [np.nextafter(x, y).astype(np.float64), ulp, wide, wide]
    np.testing.assert_array_equal(run("tiles", parts, 4, x, y, dtype=tw.float64), expected)


@needs_3_12
def test_several_steps(device):
    x, y = (grid.ravel() for grid in np.meshgrid(edges(np.float64), edges(np.float64)))
    counts = (0, 1, 2, 4, 2**62)
    expected = np.array([[math.nextafter(a, b, steps=n) for a, b in zip(x, y, strict=True)] for n in counts])
    results = run(
        "threads", lambda a, b, one: [math.nextafter(a, b, steps=n * one) for n in counts], 5, x, y, np.ones(256, int)
    )
    np.testing.assert_array_equal(results, expected)
    assert (np.signbit(results) == np.signbit(expected))[expected == expected].all()


def test_fsum_is_exact(device):
    rng = np.random.default_rng(0)
    rows = rng.choice([-1, 1, 3, -3], (64, 7)) * 2.0 ** rng.choice([-107, -106, -54, -53, 0, 1, 53, 300], (64, 7))
    rows[0] = 1e100, 1.0, -1e100, 1e-100, 1e50, -1.0, -1e50
    expected = [math.fsum(row) for row in rows]
    assert on_threads(lambda t, a: math.fsum(a[t, :7]), 64, rows, tw.float64).tolist() == expected
    assert on_tiles(math.fsum, rows.T, like=expected).tolist() == expected


@needs_3_12
def test_sumprod_keeps_what_cancels(device):
    p, q = np.float32([[1e8, 1 + 2**-20, -1e8, -1]]), (1.0, 1 - 2**-20, 1.0, 1.0)
    exact = sum(Fraction(a) * Fraction(b) for a, b in zip(p[0].tolist(), q, strict=True))
    result = on_threads(lambda t, a: math.sumprod(a[t, :4], q), 1, p, tw.float32)
    assert result.tolist() == [pytest.approx(float(exact), abs=2**-23)] and sum(p[0] * np.float32(q)) == -1
    assert on_threads(lambda t: math.sumprod((t, 2**40), (3, t)), 2).tolist() == [0, 3 + 2**40]


def test_sequences_and_vectors(device):
    def use(t, a):
        v, own = a[t], tw.local(3, tw.float32)
        own[1] = t
        mantissas, exponents = math.frexp(v)
        scaled = math.ldexp(mantissas, exponents + 1) + math.hypot(v, 0) + math.gcd(exponents, 1)
        return math.dist(v, own) + math.prod(scaled) + math.fsum(own) + math.dist((0, 3), (4, 0))

    points = np.float32([[3, 4, 12], [2, 4, 6]])
    expected = [13 + 10 * 13 * 37 + 5, 7 + 7 * 13 * 19 + 1 + 5]
    np.testing.assert_allclose(on_threads(use, 2, tw.tensor(points, vector(tw.float32, 3)), tw.float32), expected, 1e-6)


def test_untyped_floats_reach_float64(device):
    def formulas(t, scale):
        x = (t + 1) * scale
        return (
            math.nextafter(t + 0.1, INF), math.ulp(x), math.ldexp(0.1, t - 1070), math.frexp(x)[0], math.modf(t / 3)[0],
            math.remainder(t + 0.1, 0.3), math.fsum([t * 1.0, 1e-12, -t]), math.isclose(t + 1e-8, t), math.radians(t),
            math.nextafter(scale, 0), math.frexp(scale)[1], math.isclose(1.0, 1.5, abs_tol=t), math.ulp(scale),
        )  # fmt: skip

    @tw.thread_kernel(threads=4)
    def compute(y: tw.Out, exponents: tw.Out, scale: float):
        t = tw.this_block().rank
        for i, result in enumerate(formulas(t, scale)):
            y[t, i] = result
        y[t, 3], exponents[t] = math.frexp((t + 1) * scale)

    expected = [formulas(t, 1e-200) for t in range(4)]
    y, exponents = tw.zeros(np.shape(expected), tw.float64), tw.zeros(4, tw.int32)
    compute(y.partition(y.shape), exponents.partition(4), 1e-200)
    np.testing.assert_array_equal(y.numpy(), expected)
    assert exponents.tolist() == [math.frexp((t + 1) * 1e-200)[1] for t in range(4)]


def test_float32_needs_no_float64(nvrtc):
    names = ("gamma", "lgamma", "ldexp", "frexp", "modf", "nextafter", "remainder", "ulp", "fsum", "isclose", "degrees")
    calls = tuple((OF_FLOATS.get(name, of_one), getattr(math, name)) for name in names)
    x = tw.ones(1)
    compiled = in_threads.compile(
        tw.zeros((16, 1)).partition((16, 1)), x, x, tw.arange(1), lambda *xs: flat([c(f, *xs) for c, f in calls])
    )
    assert "double" not in compiled.cuda[compiled.cuda.index("__global__") :]


def test_an_index_may_come_from_the_integer_functions(device):
    @tw.thread_kernel(threads=10)
    def triangle(y: tw.Out):
        t = tw.this_block().rank
        row = (math.isqrt(8 * t + 1) - 1) // 2
        y[row, t - math.comb(row + 1, 2)] = t + 1

    y = tw.zeros((4, 4), tw.int64)
    triangle(y.partition((4, 4)))
    assert y.tolist() == [[1, 0, 0, 0], [2, 3, 0, 0], [4, 5, 6, 0], [7, 8, 9, 10]]


def test_conjugates(device):
    z = np.complex64([1 + 2j, -3j, 4, complex(INF, -INF)])
    every_way = lambda x: (x.conjugate(), tw.conjugate(x), tw.conj(x), x.conj())  # noqa: E731
    for kind, x in itertools.product(("tiles", "threads"), (z, z.real.copy())):
        np.testing.assert_array_equal(run(kind, every_way, 4, x), [x.conj()] * 4)
    np.testing.assert_array_equal([result.numpy() for result in every_way(tw.tensor(z))], [z.conj()] * 4)


def test_on_tensors_and_numbers(real_device):
    x = np.float32([0.5, -2.75, 6])
    t, n = tw.tensor(x), tw.tensor([1, -2, 3])
    ours = [tw.ldexp(t, 3), tw.ldexp(t, n), tw.ldexp(0.5, n), *tw.frexp(t), *tw.modf(t), tw.nextafter(t, INF)]
    theirs = [x * 8, x * [2, 0.25, 8], [1, 0.125, 4], *np.frexp(x), *np.modf(x), np.nextafter(x, INF)]
    np.testing.assert_array_equal([result.numpy() for result in ours], theirs)
    for name in ("gamma", "lgamma"):
        np.testing.assert_allclose(getattr(tw, name)(t).numpy(), [*map(getattr(math, name), x)], rtol=1e-6, atol=1e-5)
    assert (tw.frexp(12.0), tw.modf(-1.5), tw.ldexp(3, 2), tw.conjugate(1j)) == ((0.75, 4), (-0.5, -1), 12, -1j)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda t, a: math.gcd(a[0, t], 2), "`gcd` applies to integers, not to float32"),
        (lambda t, a: math.factorial(a[0, t]), "`factorial` applies to integers"),
        (lambda t, a: math.ldexp(1.0, a[0, t]), "exponent of `ldexp` must be an integer"),
        (lambda t, a: math.dist((t, 1), (1, 2, 3)), "one length, not 2 and 3"),
        (lambda t, a: math.dist(a[0], a[1]), r"must be a constant; slice it, as in x\[i, :3\]"),
        (lambda t, a: math.fsum([t] * 65), r"up to 64 run-time terms(.|\n)*float64"),
        (lambda t, a: math.isclose(t, 1, rel_tol=-1), "non-negative"),
        (lambda t, a: math.frexp(t * 1j), "real numbers"),
        (lambda t, a: math.gamma(t * 1j), "does not apply to complex"),
        (lambda t, a: math.ldexp(t), r"ldexp.*'n'"),
        (lambda t, a: math.comb(t), r"comb.*'k'"),
    ],
)
def test_mistakes(cpu, function, words):
    with pytest.raises(tw.CompileError, match=words):
        on_threads(function, 2, np.ones((2, 3), np.float32))

import math
import operator

import numpy as np
import pytest
from support import check_tiles, on_tiles

import tilewright as tw
from tilewright.dtypes import SCALARS

INF, NAN = np.inf, np.nan
I32, F32 = np.int32, np.float32
MAX, MIN = 2**31 - 1, -(2**31)


@tw.kernel
def divide_by_parameter(q: tw.Out, r: tw.Out, x: tw.In, d: int):
    q.store(x.load_like(q) // d)
    r.store(x.load_like(r) % d)


def test_division_floors(device):
    x = I32([-7, -1, 7])
    for function, expected in ((operator.floordiv, [-4, -1, 3]), (operator.mod, [1, 1, 1])):
        check_tiles(lambda a, function=function: function(a, 2), x, expected=I32(expected))
        check_tiles(function, x, I32([2, 2, 2]), expected=I32(expected))
    q, r = tw.zeros(3, tw.int32), tw.zeros(3, tw.int32)
    divide_by_parameter(q.partition(4), r.partition(4), tw.tensor(x), 2)
    assert (q.tolist(), r.tolist()) == ([-4, -1, 3], [1, 1, 1])


def test_cdiv_rounds_up(device):
    assert tw.cdiv(-36, 5) == -7
    check_tiles(
        tw.cdiv,
        I32([-36, 36, 35, -36, MAX, MIN, 4]),
        I32([5, 5, 5, -5, 2, -1, 0]),
        expected=I32([-7, 8, 7, 8, 2**30, MIN, 0]),
    )
    check_tiles(tw.cdiv, np.uint8([255, 0, 254]), np.uint8([2, 3, 255]), expected=np.uint8([128, 0, 1]))


def test_integers_wrap(device):
    check_tiles(lambda i: i + 1 > i, I32([MAX, 0]), expected=[False, True])
    check_tiles(lambda i: i // -1, I32([MIN]), expected=I32([MIN]))
    check_tiles(lambda i: i // 0 + i % 0 + 7 // 0, I32([5]), expected=I32([0]))


def wrapped(number, dtype):
    low, high = dtype.limits
    return (number - low) % (high - low + 1) + low


INTEGER_OPERATIONS = [
    (operator.add, None), (operator.sub, None), (operator.mul, None), (operator.and_, None), (operator.xor, None),
    (operator.floordiv, lambda a, b, bits: a // b if b else 0),
    (operator.mod, lambda a, b, bits: a % b if b else 0),
    (operator.lshift, lambda a, b, bits: a << b if 0 <= b < bits else 0),
    (operator.rshift, lambda a, b, bits: a >> (b if 0 <= b < bits else bits)),
    (operator.pow, lambda a, b, bits: pow(a, b, 2**bits) if b >= 0 else a ** (b % 2) * (abs(a) == 1)),
    (tw.minimum, lambda a, b, bits: min(a, b)),
    (lambda a, b: abs(a), lambda a, b, bits: abs(a)),
    (lambda a, b: -a + ~b, lambda a, b, bits: -a + ~b),
    (lambda a, b: tw.popcount(a), lambda a, b, bits: (a % 2**bits).bit_count()),
    (lambda a, b: tw.clz(a), lambda a, b, bits: bits - (a % 2**bits).bit_length()),
    (tw.cdiv, lambda a, b, bits: -(-a // b) if b else 0),
]  # fmt: skip


@pytest.mark.parametrize("dtype", [dtype for dtype in SCALARS if dtype.is_integer], ids=str)
def test_integer_operations_are_pythons_but_wrap(device, dtype):
    edges = [wrapped(n, dtype) for n in (0, 1, 2, 3, 7, -1, -2, -7, 100, dtype.bits - 1, dtype.bits, 2**40 + 9, 65, 33)]
    edges += dtype.limits
    expected = [
        [[wrapped(model(a, b, dtype.bits) if model else function(a, b), dtype) for b in edges] for a in edges]
        for function, model in INTEGER_OPERATIONS
    ]
    values = np.array(edges, dtype.numpy)
    check_tiles(
        lambda x: tw.stack([f(x[:, None], x[None, :]).broadcast_to((16, 16)) for f, _ in INTEGER_OPERATIONS]),
        values,
        expected=np.array(expected, dtype.numpy),
    )


UNARY = [
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "trunc", "rint", "abs", "sign",
]  # fmt: skip
OTHERS = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "isfinite": np.isfinite,
}


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 1e-14), (np.float16, 1e-3)])
def test_math_functions(device, dtype, rtol):
    x = np.array([0, -0.0, 0.3, -0.7, 1, -1, 1.5, 2.5, -3.25, 9, 1e-3, INF, -INF, NAN, 0.999, 5], dtype)
    functions = tuple(getattr(tw, name) for name in (*UNARY, *OTHERS))
    with np.errstate(all="ignore"):
        expected = np.array(
            [f(x.astype(np.float64)) for f in (*(getattr(np, n) for n in UNARY), *OTHERS.values())], dtype
        )
    check_tiles(lambda t: tw.stack([f(t) for f in functions]), x, expected=expected, rtol=rtol)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_binary_float_operations(device, dtype, rtol):
    x = np.array([0, -0.0, 0.3, -0.7, 1, -1, 2, 2.5, -3.25, 9, 1e-30, INF, -INF, NAN, 1e30, 5], dtype)
    names = ("minimum", "maximum", "atan2", "hypot", "copysign", "fmod", "power")
    ours = (*(getattr(tw, name) for name in names), operator.floordiv, operator.mod, operator.truediv, operator.ne)
    theirs = (*(getattr(np, name) for name in names), *ours[len(names) :])
    with np.errstate(all="ignore"):
        expected = np.array([f(x[:, None], x[None, :]) for f in theirs], dtype)
    check_tiles(
        lambda t: tw.stack([f(t[:, None], t[None, :]) for f in (*ours, *ours[:5])]),
        x,
        expected=expected[[*range(11), *range(5)]],
        rtol=rtol,
    )


def test_dividing_many_by_one_is_as_exact_as_dividing_each(device):
    rng = np.random.default_rng(0)
    specials = F32([0, -0.0, INF, -INF, NAN, 3e38, -2e-38, 1e-42, 3, 7, -1, 1e20, 1e-20, 10, 0.1, 255])
    top = np.concatenate([specials, F32(rng.normal(size=2032) * 10.0 ** rng.integers(-8, 8, 2032))])
    for divisor in specials:
        result = on_tiles(lambda a, b: a / b[0], top, F32([divisor]), like=top, warps=1)
        with np.errstate(all="ignore"):
            expected = top / divisor
        tiny = (np.abs(expected) < 1e-30) | (np.abs(top) < 1e-30)
        np.testing.assert_array_equal(result[~tiny], expected[~tiny])
        np.testing.assert_allclose(result, expected, rtol=2e-7, atol=2e-45)
        assert (np.signbit(result) == np.signbit(expected))[expected == expected].all()


def test_nan_propagates_and_counts_as_a_hit(device):
    check_tiles(lambda x: x.argmax(axis=1), F32([[NAN, INF], [INF, NAN]]), expected=[0, 1])
    check_tiles(lambda x: x.argmin(), F32([3, 1, NAN, NAN]), expected=2)
    check_tiles(lambda x: x.max(), F32([NAN, 2, 5, 0]), expected=F32(NAN))
    check_tiles(lambda x: min(x[0], x[1]), F32([1, NAN]), expected=F32(NAN))
    check_tiles(lambda x: x != x, F32([NAN, 1]), expected=[True, False])


def test_narrow_sums_accumulate_widely(device):
    check_tiles(lambda x: x.sum(), np.ones(4096, tw.bfloat16.numpy), expected=F32(4096))
    check_tiles(lambda x: x.cumsum()[-1], np.full(64, 100, np.int8), expected=I32(6400))
    check_tiles(lambda x: x.sum(), np.ones(512, bool), expected=I32(512))


@pytest.mark.parametrize("dtype", SCALARS, ids=str)
def test_a_typed_parameter_keeps_its_value(device, dtype):
    @tw.kernel
    def put(out: tw.Out, before: bool, value: dtype, after: float):
        assert value.dtype == dtype
        out.store(value.astype(tw.float64) + after * before)

    out, value = tw.zeros(1, tw.float64), True if dtype is tw.bool else 40.0 if dtype.is_float else 40
    put(out.partition(1), True, value, 0.5)
    assert out.item() == value + 0.5


def test_one_int_parameter_takes_any_value(device):
    @tw.kernel
    def put(out: tw.Out, n: int):
        out.store(tw.where(tw.arange(4) < n, n, n * 2))

    out = tw.zeros(4, tw.int64)
    for n in (5, 1, 0, 16, -1, 2**40, np.int8(2), 2**31 - 1):
        put(out.partition(4), n)
        assert out.tolist() == [int(n) if i < n else 2 * int(n) for i in range(4)]


def test_a_float_keeps_64_bits_beside_float64(device):
    @tw.kernel
    def scale(out: tw.Out, narrow: tw.Out, s: float):
        total = 0.1
        for _ in range(out.extent[0]):
            total += out[0]
        out.store(out.load() * (s * 3) + total - 0.1)
        assert (narrow.load() * s).dtype == tw.float16 and tw.full(1, s).dtype == tw.float32

    out = tw.ones(1, tw.float64)
    scale(out.partition(1), tw.ones(1, tw.float16).partition(1), 0.1)
    assert out.item() == pytest.approx(1.3, abs=1e-15)


@pytest.mark.parametrize(
    ("function", "source", "result"),
    [
        (lambda x: x + 1, np.uint8, np.uint8),
        (lambda x: x * 1.5, np.int16, np.float32),
        (lambda x: x * 1.5, np.float16, np.float16),
        (lambda x: x / x, np.int64, np.float32),
        (lambda x: x + tw.arange(2), np.int8, np.int64),
        (lambda x: x * tw.arange(2), np.float16, np.float16),
        (lambda x: x + tw.uint32(1), np.uint8, np.uint32),
        (lambda x: x + np.float64(1), np.float32, np.float64),
        (lambda x: x + x.astype(tw.bfloat16), np.float16, np.float32),
        (lambda x: x + 1, bool, np.int64),
        (lambda x: tw.where(x, 1.0, 0), bool, np.float32),
        (lambda x: tw.exp(x), np.int8, np.float32),
        (lambda x: x.reinterpret(tw.int32), np.float32, np.int32),
    ],
)
def test_result_types(cpu, function, source, result):
    assert on_tiles(function, np.ones(2, source), like=np.ones(2, result)).dtype == result


def test_philox_matches_its_published_test_vector(device):
    check_tiles(lambda c: tw.random.bits(0, c), np.zeros(2, np.int64), expected=np.uint32([0x6627E8D5] * 2))


def test_random_numbers_follow_their_distributions(real_device):
    uniform, normal = tw.rand(1 << 16, seed=1).numpy(), tw.randn(1 << 16, seed=1).numpy()
    assert 0 <= uniform.min() <= uniform.max() < 1
    assert tw.rand(1 << 16, tw.bfloat16, seed=1).numpy().max() < 1
    np.testing.assert_allclose(
        [uniform.mean(), uniform.var(), normal.mean(), normal.var()], [0.5, 1 / 12, 0, 1], atol=0.02
    )
    np.testing.assert_array_equal(uniform, tw.rand(1 << 16, seed=1, device="cpu").numpy())
    assert (uniform != tw.rand(1 << 16, seed=2).numpy()).mean() > 0.99


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
def test_the_greatest_of_several_negated_integers(device, dtype):
    """Some releases of ptxas lose one of these negations."""
    a, b, c = np.random.default_rng(0).integers(-100, 100, (3, 64)).astype(dtype)

    def extremes(a, b, c, xp):
        negated = xp.maximum(xp.maximum(-a, -b), -c) ^ xp.minimum(xp.minimum(0 - a, 0 - b), 0 - c)
        return negated ^ xp.maximum(xp.maximum(abs(a), b * -1), abs(c))

    check_tiles(lambda *tiles: extremes(*tiles, tw), a, b, c, expected=extremes(a, b, c, np))

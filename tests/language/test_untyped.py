"""A float that comes from literals, `float` parameters and integers is as wide as what it flows into."""

import cmath
import math
import re

import numpy as np
import pytest
from support import on_threads, on_tiles

import tilewright as tw


def formula(out: tw.Out, x: tw.In, n: int, dt: float, fn: tw.Const):
    out.store(fn(x[0], n, dt))


KERNELS = {floats: tw.kernel(formula, floats=floats) for floats in (tw.float32, tw.float64)}


def arguments(fn, dtype, x=0.0, n=1, dt=0.1):
    return tw.zeros((), dtype).partition(()), tw.full(1, x, dtype), n, dt, fn


def evaluate(fn, dtype, floats=tw.float32, **given):
    args = arguments(fn, dtype, **given)
    KERNELS[floats](*args)
    return args[0]._tensor.item()


def steps(x, n, dt):
    t = 0.0
    for _ in range(3000 * n):
        t += dt
    return t


def until(x, n, dt):
    t, count = 0, 0
    while t < 70:
        t, count = t + dt, count + 1
    return x + count


def branching(x, n, dt):
    a, b = 0.1, 1 / (n + 2)
    for i in range(n + 2):
        a, b = (b, a + dt) if i % 2 else (a * 0.7, b)
    return a - b


AS_IN_PYTHON = {
    "a product": lambda x, n, dt: x + n * dt,
    "a quotient": lambda x, n, dt: x + 1 / (n + 2),
    "a tiny literal": lambda x, n, dt: (x + 1) * (1e-60 * n),
    "a huge literal": lambda x, n, dt: 1e60 * n / 3,
    "a sine": lambda x, n, dt: math.sin(2 * math.pi * n / 7),
    "a root of an integer": lambda x, n, dt: math.sqrt(n + 1) ** 3,
    "a long integer": lambda x, n, dt: (n + 2**40) * 1.0,
    "a choice": lambda x, n, dt: 0.1 if n > 0 else 0.3,
    "a minimum": lambda x, n, dt: min(n * dt, 0.7),
    "float()": lambda x, n, dt: float(n * dt) * 3,
    "a condition": lambda x, n, dt: x + (1 if n * 1e-9 + 1 > 1 else 2),
    "a rounding": lambda x, n, dt: x + math.floor(n * 16777217.5),
    "a carried sum": steps,
    "a loop's end": until,
    "swapped values": branching,
}


@pytest.mark.parametrize("fn", AS_IN_PYTHON.values(), ids=list(AS_IN_PYTHON))
def test_what_flows_into_float64_is_as_python_gives(device, fn):
    assert evaluate(fn, tw.float64) == pytest.approx(fn(0.0, 1, 0.1), rel=1e-15, abs=0)


TILES = {
    "a sum": (lambda x, n, dt: (tw.arange(64) * dt).sum(), 201.6),
    "a mean": (lambda x, n, dt: (tw.arange(4) + 2**40 + n).mean(), 2**40 + 2.5),
    "a maximum": (lambda x, n, dt: (tw.arange(8) / 3).reshape(2, 4).T.max(), 7 / 3),
    "a scan": (lambda x, n, dt: tw.full(8, 0.1).cumsum()[2], 0.1 + 0.1 + 0.1),
    "a reduction of two": (
        lambda x, n, dt: tw.reduce(lambda a, b: (a[0] + b[0], a[1] * b[1]), (tw.full(4, dt), tw.ones(4)))[0],
        0.4,
    ),
    "a product": (lambda x, n, dt: (tw.arange(4) * dt) @ tw.full(4, 0.1), 0.06),
    "a stack": (lambda x, n, dt: tw.where(tw.arange(2) < n, tw.stack((0.1, dt * n)), 0.7).sum(), 0.1 + 0.7),
    "folded constants": (lambda x, n, dt: tw.int32(3) * 0.1 + x, 3 * 0.1),
    "a conversion": (lambda x, n, dt: tw.float64(n * dt) * 3, 0.1 * 3),
}


@pytest.mark.parametrize(("fn", "expected"), TILES.values(), ids=list(TILES))
def test_tiles_are_untyped_too(device, fn, expected):
    assert evaluate(fn, tw.float64) == pytest.approx(expected, rel=1e-15)


def test_complex128_takes_all_the_bits(device):
    twiddle = evaluate(lambda x, n, dt: tw.exp(2j * math.pi * n / 7) * complex(dt, n * dt), tw.complex128)
    assert twiddle == pytest.approx(cmath.exp(2j * math.pi / 7) * complex(0.1, 0.1), rel=1e-15)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n, dt: tw.float32(n * dt),
        lambda x, n, dt: (n * dt).astype(tw.float32),
        lambda x, n, dt: tw.float32(0.1) * n,
        lambda x, n, dt: tw.zeros(()) + n * dt,
        lambda x, n, dt: np.float32(1) * (n * dt),
        lambda x, n, dt: tw.full((), dt, tw.float32),
        lambda x, n, dt: tw.complex64(n * dt, 0).real,
    ],
)
def test_a_type_that_is_named_holds(device, fn):
    assert evaluate(fn, tw.float64) == float(np.float32(0.1))


def test_only_what_flows_into_float64_is_widened(device):
    @tw.kernel
    def both(wide: tw.Out, narrow: tw.Out, n: int, dt: float):
        wide.store(steps(0, n, dt))
        narrow.store(steps(0, n, dt))

    wide, narrow = tw.zeros((), tw.float64), tw.zeros(())
    both(wide.partition(()), narrow.partition(()), 1, 0.1)
    assert (wide.item(), narrow.item()) == (steps(0, 1, 0.1), steps(0, 1, np.float32(0.1)))


@pytest.mark.parametrize("name", ["a quotient", "a sine", "a carried sum", "a loop's end", "a condition"])
def test_a_kernel_with_no_float64_gains_none(nvrtc, name):
    source = KERNELS[tw.float32].compile(*arguments(AS_IN_PYTHON[name], tw.float32)).cuda
    assert not re.search(r"\bdouble\b", source.partition('extern "C"')[2])


def test_group_operations_keep_a_float_untyped(device):
    def total(t):
        share = 1 / (t + 1)
        share += tw.this_warp().shuffle_xor(share, 1)
        return tw.coop.reduce(tw.this_block(), share) + tw.this_block().broadcast(t * 0.1, 3)

    expected = 2 * math.fsum(1 / i for i in range(1, 65)) + 3 * 0.1
    np.testing.assert_allclose(on_threads(total, 64, dtype=tw.float64), expected, rtol=1e-15)
    np.testing.assert_allclose(on_threads(total, 64, dtype=tw.float32), expected, rtol=1e-6)


def test_floats_makes_every_untyped_float_float64(device):
    def types(x, n, dt):
        assert (n * dt).dtype == (1 / n).dtype == dt.dtype == math.sin(n).dtype == tw.full(2, 0.5).dtype == tw.float64
        assert (x * 0.5).dtype == tw.zeros(2).dtype == tw.float32 and (n * 1j).dtype == tw.complex128
        return steps(x, n, dt)

    assert evaluate(types, tw.float32, tw.float64) == 300

    @tw.thread_kernel(threads=1, floats=tw.float64)
    def in_a_thread(out: tw.Out, dt: float):
        out[0] = steps(0, 1, dt)

    in_a_thread.using(threads=1)((out := tw.zeros(1)).partition(1), 0.1)
    assert out.item() == 300
    with pytest.raises(ValueError, match="tw.float32 or tw.float64"):
        tw.kernel(floats=tw.float16)


@pytest.mark.parametrize(
    ("floats", "dtype", "expected"),
    [(tw.float32, tw.float32, "float32"), (tw.float32, tw.float64, "float64"), (tw.float64, tw.float32, "float64")],
)
def test_explain_gives_a_float_parameters_precision(nvrtc, floats, dtype, expected):
    assert f"`dt` is {expected}" in KERNELS[floats].explain(*arguments(steps, dtype))


def test_tuples_in_group_operations_keep_their_floats_untyped(device):
    def recurrence(t):
        block, one = tw.this_block(), tw.float64(1)
        last = tw.coop.scan(block, (1.1 + 0 * t, one), lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]))[1]
        total = tw.coop.reduce(block, (t * 0.1, t), lambda p, q: (p[0] + q[0], p[1] + q[1]))[0]
        return last + total + block.broadcast((t, t * 0.1), 3)[1]

    expected = np.cumsum(1.1 ** np.arange(32)) + 49.6 + 3 * 0.1
    np.testing.assert_allclose(on_threads(recurrence, 32, dtype=tw.float64), expected, rtol=1e-14)


def test_one_helper_shuffles_typed_and_untyped_floats(device):
    def both(t):
        typed, untyped = (tw.this_warp().shuffle_xor(x, 1) * 0.1 for x in (tw.float32(t), t * 1.0))
        return tw.float64(typed) - untyped

    others = np.arange(32) ^ 1
    expected = others.astype(np.float32) * np.float32(0.1) - others * 0.1
    np.testing.assert_allclose(on_threads(both, 32, dtype=tw.float64), expected, atol=1e-15)


@pytest.mark.parametrize("dtype", [tw.float16, tw.float8_e5m2, tw.tfloat32, tw.float32], ids=str)
def test_a_product_keeps_its_type_on_the_way_to_float64(every_target, dtype):
    a = np.full((64, 64), 2, np.float32)
    result = on_tiles(lambda a: a.astype(dtype) @ a.astype(dtype).T, a, like=a.astype(float), same_type=False)
    assert (result == 256).all()

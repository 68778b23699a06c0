"""Where tanh is the hardware's approximation, and how near that is."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.dtypes.conversions import convert

bf16 = tw.bfloat16
APPROXIMATE = {
    "stored": lambda t, x: t,
    "scaled": lambda t, x: -30 * abs(t) / x,
    "selected and transposed": lambda t, x: tw.where(x > 0, t, -t).T,
    "narrowed and scaled": lambda t, x: t.astype(bf16) * x.astype(bf16),
    "in a product": lambda t, x: t.astype(bf16) @ x.astype(bf16),
}
EXACT = {
    "cancelled": lambda t, x: 0.5 * x * (1 + t),
    "cancelled after narrowing": lambda t, x: 1 + t.astype(bf16),
    "fused into a sum": lambda t, x: t * x - x,
    "soft-capped": lambda t, x: tw.exp2(t * 50),
    "squared": lambda t, x: t * t,
    "compared": lambda t, x: tw.where(t > 0.5, x, t),
    "truncated": lambda t, x: (t * 1000).astype(tw.int16),
    "summed": lambda t, x: t.sum(axis=0, keepdims=True) * x,
    "in a float32 product": lambda t, x: t @ x,
    "added to a product": lambda t, x: t + x.astype(bf16) @ x.astype(bf16),
}


@tw.kernel
def use_tanh(y: tw.Out, x: tw.In, use: tw.Const):
    tile = x.load_like(y)
    y.store(use(tw.tanh(tile), tile))


def is_approximate(kernel, *args):
    code = kernel.compile(*args).cuda.partition("__global__")[2]
    assert ("tanh_roughly(" in code) != ("tanhf(" in code)
    return "tanh_roughly(" in code


@pytest.mark.parametrize("name", APPROXIMATE | EXACT)
def test_it_is_approximate_only_where_nothing_magnifies_the_error(nvrtc, name):
    args = tw.zeros((16, 16), bf16).partition((16, 16)), tw.zeros((16, 16))
    assert is_approximate(use_tanh, *args, (APPROXIMATE | EXACT)[name]) == (name in APPROXIMATE)


@pytest.mark.parametrize(("wide", "expected"), [(tw.float16, True), (tw.float32, False)])
def test_one_wide_store_keeps_it_exact(nvrtc, wide, expected):
    @tw.kernel
    def twice(y: tw.Out, z: tw.Out, x: tw.In):
        t = tw.tanh(x.load_like(y))
        y.store(t)
        z.store(t)

    outputs = (tw.zeros(8, dtype).partition(8) for dtype in (bf16, wide))
    assert is_approximate(twice, *outputs, tw.zeros(8)) == expected


@pytest.mark.parametrize("staged", [False, True])
def test_a_thread_s_own_array_is_not_the_end_of_the_way(nvrtc, staged):
    @tw.thread_kernel(threads=8)
    def each(y: tw.Out, x: tw.In):
        t, kept = tw.this_block().rank, tw.shared(8, bf16)
        if staged:
            kept[t] = tw.tanh(x[t])
            y[t] = 1 + kept[t]
        else:
            y[t] = tw.tanh(x[t])

    assert is_approximate(each, tw.zeros(8, bf16).partition(8), tw.zeros(8)) != staged


@pytest.mark.parametrize("dtype", [tw.float16, bf16], ids=str)
def test_the_result_is_within_the_bound_and_one_rounding(device, dtype):
    """On a GPU, for every float of the type."""
    x = np.arange(0, 2**16, 1 if device == "cuda" else 64).astype(np.uint16).view(dtype.numpy)
    with np.errstate(invalid="ignore"):
        exact = np.tanh(convert(x, tw.float64))
    result = convert(tw.tanh(tw.tensor(x)).numpy(), tw.float64)
    rounding = 2.0 ** (-11 if dtype is tw.float16 else -8)
    np.testing.assert_allclose(result, exact, rtol=1.001 * (2.0**-11 + rounding))
    np.testing.assert_array_equal(np.signbit(result[exact == 0]), np.signbit(exact[exact == 0]))

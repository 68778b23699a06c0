"""Numbers that a type only just holds, or does not."""

import cmath
import math

import numpy as np
import pytest

import tilewright as tw


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: tw.zeros(1, tw.float64) + [0.1], 0.1),
        (lambda: (0.1,) - tw.zeros(1, tw.float64), 0.1),
        (lambda: tw.zeros(1, tw.float64) + [10**30], 1e30),
        (lambda: tw.zeros(1, tw.float64) + [0.1j], 0.1j),
        (lambda: tw.zeros(1, tw.complex128) + [[0.1]], 0.1),
        (lambda: tw.ones(2, tw.float64) @ [0.1, 0], 0.1),
        (lambda: tw.full(1, 0.1, tw.float64) == [0.1], True),
        (lambda: tw.where(tw.ones(1) < 0, tw.ones(1, tw.float64), [0.1]), 0.1),
        (lambda: tw.fma(tw.zeros(1, tw.int64), tw.ones(1, tw.float64), [0.1]), 0.1),
        (lambda: tw.zeros(1, tw.uint64) + [2**64 - 1], 2**64 - 1),
        (lambda: tw.zeros(1) + [0.1], float(np.float32(0.1))),
    ],
)
def test_a_list_keeps_the_bits_that_the_tensor_can_hold(real_device, compute, expected):
    assert compute().item() == expected


@pytest.mark.parametrize(
    ("dtype", "start", "factor"),
    [
        (tw.float32, 1e-30, 1e40), (tw.float32, 1e30, 1e-50), (tw.float32, 1e-30, [1e40]), (tw.float32, 1e-30, 10**40),
        (tw.float16, 2**-10, 2**20), (tw.float16, 2**10, 2.0**-30), (tw.bfloat16, 2.0**-100, 2.0**130),
        (tw.float8_e4m3fn, 2**-4, 1024.0), (tw.complex64, 1e-30, 1e40j), (tw.float32, 0, 1e300),
        (tw.int64, 10**9, [1.000000001]),
    ],
)  # fmt: skip
def test_an_update_computes_in_a_type_that_holds_the_number(device, dtype, start, factor):
    tensor = tw.full(1, start, dtype)
    tensor *= 1
    tensor *= factor
    assert tensor.dtype == dtype
    assert tensor.item() == pytest.approx(start * (factor[0] if isinstance(factor, list) else factor), rel=1e-7)


def extremes(dtype):
    limits = np.finfo(dtype.numpy)
    huge, tiny = float(limits.max) * 0.95, float(limits.smallest_subnormal)
    return [complex(a, b) for a in (huge, -huge, tiny, 3 * tiny, 1) for b in (huge, -tiny, 1e-9)]


def assert_parts_close(result, expected, dtype):
    limits = np.finfo(dtype.numpy)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(result), part(expected), rtol=8 * limits.eps, atol=2 * limits.tiny)


@pytest.mark.parametrize("dtype", [tw.complex64, tw.complex128])
@pytest.mark.parametrize("name", ["sqrt", "log", "log10"])
def test_complex_functions_of_huge_and_tiny_numbers(device, dtype, name):
    z = tw.tensor(extremes(dtype), dtype)
    assert_parts_close(getattr(tw, name)(z).numpy(), [getattr(cmath, name)(x) for x in z.tolist()], dtype)
    assert tw.sqrt(tw.tensor([complex(-1, math.inf)], dtype)).item() == complex(math.inf, math.inf)


@pytest.mark.parametrize("dtype", [tw.complex64, tw.complex128])
@pytest.mark.parametrize("name", ["exp", "sinh", "cosh"])
def test_a_complex_exponential_overflows_only_if_its_result_does(device, dtype, name):
    z = tw.tensor([complex(math.log(np.finfo(dtype.numpy).max) + (0.2 if name == "exp" else 0.9), 0.8)], dtype)
    assert_parts_close(getattr(tw, name)(z).numpy(), getattr(cmath, name)(z.item()), dtype)


@pytest.mark.parametrize("dtype", [tw.complex64, tw.complex128])
def test_complex_division_of_huge_and_tiny_numbers(device, dtype):
    limits = np.finfo(dtype.numpy)
    for size in (float(limits.max) / 8, float(limits.smallest_subnormal)):
        z, w = tw.tensor([complex(7 * size, 6 * size)], dtype), tw.tensor([complex(5 * size, -7 * size)], dtype)
        assert_parts_close((z / w).numpy(), (7 + 6j) / (5 - 7j), dtype)

"""`tw.cumsum` and `tw.cumprod` on tensors, against NumPy."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tilewright.tensor_ops.scanning import row_scan


def integers(shape, dtype=np.int32):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("shape", [(5, 7, 3), (2, 300, 70), (9000, 2), (2, 20_000), (0, 3), (3, 0), (1,)])
def test_every_axis(real_device, shape):
    data = integers(shape)
    for axis in (None, *range(len(shape))):
        np.testing.assert_array_equal(tw.cumsum(tw.tensor(data), axis).numpy(), data.cumsum(axis))


def test_views_are_scanned_in_their_own_order(real_device):
    data = integers((6, 5, 4))
    for view in (lambda x: x.T, lambda x: x[::-1, 1:3, ::2]):
        np.testing.assert_array_equal(tw.cumsum(view(tw.tensor(data)), -3).numpy(), view(data).cumsum(0))
    assert tw.cumsum(tw.tensor(data).T, 0).strides == (1, 4, 20)


@pytest.mark.parametrize("dtype", [tw.bool, tw.uint8, tw.bfloat16, tw.complex64], ids=str)
def test_a_result_has_the_type_of_a_sum(real_device, dtype):
    x = tw.tensor([1, 2, 0, 3]).astype(dtype)
    assert tw.cumsum(x).dtype is tw.cumprod(x).dtype is x.sum().dtype
    assert tw.cumsum(x).tolist() == ([1, 2, 2, 3] if dtype is tw.bool else [1, 3, 3, 6])
    assert tw.cumprod(x).tolist() == ([1, 1, 0, 0] if dtype is tw.bool else [1, 2, 0, 0])


def test_long_float32_sums_are_rounded_once(real_device):
    data = np.random.default_rng(0).random(300_000, np.float32)
    np.testing.assert_allclose(tw.cumsum(tw.tensor(data)).numpy(), data.cumsum(dtype=np.float64), 6.1e-8)


@pytest.mark.parametrize("lead", [1, 70])
def test_rows_whose_totals_fill_three_levels_of_the_tree(real_device, lead):
    data = integers((2, 9000))
    with mock.patch.multiple(row_scan, _TILE=8, _LEAD_BYTES=32 * lead):
        np.testing.assert_array_equal(tw.cumsum(tw.tensor(data), 1).numpy(), data.cumsum(1))


def test_a_long_row_is_lowered_without_a_race(device):
    data = integers(8200)
    with mock.patch.object(row_scan, "_LEAD_BYTES", 4 * 4096):
        np.testing.assert_array_equal(tw.cumsum(tw.tensor(data)).numpy(), data.cumsum())


def test_long_complex_products(real_device):
    data = np.exp(1j * np.random.default_rng(0).random(20_000))
    np.testing.assert_allclose(tw.cumprod(tw.tensor(data)).numpy(), data.cumprod(), 1e-11)


def test_a_sum_over_many_blocks_has_the_same_bits_each_time(gpu):
    x = tw.randn(2**27 + 5, tw.float64, seed=0)
    first = tw.cumsum(x)
    assert all((tw.cumsum(x) == first).all() for _ in range(5))
    np.testing.assert_allclose(first.numpy(), x.numpy().cumsum(), atol=1e-6)


def test_what_is_no_number_is_refused(cpu):
    with pytest.raises(TypeError, match="char"):
        tw.cumsum(tw.zeros(3, tw.char))

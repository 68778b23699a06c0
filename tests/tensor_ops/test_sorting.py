"""Sorts, top-k and `unique` on tensors, against NumPy."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.tensor_ops.ordering import block_sort, radix_sort

REAL = [tw.bool, tw.int8, tw.uint16, tw.int32, tw.uint64, tw.float8_e4m3fn, tw.float16, tw.bfloat16, tw.float64]


def awkward(shape, dtype, seed=0):
    """Many ties, and the type's extremes, both zeros and NaNs of both signs."""
    chance = np.random.default_rng(seed)
    pool = chance.integers(0, 256, 40 * dtype.size, np.uint8).view(dtype.numpy)
    if dtype.is_float:
        pool[:6] = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf]
    else:
        pool = np.array([False, True]) if dtype is tw.bool else np.append(pool, np.array(dtype.limits, pool.dtype))
    return chance.choice(pool, shape)


def stable_order(data, axis=-1, descending=False):
    with np.errstate(invalid="ignore"):
        exact = data.astype(np.float64) if data.dtype.kind not in "iu" else data
    flipped = ~exact if exact.dtype.kind in "iu" else -exact
    return np.argsort(flipped if descending else exact, axis, kind="stable")


def assert_same_bits(tensor, expected):
    assert tensor.shape == expected.shape
    assert tensor.numpy().tobytes() == expected.tobytes()


def check(data, axis=-1, descending=False):
    x, order = tw.tensor(data), stable_order(data, axis, descending)
    assert_same_bits(tw.argsort(x, axis, descending=descending), order)
    assert_same_bits(tw.sort(x, axis, descending=descending), np.take_along_axis(data, order, axis))


@pytest.fixture
def short_radix_sorts():
    """Rows of a few hundred elements take the path of long ones, over several blocks."""
    with mock.patch.object(block_sort, "LONGEST", 64), mock.patch.object(radix_sort, "_ITEMS", 1):
        yield


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_short_rows_of_every_type(real_device, dtype):
    check(awkward((150, 7), dtype), descending=dtype.size != 2)


@pytest.mark.parametrize("length", [30, 300])
def test_rows_for_part_of_a_warp_and_for_a_block(real_device, length):
    check(awkward((35, length), tw.float32))


@pytest.mark.parametrize("dtype", [tw.bool, tw.bfloat16, tw.int64], ids=str)
def test_long_rows(real_device, short_radix_sorts, dtype):
    check(awkward((2, 600), dtype), descending=dtype.size == 2)


def test_long_rows_are_lowered_without_a_race(device, short_radix_sorts):
    data = awkward((2, 300), tw.int8)
    assert_same_bits(ops.sort(tw.tensor(data))[1], stable_order(data))


def test_counts_in_64_bits(real_device, short_radix_sorts):
    with mock.patch.object(radix_sort, "_LONGEST_IN_32_BITS", 0):
        data = awkward(600, tw.uint16)
        assert_same_bits(tw.argsort(tw.tensor(data)), stable_order(data))


@pytest.mark.parametrize("dtype", [*REAL, tw.float32], ids=str)
def test_large_sorts(gpu, dtype):
    for shape in [(1_000_003,), (3, 70_000), (40, 4097), (300, 4096)]:
        check(awkward(shape, dtype), descending=dtype.size == 4)


def test_any_axis_of_any_view(real_device):
    data = awkward((5, 6, 4), tw.int32)
    for axis in (0, 1, -1):
        check(data, axis)
    assert_same_bits(tw.sort(tw.tensor(data)[::-1, 0, :2].T, None), np.sort(data[::-1, 0, :2].T, None))
    assert tw.sort(tw.zeros((0, 3))).shape == (0, 3) and tw.argsort(tw.zeros((3, 0))).shape == (3, 0)


def test_what_has_no_order_or_no_such_axis_is_refused(cpu):
    with pytest.raises(TypeError, match="complex64 have no order"):
        tw.sort(tw.zeros(4, tw.complex64))
    with pytest.raises(ValueError, match="axis 1 is out of range"):
        tw.argsort(tw.zeros(4), 1)


@pytest.mark.parametrize("largest", [False, True])
def test_the_top_k_keeps_the_first_of_equals_across_runs(real_device, largest):
    data = awkward((3, 4099), tw.int8)
    data[1], data[2, :-3] = 5, -128 if largest else 127  # all alike; and the best in a ragged last run
    values, places = ops.topk(tw.tensor(data), 4, largest=largest)
    order = stable_order(data, descending=largest)[:, :4]
    assert_same_bits(places, order)
    assert_same_bits(values, np.take_along_axis(data, order, 1))


@pytest.mark.parametrize(
    "shape, k", [((64, 151_936), 50), ((1, 9_000_001), 1), ((2, 3_000_000), 5000), ((2, 9000), 4500), ((999, 4096), 8)]
)
def test_large_top_k(gpu, shape, k):
    data = np.random.default_rng(0).integers(-9999, 9999, shape).astype(np.float32)
    values, places = ops.topk(tw.tensor(data), k)
    order = stable_order(data, descending=True)[:, :k]
    assert_same_bits(places, order)
    assert_same_bits(values, np.take_along_axis(data, order, 1))


@pytest.mark.parametrize("equal_nan", [True, False])
def test_unique_gives_what_numpy_does(real_device, equal_nan):
    data = awkward((9, 7), tw.float32)
    options = {"return_index": True, "return_inverse": True, "return_counts": True, "equal_nan": equal_nan}
    for found, expected in zip(tw.unique(tw.tensor(data), **options), np.unique(data, **options), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def test_unique_of_complex_numbers_of_one_and_of_none(real_device):
    data = np.array([2 + 1j, complex(0, np.nan), 1 + 3j, 2 - 1j, 2 + 1j, complex(np.nan, 0), 1 + 3j], np.complex64)
    values, counts = tw.unique(tw.tensor(data), return_counts=True)
    assert values[:3].tolist() == [1 + 3j, 2 - 1j, 2 + 1j] and counts.tolist() == [2, 1, 2, 2]
    assert [y.tolist() for y in tw.unique(tw.tensor(True), True, True, True)] == [[True], [0], 0, [1]]
    assert [y.shape for y in tw.unique(tw.zeros((0, 2)), True, True, True)] == [(0,), (0,), (0, 2), (0,)]


def test_what_is_no_tensor_is_told_how_to_become_one(cpu):
    for call in (lambda: tw.sort([3, 1]), lambda: tw.cumsum(np.ones(2)), lambda: tw.concatenate([])):
        with pytest.raises(TypeError, match="needs a tensor; make one with tw.tensor"):
            call()
    with pytest.raises(AttributeError, match="'roll', but tilewright.array_api has"):
        tw.roll(tw.ones(3), 1)

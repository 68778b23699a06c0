import numpy as np
import pytest
from support import integers

import tilewright as tw


@tw.kernel
def sort_tile(values: tw.Out, places: tw.Out, x: tw.In, AXIS: tw.Const, DESCENDING: tw.Const):
    tile = x.load_like(values)
    ordered, order = tw.sort(tile, AXIS, descending=DESCENDING), tw.argsort(tile, AXIS, descending=DESCENDING)
    assert ordered.dtype == x.dtype and order.dtype == tw.int64
    values.store(ordered.reshape(tile.shape))
    places.store(order.reshape(tile.shape))


def check(x, axis, descending):
    values, places = tw.zeros(x.shape, x.dtype), tw.zeros(x.shape, tw.int64)
    sort_tile(values.partition(x.shape), places.partition(x.shape), tw.tensor(x), axis, descending)
    if x.dtype.kind in "biu":
        keys = ~x if descending else x
    else:
        keys = -x.astype(np.float64) if descending else x.astype(np.float64)
    order = np.argsort(keys, axis, kind="stable")
    np.testing.assert_array_equal(places.numpy(), order.reshape(x.shape))
    assert values.numpy().tobytes() == np.take_along_axis(x, order, axis).tobytes()


def awkward(dtype, length):
    """Few values, so that many are equal, with each of the type's extremes among them."""
    if dtype.is_float:
        pool = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.5, -1.5, 2**-6, -3]).astype(dtype.numpy)
    else:
        low, high = dtype.limits
        pool = np.array([low, high, 0, 1, high - 1, low + 1, high // 2], dtype.numpy)
    return pool[np.random.default_rng(0).permutation(2 * length).reshape(2, length) % len(pool)]


TYPES = [
    tw.bool, tw.int8, tw.uint8, tw.int16, tw.uint16, tw.int32, tw.uint32, tw.int64, tw.uint64, tw.float8_e4m3fn,
    tw.float8_e5m2, tw.float16, tw.bfloat16, tw.float32, tw.float64,
]  # fmt: skip


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_every_real_type_sorts_stably_with_nan_last(device, dtype, descending):
    check(awkward(dtype, 27), -1, descending)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1,), 0), ((2,), 0), ((1024,), 0), ((300,), 0), ((16, 32), 0), ((3, 9, 5), 1), ((6, 10), None), ((4, 1), 1)],
)
def test_any_axis_and_length(device, shape, axis):
    check(integers(*shape, dtype=np.float32, low=-40, high=40), axis, False)


def test_a_position_too_long_to_share_a_word_with_its_key(cpu):
    check(integers(2**16 + 1, dtype=np.int16, low=-(2**15), high=2**15), 0, True)


def test_the_positions_need_no_check(nvrtc):
    @tw.kernel
    def by_key(out: tw.Out, keys: tw.In):
        out.store(tw.take_along_axis(out.load(), tw.argsort(keys.load_like(out))))

    checks = by_key.compile(tw.zeros(20).partition(20), tw.zeros(20), target="sm_90a").checks
    assert [check.where for check in checks if "take_along_axis" in check.text] == ["proved"]


def test_what_has_no_order_is_refused(cpu):
    x = tw.zeros(4, tw.complex64)
    with pytest.raises(tw.CompileError, match="complex64 have no order"):
        sort_tile(x.partition(4), tw.zeros(4, tw.int64).partition(4), tw.zeros(4, tw.complex64), 0, False)


@pytest.mark.parametrize("call", [tw.sort, tw.argsort, lambda x: tw.take_along_axis(x, x)])
def test_a_tensor_is_refused(cpu, call):
    with pytest.raises(TypeError, match="works on tiles in a kernel, and not on tensors"):
        call(tw.arange(4))

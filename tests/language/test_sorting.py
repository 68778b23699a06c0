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


@tw.kernel
def slice_of_sorted(values: tw.Out, places: tw.Out, x: tw.In, SHAPE: tw.Const, AXIS: tw.Const, KEY: tw.Const):
    tile = x.load((0,) * len(SHAPE), SHAPE).astype(values.dtype)
    key = (*(slice(None),) * AXIS, slice(*KEY))
    values.store(tw.sort(tile, AXIS, descending=True)[key])
    places.store(tw.argsort(tile, AXIS, descending=True).astype(tw.int32)[key])


def check_slice(x, axis, key, dtype=None):
    wide = x.astype(dtype or x.dtype)
    order = np.argsort(~x if x.dtype.kind in "biu" else -x.astype(np.float64), axis, kind="stable")
    order = order[(*(slice(None),) * axis, slice(*key))]
    values, places = tw.zeros(order.shape, wide.dtype), tw.zeros(order.shape, tw.int32)
    slice_of_sorted(values.partition(order.shape), places.partition(order.shape), tw.tensor(x), x.shape, axis, key)
    np.testing.assert_array_equal(places.numpy(), order)
    expected = np.take_along_axis(wide, order, axis)
    if dtype:  # converting a NaN may change its bits
        np.testing.assert_array_equal(values.numpy(), expected)
    else:
        assert values.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_the_first_few_are_those_of_the_whole_sort(device, dtype):
    x = awkward(dtype, 40)
    last = np.nan if dtype.is_float else dtype.limits[0]
    x[1, :35] = x[1, 38:] = last  # so the greatest key is among them, and ties with the padding's
    check_slice(x, 1, (7,))


@pytest.mark.parametrize(
    ("shape", "axis", "key"),
    [
        ((1100,), 0, (9,)),
        ((3, 40, 5), 1, (3,)),
        ((64, 2), 0, (1,)),
        ((2, 64), 1, (5, 1, -2)),
        ((2, 64), 1, (7, None, -1)),
        ((2, 64), 1, (-62, -58)),
        ((2, 64), 1, (-3, None)),
        ((2, 64), 1, (20,)),
    ],
)
def test_any_slice_of_a_sort(device, shape, axis, key):
    check_slice(integers(*shape, dtype=np.float32, low=-40, high=40), axis, key)


@pytest.mark.parametrize("key", [(5,), (None,)])
def test_widened_floats_sort_by_their_narrow_keys(device, key):
    check_slice(awkward(tw.bfloat16, 40), 1, key, np.float32)


@tw.kernel
def router(weights: tw.Out, experts: tw.Out, x: tw.In, w: tw.In):
    scores = tw.zeros((64, 160))
    for k in range(0, x.shape[1], 64):
        scores += x.load((weights.offset[0], k), (64, 64)) @ w.load((0, k), (160, 64)).T
    top = tw.argsort(scores, descending=True)[:, :6]
    weights.store(tw.take_along_axis(scores, top))
    experts.store(top)


def test_the_top_of_a_product(device):
    x, w = integers(100, 128, dtype=np.float16), integers(160, 128, dtype=np.float16)
    weights, experts = tw.zeros((100, 6)), tw.zeros((100, 6), tw.int32)
    router(weights.partition((64, 6)), experts.partition((64, 6)), tw.tensor(x), tw.tensor(w))
    scores = x.astype(np.float32) @ w.astype(np.float32).T
    np.testing.assert_array_equal(experts.numpy(), np.argsort(-scores, kind="stable")[:, :6])
    np.testing.assert_array_equal(weights.numpy(), -np.sort(-scores)[:, :6])


@tw.kernel
def top_of_row(places: tw.Out, x: tw.In, LENGTH: tw.Const):
    row = x.load((places.offset[0], 0), (1, LENGTH)).astype(tw.float32)
    places.store(tw.argsort(row, descending=True)[:, : places.shape[1]])


def test_the_top_of_a_row_that_no_block_holds(device, clusters):
    x, places = integers(1, 70000, dtype=np.float32, low=-9000, high=9000), tw.zeros((1, 3), tw.int32)
    top_of_row(places.partition((1, 3)), tw.tensor(x), 70000)
    np.testing.assert_array_equal(places.numpy(), np.argsort(-x, kind="stable")[:, :3])


def test_the_first_few_spill_nothing(nvrtc):
    outputs = (tw.zeros((128, 6), dtype).partition((64, 6)) for dtype in (tw.float32, tw.int32))
    x, w = tw.zeros((128, 512), tw.bfloat16), tw.zeros((160, 512), tw.bfloat16)
    assert router.compile(*outputs, x, w, target="sm_90a").spills == 0
    places, x = tw.zeros((2, 50), tw.int32), tw.zeros((2, 20000), tw.bfloat16)
    assert top_of_row.compile(places.partition((1, 50)), x, 20000, target="sm_90a").spills == 0


def test_a_position_too_long_to_share_a_word_with_its_key(cpu):
    check(integers(2**16 + 1, dtype=np.int16, low=-(2**15), high=2**15), 0, True)


@pytest.mark.parametrize(("count", "dtype"), [(20, tw.float32), (3, tw.float32), (3, tw.float16), (3, tw.int64)])
def test_the_positions_need_no_check(nvrtc, count, dtype):
    @tw.kernel
    def by_key(out: tw.Out, keys: tw.In):
        out.store(tw.take_along_axis(keys.load(0, 20), tw.argsort(keys.load(0, 20))[:count]))

    checks = by_key.compile(tw.zeros(count).partition(count), tw.zeros(20, dtype), target="sm_90a").checks
    assert [check.where for check in checks if "take_along_axis" in check.text] == ["proved"]


def test_what_has_no_order_is_refused(cpu):
    x = tw.zeros(4, tw.complex64)
    with pytest.raises(tw.CompileError, match="complex64 have no order"):
        sort_tile(x.partition(4), tw.zeros(4, tw.int64).partition(4), tw.zeros(4, tw.complex64), 0, False)

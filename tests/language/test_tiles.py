"""Each operation on tiles against NumPy, over shapes and numbers of warps, which between them vary the layouts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check_tiles, integers

import tilewright as tw

SHAPES = st.lists(st.integers(0, 6), min_size=1, max_size=3).filter(lambda bits: sum(bits) <= 11)
SHAPES = SHAPES.map(lambda bits: tuple(1 << b for b in bits))
WARPS = st.sampled_from([None, 1, 2, 4, 8])
TYPES = st.sampled_from([np.int8, np.int32, np.int64, np.float16, np.float32])


@given(SHAPES, WARPS, TYPES, st.sampled_from(["sum", "max", "min", "argmax", "argmin", "any", "all"]), st.data())
def test_reductions(device, shape, warps, dtype, name, data):
    axes = st.integers(-1, len(shape) - 1) | st.none()
    axis = data.draw(axes if name.startswith("arg") else axes | st.just(tuple(range(0, len(shape), 2))))
    x, keep = integers(*shape, dtype=dtype), data.draw(st.booleans())
    expected = getattr(x.astype(np.float64) if name == "sum" else x, name)(axis, keepdims=keep)
    check_tiles(
        lambda t: getattr(t, name)(axis, keepdims=keep), x, expected=expected, warps=warps, same_type=name != "sum"
    )


@given(SHAPES, WARPS, st.data())
def test_cumsum(device, shape, warps, data):
    x, axis = integers(*shape), data.draw(st.integers(0, len(shape) - 1) | st.none())
    check_tiles(lambda t: t.cumsum(axis), x, expected=x.cumsum(axis, dtype=np.int32), warps=warps)


def compose(first, second):
    """Of two maps x -> a * x + b. It is associative, and not commutative."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@given(SHAPES, WARPS, st.data())
def test_user_combiners_keep_their_order(device, shape, warps, data):
    a, b, axis = integers(*shape) | 1, integers(*shape, seed=1), data.draw(st.integers(0, len(shape) - 1))
    expected = np.moveaxis(b.copy(), axis, 0)
    for i in range(1, shape[axis]):
        expected[i : i + 1] += expected[i - 1 : i] * np.moveaxis(a, axis, 0)[i : i + 1]
    check_tiles(
        lambda x, y: tw.scan(compose, (x, y), axis)[1], a, b, expected=np.moveaxis(expected, 0, axis), warps=warps
    )
    check_tiles(lambda x, y: tw.reduce(compose, (x, y), axis)[1], a, b, expected=expected[-1], warps=warps)


def test_a_combiner_may_branch_and_use_run_time_scalars(device):
    def capped_max(tile, caps):
        cap = caps[0]

        def larger(a, b):
            if a > b:
                return min(a, cap)
            return b if b < cap else cap

        return tw.reduce(larger, tile, 1)

    x = integers(8, 64, high=200)
    check_tiles(capped_max, x, np.int32([197]), expected=np.minimum(x.max(axis=1), 197))


@given(SHAPES, WARPS, TYPES, st.data())
def test_permute_and_reshape(device, shape, warps, dtype, data):
    x, order = integers(*shape, dtype=dtype, high=100), tuple(data.draw(st.permutations(range(len(shape)))))

    def rearranged(t):
        return t.transpose(order).reshape(shape) - t

    check_tiles(rearranged, x, expected=rearranged(x), warps=warps)


@st.composite
def subscripts(draw, size):
    length = 1 << draw(st.integers(0, size.bit_length() - 1))
    step = draw(st.integers(1, max((size - 1) // max(length - 1, 1), 1)))
    start = draw(st.integers(0, size - 1 - (length - 1) * step) | st.just(0))
    last = start + (length - 1) * step
    return draw(st.sampled_from([(start,), (start, last + 1, step), (last, start - 1 if start else None, -step)]))


@given(SHAPES, WARPS, TYPES, st.data())
def test_constant_slices(device, shape, warps, dtype, data):
    x, keys = integers(*shape, dtype=dtype, high=100), tuple(data.draw(subscripts(size)) for size in shape)

    def sliced(t):
        return t[tuple(key[0] if len(key) == 1 else slice(*key) for key in keys)]

    check_tiles(sliced, x, expected=sliced(x), warps=warps)


@given(SHAPES, WARPS, st.data())
def test_broadcasting_a_reduction_back(device, shape, warps, data):
    x, axis = integers(*shape), data.draw(st.integers(0, len(shape) - 1))

    def centred(t):
        return t - t.max(axis, keepdims=True) + t.T.min(0, keepdims=True).T

    check_tiles(centred, x, expected=centred(x), warps=warps)


@pytest.mark.parametrize("axis", [0, 1])
def test_concatenate_and_stack(device, axis):
    a, b = integers(16, 16), integers(16, 16, seed=1)
    expected = np.concatenate([*np.split(a, 2, axis)[::-1], b], axis)
    halves = [(slice(None),) * axis + (slice(start, start + 8),) for start in (8, 0)]
    check_tiles(lambda x, y: tw.concatenate([x[halves[0]], x[halves[1]], y], axis), a, b, expected=expected)
    check_tiles(lambda x, y: tw.stack([x, y], axis + 1), a, b, expected=np.stack([a, b], axis + 1))


def test_other_reductions(device):
    x = integers(4, 8, dtype=np.float32, low=1, high=4)
    check_tiles(lambda t: t.prod(1), x, expected=x.prod(1))
    check_tiles(lambda t: t.cumprod(0), x, expected=x.cumprod(0))
    check_tiles(lambda t: tw.mean(t, 0), x, expected=x.mean(0))
    check_tiles(lambda t: tw.clip(tw.fma(t, t, 1), 3, 6), x, expected=np.clip(x * x + 1, 3, 6))


def test_a_large_transpose_goes_through_shared_memory_in_rounds(device):
    x = integers(128, 128)
    check_tiles(lambda t: t.T + t, x, expected=x.T + x)

"""Run-time subscripts of tiles and tuples, `take_along_axis`, and joining tiles of any size."""

import inspect

import numpy as np
import pytest
from support import integers, on_threads

import tilewright as tw


@tw.kernel
def apply(out: tw.Out, x: tw.In, at: tw.In, fn: tw.Const, SHAPE: tw.Const):
    out.store(fn(x.load((0,) * x.ndim, SHAPE), at))


def result_of(fn, x, at, like):
    """`fn(tile, view)`, in the shape and type of `like`."""
    out = tw.zeros(like.shape, like.dtype)
    apply(out.partition(like.shape), tw.tensor(x), tw.tensor(at), fn, x.shape)
    return out.numpy()


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert a.tobytes() == b.tobytes(), f"{a} is not {b}"


KEYS = {
    "row": lambda t, i: t[i[0]],
    "column": lambda t, i: t[:, i[1]],
    "last": lambda t, i: t[..., i[2]],
    "element": lambda t, i: t[i[0], i[1], i[2]],
    "mixed": lambda t, i: t[None, -1, i[1], None, 1::2],
}


@pytest.mark.parametrize("shape", [(4, 8, 64), (3, 7, 50)])
@pytest.mark.parametrize("key", KEYS)
def test_a_run_time_scalar_picks_from_a_tile(device, key, shape):
    x, at = integers(*shape, low=0, high=10**6), np.array([2, 6, 37], np.int32)
    expected = np.asarray(KEYS[key](x, at))
    assert_same_bits(result_of(KEYS[key], x, at, expected), expected)


PAIR = np.dtype([("weight", np.float32), ("count", np.int32)], align=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.float32, np.float64, np.uint64, np.complex64, PAIR])
def test_every_type_keeps_its_bits(device, dtype):
    dtype = np.dtype(dtype)
    x = integers(8, 16 * dtype.itemsize, dtype=np.uint8, low=0, high=2 if dtype.kind == "b" else 256).view(dtype)
    if dtype.kind == "f":
        x[5, :2] = -0.0, np.nan
    at = integers(8, 16, low=0, high=16)
    assert_same_bits(result_of(lambda t, i: t[i[0]], x, np.array([5]), x[5]), x[5])
    taken = result_of(lambda t, i: tw.take_along_axis(t, i.load((0, 0), (8, 16)), 1), x, at, x)
    assert_same_bits(taken, np.take_along_axis(x, at, 1))


@pytest.mark.parametrize(
    ("shape", "indices", "axis"),
    [
        ((8, 32), (8, 4), 1),
        ((8, 32), (64, 32), 0),
        ((5, 12), (1, 7), -1),
        ((1, 12), (3, 20), 1),
        ((3, 1), (3, 4), 1),
        ((3, 5, 6), (3, 2, 1), 1),
        ((6, 10), (9,), None),
    ],
)
def test_take_along_axis_is_numpy_s(device, shape, indices, axis):
    x = integers(*shape, low=0, high=10**6)
    at = integers(*indices, dtype=np.uint8, low=0, high=x.size if axis is None else shape[axis])
    expected = np.take_along_axis(x, at, axis)
    result = result_of(lambda t, i: tw.take_along_axis(t, i.load((0,) * i.ndim, indices), axis), x, at, expected)
    assert_same_bits(result, expected)


def by_scalar(t, i):
    return t[i[0]]


def by_tile(t, i):
    return tw.take_along_axis(t, i.load(0, 1), 0)[0]


def by_tuple(t, i):
    return (t[0], 1, 2, 3, 4, 5)[i[0]]


@pytest.mark.parametrize("index", [6, -1, 2**32])
@pytest.mark.parametrize("fn", [by_scalar, by_tile, by_tuple])
def test_an_index_out_of_range_is_a_bounds_error_with_its_line(device, fn, index):
    with pytest.raises(tw.BoundsError, match=f"index {index} is out of range for .* 6") as caught:
        result_of(fn, np.arange(6), np.array([index]), np.array(0))
    assert inspect.getsource(fn).splitlines()[1].strip() in str(caught.value)


def test_the_proofs_follow_indices_through_subscripts(nvrtc):
    @tw.kernel
    def chase(out: tw.Out, x: tw.In):
        links = x.load(0, 8) & 7
        again = tw.take_along_axis(links, tw.take_along_axis(links, links))
        out.store(again[links[(3, 0, 7)[tw.block_index()[0] % 3]]])

    checks = chase.compile(tw.zeros(1, tw.int64).partition(1), tw.arange(8), target="sm_90a").checks
    assert [check.where for check in checks] == ["proved"] * 5


def test_untyped_floats_stay_untyped(device):
    def tenths(t, i):
        return tw.take_along_axis(tw.arange(8) * 0.1, t) + (tw.arange(8) * 0.3)[i[0]]

    x = np.arange(8)[::-1]
    np.testing.assert_allclose(result_of(tenths, x, np.array([3]), x * 0.1), x * 0.1 + 0.9, rtol=1e-14)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda t, i: t[t], "must be a scalar.*take_along_axis"),
        (lambda t, i: t[i[0] * 1.0], "must be an integer"),
        (lambda t, i: t[i[0] : i[0] + 2], "compile-time constant"),
        (lambda t, i: tw.take_along_axis(t, t[None]), "indices need as many"),
        (lambda t, i: (t, t[:2])[i[0]], "tiles of shapes"),
        (lambda t, i: ("a", "b")[i[0]], "unless the tuple holds numbers"),
    ],
)
def test_mistakes_are_named(cpu, fn, words):
    with pytest.raises(tw.CompileError, match=f"(?s){words}"):
        result_of(fn, np.arange(4), np.array([0]), np.arange(4))


@pytest.mark.parametrize("count", [1, 5, 100])
@pytest.mark.parametrize(("make", "dtype"), [(lambda i: 7 - i * i, np.int64), (lambda i: i / 10, np.float64)])
def test_a_tuple_of_numbers_takes_a_run_time_index(device, count, make, dtype):
    items, at = tuple(map(make, range(count))), integers(32, low=0, high=count)
    expected = np.array(items, dtype)[at]
    assert_same_bits(on_threads(lambda t, i: items[i[t]], 32, at, dtype), expected)
    assert_same_bits(result_of(lambda t, i: items[t], at, at, expected), expected)


@pytest.mark.parametrize("count", [2, 100])
def test_a_python_float_from_a_tuple_takes_the_other_operand_s_type(cpu, count):
    scales = (0.5, 2.0) * (count // 2)

    def scaled(t, i):
        assert (t * scales[i[0]]).dtype == tw.float16
        return t * scales[i[0]]

    x = np.arange(4, dtype=np.float16)
    assert_same_bits(result_of(scaled, x, np.array([1]), x), x * 2)


def test_a_run_time_scalar_chooses_among_tiles(device):
    x = np.arange(8)
    assert_same_bits(result_of(lambda t, i: (t, -t, t * t)[i[0]], x, np.array([2]), x), x * x)


def test_a_constant_loop_still_unrolls_so_that_a_negative_index_counts_from_the_end(cpu):
    def previous(i):
        if i > 2:
            return -2
        return i - 1

    def total(t, _):
        result, k = 0, -1
        for i in range(4):
            result += t[previous(i)] + (1, 10, 100, 1000)[k]
            for j in range(i):
                result += t[-j - 1]
            k -= 1
        while k < 0:
            result += (5, 6, 7, 8, 9)[k]
            k += 2
        return result

    x = np.array([3, 50, 700, 9000])
    assert result_of(total, x, x, np.array(0)) == total(x, None)


def test_a_loop_that_cannot_unroll_indexes_at_run_time(device):
    def total(t, n):
        result, k = 0, 0
        while k < n[0]:
            result += t[k] * (1, 10, 100, 1000)[k]
            k += 1
        for i in range(n[0]):
            result += t[i]
        return result

    x = np.array([3, 5, 7, 9])
    assert result_of(total, x, np.array([3]), np.array(0)) == 753 + 15


@pytest.mark.parametrize("count", [1, 3, 6, 7])
@pytest.mark.parametrize("axis", [0, -1])
def test_stack_takes_any_count(device, count, axis):
    x = integers(5, 12)
    expected = np.stack([x + 20 * k for k in range(count)], axis)
    result = result_of(lambda t, _: tw.stack([t + 20 * k for k in range(count)], axis), x, x, expected)
    assert_same_bits(result, expected)


@pytest.mark.parametrize("sizes", [(16, 16, 16), (32, 16), (24, 8), (5, 5), (1, 30, 1), (7, 20, 13), (9,)])
@pytest.mark.parametrize("axis", [0, 1])
def test_concatenate_takes_any_sizes(device, sizes, axis):
    def parts(t):
        return [(t[:, :size] if axis else t.T[:size]) + 20 * k for k, size in enumerate(sizes)]

    x = integers(6, 32)
    expected = np.concatenate(parts(x), axis)
    assert_same_bits(result_of(lambda t, _: tw.concatenate(parts(t), axis), x, x, expected), expected)


def test_concatenate_flattens_without_an_axis(cpu):
    @tw.kernel
    def join(y: tw.Out):
        y.store(tw.concatenate([tw.arange(4).reshape(2, 2).T, tw.arange(2)], None))

    y = tw.zeros(6, tw.int64)
    join(y.partition(6))
    assert y.tolist() == [0, 2, 1, 3, 0, 1]


def test_concatenate_promotes_and_takes_complex_and_filled_tiles(device):
    x = (integers(13) + 1j * integers(13, seed=1)).astype(np.complex64)
    expected = np.concatenate([x.real, np.ones(5, np.float32), x])
    assert_same_bits(result_of(lambda t, _: tw.concatenate([t.real, tw.ones(5), t]), x, x, expected), expected)

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import integers

import tilewright as tw
from tilewright.dtypes import NUMBERS, convert, promote, widened

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6) | st.sampled_from([(70, 33), (3, 1100)])
TYPES = st.sampled_from([tw.int8, tw.uint16, tw.int32, tw.int64, tw.float16, tw.float32, tw.float64, tw.complex64])
ARITHMETIC = {operator.add: operator.iadd, operator.sub: operator.isub, operator.mul: operator.imul}
ARITHMETIC[operator.truediv] = operator.itruediv


@st.composite
def strided(draw, shape, dtype):
    """A tensor of this shape with drawn strides, and the NumPy array that mirrors it."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    values = integers(*(shape[a] * abs(steps[a]) for a in order), low=1, high=9, seed=draw(st.integers(0, 9)))
    values = np.asarray(values * (1 - 2j) if dtype.kind == "complex" else values).astype(dtype.numpy)
    key, back = (*(slice(None, None, step) for step in steps), ...), tuple(np.argsort(order).tolist())
    return tw.tensor(values).permute(back)[key], values.transpose(back)[key]


def assert_same(tensor, expected, dtype=None):
    assert tensor.shape == np.shape(expected) and tensor.dtype is (dtype or tensor.dtype)
    rtol = {tw.float16: 2e-3, tw.bfloat16: 1e-2, tw.float32: 1e-5, tw.complex64: 1e-5}.get(tensor.dtype, 1e-12)
    wide = np.complex128 if tensor.dtype.kind in ("float", "complex") else None
    np.testing.assert_allclose(np.asarray(tensor.numpy(), wide), np.asarray(expected, wide), rtol=rtol if wide else 0)


@settings(max_examples=60)
@given(SHAPES, TYPES, TYPES, st.sampled_from([*ARITHMETIC, operator.eq, operator.ne]), st.data())
def test_operators_broadcast_over_any_strides(real_device, shape, left, right, function, data):
    other = data.draw(arrays.broadcastable_shapes(shape, max_dims=len(shape), max_side=6, min_side=1) | st.just(shape))
    (a, x), (b, y) = data.draw(strided(shape, left)), data.draw(strided(other, right))
    common = promote(left, right)
    common = tw.float32 if function is operator.truediv and common.is_integer else common
    assert_same(
        function(a, b), function(convert(x, common), convert(y, common)), common if function in ARITHMETIC else tw.bool
    )


@settings(max_examples=60)
@given(
    SHAPES, TYPES, st.sampled_from(["sum", "prod", "mean", "max", "min", "argmax", "argmin", "any", "all"]), st.data()
)
def test_reductions_along_any_axes(real_device, shape, dtype, name, data):
    (tensor, values), keep = data.draw(strided(shape, dtype)), data.draw(st.booleans())
    single = st.integers(-len(shape), len(shape) - 1) if shape else st.none()
    axis = data.draw(st.none() | (single if name.startswith("arg") else arrays.valid_tuple_axes(len(shape))))
    if name == "prod":
        tensor, values = tensor / tensor * -1, values / values * -1
    ordered = name.endswith(("min", "max"))
    count = values.size if axis is None else np.prod(np.array(shape)[list(np.atleast_1d(axis).astype(int))])
    if ordered and (dtype.kind == "complex" or count == 0):
        with pytest.raises((TypeError, ValueError)):
            getattr(tensor, name)(axis)
    elif name != "mean" or count:
        wide = values.astype(np.complex128 if dtype.kind == "complex" else np.float64)
        assert_same(getattr(tw, name)(tensor, axis, keepdims=keep), getattr(wide, name)(axis, keepdims=keep))


@pytest.mark.parametrize(
    ("shape", "axis"), [((300_000,), None), ((3, 100_000), 1), ((70_000, 5), 0), ((40, 3, 2000), (0, 2))]
)
def test_long_reductions_take_several_passes(real_device, shape, axis):
    values = integers(*shape, high=1000)
    tensor = tw.tensor(values)
    assert_same(tensor.sum(axis), values.sum(axis), tw.int32)
    assert_same(tensor.mean(axis), values.mean(axis), tw.float32)
    if not isinstance(axis, tuple):
        assert_same(tensor.argmax(axis), values.argmax(axis), tw.int64)


def test_reductions_in_narrow_types(device):
    assert_same(tw.ones(4096, tw.bfloat16).sum(), 4096, tw.bfloat16)
    assert_same(tw.ones(300, tw.bool).sum(), 300, tw.int32)
    assert_same(tw.tensor([-448, -448], tw.float8_e4m3fn).argmax(), 0)
    assert_same(tw.tensor([[np.nan, np.inf], [np.inf, np.nan]]).argmax(1), [0, 1])
    assert_same(tw.tensor([np.nan, 2, 5, 0]).max(), np.nan)
    assert_same(tw.tensor([2**64 - 1, 5], tw.uint64).min(), 5, tw.uint64)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((70, 33), (33, 50)),
        ((33,), (33, 5)),
        ((5, 33), (33,)),
        ((9,), (9,)),
        ((2, 1, 20, 8), (3, 8, 24)),
        ((4, 0), (0, 3)),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "result"), [(tw.float32,) * 2, (tw.float16,) * 2, (tw.int8, tw.int32), (tw.complex128,) * 2], ids=str
)
def test_matmul(real_device, left, right, dtype, result):
    x, y = integers(*left, low=-3, high=4), integers(*right[::-1], low=-3, high=4, seed=1).T
    x, y = (x + 2j * x[::-1], y * (1 - 1j)) if dtype.kind == "complex" else (x, y)
    assert_same(tw.tensor(x, dtype) @ tw.tensor(y.T, dtype).T, x @ y, result)


def test_a_large_matmul_and_one_in_place(real_device):
    x, y = integers(2, 1100, 64, low=-1, high=2), integers(64, 1504, low=-1, high=2)
    assert_same(tw.tensor(x, tw.bfloat16) @ tw.tensor(y, tw.bfloat16), x.astype(float) @ y, tw.bfloat16)
    square = alias = tw.tensor([[1, 2], [3, 4]])
    square @= square
    assert square is alias and square.tolist() == [[7, 10], [15, 22]]


def test_functions_and_scalars(device):
    x = np.float32([[0.5, -2, 3], [np.nan, 0, np.inf]])
    t = tw.tensor(x)
    with np.errstate(all="ignore"):
        assert_same(tw.exp(t), np.exp(x), tw.float32)
        assert_same(2 - t**2 / np.float64(3), 2 - x.astype(float) ** 2 / 3, tw.float64)
        assert_same(np.float32(2) * -abs(t) // 2, -abs(x) * 2 // 2, tw.float32)
    assert_same(tw.where(t > 0, t, -1), np.where(x > 0, x, -1), tw.float32)
    assert_same(tw.where(0.5, 1, t), np.ones_like(x), tw.float32)
    assert_same(t.clip(0, [1, 2, 2.5]), x.clip(0, [1, 2, 2.5]))
    assert_same(tw.isnan(t) | tw.isinf(t), ~np.isfinite(x), tw.bool)
    assert_same(np.ones(3, np.float32) + t, x + 1)
    assert_same(~(tw.arange(4, dtype=tw.uint8) << 6), ~(np.arange(4, dtype=np.uint8) << 6), tw.uint8)
    for bound in (1, 2**40, -(2**40)):
        assert_same(tw.arange(3) * 2**39 < bound, np.arange(3) * 2**39 < bound)
    assert (t == None) is False and (t.T + 1).strides == (1, 3)  # noqa: E711


COMPLEX_NUMBERS = [1 + 2j, -3 + 0.5j, -4, 0.25j, 2 - 1e-3j, -1 - 1j]
COMPLEX_TOLERANCES = [(np.complex64, 2e-6), (np.complex128, 1e-14)]


@pytest.mark.parametrize(("dtype", "rtol"), COMPLEX_TOLERANCES)
def test_complex_functions(real_device, dtype, rtol):
    """The array API's tests of special cases lower all of these."""
    z = np.array(COMPLEX_NUMBERS, dtype)
    t = tw.tensor(z)
    for name in ("exp", "log", "log10", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
        np.testing.assert_allclose(getattr(tw, name)(t).numpy(), getattr(np, name)(z), rtol=rtol, strict=True)


@pytest.mark.parametrize(("dtype", "rtol"), COMPLEX_TOLERANCES)
def test_complex_arithmetic(device, dtype, rtol):
    z = np.array(COMPLEX_NUMBERS, dtype)
    t = tw.tensor(z)
    np.testing.assert_allclose(tw.abs(t).numpy(), abs(z), rtol=rtol, strict=True)
    for function in (
        lambda v: v / v[::-1],
        lambda v: v ** (0.5 + 1j),
        lambda v: 1e30 * v / (1e30 * v.conj()),
        lambda v: v.imag - v.real,
    ):
        np.testing.assert_allclose(function(t).numpy(), function(z), rtol=2 * rtol, strict=True)
    t.real[...] = 0
    assert t.tolist() == (z.imag * 1j).tolist()


def in_place(function, x, y, target, common):
    """What `x op= y` must leave in x."""
    if function is operator.truediv and common.kind not in ("float", "complex"):
        quotients = [int(int(a) / int(b)) if b else 0 for a, b in np.broadcast(x, y)]
        return convert(np.reshape(quotients, x.shape), target)
    working = tw.float64 if common.is_float and not target.is_float else common
    x, y = (convert(convert(v, working), widened(working)) for v in (x, y))
    return convert(convert(function(x, y), working), target)


@pytest.mark.parametrize("target", NUMBERS, ids=str)
def test_in_place_for_every_pair_of_types(real_device, target):
    x, y = (convert(integers(4, 3, 2, low=low, high=8, seed=low), target) for low in (0, 1))
    for i, other in enumerate(NUMBERS):
        functions = list(ARITHMETIC) if other is target or real_device == "cpu" else [list(ARITHMETIC)[i % 4]]
        for function, operand in ((f, o) for f in functions for o in (convert(y.real.T, other), other(3))):
            tensor = tw.tensor(x).T
            pointer, argument = tensor.data_ptr, tw.tensor(operand) if operand.shape else operand
            mixes_uint64 = tw.uint64 in (target, other) and "int" in (target.kind, other.kind)
            subtracts_bools = target is other is tw.bool and function is operator.sub
            if mixes_uint64 or subtracts_bools or (other.kind == "complex" and target.kind != "complex"):
                with pytest.raises(TypeError):
                    ARITHMETIC[function](tensor, argument)
                assert tensor.numpy().tobytes() == x.T.tobytes()
                continue
            assert ARITHMETIC[function](tensor, argument) is tensor and tensor.data_ptr == pointer
            assert_same(tensor, in_place(function, x.T, operand, target, promote(target, other)), target)


@pytest.mark.parametrize(
    ("values", "dtype", "function", "other", "expected"),
    [
        ([1, -5], tw.int32, operator.iadd, 2.7, [3, -2]),
        ([7, -7], tw.int32, operator.itruediv, 2, [3, -3]),
        ([2**62 + 1, -(2**63), 5], tw.int64, operator.itruediv, -1, [-(2**62) - 1, -(2**63), -5]),
        ([2**24 + 1], tw.int32, operator.imul, 1.0, [2**24 + 1]),
        ([200], tw.uint8, operator.imul, 2.0, [255]),
        ([7, -7], tw.int8, operator.ifloordiv, 2, [3, -4]),
        ([7, -7], tw.int8, operator.imod, 3, [1, 2]),
        ([3], tw.int16, operator.ipow, 3, [27]),
        ([6], tw.uint8, operator.ixor, True, [7]),
        ([6], tw.int64, operator.ilshift, np.uint8(40), [6 << 40]),
        ([1j], tw.complex64, operator.imul, 2j, [-2]),
    ],
)
def test_in_place_with_python_numbers(device, values, dtype, function, other, expected):
    tensor = tw.tensor(values, dtype)
    function(tensor, other)
    assert tensor.dtype is dtype and tensor.tolist() == expected


def test_in_place_is_one_launch_with_no_copy_and_a_view_sees_it(real_device, monkeypatch):
    a, twos = tw.full((2, 3, 4), 1.5).permute(2, 0, 1), tw.full((4, 2, 3), 2, tw.float64)
    view = a[1]
    for name in ("upload", "allocate"):
        monkeypatch.setattr(a._geometry.device, name, None, raising=False)
    with tw.capture() as graph:
        a *= twos
        a -= 0.5
    monkeypatch.undo()
    graph.replay()
    assert len(graph._nodes) == 2 and a.dtype is tw.float32 and (view.numpy() == 2.5).all()


@pytest.mark.parametrize("side", [2, 512])
def test_an_overlapping_operand_is_read_as_it_was(real_device, side):
    values = np.arange(1, side * side + 1).reshape(side, side)
    a = tw.tensor(values)
    a += a.T
    np.testing.assert_array_equal(a.numpy(), values + values.T)


@given(st.integers(1, 40), st.data())
def test_in_place_over_any_overlap(real_device, length, data):
    values = np.arange(100, dtype=np.int32)
    tensor = tw.tensor(values)

    def window():
        step = data.draw(st.sampled_from([1, 2, -1]))
        start = data.draw(st.integers(0, 20))
        return lambda x: x[start:][::step][:length]

    target, source = window(), window()
    operator.isub(target(tensor), source(tensor))
    target(values)[...] -= source(values).copy()
    tensor[3:9] += 1
    values[3:9] += 1
    np.testing.assert_array_equal(tensor.numpy(), values)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda t: operator.iadd(t[0].broadcast_to((2, 3)), 1), tw.OwnershipError),
        (lambda t: operator.iadd(t, 1j), TypeError),
        (lambda t: operator.iadd(t, "a"), TypeError),
        (lambda t: operator.iand(t, 1), TypeError),
        (lambda t: operator.iadd(t[0], t.copy()), ValueError),
        (lambda t: operator.iadd(t, tw.ones(2)), ValueError),
        (lambda t: operator.iadd(t.reinterpret(tw.uint8), 300), ValueError),
        (lambda t: operator.imatmul(t, tw.ones((3, 2))), ValueError),
        (lambda t: t.__setitem__(0, [1, 2]), ValueError),
        (lambda t: t.__setitem__(0, 1j), TypeError),
        (lambda t: t @ t, ValueError),
        (lambda t: t.sum(2), ValueError),
        (lambda t: (t * 1j) < 1, TypeError),
        (lambda t: bool(t), ValueError),
    ],
)
def test_a_refused_operation_changes_nothing(real_device, action, error):
    tensor = tw.ones((2, 3))
    with pytest.raises(error):
        action(tensor)
    assert tensor.tolist() == [[1] * 3] * 2


def test_tensors_on_two_devices_do_not_mix(gpu):
    for function in (operator.add, operator.iadd, operator.matmul):
        with pytest.raises(ValueError, match="one device"):
            function(tw.ones(2), tw.ones(2, device="cpu"))


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "argmax"])
def test_a_reduction_counts_each_repeat_of_a_broadcast_view_once(real_device, name):
    for data, shape in [(np.float64([2]), (5,)), (np.float64([1, 3, 2]), (7, 3)), (np.ones((2, 1)), (2, 5000))]:
        for axis in (None, *range(len(shape))):
            found = getattr(tw.tensor(data).broadcast_to(shape), name)(axis)
            np.testing.assert_allclose(found.numpy(), getattr(np.broadcast_to(data, shape), name)(axis))

"""The element-wise functions on tensors, against array-api-strict."""

import inspect
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tilewright as tw
from tilewright.array_api import elementwise as xp

strict = pytest.importorskip("array_api_strict")

INTEGERS = [(np.int8, np.int8), (np.uint8, np.int16), (np.uint64, np.uint32), (np.int64, np.int32)]
FLOATS = [(np.float32, np.float32), (np.float32, np.float64), (np.float64, np.float64)]
COMPLEX = [(np.complex64, np.complex64), (np.complex64, np.float64), (np.complex128, np.complex128)]
ALL_PAIRS = [(np.bool_, np.bool_), *INTEGERS, *FLOATS, *COMPLEX]
SHAPES = [((), ()), ((0, 2), (2,)), ((17,), (17,)), ((2, 1, 3, 1, 2), (2, 1, 4, 1))]
UNARY = [name for name in xp.__all__ if "x" in inspect.signature(getattr(xp, name)).parameters]


def arity(name):
    return 1 if name in UNARY else 2


@np.errstate(all="ignore")
def accepted(name):
    """The pairs of types that the standard defines the function for."""

    def accepts(pair):
        try:
            getattr(strict, name)(*(strict.asarray(np.ones(1, dtype)) for dtype in pair[: arity(name)]))
        except TypeError:
            return False
        return True

    return list(filter(accepts, ALL_PAIRS))


def elements(name, pair, position):
    """Values for which the standard says what the result is. The other file has the hard complex ones."""
    dtype = np.dtype(pair[position])
    if dtype.kind in "iu" and position == 1 and name in ("pow", "bitwise_left_shift", "bitwise_right_shift"):
        return st.integers(0, 70)
    if dtype.kind in "biu":
        return hnp.from_dtype(dtype)
    ordinary = st.integers(-(2**8), 2**8).map(lambda n: (n + 0.5) / 2**7)
    if pair in COMPLEX:
        return st.builds(complex, ordinary, ordinary) if dtype.kind == "c" else ordinary
    # At infinities the floor division of array-api-strict is Python's.
    return ordinary | hnp.from_dtype(dtype, allow_infinity=name != "floor_divide")


def check(name, *operands):
    def given_to(asarray):
        return [asarray(x) if isinstance(x, np.ndarray) else x for x in operands]

    with np.errstate(all="ignore"):
        expected = np.from_dlpack(getattr(strict, name)(*given_to(strict.asarray)))
    result = getattr(xp, name)(*given_to(tw.tensor)).numpy()
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected, strict=True)
    else:
        limits = np.finfo(expected.dtype)
        cancels = name in ("logaddexp", "log1p", "expm1")
        atol = 8 * limits.eps if cancels else limits.tiny
        np.testing.assert_allclose(result, expected, rtol=64 * limits.eps, atol=atol, strict=True)


def test_the_names_and_signatures_are_the_standards():
    def shape_of(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert len(set(xp.__all__)) == 67
    assert {n: shape_of(getattr(xp, n)) for n in xp.__all__} == {n: shape_of(getattr(strict, n)) for n in xp.__all__}


@pytest.mark.parametrize("name", xp.__all__)
def test_values_types_and_shapes(real_device, name):
    turn = xp.__all__.index(name)
    cases = [(pair, SHAPES[(turn + i) % len(SHAPES)]) for i, pair in enumerate(accepted(name))]
    if real_device == "cuda":  # where each case takes a compilation
        cases = [cases[turn % len(cases)], cases[-1]]

    @settings(max_examples=3)
    @given(st.data())
    def agrees(data):
        for pair, shapes in cases:
            arrays = (hnp.arrays(pair[i], shapes[i], elements=elements(name, pair, i)) for i in range(arity(name)))
            check(name, *map(data.draw, arrays))

    agrees()


@pytest.mark.parametrize("name", sorted(set(xp.__all__) - set(UNARY)))
def test_a_python_number_may_be_either_operand(cpu, name):
    dtype = next(a for a, b in reversed(accepted(name)) if a is b and a not in (np.float64, np.complex128))
    number = {"b": True, "i": 3, "f": 2.5, "c": 1 - 2j}[np.dtype(dtype).kind]
    x = np.array([1, 2, 5], dtype)
    check(name, x, number)
    check(name, number, x)


def test_a_complex_number_beside_a_real_tensor_keeps_its_precision(real_device):
    assert xp.add(tw.ones(2), 1j).dtype is tw.complex64
    assert xp.multiply(0.1j, tw.ones(2, tw.float64)).tolist() == [0.1j, 0.1j]


def test_clip_keeps_the_type_of_x_and_broadcasts_its_bounds(real_device):
    x = tw.tensor([-128, 5, 127], tw.int8)
    assert xp.clip(x, -1000, 2**70).tolist() == [-128, 5, 127]
    assert xp.clip(x, max=4).tolist() == [-128, 4, 4]
    raised = xp.clip(x, min=tw.tensor([[0], [100]]))
    assert (raised.dtype, raised.tolist()) == (tw.int8, [[0, 5, 127], [100, 100, 127]])
    assert xp.clip(x).data_ptr != x.data_ptr
    low, high = tw.tensor([0, math.nan, 0, 0]), tw.tensor([1, 1, math.nan, 1], tw.float64)
    clipped = xp.clip(tw.tensor([math.nan, 2, 2, 2]), low, high).numpy()
    np.testing.assert_array_equal(clipped, np.float32([math.nan, math.nan, math.nan, 1]), strict=True)


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
def test_narrow_floats_keep_their_type(real_device, dtype):
    x = tw.tensor([-0.0, 1, 300], dtype)
    assert xp.signbit(x).tolist() == [True, False, False]
    doubled = xp.logaddexp(x, x)
    assert doubled.dtype is dtype
    assert doubled.tolist() == pytest.approx([0.693, 1.693, 300.693], rel=0.005)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: xp.add(1, 2), "expected a tilewright tensor, not int and int"),
        (lambda: xp.negative(np.ones(2)), "not ndarray; make one with asarray"),
        (lambda: xp.floor(tw.ones(2, tw.complex64)), "does not apply to complex"),
        (lambda: xp.logaddexp(tw.ones(2, tw.complex64), 1), "not to complex"),
        (lambda: xp.bitwise_and(tw.ones(2), 1), "applies to integers"),
    ],
)
def test_mistakes(cpu, call, words):
    with pytest.raises(TypeError, match=words):
        call()


def test_a_fused_function_calls_them(real_device):
    def formula(x, y, xp):
        return xp.logaddexp(xp.clip(x, max=1), xp.real(xp.square(y))) + xp.floor_divide(x, 2) * xp.multiply(2, 3)

    x, y = np.array([-3, 0.5, 7]), np.array([1j, 2, 0])
    fused = tw.fuse(lambda x, y: formula(x, y, xp))
    np.testing.assert_allclose(fused(tw.tensor(x), tw.tensor(y)).numpy(), formula(x, y, np), rtol=1e-14)

"""Each function gets the same drawn arguments as array_api_strict's, and must give the same result or also refuse."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import tilewright as tw
from tilewright import array_api as xp

strict = pytest.importorskip("array_api_strict")

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float32", "float64"]
INEXACT = [*FLOATS, "complex64", "complex128"]
REAL = FLOATS + SIGNED + UNSIGNED
NUMERIC = INEXACT + SIGNED + UNSIGNED
ALL = [*NUMERIC, "bool"]
ROUNDED = {"linspace", "arange", "mean", "std", "var", "prod", "cumulative_prod"}
CASES = {}


@pytest.fixture(autouse=True)
def _version():
    with strict.ArrayAPIStrictFlags(api_version="2024.12"):
        yield


def case(*names):
    """Register a function that draws the arguments of these."""
    return lambda arguments: CASES.update(dict.fromkeys(names, arguments))


class Draws:
    def __init__(self, data):
        self.draw = data.draw

    def int(self, low, high):
        return self.draw(st.integers(low, high))

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def flag(self):
        return self.draw(st.booleans())

    def dtype(self, names=ALL):
        return np.dtype(self.one_of(*names))

    def promotable(self, count, families=(INEXACT, SIGNED + UNSIGNED[:3], UNSIGNED, ["bool"])):
        family = self.one_of(*families)
        return [self.dtype(family) for _ in range(count)]

    def shape(self, least=0, most=4):
        return tuple(self.one_of(3, 2, 1, 5, 0) for _ in range(self.int(least, most)))

    def axis(self, ndim):
        return self.int(-ndim, ndim - 1)

    def axes(self, ndim):
        return self.draw(
            st.none() | npst.valid_tuple_axes(ndim) | (st.integers(-ndim, ndim - 1) if ndim else st.none())
        )

    def array(self, dtype=ALL, shape=None, *, special=True):
        """Without `special`, floats are small whole numbers, so that no order of adding them rounds."""
        dtype = self.dtype(dtype) if isinstance(dtype, list) else dtype
        shape = self.shape() if shape is None else shape
        random = np.random.default_rng(self.int(0, 999))
        if dtype.kind in "iu":
            pool = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2, 3, 100]
        else:
            pool = [0, 1, -1, 2, 0.5, *([np.nan, np.inf, -np.inf, -0.0] if special and self.flag() else [])]
        out = np.array(random.choice(np.array(pool, dtype), shape))
        if dtype.kind == "c":
            out.imag = random.integers(-1, 2, shape)
        return out

    def indices(self, length, shape):
        dtype = self.dtype(["int64", "int32", "int8"])
        return np.random.default_rng(self.int(0, 999)).integers(-length, length, shape).astype(dtype)


@case("zeros", "ones")
def _(d):
    return [d.shape()], {"dtype": d.dtype()}


@case("zeros_like", "ones_like")
def _(d):
    return [d.array()], {"dtype": d.dtype() if d.flag() else None}


@case("full")
def _(d):
    x = d.array(shape=())
    return [d.shape(), x.item()], {"dtype": x.dtype}


@case("full_like")
def _(d):
    x = d.array()
    return [x, d.array(x.dtype, ()).item()], {}


@case("arange")
def _(d):
    dtype = d.dtype(REAL)
    if dtype.kind == "f":
        return [d.int(-9, 9) / 2, d.int(-9, 9), d.one_of(1, -0.25, 0.5)], {"dtype": dtype}
    return [d.int(0, 99), d.int(0, 99), d.one_of(1, 7, *([-3] if dtype.kind == "i" else []))], {"dtype": dtype}


@case("linspace")
def _(d):
    dtype = d.dtype(INEXACT)
    ends = [d.array(dtype, (), special=False).item() for _ in range(2)]
    return [*ends, d.int(0, 9)], {"dtype": dtype, "endpoint": d.flag()}


@case("eye")
def _(d):
    return [d.int(0, 5), d.one_of(None, 0, 1, 4)], {"k": d.int(-6, 6), "dtype": d.dtype()}


@case("meshgrid")
def _(d):
    dtype = d.dtype(NUMERIC)
    return [d.array(dtype, d.shape(1, 1)) for _ in range(d.int(0, 4))], {"indexing": d.one_of("xy", "ij")}


@case("tril", "triu")
def _(d):
    return [d.array(shape=d.shape(1))], {"k": d.int(-6, 6)}


@case("asarray")
def _(d):
    x = d.array()
    return [x.tolist() if d.flag() else x], {"dtype": x.dtype, "copy": d.one_of(None, True, False)}


@case("astype")
def _(d):
    x = np.array(d.array(["int8"]) % 3).astype(d.dtype())
    return [x, d.dtype(INEXACT[2:] if x.dtype.kind == "c" else ALL)], {"copy": d.flag()}


@case("broadcast_arrays")
def _(d):
    shapes = d.draw(npst.mutually_broadcastable_shapes(num_shapes=d.int(1, 3), min_side=0))
    return [d.array(shape=shape) for shape in shapes.input_shapes], {}


@case("broadcast_to")
def _(d):
    shape = d.shape()
    return [d.array(shape=d.draw(npst.broadcastable_shapes(shape, min_side=0, max_side=5))), shape], {}


@case("concat")
def _(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    shapes = [(*shape[:axis], d.int(0, 4), *shape[axis:][1:]) for _ in range(d.int(1, 3))]
    arrays = [d.array(dtype, shape) for dtype, shape in zip(d.promotable(len(shapes)), shapes, strict=True)]
    return [arrays], {"axis": d.one_of(axis, None)}


@case("stack")
def _(d):
    shape = d.shape()
    return [[d.array(dtype, shape) for dtype in d.promotable(d.int(1, 3))]], {"axis": d.axis(len(shape) + 1)}


@case("expand_dims", "unstack", "squeeze")
def _(d):
    x = d.array(shape=d.shape(1))
    return [x], {"axis": d.axis(x.ndim + 2)}


@case("flip")
def _(d):
    x = d.array()
    return [x], {"axis": d.axes(x.ndim)}


@case("moveaxis")
def _(d):
    x = d.array()
    count = d.int(0, x.ndim)
    return [x, *(tuple(d.draw(st.permutations(range(low, low + x.ndim)))[:count]) for low in (0, -x.ndim))], {}


@case("permute_dims")
def _(d):
    x = d.array()
    return [x, tuple(d.draw(st.permutations(range(x.ndim))))], {}


@case("repeat")
def _(d):
    x = d.array(shape=d.shape(1))
    axis = d.one_of(None, d.axis(x.ndim))
    length = d.one_of(x.size if axis is None else x.shape[axis], 1)
    return [x, d.array(SIGNED, (length,)) % 4 if d.flag() else d.int(0, 3)], {"axis": axis}


@case("reshape")
def _(d):
    x = d.array()
    return [x, d.one_of((-1,), x.shape[::-1], (1, x.size), (2, -1))], {"copy": d.one_of(None, True)}


@case("roll")
def _(d):
    x = d.array()
    axis = d.axes(x.ndim) or None
    shift = tuple(d.int(-9, 9) for _ in axis) if isinstance(axis, tuple) and d.flag() else d.int(-9, 9)
    return [x, shift], {"axis": axis}


@case("tile")
def _(d):
    return [d.array(shape=d.shape(0, 3)), d.shape(0, 3)], {}


@case("take")
def _(d):
    x = d.array(shape=d.shape(1))
    axis = d.axis(x.ndim)
    length = x.shape[axis]
    return [x, d.indices(max(length, 1), (d.int(0, 6) if length else 0,))], {"axis": d.one_of(axis, axis, None)}


@case("take_along_axis")
def _(d):
    x = d.array(shape=d.shape(1))
    axis = d.axis(x.ndim)
    shape = (*x.shape[:axis], d.int(0, 4) if x.shape[axis] else 0, *x.shape[axis:][1:])
    return [x, d.indices(max(x.shape[axis], 1), shape)], {"axis": axis}


@case("argmax", "argmin")
def _(d):
    x = d.array(REAL)
    return [x], {"axis": d.axis(x.ndim) if x.ndim and d.flag() else None, "keepdims": d.flag()}


@case("all", "any", "count_nonzero")
def _(d):
    x = d.array()
    return [x], {"axis": d.axes(x.ndim), "keepdims": d.flag()}


@case("nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values")
def _(d):
    return [d.array()], {}


@case("searchsorted")
def _(d):
    x = d.array(REAL, (d.int(0, 9),))
    options = {"sorter": np.argsort(x)} if d.flag() else {}
    return [x if options else np.sort(x), d.array(x.dtype)], {"side": d.one_of("left", "right"), **options}


@case("where")
def _(d):
    shapes = d.draw(npst.mutually_broadcastable_shapes(num_shapes=3, min_side=0)).input_shapes
    operands = [d.array(dtype, shape) for dtype, shape in zip(d.promotable(2), shapes[1:], strict=True)]
    if d.flag():
        operands = [operands[0], d.array(operands[0].dtype, ()).item()][:: d.one_of(1, -1)]
    return [d.array(["bool"], shapes[0]), *operands], {}


@case("sort", "argsort")
def _(d):
    descending = d.flag()  # the standard leaves NaN's place open, and array_api_strict then puts it first
    x = d.array(REAL, d.shape(1), special=not descending)
    return [x], {"axis": d.axis(x.ndim), "descending": descending}


@case("max", "min")
def _(d):
    x = d.array(REAL)
    return [x], {"axis": d.axes(x.ndim), "keepdims": d.flag()}


@case("mean")
def _(d):
    x = d.array(INEXACT, special=False)
    return [x], {"axis": d.axes(x.ndim), "keepdims": d.flag()}


@case("std", "var")
def _(d):
    x = d.array(FLOATS)
    return [x], {"axis": d.axes(x.ndim), "keepdims": d.flag(), "correction": d.one_of(0, 1, 0.5)}


def summed(d, shape):
    source, target = d.promotable(2, (FLOATS, INEXACT[2:], SIGNED + UNSIGNED))
    return d.array(source, shape, special=False), target if d.flag() else None


@case("sum", "prod")
def _(d):
    x, dtype = summed(d, d.shape(0, 3))
    return [x], {"axis": d.axes(x.ndim), "dtype": dtype, "keepdims": d.flag()}


@case("cumulative_sum", "cumulative_prod")
def _(d):
    x, dtype = summed(d, d.shape(1))
    return [x], {"axis": d.one_of(d.axis(x.ndim), None), "dtype": dtype, "include_initial": d.flag()}


@case("diff")
def _(d):
    x = d.array(NUMERIC, d.shape(1))
    axis = d.axis(x.ndim)
    shape = (*x.shape[:axis], d.int(0, 2), *x.shape[axis:][1:])
    edges = {name: d.array(x.dtype, shape) for name in ("prepend", "append") if d.flag()}
    return [x], {"axis": axis, "n": d.int(1, 4), **edges}


def factors(d, *shapes):
    types = d.promotable(2, (INEXACT, SIGNED + UNSIGNED[:3], UNSIGNED))
    return [d.array(dtype, shape, special=False) for dtype, shape in zip(types, shapes, strict=True)]


@case("matmul")
def _(d):
    shapes = npst.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4, max_dims=2)
    return factors(d, *d.draw(shapes).input_shapes), {}


@case("matrix_transpose")
def _(d):
    return [d.array()], {}


@case("tensordot")
def _(d):
    left, shared, right = (d.shape(0, 2) for _ in range(3))
    if d.flag():
        return factors(d, left + shared, shared + right), {"axes": len(shared)}
    return factors(d, shared + left, right + shared), {"axes": (range(len(shared)), range(-len(shared), 0))}


@case("vecdot")
def _(d):
    shape = d.shape(1)
    other = shape[d.int(0, len(shape) - 1) :]
    return factors(d, shape, other), {"axis": d.int(-len(other), -1)}


def converted(value, namespace, is_reversed):
    if isinstance(value, np.dtype):
        return getattr(namespace, value.name)
    if isinstance(value, list):
        return [converted(item, namespace, is_reversed) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if namespace is strict:
        return strict.asarray(value)
    return xp.flip(tw.tensor(np.flip(value).T)).T if is_reversed else tw.tensor(value)


def assert_same(ours, theirs, name):
    if isinstance(theirs, list | tuple):
        assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None)
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other, name)
        return
    assert type(ours) is tw.Tensor and ours.device == xp.__array_namespace_info__().default_device()
    expected = np.from_dlpack(theirs)
    if name in ("std", "var"):  # where nothing is left to divide by, the standard says NaN and NumPy may not
        expected = np.where(np.isinf(expected), np.nan, expected)
    if name in ROUNDED and expected.dtype.kind in "fc":
        np.testing.assert_allclose(ours.numpy(), expected, rtol=1e-5, atol=1e-6, strict=True)
    else:
        np.testing.assert_array_equal(ours.numpy(), expected, strict=True)


def reference(name):
    """The standard leaves the order of unique values open, and only `unique_all` has a stable one in NumPy."""
    if name == "unique_values":
        return lambda x: strict.unique_all(x).values
    if name == "unique_inverse":
        return lambda x: strict.unique_inverse(x)._replace(inverse_indices=strict.unique_all(x).inverse_indices)
    return getattr(strict, name)


def compare(name, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        draws = Draws(data)
        args, options = CASES[name](draws)
        is_reversed = draws.flag()

        def call(function, namespace):
            named = {key: converted(value, namespace, is_reversed) for key, value in options.items()}
            return function(*converted(args, namespace, is_reversed), **named)

        try:
            expected = call(reference(name), strict)
        except (ValueError, IndexError) as error:
            with pytest.raises(tuple(kind for kind in (ValueError, IndexError) if isinstance(error, kind))):
                call(getattr(xp, name), xp)
        else:
            assert_same(call(getattr(xp, name), xp), expected, name)

    check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy", "ignore::RuntimeWarning:array_api_strict")
@pytest.mark.parametrize("name", CASES)
def test_a_function_agrees(real_device, name):
    examples = 12 if real_device == "cpu" else 3  # on a GPU, nearly each example compiles a kernel
    compare(name, examples // 3 + 1 if name.startswith("unique") else examples)  # and each of these, several


def test_the_names_and_signatures_are_the_standard_s():
    later = {"broadcast_shapes", "isin"}
    functions = {name for name in strict.__all__ if inspect.isfunction(getattr(strict, name)) and "strict" not in name}
    assert {name for name in xp.__all__ if inspect.isfunction(getattr(xp, name))} == functions - later
    for name in functions - later:
        ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (xp, strict))
        assert [p.kind for p in ours] == [p.kind for p in theirs], name
        for mine, other in zip(ours, theirs, strict=True):
            assert mine.name == other.name or mine.kind is mine.VAR_POSITIONAL, name
            if isinstance(other.default, int | float | str | None):
                assert mine.default == other.default, name


def test_types_promote_and_cast_as_the_standard_says():
    for a in ALL:
        for b in ALL:
            ours, theirs = ([getattr(module, name) for name in (a, b)] for module in (xp, strict))
            assert xp.can_cast(*ours) is strict.can_cast(*theirs)
            try:
                expected = strict.result_type(*theirs)
            except TypeError:
                continue
            assert getattr(strict, xp.result_type(*ours).name) == expected


@pytest.mark.parametrize("name", NUMERIC)
def test_the_limits_of_a_type(cpu, name):
    info = "finfo" if name in INEXACT else "iinfo"
    ours, theirs = getattr(xp, info)(xp.zeros(1, dtype=name)), getattr(strict, info)(getattr(strict, name))
    assert getattr(strict, ours.dtype.name) == theirs.dtype
    for key in vars(theirs).keys() - {"dtype"}:
        assert repr(getattr(ours, key)) == repr(getattr(theirs, key))


@pytest.mark.parametrize("kind", [None, "bool", "integral", "numeric", ("unsigned integer", "complex floating")])
def test_the_types_of_a_kind(kind):
    ours, theirs = (module.__array_namespace_info__().dtypes(kind=kind) for module in (xp, strict))
    assert ours == {name: getattr(xp, name) for name in theirs}

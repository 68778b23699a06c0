"""What array_api_strict cannot judge: copies, devices, default types, the array object and errors."""

import array
import math

import numpy as np
import pytest
from support import output_of

import tilewright as tw
from tilewright import array_api as xp


def test_a_tensor_leads_to_the_namespace_which_is_loaded_only_then():
    script = (
        "import sys, tilewright as tw; assert 'tilewright.array_api' not in sys.modules;"
        "print(tw.zeros(1, device='cpu').__array_namespace__() is tw.array_api)"
    )
    assert output_of("-c", script).strip() == "True"


def test_versions_and_inspection(real_device):
    x, info = xp.zeros(1), xp.__array_namespace_info__()
    assert x.__array_namespace__(api_version=xp.__array_api_version__) is xp
    assert info.default_device() == x.device and x.device in info.devices()
    assert xp.reshape(x, (1,) * info.capabilities()["max dimensions"]).size == 1
    kinds = {"real floating": 1.0, "complex floating": 1j, "integral": 1}
    for kind, value in kinds.items():
        assert xp.asarray([value]).dtype is xp.full(1, value).dtype is info.default_dtypes()[kind]
    assert xp.full(1, True).dtype is xp.bool
    assert xp.result_type(xp.float64, x, 1j) is xp.complex128 and xp.result_type(xp.int8, 1) is xp.int8


def test_asarray_shares_copies_or_refuses(real_device):
    x = xp.asarray([1.0, 2.0])
    assert xp.asarray(x) is xp.asarray(x, copy=False, device=x.device) is xp.astype(x, x.dtype, copy=False) is x
    for copy in xp.asarray(x, copy=True), xp.astype(x, x.dtype), xp.from_dlpack(x, copy=True):
        copy[0] = 7
    xp.from_dlpack(x)[1] = 5
    assert x.tolist() == [1, 5]
    assert xp.asarray([(x[0], x[1]), (3, 4)], dtype=xp.float32).tolist() == [[1, 5], [3, 4]]


@pytest.mark.parametrize("make", [lambda: array.array("h", [1, 2]), lambda: bytearray([1, 2]), lambda: np.arange(1, 3)])
def test_asarray_takes_buffers(real_device, make):
    buffer = make()
    copied, shared = xp.asarray(buffer, copy=True), xp.asarray(buffer, copy=False)
    converted = xp.asarray(buffer, dtype=xp.float32)
    buffer[0] = 9
    assert (copied.tolist(), shared.tolist(), converted.tolist()) == ([1, 2], [9, 2], [1, 2])
    assert copied.dtype is shared.dtype and copied.dtype == np.asarray(buffer).dtype
    assert (shared.device, copied.device) == ("cpu", xp.zeros(1).device)


def test_an_array_that_cannot_be_shared_is_copied(cpu):
    swapped = np.arange(3, dtype=">i4")
    assert xp.asarray(swapped).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="copy=False"):
        xp.asarray(swapped, copy=False)


def test_moving_between_devices(queued):
    x = xp.asarray([1, 2])
    moved = [xp.asarray(x, device="cpu"), xp.from_dlpack(x, device="cpu"), x.to_device("cpu")]
    moved += [xp.astype(x, xp.int64, device="cpu"), x.to_device("cpu", stream=tw.Stream())]
    assert [(y.device, y.tolist()) for y in moved] == [("cpu", [1, 2])] * 5
    assert xp.ones_like(moved[0]).device == xp.asarray(moved[0]).device == "cpu"
    with pytest.raises(ValueError, match="copy to move"):
        xp.from_dlpack(x, device="cpu", copy=False)


def test_results_that_must_be_copies_are(real_device):
    x = xp.asarray([1.0, 2.0])
    first = xp.asarray(0)
    copies = [xp.repeat(x, 1), xp.tile(x, (1,)), xp.roll(x, 0), xp.reshape(x, (2,), copy=True), xp.diff(x, n=0)]
    for copy in [*copies, *xp.meshgrid(x), xp.concat([x]), xp.take(x, first)]:
        copy[...] = 0
    assert x.tolist() == [1, 2]


def test_arange_spans_the_widest_types(real_device):
    for dtype, step in (xp.uint64, 2**63 + 5), (xp.int64, 2**63 + 5):
        low, high = xp.iinfo(dtype).min, xp.iinfo(dtype).max
        assert xp.arange(low, high, step, dtype=dtype).tolist() == list(range(low, high, step))
    assert xp.arange(0, 2**66, 2**65, dtype=xp.float64).tolist() == [0, 2.0**65]


def test_a_variance_with_nothing_to_divide_by_is_nan(real_device):
    assert math.isnan(xp.var(xp.asarray([1.0, 2.0]), correction=2))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x.__array_namespace__(api_version="2020.10"), ValueError, "version"),
        (lambda x: x[0].mT, ValueError, "two axes"),
        (lambda x: x.to_device("cpu", stream=0), TypeError, "tw.Stream"),
        (lambda x: xp.asarray(x, dtype=xp.int8, copy=False), ValueError, "convert float32 to int8"),
        (lambda x: xp.asarray([1], copy=False), ValueError, "'list'"),
        (lambda x: xp.from_dlpack([1]), AttributeError, "__dlpack__"),
        (lambda x: xp.reshape(x.T, (6,), copy=False), ValueError, "no view"),
        (lambda x: xp.expand_dims(x, axis=3), IndexError, "out of range"),
        (lambda x: xp.repeat(x, xp.asarray([2, -1]), axis=0), ValueError, "-1 times"),
        (lambda x: xp.repeat(x, xp.asarray([2, 1]), axis=1), ValueError, "do not fit"),
        (lambda x: xp.repeat(x, 1.5), TypeError, "integers"),
        (lambda x: xp.take(x, xp.asarray([True, False]), axis=0), TypeError, "integers"),
        (lambda x: xp.roll(x, (1, 2, 3), axis=(0, 1)), ValueError, "one entry for each"),
        (lambda x: xp.moveaxis(x, (0, -2), (0, 1)), ValueError, "twice"),
        (lambda x: xp.vecdot(x, x[:, :1]), ValueError, "lengths 3 and 1"),
        (lambda x: xp.meshgrid(x, indexing="ji"), ValueError, "indexing"),
        (lambda x: xp.linspace(0, 1j, 3, dtype=xp.float32), TypeError, "complex"),
        (lambda x: xp.isdtype(x.dtype, "float"), ValueError, "real floating"),
        (lambda x: xp.iinfo(x), ValueError, "integer type"),
        (lambda x: xp.result_type(1, 2.0), ValueError, "at least one"),
    ],
)
def test_mistakes_are_named(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(xp.zeros((2, 3)))


def test_asarray_keeps_integers_exact_beside_bools_and_takes_huge_ones_beside_floats(real_device):
    assert xp.asarray([2**63 + 1, True, 2], dtype=xp.uint64).tolist() == [2**63 + 1, 1, 2]
    assert xp.asarray([2**70, 1.5], dtype=xp.float64).tolist() == [2.0**70, 1.5]
    assert xp.asarray([2**70, 1.5]).dtype is xp.float32 and xp.asarray([2**70, 1j]).tolist() == [2.0**70, 1j]
    with pytest.raises(ValueError, match="300 does not fit"):
        xp.asarray([300, True], dtype=xp.uint8)


def test_linspace_spans_more_than_a_float_holds(real_device):
    end = 1.5 * 2.0**1023
    assert xp.linspace(-end, end, 5, dtype=xp.float64).tolist() == [-end, -end / 2, 0, end / 2, end]
    assert xp.linspace(end, -end, 1, dtype=xp.float64).tolist() == [end]


@pytest.mark.parametrize("dtype", [xp.complex64, xp.complex128], ids=str)
def test_complex_tensors_with_the_most_axes_are_copied(real_device, dtype):
    x = xp.reshape(xp.asarray([1j, 2, 3 + 4j], dtype=dtype), (3,) + (1,) * 31)
    y = xp.asarray(x, copy=True)
    y[...] = xp.flip(y)
    assert y.shape == x.shape and xp.reshape(y, (3,)).tolist() == [3 + 4j, 2, 1j]


def test_clip_takes_integer_bounds_of_any_type(real_device):
    x, signed = xp.asarray([0, 7, 2**64 - 1], dtype=xp.uint64), xp.asarray([-1, 9, 2], dtype=xp.int8)
    assert xp.clip(x, signed).tolist() == [0, 9, 2**64 - 1]
    assert xp.clip(signed, 0, x).tolist() == [0, 7, 2]

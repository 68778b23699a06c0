"""What makes element-wise and reducing kernels fast, and that it changes no result."""

import re

import numpy as np
import pytest
from support import check_tiles, integers, launch_saying, on_tiles

import tilewright as tw
from tilewright.dtypes.conversions import convert
from tilewright.launch.dump import printed_ir

FLOAT8 = [tw.float8_e4m3fn, tw.float8_e5m2]


@tw.kernel
def mapped(y: tw.Out, x: tw.In, function: tw.Const):
    y.store(function(x.load_like(y)))


def code_of(kernel, *args, target="sm_90a"):
    return kernel.compile(*args, target=target).cuda.partition("__global__")[2]


def mapping(function, source, result, **options):
    return code_of(mapped, tw.zeros(256, result).partition(256), tw.zeros(256, source), function, **options)


@pytest.mark.parametrize(("target", "in_pairs"), [("sm_80", False), ("sm_89", True)])
def test_float8_is_converted_in_pairs_where_the_target_can(nvrtc, target, in_pairs):
    code = mapping(lambda x: x.astype(tw.float32) * 3, *FLOAT8, target=target)
    assert ("widen_e4m3_pair(" in code, "pair_float8_e5m2(" in code) == (in_pairs, in_pairs)


@pytest.mark.parametrize("piece", [1, 64, 512])
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_conversions_have_the_reference_s_bits(gpu, dtype, piece):
    """At every value, tie and overflow, and beside each, for threads with one, two and many elements."""
    coarse = np.arange(2**16, dtype=np.uint32) << 16
    singles = np.concatenate([coarse, coarse + 1, coarse - 1]).view(np.float32)
    every = np.arange(512).astype(np.uint8).view(dtype.numpy)
    for x, target in ((singles, dtype), (every, tw.float32), (every, tw.float16)):
        y = tw.zeros(len(x), target)
        mapped(y.partition(piece), tw.tensor(x), lambda tile: tile)
        result, expected = y.numpy(), convert(x, target)
        is_nan = np.isnan(convert(expected, tw.float32))
        assert np.array_equal(np.isnan(convert(result, tw.float32)), is_nan)
        assert result[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize(
    ("function", "dtype", "calls"),
    [
        (lambda x: x * tw.sigmoid(x), tw.bfloat16, {"exp_beside_one", "div_by_one_or_more"}),
        (lambda x: tw.exp(x) / (1 + tw.exp(x)), tw.bfloat16, {"exp_roughly", "div_by_one_or_more"}),
        (lambda x: x / (tw.exp(x) - 1), tw.bfloat16, {"exp_roughly", "div_roughly"}),
        (lambda x: tw.where(x < 0, tw.exp(x), x), tw.bfloat16, {"exp_roughly"}),
        (lambda x: tw.where(tw.exp(x) < 2, x, 0), tw.bfloat16, {"expf"}),
        (tw.sigmoid, tw.float32, {"expf"}),
    ],
)
def test_which_approximations_are_used(nvrtc, function, dtype, calls):
    assert set(re.findall(r"\b(exp\w+|div\w+)\(", mapping(function, tw.float32, dtype))) == calls


def test_a_narrowed_sigmoid_keeps_its_subnormal_results(device):
    x = np.float32([-np.inf, -200, -88.5, -88, -87, -20, -0.0, 1, 20, 90, 200, np.inf, np.nan, 0.5, -3, 3])
    with np.errstate(over="ignore"):
        exact = 1 / (1 + np.exp(-x))
    result = on_tiles(lambda x: tw.sigmoid(x).astype(tw.bfloat16), x, like=convert(x, tw.bfloat16))
    np.testing.assert_allclose(convert(result, tw.float32), exact, rtol=2.0**-8, atol=2.0**-134)


@pytest.mark.parametrize("divisor", [3.0, -(2.0**126), 2.0**-130, 0.0, np.inf])
def test_a_narrowed_quotient_is_right_for_extreme_divisors(device, divisor):
    x, divisors = np.linspace(-3, 3, 256, dtype=np.float32), np.float32([divisor])
    x *= np.float32(divisor if 0 < abs(divisor) < np.inf else 1)
    with np.errstate(divide="ignore"):
        exact = x / divisors
    result = on_tiles(lambda x, d: (x / d).astype(tw.float16), x, divisors, like=exact.astype(np.float16))
    np.testing.assert_allclose(result, exact, rtol=2.0**-10)


@tw.kernel
def column_sums(y: tw.Out, a: tw.In):
    square = a.load((0, 0), (64, 64))
    y.store((square @ square).sum(axis=0))


def test_lanes_share_out_the_columns_that_they_sum(device):
    a, y = integers(64, 64, dtype=np.float16), tw.zeros(64)
    column_sums(y.partition(64), tw.tensor(a))
    np.testing.assert_array_equal(y.numpy(), (a.astype(np.float32) @ a.astype(np.float32)).sum(axis=0))
    emitted = printed_ir(column_sums, y.partition(64), tw.tensor(a), target="sm_90a")["emit"]
    assert re.findall(r"float32(\[\d+\])? = shuffle_xor", emitted) == ["[8]", "[4]", "[2]"]


@pytest.mark.parametrize(
    ("shape", "axis", "warps", "dtype"),
    [
        ((64, 16), 0, 1, np.int8),
        ((128, 8), 0, 4, np.float64),
        ((8, 128), 1, 1, np.float32),
        ((16, 256), 1, 2, np.int16),
    ],
)
def test_reductions_that_scatter_first(device, shape, axis, warps, dtype):
    x = integers(*shape, dtype=dtype, low=-100, high=100)
    check_tiles(lambda x: x.argmax(axis=axis), x, expected=x.argmax(axis=axis), warps=warps, same_type=False)
    x //= 2
    check_tiles(lambda x: x - x.max(axis, keepdims=True), x, expected=x - x.max(axis, keepdims=True), warps=warps)


@tw.kernel
def stencil(y: tw.Out, x: tw.In, w: tw.In, taps: tw.Const):
    total = tw.zeros(y.shape)
    for i in range(*taps):
        total += x.load((y.offset[0] - i, y.offset[1]), y.shape).astype(tw.float32) * w[:, i].load(y.offset[1], 64)
    y.store(total)


@pytest.mark.parametrize(("taps", "is_unrolled"), [((3,), True), ((9, 0, -4), True), ((10,), False)])
def test_a_stencil_reads_its_strided_weights_once(device, taps, is_unrolled):
    x, w, y = integers(37, 72, dtype=np.float16), integers(72, 10, dtype=np.float16), tw.zeros((37, 72), tw.float16)
    args = y.partition((32, 64)), tw.tensor(x), tw.tensor(w), taps
    stencil(*args)
    padded = np.pad(x, ((10, 0), (0, 0))).astype(np.float32)
    np.testing.assert_array_equal(y.numpy(), sum(padded[10 - i : 47 - i] * w[:, i] for i in range(*taps)))
    if device == "sm_90a":
        assert (" = for " not in printed_ir(stencil, *args, target=device)["fusion"]) == is_unrolled
        assert re.search(r"load of `w`, 64 float16: (layout [12] registers|fetched ahead)", stencil.explain(*args))


@tw.kernel
def two_copies(y: tw.Out, z: tw.Out, x: tw.In, at: tw.In, second: tw.Const):
    y.store(x[0].load(0, y.shape))
    z.store(second(x, y, at))


def second_row(x, y, at):
    return x[1].load(0, y.shape)


@pytest.mark.parametrize(
    ("second", "size", "is_early"),
    [
        (second_row, 256, True),
        (second_row, 8192, False),  # too many registers
        (lambda x, y, at: x[at[0]].load(0, y.shape), 256, False),  # it needs the check's result
        (lambda x, y, at: y.load(), 256, False),
    ],
)
def test_which_loads_start_before_an_earlier_store(cpu, second, size, is_early):
    outputs = (tw.zeros(size).partition(size) for _ in range(2))
    args = *outputs, tw.zeros((2, size)), tw.zeros(1, tw.int32), second
    order = re.findall(r"\b(load|store) %", printed_ir(two_copies, *args, target="sm_90a")["layout"])
    assert order == (["load", "load", "store", "store"] if is_early else ["load", "store"] * 2)


@pytest.mark.parametrize(
    ("width", "turned", "pieces"), [(64, False, 16), (27, False, 32), (128, False, 16), (64, True, 4)]
)
def test_short_rows_share_a_warp_unless_they_need_shared_memory(device, width, turned, pieces):
    @tw.kernel
    def lowered(y: tw.Out, x: tw.In):
        row = x.load_like(y)
        y.store(row.cumsum(axis=1) - row.max() + (row[:, ::-1] if turned else 0))

    x, y = integers(37, width), tw.zeros((37, width), tw.int32)
    launch_saying(lowered, y.partition((1, width)), tw.tensor(x), says=[f"128 threads and {pieces} pieces"])
    np.testing.assert_array_equal(y.numpy(), x.cumsum(axis=1) - x.max(axis=1, keepdims=True) + turned * x[:, ::-1])

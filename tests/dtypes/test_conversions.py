import ml_dtypes
import numpy as np
import pytest
from support import check_tiles, on_tiles

import tilewright as tw
from tilewright.dtypes import SCALARS, as_dtype, convert, promote

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("source", "values", "target", "expected"),
    [
        (np.float32, [1 + 2**-8, 1 + 3 * 2**-8], tw.bfloat16, [1.0, 1.015625]),
        (np.float16, [INF, -INF, 1.125], tw.float8_e5m2, [INF, -INF, 1.0]),
        (np.float32, [61439, 61440, 2**-17, 2**-16], tw.float8_e5m2, [57344, INF, 0, 2**-16]),
        (np.float32, [np.nextafter(np.float32(1.0625), 2), 500, -INF, NAN], tw.float8_e4m3fn, [1.125, 448, -448, NAN]),
        (np.float64, [1 + 2**-8 + 2**-40, 1e300], tw.bfloat16, [1 + 2**-7, INF]),
        (np.float64, [1 + 2**-11 + 2**-40, 1e-300], tw.float16, [1 + 2**-10, 0]),
        (np.int64, [2**60 + 2**52 + 1, -(2**60) - 2**52 - 1], tw.bfloat16, [2**60 + 2**53, -(2**60) - 2**53]),
        (np.int32, [2**24 + 2**16 + 1], tw.bfloat16, [2**24 + 2**17]),
        (np.float32, [NAN, INF, -INF, -2.9, 2.9, 3e9], tw.int32, [0, 2**31 - 1, -(2**31), -2, 2, 2**31 - 1]),
        (np.float64, [NAN, 1e30, -1e30], tw.int64, [0, 2**63 - 1, -(2**63)]),
        (np.float32, [NAN, 1e30, -1], tw.uint64, [0, 2**64 - 1, 0]),
        (np.float32, [300, -300, NAN], tw.uint8, [255, 0, 0]),
        (np.int32, [300, -1], tw.uint8, [44, 255]),
        (np.float32, [0, -0.0, NAN, 1e-45], tw.bool, [False, False, True, True]),
    ],
)
def test_astype(device, source, values, target, expected):
    check_tiles(lambda x: x.astype(target), np.array(values, source), expected=np.array(expected, target.numpy))


def awkward_values(dtype):
    """Every value of a one-byte type, or else random bits and the edges of every type."""
    if dtype.size == 1:
        return np.arange(256, dtype=np.uint8).view(dtype.numpy) if dtype is not tw.bool else np.array([True, False])
    edges = np.array(
        [sign * (2.0**p + d) for p in (0, 7, 8, 15, 16, 31, 32, 63, 64) for d in (-1, 0) for sign in (1, -1)]
    )
    rng = np.random.default_rng(0)
    small = np.append(rng.normal(size=216) * 10.0 ** rng.integers(-6, 6, 216), [INF, -INF, NAN, -0.0])
    return np.concatenate(
        [convert(np.append(edges, small), dtype), np.frombuffer(rng.bytes(256 * dtype.size), dtype.numpy)]
    )


@pytest.mark.parametrize("source", SCALARS, ids=str)
def test_every_conversion_gives_the_same_bits_on_every_device(device, source):
    values = awkward_values(source)
    tensor = tw.tensor(values)
    for target in SCALARS if device == "cuda" else SCALARS[SCALARS.index(source) % 4 :: 4]:
        result, expected = tensor.astype(target).numpy(), convert(values, target)
        ordinary = expected == expected
        assert (ordinary == (result == result)).all(), target
        assert result[ordinary].tobytes() == expected[ordinary].tobytes(), target


@pytest.mark.parametrize("target", [tw.float16, tw.bfloat16, tw.float8_e4m3fn, tw.float8_e5m2], ids=str)
def test_narrowing_picks_the_nearest_value_in_exact_arithmetic(target):
    with np.errstate(invalid="ignore"):
        grid = np.arange(2**target.bits // 2).astype(f"u{target.size}").view(target.numpy).astype(np.float64)
    grid = grid[np.isfinite(grid)][:4000]
    middles = (grid[:-1] + grid[1:]) / 2
    for values, expected in ((np.nextafter(middles, 0), grid[:-1]), (np.nextafter(middles, INF), grid[1:])):
        np.testing.assert_array_equal(convert(values, target).astype(np.float64), expected)
    assert not (convert(middles, target).view(f"u{target.size}") & 1).any(), "ties go to even"


def test_tfloat32_keeps_ten_fraction_bits(device):
    values = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-10, INF, NAN])
    result = on_tiles(lambda x: x.astype(tw.tfloat32).astype(tw.float32), values, like=values)
    np.testing.assert_array_equal(result, np.float32([1, 1 + 2**-9, 1 + 2**-10, INF, NAN]))


def test_tfloat32_rounds_subnormals_overflows_and_keeps_every_nan(device):
    bits = {0x1000: 0, 0x3000: 0x4000, 0x807FFFFF: 0x80800000, 0x7F7FFFFF: 0x7F800000, 0x7F800001: 0x7FC00000}
    values, expected = (np.uint32([*each, 0xFFFFFFFF]).view(np.float32) for each in (bits, bits.values()))
    result = on_tiles(lambda x: x.astype(tw.tfloat32).astype(tw.float32), values, like=values)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("a", "b", "common"),
    [
        (tw.int8, tw.uint8, tw.int16),
        (tw.uint32, tw.int32, tw.int64),
        (tw.int64, tw.float16, tw.float16),
        (tw.bfloat16, tw.float16, tw.float32),
        (tw.float8_e5m2, tw.bfloat16, tw.bfloat16),
        (tw.bool, tw.uint8, tw.uint8),
        (tw.float64, tw.float32, tw.float64),
    ],
)
def test_promotion(a, b, common):
    assert promote(a, b) is promote(b, a) is common


def test_uint64_does_not_mix_with_signed_types():
    with pytest.raises(TypeError, match="astype"):
        promote(tw.uint64, tw.int8)


def test_other_libraries_types_are_accepted():
    assert [as_dtype(x) for x in (np.float32, np.dtype("u2"), ml_dtypes.bfloat16, "int8", bool)] == [
        tw.float32, tw.uint16, tw.bfloat16, tw.int8, tw.bool,
    ]  # fmt: skip
    with pytest.raises(TypeError, match="choose from"):
        as_dtype(np.str_)

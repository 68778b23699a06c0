"""Conversions of small integers by magic numbers: every value in range gives the bits of an ordinary conversion."""

import fused
import numpy as np
import pytest
from support import HAS_NVRTC

import tilewright as tw
from tilewright.dtypes.conversions import convert

FLOATS = [tw.float16, tw.bfloat16, tw.float32]
PIECE = 512

# Each gives the same on a tile as on a NumPy array. Some have ranges that are just too wide, or that wrap.
FORMULAS = {
    "itself": lambda x: x,
    "nibble": lambda x: ((x >> 4) & 15) - 8,
    "top bits": lambda x: x.astype(np.int32) >> 28,
    "holes": lambda x: (x & 0x55) + 30,
    "remainder": lambda x: x % 100 - 50,
    "high nibble": lambda x: x >> 4,
    "seven bits": lambda x: x & 127,
    "widened": lambda x: x.astype(np.int32) - 128,
    "eight bits": lambda x: (x.astype(np.int32) & 255) - 3,
    "rounded": lambda x: (x.astype(np.int32) & 127) + 1152,
    "odd offset": lambda x: (x.astype(np.int32) & 15) - 5001,
    "ten bits": lambda x: (x.astype(np.int32) & 1023) - 512,
    "eleven bits": lambda x: x.astype(np.int32) & 2047,
    "23 bits": lambda x: x.astype(np.int32) >> 9,
    "24 bits": lambda x: x.astype(np.int32) & 0xFFFFFF,
    "25 bits": lambda x: x.astype(np.int32) & 0x1FFFFFF,
    "wraps": lambda x: ((x & 15).astype(np.int8) + 120).astype(np.int32) - 1,
}


@tw.kernel
def apply(y: tw.Out, x: tw.In, formulas: tw.Const):
    tile = x.tiles(y.shape[1])[y.index[1]]
    for row, formula in enumerate(formulas):
        y[row].store(formula(tile).astype(y.dtype))


@tw.kernel
def scale(y: tw.Out, x: tw.In, factors: tw.In):
    tile, factor = x.tiles(PIECE)[y.index[1]], factors.tiles(PIECE)[y.index[1]]
    y[0].store(tile * factor)
    y[1].store(((tile & 15).astype(y.dtype) - 8) * factor)
    y[2].store(factor - ((tile.astype(tw.int32) >> 4) - 1).astype(y.dtype))
    y[3].store(tile.astype(y.dtype) + factor)


def samples(dtype):
    """Every value of the 11 lowest bits, beside neighbours that differ, with random bits above, and the extremes."""
    random = np.random.default_rng(0)
    values = random.integers(0, 2**53, 2048, np.uint64) << np.uint64(11) | random.permutation(2048).astype(np.uint64)
    return np.concatenate([values.astype(dtype.numpy), np.array([*dtype.limits, 0, 1] * 128, dtype.numpy)])


def assert_same_bits(result, expected, what):
    is_nan = expected != expected
    assert (is_nan == (result != result)).all(), what
    bits = f"u{result.itemsize}"
    np.testing.assert_array_equal(result[~is_nan].view(bits), expected[~is_nan].view(bits), what)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("source", [tw.int8, tw.uint8, tw.int16, tw.int32, tw.uint64], ids=str)
def test_every_value_converts_exactly(device, source, dtype):
    x = samples(source)
    y = tw.zeros((len(FORMULAS), len(x)), dtype)
    apply(y.partition((32, PIECE)), tw.tensor(x), tuple(FORMULAS.values()))
    for (name, formula), row in zip(FORMULAS.items(), y.numpy(), strict=True):
        assert_same_bits(row, convert(formula(x), dtype), name)


@pytest.mark.parametrize("piece", [1, 32, 64, 128])
def test_a_thread_may_hold_any_number_of_them(device, piece):
    x, formulas = np.arange(-128, 128, dtype=np.int8), (FORMULAS["itself"], FORMULAS["nibble"], FORMULAS["widened"])
    x = x[::32] if piece == 1 else x
    y = tw.zeros((len(formulas), len(x)), tw.bfloat16)
    apply(y.partition((4, piece)), tw.tensor(x), formulas)
    np.testing.assert_array_equal(y.numpy().astype(np.int32), [formula(x) for formula in formulas])


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_arithmetic_on_the_pairs_rounds_as_float32_does(device, dtype):
    """The factors are all the floats of the type on a GPU, with subnormals, infinities and NaNs."""
    bits = np.arange(0, 2**16, 1 if device == "cuda" else 32).astype(np.uint16)
    factors = np.tile(bits.view(dtype.numpy), 16 if device == "cuda" else 1)
    x = np.random.default_rng(0).integers(-128, 128, len(factors), np.int8)
    y = tw.zeros((4, len(x)), dtype)
    args = y.partition((4, PIECE)), tw.tensor(x), tw.tensor(factors)
    scale(*args)
    wide = factors.astype(np.float32)
    with np.errstate(all="ignore"):
        expected = [x * wide, ((x & 15) - 8) * wide, wide - ((x >> 4) - 1), x + wide]
    for i, (row, exact) in enumerate(zip(y.numpy(), expected, strict=True)):
        assert_same_bits(row, convert(exact, dtype), f"row {i}")


# Each takes words and the numbers of their eight fields, as tiles or as NumPy arrays.
UNPACKINGS = {
    "nibbles": lambda w, i: ((w >> 4 * i) & 15) - 8,
    "signed nibbles": lambda w, i: w << 28 - 4 * i >> 28,
    "two bits": lambda w, i: (w >> 2 * i + 16) & 3,
    "three bits": lambda w, i: (w >> 3 * i) & 7,
    "downward": lambda w, i: (w >> 28 - 4 * i) & 15,
    "interleaved": lambda w, i: (w >> i % 2 * 16 + i // 2 * 4) & 15,
    "a byte apart": lambda w, i: (w >> i % 4 * 8 + i // 4 * 4) & 15,
    "bytes": lambda w, i: (w >> i % 4 * 8) & 255,
    "beyond the word": lambda w, i: (w >> 4 * i + 2) & 15,
    "of bytes": lambda w, i: (w.astype(np.uint8) >> (i % 2 * 4).astype(np.uint8)) & 15,
}


@tw.kernel
def unpacked_product(y: tw.Out, identity: tw.In, words: tw.In, unpack: tw.Const, across: tw.Const):
    """As an operand, the fields of one word are spread over four lanes. `across` lays them along N, and not K."""
    total, fields = tw.zeros((64, 64)), tw.arange(8, dtype=tw.int32)
    for k in range(words.shape[0] // 8):
        tile = words.tiles((8, 64))[k, 0]
        if across:
            weights = unpack(tile.reshape(64, 8)[:, :, None], fields[None, None, :])
        else:
            weights = unpack(tile[:, None, :], fields[None, :, None])
        total += identity.tiles((64, 64))[0, k] @ weights.reshape(64, 64).astype(identity.dtype)
    y.store(total)


@pytest.mark.parametrize(("name", "across"), [*((name, False) for name in UNPACKINGS), ("nibbles", True)])
def test_packed_fields_convert_exactly(device, name, across):
    words, y = np.random.default_rng(0).integers(-(2**31), 2**31, (8, 64), np.int32), tw.zeros((64, 64))
    args = y.partition((64, 64)), tw.tensor(np.eye(64), tw.bfloat16), tw.tensor(words), UNPACKINGS[name], across
    unpacked_product(*args)
    fields = np.arange(8, dtype=np.int32)
    operands = (words.reshape(64, 8, 1), fields) if across else (words[:, None, :], fields[:, None])
    np.testing.assert_array_equal(y.numpy(), UNPACKINGS[name](*operands).reshape(64, 64))
    if device == "sm_90a" and HAS_NVRTC:
        is_together = name not in ("three bits", "downward", "interleaved", "beyond the word")
        assert ("__byte_perm" in body_of(unpacked_product.compile(*args, target=device))) == is_together


@tw.kernel
def scaled_down(y: tw.Out, identity: tw.In, words: tw.In, zeros: tw.In, BITS: tw.Const, FACTOR: tw.Const):
    fields = words.load((0, 0), (BITS, 256))[:, None] >> tw.arange(32 // BITS, dtype=tw.int32)[:, None] * BITS
    weights = ((fields & 2**BITS - 1).reshape(32, 256) - (zeros.load((0, 0), (1, 256)) & 2**BITS - 1)) * FACTOR
    y.store(identity.load((0, 0), (32, 32)) @ weights.astype(identity.dtype))


@pytest.mark.parametrize(
    ("dtype", "bits", "factor"),
    [(tw.bfloat16, 4, 2**-9), (tw.float16, 4, 2**-9), (tw.bfloat16, 8, 2**-6), (tw.float16, 4, 2**-8)],
    ids=str,
)
def test_fields_that_are_scaled_down_are_read_as_subnormals(device, dtype, bits, factor):
    words, zeros = np.random.default_rng(0).integers(-(2**31), 2**31, (bits, 256), np.int32), np.arange(256)[None]
    y, operands = tw.zeros((32, 256)), (tw.tensor(np.eye(32), dtype), tw.tensor(words), tw.tensor(zeros, tw.int32))
    scaled_down(y.partition((32, 256)), *operands, bits, factor)
    codes = (words[:, None] >> np.arange(0, 32, bits)[:, None]).reshape(32, 256)
    np.testing.assert_array_equal(y.numpy(), (codes % 2**bits - zeros % 2**bits) * factor)
    if device == "sm_90a" and HAS_NVRTC:
        body = body_of(scaled_down.compile(y.partition((32, 256)), *operands, bits, factor, target=device))
        assert ("and_xor(" in body) == (factor == 2**-8), "float16 has no power of two large enough for that one"


def body_of(compiled):
    return compiled.cuda[compiled.cuda.index("__global__") :]


@pytest.mark.parametrize(
    ("source", "name", "dtype"),
    [
        *((source, name, dtype) for source, name in [(tw.int8, "itself"), (tw.int32, "nibble")] for dtype in FLOATS),
        *((tw.int32, "top bits", dtype) for dtype in (tw.float16, tw.bfloat16)),
    ],
    ids=str,
)
def test_no_conversion_instruction_is_left(nvrtc, source, name, dtype):
    args = tw.zeros((1, PIECE), dtype).partition((1, PIECE)), tw.zeros(PIECE, source), (FORMULAS[name],)
    body = body_of(apply.compile(*args, target="sm_80"))
    assert "and_xor(" in body and [word for word in ("(float)", "from_small", "to_odd", "pair_") if word in body] == []


def test_scaled_weights_stay_in_pairs(nvrtc):
    x, w, scales = tw.zeros((256, 256), tw.bfloat16), tw.zeros((256, 256), tw.int8), tw.zeros(256, tw.bfloat16)
    body = body_of(fused.dequantised_matmul.compile(tw.zeros((256, 256)).partition((256, 128)), x, w.T, scales))
    assert "fma_bfloat16x2(" in body and "from_small" not in body and "pair_" not in body


@tw.kernel
def less_zero_points(y: tw.Out, words: tw.In, zeros: tw.In, field: tw.Const):
    y.store((field(words.load_like(y)) - field(zeros.load((0, 0), (8, 1)))).astype(y.dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_zero_point_shares_the_magic_number_s_subtraction(device, dtype):
    words, zeros = np.arange(256, dtype=np.int32)[None], np.array([0, 1, 7, 15, 127, 128, 200, 255], np.int32)[:, None]
    for field in (lambda x: x & 15, lambda x: x & 255, lambda x: (x & 127) + 100, lambda x: x << 24 >> 24):
        y = tw.zeros((8, 256), dtype)
        args = y.partition((8, 256)), tw.tensor(words.repeat(8, axis=0)), tw.tensor(zeros), field
        less_zero_points(*args)
        assert_same_bits(y.numpy(), convert(field(words) - field(zeros), dtype), "the differences")
        if device == "sm_90a" and HAS_NVRTC and field(np.int32(255)) == 15:
            body = body_of(less_zero_points.compile(*args, target=device))
            assert body.count("x2(") == body.count("and_xor(") > 0

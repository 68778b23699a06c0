"""In a product of few rows, packed weights are unpacked by the thread that reads their word."""

import numpy as np
import pytest
from support import integers, launch_saying

import tilewright as tw

K, N = 256, 64


def fields(words, bits):
    """From (rows, N) of words to (rows * 32 / bits, N), for a tile or a NumPy array."""
    shifts = (np if isinstance(words, np.ndarray) else tw).arange(32 // bits, dtype=np.int32) * bits
    return ((words[:, None] >> shifts[:, None]) & 2**bits - 1).reshape(-1, words.shape[1])


@tw.kernel
def thin(y: tw.Out, x: tw.In, words: tw.In, scales: tw.In, BITS: tw.Const, BK: tw.Const, form: tw.Const):
    (BM, BN), j, total = y.shape, y.index[1], tw.zeros(y.shape)
    for k in range(x.shape[1] // BK):
        weights = fields(words.tiles((BK * BITS // 32, BN))[k, j], BITS).astype(x.dtype)
        total += form(x.tiles((BM, BK))[0, k], weights) * scales.tiles((1, BN))[k, j]
    y.store(total)


def in_halves(x, w):
    return (x.reshape(x.shape[0], 2, -1).permute(1, 0, 2) @ w.reshape(2, -1, w.shape[1])).sum(axis=0)


def sharing_x(x, w):
    converted = (-x).T
    return ((w + w).T @ converted - w.T @ converted).T * -1


FORMS = {
    "plain": ((16, 64), 4, 64, lambda x, w: x @ w),
    "bytes": ((8, 16), 8, 64, lambda x, w: x @ w),
    "two bits, transposed": ((32, 32), 2, 128, lambda x, w: (w.T @ x.T).T),
    "batched": ((8, 64), 4, 256, in_halves),
    "both converted": ((8, 32), 4, 32, sharing_x),
}


@pytest.mark.parametrize("name", FORMS)
def test_few_rows_take_k_in_the_order_of_the_words(device, name):
    piece, bits, depth, form = FORMS[name]
    x, scales = integers(piece[0] - 1, K, low=-3, high=4), integers(K // depth, N, low=-3, high=4)
    words, y = np.random.default_rng(0).integers(2**31, size=(K * bits // 32, N), dtype=np.int32), tw.zeros((len(x), N))
    args = y.partition(piece), tw.tensor(x, tw.float16), tw.tensor(words), tw.tensor(scales, tw.float32)
    launch_saying(thin, *args, bits, depth, form, says=["through mma.sync (with K in the order of the packed"])
    np.testing.assert_array_equal(y.numpy(), x @ (fields(words, bits) * scales.repeat(depth, axis=0)))


@pytest.mark.parametrize(("offset", "means"), [(0, "by TMA, in"), (1, "by TMA and cp.async, in")])
def test_tma_takes_small_tiles_if_threads_then_copy_nothing(nvrtc, offset, means):
    y, x, words = tw.zeros((16, N)), tw.zeros((16, K), tw.float16), tw.zeros((K // 8, N), tw.int32)
    args = y.partition((16, N)), x, words, tw.zeros((4, N + 4))[:, offset : offset + N], *FORMS["plain"][1:]
    assert means in thin.explain(*args, target="sm_90a")


def test_with_no_loop_the_words_are_loaded_straight_into_fragments(device):
    @tw.kernel
    def once(y: tw.Out, x: tw.In, words: tw.In):
        y.store(x.load((0, 0), (8, K)) @ fields(words.load((0, 0), (K // 8, N)), 4).astype(x.dtype))

    x, y = integers(8, K, low=-3, high=4), tw.zeros((8, N))
    words = np.random.default_rng(0).integers(2**31, size=(K // 8, N), dtype=np.int32)
    args = y.partition((8, N)), tw.tensor(x, tw.bfloat16), tw.tensor(words)
    text = once.using(warps=2).explain(*args, target="sm_90a")
    assert (
        "fetched ahead" not in text and "int32 tile changes its layout" not in text and f"{K}x{N} bfloat16" not in text
    )
    once.using(warps=2)(*args)
    np.testing.assert_array_equal(y.numpy(), x @ fields(words, 4))


@pytest.mark.parametrize("rows", [1, 64])
def test_tma_never_takes_rows_at_a_run_time_offset(device, rows):
    @tw.kernel
    def shifted(y: tw.Out, x: tw.In, w: tw.In, scales: tw.In, shift: int):
        total = tw.zeros(y.shape)
        for k in range(0, x.shape[1], 64):
            total += (x.load((0, k), (64, 64)) * scales.load((0, k + shift), (rows, 64))) @ w.load((k, 0), (64, 64))
        y.store(total)

    x, w, scales = (integers(*shape, low=-3, high=4) for shape in ((64, 128), (128, 64), (64, 136)))
    y = tw.zeros((64, 64))
    args = y.partition((64, 64)), *(tw.tensor(each, tw.bfloat16) for each in (x, w, scales)), 3
    launch_saying(shifted, *args, says=["by TMA and registers"])
    np.testing.assert_array_equal(y.numpy(), x * scales[:rows, 3:131] @ w)

"""Stores of a loop's tiles by TMA: each is right, and `explain` says when threads make them instead."""

import numpy as np
import pytest
from support import integers

import tilewright as tw

BY_THREADS = "`c` is stored by threads, and not by TMA: "


@tw.kernel
def store_products(c: tw.Out, a: tw.In, b: tw.In, stop: int, store: tw.Const):
    for k in range(stop):
        store(c, k, a.tiles((64, 16))[c.index[1], 0] @ b.tiles((16, 32))[0, k])


def run(c, piece, store, refusal=None):
    """Gives the three tiles that each of two blocks passed to `store`, as one matrix."""
    a, b = integers(128, 16), integers(16, 96, seed=1)
    args = c.partition(piece), tw.tensor(a, tw.float16), tw.tensor(b, tw.float16), 3, store
    text = store_products.explain(*args, target="sm_90a")
    assert BY_THREADS + refusal in text if refusal else BY_THREADS not in text, text
    store_products(*args)
    return a @ b


def to_tile(number):
    def store(c, k, tile):
        c.tiles((1, 64, 32))[0, 0, number(k)] = tile

    return store


def test_tiles_along_an_uncut_axis_stop_at_its_end(device):
    padded, expected = tw.full((1, 130, 100), 7.0), np.full((1, 130, 100), 7.0)
    products = run(padded[:, :100, :76], (1, 64, None), to_tile(lambda k: 2 - k))
    expected[0, :100, :76] = np.hstack(np.hsplit(products, 3)[::-1])[:100, :76]
    np.testing.assert_array_equal(padded.numpy(), expected)


@pytest.mark.parametrize("first", [-1, 0])
def test_a_slice_outside_its_piece_is_not_stored(device, first):
    c = tw.zeros((4, 128, 32))
    products = run(c, (2, 64, 32), lambda c, k, tile: c.store(tile * (1 + c.index[0]), offset=(k + first, 0, 0)))
    kept = np.stack(np.hsplit(products, 3))[-first:][:2]
    np.testing.assert_array_equal(c.numpy(), np.concatenate([kept, 2 * kept]))


def to_slice(c, k, tile):
    c[0, :, 32 * k : 32 * (k + 1)].tiles((64, 32))[0, 0] = tile


def to_indexed(c, k, tile):
    c[0].tiles((64, 32))[0, k] = tile


@pytest.mark.parametrize(
    ("store", "first"),
    [(to_slice, 0), (to_indexed, 0), (lambda c, k, tile: c[0].T.store(tile.T, offset=(32 * k - 32, 0)), 32)],
)
def test_other_spellings_take_tma_too(device, store, first):
    padded, expected = tw.full((1, 130, 104), 7.0), np.full((1, 130, 104), 7.0)
    expected[0, :100, : 96 - first] = run(padded[:, :100, :96], (1, 64, None), store)[:100, first:]
    np.testing.assert_array_equal(padded.numpy(), expected)


def test_an_indexed_piece_takes_tma_and_is_checked(device):
    def store(c, k, tile):
        c[k].store(tile)

    c = tw.zeros((3, 128, 32))
    products = run(c, (None, 64, 32), store)
    np.testing.assert_array_equal(c.numpy(), np.hsplit(products, 3))
    with pytest.raises(tw.BoundsError, match="index 2 is out of range"):
        run(tw.zeros((4, 128, 32)), (2, 64, 32), store)
        tw.synchronize()


@pytest.mark.parametrize(
    ("store", "refusal", "columns"),
    [
        (to_tile(lambda k: k // 2), "a loop may write an element more than once", np.r_[32:96]),
        (to_tile(lambda k: (k + 1) - k), "a loop may write an element more than once", np.r_[[96] * 32, 64:96]),
        (lambda c, k, tile: c.store(tile, offset=(0, 0, 32 * k - 8)), "TMA clips to a whole tensor", np.r_[8:72]),
        (lambda c, k, tile: c[0, :, :40].store(tile, offset=(0, 32 * k)), "TMA clips", np.r_[:40, [96] * 24]),
    ],
)
def test_threads_store_where_tma_may_not(device, store, refusal, columns):
    c = tw.zeros((1, 128, 64))
    products = run(c, (1, 64, None), store, refusal)
    np.testing.assert_array_equal(c.numpy()[0], np.pad(products, ((0, 0), (0, 1)))[:, columns])

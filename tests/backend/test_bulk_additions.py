"""Atomic tile additions by TMA: each is right, and `explain` says when threads make them instead."""

import numpy as np
import pytest
from support import integers

import tilewright as tw
from tilewright.backends.cuda.schedule import stores
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice

BY_THREADS = "`c` is stored by threads, and not by TMA: "


@tw.kernel
def add_products(c: tw.Atomic, flag: tw.Atomic, a: tw.In, b: tw.In, add: tw.Const):
    for k in range(2):
        add(c, flag, k, (a.tiles((64, 16))[0, k] @ b.tiles((16, 64))[k, 0]).astype(c.dtype))


def run(c, add, refusal=None, grid=1):
    """Gives the two products that each block passed to `add`."""
    a, b = integers(64, 32, low=0, high=2), integers(32, 64, low=0, high=3)
    args = c, tw.zeros(1, tw.int32), tw.tensor(a, tw.float16), tw.tensor(b, tw.float16), add
    text = add_products.using(grid=grid).explain(*args, target="sm_90a")
    assert BY_THREADS + refusal in text if refusal else BY_THREADS not in text, text
    add_products.using(grid=grid)(*args)
    return a[:, :16] @ b[:16], a[:, 16:] @ b[16:]


def to_corner(c, flag, k, tile):
    c.tiles((64, 64)).add((0, 0), tile)


def to_batch(c, flag, k, tile):
    c[1].tiles((64, 64)).add((0, k), tile)


@pytest.mark.parametrize("dtype", [tw.float32, tw.float16, tw.bfloat16, tw.int32, tw.uint64])
def test_blocks_add_to_a_batch_that_their_tiles_overhang(device, dtype):
    padded = tw.ones((3, 64, 128), dtype)
    first, second = run(padded[:, :50, :72], to_batch, grid=2)
    expected = np.ones((3, 64, 128))
    expected[1, :50, :72] += 2 * np.hstack([first, second])[:50, :72]
    np.testing.assert_array_equal(padded.numpy().astype(np.float64), expected)


def test_a_transposed_tensor_is_added_to(device):
    c = tw.zeros((64, 64), tw.bfloat16).T
    np.testing.assert_array_equal(sum(run(c, to_corner)), c.numpy().astype(np.float64))


def test_a_kernel_adds_through_a_permuted_view(device):
    c = tw.zeros((64, 3, 64))
    products = run(c, lambda c, flag, k, tile: c.permute(2, 1, 0)[:, 1].tiles((64, 64)).add((0, 0), tile))
    np.testing.assert_array_equal(c.numpy(), np.stack([np.zeros((64, 64)), sum(products).T, np.zeros((64, 64))], 1))


def test_a_scalar_mask_skips_the_addition(device):
    c = tw.zeros((64, 64))
    _, second = run(c, lambda c, flag, k, tile: c.tiles((64, 64)).add((0, 0), tile, mask=k == 1))
    np.testing.assert_array_equal(c.numpy(), second)


def test_a_failed_check_skips_the_addition(device):
    def before_the_start(c, flag, k, tile):
        c.tiles((64, 64)).add((flag.load(0) - k, 0), tile)

    with pytest.raises(tw.BoundsError, match="tile index -1"):
        run(tw.zeros((64, 64)), before_the_start)
        tw.synchronize()


def then_read(c, flag, k, tile):
    to_corner(c, flag, k, tile)
    flag.store(0, c.load((0, 0)).astype(tw.int32))


def then_release(c, flag, k, tile):
    to_corner(c, flag, k, tile)
    flag.add(0, 1, order="release")


def in_two_ways(c, flag, k, tile):
    to_corner(c, flag, k, tile - 1)
    c.tiles((64, 64)).add((0, 0), 1, mask=tile >= 0)


@pytest.mark.parametrize(
    ("add", "dtype", "rows", "refusal"),
    [
        (to_corner, tw.float64, 64, "TMA cannot add float64"),
        (lambda c, *rest: to_corner(c[:40], *rest), tw.float32, 40, "TMA clips to a whole tensor"),
        (then_read, tw.float32, 64, "the kernel does more with it"),
        (then_release, tw.float32, 64, "an ordered atomic"),
        (in_two_ways, tw.float32, 64, "threads make another addition"),
    ],
)
def test_threads_add_where_tma_may_not(device, add, dtype, rows, refusal):
    c = tw.zeros((64, 64), dtype)
    expected = sum(run(c, add, refusal))
    expected[rows:] = 0
    np.testing.assert_array_equal(c.numpy(), expected)


def test_the_simulator_hides_an_addition_until_the_launch_ends(monkeypatch):
    def peek(c, flag, k, tile):
        to_corner(c, flag, k, tile + 1)
        c.store((64, k), c.load((0, 0)))

    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates="sm_90a"))
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")
    monkeypatch.setattr(stores, "_why_not_add", lambda *args: None)
    run(c := tw.zeros((65, 64)), peek)
    assert c[0, 0].item() >= 2 and c[64, 1].item() == 0


@pytest.mark.parametrize(
    ("dtype", "tiny", "kept"), [(tw.float32, 2**-140, 0), (tw.float16, 2**-24, 1), (tw.bfloat16, 2**-130, 1)]
)
def test_only_float32_loses_subnormal_numbers_as_when_threads_add(gpu, dtype, tiny, kept):
    c = tw.full((64, 64), tiny, dtype)
    run(c, lambda c, flag, k, tile: to_corner(c, flag, k, tw.where(tile < 0, tile, tiny)))
    assert (c.numpy().astype(np.float64) == 3 * tiny * kept).all()

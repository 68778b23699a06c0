"""Products of few rows and of batches, and operands that are looked up: each gets the pipeline, and is right."""

import numpy as np
import pytest
from exact_products import operand, product
from support import check_tiles, integers, launch_saying, whole_numbers

import tilewright as tw

IN_FLIGHT = "products stay in flight"


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [(tw.float16, (1, 32, 32)), (tw.bfloat16, (4, 64, 16)), (tw.int8, (2, 16, 64)), (tw.float8_e4m3fn, (8, 8, 32))],
    ids=str,
)
def test_few_rows_use_tensor_cores(every_target, dtype, tile):
    (a, xs), (b, ys) = operand(tile[0] + 1, 96, dtype, False), operand(96, 80, dtype, True, seed=1)
    c = tw.zeros((tile[0] + 1, 80), tw.float32 if dtype.is_float else tw.int32)
    launch_saying(product, c.partition(tile[:2]), a, b, tile[2], says=["through mma.sync"])
    np.testing.assert_array_equal(c.numpy(), xs @ ys)


@pytest.mark.parametrize("rows", [2, 8])
def test_a_batched_chain_of_few_rows(every_target, rows):
    q, k, v = (integers(4, size, 32, dtype=np.float16, low=-2, high=3, seed=size) for size in (rows, 16, 16))
    expected = -(q.astype(np.float32) @ k.mT @ v)

    def chain(q, k, v):
        return tw.zeros((4, rows, 32)) - (q @ k.permute(0, 2, 1)).astype(tw.float16) @ v

    check_tiles(chain, q, k, v, expected=expected, warps=2)


@tw.kernel
def batched(c: tw.Out, a: tw.In, b: tw.In):
    (G, BM, BN), (g, i, j) = c.shape, c.index
    rows, columns = a.tiles((G, BM, 32)), b.tiles((G, 32, BN))
    acc = tw.zeros(c.shape)
    for k in range(rows.count[2]):
        acc += rows[g, i, k] @ columns[g, k, j]
    c.store(acc)


@pytest.mark.parametrize(
    ("piece", "orders", "says"),
    [
        ((1, 64, 32), ("012", "012"), [IN_FLIGHT]),
        ((2, 64, 32), ("012", "021"), [IN_FLIGHT, "`a` and `b` by TMA", "clusters of 2"]),
        ((2, 16, 64), ("021", "012"), [IN_FLIGHT, "as its transpose"]),
        ((4, 16, 32), ("102", "120"), ["through mma.sync", "`a`, 4x16x32 float16: fetched ahead by cp.async"]),
    ],
)
def test_batched_tiles_are_fetched_ahead(every_target, piece, orders, says):
    def stored_in(order, values):
        axes = tuple(map(int, order))
        return tw.tensor(values.transpose(axes).copy(), tw.float16).permute(*map(int, np.argsort(axes)))

    xs, ys, c = whole_numbers(3, 40, 96)[1], whole_numbers(3, 96, 56, seed=1)[1], tw.zeros((3, 40, 56))
    launch_saying(batched, c.partition(piece), *map(stored_in, orders, (xs, ys)), says=says)
    np.testing.assert_array_equal(c.numpy(), xs @ ys)


@tw.kernel
def looked_up(c: tw.Out, a: tw.In, codes: tw.In, table: tw.In):
    (BM, BN), (i, j), acc = c.shape, c.index, tw.zeros(c.shape)
    for k in range(a.shape[1] // 32):
        acc += a.tiles((BM, 32))[i, k] @ table.gather(codes.tiles((BN, 32))[j, k]).T
    c.store(acc)


@pytest.mark.parametrize("rows", [1, 4, 32])
def test_the_indices_of_a_lookup_are_fetched_ahead_and_checked(every_target, rows):
    (a, xs), (table, entries), c = whole_numbers(rows + 1, 96), whole_numbers(16, seed=1), tw.zeros((rows + 1, 72))
    codes = integers(72, 96, low=0, high=16, dtype=np.uint8)
    args = c.partition((rows, 64)), a, tw.tensor(codes), table
    launch_saying(looked_up, *args, says=["`codes`, 64x32 uint8: fetched ahead", "it is a lookup"])
    np.testing.assert_array_equal(c.numpy(), xs @ entries[codes].T)
    assert "mma.sync (wgmma needs sm_90a; as its transpose" in looked_up.explain(*args, target="sm_80")
    codes[70, 90] = 16
    with pytest.raises(tw.BoundsError, match="index 16"):
        looked_up(c.partition((rows, 64)), a, tw.tensor(codes), table)
        tw.synchronize()


@tw.kernel
def unless_small(c: tw.Out, a: tw.In, b: tw.In):
    acc = tw.zeros(c.shape)
    for k in range(a.shape[1] // 32):
        acc += a.tiles((64, 32))[c.index[0], k] @ b.tiles((32, 32))[k, 0]
    if abs(acc).max() < 1:
        return
    c.store(acc)


def test_a_return_on_what_a_loop_computed_leaves_the_loop_fetched_ahead(every_target):
    xs, (b, ys), c = whole_numbers(192, 96)[1], whole_numbers(96, 32, seed=1), tw.full((192, 32), 7.0)
    xs[64:128] = 0
    launch_saying(unless_small, c.partition((64, 32)), tw.tensor(xs, tw.float16), b, says=[IN_FLIGHT])
    np.testing.assert_array_equal(c.numpy(), np.where(xs.any(axis=1, keepdims=True), xs @ ys, 7))

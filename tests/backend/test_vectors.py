"""Gathers and scatters move whole vectors exactly where their indices allow it."""

import re

import numpy as np
import pytest
from support import integers

import tilewright as tw

ROWS, WIDTH = 16, 32


@tw.kernel
def gather(y: tw.Out, x: tw.In, rows: tw.In, n: int, columns: tw.Const, mask: tw.Const):
    at = columns(tw.arange(WIDTH), n)[None, :]
    y.store(x.gather((rows.load(0, ROWS)[:, None], at), mask=mask(at, n), fill=-1))


def widest(kernel, *args, word):
    line = next(line for line in kernel.explain(*args).splitlines() if f" {word} of `" in line)
    return int(found[1]) if (found := re.search(r"(\d+)-byte accesses", line)) else None


def everywhere(at, n):
    return at >= 0


@pytest.mark.parametrize(
    ("columns", "mask", "n", "nbytes"),
    [
        (lambda i, n: i, everywhere, 0, 16),
        (lambda i, n: i + n, everywhere, 16, 16),
        (lambda i, n: i + n, everywhere, 3, None),
        (lambda i, n: i + 2 * n, everywhere, 3, 4),
        (lambda i, n: i + 32 - 4 * n, everywhere, 3, 8),
        (lambda i, n: 40 - i, everywhere, 0, None),
        (lambda i, n: i // 2, everywhere, 0, None),
        (lambda i, n: i % 4, everywhere, 0, 8),
        (lambda i, n: i % 24, everywhere, 0, 16),
        (lambda i, n: i % 6, everywhere, 0, 4),
        (lambda i, n: i % -8 + 8, everywhere, 0, None),
        (lambda i, n: i // 8 * 16 + i % 8, everywhere, 0, 16),
        (lambda i, n: tw.where(i < 12, i, i + 16), everywhere, 0, 8),
        (lambda i, n: tw.minimum(i, 20), everywhere, 0, None),
        (lambda i, n: i, lambda at, n: at < n, 16, 16),
        (lambda i, n: i, lambda at, n: at < n, 13, None),
        (lambda i, n: i, lambda at, n: at <= n, 16, None),
        (lambda i, n: i, lambda at, n: at >= n, 16, 16),
        (lambda i, n: i, lambda at, n: at > n, 16, None),
    ],
)
def test_a_gather_is_as_wide_as_its_runs(device, columns, mask, n, nbytes):
    x, rows, y = integers(9, 64, dtype=np.int16), integers(ROWS, low=0, high=9), tw.zeros((ROWS, WIDTH), tw.int16)
    args = y.partition((ROWS, WIDTH)), tw.tensor(x), tw.tensor(rows), n, columns, mask
    gather.using(warps=1)(*args)
    at = np.asarray(columns(tw.tensor(np.arange(WIDTH)), n).numpy())
    assert (y.numpy() == np.where(mask(at, n), x[rows][:, at], -1)).all()
    if device == "cpu":
        assert widest(gather.using(warps=1), *args, word="gather") == nbytes


def test_a_tensor_s_own_width_splits_a_flat_index_into_runs(device):
    @tw.kernel
    def flattened(y: tw.Out, x: tw.In):
        at = tw.arange(256)
        y.store(x.gather((at // x.shape[1], at % x.shape[1])))

    for width, nbytes in [(24, 16), (27, None)]:
        x, y = integers(11, width), tw.zeros(256, tw.int32)
        flattened(y.partition(256), tw.tensor(x))
        assert (y.numpy() == x.ravel()[:256]).all()
        assert widest(flattened, y.partition(256), tw.tensor(x), word="gather") == nbytes


def test_an_index_tile_that_a_loop_carries_keeps_its_runs(device):
    @tw.kernel
    def total(y: tw.Out, x: tw.In, trips: int, STEP: tw.Const):
        at, acc = tw.arange(256), tw.zeros(256, tw.int32)
        for _ in range(trips):
            acc += x.gather(at)
            at = at + STEP if acc.max() < 999 else at
        y.store(acc)

    x, y = integers(512), tw.zeros(256, tw.int32)
    for step, nbytes in [(8, 16), (6, 8), (1, None)]:
        args = y.partition(256), tw.tensor(x), 3, step
        total(*args)
        assert (y.numpy() == sum(x[k * step :][:256] for k in range(3))).all()
        assert widest(total, *args, word="gather") == nbytes


@tw.kernel
def scatter(y: tw.Atomic, x: tw.In, rows: tw.In, ADDS: tw.Const):
    chosen = rows.load(0, ROWS)[:, None]
    update = y.add if ADDS else y.store
    update((chosen, tw.arange(WIDTH)[None, :]), x.load((0, 0), (ROWS, WIDTH)), mask=chosen >= 0)


@pytest.mark.parametrize(
    ("dtype", "adds", "nbytes"),
    [(np.float16, False, 16), (np.int8, False, 16), (np.float32, True, 16), (np.int32, True, None)],
)
def test_rows_are_scattered_in_vectors(device, dtype, adds, nbytes):
    x, expected = integers(ROWS, WIDTH, dtype=dtype), np.ones((20, WIDTH), dtype)
    rows = integers(ROWS, low=-1, high=5) if adds else np.random.default_rng(0).permutation(ROWS) - 2
    y = tw.tensor(expected)
    kernel, args = scatter.using(grid=1, warps=1), (y, tw.tensor(x), tw.tensor(rows), adds)
    kernel(*args)
    for row, values in zip(rows[rows >= 0], x[rows >= 0], strict=True):
        expected[row] = values + adds * expected[row]
    assert (y.numpy() == expected).all()
    if device == "cpu":
        assert widest(kernel, *args, word="add" if adds else "store") == nbytes


@pytest.mark.parametrize(("bad_row", "width"), [(9, WIDTH), (-1, WIDTH), (0, WIDTH - 8), (0, WIDTH - 1)])
def test_a_vector_out_of_range_is_a_fault(device, bad_row, width):
    rows, y = tw.tensor([0] * (ROWS - 1) + [bad_row]), tw.zeros((ROWS, WIDTH), tw.int16)
    x = tw.zeros((9, WIDTH), tw.int16)[:, :width]
    with pytest.raises(tw.BoundsError, match="out of range"):
        gather(y.partition((ROWS, WIDTH)), x, rows, 0, lambda i, n: i, everywhere)
        tw.synchronize()

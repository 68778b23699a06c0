"""A plain product, and a check of it on numbers for which it is exact."""

import numpy as np
from support import integers

import tilewright as tw


@tw.kernel
def product(c: tw.Out, a: tw.In, b: tw.In, BK: tw.Const, AS: tw.Const = None):
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols = a.tiles((BM, BK)), b.tiles((BK, BN))
    acc = tw.zeros((BM, BN), c.dtype)
    for k in range(rows.count[1]):
        acc += rows[i, k].astype(AS or a.dtype) @ cols[k, j].astype(AS or b.dtype)
    c.store(acc)


def operand(rows, columns, dtype, transposed, seed=0):
    """Small whole numbers, so that every product is exact and a single wrong element shows."""
    values = integers(rows, columns, low=0 if dtype is tw.uint8 else -4, high=5, seed=seed)
    return tw.tensor(values.T, dtype).T if transposed else tw.tensor(values, dtype), values


def check_product(shape, tile, dtype, transposed=(False, False), convert=None, **hints):
    (m, n, k), (bm, bn, bk) = shape, tile
    (a, x), (b, y) = operand(m, k, dtype, transposed[0]), operand(k, n, dtype, transposed[1], 1)
    c = tw.zeros((m, n), tw.float64 if dtype is tw.float64 else tw.float32 if dtype.is_float else tw.int32)
    product.using(**hints)(c.partition((bm, bn)), a, b, bk, convert)
    np.testing.assert_array_equal(c.numpy(), x @ y)

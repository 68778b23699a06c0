"""Small departures from the plain matmul, each as a user would first write it."""

import tilewright as tw


@tw.kernel
def with_low_rank_term(c: tw.Out, a: tw.In, b: tw.In, u: tw.In, v: tw.In):
    """a @ b + u @ v, where the second product is much the shorter."""
    (BM, BN), (i, j) = c.shape, c.index
    acc = tw.zeros((BM, BN))
    rows, cols = a.tiles((BM, 64)), b.tiles((64, BN))
    for k in range(rows.count[1]):
        acc += rows[i, k] @ cols[k, j]
    rows, cols = u.tiles((BM, 64)), v.tiles((64, BN))
    for k in range(rows.count[1]):
        acc += rows[i, k] @ cols[k, j]
    c.store(acc)


@tw.kernel
def negated(c: tw.Out, a: tw.In, b: tw.In):
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols = a.tiles((BM, 64)), b.tiles((64, BN))
    acc = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        acc -= rows[i, k] @ cols[k, j]
    c.store(acc)


@tw.kernel
def added_to_output(c: tw.Out, a: tw.In, b: tw.In):
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols = a.tiles((BM, 64)), b.tiles((64, BN))
    acc = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        acc += rows[i, k] @ cols[k, j]
    c.store(acc + c.load())


@tw.kernel
def gathered(c: tw.Out, a: tw.In, b: tw.In, rows: tw.In):
    """a[rows] @ b"""
    (BM, BN), (i, j) = c.shape, c.index
    chosen, cols = rows.tiles(BM)[i][:, None], b.tiles((64, BN))
    acc = tw.zeros((BM, BN))
    for k in range(cols.count[0]):
        acc += a.gather((chosen, k * 64 + tw.arange(64)[None, :])) @ cols[k, j]
    c.store(acc)


@tw.kernel
def sliced(c: tw.Out, a: tw.In, b: tw.In, start: int, stop: int):
    """a[start:stop] @ b"""
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols = a[start:stop].tiles((BM, 64)), b.tiles((64, BN))
    acc = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        acc += rows[i, k] @ cols[k, j]
    c.store(acc)


@tw.kernel
def block_sparse(c: tw.Out, a: tw.In, b: tw.In, keep: tw.In):
    """a @ b, with only those tiles of a that `keep` marks"""
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols = a.tiles((BM, 64)), b.tiles((64, BN))
    acc = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        if keep[i, k]:
            acc += rows[i, k] @ cols[k, j]
    c.store(acc)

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

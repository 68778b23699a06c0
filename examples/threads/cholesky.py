"""Factorises a batch of positive definite matrices in place, one in each block. One kernel serves every size."""

import numpy as np

import tilewright as tw

THREADS = 128


@tw.thread_kernel(threads=THREADS)
def cholesky(matrices: tw.Out):
    """Leaves L, where L @ L.T is the matrix, in the lower triangle."""
    block, a, n = tw.this_block(), matrices[0], matrices.extent[1]
    for k in range(n):
        pivot = tw.sqrt(a[k, k])
        block.sync()
        for i in range(k + block.rank, n, THREADS):
            a[i, k] /= pivot
        block.sync()
        rest = n - k - 1
        for element in range(block.rank, rest * rest, THREADS):
            i, j = k + 1 + element // rest, k + 1 + element % rest
            if j <= i:
                a[i, j] -= a[i, k] * a[j, k]
        block.sync()


def check(n: int = 150, batch: int = 3) -> None:
    roots = np.random.default_rng(0).normal(size=(batch, n, n))
    given = roots @ roots.transpose(0, 2, 1) + n * np.eye(n)
    matrices = tw.tensor(given)
    cholesky(matrices.partition((1, None, None)))
    np.testing.assert_allclose(np.tril(matrices.numpy()), np.linalg.cholesky(given), atol=1e-10)


if __name__ == "__main__":
    check()
    print("the factors are right")

"""Sums a vector with a tree in shared memory."""

import numpy as np

import tilewright as tw


@tw.thread_kernel(threads=256)
def partial_sums(sums: tw.Out, x: tw.In):
    block, (b,), (blocks,) = tw.this_block(), tw.block_index(), tw.grid_shape()
    t, partial = block.rank, tw.shared(block.size, sums.dtype)
    for i in range(b * block.size + t, x.shape[0], blocks * block.size):
        partial[t] += x[i]
    block.sync()
    stride = block.size // 2
    while stride > 0:
        if t < stride:
            partial[t] += partial[t + stride]
        block.sync()
        stride //= 2
    if t == 0:
        sums[0] = partial[0]


def total(x: tw.Tensor) -> tw.Tensor:
    sums, result = tw.empty(min(tw.cdiv(x.shape[0], 256), 1024), x.dtype), tw.empty(1, x.dtype)
    partial_sums(sums.partition(1), x)
    partial_sums(result.partition(1), sums)
    return result


def check(n: int = 1_000_003) -> None:
    x = np.random.default_rng(0).integers(-100, 100, n, np.int32)
    assert total(tw.tensor(x)).item() == x.sum()


if __name__ == "__main__":
    check()
    print("the sum is right")

"""Counts bytes. Each block counts in shared memory, and adds its counts to the total once."""

import numpy as np

import tilewright as tw


@tw.thread_kernel(threads=256)
def histogram(counts: tw.Atomic, x: tw.In):
    block, (b,), (blocks,) = tw.this_block(), tw.block_index(), tw.grid_shape()
    local = tw.shared(256, tw.types.atomic(tw.uint32, "block"))
    for i in range(b * 256 + block.rank, x.shape[0], blocks * 256):
        local.add(x[i], 1)
    block.sync()
    counts.add(block.rank, local.load(block.rank))


def check(n: int = 1_000_003) -> None:
    x, counts = np.random.default_rng(0).integers(0, 256, n, np.uint8), tw.zeros(256, tw.uint32)
    histogram.using(grid=min(tw.cdiv(n, 1024), 1056))(counts, tw.tensor(x))
    assert np.array_equal(counts.numpy(), np.bincount(x, minlength=256))


if __name__ == "__main__":
    check()
    print("the counts are right")

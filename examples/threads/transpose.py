"""Transposes a matrix through shared memory, so that both the reads and the writes run along rows."""

import numpy as np

import tilewright as tw

TILE, ROWS = 32, 8


@tw.thread_kernel(threads=(TILE, ROWS))
def transpose(y: tw.Out, x: tw.In):
    (tx, ty), (top, left), (height, width) = tw.thread_index(), y.offset, y.extent
    stage = tw.shared((TILE, TILE + 1), x.dtype)  # the extra column puts each column in all the banks
    for j in range(0, TILE, ROWS):
        if ty + j < width and tx < height:
            stage[ty + j, tx] = x[left + ty + j, top + tx]
    tw.this_block().sync()
    for j in range(0, TILE, ROWS):
        if ty + j < height and tx < width:
            y[ty + j, tx] = stage[tx, ty + j]


def check(n: int = 1000) -> None:
    x, y = tw.randn((n, n // 2 + 7), seed=0), tw.empty((n // 2 + 7, n))
    transpose(y.partition((TILE, TILE)), x)
    assert np.array_equal(y.numpy(), x.numpy().T)


if __name__ == "__main__":
    check()
    print("the transpose is right")

"""Relaxes Laplace's equation in place by red-black Gauss-Seidel sweeps, with no atomics.

The cells of one colour are two strided views of the grid. Their neighbours all have the other colour, so a launch
writes one view and reads four others of the same tensor, which interleave with it and never overlap it.
"""

import numpy as np

import tilewright as tw

PIECE = (8, 32)
RED, BLACK = [(1, 1), (2, 2)], [(1, 2), (2, 1)]  # the first cell of each view


@tw.thread_kernel(threads=PIECE[::-1])
def relax(cells: tw.Out, above: tw.In, below: tw.In, left: tw.In, right: tw.In):
    (tx, ty), (height, width) = tw.thread_index(), cells.extent
    i, j = cells.offset[0] + ty, cells.offset[1] + tx
    if ty < height and tx < width:
        cells[ty, tx] = (above[i, j] + below[i, j] + left[i, j] + right[i, j]) / 4


def every_other(grid, first, down=0, across=0):
    """Every other inner cell of every other row, from `first` on, or the neighbours of those in one direction."""
    (top, left), (height, width) = first, grid.shape
    return grid[top + down : height - 1 + down : 2, left + across : width - 1 + across : 2]


def sweep(grid: tw.Tensor) -> None:
    for first in RED + BLACK:
        neighbours = [every_other(grid, first, *step) for step in ((-1, 0), (1, 0), (0, -1), (0, 1))]
        relax(every_other(grid, first).partition(PIECE), *neighbours)


def check(n: int = 1001, sweeps: int = 2) -> None:
    expected = np.random.default_rng(0).normal(size=(n, n // 2 + 4))
    grid = tw.tensor(expected)
    colours = np.indices(expected.shape).sum(axis=0)[1:-1, 1:-1] % 2
    for _ in range(sweeps):
        sweep(grid)
        for colour in (0, 1):
            means = (expected[:-2, 1:-1] + expected[2:, 1:-1] + expected[1:-1, :-2] + expected[1:-1, 2:]) / 4
            expected[1:-1, 1:-1][colours == colour] = means[colours == colour]
    assert np.array_equal(grid.numpy(), expected)


if __name__ == "__main__":
    check()
    print("the sweeps are right")

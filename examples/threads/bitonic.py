"""Sorts each row of a matrix in shared memory, with one thread for each element."""

import numpy as np

import tilewright as tw


@tw.thread_kernel(threads=1024)
def bitonic_sort(rows: tw.Out):
    block = tw.this_block()
    t, keys = block.rank, tw.shared(block.size, rows.dtype)
    keys[t] = rows[0, t]
    block.sync()
    size = 2
    while size <= block.size:
        stride = size // 2
        while stride > 0:
            partner = t ^ stride
            if partner > t and (keys[t] > keys[partner]) == (t & size == 0):
                keys[t], keys[partner] = keys[partner], keys[t]
            block.sync()
            stride //= 2
        size *= 2
    rows[0, t] = keys[t]


def check(n: int = 1024) -> None:
    width = min(tw.next_power_of_2(n), 1024)
    rows = tw.randn((3, width), seed=0)
    expected = np.sort(rows.numpy())
    bitonic_sort.using(threads=width)(rows.partition((1, width)))
    assert np.array_equal(rows.numpy(), expected)


if __name__ == "__main__":
    check()
    print("the rows are sorted")

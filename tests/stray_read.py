"""A kernel that reads far out of bounds. sanitize.sh requires memcheck to report it."""

import tilewright as tw


@tw.thread_kernel(threads=64)
def stray_read(y: tw.Out, x: tw.In, offset: int):
    rank = tw.this_block().rank
    y[rank] = tw.unsafe.unchecked(x)[rank + offset]


if __name__ == "__main__":
    stray_read(tw.zeros(64).partition(64), tw.ones(64), 1 << 28)
    tw.synchronize()

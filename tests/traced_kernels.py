"""Kernels for the tests of tracing. The programs in `exported` name some, so their names and meanings must stay."""

import tilewright as tw


@tw.kernel
def affine(y: tw.Out, x: tw.In, n: int, a: float, negate: bool = False, b: tw.In = None, *, PLUS: tw.Const = 4):
    value = x.load_like(y) * a + n + PLUS
    if b is not None:
        value += b.load_like(y)
    y.store(tw.where(negate, -value, value))


@tw.kernel
def apply(y: tw.Out, x: tw.In, f: tw.Const, via: tw.Const = tw.float32, pair: tw.Const = (0, 0), word: tw.Const = ""):
    y.store(f(x.load_like(y)).astype(via).astype(tw.float32) + pair[1] + len(word))


@tw.kernel
def increase(y: tw.Out, by: tw.int32):
    y.store(y.load() + by)


@tw.kernel
def two_outputs(a: tw.Out, b: tw.Out, x: tw.In):
    a.store(x.load_like(a) + 1)
    b.store(x.load_like(b) * 2)


@tw.thread_kernel(threads=4)
def count_positive(total: tw.Atomic, x: tw.In):
    block = tw.this_block()
    i = tw.block_index()[0] * block.size + block.rank
    if i < x.shape[0] and x[i] > 0:
        total.add(0, 1)


@tw.kernel
def number_segments(y: tw.Out):
    y.store(y.segment)


@tw.kernel
def segment_lengths(y: tw.Out, lengths: tw.Out | None):
    y[0] += y.segment + 1
    if lengths is not None:
        lengths.store(y.shape[0])


@tw.autotune(y=[32, 64], K=[1, 2])
@tw.kernel
def tripled(y: tw.Out, x: tw.In, K: tw.Const):
    y.store(x.load_like(y) * 3)


@tw.autotune(BLOCK=[4, 8])
@tw.kernel
def summed(total: tw.Atomic, x: tw.In, BLOCK: tw.Const):
    total.add(0, x.tiles(BLOCK)[tw.block_index()[0]].sum())


tuned_increase = tw.autotune(y=[32])(increase)


@tw.kernel
def require_small(x: tw.In):
    assert x[0] < 100

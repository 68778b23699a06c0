"""What a reader who knows CUDA or Numba writes first gets an error or a warning, with a remedy that works."""

import types
import warnings

import numpy as np
import pytest
from support import on_threads

import tilewright as tw

N, THREADS = 100, 32
cuda = types.ModuleType("numba.cuda")
cuda.grid = cuda.threadIdx = object()


def grid():
    return tw.block_index()[0] * THREADS + tw.thread_index()[0]


def gridsize():
    return tw.grid_shape()[0] * THREADS


def launch(function, **options):
    y = tw.zeros(N)
    tw.thread_kernel(threads=THREADS)(function).using(**options)(y.partition(THREADS), tw.ones(N))
    return y.tolist()


def global_index(y: tw.Out, x: tw.In):
    i = grid()
    if i < x.shape[0]:
        y[i] = x[i]


def grid_stride(y: tw.Out, x: tw.In):
    for i in range(grid(), x.shape[0], gridsize()):
        y[i] = x[i]


def ragged_write(y: tw.Out, x: tw.In):
    t = tw.this_block().rank
    if t < y.shape[0]:
        y[t] = 1


def ragged_read(y: tw.Out, x: tw.In):
    t = tw.this_block().rank
    value = x[y.offset[0] + t]
    if t < y.extent[0]:
        y[t] = value


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (global_index, r"subtract y.offset\[0\]"),
        (grid_stride, r"grid-stride loop becomes a partition.*range\(rank, y.extent\[0\], threads\)"),
        (ragged_write, r"end at y.extent\[0\].*less than y.shape\[0\]"),
        (ragged_read, r"y.extent, not y.shape"),
    ],
)
def test_an_index_out_of_range_says_how_pieces_are_indexed(device, function, words):
    with pytest.raises(tw.BoundsError, match=words):
        launch(function)


def guarded_by_shape(y: tw.Out, x: tw.In):
    i = grid()
    if i < y.shape[0]:
        y[i] = x[i]


def early_return(y: tw.Out, x: tw.In):
    (n,), i = y.shape, grid()
    if n - 1 < i:
        return
    y[i] = x[i]


def strided_by_shape(y: tw.Out, x: tw.In):
    for i in range(grid(), len(y), gridsize()):
        y[i] = x[i]


def strided_in_a_while(y: tw.Out, x: tw.In):
    i, n = grid(), y.shape[0]
    while i < n:
        y[i] = x[i]
        i += gridsize()


@pytest.mark.parametrize("function", [guarded_by_shape, early_return, strided_by_shape, strided_in_a_while])
def test_a_piece_s_size_as_the_tensor_s_gets_a_warning(cpu, function):
    with pytest.warns(UserWarning, match=r"size of one piece.*y.whole_shape\[0\].*becomes a partition") as caught:
        assert launch(function) == [1] * THREADS + [0] * (N - THREADS)
    assert {warning.filename for warning in caught} == {__file__}


def test_what_is_right_gets_no_warning(cpu):
    def remedy(y: tw.Out, x: tw.In):
        for i in range(tw.this_block().rank, y.extent[0], THREADS):
            y[i] = x[y.offset[0] + i]

    def subtracted(y: tw.Out, x: tw.In):
        i = grid() - y.offset[0]
        if i < y.shape[0] and grid() < x.shape[0]:
            y[i] = min(x[i], 1e300)

    @tw.thread_kernel(threads=THREADS)
    def whole_axis(y: tw.Out):
        if grid() < y.shape[0]:
            y[grid()] = (grid() + 1) * 1e-300

    y = tw.zeros(2, tw.float64)
    with warnings.catch_warnings(action="error"):
        assert launch(remedy) == launch(subtracted) == [1] * N
        whole_axis(y.partition(None))
    assert y.tolist() == [1e-300, 2e-300]


def test_asserting_that_the_shapes_agree(cpu):
    def same_shape(y: tw.Out, x: tw.In):
        assert x.shape == y.shape

    with pytest.raises(AssertionError, match="shape of one piece. The tensor's is y.whole_shape"):
        launch(same_shape)


def test_choosing_the_number_of_blocks(cpu):
    with pytest.raises(ValueError, match="Leave out `grid`.*grid-stride loop becomes a partition"):
        launch(grid_stride, grid=2)
    with pytest.raises(TypeError, match=r"no \[blocks, threads\]: pass y.partition"):
        tw.thread_kernel(threads=THREADS)(grid_stride)[2, THREADS]


def test_a_literal_that_float32_loses_gets_a_warning(cpu):
    def tiny(y: tw.Out):
        y[0] = (y.index[0] + 1) * 1e-300 * 1e299

    y = tw.zeros(1)
    with pytest.warns(UserWarning, match=r"floats default to float32.*tw.float64\(1e.*floats=tw.float64") as caught:
        tw.thread_kernel(threads=1)(tiny)(y.partition(1))
    assert len(caught) == 2 and np.isnan(y.item())
    with warnings.catch_warnings(action="error"):
        tw.thread_kernel(threads=1, floats=tw.float64)(tiny)(y.partition(1))
    assert y.item() == np.float32(0.1)


def test_a_literal_in_a_result_that_nothing_uses_gets_none(cpu):
    @tw.thread_kernel(threads=1)
    def unused(y: tw.Out):
        _, y[0] = (y.index[0] + 1) * 1e-300, 2

    y = tw.zeros(1)
    with warnings.catch_warnings(action="error"):
        unused(y.partition(1))
    assert y.item() == 2


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda t, a: cuda.grid(1), r"Numba's `cuda.grid`(.|\n)*y.offset\[0\]"),
        (lambda t, a: cuda.threadIdx.x, r"tw.thread_index\(\)"),
        (lambda t, a: tw.gridsize(1), "grid-stride loop becomes a partition"),
        (lambda t, a: tw.syncthreads(), r"tw.this_block\(\).sync\(\)"),
        (lambda t, a: a.size, "math.prod of its .shape"),
    ],
)
def test_numba_s_names(cpu, function, words):
    with pytest.raises(tw.CompileError, match=words):
        on_threads(function, 1, np.zeros(1))

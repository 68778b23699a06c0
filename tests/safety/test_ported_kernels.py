"""Right kernels as people port them from CUDA and Numba, with run-time sizes. They run under the dynamic detector."""

import numpy as np
import pytest
from support import integers, launch_saying

import tilewright as tw

FOR_ALL = "proved free of races for all arguments"
FOR_OWN = "proved free of races for this launch's own integers"
FOR_MAGNITUDES = f"{FOR_OWN}, and others of their magnitude"


def whole(tensor):
    return tensor.partition(tensor.shape)


def dominant(n):
    return np.random.default_rng(n).normal(size=(n, n)) + n * np.eye(n)


@tw.thread_kernel(threads=64)
def scale_the_rest(m: tw.Out, k: int):
    t = tw.this_block().rank
    if t > k:
        m[t] /= m[k]


@tw.thread_kernel(threads=64)
def runs(y: tw.Out, n: int):
    t = tw.this_block().rank
    for j in range(n):
        y[t * n + j] = j


@tw.thread_kernel(threads=64)
def flattened(y: tw.Out, n: int):
    t = tw.this_block().rank
    for e in range(t, n * n, 64):
        y[e // n, e % n] = e


def padded(i):
    return i + (i >> 5)


@tw.thread_kernel(threads=64)
def blelloch(y: tw.Out, x: tw.In, n: int):
    block = tw.this_block()
    t, s, offset = block.rank, tw.shared(132, x.dtype), 1
    if t < n // 2:
        s[padded(t)], s[padded(t + n // 2)] = x[t], x[t + n // 2]
    d = n >> 1
    while d > 0:
        block.sync()
        if t < d:
            s[padded(offset * (2 * t + 2) - 1)] += s[padded(offset * (2 * t + 1) - 1)]
        offset, d = offset * 2, d >> 1
    if t == 0:
        s[padded(n - 1)] = 0
    d = 1
    while d < n:
        offset >>= 1
        block.sync()
        if t < d:
            a, b = padded(offset * (2 * t + 1) - 1), padded(offset * (2 * t + 2) - 1)
            s[a], s[b] = s[b], s[a] + s[b]
        d *= 2
    block.sync()
    if t < n // 2:
        y[t], y[t + n // 2] = s[padded(t)], s[padded(t + n // 2)]


def test_threads_beyond_a_uniform_value(device):
    m = tw.tensor(np.arange(1.0, 65))
    launch_saying(scale_the_rest, whole(m), 3, says=[FOR_ALL])
    assert m.tolist() == [1, 2, 3, 4, *np.arange(5, 65) / 4]


def test_a_run_of_run_time_length_for_each_thread(device):
    y = tw.zeros(64 * 5, tw.int64)
    launch_saying(runs, whole(y), 5, says=[FOR_MAGNITUDES, "are from 1 to 1,048,575: axis 0 of the grid, n,"])
    assert y.tolist() == [*range(5)] * 64


def test_a_quotient_and_a_remainder_by_a_run_time_size(device):
    y = tw.zeros((13, 13), tw.int64)
    launch_saying(flattened, whole(y), 13, says=[FOR_MAGNITUDES])
    assert y.numpy().ravel().tolist() == [*range(169)]


@pytest.mark.parametrize("n", [2, 128])
def test_a_blelloch_scan_with_padded_indices(device, n):
    x, y = integers(n), tw.zeros(n, tw.int32)
    launch_saying(blelloch, y.partition(128), tw.tensor(x), n, says=[f"{FOR_OWN}: n = {n}\n"])
    assert y.tolist() == (x.cumsum() - x).tolist()


def test_a_triangular_solve(device):
    @tw.thread_kernel(threads=32)
    def solve(x: tw.Out, a: tw.In):
        block, n = tw.this_block(), a.shape[0]
        for k in range(n - 1, -1, -1):
            if block.rank == k % 32:
                x[k] /= a[k, k]
            block.sync()
            for i in range(block.rank, k, 32):
                x[i] -= a[i, k] * x[k]
            block.sync()

    a, x = np.triu(dominant(37)), tw.ones(37, tw.float64)
    launch_saying(solve, whole(x), tw.tensor(a), says=[FOR_ALL])
    np.testing.assert_allclose(a @ x.numpy(), 1)


def by_rows(a, n, k, t):
    for i in range(k + 1 + t, n, 64):
        for j in range(k + 1, n):
            a[i * n + j] -= a[i * n + k] * a[k * n + j]


def by_guards(a, n, k, t):
    for e in range(t, n * n, 64):
        i = e // n
        j = e - i * n
        if i <= k or j <= k:
            continue
        a[e] -= a[i * n + k] * a[k * n + j]


@tw.thread_kernel(threads=64)
def factorise(a: tw.Out, n: int, update: tw.Const):
    block = tw.this_block()
    for k in range(n):
        for i in range(k + 1 + block.rank, n, 64):
            a[i * n + k] /= a[k * n + k]
        block.sync()
        update(a, n, k, block.rank)
        block.sync()


@pytest.mark.parametrize("update", [by_rows, by_guards])
def test_an_lu_factorisation_in_flat_memory(device, update):
    a = tw.tensor(dominant(9).ravel())
    launch_saying(factorise, whole(a), 9, update, says=[FOR_MAGNITUDES])
    both = a.numpy().reshape(9, 9)
    np.testing.assert_allclose((np.tril(both, -1) + np.eye(9)) @ np.triu(both), dominant(9), atol=1e-12)


def test_a_bitonic_sort_of_run_time_length(device):
    @tw.thread_kernel(threads=32)
    def sort(y: tw.Out, n: int):
        block, k = tw.this_block(), 2
        while k <= n:
            j = k // 2
            while j > 0:
                for i in range(block.rank, n, 32):
                    other = i ^ j
                    if other > i and (y[i] > y[other]) == (i & k == 0):
                        y[i], y[other] = y[other], y[i]
                block.sync()
                j //= 2
            k *= 2

    y = tw.tensor(x := integers(64))
    launch_saying(sort, whole(y), 64, says=[f"{FOR_OWN}: n = 64\n"])
    assert y.tolist() == sorted(x)


def test_butterflies_over_a_length_that_comes_from_a_shape(device):
    @tw.thread_kernel(threads=32)
    def hadamard(y: tw.Out):
        block, n, half = tw.this_block(), y.extent[1], 1
        while half < n:
            for b in range(block.rank, n // 2, 32):
                i = b // half * 2 * half + b % half
                y[0, i], y[0, i + half] = y[0, i] + y[0, i + half], y[0, i] - y[0, i + half]
            block.sync()
            half *= 2

    y = tw.tensor(x := integers(3, 128))
    launch_saying(hadamard, y.partition((1, 256)))
    signs = 1 - 2 * (np.bitwise_count(np.arange(128)[:, None] & np.arange(128)) % 2).astype(int)
    assert np.array_equal(y.numpy(), x @ signs)


def test_a_transpose_through_flat_padded_shared_memory(device):
    @tw.thread_kernel(threads=64)
    def transpose(y: tw.Out, x: tw.In):
        block, (rows, columns), s = tw.this_block(), x.shape, tw.shared(1024, x.dtype)
        for e in range(block.rank, rows * columns, 64):
            s[e // columns * (columns + 1) + e % columns] = x[e // columns, e % columns]
        block.sync()
        for e in range(block.rank, rows * columns, 64):
            y[e // rows, e % rows] = s[e % rows * (columns + 1) + e // rows]

    x, y = integers(11, 19), tw.zeros((19, 11), tw.int32)
    launch_saying(transpose, whole(y), tw.tensor(x), says=[FOR_MAGNITUDES])
    assert np.array_equal(y.numpy(), x.T)


def test_a_stencil_with_a_halo_of_run_time_radius(device):
    @tw.thread_kernel(threads=64)
    def blur(y: tw.Out, x: tw.In, radius: int):
        t, s, (start,) = tw.this_block().rank, tw.shared(128, x.dtype), y.offset
        s[t + radius] = x[start + t + radius]
        if t < radius:
            s[t], s[t + 64 + radius] = x[start + t], x[start + t + 64 + radius]
        tw.this_block().sync()
        for j in range(2 * radius + 1):
            y[t] += s[t + j]

    x, y = integers(134), tw.zeros(128, tw.int32)
    launch_saying(blur, y.partition(64), tw.tensor(x), 3, says=[FOR_MAGNITUDES])
    assert np.array_equal(y.numpy(), np.convolve(x, np.ones(7), "valid"))


def test_a_tree_reduction_of_any_length(device):
    @tw.thread_kernel(threads=64)
    def total(y: tw.Out, x: tw.In):
        block, n, s = tw.this_block(), x.shape[0], tw.shared(64, x.dtype)
        if block.rank < n:
            s[block.rank] = x[block.rank]
        while n > 1:
            block.sync()
            half = (n + 1) // 2
            if block.rank + half < n:
                s[block.rank] += s[block.rank + half]
            n = half
        if block.rank == 0:
            y[0] = s[0]

    x, y = integers(45), tw.zeros(1, tw.int32)
    launch_saying(total, whole(y), tw.tensor(x))
    assert y.item() == x.sum()


def test_a_reduction_over_the_extent_of_a_ragged_piece(device):
    @tw.thread_kernel(threads=64)
    def fold(y: tw.Out):
        block, step = tw.this_block(), 1
        while step < y.extent[0]:
            if block.rank % (2 * step) == 0 and block.rank + step < y.extent[0]:
                y[block.rank] += y[block.rank + step]
            block.sync()
            step *= 2

    y = tw.ones(150, tw.int32)
    launch_saying(fold, y.partition(64))
    assert y.tolist()[::64] == [64, 64, 22]


def skipping_by_choice(m, t, k):
    m[t if t < k else t + 1] += m[k]


def skipping_by_branch(m, t, k):
    if t >= k:
        t += 1
    m[t] += m[k]


def skipping_by_a_guard_that_loads(m, t, k):
    if t != k and m[t] > 0:
        m[t] += m[k]
    if t == 0 and k < 64:
        m[64] += m[k]


@pytest.mark.parametrize("skipping", [skipping_by_choice, skipping_by_branch, skipping_by_a_guard_that_loads])
def test_all_elements_but_one_that_all_read(device, skipping):
    @tw.thread_kernel(threads=64)
    def spread(m: tw.Out, k: int):
        skipping(m, tw.this_block().rank, k)

    m = tw.ones(65, tw.int32)
    launch_saying(spread, whole(m), 5, says=[FOR_ALL])
    assert m.tolist() == [2] * 5 + [1] + [2] * 59


def counting_in_a_while_loop(y, t, n):
    j = 0
    while j < n:
        y[t * n + j] = 1
        j += 1


def advancing_a_pointer(y, t, n):
    place = t * n
    for _ in range(n):
        y[place] = 1
        place += 1


@pytest.mark.parametrize("filling", [counting_in_a_while_loop, advancing_a_pointer])
def test_a_counter_needs_no_loop_followed_trip_by_trip(device, filling):
    @tw.thread_kernel(threads=64)
    def fill(y: tw.Out, n: int):
        filling(y, tw.this_block().rank, n)

    y = tw.zeros(64 * 3)
    launch_saying(fill, whole(y), 3, says=[FOR_MAGNITUDES])
    assert y.numpy().all()


def test_cells_of_one_colour_in_one_piece(device):
    @tw.thread_kernel(threads=64)
    def relax(u: tw.Out):
        height, width = u.extent
        for e in range(tw.this_block().rank, height * width, 64):
            i, j = divmod(e, width)
            if 0 < i < height - 1 and 0 < j < width - 1 and (i + j) % 2 == 0:
                u[i, j] = u[i - 1, j] + u[i, j + 1]

    u = tw.ones((9, 13), tw.int32)
    launch_saying(relax, whole(u), says=[FOR_ALL])
    assert np.array_equal(u.numpy()[1:-1, 1:-1], 2 - np.indices((7, 11)).sum(axis=0) % 2)


def test_rows_with_a_pitch_need_no_loop_followed_trip_by_trip(cpu):
    @tw.thread_kernel(threads=64)
    def eliminate(a: tw.Out, n: int, pitch: int):
        block = tw.this_block()
        for k in range(n):
            m = n - k - 1
            for e in range(block.rank, m * m, 64):
                i, j = k + 1 + e // m, k + 1 + e % m
                a[i * pitch + j] -= a[i * pitch + k] * a[k * pitch + j]
            block.sync()

    with tw.capture():
        eliminate(whole(tw.zeros(5000 * 5003)), 5000, 5003)
    with pytest.raises(tw.RaceError, match="may touch"):
        eliminate(whole(tw.zeros(400)), 20, 18)

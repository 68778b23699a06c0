import numpy as np
import pytest
from support import on_threads

import tilewright as tw

Point = tw.types.vector(tw.float32, 4)


@tw.types.struct
class Particle:
    alive: tw.bool
    place: Point
    tags: tw.types.array(tw.int16, 3)


def test_arrays_are_zeros_each_time_that_the_call_runs(device):
    def dirtying(t, x):
        total = 0
        for k in range(x[0]):
            common, own = tw.shared((7, 9), tw.int8), tw.local(5, tw.int64)
            total += common[t // 9, 8 - t % 9] + own[k % 5] + own[(k + 4) % 5]
            tw.this_block().sync()
            common[t // 9, t % 9] = own[k % 5] = 9
        return total

    assert not on_threads(dirtying, 63, [4]).any()


def test_a_block_never_sees_what_an_earlier_one_left(device):
    @tw.thread_kernel(threads=32)
    def peek(y: tw.Out):
        t = tw.this_block().rank
        if t >= 31:
            return
        s = tw.shared(1000, tw.int32)
        y[t] = s[32 * t + 7]
        s[32 * t + 7] = 9

    y = tw.zeros(32 * (9000 if device == "cuda" else 3), tw.int32)
    peek(y.partition(32))
    assert not y.numpy().any()


def test_arrays_have_views_and_run_time_indices(device):
    def indexed(t, x):
        own = tw.local((3, 4), tw.int32)
        for i in range(12):
            own[i // 4, i % 4] = i + t
        row = own[x[t]]
        return row[::-1][0] + own.T[1, x[t]] + sum(own[0]) + len(row)

    x = np.arange(8) % 3
    assert on_threads(indexed, 8, x).tolist() == [8 * x[t] + 14 + 6 * t for t in range(8)]


@pytest.mark.parametrize("make", [tw.shared, tw.local])
def test_an_index_out_of_range_names_the_array_and_the_thread(device, make):
    def reads(t, x):
        table = make(4, tw.int64)
        return table[x[t]]

    with pytest.raises(tw.BoundsError, match=r"index 4 .* `table`, which has size 4 \(block 0, thread 2\)"):
        on_threads(reads, 3, [0, 3, 4])


def test_a_certain_fault_raises_at_the_launch_with_nothing_written(device):
    @tw.thread_kernel(threads=64)
    def unguarded(y: tw.Out):
        y[tw.this_block().rank] = 1

    y = tw.zeros(100)
    with pytest.raises(tw.BoundsError, match="thread 63"):
        unguarded(y.partition(64))
    assert not y.numpy().any()


def test_structs_and_vectors_are_built_changed_and_shared(device):
    @tw.thread_kernel(threads=8)
    def swap(out: tw.Out, points: tw.In):
        t, stage = tw.this_block().rank, tw.shared(8, Particle)
        own = Particle(t % 2 == 0, points[t], (t, 0, 0))
        for _ in range(t):
            own.place.y += 1
        own.tags[t % 3] = -1
        stage[t] = own
        stage[t].place[3] *= 2
        tw.this_block().sync()
        out[t] = stage[7 - t]

    out, points = tw.zeros(8, Particle), np.arange(32, dtype=np.float32).reshape(8, 4)
    swap(out.partition(8), tw.tensor(points, Point))
    result, t = out.numpy()[::-1], np.arange(8)
    assert np.array_equal(result["place"], points * [1, 1, 1, 2] + np.outer(t, [0, 1, 0, 0]))
    assert result["alive"].tolist() == [True, False] * 4
    assert result["tags"].tolist() == [[-1 if i == k % 3 else k * (i == 0) for i in range(3)] for k in t]


def test_a_name_may_take_different_local_arrays_on_different_paths(device):
    def filled(value):
        own = tw.local(3, tw.int64)
        for i in range(3):
            own[i] = value + i
        return own

    def merged(t, x):
        a, b = filled(10) if x[t] else filled(20), filled(0)
        for _ in range(x[t]):
            a, b = b, a
            a[0] += 100
        return a[0] + 1000 * b[2]

    assert on_threads(merged, 3, [0, 1, 2]).tolist() == [2020, 12100, 2110]


def maybe_aliased(t):
    a, b = tw.local(2, tw.int64), tw.local(2, tw.int64)
    if t > 0:
        a = b
    b[0] = 1
    return a[0]


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (maybe_aliased, "on some paths `a` is this same array"),
        (lambda t: tw.shared(t, tw.int64)[0], "compile-time constant"),
        (lambda t: tw.shared(0, tw.int64)[0], "cannot be empty"),
        (lambda t: tw.shared(1 << 16, tw.int64)[0], "the limit is 227 KiB"),
        (lambda t: tw.local(1 << 12, tw.int64)[0], "the limit is 16 KiB"),
        (lambda t: tw.local(1, tw.types.atomic(tw.int32))[0], "cannot hold atomic"),
        (lambda t: tw.shared(1, tw.types.atomic(tw.int32))[0], r"Use .load\(index\)"),
    ],
)
def test_a_misuse_is_explained(cpu, fn, words):
    with pytest.raises(tw.CompileError, match=words):
        on_threads(fn, 2)


def test_arrays_that_together_exceed_the_target_are_refused(nvrtc):
    @tw.thread_kernel(threads=1)
    def greedy(y: tw.Out):
        y[0] = tw.shared(25_000)[0] + tw.shared(25_000)[0]

    with pytest.raises(tw.CompileError, match="needs 195 KiB of shared memory, and sm_80 has 163"):
        greedy.compile(tw.zeros(1).partition(1), target="sm_80")


def test_a_local_array_with_constant_indices_stays_in_registers(nvrtc):
    @tw.thread_kernel(threads=64)
    def outer(y: tw.Out, x: tw.In):
        t, sums = tw.this_block().rank, tw.local((8, 8))
        for k in range(x.shape[0]):
            for i in range(8):
                for j in range(8):
                    sums[i, j] += x[k, t + i] * x[k, j]
        for i in range(64):
            y[i, t] = sums[i // 8, i % 8]

    compiled = outer.compile(tw.zeros((64, 64)).partition((64, 64)), tw.zeros((9, 80)))
    assert " 0 bytes stack frame" in compiled.log and "device" not in {check.where for check in compiled.checks}

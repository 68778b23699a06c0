"""Each kernel here is one function of a thread's rank. What is accepted also runs, under the dynamic detector."""

import numpy as np
import pytest
from support import on_threads

import tilewright as tw
from tilewright.safety.races import budget

DATA = np.array([5, 3, 1, 0, *range(60, 0, -1)])


def case(cases):
    return lambda fn: cases.append(pytest.param(fn, id=fn.__name__))


RACY, SAFE = [], []


@case(RACY)
def a_reversal_with_no_barrier(t, x):
    s = tw.shared(40, tw.int64)
    if t < 40:
        s[t] = t
        return s[39 - t]
    return 0


@case(RACY)
def one_sum_on_both_sides_of_a_branch_that_wraps_on_one(t, x):
    s, k = tw.shared(1, tw.int64), tw.uint8(x[0] + 255)
    if k < 100:  # noqa: SIM108
        j = k + 1
    else:
        j = k + 1
    if j < k:
        s[0] = t
    return 0


@case(SAFE)
def a_doubling_loop_that_a_float_ends(t, x):
    s, d = tw.shared(128, tw.int64), 1
    while d < tw.float32(x[0]):
        for _ in range(2):
            if t & d == 0:
                s[t] += s[t | d]
        tw.this_block().sync()
        d *= 2
    return s[t]


@case(RACY)
def a_scatter_by_data(t, x):
    s = tw.shared(64, tw.int64)
    s[x[t]] = t
    return 0


@case(RACY)
def a_tiled_loop_without_its_second_barrier(t, x):
    s, total = tw.shared(64, tw.int64), 0
    for k in range(x[0]):
        s[t] = k
        tw.this_block().sync()
        total += s[63 - t]
    return total


@case(RACY)
def a_barrier_in_a_loop_that_may_not_run(t, x):
    s = tw.shared(64, tw.int64)
    s[t] = t
    for _ in range(x[0]):
        tw.this_block().sync()
    return s[63 - t]


@case(RACY)
def a_barrier_in_a_branch_that_may_not_be_taken(t, x):
    s = tw.shared(64, tw.int64)
    s[t] = t
    if x[0] > 0:
        tw.this_block().sync()
    return s[63 - t]


@case(RACY)
def a_continue_that_skips_the_barrier(t, x):
    s, total = tw.shared(64, tw.int64), 0
    for k in range(x[0]):
        s[t] = k
        tw.this_block().sync()
        total += s[63 - t]
        if x[k] > 2:
            continue
        tw.this_block().sync()
    return total


@case(RACY)
def a_warp_barrier_between_warps(t, x):
    s = tw.shared(64, tw.int64)
    s[t] = t
    tw.this_warp().sync()
    return s[t ^ 32]


@case(RACY)
def a_narrow_barrier_within_a_warp(t, x):
    s = tw.shared(64, tw.int64)
    s[t] = t
    tw.this_warp().group_by(4).sync()
    return s[t ^ 4]


@case(RACY)
def a_shuffle_in_place_of_a_barrier(t, x):
    s = tw.shared(64, tw.int64)
    s[t] = t
    return tw.this_warp().shuffle_xor(t, 1) + s[t ^ 1]


@case(RACY)
def a_stride_shorter_than_the_block(t, x):
    s = tw.shared(256, tw.int64)
    for i in range(t, x[4], 32):
        s[i] = t
    return 0


@case(RACY)
def an_offset_that_changes_with_the_trip(t, x):
    s = tw.shared(256, tw.int64)
    for k in range(x[0]):
        s[x[k] + t] = t
    return 0


@case(RACY)
def an_offset_that_differs_between_warps(t, x):
    s = tw.shared(256, tw.int64)
    s[x[t // 32] + t] = t
    return 0


@case(RACY)
def an_index_that_wraps(t, x):
    s = tw.shared(256, tw.int64)
    s[tw.uint8(x[0]) + tw.uint8(t) * 8] = t
    return 0


@case(RACY)
def a_collision_in_one_late_trip(t, x):
    s = tw.shared(64, tw.int64)
    for k in range(200):
        s[t if k != 150 else t // 2] = k
    return 0


@case(RACY)
def the_two_sides_of_a_divergent_branch(t, x):
    s = tw.shared(64, tw.int64)
    if x[t] > 3:
        s[t] = 1
    else:
        s[63 - t] = 2
    return 0


@case(RACY)
def an_unrolled_last_warp_with_no_barriers(t, x):
    s = tw.shared(64, tw.int64)
    if t < 32:
        for stride in (32, 16):
            s[t] += s[t + stride]
    return 0


@case(RACY)
def two_views_of_one_array(t, x):
    s = tw.shared((8, 8), tw.int64)
    s[t // 8, t % 8] = t
    return s.T[t // 8, t % 8]


@case(RACY)
def named_storage_between_kinds_of_group(t, x):
    area = tw.coop.storage()
    total = tw.coop.reduce(tw.this_block(), t, "sum", storage=area)
    return total + tw.coop.load(tw.this_warp(), x, 2, algorithm="transpose", storage=area)[0]


@case(RACY)
def groups_that_store_at_one_offset(t, x):
    tw.coop.store(tw.this_warp(), tw.shared(64, tw.int64), (t,))
    return 0


@case(SAFE)
def a_reversal_with_the_barrier_outside_the_branch(t, x):
    s = tw.shared(40, tw.int64)
    if t < 40:
        s[t] = t
    tw.this_block().sync()
    assert t >= 40 or s[39 - t] == 39 - t
    return 0


@case(SAFE)
def a_scatter_to_atomic_memory(t, x):
    s = tw.shared(64, tw.types.atomic(tw.int64, "block"))
    s.store(x[t], t)
    tw.this_block().sync()
    assert x[s.load(x[t])] == x[t]
    return 0


@case(SAFE)
def one_writer(t, x):
    s = tw.shared(2, tw.int64)
    if t == 0 and x[t] > 0:
        s[0] = 1
    if t == x[0]:
        s[1] = t
    tw.this_block().sync()
    assert s[0] + s[1] == 6
    return 0


@case(SAFE)
def strides_of_the_block_s_size(t, x):
    s = tw.shared(256, tw.int64)
    for i in range(t, 3 * x[4], 64):
        s[i] = i
    i = t
    while i < 2 * x[4]:
        s[i] += 1
        i += 64
    for i in range(t, 200, 64 * x[2]):
        s[i] += 1
    return 0


@case(SAFE)
def a_common_offset_and_a_rotation(t, x):
    a, b = tw.shared(256, tw.int64), tw.shared(64, tw.int64)
    a[x[0] + t] = b[(t + x[1]) % 64] = t
    return 0


@case(SAFE)
def a_run_of_elements_for_each_thread(t, x):
    s = tw.shared(256, tw.int64)
    for i in range(4 * t, min(4 * t + 4, 3 * x[4])):
        s[i] = t
    s[4 * t + x[t] % 4] = 0
    return 0


@case(SAFE)
def a_row_for_each_thread_or_warp(t, x):
    rows, by_warp, warp = tw.shared((64, 61), tw.int64), tw.shared((2, 128), tw.int64), tw.this_warp()
    rows[t, x[t]] = t
    by_warp[warp.index, x[warp.index] + warp.rank] = t
    return 0


@case(SAFE)
def buffers_that_alternate_with_one_barrier(t, x):
    by_parity, by_flag, current = tw.shared((2, 64), tw.int64), tw.shared((2, 64), tw.int64), 0
    for k in range(x[0]):
        by_parity[k % 2, t] = by_flag[current, t] = k + t
        tw.this_block().sync()
        assert by_parity[k % 2, 63 - t] == by_flag[current, 63 - t] == k + 63 - t
        current = 1 - current
    return 0


@case(SAFE)
def arrays_that_swap_in_a_constant_loop(t, x):
    old, new, distance = tw.shared(64, tw.int64), tw.shared(64, tw.int64), 1
    old[t] = 1
    while distance < 64:
        tw.this_block().sync()
        new[t] = old[t] + (old[t - distance] if t >= distance else 0)
        old, new, distance = new, old, distance * 2
    assert old[t] == t + 1
    return 0


@case(SAFE)
def the_two_sides_of_a_uniform_branch(t, x):
    s = tw.shared(64, tw.int64)
    if x[0] > 3:
        s[t] = 1
        tw.this_block().sync()
    else:
        s[63 - t] = 2
        tw.this_block().sync()
    return s[t ^ 33]


@case(SAFE)
def a_last_warp_with_its_own_barriers(t, x):
    s, warp = tw.shared(64, tw.int64), tw.this_warp()
    s[t] = t
    tw.this_block().sync()
    if t < 32:
        for k in range(6):
            total = s[t] + s[t + (32 >> k)]
            warp.sync()
            s[t] = total
            warp.sync()
    assert t != 0 or s[0] == 2016
    return 0


@case(SAFE)
def sibling_groups_with_their_own_trips(t, x):
    s, group = tw.shared(64, tw.int64), tw.this_warp().group_by(4)
    for k in range(x[group.index] % 4):
        s[t] = k + t
        group.sync()
        assert s[t ^ 3] == k + (t ^ 3)
        group.sync()
    tw.this_block().sync()
    return s[63 - t]


@case(SAFE)
def reads_on_both_sides_of_a_narrow_barrier(t, x):
    s = tw.shared(64, tw.int64)
    other = s[t ^ 1]
    tw.this_warp().group_by(4).sync()
    s[t] += other
    return s[t]


@case(SAFE)
def a_loop_that_surely_runs(t, x):
    s, k = tw.shared(64, tw.int64), 0
    s[t] = t
    while True:
        tw.this_block().sync()
        k += 1
        if k >= x[1]:
            break
    return s[63 - t]


@case(SAFE)
def a_long_constant_loop(t, x):
    s = tw.shared(64, tw.int64)
    for k in range(70):
        s[t ^ k % 64] = k
        if k % 2:
            s[t ^ k % 64] += 1
        tw.this_block().sync()
    return 0


@case(SAFE)
def a_vote_of_the_block(t, x):
    s = tw.shared(64, tw.int64)
    s[t] = t
    return s[63 - t] if tw.this_block().any(x[t] == 0) else 0


@pytest.mark.parametrize("fn", RACY)
def test_a_possible_race_is_refused(cpu, fn):
    with pytest.raises(tw.RaceError, match=r"threads \d+ and \d+ may touch"):
        on_threads(fn, 64, DATA)


@pytest.mark.parametrize("fn", SAFE)
def test_a_kernel_without_one_runs(device, fn):
    assert on_threads(fn, 64, DATA).shape == (64,)


def test_the_error_names_both_lines_two_threads_and_the_element(cpu):
    @tw.thread_kernel(threads=128)
    def reverse(y: tw.Out, x: tw.In):
        t, stage = tw.this_block().rank, tw.shared(128, x.dtype)
        stage[t] = x[y.offset[0] + t]
        y[t] = stage[127 - t]

    y = tw.ones(256)
    with pytest.raises(tw.RaceError) as caught:
        reverse(y.partition(128), tw.zeros(256))
    line = reverse.__wrapped__.__code__.co_firstlineno + 3
    assert str(caught.value).split("\n") == [
        "threads 0 and 127 may touch stage[0] with no barrier between them",
        f"  test_races.py:{line}   stage[t] = x[y.offset[0] + t]   thread 0 writes",
        f"  test_races.py:{line + 1}   y[t] = stage[127 - t]           thread 127 reads",
        "Put block.sync() between these lines, where every thread reaches it.",
        "If the threads should touch different elements, check their guards and their loops' bounds instead.",
    ]
    assert caught.value.line == line + 1 and y.numpy().all()


def test_only_one_thread_may_write_an_element_of_an_output(device):
    @tw.thread_kernel(threads=64)
    def first(y: tw.Out, writers: tw.Const):
        if tw.this_block().rank < writers:
            y[0] = 7

    y = tw.zeros(8)
    with pytest.raises(tw.RaceError, match=r"threads 0 and 1 may touch y\[0\]"):
        first(y.partition(4), 64)
    first(y.partition(4), 1)
    assert y.tolist() == [7, 0, 0, 0] * 2


def test_a_stride_that_is_no_power_of_two_is_decided_by_residues(device):
    @tw.thread_kernel(threads=96)
    def number(y: tw.Out):
        for i in range(tw.this_block().rank, y.extent[0], 96):
            y[i] = y.offset[0] + i

    y = tw.zeros(700, tw.int32)
    number(y.partition(500))
    assert y.tolist() == list(range(700))


def test_another_block_size_is_proved_again(cpu):
    @tw.thread_kernel(threads=32)
    def fill(y: tw.Out):
        y[tw.this_block().rank % 32] = 1

    fill(tw.zeros(32).partition(32))
    with pytest.raises(tw.RaceError, match="threads 0 and 32"):
        fill.using(threads=64)(tw.zeros(32).partition(32))


def test_a_proof_past_the_work_limit_is_refused(cpu, monkeypatch):
    def endless(t):
        s = tw.shared(64, tw.int64)
        for i in range(60):
            for j in range(60):
                s[t ^ (i + j) % 64] = i
                tw.this_block().sync()
        return 0

    monkeypatch.setattr(budget, "WORK_LIMIT", 5000)
    with pytest.raises(tw.CompileError, match="work limit of 5,000 steps"):
        on_threads(endless, 64)

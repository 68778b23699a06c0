import numpy as np
import pytest
from support import integers, on_threads

import tilewright as tw

RANKS = np.arange(64)


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16, 32])
def test_every_operation_of_a_warp_group(device, width):
    @tw.thread_kernel(threads=64)
    def everything(out: tw.Out, x: tw.In, far: int):
        group, t = tw.this_warp().group_by(width), tw.this_block().rank
        v = x[t]
        results = (
            *(group.size, group.rank, group.index, group.any(v > 1), group.all(v > 0), group.ballot(v > 1)),
            *(group.match(v), group.broadcast(t, width - 1), group.shuffle(t, v), group.shuffle_xor(t, 1)),
            *(group.shuffle_up(t, 1), group.shuffle_down(t, 3), group.shuffle_up(t, far), group.shuffle_xor(t, -far)),
        )
        for i, result in enumerate(results):
            out[i, t] = result

    x, out = integers(64, low=0, high=4), tw.zeros((14, 64), tw.int64)
    everything(out.partition((14, 64)), tw.tensor(x), -2)
    rank, rows, bits = RANKS % width, x.reshape(-1, width)[RANKS // width], 1 << np.arange(width)

    def source(wanted):
        return np.where((wanted >= 0) & (wanted < width), RANKS - rank + wanted, RANKS)

    expected = [
        *(0 * rank + width, rank, RANKS // width, (rows > 1).any(1), (rows > 0).all(1), (rows > 1) @ bits),
        *((rows == x[:, None]) @ bits, source(0 * rank + width - 1), source(x), source(rank ^ 1)),
        *(source(rank - 1), source(rank + 3), source(rank + 2), source(rank ^ 2)),
    ]
    np.testing.assert_array_equal(out.numpy(), expected)


@pytest.mark.parametrize("threads", [1, 45, 96])
def test_the_operations_of_a_block(device, threads):
    def everything(t, x):
        block = tw.this_block()
        votes = block.any(t == threads - 1) + 2 * block.all(t < threads) + 4 * block.any(t < 0) + 8 * block.all(t > 0)
        return votes + 100 * block.broadcast(t + 1, x[0]) + block.index + block.size - threads

    assert set(on_threads(everything, threads, [threads - 1])) == {3 + 100 * threads}


@pytest.mark.parametrize("dtype", [tw.bool, tw.int8, tw.bfloat16, tw.float64, tw.complex128])
def test_any_type_moves_between_threads(device, dtype):
    x = integers(64, low=-3, high=3).astype(dtype.numpy)
    moved = on_threads(lambda t, x: tw.this_warp().shuffle_xor(x[t], 5), 64, x, dtype)
    told = on_threads(lambda t, x: tw.this_block().broadcast(x[t], 37), 64, x, dtype)
    assert np.array_equal(moved, x[RANKS ^ 5]) and (told == x[37]).all()


def test_sibling_groups_branch_and_loop_apart_and_meet_again(device):
    def apart(t, x):
        group, value = tw.this_warp().group_by(4), t
        for _ in range(x[group.index]):
            value = group.shuffle(value, (group.rank + 1) % 4)
        if group.index % 2:
            value += group.ballot(True)
        return tw.this_warp().shuffle_xor(value, 31)

    trips = integers(16, low=0, high=6)
    own = RANKS // 4 * 4 + (RANKS + trips[RANKS // 4]) % 4 + 15 * (RANKS // 4 % 2)
    assert np.array_equal(on_threads(apart, 64, trips), own[RANKS ^ 31])


def test_the_first_axis_of_a_block_runs_fastest(device):
    @tw.thread_kernel(threads=(3, 5, 2))
    def ranks(out: tw.Out):
        x, y, z = tw.thread_index()
        out[z, y, x] = tw.this_block().rank

    out = tw.zeros((2, 5, 3), tw.int32)
    ranks(out.partition((2, 5, 3)))
    assert np.array_equal(out.numpy().ravel(), np.arange(30))


def test_a_broadcast_from_a_rank_that_does_not_exist_is_a_fault(device):
    with pytest.raises(tw.BoundsError, match="rank 32 is out of range for a group of 32"):
        on_threads(lambda t, x: tw.this_warp().broadcast(t, x[0]), 32, [32])


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda t: tw.this_warp().group_by(3).rank, "Choose from 1, 2, 4, 8, 16, 32"),
        (lambda t: tw.this_warp().group_by(t).rank, "must be a compile-time constant"),
        (lambda t: tw.this_block().shuffle(t, 0), "the block has no attribute `shuffle`"),
        (lambda t: tw.arange(4).sum(), "a thread kernel has no tiles"),
    ],
)
def test_a_misuse_is_explained(cpu, fn, words):
    with pytest.raises(tw.CompileError, match=words):
        on_threads(fn, 32)


def test_a_tile_kernel_has_no_threads(cpu):
    @tw.kernel
    def wrong(y: tw.Out):
        tw.this_block().sync()

    with pytest.raises(tw.CompileError, match="only in a thread kernel"):
        wrong(tw.zeros(4).partition(4))
    with pytest.raises(TypeError, match="tile kernel, so it has no `threads`"):
        wrong.using(threads=32)


@pytest.mark.parametrize("threads", [-1, 0, 2048, (32, 33), (), (-2, -2)])
def test_a_block_size_out_of_range_gives_the_valid_ones(threads):
    with pytest.raises(ValueError, match="from 1 to 1024"):
        tw.thread_kernel(threads=threads)


def test_each_thread_prints_its_own_line(device, capsys):
    def talk(t):
        for k in range(t % 2 + 1):
            print(f"thread {t}", k)
        return 0

    on_threads(talk, 3)
    tw.synchronize()
    assert capsys.readouterr().out == "thread 0 0\nthread 1 0\nthread 1 1\nthread 2 0\n"


def test_the_two_kinds_of_kernel_follow_each_other_in_a_graph(any_device):
    @tw.thread_kernel(threads=128)
    def reverse_blocks(y: tw.Out, x: tw.In):
        block = tw.this_block()
        t, stage = block.rank, tw.shared(128, x.dtype)
        (start,), (n,) = y.offset, y.extent
        if t < n:
            stage[t] = x[start + t]
        block.sync()
        if t < n:
            y[t] = stage[n - 1 - t]

    x, y = tw.arange(200), tw.zeros(200, tw.int64)
    with tw.capture() as graph:
        x += 1
        reverse_blocks(y.partition(128), x)
        y *= 2
    graph.replay()
    graph.replay()
    assert y.tolist() == [2 * (i + 2) for i in (*range(127, -1, -1), *range(199, 127, -1))]

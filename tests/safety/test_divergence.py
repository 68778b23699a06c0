import numpy as np
import pytest
from support import on_threads

import tilewright as tw

DATA = np.array([5, 3, 1, 0, *range(60, 0, -1)])


def sync_if(condition, group=tw.this_block):
    def kernel(t, x):
        if condition(t, x):
            group().sync()
        return 0

    return kernel


def eight():
    return tw.this_warp().group_by(8)


def from_local(t, x):
    own = tw.local(1, tw.int64)
    return own[0] > 0


def trips_taken(t, x):
    k = 0
    while k < x[t]:
        k += 1
    return k > 2


def chosen_by_data(t, x):
    k = 1
    if x[t] > 3:
        k = 2
    return k > 1


def counter(t, x):
    return tw.shared(1, tw.types.atomic(tw.int32, "block")).load(0) > 0


def after_a_return(t, x):
    if t >= x[4]:
        return 0
    tw.this_block().sync()
    return 1


def after_a_continue(t, x):
    for k in range(4):
        if t == k:
            continue
        tw.this_block().sync()
    return 0


def before_a_break(t, x):
    for _ in range(x[0]):
        tw.this_block().sync()
        if x[t] > 3:
            break
    return 0


def in_a_strided_loop(t, x):
    for _ in range(t, x[4], 64):
        tw.this_block().sync()
    return 0


def on_both_sides(t, x):
    if t < 32:
        tw.this_block().sync()
    else:
        tw.this_block().sync()
    return 0


def clearing_in_a_divergent_loop(t, x):
    total = 0
    for _ in range(x[t]):
        total += tw.shared(1, tw.int64)[0]
    return total


@pytest.mark.parametrize(
    "fn",
    [
        sync_if(lambda t, x: t < 32),
        sync_if(lambda t, x: t < 16, tw.this_warp),
        sync_if(lambda t, x: x[t] > 0, eight),
        sync_if(lambda t, x: x[t // 32] > 0),
        sync_if(lambda t, x: x[t // 4] > 0, eight),
        sync_if(lambda t, x: tw.this_warp().any(x[t] > 9)),
        sync_if(lambda t, x: eight().broadcast(x[t], 0) > 0, tw.this_warp),
        sync_if(lambda t, x: tw.this_warp().shuffle_xor(x[t], 1) > 0, eight),
        sync_if(lambda t, x: (x[0] + t) // 32 > 0, tw.this_warp),
        sync_if(lambda t, x: tw.coop.scan(tw.this_block(), 1, "sum") > 0),
        sync_if(lambda t, x: tw.coop.reduce(tw.this_block(), 1, lambda a, b: a + b + t) > 0),
        *map(sync_if, (from_local, trips_taken, chosen_by_data, counter)),
        after_a_return,
        after_a_continue,
        before_a_break,
        in_a_strided_loop,
        on_both_sides,
        clearing_in_a_divergent_loop,
        lambda t, x: tw.coop.reduce(tw.this_warp(), t, "sum") if t < 16 else 0,
        lambda t, x: tw.coop.load(tw.this_warp(), x, 1)[0] if t % 2 else 0,
    ],
)
def test_an_operation_that_only_some_members_may_reach_is_refused(cpu, fn):
    with pytest.raises(tw.DivergenceError, match="only some members"):
        on_threads(fn, 64, DATA)


@pytest.mark.parametrize(
    "fn",
    [
        lambda t, x: tw.this_warp().broadcast(t, t % 2),
        lambda t, x: tw.coop.load(eight(), x, 1, offset=t % 2)[0],
        lambda t, x: tw.coop.load(eight(), x, 1, valid=x[t], default=0)[0],
        lambda t, x: tw.coop.load(tw.this_block(), x, 1, valid=3, default=tw.this_warp().index)[0],
    ],
)
def test_an_argument_that_members_may_disagree_on_is_refused(cpu, fn):
    with pytest.raises(tw.DivergenceError, match="may differ between the members"):
        on_threads(fn, 64, DATA)


def test_what_is_uniform_may_steer_a_group(device):
    def steered(t, x):
        block, warp, taken = tw.this_block(), tw.this_warp(), 0
        for condition, group in (
            (x[0] > 0 and x[x[1]] == 0, block),
            (block.any(x[t] == 0) and block.all(x[t] < 99), block),
            (block.broadcast(x[t], 1) == 3, block),
            (tw.coop.reduce(block, x[t] * 0.5, "max") == 30, block),
            (t < 32, warp),
            (x[warp.index] > 4, warp),
            ((x[0] * 64 + t) // 32 % 2 == 0, warp),
            (warp.ballot(x[t] == 0) != 0, warp),
            (tw.coop.reduce(eight(), t, "min") < 32, eight()),
        ):
            if condition:
                taken += tw.coop.reduce(group, 1, "sum")
        for _ in range(t, 256, 64):
            block.sync()
        return taken

    assert on_threads(steered, 64, DATA).tolist() == [4 * 64 + 4 * 32 + 8] * 32 + [4 * 64] * 32


def test_a_warp_group_needs_all_its_members(device):
    with pytest.raises(tw.DivergenceError, match="in a block of 45 the last group has 13"):
        on_threads(lambda t: tw.this_warp().shuffle_xor(t, 1), 45)
    swapped = on_threads(lambda t: tw.this_warp().group_by(4).shuffle_xor(t, 1) if t < 44 else t, 45)
    assert swapped.tolist() == [t ^ 1 for t in range(44)] + [44]


def test_the_error_says_where_threads_part(cpu):
    with pytest.raises(tw.DivergenceError, match=r"`block.sync`: they may part at line \d+, `if t >= x\[4\]:`"):
        on_threads(after_a_return, 64, DATA)
    with pytest.raises(tw.DivergenceError, match="thread 0 may, and thread 32 does not"):
        on_threads(on_both_sides, 64, DATA)


def with_a_barrier(t, x):
    block, total = tw.this_block(), 0
    while not block.all(total > 0):  # the failed load gives zero for ever
        total += x[t + 1] + (t < 63)
        block.sync()
    return total


def before_a_barrier(t, x):
    while True:
        seen = x[t + 1] + (t < 63)
        if seen:
            break
    return tw.coop.reduce(tw.this_block(), seen, "sum")


def awaited_by_another(t, x):
    flag = tw.shared(1, tw.types.atomic(tw.int64, "block"))
    if t == 63:
        flag.store(x[x[4] - 59] + 9, 1)
    while flag.load(0) == 0:
        pass
    return 0


@pytest.mark.parametrize("fn", [with_a_barrier, before_a_barrier, awaited_by_another])
def test_a_fault_in_one_thread_does_not_hang_a_loop(device, fn):
    @tw.thread_kernel(threads=64)
    def hidden(y: tw.Out, x: tw.In):
        t = tw.this_block().rank
        y[t] = fn(t + x[3], x) if fn is not awaited_by_another else fn(t, x)

    y = tw.zeros(64, tw.int64)
    with pytest.raises(tw.BoundsError, match="thread 63"):
        hidden(y.partition(64), tw.tensor(DATA))
        y.numpy()
    assert on_threads(lambda t: t, 2).tolist() == [0, 1]

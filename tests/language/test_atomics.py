import numpy as np
import pytest
from support import integers, on_threads

import tilewright as tw

INTEGERS = [tw.int32, tw.uint32, tw.int64, tw.uint64]
FLOATS = [tw.float16, tw.bfloat16, tw.float32, tw.float64]
MEANINGS = {
    "add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, "exchange": lambda old, new: new,
    "and_": np.bitwise_and, "or_": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
ORDERS = ("relaxed", "acquire", "release", "acq_rel", "seq_cst")


@tw.types.struct(align=8)
class Pair:
    a: tw.int16
    b: tw.float32


@tw.thread_kernel(threads=40)
def every_update(olds: tw.Out, cells: tw.Atomic, x: tw.In, names: tw.Const, shared: tw.Const):
    block, t = tw.this_block(), tw.this_block().rank
    target = tw.shared((len(names), 2), tw.types.atomic(x.dtype, "block")) if shared else cells
    for i, name in enumerate(names):
        if shared and t < 2:
            target.store((i, t), cells.load((i, t)))
        block.sync()
        olds[i, t] = getattr(target[i], name)(t % 2, x[t], order=ORDERS[i % 5])
        block.sync()
        if shared and t < 2:
            cells.store((i, t), target.load((i, t)))


@pytest.mark.parametrize("shared", [False, True], ids=["global", "shared"])
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_updates_act_one_after_another_and_give_the_old_value(every_target, dtype, shared):
    names = tuple(MEANINGS)[: 5 if dtype.is_float else 8]
    x = integers(40, low=-5 * (dtype.kind != "uint"), high=7).astype(dtype.numpy)
    cells, olds = tw.full((len(names), 2), 3, dtype), tw.zeros((len(names), 40), dtype)
    every_update(olds.partition(olds.shape), cells, tw.tensor(x), names, shared)
    for name, old, final in zip(names, olds.numpy(), cells.numpy(), strict=True):
        for cell in range(2):
            # Every value that the cell ever held was either seen by the next update, or is the last.
            made = MEANINGS[name](old[cell::2], x[cell::2])
            assert sorted([3, *made.tolist()]) == sorted([*old[cell::2].tolist(), final[cell].item()]), name


@tw.thread_kernel(threads=64)
def adds_again_and_again(total: tw.Atomic, x: tw.In, n: int):
    block, cell = tw.this_block(), tw.shared(1, tw.types.atomic(x.dtype, "block"))
    own = x[block.rank]
    for _ in range(n % 4):
        cell.add(0, own)
    block.sync()
    if block.rank == 0:
        total.store(0, cell.load(0))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_a_loop_of_one_shared_update_loses_none(device, dtype):
    total, x = tw.zeros(1, dtype), np.arange(64) % 2
    adds_again_and_again.using(grid=1)(total, tw.tensor(x, dtype), 3)
    assert total.numpy()[0] == 3 * x.sum()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_extremes_keep_a_nan(device, dtype):
    @tw.thread_kernel(threads=3)
    def extremes(cells: tw.Atomic, x: tw.In):
        cells.min(0, x[tw.this_block().rank])
        cells.max(1, x[tw.this_block().rank])

    cells = tw.zeros(2, dtype)
    extremes.using(grid=1)(cells, tw.tensor([-1, np.nan, 2], dtype))
    assert np.isnan(cells.numpy().astype(np.float64)).all()


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
@pytest.mark.parametrize("scope", ["device", "system"])
def test_compare_exchange_has_exactly_one_winner(device, dtype, scope):
    @tw.thread_kernel(threads=33)
    def contend(seen: tw.Out, cell: tw.Atomic):
        t = tw.this_block().rank
        seen[t] = cell.compare_exchange(1, 0, seen.offset[0] + t + 1, order="seq_cst")

    seen, cell = tw.zeros(66, dtype), tw.zeros(3, dtype).into_atomic(scope)
    contend(seen.partition(33), cell)
    (winner,) = np.flatnonzero(seen.numpy() == 0)
    assert cell.into_plain().tolist() == [0, winner + 1, 0] and set(seen.tolist()) == {0, winner + 1}


@pytest.mark.parametrize("dtype", [tw.bool, tw.uint8, tw.float8_e5m2, tw.int16, tw.char, tw.complex64, Pair], ids=str)
def test_loads_and_stores_take_any_small_aligned_type(device, dtype):
    @tw.thread_kernel(threads=3)
    def scatter(back: tw.Out, cells: tw.Atomic, x: tw.In):
        t = tw.this_block().rank
        for order in ("relaxed", "release", "seq_cst"):
            cells.store(2 - t, x[t], order=order)
        for order in ("relaxed", "acquire", "seq_cst"):
            back[t] = cells.load(2 - t, order=order)

    values = {tw.char: list("aé😀"), Pair: [(1, 2.0), (-3, 4.0), (5, 0.5)]}.get(dtype, [1, 0, 0])
    x, cells, back = tw.tensor(values, dtype), tw.zeros(3, dtype), tw.zeros(3, dtype)
    scatter(back.partition(3), cells, x)
    assert back.tolist() == x.tolist() == cells.tolist()[::-1]


def test_a_lock_excludes_the_threads_of_a_warp_and_of_other_blocks(device):
    @tw.thread_kernel(threads=34)
    def locked(cells: tw.Atomic):
        while cells.compare_exchange(0, 0, 1, order="acquire") != 0:
            pass
        cells.store(1, cells.load(1) + 1)
        cells.store(0, 0, order="release")
        tw.this_block().sync()

    cells = tw.zeros(2, tw.int32)
    locked.using(grid=2)(cells)
    assert cells.tolist() == [0, 68]


def test_a_thread_may_wait_for_one_that_comes_later(device):
    def relay(t):
        baton = tw.shared(1, tw.types.atomic(tw.int64, "block"))
        if t % 16 == 0:
            while baton.load(0, order="acquire") != 3 - t // 16:
                pass
            baton.add(0, 1, order="release")
        return tw.coop.reduce(tw.this_block(), t, "max") + baton.load(0)

    assert set(on_threads(relay, 64)) == {67}


@tw.kernel(ordered=True)
def chained_tiles(y: tw.Out, x: tw.In, ready: tw.Atomic, carried: tw.Atomic):
    (b,), own = y.index, x.load_like(y).cumsum()
    before = 0
    if b > 0:
        while ready.load(b - 1, order="acquire") == 0:
            pass
        before = carried.load(b - 1)
    carried.store(b, before + own[-1])
    ready.store(b, 1, order="release")
    y.store(own + before)


def test_ordered_blocks_wait_for_lower_ones(device):
    blocks = {"cuda": 20_000, "cpu": 150}.get(device, 3)
    x = integers(256 * blocks - 9)
    y, given = tw.zeros(x.shape, tw.int32), tw.tensor(x)
    for _ in range(2):
        chained_tiles(y.partition(256), given, tw.zeros(blocks, tw.int32), tw.zeros(blocks, tw.int32))
        assert np.array_equal(y.numpy(), x.cumsum())


def test_ordered_launches_run_side_by_side_on_streams_and_in_graphs(real_device):
    blocks = 3000 if real_device == "cuda" else 5
    x, ys = tw.ones(256 * blocks, tw.int32), [tw.zeros(256 * blocks, tw.int32) for _ in range(4)]
    state = tw.zeros((4, 2, blocks), tw.int32)
    with tw.capture() as graph:
        state[:2] = 0
        for i in (0, 1):
            chained_tiles(ys[i].partition(256), x, state[i, 0], state[i, 1])
    for i in (2, 3):
        graph.replay()
        with tw.Stream():
            chained_tiles(ys[i].partition(256), x, state[i, 0], state[i, 1])
    assert all(np.array_equal(y.numpy(), np.arange(256 * blocks) + 1) for y in ys)


def test_a_fault_does_not_leave_later_blocks_waiting(device):
    @tw.kernel(ordered=True)
    def relay(flags: tw.Atomic, places: tw.In):
        (b,) = tw.block_index()
        while b > 0 and flags.load(b - 1) == 0:
            pass
        flags.store(places[b], 1)

    with pytest.raises(tw.BoundsError, match="index 9"):
        relay.using(grid=3)(tw.zeros(3, tw.int32), tw.tensor([9, 1, 2]))
        tw.synchronize()


@pytest.mark.parametrize("warps", [None, 4])
def test_a_tile_kernel_performs_each_operation_once(device, warps):
    @tw.kernel
    def count(olds: tw.Out, bins: tw.Atomic, blocks: tw.Atomic, x: tw.In):
        values = x.load_like(olds)
        olds.store(bins.add((values % 2, values), 1, mask=olds.valid) + 1000 * (blocks.add(0, 1) < 3))
        blocks.max(1 + tw.arange(2), values.max())

    x, olds, bins, blocks = (
        integers(40, low=0, high=5),
        tw.zeros(40, tw.int32),
        *(tw.zeros(s, tw.int32) for s in ((2, 5), 3)),
    )
    count.using(warps=warps)(olds.partition(16), bins, blocks, tw.tensor(x))
    assert np.array_equal(bins.numpy().sum(axis=0), np.bincount(x)) and blocks.tolist() == [3, 4, 4]
    assert all(sorted(olds.numpy()[x == v] - 1000) == list(range((x == v).sum())) for v in range(5))


def test_a_block_s_own_atomics_happen_in_program_order(device):
    @tw.kernel
    def through(y: tw.Out, cells: tw.Atomic):
        cells.tiles(1024).store(0, tw.arange(1024))
        cells.add(1023 - tw.arange(1024), 1)
        y.store(cells.tiles(1024).load(0) + cells.load(1023))

    y = tw.zeros(1024, tw.int32)
    through(y.partition(1024), tw.zeros(1024, tw.int32))
    assert np.array_equal(y.numpy(), np.arange(1024) + 1025)


@pytest.mark.parametrize("dtype", [tw.int64, *FLOATS], ids=str)
@pytest.mark.parametrize("columns", [slice(0, 48), slice(0, 45), slice(1, 46)], ids=str)
def test_whole_tiles_are_added_and_clipped(every_target, dtype, columns):
    @tw.kernel
    def accumulate(total: tw.Atomic, x: tw.In):
        k, j = tw.block_index()
        total.tiles((8, 32)).add((0, j), x[k].tiles((8, 32))[0, j])

    x, total = integers(3, 7, 48, low=-4, high=5), tw.ones((8, 64), dtype)
    accumulate.using(grid=(3, 2))(total[:7, columns], tw.tensor(x, dtype))
    expected = np.ones((8, 64))
    expected[:7, columns] += x.sum(axis=0)[:, : columns.stop - columns.start]
    assert np.array_equal(total.numpy().astype(np.float64), expected)


def test_an_index_out_of_range_touches_nothing(device):
    @tw.kernel
    def scatter(cells: tw.Atomic, places: tw.In):
        cells.store(places.load(0, 4), 1)

    whole = tw.zeros(12, tw.int32)
    with pytest.raises(tw.BoundsError, match="index -1 is out of range"):
        scatter.using(grid=1)(whole[4:8], tw.tensor([0, -1, 1, 2]))
        tw.synchronize()
    assert not whole[:4].numpy().any()


@tw.kernel
def apply(cells: tw.Atomic, x: tw.In, fn: tw.Const):
    fn(cells)


@pytest.mark.parametrize(
    ("dtype", "fn", "words"),
    [
        (tw.int8, lambda c: c.add(0, 1), "takes int32, uint32, .*, not int8"),
        (tw.float32, lambda c: c.xor(0, 1), "takes int32, uint32, int64, uint64, not float32"),
        (tw.int32, lambda c: c.add(0, 0.5), "does not convert"),
        (tw.int32, lambda c: c.load(0, order="release"), "Choose from 'relaxed', 'acquire', 'seq_cst'"),
        (tw.int32, lambda c: c.store(0, 1, order="acq_rel"), "Choose from 'relaxed', 'release', 'seq_cst'"),
        (tw.int32, lambda c: c[0], "a subscript cannot read it"),
    ],
)
def test_a_misuse_is_explained(cpu, dtype, fn, words):
    with pytest.raises(tw.CompileError, match=words):
        apply.using(grid=1)(tw.zeros(4, dtype), None, fn)


def test_an_atomic_argument_is_owned_like_an_output(any_device):
    def bump(cells):
        cells.add(0, 1)

    launch, cells = apply.using(grid=1), tw.zeros(4, tw.int32)
    launch(cells, None, bump)
    for wrong, other in ((cells, cells), (cells[:1].broadcast_to(4), None)):
        with pytest.raises(tw.OwnershipError):
            launch(wrong, other, bump)
    alias = cells.share()
    with pytest.raises(tw.OwnershipError, match="shared"):
        launch(cells, None, bump)
    for wrong, words in (
        (tw.zeros(4, tw.int32).into_atomic("block"), "only within a block"),
        (tw.zeros(4, tw.complex128), "cannot be atomic"),
        (tw.zeros(4).partition(4), "pass a whole tensor"),
        (3, "pass a whole tensor"),
    ):
        with pytest.raises(TypeError, match=words):
            launch(wrong, None, bump)
    assert alias.tolist() == [1, 0, 0, 0]

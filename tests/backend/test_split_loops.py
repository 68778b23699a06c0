"""A loop that only accumulates is split among blocks."""

import pickle

import kernels
import numpy as np
import pytest
from support import integers, launch_saying, normal, whole_numbers

import tilewright as tw
from tilewright.abi import COUNTERS, Split
from tilewright.backends.cuda.emit.parts import PartCombiner
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.compiler.artifact import BlockShape
from tilewright.simulator.errors import MachineError
from tilewright.simulator.machine import hardware, run

SPLIT = "is split among"


@pytest.mark.parametrize(
    ("shape", "piece", "parts"),
    [
        ((64, 32, 300), (64, 32), 3),
        ((128, 40, 200), (64, 24), 2),  # clusters, and padding
        ((192, 40, 100), (192, 40), 2),  # three warpgroups
        ((80, 16, 100), (16, 16), 7),  # a whole wave first, and more parts than trips
    ],
)
def test_a_split_product(every_target, shape, piece, parts):
    (m, n, k), c = shape, tw.zeros(shape[:2])
    (a, x), (b, y) = whole_numbers(m, k), whole_numbers(k, n)
    for _ in range(2):
        launch_saying(kernels.matmul.using(split=parts), c.partition(piece), a, b, 32, says=[f"{SPLIT} {parts} blocks"])
        np.testing.assert_array_equal(c.numpy(), x @ y)


@tw.kernel
def statistics(y: tw.Out, x: tw.In, start: int, stop: int, STEP: tw.Const):
    if y.index[0] == 1:
        return
    total, low, high = y.load()[0].astype(tw.float64), tw.full(32, 99, tw.int8), tw.full(32, -99.0)
    count, mixed, seen, offsets = 5, tw.full(32, 6), tw.zeros(32, tw.bool), tw.arange(32)
    for _ in range(start, stop, STEP):
        row = x.gather(offsets)
        offsets += 32
        if row.sum() % 3 == 0:
            total -= row
            count += 1
        for scale in range(1, 3):
            total += row * scale
        low, high = tw.minimum(low, row.astype(tw.int8)), tw.maximum(row.astype(tw.float32), high)
        mixed, seen = mixed ^ row, seen | (row == 9)
    parts = total, low, high, mixed, seen, tw.full(32, count), total * 2, total - total.max()
    y.store(tw.stack([part.astype(tw.int32) for part in parts]))


@pytest.mark.parametrize(("start", "stop", "step"), [(0, 11, 1), (40, 5, -3), (3, 3, 1), (2**63 - 12, 2**63 - 1, 4)])
def test_every_kind_of_sum(device, start, stop, step):
    x, first = integers(12, 32), integers(24, 32, seed=1)
    y, rows = tw.tensor(first), x[: len(range(start, stop, step))]
    launch_saying(
        statistics.using(split=3), y.partition((8, 32)), tw.tensor(x.ravel()), start, stop, step, says=[SPLIT]
    )
    taken = rows[rows.sum(1) % 3 == 0]
    expected = first.copy()
    for top in (0, 16):
        total = first[top] + 3 * rows.sum(0) - taken.sum(0)
        extremes = rows.min(0, initial=99), rows.max(0, initial=-99)
        bits = 6 ^ np.bitwise_xor.reduce(rows), (rows == 9).any(0)
        expected[top : top + 8] = total, *extremes, *bits, np.full(32, 5 + len(taken)), total * 2, total - total.max()
    np.testing.assert_array_equal(y.numpy(), expected)


@tw.kernel
def row_sums(y: tw.Out, x: tw.In, lengths: tw.In, WIDTH: tw.Const = 1024):
    (row,), total = y.index, tw.zeros(WIDTH)
    for start in range(0, x.shape[1] if lengths is None else lengths[row], WIDTH):
        total += x[row].load(start, WIDTH)
    y.store(total.sum(keepdims=True))


def test_a_long_loop_of_few_pieces_is_split_with_no_hint(device):
    x, y = integers(1, 64 * 1024, dtype=np.float32), tw.zeros(1)
    launch_saying(row_sums, y.partition(1), tw.tensor(x), None, says=["the loop of each piece is split"])
    assert y.tolist() == x.sum(1).tolist()


def test_each_piece_uses_the_blocks_that_its_own_trips_pay_for(device):
    x, y, lengths = integers(2, 64 * 1024, dtype=np.float32), tw.zeros(2), [2048, 64 * 1024]
    launch_saying(row_sums, y.partition(1), tw.tensor(x), tw.tensor(lengths), says=["as its trips pay for"])
    assert y.tolist() == [row[:length].sum() for row, length in zip(x, lengths, strict=True)]


@tw.kernel
def triangular(c: tw.Out, a: tw.In, b: tw.In):
    (i, j), acc = c.index, tw.zeros(c.shape)
    for k in range(2 * i + 1):
        acc += a.tiles((64, 32))[i, k] @ b.tiles((32, 16))[k, j]
    c.store(acc)


def test_pieces_that_are_taken_on_demand(every_target):
    (a, x), (b, y), c = whole_numbers(192, 160), whole_numbers(160, 32), tw.zeros((192, 32))
    launch_saying(triangular.using(split=3), c.partition((64, 16)), a, b, says=[SPLIT, "on demand"])
    np.testing.assert_array_equal(c.numpy(), (x * (np.arange(160) // 32 <= np.arange(192)[:, None] // 64 * 2)) @ y)


def test_a_fault_in_any_part_is_reported_and_spoils_no_later_launch(device):
    (a, x), (b, y), c = whole_numbers(128, 96), whole_numbers(96, 16), tw.zeros((128, 16))

    @tw.kernel
    def chosen(c: tw.Out, a: tw.In, b: tw.In, steps: tw.In):
        acc = tw.zeros(c.shape)
        for k in range(3):
            acc += a.tiles((64, 32))[c.index[0], steps[k]] @ b.tiles((32, 16))[k, 0]
        c.store(acc)

    with pytest.raises(tw.BoundsError):
        chosen.using(split=3)(c.partition((64, 16)), a, b, tw.tensor([0, 1, 7]))
        tw.synchronize()
    chosen.using(split=3)((c := tw.zeros((128, 16))).partition((64, 16)), a, b, tw.tensor([0, 1, 2]))
    np.testing.assert_array_equal(c.numpy(), x @ y)


@pytest.fixture
def emulated_sum(device):
    """Gives a function that sums random floats in four parts."""
    if not device.startswith("sm_"):
        pytest.skip("this steers the emulator")

    def launch():
        y = tw.zeros(1)
        tw.kernel(row_sums.__wrapped__).using(split=4)(y.partition(1), normal(1, 8192)[0], None)
        return y.item()

    return launch


def test_the_bits_are_the_same_whichever_block_finishes(emulated_sum, monkeypatch):
    sums, arrivals, run_cluster, synchronise = set(), [], run._run_cluster, hardware.Workspace.synchronise
    monkeypatch.setattr(
        hardware.Workspace, "synchronise", lambda *args: arrivals.append(args[-1]) or synchronise(*args)
    )
    for order, count in [((0, 1, 2, 3), 3), ((3, 2, 1, 0), 4), ((0, 3, 2, 1), 4)]:  # block 3 is the owner
        monkeypatch.setattr(run, "_run_cluster", lambda *args, order=order: run_cluster(*args[:2], order[args[2]]))
        sums.add(emulated_sum())
        assert arrivals.count("acq_rel") == count
        arrivals.clear()
    assert len(sums) == 1 and sums.pop() == pytest.approx(normal(1, 8192)[1].sum(), abs=1e-3)


@pytest.mark.parametrize("lost", ["acquire", "acq_rel", "barrier", "store"])
def test_the_emulator_finds_a_broken_handover(emulated_sum, monkeypatch, lost):
    counter, hand_over = PartCombiner._counter, PartCombiner._hand_over

    def weakened(self, operation, order, *rest, **options):
        return counter(
            self, "load" if operation == lost else operation, "relaxed" if order == lost else order, *rest, **options
        )

    def with_no_barrier(*args):
        with monkeypatch.context() as patch:
            patch.setattr(ThreadBuilder, "barrier", lambda *args: None)
            return hand_over(*args)

    monkeypatch.setattr(
        PartCombiner, *(("_hand_over", with_no_barrier) if lost == "barrier" else ("_counter", weakened))
    )
    with pytest.raises(MachineError, match="workspace"):
        emulated_sum()


def loop_with(trip, dtype=tw.float32, after=lambda total, x: total):
    @tw.kernel
    def kernel(y: tw.Out, x: tw.In):
        total, other = tw.zeros((16, 16), dtype), tw.zeros((16, 16), dtype)
        for k in range(x.shape[0]):
            total, other = trip(total, other, x.load((k, 0), (16, 16)).astype(dtype), y)
        y.store(after(total + other, x))

    return kernel


@tw.kernel
def stopping(y: tw.Out, x: tw.In):
    total = tw.zeros((16, 16))
    for k in range(x.shape[0]):
        total += x.load((k, 0), (16, 16))
        if x[k, 0] > 0:
            break
    y.store(total)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (loop_with(lambda a, b, t, y: (a * 0.5 + t, b + t)), "besides adding to it"),
        (loop_with(lambda a, b, t, y: (t - a, b + t)), "besides adding to it"),
        (loop_with(lambda a, b, t, y: (a + a, b + t)), "besides adding to it"),
        (loop_with(lambda a, b, t, y: (a + t, b + a.max())), "besides adding to it"),
        (loop_with(lambda a, b, t, y: (tw.where(t > 0, a + t, t), b + t)), "besides adding to it"),
        (loop_with(lambda a, b, t, y: (tw.maximum(a + t, 0), b + t)), "not just a sum"),
        (loop_with(lambda a, b, t, y: (b + t, a + t)), "not just a sum"),
        (loop_with(lambda a, b, t, y: (a + t if t.max() > 0 else t, b + t)), "not just a sum"),
        (loop_with(lambda a, b, t, y: (t, b + t)), "not just a sum"),
        (loop_with(lambda a, b, t, y: (a + t, b + t), tw.bfloat16), "carries a bfloat16 value"),
        (loop_with(lambda a, b, t, y: (y.store(t), a + t, b)[1:]), "writes or prints before"),
        (loop_with(lambda a, b, t, y: (a + t, b), after=lambda a, x: a @ x.load((0, 0), a.shape)), "a product follows"),
        (stopping, "may end early"),
    ],
)
def test_what_is_not_split(nvrtc, kernel, reason):
    text = kernel.using(split=2).explain(tw.zeros((16, 16)).partition((16, 16)), tw.zeros((64, 16)))
    assert reason in text.partition("no loop is split among blocks: ")[2]


@pytest.mark.parametrize(
    ("m", "k", "hint", "says"),
    [
        (1024, 8192, None, "the loop of each piece is split among 4 blocks"),
        (4352, 8192, None, "the loop of each of the last 4 pieces is split"),
        (1024, 8192, 1, "the hint is 1"),
        (1024, 256, None, "its trips are too few"),
        (4096, 8192, None, "the pieces keep enough of the GPU busy"),
    ],
)
def test_the_choice(nvrtc, m, k, hint, says):
    c, a, b = (tw.zeros(shape, tw.bfloat16) for shape in [(m, 1024), (m, k), (k, 1024)])
    kernel, args = kernels.matmul.using(split=hint), (c.partition((128, 256)), a, b)
    compiled = kernel.compile(*args)
    assert says in kernel.explain(*args) and not compiled.spills and "C75" not in compiled.log
    assert (compiled == kernels.matmul.using(split=1).compile(*args)) == ("is split" not in says)


def test_the_number_of_parts_compiles_nothing_new(nvrtc):
    kernel, args = tw.kernel(row_sums.__wrapped__), (tw.zeros(1).partition(1), tw.zeros((1, 9)), None)
    assert (
        kernel.using(split=2)._choice(args, {}, None)[1].variant
        is kernel.using(split=9)._choice(args, {}, None)[1].variant
    )


def test_the_hint_is_checked_pickled_and_tuned(cpu):
    with pytest.raises(ValueError, match="`split` must be a positive integer"):
        row_sums.using(split=0)
    assert pickle.loads(pickle.dumps(row_sums.using(split=3))) is row_sums.using(split=3)
    tuned = tw.autotune(split=[2, 1])(row_sums)
    assert tuned.best(tw.zeros(1).partition(1), tw.zeros((1, 9)), None) == {"split": 2}


def test_the_workspace_is_bounded():
    block = BlockShape(384, 0, cluster=2, pieces_per_block=1, resident=True, slot_bytes=128 << 10)
    assert block.deal(164, 132, Split(9, 132, is_forced=False)) == (132, 132, 4, 4 * COUNTERS + (16 << 20))
    assert block.deal(100, 132, Split(999, 132, is_forced=True)).parts == 5


@tw.kernel
def centred_column_sums(y: tw.Out, x: tw.In):
    total = tw.zeros(y.shape)
    for i in range(x.shape[0]):
        total += x[i].load(y.offset[0], y.shape)
    y.store(total - total.max())


def test_the_parts_of_small_pieces_share_a_block(device):
    xs, y = integers(300, 32, dtype=np.float32), tw.zeros(32)
    launch_saying(centred_column_sums, y.partition(32), tw.tensor(xs), says=[SPLIT])
    np.testing.assert_array_equal(y.numpy(), xs.sum(0) - xs.sum(0).max())


def test_a_large_sum_spreads_over_a_cluster_instead(nvrtc):
    args = tw.zeros(65536).partition(65536), tw.zeros((1, 65536)).broadcast_to((4096, 65536))
    assert "its tiles spread over a cluster instead" in centred_column_sums.explain(*args, target="sm_90a")

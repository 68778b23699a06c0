import inspect

import numpy as np
import pytest
from kernels import add, matmul
from support import python

import tilewright as tw


@tw.kernel
def run(out: tw.Out, x: tw.In, idx: tw.In, n: int, body: tw.Const):
    out.store(body(x, idx, n, out.index[0]))


def launch(body, idx=(0,), n=0, blocks=1, x=None):
    out = tw.full(blocks, -1.0)
    run(out.partition(1), tw.arange(8.0) if x is None else x, tw.tensor(idx, tw.int32), n, body)
    return out


def from_minus_two(x, idx, n, block):
    total = 0.0
    for i in range(-2, n):
        total += x[i]
    return total


def one_too_far(x, idx, n, block):
    total = 0.0
    for i in range(x.shape[0] + 1):
        if i % 2 == 0:
            total += x[i]
    return total


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x, idx, n, block: x[-1], "index -1 .* size 8"),
        (from_minus_two, "index -2 .* size 8"),
        (one_too_far, "index 8 .* size 8"),
        (lambda x, idx, n, block: x[block * 4], r"index 8 .* size 8 \(block 2\)"),
        (lambda x, idx, n, block: x[2 : n + 6][0], "slice bound 9 .* size 8"),
        (lambda x, idx, n, block: x[:-1][0], "slice bound -1"),
        (lambda x, idx, n, block: x[2:5][n], "index 3 .* size 3"),
        (lambda x, idx, n, block: x.tiles(4)[block].sum(), "tile index 2 .* 2 tiles"),
        (lambda x, idx, n, block: x.gather(tw.arange(8) + n).sum(), "index 8 "),
    ],
)
def test_a_certain_fault_raises_at_the_launch_with_nothing_written(device, body, words):
    out = tw.full(3, -1.0)
    with pytest.raises(tw.BoundsError, match=words):
        run(out.partition(1), tw.arange(8.0), None, 3, body)
    assert out.tolist() == [-1] * 3


def indirect(x, idx, n, block):
    return x[idx[block]]


def test_a_fault_on_the_device_names_its_place_and_the_next_kernel_runs(device):
    out = launch(indirect, idx=[0, 7, 8, 1], blocks=4)
    with pytest.raises(tw.BoundsError, match=r"index 8 .* size 8 \(block 2\)") as caught:
        tw.synchronize()
    assert caught.value.line == inspect.getsourcelines(indirect)[1] + 1 and isinstance(caught.value, IndexError)
    assert "return x[idx[block]]" in str(caught.value) and "called from" in str(caught.value)
    assert launch(indirect, idx=[3]).item() == 3
    for _ in range(2):
        with pytest.raises(tw.BoundsError):
            out.numpy()


def test_what_is_computed_from_a_fault_raises_until_it_is_overwritten(device):
    clean, derived, healed = tw.ones(2), tw.zeros(2), tw.zeros(2)
    bad = launch(indirect, idx=[0, 99], blocks=2)
    with pytest.raises(tw.BoundsError):
        add(derived.partition(2), bad, clean)
        tw.synchronize()
    add(derived.partition(2), bad, clean)
    add(healed.partition(2), derived, clean)
    healed[0] = 5
    for damaged in (bad, derived, healed, derived.copy(), bad[1:]):
        with pytest.raises(tw.BoundsError):
            damaged.numpy()
    add(healed.partition(2), clean, clean)
    bad[...] = 3
    assert (clean.tolist(), healed.tolist(), bad.tolist()) == ([1, 1], [2, 2], [3, 3])


def test_two_faults_in_flight_both_leave_their_mark(gpu):
    x, idx, outs = tw.arange(8.0), tw.tensor([99], tw.int32), [tw.zeros(1) for _ in range(3)]
    run(outs[0].partition(1), x, tw.zeros(1, tw.int32), 0, indirect)
    big = tw.zeros((8192, 8192))
    matmul(tw.zeros((8192, 8192)).partition((64, 64)), big, big)  # holds the stream back
    for out in outs[1:]:
        run(out.partition(1), x, idx, 0, indirect)
    with pytest.raises(tw.BoundsError):
        tw.synchronize()
    assert outs[0].item() == 0
    for out in outs[1:]:
        with pytest.raises(tw.BoundsError):
            out.item()


def test_more_checked_launches_than_there_are_report_slots(gpu):
    x, good, out = tw.arange(8.0), tw.tensor([2], tw.int32), tw.zeros(1)
    for _ in range(9000):
        run(out.partition(1), x, good, 0, indirect)
    assert out.item() == 2
    with pytest.raises(tw.BoundsError):
        launch(indirect, idx=[8]).item()


def test_a_fault_damages_only_the_view_that_was_written(device):
    whole = tw.ones(4)
    run(whole[::2].partition(1), tw.arange(8.0), tw.tensor([0, -1]), 0, indirect)
    with pytest.raises(tw.BoundsError):
        whole.numpy()
    assert whole[1::2].tolist() == [1, 1]
    whole[::2] = 0
    assert whole.tolist() == [0, 1, 0, 1]


def test_a_fault_that_nobody_waited_for_fails_the_process(real_device):
    done = python("-c", """
        import tilewright as tw
        @tw.kernel
        def look(out: tw.Out, x: tw.In):
            out.store(x[x[0]])
        look(tw.zeros(1, tw.int64).partition(1), tw.tensor([5]))
    """)  # fmt: skip
    assert done.returncode == 1 and "BoundsError" in done.stderr


def test_a_wrapped_product_is_checked_by_its_true_value(device):
    assert launch(lambda x, idx, n, block: x[(idx[0] * idx[0]) % 7], idx=[50000]).item() == (50000**2 - 2**32) % 7
    assert launch(lambda x, idx, n, block: x[max(idx[0] * idx[0], 3)], idx=[50000]).item() == 3
    for body in (
        lambda x, idx, n, block: x[min(idx[0] * idx[0], 7)],
        lambda x, idx, n, block: x[min(abs(idx[1]), 7)],
        lambda x, idx, n, block: x[min(tw.int32(n) * tw.int32(n), 7)],
        lambda x, idx, n, block: x[n * 2**48 + 1] if n * 2**48 < 7 else 0.0,
    ):
        with pytest.raises(tw.BoundsError):
            launch(body, idx=[50000, -(2**31)], n=50000).item()


def reassigned(x, idx, n, block):
    i = 0
    if idx[0] > 0:
        i = n
    return x[i]


def test_an_index_reassigned_in_a_branch_is_checked_again(device):
    assert launch(reassigned, idx=[0], n=8).item() == 0
    with pytest.raises(tw.BoundsError):
        launch(reassigned, idx=[1], n=8).item()


def test_a_permuted_view_is_checked_on_the_right_axis(device):
    def transposed(x, idx, n, block):
        return x.T[idx[0], idx[1]]

    assert launch(transposed, idx=[3, 1], x=tw.arange(8.0).reshape(2, 4)).item() == 7
    with pytest.raises(tw.BoundsError, match="index 3 .* axis 1 .* size 2"):
        launch(transposed, idx=[1, 3], x=tw.arange(8.0).reshape(2, 4)).item()


def skipped(x, idx, n, block):
    total = x[100] if n else 0.0
    for i in range(12):
        if i >= x.shape[0]:
            continue
        total += x[i]
    for i in range(100):
        if idx[0] == i:
            break
        total += x[i]
    if block < 5:
        return total
    return x[-1]


def test_an_access_that_does_not_run_is_no_error(device):
    assert launch(skipped, idx=[3]).item() == 31


def test_a_cached_kernel_is_checked_again_on_a_larger_grid(device):
    def by_block(x, idx, n, block):
        return x[block]

    assert launch(by_block, blocks=8).tolist() == list(range(8))
    with pytest.raises(tw.BoundsError):
        launch(by_block, blocks=9)


def test_a_cached_kernel_is_checked_again_for_another_scalar(device):
    def by_scalar(x, idx, n, block):
        return x[n]

    assert launch(by_scalar, n=7).item() == 7
    with pytest.raises(tw.BoundsError):
        launch(by_scalar, n=8)


def asserted(x, idx, n, block):
    i = idx[0] * 2**20 + n
    assert i < x.shape[0], "i is {too} large"
    return x[i]


@pytest.mark.parametrize("idx", [0, 1000])
def test_a_failed_assert_raises_and_proves_nothing(device, idx):
    with pytest.raises(AssertionError, match="i is {too} large"):
        launch(asserted, idx=[idx], n=8).item()


def chase(x, idx, n, block):
    i = 1
    while i != 3:
        i = idx[i]
    return 0.0


def chase_tiles(x, idx, n, block):
    i = tw.arange(1024) // 1023
    while (i != 3).any():
        i = idx.gather(i)
    return 0.0


@pytest.mark.parametrize("body", [chase, chase_tiles])
def test_a_while_loop_ends_after_a_fault(device, body):
    with pytest.raises(tw.BoundsError, match="index 50"):
        launch(body, idx=[0, 50]).item()


def test_a_view_that_failed_its_check_is_empty(device):
    @tw.kernel
    def scribble(out: tw.Out, idx: tw.In):
        out[idx[0]].store(tw.ones(4), offset=0)
        out[0, idx[1] : idx[2]].store(tw.ones(4), offset=0)

    whole = tw.zeros((3, 8))
    scribble(whole[1:2, :4].partition((1, 4)), tw.tensor([1, 4, 8]))
    with pytest.raises(tw.BoundsError):
        tw.synchronize()
    assert not whole[::2].numpy().any() and not whole[:, 4:].numpy().any()


def test_mismatched_shapes_are_refused(device):
    z, c = tw.ones(100), tw.ones((16, 16))
    for other in (tw.ones(99), tw.ones(101), tw.ones((2, 100))):
        with pytest.raises(ValueError, match="broadcast"):
            add(z.partition(64), other, tw.ones(100))
    with pytest.raises(tw.BoundsError):
        matmul(c.partition((16, 16)), tw.ones((16, 200)), tw.ones((64, 16)))
    assert z.numpy().all() and (c.numpy() == 1).all()


def backwards(x, idx, n, block):
    total = 0.0
    for i in range(x.shape[0]):
        total += x[x.shape[0] - 1 - i]
    return total


def guarded(x, idx, n, block):
    return x[n] if n >= 0 and n < x.shape[0] else 0.0


def returns_early(x, idx, n, block):
    if not 0 <= n < len(x):
        return 0.0
    return x[n]


def masked(x, idx, n, block):
    i = tw.arange(16) + block * 16
    return x.gather(i, mask=i < x.shape[0]).sum()


def strided(x, idx, n, block):
    total = 0.0
    for i in range(0, x.shape[0], 4):
        total += x[i : min(i + 4, x.shape[0])].load(0, 4).sum() + x.tiles(4)[i // 4].sum()
    return total


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (backwards, {"proved"}),
        (guarded, {"proved"}),
        (returns_early, {"proved"}),
        (masked, {"proved"}),
        (strided, {"proved"}),
        (lambda x, idx, n, block: x[n], {"launch"}),
        (lambda x, idx, n, block: x[idx[block] & 7], {"launch"}),
        (lambda x, idx, n, block: x[idx[block] % x.shape[0]], {"launch"}),
        (indirect, {"launch", "device"}),
        (asserted, {"launch", "device"}),
    ],
)
def test_where_each_check_is_made(nvrtc, body, expected):
    compiled = run.compile(tw.zeros(1).partition(1), tw.zeros(8), tw.zeros(1, tw.int32), 2, body)
    assert {check.where for check in compiled.checks} == expected
    assert ("if (" in compiled.cuda and ") report(" in compiled.cuda) == ("device" in expected)


def test_a_fault_in_another_librarys_cpu_array_raises_at_once(cpu):
    with pytest.raises(tw.BoundsError):
        run(tw.partition(np.zeros(1, np.float32), 1), np.zeros(8, np.float32), np.array([8]), 0, indirect)

"""Our work in another library's graph: PyTorch's on a GPU, and a stand-in for it on a late device."""

import threading

import numpy as np
import pytest
from support import foreign_graph, lookup

import tilewright as tw
from tilewright import ops


@tw.kernel
def count(total: tw.Atomic):
    total.add(0, 1)


@tw.kernel
def number_segments(y: tw.Out, x: tw.In):
    y.store(x.load_like(y) + 100 * y.segment)


@pytest.mark.parametrize(
    ("make", "start"),
    [
        (lambda: tw.zeros(1), 0),
        (lambda: tw.full(1, 5.0), 5),
        (lambda: tw.tensor([7.0]), 7),
        (lambda: tw.ones(1) * 2, 2),
    ],
)
def test_a_tensor_that_is_made_inside_starts_afresh_in_each_replay(queued, make, start):
    before = tw.zeros(1)
    with foreign_graph() as replay:
        inside = make()
        count.using(grid=3)(inside), count.using(grid=3)(before)
    assert inside.item() == before.item() == 0
    replay(), replay()
    assert (inside.item(), before.item()) == (start + 3, 6)


def test_a_launch_that_has_taken_the_quick_path_is_recorded(queued):
    x = tw.ones(4)
    x += 1
    x += 1
    with tw.capture() as ours:
        x *= 2
    with foreign_graph() as replay:
        x += 1
        ours.replay()
    replay(), replay()
    assert x.tolist() == [18] * 4


def test_splits_follow_their_offsets(queued):
    x, y, offsets = tw.zeros(40), tw.zeros(40), tw.zeros(4, tw.int64)
    with foreign_graph() as replay:
        number_segments(y.partition(16, splits=offsets), x)
    for seed, ends in enumerate(([0, 1, 20, 40], [0, 30, 2, 40], [0, 0, 33, 40], [0, 17, 17, 40])):
        x[...], offsets[...] = seed, ends
        replay()
        if ends != sorted(ends):
            with pytest.raises(tw.BoundsError, match="ascend"):
                tw.synchronize()
        else:
            assert y.tolist() == (seed + 100 * np.repeat([0, 1, 2], np.diff(ends))).tolist()


@pytest.mark.parametrize(
    "wait", [lambda x: x.numpy(), lambda x: x.sync(), lambda x: tw.synchronize(), lambda x: x.to("cpu")]
)
def test_a_wait_for_recorded_work_is_refused_and_spoils_nothing(queued, wait):
    x, constant = tw.ones(1), tw.full(1, 3.0)
    with foreign_graph() as replay:
        x += constant.item()
        with pytest.raises(tw.Error, match="graph"):
            wait(x)
    replay()
    assert x.item() == 4


def test_pytorchs_own_tensors_with_splits(gpu):
    import torch

    a, b = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((256, 64), (2, 64, 64)))
    offsets, total = torch.tensor([0, 100, 256], device="cuda"), torch.zeros(1, device="cuda")
    with foreign_graph() as replay:
        c = ops.grouped_matmul(a, b, offsets)
        count.using(grid=2)(counter := tw.zeros(1))
        total += torch.from_dlpack(counter) + torch.as_tensor(tw.zeros(1), device="cuda")
    for cut in (7, 256, 130):
        a.normal_(), offsets[1].fill_(cut)
        replay()
        torch.testing.assert_close(c, torch.cat([a[:cut] @ b[0], a[cut:] @ b[1]]), atol=0.1, rtol=0.02)
    assert total.item() == 6


@tw.kernel
def show(x: tw.In):
    if x[0] != tw.block_index()[0]:
        print(tw.block_index()[0], x.load(0, 2))


@pytest.mark.parametrize("whose", ["ours", "theirs"])
def test_each_replay_prints_its_own_values(gpu, capsys, monkeypatch, whose):
    x = tw.zeros(2, tw.int32)
    # Restored afterwards, or every wait in later tests would be for all streams.
    monkeypatch.setattr(x._geometry.device.watch, "standing_prints", False)
    with tw.capture() if whose == "ours" else foreign_graph() as graph:
        show.using(grid=2)(x)
        x += 1
        show.using(grid=1)(x)
    for _ in range(2):
        x[...] = 0
        for _ in range(3):
            getattr(graph, "replay", graph)()
        tw.synchronize()
        lines = ["1 [0 0]", "0 [1 1]", "0 [1 1]", "0 [2 2]", "0 [2 2]", "1 [2 2]", "0 [3 3]"]
        assert capsys.readouterr().out.splitlines() == lines


def test_waits_on_other_threads_do_not_spoil_a_capture(gpu):
    import torch

    x, stop, problems = tw.zeros(1), threading.Event(), []

    def keep_waiting():
        try:
            while not stop.is_set():
                tw.synchronize(), torch.cuda.synchronize(), tw.ones(1).item(), tw.empty_cache()
        except Exception as problem:
            problems.append(problem)

    (thread := threading.Thread(target=keep_waiting)).start()
    try:
        for _ in range(10):
            with tw.capture() as graph:
                for _ in range(50):
                    lookup(tw.zeros(1).partition(1), x, tw.zeros(1, tw.int64))
                    x += 1
            graph.replay()
    finally:
        stop.set(), thread.join()
    assert not problems and x.item() == 500

"""Launches that start before the one before them has ended."""

import ctypes

import numpy as np
import pytest
from stand_in_gpu import stand_in_gpu
from support import integers, launch_saying

import tilewright as tw
from tilewright.abi import Argument
from tilewright.runtime.gpu import CudaDevice
from tilewright.simulator.machine.warp import WarpCore

EARLY, LATE = "in a graph, the launch starts while", "the launch waits for the one before it to end"


@tw.kernel
def matvec(y: tw.Out, w: tw.In, x: tw.In, first: int, rows: tw.In):
    total = tw.zeros((4, 256))
    row = y.offset[0] if rows is None else rows[y.index[0]]
    for start in range(first, x.shape[0], 256):
        total += w.load((row, start), (4, 256)) * x.load(start, 256)
    y.store(total.sum(axis=1))


@pytest.fixture
def read_early(monkeypatch):
    """The tensors that the machine simulator's warps touch before they wait."""
    names, tensor = set(), WarpCore.tensor
    monkeypatch.setattr(WarpCore, "tensor", lambda warp, x: names.update([x] * warp.is_early) or tensor(warp, x))
    return names


@pytest.mark.parametrize(("first", "is_indirect"), [(0, False), (512, False), (0, True)])
def test_a_ring_gets_its_own_tiles_before_the_wait(device, read_early, first, is_indirect):
    w, x, y = integers(7, 600, dtype=np.float32), integers(600, dtype=np.float32), tw.zeros(7)
    rows = tw.tensor([0, 4]) if is_indirect else None
    launch_saying(matvec, y.partition(4), tw.tensor(w), tw.tensor(x), first, rows, says=[EARLY])
    np.testing.assert_array_equal(y.numpy(), w[:, first:] @ x[first:])
    assert read_early == ({"w"} if device == "sm_90a" and not is_indirect else set())


def test_whole_rows_are_loaded_before_the_wait(device, read_early):
    @tw.kernel
    def rows_at_once(y: tw.Out, w: tw.In, x: tw.In, added: tw.In):
        y.store(added.load_like(y) + (x.load(0, 640) * w.load((y.offset[0], 0), (4, 640))).sum(axis=1))

    w, x, y = integers(7, 640, dtype=np.float32), integers(640, dtype=np.float32), tw.zeros(7)
    launch_saying(rows_at_once, y.partition(4), tw.tensor(w), tw.tensor(x), tw.ones(7), says=["not written `w`"])
    np.testing.assert_array_equal(y.numpy(), w @ x + 1)
    assert read_early == ({"w"} if device == "sm_90a" else set())


@tw.kernel
def thin(y: tw.Out, x: tw.In, w: tw.In, scales: tw.In):
    total = tw.zeros(y.shape)
    for k in range(0, x.shape[1], 64):
        product = x.load((y.offset[0], k), (16, 64)) @ w.load((y.offset[1], k), (64, 64)).T
        total += product if scales is None else product * scales.load((y.offset[1], k // 64), (64, 1)).T
    y.store(total)


@pytest.mark.parametrize(("depth", "is_scaled", "split"), [(128, False, 1), (448, True, 1), (448, False, 2)])
def test_a_producer_copies_a_lap_of_weights_before_the_wait(device, read_early, depth, is_scaled, split):
    x, w, y = integers(9, depth, dtype=np.float16), integers(256, depth, dtype=np.float16), tw.zeros((9, 256))
    scales = tw.full((256, 7), 2.0) if is_scaled else None
    args = y.partition((16, 64)), tw.tensor(x), tw.tensor(w), scales
    with tw.capture() as graph:
        y[...] = 0
        thin.using(stages=3, split=split)(*args)
    graph.replay()
    np.testing.assert_array_equal(y.numpy(), x.astype(np.float32) @ w.T * (1 + is_scaled))
    assert read_early == ({"w", *["scales"] * is_scaled} if device == "sm_90a" else set())


def test_only_a_graph_that_has_not_written_the_weights_lets_blocks_read_them_early(nvrtc, monkeypatch):
    nodes = []
    monkeypatch.setattr(CudaDevice, "build_graph", lambda _, steps: nodes.extend(step.node() for step in steps))
    with stand_in_gpu() as launches:
        w, x, y = tw.empty((8, 4096)), tw.empty(4096), tw.empty(8)
        args = y.partition(4), w, x, 0, None
        with tw.capture() as graph:
            matvec(*args)
            matvec(w[0, :8].partition(4), w[1:], x, 0, None)
            matvec(*args)
        matvec(*args)
    arguments = graph._nodes[0].work.specialisation.launcher.artifact.arguments
    sent = [ctypes.string_at(ctypes.addressof(node.parameters[0]), 8 * len(arguments)) for node in nodes]
    values = [dict(zip(arguments, np.frombuffer(each, int), strict=False)) for each in (*sent, launches[-1][1][64:])]
    asked = [("early", "chained"), ("early", "blocks"), ("prefetch", "x"), ("prefetch", "w")]
    found = [[each[Argument(*which)] for which in asked] for each in values]
    assert found == [[1, 132, 16384, 0], [1, 132, 16384, 0], [1, 0, 16384, 0], [0, 0, 0, 0]]


@tw.kernel
def gathering(y: tw.Out, x: tw.In):
    for i in range(y.shape[0] // 64):
        y.tiles(64)[i] = x.gather(tw.arange(64) * i % 64)


@tw.thread_kernel(threads=64)
def by_threads(y: tw.Out, x: tw.In, HOW: tw.Const):
    t = tw.this_block().rank
    y[t] = sum(x[t + i] for i in (0, 1))
    if HOW == "again":
        y[t] += x[t + 2]
    if HOW == "in a loop":
        for i in range(x.shape[0]):
            y[t] += x[i]


def test_a_kernel_that_gains_from_read_only_loads_keeps_them(nvrtc):
    y, x = tw.zeros(64), tw.zeros(128)
    for kernel, args, says in [
        (gathering, (y.partition((None,)), x), f"{LATE}: a loop both writes and reads"),
        (by_threads, (y.partition(64), x, "once"), EARLY),
        (by_threads, (y.partition(64), x, "again"), f"{LATE}: an input is read after a write"),
        (by_threads, (y.partition(64), x, "in a loop"), f"{LATE}: a thread reads an input in a loop"),
    ]:
        cuda = kernel.compile(*args, target="sm_90a").cuda
        assert says in kernel.explain(*args, target="sm_90a")
        assert ("griddepcontrol.wait" in cuda) is (says == EARLY) is not ("ld.global.nc" in cuda)
        assert ("prefetch.global.L2" in cuda.rpartition("griddepcontrol.wait")[0]) is (says == EARLY)
        assert "griddepcontrol" not in kernel.compile(*args, target="sm_80").cuda


@tw.kernel
def slowly(y: tw.Out, x: tw.In, rounds: int):
    tile = x.load_like(y)
    noise = tile
    for _ in range(rounds):
        noise = tw.sin(noise)
    y.store(tw.where(noise > 2, noise, tile + 1))


def test_a_launch_sees_what_any_that_may_be_in_flight_wrote(gpu):
    """The short launches between the slow one and the product all start before it ends."""
    w, other, x = tw.zeros((64, 1024)), tw.zeros((64, 1024)), tw.ones(1024)
    with tw.capture() as graph:
        sums = []
        for _ in range(10):
            slowly(w.partition((8, 1024)), other, 100)
            ones = tw.minimum(w[0], x) * 1 + 0
            sums.append(tw.zeros(64))
            matvec(sums[-1].partition(4), w, ones, 0, None)
            other[...] = sums[-1][:, None] / 1024
    for replay in range(3):
        graph.replay()
        assert [set(each.tolist()) for each in sums] == [{1024 * (10 * replay + n)} for n in range(1, 11)]


def test_a_producer_does_not_read_weights_that_are_still_being_written(gpu):
    x, w, y = tw.ones((16, 256), tw.float16), tw.zeros((256, 256), tw.float16), tw.zeros((16, 256))
    source = tw.zeros((256, 256))
    with tw.capture() as graph:
        slowly(w.partition((8, 256)), source, 200)
        thin(y.partition((16, 64)), x, w, None)
        source[...] = w
    for replay in (1, 2, 3):
        graph.replay()
        assert (y == 256 * replay).all()

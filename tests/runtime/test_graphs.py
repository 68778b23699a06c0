import copy
import gc
import sys
from unittest import mock

import numpy as np
import pytest
from kernels import add, matmul

import tilewright as tw
from tilewright.runtime import dependencies, zeroing
from tilewright.runtime import graph as graphs
from tilewright.runtime.cuda_graph import FillNode


def test_a_graph_keeps_its_tensors_alive(any_device):
    x = tw.ones(3000)
    with tw.capture() as graph:
        y = 2 * x
    del x
    nines = [tw.full(3000, 9.0) for _ in range(3)]
    assert not y.numpy().any()
    graph.replay()
    del graph
    assert set(y.tolist()) == {2} and set(nines[0].tolist()) == {9}


def test_ownership_is_checked_at_each_replay(any_device):
    tw.full(100, 9.0)
    z = tw.zeros(100)
    with tw.capture() as graph:
        z += 1
    for _ in range(3):
        graph.replay()
    alias = z.share()
    with pytest.raises(tw.OwnershipError, match="shared"):
        graph.replay()
    assert set(alias.tolist()) == {3}
    del alias
    graph.replay()
    moved = z.into_atomic()
    with pytest.raises(tw.OwnershipError, match="moved"):
        graph.replay()
    assert set(moved.into_plain().tolist()) == {4}


def test_what_is_made_inside_is_made_afresh_by_each_replay(any_device):
    x, host = tw.ones(4), tw.pinned(4)
    with tw.capture() as graph, tw.Stream():
        total, table = tw.zeros(4), tw.tensor([1.0, 2, 3, 4])
        total += x
        table *= total
        host[...] = table
    for _ in range(3):
        x += 1
        with tw.Stream():
            graph.replay()
    assert total.tolist() == [4] * 4 and host.tolist() == [4, 8, 12, 16]


def test_a_graph_inside_a_graph_and_a_pipelined_kernel(real_device):
    a, c = tw.ones((128, 64), tw.bfloat16), tw.zeros((128, 128))
    with tw.capture() as inner:
        a += 1
    with tw.capture() as outer:
        inner.replay(), inner.replay()
        matmul(c.partition((64, 64)), a, a.T)
    with tw.capture() as empty:
        add(tw.zeros(0).partition(4), tw.zeros(0), tw.zeros(0))
    empty.replay(), outer.replay()
    assert (c.numpy() == 9 * 64).all()


def test_the_collector_may_free_tensors_and_graphs_during_a_capture(any_device):
    x = tw.ones(4)
    with tw.capture() as old:
        x += 1
    old.replay()
    cycle = [old, tw.ones(4)]
    cycle.append(cycle)
    del old, cycle
    with tw.capture() as graph:
        x += 1
        gc.collect()
        x *= 2
    graph.replay()
    assert x.tolist() == [6] * 4


@pytest.mark.parametrize(
    "wait", [lambda x: x.numpy(), lambda x: x.sync(), lambda x: tw.synchronize(), lambda x: tw.defer(int).sync(), bool]
)
def test_a_wait_inside_a_capture_is_an_error(any_device, wait):
    x = tw.ones(1)
    with pytest.raises(tw.Error, match="capture"), tw.capture() as graph:
        x += 1
        wait(x)
    with pytest.raises(tw.Error):
        graph.replay()
    assert (x + 1).item() == 2


def test_independent_launches_do_not_depend_on_each_other(late):
    x, halves = tw.ones(8), tw.zeros((2, 8))
    with tw.capture() as graph:
        halves[0] = x
        halves[1] = x
        halves.sum(0)
        x += 1
    assert list(graphs._dependencies(graph._nodes)) == [[], [], [0, 1], [0, 1]]


def test_an_edge_that_others_imply_is_dropped(monkeypatch):
    edges = [[], [0], [0], [0, 1], [0, 1, 2, 3], [1, 4], [0, 5]]
    assert list(dependencies.without_implied(edges)) == [[], [0], [0], [1], [2, 3], [4], [5]]
    monkeypatch.setattr(dependencies, "_REMEMBERED", 4)
    assert list(dependencies.without_implied(edges))[-2:] == [[4], [0, 5]]


def test_an_input_is_read_early_only_if_no_earlier_node_writes_a_line_of_it(late):
    table, x = tw.ones(256), tw.ones(8)
    with tw.capture() as graph:
        table[40:48] = x
        for start in (24, 32, 48, 64, 128):
            x[...] = table[start : start + 8]
        table[128:136] = x
    nodes = [node._replace(work=copy.copy(node.work)) for node in graph._nodes]
    for node in nodes:
        node.work.early_inputs = [1]
    assert list(graphs._may_read_early(nodes)) == [True, True, False, False, True, True, False]


@tw.kernel
def bump(counts: tw.Atomic, at: tw.In):
    counts.add(at[0], 1)


@pytest.mark.parametrize("most", [2, zeroing.MAX_SPANS])
def test_small_fresh_tensors_are_zeroed_together_in_each_replay(any_device, monkeypatch, most):
    monkeypatch.setattr(graphs, "MAX_SPANS", most)
    at, sizes = tw.zeros(1, tw.int64), [1, 7, 300_000, 70_001, 4]
    with tw.capture() as graph:
        made = [tw.zeros(size, tw.int32) for size in sizes]
        for counts in made:
            bump.using(grid=3)(counts, at)
    fills = [len(node.storages) for node in graph._nodes if node.first_user]
    assert fills == ([2, 1, 2] if most == 2 else [4, 1])
    for _ in range(2):
        graph.replay()
        assert [(counts[0].item(), counts.sum().item()) for counts in made] == [(3, 3)] * len(sizes)
        for counts in made:
            counts[...] = -1


def test_a_driver_that_cannot_assemble_the_zeroing_leaves_memsets(late, monkeypatch):
    at = tw.zeros(1, tw.int64)
    monkeypatch.setattr(at._storage.device, "load", mock.Mock(side_effect=tw.DeviceError("no JIT")), raising=False)
    monkeypatch.setattr(at._storage.device, "overlaps_launches", True, raising=False)
    with tw.capture() as graph:
        for _ in range(2):
            bump.using(grid=1)(tw.zeros(4, tw.int32), at)
    assert [type(node.work.node(0, 16)) for node in graph._nodes if node.first_user] == [FillNode] * 2


def test_a_fault_in_a_replay_is_raised_each_time(real_device):
    @tw.kernel
    def look(out: tw.Out, x: tw.In):
        out.store(x[x[0]])

    x, out = tw.zeros(1, tw.int64), tw.zeros(1, tw.int64)
    with tw.capture() as graph:
        look(out.partition(1), x)
        doubled = out * 2
    for _ in range(2):
        x[0] = 7
        graph.replay()
        with pytest.raises(tw.BoundsError):
            tw.synchronize()
        with pytest.raises(tw.BoundsError):
            doubled.item()
        x[0] = 0
        graph.replay()
        assert doubled.item() == 0


def lines_run(action):
    """A measure of time that does not depend on the machine."""
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("pattern", ["apart", "rows, then all", "all, then rows"])
def test_a_capture_takes_linear_time(late, pattern):
    def record(count):
        source, whole, sink = tw.ones(4), tw.zeros((count, 4)), tw.zeros((count, 1))

        def rows():
            for i in range(count):
                (tw.zeros(4) if pattern == "apart" else whole[i])[...] = source

        def everything():
            for i in range(count):
                sink[i] = whole[:: count - 1].sum()

        with tw.capture():
            for part in {"apart": [rows], "rows, then all": [rows, everything]}.get(pattern, [everything, rows]):
                part()

    small, large = (lines_run(lambda n=n: record(n)) for n in (200, 800) if record(n) is None)
    assert large < 4.2 * small


def test_a_node_that_stands_in_for_many_keeps_their_order(queued):
    rows, sums = tw.zeros((50, 4)), tw.zeros(50)
    with tw.capture() as graph:
        for i in range(50):
            rows[i] = i
        for i in range(50):
            sums[i] = rows.sum()
        for i in range(50):
            rows[i] = 0
    graph.replay()
    assert set(sums.tolist()) == {4 * sum(range(50))} and not rows.numpy().any()


@pytest.mark.parametrize("views", ["apart", "rows", "columns", "prefixes"])
def test_imports_take_linear_time(late, views):
    def keep(count):
        memory = np.zeros((count, count), np.float32)
        arrays = {"apart": map(np.copy, memory), "rows": memory, "columns": memory.T}.get(views)
        for array in (memory[: i + 1] for i in range(count)) if arrays is None else arrays:
            strides = [stride // 4 for stride in array.strides]
            kept.append(tw.unsafe.from_pointer(array.ctypes.data, array.shape, tw.float32, strides, owner=array))

    kept = []
    small, large = (lines_run(lambda n=n: keep(n)) for n in (100, 400))
    assert large < 4.2 * small


def test_pipelined_kernels_and_large_copies_in_a_graph(gpu):
    a, b, host = (
        tw.full((256, 256), 2**-7, tw.bfloat16),
        tw.zeros((256, 256), tw.bfloat16),
        tw.pinned(5 << 30, tw.uint8),
    )
    host[-1] = 7
    with tw.capture() as graph:
        for source, target in ((a, b), (b, a), (a, b)):
            matmul(target.partition((128, 128)), source, source)
        there, zeros = host.to("cuda"), tw.zeros(5 << 30, tw.uint8)
        zeros[-1] += there[-1]
    graph.replay(), graph.replay()
    assert b[0, 0].item() == 2.0**24
    assert zeros[-1].item() == 7

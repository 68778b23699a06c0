import gc

import pytest
from kernels import add, matmul

import tilewright as tw
from tilewright.runtime import graph as graphs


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

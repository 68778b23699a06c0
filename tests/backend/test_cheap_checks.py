"""The checks in a thread kernel's loops are made cheaply, and still find each fault."""

import numpy as np
import pytest
from support import building_every_artifact

import tilewright as tw
from tilewright.transforms.checks import hopeful


@tw.thread_kernel(threads=32)
def row_sums(y: tw.Out, starts: tw.In, columns: tw.In, x: tw.In):
    t, total = tw.this_block().rank, 0
    for j in range(starts[t], starts[t + 1]):
        total += x[columns[j]]
    y[t] = total


@tw.thread_kernel(threads=32)
def row_counts(counts: tw.Atomic, starts: tw.In, columns: tw.In):
    t = tw.this_block().rank
    for j in range(starts[t], starts[t + 1]):
        counts.add(columns[j], 1)


@tw.thread_kernel(threads=32)
def first_at_least(found: tw.Out, x: tw.In, stop: int):
    low, high = tw.int64(tw.this_block().rank), stop
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if x[middle] < 1 else (low, middle)
    found[tw.this_block().rank] = low


@tw.thread_kernel(threads=1)
def sum_near_the_end(y: tw.Out, x: tw.In, back: tw.In):
    total = 0
    for j in range(back[0]):
        if (at := x.shape[0] - back[j]) < x.shape[0] - 1:
            total += x[at] + x[at + 1]
    y[0] = total


@tw.thread_kernel(threads=32)
def strided_sums(y: tw.Out, x: tw.In, columns: tw.In, steps: tw.In):
    t, step = tw.this_block().rank, steps[0]
    if t == 0:
        assert step > 0, "the step must be positive"
    i, total = t, 0
    while i < columns.shape[0]:
        total += x[columns[i]]
        i += step
    y[t] = total


@tw.thread_kernel(threads=32)
def repeated_sums(counts: tw.Atomic, starts: tw.In, columns: tw.In):
    t = tw.this_block().rank
    while t < 32:
        total = 0
        for j in range(starts[t], starts[t + 1]):
            total += columns[j]
        counts.add(t, total)
        t += 16


def sparse_rows():
    random = np.random.default_rng(0)
    starts = np.cumsum([0, *random.integers(0, 9, 32)])
    return starts, random.integers(0, 50, starts[-1])


def test_explain_says_how_each_check_in_a_loop_is_made(nvrtc):
    given = tuple(map(tw.tensor, sparse_rows()))
    sums = row_sums.explain(tw.zeros(32, tw.int64).partition(32), *given, tw.arange(50))
    assert "checked once, before its loop" in sums and "by one comparison" in sums and "in full" not in sums
    counts = row_counts.using(grid=1).explain(tw.zeros(50, tw.int32), *given)
    assert "checked once, before its loop" in counts and "in full in each trip, since its loop has an atomic" in counts
    search = first_at_least.explain(tw.zeros(32, tw.int64).partition(32), tw.arange(50), 60)
    assert "by one comparison" in search and "memory's latency" in search.split("\n\n")[0]


def test_loops_over_ranges_from_data(device):
    (starts, columns), y, counts = sparse_rows(), tw.zeros(32, tw.int64), tw.zeros(50, tw.int32)
    row_sums(y.partition(32), tw.tensor(starts), tw.tensor(columns), tw.arange(50))
    row_counts.using(grid=1)(counts, tw.tensor(starts), tw.tensor(columns))
    assert y.tolist() == [row.sum() for row in np.split(columns, starts[1:-1])]
    assert counts.tolist() == np.bincount(columns, minlength=50).tolist()
    sums = tw.zeros(32, tw.int64)
    repeated_sums.using(grid=1)(sums, tw.tensor(starts), tw.tensor(columns))
    assert sums.tolist() == [total * (1 + t // 16) for t, total in enumerate(y.tolist())]


@pytest.mark.parametrize("is_atomic", [False, True])
@pytest.mark.parametrize(("wrong", "value"), [("start", -1), ("stop", 10**4), ("column", 50), ("column", 2**32 + 1)])
def test_a_fault_names_its_first_index(device, wrong, value, is_atomic):
    starts, columns = sparse_rows()
    array, at = {"start": (starts, 0), "stop": (starts, -1), "column": (columns, 77)}[wrong]
    array[at] = min(value, len(columns) + 3) if wrong == "stop" else value
    with pytest.raises(tw.BoundsError, match=rf"index {len(columns) if wrong == 'stop' else value}\b"):
        if is_atomic:
            row_counts.using(grid=1)(tw.zeros(50, tw.int32), tw.tensor(starts), tw.tensor(columns))
        else:
            row_sums(tw.zeros(32, tw.int64).partition(32), tw.tensor(starts), tw.tensor(columns), tw.arange(50))
        tw.synchronize()


@pytest.mark.parametrize("length", [2**30 - 1, 2**30, 2**31 - 1, 2**31 + 16, 2**32 + 16, 2**40])
def test_a_search_is_right_beyond_what_32_bits_hold(device, length):
    found = tw.zeros(32, tw.int64)
    first_at_least(found.partition(32), tw.zeros(1, tw.int8).broadcast_to((length,)), length)
    assert found.tolist() == [length] * 32
    total = tw.zeros(1, tw.int64)
    sum_near_the_end(total.partition(1), tw.ones(1, tw.int8).broadcast_to((length,)), tw.tensor([2, 5]))
    assert total.item() == 4


def test_a_long_while_loop_ends_after_another_thread_s_fault_and_otherwise_goes_on(device, monkeypatch):
    monkeypatch.setattr(hopeful, "MAX_TRIPS", 20)
    y, given = tw.zeros(32, tw.int64), (tw.arange(50), tw.arange(50))
    with building_every_artifact():
        strided_sums(y.partition(32), *given, tw.tensor([1]))
        assert y.tolist() == [sum(range(t, 50)) for t in range(32)]
        with pytest.raises(AssertionError, match="must be positive"):
            strided_sums(y.partition(32), *given, tw.tensor([0]))
            tw.synchronize()

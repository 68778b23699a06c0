"""Which fresh outputs need no zeroing."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.work import Work


@tw.kernel
def after_a_wait(y: tw.Out, x: tw.In, MAY_LEAVE: tw.Const):
    count = x[0]
    while count > 1:
        count //= 2
        if MAY_LEAVE and count == 3:
            return
    y.store(count)


@pytest.mark.parametrize("may_leave", [False, True])
def test_a_store_after_a_loop_replaces_its_piece_unless_the_loop_may_return(cpu, may_leave):
    values = [tw.zeros(4, tw.int64).partition(4), tw.tensor([12]), may_leave]
    plan = after_a_wait._dispatcher.launch(None, values)
    assert plan.specialisation.effects.accesses[0].replaces is not may_leave


@tw.kernel
def looked_up(y: tw.Out, x: tw.In, at: tw.In, THEN: tw.Const):
    row = at[y.index[0]]
    tile = x[row].load(0, 64)
    if THEN == "asserts":
        assert row < 2
    while THEN == "loops" and row > 1:
        row //= 2
    if THEN == "writes there":
        y[row - 1] = 1
    else:
        y.store(tile + row)


@pytest.mark.parametrize("then", ["stores", "asserts", "loops", "writes there"])
def test_a_fault_leaves_nothing_stale_in_an_output_that_was_not_zeroed(device, monkeypatch, then):
    x, at, y, spared = tw.ones((2, 64)), tw.tensor([1, 99, 1]), tw.full(192, np.nan), []
    y.sync()._storage.unfilled = True  # as memory that is used again
    y._storage.readable_on = y._storage.writable_on = None
    replaces_all = Work.replaces_all
    monkeypatch.setattr(Work, "replaces_all", lambda *args: spared.append(replaces_all(*args)) or spared[-1])
    looked_up(y.partition(64), x, at, then)
    assert spared == [device != "cpu" and then in ("stores", "asserts")]
    with pytest.raises((tw.BoundsError, AssertionError)):
        tw.synchronize()
    y._storage.damage = None
    assert not np.isnan(y.numpy()).any()

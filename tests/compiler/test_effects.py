"""Which fresh outputs need no zeroing."""

import pytest

import tilewright as tw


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

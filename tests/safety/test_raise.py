"""`raise tw.BoundsError(...)` in a kernel, and what a check says of an index that an input holds."""

import pytest

import tilewright as tw


@tw.kernel
def count_votes(y: tw.Out, votes: tw.In, choices: int):
    own = votes.load_like(y)
    is_wrong = own >= choices
    if is_wrong.any():
        place = y.offset[0] + is_wrong.argmax()
        raise tw.BoundsError(f"vote {place} is {votes[place]}, of {choices} choices")
    y.store(own)


def test_a_raise_is_a_fault_with_its_message_and_line(device):
    y = tw.zeros(8, tw.int32)
    with pytest.raises(tw.BoundsError, match=r"^vote 6 is 9, of 5 choices \(block 1\)") as caught:
        count_votes(y.partition(4), tw.tensor([0, 1, 2, 3, 4, 0, 9, 1], tw.int32), 5)
        tw.synchronize()
    assert "raise tw.BoundsError" in caught.value.location.text
    with pytest.raises(tw.BoundsError, match="vote 6"):
        y.numpy()
    count_votes(y.partition(4), tw.ones(8, tw.int32), 5)
    assert y.tolist() == [1] * 8


def test_a_thread_that_raises_still_reaches_its_barrier(device):
    @tw.thread_kernel(threads=32)
    def reverse(y: tw.Out, x: tw.In):
        t, held = tw.this_block().rank, tw.shared(32, tw.int32)
        if x[t] < 0:
            raise tw.BoundsError(f"{x[t]} is negative")
        held[t] = x[t]
        tw.this_block().sync()
        y[t] = held[31 - t]

    y, x = tw.zeros(32, tw.int32), tw.arange(32, dtype=tw.int32)
    reverse(y.partition(32), x)
    assert y.tolist() == x.tolist()[::-1]
    with pytest.raises(tw.BoundsError, match=r"^-1 is negative \(block 0, thread 0\)"):
        reverse(y.partition(32), x - 1)
        tw.synchronize()


@pytest.mark.parametrize(("n", "limit", "words"), [(3, 2, "3 is over 2"), (0, -1, "no limit")])
def test_a_raise_that_the_host_foresees_writes_nothing(device, n, limit, words):
    @tw.kernel
    def fill(y: tw.Out, n: int, LIMIT: tw.Const):
        if LIMIT < 0:
            raise tw.BoundsError("no limit")
        y.store(1)
        if n > LIMIT:
            raise tw.BoundsError(f"{n} is over {LIMIT}")

    y = tw.zeros(4)
    with pytest.raises(tw.BoundsError, match=words):
        fill(y.partition(4), n, limit)
    assert not y.any()


def test_a_check_names_the_input_that_held_the_index(device):
    @tw.kernel
    def look_up(y: tw.Out, table: tw.In, ids: tw.In, SHIFT: tw.Const):
        own = ids.load_like(y)
        y.store(table.gather(own + SHIFT if SHIFT else own))

    for shift, words in (0, "^in `ids`, index 4 is out of range for axis 0 of `table`"), (1, "^index 5 is out"):
        with pytest.raises(tw.BoundsError, match=words):
            look_up(tw.zeros(2).partition(2), tw.ones(4), tw.tensor([0, 4], tw.int32), shift)
            tw.synchronize()


def test_a_raise_that_ends_a_loop_does_so_again_into_the_damaged_output(device):
    @tw.kernel
    def first_seven(y: tw.Out, x: tw.In):
        j = 0
        while True:
            if j >= x.shape[0]:
                raise tw.BoundsError("there is no 7")
            if x[j] == 7:
                break
            j += 1
        y.store(j)

    y = tw.zeros(1, tw.int64)
    for _ in range(2):
        with pytest.raises(tw.BoundsError, match="there is no 7"):
            first_seven(y.partition(1), tw.tensor([1, 2, 3]))
            tw.synchronize()

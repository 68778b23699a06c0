"""A block's accesses to its own output keep their order, though other threads make them in another trip."""

import numpy as np
import pytest

import tilewright as tw


def at_an_offset(c, i):
    c.store(c.load((i,), (1024,)) + 1, offset=(i,))


def in_a_slice(c, i):
    c[i:].store(c[i:].load((0,), (1024,)) + 1, offset=(0,))


def without_reading(c, i):
    c.store(tw.full((1024,), 1.0) * i, offset=(i,))


@pytest.mark.parametrize("step", [at_an_offset, in_a_slice, without_reading])
def test_a_tile_that_slides_through_an_output(every_target, step):
    @tw.kernel
    def slide(c: tw.Out, n: int):
        for i in range(n):
            step(c, i)

    c, expected = tw.zeros(2048), np.zeros(2048)
    slide(c.partition(2048), 3)
    for i in range(3):
        expected[i : i + 1024] = i if step is without_reading else expected[i : i + 1024] + 1
    np.testing.assert_array_equal(c.numpy(), expected)

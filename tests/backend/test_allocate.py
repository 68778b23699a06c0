"""Shared memory: buffers are packed by liveness, and rings get the rest."""

import itertools
import random

import pytest

import tilewright as tw
from tilewright.backends.cuda.memory.allocate import Live, pack
from tilewright.ir.resources import Buffer

pytestmark = pytest.mark.usefixtures("nvrtc")


def test_a_buffer_takes_the_place_of_a_dead_one():
    first, lasting, third, large = Buffer(256), Buffer(128), Buffer(200), Buffer(512)
    offsets = pack({first: Live(0, 1), lasting: Live(1, 9), third: Live(2, 3), large: Live(4, 5)})
    assert list(offsets.values()) == [0, 256, 0, 384]


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_together_never_meet(seed):
    draw = random.Random(seed)
    ranges = {
        Buffer(draw.randrange(1, 4000), alignment=draw.choice([128, 1024])): Live(first, first + draw.randrange(8))
        for first in sorted(draw.choices(range(20), k=15))
    }
    offsets = pack(ranges)
    assert all(offsets[buffer] % buffer.alignment == 0 for buffer in ranges)
    for a, b in itertools.combinations(ranges, 2):
        if ranges[b].first <= ranges[a].last:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


@tw.kernel
def products(c: tw.Out, a: tw.In, b: tw.In, DEPTHS: tw.Const):
    acc = tw.zeros(c.shape)
    for depth in DEPTHS:
        acc += a.load((0, depth), (128, depth)) @ b.load((depth, 0), (depth, 128))
    c.store(acc)


def shared_bytes(depths):
    x = tw.zeros((512, 512), tw.float16)
    text = products.explain(tw.zeros((128, 128)).partition((128, 128)), x, x, depths, target="sm_80")
    return int(text.split(" bytes of shared memory")[0].split()[-1])


def test_products_in_a_row_need_only_the_largest_one_s_memory():
    assert shared_bytes((32, 128, 64)) == shared_bytes((128,)) > shared_bytes((64,))

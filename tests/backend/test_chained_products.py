"""Loops whose first products feed later ones that cannot be rotated, as in attention's backward pass."""

import numpy as np
import pytest
from support import integers, launch_saying

import tilewright as tw
from tilewright.launch.dump import printed_ir

TURNS = "the two warpgroups take turns"


@tw.kernel
def chain(c: tw.Out, x: tw.In, w: tw.In, offsets: tw.In, extras: tw.In, trips: tw.In, STEP: tw.Const):
    """Its even trips add `extras`."""
    (BM, D), (i, _) = c.shape, c.index
    own, acc = x.load_like(c), tw.zeros((BM, D))
    for k in range(trips[i]):
        offset, extra, other = (
            offsets.load(k * STEP, STEP),
            extras.load(k * STEP, STEP),
            w.load((k * STEP, 0), (STEP, D)),
        )
        s = own @ other.T - offset
        if k % 2 == 0:
            s += extra
        acc += s.astype(w.dtype) @ other
    c.store(acc)


def case(rows, size, step, trips):
    x, w = integers(rows * len(trips), size, low=-1, high=2), integers(step * max(trips), size, low=-1, high=2, seed=1)
    offsets, extras, at = integers(len(w), seed=2), integers(len(w), seed=3), np.arange(len(w)) // step
    s = (x @ w.T - offsets + extras * (at % 2 == 0)) * (at < np.repeat(trips, rows)[:, None])
    c, rows_of_floats = tw.zeros(x.shape), (tw.tensor(y, tw.float32) for y in (offsets, extras))
    return c, (c.partition((rows, size)), *(tw.tensor(y, tw.float16) for y in (x, w)), *rows_of_floats), s @ w


@pytest.mark.parametrize("stages", [2, 3])
def test_warpgroups_take_turns_if_the_rings_are_deep_enough(device, stages):
    c, args, expected = case(128, 128, 16, [4, 0, 1])
    kernel, args = chain.using(warps=8, stages=stages), (*args, tw.tensor([4, 0, 1]), 16)
    assert (TURNS in kernel.explain(*args, target="sm_90a")) == (stages == 3)
    kernel(*args)
    np.testing.assert_array_equal(c.numpy(), expected)


@pytest.mark.parametrize(
    ("step", "order"), [(64, ["read", "wait", "if", "read"]), (256, ["wait", "read", "if", "read"])]
)
def test_a_stage_is_read_in_the_branch_that_needs_it_and_late_if_registers_are_short(cpu, step, order):
    _, args, _ = case(128, 128, step, [1])
    text = printed_ir(chain.using(warps=8), *args, tw.tensor([1]), step, target="sm_90a")["waits"]
    words = {"read_shared": "read", "wgmma_wait": "wait", "if": "if"}
    assert [words[word] for word in text[text.index("async_dot") :].split() if word in words][:4] == order


def test_a_product_of_a_buffer_runs_beside_the_next(device):
    @tw.kernel
    def both(c: tw.Out, d: tw.Out, x: tw.In, w: tw.In):
        own, total, other_total = x.load_like(c), tw.zeros(c.shape), tw.zeros(d.shape)
        for k in range(w.shape[0] // 64):
            other = w.tiles((64, 64))[k, 0]
            s = (own @ other.T).astype(w.dtype)
            other_total += s.T @ own
            total += s @ other
        c.store(total)
        d.store(other_total)

    x, w, c, d = (
        integers(128, 64, low=-1, high=2),
        integers(128, 64, low=-1, high=2, seed=1),
        *(tw.zeros((n, 64)) for n in (128, 64)),
    )
    args = c.partition((128, 64)), d.partition((64, 64)), tw.tensor(x, tw.float16), tw.tensor(w, tw.float16)
    text = printed_ir(both, *args, target="sm_90a")["waits"]
    assert "wgmma_wait" not in text[text.index("write_shared") : text.rindex("async_dot")]
    both(*args)
    np.testing.assert_array_equal(c.numpy(), x @ w.T @ w)
    np.testing.assert_array_equal(d.numpy(), (w[:64] + w[64:]) @ x.T @ x)


def test_two_warpgroups_each_take_half_of_a_deep_and_narrow_product(device):
    c, args, expected = case(64, 256, 64, [2])
    says = ["product, 64x64 float32: layout 2x8 registers, 8x4 lanes, 4x2 warps\n"]
    launch_saying(chain.using(warps=8), *args, tw.tensor([2]), 64, says=says)
    np.testing.assert_array_equal(c.numpy(), expected)


def test_the_fence_for_a_stage_that_threads_read_follows_the_products(cpu):
    _, args, _ = case(128, 128, 64, [1])
    text = printed_ir(chain.using(warps=8), *args, tw.tensor([1]), 64, target="sm_90a")["barriers"]
    assert text.rindex("async_dot") < text.index("proxy_fence") < text.rindex("wgmma_wait")

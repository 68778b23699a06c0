"""How a backward pass is launched: who owns a gradient, what is saved, and what `explain` says of it."""

import numpy as np
import pytest
from differences import Cut, arguments, check_gradients, floats
from layers import linear_gelu, rms_norm, softmax

import tilewright as tw

OWNED, SUMMED, MOVED = (
    "each block computes its own piece",
    "blocks add to the gradient atomically",
    "a launch of its own",
)


def explained(kernel, *args):
    _, passed = arguments(dict(enumerate(args)))
    text = kernel.explain(*passed.values(), target="sm_90a")
    return text.split("\ngradients\n")[1].split("\nptxas")[0]


@tw.kernel(differentiable=True)
def reading(y: tw.Out, x: tw.In, body: tw.Const):
    y.store(tw.sin(body(y, x)))


def in_rows(y, x):
    total = tw.zeros((1, 4), tw.float64)
    for i in range(y.extent[0]):
        total += x.load((y.offset[0] + i, y.offset[1]), (1, 4))
    return total


@pytest.mark.parametrize(
    ("body", "shape", "way"),
    [
        (lambda y, x: x.load_like(y), (10, 7), OWNED),
        (lambda y, x: x.load(y.offset[::-1], (4, 4)), (7, 10), OWNED),
        (lambda y, x: x.load_like(y) * x.load(y.offset, (1, 4)), (10, 7), OWNED),
        (lambda y, x: x[y.index[1], y.index[0]].load(1, 4), (2, 3, 9), OWNED),
        (in_rows, (10, 7), OWNED),
        (lambda y, x: x.load((y.offset[0] + 1, y.offset[1]), (4, 4)), (10, 7), SUMMED),
        (lambda y, x: x.load(y.offset, (5, 4))[1:], (10, 7), SUMMED),
        (lambda y, x: x.load((y.offset[0], 0), (4, 4)), (10, 7), SUMMED),
        (lambda y, x: x.load(y.offset, (4, 4)), (13, 7), SUMMED),
    ],
)
def test_a_block_owns_what_no_other_reads(device, body, shape, way):
    args = Cut(np.zeros((10, 7)), (4, 4)), floats(*shape), body
    assert f"`x`: {way}" in explained(reading, *args)
    check_gradients(reading, *args)


@pytest.mark.parametrize(("piece", "way"), [((16, 32), MOVED), ((8, 8), SUMMED)])
def test_a_loop_of_products_needs_no_tape(every_target, piece, way):
    args = Cut(np.zeros((40, 50)), piece), floats(40, 37) / 4, floats(37, 50), floats(50), 16
    text = explained(linear_gelu, *args)
    assert all(words in text for words in (f"`x`: {way}", f"`w`: {way}", f"`bias`: {SUMMED}", "needs no tape"))
    check_gradients(linear_gelu, *args)


@pytest.mark.parametrize(("kernel", "weights"), [(rms_norm, [floats(5)]), (softmax, [])])
def test_a_block_takes_several_of_very_many_rows(real_device, kernel, weights):
    check_gradients(kernel, Cut(np.zeros((9001, 5)), (1, 8)), floats(9001, 5), *weights)


@pytest.mark.parametrize(("width", "blocks"), [(4096, 4096), (8192, 512), (32768, 32768)])
def test_rows_take_several_waves_of_blocks_and_long_ones_do_not_spill(nvrtc, width, blocks):
    torch = pytest.importorskip("torch")
    x = torch.empty(32768, width, dtype=torch.bfloat16)  # which takes no memory until it is touched
    notes = rms_norm.explain(tw.partition(torch.empty_like(x), (1, width)), x, x[0], target="sm_90a")
    assert f"grid ({blocks}, 1)" in notes.split("\ngradients\n")[1] and "spill from" not in notes


def test_narrow_gradients_are_summed_in_float32(real_device):
    x, weight = tw.ones((2048, 8), tw.bfloat16), tw.ones(8, tw.bfloat16)
    found = rms_norm.vjp(tw.empty_like(x).partition((1, 8)), x, weight, grads={"y": x}, wrt="weight")
    assert found["weight"].dtype == tw.bfloat16
    assert found["weight"].tolist() == [2048] * 8  # bfloat16 would stop at 256


@tw.kernel(differentiable=True)
def recurrence(y: tw.Out, x: tw.In):
    h = tw.zeros(y.shape)
    for t in range(x.shape[0]):
        h = tw.tanh(h + x[t].load(0, 1))
    y.store(h)


@pytest.mark.parametrize(
    ("trips", "words"),
    [
        (64, "a tape of 1 MiB saves what the loop carries, at 64 iterations"),
        (1 << 14, "a tape of 64 MiB saves what the loop carries, at 4096 iterations, and those between them are"),
    ],
)
def test_explain_states_a_tape_s_memory(nvrtc, trips, words):
    assert words in explained(recurrence, Cut(np.zeros(4096, np.float32), 256), np.zeros((trips, 1), np.float32))


@pytest.mark.parametrize(
    ("body", "way"),
    [
        (lambda y, x: x.load_like(y), OWNED),
        (lambda y, x: x.load(y.offset, (4, 4)).sum(), SUMMED),
        (lambda y, x: tw.where(tw.arange(4) < y.extent[0], x.load(y.offset, (4, 4)), 0).T, SUMMED),
    ],
)
def test_a_piece_between_splits(device, body, way):
    args = Cut(np.zeros((10, 7)), (4, 4), splits=[0, 1, 1, 7, 10]), floats(10, 7), body
    assert f"`x`: {way}" in explained(reading, *args)
    check_gradients(reading, *args)


def test_one_more_element_needs_no_wide_copy(device):
    def with_one_element(y, x):
        return x.load_like(y) * 2 + x[y.index[0], 1]

    x = tw.zeros((3, 8), tw.bfloat16)
    args = tw.empty_like(x).partition((1, 8)), x, with_one_element
    assert "1 launch, and 0 bytes" in reading.explain(*args, target="sm_90a")
    assert reading.vjp(*args, grads={"y": tw.ones_like(x)})["x"].tolist() == [[2, 10, *[2] * 6]] * 3


def test_a_weight_that_a_batch_shares_needs_no_atomics(every_target):
    @tw.kernel(differentiable=True)
    def linear(y: tw.Out, x: tw.In, w: tw.In):
        (b, i, j), acc = y.index, tw.zeros((16, 16), tw.float64)
        for k in range(w.tiles((16, 16)).count[1]):
            acc += x[b].tiles((16, 16))[i, k] @ w.tiles((16, 16))[j, k].T
        y.store(tw.tanh(acc))

    args = Cut(np.zeros((3, 20, 18)), (1, 16, 16)), floats(3, 20, 24) / 4, floats(18, 24)
    assert explained(linear, *args).count(MOVED) == 2
    check_gradients(linear, *args)


def test_explain_follows_requires_grad_and_names_what_limits_the_backward_pass(nvrtc):
    torch = pytest.importorskip("torch")
    y, x, w = (torch.empty(1024, 1024, dtype=torch.bfloat16) for _ in range(3))
    text = linear_gelu.explain(tw.partition(y, (128, 256)), x.requires_grad_(), w, w[0], target="sm_90a")
    notes = text.split("\ngradients\n")[1]
    assert f"`x`: {MOVED}" in notes and "`w`:" not in notes and "2 launches, and 2 MiB" in notes
    assert notes.count("a launch has the grid") == 2 and "too few pieces" in notes


@tw.kernel(differentiable=True)
def halves(y: tw.Out, x: tw.In):
    half = x.shape[1] // 2
    y.store(x[:, :half].load_like(y) * x[:, half:].load_like(y))


def test_explain_lists_every_launch_and_finds_many_atomic_additions(nvrtc):
    y, x = (tw.empty((16384, width), tw.bfloat16) for width in (1024, 2048))
    notes = halves.explain(y.partition((1, 512)), x, target="sm_90a").split("\ngradients\n")[1]
    assert "takes 2 launches" in notes and "registers, and writes the gradient of `x`" in notes
    assert "much is added atomically to the gradient of `x`: `y.store(" in notes
    assert "a launch writes the gradient of `x` in bfloat16" in notes
    notes = rms_norm.explain(y.partition((1, 1024)), y.copy(), y[0].copy(), target="sm_90a")
    assert "`weight`: blocks add" in notes and "much is added" not in notes and "_derived_" not in notes
    assert "writes the gradients of `x`, `weight`" in notes


def test_explain_names_a_launch_that_only_runs_checks(nvrtc):
    def steps(y, x):
        assert x[0] > 0
        return tw.floor(x.load_like(y))

    assert "and only runs checks" in explained(reading, Cut(np.zeros(64), (32,)), floats(64), steps)


def test_products_in_tfloat32(real_device):
    @tw.kernel
    def product(y: tw.Out, a: tw.In, b: tw.In):
        (i, j), acc = y.index, tw.zeros(y.shape)
        for k in range(a.shape[1] // 16):
            acc += a.tiles((16, 16))[i, k].astype(tw.tfloat32) @ b.tiles((16, 16))[k, j].astype(tw.tfloat32)
        y.store(acc)

    torch = pytest.importorskip("torch")
    a, b, grad = (torch.tensor(floats(32, 32, seed=i), device=real_device).round().float() for i in range(3))
    found = product.vjp(tw.partition(torch.empty_like(a), (16, 16)), a, b, grads={"y": grad})
    assert torch.equal(found["a"], grad @ b.T) and torch.equal(found["b"], a.T @ grad)


def test_a_loop_longer_than_any_axis_fills_its_tape_s_budget(nvrtc):
    @tw.kernel(differentiable=True)
    def iterated(y: tw.Out, x: tw.In):
        v = x.load_like(y)
        for _ in range(100_000):
            v = tw.sin(v)
        y.store(v)

    assert "at 16384 iterations" in explained(
        iterated, Cut(np.zeros(1024, np.float32), 256), np.zeros(1024, np.float32)
    )


def test_long_unrolled_indices(cpu):
    def hashed(y, x):
        total = tw.zeros((1, 4), tw.float64)
        for i in range(y.extent[0]):
            h = place = i
            for _ in tuple(range(40)):
                h, place = h ^ (h >> 3) + 1, place + place * 2
            total += x.load((h % 8, place % 2), (1, 4)) * x.load((place, 0), (1, 4))
        return total

    assert check_gradients(reading, Cut(np.zeros((8, 4)), (4, 4)), floats(8, 4), hashed)["x"].any()


def test_many_rows_whose_combining_function_reads_each(real_device):
    def body(y, x):
        own = x[y.index[0], 0]
        return tw.reduce(lambda a, b: a + b + own, x.load((0, 0), (1, 4)))

    check_gradients(reading, Cut(np.zeros((9000, 4)), (1, 4)), floats(9000, 4), body)


def test_a_tile_that_two_products_load_is_one_operand(real_device):
    @tw.kernel(differentiable=True)
    def gated(y: tw.Out, x: tw.In, gate: tw.In, up: tw.In):
        (i, j), rows = y.index, x.tiles((16, 16))
        g = u = tw.zeros((16, 16), tw.float64)
        for k in range(rows.count[1]):
            g += rows[i, k] @ gate.tiles((16, 16))[k, j]
            u += rows[i, k] @ up.tiles((16, 16))[k, j]
        y.store(tw.sigmoid(g) * u)

    args = Cut(np.zeros((20, 18)), (16, 16)), floats(20, 24) / 4, floats(24, 18), floats(24, 18, seed=1)
    assert explained(gated, *args).count(MOVED) == 3
    check_gradients(gated, *args)

"""Rotation, clusters, stores by TMA and converted operands: each is right, and `explain` says when it applies."""

import math

import fused
import numpy as np
import pytest
from kernels import attention, matmul
from support import integers, normal

import tilewright as tw
from tilewright.backends.cuda.emit.rings import PipelineState
from tilewright.backends.cuda.schedule import ping_pong
from tilewright.simulator.errors import MachineError


@pytest.fixture(autouse=True)
def _small_tiles_take_turns_too(monkeypatch):
    monkeypatch.setattr(ping_pong, "_WORK_WORTH_TURNS", 0)


def launch(kernel, *args, says=(), target="sm_90a", **options):
    """Run a kernel. Lowered for Hopper, its explanation must hold all of `says`."""
    if target == "sm_90a":
        text = kernel.explain(*args, **options)
        assert [words for words in says if words not in text] == [], text
    kernel(*args, **options)


def whole(*shape, dtype=tw.bfloat16, seed=0, transposed=False):
    """Small whole numbers, so that every product is exact."""
    values = integers(*shape, low=-2, high=3, seed=seed)
    return tw.tensor(values.T, dtype).T if transposed else tw.tensor(values, dtype), values


def softmax_of(scores, v):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


@tw.kernel
def two_layers(c: tw.Out, x: tw.In, up: tw.In, down: tw.In, spans: tw.In, step: tw.Const, twist: tw.Const):
    (BM, D), (i, _) = c.shape, c.index
    left, acc, count = x.tiles((BM, 32))[i, 0], tw.zeros((BM, D)), 0
    for start in range(spans[i, 0], spans[i, 1], step):
        hidden = tw.maximum(left @ up.load((start, 0), (32, 32)).T, 0)
        if start % 64:
            hidden = 1 - hidden
        right = down.load((start, 0), (32, D))
        acc = twist(acc, hidden) + hidden.astype(x.dtype) @ right
        count += 1
    c.store(acc + count)


@pytest.mark.parametrize(
    ("step", "twist", "warps", "stages"),
    [
        (32, lambda acc, h: acc, 4, None),
        (-32, lambda acc, h: h.max(1, keepdims=True) - acc, 8, 2),
        (64, lambda acc, h: -acc, 8, 1),
    ],
)
def test_a_rotated_loop_runs_any_number_of_trips_from_any_start(every_target, step, twist, warps, stages):
    spans, rows = np.array([[0, 0], [32, 33], [64, 0], [0, 130], [32, 96]]), 16 * warps
    spans = spans if step > 0 else spans[:, ::-1].copy()
    (x, xs), (up, ups), (down, downs) = whole(5 * rows, 32), whole(192, 32, seed=1), whole(192, 16, seed=2)
    c, says = (
        tw.zeros((5 * rows, 16)),
        ["the loop is rotated", "on demand", *["two warpgroups take turns"] * (warps == 8)],
    )
    kernel = two_layers.using(warps=warps, stages=stages)
    launch(kernel, c.partition((rows, 16)), x, up, down, tw.tensor(spans), step, twist, says=says, target=every_target)
    for left, (first, stop), result in zip(xs.reshape(5, rows, 32), spans, c.numpy().reshape(5, rows, 16), strict=True):
        acc = np.zeros((rows, 16))
        for start in range(first, stop, step):
            hidden = np.maximum(left @ ups[start : start + 32].T, 0)
            hidden = 1 - hidden if start % 64 else hidden
            acc = twist(acc, hidden) + hidden @ downs[start : start + 32]
        np.testing.assert_array_equal(result, acc + len(range(first, stop, step)))


def test_a_fault_in_a_rotated_loop_is_reported(every_target):
    (o, _), (q, _), (k, _) = (normal(1, 1, length, 16, dtype=tw.float16) for length in (128, 128, 64))

    @tw.kernel
    def paged(o: tw.Out, q: tw.In, k: tw.In, pages: tw.In):
        left, acc = q[0, 0].tiles((128, 16))[0, 0], tw.zeros((128, 16))
        for j in range(pages.shape[0]):
            p = (left @ k[0, 0].tiles((16, 16))[j, 0].T).astype(k.dtype)
            acc += p @ k[0, 0].tiles((16, 16))[pages[j], 0]
        o.store(acc)

    launch(
        paged.using(warps=8), o.partition(o.shape), q, k, tw.tensor([0, 9, 1]), says=["is rotated"], target=every_target
    )
    with pytest.raises(tw.BoundsError, match="tile index 9"):
        o.numpy()


def test_a_loop_that_needs_its_last_result_at_once_is_not_rotated(every_target):
    @tw.kernel
    def recurrent(c: tw.Out, w: tw.In):
        state = tw.ones((64, 16))
        for k in range(w.shape[0] // 16):
            hidden = (state.astype(w.dtype) @ w.tiles((16, 16))[k, 0]).clip(-2, 2)
            state = hidden.astype(w.dtype) @ w.tiles((16, 16))[k, 0].T
        c.store(state)

    (w, ws), c, state = whole(48, 16), tw.zeros((64, 16)), np.ones((64, 16))
    launch(
        recurrent,
        c.partition((64, 16)),
        w,
        says=["not rotated: a trip needs the last one's result"],
        target=every_target,
    )
    for part in ws.reshape(3, 16, 16):
        state = (state @ part).clip(-2, 2) @ part.T
    np.testing.assert_array_equal(c.numpy(), state)


@pytest.mark.parametrize("kind", ["full", "causal", "window", "biased"])
def test_attention_and_its_variants(every_target, kind):
    length, size = (1000, 128) if "cuda" in every_target else (200, 16)
    (o, _), (q, qs), (k, ks), (v, vs) = (normal(1, 2, length, size, dtype=tw.bfloat16, seed=i) for i in range(4))
    behind, slopes = np.arange(length)[:, None] - np.arange(length), np.array([0.5, 0.01], np.float32)
    kernel, extra, seen, says = {
        "full": (attention, False, True, "share `k` and `v` by multicast"),
        "causal": (attention, True, behind >= 0, "from the end of grid axis 2"),
        "window": (fused.window_attention, 70, (behind >= 0) & (behind < 70), "on demand"),
        "biased": (fused.biased_attention, tw.tensor(slopes), behind >= 0, "on demand"),
    }[kind]
    args = o.partition((1, 1, 128, size)), q, k, v, size**-0.5, extra, 64
    launch(
        kernel.using(warps=8),
        *args,
        says=[says, "is rotated", "two warpgroups take turns", "by TMA, beside"],
        target=every_target,
    )
    scores = qs @ ks.swapaxes(2, 3) * size**-0.5 - (kind == "biased") * slopes[:, None, None] * behind
    np.testing.assert_allclose(o.numpy().astype(np.float64), softmax_of(np.where(seen, scores, -np.inf), vs), atol=0.03)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("grid", "cluster", "says"),
    [
        ((2, 3), None, "clusters of 2 blocks along grid axis 0 share `b`"),
        ((3, 2), 2, "clusters of 2 blocks along grid axis 1 share `a`"),
        ((6, 2), 4, "clusters of 4 blocks along grid axis 0 and 1 share `a` and `b`"),
        ((4, 1), 99, "clusters of 4 blocks along grid axis 0 share `b`"),
        ((3, 1), 2, "no clusters: no grid axis has an even number"),
        ((2, 1), 1, "no clusters: the hint is 1"),
    ],
)
def test_clusters_share_tiles(device, grid, cluster, says, transposed):
    m, n = 64 * grid[0] - 9, 64 * grid[1] - 8
    (a, x), (b, y), c = whole(m, 96), whole(96, n, transposed=transposed), tw.zeros((m, n))
    launch(matmul.using(cluster=cluster, stages=2), c.partition((64, 64)), a, b, 32, says=[says], target=device)
    np.testing.assert_array_equal(c.numpy(), x @ y)


def test_a_batch_of_products_shares_its_weights(every_target):
    @tw.kernel
    def batched(c: tw.Out, a: tw.In, b: tw.In):
        (n, i, j), acc = c.index, tw.zeros((64, 32))
        for k in range(2):
            acc += a[n].tiles((64, 32))[i, k] @ b.tiles((32, 32))[k, j]
        c.store(acc)

    (a, x), (b, y), c = whole(4, 50, 64), whole(64, 24), tw.zeros((4, 50, 24))
    launch(batched, c.partition((1, 64, 32)), a, b, says=["along grid axis 0 share `b`"], target=every_target)
    np.testing.assert_array_equal(c.numpy(), x @ y)


@pytest.mark.parametrize(
    ("dtype", "view", "says"),
    [
        (tw.bfloat16, lambda c: c[1:71, 16:152], "by TMA, beside"),
        (tw.float32, lambda c: c[1:71, 16:152], "by TMA, beside"),
        (tw.float8_e5m2, lambda c: c[1:71, 16:160], "by TMA, beside"),
        (tw.float64, lambda c: c[1:71, 16:152], "by TMA, beside"),
        (tw.float16, lambda c: c[1:137, 16:88].T, "by TMA, beside"),
        (tw.bfloat16, lambda c: c[1:71, 16:150], "not by TMA: TMA needs rows"),
    ],
)
def test_a_store_by_tma_stops_at_the_edges_of_its_view(device, dtype, view, says):
    c, expected = tw.full((160, 176), 7, dtype), np.full((160, 176), 7, dtype.numpy)
    (a, x), (b, y) = whole(view(c).shape[0], 16), whole(16, view(c).shape[1], transposed=True)
    launch(matmul, view(c).partition((64, 128)), a, b, 16, says=[says], target=device)
    view(expected)[...] = (x @ y).astype(np.float32)
    np.testing.assert_array_equal(c.numpy(), expected)


def test_an_output_that_was_read_before_is_stored_by_tma(device):
    @tw.kernel
    def accumulate(c: tw.Out, a: tw.In):
        c.store(c.load() + a.load((0, 0), (64, 16)) @ a.load((0, 0), (64, 16)).T)

    (a, x), c = whole(64, 16), tw.ones((64, 64))
    launch(accumulate, c.partition((64, 64)), a, says=["by TMA"], target=device)
    np.testing.assert_array_equal(c.numpy(), 1 + x @ x.T)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("piece", [(256, 128), (16, 64), (64, 32)])
def test_int8_weights_are_scaled_in_registers(every_target, piece, transposed):
    m, n, k = (1000, 2048, 512) if "cuda" in every_target else (piece[0] - 3, piece[1] + 16, 80)
    (x, xs), (w, ws), c = whole(m, k), whole(k, n, dtype=tw.int8, transposed=transposed), tw.zeros((m, n), tw.bfloat16)
    scales, says = 2.0 ** integers(n, low=-2, high=2), ["`x` and `w` by TMA", "its transpose" * (piece[1] >= 64)]
    args = c.partition(piece), x, w, tw.tensor(scales, tw.bfloat16), 32
    launch(fused.dequantised_matmul, *args, says=[*says, "through wgmma"], target=every_target)
    np.testing.assert_array_equal(c.numpy(), (xs @ (ws * scales)).astype(tw.bfloat16.numpy))


def test_gathered_rows_and_a_tile_with_other_uses(every_target):
    @tw.kernel
    def routed(c: tw.Out, x: tw.In, w: tw.In, rows: tw.In):
        chosen, acc = rows.tiles(64)[c.index[0]], tw.zeros((64, 32))
        for k in range(2):
            right = w.tiles((32, 32))[k, 0]
            acc += x.gather((chosen[:, None], k * 32 + tw.arange(32))) @ right + right.sum(axis=0)
        c.store(acc)

    (x, xs), (w, ws), rows, c = whole(50, 64), whole(64, 32), integers(100, low=0, high=50), tw.zeros((100, 32))
    launch(routed, c.partition((64, 32)), x, w, tw.tensor(rows), says=["through wgmma"], target=every_target)
    np.testing.assert_array_equal(c.numpy(), xs[rows] @ ws + ws.sum(axis=0))


@pytest.mark.parametrize("dtype", [tw.float8_e4m3fn, tw.float8_e5m2], ids=str)
@pytest.mark.parametrize(("piece", "depth"), [((64, 256), 128), ((128, 16), 256), ((16, 64), 32)])
def test_float8_keeps_small_terms_beside_a_large_sum(device, dtype, piece, depth):
    x, y = integers(piece[0], 512, low=-1, high=2), integers(512, piece[1], low=-1, high=2)
    x[:, :128], y[:128] = 128, 2  # these alone sum to 2**15, past what tensor cores keep
    c, args = tw.zeros(piece), (tw.tensor(x, dtype), tw.tensor(y.T, dtype).T, depth)
    launch(matmul, c.partition(piece), *args, says=["through wgmma", "added up in float32"], target=device)
    np.testing.assert_array_equal(c.numpy(), x @ y)


def test_the_fused_epilogues(every_target):
    (x, xs), (w, ws), (u, us) = (
        normal(*shape, dtype=tw.bfloat16, seed=i) for i, shape in enumerate([(70, 32), (32, 72), (32, 72)])
    )
    (bias, biases), c = normal(72), tw.zeros((70, 72), tw.float16)
    fused.swiglu(c.partition((64, 64)), x, w, u, 16)
    np.testing.assert_allclose(c.numpy(), (xs @ ws) / (1 + np.exp(-xs @ ws)) * (xs @ us), rtol=1e-3, atol=1e-4)
    fused.linear_gelu(c.partition((64, 64)), x, w, bias, 16)
    z = xs @ ws + biases
    np.testing.assert_allclose(c.numpy(), z * (0.5 + 0.5 * np.vectorize(math.erf)(z / 2**0.5)), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("fn", [tw.erf, tw.exp, lambda x: 3 / x], ids=["erf", "exp", "div"])
def test_a_function_whose_result_is_narrowed_is_still_right_to_rounding(real_device, fn):
    @tw.kernel
    def both(narrow: tw.Out, wide: tw.Out, x: tw.In, again: tw.In):
        narrow.store(fn(x.load_like(narrow)))
        wide.store(fn(again.load_like(wide)))

    sizes = np.concatenate([np.geomspace(1e-38, 1e38, 3000), np.linspace(0, 12, 3000), [np.inf, np.nan]])
    x = tw.tensor(np.concatenate([sizes, -sizes]), tw.float32)
    for dtype, unit in ((tw.float16, 2**-11), (tw.bfloat16, 2**-8)):
        narrow, wide = tw.zeros(x.shape, dtype), tw.zeros(x.shape)
        both(narrow.partition(256), wide.partition(256), x, x)
        found, exact = narrow.numpy().astype(np.float64), wide.numpy().astype(np.float64)
        inside = (
            ~(abs(exact) > 6e4) | np.isinf(exact) if dtype is tw.float16 else ~np.isclose(abs(exact), 3.4e38, rtol=0.01)
        )
        np.testing.assert_allclose(
            found[inside], exact[inside], rtol=1.05 * unit, atol=4e-8 if dtype is tw.float16 else 1e-40
        )


@tw.kernel
def scaled_steps(c: tw.Out, a: tw.In, b: tw.In, scales: tw.In, each_trip: tw.Const):
    acc = tw.zeros(c.shape) + scales[0]
    for k in range(0, a.shape[1], 32):
        acc += (
            a.load((0, k), (64, 32))
            @ b.load((k, 0), (32, 64))
            * (scales.gather(tw.arange(4096).reshape(64, 64) * k % 96) if each_trip else 2)
        )
    c.store(acc)


@pytest.mark.parametrize("each_trip", [False, True])
def test_a_kernel_starts_early_or_has_read_only_loads_but_never_both(nvrtc, each_trip):
    a = tw.zeros((64, 64), tw.bfloat16)
    args = tw.zeros((64, 64)).partition((64, 64)), a, a, tw.zeros(96), each_trip
    assert ("ld.global.nc" in scaled_steps.compile(*args).cuda) is each_trip
    assert ("the launch starts while" in scaled_steps.explain(*args)) is not each_trip


def test_early_launches_keep_their_order_on_a_stream_and_in_a_graph(real_device):
    n = 1024 if real_device == "cuda" else 64
    a, b, shift = (
        tw.eye(n, dtype=tw.float16),
        tw.zeros((n, n), tw.float16),
        tw.tensor(np.roll(np.eye(n), 1, 1), tw.float16),
    )

    def steps():
        for _ in range(10):
            matmul(b.partition((64, 64)), a, shift)
            matmul(a.partition((64, 64)), b, shift)
        b[...] = 0

    steps()
    with tw.capture() as graph:
        steps()
    graph.replay()
    graph.replay()
    np.testing.assert_array_equal(a.numpy(), np.roll(np.eye(n), 60, 1))


@pytest.mark.parametrize(("stages", "count"), [(1, 2), (2, 3)])
def test_a_turn_ends_before_it_needs_more_stages_than_the_ring_has(device, stages, count):
    @tw.kernel
    def chain(c: tw.Out, q: tw.In, w: tw.In, OTHERS: tw.Const):
        x, weights = q.tiles((128, 128))[0, 0] + 0, w.tiles((128, 128))
        for j in range(0, weights.count[0], 1 + len(OTHERS)):
            s = x @ weights[j, 0]
            for m in OTHERS:
                s += x @ weights[j + m, 0]
            x = tw.clip(s, -1, 1).astype(q.dtype)
        c.store(x)

    (q, x), (w, weights), c = whole(128, 128), whole(256 * count, 128), tw.zeros((128, 128))
    args = c.partition((128, 128)), q, w, tuple(range(1, count))
    launch(chain.using(stages=stages), *args, says=["take turns"], target=device)
    for layer in weights.reshape(2, count, 128, 128).sum(axis=1):
        x = np.clip(x @ layer, -1, 1)
    np.testing.assert_array_equal(c.numpy(), x)


def rank_update(c, a, b, BK, sign, acc):
    (BM, BN), (i, j) = c.shape, c.index
    for k in range(a.tiles((BM, BK)).count[1]):
        if sign > 0:
            acc += a.tiles((BM, BK))[i, k] @ b.tiles((BK, BN))[k, j]
        else:
            acc -= a.tiles((BM, BK))[i, k] @ b.tiles((BK, BN))[k, j]
    return acc


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("second_depth", [16, 64])
def test_a_second_loop_a_subtraction_and_an_added_output(every_target, sign, second_depth):
    @tw.kernel
    def update(c: tw.Out, a: tw.In, b: tw.In, u: tw.In, v: tw.In):
        acc = rank_update(c, a, b, 32, sign, tw.zeros(c.shape))
        c.store(rank_update(c, u, v, second_depth, -sign, acc) + c.load())

    m, n, k = (2000, 2040, 1000) if "cuda" in every_target else (200, 136, 168)
    (a, xa), (b, xb), (u, xu), (v, xv) = whole(m, k), whole(k, n), whole(m, 72), whole(72, n)
    c, before = whole(m, n, dtype=tw.float32)
    says = ["`a`, `b`, `u` and `v` by TMA", "stay in flight", "by TMA, beside"]
    launch(update, c.partition((128, 64)), a, b, u, v, says=says, target=every_target)
    np.testing.assert_array_equal(c.numpy(), before + sign * (xa.astype(float) @ xb - xu.astype(float) @ xv))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_tile_that_a_product_is_added_to_is_fetched_ahead_for_the_next(every_target, sign):
    @tw.kernel
    def corrected(c: tw.Out, u: tw.In, w: tw.In):
        acc, left = tw.zeros((64, 64)), w.load((0, 0), (64, 64))
        for k in range(u.shape[0] // 64):
            own, product = u.tiles((64, 64))[k, 0], left @ w.tiles((64, 64))[k, 0]
            acc += left @ tw.clip(own + product if sign > 0 else own - product, -2, 2).astype(w.dtype)
        c.store(acc)

    (u, xu), (w, xw), c = whole(192, 64, seed=1), whole(192, 64), tw.zeros((64, 64))
    launch(corrected, c.partition((64, 64)), u, w, says=["`u`, 64x64 bfloat16: fetched ahead"], target=every_target)
    inner = xu.reshape(3, 64, 64) + sign * xw[:64] @ xw.reshape(3, 64, 64)
    np.testing.assert_array_equal(c.numpy(), xw[:64] @ np.clip(inner, -2, 2).sum(axis=0))


def test_a_block_outlives_the_arrivals_of_its_cluster(device, monkeypatch):
    if not device.startswith("sm_"):
        pytest.skip("only the emulator can tell")
    a, c = tw.ones((128, 64), tw.float16), tw.zeros((128, 64))
    monkeypatch.setattr(PipelineState, "wait_until_drained", lambda state: None)
    with pytest.raises(MachineError, match="a block that has ended"):
        tw.kernel(matmul.__wrapped__)(c.partition((64, 64)), a, a[:64], 16)

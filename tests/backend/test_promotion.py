"""Products that start from zero in each trip, and that threads add to a sum: scaled ones, and those of float8."""

import numpy as np
import pytest
from support import integers, launch_saying

import tilewright as tw

FLOAT8 = tw.float8_e4m3fn


@tw.kernel
def scaled(c: tw.Out, a: tw.In, b: tw.In, scales: tw.In, BK: tw.Const):
    BM, BN = c.shape
    acc = tw.zeros((BM, BN))
    for k in range(scales.shape[1]):
        product = a.load((0, k * BK), (BM, BK)) @ b.load((0, k * BK), (BN, BK)).T
        acc += product.astype(tw.float32) * scales.load((0, k), (BM, 1))
    c.store(acc)


@pytest.mark.parametrize(
    ("dtype", "piece", "stages"),
    [(FLOAT8, (256, 128), None), (tw.int8, (128, 256), 1), (tw.bfloat16, (64, 224), 2)],
    ids=str,
)
def test_a_product_that_does_not_fit_beside_its_sum_goes_in_parts(device, dtype, piece, stages):
    (m, n), steps = piece, 3
    a, b = integers(m, steps, 32, low=-2, high=3), integers(n, steps, 32, low=-2, high=3, seed=1)
    scales, c = integers(m, steps, seed=2), tw.zeros(piece)
    operands = (tw.tensor(x.reshape(len(x), -1), dtype) for x in (a, b))
    args = c.partition(piece), *operands, tw.tensor(scales, tw.float32), 32
    launch_saying(scaled.using(stages=stages), *args, says=["in 2 parts"])
    np.testing.assert_array_equal(c.numpy(), np.einsum("msk,nsk,ms->mn", a, b, scales))


@pytest.mark.parametrize(
    ("piece", "types"), [((64, 32), (FLOAT8, tw.float8_e5m2)), ((8, 64), (tw.float8_e5m2, FLOAT8))], ids=str
)
def test_one_type_of_float8_is_multiplied_by_the_other_as_it_is(every_target, piece, types):
    a, b = integers(piece[0], 32, low=-7, high=8), integers(piece[1], 32, low=-7, high=8, seed=1)
    c = tw.zeros(piece)
    args = c.partition(piece), *map(tw.tensor, (a, b), types), tw.ones((piece[0], 1)), 32
    assert "as float16" not in scaled.explain(*args, target="sm_90a")
    scaled(*args)
    np.testing.assert_array_equal(c.numpy(), a @ b.T)


def test_scaled_float8_neither_spills_nor_fences_its_scales(nvrtc):
    a, b, scales = tw.empty((256, 1024), FLOAT8), tw.empty((128, 1024), FLOAT8), tw.empty((256, 8))
    compiled = scaled.compile(
        tw.empty((256, 128), tw.bfloat16).partition((256, 128)), a, b, scales, 128, target="sm_90a"
    )
    first, last = compiled.cuda.index("wgmma.fence"), compiled.cuda.rindex("wgmma.wait_group")
    assert compiled.spills == 0
    assert "ld.shared" in compiled.cuda[first:last]
    assert "fence.proxy" not in compiled.cuda[first:last]


@tw.kernel
def scaled_both_ways(c: tw.Out, a: tw.In, b: tw.In, rows: tw.In, columns: tw.In, BK: tw.Const, scale: tw.Const):
    BM, BN = c.shape
    acc = tw.zeros((BM, BN))
    for k in range(rows.shape[1]):
        product = a.load((0, k * BK), (BM, BK)) @ b.load((0, k * BK), (BN, BK)).T
        acc += scale(product, rows.load((0, k), (BM, 1)), columns.load((0, k), (BN, 1)).T)
    c.store(acc)


SCALINGS = [lambda p, rows, columns: p * rows * columns, lambda p, rows, columns: p * (rows * columns)]


@pytest.mark.parametrize("scale", SCALINGS, ids=["in turn", "together"])
def test_each_part_reads_the_scales_of_the_columns_again(device, scale):
    a, b = integers(256, 3, 32, low=-2, high=3), integers(128, 3, 32, low=-2, high=3, seed=1)
    rows, columns, c = integers(256, 3, seed=2), integers(128, 3, seed=3), tw.zeros((256, 128))
    operands = (tw.tensor(x.reshape(len(x), -1), FLOAT8) for x in (a, b))
    args = c.partition(c.shape), *operands, tw.tensor(rows, tw.float32), tw.tensor(columns, tw.float32), 32, scale
    launch_saying(scaled_both_ways.using(stages=2), *args, says=["in 2 parts"])
    np.testing.assert_array_equal(c.numpy(), np.einsum("msk,nsk,ms,ns->mn", a, b, rows, columns))


def test_scales_for_rows_and_columns_do_not_spill(nvrtc):
    a, scales, c = tw.empty((256, 1024), FLOAT8), tw.empty((256, 8)), tw.empty((256, 128), tw.bfloat16)
    args = c.partition(c.shape), a, a, scales, scales, 128, SCALINGS[1]
    assert scaled_both_ways.compile(*args, target="sm_90a").spills == 0


@tw.kernel
def chained(o: tw.Out, q: tw.In, k: tw.In, v: tw.In, decay: tw.In, trips: int, FORM: tw.Const):
    """Attention's loop, in whole numbers. `v` is (size, keys)."""
    (BM, D), BN = o.shape, 64
    query, acc = q.load((0, 0), (BM, D)), tw.zeros((BM, D))
    for j in range(trips):
        if FORM == "skipping" and j == 1:
            continue
        p = tw.clip(query @ k.load((j * BN, 0), (BN, D)).T, -4, 4)
        alpha, values = decay.load((0, j), (BM, 1)), v.load((0, j * BN), (D, BN)).T
        if FORM == "permuted":
            p = p.reshape(BM, BN // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(BM, BN)
        if FORM == "scaled":
            acc -= (p.astype(v.dtype) @ values) * alpha
        else:
            acc = acc * alpha + p.astype(v.dtype) @ values
    o.store(acc)


@pytest.mark.parametrize(
    ("form", "dtype", "trips"),
    [("plain", FLOAT8, 3), ("permuted", FLOAT8, 2), ("skipping", tw.float8_e5m2, 4), ("scaled", tw.bfloat16, 3)],
    ids=str,
)
def test_a_loop_rotates_with_what_adds_its_last_product(every_target, form, dtype, trips):
    q, k, v = (integers(rows, 32, low=-2, high=3, seed=i) for i, rows in enumerate((64, 256, 256)))
    decay, o, expected = integers(64, 4, low=1, high=4, seed=3), tw.zeros((64, 32)), 0
    for j in (j for j in range(trips) if form != "skipping" or j != 1):
        keys = slice(64 * j, 64 * j + 64)
        product, alpha = np.clip(q @ k[keys].T, -4, 4) @ v[keys], decay[:, j, None]
        expected = expected - product * alpha if form == "scaled" else expected * alpha + product
    if form == "permuted":
        v = v.reshape(-1, 2, 4, 2, 32).swapaxes(1, 2).reshape(v.shape)
    operands = (tw.tensor(x.copy(), dtype) for x in (q, k, v.T))
    args = o.partition((64, 32)), *operands, tw.tensor(decay, tw.float32), trips, form
    launch_saying(chained, *args, says=["the loop is rotated"])
    np.testing.assert_array_equal(o.numpy(), expected)


@tw.kernel
def powers(o: tw.Out, q: tw.In, k: tw.In, v: tw.In):
    BM, D = o.shape
    query, acc = q.load((0, 0), (BM, 32)), tw.zeros((BM, D))
    for j in range(0, k.shape[0], 128):
        p = tw.exp2(tw.clip(query @ k.load((j, 0), (128, 32)).T, -2, 2))
        acc += p.astype(v.dtype) @ v.load((0, j), (D, 128)).T
    o.store(acc)


@pytest.mark.parametrize("stages", [1, None])
def test_three_warpgroups_take_turns_at_their_exponentials(device, stages):
    q, k, v = (integers(*shape, low=-1, high=2, seed=i) for i, shape in enumerate([(192, 32), (384, 32), (104, 384)]))
    o = tw.zeros((192, 104))
    args = o.partition((192, 104)), *(tw.tensor(x, FLOAT8) for x in (q, k, v))
    launch_saying(powers.using(stages=stages), *args, says=["the three warpgroups take turns"])
    np.testing.assert_allclose(o.numpy(), 2.0 ** np.clip(q @ k.T, -2, 2) @ v.T)


def test_two_warpgroups_get_no_schedule_that_only_three_have_registers_for(nvrtc):
    q, v, o = tw.empty((384, 128), FLOAT8), tw.empty((128, 384), FLOAT8), tw.empty((192, 128))
    texts = (powers.using(warps=n).explain(o.partition((192, 128)), q, q, v, target="sm_90a") for n in (None, 8))
    assert ["each trip's product starts from zero" in text for text in texts] == [True, False]


@pytest.mark.parametrize(("form", "shuffles"), [("plain", True), ("permuted", False)])
def test_float8_weights_stay_in_registers(nvrtc, form, shuffles):
    q, v, o = tw.empty((256, 128), FLOAT8), tw.empty((128, 256), FLOAT8), tw.empty((128, 128))
    cuda = chained.compile(o.partition((128, 128)), q, q, v, tw.empty((128, 4)), 4, form, target="sm_90a").cuda
    products = cuda[cuda.index("wgmma.fence") : cuda.rindex("wgmma.wait_group")]
    assert "f32.f16.f16" not in cuda
    assert "st.shared" not in products
    assert ("__shfl_sync" in products) == shuffles


def test_chained_float8_keeps_small_terms_beside_a_large_sum(device):
    """The first trip's sum is 2¹⁶ times each later term, which tensor cores alone would drop."""
    q, k, v = np.ones((64, 32)), np.ones((256, 32)), np.full((32, 256), 0.25)
    v[:, :64], o = 256, tw.zeros((64, 32))
    chained(o.partition((64, 32)), *(tw.tensor(x, FLOAT8) for x in (q, k, v)), tw.ones((64, 4)), 4, "plain")
    assert (o.numpy() == 4 * (64 * 256 + 192 * 0.25)).all()

"""Tiles of any size: no padding shows, and products do no work on it."""

import re

import numpy as np
import pytest
from exact_products import check_product, product
from support import check_tiles, integers, launch_saying, whole_numbers

import tilewright as tw

SHAPES = [(3,), (5, 7), (6, 96), (33, 3), (3, 5, 6), (1, 1100)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_reductions_see_no_padding(device, shape, dtype):
    x = integers(*shape, low=1, high=90, dtype=dtype)

    def many(x, axis, xp):
        kept = {"axis": axis, "keepdims": True}
        spread = xp.min(x, **kept) + 2 * xp.max(-x, **kept) + xp.sum(x + 1, **kept) + xp.all(x > 0, **kept)
        return spread + 3 * xp.argmin(x, **kept) + xp.any(x < 1, **kept) + xp.prod(xp.sign(x), **kept) + x

    for axis in dict.fromkeys([0, len(shape) - 1, None]):
        check_tiles(lambda x, axis=axis: many(x, axis, tw), x, expected=many(x, axis, np), same_type=False)


def test_a_mean_a_scan_and_a_reduction_in_order(device):
    x = integers(5, 12, low=1, dtype=np.float32)
    check_tiles(lambda x: x.mean(axis=1) + x.mean(), x, expected=x.mean(axis=1) + x.mean(), rtol=1e-6)
    check_tiles(lambda x: x.cumsum(0) + x.cumsum().reshape(5, 12), x, expected=x.cumsum(0) + x.cumsum().reshape(5, 12))
    check_tiles(lambda x: tw.reduce(lambda a, b: b, x, 1), x, expected=x[:, -1])


@pytest.mark.parametrize(
    "rearranged",
    [
        lambda x: x.reshape(3, 2, 3, 8),
        lambda x: x.reshape(24, 6),
        lambda x: x.reshape(144),
        lambda x: x.T.reshape(9, 16),
        lambda x: x[1:, 3:],
        lambda x: x[::-1, 20:2:-3],
        lambda x: x[:, :12] - x[:, 12:],
        lambda x: x[5] + x[:, 23, None],
    ],
)
def test_rearrangements(device, rearranged):
    x = np.arange(144, dtype=np.int32).reshape(6, 24)
    check_tiles(rearranged, x, expected=rearranged(x))


@tw.kernel
def moved(y: tw.Out, counts: tw.Atomic, x: tw.In, at: tw.In):
    places = at.load_like(y)
    y.store(x.gather(places - 1, mask=y.valid) + x.load(y.offset[0], y.shape, fill=9), mask=places != 4)
    counts.add(tw.arange(y.shape[0]) % 5, 1)


def test_padding_is_neither_checked_nor_stored_nor_counted(device):
    x, at, y, counts = integers(20), integers(23, low=1, high=21), tw.zeros(23, tw.int32), tw.zeros(5, tw.int32)
    moved(y.partition(10), counts, tw.tensor(x), tw.tensor(at))
    assert (y.numpy() == np.where(at != 4, x[at - 1] + np.pad(x, (0, 3), constant_values=9), 0)).all()
    assert (counts.numpy() == 6).all()
    at[19] = 21
    with pytest.raises(tw.BoundsError, match="index 20"):
        moved(y.partition(10), counts, tw.tensor(x), tw.tensor(at))
        tw.synchronize()


def test_print_shows_the_real_elements(device, capsys):
    @tw.kernel
    def shows(y: tw.Out):
        print(tw.arange(6).reshape(2, 3), 7, tw.arange(3))

    shows(tw.zeros(1).partition(1))
    tw.synchronize()
    assert re.findall(r"\d", capsys.readouterr().out) == list("0123457012")


@pytest.mark.parametrize(
    ("tile", "dtype", "transposed"),
    [
        ((128, 176, 32), tw.bfloat16, (False, True)),
        ((64, 96, 80), tw.float16, (False, False)),
        ((96, 64, 48), tw.float16, (True, False)),
        ((192, 160, 16), tw.float16, (False, False)),
        ((48, 40, 24), tw.bfloat16, (False, False)),
        ((64, 72, 96), tw.int8, (False, True)),
        ((64, 160, 160), tw.float8_e4m3fn, (False, True)),
        ((64, 264, 16), tw.float16, (False, False)),
        ((24, 24, 24), tw.float64, (False, False)),
        ((20, 12, 12), tw.float32, (False, False)),
        ((3, 5, 7), tw.float16, (False, False)),
    ],
    ids=str,
)
def test_products(every_target, tile, dtype, transposed):
    check_product((tile[0] + 16, 2 * tile[1], 2 * tile[2]), tile, dtype, transposed, stages=2)


@pytest.mark.parametrize(
    ("tile", "width", "count"), [((128, 176, 64), 176, 4), ((192, 128, 64), 192, 4), ((128, 192, 96), 192, 6)]
)
def test_wgmma_has_the_tile_s_own_width_and_steps(nvrtc, tile, width, count):
    a, c = tw.zeros((1536, 1536), tw.bfloat16), tw.zeros((1536, 1536), tw.bfloat16)
    compiled = product.compile(tw.zeros(c.shape).partition(tile[:2]), a, a, tile[2], target="sm_90a")
    assert set(re.findall(r"m64n(\d+)k16", compiled.cuda)) == {str(width)} and not compiled.spills
    assert len(re.findall(r"wgmma\d+\(v", compiled.cuda)) == count


def test_mma_sync_skips_padding(nvrtc):
    a, c = tw.zeros((1536, 1536), tw.bfloat16), tw.zeros((1536, 1536))
    compiled = product.using(warps=4).compile(c.partition((96, 96)), a, a, 48, target="sm_80")
    assert 4 * compiled.cuda.count("mma.sync") == 96 * 96 * 48 // (16 * 8 * 16)


@tw.kernel
def attends(o: tw.Out, q: tw.In, k: tw.In, v: tw.In, length: int, BN: tw.Const):
    query, acc, total = q.load_like(o), tw.zeros(o.shape), 0.0
    for j in range(0, length, BN):
        weights = tw.clip(query @ k[:length].load((j, 0), (BN, o.shape[1])).T, 0, 2)
        total += weights.sum(axis=1, keepdims=True)
        acc += weights.astype(q.dtype) @ v[:length].load((j, 0), (BN, o.shape[1]))
    o.store(acc + total)


@pytest.mark.parametrize(("rows", "size", "step"), [(128, 96, 80), (64, 80, 48), (64, 192, 32), (192, 64, 32)])
def test_attention_with_nan_beyond_its_keys(every_target, rows, size, step):
    (q, qs), (_, ks), (_, vs) = (whole_numbers(n, size, seed=seed) for seed, n in enumerate([rows + 9, 200, 200]))
    ks[170:] = vs[170:] = np.nan
    o, k, v = tw.zeros(q.shape), tw.tensor(ks, tw.float16), tw.tensor(vs, tw.float16)
    launch_saying(attends.using(stages=2), o.partition((rows, size)), q, k, v, 170, step, says=["is rotated"])
    np.testing.assert_array_equal(o.numpy(), (qs @ ks[:170].T).clip(0, 2) @ (vs[:170] + 1))


@pytest.mark.parametrize(("axis", "threads"), [(1, 3 * 128 + 128), (0, 2 * 128 + 128)])
def test_192_rows_take_three_warpgroups_unless_they_must_meet(device, axis, threads):
    @tw.kernel
    def lowered(c: tw.Out, a: tw.In, b: tw.In):
        whole = a.load((0, 0), (192, 32)) @ b.load((0, 0), (32, 160))
        c.store(whole - whole.max(axis, keepdims=True))

    (a, xs), (b, ys), c = whole_numbers(192, 32), whole_numbers(32, 160), tw.zeros((192, 160))
    launch_saying(lowered, c.partition((192, 160)), a, b, says=[f"a block has {threads} threads"])
    np.testing.assert_array_equal(c.numpy(), xs @ ys - (xs @ ys).max(axis, keepdims=True))


def test_the_fourth_warpgroup_starts_if_only_it_holds_some_rows(device):
    @tw.kernel
    def beside(c: tw.Out, p: tw.Out, q: tw.Out, a: tw.In, u: tw.In):
        c.store(a.load((0, 0), (192, 32)) @ a.load((0, 0), (32, 160)))
        p.store(u.load((0, 0), p.shape))
        q.store(u.load((0, 0), q.shape))

    outputs = [tw.zeros(shape) for shape in ((192, 160), (96, 16), (120, 12))]
    beside(*(out.partition(out.shape) for out in outputs), tw.ones((192, 160), tw.float16), tw.ones((128, 16)))
    assert [np.unique(out.numpy()).tolist() for out in outputs] == [[32], [1], [1]]


@pytest.mark.parametrize("dtype", [tw.int32, tw.int64])
@pytest.mark.parametrize("limit", [-(2**31), -1, 0, 700, 1535, 2047, 2**31 - 1])
def test_positions_are_compared_with_any_limit(device, dtype, limit):
    @tw.kernel
    def below(y: tw.Out, limit: int):
        positions, bound = tw.arange(2000, dtype=dtype), dtype(limit)
        y.store((positions < bound) + 2 * (positions[None] < max(bound, 1500)))

    y = tw.zeros((2, 2000), tw.int32)
    below.using(warps=1)(y.partition(y.shape), limit)
    assert (y.numpy() == (np.arange(2000) < limit) + 2 * (np.arange(2000) < max(limit, 1500))).all()

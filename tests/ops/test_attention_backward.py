"""Attention's gradients with every option, whether the scores' gradient is stored or computed again."""

import math

import numpy as np
import pytest
from attention_cases import TOLERANCES, exact, exact_packed, given, torch

import tilewright as tw
from tilewright import ops
from tilewright.ops.kernels.attention import chunks, gradients

OPTIONS = {
    "full": {},
    "causal": {"causal": True},
    "end": {"causal": True, "align": "end"},
    "window": {"window": 20},
    "causal window": {"causal": True, "align": "end", "window": 37},
    "softcap": {"softcap": 1.5, "scale": 0.4},
}


@pytest.fixture
def fifth_products(monkeypatch):
    """The launches that read a stored gradient, which starts as NaNs."""
    launches, kernel = [], gradients.query_gradient_from_stored

    def launch(dq, ds, *rest):
        launches.append(tuple(ds.shape))
        kernel(dq, ds, *rest)

    monkeypatch.setattr(gradients, "query_gradient_from_stored", launch)
    allocate = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **options: allocate(*args, **options).fill_(math.nan))
    return launches


def normal(*shape, seed=0):
    """Numbers that every float type here holds exactly."""
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape)).mul(32).round().div(32).clip(-4, 4)


def inputs(queries, keys, heads=(2, 1), sizes=(24, 40), batch=1):
    shapes = (heads[0], queries, sizes[0]), (heads[1], keys, sizes[0]), (heads[1], keys, sizes[1])
    return [normal(batch, *shape, seed=i) for i, shape in enumerate(shapes)]


def gradients_of(attend, tensors):
    """Of a loss that has both the result and the finite logsums."""
    o, logsums = attend(*tensors)
    weights = (normal(*x.shape, seed=7).to(x) for x in (o, logsums))
    return torch.autograd.grad((o, logsums), [x for x in tensors if x.requires_grad], tuple(weights))


def check(device, dtype, q, k, v, bias=None, packing=None, constant=(), **options):
    """Give our gradients."""

    def leaves(device, dtype):
        tensors = [x.to(device, dtype if x.is_floating_point() else None) for x in (q, k, v, bias) if x is not None]
        return [x.clone().requires_grad_(x.is_floating_point() and i not in constant) for i, x in enumerate(tensors)]

    def ours(q, k, v, bias=None):
        offsets = {name: torch.tensor(at, device=q.device) for name, at in (packing or {}).items()}
        return ops.attention(q, k, v, bias=bias, return_logsums=True, **offsets, **options)

    def theirs(q, k, v, bias=None):
        return (exact_packed if packing else exact)(q, k, v, bias=bias, **(packing or {}), **options)

    place = "cuda" if str(device).startswith("cuda") else "cpu"
    results = gradients_of(ours, leaves(place, getattr(torch, dtype.name)))
    for result, expected in zip(results, gradients_of(theirs, leaves("cpu", torch.float64)), strict=True):
        margin = TOLERANCES[dtype] * max(expected.abs().max().item() if expected.numel() else 0, 1)
        torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=margin)
    return results


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "computed again"])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_on_more_keys_than_queries_and_on_fewer(real_device, monkeypatch, fifth_products, name, is_stored):
    if not is_stored:
        monkeypatch.setattr(chunks, "WORKSPACE_BYTES", 0)
    for lengths in ((45, 110), (110, 45)):
        check(real_device, tw.float32, *inputs(*lengths), **OPTIONS[name])
    assert len(fifth_products) == 2 * is_stored


def test_the_options_together(real_device, fifth_products):
    q, k, v = inputs(140, 200, sizes=(128, 128))
    check(real_device, tw.float16, q, k, v, normal(200), softcap=4.0, **OPTIONS["causal window"])
    assert fifth_products


def test_small_plain_heads_need_no_workspace(real_device, fifth_products):
    check(real_device, tw.bfloat16, *inputs(140, 200, sizes=(64, 64)), causal=True)
    assert not fifth_products


def test_five_products_on_each_engine(device, fifth_products):
    check(device, tw.float16, *inputs(70, 40, (1, 1), (128, 128)), causal=True)
    assert fifth_products


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256), (80, 200)], ids=str)
@pytest.mark.parametrize("name", ["full", "end", "window", "softcap"])
def test_an_option_in_large_tiles_gives_the_same_bits_each_time(gpu, fifth_products, name, sizes):
    tensors = inputs(500, 700, (4, 2), sizes)
    first, second = (check(gpu, tw.bfloat16, *tensors, **OPTIONS[name]) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("fitting", "bias", "stored"), [(2, (3, 1, 1, 40), [(1, 6), (1, 3)] * 3), (7, (9, 9, 40), [(2, 9), (1, 9)])]
)
def test_the_workspace_holds_a_chunk_of_heads_at_a_time(
    real_device, monkeypatch, fifth_products, fitting, bias, stored
):
    cut = chunks.chunks_of
    monkeypatch.setattr(chunks, "chunks_of", lambda *args: cut(*args[:-1], math.inf))
    monkeypatch.setattr(chunks, "WORKSPACE_BYTES", fitting * 3 * 40 * 64 * 8)
    check(real_device, tw.float64, *inputs(9, 40, (9, 3), (8, 8), batch=3), normal(*bias), constant=[3])
    assert [shape[:2] for shape in fifth_products] == stored


def test_chunks_must_have_blocks_enough_for_the_gpu():
    def count(fitting, blocks, causal):
        return len(chunks.chunks_of(4, 16, fitting, blocks, 132, causal, 1.1))

    assert (count(16, 32, False), count(5, 32, False), count(64, 1, True)) == (4, 16, 1)
    assert count(0, 32, False) == count(2, 32, False) == count(4, 32, True) == 0


@pytest.mark.parametrize("shape", [(), (70,), (2, 1, 1, 70), (4, 40, 1), (40, 70), (2, 4, 40, 70)], ids=str)
def test_a_bias_s_gradient_is_summed_where_it_was_broadcast(real_device, shape):
    check(real_device, tw.float64, *inputs(40, 70, (4, 2), (8, 8), batch=2), normal(*shape), causal=True, softcap=3.0)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(520,), (4, 300, 520), (3, 1, 300, 520)], ids=str)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_bias_s_gradient_in_large_tiles(gpu, size, shape):
    check(gpu, tw.bfloat16, *inputs(300, 520, (4, 2), (size, size), batch=3), normal(*shape), causal=True, align="end")


def test_only_what_is_needed_is_computed(real_device, fifth_products):
    assert len(check(real_device, tw.float32, *inputs(45, 110), constant=[1, 2])) == 1
    assert not fifth_products


@pytest.mark.parametrize("hidden", [False, -math.inf], ids=["bools", "floats"])
def test_a_row_that_sees_no_key_has_no_gradient(real_device, hidden):
    seen = normal(20, 30) > 0
    seen[3] = seen[:, 5] = False
    bias = seen if hidden is False else torch.where(seen, normal(20, 30, seed=1), hidden)
    dq, dk, *_ = check(real_device, tw.float16, *inputs(20, 30), bias)
    assert not dq[:, :, 3].any() and not dk[:, :, 5].any()


@pytest.mark.parametrize("dtype", [tw.float16, tw.float32], ids=str)
def test_a_bias_far_from_zero_loses_no_weight(real_device, dtype):
    bias = torch.zeros(20, 1, dtype=torch.float64).index_fill(0, torch.tensor([2, 11]), -(2.0**13))
    q, k, v = inputs(20, 30)
    check(real_device, dtype, q.round(), k.round(), v, bias, scale=0.25)


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)], ids=["no queries", "no keys"])
def test_nothing_to_attend_to_gives_zeros(real_device, lengths):
    q, k, v = (x.to(real_device).requires_grad_() for x in inputs(*lengths))
    bias = torch.zeros(2, 1, 1, dtype=torch.float64, device=real_device, requires_grad=True)
    results = torch.autograd.grad(ops.attention(q, k, v, bias=bias).sum(), (q, k, v, bias))
    assert not any(x.any() for x in results)


@pytest.mark.parametrize("bias", [None, (2, 75, 100), (100,), (2, 75, 1)], ids=str)
def test_packed_keys_have_their_own_offsets(real_device, bias):
    q, k, v = (x[0].transpose(0, 1) for x in inputs(75, 100))
    packing = {"offsets": [0, 40, 40, 43, 75], "key_offsets": [0, 33, 50, 50, 100]}
    check(real_device, tw.float32, q, k, v, bias and normal(*bias), packing, **OPTIONS["causal window"])


def test_a_nan_stays_in_its_packed_sequence(real_device):
    tensors = [given(90, 2, 16, dtype=tw.float16, seed=seed)[0] for seed in range(4)]
    options = {"offsets": tw.tensor([0, 30, 50, 90]), "window": 25}
    clean = ops.attention_backward(*tensors, **options)
    for x in tensors:
        x[30:50] = math.nan
    others = np.r_[:30, 50:90]
    for result, expected in zip(ops.attention_backward(*tensors, **options), clean, strict=True):
        np.testing.assert_array_equal(result.numpy()[others], expected.numpy()[others])

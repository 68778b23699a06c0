"""The options of attention's forward pass, and its split keys."""

import math

import numpy as np
import pytest
from attention_cases import exact, exact_packed, given, require_near, torch

import tilewright as tw
from tilewright import ops
from tilewright.ops.kernels.attention import body

OPTIONS = {
    "end": {"causal": True, "align": "end"},
    "window": {"window": 20},
    "causal window": {"causal": True, "align": "end", "window": 70},
    "softcap": {"softcap": 1.5, "scale": 0.4},
    "endless window": {"window": 2**63 - 1, "causal": True},
}


def inputs(queries, keys, dtype, heads=(2, 1), sizes=(24, 40), batch=1):
    shapes = (heads[0], queries, sizes[0]), (heads[1], keys, sizes[0]), (heads[1], keys, sizes[1])
    return zip(*(given(batch, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)), strict=True)


def check(ours, theirs, dtype, biases=(None, None), **options):
    results = ops.attention(*ours, bias=biases[0], return_logsums=True, **options)
    for result, expected in zip(results, exact(*theirs, bias=biases[1], **options), strict=True):
        require_near(result, expected, dtype)


@pytest.fixture
def combinations(monkeypatch):
    """The launches that merged split keys."""
    launches, combine = [], body.combine
    monkeypatch.setattr(body, "combine", lambda *args: (launches.append(args), combine(*args)))
    return launches


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_on_more_keys_than_queries_and_on_fewer(real_device, name):
    for lengths in ((70, 150), (150, 70)):
        check(*inputs(*lengths, tw.float32), tw.float32, **OPTIONS[name])


def test_the_options_together(device):
    bias = given(2, 140, 200, dtype=tw.float16)
    check(*inputs(140, 200, tw.float16), tw.float16, bias, softcap=4.0, **OPTIONS["causal window"])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 64), (192, 128), (128, 256)], ids=str)
@pytest.mark.parametrize("name", ["causal window", "softcap"])
def test_an_option_in_large_tiles(gpu, name, sizes):
    check(*inputs(700, 1100, tw.bfloat16, (32, 8), sizes), tw.bfloat16, **OPTIONS[name])


@pytest.mark.parametrize("shape", [(), (300,), (2, 1, 1, 300), (4, 1, 1), (9, 300), (2, 4, 9, 300)], ids=str)
def test_a_bias_broadcasts(real_device, shape):
    check(*inputs(9, 300, tw.float32, (4, 2), batch=2), tw.float32, given(*shape, dtype=tw.bfloat16))


@pytest.mark.parametrize("queries", [3, 70])
def test_a_mask_may_hide_whole_rows(real_device, queries):
    mask = np.random.default_rng(0).random((2, queries, 257)) < 0.5
    mask[0, 1] = mask[1, 2, :200] = False
    ours, theirs = inputs(queries, 257, tw.bfloat16)
    check(ours, theirs, tw.bfloat16, (tw.tensor(mask), torch.tensor(mask)))
    added = np.where(mask, 0, -math.inf)
    check(ours, theirs, tw.bfloat16, (tw.tensor(added, tw.float32), torch.tensor(added)))


def test_the_least_float_hides_keys_unless_it_hides_them_all(real_device):
    bias = np.zeros((3, 40), np.float32)
    bias[0] = bias[1, :35] = np.finfo(np.float32).min
    ours, theirs = inputs(3, 40, tw.float32)
    expected = exact(*theirs, bias=torch.tensor(bias).double())[0]
    require_near(ops.attention(*ours, bias=tw.tensor(bias)), expected, tw.float32)


def test_no_keys_give_zeros(real_device):
    check(*inputs(3, 0, tw.float32), tw.float32)


@pytest.mark.parametrize(
    ("dtype", "queries", "heads"),
    [(tw.bfloat16, 1, (4, 1)), (tw.float16, 5, (3, 1)), (tw.float64, 70, (1, 1))],
    ids=str,
)
def test_few_queries_split_their_keys(real_device, combinations, dtype, queries, heads):
    check(*inputs(queries, 1100, dtype, heads), dtype, causal=True, align="end")
    assert combinations


def test_split_keys_far_from_zero_and_with_empty_parts(device, combinations):
    q, k = np.full((1, 1, 2, 16), 64.0), np.full((1, 1, 1100, 16), -64.0)
    (v, exact_v), mask = given(1, 1, 1100, 16, dtype=tw.float16), np.arange(1100) >= np.array([[700], [1100]])
    ours, theirs = (*(tw.tensor(x, tw.float16) for x in (q, k)), v), (*map(torch.tensor, (q, k)), exact_v)
    check(ours, theirs, tw.float16, (tw.tensor(mask), torch.tensor(mask)))
    assert combinations


@pytest.mark.parametrize(
    ("offsets", "key_offsets", "bias"),
    [([0, 70, 70, 75, 90], [0, 50, 60, 200, 200], (4, 90, 200)), ([0, 1, 4], [0, 700, 1500], (1500,))],
    ids=["long", "few"],
)
def test_packed_keys_have_their_own_offsets(real_device, offsets, key_offsets, bias):
    (q, qs), (k, ks), (v, vs), (bias, biases) = (
        given(*shape, dtype=tw.float16, seed=i)
        for i, shape in enumerate([(offsets[-1], 4, 16), (key_offsets[-1], 2, 16), (key_offsets[-1], 2, 8), bias])
    )
    packing, options = {"offsets": offsets, "key_offsets": key_offsets}, {"causal": True, "align": "end"}
    ours = {name: tw.tensor(x) for name, x in packing.items()} | options | {"bias": bias}
    expected = exact_packed(qs, ks, vs, bias=biases, **packing, **options)
    for result, wanted in zip(ops.attention(q, k, v, return_logsums=True, **ours), expected, strict=True):
        require_near(result, wanted, tw.float16)
    for x, own in ((q, offsets), (k, key_offsets), (v, key_offsets), (bias.T, key_offsets)):
        x[own[1] :] = math.nan
    require_near(ops.attention(q, k, v, **ours)[: offsets[1]], expected[0][: offsets[1]], tw.float16)


@pytest.mark.parametrize("key_offsets", [[0, 5, 9], [0, 6, 3], [-1, 2, 8], [0, 2**40, 8]], ids=str)
def test_bad_key_offsets_are_a_fault(real_device, key_offsets):
    q = tw.ones((8, 1, 16))
    with pytest.raises(tw.BoundsError):
        ops.attention(q, q, q, offsets=tw.tensor([0, 4, 8]), key_offsets=tw.tensor(key_offsets)).numpy()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"align": "right"}, ValueError, '"start" or "end"'),
        ({"window": 0}, ValueError, "at least 1"),
        ({"window": (4, 0)}, TypeError, "must be an integer"),
        ({"softcap": 0.0}, ValueError, "positive and finite"),
        ({"bias": ((3, 4), tw.float32)}, ValueError, "does not broadcast"),
        ({"bias": ((4, 4), tw.int32)}, TypeError, "floats or bools"),
        ({"key_offsets": ((2,), tw.int32)}, ValueError, "needs `offsets`"),
    ],
)
def test_a_bad_option_is_named(cpu, options, error, message):
    q = tw.ones((1, 1, 4, 8))
    options = {name: tw.zeros(*x) if name in ("bias", "key_offsets") else x for name, x in options.items()}
    with pytest.raises(error, match=message):
        ops.attention(q, q, q, **options)


def test_the_options_under_pytorch_s_tracers(real_device):
    _, theirs = inputs(5, 9, tw.float64)
    mask, options = torch.rand(5, 9) < 0.7, {"window": 4, "softcap": 2.0, "align": "end"}
    expected, given = exact(*theirs, bias=mask, **options), [x.to(real_device) for x in (*theirs, mask)]

    def attend(q, k, v, mask):
        return ops.attention(q, k, v, bias=mask, return_logsums=True, **options)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    mapped = torch.vmap(attend)(*(x[None] for x in given))
    for results in (attend(*given), compiled(*given), [x[0] for x in mapped]):
        torch.testing.assert_close(tuple(results), expected, check_device=False)

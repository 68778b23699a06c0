"""`ops.sample`: which classes it can draw, exactly, and how often, beside probabilities in float64."""

import numpy as np
import pytest
from scipy import stats

import tilewright as tw
from tilewright import ops

INF, NAN = np.inf, np.nan
BOTH = {"top_k": 5, "top_p": 0.8}  # most tests share these, and so a compilation
FILTERS = [{}, {"top_k": 5}, {"top_p": 0.8}, BOTH]


def probabilities(row, temperature=1.0, top_k=None, top_p=None):
    row = row.astype(np.float64)
    weights = np.exp((row - row.max()) / temperature)
    order = np.argsort(-row, kind="stable")
    if top_k is not None:
        weights[row < row[order[:top_k][-1]]] = 0
    if top_p is not None:
        ahead = weights[order].cumsum()[:-1]
        weights[order[1:][ahead >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


def repeated(row, count, dtype=tw.float32):
    return tw.tensor(np.tile(row, (count, 1)), dtype)


def drawn(row, count=100, dtype=tw.float32, **options):
    return set(ops.sample(repeated(row, count, dtype), 3, **options).tolist())


def check_frequencies(tokens, chances):
    """No class without a chance, and a chi-squared test in which rare classes of like chance are pooled."""
    counts = np.bincount(tokens, minlength=len(chances))
    assert not counts[chances == 0].any()
    order = np.argsort(chances, kind="stable")[(chances == 0).sum() :]
    expected = chances[order] * len(tokens)
    _, pools = np.unique(np.maximum(expected.cumsum() // 20, 1), return_inverse=True)
    if pools.max():
        assert stats.chisquare(np.bincount(pools, counts[order]), np.bincount(pools, expected)).pvalue > 1e-5


def check_distribution(row, count, dtype=tw.float32, **options):
    logits = tw.tensor(row, dtype)
    tokens = ops.sample(tw.broadcast_to(logits, (count, len(row))), 11, **options)
    assert tokens.dtype == tw.int64
    check_frequencies(tokens.numpy(), probabilities(logits.numpy(), **options))


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_distribution_over_several_runs(real_device, filters):
    row = np.full(500, -9.0)
    row[[0, 7, 8, 255, 256, 300, 499]] = [1.0, 0.3, 2.0, -0.5, 1.5, 0.0, 0.7]
    check_distribution(row, 400, temperature=1.5, **filters)


ROWS = {
    "peaked": lambda normal: 4 * normal,
    "flat": lambda normal: normal / 4,
    "far from zero": lambda normal: normal - 300,
    "descending": lambda normal: -np.sort(3 * normal),
    "mostly masked": lambda normal: np.where(normal > 2.5, normal, -INF),
    "constant": np.zeros_like,
}
WIDE_FILTERS = [{}, {"top_k": 50}, {"top_k": 900}, {"top_p": 0.9}, {"top_p": 0.02}, {"top_k": 40, "top_p": 0.7}]


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(1000, tw.float64), (50_257, tw.float16), (151_936, tw.bfloat16), (151_936, tw.float32), (600_000, tw.bfloat16)],
    ids=str,
)
def test_the_distribution_over_a_vocabulary(gpu, classes, dtype):
    normal = np.random.default_rng(classes).normal(size=classes)
    for make in ROWS.values():
        for filters in WIDE_FILTERS:
            check_distribution(make(normal), 4000, dtype, temperature=0.8, **filters)


def test_a_million_draws_find_no_bias_and_no_link_between_rows_or_seeds(gpu):
    row = np.log([0.5, 0.3, 0.15, 0.0499, 0.0001])
    logits = repeated(row, 10**6)
    for filters in ({}, {"top_p": 0.6}):
        chances = probabilities(row, **filters)
        pairs = np.outer(chances, chances).ravel()
        first, second = (ops.sample(logits, seed, **filters).numpy() for seed in (0, 1))
        own_seeds = ops.sample(logits, tw.arange(10**6), **filters).numpy()
        for a, b in ((first, second), (first[::2], first[1::2]), (own_seeds[::2], own_seeds[1::2])):
            check_frequencies(5 * a + b, pairs)


@pytest.mark.parametrize(
    ("row", "options", "support"),
    [
        ([0, 1, 1, 2, 1, 0], {"top_k": 2}, {1, 2, 3, 4}),  # ties with the k-th stay
        ([-0.0, 0.0, -1, -1, -1, -1], {"top_k": 1}, {0, 1}),
        ([1, 1 + 2**-23, 1, 1, 1, 1], {"top_k": 1}, {1}),
        ([-1, -1 - 2**-23, -1, -2, -2, -2], {"top_k": 2}, {0, 2}),
        ([0, -INF, 0, -INF, -INF, -INF], {"top_k": 5}, {0, 2}),
        ([0, 0, 0, 0, 0, 0], {"top_k": 10**30}, {0, 1, 2, 3, 4, 5}),
        ([7, 7, 7, 7, 7, 7], {"top_p": 0.5}, {0, 1, 2}),  # reaching it exactly is enough
        ([7, 7, 7, 7, 7, 7], {"top_p": 0.501}, {0, 1, 2, 3}),
        ([0, 1, 1, 0, 1, 0], {"top_p": 0}, {1}),
        (np.log([1, 4, 2, 3, 1, 1]), {"top_p": 0.75 - 1e-3}, {1, 2, 3}),
        (np.log([1, 4, 2, 3, 1, 1]), {"top_k": 3, "top_p": 0.75 - 1e-3}, {1, 3}),  # of what top-k left
        (np.log([1, 4, 2, 3, 1, 1]), {"temperature": 0.5, "top_p": 0.75 - 1e-3}, {1, 3}),  # after the temperature
        ([0, -INF, 9, -INF, -3e38, -INF], {"temperature": 1e300}, {0, 2, 4}),
        ([0, 1, 1, 0.999, 0, 0], {"temperature": 1e-320}, {1, 2}),
        ([0, 1, 1, 0.999, 0, 0], {"temperature": 0, "top_k": 4}, {1}),
        ([3e38, -3e38, 3e38, 0, 0, 0], {}, {0, 2}),
        ([0, INF, 3e38, INF, -INF, 0], {}, {1, 3}),
        ([0, NAN, 3e38, INF, -INF, 0], {"top_k": 1}, {1, 3}),
        ([-INF] * 6, {}, {0}),
    ],
    ids=str,
)
def test_what_can_be_drawn(real_device, row, options, support):
    assert drawn(row, **options) == support


def test_bad_rows_leave_the_others_alone(device):
    """With several warps, so that the machine simulator may find a race."""
    x = np.random.default_rng(0).normal(size=(3, 300)).astype(np.float32)
    bad = x.copy()
    bad[0], bad[2, 299] = -INF, NAN
    token = ops.sample(tw.tensor(x), 5, **BOTH).tolist()[1]
    assert probabilities(x[1], **BOTH)[token] > 0
    assert ops.sample(tw.tensor(bad), 5, **BOTH).tolist() == [0, token, 299]


@pytest.mark.parametrize("dtype", [tw.float8_e4m3fn, tw.float16, tw.bfloat16, tw.float64], ids=str)
def test_top_k_tells_neighbouring_floats_apart(real_device, dtype):
    neighbours = np.array([-448], dtype.numpy).view(f"u{dtype.size}") - np.array([0, 2, 1, 0], f"u{dtype.size}")
    assert drawn(neighbours.view(dtype.numpy), 40, dtype, temperature=1e3, top_k=2) == {1, 2}


def test_a_row_whose_runs_are_longer_than_a_load(real_device):
    row = np.full(2**18 + 1, -INF, np.float32)
    row[[300, 2**18]] = 0
    assert ops.sample(tw.tensor(row), 0, top_p=0.5).tolist() == 300


def test_seeds(real_device):
    x = tw.zeros((6, 6))
    first = ops.sample(x, 7).tolist()
    assert len(set(first)) > 1 and first == ops.sample(x, 7).tolist() == ops.sample(x, np.int32(7)).tolist()
    assert first == ops.sample(x, tw.tensor(7)).tolist() == ops.sample(x, tw.tensor([7], tw.uint8)).tolist()
    assert first != ops.sample(x, 8).tolist() and first != ops.sample(x, 7 + 2**32).tolist()
    assert ops.sample(x, -1).tolist() == ops.sample(x, 2**64 - 1).tolist()
    seeds = [5, -1, 2**40, 5, 0, 1]
    alone = [ops.sample(x[0], seed).item() for seed in seeds]
    assert ops.sample(x.reshape(2, 3, 6), tw.tensor(seeds).reshape(2, 3)).reshape(6).tolist() == alone


def test_a_graph_reads_its_seed_at_each_replay(real_device):
    x, seed = tw.zeros((6, 6)), tw.tensor(0)
    with tw.capture() as graph:
        tokens = ops.sample(x, seed)
        seed += 1
    for step in range(3):
        graph.replay()
        assert tokens.tolist() == ops.sample(x, step).tolist()


def test_strides_and_empty_batches(real_device):
    x = np.random.default_rng(1).normal(size=(5, 6)).astype(np.float32)
    across = tw.tensor(x.T[::-1].copy())[::-1].T
    assert ops.sample(across, 1).tolist() == ops.sample(tw.tensor(x), 1).tolist()
    assert ops.sample(tw.zeros((2, 0, 6)), tw.zeros((2, 0), tw.int64)).shape == (2, 0)


def test_a_misaligned_row_draws_what_it_would_alone(gpu):
    x, seeds = tw.randn((64, 50_257), tw.bfloat16, seed=0), tw.arange(64)
    for filters in FILTERS:
        alone = [ops.sample(x[i].copy(), i, **filters).item() for i in range(64)]
        assert ops.sample(x, seeds, **filters).tolist() == alone


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"temperature": -1}, ValueError, "`temperature` must be finite and at least 0, not -1"),
        ({"temperature": NAN}, ValueError, "`temperature`"),
        ({"temperature": INF}, ValueError, "`temperature`"),
        ({"top_k": 0}, ValueError, "`top_k` must be at least 1, or None"),
        ({"top_k": 2.5}, TypeError, "`top_k` must be an integer"),
        ({"top_p": 1.5}, ValueError, "`top_p` must be from 0 to 1"),
        ({"top_p": NAN}, ValueError, "`top_p`"),
        ({"seed": None}, TypeError, "`seed` must be an integer"),
        ({"seed": 0.5}, TypeError, "`seed` must be an integer"),
        ({"seed": 2**64}, ValueError, "`seed` must fit in 64 bits"),
        ({"seed": np.zeros(2)}, TypeError, "`seed` must hold integers"),
        ({"seed": np.zeros(3, int)}, ValueError, r"one element, or the shape \(2,\) of the rows, not the shape \(3,\)"),
        ({"logits": np.zeros((2, 4), int)}, TypeError, "needs floats"),
        ({"logits": np.zeros((2, 0))}, ValueError, "classes, not 0"),
        ({"logits": np.zeros(())}, ValueError, "an axis of classes"),
    ],
)
def test_bad_arguments(cpu, temperature, change, error, words):
    with pytest.raises(error, match=words):
        ops.sample(**{"logits": tw.zeros((2, 4)), "seed": 0, "temperature": temperature} | change)


def test_one_compiled_graph_serves_every_seed_and_k(real_device):
    torch = pytest.importorskip("torch")
    x = torch.zeros(6, 6, device=real_device)
    compiled = torch.compile(ops.sample, backend="eager", fullgraph=True, dynamic=True)
    compiled(x, 2, top_k=20)
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in (3, 2**40, -5):
            assert compiled(x, seed, top_k=abs(seed) + 6).tolist() == ops.sample(tw.zeros((6, 6)), seed).tolist()

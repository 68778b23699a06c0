"""`ops.moe` and its gradients, against the same layer in float64."""

import pytest

import tilewright as tw
from tilewright import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional


def plain(x, gate, up, down, experts, weights):
    rows, y = x.flatten(0, -2), 0 * x.flatten(0, -2)
    for e, (own_gate, own_up, own_down) in enumerate(zip(gate, up, down, strict=True)):
        tokens, places = torch.where(experts.flatten(0, -2) == e)
        h = F.silu(rows[tokens] @ own_gate) * (rows[tokens] @ own_up)
        y = y.index_add(0, tokens, (weights.flatten(0, -2)[tokens, places, None] * (h @ own_down)).to(y.dtype))
    return y.view(x.shape)


def layer(device, tokens, chosen, count, width, inner, dtype=torch.bfloat16, fused=True):
    """The last expert is never chosen. `fused` gives the layouts of transformers."""
    torch.manual_seed(0)

    def normal(*shape, depth=1):
        return (torch.randn(shape, device=device) / max(depth, 1) ** 0.5).to(dtype)

    if fused:
        gate, up = normal(count, 2 * inner, width, depth=width).mT.tensor_split(2, -1)
        down = normal(count, width, inner, depth=inner).mT
    else:
        gate, up = (normal(count, width, inner, depth=width) for _ in range(2))
        down = normal(count, inner, width, depth=inner)
    experts = torch.randint(max(count - 1, 1), (tokens, chosen), device=device)
    return [normal(tokens, width), gate, up, down, experts, torch.rand(tokens, chosen, device=device)]


def with_gradients(function, inputs, grad):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], grad.to(y.dtype))


def exactly(inputs):
    return [x.double() if x.is_floating_point() else x for x in inputs]


def check_with_gradients(inputs):
    """The error may be twice PyTorch's in the same type, plus a rounding."""
    grad = torch.randn_like(inputs[0])
    runs = (ops.moe, inputs), (plain, inputs), (plain, exactly(inputs))
    found, *others = (with_gradients(*run, grad) for run in runs)
    for ours, peer, exact in zip(found, *others, strict=True):
        eps = max(torch.finfo(ours.dtype).eps, 4 * torch.finfo(torch.float64).eps)
        assert (ours.dtype, ours.shape) == (peer.dtype, peer.shape)
        assert (ours - exact).norm() <= 2 * (peer - exact).norm() + eps * exact.norm()
    return found


@pytest.mark.parametrize("tokens", [3, 40])
def test_our_tensors_on_each_engine(device, tokens):
    inputs = layer("cpu", tokens, 2, 3, 72, 64)
    y, exact = ops.moe(*(tw.from_dlpack(x).to(tw.zeros(1).device) for x in inputs)), plain(*exactly(inputs))
    assert (torch.tensor(y.tolist()) - exact).norm() < 2**-7 * exact.norm()


@pytest.mark.parametrize(
    ("sizes", "dtype", "fused"),
    [
        ((150, 2, 4, 40, 24), torch.bfloat16, True),
        ((5, 3, 7, 33, 9), torch.float16, False),
        ((2, 20, 3, 8, 8), torch.float32, False),
    ],
    ids=str,
)
def test_gradients(real_device, sizes, dtype, fused):
    inputs = layer(real_device, *sizes, dtype, fused)
    *_, dgate, dup, ddown, _ = check_with_gradients(inputs)
    assert not any(each[-1].any() for each in (dgate, dup, ddown))
    assert ddown.stride() == inputs[3].stride()


@pytest.mark.parametrize(
    ("sizes", "dtype", "fused"),
    [
        ((3000, 4, 16, 1024, 768), torch.bfloat16, True),
        ((1, 8, 128, 2048, 768), torch.bfloat16, True),
        ((300, 2, 24, 512, 264), torch.float16, False),
        ((999, 3, 5, 333, 77), torch.bfloat16, False),
        ((700, 2, 6, 520, 136), torch.float32, True),
        ((70000, 2, 5, 16, 16), torch.bfloat16, True),
    ],
    ids=str,
)
def test_many_tiles_give_the_same_bits_each_time(gpu, sizes, dtype, fused):
    inputs = layer(gpu, *sizes, dtype, fused)
    check_with_gradients(inputs)
    first, second = (with_gradients(ops.moe, inputs, inputs[0]) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_more_experts_than_one_scan_takes(gpu):
    x, *_, experts, weights = layer(gpu, 70, 2, 3, 8, 8)
    matrices = layer(gpu, 1, 1, 1100, 8, 8)[1:4]
    exact = plain(*exactly([x, *(each[::1099] for each in matrices), experts, weights]))
    assert (ops.moe(x, *matrices, experts * 1099, weights) - exact).norm() < 2**-7 * exact.norm()


@pytest.mark.parametrize("empty", range(5))
def test_an_empty_axis(real_device, empty):
    sizes = [0 if i == empty or (empty, i) == (2, 0) else 3 for i in range(5)]
    inputs = layer(real_device, *sizes)
    results = with_gradients(ops.moe, inputs, inputs[0])
    assert [y.shape for y in results] == [inputs[i].shape for i in (0, 0, 1, 2, 3, 5)]
    assert not any(y.any() for y in results)


@pytest.mark.parametrize("tokens", [6, 80])
def test_a_nan_stays_with_its_token_or_its_expert(real_device, tokens):
    inputs = x, gate, _, _, experts, weights = layer(real_device, tokens, 2, 4, 40, 24)
    experts[:3] = 0
    experts[3:] = experts[3:].clamp(1)
    clean = with_gradients(ops.moe, inputs, torch.ones_like(x))
    x[0, 5], weights[1, 0], gate[3] = torch.nan, torch.inf, torch.nan
    y, dx, dgate, *_, dweights = with_gradients(ops.moe, inputs, torch.ones_like(x))
    assert y[0].isnan().all() and not y[1].isfinite().any()
    for found, expected in ((y, clean[0]), (dx, clean[1]), (dweights, clean[-1])):
        assert torch.equal(found[2:], expected[2:])
    assert torch.equal(dgate[1:], clean[2][1:])


@pytest.mark.parametrize("tokens", [6, 80])
@pytest.mark.parametrize("wrong", [-1, 4, 2**32])
def test_an_expert_out_of_range(real_device, tokens, wrong):
    inputs = layer(real_device, tokens, 2, 4, 40, 24)
    expected, kept = ops.moe(*inputs), inputs[4].clone()
    inputs[4][-1, 1] = wrong
    with pytest.raises(tw.BoundsError, match=f"in `experts`, index {wrong} is out of range for"):
        ops.moe(*inputs)
        tw.synchronize()
    inputs[4] = kept
    assert torch.equal(ops.moe(*inputs), expected)


@pytest.mark.parametrize(
    ("place", "change", "error", "message"),
    [
        (0, lambda x: x[:, 1:], ValueError, r"`x` must be \(..., width\)"),
        (2, lambda up: up[1:], ValueError, "`up` must have the shape"),
        (3, lambda down: down.mT, ValueError, r"`down` must have the shape \(4, 24, 40\)"),
        (3, torch.Tensor.float, TypeError, "`down` is float32"),
        (4, torch.Tensor.float, TypeError, "`experts` must hold integers"),
        (4, lambda experts: experts[1:], ValueError, "`experts` must have the shape"),
        (5, lambda weights: weights[:, :1], ValueError, "`weights` must have the shape"),
    ],
)
def test_bad_arguments(cpu, place, change, error, message):
    inputs = layer("cpu", 6, 2, 4, 40, 24)
    inputs[place] = change(inputs[place])
    with pytest.raises(error, match=message):
        ops.moe(*inputs)


@pytest.mark.parametrize("tokens", [4, 500])
def test_a_graph_follows_new_choices(gpu, tokens):
    inputs = layer(gpu, tokens, 2, 8, 256, 128)
    ours = [tw.from_dlpack(x) for x in inputs]
    ops.moe(*inputs), ops.moe(*ours)
    with torch.cuda.graph(pytorchs := torch.cuda.CUDAGraph()):
        y = ops.moe(*inputs)
    with tw.capture() as graph:
        z = ops.moe(*ours)
    for most in (8, 2):
        inputs[4].random_(most)
        pytorchs.replay(), graph.replay()
        assert torch.equal(y, ops.moe(*inputs)) and torch.equal(torch.from_dlpack(z), y)

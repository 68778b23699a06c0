"""The options of `ops.cross_entropy`, and `ops.linear_cross_entropy`, against PyTorch in float64."""

from functools import partial
from unittest import mock

import pytest

import tilewright as tw
from tilewright import ops
from tilewright.ops.kernels import linear_cross_entropy as kernels

torch = pytest.importorskip("torch")
F, close = torch.nn.functional, partial(torch.testing.assert_close, equal_nan=True)
REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(kernels, "_chunk_length", lambda tokens, classes: 8)


def plain(x, head, targets, **options):
    return F.cross_entropy(x @ head.T, targets, **options)


def with_gradients(function, *inputs, scale=3, **options):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    loss = function(*leaves, **options)
    grad = scale * torch.arange(loss.numel(), device=loss.device).cos().view(loss.shape)
    return loss, *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], grad.to(loss.dtype))


def check(ours, pytorchs, *inputs, weight=None, **options):
    """The error may be twice PyTorch's in the same type, plus a few roundings."""
    found = with_gradients(ours, *inputs, weight=weight, **options)
    peers = []
    for dtype in (inputs[0].dtype, torch.float64):
        *cast, cast_weight = (x.to(dtype) if x is not None and x.is_floating_point() else x for x in (*inputs, weight))
        peers.append(with_gradients(pytorchs, *cast, weight=cast_weight, **options))
    for own, peer, exact in zip(found, *peers, strict=True):
        roundings = torch.finfo(inputs[0].dtype).eps * (1 if inputs[0].itemsize == 2 else 8)
        assert own.shape == exact.shape
        assert (own - exact).norm() <= 2 * (peer - exact).norm().nan_to_num(0, 0) + roundings * exact.norm()
    return found


def targets_of(device, tokens, classes, ignored=-100):
    targets = torch.randint(classes, (tokens,), device=device)
    targets[:1], targets[1::5] = classes - 1, ignored
    return targets


def projection(device, tokens, width, classes, dtype=torch.float64):
    x, head = torch.randn(tokens, width, device=device), torch.randn(classes, width, device=device)
    return x.to(dtype), (head * 2 / max(width, 1) ** 0.5).to(dtype), targets_of(device, tokens, classes)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("is_weighted", "smoothing"), [(True, 0), (False, 0.1), (True, 0.3), (True, 1)])
def test_options_have_pytorch_s_meaning(real_device, reduction, is_weighted, smoothing):
    logits, targets = 3 * torch.randn(9, 11, dtype=torch.float64, device=real_device), targets_of(real_device, 9, 11, 2)
    weight = torch.rand(22, dtype=torch.float64, device=real_device)[::2] if is_weighted else None
    options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction, "ignore_index": 2}
    loss, gradient = check(ops.cross_entropy, F.cross_entropy, logits, targets, **options)
    grad = 3 * torch.arange(loss.numel(), device=real_device).cos().view(loss.shape).double()
    close(ops.cross_entropy_backward(grad, logits, targets, **options), gradient)


@pytest.mark.parametrize("classes", [1000, 17001])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_smoothing_far_from_zero_and_on_constant_or_rising_rows(real_device, dtype, classes):
    noise, far = torch.randn(classes, device=real_device), 2**-3 / torch.finfo(dtype).eps
    weight, targets = torch.rand(classes, device=real_device), targets_of(real_device, 1, classes)
    for row in (noise + far, 0 * noise - far, noise.sort()[0] * 9):
        options = {"weight": weight, "label_smoothing": 0.2}
        check(ops.cross_entropy, F.cross_entropy, row[None].to(dtype), targets, scale=1024, **options)


def test_options_on_the_machine(device):
    logits, weight, targets = torch.randn(5, 300), torch.rand(300), targets_of("cpu", 5, 300)
    expected = with_gradients(F.cross_entropy, logits, targets, scale=1, weight=weight, label_smoothing=0.1)
    x, ids, own = (tw.tensor(each.numpy()) for each in (logits, targets, weight))
    options = {"weight": own, "label_smoothing": 0.1}
    found = ops.cross_entropy(x, ids, **options), ops.cross_entropy_backward(tw.ones(()), x, ids, **options)
    close(tuple(torch.tensor(each.tolist()) for each in found), expected)


@pytest.mark.parametrize("classes", [6, 17001])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_masked_classes_and_nans(real_device, classes, smoothing):
    logits, targets = torch.randn(4, classes, device=real_device), targets_of(real_device, 4, classes)
    logits[0, :-2], logits[1], logits[2, 1] = -torch.inf, torch.nan, torch.nan
    weight = torch.rand(classes, device=real_device) + 1
    options = {"weight": weight, "label_smoothing": smoothing, "reduction": "none"}
    found, expected = (with_gradients(f, logits, targets, **options) for f in (ops.cross_entropy, F.cross_entropy))
    expected[1][1] = 0  # PyTorch lets an ignored row's NaN into its gradient
    close(found, expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_counts(real_device, reduction, tokens):
    x, head, targets = projection(real_device, tokens, 4, 5)
    options = {"weight": head[:, 0].abs(), "label_smoothing": 0.1, "reduction": reduction}
    inputs = x, head, targets.fill_(-100)
    loss, *gradients = with_gradients(ops.linear_cross_entropy, *inputs, **options)
    close(loss, plain(*inputs, **options))
    assert [(y.shape, y.any()) for y in gradients] == [(x.shape, False), (head.shape, False)]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_projection_in_chunks(real_device, short_chunks, dtype, reduction):
    inputs, weight = projection(real_device, 21, 24, 37, dtype), torch.rand(37, device=real_device)
    check(ops.linear_cross_entropy, plain, *inputs, reduction=reduction, weight=weight, label_smoothing=0.1)


@pytest.mark.parametrize(
    ("sizes", "dtype", "reduction"),
    [
        ((3500, 512, 32000), torch.bfloat16, "mean"),
        ((2500, 264, 20011), torch.bfloat16, "none"),
        ((2100, 333, 17000), torch.float16, "sum"),
        ((2100, 128, 17000), torch.float32, "mean"),
        ((700, 64, 100), torch.bfloat16, "mean"),
    ],
    ids=str,
)
def test_a_large_projection_gives_the_same_bits_each_time(gpu, sizes, dtype, reduction):
    inputs = projection(gpu, *sizes, dtype)
    found = check(ops.linear_cross_entropy, plain, *inputs, reduction=reduction)
    assert all(map(torch.equal, found, with_gradients(ops.linear_cross_entropy, *inputs, reduction=reduction)))


def test_our_tensors_with_a_batch_axis(device, short_chunks):
    x, head, targets = projection("cpu", 12, 16, 24, torch.float32)
    inputs = (tw.tensor(each.numpy()) for each in (x.view(2, 6, 16), head, targets.view(2, 6)))
    losses = ops.linear_cross_entropy(*inputs, reduction="none")
    close(torch.tensor(losses.tolist()), plain(x, head, targets, reduction="none").view(2, 6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_chunks_roundings_do_not_add_up(real_device, short_chunks, dtype):
    """After the first chunk, each adds less than half of the sum's last place."""
    x = torch.full((80, 1), torch.finfo(dtype).eps / 4, dtype=dtype, device=real_device)
    x[:8] = 1
    inputs = x, x.new_zeros(2, 1), x.new_zeros(80, dtype=torch.int64)
    *_, dhead = with_gradients(ops.linear_cross_entropy, *inputs, scale=1, reduction="sum")
    close(dhead[1, 0], (x.double().sum() / 2).to(dtype), rtol=0, atol=0)


def test_a_loss_s_scale_keeps_float16_from_underflow(real_device):
    x, head, targets = projection(real_device, 64, 16, 2000, torch.float16)
    _, _, dhead = with_gradients(ops.linear_cross_entropy, x / 64, head, targets, scale=2**16)
    _, _, exact = with_gradients(plain, (x / 64).double(), head.double(), targets, scale=2**16)
    assert ((dhead - exact).norm(dim=1) < 2**-8 * exact.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("wanted", "has_grad", "products"), [((0, 1), False, 1), ((0,), True, 2), ((1,), True, 2), ((0, 1), True, 3)]
)
def test_only_the_products_that_are_needed_are_made(real_device, wanted, has_grad, products):
    inputs = [x.requires_grad_(i in wanted) for i, x in enumerate(projection(real_device, 5, 4, 6))]
    with mock.patch.object(kernels, "_multiply_into", wraps=kernels._multiply_into) as multiply:
        with torch.set_grad_enabled(has_grad):
            loss = ops.linear_cross_entropy(*inputs)
        if has_grad:
            loss.backward()
    assert multiply.call_count == products


def test_a_retained_graph_s_gradients_are_not_scaled_twice(real_device):
    x, head, targets = projection(real_device, 5, 4, 6)
    _, *expected = with_gradients(plain, x, head, targets)
    loss = 3 * ops.linear_cross_entropy(x.requires_grad_(), head.requires_grad_(), targets)
    results = [torch.autograd.grad(loss, (x, head), retain_graph=retains) for retains in (True, True, False)]
    close(results, [expected] * 3)


def test_a_gradient_that_the_call_did_not_foresee(real_device):
    x, head, targets = projection(real_device, 5, 4, 6)

    def unforeseen(*inputs):
        return torch.ops.tilewright.linear_cross_entropy(*inputs, None, "mean", -100, 0.0, True, False)[0]

    close(with_gradients(unforeseen, x, head, targets), with_gradients(plain, x, head, targets))


@pytest.mark.parametrize("wrong", [-1, 6])
def test_a_target_out_of_range(real_device, wrong):
    x, head, targets = projection(real_device, 5, 4, 6)
    targets[3], options = wrong, {"weight": head[:, 0], "label_smoothing": 0.1}
    for call in (
        partial(ops.cross_entropy, x @ head.T),
        partial(ops.cross_entropy_backward, x[0, 0], x @ head.T),
        partial(ops.linear_cross_entropy, x.requires_grad_(), head),
    ):
        with pytest.raises(tw.BoundsError, match=f"index {wrong} is out of range"):
            call(targets, **options)
            tw.synchronize()
        tw.synchronize()


def test_bad_arguments(cpu):
    x, head, targets = projection("cpu", 5, 4, 6)
    for call in (partial(ops.cross_entropy, x @ head.T), partial(ops.linear_cross_entropy, x, head)):
        with pytest.raises(ValueError, match=r"`weight` must have the shape \(6,\)"):
            call(targets, weight=head[0])
        with pytest.raises(ValueError, match="`label_smoothing` must be from 0 to 1"):
            call(targets, label_smoothing=-0.1)
        with pytest.raises(TypeError, match="`weight` of a loss has no gradient"):
            call(targets, weight=torch.ones(6, requires_grad=True)).backward()
    with pytest.raises(ValueError, match=r"`head` \(classes, width\), not \(5, 4\) and \(4, 6\)"):
        ops.linear_cross_entropy(x, head.T, targets)
    with pytest.raises(TypeError, match="16 bits or more"):
        ops.linear_cross_entropy(x.to(torch.float8_e4m3fn), head.to(torch.float8_e4m3fn), targets)


def test_saved_programs_find_the_operators_with_no_options(real_device):
    logits, _, targets = projection(real_device, 5, 6, 6)
    operators, (expected, gradient) = torch.ops.tilewright, with_gradients(F.cross_entropy, logits, targets, scale=1)
    loss, *kept = operators.cross_entropy(logits, targets, "mean", -100)
    one = torch.ones_like(loss)
    close(loss, expected)
    close(operators.cross_entropy_backward(one, logits, targets, *kept, -100), gradient)
    close(operators.cross_entropy_backward_from_inputs(one, logits, targets, "mean", -100), gradient)

"""Under PyTorch's tracers and transforms, a result is right or refused. It never skips a launch or a tangent."""

import pytest
from kernels import add
from support import hold_back

import tilewright as tw
from tilewright import ops

torch = pytest.importorskip("torch")
F, forward_ad = torch.nn.functional, torch.autograd.forward_ad


def launch(x):
    add(tw.partition(z := torch.empty_like(x), (1, 8)), x, x)
    return z


@tw.torch.custom_op("tests::doubled", backward=lambda ctx, grad: 2 * grad)
def doubled(x: torch.Tensor) -> torch.Tensor:
    return launch(x)


tuned_add = tw.autotune(z=[(1, 8), (2, 8)])(add)


def tuned(x):
    tuned_add(z := torch.empty_like(x), x, x)
    return z


FUNCTIONS = {
    "softmax": (ops.softmax, lambda x: x.softmax(-1)),
    "swiglu": (lambda x: ops.swiglu(x, x), lambda x: F.silu(x) * x),
    "a launch": (launch, lambda x: 2 * x),
    "a tuned launch": (tuned, lambda x: 2 * x),
    "an operator": (doubled, lambda x: 2 * x),
    "tensors": (lambda x: torch.from_dlpack(tw.from_dlpack(x) * 2), lambda x: 2 * x),
}


def make_fx(function, x, **options):
    return torch.fx.experimental.proxy_tensor.make_fx(lambda x: function(x), **options)(torch.zeros_like(x))(x)


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent


TRANSFORMS = {
    "make_fx": make_fx,
    "make_fx, fake": lambda f, x: make_fx(f, x, tracing_mode="fake"),
    "make_fx, before dispatch": lambda f, x: make_fx(f, x, pre_dispatch=True),
    "jit.trace": lambda f, x: torch.jit.trace(lambda x: f(x), torch.zeros_like(x), check_trace=False)(x),
    "a dual tensor": tangent,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x + 1,))[1],
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=list(TRANSFORMS))
def test_a_transform_is_right_or_refused(real_device, transform, name):
    if name == "an operator" and transform is TRANSFORMS["jvp"]:
        pytest.skip("PyTorch hides this tangent from every custom operator")
    (ours, plain), x = FUNCTIONS[name], torch.randn(2, 8, device=real_device)
    for _ in range(3):  # so that the quick path is tried
        torch.testing.assert_close(ours(x), plain(x))
    expected = transform(plain, x)
    try:
        result = transform(ours, x)
    except (TypeError, ValueError) as refusal:
        assert any(word in str(refusal) for word in ("tracing", "tangent", "no memory of its own"))
    else:
        torch.testing.assert_close(result, expected)


def test_a_mode_that_only_watches_is_no_problem(real_device):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert launch(torch.ones(2, 8, device=real_device)).sum().item() == 32


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_compile_breaks_its_graph_cleanly(real_device, name):
    ours, plain = FUNCTIONS[name]
    torch.compiler.reset()
    frames = torch._dynamo.utils.counters["frames"]
    before, compiled = frames["total"], torch.compile(lambda x: ours(x + 1) * 3, backend="aot_eager")
    for rows in (2, 2, 5):
        x = torch.randn(rows, 8, device=real_device)
        torch.testing.assert_close(compiled(x), plain(x + 1) * 3)
    assert frames["total"] - before < 20, "it traced our own code"


def test_plain_arithmetic_still_compiles_whole(cpu):
    def scaled(x):
        return x * tw.cdiv(x.shape[0], 2) * tw.next_power_of_2(3)

    assert torch.compile(scaled, fullgraph=True, backend="eager")(torch.ones(3)).tolist() == [8] * 3


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (ops.cross_entropy, F.cross_entropy),
        (lambda *a: ops.cross_entropy(*a, reduction="none"), lambda *a: F.cross_entropy(*a, reduction="none")),
        (lambda x, _: ops.layer_norm(x[None]), lambda x, _: F.layer_norm(x[None], (5,))),
        (lambda x, _: ops.rms_norm(x), lambda x, _: F.rms_norm(x, (5,), eps=1e-6)),
    ],
)
def test_a_result_may_change_in_place_before_the_backward_pass(real_device, ours, plain):
    x, targets = torch.randn(3, 5, device=real_device, requires_grad=True), torch.arange(3, device=real_device)
    results = [function(x, targets).div_(4).sigmoid().sum() for function in (ours, plain)]
    torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))


@pytest.mark.parametrize("offsets", [[0, 300, 256], [1, 9, 256], [0, 9, 255]])
def test_bad_offsets_never_show_the_previous_owners_bytes(gpu, offsets):
    a, b, offsets = (
        torch.ones(256, 64, device="cuda"),
        torch.ones(2, 64, 64, device="cuda"),
        torch.tensor(offsets).cuda(),
    )
    good = torch.tensor([0, 9, 256], device="cuda")
    for run in (lambda at: ops.grouped_matmul(a, b, at), lambda at: ops.attention(*[a[:, None]] * 3, offsets=at)):
        run(good)  # leaves its result in PyTorch's cache
        hold_back(50)
        result = run(offsets)
        assert not result.any()
        with pytest.raises(tw.BoundsError):
            tw.synchronize()


def test_a_tensor_that_was_imported_before_tracing_is_refused_too(real_device):
    x = torch.ones(2, 8, device=real_device)
    imported = tw.from_dlpack(x)

    def doubling(other):
        imported.__imul__(2)
        return other + x

    doubling(x), doubling(x)
    with pytest.raises(TypeError, match="tracing"):
        make_fx(doubling, x)

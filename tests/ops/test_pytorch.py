"""The library on PyTorch's tensors: gradients, transforms, autocast and tracers, each beside PyTorch's own result."""

import contextlib
import io
import os
import subprocess
import sys
from functools import partial
from typing import Any, NamedTuple

import pytest

import tilewright as tw
from tilewright import ops
from tilewright.ops.declaration import OPERATORS

torch = pytest.importorskip("torch")
F, forward_ad, close = torch.nn.functional, torch.autograd.forward_ad, torch.testing.assert_close
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Case(NamedTuple):
    ours: Any
    plain: Any
    inputs: Any  # for a length, each input's shape, or its integers


def rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def grouped(a, b, offsets):
    groups = (torch.arange(a.shape[0], device=a.device)[:, None] >= offsets[1:]).sum(-1)
    return (a[:, None] @ b[groups])[:, 0]


def attention(q, k, v):
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v


def moe(x, gate, up, down, experts, weights):
    rows = x[:, None, None]
    terms = (F.silu(rows @ gate[experts]) * (rows @ up[experts])) @ down[experts]
    return (weights[:, None] @ terms[:, :, 0])[:, 0]


def dropout(x):
    kept = ops.dropout(tw.ones(tuple(x.shape), device=str(x.device)), 0.5, 7).tolist()
    return x * torch.tensor(kept, dtype=x.dtype, device=x.device)


def paged(q, keys, values, pages, lengths):
    k, v = (x[pages].flatten(1, 2).transpose(1, 2) for x in (keys, values))
    seen = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
    return ((q[:, :, None] @ k.mT * 8**-0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v)[:, :, 0]


def quantized(x, words):
    """One row of words, which serve as zero points too."""
    return ops.quantized_matmul(x, words.int(), x.new_ones(1, 8), words[:, :1].int(), format="gptq_v2")


def dequantized(x, words):
    codes = words >> 4 * torch.arange(8, device=x.device)[:, None] & 15
    return x @ (codes - codes[:, 0]).to(x.dtype)


def layer_norm(x, weight, bias=0):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt() * weight + bias


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def pulled_back(function):
    return lambda grad, *inputs: torch.func.vjp(function, *inputs)[1](grad)


def ids(n):
    return [i * i % 5 for i in range(n)]


DIFFERENTIABLE = {
    "attention": Case(partial(ops.attention, causal=True), attention, lambda n: [(2, 2, n, 8), *[(2, 1, n, 8)] * 2]),
    "cross_entropy": Case(ops.cross_entropy, F.cross_entropy, lambda n: [(n, 8), ids(n)]),
    "cumsum": Case(partial(ops.cumsum, axis=0), lambda x: x.cumsum(0), lambda n: [(n, 8)]),
    "dropout": Case(partial(ops.dropout, p=0.5, seed=7), dropout, lambda n: [(n, 8)]),
    "embedding": Case(ops.embedding, F.embedding, lambda n: [ids(n), (7, 8)]),
    "grouped_matmul": Case(ops.grouped_matmul, grouped, lambda n: [(n, 8), (3, 8, 4), [0, 2, 2, n]]),
    "layer_norm": Case(ops.layer_norm, layer_norm, lambda n: [(2, n, 8), (8,), (8,)]),
    "linear_cross_entropy": Case(
        partial(ops.linear_cross_entropy, label_smoothing=0.25),
        lambda x, head, targets: (
            0.75 * F.cross_entropy(x @ head.T, targets) - 0.25 * (x @ head.T).log_softmax(-1).mean()
        ),
        lambda n: [(n, 8), (7, 8), ids(n)],
    ),
    "matmul": Case(ops.matmul, torch.matmul, lambda n: [(2, n, 8), (8, 4)]),
    "moe": Case(ops.moe, moe, lambda n: [(n, 4), *[(6, 4, 2)] * 2, (6, 2, 4), [[i, 1] for i in ids(n)], (n, 2)]),
    "quantized_matmul": Case(quantized, dequantized, lambda n: [(2, n, 8), [[7**i for i in range(4, 12)]]]),
    "rms_norm": Case(ops.rms_norm, rms_norm, lambda n: [(2, n, 8), (8,)]),
    "rope": Case(ops.rope, rope, lambda n: [(2, 2, n, 8), (n, 4), (n, 4)]),
    "softmax": Case(partial(ops.softmax, axis=1), lambda x: x.softmax(1), lambda n: [(2, 8, n)]),
    "sort": Case(lambda x: ops.sort(x, 0)[0], lambda x: x.sort(0)[0], lambda n: [(n, 2)]),
    "swiglu": Case(ops.swiglu, lambda gate, up: F.silu(gate) * up, lambda n: [(2, n, 8)] * 2),
    "topk": Case(lambda x: ops.topk(x, 3)[0], lambda x: x.topk(3)[0], lambda n: [(2, n)]),
}
OTHERS = {
    "argmax": Case(partial(ops.argmax, axis=0), lambda x: x.argmax(0), lambda n: [(n, 2, 3, 2)]),
    "attention_backward": Case(
        partial(ops.attention_backward, causal=True),
        pulled_back(attention),
        lambda n: [*[(2, 2, n, 8)] * 2, *[(2, 1, n, 8)] * 2],
    ),
    "cross_entropy_backward": Case(
        ops.cross_entropy_backward,
        lambda grad, x, targets: grad * torch.func.grad(F.cross_entropy)(x, targets),
        lambda n: [(), (n, 8), ids(n)],
    ),
    "histogram": Case(
        partial(ops.histogram, bins=2, low=-9, high=9),
        lambda x: torch.stack([(x < 0).sum(), (x >= 0).sum()]),
        lambda n: [(n, 8)],
    ),
    "layer_norm_backward": Case(
        ops.layer_norm_backward,
        lambda grad, x, weight: pulled_back(layer_norm)(grad, x, weight, weight),
        lambda n: [(2, n, 8), (2, n, 8), (8,)],
    ),
    "paged_attention": Case(
        ops.paged_attention, paged, lambda n: [(2, 2, 8), *[(n, 4, 1, 8)] * 2, [[1, 0], [2, 0]], [6, 3]]
    ),
    "rms_norm_backward": Case(ops.rms_norm_backward, pulled_back(rms_norm), lambda n: [(2, n, 8), (2, n, 8), (8,)]),
    "sample": Case(partial(ops.sample, temperature=1e-30), lambda x, seeds: x.argmax(-1), lambda n: [(n, 8), ids(n)]),
    "scaled_matmul": Case(
        # By way of float32, since Inductor cannot convert integers to float8.
        lambda a, b: ops.scaled_matmul(*((x * 1.0).to(torch.float8_e4m3fn) for x in (a, b)), a[:, :1].float(), 0.5),
        lambda a, b: (a.float() @ b.float() * a[:, :1] / 2).bfloat16(),
        lambda n: [[[i, 1] for i in ids(n)], [[1, 2], [3, -1]]],
    ),
    "softmax_backward": Case(
        ops.softmax_backward, lambda g, y: y * (g - (g * y).sum(-1, keepdim=True)), lambda n: [(n, 8)] * 2
    ),
}
CASES = DIFFERENTIABLE | OTHERS
LINEAR = {"cumsum": [0], "dropout": [0], "embedding": [1], "grouped_matmul": [0, 1], "matmul": [0, 1], "rope": [0]}
LINEAR["quantized_matmul"] = [0]


@pytest.fixture(autouse=True)
def _afresh():
    torch.manual_seed(0)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def make(specs, device, dtype=torch.float64, grad=False):
    return [
        torch.randn(spec, dtype=dtype, device=device, requires_grad=grad)
        if isinstance(spec, tuple)
        else torch.tensor(spec, device=device)
        for spec in specs
    ]


def given(name, device, n=5, **options):
    return make(CASES[name].inputs(n), device, **options)


def floats(inputs):
    return tuple(i for i, x in enumerate(inputs) if x.is_floating_point())


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def with_gradients(function, inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.sin().sum(), [x for x in inputs if x.requires_grad])


def all_inputs(device, n=5, **options):
    return {name: given(name, device, n, grad=name in DIFFERENTIABLE, **options) for name in CASES}


def everything(inputs, which="ours"):
    return {name: getattr(CASES[name], which)(*tensors) for name, tensors in inputs.items()}


def check_everything(function, inputs):
    leaves = [x for tensors in inputs.values() for x in tensors if x.requires_grad]
    results = function(inputs), everything(inputs, "plain")
    close(*results)
    close(*(torch.autograd.grad(sum(y[name].sin().sum() for name in DIFFERENTIABLE), leaves) for y in results))


def test_no_operation_is_left_out():
    assert sorted(CASES) == sorted(ops.__all__)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_of_all_inputs_and_of_each_alone(real_device, name):
    ours, plain, _ = CASES[name]
    inputs = given(name, real_device)
    for wanted in {floats(inputs), *((i,) for i in floats(inputs))}:
        leaves = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(inputs)]
        close(with_gradients(ours, leaves), with_gradients(plain, leaves))
    if name not in ("attention", "softmax"):  # which save their results
        close(with_gradients(lambda *x: ours(*x).mul_(2), leaves), with_gradients(lambda *x: 2 * plain(*x), leaves))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 1, 4, 3), (3, 3, 2)),
        ((0, 3), (3, 2)),
        ((4, 3), (1, 3, 2)),
    ],
    ids=str,
)
def test_the_gradients_of_matmul_with_vectors_and_batches(real_device, left, right):
    inputs = make([left, right], real_device, grad=True)
    close(with_gradients(ops.matmul, inputs), with_gradients(torch.matmul, inputs))


@pytest.mark.parametrize(
    ("name", "specs"),
    [("matmul", [(5, 8), (8, 4)]), *((name, CASES[name].inputs(5)) for name in ("matmul", "grouped_matmul"))],
)
def test_a_transposed_weight_s_gradient_is_transposed_too(real_device, name, specs):
    inputs = make(specs, real_device, grad=True)
    inputs[1] = inputs[1].mT.contiguous().mT
    close(found := with_gradients(CASES[name].ours, inputs), with_gradients(CASES[name].plain, inputs))
    assert found[1][1].stride() == inputs[1].stride()


def test_a_group_s_weights_never_see_another_group_s_nan(real_device):
    a, b, offsets = make([(70, 8), (3, 8, 8), [0, 3, 3, 70]], real_device, torch.bfloat16)
    a[3:] = torch.nan
    (db,) = torch.autograd.grad(ops.grouped_matmul(a, b.requires_grad_(), offsets).sum(), b)
    close(db[0], a[:3].sum(0)[:, None].expand(8, 8))
    assert not db[1].any()


@pytest.mark.parametrize("rows", [3, 2000])
def test_a_narrow_embedding_s_gradient_is_summed_in_float32(real_device, rows):
    table, tokens = make([(rows, 5), [2] * 300 + [0]], real_device, torch.bfloat16, grad=True)
    ops.embedding(tokens, table).sum().backward()
    close(table.grad, torch.bincount(tokens, minlength=rows)[:, None].expand(rows, 5).bfloat16(), rtol=0, atol=0)
    with pytest.raises(tw.BoundsError):
        torch.ops.tilewright.embedding_backward(table[:1].detach(), tokens[:1] + rows, rows)
        tw.synchronize()
    with contextlib.suppress(tw.BoundsError):  # two launches read the id
        tw.synchronize()


LARGE = {
    "cumsum": [(20000, 3)],
    "embedding": [[i * i % 701 for i in range(600)], (1000, 2100)],
    "grouped_matmul": [(700, 256), (4, 256, 264), [0, 0, 333, 334, 700]],
    "matmul": [(3, 1, 130, 256), (2, 256, 264)],
    "rope": [(2, 3, 100, 128), (100, 64), (100, 64)],
    "swiglu": [(3, 50, 1100)] * 2,
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients_over_many_tiles(gpu, name, dtype):
    inputs = make(LARGE[name], gpu, dtype, grad=True)
    exact = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
    y, expected = CASES[name].ours(*inputs), CASES[name].plain(*exact)
    grad = torch.randn_like(y)
    found = y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], grad)
    wanted = expected, *torch.autograd.grad(expected, [x for x in exact if x.requires_grad], grad.double())
    for result, reference in zip(found, wanted, strict=True):
        assert (result - reference).norm() < 4 * torch.finfo(dtype).eps * reference.norm()


def test_a_long_cumsum_s_gradient(real_device):
    inputs = make([(1, 9000)], real_device, grad=True)
    close(with_gradients(ops.cumsum, inputs), with_gradients(lambda x: x.cumsum(-1), inputs))


@pytest.mark.parametrize(("width", "k"), [(40, 20), (4100, 1500), (40, 0)])
def test_topk_is_contiguous_for_any_k(real_device, width, k):
    inputs = make([(2, width)], real_device, grad=True)
    close(*(with_gradients(lambda x, f=f: f(x, k)[0], inputs) for f in (ops.topk, torch.topk)), check_stride=k > 0)


@contextlib.contextmanager
def watching_operators():
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [event.name for event in profile.function_events]


def test_eager_calls_skip_the_dispatcher_and_rope_copies_nothing(real_device):
    x, cos, sin = given("rope", real_device)
    x = x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    with watching_operators() as names:
        y = ops.rope(x, cos, sin)
        (dx,) = torch.autograd.grad(y, x, x.detach())
    close((y, dx), (rope(x, cos, sin), rope(x, cos, -sin)))
    assert y.is_contiguous() and "TilewrightRopeBackward" in names
    assert not [name for name in names if name.startswith(("tilewright::", "aten::copy", "aten::neg", "aten::zero"))]


@pytest.mark.parametrize("name", CASES)
def test_vmap(real_device, name):
    ours, plain, _ = CASES[name]
    samples = given(name, real_device), given(name, real_device)
    count = len(samples[0])
    for mapped in {tuple(range(count)), (0,), (count - 1,)}:
        axes = tuple(-1 if i in mapped else None for i in range(count))
        inputs = [x[0] if axis is None else torch.stack(x, axis) for *x, axis in zip(*samples, axes, strict=True)]
        close(torch.vmap(ours, axes)(*inputs), torch.vmap(plain, axes)(*inputs))


@pytest.mark.parametrize(("left", "right"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,))], ids=str)
def test_vmap_of_matmul_with_vectors(real_device, left, right):
    a, b = make([(2, *left), (2, *right)], real_device)
    for axes, inputs in {(0, 0): (a, b), (0, None): (a, b[0]), (None, 0): (a[0], b)}.items():
        close(torch.vmap(ops.matmul, axes)(*inputs), torch.vmap(torch.matmul, axes)(*inputs))


def test_vmap_checks_a_sample_and_takes_an_empty_batch(real_device):
    with pytest.raises(ValueError, match="axis -1 is out of range"):
        torch.vmap(ops.softmax)(torch.ones(3, device=real_device))
    assert torch.vmap(CASES["dropout"].ours)(torch.ones(0, 3, device=real_device)).shape == (0, 3)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_torch_func_and_checkpoints(real_device, name):
    inputs = given(name, real_device)
    wanted, axes = floats(inputs), (0, *[None] * (len(inputs) - 1))
    batch = torch.stack([inputs[0], inputs[0].flip(0)])

    def transformed(function):
        def of_last(x):
            return function(*inputs[: wanted[-1]], x, *inputs[wanted[-1] + 1 :])

        last = inputs[wanted[-1]]
        y, pull_back = torch.func.vjp(of_last, last)
        leaf = last.detach().requires_grad_()
        with torch.inference_mode():
            inferred = function(*[x.clone() for x in inputs])
        return {
            "vjp": pull_back(y),
            "jacrev": torch.func.jacrev(lambda x: of_last(x).flatten()[:2])(last),
            "for each sample": torch.vmap(torch.func.grad(loss_of(function), wanted), axes)(batch, *inputs[1:]),
            "functionalize": torch.func.functionalize(function)(*inputs),
            "checkpoint": with_gradients(partial(checkpoint, of_last, use_reentrant=False), [leaf]),
            "inference": inferred,
        }

    close(transformed(CASES[name].ours), transformed(CASES[name].plain))


def test_batched_gradients(real_device):
    x, weight, grads = make([(3, 8), (8,), (2, 3, 8)], real_device, grad=True)
    results = ops.rms_norm(x, weight), rms_norm(x, weight)
    close(*(torch.autograd.grad(y, (x, weight), grads, is_grads_batched=True) for y in results))


def dual_tangent(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("argmax", "histogram", "sample")])
def test_a_tangent_is_right_or_refused(real_device, name):
    inputs = given(name, real_device)
    for i in floats(inputs):
        ours, plain = (lambda x, f=f, i=i: f(*inputs[:i], x, *inputs[i + 1 :]) for f in CASES[name][:2])
        x, tangent = inputs[i], inputs[i].cos()
        for push in (dual_tangent, lambda f, x, tangent: torch.func.jvp(f, (x,), (tangent,))[1]):
            if i in LINEAR.get(name, []) or (name, i) == ("swiglu", 1):
                close(push(ours, x, tangent), push(plain, x, tangent))
            else:
                with pytest.raises(TypeError, match="has a tangent"):
                    push(ours, x, tangent)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_derivative_is_right_or_refused(real_device, name):
    inputs = given(name, real_device)
    at = LINEAR.get(name, [0])[0]
    leaf = inputs[at].requires_grad_()

    def by_autograd(function):
        (first,) = torch.autograd.grad(loss_of(function)(*inputs), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)

    def by_torch_func(function):
        return torch.func.grad(loss_of(torch.func.grad(loss_of(function), at)), at)(*inputs)

    for second in (by_autograd, by_torch_func):
        if name in LINEAR:
            close(second(CASES[name].ours), second(CASES[name].plain))
        else:
            with pytest.raises(TypeError, match="no second derivative"):
                second(CASES[name].ours)


def test_what_has_no_gradient(real_device):
    inputs = given("paged_attention", real_device, grad=True)
    with pytest.raises(TypeError, match="no backward pass"):
        ops.paged_attention(*inputs)
    x = inputs[0]
    close(ops.argmax(x), x.argmax(-1))
    with pytest.raises(TypeError, match="must be PyTorch tensors"):
        ops.swiglu(x, tw.from_dlpack(x))
    close(ops.swiglu(x.detach(), tw.from_dlpack(x)), F.silu(x) * x)


PYTORCHS = {
    "attention": partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, (8,), weight, bias),
    "rms_norm": lambda x, weight: F.rms_norm(x, (8,), weight, 1e-6),
}


@pytest.mark.parametrize(
    "name",
    ["attention", "cross_entropy", "cumsum", "grouped_matmul", "layer_norm", "matmul", "rms_norm", "softmax", "swiglu"],
)
def test_autocast_gives_the_types_that_pytorch_does(real_device, name):
    ours, plain = CASES[name].ours, PYTORCHS.get(name, CASES[name].plain)
    inputs = given(name, real_device, dtype=torch.float32)
    for i in floats(inputs)[: None if name.endswith("norm") else 1]:
        inputs[i] = inputs[i].bfloat16()
    inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
    with torch.autocast(real_device, torch.bfloat16):
        results = ours(*inputs), torch.func.functionalize(ours)(*inputs), plain(*inputs)  # the second is dispatched
    found = [with_gradients(lambda *_, y=y: y, inputs) for y in results[::2]]
    close(*found, atol=0.3, rtol=0.1)
    close(results[0], results[1])


def test_autocast_comes_before_the_rules_of_vmap(real_device):
    x, w = torch.randn(3, 4, 8, device=real_device), torch.randn(8, 8, device=real_device)
    with torch.autocast(real_device, torch.bfloat16):
        close(torch.vmap(lambda x: ops.matmul(ops.matmul(x, w), w))(x), x @ w @ w, atol=0.3, rtol=0.1)


def test_autocast_leaves_a_cache_as_it_is(real_device):
    q, *rest = given("paged_attention", real_device, dtype=torch.bfloat16)
    with torch.autocast(real_device, torch.bfloat16):
        result = ops.paged_attention(q.float(), *rest)
    close(result, ops.paged_attention(q, *rest))


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tilewright":
            self.calls.setdefault(operator._opname, (operator, args))
        return operator(*args, **kwargs or {})


def test_every_operator_passes_opcheck(real_device):
    """The tests of `torch.compile` cover what `test_aot_dispatch_dynamic` does, in a fraction of the time."""
    with Recorder() as recorder:
        check_everything(everything, all_inputs(real_device))
    assert sorted(recorder.calls) == sorted(operator.name for operator in OPERATORS)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    for declared in OPERATORS:
        operator, args = recorder.calls[declared.name]
        needs = declared.backward is not None
        args = [x.detach().requires_grad_(needs and x.is_floating_point()) if torch.is_tensor(x) else x for x in args]
        if declared.name == "quantized_matmul":  # which has no gradient for its scales
            args[1:] = (x.detach() if torch.is_tensor(x) else x for x in args[1:])
        on_gpu = real_device != "cpu"
        skipped = declared.name == "scaled_matmul"  # test_schema cannot compare float8 tensors
        torch.library.opcheck(operator, args, test_utils=checks[skipped:] + ["test_aot_dispatch_dynamic"] * on_gpu)


@pytest.mark.parametrize("shape", [(3, 4, 2), (9, 1, 8)], ids=str)
def test_a_traced_result_has_the_real_one_s_strides(real_device, shape):
    (x,), operators = make([shape], real_device), torch.ops.tilewright
    calls = [
        operators.softmax,
        lambda x, axis: operators.softmax_backward(x.contiguous(), x, axis),
        lambda x, axis: operators.cumsum(x, axis, False),
    ]
    for view, axis in [(x, 0), (x.permute(2, 0, 1), -1), (x.permute(1, 2, 0), 1)]:
        for call in calls:
            real, traced = call(view, axis), call(view.to("meta").as_strided(view.shape, view.stride()), axis)
            assert real.shape == traced.shape
            assert all(a == b or n == 1 for a, b, n in zip(real.stride(), traced.stride(), real.shape, strict=True))
        close(operators.softmax(view, axis), view.softmax(axis))


def test_many_lengths_give_one_graph(real_device):
    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=True)
    check_everything(compiled, all_inputs(real_device, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for n in [3, 9] if real_device == "cpu" else [*range(3, 19), 33, 64, 129, 300]:
            check_everything(compiled, all_inputs(real_device, n))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(gpu, mode):
    compiled = torch.compile(everything, mode=mode, fullgraph=True, dynamic=True)
    for n in (5, 5, 5, 9, 9, 9, 5):  # a graph is warmed up, then recorded, then replayed
        torch.compiler.cudagraph_mark_step_begin()
        check_everything(compiled, all_inputs(gpu, n))


class Everything(torch.nn.Module):
    def forward(self, inputs):
        return everything(inputs)


@pytest.mark.parametrize("strict", [False, True])
def test_export_puts_no_bound_on_a_length(real_device, strict):
    """A `Dim` with no limits makes any guard an error."""
    n = torch.export.Dim("n")
    inputs, others = all_inputs(real_device, 5), all_inputs(real_device, 9)
    dynamic = {
        name: [
            {axis: n for axis in range(x.ndim) if x.shape[axis] != other.shape[axis]}
            for x, other in zip(inputs[name], others[name], strict=True)
        ]
        for name in inputs
    }
    program = torch.export.export(Everything(), (inputs,), dynamic_shapes=(dynamic,), strict=strict)
    if not strict:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    check_everything(program.module(), others)


def test_inside_an_autograd_function(real_device):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(x, weight):
            return ops.rms_norm(x, weight)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return ops.rms_norm_backward(grad, *ctx.saved_tensors)

    inputs = given("rms_norm", real_device, grad=True)
    compiled = torch.compile(lambda *x: Norm.apply(*x), backend="aot_eager", fullgraph=True, dynamic=True)
    for function in (Norm.apply, compiled):
        close(with_gradients(function, inputs), with_gradients(rms_norm, inputs))
    close(*(pulled_back(function)(inputs[0], *inputs) for function in (Norm.apply, rms_norm)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.matmul(x, x),
        lambda x: ops.softmax(x.int()),
        lambda x: ops.cumsum(x, 2),
        lambda x: ops.layer_norm(x, x),
        lambda x: ops.rms_norm_backward(x[0], x),
        lambda x: ops.attention(x, x, x),
        lambda x: ops.topk(x, 5),
        lambda x: ops.rope(x.T, x, x),
        lambda x: ops.embedding(x, x),
        lambda x: ops.cross_entropy(x, x.long()),
        lambda x: ops.linear_cross_entropy(x, x, x[:, 0].long(), weight=x[0]),
        lambda x: ops.moe(x, x, x, x, x.long(), x),
        lambda x: ops.histogram(x, 4, 1.0, 0.0),
        lambda x: ops.dropout(x, 2.0, 0),
        lambda x: ops.sample(x, x.long()),
    ],
)
def test_a_tracer_gets_the_same_error(cpu, call):
    with pytest.raises((TypeError, ValueError)) as eager:
        call(torch.ones(3, 4))
    with torch._subclasses.FakeTensorMode(), pytest.raises(eager.type) as traced:
        call(torch.ones(3, 4))
    assert str(traced.value) == str(eager.value)


def test_a_compiled_graph_keeps_a_tangent_with_no_grad_too(real_device):
    (x,) = make([(2, 8)], real_device)
    compiled = torch.compile(lambda x: dual_tangent(ops.cumsum, x, x + 1), backend="eager", fullgraph=True)
    with torch.no_grad():
        close(compiled(x), (x + 1).cumsum(-1))


def test_other_arrays_run_at_a_graph_break(real_device):
    ours = tw.ones((2, 8), tw.float64)
    (x,) = make([(2, 8)], real_device)
    close(torch.compile(lambda x: ops.swiglu(x + 1, ours) * 2, backend="eager")(x), F.silu(x + 1) * 2)


def test_saved_programs_find_their_operators_with_their_old_arguments(real_device):
    x, weight = given("rms_norm", real_device, grad=True)
    q, k, v = given("attention", real_device)
    operators = torch.ops.tilewright
    close(operators.softmax(x), y := x.softmax(-1))
    close(operators.softmax_backward(x, y), pulled_back(lambda x: x.softmax(-1))(x, x)[0])
    close(operators.normalise(x, weight, None, 1e-6, False), rms_norm(x, weight))
    gradients = *pulled_back(rms_norm)(x, x, weight), x.new_empty(0)
    close(operators.normalise_backward(x, x, weight, 1e-6, False), gradients)
    o, summary = operators.attention(q, k, v, None, True, None)
    close(operators.attention_backward(q, q, k, v, o, summary, None, True, None), pulled_back(attention)(q, q, k, v))


def test_a_superseded_operator_keeps_its_rule_for_vmap(real_device, capfd):
    q, k, v = given("attention", real_device)
    found = torch.vmap(lambda q: torch.ops.tilewright.attention(q, k, v, None, True, None)[0])(torch.stack([q, 2 * q]))
    close(found, torch.stack([attention(q, k, v), attention(2 * q, k, v)]))
    assert "performance drop" not in capfd.readouterr().err  # PyTorch's warning that it loops


def test_the_operators_appear_when_pytorch_is_imported():
    script = "import sys, tilewright.ops; assert 'torch' not in sys.modules; import torch; torch.ops.tilewright.rope"
    subprocess.run(
        [sys.executable, "-c", script], check=True, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    )

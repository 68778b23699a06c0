"""Under `torch.compile` and `torch.export`, a differentiable kernel has the gradients that it has in eager mode."""

import io

import pytest
from support import ROOT

import tilewright as tw

torch = pytest.importorskip("torch")
import gradient_kernels  # noqa: E402
from gradient_kernels import (  # noqa: E402
    PROGRAMS,
    check,
    cut,
    halved,
    in_place,
    inputs,
    launched,
    multiply,
    powers,
    product,
    recurrence,
    several_outputs,
    two_launches,
    views_of_one_base,
)
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def times(x, w):
    return launched(product, x, w)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_gradients_are_pytorchs(real_device, program):
    check(compiled(program), PROGRAMS[program], *inputs(real_device))


def test_a_backend_that_runs_the_graph_as_it_is(real_device):
    check(compiled(views_of_one_base, "eager"), PROGRAMS[views_of_one_base], *inputs(real_device))


def test_one_graph_serves_every_size(real_device):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(gradient_kernels.with_options, counter, dynamic=True)
    for rows in (5, 7):
        check(function, PROGRAMS[gradient_kernels.with_options], *inputs(real_device, rows))
    assert counter.frame_count == 1


def test_inductor_copies_nothing_for_a_new_output(real_device):
    from torch._inductor.utils import run_and_get_code

    x, w = inputs(real_device)
    function = compiled(lambda x, w: times(times(x, w), w), "inductor", dynamic=True)
    _, sources = run_and_get_code(lambda: function(x, w.detach()).backward(w))
    torch.testing.assert_close(x.grad, w**3)
    assert len(sources) == 2
    assert not any("_fused" in source for source in sources)


@pytest.mark.parametrize("program", [in_place, recurrence, two_launches, views_of_one_base, several_outputs])
def test_inductor(gpu, program):
    """On the CPU, each of these would take a C++ compiler many seconds."""
    function = compiled(program, "inductor", dynamic=True)
    for rows in (5, 7):
        check(function, PROGRAMS[program], *inputs(gpu, rows))


def test_pytorchs_cuda_graphs(gpu):
    function = compiled(in_place, "inductor", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        check(function, PROGRAMS[in_place], *inputs(gpu))


def test_a_new_output_is_not_saved(cpu):
    forward = []
    backend = aot_autograd(fw_compiler=lambda graph, _: forward.append(graph) or graph, bw_compiler=lambda g, _: g)
    compiled(times, backend)(*inputs("cpu"))
    assert "clone" not in forward[0].code


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_output_that_is_an_input_of_the_graph(real_device, backend):
    def steps(states, w):
        product(cut(states[1]), states[0], w)
        multiply(cut(states[0]), w)

    def program(x, w):
        states = torch.stack([x, x])
        compiled(steps, backend)(states, w)
        return states

    check(program, lambda x, w: torch.stack([x * w, x * w]), *inputs(real_device))


def test_a_function_that_follows_keeps_its_own_backward(cpu):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def program(x, w):
        return Reversed.apply(times(x, w)).sum() + Reversed.apply(two_launches(x, w)).sum()

    check(compiled(program), program, *inputs("cpu"))


def test_a_checkpoint(cpu):
    check(compiled(lambda x, w: checkpoint(in_place, x, w, use_reentrant=False)), PROGRAMS[in_place], *inputs("cpu"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(cpu, mode):
    x, w = inputs("cpu")
    with mode():
        torch.testing.assert_close(compiled(times)(x, w), x * w)


def test_what_is_refused(cpu):
    x, w = inputs("cpu")
    with pytest.raises(tw.CompileError, match="`while` loop"):
        compiled(lambda x: launched(halved, x))(x)
    with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
        compiled(lambda x, w: multiply(cut(x), w))(x, w)
    with pytest.raises(tw.OwnershipError):
        compiled(lambda x: multiply(cut(y := x * 2), y) or y)(x)


def test_a_global_must_not_change_before_the_backward_pass(real_device, monkeypatch):
    @compiled
    def power(x):
        y = torch.empty_like(x)
        powers(cut(y), cut(torch.empty_like(x)), x)
        return y

    x, _ = inputs(real_device)
    squares = power(x)
    monkeypatch.setattr(gradient_kernels, "POWER", 3)
    cubes = power(x)
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        squares.sum().backward()
    cubes.sum().backward()
    torch.testing.assert_close(x.grad, 3 * x * x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_can_be_trained(real_device, strict):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return in_place(x, w)

    x, w = inputs(real_device)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x.detach(), w.detach()), strict=strict), file)
    file.seek(0)
    program = torch.export.load(file)
    check(program.module(), PROGRAMS[in_place], x, w)
    check(compiled(program.module()), PROGRAMS[in_place], x, w)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a later PyTorch wrote the file")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_so_can_one_that_an_earlier_version_saved(cpu):
    """`in_place` is the file's source."""
    check(torch.export.load(ROOT / "tests/exported/differentiable.pt2").module(), PROGRAMS[in_place], *inputs(cpu))


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_traces_both_passes(cpu, mode):
    def gradients(x, w):
        return torch.autograd.grad(several_outputs(x, w).sum(), (x, w))

    graph = make_fx(gradients, tracing_mode=mode)(*inputs("cpu"))
    x, w = (each.detach().mul(2).requires_grad_() for each in inputs("cpu"))
    torch.testing.assert_close(graph(x, w), gradients(x, w))


def test_vjp_breaks_the_graph(cpu):
    def gradient(x, w):
        first = product.vjp(cut(x), x, w, grads={"y": x + 1})["x"]
        return first + product.using(warps=2).vjp(cut(x), x, w, grads={"y": first})["w"]

    x, w = (each.detach() for each in inputs("cpu"))
    torch.testing.assert_close(torch.compile(gradient, backend="aot_eager")(x, w), (x + 1) ** 2 * w)
    with pytest.raises(TypeError, match="cannot hold `vjp`"):
        make_fx(gradient)(x, w)
    tuned = tw.autotune([{"y": (1, 64)}, {"y": (2, 64)}])(product)
    with pytest.raises(TypeError, match="cannot hold `vjp`"):
        make_fx(lambda x, w: tuned.vjp(x, x, w, grads={"y": x + 1}), tracing_mode="fake")(x, w)

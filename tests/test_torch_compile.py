"""Plain launches under `torch.compile` and `torch.export` give what they give in eager mode."""

import collections
import functools
import io
import re
import sys

import numpy as np
import pytest
from support import ROOT, output_of
from traced_kernels import (
    affine,
    apply,
    count_positive,
    increase,
    number_segments,
    require_small,
    segment_lengths,
    summed,
    tripled,
    two_outputs,
)

import tilewright as tw

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@tw.types.struct
class Line:
    slope: tw.float32
    offset: tw.int32


@tw.kernel
def on_line(y: tw.Out, x: tw.In, line: Line):
    y.store(x.load_like(y) * line.slope + line.offset)


def times(k):
    return lambda value: value * k


def scaler(k):
    @tw.kernel
    def scale(y: tw.Out, x: tw.In):
        y.store(x.load_like(y) * k)

    return scale


Pair = collections.namedtuple("Pair", "first second")
SEVEN, TABLE, PAIR, THRICE, LINE = np.int32(7), tw.constant([1.0, 2.0]), Pair(1, 4), times(3), Line(2.0, 3)
tuned_segments = tw.autotune(y=[4, 8])(number_segments)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def result_of(kernel, x, *args, **options):
    y = torch.empty_like(x)
    kernel(tw.partition(y, 32), x, *args, **options)
    return y


def scalars(x):
    n, y = x.shape[0], x + 1
    for by in (n, SEVEN, tw.int32(4), np.int32(2)):
        increase(tw.partition(y, 32), by)
    return [
        y,
        result_of(affine, x, n, 0.5, PLUS=128),
        result_of(affine.using(warps=2), x, 2, a=1 / n, negate=n % 2 == 0, b=x, PLUS=n // 64),
        result_of(affine, x, tw.target_info(x.device)["multiprocessors"], 1.0, b=None),
        result_of(on_line, x, LINE),
        result_of(on_line, x, Line(offset=1, slope=0.5)),
    ]


def constants(x):
    k = x.ndim + 1
    return [
        result_of(apply, x, tw.abs, tw.float16, (3, 4), "hello"),
        result_of(apply, x, lambda value, j=2: value * k + j, x.dtype),
        result_of(apply, x, THRICE, pair=PAIR),
        result_of(apply, x, functools.partial(tw.maximum, 0.0), pair=TABLE),
    ]


def grids(x):
    n, y = x.shape[0], torch.empty_like(x)
    count, total = x.new_zeros(1, dtype=torch.int32), x.new_zeros(1)
    count_positive.using(grid=(tw.cdiv(n, 8),)).using(threads=8)(count, x)
    tripled(y, x)
    summed.using(grid=lambda choice: tw.cdiv(n, choice["BLOCK"]))(total, y)
    return [count, total]


def splits(x):
    y, z = torch.empty_like(x), torch.empty_like(x)
    offsets = (torch.arange(3, device=x.device) * x.shape[0]) // 2
    pieces = tw.partition(y, 4, splits=offsets)
    offsets[1] = 1  # too late for `pieces`
    number_segments(pieces)
    tuned_segments(z, splits=offsets)
    return [y, z]


def rows(x):
    n = x.shape[0]
    a, b, c, d, e = (x.new_zeros(n + 2) for _ in range(5))
    indices = torch.arange(n, device=x.device).flip(0) + 1
    shared, pieces = tw.distinct(indices, n + 1), tw.partition(c, 4, rows=indices)
    indices[0] = 0  # too late for both
    two_outputs(tw.partition(a, 4, rows=shared), tw.partition(b, 4, rows=shared), x)
    increase(pieces, 3)
    segments = tw.segments(torch.arange(3, device=x.device) * 3, padded=True)
    segment_lengths(tw.partition(d, (None,), splits=segments), tw.partition(lengths := x.new_zeros(2), 1))
    segment_lengths(tw.partition(d, (None,), splits=segments), None)
    tuned_segments(e, splits=segments, rows={"y": shared})
    return [a, b, c, d, e, lengths]


def views(x):
    n = x.shape[0]
    halves, columns, detached, bits = x.new_zeros(2 * n + 1), x.new_zeros(n, 3), x.new_zeros(2 * n), x.clone()
    two_outputs(tw.partition(halves[:n], 32), tw.partition(halves[n + 1 :], 32), x)
    two_outputs(tw.partition(columns[:, 0], 32), tw.partition(columns[:, 2], 32), x)
    affine(tw.partition(columns[:, 1], 32), columns[:, 0], 1, 2.0)
    two_outputs(tw.partition(detached.detach()[:n], 32), tw.partition(detached.detach()[n:], 32), x)
    increase(tw.partition(bits.view(torch.int32)[1:], 32), 1 << 23)
    plane = torch.view_as_complex(x.new_zeros(n, 2)).clone()
    increase(tw.partition(torch.view_as_real(plane)[:, 1], 32), 5)
    increase(tw.partition(x[2:], 32), 3)
    return [halves, columns, detached, bits, plane, x * 2]


def every_kind(x):
    return [*scalars(x), *constants(x), *grids(x), *splits(x), *rows(x), *views(x)]


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x, strict=False):
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(Wrapped(function), (x.clone(),), dynamic_shapes=sizes, strict=strict)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend, **options)


def counting_graphs(function, **options):
    """Return the compiled function, and a list that gets each graph."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    return torch.compile(function, backend=backend, **{"fullgraph": True, "dynamic": True, **options}), graphs


def numbers(length, device):
    """Small integers, so that no result depends on the order of a sum."""
    return torch.randint(1, 9, (length,), device=device).float() * (torch.randint(2, (length,), device=device) * 2 - 1)


def check(traced, function, device, lengths=(10, 13)):
    for length in lengths:
        x = numbers(length, device)
        given, expected = x.clone(), x.clone()
        torch.testing.assert_close((traced(given), given), (function(expected), expected))


TRACERS = {
    "compile": lambda function, x: compiled(function),
    "make_fx": lambda f, x: torch.fx.experimental.proxy_tensor.make_fx(f, tracing_mode="symbolic")(x.clone()),
    "export": lambda function, x: reloaded(exported(function, x)).module(),
    "strict export": lambda function, x: exported(function, x, strict=True).run_decompositions().module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_every_kind_of_launch_is_traced_for_any_length(real_device, tracer):
    traced = TRACERS[tracer](every_kind, numbers(10, real_device))
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(traced, every_kind, real_device)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("function", [scalars, constants, grids, splits, rows, views])
def test_every_kind_of_launch_under_inductor(gpu, function, mode):
    traced = compiled(function, "inductor", mode=mode)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(traced, function, gpu, lengths=[10] * 4 + [13] * 4)  # a warm-up, a recording, and replays


def test_reduce_overhead_replays_launches_without_python(gpu, monkeypatch):
    from tilewright.tracing import operators

    def model(x):
        return result_of(affine, x + 1, x.shape[0], 0.5) * 2

    traced = compiled(model, "inductor", mode="reduce-overhead")
    check(traced, model, gpu, lengths=[10] * 3)
    monkeypatch.setattr(operators, "launcher_for", None)
    check(traced, model, gpu, lengths=[10] * 2)


def test_inductor_copies_no_output(gpu):
    from torch._inductor.utils import run_and_get_code

    def model(state, x):
        y = result_of(affine, x, x.shape[0], 0.5)
        increase(tw.partition(y[1:], 32), 1)
        affine(tw.partition(state, 32), y, 1, 1.0)
        return y

    state, x = torch.zeros(10, device=gpu), numbers(10, gpu)
    y, (code,) = run_and_get_code(compiled(model, "inductor"), state, x)
    torch.testing.assert_close((y, state), (model(expected := torch.zeros_like(x), x), expected))
    assert len(re.findall(r"= empty_strided", code)) == 1
    assert not re.search(r"async_compile\.(triton|cpp)|\.copy_\(", code)


def test_inductor_keeps_a_write_to_an_output_that_it_lays_out_anew(gpu):
    def model(x, weight):
        y = torch.nn.functional.conv2d(x, weight).flatten().clone()
        increase(tw.partition(y, 32), 100)
        return y + 1

    x, weight = numbers(1600, gpu).view(1, 64, 5, 5), numbers(128 * 64 * 9, gpu).view(128, 64, 3, 3)
    with torch._inductor.config.patch(force_layout_optimization=True):
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(x, weight), model(x, weight), rtol=0, atol=10)


def test_inductor_copies_the_right_elements_of_a_tensor_at_an_offset(gpu):
    def model(x):
        tail, strided, old = (x * 2)[3:].clone(), x[3:].clone(), x.clone()
        increase(tw.partition(tail[1:], 32), 100)
        increase(tw.partition(strided[::2], 32), 100)
        increase(tw.partition(x, 32), 100)
        return tail + 1, strided + 1, x + old

    traced = compiled(model, "inductor")
    for start in (4, 0):
        given, expected = (torch.arange(20.0, device=gpu)[start:][:12] for _ in range(2))
        torch.testing.assert_close((traced(given), given), (model(expected), expected))


def test_twenty_lengths_give_one_graph(real_device):
    def model(x):
        count, y = x.new_zeros(1, dtype=torch.int32), torch.empty_like(x)
        affine(tw.partition(y, tw.cdiv(x.shape[0], 64) * 64), x, x.shape[0], 0.5)
        count_positive.using(grid=(tw.cdiv(x.shape[0], 64),), threads=64)(count, x)
        return y, count

    traced, graphs = counting_graphs(model)
    check(traced, model, real_device, lengths=range(5, 125, 6))
    assert len(graphs) == 1


def test_a_power_of_two_gives_one_graph_for_each_of_its_values(real_device):
    def model(x):
        y, size = torch.empty_like(x), tw.next_power_of_2(x.shape[0])
        affine(tw.partition(y, size), x, 0, 1.0, PLUS=size)
        return y

    traced, graphs = counting_graphs(model)
    check(traced, model, real_device, lengths=[9, 16, 17, 12, 32, 20])
    assert len(graphs) == 2


def test_a_graph_serves_only_its_own_kernel_and_constants(real_device):
    def model(kernel, x, f, a, by):
        y = result_of(affine, result_of(apply, result_of(kernel, x), f), 0, a, PLUS=0)
        increase(tw.partition(y, 32), by)
        return y

    traced, graphs = counting_graphs(model)
    x, double, triple = numbers(5, real_device), scaler(2), scaler(3)
    for kernel, k, j, a, by, count in [
        (double, 2, 5, 1.0, 1, 1),
        (double, 2, 5, 1.0, 1, 1),  # though the function and the NumPy scalar are new objects
        (triple, 3, 5, 1.0, 1, 2),
        (triple, 3, 7, 1.0, 1, 3),
        (triple, 3, 7, 0.5, 1, 4),
        (triple, 3, 7, 0.5, 2, 5),
    ]:
        torch.testing.assert_close(traced(kernel, x, times(j), a, np.int32(by)), x * k * j * a + by)
        assert len(graphs) == count


def test_kernels_and_partitions_may_come_from_outside(real_device):
    class Layer(torch.nn.Module):
        def __init__(self, k):
            super().__init__()
            self.kernel = scaler(k).using(warps=1)

        def forward(self, x):
            return result_of(self.kernel, x)

    def model(pieces, counter, count, x):
        affine(pieces, layers(x), 0, 1.0, PLUS=0)
        counter(count, x)

    layers, (traced, graphs) = torch.nn.Sequential(Layer(2), Layer(3)), counting_graphs(model)
    for n in (9, 13, 17):
        x, y = numbers(n, real_device), torch.empty(n, device=real_device)
        count = torch.zeros(1, dtype=torch.int32, device=real_device)
        traced(tw.partition(y, 32), count_positive.using(grid=tw.cdiv(n, 4)), count, x)
        assert torch.equal(y, x * 6) and count == (x > 0).sum()
    assert len(graphs) == 1


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return result_of(apply, x, lambda value: value * value)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return result_of(affine, x * gradient, 0, 2.0, PLUS=0)


def test_launches_in_an_autograd_function_with_checkpointing(real_device):
    def model(x):
        y = torch.utils.checkpoint.checkpoint(lambda x: Square.apply(Square.apply(x) + 1), x, use_reentrant=False)
        return (y + x * result_of(affine, x, 0, 1.0, PLUS=0)).sum()  # the last launch takes `x` as data

    traced = compiled(model, "inductor" if real_device == "cuda" else "aot_eager")
    for n in (10, 13):
        x = numbers(n, real_device).requires_grad_()
        traced(x).backward()
        torch.testing.assert_close(x.grad, 4 * x * (x * x + 1) + x)


def test_a_launch_may_update_a_parameter_but_not_what_the_backward_pass_needs(real_device):
    def step(weight):
        increase(tw.partition(weight, 32), 2)

    def overwriting(weight, x):
        y = weight * x
        increase(tw.partition(x, 32), 2)
        return y.sum()

    weight = torch.nn.Parameter(torch.ones(5, device=real_device))
    compiled(step)(weight)
    assert weight.tolist() == [3] * 5
    for function in (overwriting, compiled(overwriting)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            function(weight, numbers(5, real_device)).backward()


def overlapping_after_twelve(x):
    memory, n = x.new_zeros(40), x.shape[0]
    affine(tw.partition(memory.narrow(0, 0, n), 32), memory.narrow(0, 12, n), 1, 1.0)
    return memory


@pytest.mark.parametrize("tracer", ["compile", "strict export"])
def test_views_that_come_to_overlap_are_refused(real_device, tracer):
    traced = TRACERS[tracer](overlapping_after_twelve, numbers(10, real_device))
    check(traced, overlapping_after_twelve, real_device, lengths=[10, 12])
    with pytest.raises(tw.OwnershipError, match="`y` is written, and overlaps `x`"):
        traced(numbers(13, real_device))


def test_inputs_that_come_to_overlap_are_refused(real_device):
    def model(y, x):
        affine(tw.partition(y, 32), x, 1, 1.0)

    traced = compiled(model, "inductor" if real_device == "cuda" else "aot_eager")
    memory = torch.zeros(20, device=real_device)
    traced(torch.zeros(8, device=real_device), torch.zeros(8, device=real_device))
    traced(memory[:8], memory[8:16])
    assert memory.tolist() == [5] * 8 + [0] * 12
    with pytest.raises(tw.OwnershipError, match="`y` is written, and overlaps `x`"):
        traced(memory[:8], memory[4:12])


def test_views_of_an_input_are_written_wherever_that_input_lies(real_device):
    def model(y):
        increase(tw.partition(y[1:, 1:], (2, 2)), 1)
        increase(tw.partition(y[2:], (2, 2)), 10)

    traced = torch.compile(model, fullgraph=True, backend="inductor" if real_device == "cuda" else "aot_eager")
    for start in (0, 4, 8, 0):
        given, expected = torch.zeros(40, device=real_device), torch.zeros(40, device=real_device)
        traced(given[start:][:12].view(4, 3))
        model(expected[start:][:12].view(4, 3))
        assert torch.equal(given, expected)


def test_a_launch_may_stand_in_a_branch_or_in_an_opaque_function(real_device):
    opaque = torch.compiler.allow_in_graph(lambda x: doubled(x))

    def model(x):
        return torch.cond(x[0] > 0, doubled, lambda x: result_of(affine, x, 1, 3.0), (opaque(x),))

    traced = compiled(model)
    for first, expected in [(1.0, 4.0), (-1.0, -1.0)]:
        assert traced(torch.full((3,), first, device=real_device)).tolist() == [expected] * 3


@pytest.mark.parametrize("use", [lambda: 1 if tw.int32(0) else 2, lambda: 2 if tw.int32(3) == 3 else 1])
def test_a_typed_value_keeps_its_meaning_outside_a_launch(use):
    assert torch.compile(lambda x: x * use(), backend="eager")(torch.ones(1)).item() == 2


def test_a_launch_with_no_output_is_kept(real_device):
    def model(x):
        require_small.using(grid=1)(x * 2)
        return x + 1

    traced = compiled(model, "inductor" if real_device == "cuda" else "aot_eager")
    traced(torch.ones(4, device=real_device))
    with pytest.raises(AssertionError):
        traced(torch.full((4,), 60.0, device=real_device))
        tw.synchronize()


def test_checked_indices_cross_a_graph_break(cpu):
    def model(x, outside):
        inside = tw.distinct(x.argsort()[:2], 4)
        increase(tw.partition(x, 1, rows=outside), 10)
        increase(tw.partition(x, 1, rows=inside), 100)
        return x

    outside = tw.distinct(torch.tensor([3, 1]), 4)
    assert torch.compile(model, backend="eager")(torch.arange(4.0), outside).tolist() == [100, 111, 2, 13]
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="what tw.distinct made outside it"):
        compiled(model)(torch.arange(4.0), outside)
    with pytest.raises(TypeError, match="what tw.distinct made outside it"):
        exported(lambda x: model(x, outside), torch.arange(4.0))


def test_what_a_graph_cannot_hold_runs_at_a_graph_break(cpu):
    def model(x, ours, array):
        y, z, n = torch.empty_like(x), torch.empty_like(x), x.shape[0]
        affine.using(grid=tw.cdiv(n, 32))(tw.partition(y, 32), ours, tw.int64(n), 1.0, PLUS=0)
        affine(tw.partition(z, 32), array, 0, 1.0, b=y, PLUS=0)
        increase(ours.partition(32), 1)
        return z

    x, ours, array = torch.zeros(5), tw.ones(5), np.full(5, 10, np.float32)
    traced = torch.compile(model, backend="eager", dynamic=True)
    assert [traced(x, ours, array).tolist() for _ in range(2)] == [[16] * 5, [17] * 5]
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="`x` of `affine` is a tilewright Tensor"):
        compiled(model)(x, ours, array)
    with pytest.raises(TypeError, match="`x` of `affine` is a numpy ndarray"):
        exported(lambda x: affine(tw.partition(x, 32), array, 0, 1.0), x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda y, x: affine(tw.partition(y, 32), x, 1), TypeError, "missing.*a.$"),
        (lambda y, x: affine(y, x, 1, 1.0), TypeError, "`y` is a tw.Out, so pass"),
        (lambda y, x: affine(tw.partition(y, 32), x, 1.5, 1.0), TypeError, "`n` takes int, not 1.5"),
        (lambda y, x: affine(tw.partition(y, (1, 32)), x, 1, 1.0), ValueError, "one size for each axis"),
        (lambda y, x: affine.using(threads=4)(tw.partition(y, 32), x, 1, 1.0), TypeError, "has no `threads`"),
    ],
)
def test_a_bad_call_raises_as_in_eager_mode(cpu, call, error, message):
    for function in (call, torch.compile(call, backend="aot_eager")):
        with pytest.raises(error, match=message):
            function(torch.zeros(4), torch.zeros(4))


def doubled(x):
    return result_of(affine, x, 0, 2.0, PLUS=0)


@pytest.mark.filterwarnings("ignore")
def test_a_graph_refuses_the_transforms_that_a_launch_refuses(cpu):
    x, forward_ad = torch.ones(4), torch.autograd.forward_ad
    graph = exported(doubled, x).module()

    def with_a_tangent():
        with forward_ad.dual_level():
            graph(forward_ad.make_dual(x, x))

    for attempt in (
        with_a_tangent,
        lambda: torch.func.jvp(graph, (x,), (x,)),
        lambda: torch.vmap(graph)(x[None]),
        lambda: torch.jit.trace(lambda x: graph(x), x),
        lambda: torch.compile(lambda x: torch.func.jvp(doubled, (x,), (x,)), backend="aot_eager")(x),
        lambda: torch.compile(torch.vmap(doubled), backend="aot_eager")(x[None]),
    ):
        with pytest.raises(TypeError, match="tangent|tracing|torch.func"):
            attempt()


def saved_sample(x):
    """The source of `exported/launches.pt2`, which PyTorch 2.11 wrote. `saved_indices` has the format's other parts."""
    n, total, halves, y = x.shape[0], x.new_zeros(1), x.new_zeros(2 * x.shape[0]), torch.empty_like(x)
    two_outputs(tw.partition(halves[:n], 32), tw.partition(halves[n:], 32), x)
    summed.using(grid=lambda choice: tw.cdiv(n, choice["BLOCK"]))(total, x)
    number_segments(tw.partition(y, 4, splits=torch.arange(3) * n // 2))
    increase(tw.partition(y, 32), SEVEN)
    require_small.using(grid=1)(x)
    return [
        *(total, halves, y),
        result_of(affine.using(warps=2), x, n, 1 / n, n % 2 == 0, PLUS=3),
        result_of(apply, x, tw.abs, tw.float16, (1, 2), "ab"),
        result_of(apply, x, tw.exp2, x.dtype),
    ]


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_program_that_an_earlier_version_saved_still_runs(cpu):
    check(torch.export.load(ROOT / "tests" / "exported" / "launches.pt2").module(), saved_sample, cpu)


def saved_indices(x):
    """The source of `exported/indices.pt2`, which PyTorch 2.13 wrote."""
    n = x.shape[0]
    backwards, (a, b, c), y = torch.arange(n).flip(0), (x.new_zeros(n + 1) for _ in range(3)), x.new_zeros(n + 1)
    shared = tw.distinct(backwards, n + 1)
    two_outputs(tw.partition(a, 4, rows=shared), tw.partition(b, 4, rows=backwards), x)
    tripled(c, x, rows={"y": shared})
    number_segments(tw.partition(y, 4, splits=tw.segments(torch.arange(3) * n // 2, padded=True)))
    return [a, b, c, y]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a later PyTorch wrote the file")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_so_does_one_with_rows_and_shared_indices(cpu):
    check(torch.export.load(ROOT / "tests" / "exported" / "indices.pt2").module(), saved_indices, cpu)


def test_a_saved_program_finds_its_kernels_by_name(cpu, monkeypatch):
    from tilewright.tracing import references, replay

    x, local = torch.ones(2), scaler(2)
    named, unnamed = (reloaded(exported(f, x)).module() for f in (doubled, lambda x: result_of(local, x)))
    assert unnamed(x).tolist() == [2, 2]
    monkeypatch.setattr(references, "_OBJECTS", {})  # as in a new process
    replay.launcher_for.cache_clear()
    with pytest.raises(LookupError, match="scale`, which cannot be found by name"):
        unnamed(x)
    with monkeypatch.context() as before_the_import, pytest.raises(LookupError, match="import that module first"):
        before_the_import.delitem(sys.modules, "traced_kernels")
        named(x)
    assert named(x).tolist() == [2, 2]
    replay.launcher_for.cache_clear()


def test_a_saved_program_finds_a_kernel_that_was_tuned_by_assignment(cpu, monkeypatch):
    from tilewright.tracing import references, replay

    def increased(x):
        sys.modules["traced_kernels"].tuned_increase.using(grid=1)(y := x.clone(), 2)
        return y

    program = reloaded(exported(increased, x := torch.ones(2))).module()
    monkeypatch.setattr(references, "_OBJECTS", {})  # as in a new process
    replay.launcher_for.cache_clear()
    assert program(x).tolist() == [3, 3]
    replay.launcher_for.cache_clear()


def test_a_kernel_that_is_defined_again_leaves_older_graphs_alone(cpu, monkeypatch):
    x, programs = torch.ones(2), []
    for k in (2, 3):
        kernel = scaler(k)
        kernel.__qualname__ = kernel.__wrapped__.__qualname__ = "redefined"
        monkeypatch.setitem(globals(), "redefined", kernel)
        programs.append(exported(functools.partial(result_of, kernel), x).module())
    assert [program(x).tolist() for program in programs] == [[2, 2], [3, 3]]


LOADING = """
import sys, tilewright, torch
sys.path.insert(0, sys.argv[1])
program = torch.export.load(sys.argv[2]).module()
import traced_kernels
print(program(torch.ones(2, device="cuda")).tolist())
"""


def test_another_process_runs_a_saved_program(gpu, tmp_path):
    torch.export.save(exported(doubled, torch.ones(4, device=gpu)), tmp_path / "doubled.pt2")
    assert output_of("-c", LOADING, ROOT / "tests", tmp_path / "doubled.pt2").splitlines()[-1] == "[2.0, 2.0]"


CACHING = """
import sys, torch, tilewright as tw
def scaler(k):
    @tw.kernel
    def scale(y: tw.Out, x: tw.In, f: tw.Const):
        y.store(f(x.load_like(y)) * k)
    return scale
def model(x, kernel, f):
    y = torch.empty_like(x)
    kernel(tw.partition(y, 32), x, f)
    return y
traced, x = torch.compile(model, fullgraph=True), torch.ones(1, device="cuda")
results = [traced(x, scaler(k), (lambda k: lambda v: v + k)(k)).item() for k in map(int, sys.argv[1:])]
print(results, torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


def test_inductors_cache_hits_and_never_confuses_two_kernels(gpu, tmp_path):
    def run(*factors):
        return output_of("-c", CACHING, *factors, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).splitlines()[-1]

    assert run("2", "3") == "[6.0, 12.0] 0"
    assert run("3", "4") == "[12.0, 20.0] 2"


def test_element_types_are_compared_and_hashed_in_a_graph():
    scales = {tw.float32: 2, tw.float16: 3}

    def scaled(x, dtype):
        tests = dtype == tw.float32, dtype != tw.float32, dtype in (tw.int8, tw.float16), dtype == np.float32
        return [x * scales[dtype] * {tw.float32: 5, tw.float16: 7}[dtype] + test for test in tests]

    compiled = torch.compile(scaled, fullgraph=True, backend="eager")
    for dtype in scales:
        assert compiled(torch.ones(1), dtype) == scaled(torch.ones(1), dtype)

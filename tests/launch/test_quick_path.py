"""Launches on sizes, integers and grids that were never seen before."""

import contextlib
import gc
import inspect
import itertools
import random
import sys
from collections import Counter
from unittest import mock

import kernels
import numpy as np
import pytest
from generated import launches
from stand_in_gpu import stand_in_gpu

import tilewright as tw
from tilewright.launch import dispatcher
from tilewright.launch.dispatcher import Dispatcher
from tilewright.launch.trace_printer import TracePrinter

BIAS = 0


@contextlib.contextmanager
def counting_analyses():
    with mock.patch.object(dispatcher, "plan_for", wraps=dispatcher.plan_for) as analysis:
        yield analysis


def afresh(kernel):
    return tw.kernel(kernel.__wrapped__)


@pytest.fixture(params=["ours", "PyTorch's", "mixed"])
def placers(request, real_device):
    """Functions that put an array on the device: one for outputs, and one for inputs."""
    if request.param == "ours":
        return tw.tensor, tw.tensor
    torch = pytest.importorskip("torch")

    def theirs(array):
        return torch.tensor(array, device=real_device)

    return theirs if request.param == "PyTorch's" else tw.tensor, theirs


def test_rules_agree_with_the_analysis_on_generated_programs(cpu, tmp_path):
    fates = sum((launches.fates_of(seed, tmp_path, calls=40) for seed in range(1, 11)), Counter())
    assert min(fates["admitted"], fates["refused"]) > 20, fates


def test_a_rule_without_its_conditions_is_exposed(cpu):
    def arguments(layouts, n):
        z, x, y = (layout.tensor(tw.float32, launches.EMULATED) for layout in layouts)
        return [launches.partition(z, 256), x, y]

    def wander():
        return launches.wander(kernels.add, 0, [launches.Layout((1000,))] * 3, arguments, 100)

    assert wander()["admitted"] > 50

    conditions = TracePrinter.conditions
    weakened = mock.patch.object(TracePrinter, "conditions", lambda self: [f"({x} or True)" for x in conditions(self)])
    with weakened, pytest.raises(AssertionError, match="a rule"):
        wander()


def test_a_gpu_is_sent_the_same_bytes_by_a_rule_and_by_the_analysis(nvrtc):
    """The lengths change the dealing of a split loop, and the tensor maps."""
    chance, kernel = random.Random(0), afresh(kernels.matmul)
    with stand_in_gpu() as sent, counting_analyses() as analysis:
        c, a, b = tw.zeros((1024, 128)), tw.zeros((1024, 8192), tw.float16), tw.zeros((8192, 128), tw.float16)
        kernel(c.partition((64, 64)), a, b)  # which makes the workspace as large as it gets
        for _ in range(40):
            m, k = chance.randrange(1, 9) * 128 - chance.randrange(2, 60), chance.randrange(256, 1024) * 8
            values = [c[:m].partition((64, 64)), a[:m, :k], b[:k], 64]
            kernel(*values)
            Dispatcher(kernel._definition, kernel._options).launch(None, values)
            assert sent[-1] == sent[-2]
    assert analysis.call_count < 40 + 8


@tw.thread_kernel(threads=32)
def add_row(total: tw.Atomic, x: tw.In, row: int):
    total.add(0, x[row, tw.block_index()[0]])


def test_rules_for_pytorchs_tensors_and_for_grids_agree_with_the_analysis(nvrtc):
    torch, chance, fates = pytest.importorskip("torch"), random.Random(0), Counter()
    kernel, memory = tw.thread_kernel(add_row.__wrapped__, threads=32), torch.zeros(100_000)

    def outcome(launch):
        try:
            launch()
        except tw.BoundsError as error:
            return str(error)
        return sent[-1]

    with stand_in_gpu() as sent, counting_analyses() as analysis:
        for _ in range(200):
            rows, width, skew = chance.randrange(2, 99), chance.randrange(2, 99), chance.choice([1, 4])
            x = memory[skew:].as_strided((rows, width), chance.choice([(width, 1), (width + 4, 1), (1, rows)]))
            values = [memory[:1], x, rows - chance.choice([0, 1, 1, 2, 2])]
            grid, before = (width - chance.choice([-1, 0, 0, 1, 1]),), analysis.call_count
            quick = outcome(lambda: kernel.using(grid=grid)(*values))  # noqa: B023
            fates[type(quick), analysis.call_count - before] += 1
            assert quick == outcome(lambda: Dispatcher(kernel._definition, kernel._options).launch(grid, values))  # noqa: B023
    assert min(fates[tuple, 0], fates[str, 1]) > 30, fates


def test_a_full_table_of_plans_takes_a_shape_that_keeps_coming(nvrtc):
    kernel = afresh(kernels.add)

    def launch(n):
        kernel(tw.zeros(n).partition(256), *[tw.zeros(n)] * 2)

    with stand_in_gpu(), mock.patch.object(dispatcher, "_MAX_PLANS", 4):
        for n in [*range(1001, 1030), *[5001] * 8]:
            launch(n)
        (plans,) = (each._plans for each in kernel._definition.dispatchers.values())
    assert len(plans) == 4 and [*plans][-1][2].shape == (5001,)


@tw.kernel
def triangular_product(c: tw.Out, a: tw.In, b: tw.In):
    total = tw.zeros(c.shape, tw.float32)
    for k in range(0, c.offset[0] + 64, 64):
        total += a.load((c.offset[0], k), (64, 64)) @ b.load((k, c.offset[1]), (64, 64))
    c.store(total * total)


def test_blocks_that_cannot_cluster_need_few_rules_for_any_grid(nvrtc):
    with stand_in_gpu(), mock.patch.object(dispatcher, "derive_rule", wraps=dispatcher.derive_rule) as derive:
        for rows, columns in itertools.product(range(12, 24), range(20, 34)):
            a, b, c = (tw.zeros((64 * rows, 64 * n), tw.float16) for n in (rows, columns, columns))
            triangular_product(c.partition((64, 64)), a, b)
    assert 1 <= derive.call_count <= 2  # split or not


def test_a_float_is_refused_although_an_equal_size_was_taken(cpu):
    x = pytest.importorskip("torch").zeros(4, 4)
    for size in (2, 2.0):
        with pytest.raises(TypeError, match="integer") if size.__class__ is float else contextlib.nullcontext():
            tw.partition(x, (size, 2))
        with pytest.raises(TypeError, match="integer") if size.__class__ is float else contextlib.nullcontext():
            kernels.add.using(warps=size)


def test_new_shapes_need_no_analysis(placers):
    (output, put), kernel = placers, afresh(kernels.add)
    with counting_analyses() as analysis:
        for n in range(300, 340):
            z, x = output(np.zeros(n, np.float32)), np.arange(n, dtype=np.float32)
            kernel(tw.partition(z, 256), put(x), put(x))
            assert z.tolist() == (2 * x).tolist()
    assert analysis.call_count <= 3
    with pytest.raises(ValueError, match="shape"):
        kernel(tw.partition(z, 256), put(x), put(x[1:]))
    with pytest.raises(tw.OwnershipError):
        kernel(tw.partition(z[1:], 256), z[:-1], z[:-1])


@tw.thread_kernel(threads=32)
def total_from(total: tw.Atomic, x: tw.In, start: int, stop: tw.int32):
    i = start + tw.block_index()[0] * 32 + tw.this_block().rank
    while i < stop:
        total.add(0, x[i])
        i += tw.grid_shape()[0] * 32


def test_new_integers_and_grids_need_no_analysis_and_faults_still_raise_at_once(placers):
    output, put = placers
    kernel, x = tw.thread_kernel(total_from.__wrapped__, threads=32), put(np.ones(2000, np.int32))
    with counting_analyses() as analysis:
        for n in range(2, 40):
            total = output(np.zeros(1, np.int32))
            kernel.using(grid=n)(total, x, n, 1500 + n)
            assert total.tolist() == [1500]
    assert analysis.call_count <= 8
    for start, stop in ((-5, 1500), (1990, 2100)):
        with pytest.raises(tw.BoundsError):
            kernel.using(grid=7)(total, x, start, stop)
        assert total.tolist() == [1500]


@tw.kernel
def number_segments(y: tw.Out):
    y.store(y.segment)


def test_new_splits_need_no_analysis(placers):
    (output, put), kernel = placers, afresh(number_segments)
    for lengths in (range(40, 60), range(60, 80)):
        with counting_analyses() as analysis:
            for n in lengths:
                y = output(np.zeros(n, np.int32))
                kernel(tw.partition(y, 8, splits=put(np.array([0, 9, n - 3, n]))))
                assert y.tolist() == [0] * 9 + [1] * (n - 12) + [2] * 3
    assert analysis.call_count <= 2


def test_an_array_that_shrank_after_it_was_split_is_refused(real_device):
    torch = pytest.importorskip("torch")
    y = torch.zeros(40, dtype=torch.int32, device=real_device)
    pieces = tw.partition(y, 8, splits=torch.tensor([0, 40], device=real_device))
    y.resize_(8)
    with pytest.raises(ValueError, match="had 40 rows when it was split"):
        number_segments(pieces)


def test_a_tuned_kernel_needs_no_analysis_within_a_class_of_shapes(placers):
    (output, put), tuned = placers, tw.autotune(z=[64, 256])(afresh(kernels.add))
    for lengths in (range(770, 790), range(790, 810)):
        with counting_analyses() as analysis:
            for n in lengths:
                z, x = output(np.zeros(n, np.float32)), put(np.ones(n, np.float32))
                tuned(z, x, y=x, splits=None)
                assert z.tolist() == [2] * n
    assert analysis.call_count == 0


SCALE = 2


@tw.kernel
def scale(y: tw.Out, x: tw.In):
    y.store(x.load_like(y) * SCALE)


def test_a_rule_does_not_outlive_the_globals_that_its_kernel_read(placers, monkeypatch):
    output, put = placers
    for n in range(20, 32):
        monkeypatch.setitem(globals(), "SCALE", n // 4)
        scale(tw.partition(y := output(np.zeros(n, np.int32)), 8), put(np.ones(n, np.int32)))
        assert y.tolist() == [n // 4] * n


def test_a_freed_storage_is_refused_on_a_new_shape_too(real_device):
    torch = pytest.importorskip("torch")
    kernel, z, x = afresh(kernels.add), torch.zeros(900, device=real_device), torch.ones(900, device=real_device)
    for n in (400, 404, 408):
        kernel(tw.partition(z[:n], 256), x[:n], x[:n])
    view = x[:800]
    x.untyped_storage().resize_(4 * 799)
    with pytest.raises(ValueError, match="does not cover"):
        kernel(tw.partition(z[:800], 256), view, view)


def test_a_repeated_launch_notices_each_change(real_device, monkeypatch):
    torch = pytest.importorskip("torch")

    @tw.kernel
    def shifted(y: tw.Out, x: tw.In, at: int, PLUS: tw.Const):
        y.store(x.load_like(y) + x[at] + PLUS + y.index[0] + BIAS)

    base, out = torch.arange(200.0, device=real_device), torch.zeros(64, device=real_device)
    usual = {"x": base[:64], "at": 0, "plus": 1, "piece": 64}

    def launch(x, at, plus, piece):
        shifted(tw.partition(out, piece), x, at, plus)
        return torch.from_dlpack(x) + torch.from_dlpack(x)[at] + plus + base[:64] // piece + BIAS

    def after_repeats(**changed):
        for _ in range(12):
            launch(**usual)
        assert inspect.getclosurevars(shifted._entry).nonlocals["_tw_repeat"]
        return launch(**usual | changed)

    others = base[1:65], base[64:128], base[:128:2], base[:1], base[:64].half(), tw.ones(64)
    for changed in ({"plus": 2}, {"piece": 32}, {"at": 5}, *({"x": x} for x in others)):
        assert torch.equal(after_repeats(**changed), out), changed
    for changed, error in (
        ({"x": base[:64]._neg_view()}, ValueError),
        ({"x": out}, tw.OwnershipError),
        ({"at": 64}, tw.BoundsError),
    ):
        with pytest.raises(error):
            after_repeats(**changed)
    after_repeats()
    monkeypatch.setitem(globals(), "BIAS", 7)
    assert torch.equal(launch(**usual), out)


def test_host_memory_stays_flat_over_many_shapes(nvrtc):
    torch = pytest.importorskip("torch")
    kernel, z, x, levels = afresh(kernels.add), torch.zeros(10**6), torch.zeros(10**6), []
    with stand_in_gpu():
        for lengths in (range(1000, 20_000, 4), range(20_000, 420_000, 4)):
            for n in lengths:
                kernel(tw.partition(z[:n], 256), part := x[:n], part)
            gc.collect()
            levels.append(sys.getallocatedblocks())
    assert levels[1] - levels[0] < 10_000  # a tenth of an object for each shape

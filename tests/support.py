"""Helpers that many tests share."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright.compiler import cache
from tilewright.compiler.artifact import Artifact
from tilewright.launch import simulated
from tilewright.launch.dispatcher import Dispatcher
from tilewright.launch.runner import Passed
from tilewright.ops.memo import MEMOS
from tilewright.tensor_ops.products import contraction, matmul

ROOT = Path(__file__).parent.parent
HAS_NVRTC = sys.platform == "linux"


def compiling_what_is_emulated():
    """The lowered code that is simulated must also pass through NVRTC, with no complaint."""
    emulate = simulated.on_emulator

    def compile_and_emulate(variant, *rest):
        if HAS_NVRTC:
            log = variant.build().report.log
            assert "C75" not in log, f"ptxas serialised a wgmma or ignored setmaxnreg:\n{log}"
            assert "warning" not in log, log
        return emulate(variant, *rest)

    return mock.patch.object(simulated, "on_emulator", compile_and_emulate)


def building_every_artifact():
    """Keeps artifacts out of the disk cache, whose key cannot see a patched compiler. Each still passes through bytes.

    Cubins stay cached, since their key is the CUDA text itself.
    """

    def build_and_reload(inputs, build):
        artifact = build()
        reloaded = Artifact.from_bytes(artifact.to_bytes())
        assert reloaded == artifact
        return reloaded

    return mock.patch.object(cache, "fetch", build_and_reload)


def normal(*shape, dtype=tw.float32, seed=0):
    """A tensor of random numbers, and its values in float64."""
    tensor = tw.tensor(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)
    return tensor, tensor.numpy().astype(np.float64)


def integers(*shape, dtype=np.int32, low=-9, high=10, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def whole_numbers(*shape, seed=0):
    """Small whole numbers, so that every product is exact."""
    values = integers(*shape, low=-2, high=3, seed=seed, dtype=np.float16)
    return tw.tensor(values), values.astype(np.float64)


def assert_same(tensor, array):
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def result_of(kernel, *args):
    """The one number that a kernel stores."""
    out = tw.zeros(1)
    kernel(out.partition(1), *args)
    return out.item()


def launch_saying(kernel, *args, says=()):
    """Run a kernel, whose explanation for Hopper must hold all of `says`."""
    text = kernel.explain(*args, target="sm_90a")
    assert [words for words in says if words not in text] == [], text
    kernel(*args)


@tw.kernel
def _apply(out: tw.Out, a: tw.In, b: tw.In, c: tw.In, fn: tw.Const, shapes: tw.Const, DTYPE: tw.Const):
    result = fn(*[x.load((0,) * x.ndim, shape) for x, shape in zip((a, b, c), shapes, strict=False)])
    assert DTYPE is None or result.dtype == DTYPE, "the result has another type"
    out.store(result)


def on_tiles(fn, *arrays, like, warps=None, same_type=True):
    """`fn` of the arrays as tiles, in one block. The result has the shape and type of `like`."""
    like = np.asarray(like)
    out = tw.zeros(like.shape, like.dtype)
    tensors = [*map(tw.tensor, arrays), None, None, None][:3]
    shapes = tuple(map(np.shape, arrays))
    _apply.using(warps=warps)(out.partition(like.shape), *tensors, fn, shapes, out.dtype if same_type else None)
    return out.numpy()


def check_tiles(fn, *arrays, expected, rtol=0, **options):
    result, expected = on_tiles(fn, *arrays, like=expected, **options), np.asarray(expected)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
    else:
        np.testing.assert_allclose(result.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=rtol / 10)


def python(*args, stdin=None, **environment):
    """Run another Python process on this checkout."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("src", "examples"))
    command = [sys.executable, *(textwrap.dedent(str(arg)) for arg in args)]
    env = {**os.environ, "PYTHONPATH": paths, **environment}
    return subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, timeout=300)


def output_of(*args, **options):
    done = python(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


_SPIN = """
extern "C" __global__ void spin(long long cycles) { for (long long start = clock64(); clock64() - start < cycles;) {} }
"""
_spin = tw.unsafe.load_cuda(_SPIN, "spin").using(grid=1, threads=1)


def hold_back(milliseconds=300):
    """Delay the current stream of a GPU. A late device holds everything back by itself."""
    if os.environ["TILEWRIGHT_DEVICE"].startswith("cuda"):
        _spin(int(milliseconds * 1.7e6))


def twice(scenario):
    """Run a test twice. The first run loads its kernels, which may wait for the whole GPU; `warm` says which it is."""
    scenario(warm=False)
    tw.synchronize()
    scenario(warm=True)


@tw.thread_kernel(threads=1)
def _each_thread(out: tw.Out, a: tw.In, fn: tw.Const):
    t = tw.this_block().rank
    out[t] = fn(t) if a is None else fn(t, a)


def on_threads(fn, threads, array=None, dtype=tw.int64):
    """What `fn(rank)`, or `fn(rank, tensor)`, gives in each thread of one block."""
    out = tw.zeros(threads, dtype)
    _each_thread.using(threads=threads)(out.partition(threads), None if array is None else tw.tensor(array), fn)
    return out.numpy()


@contextlib.contextmanager
def foreign_graph():
    """Records as `torch.cuda.graph` does, on a GPU or on a late device. It gives the function that replays."""
    device = tw.zeros(0)._geometry.device
    if device.name.startswith("late"):
        with device.foreign_graph() as replay:
            yield replay
        return
    import torch

    gc.disable()  # PyTorch spoils a capture if it destroys an older graph of its own meanwhile
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph.replay
    finally:
        gc.enable()


@tw.kernel
def lookup(out: tw.Out, table: tw.In, index: tw.In):
    """A fault that only the device can find."""
    out.store(table.gather(index.load_like(out)))


def interrupted_at_each_line(action, files):
    """Run `action` again and again, with a KeyboardInterrupt at each line of these files in turn. Yields after each."""
    for stop in itertools.count():
        lines = itertools.count()

        def trace(frame, event, arg, stop=stop, lines=lines):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(files) else None

        sys.settrace(trace)
        try:
            action()
            return
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        yield stop


def forget_choices():
    """Tests put other devices and targets behind one name, which the library and PyTorch's tensors know them by."""
    for memo in MEMOS:
        memo.clear()
    contraction._plan.cache_clear(), matmul._cached_plan.cache_clear()
    while _DISPATCHERS_OF_PYTORCH:
        dispatcher = _DISPATCHERS_OF_PYTORCH.pop()
        dispatcher._plans.clear(), dispatcher._families.clear()


_DISPATCHERS_OF_PYTORCH, _passing = set(), Dispatcher._passing


def noting_pytorch(dispatcher, values):
    if Passed.PYTORCHS in (passing := _passing(dispatcher, values)):
        _DISPATCHERS_OF_PYTORCH.add(dispatcher)
    return passing


def peek(tensor):
    """An alias that can be read even after a fault has damaged the tensor."""
    import pytest  # only here, so that the campaigns run without it

    return np.from_dlpack(tensor) if tensor.device == "cpu" else pytest.importorskip("torch").from_dlpack(tensor)


@contextlib.contextmanager
def raising_at_the_end(error, words):
    """Runs launches as a graph, so that one's fault is not raised in place of the next."""
    import pytest

    with tw.capture() as graph:
        yield
    with pytest.raises(error, match=words):
        graph.replay()
        tw.synchronize()

"""First calls, how compile time grows with a kernel's length, and how soon an endless one is refused.

Run alone, it prints only the first calls with a warm cache. That needs nothing but the public API, so
`PYTHONPATH=OTHER_CHECKOUT/src python benchmarks/compile_time.py` measures another version.
"""

import contextlib
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from harness import Figure

import tilewright as tw

_Call = tuple[str, str]  # a library and its kernel, as first_call.py names them
_USUAL = 20  # repeats of a step; attention has fewer lines
_WARM_RUNS = 3
_TILES = "@tw.kernel\ndef kernel(y: tw.Out, x: tw.In, n: int):\n    a = x.load_like(y)\n{}    y.store(a)\n"
_THREADS = (
    "@tw.thread_kernel(threads=32)\ndef kernel(y: tw.Out, x: tw.In, n: int):\n"
    "    b, s, a = tw.this_block(), tw.shared(32), x[0, 0]\n{}    y[0, b.rank] = a\n"
)
_STEPS = {
    "arithmetic": (_TILES, "a = tw.exp(a * {i}.5 - 1)"),
    "loads": (_TILES, "a = tw.maximum(a, x.load(({i}, n), a.shape))"),
    "branches": (_TILES, "if x[n, {i}] > 0:\n        a = a * 2 + {i}"),
    "loops": (_TILES, "for j in range(n):\n        a += x[j, {i}]"),
    "reductions": (_TILES, "a -= a.max(axis={i} % 2, keepdims=True)"),
    "barriers": (_THREADS, "s[b.rank] = a\n    b.sync()\n    a += s[b.rank ^ {i} % 32]\n    b.sync()"),
}


def _seconds(source: str, *, refused: bool = False) -> float:
    """From Python to a cubin, or to the error, with an empty cache."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TILEWRIGHT_CACHE=folder):
        (path := Path(folder, "long.py")).write_text("import tilewright as tw\n" + source)
        kernel, y, x = runpy.run_path(str(path))["kernel"], *(tw.zeros((256, 256), device="cpu") for _ in range(2))
        start, error = time.perf_counter(), None
        try:
            kernel.compile(y.partition((32, 32)), x, 1)
        except tw.CompileError as refusal:
            error = refusal
        if refused != (error is not None):
            raise SystemExit(str(error or "an endless kernel was compiled"))
        return time.perf_counter() - start


def _start(library: str, name: str, cache: Path) -> subprocess.Popen[bytes]:
    cache.mkdir(exist_ok=True)
    caches = dict.fromkeys(("TILEWRIGHT_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), str(cache))
    environment = {**os.environ, **caches, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, str(Path(__file__).with_name("first_call.py")), library, name]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def _in_new_processes(calls: list[_Call], repeats: int) -> dict[_Call, list[tuple[float, float]]]:
    """The seconds that each library takes to open the GPU, and then to call its kernel.

    The repeats of a call share a cache, which starts empty. The processes import side by side, which is not timed, and
    then run one at a time.
    """

    def finish(process: subprocess.Popen[bytes]) -> tuple[float, float]:
        output, _ = process.communicate(b"\n")
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        opening, call = output.split()
        return float(opening), float(call)

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        processes = {
            call: [stack.enter_context(_start(*call, Path(folder, "-".join(call)))) for _ in range(repeats)]
            for call in calls
        }
        for process in itertools.chain(*processes.values()):
            process.stdout.readline()
        return {call: [finish(process) for process in processes[call]] for call in calls}


def _has_gpu() -> bool:
    return tw.zeros(0).device != "cpu"


def first_call() -> Iterator[Figure]:
    if not _has_gpu():
        return
    names = ("add", "matmul")
    times = _in_new_processes([(library, name) for name in names for library in ("tilewright", "triton")], 1)
    for name in names:
        ours, peer = (sum(times[library, name][0]) for library in ("tilewright", "triton"))
        yield Figure(f"first call of {name}", "s", ours, "Triton", peer, 1.0)


def warm_first_call() -> Iterator[Figure]:
    """The first call in a new process, once an earlier process has filled the disk cache."""

    def warm(library: str, name: str) -> tuple[float, float]:
        """The median milliseconds of the call alone, and with the opening of the GPU."""
        runs = times[library, name][1:]
        return 1e3 * statistics.median(call for _, call in runs), 1e3 * statistics.median(map(sum, runs))

    if not _has_gpu():
        return
    names = ("attention", "ops.attention")
    times = _in_new_processes([("triton", "attention"), *(("tilewright", name) for name in names)], 1 + _WARM_RUNS)
    peer, peer_with_opening = warm("triton", "attention")
    for name in names:
        ours, with_opening = warm("tilewright", name)
        yield Figure(f"first call of {name}, cache warm", "ms", ours, "Triton", peer, 1.0)
        yield Figure(f"{name}, with opening the GPU", "ms", with_opening, "Triton", peer_with_opening, None)


def compile_time() -> Iterator[Figure]:
    _seconds(_TILES.format(""))  # loads NVRTC
    for name, (outline, step) in _STEPS.items():
        usual, long = (
            _seconds(outline.format("".join(f"    {step.format(i=i)}\n" for i in range(count))))
            for count in (_USUAL, 10 * _USUAL)
        )
        yield Figure(f"{name}, {10 * _USUAL} times", "s", long, f"10 x {_USUAL}", 10 * usual, 0.5)
    endless = "    for i in range(999):\n        for j in range(999):\n            a += (1, 2)[(i + j) % 2]\n"
    yield Figure(
        "refusing a million unrolled trips", "s", _seconds(_TILES.format(endless), refused=True), "the limit", 10, 1
    )


BENCHMARKS = [first_call, warm_first_call, compile_time]

if __name__ == "__main__":
    sys.path.insert(1, str(Path(__file__).parent.parent / "examples"))
    print(Path(tw.__file__).parent)
    for figure in warm_first_call():
        print(f"{figure.name:45}{figure.ours:8.1f} {figure.unit}{figure.peer:8.1f} {figure.peer_name}", flush=True)

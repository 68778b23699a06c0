"""First calls, how compile time grows with a kernel's length, and how soon an endless one is refused."""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from harness import Figure

import tilewright as tw

_USUAL = 20  # repeats of a step; attention has fewer lines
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


def first_call() -> Iterator[Figure]:
    def once(library: str, name: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("TILEWRIGHT_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
            environment = {**os.environ, **caches, "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, str(Path(__file__).with_name("first_call.py")), library, name]
            return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

    for name in ("add", "matmul") if tw.zeros(0).device != "cpu" else ():
        ours, peer = once("tilewright", name), once("triton", name)
        yield Figure(f"first call of {name}", "s", ours, "Triton", peer, 1.0)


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


BENCHMARKS = [first_call, compile_time]

"""The simulator beside NumPy, and the time that a proof takes."""

import functools
import time
import tracemalloc
from collections.abc import Iterator

import kernels
import numpy as np
from harness import Figure, host_seconds, require_close
from threads import bitonic

import tilewright as tw

_MEMORY_LIMIT_MB = 512


def simulator() -> Iterator[Figure]:
    for name, kernel, peer, shape, piece in (
        ("add, 2^24 float32", kernels.add, np.add, (1 << 24,), 256),
        ("matmul, 1024^3 float32", kernels.matmul, np.matmul, (1024, 1024), (128, 256)),
    ):
        out, x, y = (np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in range(3))
        ours = functools.partial(kernel, tw.partition(out, piece), x, y)
        tracemalloc.start()
        ours()
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        require_close(name, out, peer(x.astype(np.float64), y), 1e-6)
        seconds = host_seconds([ours, functools.partial(peer, x, y, out=out)], rounds=5, calls=2)
        yield Figure(f"simulator: {name}", "ms", seconds[0] * 1e3, "NumPy", seconds[1] * 1e3, 0.1)
        yield Figure(f"simulator: {name}, extra memory", "MB", peak, "the limit", _MEMORY_LIMIT_MB, 1.0)


def proof() -> Iterator[Figure]:
    """A whole first call on the simulator, of which the proof is a part."""
    rows, start = np.random.default_rng(0).standard_normal((1, 1024), np.float32), time.perf_counter()
    expected = np.sort(rows)
    bitonic.bitonic_sort(tw.partition(rows, (1, 1024)))
    seconds = time.perf_counter() - start
    require_close("bitonic sort", rows, expected, 0)
    yield Figure("proving and running a 1024-thread bitonic sort", "s", seconds, "the limit", 2, 1.0)


BENCHMARKS = [simulator, proof]

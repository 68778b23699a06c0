"""Times one kernel's first call, in this fresh process: first_call.py LIBRARY KERNEL.

It prints a line when its imports are done, and waits for one. Then it prints the seconds that the library takes to open
the GPU, and those of the call.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from harness import require_close

_ATTENTION_SHAPE = (2, 2, 1024, 128)
_SCALE = 128**-0.5
Steps = tuple[Callable[[], Any], Callable[[], Any]]  # to open the GPU, and to call; the call may give the result


def _tilewright(name: str, out: Any, *inputs: Any) -> Steps:
    import kernels

    import tilewright as tw
    from tilewright import ops

    calls = {
        "add": lambda: kernels.add(tw.partition(out, 256), *inputs),
        "matmul": lambda: kernels.matmul(tw.partition(out, (128, 256)), *inputs),
        "attention": lambda: kernels.attention(tw.partition(out, (1, 1, 128, 128)), *inputs, _SCALE),
        "ops.attention": lambda: ops.attention(*inputs),
    }
    return functools.partial(tw.zeros, 0), calls[name]


def _triton(name: str, out: Any, *inputs: Any) -> Steps:
    import triton
    import triton_peers

    calls = {
        "add": lambda: triton_peers.add[(len(out) // 256,)](out, *inputs, len(out), 256),
        "matmul": lambda: triton_peers.matmul[(8, 4)](out, *inputs, 1024, 128, 256, 64, num_warps=8),
        "attention": lambda: triton_peers.attention[(8, 4)](out, *inputs, _SCALE, 1024, 128, 64, 128, num_warps=8),
    }
    return lambda: triton.runtime.driver.active.get_current_device(), calls[name]


def main(library: str, name: str) -> None:
    if name == "add":
        shape, dtype, count, reference = (1 << 20,), torch.float32, 2, torch.add
    elif name == "matmul":
        shape, dtype, count, reference = (1024, 1024), torch.bfloat16, 2, torch.matmul
    else:
        shape, dtype, count = _ATTENTION_SHAPE, torch.bfloat16, 3
        reference = torch.nn.functional.scaled_dot_product_attention
    out, *inputs = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(1 + count))
    steps = {"tilewright": _tilewright, "triton": _triton}[library](name, out, *inputs)
    print("ready", flush=True)
    input()
    for step in steps:
        torch.cuda.synchronize()
        start = time.perf_counter()
        returned = step()
        torch.cuda.synchronize()
        print(time.perf_counter() - start)
    result = returned if isinstance(returned, torch.Tensor) else out
    require_close(name, result.float(), reference(*(x.float() for x in inputs)), 1e-2 if count == 3 else 4e-3)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Prints the seconds that one kernel's first call takes, in this fresh process: first_call.py LIBRARY KERNEL."""

import sys
import time

import torch
from harness import require_close


def main(library: str, name: str) -> None:
    shape, dtype = ((1 << 20,), torch.float32) if name == "add" else ((1024, 1024), torch.bfloat16)
    out, x, y = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(3))
    if library == "triton":
        import triton_peers
    else:
        import kernels

        import tilewright as tw

    torch.cuda.synchronize()
    start = time.perf_counter()
    if library == "tilewright":
        getattr(kernels, name)(tw.partition(out, 256 if name == "add" else (128, 256)), x, y)
    elif name == "add":
        triton_peers.add[(len(x) // 256,)](out, x, y, len(x), 256)
    else:
        triton_peers.matmul[(8, 4)](out, x, y, 1024, 128, 256, 64, num_warps=8)
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
    require_close(name, out.float(), x + y if name == "add" else x.float() @ y.float(), 4e-3)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A matrix product whose inner axis is sharded over processes: `torchrun --nproc-per-node=2 sharded_matmul.py`.

Each rank multiplies its shard with our kernel, and `torch.distributed` adds the parts: NCCL on GPUs, gloo without.
"""

import os
import sys

import torch
import torch.distributed as dist
from kernels import matmul

import tilewright as tw


def main() -> bool:
    on_gpu = tw.zeros(0).device != "cpu"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every rank makes the same matrices, and keeps its own shard of them
    a, b = (torch.randn(shape).to(device, torch.bfloat16) for shape in ((512, 256 * ranks), (256 * ranks, 384)))
    c = torch.empty(512, 384, device=device)
    matmul(tw.partition(c, (128, 128)), a.chunk(ranks, dim=1)[rank], b.chunk(ranks, dim=0)[rank])
    dist.all_reduce(c)  # the kernel ran on PyTorch's stream, so nothing needs synchronising

    right = torch.allclose(c.double(), a.double() @ b.double(), atol=1e-3)
    if rank == 0:
        print(f"the product over {ranks} rank(s) on {device.type}", "matches PyTorch" if right else "IS WRONG")
    dist.destroy_process_group()
    return right


if __name__ == "__main__":
    sys.exit(0 if main() else 1)

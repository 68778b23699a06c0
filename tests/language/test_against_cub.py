"""tw.coop's loads and stores beside CUB's own, on the GPU."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

import tilewright as tw

THREADS, COUNTS = 64, (1, 3, 4, 16)
KERNEL = """
extern "C" __global__ void {name}(int* seen, int* left, int* y, int* x, int* plan) {{
  using Load = cub::{kind}Load<int, {load}>;
  using Store = cub::{kind}Store<int, {store}>;
  __shared__ Load::TempStorage loading[{threads} / {size}];
  __shared__ Store::TempStorage storing[{threads} / {size}];
  int group = threadIdx.x / {size}, start = group * {size} * {count}, valid = plan[2 * group], items[{count}];
  if (valid == {size} * {count}) Load(loading[group]).Load(x + start, items);
  else Load(loading[group]).Load(x + start, items, valid, plan[2 * group + 1]);
  for (int i = 0; i < {count}; ++i) seen[threadIdx.x * {count} + i] = items[i];
  if (valid == {size} * {count}) Store(storing[group]).Store(y + start, items);
  else Store(storing[group]).Store(y + start, items, valid);
  for (int i = 0; i < {count}; ++i) left[threadIdx.x * {count} + i] = items[i];
}}
"""


def cub_kernel(algorithm, width, count):
    kind = "Warp" if width else "Block"
    names = (f"cub::{kind}_{verb}_{algorithm}".upper().replace("CUB", "cub") for verb in ("load", "store"))
    load, store = (f"{count}, {name}, {width}" if width else f"{THREADS}, {count}, {name}" for name in names)
    size = width or THREADS
    return KERNEL.format(
        name=f"k{width}_{count}", kind=kind, load=load, store=store, threads=THREADS, size=size, count=count
    )


@tw.thread_kernel(threads=THREADS)
def ours(seen: tw.Out, left: tw.Out, y: tw.Out, x: tw.In, plan: tw.In, width: tw.Const, algorithm: tw.Const):
    group, count, t = tw.this_warp().group_by(width) if width else tw.this_block(), seen.shape[1], tw.this_block().rank
    options = {"offset": group.index * group.size * count, "valid": plan[group.index, 0], "algorithm": algorithm}
    items = tw.coop.load(group, x, count, default=plan[group.index, 1], **options)
    for i in range(count):
        seen[t, i] = items[i]
    tw.coop.store(group, y, items, **options)
    for i in range(count):
        left[t, i] = items[i]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    "algorithm", ["direct", "striped", "vectorize", "transpose", "warp_transpose", "warp_transpose_timesliced"]
)
def test_every_width_moves_what_cub_moves(gpu, tmp_path, algorithm):
    cases = list(itertools.product([0] if "warp" in algorithm else [0, 1, 2, 4, 8, 16, 32], COUNTS))
    source = tmp_path / "cub.cu"
    headers = [f"#include <cub/{kind}/{kind}_{verb}.cuh>\n" for kind in ("warp", "block") for verb in ("load", "store")]
    source.write_text("".join([*headers, *(cub_kernel(algorithm, *case) for case in cases)]))
    subprocess.run(["nvcc", "-cubin", "-arch=native", source], cwd=tmp_path, check=True)
    cubin, random = (tmp_path / "cub.cubin").read_bytes(), np.random.default_rng(0)
    for (width, count), full in itertools.product(cases, (False, True)):
        size, x = width or THREADS, tw.tensor(random.integers(1, 999, THREADS * count), tw.int32)
        valid = random.integers(size * count * full, size * count + 1, THREADS // size)
        plan = tw.tensor(np.stack([valid, -np.arange(len(valid)) - 1], 1), tw.int32)
        mine, theirs = (
            [tw.zeros(s, tw.int32) for s in ((THREADS, count), (THREADS, count), x.shape)] for _ in range(2)
        )
        ours(*(t.partition(t.shape) for t in mine), x, plan, width, algorithm)
        tw.unsafe.load_cuda(cubin, f"k{width}_{count}").using(grid=1, threads=THREADS)(*theirs, x, plan)
        assert [t.tolist() for t in mine] == [t.tolist() for t in theirs], (width, count, full)

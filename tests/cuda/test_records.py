"""The generated source and ptxas's figures for the benchmark kernels, kept in tests/cuda/records.

A change to the compiler shows there as a diff. To accept one, run this file with --update-records.
"""

import re
from pathlib import Path

import fused
import kernels
import pytest

import tilewright as tw

RECORDS = Path(__file__).with_name("records")
N = 1024


def zeros(*shape, dtype=tw.bfloat16):
    return tw.zeros(shape or (N, N), dtype)


def attention_of(kernel, size, *extra):
    o, q, k, v = (zeros(2, 2, N, size) for _ in range(4))
    return kernel.compile(o.partition((1, 1, 128, size)), q, k, v, 0.1, *extra)


KERNELS = {
    "matmul": lambda: kernels.matmul.compile(zeros().partition((128, 256)), zeros(), zeros()),
    "matmul_float8": lambda: kernels.matmul.compile(
        zeros().partition((128, 256)), zeros(dtype=tw.float8_e4m3fn), zeros(dtype=tw.float8_e4m3fn).T, 128
    ),
    "linear_gelu": lambda: fused.linear_gelu.compile(zeros().partition((128, 256)), zeros(), zeros(), zeros(N)),
    "swiglu": lambda: fused.swiglu.compile(zeros().partition((128, 128)), zeros(), zeros(), zeros()),
    "dequantised_matmul": lambda: fused.dequantised_matmul.compile(
        zeros().partition((256, 128)), zeros(), zeros(dtype=tw.int8).T, zeros(N)
    ),
    "attention": lambda: attention_of(kernels.attention, 128),
    "attention_causal": lambda: attention_of(kernels.attention, 128, True),
    "attention_64": lambda: attention_of(kernels.attention, 64),
    "window_attention": lambda: attention_of(fused.window_attention, 128, 256),
    "biased_attention": lambda: attention_of(fused.biased_attention, 128, zeros(2, dtype=tw.float32)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_benchmark_kernel_matches_its_record(nvrtc, request, name):
    compiled, path = KERNELS[name](), RECORDS / f"{name}.cu"
    assert compiled.spills == 0 and " 0 bytes stack frame" in compiled.log, compiled.log
    assert not re.search(r"C75\d\d", compiled.log), "ptxas serialised a wgmma or ignored setmaxnreg"
    figures = "; ".join(re.findall(r"\d+ bytes stack frame.*|Used \d+ registers", compiled.log))
    code = re.sub(r"#line .*\n", "", compiled.cuda[compiled.cuda.index("DEVICE void wgmma") :])
    record = f"// {figures}\n{code}"
    if request.config.getoption("--update-records"):
        path.write_text(record)
    matches = path.read_text() == record  # pytest takes minutes to explain a difference this long
    assert matches, f"run with --update-records, and read the diff of {path.name}"

"""A short record of each benchmark kernel: its schedule, its resources, and counts of its main instructions.

A change to the compiler shows in tests/cuda/records as a diff. To accept one, run this file with --update-records.
A spill or a serialised wgmma fails whatever the record says.
"""

import itertools
import re
from pathlib import Path

import fused
import kernels
import pytest

import tilewright as tw
from tilewright.backends.cuda.codegen.nvrtc import compile_source

RECORDS = Path(__file__).with_name("records")
N = 1024


def zeros(*shape, dtype=tw.bfloat16):
    return tw.zeros(shape or (N, N), dtype)


def attention_of(kernel, size, *extra):
    o, q, k, v = (zeros(2, 2, N, size) for _ in range(4))
    return kernel, o.partition((1, 1, 128, size)), q, k, v, 0.1, *extra


def float8():
    return zeros(dtype=tw.float8_e4m3fn)


# Each function returns a kernel, followed by its arguments.
KERNELS = {
    "matmul": lambda: (kernels.matmul, zeros().partition((128, 256)), zeros(), zeros()),
    "matmul_float8": lambda: (kernels.matmul, zeros().partition((128, 256)), float8(), float8().T, 128),
    "linear_gelu": lambda: (fused.linear_gelu, zeros().partition((128, 256)), zeros(), zeros(), zeros(N)),
    "swiglu": lambda: (fused.swiglu, zeros().partition((128, 128)), zeros(), zeros(), zeros()),
    "dequantised_matmul": lambda: (
        fused.dequantised_matmul, zeros().partition((256, 128)), zeros(), zeros(dtype=tw.int8).T, zeros(N)
    ),
    "attention": lambda: attention_of(kernels.attention, 128),
    "attention_causal": lambda: attention_of(kernels.attention, 128, True),
    "attention_64": lambda: attention_of(kernels.attention, 64),
    "window_attention": lambda: attention_of(fused.window_attention, 128, 256),
    "biased_attention": lambda: attention_of(fused.biased_attention, 128, zeros(2, dtype=tw.float32)),
}  # fmt: skip

# How each counted instruction appears in the printed CUDA.
INSTRUCTIONS = {
    "wgmma": r"\bwgmma\d+\(",
    "wgmma commit": r"wgmma\.commit_group",
    "wgmma wait, 0 pending": r"wgmma\.wait_group\S* 0;",
    "wgmma wait, some pending": r"wgmma\.wait_group\S* [1-9]",
    "mma.sync": r"\bmma\.sync",
    "mbarrier wait": r"mbarrier\.try_wait",
    "mbarrier expect": r"mbarrier\.arrive\.expect_tx",
    "mbarrier arrive": r"mbarrier\.arrive\.shared",
    "TMA load": r"cp\.async\.bulk\.tensor\.\dd\.shared",
    "TMA store": r"cp\.async\.bulk\.tensor\.\dd\.global",
    "TMA store wait": r"cp\.async\.bulk\.wait_group",
    "barrier": r"\bbar\.(sync|arrive|red)|__syncthreads|barrier\.cluster\.wait",
    "warp barrier": r"__syncwarp",
    "proxy fence": r"fence\.proxy",
    "shared load": r"\bld\.shared|\bldmatrix",
    "shared store": r"\bst\.shared|\bstmatrix",
    "global load": r"\bld\.\S*global",
    "global store": r"\b(st|red)\.\S*global",
    "shuffle": r"__shfl_",
}


def require_no_spill_or_serialisation(log):
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, f"it spills or has a stack:\n{log}"
    assert not re.search(r"C75\d\d", log), f"ptxas serialised a wgmma or ignored setmaxnreg:\n{log}"


def schedule(explanation):
    """The lines of the section on layouts and the pipeline, without their places in the source."""
    following = explanation.partition("\nlayouts and pipeline\n")[2].splitlines()
    lines = list(itertools.takewhile(lambda line: line.startswith(" "), following))
    assert lines, explanation
    return [re.sub(r"\bline \d+: ", "", line) for line in lines]


def resources(explanation):
    threads = re.search(r"(\d+) threads", explanation[explanation.index("a block has") :])[1]
    figures = re.search(r"(\d+) registers, (\d+) bytes spilled, (\d+) bytes of shared memory", explanation).groups()
    return "{} threads, {} registers, {} bytes spilled, {} bytes of shared memory".format(threads, *figures)


def innermost_loops(code):
    """The text of each loop that holds no other, in order. A loop ends at the brace that is indented as it is."""
    loops = re.findall(r"^(?=( +)for \(.*\n((?:.*\n)*?)\1\}$)", code, re.MULTILINE)
    return [body for _, body in loops if "for (" not in body]


def instruction_table(cuda):
    code = cuda[cuda.index("__global__") :]
    columns = {"kernel": code} | {f"loop {i}": loop for i, loop in enumerate(innermost_loops(code), 1)}
    rows = [("instructions", list(columns))]
    for name, pattern in INSTRUCTIONS.items():
        counts = [len(re.findall(pattern, text)) for text in columns.values()]
        if any(counts):
            rows.append((f"  {name}", [count or "." for count in counts]))
    return [f"{name:26}" + "".join(f"{cell:>8}" for cell in cells) for name, cells in rows]


@pytest.mark.parametrize("name", KERNELS)
def test_a_benchmark_kernel_matches_its_record(nvrtc, request, name):
    kernel, *arguments = KERNELS[name]()
    compiled, explanation = kernel.compile(*arguments), kernel.explain(*arguments)
    require_no_spill_or_serialisation(compiled.log)
    lines = [resources(explanation), "", "schedule", *schedule(explanation), "", *instruction_table(compiled.cuda)]
    record, path = "\n".join(lines) + "\n", RECORDS / f"{name}.txt"
    if request.config.getoption("--update-records"):
        path.write_text(record)
    assert record == path.read_text(), "if the change is wanted, run with --update-records"


# Two blocks of 1,024 threads leave each thread 32 registers.
HOLDS_VALUES = """
extern "C" __global__ void __launch_bounds__(1024, 2) probe(volatile float* x) {
  float held[COUNT];
  for (int i = 0; i < COUNT; ++i) held[i] = x[i + threadIdx.x];
  for (int i = 0; i < COUNT; ++i) x[i + threadIdx.x] = held[COUNT - 1 - i];
}
""".replace("  for", '  _Pragma("unroll") for')

MULTIPLIES_TWICE = """
#define WGMMA asm volatile( \\
  "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;" \\
  : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "l"(descriptor) : "memory")
extern "C" __global__ void probe(float4* out, unsigned long long descriptor) {
  float4 d = out[threadIdx.x];
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  WGMMA;
  if (TOUCHES) out[0].x = d.x;  // reads the accumulator while it is in flight
  WGMMA;
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  out[threadIdx.x] = d;
}
"""


@pytest.mark.parametrize(
    ("source", "healthy", "faulty", "words"),
    [
        pytest.param(HOLDS_VALUES, "-DCOUNT=8", "-DCOUNT=64", "it spills", id="spill"),
        pytest.param(MULTIPLIES_TWICE, "-DTOUCHES=0", "-DTOUCHES=1", "serialised a wgmma", id="serialised"),
    ],
)
def test_a_spill_and_a_serialised_wgmma_are_caught(nvrtc, source, healthy, faulty, words):
    require_no_spill_or_serialisation(compile_source(source, "probe", "sm_90a", healthy).log)
    with pytest.raises(AssertionError, match=words):
        require_no_spill_or_serialisation(compile_source(source, "probe", "sm_90a", faulty).log)

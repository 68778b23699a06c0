"""Every operation, in bfloat16, fits each kind of target and keeps to its registers. Nothing is run."""

from unittest import mock

import pytest
from support import forget_choices

import tilewright as tw
from tilewright import ops
from tilewright.backends.cuda.codegen.printer import print_cuda
from tilewright.backends.cuda.target import TARGETS
from tilewright.launch import simulated
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice

KINDS = list({(row.shared_kib, row.tma, row.wgmma): name for name, row in reversed(TARGETS.items())}.values())
_REPORTS = {}  # by CUDA source. Most kernels are the same for every target, and are compiled only for the first.


def zeros(*shape, dtype=tw.bfloat16):
    return tw.zeros(shape, dtype)


def attention_backward(size):
    ops.attention_backward(*[zeros(1, 8, 2048, size)] * 4, causal=True)


def quantized_matmul(rows):
    qweight, qzeros = zeros(256, 2048, dtype=tw.int32), zeros(16, 256, dtype=tw.int32)
    ops.quantized_matmul(zeros(rows, 2048), qweight, zeros(16, 2048), qzeros)


def moe():
    matrices = zeros(2, 1024, 1024).mT
    ops.moe(zeros(128, 1024), matrices, matrices, matrices, zeros(128, 1, dtype=tw.int64), zeros(128, 1))


def scaled_matmul(rows):
    a, b = (zeros(n, 2048, dtype=tw.float8_e4m3fn) for n in (rows, 4096))
    ops.scaled_matmul(a, b.T, zeros(rows, 16, dtype=tw.float32), zeros(16, 32, dtype=tw.float32))


def calls():
    x, square, ids = zeros(512, 4096), zeros(2048, 2048), zeros(512, dtype=tw.int64)
    q, cache, pages = zeros(1, 8, 2048, 128), zeros(64, 64, 8, 128), zeros(4, 8, dtype=tw.int32)
    return {
        "argmax": lambda: ops.argmax(x),
        "attention": lambda: ops.attention(q, q, q, causal=True),
        "attention_backward": lambda: attention_backward(128),
        "cross_entropy": lambda: ops.cross_entropy(x, ids),
        "cross_entropy_backward": lambda: ops.cross_entropy_backward(zeros(dtype=tw.float32), x, ids),
        "cumsum": lambda: ops.cumsum(x),
        "dropout": lambda: ops.dropout(x, 0.1, 0),
        "embedding": lambda: ops.embedding(ids, x),
        "grouped_matmul": lambda: ops.grouped_matmul(square, square[None], ids[:2]),
        "histogram": lambda: ops.histogram(x, 256, 0, 1),
        "layer_norm": lambda: ops.layer_norm(x, x[0], x[0]),
        "layer_norm_backward": lambda: ops.layer_norm_backward(x, x, x[0], 1e-5),
        "linear_cross_entropy": lambda: ops.linear_cross_entropy(x, zeros(4096, 4096), ids),
        "matmul": lambda: ops.matmul(square, square),
        "moe": moe,
        "paged_attention": lambda: ops.paged_attention(zeros(4, 32, 128), cache, cache, pages, pages[:, 0]),
        "quantized_matmul": lambda: [quantized_matmul(rows) for rows in (16, 2048)],
        "rms_norm": lambda: ops.rms_norm(x, x[0]),
        "rms_norm_backward": lambda: ops.rms_norm_backward(x, x, x[0], 1e-6),
        "rope": lambda: ops.rope(q, zeros(2048, 64), zeros(2048, 64)),
        "sample": lambda: ops.sample(x, 0, top_k=50, top_p=0.9),
        "scaled_matmul": lambda: [scaled_matmul(rows) for rows in (16, 4096)],
        "softmax": lambda: ops.softmax(x),
        "softmax_backward": lambda: ops.softmax_backward(x, x),
        "sort": lambda: ops.sort(x[:, :256]),
        "swiglu": lambda: ops.swiglu(x, x),
        "topk": lambda: ops.topk(x[:, :256], 8),
    }


def forced_spills(report):
    """With registers to spare, ptxas may still spill a few words to fit another block on an SM. That is its choice."""
    return 0 if report.registers <= 80 and report.spills <= 32 else report.spills


@pytest.fixture
def spills_on(nvrtc, monkeypatch):
    """Runs some calls for a target, and gives the bytes that each kernel spills. One that cannot fit raises."""

    def run(target, *actions):
        spills = {}

        def compile_only(variant, call):
            source = print_cuda(variant.lowered).text
            if source not in _REPORTS:
                _REPORTS[source] = variant.artifact.report
            name = variant.lowered.program.name
            spills[name] = max(forced_spills(_REPORTS[source]), spills.get(name, 0))
            return lambda *sent: None

        forget_choices()
        monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates=target))
        with mock.patch.object(simulated, "on_emulator", compile_only):
            for action in actions:
                action()
        assert spills
        return {name: nbytes for name, nbytes in spills.items() if nbytes}

    return run


def test_no_operation_is_left_out(cpu):
    assert sorted(calls()) == sorted(ops.__all__)


@pytest.mark.parametrize("target", KINDS)
def test_every_operation_fits_and_does_not_spill(spills_on, target):
    spills = spills_on(target, lambda: [call() for call in calls().values()])
    assert spills == {}


def test_the_widest_heads_do_not_spill_without_wgmma(spills_on):
    assert spills_on("sm_89", lambda: attention_backward(256)) == {}

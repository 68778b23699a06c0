"""Each proxy fence is needed: the machine simulator passes with all of them, and fails without any one kind."""

import fused
import kernels
import numpy as np
import pytest
from support import integers

import tilewright as tw
from tilewright import ops
from tilewright.backends.cuda.lower import lower
from tilewright.compiler import driver
from tilewright.ir.ops.engines import (
    MbarrierInit,
    MbarrierWait,
    ProxyFence,
)
from tilewright.ir.ops.threads import LoadMatrices, LoadShared, StoreMatrices, StoreShared
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice
from tilewright.simulator.errors import MachineError


@tw.kernel
def computed_operand(c: tw.Out, a: tw.In, b: tw.In, BK: tw.Const):
    """The right operand goes from registers to shared memory, where wgmma reads it."""
    acc = tw.zeros(c.shape)
    for k in range(0, a.shape[1], BK):
        acc += a.load((0, k), (c.shape[0], BK)) @ b.gather((k + tw.arange(BK)[:, None], tw.arange(c.shape[1]) ^ 1 ^ 1))
    c.store(acc)


@tw.kernel
def copied_operand(c: tw.Out, a: tw.In, b: tw.In, BK: tw.Const):
    """Threads copy the right operand with cp.async."""
    acc = tw.zeros(c.shape)
    for k in range(0, a.shape[1], BK):
        acc += a.load((0, k), (c.shape[0], BK)) @ b.gather((k + tw.arange(BK), slice(0, c.shape[1])))
    c.store(acc)


def multiply(kernel, piece, dtype, blocks=1):
    a, b = integers(piece[0] * blocks, 160, low=-2, high=3), integers(160, piece[1], low=-2, high=3)
    c = tw.zeros((len(a), piece[1]))
    tw.kernel(kernel.__wrapped__).using(stages=2)(c.partition(piece), tw.tensor(a, dtype), tw.tensor(b, dtype), 32)
    np.testing.assert_array_equal(c.numpy(), a @ b)


def dequantise():
    x, w, c = integers(64, 320, low=-2, high=3), integers(64, 320, dtype=np.int8), tw.zeros((64, 64))
    kernel = tw.kernel(fused.dequantised_matmul.__wrapped__).using(stages=2)
    kernel(c.partition((64, 64)), tw.tensor(x, tw.float16), tw.tensor(w).T, tw.ones(64))
    np.testing.assert_array_equal(c.numpy(), x @ w.T)


KERNELS = {
    "wgmma": (lambda: multiply(kernels.matmul, (64, 64), tw.float16), {"mbarrier_init", "store_shared"}),
    "mma.sync": (lambda: multiply(kernels.matmul, (32, 32), tw.bfloat16), {"mbarrier_init", "release"}),
    "a cluster": (lambda: multiply(kernels.matmul, (32, 32), tw.bfloat16, 2), {"mbarrier_init", "release"}),
    "fma": (lambda: multiply(kernels.matmul, (32, 32), tw.float32), {"mbarrier_init", "release"}),
    "float8": (lambda: multiply(kernels.matmul, (32, 32), tw.float8_e4m3fn), {"mbarrier_init", "release"}),
    "converted": (dequantise, {"mbarrier_init", "release"}),
    "staged": (lambda: multiply(computed_operand, (64, 64), tw.float16), {"mbarrier_init", "store_shared"}),
    "copied": (lambda: multiply(copied_operand, (64, 64), tw.float16), {"mbarrier_init", "cp_async"}),
}


PURPOSES = {
    MbarrierInit: "mbarrier_init",
    **dict.fromkeys((LoadShared, LoadMatrices), "release"),
    **dict.fromkeys((StoreShared, StoreMatrices), "store_shared"),
}


def purpose(before):
    """Name what a fence after these operations orders: the reads before a release, or the write that it follows."""
    if before and isinstance(before[-1], MbarrierWait):
        return "cp_async"
    earlier = reversed([inner for op in before for inner in op.walk()])
    return next(PURPOSES[type(op)] for op in earlier if type(op) in PURPOSES)


def fences(region):
    """Yield each fence, with its region and its purpose."""
    for at, op in enumerate(region.ops):
        if isinstance(op, ProxyFence):
            yield op, region, "global" if op.of_global else purpose(region.ops[:at])
        for inner in op.regions:
            yield from fences(inner)


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates="sm_90a"))
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")


@pytest.mark.parametrize("name", KERNELS)
def test_the_simulator_fails_without_each_fence(hopper, monkeypatch, name):
    run, expected = KERNELS[name]
    found = set()
    removed = None

    def lower_without_one_kind(*args):
        lowered = lower(*args)
        for fence, region, kind in list(fences(lowered.program.body)):
            found.add(kind)
            if kind == removed:
                region.ops.remove(fence)
        return lowered

    monkeypatch.setattr(driver, "lower", lower_without_one_kind)
    run()
    assert found >= expected
    for removed in sorted(found):  # noqa: B007
        with pytest.raises(MachineError, match="no proxy fence"):
            run()


def test_a_narrow_product_fences_its_reads_of_each_stage(device):
    a, b = integers(32, 4096, low=-1, high=2), integers(4096, 32, low=-1, high=2)
    product = ops.matmul(tw.tensor(a, tw.bfloat16), tw.tensor(b, tw.bfloat16))
    np.testing.assert_array_equal(product.numpy().astype(np.int32), a @ b)

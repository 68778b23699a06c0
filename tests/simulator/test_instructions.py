"""Instructions in hand-built thread IR: each must compile, and the machine simulator must model it."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.abi import Dealing
from tilewright.backends.cuda.codegen.nvrtc import compile_source
from tilewright.backends.cuda.codegen.printer import print_cuda
from tilewright.ir.builder import Builder
from tilewright.ir.core import Level, Region
from tilewright.ir.ops.engines import (
    ProxyFence,
    SharedOperand,
    TmaStore,
    TmaStoreWait,
    Wgmma,
    WgmmaGroup,
    WgmmaStep,
    WgmmaWait,
)
from tilewright.ir.ops.memory import Store, View
from tilewright.ir.ops.threads import Barrier, Hardware, LoadGlobal, StoreGlobal, StoreShared
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import prune
from tilewright.ir.roots import Root
from tilewright.ir.threads import WARP, WARPGROUP, TensorMap, ThreadProgram
from tilewright.ir.verify import verify
from tilewright.simulator.errors import MachineError
from tilewright.simulator.machine.hardware import Launch
from tilewright.simulator.machine.run import run_launch
from tilewright.simulator.reference.blocks import run_blocks
from tilewright.simulator.reference.core import Outline

X = Root("x", tw.float32, tw.float32, (False,), piece=(512,))


def finish(builder, threads, shared_bytes=0):
    program = Program("probe", {"x": X}, 1, builder.region)
    prune(program.body)
    verify(program, Level.THREAD)
    return ThreadProgram(program, threads, shared_bytes)


def simulate(lowered):
    """Run one block on 512 aligned zeros, and return them."""
    memory = np.zeros(516, np.uint32)
    x = memory[-memory.ctypes.data % 16 // 4 :][:512]
    run_launch(Launch(lowered, {"x": x}, {}.get, Dealing(blocks=1, whole=1)))
    return x.view(np.float32)


def compiled_text(lowered):
    source = print_cuda(lowered)
    assert "C75" not in compile_source(source.with_every_line(), "probe", "sm_90a").log
    return source.text


def multiplying(fence, subtracts=False):
    """100 plus or minus the product of a 64x16 and a 16x8 matrix of ones."""
    b = Builder(Region())
    thread = b.result(Hardware("thread"), tw.int32)
    b.insert(StoreShared(b.mul(thread, 16), b.true(), b.const(1, tw.float16), width=8))
    b.insert(fence)
    b.insert(Barrier(WARPGROUP))
    ones = SharedOperand(transposed=False, swizzle=32, box_stride=0)
    group = WgmmaGroup(tw.float16, 8, ones, ones, (WgmmaStep(0, 0, 0),), from_zero=False, subtracts=subtracts)
    pending = b.result(Wgmma(b.table([100] * 4, tw.float32), b.const(0), b.const(0), group), tw.float32, (4,))
    total = b.result(WgmmaWait([pending], pending=0), tw.float32, (4,))
    b.insert(StoreGlobal(b.cast(b.mul(thread, 4), tw.int64), b.true(), total, X, width=4, adds=False))
    return finish(b, WARPGROUP, shared_bytes=2048)


def test_a_fence_of_global_memory_is_not_one_of_shared_memory(nvrtc):
    lowered = multiplying(ProxyFence(of_global=True))
    assert "fence.proxy.async.global;" in compiled_text(lowered)
    with pytest.raises(MachineError, match="no proxy fence"):
        simulate(lowered)


@pytest.mark.parametrize(("subtracts", "expected"), [(False, 116), (True, 84)])
def test_wgmma_adds_or_subtracts_its_product(nvrtc, subtracts, expected):
    lowered = multiplying(ProxyFence(), subtracts)
    assert (simulate(lowered) == expected).all()
    assert ("p, -1, 1, 0, 0;" in compiled_text(lowered)) == subtracts


def storing_by_tma(access, ordering, start=0):
    """Two warps read or write 64 elements from `start`. After `ordering`, TMA stores ones over the first 32."""
    b = Builder(Region())
    thread = b.result(Hardware("thread"), tw.int32)
    offset = b.cast(b.add(b.sub(b.const(63), thread), start), tw.int64)
    one = b.const(1, tw.float32)
    if access == "read":
        one = b.add(b.result(LoadGlobal(offset, b.true(), one, X, width=1), tw.float32), one)
    else:
        b.insert(StoreGlobal(offset, b.true(), one, X, width=1, adds=False))
    b.insert(StoreShared(b.mul(thread, 4), b.true(), one, width=1))
    for op in (ProxyFence(), Barrier(2 * WARP), *ordering):
        b.insert(op)
    is_first = b.apply("eq", thread, b.const(0))
    b.insert(TmaStore(b.const(0), is_first, [b.const(0)], map=0))
    b.insert(TmaStoreWait(is_first, pending=0))
    lowered = finish(b, 2 * WARP, shared_bytes=256)
    lowered.maps.append(TensorMap("x", (0,), (32,), 128))
    return lowered


@pytest.mark.parametrize("access", ["read", "write"])
def test_a_tma_store_over_what_threads_touched_needs_a_global_fence_and_then_a_barrier(access):
    fence, barrier = ProxyFence(of_global=True), Barrier(2 * WARP)
    assert (simulate(storing_by_tma(access, [fence, barrier]))[:32] == 1).all()
    for ordering in ([], [fence], [barrier, fence]):
        with pytest.raises(MachineError, match=r"write x\[0\] after a thread's access, with no proxy fence"):
            simulate(storing_by_tma(access, ordering))


@pytest.mark.parametrize("access", ["read", "write"])
def test_a_tma_store_beside_what_threads_touched_needs_no_global_fence(access):
    assert (simulate(storing_by_tma(access, [], start=32))[:32] == 1).all()


@pytest.mark.parametrize(("factors", "dtype"), [(tw.float16, tw.float32), (tw.int8, tw.int32), (tw.int32, tw.int32)])
@pytest.mark.parametrize("start", [0, 100])
def test_the_reference_subtracts_a_product(factors, dtype, start):
    root = Root("x", dtype, dtype, (False, False), piece=(4, 4))
    b = Builder(Region())
    twos = b.broadcast(b.const(2, factors), (4, 4))
    total = b.result(Dot(twos, twos, b.broadcast(b.const(start, dtype), (4, 4)), subtracts=True), dtype, (4, 4))
    origin, extents = [b.const(0, tw.int64)] * 2, [b.const(4, tw.int64)] * 2
    view = b.result(View(b.true(), origin, extents, root, (0, 1), (1, 1), is_piece=True), dtype)
    b.insert(Store(view, total, b.true(), origin, forward=True, adds=False))
    x = np.zeros((4, 4), np.uint32)
    run_blocks(Outline(Program("probe", {"x": root}, 1, b.region)), {"x": x}, {}.get, (1,))
    assert (x.view(dtype.numpy) == start - 16).all()

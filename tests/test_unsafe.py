import numpy as np
import pytest
from kernels import add
from support import check_tiles, on_threads

import tilewright as tw
from tilewright.backends.cuda.codegen.nvrtc import compile_source
from tilewright.launch.signature import ADAPTERS

SCALE = """
struct Range { int low; double high; };
extern "C" __global__ void scale(float* y, const float* x, float by, int n, Range range) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * by + range.low + range.high;
}
"""


@tw.types.struct
class Range:
    low: tw.int32
    high: tw.float64


def test_from_pointer(real_device):
    memory = tw.arange(12.0)
    view = tw.unsafe.from_pointer(memory.data_ptr + 4, (2, 3), tw.float32, (6, 2), owner=memory)
    assert (view + 0).tolist() == [[1, 3, 5], [7, 9, 11]]
    with pytest.raises(tw.OwnershipError, match="overlaps"):
        add(view.partition((2, 4)), memory[:6].reshape(2, 3), view.copy())
    for pointer, strides, words in (
        (memory.data_ptr + 1, None, "misaligned"),
        (0, None, "null"),
        (8, (1, 1), "strides"),
    ):
        with pytest.raises(ValueError, match=words):
            tw.unsafe.from_pointer(pointer, 2, tw.float32, strides)


def test_register_argument(real_device, request):
    class Boxed:
        def __init__(self, content):
            self.content = content

    z, x = tw.zeros(3), tw.ones(3)
    with pytest.raises(TypeError, match="Boxed"):
        add(z.partition(4), Boxed(x), x)
    tw.unsafe.register_argument(Boxed, lambda box: box.content)
    request.addfinalizer(lambda: ADAPTERS.pop(Boxed))
    add(Boxed(z.partition(4)), Boxed(x), x)
    assert z.tolist() == [2] * 3
    with pytest.raises(tw.OwnershipError):
        add(z.partition(4), Boxed(z), x)
    with pytest.raises(TypeError):
        tw.unsafe.register_argument(object, id)


def test_there_is_no_safe_way_to_describe_memory_falsely(cpu):
    tensor = tw.zeros(4)
    for holder, names in (
        (tensor, ("shape", "strides", "dtype", "data_ptr", "device")),
        (tensor.partition(2), ("grid",)),
    ):
        for name in names:
            with pytest.raises(AttributeError):
                setattr(holder, name, (8,))
    with pytest.raises(TypeError, match="subclass"):
        type("Larger", (tw.Tensor,), {"shape": (8,)})
    pieces = tw.partition(array := np.zeros(8, np.float32)[:4], 2)
    pieces.shape = (64,)
    add(pieces, tw.ones(4), tw.ones(4))
    assert array.base.tolist() == [2] * 4 + [0] * 4


@pytest.mark.parametrize("as_cubin", [False, True])
def test_load_cuda(gpu, as_cubin):
    y, x = tw.zeros(100), tw.ones(100)
    code = compile_source(SCALE, "scale", y._geometry.device.target).cubin if as_cubin else SCALE
    scale = tw.unsafe.load_cuda(code, "scale").using(grid=2, threads=64)
    with tw.capture() as graph:
        scale(y, x.share(), 2.0, 99, Range(1, 0.5))
    with tw.Stream():
        x += 1
    graph.replay()
    assert y[97:].tolist() == [5.5, 5.5, 0]
    with pytest.raises(TypeError, match="takes 5 arguments"):
        scale(y, x)
    with pytest.raises(TypeError, match="bytes"):
        scale(y, x, np.float64(2), 99, Range())
    with pytest.raises(tw.DeviceError, match='extern "C"'):
        tw.unsafe.load_cuda(code, "missing").using(grid=1, threads=1)()


def test_load_cuda_needs_a_gpu(cpu):
    with pytest.raises(ValueError, match="GPU"):
        tw.unsafe.load_cuda(SCALE, "scale").using(grid=1, threads=1)(tw.zeros(1))


def test_an_unchecked_view_has_no_checks_and_no_race_proof(device):
    @tw.thread_kernel(threads=8)
    def by_threads(y: tw.Out, places: tw.In):
        t, stage = tw.this_block().rank, tw.unsafe.unchecked(tw.shared(8, tw.int64))
        stage[tw.unsafe.unchecked(places)[t]] = t
        tw.this_block().sync()
        tw.unsafe.unchecked(y)[stage[t]] = t

    @tw.kernel
    def by_tiles(y: tw.Out, places: tw.In):
        unchecked = tw.unsafe.unchecked(places)
        tw.unsafe.unchecked(y)[unchecked[unchecked[tw.arange(8)]]] = tw.arange(8)

    places, y, z = np.array([3, 0, 7, 1, 2, 6, 4, 5]), tw.zeros(8, tw.int64), tw.zeros(8, tw.int64)
    by_threads(y.partition(8), tw.tensor(places))
    by_tiles(z.partition(8), tw.tensor(places))
    assert y.tolist() == places.tolist() and z.tolist() == places[places].argsort().tolist()
    if device == "sm_90a":
        assert by_tiles.compile(z.partition(8), tw.tensor(places)).checks == ()


def _halves(x, scale):
    return (x >> 16).astype(np.uint16), x.astype(np.float32) * scale


def split_and_scale(x):
    ptx = "{ .reg .b16 low;\n mov.b32 {low, %0}, %2; cvt.rn.f32.u32 %1, %2; mul.f32 %1, %1, %3; }"
    high, scaled = tw.unsafe.asm(ptx, x, 0.5, returns=(tw.uint16, tw.float32), simulate=_halves)
    return high + scaled


def test_inline_ptx_runs_on_scalars_and_on_tiles(device):
    x = np.arange(64, dtype=np.uint32) << 15
    expected = ((x >> 16) + x / 2).astype(np.float32)
    check_tiles(split_and_scale, x, expected=expected)
    assert np.array_equal(on_threads(lambda t, x: split_and_scale(x[t]), 64, x, tw.float32), expected)


def test_inline_ptx_with_no_simulation_needs_a_gpu(real_device):
    def lane(t):
        return tw.unsafe.asm("mov.u32 %0, %%laneid;", returns=tw.uint32)

    if real_device == "cuda":
        assert on_threads(lane, 64).tolist() == [*range(32)] * 2
    else:
        with pytest.raises(tw.DeviceError, match="cannot run inline PTX"):
            on_threads(lane, 64)

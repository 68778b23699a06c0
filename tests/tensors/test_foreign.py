import gc

import numpy as np
import pytest
from kernels import add, matmul
from support import hold_back, twice

import tilewright as tw


def test_numpy_arrays_are_arguments_and_share_memory(cpu):
    z, x = np.zeros((4, 6), tw.bfloat16.numpy), np.arange(24, dtype=np.float32).reshape(6, 4).T[::-1]
    add(tw.partition(z, (2, 4)), x, tw.ones((4, 6)))
    np.testing.assert_array_equal(z, x + 1)
    shared = np.from_dlpack(tw.from_dlpack(x)[1:])
    assert np.shares_memory(shared, x) and np.array_equal(shared, x[1:])


def test_an_export_keeps_its_memory_alive(cpu):
    exported = np.from_dlpack(tw.arange(100_000))
    gc.collect()
    tw.full(100_000, 9, tw.int64)
    np.testing.assert_array_equal(exported, np.arange(100_000))


def test_what_cannot_be_written_safely_is_refused(cpu):
    x, frozen = np.ones(8, np.float32), np.ones(8, np.float32)
    frozen.flags.writeable = False
    with pytest.raises(tw.OwnershipError, match="read-only"):
        add(tw.partition(frozen, 8), x, x)
    with pytest.raises(tw.OwnershipError, match="overlaps"):
        add(tw.from_dlpack(x).partition(8), tw.from_dlpack(x), frozen)
    with pytest.raises(ValueError, match="misaligned"):
        tw.from_dlpack(np.zeros(9, np.uint8)[1:].view(np.float32))
    assert not np.from_dlpack(tw.from_dlpack(frozen)).flags.writeable


def test_a_foreign_bool_reads_as_byte_not_zero(cpu):
    z, flags = tw.zeros(3, tw.int32), np.uint8([0, 1, 7]).view(bool)
    add(z.partition(4), flags, tw.zeros(3, tw.int32))
    assert z.tolist() == [0, 1, 1] and tw.from_dlpack(flags).numpy().view(np.uint8).tolist() == [0, 1, 1]


@pytest.fixture
def torch(real_device):
    module = pytest.importorskip("torch")
    with module.device(tw.zeros(0).device):
        yield module


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "int16", "uint8"])
def test_pytorch_both_ways(torch, name):
    theirs = torch.arange(6).reshape(2, 3).to(getattr(torch, name)).T
    ours = tw.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    assert (ours.dtype.name, ours.strides, ours.data_ptr) == (name, (1, 3), theirs.data_ptr())
    assert (back.dtype, back.stride(), back.data_ptr()) == (theirs.dtype, (1, 3), theirs.data_ptr())
    assert not torch.from_dlpack(tw.zeros(5, theirs.dtype)).float().any()


def test_pytorch_tensors_are_arguments(torch):
    z, x = torch.zeros(1000), torch.arange(1000.0, requires_grad=True)
    version = z._version
    add(tw.partition(z, 256), x, tw.ones(1000))
    assert torch.equal(z, x.detach() + 1) and z._version > version
    with pytest.raises(tw.OwnershipError):
        add(tw.partition(z[1:], 256), z[:-1], x[1:])
    empty = torch.zeros(0)
    add(tw.partition(empty, 256), empty, tw.from_dlpack(empty))


def test_a_kernel_runs_on_pytorchs_current_stream_and_is_ordered_with_ours(gpu):
    torch = pytest.importorskip("torch")
    x, z, w = torch.zeros(4096, device="cuda"), tw.zeros(4096), tw.zeros(4096)
    add(w.partition(256), z, z)
    add(z.partition(256), x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(2)
        add(z.partition(256), x, x)
    add(w.partition(256), z, z)
    assert not w.ready() and set(w.tolist()) == {8}


@pytest.mark.parametrize("stream", [None, 1, 2, "new"])
def test_an_export_is_complete_on_the_consumers_stream(gpu, stream):
    torch = pytest.importorskip("torch")
    side = torch.cuda.Stream() if stream == "new" else torch.cuda.default_stream()
    a, c = tw.ones((4096, 4096)), tw.zeros((4096, 4096))
    matmul(c.partition((64, 64)), a, a)
    capsule = c.__dlpack__(stream=side.cuda_stream if stream == "new" else stream)
    with torch.cuda.stream(side):
        assert (torch.from_dlpack(capsule) == 4096).all()


def test_cupy_both_ways(gpu):
    cupy = pytest.importorskip("cupy")
    z, x = cupy.zeros(100, cupy.float32), tw.arange(100.0)
    with cupy.cuda.Stream(non_blocking=True):
        add(tw.partition(z, 64), x, cupy.ones(100, cupy.float32))
        assert z.sum() == 5050
    assert cupy.asarray(x[::2]).sum() == cupy.from_dlpack(x[::2]).sum() == 2450


def test_an_export_for_stream_minus_one_adds_no_ordering(gpu):
    @twice
    def scenario(warm):
        with tw.Stream():
            hold_back()
            sevens = tw.full(4096, 7.0)
        sevens.__dlpack__(stream=-1)
        tw.Event().record().sync()  # on the default stream, which any other export would have held back
        assert not (warm and sevens.ready())
        assert set(sevens.tolist()) == {7}

"""Another library's array is accepted only while its storage covers it."""

import mmap

import numpy as np
import pytest
from kernels import add
from numpy.lib.stride_tricks import as_strided
from support import output_of

import tilewright as tw
from tilewright import ops


def uncovered():
    return pytest.raises(ValueError, match="storage does not cover it")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("left", [0, 100], ids=["freed", "shrunk"])
def test_a_resized_storage_is_refused_on_every_path(real_device, torch, left):
    flat, x, z = (torch.ones(n, device=real_device) for n in (64, 16, 16))
    w, tuned, kernel = flat[16:32], tw.autotune(z=[16])(add), tw.kernel(add.__wrapped__)
    imported, ours, strided = tw.from_dlpack(w), tw.ones(16), flat.view(2, 4, 8)[:, :3]
    with tw.capture() as graph:
        add(ours.partition(16), w, x)
    uses = [
        lambda: ops.rms_norm(x, w),
        lambda: ops.swiglu(strided, strided),
        lambda: ops.softmax(strided),
        lambda: kernel(tw.partition(z, 16), x, w),
        lambda: kernel(tw.partition(w, 16), x, x),
        lambda: tuned(z, w, x),
        lambda: tw.tensor(w),
        lambda: ours + w,
        lambda: add(ours.partition(16), imported, imported),
        imported.numpy,
        lambda: torch.from_dlpack(imported),
        graph.replay,
    ]
    for use in uses * 3:  # so that each takes its quick path
        use()
    tw.synchronize()
    before = z.tolist(), ours.tolist()
    flat.untyped_storage().resize_(left)
    for use in uses:
        with uncovered():
            use()
    with pytest.raises((ValueError, RuntimeError), match="storage"):  # PyTorch itself may refuse to take a view
        ops.softmax(strided, 0)
    assert (z.tolist(), ours.tolist()) == before
    flat.untyped_storage().resize_(256)
    kernel(tw.partition(z, 16), x, w.fill_(5))
    assert z.tolist() == [6] * 16


def test_a_tensor_with_no_memory_is_refused(real_device, torch):
    from torch._subclasses import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    x, z = torch.ones(4, device=real_device), torch.empty(4, device=real_device)
    for _ in range(3):
        add(tw.partition(z, 4), x, x)
    zeros = torch._efficientzerotensor(4, device=real_device)
    for hollow in (zeros, x.to("meta"), TwoTensor(x, x), FakeTensorMode().from_tensor(x)):
        with pytest.raises(ValueError, match="storage does not cover it|no memory of its own"):
            add(tw.partition(z, 4), x, hollow)
    for hollow in (zeros, x.to("meta")):  # a subclass gets to see an operator, and may run it on tensors of its own
        with pytest.raises(ValueError, match="storage does not cover it|no memory of its own"):
            ops.swiglu(x, hollow)


def test_a_numpy_view_must_lie_in_its_base(cpu):
    base = np.arange(8.0)
    assert tw.from_dlpack(as_strided(base[2:4], (6,))).tolist() == [2, 3, 4, 5, 6, 7]
    for wrong in (as_strided(base, (9,)), as_strided(base[1:], (3,), (-8,))):
        with uncovered():
            tw.from_dlpack(wrong)
    view, imported = base[4:], tw.from_dlpack(base)
    base.resize(2, refcheck=False)
    for use in (lambda: tw.from_dlpack(view), imported.sum):
        with uncovered():
            use()


def test_a_closed_mapping_is_refused(cpu):
    array = np.ndarray(4, np.float32, memory := mmap.mmap(-1, 16))
    imported = tw.from_dlpack(array)
    memory.close()
    with uncovered():
        imported.numpy()


def test_an_unknown_producer_must_point_at_memory(real_device, torch):
    class Wrapper:
        def __dlpack__(self, **options):
            return view.__dlpack__(**options)

        def __dlpack_device__(self):
            return view.__dlpack_device__()

    view = torch.ones(64, device=real_device)[16:]
    assert tw.from_dlpack(Wrapper()).sum().item() == 48
    view.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage does not cover it|null pointer"):
        tw.from_dlpack(Wrapper())


def test_a_cupy_view_must_lie_in_its_memory(gpu):
    cupy = pytest.importorskip("cupy")
    with uncovered():
        tw.from_dlpack(cupy.lib.stride_tricks.as_strided(cupy.ones(8), (1000,), (8,)))


def test_each_write_bumps_the_version(real_device, torch):
    x, z = torch.ones(4, device=real_device), torch.zeros(4, device=real_device)
    imported = tw.from_dlpack(z)
    with tw.capture() as graph:
        add(tw.partition(z, 4), x, x)
    for write in (graph.replay, lambda: imported.__iadd__(1), lambda: add(tw.partition(z, 4), x, x)):
        for _ in range(3):
            before = z._version
            write()
            assert (z._version, x._version) == (before + 1, 0)
    imported.sum()
    assert z._version == before + 1


def test_complex128_is_shared(real_device, torch):
    ours = tw.tensor([1 + 2j, 3j], tw.complex128)
    torch.from_dlpack(ours)[0] = 5j
    assert ours.tolist() == [5j, 3j] == tw.from_dlpack(torch.from_dlpack(ours)).tolist()


def test_a_reversed_view_reaches_pytorch_as_a_copy_and_numpy_as_it_is(real_device, torch):
    script = """
        import numpy as np, torch, tilewright as tw
        view = tw.arange(3)[::-1]
        print(torch.from_dlpack(view).tolist(), torch.from_dlpack(view.__dlpack__()).tolist())
        try:
            print(torch.as_tensor(view, device=view.device).tolist())
        except (RuntimeError, ValueError, TypeError):
            print([2, 1, 0])
        np.from_dlpack((host := tw.arange(3, device="cpu"))[::-1])[0] = 7
        print(host.tolist())
    """
    assert output_of("-c", script).splitlines() == ["[2, 1, 0] [2, 1, 0]", "[2, 1, 0]", "[0, 1, 7]"]


def test_the_cuda_array_interface_keeps_one_copy_and_names_a_real_type(gpu):
    shared = (plain := tw.ones(1 << 18)).share()
    first, before = shared.__cuda_array_interface__, tw.memory_stats()["allocated"]
    for _ in range(100):
        assert shared.__cuda_array_interface__ == first
        assert plain.share().__cuda_array_interface__["data"] != first["data"]
    assert tw.memory_stats()["allocated"] == before
    for dtype in (tw.float8_e4m3fn, tw.float8_e5m2, tw.bfloat16):
        assert np.dtype(tw.zeros(1, dtype).__cuda_array_interface__["typestr"]).itemsize == dtype.size

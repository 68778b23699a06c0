"""A stand-in for the driver, with two GPUs, which notes each call that is made in the wrong context."""

import ctypes
import itertools
import threading
from unittest import mock

import pytest

import tilewright as tw
from tilewright.runtime import devices, driver


class Driver:
    def __init__(self, majors=(9, 9)):
        self.majors, self.stack, self.opened, self.wrong = majors, [], set(), []
        self.owners, self.handles, self.memory = {}, itertools.count(1 << 40, 1 << 20), []
        self.CUdevice_attribute = mock.Mock(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR="major")
        self.CUevent_flags = mock.Mock(CU_EVENT_BLOCKING_SYNC=1, CU_EVENT_DISABLE_TIMING=2)

    def __getattr__(self, name):
        return (lambda *args: (0, 0)) if name.startswith("cu") else mock.Mock()

    def cuDeviceGet(self, ordinal):
        return 0, ordinal

    def cuDeviceGetAttribute(self, kind, ordinal):
        return 0, self.majors[ordinal] if kind == "major" else 0

    def cuDeviceGetName(self, size, ordinal):
        return 0, b"GPU"

    def cuDeviceTotalMem(self, ordinal):
        return 0, 1 << 30

    def cuDevicePrimaryCtxRetain(self, ordinal):
        self.opened.add(ordinal)
        return 0, ordinal + 1

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.stack.pop()

    def make(self, *args):
        self.owners[handle := next(self.handles)] = self.stack[-1]
        return 0, handle

    cuMemAlloc = cuStreamCreate = cuEventCreate = make

    def cuMemHostAlloc(self, nbytes, flags):
        self.memory.append(ctypes.create_string_buffer(nbytes))
        return 0, ctypes.addressof(self.memory[-1])

    def use(self, *handles):
        self.wrong += [handle for handle in handles if handle and self.owners[handle] != self.stack[-1]]
        return (0,)

    def cuMemsetD8Async(self, address, value, nbytes, stream):
        return self.use(address, stream)

    cuEventRecord = use


@pytest.fixture
def stand_in(monkeypatch):
    api = Driver()
    monkeypatch.setattr(driver, "api", lambda: api)
    monkeypatch.setattr(driver, "device_count", lambda: 2)
    with mock.patch.dict(devices.OPEN, {"cpu": devices.OPEN["cpu"]}, clear=True):
        yield api


def test_a_fresh_tensor_is_zeroed_by_its_own_gpu(stand_in):
    with mock.patch.object(stand_in, "cuMemsetD8Async", wraps=stand_in.cuMemsetD8Async) as zero:
        assert tw.zeros(100, device="cuda:0").to("cuda:1").device == "cuda:1"
    assert zero.call_count == 1 and not stand_in.wrong


def test_pinned_memory_leaves_the_other_gpu_alone(stand_in, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cuda:1")
    assert tw.pinned(3).tolist() == [0] * 3 and stand_in.opened == {1}


def test_a_first_gpu_that_is_too_old_points_to_the_second(stand_in):
    stand_in.majors = (7, 8)
    with pytest.raises(tw.DeviceError, match="cuda:0 is sm_70.*TILEWRIGHT_DEVICE=cuda:1"):
        tw.zeros(1, device="cuda")
    assert not stand_in.opened


def test_each_thread_has_its_own_per_thread_stream(stand_in):
    device, theirs = devices.get_device("cuda:0"), []
    (thread := threading.Thread(target=lambda: theirs.append(device.foreign_queue(2)))).start()
    thread.join()
    assert device.foreign_queue(2) is device.foreign_queue(2) is not theirs[0]


def test_pytorch_exports_on_the_tensors_own_gpu(stand_in, monkeypatch):
    torch, current = pytest.importorskip("torch"), []

    class OnSecondGpu(torch.Tensor):
        is_cuda, device = True, torch.device("cuda:1")

        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, **options):
            assert current == [self.device], "PyTorch raises a BufferError"
            return self.as_subclass(torch.Tensor).__dlpack__()

    context = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "device", lambda device: current.append(device) or context)
    assert tw.from_dlpack(torch.ones(3).as_subclass(OnSecondGpu)).device == "cuda:1"

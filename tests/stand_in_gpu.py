"""A GPU that runs nothing, and keeps what each launch would hand to the driver. PyTorch's CPU tensors count as its."""

import collections
import contextlib
import ctypes
import itertools
from unittest import mock

from tilewright.runtime import devices, driver
from tilewright.runtime.gpu import CudaDevice
from tilewright.tensors import foreign, pytorch

_ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 9, "MULTIPROCESSOR_COUNT": 132}


class _Names:
    def __getattr__(self, name):
        return _ATTRIBUTES.get(name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)


class _Driver:
    def __init__(self):
        self._handles, self._memory = itertools.count(1 << 40, 1 << 32), []

    def __getattr__(self, name):
        setattr(self, name, (lambda *args: (0, 0)) if name.startswith("cu") else _Names())
        return getattr(self, name)

    def cuDeviceGetAttribute(self, kind, ordinal):
        return 0, kind

    def cuDeviceGetName(self, size, ordinal):
        return 0, b"stand-in"

    def cuDeviceTotalMem(self, ordinal):
        return 0, 1 << 40

    def cuMemAlloc(self, *args):
        return 0, next(self._handles)

    cuModuleGetFunction = cuMemAlloc

    def cuMemHostAlloc(self, nbytes, flags):
        self._memory.append(ctypes.create_string_buffer(nbytes))
        return 0, ctypes.addressof(self._memory[-1])


def _encode(descriptor, kind, rank, pointer, lengths, pitches, box, *rest):
    descriptor.raw = (bytes(pointer) + lengths + pitches + box).ljust(128, b"\0")


@contextlib.contextmanager
def stand_in_gpu():
    """Gives the latest launches, each as its function and the bytes of its configuration and arguments."""
    launches = collections.deque(maxlen=64)

    def launch(buffer, function, *rest):
        launches.append((function, buffer._obj.raw))

    functions = {"api": mock.Mock(return_value=_Driver()), "launch_function": lambda: launch}
    with mock.patch.multiple(driver, **functions, encode_function=lambda: _encode):
        device = CudaDevice(0)
        device.name = "cpu"
        with (
            mock.patch.dict(devices.OPEN, cpu=device),
            mock.patch.dict("os.environ", TILEWRIGHT_DEVICE="cpu"),
            mock.patch.object(CudaDevice, "_capacity", lambda *args: 132),
            mock.patch.object(foreign, "_through_dlpack", lambda x: (device, None, None)),
            mock.patch.object(pytorch, "current_stream", lambda: (0).__mul__),
        ):
            yield launches

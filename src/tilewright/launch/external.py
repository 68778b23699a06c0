"""Launches a CUDA kernel that tilewright did not compile."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import numpy as np

from tilewright import pickling
from tilewright.backends.cuda.codegen import nvrtc
from tilewright.errors import DeviceError
from tilewright.launch.signature import adapted
from tilewright.runtime.cuda_graph import KernelNode
from tilewright.runtime.devices import get_device
from tilewright.runtime.driver import check
from tilewright.runtime.faults import Access
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.work import Work
from tilewright.tensors import foreign
from tilewright.tensors.geometry import as_shape
from tilewright.tensors.tensor import Tensor


class ExternalKernel:
    """What `tw.unsafe.load_cuda` gives."""

    def __init__(self, code: str | bytes, name: str) -> None:
        if not isinstance(code, str | bytes) or not isinstance(name, str):
            raise TypeError("load_cuda takes CUDA C++ as a str or a cubin as bytes, and the function's name")
        self._code = code
        self._name = name
        self._loaded: dict[tuple[CudaDevice, int], tuple[int, list[int]]] = {}
        self._sizes: tuple[int, ...] = ()  # the grid's three, then the block's
        self._shared_bytes = 0

    def using(self, *, grid: Any, threads: Any, shared_bytes: int = 0) -> ExternalKernel:
        """Return this kernel with its grid and block, each of up to three sizes, and its dynamic shared memory."""
        shapes = [as_shape(grid), as_shape(threads)]
        if any(len(shape) > 3 for shape in shapes):
            raise ValueError("a CUDA grid or block has at most three axes")
        configured = ExternalKernel(self._code, self._name)
        configured._loaded = self._loaded
        grid_xyz, block_xyz = (shape + (1,) * (3 - len(shape)) for shape in shapes)
        configured._sizes = (*grid_xyz, *block_xyz)
        (configured._shared_bytes,) = as_shape(shared_bytes)
        return configured

    def __reduce__(self) -> Any:
        plain = pickling.public("unsafe.load_cuda", self._code, self._name)
        options = {"grid": self._sizes[:3], "threads": self._sizes[3:], "shared_bytes": self._shared_bytes}
        recipe = pickling.using(plain, options) if self._sizes else plain
        return recipe.__reduce__()

    def __call__(self, *args: Any) -> None:
        if not self._sizes:
            raise TypeError(f"launch `{self._name}` as kernel.using(grid=..., threads=...)(*args)")
        given = [adapted(arg) for arg in args]
        with foreign.on_their_stream(given):
            self._launch([foreign.from_dlpack(x) if foreign.is_array(x) else x for x in given])

    def _launch(self, args: list[Any]) -> None:
        tensors = [x for x in args if isinstance(x, Tensor)]
        device, *others = {x._geometry.device for x in tensors} if tensors else {get_device()}
        if others or not isinstance(device, CudaDevice):
            raise ValueError(f"`{self._name}` is CUDA code, so its tensors must all be on one GPU")
        function, sizes = self._load(device)
        if len(args) != len(sizes):
            raise TypeError(f"`{self._name}` takes {len(sizes)} arguments, not {len(args)}")
        buffers = [ctypes.create_string_buffer(_bytes_of(x, size), size) for x, size in zip(args, sizes, strict=True)]

        def fire(stream: int, ticket: int, *pointers: int) -> None:
            addresses = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
            with device as api:
                check(
                    api.cuLaunchKernel(
                        function, *self._sizes, self._shared_bytes, stream, ctypes.addressof(addresses), 0
                    )
                )

        accesses = [Access(reads=True, writes=not x._geometry.readonly, replaces=False) for x in tensors]
        node = KernelNode(function, self._sizes, self._shared_bytes, buffers)
        work = Work(device, [x._geometry.at(0) for x in tensors], accesses, fire, lambda *sent: node)
        work.declares_writes = False
        if 0 not in self._sizes[:3]:
            with device.lock:
                work.run(device.queue.get(), [x._storage for x in tensors], [x._pointer for x in tensors])

    def _load(self, device: CudaDevice) -> tuple[int, list[int]]:
        """Return the function on this device, and the size of each of its parameters."""
        key = device, self._shared_bytes
        if key not in self._loaded:
            if isinstance(self._code, bytes):
                cubin = self._code
            else:
                cubin = nvrtc.compile_source(self._code, self._name, device.target, "--fmad=true").cubin
            try:
                function, _ = device.load(cubin, self._name, threads=32, shared_bytes=self._shared_bytes)
            except DeviceError as error:
                raise DeviceError(f'cannot load `{self._name}`, which must be declared extern "C": {error}') from None
            self._loaded[key] = function, _parameter_sizes(device, function)
        return self._loaded[key]


def _parameter_sizes(device: CudaDevice, function: int) -> list[int]:
    sizes: list[int] = []
    with device as api:
        while True:
            status, _offset, size = api.cuFuncGetParamInfo(function, len(sizes))
            if status:  # the only sign that there are no more
                return sizes
            sizes.append(size)


def _bytes_of(value: Any, size: int) -> bytes:
    if isinstance(value, Tensor) or value is None:
        raw = struct.pack("Q", 0 if value is None else value._pointer)
    elif isinstance(value, np.generic):
        raw = value.tobytes()
    elif isinstance(value, float):
        raw = struct.pack("f" if size == 4 else "d", value)
    elif isinstance(value, int):
        bits = 8 * size
        if not -(2 ** (bits - 1)) <= value < 2**bits:  # the parameter may be signed or unsigned
            raise ValueError(f"{value} does not fit in a parameter of {size} bytes")
        raw = value.to_bytes(size, "little", signed=value < 0)
    else:
        raise TypeError(f"a CUDA kernel takes tensors, numbers and None, not {type(value).__name__}")
    if len(raw) != size:
        raise TypeError(f"a {type(value).__name__} has {len(raw)} bytes, but the parameter has {size}")
    return raw

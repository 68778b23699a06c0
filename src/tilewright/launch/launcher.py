"""Launches an artifact on a GPU: packs its arguments, builds its tensor maps, and calls the driver."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.abi import TICKET_BITS, WORKSPACE, Argument, Dealing, Split, TensorMap
from tilewright.compiler.artifact import Artifact
from tilewright.launch.generated import define, listed
from tilewright.launch.work import Fire
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import KernelNode
from tilewright.runtime.gpu import CudaDevice
from tilewright.tensors.geometry import Geometry

# One buffer holds a CUlaunchConfig and then the kernel's arguments. The configuration starts with the sizes of the
# grid, the block and its shared memory. Then come the stream, a pointer to the launch attributes, and their count.
_STREAM_OFFSET = 32
_ARGUMENTS_OFFSET = 64
_SPARE_BYTES = 64  # the kernel's struct is padded to the alignment of a tensor map
_MAP_BYTES = 128
_WORD_BYTES = 8

_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # the CUlaunchAttributeID that lets a launch start early
_START_EARLY = ctypes.create_string_buffer(struct.pack("<I4xi60x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1))

_FIXED_KINDS = ("shape", "stride", "grid", "split", "reporting")  # the same throughout a plan, and last in the struct
_SCALAR_FORMATS = {"int": "q", "float": "d", "bool": "?7x"}
_MAPS_REMEMBERED = 64


class Launcher:
    """Launches one artifact, on tensors of any geometry that it was compiled for.

    A launch passes a pointer for each of `tensors`, then a value for each of `scalars`. That maps each name to "int",
    "float" or "bool" for a Python number, or to "typed" for a NumPy scalar or a tuple of 64-bit words.
    """

    def __init__(self, artifact: Artifact, tensors: Sequence[str], scalars: Mapping[str, str]) -> None:
        self.artifact = artifact
        self._scalars = scalars
        self._variables = {name: f"a{i}" for i, name in enumerate([*tensors, *scalars])}
        self._make_fire = self._generate_fire()

    def fire(
        self, device: CudaDevice, geometries: Mapping[str, Geometry], grid: Sequence[int], split: Split | None = None
    ) -> Fire:
        """Return the function that launches the kernel on tensors of these geometries."""
        function, dealing = self.load(device, grid, split)
        buffer = self._buffer(device, geometries, grid, dealing)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(buffer) + _ARGUMENTS_OFFSET)
        # Converted once, which spares ctypes doing it in every call.
        call_args = (ctypes.byref(buffer), ctypes.c_void_p.from_param(function), ctypes.byref(parameters), None)
        launch = driver.launch_function()

        def retry() -> None:
            """The usual cause of a failure is that this thread has another context current, or none."""
            with device:
                status = launch(*call_args)
            if status:
                raise driver.error_for(status)

        encoders = self._map_encoders(device, geometries)
        workspace = functools.partial(device.workspaces.address, dealing.workspace_bytes) if split else None
        return self._make_fire(buffer, call_args, launch, retry, device.turns.counter, workspace, *encoders)

    def node(
        self,
        device: CudaDevice,
        geometries: Mapping[str, Geometry],
        grid: Sequence[int],
        ticket: int,
        *sent: Any,
        split: Split | None = None,
        workspace: int = 0,
    ) -> KernelNode:
        """Describe one launch as a node of a graph."""
        function, dealing = self.load(device, grid, split)
        buffer = self._buffer(device, geometries, grid, dealing)
        encoders = self._map_encoders(device, geometries)
        # With a stand-in for the driver's function, firing only packs the arguments.
        pack = self._make_fire(
            buffer, (), lambda: 0, None, lambda stream: device.turns.fresh(), lambda stream: workspace, *encoders
        )
        pack(0, ticket, *sent)
        block = self.artifact.block
        packed = ctypes.c_char.from_buffer(buffer, _ARGUMENTS_OFFSET)
        sizes = (dealing.blocks, 1, 1, block.threads, 1, 1)
        return KernelNode(function, sizes, block.shared_bytes, [packed], self.artifact.starts_early)

    def load(self, device: CudaDevice, grid: Sequence[int], split: Split | None) -> tuple[int, Dealing]:
        """Return the kernel's function on this device, and how its blocks share the grid."""
        artifact, block = self.artifact, self.artifact.block
        function, capacity = device.load(
            artifact.cubin, artifact.entry, block.threads, block.shared_bytes, block.cluster
        )
        return function, block.deal(math.prod(grid), capacity, split)

    def _buffer(
        self, device: CudaDevice, geometries: Mapping[str, Geometry], grid: Sequence[int], dealing: Dealing
    ) -> ctypes.Array[ctypes.c_char]:
        """Make the launch buffer, and fill in everything that no launch changes."""
        arguments, block = self.artifact.arguments, self.artifact.block

        def value_of(which: Argument) -> int:
            if which.kind == "reporting":
                return device.reports.address(which.name)
            return getattr(dealing, which.name) if which.kind == "split" else size_argument(which, geometries, grid)

        fixed = [value_of(which) for which in arguments if which.kind in _FIXED_KINDS]
        end = _ARGUMENTS_OFFSET + sum(_MAP_BYTES if which.kind == "map" else _WORD_BYTES for which in arguments)
        buffer = ctypes.create_string_buffer(end + _SPARE_BYTES)
        struct.pack_into("<7I", buffer, 0, dealing.blocks, 1, 1, block.threads, 1, 1, block.shared_bytes)
        struct.pack_into(f"<{len(fixed)}q", buffer, end - _WORD_BYTES * len(fixed), *fixed)
        return buffer

    def _map_encoders(self, device: CudaDevice, geometries: Mapping[str, Geometry]) -> list[Callable[[int], bytes]]:
        """For each tensor map, a function from its tensor's pointer to the descriptor."""
        return [
            functools.lru_cache(_MAPS_REMEMBERED)(functools.partial(_encode, device, geometries[recipe.root], recipe))
            for recipe in self.artifact.maps
        ]

    def _generate_fire(self) -> Callable[..., Fire]:
        """Generate `fire`, which packs all that changes between launches with one call, and then launches."""
        values = ["stream"]
        if self.artifact.starts_early:
            values += [str(ctypes.addressof(_START_EARLY)), "1"]
        padding = _ARGUMENTS_OFFSET - _STREAM_OFFSET - _WORD_BYTES * len(values)
        layout = f"<{len(values)}Q{padding}x"
        for which in self.artifact.arguments:
            if which.kind not in _FIXED_KINDS:
                code, value = self._field(which)
                layout += code
                values.append(value)
        encoders = listed(f"map{i}" for i in range(len(self.artifact.maps)))
        lines = [
            f"def make(buffer, call_args, launch, retry, counter, workspace, {encoders}):",
            f"    def fire(stream, ticket, {listed(self._variables.values())}):",
            f"        pack(buffer, {_STREAM_OFFSET}, {listed(values)})",
            "        if launch(*call_args): retry()",
            "    return fire",
        ]
        return define(self.artifact.name, lines, {"pack": struct.Struct(layout).pack_into})

    def _field(self, which: Argument) -> tuple[str, str]:
        """Return an argument's `struct` format, and the expression in `fire` that gives its value."""
        variables = self._variables
        match which.kind:
            case "map":
                return f"{_MAP_BYTES}s", f"map{which.axis}({variables[self.artifact.maps[which.axis].root]})"
            case "pointer" if which.name == WORKSPACE:
                return "Q", "workspace(stream)"
            case "pointer":
                return "Q", variables[which.name]
            case "scalar" if self._scalars[which.name] == "typed":
                return f"{_WORD_BYTES}s", f"{variables[which.name]}.tobytes()"
            case "scalar":
                return _SCALAR_FORMATS[self._scalars[which.name]], variables[which.name]
            case "words":
                return "Q", f"{variables[which.name]}[{which.axis}]"
            case "turns":
                return "Q", "counter(stream)"
            case "ticket" if which.name == "base":
                return "Q", f"ticket >> {TICKET_BITS}"
            case "ticket":
                return "Q", f"ticket % {1 << TICKET_BITS}"
        raise ValueError(f"a launch cannot pass an argument of kind {which.kind!r}")


def size_argument(which: Argument, geometries: Mapping[str, Geometry], grid: Sequence[int]) -> int:
    """The value of an argument of kind "shape", "stride" or "grid"."""
    if which.kind == "grid":
        return grid[which.axis]
    geometry = geometries[which.name]
    return geometry.shape[which.axis] if which.kind == "shape" else geometry.strides[which.axis]


def _encode(device: CudaDevice, geometry: Geometry, recipe: TensorMap, pointer: int) -> bytes:
    shape = [geometry.shape[axis] for axis in recipe.axes]
    strides = [geometry.strides[axis] for axis in recipe.axes]
    return device.tensor_map(pointer, geometry.dtype.size, shape, strides, recipe.box, recipe.swizzle, recipe.added_as)

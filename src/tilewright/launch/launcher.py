"""Launches an artifact on a GPU: packs its arguments, builds its tensor maps, and calls the driver."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.abi import MAP_BYTES, TICKET_BITS, WORKSPACE, Argument, Dealing, Split
from tilewright.compiler.artifact import Artifact
from tilewright.launch.generated import define, listed
from tilewright.launch.symbols import field, opaque
from tilewright.launch.work import Fire
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import KernelNode
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.overlap import Strided
from tilewright.tensors.geometry import Geometry

# One buffer holds a CUlaunchConfig and then the kernel's arguments. The configuration starts with the sizes of the
# grid, the block and its shared memory. Then come the stream, a pointer to the launch attributes, and their count.
_ATTRIBUTES_OFFSET = 40
_ARGUMENTS_OFFSET = 64
_SPARE_BYTES = 64  # the kernel's struct is padded to the alignment of a tensor map
_WORD_BYTES = 8
_MOST_PREFETCHED_BYTES = 32 * 1024  # of an input, while a launch in a graph waits

_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # the CUlaunchAttributeID that lets a launch start early
_START_EARLY = ctypes.create_string_buffer(struct.pack("<I4xi60x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1))

# These are the same throughout a plan, and last in the struct.
_FIXED_KINDS = ("shape", "stride", "grid", "split", "early", "prefetch", "reporting")
_SCALAR_FORMATS = {"int": "q", "float": "d", "bool": "?7x"}
_MAPS_REMEMBERED = 1024  # enough for one kernel's uses throughout a large model


class Launcher:
    """Launches one artifact on one device, on tensors of any geometry that it was compiled for.

    `fire(bound, stream, ticket, *sent)` takes the result of `bind`, a pointer for each of `itemsizes`, and a value for
    each of `scalars`. That maps each name to "int", "float" or "bool" for a Python number, or to "typed" for a NumPy
    scalar or a tuple of 64-bit words. Its caller holds the device's lock, since all launches share one buffer.
    """

    def __init__(
        self, artifact: Artifact, device: CudaDevice, itemsizes: Mapping[str, int], scalars: Mapping[str, str]
    ) -> None:
        self.artifact, self._device, self._scalars = artifact, device, scalars
        self._variables = {name: f"a{i}" for i, name in enumerate([*itemsizes, *scalars])}
        self._fixed = [which for which in artifact.arguments if which.kind in _FIXED_KINDS]
        block = artifact.block
        self._function, self._capacity = device.load(
            artifact.cubin, artifact.entry, block.threads, block.shared_bytes, block.cluster
        )
        self._encoders = [
            functools.lru_cache(_MAPS_REMEMBERED)(device.map_encoder(itemsizes[recipe.root], recipe))
            for recipe in artifact.maps
        ]
        self._make_fire = self._generate_fire()
        self.fire = self._launching_fire()

    def deal(self, pieces: int, split: Split | None) -> Dealing:
        return self.artifact.block.deal(pieces, self._capacity, split)

    def bind(self, geometries: Mapping[str, Geometry], grid: Sequence[int], split: Split | None) -> tuple[Any, ...]:
        """Work out all that follows from a launch's sizes, which may be symbols.

        That is the block count, the workspace's bytes, the packed sizes, and each tensor map's lengths and pitches.
        """
        pieces = math.prod(grid)
        dealing = self.deal(pieces, None) if split is None else opaque(self.deal, pieces, split)
        dealt = {name: getattr(dealing, name) if split is None else field(dealing, name) for name in Dealing._fields}

        def value_of(which: Argument) -> int:
            if which.kind == "reporting":
                return self._device.reports.address(which.name)
            if which.kind in ("early", "prefetch"):
                return 0
            return dealt[which.name] if which.kind == "split" else size_argument(which, geometries, grid)

        bound = [dealt["blocks"], dealt["workspace_bytes"], _packed(list(map(value_of, self._fixed)))]
        for recipe in self.artifact.maps:
            geometry = geometries[recipe.root]
            lengths, strides = ([sizes[axis] for axis in recipe.axes] for sizes in (geometry.shape, geometry.strides))
            # The stride of an axis of length 1 is never used, but must still be a multiple of 16 bytes.
            pitches = [s * geometry.dtype.size if n > 1 else 16 for n, s in zip(lengths, strides, strict=True)]
            bound += [_packed(lengths), _packed(pitches[1:])]
        return tuple(bound)

    @staticmethod
    def workspace_bytes(bound: tuple[Any, ...]) -> int:
        return bound[1]

    def node(
        self,
        bound: tuple[Any, ...],
        tensor_bytes: Sequence[int],
        ticket: int,
        *sent: Any,
        workspace: int = 0,
        reads_early: bool = False,
    ) -> KernelNode:
        """Describe one launch as a node of a graph. Only its first wave can start before the launch before it ends."""
        buffer, block, turns = self._buffer(), self.artifact.block, self._device.turns
        # With a stand-in for the driver's function, firing only packs the arguments.
        pack = self._make_fire(buffer, (), lambda: 0, None, lambda stream: turns.fresh(), lambda *_: workspace)
        pack(bound, 0, ticket, *sent)
        early = {Argument("early", "chained"): 1, Argument("early", "blocks"): self._capacity * reads_early}
        for name, nbytes in zip(self._variables, tensor_bytes, strict=False):
            early[Argument("prefetch", name)] = nbytes * (nbytes <= _MOST_PREFETCHED_BYTES)
        for from_end, which in enumerate(reversed(self._fixed), 1):
            if which in early:
                struct.pack_into("<q", buffer, len(buffer) - _SPARE_BYTES - from_end * _WORD_BYTES, early[which])
        packed = ctypes.c_char.from_buffer(buffer, _ARGUMENTS_OFFSET)
        sizes = (bound[0], 1, 1, block.threads, 1, 1)
        return KernelNode(self._function, sizes, block.shared_bytes, [packed], self.artifact.starts_early)

    def _buffer(self) -> ctypes.Array[ctypes.c_char]:
        nbytes = sum(MAP_BYTES if which.kind == "map" else _WORD_BYTES for which in self.artifact.arguments)
        return ctypes.create_string_buffer(_ARGUMENTS_OFFSET + nbytes + _SPARE_BYTES)

    def _launching_fire(self) -> Fire:
        device, buffer, launch = self._device, self._buffer(), driver.launch_function()
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(buffer) + _ARGUMENTS_OFFSET)
        # Converted once, which spares ctypes doing it in every call.
        call_args = (ctypes.byref(buffer), ctypes.c_void_p.from_param(self._function), ctypes.byref(parameters), None)
        retry = functools.partial(device.call_in_context, launch, *call_args)
        return self._make_fire(buffer, call_args, launch, retry, device.turns.counter, device.workspaces.address)

    def _generate_fire(self) -> Callable[..., Fire]:
        """Generate `fire`, which packs the whole buffer with one call, and then launches."""
        artifact, block = self.artifact, self.artifact.block
        shape = struct.pack("<6I4x", 1, 1, block.threads, 1, 1, block.shared_bytes)
        is_early = artifact.starts_early and block.has_producer  # only a long prologue is worth it on a stream
        attributes = struct.pack("<QI", ctypes.addressof(_START_EARLY), 1) if is_early else b""
        fields = [
            ("I", "blocks"),
            (f"{len(shape)}s", repr(shape)),
            ("Q", "stream"),
            (f"{_ARGUMENTS_OFFSET - _ATTRIBUTES_OFFSET}s", repr(attributes)),
            *(self._field(which) for which in artifact.arguments if which.kind not in _FIXED_KINDS),
            (f"{_WORD_BYTES * len(self._fixed)}s", "sizes"),
        ]
        maps = listed(f"lengths{i}, pitches{i}" for i in range(len(artifact.maps)))
        lines = [
            "def make(buffer, call_args, launch, retry, counter, workspace):",
            f"    def fire(bound, stream, ticket, {listed(self._variables.values())}):",
            f"        blocks, workspace_bytes, sizes, {maps} = bound",
            f"        pack(buffer, 0, {listed(value for _, value in fields)})",
            "        if launch(*call_args): retry()",
            "    return fire",
        ]
        pack = struct.Struct("<" + "".join(code for code, _ in fields)).pack_into
        return define(artifact.name, lines, {"pack": pack, **{f"map{i}": f for i, f in enumerate(self._encoders)}})

    def _field(self, which: Argument) -> tuple[str, str]:
        """Return an argument's `struct` format, and the expression in `fire` that gives its value."""
        variables = self._variables
        match which.kind:
            case "map":
                i, pointer = which.axis, variables[self.artifact.maps[which.axis].root]
                return f"{MAP_BYTES}s", f"map{i}({pointer}, lengths{i}, pitches{i})"
            case "pointer" if which.name == WORKSPACE:
                return "Q", "workspace(workspace_bytes, stream)"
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


def size_argument(which: Argument, geometries: Mapping[str, Geometry | Strided], grid: Sequence[int]) -> int:
    """The value of an argument of kind "shape", "stride" or "grid"."""
    if which.kind == "grid":
        return grid[which.axis]
    geometry = geometries[which.name]
    return geometry.shape[which.axis] if which.kind == "shape" else geometry.strides[which.axis]


def _packed(words: Sequence[int]) -> bytes:
    return opaque(struct.Struct(f"<{len(words)}q").pack, *words)

"""A simulated warp's own accesses to global, shared and local memory. Memory holds raw unsigned bits."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tilewright.abi import WORKSPACE
from tilewright.dtypes import DType
from tilewright.ir.core import Value
from tilewright.ir.ops.memory import Allocate
from tilewright.ir.ops.threads import (
    DrawNumber,
    LoadGlobal,
    LoadLocal,
    LoadShared,
    StoreCluster,
    StoreGlobal,
    StoreLocal,
    StoreShared,
    Update,
)
from tilewright.ir.roots import Root
from tilewright.ir.threads import WARP
from tilewright.simulator import atomics
from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.errors import MachineError
from tilewright.simulator.interpreter import Mask, from_bits
from tilewright.simulator.machine.hardware import Block
from tilewright.simulator.machine.races import WHOLE_WARP, GlobalShadow, Lanes
from tilewright.simulator.machine.warp import LANES, WarpCore

Located = tuple[np.ndarray, np.ndarray]  # a memory, and an index into it


class Access(NamedTuple):
    """The registers that one load or store moves."""

    chosen: np.ndarray  # for each lane and register, whether it takes part
    places: np.ndarray  # the offset or address of each that does
    lanes: np.ndarray  # and its lane
    width: int


class Memory(WarpCore):
    def __init__(self, block: Block, graph: ControlFlowGraph, number: int) -> None:
        super().__init__(block, graph, number)
        self._local_arrays: dict[object, np.ndarray] = {}  # by the `array` of their roots

    def on_load_global(self, op: LoadGlobal, active: Mask) -> np.ndarray:
        access = self.access(op.offsets, op.mask, active, op.width)
        memory, index = self._locate_global(op.root, access)
        self._check_for_races(op.root, (memory, index), access, write=False)
        bits = np.broadcast_to(self.registers(op.fill), access.chosen.shape).copy().view(memory.dtype)
        bits[access.chosen] = memory[index]
        return _as_result(bits, op.result)

    def on_store_global(self, op: StoreGlobal, active: Mask) -> None:
        access = self.access(op.offsets, op.mask, active, op.width)
        memory, index = self._locate_global(op.root, access)
        self._check_for_races(op.root, (memory, index), access, write=True)
        bits = self._chosen_bits(op.values, access)
        atomics.update(memory, [index], "add" if op.adds else "store", op.values.dtype, bits, bits)

    def on_load_shared(self, op: LoadShared, active: Mask) -> np.ndarray:
        dtype = op.result.dtype
        access = self.access(op.addresses, op.mask, active, op.width, stride=dtype.size)
        memory, index = self.locate_shared(access.places, dtype, access.lanes, width=op.width)
        bits = np.zeros(access.chosen.shape, memory.dtype)
        bits[access.chosen] = memory[index]
        return _as_result(bits, op.result)

    def on_store_shared(self, op: StoreShared, active: Mask) -> None:
        dtype = op.values.dtype
        access = self.access(op.addresses, op.mask, active, op.width, stride=dtype.size)
        memory, index = self.locate_shared(access.places, dtype, access.lanes, width=op.width, write=True)
        memory[index] = self._chosen_bits(op.values, access)

    def on_store_cluster(self, op: StoreCluster, active: Mask) -> None:
        dtype = op.values.dtype
        access = self.access(op.addresses, op.mask, active, op.width, stride=dtype.size)
        for block in self.block.cluster:
            memory, index = self.locate_shared(
                access.places, dtype, access.lanes, width=op.width, write=True, block=block
            )
            memory[index] = self._chosen_bits(op.values, access)
            for address in op.counted_by if access.places.size else ():
                nbytes = access.places.size * dtype.size
                block.mbarriers[self.scalar(address, active)].update(self.clock.seen, arrivals=0, nbytes=-nbytes)
        if op.counted_by:
            self.clock.tick()
        self.launch.progress += 1

    def on_update(self, op: Update, active: Mask) -> np.ndarray:
        dtype = op.result.dtype
        access = self.access(op.places, op.mask, active)
        if op.root.array:  # the race detector takes it for a read, which conflicts with plain writes alone
            memory, index = self.locate_shared(access.places, dtype, access.lanes)
        else:
            memory, index = self._locate_global(op.root, access)
        if op.root.name == WORKSPACE and index.size:
            self.launch.workspace.synchronise(self.block.number, self.clock, int(index[0]), op.order)
        values = self._chosen_bits(op.values, access)
        expected = self._chosen_bits(op.expected, access)
        old = np.zeros(access.chosen.shape, memory.dtype)
        old[access.chosen] = atomics.update(memory, [index], op.operation, dtype, values, expected)
        self.launch.progress += 1
        return _as_result(old, op.result)

    def on_draw_number(self, op: DrawNumber, active: Mask) -> np.ndarray:
        number = self.launch.counter
        self.launch.counter = (number + 1) % (self.scalar(op.last, active) + 1)
        return np.array([number], np.uint32)

    def on_allocate(self, op: Allocate, active: Mask) -> None:
        array = op.root.array
        assert array is not None
        if array not in self._local_arrays:
            self._local_arrays[array] = np.empty((WARP, math.prod(array.sizes)), op.root.dtype.numpy)
        self._local_arrays[array][active] = 0

    def on_load_local(self, op: LoadLocal, active: Mask) -> np.ndarray:
        chosen = active & self.values[op.mask]
        memory, index = self._locate_local(op, chosen)
        result = np.zeros(WARP, op.result.dtype.numpy)
        result[chosen] = memory[LANES[chosen], index]
        return result

    def on_store_local(self, op: StoreLocal, active: Mask) -> None:
        chosen = active & self.values[op.mask]
        memory, index = self._locate_local(op, chosen)
        memory[LANES[chosen], index] = self.per_lane(op.value)[chosen]

    def locate_shared(
        self,
        addresses: np.ndarray,
        dtype: DType,
        lanes: Lanes = WHOLE_WARP,
        *,
        width: int = 1,
        write: bool = False,
        asynchronous: bool = False,
        block: Block | None = None,
    ) -> Located:
        """Check and record an access to a block's shared memory, by default this one's, in vectors of `width`."""
        if block is None:
            block = self.block
        is_stray = ((addresses < 0) | (addresses >= len(block.shared))).any()
        is_misaligned = (addresses[..., ::width] % (width * dtype.size)).any()
        if is_stray or is_misaligned:
            raise MachineError("a stray or misaligned access to shared memory")
        every_byte = addresses[..., None] + np.arange(dtype.size)
        lanes = np.asarray(lanes)[..., None]
        block.shared_shadow.access(self.clock, every_byte, lanes, write=write, asynchronous=asynchronous)
        return block.shared.view(f"u{dtype.size}"), addresses // dtype.size

    def access(self, starts: Value, mask: Value, active: Mask, width: int = 1, stride: int = 1) -> Access:
        """Expand each of `starts` into `width` places, `stride` apart."""
        firsts = self.registers(starts)
        chosen = np.broadcast_to(active[:, None] & self.registers(mask), firsts.shape).repeat(width, axis=1)
        places = (firsts[:, :, None] + stride * np.arange(width)).reshape(WARP, -1)
        return Access(chosen, places[chosen], np.nonzero(chosen)[0], width)

    def _chosen_bits(self, value: Value, access: Access) -> np.ndarray:
        return np.broadcast_to(self.registers(value), access.chosen.shape)[access.chosen].view(f"u{value.dtype.size}")

    def _locate_global(self, root: Root, access: Access) -> Located:
        return self.locate_global(root, access.places, access.places[:: access.width], access.width)

    def locate_global(self, root: Root, places: np.ndarray, firsts: np.ndarray, width: int) -> Located:
        """Check an access to a tensor, whose vectors of `width` start at `firsts`."""
        tensor = self.tensor(root.name)
        memory, origin = memory_span(tensor)
        index = origin + places
        if ((index < 0) | (index >= len(memory))).any():
            raise MachineError(f"a stray access outside `{root.name}`")
        if ((tensor.ctypes.data // tensor.itemsize + firsts) % width).any():
            raise MachineError(f"a misaligned access to `{root.name}`")
        return memory, index

    def _check_for_races(self, root: Root, located: Located, access: Access, *, write: bool) -> None:
        if root.name == WORKSPACE:
            self.launch.workspace.access(self.block.number, self.clock, located[1], write=write)
        if not root.writable or root.scope:
            return
        memory, index = located
        shadows = self.block.output_shadows
        if root.name not in shadows:
            shadows[root.name] = GlobalShadow(root.name, len(memory), self.block.cluster_warps)
        shadows[root.name].access(self.clock, index, access.lanes, write=write)

    def _locate_local(self, op: LoadLocal | StoreLocal, chosen: Mask) -> Located:
        memory = self._local_arrays[op.root.array]
        index = self.per_lane(op.index)[chosen]
        if ((index < 0) | (index >= memory.shape[1])).any():
            raise MachineError("a stray access to a local array")
        return memory, index


def memory_span(tensor: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the memory from a tensor's lowest address to its highest, and the place there of its first element."""
    if not tensor.size:
        return np.empty(0, tensor.dtype), 0
    low, high = byte_bounds(tensor)
    descending_axes = tuple(axis for axis, stride in enumerate(tensor.strides) if stride < 0)
    ascending = np.flip(tensor, descending_axes) if descending_axes else tensor
    memory = as_strided(ascending, ((high - low) // tensor.itemsize,), (tensor.itemsize,))
    return memory, (tensor.ctypes.data - low) // tensor.itemsize


def _as_result(bits: np.ndarray, result: Value) -> np.ndarray:
    return from_bits(bits, result.dtype).reshape(WARP, *result.shape)

"""A simulated warp's TMA copies. Each lands as late as it may: when a warp cannot go on without it."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.ir.ops.engines import TmaLoad, TmaStore, TmaStoreWait
from tilewright.simulator import atomics
from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.errors import MachineError
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.machine.asynchronous import AsyncRead, CommitGroups
from tilewright.simulator.machine.fragments import swizzle
from tilewright.simulator.machine.hardware import BarrierState, Block
from tilewright.simulator.machine.memory import Memory, memory_span

_GLOBAL_ALIGNMENT = 16
_SHARED_ALIGNMENT = 128  # the swizzle follows from the address, so a box may start anywhere in its pattern


class _Box(NamedTuple):
    tensor: np.ndarray  # with its axes in the tensor map's order, the contiguous one last
    dtype: DType
    inside: np.ndarray  # whether each element lies in the tensor
    coordinates: tuple[np.ndarray, ...]  # of those that do, for each axis
    addresses: np.ndarray  # of each element in shared memory


class Tma(Memory):
    def __init__(self, block: Block, graph: ControlFlowGraph, number: int) -> None:
        super().__init__(block, graph, number)
        self.pending_stores = CommitGroups()

    def on_tma_load(self, op: TmaLoad, active: Mask) -> None:
        box = self._box(op, active)
        bits = np.zeros(len(box.inside), box.tensor.dtype)
        bits[box.inside] = box.tensor[box.coordinates]
        multicast_mask = self.scalar(op.receivers, active)
        if multicast_mask:
            receivers = [block for block in self.block.cluster if multicast_mask & (1 << block.rank)]
        else:
            receivers = [self.block]
        for block in receivers:
            self._start_load(box, bits, block, block.mbarriers[self.scalar(op.barrier, active)])

    def _start_load(self, box: _Box, bits: np.ndarray, block: Block, barrier: BarrierState) -> None:
        if not barrier.is_fenced:
            raise MachineError("race: a copy completes on a barrier that was initialised with no proxy fence")
        memory, index = self.locate_shared(box.addresses, box.dtype, write=True, asynchronous=True, block=block)
        in_flight = block.shared_shadow.in_flight.reshape(-1, box.dtype.size)
        in_flight[index] = True
        seen_at_issue = self.clock.seen.copy()
        self.clock.tick()

        def land() -> None:
            memory[index] = bits
            in_flight[index] = False
            barrier.update(seen_at_issue, arrivals=0, nbytes=-bits.nbytes)
            self.launch.progress += 1

        barrier.copies.append(land)
        self.launch.progress += 1

    def on_tma_store(self, op: TmaStore, active: Mask) -> None:
        issuing = active & self.values[op.mask]
        if not issuing.any():
            return
        box = self._box(op, issuing)
        if box.tensor.shape[-1] * box.dtype.size % _GLOBAL_ALIGNMENT:
            raise MachineError("a TMA store may write past the end of a row")
        self._require_global_fences(op, box)
        read = AsyncRead(self, box.addresses, box.dtype)

        def land() -> None:
            box.tensor[box.coordinates] = read.bits[box.inside]

        def add() -> None:
            bits = read.bits[box.inside]
            atomics.update(box.tensor, box.coordinates, "add", box.dtype, bits, bits)

        # A wait says only that the box has been read, so an addition need not show until the launch ends.
        self.pending_stores.commit([read.finish, partial(self.launch.additions.append, add) if op.adds else land])

    def _require_global_fences(self, op: TmaStore, box: _Box) -> None:
        shadow = self.block.output_shadows.get(self.launch.lowered.maps[op.map].root)
        if shadow is None:  # no thread of this block has touched the output
            return
        _, origin = memory_span(box.tensor)
        strides = np.array(box.tensor.strides) // box.tensor.itemsize
        shadow.check_tma_store(self.clock, origin + strides @ np.array(box.coordinates))

    def on_tma_store_wait(self, op: TmaStoreWait, active: Mask) -> None:
        if (active & self.values[op.mask]).any():
            self.pending_stores.wait(op.pending)

    def _box(self, op: TmaLoad | TmaStore, active: Mask) -> _Box:
        lowered = self.launch.lowered
        tensor_map = lowered.maps[op.map]
        tensor = self.tensor(tensor_map.root).transpose(tensor_map.axes[::-1])
        dtype = lowered.program.roots[tensor_map.root].dtype
        start = self.scalar(op.address, active)
        origin = np.array([self.scalar(coordinate, active) for coordinate in reversed(op.coordinates)])
        if origin[-1] * dtype.size % _GLOBAL_ALIGNMENT or start % _SHARED_ALIGNMENT:
            raise MachineError("a misaligned TMA copy")
        index = origin[:, None] + np.indices(tensor_map.box[::-1]).reshape(len(origin), -1)
        if isinstance(op, TmaStore) and (origin < 0).any():
            raise MachineError("a TMA store starts before its tensor")
        inside = ((index >= 0) & (index < np.array(tensor.shape)[:, None])).all(axis=0)
        addresses = swizzle(start + np.arange(len(inside)) * dtype.size, tensor_map.swizzle)
        return _Box(tensor, dtype, inside, tuple(index[:, inside]), addresses)

"""One simulated warp of a lowered kernel: its registers, barriers and memory accesses."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.abi import Failure
from tilewright.dtypes import DType
from tilewright.ir.core import Op
from tilewright.ir.evaluate import expand
from tilewright.ir.ops.threads import PrefetchL2
from tilewright.ir.roots import Array
from tilewright.ir.threads import BLOCK, WARP
from tilewright.simulator import atomics
from tilewright.simulator.groups import Groups
from tilewright.simulator.interpreter import Mask, from_bits
from tilewright.simulator.machine.hardware import Barrier, Block
from tilewright.simulator.machine.races import WHOLE_WARP, Clock, MachineError, Shadow
from tilewright.simulator.stretches import Flattened

LANES = np.arange(WARP)
Waiting = Generator[None, None, Any]


class Warp(Groups):
    patience = 2 * WARP  # more than a warp's own compare-and-swap loop needs

    def __init__(self, block: Block, code: Flattened, number: int) -> None:
        super().__init__(code, block.launch.argument, number * WARP + LANES < block.launch.lowered.threads, WARP)
        self.block, self.number, self.clock = block, number, Clock(block.rank * block.warps + number, block.clock_size)
        self.locals: dict[Array, Any] = {}

    def on_hardware(self, op: Op, active: Mask) -> Any:
        known = {"thread": self.number * WARP + LANES, "warp": [self.number]}
        known |= {"block": [self.block.number], "blocks": [self.block.launch.blocks]}
        return np.array(known[op.attrs["register"]], op.result.dtype.numpy)

    def on_variable(self, op: Op, active: Mask, value: Any) -> Any:
        return value

    on_get = on_known_uniform = on_variable

    def on_set(self, op: Op, active: Mask, old: Any, new: Any) -> None:
        self.values[op.args[0]] = np.where(active, new, old)

    def on_shuffle_xor(self, op: Op, active: Mask, value: Any) -> Any:
        require_converged(op, active)
        return in_lanes(value)[LANES ^ op.attrs["mask"]]

    def on_barrier(self, op: Op, active: Mask, flag: Any = False) -> Waiting:
        require_converged(op, active)
        return self._meet(op.attrs["threads"] // WARP, flag)

    on_barrier_any = on_barrier

    def on_sync(self, op: Op, active: Mask) -> Waiting | None:
        self.require_members(op, active)
        if op.attrs["size"] == BLOCK:
            return self._meet(self.block.warps, False)
        group, whole = np.append(LANES // op.attrs["size"], 0), op.attrs["size"] == WARP
        here = np.append(active, whole)
        self.clock.tick(whole or (group[:, None] == group) & here[:, None] & here)
        return None

    def on_vote(self, op: Op, active: Mask, flags: Any) -> Waiting:
        ballot = super().on_vote(op, active, flags)
        if op.attrs["size"] == BLOCK:
            ballot = (yield from self._meet(self.block.warps, ballot)).astype(np.uint32)
        return ballot

    def _meet(self, count: int, flag: Any) -> Waiting:
        return self._pass(self.block.barriers.setdefault((count, self.number // count), Barrier(count)), flag)

    def _pass(self, barrier: Barrier, flag: Any = False) -> Waiting:
        """Wait for the other warps, and give whether any had the flag."""
        phase = barrier.phase
        barrier.votes[phase] |= bool(np.any(flag))
        self._signal(barrier, 1)
        yield from self._await(barrier, lambda: barrier.phase != phase)
        return np.array([barrier.votes[phase]])

    def _signal(self, barrier: Barrier, arrivals: int, nbytes: int = 0) -> None:
        barrier.update(self.clock.seen, arrivals, nbytes)
        self.clock.tick()
        self.block.launch.events += 1

    def _await(self, barrier: Barrier, is_over: Callable[[], bool]) -> Waiting:
        while not is_over():
            yield
        self.clock.learn(barrier.published)
        self.block.launch.events += 1

    def _elements(self, op: Op, active: Mask, starts: Any, mask: Any, stride: int) -> tuple[Any, Any, Any]:
        """For each register that an access moves: its place, whether it takes part, and its lane."""
        width = op.attrs.get("width", 1)
        starts = in_lanes(expand(starts, 1))
        chosen = np.repeat(np.broadcast_to(active[:, None] & expand(mask, 1), starts.shape), width, axis=1)
        places = (starts[:, :, None] + stride * np.arange(width)).reshape(WARP, -1)
        return places, chosen, np.broadcast_to(LANES[:, None], chosen.shape)[chosen]

    def _global(self, op: Op, active: Mask, offsets: Any, mask: Any) -> tuple[Any, Any, Any]:
        root, block, width = op.attrs["root"], self.block, op.attrs.get("width", 1)
        tensor = block.launch.tensors[root.name]
        places, chosen, lanes = self._elements(op, active, offsets, mask, 1)
        places = places[chosen]
        reaches = [
            (size - 1) * stride // tensor.itemsize for size, stride in zip(tensor.shape, tensor.strides, strict=True)
        ]
        low, size = sum(min(reach, 0) for reach in reaches), (sum(map(abs, reaches)) + 1) * (tensor.size > 0)
        if ((places < low) | (places >= low + size)).any():
            raise MachineError(f"a stray access outside `{root.name}`")
        if ((places[::width] + tensor.ctypes.data // tensor.itemsize) % width).any():
            raise MachineError(f"a misaligned access to `{root.name}`")
        if root.writable and not root.scope and op.kind != "update":
            if root.name not in block.shadows:
                block.shadows[root.name] = Shadow(root.name, size, block.clock_size)
            block.shadows[root.name].access(self.clock, places - low, lanes, write=op.kind == "store_global")
        lowest = tensor[(*(slice(None, None, -1 if reach < 0 else 1) for reach in reaches), ...)]
        return as_strided(lowest, (size,), (tensor.itemsize,)), places - low, chosen

    def on_load_global(self, op: Op, active: Mask, offsets: Any, mask: Any, fill: Any) -> Any:
        memory, places, chosen = self._global(op, active, offsets, mask)
        bits = np.broadcast_to(fill.view(memory.dtype)[:, None], chosen.shape).copy()
        bits[chosen] = memory[places]
        return from_bits(bits, op.result.dtype).reshape(WARP, *op.result.shape)

    def on_store_global(self, op: Op, active: Mask, offsets: Any, mask: Any, values: Any) -> None:
        memory, places, chosen = self._global(op, active, offsets, mask)
        bits = _chosen(values, chosen).view(memory.dtype)
        atomics.update(memory, [places], "add" if op.attrs["adds"] else "store", op.args[2].dtype, bits, bits)

    def on_prefetch_l2(self, op: PrefetchL2, active: Mask, offsets: Any, mask: Any) -> None:
        tensor = self.block.launch.tensors[op.root.name]
        places, chosen, _ = self._elements(op, active, offsets, mask, 1)
        addresses = tensor.ctypes.data + places[chosen] * tensor.itemsize
        low, high = np.lib.array_utils.byte_bounds(tensor)
        if ((addresses < low) | (addresses + op.nbytes > high)).any():
            raise MachineError(f"a stray prefetch outside `{op.root.name}`")
        if (addresses % 16).any():
            raise MachineError(f"a misaligned prefetch of `{op.root.name}`")

    def on_update(self, op: Op, active: Mask, places: Any, mask: Any, *operands: Any) -> Any:
        """To the race detector an atomic is a read: it conflicts with plain writes alone."""
        dtype = op.result.dtype
        if op.attrs["root"].array:
            addresses, chosen, lanes = self._elements(op, active, places, mask, 1)
            memory, index = self._shared(addresses[chosen], dtype, lanes)
        else:
            memory, index, chosen = self._global(op, active, places, mask)
        old, operands = (
            np.zeros(chosen.shape, memory.dtype),
            tuple(_chosen(x, chosen).view(memory.dtype) for x in operands),
        )
        old[chosen] = atomics.update(memory, [index], op.attrs["operation"], dtype, *operands)
        self.block.launch.events += 1
        return from_bits(old, dtype).reshape(WARP, *op.result.shape)

    def on_draw_number(self, op: Op, active: Mask, last: Any) -> Any:
        launch = self.block.launch
        turn, launch.turns = launch.turns, (launch.turns + 1) % (int(last[0]) + 1)
        return np.array([turn], np.uint32)

    def on_allocate(self, op: Op, active: Mask) -> None:
        array, dtype = op.attrs["root"].array, op.attrs["root"].dtype
        self.locals.setdefault(array, np.empty((WARP, math.prod(array.sizes)), dtype.numpy))[active] = 0

    def _local(self, op: Op, chosen: Mask, index: Any) -> tuple[Any, Any]:
        memory, index = self.locals[op.attrs["root"].array], in_lanes(index)[chosen]
        if ((index < 0) | (index >= memory.shape[1])).any():
            raise MachineError("a stray access to a local array")
        return memory, (LANES[chosen], index)

    def on_load_local(self, op: Op, active: Mask, index: Any, mask: Any) -> Any:
        (memory, places), result = self._local(op, active & mask, index), np.zeros(WARP, op.result.dtype.numpy)
        result[active & mask] = memory[places]
        return result

    def on_store_local(self, op: Op, active: Mask, index: Any, mask: Any, value: Any) -> None:
        memory, places = self._local(op, active & mask, index)
        memory[places] = in_lanes(value)[active & mask]

    def _shared(
        self,
        addresses: Any,
        dtype: DType,
        lanes: Any,
        *,
        write: bool = False,
        asynchronous: bool = False,
        align: int = 1,
        block: Block | None = None,
    ) -> tuple[Any, Any]:
        """Shared memory as elements of `dtype`, and the index into it. Vectors of `align` elements must be aligned."""
        block = block or self.block
        shared = block.shared
        if (
            (addresses < 0).any()
            or (addresses >= len(shared)).any()
            or (addresses[..., ::align] % (align * dtype.size)).any()
        ):
            raise MachineError("a stray or misaligned access to shared memory")
        places = addresses[..., None] + np.arange(dtype.size)
        block.shared_shadow.access(
            self.clock, places, np.asarray(lanes)[..., None], write=write, asynchronous=asynchronous
        )
        return shared.view(f"u{dtype.size}"), addresses // dtype.size

    def _read_shared(self, addresses: Any, dtype: DType, lanes: Any = WHOLE_WARP, align: int = 1) -> Any:
        memory, index = self._shared(addresses, dtype, lanes, align=align)
        return from_bits(memory[index], dtype)

    def on_load_shared(self, op: Op, active: Mask, addresses: Any, mask: Any) -> Any:
        dtype = op.result.dtype
        places, chosen, lanes = self._elements(op, active, addresses, mask, dtype.size)
        result = np.zeros(chosen.shape, dtype.numpy)
        result[chosen] = self._read_shared(places[chosen], dtype, lanes, op.attrs["width"])
        return result.reshape(WARP, *op.result.shape)

    def on_store_shared(self, op: Op, active: Mask, addresses: Any, mask: Any, values: Any) -> None:
        dtype = op.args[2].dtype
        places, chosen, lanes = self._elements(op, active, addresses, mask, dtype.size)
        memory, index = self._shared(places[chosen], dtype, lanes, write=True, align=op.attrs["width"])
        memory[index] = _chosen(values, chosen).view(memory.dtype)

    def on_report(self, op: Op, active: Mask, failed: Any, *numbers: Any) -> None:
        launch = self.block.launch
        if launch.failure is None and (active & failed).any():
            block, *rest = (scalar(number, active & failed) for number in numbers)
            launch.failure = Failure(op.attrs["site"], block, tuple(rest))

    def on_launch_faulted(self, op: Op, active: Mask) -> Any:
        return np.array([self.block.launch.failure is not None])

    def on_record(self, op: Op, active: Mask, mask: Any, block: Any, sequence: Any, positions: Any, bits: Any) -> None:
        for lane in np.flatnonzero(active & mask):
            head = int(in_lanes(block)[lane]), int(in_lanes(sequence)[lane]), op.attrs["message"]
            columns = (in_lanes(expand(array, 1))[lane].tolist() for array in (positions, bits))
            self.block.launch.records += [(*head, *pair) for pair in zip(*columns, strict=True)]


def in_lanes(array: Any) -> Any:
    return np.broadcast_to(array, (WARP, *array.shape[1:]))


def _chosen(values: Any, chosen: Any) -> Any:
    return np.broadcast_to(expand(values, 1), chosen.shape)[chosen]


def scalar(array: Any, active: Mask) -> int:
    return int(in_lanes(array)[active.argmax()])


def require_converged(op: Op, active: Mask) -> None:
    if not active.all():
        raise MachineError(f"only some lanes of a warp reach a `{op.kind}`")

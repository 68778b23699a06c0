"""Runs a thread program as a GPU would, one generator for each warp, and stops at a race or a deadlock.

It is slow, and meant for tests on small shapes.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.dtypes import DType
from tilewright.ir.core import Op
from tilewright.ir.evaluate import expand
from tilewright.ir.program import Argument, Array
from tilewright.ir.threads import BLOCK, WARP, ThreadProgram
from tilewright.simulator import atomics, matrices
from tilewright.simulator.blocks import Failure
from tilewright.simulator.groups import Groups
from tilewright.simulator.interpreter import Mask, from_bits
from tilewright.simulator.races import WHOLE_WARP, Clock, MachineError, Shadow
from tilewright.simulator.stretches import Flattened

_LANES = np.arange(WARP)
Waiting = Generator[None, None, Any]


@dataclass
class Launch:
    """One launch, and what it reported. `tensors` are NumPy arrays of raw unsigned bits."""

    lowered: ThreadProgram
    tensors: dict[str, Any]
    argument: Callable[[Argument], Any]
    blocks: int
    failure: Failure | None = None
    records: list[tuple[int, ...]] = field(default_factory=list)

    def run(self) -> None:
        code = Flattened(self.lowered.program.body)
        with np.errstate(all="ignore"):
            for number in range(self.blocks):
                _Block(self, number).run(code)


@dataclass
class _Barrier:
    """A phase ends when `count` have arrived and no bytes are outstanding; waiters then learn what they all did."""

    count: int
    arrived: int = 0
    outstanding: int = 0
    phase: int = 0
    gathered: Any = 0
    published: Any = 0
    votes: list[bool] = field(default_factory=lambda: [False])

    def update(self, clock: Any, arrivals: int, nbytes: int = 0) -> None:
        self.gathered = np.maximum(self.gathered, clock)
        self.arrived, self.outstanding = self.arrived + arrivals, self.outstanding + nbytes
        if self.arrived > self.count:
            raise MachineError("a barrier got more arrivals than it expects")
        if self.arrived == self.count and not self.outstanding:
            self.arrived, self.phase, self.published = 0, self.phase + 1, self.gathered
            self.votes.append(False)


class _Block:
    def __init__(self, launch: Launch, number: int) -> None:
        self.launch, self.number, self.warps = launch, number, -(-launch.lowered.threads // WARP)
        self.shared = np.full(launch.lowered.shared_bytes, 0xFF, np.uint8)
        self.shadows = {"": Shadow("shared memory", len(self.shared), self.warps)}
        self.barriers: dict[Any, _Barrier] = {}
        self.events = 0

    def run(self, code: Flattened) -> None:
        running = [_Warp(self, code, number).run() for number in range(self.warps)]
        while running:
            before = self.events, len(running)
            running = [warp for warp in running if next(warp, StopIteration) is None]
            if (self.events, len(running)) == before:
                raise MachineError("deadlock: every warp waits")


class _Warp(Groups):
    patience = 2 * WARP  # more than a warp's own compare-and-swap loop needs

    def __init__(self, block: _Block, code: Flattened, number: int) -> None:
        super().__init__(code, block.launch.argument, number * WARP + _LANES < block.launch.lowered.threads, WARP)
        self.block, self.number, self.clock = block, number, Clock(number, block.warps)
        self.locals: dict[Array, Any] = {}
        self.in_flight: deque[list[Any]] = deque()  # for each wgmma group, the addresses that it reads

    def on_hardware(self, op: Op, active: Mask) -> Any:
        known = {"thread": self.number * WARP + _LANES, "warp": [self.number]}
        known |= {"block": [self.block.number], "blocks": [self.block.launch.blocks]}
        return np.array(known[op.attrs["register"]], op.result.dtype.numpy)

    def on_variable(self, op: Op, active: Mask, value: Any) -> Any:
        return value

    on_get = on_variable

    def on_set(self, op: Op, active: Mask, old: Any, new: Any) -> None:
        self.values[op.args[0]] = np.where(active, new, old)

    def on_shuffle_xor(self, op: Op, active: Mask, value: Any) -> Any:
        _converged(op, active)
        return _lanes(value)[_LANES ^ op.attrs["mask"]]

    def on_barrier(self, op: Op, active: Mask, flag: Any = False) -> Waiting:
        _converged(op, active)
        return self._meet(op.attrs["threads"] // WARP, flag)

    on_barrier_any = on_barrier

    def on_sync(self, op: Op, active: Mask) -> Waiting | None:
        self.require_members(op, active)
        if op.attrs["size"] == BLOCK:
            return self._meet(self.block.warps, False)
        group, whole = np.append(_LANES // op.attrs["size"], 0), op.attrs["size"] == WARP
        here = np.append(active, whole)
        self.clock.tick(whole or (group[:, None] == group) & here[:, None] & here)
        return None

    def on_vote(self, op: Op, active: Mask, flags: Any) -> Waiting:
        ballot = super().on_vote(op, active, flags)
        if op.attrs["size"] == BLOCK:
            ballot = (yield from self._meet(self.block.warps, ballot)).astype(np.uint32)
        return ballot

    def _meet(self, count: int, flag: Any) -> Waiting:
        """Wait for `count` warps, and give whether any had the flag."""
        barrier = self.block.barriers.setdefault((count, self.number // count), _Barrier(count))
        phase = barrier.phase
        barrier.votes[phase] |= bool(np.any(flag))
        self._signal(barrier, 1)
        yield from self._await(barrier, lambda: barrier.phase != phase)
        return np.array([barrier.votes[phase]])

    def _signal(self, barrier: _Barrier, arrivals: int, nbytes: int = 0) -> None:
        barrier.update(self.clock.times, arrivals, nbytes)
        self.clock.tick()
        self.block.events += 1

    def _await(self, barrier: _Barrier, is_over: Callable[[], bool]) -> Waiting:
        while not is_over():
            yield
        self.clock.times = np.maximum(self.clock.times, barrier.published)
        self.block.events += 1

    def _elements(self, op: Op, active: Mask, starts: Any, mask: Any, stride: int) -> tuple[Any, Any, Any]:
        """For each register that an access moves: its place, whether it takes part, and its lane."""
        width = op.attrs.get("width", 1)
        starts = _lanes(expand(starts, 1))
        chosen = np.repeat(np.broadcast_to(active[:, None] & expand(mask, 1), starts.shape), width, axis=1)
        places = (starts[:, :, None] + stride * np.arange(width)).reshape(WARP, -1)
        return places, chosen, np.broadcast_to(_LANES[:, None], chosen.shape)[chosen]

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
                block.shadows[root.name] = Shadow(root.name, size, block.warps)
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
        self.block.events += 1
        return from_bits(old, dtype).reshape(WARP, *op.result.shape)

    def on_take_turn(self, op: Op, active: Mask, last: Any) -> Any:
        return np.array([self.block.number], np.uint32)

    def on_allocate(self, op: Op, active: Mask) -> None:
        array, dtype = op.attrs["root"].array, op.attrs["root"].dtype
        self.locals.setdefault(array, np.empty((WARP, math.prod(array.sizes)), dtype.numpy))[active] = 0

    def _local(self, op: Op, chosen: Mask, index: Any) -> tuple[Any, Any]:
        memory, index = self.locals[op.attrs["root"].array], _lanes(index)[chosen]
        if ((index < 0) | (index >= memory.shape[1])).any():
            raise MachineError("a stray access to a local array")
        return memory, (_LANES[chosen], index)

    def on_load_local(self, op: Op, active: Mask, index: Any, mask: Any) -> Any:
        (memory, places), result = self._local(op, active & mask, index), np.zeros(WARP, op.result.dtype.numpy)
        result[active & mask] = memory[places]
        return result

    def on_store_local(self, op: Op, active: Mask, index: Any, mask: Any, value: Any) -> None:
        memory, places = self._local(op, active & mask, index)
        memory[places] = _lanes(value)[active & mask]

    def _shared(
        self, addresses: Any, dtype: DType, lanes: Any, *, write: bool = False, align: int = 1
    ) -> tuple[Any, Any]:
        """Shared memory as elements of `dtype`, and the index into it. Vectors of `align` elements must be aligned."""
        shared = self.block.shared
        if (
            (addresses < 0).any()
            or (addresses >= len(shared)).any()
            or (addresses[..., ::align] % (align * dtype.size)).any()
        ):
            raise MachineError("a stray or misaligned access to shared memory")
        places = addresses[..., None] + np.arange(dtype.size)
        self.block.shadows[""].access(self.clock, places, np.asarray(lanes)[..., None], write=write)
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

    def on_load_matrices(self, op: Op, active: Mask, addresses: Any) -> Any:
        _converged(op, active)
        dtype, count = op.result.dtype, op.attrs["count"]
        rows = _lanes(expand(addresses, 1)).T[:, : 8 * count].reshape(-1, 8, 1)
        loaded = self._read_shared(rows + np.arange(0, 16, dtype.size), dtype, align=16 // dtype.size)
        loaded = loaded.transpose(0, 2, 1) if op.attrs["transposed"] else loaded
        return loaded.reshape(len(rows), WARP, -1).transpose(1, 0, 2).reshape(WARP, *op.result.shape)

    def on_mma(self, op: Op, active: Mask, left: Any, right: Any, total: Any) -> Any:
        _converged(op, active)
        a_places, b_places = matrices.left_fragment(left.itemsize), matrices.right_fragment(left.itemsize)
        left, right = (_lanes(x).reshape(WARP, -1, p[0].shape[1]) for x, p in ((left, a_places), (right, b_places)))
        products = [
            (matrices.assemble(left[:, a], a_places) @ matrices.assemble(right[:, b], b_places))[
                matrices.result_fragment(8)
            ]
            for a, b in op.attrs["fragments"]
        ]
        return total + np.concatenate(products, axis=1).astype(total.dtype)

    def on_wgmma(self, op: Op, active: Mask, total: Any, left: Any, right: Any) -> Any:
        _converged(op, active)
        product, reads = op.attrs["product"], []
        size, total = product.dtype.size, _lanes(total).copy()

        def operand(start: int, described: Any, outer: Any) -> Any:
            reads.append(matrices.operand_addresses(start, described, outer, size))
            return self._read_shared(reads[-1], product.dtype).astype(np.float64)

        for step in product.steps:
            if product.left is None:
                a = matrices.assemble(_lanes(left)[:, step.left :][:, : 16 // size], matrices.left_fragment(size))
            else:
                a = operand(left[0] + step.left, product.left, self.number % 4 * 16 + np.arange(16))
            b = operand(right[0] + step.right, product.right, np.arange(product.columns))
            share = (a @ b.T)[matrices.result_fragment(product.columns)]
            total[:, step.accumulator : step.accumulator + product.columns // 2] += share.astype(total.dtype)
        self.in_flight.append([(where, product.dtype, self.block.shadows[""].written[where]) for where in reads])
        return total

    def on_wgmma_wait(self, op: Op, active: Mask, *values: Any) -> list[Any]:
        while len(self.in_flight) > op.attrs["pending"]:
            for addresses, dtype, version in self.in_flight.popleft():  # it may have been reading until now
                if (self.block.shadows[""].written[addresses] != version).any():
                    raise MachineError("race: shared memory was overwritten while a wgmma was reading it")
                self._read_shared(addresses, dtype)
        return list(values)

    def on_proxy_fence(self, op: Op, active: Mask) -> None:
        pass

    on_set_registers = on_proxy_fence

    def _mbarrier(self, address: Any, active: Mask) -> _Barrier:
        return self.block.barriers[_scalar(address, active)]

    def on_mbarrier_init(self, op: Op, active: Mask, address: Any) -> None:
        self.block.barriers[_scalar(address, active)] = _Barrier(op.attrs["count"])

    def on_mbarrier_expect(self, op: Op, active: Mask, address: Any) -> None:
        self._signal(self._mbarrier(address, active), int(active.sum()), op.attrs["bytes"])

    def on_mbarrier_arrive(self, op: Op, active: Mask, address: Any, mask: Any) -> None:
        if (active & mask).any():
            self._signal(self._mbarrier(address, active), int((active & mask).sum()))

    def on_mbarrier_wait(self, op: Op, active: Mask, address: Any, parity: Any) -> Waiting:
        barrier = self._mbarrier(address, active)
        yield from self._await(barrier, lambda: barrier.phase % 2 != _scalar(parity, active))

    def on_tma_load(self, op: Op, active: Mask, address: Any, barrier: Any, *coordinates: Any) -> None:
        launch, start = self.block.launch, _scalar(address, active)
        recipe = launch.lowered.maps[op.attrs["map"]]
        tensor, dtype = (
            launch.tensors[recipe.root].transpose(recipe.axes[::-1]),
            launch.lowered.program.roots[recipe.root].dtype,
        )
        origin = [_scalar(coordinate, active) for coordinate in reversed(coordinates)]
        if origin[-1] * dtype.size % 16 or start % (8 * recipe.swizzle):
            raise MachineError("a misaligned TMA copy")
        index = np.indices(recipe.box[::-1]).reshape(len(origin), -1) + np.array(origin)[:, None]
        inside = ((index >= 0) & (index < np.array(tensor.shape)[:, None])).all(axis=0)
        places = matrices.swizzle(start + np.arange(len(inside)) * dtype.size, recipe.swizzle)
        memory, where = self._shared(places, dtype, WHOLE_WARP, write=True)
        memory[where] = np.where(inside, tensor[tuple(index * inside)], 0)
        self._signal(self._mbarrier(barrier, active), 0, -len(inside) * dtype.size)

    def on_report(self, op: Op, active: Mask, failed: Any, *numbers: Any) -> None:
        launch = self.block.launch
        if launch.failure is None and (active & failed).any():
            launch.failure = Failure(op.attrs["site"], *(_scalar(number, active & failed) for number in numbers))

    def on_launch_faulted(self, op: Op, active: Mask) -> Any:
        return np.array([self.block.launch.failure is not None])

    def on_record(self, op: Op, active: Mask, mask: Any, block: Any, sequence: Any, positions: Any, bits: Any) -> None:
        for lane in np.flatnonzero(active & mask):
            head = int(_lanes(block)[lane]), int(_lanes(sequence)[lane]), op.attrs["message"]
            columns = (_lanes(expand(array, 1))[lane].tolist() for array in (positions, bits))
            self.block.launch.records += [(*head, *pair) for pair in zip(*columns, strict=True)]


def _lanes(array: Any) -> Any:
    return np.broadcast_to(array, (WARP, *array.shape[1:]))


def _chosen(values: Any, chosen: Any) -> Any:
    return np.broadcast_to(expand(values, 1), chosen.shape)[chosen]


def _scalar(array: Any, active: Mask) -> int:
    return int(_lanes(array)[active.argmax()])


def _converged(op: Op, active: Mask) -> None:
    if not active.all():
        raise MachineError(f"only some lanes of a warp reach a `{op.kind}`")

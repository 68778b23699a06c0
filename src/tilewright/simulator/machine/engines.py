"""Runs a lowered kernel as a GPU would, one generator for each warp, and stops at a race or a deadlock.

It adds the tensor cores and the copy engine to a warp. An asynchronous operation holds its memory from the moment that
it is issued, and ends only when a warp waits for it. It is slow, and meant for tests on small shapes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.ir.core import Op
from tilewright.ir.evaluate import expand
from tilewright.ir.ops.engines import ProxyFence
from tilewright.ir.threads import WARP, WARPGROUP
from tilewright.simulator.interpreter import Mask, from_bits
from tilewright.simulator.machine import matrices
from tilewright.simulator.machine.hardware import Barrier, Block, Launch
from tilewright.simulator.machine.races import WHOLE_WARP, MachineError
from tilewright.simulator.machine.warps import Waiting, Warp, in_lanes, require_converged, scalar
from tilewright.simulator.stretches import Flattened

Finish = Callable[[], Any]  # ends an asynchronous operation


def run_launch(launch: Launch) -> None:
    code, size = Flattened(launch.lowered.program.body), launch.lowered.cluster
    for first in range(0, launch.blocks, size):
        cluster: list[Block] = []
        cluster += [Block(launch, first + rank, cluster) for rank in range(size)]
        running = [_Engines(block, code, number).run() for block in cluster for number in range(block.warps)]
        while running:
            before = launch.events, len(running)
            with np.errstate(all="ignore"):
                running = [warp for warp in running if next(warp, StopIteration) is None]
            if (launch.events, len(running)) == before:
                raise MachineError("deadlock: every warp waits")
        if any(block.shared_shadow.in_flight.any() for block in cluster):
            raise MachineError("a block ended while a copy to its shared memory was in flight")
    if launch.turns:
        raise MachineError("the launch did not leave its counter at zero")


class _Engines(Warp):
    def __init__(self, block: Block, code: Flattened, number: int) -> None:
        super().__init__(block, code, number)
        self._products: deque[list[Finish]] = deque()
        self._stores: deque[list[Finish]] = deque()
        self._initialised: list[Barrier] = []

    def run(self) -> Waiting:
        yield from super().run()
        if self._stores:
            raise MachineError("a warp ended while the copy engine was still reading its shared memory")

    def on_load_matrices(self, op: Op, active: Mask, addresses: Any) -> Any:
        require_converged(op, active)
        dtype = op.result.dtype
        return self._read_shared(self._matrix_places(op, addresses, dtype), dtype).reshape(WARP, *op.result.shape)

    def on_store_matrices(self, op: Op, active: Mask, addresses: Any, values: Any) -> None:
        require_converged(op, active)
        dtype = op.args[1].dtype
        memory, index = self._shared(self._matrix_places(op, addresses, dtype), dtype, WHOLE_WARP, write=True)
        memory[index] = in_lanes(expand(values, 1)).view(memory.dtype)

    def _matrix_places(self, op: Op, addresses: Any, dtype: DType) -> Any:
        """The address of each lane's registers, in matrices of eight rows that the lanes name in turn."""
        rows = in_lanes(expand(addresses, 1)).T[:, : 8 * op.attrs["count"]].reshape(-1, 8, 1)
        if (rows % 16).any():
            raise MachineError("a misaligned row of a matrix")
        places = rows + np.arange(0, 16, dtype.size)
        places = places.transpose(0, 2, 1) if op.attrs["transposed"] else places
        return places.reshape(len(rows), WARP, -1).transpose(1, 0, 2).reshape(WARP, -1)

    def on_mma(self, op: Op, active: Mask, left: Any, right: Any, total: Any) -> Any:
        require_converged(op, active)
        a_places, b_places = matrices.left_fragment(left.itemsize), matrices.right_fragment(left.itemsize)
        left, right = (in_lanes(x).reshape(WARP, -1, p[0].shape[1]) for x, p in ((left, a_places), (right, b_places)))
        products = [
            (matrices.assemble(left[:, a], a_places) @ matrices.assemble(right[:, b], b_places))[
                matrices.result_fragment(8)
            ]
            for a, b in op.attrs["fragments"]
        ]
        return total + np.concatenate(products, axis=1).astype(total.dtype)

    def on_wgmma(self, op: Op, active: Mask, total: Any, left: Any, right: Any) -> Any:
        require_converged(op, active)
        product, reads = op.attrs["product"], []
        size, total = product.dtype.size, in_lanes(total) * (not product.from_zero)

        def operand(start: int, described: Any, outer: Any) -> Any:
            reads.append(matrices.operand_addresses(start, described, outer, size))
            return self._engine_read(reads[-1], product.dtype).astype(np.float64)

        for step in product.steps:
            if product.left is None:
                a = matrices.assemble(in_lanes(left)[:, step.left :][:, : 16 // size], matrices.left_fragment(size))
            else:
                a = operand(left[0] + step.left, product.left, self.number % 4 * 16 + np.arange(16))
            b = operand(right[0] + step.right, product.right, np.arange(product.columns))
            share = (a @ b.T)[matrices.result_fragment(product.columns)]
            if product.subtracts:
                share = -share
            total[:, step.accumulator : step.accumulator + product.columns // 2] += share.astype(total.dtype)
        self._products.append([self._start_reading(where, product.dtype) for where in reads])
        return total

    def on_wgmma_wait(self, op: Op, active: Mask, *values: Any) -> list[Any]:
        _finish(self._products, op.attrs["pending"])
        return list(values)

    def _engine_read(self, addresses: Any, dtype: DType) -> Any:
        memory, index = self._shared(addresses, dtype, WHOLE_WARP, asynchronous=True)
        return from_bits(memory[index], dtype)

    def _start_reading(self, addresses: Any, dtype: DType) -> Finish:
        """The function that comes back reads the memory, which must not have changed."""
        written = self.block.shared_shadow.written
        version = written[addresses]

        def finish() -> Any:
            if (written[addresses] != version).any():
                raise MachineError("race: shared memory was overwritten while an engine was reading it")
            return self._engine_read(addresses, dtype)

        return finish

    def on_proxy_fence(self, op: ProxyFence, active: Mask) -> None:
        if op.of_global:
            return
        while self._initialised:
            self._initialised.pop().is_fenced = True
        if active.all():  # the clocks cannot tell one lane's fence from another's
            self.clock.fence()

    def on_set_registers(self, op: Op, active: Mask) -> None:
        pass

    on_await_earlier_launch = on_set_registers

    def _mbarrier(self, address: Any, active: Mask) -> Barrier:
        return self.block.barriers[scalar(address, active)]

    def on_mbarrier_init(self, op: Op, active: Mask, address: Any) -> None:
        self.block.barriers[scalar(address, active)] = barrier = Barrier(op.attrs["count"])
        self._initialised.append(barrier)

    def on_mbarrier_expect(self, op: Op, active: Mask, address: Any) -> None:
        self._signal(self._mbarrier(address, active), int(active.sum()), op.attrs["nbytes"])

    def on_mbarrier_arrive(self, op: Op, active: Mask, address: Any, mask: Any) -> None:
        if (active & mask).any():
            self._signal(self._mbarrier(address, active), int((active & mask).sum()))

    def on_mbarrier_wait(self, op: Op, active: Mask, address: Any, parity: Any) -> Waiting:
        barrier = self._mbarrier(address, active)

        def is_over() -> bool:
            return barrier.phase % 2 != scalar(parity, active)

        while not is_over():
            self.block.launch.events += bool(barrier.copies)
            yield  # the other warps go first, as far as they can without these copies
            while barrier.copies and not is_over():
                barrier.copies.pop()()
        yield from self._await(barrier, is_over)

    def on_mbarrier_arrive_in(self, op: Op, active: Mask, address: Any, mask: Any, ranks: Any) -> None:
        for rank in in_lanes(ranks)[active & mask]:
            self._signal(self.block.cluster[rank].barriers[scalar(address, active)], 1)

    def on_cluster_barrier(self, op: Op, active: Mask) -> Waiting:
        require_converged(op, active)
        return self._pass(self.block.cluster[0].barriers.setdefault("cluster", Barrier(self.block.clock_size)))

    def _baton(self, warpgroup: Any) -> Barrier:
        return self.block.barriers.setdefault(("baton", int(warpgroup[0])), Barrier(2 * WARPGROUP // WARP))

    def on_ping_pong_wait(self, op: Op, active: Mask, warpgroup: Any) -> Waiting:
        return self._pass(self._baton(warpgroup))

    def on_ping_pong_signal(self, op: Op, active: Mask, warpgroup: Any) -> None:
        self._signal(self._baton(warpgroup), 1)

    def _box(
        self, op: Op, active: Mask, address: Any, coordinates: tuple[Any, ...]
    ) -> tuple[Any, Any, Any, Any, DType]:
        """The tensor, and for each element of a box: its index, whether that exists, and its address."""
        launch, start = self.block.launch, scalar(address, active)
        recipe = launch.lowered.maps[op.attrs["map"]]
        tensor, dtype = (
            launch.tensors[recipe.root].transpose(recipe.axes[::-1]),
            launch.lowered.program.roots[recipe.root].dtype,
        )
        origin = [scalar(coordinate, active) for coordinate in reversed(coordinates)]
        if origin[-1] * dtype.size % 16 or start % (8 * recipe.swizzle):
            raise MachineError("a misaligned TMA copy")
        index = np.indices(recipe.box[::-1]).reshape(len(origin), -1) + np.array(origin)[:, None]
        inside = ((index >= 0) & (index < np.array(tensor.shape)[:, None])).all(axis=0)
        return (
            tensor,
            index,
            inside,
            matrices.swizzle(start + np.arange(len(inside)) * dtype.size, recipe.swizzle),
            dtype,
        )

    def on_tma_load(self, op: Op, active: Mask, address: Any, barrier: Any, receivers: Any, *coordinates: Any) -> None:
        tensor, index, inside, places, dtype = self._box(op, active, address, coordinates)
        ranks = scalar(receivers, active) or 1 << self.block.rank
        box = np.where(inside, tensor[tuple(index * inside)], 0)
        for block in self.block.cluster:
            if ranks >> block.rank & 1:
                self._start_copy(box, dtype, block, places, block.barriers[scalar(barrier, active)])

    def _start_copy(self, box: Any, dtype: DType, block: Block, places: Any, barrier: Barrier) -> None:
        if not barrier.is_fenced:
            raise MachineError("race: a copy completes on a barrier that was initialised with no proxy fence")
        memory, index = self._shared(places, dtype, WHOLE_WARP, write=True, asynchronous=True, block=block)
        in_flight, seen = block.shared_shadow.in_flight.reshape(-1, dtype.size), self.clock.seen.copy()
        in_flight[index] = True
        self.clock.tick()

        def land() -> None:
            memory[index], in_flight[index] = box, False
            barrier.update(seen, 0, -len(box) * dtype.size)
            block.launch.events += 1

        barrier.copies.append(land)
        block.launch.events += 1

    def on_tma_store(self, op: Op, active: Mask, address: Any, mask: Any, *coordinates: Any) -> None:
        tensor, index, inside, places, dtype = self._box(op, active & mask, address, coordinates)
        if tensor.shape[-1] * dtype.size % 16:
            raise MachineError("a TMA store may write past the end of a row")
        self._engine_read(places, dtype)
        read = self._start_reading(places, dtype)

        def land() -> None:
            tensor[tuple(index[:, inside])] = read().view(tensor.dtype)[inside]

        self._stores.append([land])

    def on_tma_store_wait(self, op: Op, active: Mask, mask: Any) -> None:
        _finish(self._stores, op.attrs["pending"])


def _finish(groups: deque[list[Finish]], pending: int) -> None:
    """End the oldest groups of operations, until `pending` are left."""
    while len(groups) > pending:
        for finish in groups.popleft():
            finish()

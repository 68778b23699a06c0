"""Runs a lowered kernel as a GPU would, one generator for each warp, and stops at a race or a deadlock.

It adds the tensor cores and the copy engine to a warp. It is slow, and meant for tests on small shapes.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.ir.core import Op
from tilewright.ir.evaluate import expand
from tilewright.ir.threads import WARP, WARPGROUP
from tilewright.simulator import matrices
from tilewright.simulator.hardware import Barrier, Block, Launch
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.races import WHOLE_WARP, MachineError
from tilewright.simulator.stretches import Flattened
from tilewright.simulator.warps import Waiting, Warp, in_lanes, require_converged, scalar

Reading = tuple[Any, DType, Any]  # the addresses, their type, and when each was last written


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
    if launch.turns:
        raise MachineError("the launch did not leave its counter at zero")


class _Engines(Warp):
    def __init__(self, block: Block, code: Flattened, number: int) -> None:
        super().__init__(block, code, number)
        self._products: deque[list[Reading]] = deque()
        self._stores: deque[list[Reading]] = deque()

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
            return self._read_shared(reads[-1], product.dtype).astype(np.float64)

        for step in product.steps:
            if product.left is None:
                a = matrices.assemble(in_lanes(left)[:, step.left :][:, : 16 // size], matrices.left_fragment(size))
            else:
                a = operand(left[0] + step.left, product.left, self.number % 4 * 16 + np.arange(16))
            b = operand(right[0] + step.right, product.right, np.arange(product.columns))
            share = (a @ b.T)[matrices.result_fragment(product.columns)]
            total[:, step.accumulator : step.accumulator + product.columns // 2] += share.astype(total.dtype)
        self._products.append([self._start_reading(where, product.dtype) for where in reads])
        return total

    def on_wgmma_wait(self, op: Op, active: Mask, *values: Any) -> list[Any]:
        self._finish_reading(self._products, op.attrs["pending"])
        return list(values)

    def _start_reading(self, addresses: Any, dtype: DType) -> Reading:
        return addresses, dtype, self.block.shadows[""].written[addresses]

    def _finish_reading(self, groups: deque[list[Reading]], pending: int) -> None:
        while len(groups) > pending:
            for addresses, dtype, version in groups.popleft():  # it may have been reading until now
                if (self.block.shadows[""].written[addresses] != version).any():
                    raise MachineError("race: shared memory was overwritten while an engine was reading it")
                self._read_shared(addresses, dtype)

    def on_proxy_fence(self, op: Op, active: Mask) -> None:
        pass

    on_set_registers = on_await_earlier_launch = on_proxy_fence

    def _mbarrier(self, address: Any, active: Mask) -> Barrier:
        return self.block.barriers[scalar(address, active)]

    def on_mbarrier_init(self, op: Op, active: Mask, address: Any) -> None:
        self.block.barriers[scalar(address, active)] = Barrier(op.attrs["count"])

    def on_mbarrier_expect(self, op: Op, active: Mask, address: Any) -> None:
        self._signal(self._mbarrier(address, active), int(active.sum()), op.attrs["bytes"])

    def on_mbarrier_arrive(self, op: Op, active: Mask, address: Any, mask: Any) -> None:
        if (active & mask).any():
            self._signal(self._mbarrier(address, active), int((active & mask).sum()))

    def on_mbarrier_wait(self, op: Op, active: Mask, address: Any, parity: Any) -> Waiting:
        barrier = self._mbarrier(address, active)
        yield from self._await(barrier, lambda: barrier.phase % 2 != scalar(parity, active))

    def on_mbarrier_arrive_in(self, op: Op, active: Mask, address: Any, mask: Any, ranks: Any) -> None:
        for rank in in_lanes(ranks)[active & mask]:
            self._signal(self.block.cluster[rank].barriers[scalar(address, active)], 1)

    def on_cluster_barrier(self, op: Op, active: Mask) -> Waiting:
        require_converged(op, active)
        return self._pass(self.block.cluster[0].barriers.setdefault("cluster", Barrier(self.block.clock_size)))

    def _baton(self, warpgroup: Any) -> Barrier:
        return self.block.barriers.setdefault(("baton", int(warpgroup[0])), Barrier(2 * WARPGROUP // WARP))

    def on_baton_take(self, op: Op, active: Mask, warpgroup: Any) -> Waiting:
        return self._pass(self._baton(warpgroup))

    def on_baton_give(self, op: Op, active: Mask, warpgroup: Any) -> None:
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
        blocks = [block for block in self.block.cluster if ranks >> block.rank & 1]
        for block in blocks:
            memory, where = self._shared(places, dtype, WHOLE_WARP, write=True, block=block)
            memory[where] = np.where(inside, tensor[tuple(index * inside)], 0)
            self._signal(block.barriers[scalar(barrier, active)], 0, -len(inside) * dtype.size)

    def on_tma_store(self, op: Op, active: Mask, address: Any, mask: Any, *coordinates: Any) -> None:
        tensor, index, inside, places, dtype = self._box(op, active & mask, address, coordinates)
        if tensor.shape[-1] * dtype.size % 16:
            raise MachineError("a TMA store may write past the end of a row")
        tensor[tuple(index[:, inside])] = self._read_shared(places, dtype).view(tensor.dtype)[inside]
        self._stores.append([self._start_reading(places, dtype)])

    def on_tma_store_wait(self, op: Op, active: Mask, mask: Any) -> None:
        self._finish_reading(self._stores, op.attrs["pending"])

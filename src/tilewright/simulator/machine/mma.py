"""A simulated warp's tensor cores: `ldmatrix` and `stmatrix`, `mma.sync`, and its quarter of a `wgmma`."""

from __future__ import annotations

import numpy as np

from tilewright.dtypes import DType
from tilewright.ir.core import Value
from tilewright.ir.ops.engines import Mma, SharedOperand, Wgmma, WgmmaWait
from tilewright.ir.ops.threads import LoadMatrices, StoreMatrices
from tilewright.ir.threads import WARP, WARPGROUP
from tilewright.simulator.control_flow import ControlFlowGraph
from tilewright.simulator.errors import MachineError
from tilewright.simulator.interpreter import Mask, from_bits
from tilewright.simulator.machine import fragments
from tilewright.simulator.machine.asynchronous import AsyncRead, CommitGroups, ResultsInFlight
from tilewright.simulator.machine.hardware import Block
from tilewright.simulator.machine.memory import Memory
from tilewright.simulator.machine.warp import require_converged

_ROWS_PER_WARP = 16
_MATRIX_ROWS = 8  # in one matrix of `ldmatrix`
_MATRIX_ROW_BYTES = 16


class TensorCores(Memory):
    def __init__(self, block: Block, graph: ControlFlowGraph, number: int) -> None:
        super().__init__(block, graph, number)
        self._products, self._in_flight = CommitGroups(), ResultsInFlight()

    def on_load_matrices(self, op: LoadMatrices, active: Mask) -> np.ndarray:
        require_converged(op, active)
        dtype = op.result.dtype
        memory, index = self.locate_shared(self._matrix_addresses(op, dtype), dtype)
        return from_bits(memory[index], dtype).reshape(WARP, *op.result.shape)

    def on_store_matrices(self, op: StoreMatrices, active: Mask) -> None:
        require_converged(op, active)
        dtype = op.values.dtype
        memory, index = self.locate_shared(self._matrix_addresses(op, dtype), dtype, write=True)
        memory[index] = self.registers(op.values).view(memory.dtype)

    def _matrix_addresses(self, op: LoadMatrices | StoreMatrices, dtype: DType) -> np.ndarray:
        """Return the address of each lane's registers. The first lanes each name one row of a matrix."""
        row_starts = self.registers(op.addresses).T[:, : _MATRIX_ROWS * op.count].reshape(-1, _MATRIX_ROWS, 1)
        if (row_starts % _MATRIX_ROW_BYTES).any():
            raise MachineError("a misaligned row of a matrix")
        matrices = row_starts + np.arange(0, _MATRIX_ROW_BYTES, dtype.size)
        if op.transposed:
            matrices = matrices.transpose(0, 2, 1)
        # Each matrix is dealt out in row-major order, a word to a lane.
        return matrices.reshape(len(matrices), WARP, -1).transpose(1, 0, 2).reshape(WARP, -1)

    def on_mma(self, op: Mma, active: Mask) -> np.ndarray:
        require_converged(op, active)
        left, right, own = fragments.mma_fragments(op.instruction, op.left.dtype.size)
        lefts, rights = self._matrices(op.left, left), self._matrices(op.right, right)
        products = [
            (lefts[pair[0]] @ rights[pair[1]])[own] if pair else np.zeros(own[0].shape) for pair in op.fragments
        ]
        total = self.values[op.accumulator]
        return total + np.concatenate(products, axis=1).astype(total.dtype)

    def _matrices(self, value: Value, fragment: fragments.Fragment) -> list[np.ndarray]:
        """Assemble the matrices that consecutive runs of registers hold."""
        count = fragment[0].shape[1]
        registers = self.registers(value)
        return [fragments.assemble(registers[:, i : i + count], fragment) for i in range(0, value.size, count)]

    def on_wgmma(self, op: Wgmma, active: Mask) -> np.ndarray:
        require_converged(op, active)
        group = op.product
        dtype = group.dtype
        reads = []

        def read_operand(
            address: Value, offset: int, operand: SharedOperand, outer: np.ndarray, dtype: DType
        ) -> np.ndarray:
            start = self.scalar(address, active) + offset
            read = AsyncRead(self, fragments.operand_addresses(start, operand, outer, dtype.size), dtype)
            reads.append(read)
            return from_bits(read.bits, dtype).astype(np.float64)

        own_rows = self.number % (WARPGROUP // WARP) * _ROWS_PER_WARP + np.arange(_ROWS_PER_WARP)
        own = fragments.result_fragment(group.columns)
        total = self._in_flight.reveal(self.registers(op.accumulator), if_finished=False).copy()
        if group.from_zero:
            total[:] = 0
        for step in group.steps:
            if group.left is None:
                fragment = fragments.left_fragment(dtype.size)
                count = fragment[0].shape[1]
                left = fragments.assemble(self.registers(op.left)[:, step.left : step.left + count], fragment)
            else:
                left = read_operand(op.left, step.left, group.left, own_rows, dtype)
            if group.subtracts:
                left = -left
            right = read_operand(
                op.right, step.right, group.right, np.arange(group.columns), group.right_dtype or dtype
            )
            product = (left @ right.T)[own]
            total[:, step.accumulator : step.accumulator + group.columns // 2] += product.astype(total.dtype)
        tokens, finish = self._in_flight.hide(total)
        self._products.commit([*(read.finish for read in reads), finish])
        return tokens

    def on_wgmma_wait(self, op: WgmmaWait, active: Mask) -> list[np.ndarray]:
        self._products.wait(op.pending)
        return [self._in_flight.reveal(array, if_finished=True) for array in self.arrays(op.values)]

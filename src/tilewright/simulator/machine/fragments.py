"""Where tensor cores and TMA find their elements, as the PTX manual describes it.

It shares no code with the compiler's layouts, so that it can catch their mistakes.
"""

import numpy as np

from tilewright.ir.ops.engines import SharedOperand
from tilewright.ir.threads import WARP
from tilewright.simulator.errors import MachineError

Fragment = tuple[np.ndarray, np.ndarray]  # two coordinates in a matrix, for each lane and register
K_BYTES = 32  # of each row of an operand, in one instruction

# The manual's groupID and threadID_in_group.
_GROUP, _THREAD_IN_GROUP = np.divmod(np.arange(WARP)[:, None], 4)

# For each float64 shape, the row and the column of each register of A, of B and of C.
_G, _T = _GROUP, _THREAD_IN_GROUP
_FLOAT64_TABLES = {
    (8, 8, 4): (
        [(_G, _T)],
        [(_T, _G)],
        [(_G, 2 * _T), (_G, 2 * _T + 1)],
    ),
    (16, 8, 4): (
        [(_G, _T), (_G + 8, _T)],
        [(_T, _G)],
        [(_G, 2 * _T), (_G, 2 * _T + 1), (_G + 8, 2 * _T), (_G + 8, 2 * _T + 1)],
    ),
    (16, 8, 8): (
        [(_G, _T), (_G + 8, _T), (_G, _T + 4), (_G + 8, _T + 4)],
        [(_T, _G), (_T + 4, _G)],
        [(_G, 2 * _T), (_G, 2 * _T + 1), (_G + 8, 2 * _T), (_G + 8, 2 * _T + 1)],
    ),
}


def swizzle(addresses: np.ndarray, swizzle_bytes: int) -> np.ndarray:
    """XOR the number of each 16-byte chunk with that of its 128-byte line, within rows of `swizzle_bytes`."""
    line = addresses // 128
    chunks_per_row = swizzle_bytes // 16
    return addresses ^ (line % chunks_per_row * 16)


def left_fragment(itemsize: int) -> Fragment:
    """Return the row and the K of each lane's registers, in a 16-row A operand."""
    per_word = 4 // itemsize
    word, within_word = np.divmod(np.arange(4 * per_word), per_word)
    row = _GROUP + 8 * (word % 2)
    k = (_THREAD_IN_GROUP + 4 * (word // 2)) * per_word + within_word
    return row, k


def right_fragment(itemsize: int) -> Fragment:
    """Return the K and the column of each lane's registers, in an 8-column B operand."""
    per_word = 4 // itemsize
    word, within_word = np.divmod(np.arange(2 * per_word), per_word)
    k = (_THREAD_IN_GROUP + 4 * word) * per_word + within_word
    return k, np.broadcast_to(_GROUP, k.shape)


def result_fragment(columns: int) -> Fragment:
    """Return the row and the column of each lane's accumulators, in one warp's 16 rows."""
    register = np.arange(columns // 2)
    row = _GROUP + 8 * (register // 2 % 2)
    column = 8 * (register // 4) + 2 * _THREAD_IN_GROUP + register % 2
    return row, column


def mma_fragments(instruction: tuple[int, int, int], itemsize: int) -> tuple[Fragment, Fragment, Fragment]:
    """Return the fragments of A, B and C in one `mma.sync` of this M, N and K."""
    if itemsize == 8:
        a, b, c = _FLOAT64_TABLES[instruction]
        return _tabled(a), _tabled(b), _tabled(c)
    if instruction != (16, 8, K_BYTES // itemsize):
        raise MachineError(f"there is no model of an mma.sync of shape {instruction} on {itemsize}-byte elements")
    return left_fragment(itemsize), right_fragment(itemsize), result_fragment(8)


def _tabled(registers: list[Fragment]) -> Fragment:
    rows, columns = zip(*registers, strict=True)
    return np.hstack(rows), np.hstack(columns)


def assemble(registers: np.ndarray, fragment: Fragment) -> np.ndarray:
    """Build, in float64, the matrix that a warp's registers hold."""
    rows, columns = fragment
    matrix = np.zeros((rows.max() + 1, columns.max() + 1), np.float64)
    matrix[rows, columns] = registers
    return matrix


def operand_addresses(start: int, operand: SharedOperand, outer: np.ndarray, itemsize: int) -> np.ndarray:
    """Return the byte address of each element of a `wgmma` operand, by its M or N (`outer`) and its K."""
    k = np.arange(K_BYTES // itemsize)
    row_bytes = operand.swizzle
    if operand.transposed:
        box, within_row = np.divmod(outer[:, None] * itemsize, row_bytes)
        offsets = box * operand.box_stride + k * row_bytes + within_row
    else:
        offsets = outer[:, None] * row_bytes + k * itemsize
    return swizzle(start + offsets, row_bytes)

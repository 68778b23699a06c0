"""Where tensor cores and the copy engine find their elements, as the PTX manual describes it."""

from typing import Any

import numpy as np

from tilewright.ir.ops.engines import SharedOperand

_LANES = np.arange(32)[:, None]
_GROUP, _MEMBER = _LANES // 4, _LANES % 4


def swizzle(addresses: Any, width: int) -> Any:
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


def left_fragment(itemsize: int) -> tuple[Any, Any]:
    """The row and the K of each lane's registers, in a 16-row left operand of 32 bytes of K."""
    per_word = 4 // itemsize
    word, within = np.divmod(np.arange(4 * per_word), per_word)
    return _GROUP + 8 * (word % 2), (_MEMBER + 4 * (word // 2)) * per_word + within


def right_fragment(itemsize: int) -> tuple[Any, Any]:
    """The K and the column of each lane's registers, in an 8-column right operand."""
    per_word = 4 // itemsize
    word, within = np.divmod(np.arange(2 * per_word), per_word)
    return (_MEMBER + 4 * word) * per_word + within, _GROUP + 0 * word


def result_fragment(columns: int) -> tuple[Any, Any]:
    """The row and the column of each lane's accumulators, in one warp's 16 rows."""
    i = np.arange(columns // 2)
    return _GROUP + 8 * (i // 2 % 2), i // 4 * 8 + 2 * _MEMBER + i % 2


def assemble(registers: Any, places: tuple[Any, Any]) -> Any:
    matrix = np.zeros((places[0].max() + 1, places[1].max() + 1), np.float64)
    matrix[places] = registers
    return matrix


def operand_addresses(start: int, operand: SharedOperand, outer: Any, itemsize: int) -> Any:
    """The byte address of each element of a `wgmma` operand, by its M or N (`outer`) and its K."""
    outer, k, width = outer[:, None], np.arange(32 // itemsize), operand.swizzle
    if operand.transposed:
        box, within = np.divmod(outer * itemsize, width)
        return swizzle(start + box * operand.box_stride + k * width + within, width)
    return swizzle(start + outer * width + k * itemsize, width)

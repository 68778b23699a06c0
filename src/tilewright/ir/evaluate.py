"""The meaning of the pure operations, in NumPy. Constant folding, the launch's dry run and the simulator share it.

Each array has one leading axis beyond its value's shape, over blocks or threads; a length of 1 there stands for all.
Callers silence NumPy's floating-point warnings.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import convert
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.ops.faults import Check, Require
from tilewright.ir.ops.threads import Join, Pick, Repack
from tilewright.ir.ops.tiles import Broadcast, Permute, Slice, Take
from tilewright.ir.ops.values import Apply, Const


def expand(array: Any, ndim: int) -> Any:
    """Give a scalar's array the rank of a tile's."""
    return array if array.ndim > ndim else array.reshape(array.shape + (1,) * (ndim + 1 - array.ndim))


def _const(op: Const) -> Any:
    return np.asarray(op.value)[None]


def _apply(op: Apply, *arrays: Any) -> Any:
    if ndim := len(op.result.shape):
        return ELEMENTWISE[op.kind].numpy(*[expand(array, ndim) for array in arrays])
    return ELEMENTWISE[op.kind].numpy(*arrays)


def _broadcast(op: Broadcast, array: Any) -> Any:
    return np.broadcast_to(expand(array, len(op.result.shape)), (len(array), *op.result.shape))


def _permute(op: Permute, array: Any) -> Any:
    return array.transpose(0, *(axis + 1 for axis in op.order))


def _slice(op: Slice, array: Any) -> Any:
    strided = array[:, *(slice(start, None, step) for start, step in zip(op.starts, op.steps, strict=True))]
    return strided[:, *(slice(size) for size in op.result.shape)]


def _take(op: Take, array: Any, *indices: Any) -> Any:
    ndim = len(op.result.shape)
    clipped = (expand(index, ndim).clip(0, size - 1) for index, size in zip(indices, op.source.shape, strict=True))
    taken = array[expand(np.arange(len(array)), ndim), *clipped]
    return np.broadcast_to(taken, (len(taken), *op.result.shape))


def _pick(op: Pick, array: Any) -> Any:
    return expand(array, 1)[:, list(op.registers)].reshape(len(array), *op.result.shape)


def _join(op: Join, *arrays: Any) -> Any:
    count = max(map(len, arrays))
    return np.concatenate([np.broadcast_to(expand(a, 1), (count, a[0].size)) for a in arrays], axis=1)


def _repack(op: Repack, array: Any) -> Any:
    return np.ascontiguousarray(expand(array, 1)).view(op.result.dtype.numpy).reshape(len(array), *op.result.shape)


# Each takes the operation, and then an array for each of its operands.
EVALUATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ELEMENTWISE, _apply),
    "const": _const,
    "cast": lambda op, array: convert(array, op.result.dtype),
    "bitcast": lambda op, array: array.view(op.result.dtype.numpy),
    "stepped": lambda op, array, *bounds: array,
    "arange": lambda op: np.arange(op.result.size, dtype=op.result.dtype.numpy)[None],
    "broadcast": _broadcast,
    "reshape": lambda op, array: array.reshape(len(array), *op.result.shape),
    "permute": _permute,
    "slice": _slice,
    "take": _take,
    "pick": _pick,
    "join": _join,
    "repack": _repack,
}


def first_failure(op: Check | Require, operands: list[Any], running: Any = None) -> tuple[int, tuple[int, ...]] | None:
    """Find the first failure, and return its position on the leading axis with the numbers to report."""
    ndim = max(len(operand.shape) for operand in op.operands)
    arrays = [expand(array, ndim) for array in operands]
    if isinstance(op, Check):
        index, limit, active = arrays
        failed = active & ((index < 0) | (index >= limit))
        numbers = [index, limit]
    else:
        holds, *numbers = arrays
        failed = ~holds
    if running is not None:
        failed = failed & expand(running, failed.ndim - 1)
    if not failed.any():
        return None
    failed, *numbers = np.broadcast_arrays(failed, *numbers)
    at = np.unravel_index(failed.argmax(), failed.shape)
    return int(at[0]), tuple(int(number[at]) for number in numbers)

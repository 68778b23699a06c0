"""The meaning of the pure operations, in NumPy. Constant folding, the launch's dry run and the simulator share it.

Each array has one leading axis beyond its value's shape, over blocks or threads; a length of 1 there stands for all.
Callers silence NumPy's floating-point warnings.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import convert
from tilewright.ir.core import Op
from tilewright.ir.elementwise import ELEMENTWISE


def expand(array: Any, ndim: int) -> Any:
    """Give a scalar's array the rank of a tile's."""
    return array if array.ndim > ndim else array.reshape(array.shape + (1,) * (ndim + 1 - array.ndim))


def _elementwise(op: Op, *arrays: Any) -> Any:
    ndim = len(op.result.shape)
    return ELEMENTWISE[op.kind].numpy(*(expand(array, ndim) for array in arrays))


def _broadcast(op: Op, array: Any) -> Any:
    return np.broadcast_to(expand(array, len(op.result.shape)), (len(array), *op.result.shape))


def _slice(op: Op, array: Any) -> Any:
    ranges = zip(op.attrs["starts"], op.attrs["steps"], op.result.shape, strict=True)
    return array[(slice(None), *(slice(start, None, step) for start, step, _ in ranges))][
        (slice(None), *(slice(size) for size in op.result.shape))
    ]


def _pick(op: Op, array: Any) -> Any:
    return expand(array, 1)[:, list(op.attrs["registers"])].reshape(len(array), *op.result.shape)


def _join(op: Op, *arrays: Any) -> Any:
    count = max(map(len, arrays))
    return np.concatenate([np.broadcast_to(expand(a, 1), (count, a[0].size)) for a in arrays], axis=1)


EVALUATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "const": lambda op: np.asarray(op.attrs["value"])[None],
    "cast": lambda op, array: convert(array, op.result.dtype),
    "bitcast": lambda op, array: array.view(op.result.dtype.numpy),
    "stepped": lambda op, array, *bounds: array,
    "arange": lambda op: np.arange(op.result.size, dtype=op.result.dtype.numpy)[None],
    "broadcast": _broadcast,
    "reshape": lambda op, array: array.reshape(len(array), *op.result.shape),
    "permute": lambda op, array: array.transpose(0, *(axis + 1 for axis in op.attrs["order"])),
    "slice": _slice,
    "pick": _pick,
    "join": _join,
}


def first_failure(op: Op, args: list[Any], running: Any = None) -> tuple[int, tuple[int, ...]] | None:
    """Where a `check` or `require` fails first: the place on the leading axis, and the numbers to report."""
    arrays = [expand(array, max(len(arg.shape) for arg in op.args)) for array in args]
    if op.kind == "check":
        index, limit, active = arrays
        failed, numbers = active & ((index < 0) | (index >= limit)), [index, limit]
    else:
        failed, numbers = ~arrays[0], arrays[1:]
    if running is not None:
        failed = failed & expand(running, failed.ndim - 1)
    if not failed.any():
        return None
    failed, *numbers = np.broadcast_arrays(failed, *numbers)
    at = np.unravel_index(failed.argmax(), failed.shape)
    return int(at[0]), tuple(int(number[at]) for number in numbers)

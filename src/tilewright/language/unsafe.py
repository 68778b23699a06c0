"""The parts of `tw.unsafe` that kernels call."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewright import dtypes
from tilewright.errors import CompileError
from tilewright.ir.ops.values import Asm
from tilewright.language import operands, trace
from tilewright.language.tile import Tile
from tilewright.language.windows import View


def unchecked(x: Any) -> Any:
    """The same view, with no bounds check and no race proof. In a tile kernel, an output then takes scatters too.

    You must guarantee that each index is in range, and that nothing else touches an element which is written, unless
    a barrier lies between.
    """
    trace.current()
    if not isinstance(x, View):
        raise CompileError(f"unchecked needs a tensor or an array, not {operands.name_of(x)}")
    view = copy.copy(x)
    view._root = replace(x._root, unchecked=True)
    return view


def asm(ptx: str, *values: Any, returns: Any = (), simulate: Callable[..., Any] | None = None) -> Any:
    """Inline PTX. `%0`, `%1`, ... are the results, whose types are `returns`, and then the values; `%%` is a `%`.

    A value has a register of its size, and of 16 bits at least. On tiles it runs for each element. The "cpu" device
    calls `simulate` with the values as NumPy arrays instead, and cannot run the kernel without it.

    You must guarantee that the code gives valid values, touches no memory that others use, and neither traps nor hangs.
    In a tile kernel it may run several times for one element, and must give the same result each time.
    """
    builder = trace.current().builder
    if not isinstance(ptx, str) or not ptx.isascii():
        raise CompileError("asm needs its PTX as a constant ASCII string")
    if simulate is not None and not callable(simulate):
        raise CompileError("`simulate` must be a function that is defined outside the kernel")
    types = [dtypes.storable(dtype) for dtype in operands.as_tuple(returns)]
    if not all(dtype.is_real for dtype in types):
        raise TypeError("asm can return only real numbers")
    shape = operands.common_shape(*map(operands.shape_of, values))
    if shape and not types:
        raise CompileError("asm on tiles must return a value")
    inputs = [operands.to_value(x, None, shape) for x in values]
    op = builder.insert(Asm(inputs, ptx, simulate), [(dtype, shape) for dtype in types])
    if not isinstance(returns, tuple):
        return Tile(op.result)
    return tuple(map(Tile, op.results)) if op.results else None

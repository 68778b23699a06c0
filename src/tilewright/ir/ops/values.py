"""Constants, arguments and element-wise operations, which exist at every level."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import bool_
from tilewright.ir.core import Effect, Level, Op, Value, operation
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.ops.rules import fit
from tilewright.ir.roots import Argument


@operation("const", Level.ALL)
class Const(Op):
    """A scalar, or in thread IR also one number for each register."""

    value: np.ndarray

    @property
    def constant(self) -> Any:
        return self.value.item()

    def is_well_typed(self) -> bool:
        return (self.value.dtype, self.value.shape) == (self.result.dtype.numpy, self.result.shape)


@operation("argument", Level.ALL)
class LaunchArgument(Op):
    which: Argument

    def is_well_typed(self) -> bool:
        return not self.result.shape


class Pointwise(Op):
    """An operation whose result at each position depends on its operands at that position alone."""


@operation("apply", Level.ALL)
class Apply(Pointwise):
    """The function that `kind` names in the table of `ir.elementwise`."""

    kind: str
    inputs: list[Value]

    def is_well_typed(self) -> bool:
        function = ELEMENTWISE.get(self.kind)
        if function is None or len(self.inputs) != function.arity or not fit(self.result.shape, *self.inputs):
            return False
        dtype = self.inputs[-1].dtype
        expected = [bool_, dtype, dtype] if self.kind == "where" else [dtype] * function.arity
        agree = [value.dtype for value in self.inputs] == expected
        return agree and function.accepts(dtype) and self.result.dtype is function.result_type(dtype)


@operation("cast", Level.ALL)
class Cast(Pointwise):
    """Converts to the result's type, as `dtypes.convert` does."""

    source: Value

    def is_well_typed(self) -> bool:
        return fit(self.result.shape, self.source) and self.source.dtype.is_real and self.result.dtype.is_real


@operation("bitcast", Level.ALL)
class Bitcast(Pointwise):
    source: Value

    def is_well_typed(self) -> bool:
        return fit(self.result.shape, self.source) and self.source.dtype.size == self.result.dtype.size


@operation("asm", Level.ALL, Effect.READS | Effect.WRITES)
class Asm(Op):
    """Inline PTX, on each element. The simulators call `simulate` instead."""

    inputs: list[Value]
    text: str
    simulate: Callable[..., Any] | None

    def is_well_typed(self) -> bool:
        return all(fit(result.shape, *self.inputs) for result in self.results)

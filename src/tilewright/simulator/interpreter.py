"""Control flow for many blocks, or many threads, at once. A mask says which of them are at the current operation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from tilewright.dtypes import DType, bool_
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.evaluate import EVALUATORS, expand
from tilewright.ir.program import Argument

Mask = Any
# A step yields whenever it has to wait for others, and returns who goes on.
Step = Generator[None, None, Mask]


def from_bits(bits: Any, dtype: DType) -> Any:
    """Raw unsigned bits as elements. A foreign bool may be any byte."""
    return bits != 0 if dtype is bool_ else bits.view(dtype.numpy)


class Interpreter:
    """A method `on_x(op, active, *operands)` runs an `x`, and gives its result or its list of results."""

    def __init__(self, argument: Callable[[Argument], Any]) -> None:
        self.argument = argument
        self.values: dict[Value, Any] = {}
        self._arrived: dict[Label, tuple[Mask, list[Any]]] = {}

    def run(self, region: Region, active: Mask) -> Iterator[None]:
        values = self.values
        for op in region.ops:
            args = [values[arg] for arg in op.args]
            if op.kind in EVALUATORS:
                values[op.result] = EVALUATORS[op.kind](op, *args)
            elif op.kind == "exit":
                self._arrive(op.attrs["target"], active, args)
            elif op.kind in ("if", "scope", "for", "loop"):
                active = yield from (self._repeat if op.kind in ("for", "loop") else self._branch)(op, active, args)
                if active is None:
                    return
            else:
                result = getattr(self, "on_" + op.kind)(op, active, *args)
                if isinstance(result, GeneratorType):
                    result = yield from result
                values.update(zip(op.results, result if isinstance(result, list) else [result], strict=False))

    def on_argument(self, op: Op, active: Mask) -> Any:
        return np.array([self.argument(op.attrs["which"])], op.result.dtype.numpy)

    def _arrive(self, label: Label, active: Mask, arrays: Sequence[Any]) -> None:
        if label in self._arrived:
            earlier, olds = self._arrived[label]
            arrays = [np.where(expand(active, new.ndim - 1), new, old) for new, old in zip(arrays, olds, strict=True)]
            active = active | earlier
        self._arrived[label] = active, list(arrays)

    def _collect(self, label: Label, slots: Sequence[Value]) -> Mask:
        active, arrays = self._arrived.pop(label, (None, []))
        self.values.update(zip(slots, arrays, strict=False))
        return active

    def _branch(self, op: Op, active: Mask, args: list[Any]) -> Step:
        sides = [active & args[0], active & ~args[0]] if args else [active]
        for side, region in zip(sides, op.regions, strict=True):
            if side.any():
                yield from self.run(region, side)
        return self._collect(op.attrs["label"], op.results)

    def _repeat(self, op: Op, active: Mask, args: list[Any]) -> Step:
        body, finished, counted = op.regions[0], Label(), op.kind == "for"
        self.values.update(zip(op.carried, args[2 * counted :], strict=True))
        if counted:
            start, stop, step = args[0], args[1], op.attrs["step"]
            low, high = (start, stop) if step > 0 else (stop, start)
            distance = np.where(low < high, high.astype(np.int64) - low, 0).view(np.uint64)
        for trip in itertools.count():
            if counted:
                going = distance > trip * abs(step)
                if not going.all():
                    if (active & ~going).any():
                        self._arrive(finished, active & ~going, [self.values[slot] for slot in op.carried])
                    active = active & going
                    if not active.any():
                        break
                self.values[body.params[0]] = start + np.array(trip * step % 2**64, np.uint64).astype(start.dtype)
            yield from self.run(body, active)
            active = self._collect(op.attrs["label"], op.carried)
            if active is None:
                break
        return self._collect(finished, op.results)

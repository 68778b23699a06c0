"""Control flow for many blocks, or many threads, at once. A mask says which of these lanes are at an operation.

The lanes that are furthest behind run first, so all meet again after a branch or a loop. Lanes that spin on an atomic
step aside until the others can go no further, as they would on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from tilewright.dtypes import DType, bool_
from tilewright.errors import DeviceError, describe
from tilewright.ir.core import Op, Value
from tilewright.ir.evaluate import EVALUATORS, expand
from tilewright.ir.operations import GROUP_OPERATIONS
from tilewright.ir.roots import Argument
from tilewright.ir.threads import BLOCK
from tilewright.simulator.machine.races import MachineError
from tilewright.simulator.stretches import Flattened, Stretch

Mask = Any


def from_bits(bits: Any, dtype: DType) -> Any:
    """Raw unsigned bits as elements. A foreign bool may be any byte."""
    return bits != 0 if dtype is bool_ else bits.view(dtype.numpy)


class Interpreter:
    """A method `on_x(op, active, *operands)` runs an `x`, and gives its result or its list of results."""

    patience = 1  # the turns that a spinning loop takes before it steps aside

    def __init__(self, code: Flattened, argument: Callable[[Argument], Any], lanes: Mask, block_lanes: int) -> None:
        """`lanes` are those that exist, and each `block_lanes` of them belong to one block."""
        self.code, self.argument, self.lanes, self.block_lanes = code, argument, lanes, block_lanes
        self.values: dict[Value, Any] = {}
        self._waiting: dict[int, Mask] = {0: lanes}  # by the position of their next stretch
        self._spinning: dict[int, Mask] = {}
        self._turns = 0

    def run(self) -> Iterator[None]:
        """Yields whenever it has to wait for others."""
        values = self.values
        while self._waiting or self._spinning:
            stretch, active = self._next()
            if stretch is None:
                yield
                continue
            for op in stretch.ops:
                args = [values[arg] for arg in op.args]
                evaluator = EVALUATORS.get(op.kind)
                result = evaluator(op, *args) if evaluator else getattr(self, "on_" + op.kind)(op, active, *args)
                if isinstance(result, GeneratorType):
                    result = yield from result
                self._assign(op.results, result if isinstance(result, list) else [result], active, self.code.waits)
            getattr(self, "_" + stretch.ending)(stretch, active, [values[value] for value in stretch.values])

    def _next(self) -> tuple[Stretch | None, Mask]:
        for position in sorted(self._waiting):
            stretch, here = self.code.stretches[position], self._waiting.pop(position)
            ready = here
            if self.code.waits and stretch.ops and stretch.ops[0].kind in GROUP_OPERATIONS:
                ready = here & self.whole_groups(here, stretch.ops[0].attrs["present"])
                _gather(self._waiting, position, here & ~ready)
            if ready is here or ready.any():
                return stretch, ready
        if not self._spinning:
            raise MachineError("deadlock: the members of a group wait in different places")
        while self._spinning:
            _gather(self._waiting, *self._spinning.popitem())
        return None, None

    def in_groups(self, array: Any, size: int) -> Any:
        """An array with a row for each group."""
        return np.broadcast_to(array, self.lanes.shape).reshape(-1, self.block_lanes if size == BLOCK else size)

    def whole_groups(self, active: Mask, size: int) -> Mask:
        rows = self.in_groups(active | ~self.lanes, size)
        return np.repeat(rows.all(axis=1), rows.shape[1])

    def _assign(self, slots: Sequence[Value], arrays: Sequence[Any], active: Mask, keep_others: bool) -> None:
        for slot, new in zip(slots, arrays, strict=False):
            if keep_others and slot in self.values and new is not None:
                new = np.where(expand(active, new.ndim - 1), new, self.values[slot])
            self.values[slot] = new

    def _send(self, target: Stretch, active: Mask, arrays: Sequence[Any], queue: dict[int, Mask] | None = None) -> None:
        if active.any():
            self._assign(target.slots, arrays, active, self.code.waits or target.position in self._waiting)
            _gather(self._waiting if queue is None else queue, target.position, active)

    def _stop(self, stretch: Stretch, active: Mask, arrays: list[Any]) -> None:
        pass

    def _jump(self, stretch: Stretch, active: Mask, arrays: list[Any]) -> None:
        self._send(stretch.targets[0], active, arrays)

    def _spin(self, stretch: Stretch, active: Mask, arrays: list[Any]) -> None:
        self._turns += 1
        self._send(stretch.targets[0], active, arrays, None if self._turns % self.patience else self._spinning)

    def _branch(self, stretch: Stretch, active: Mask, arrays: list[Any]) -> None:
        self._send(stretch.targets[0], active & arrays[0], ())
        self._send(stretch.targets[1], active & ~arrays[0], ())

    def _enter(self, stretch: Stretch, active: Mask, carried: list[Any]) -> None:
        assert stretch.control is not None
        start, stop = (self.values[bound] for bound in stretch.control.args[:2])
        self._go_round(
            stretch, active, start < stop if stretch.control.attrs["step"] > 0 else stop < start, start, carried
        )

    def _advance(self, stretch: Stretch, active: Mask, carried: list[Any]) -> None:
        assert stretch.control is not None
        step, stop = stretch.control.attrs["step"], self.values[stretch.control.args[1]]
        index = self.values[stretch.targets[0].slots[0]]
        left = (stop.astype(np.int64) - index if step > 0 else index.astype(np.int64) - stop).view(np.uint64)
        following = index + np.array(step % 2**64, np.uint64).astype(index.dtype)
        self._go_round(stretch, active, left > abs(step), following, carried)

    def _go_round(self, stretch: Stretch, active: Mask, going: Mask, index: Any, carried: list[Any]) -> None:
        self._send(stretch.targets[1], active & ~going, carried)
        self._send(stretch.targets[0], active & going, [index, *carried])

    def on_argument(self, op: Op, active: Mask) -> Any:
        return np.array([self.argument(op.attrs["which"])], op.result.dtype.numpy)

    def on_asm(self, op: Op, active: Mask, *arrays: Any) -> list[Any]:
        if op.attrs["simulate"] is None:
            advice = "Run it on a GPU, or give asm a `simulate` function."
            raise DeviceError(describe("the cpu device cannot run inline PTX", op.location, advice))
        shape = op.result.shape if op.results else ()
        chosen = np.broadcast_to(expand(active, len(shape)), (len(active), *shape))
        given = op.attrs["simulate"](*(np.broadcast_to(expand(x, len(shape)), chosen.shape)[chosen] for x in arrays))
        results = [np.zeros(chosen.shape, value.dtype.numpy) for value in op.results]
        for result, numbers in zip(results, given if len(results) > 1 else [given], strict=False):
            result[chosen] = numbers
        return results


def _gather(queue: dict[int, Mask], position: int, lanes: Mask) -> None:
    if lanes.any():
        queue[position] = queue[position] | lanes if position in queue else lanes

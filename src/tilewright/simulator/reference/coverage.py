"""Finds which elements of its outputs one launch writes, by simulating just enough of it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.ir.core import Op, Value, users
from tilewright.ir.ops.faults import Fallible, Faulted, Print
from tilewright.ir.ops.memory import Atomic, Gather, Load, MemoryAccess, Read, Store, Write
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, has_effect
from tilewright.ir.roots import Argument
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.reference.blocks import Blocks, run_blocks
from tilewright.simulator.reference.core import Launch, Outline


def addresses_only(program: Program, outputs: Collection[str]) -> Program:
    """Keep the part of a program that decides where it touches these outputs, without the values that it stores."""

    def touches_output(op: Op) -> bool:
        return isinstance(op, MemoryAccess) and op.root.name in outputs

    def may_matter(op: Op) -> bool:
        return touches_output(op) or (has_effect(op) and not isinstance(op, Print))

    may_spin = bool(program.body.find(Faulted))  # then a fault may be all that ends a loop
    reduced = _StoreZeros().run(program, lambda op: touches_output(op) or (may_spin and isinstance(op, Fallible)))
    used = users(reduced.body)
    for access in reduced.body.find(MemoryAccess):
        if access.root.writable and any(result in used for result in access.results):
            return Rewriter().run(program, may_matter)  # stored values decide addresses, too
    return reduced


class _StoreZeros(Rewriter):
    """Replaces what is stored, so that the code which computed it is dead."""

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Store | Atomic | Write):
            copy = op.with_operands(operands)
            if isinstance(copy, Store):
                copy.tile = self._zeros_like(copy.tile)
            elif isinstance(copy, Atomic):
                copy.value = self._zeros_like(copy.value)
            else:
                copy.values = [self._zeros_like(value) for value in copy.values]
            operands = copy.operands
        return super().rewrite(op, operands)

    def _zeros_like(self, value: Value) -> Value:
        return self.builder.broadcast(self.builder.const(0, value.dtype), value.shape)


def find_coverage(
    program: Program,
    tensors: dict[str, np.ndarray],
    argument: Callable[[Argument], Any],
    grid: Sequence[int],
    outputs: Collection[str],
) -> dict[str, tuple[np.ndarray, bool]]:
    """Map each output to a bool array of what was written, and to whether any element was read before it was."""
    marks = {name: np.zeros(tensors[name].shape, tensors[name].dtype) for name in outputs}
    read_first: set[str] = set()
    failure = run_blocks(Outline(program), tensors, argument, grid, functools.partial(_Marking, marks, read_first))
    if failure is not None:
        return {}
    return {name: (marks[name] != 0, name in read_first) for name in outputs}


class _Marking(Blocks):
    """Makes each access to an output a second time, on `marks`: a store writes ones, and a load must find them."""

    def __init__(self, marks: dict[str, np.ndarray], read_first: set[str], launch: Launch, numbers: range) -> None:
        super().__init__(launch, numbers)
        self._marks = marks
        self._read_first = read_first

    @contextlib.contextmanager
    def _on_marks(self) -> Iterator[None]:
        self.tensors = self._marks
        yield
        self.tensors = self.launch.tensors

    def _expect_marks(self, op: MemoryAccess, found: np.ndarray) -> None:
        if not found.view(f"u{found.itemsize}").all():
            self._read_first.add(op.root.name)

    def on_load(self, op: Load, active: Mask) -> np.ndarray:
        if op.root.name in self._marks:
            with self._on_marks():
                self._expect_marks(op, self.load(op, active, self._marks_like(op.fill)))
        return super().on_load(op, active)

    def on_gather(self, op: Gather, active: Mask) -> np.ndarray:
        if op.root.name in self._marks:
            with self._on_marks():
                self._expect_marks(op, self.gather(op, active, self._marks_like(op.fill)))
        return super().on_gather(op, active)

    def on_read(self, op: Read, active: Mask) -> list[np.ndarray]:
        if op.root.name in self._marks:
            with self._on_marks():
                for found in super().on_read(op, active):
                    self._expect_marks(op, found[active & self.values[op.mask]])
        return super().on_read(op, active)

    def on_store(self, op: Store, active: Mask) -> None:
        if op.root.name in self._marks:
            if op.adds:
                self._read_first.add(op.root.name)
            else:
                with self._on_marks():
                    self.store(op, active, self._marks_like(op.tile))
        super().on_store(op, active)

    def on_write(self, op: Write, active: Mask) -> None:
        if op.root.name in self._marks:
            with self._on_marks():
                self.write(op, active, [self._marks_like(value) for value in op.values])
        super().on_write(op, active)

    def on_atomic(self, op: Atomic, active: Mask) -> np.ndarray:
        if op.root.name in self._marks:
            if op.operation == "store":
                with self._on_marks():
                    self.atomic(op, active, self._marks_like(op.value))
            else:
                self._read_first.add(op.root.name)
        return super().on_atomic(op, active)

    def _marks_like(self, value: Value) -> np.ndarray:
        """Make an array like a value's, in which the bits of each element spell 1."""
        array = self.values[value]
        return np.ones(array.shape, f"u{array.itemsize}").view(array.dtype)

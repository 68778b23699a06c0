"""Finds which elements of its outputs one launch writes, by simulating just enough of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.ir.core import Op, Value, users
from tilewright.ir.program import ACCESSES, Program, root_of
from tilewright.ir.rewrite import Rewriter, has_effect
from tilewright.ir.roots import Argument
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.reference.blocks import Blocks, run_blocks


def addresses_only(program: Program, outputs: Collection[str]) -> Program:
    """The part of a program that decides where it touches these outputs, without the values that it stores."""

    def touches(op: Op) -> bool:
        return op.kind in ACCESSES and root_of(op).name in outputs

    reduced = _WithoutValues().run(program, touches)
    used = users(reduced.body)
    reads = (op for op in reduced.body.walk() if op.kind in ACCESSES and any(value in used for value in op.results))
    if any(root_of(op).writable for op in reads):  # then stored values decide addresses, too
        return Rewriter().run(program, lambda op: touches(op) or (has_effect(op) and op.kind != "print"))
    return reduced


class _WithoutValues(Rewriter):
    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if op.kind in ("store", "atomic", "write"):
            for i in range(1 + root_of(op).ndim, len(args)) if op.kind == "write" else [1]:
                args[i] = builder.broadcast(builder.const(0, args[i].dtype), args[i].shape)
        return super().rewrite(op, args)


def find_coverage(
    program: Program,
    tensors: dict[str, Any],
    argument: Callable[[Argument], Any],
    grid: Sequence[int],
    outputs: Collection[str],
) -> dict[str, tuple[Any, bool]]:
    """For each output, a bool array of what was written, and whether anything was read before it was written."""
    marks = {name: np.zeros(tensors[name].shape, tensors[name].dtype) for name in outputs}
    read_first: set[str] = set()
    if run_blocks(program, tensors, argument, grid, lambda *args: _Marking(marks, read_first, *args)):
        return {}
    return {name: (marks[name] != 0, name in read_first) for name in outputs}


class _Marking(Blocks):
    """Makes each access to an output a second time, on `marks`: a store writes ones, and a load must find them."""

    def __init__(self, marks: dict[str, Any], read_first: set[str], *args: Any) -> None:
        super().__init__(*args)
        self.marks, self.read_first = marks, read_first

    @contextlib.contextmanager
    def _on_marks(self, op: Op) -> Iterator[bool]:
        real, self.tensors = self.tensors, self.tensors | self.marks
        yield root_of(op).name in self.marks
        self.tensors = real

    def _expect_marks(self, op: Op, found: Any) -> None:
        if not found.view(f"u{found.itemsize}").all():
            self.read_first.add(root_of(op).name)

    def on_load(self, op: Op, active: Mask, view: None, fill: Any, *offsets: Any) -> Any:
        with self._on_marks(op) as is_marked:
            if is_marked:
                self._expect_marks(op, super().on_load(op, active, view, _ones(fill), *offsets))
        return super().on_load(op, active, view, fill, *offsets)

    def on_gather(self, op: Op, active: Mask, view: None, mask: Any, fill: Any, *indices: Any) -> Any:
        with self._on_marks(op) as is_marked:
            if is_marked:
                self._expect_marks(op, super().on_gather(op, active, view, mask, _ones(fill), *indices))
        return super().on_gather(op, active, view, mask, fill, *indices)

    def on_read(self, op: Op, active: Mask, mask: Any, *coordinates: Any) -> list[Any]:
        with self._on_marks(op) as is_marked:
            for found in super().on_read(op, active, mask, *coordinates) if is_marked else ():
                self._expect_marks(op, found[active & mask])
        return super().on_read(op, active, mask, *coordinates)

    def on_store(self, op: Op, active: Mask, view: None, tiles: Any, mask: Any, *offsets: Any) -> None:
        with self._on_marks(op) as is_marked:
            if is_marked and op.attrs["adds"]:
                self.read_first.add(root_of(op).name)
            elif is_marked:
                super().on_store(op, active, view, _ones(tiles), mask, *offsets)
        super().on_store(op, active, view, tiles, mask, *offsets)

    def on_write(self, op: Op, active: Mask, mask: Any, *arrays: Any) -> None:
        ndim = root_of(op).ndim
        with self._on_marks(op) as is_marked:
            if is_marked:
                super().on_write(op, active, mask, *arrays[:ndim], *map(_ones, arrays[ndim:]))
        super().on_write(op, active, mask, *arrays)

    def on_atomic(self, op: Op, active: Mask, mask: Any, value: Any, *arrays: Any) -> Any:
        with self._on_marks(op) as is_marked:
            if is_marked and op.attrs["operation"] != "store":
                self.read_first.add(root_of(op).name)
            elif is_marked:
                super().on_atomic(op, active, mask, _ones(value), *arrays)
        return super().on_atomic(op, active, mask, value, *arrays)


def _ones(like: Any) -> Any:
    return np.ones(like.shape, f"u{like.itemsize}").view(like.dtype)

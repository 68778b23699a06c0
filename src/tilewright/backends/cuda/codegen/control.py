"""Prints branches and loops. An exit assigns its target's variables, and then jumps to its label."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.cuda.codegen.base import Context, OpPrinter
from tilewright.backends.cuda.codegen.c_types import c_type
from tilewright.ir.core import Label, Region, Value
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For, If, Loop, Scope
from tilewright.ir.ops.engines import MbarrierWait, Mma, Wgmma
from tilewright.ir.ops.threads import Barrier, LoadLocal, StoreLocal

_NEVER_UNROLLED = (Wgmma, Mma, Barrier, MbarrierWait)  # a loop that holds one of these is large already
_MAX_UNROLLED_OPS = 8192
_MIN_REGISTERS_FOR_BRANCH = 64  # a side that computes this many must stay a real branch


@dataclass
class _Target:
    label: str
    slots: Sequence[Value]
    is_jumped_to: bool = False


class ControlFlow(OpPrinter):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._targets: dict[Label, _Target] = {}
        self._enclosing: list[Label] = []
        self._variables: dict[Value, list[str]] = {}  # that exits assign, for each slot

    def on_if(self, op: If) -> None:
        target = self._open(op)
        for header, side in ((f"if ({self.out.scalar(op.condition)})", op.then), ("else", op.otherwise)):
            with self.out.braces(header):
                if sum(result.size for inner in side.ops for result in inner.results) >= _MIN_REGISTERS_FOR_BRANCH:
                    self.out.asm("", clobbers_memory=False)  # or NVRTC may compute both sides every time, and select
                self._region(side, op)
        self._place_label(target)
        self._unpack(op.slots)

    def on_scope(self, op: Scope) -> None:
        target = self._open(op)
        with self.out.braces():
            self._region(op.body, op)
        self._place_label(target)
        self._unpack(op.slots)

    def on_loop(self, op: Loop) -> None:
        self._loop(op, self._open(op, op.initial), "for (;;)")

    def on_for(self, op: For) -> None:
        target = self._open(op, op.initial)
        self._loop(op, target, self._for_header(op))
        self._unpack(op.carried)
        for result, carried in zip(op.results, op.carried, strict=False):
            self.out.elements[result] = self.out.elements[carried]

    def on_exit(self, op: Exit) -> None:
        out = self.out
        target = self._targets[op.target]
        variables = {name for slot in target.slots for name in self._variables[slot]}
        moves = []
        for slot, value in zip(target.slots, op.values, strict=True):
            for variable, source in zip(self._variables[slot], self._sources(value), strict=True):
                if source == variable:
                    continue
                if source in variables:  # the moves are simultaneous, so save what another may overwrite
                    source = out.declare(_variable_type(slot), source)
                moves.append(f"{variable} = {source};")
        for move in moves:
            out.line(move)
        falls_through = op.target is self._enclosing[-1]
        if not falls_through:
            target.is_jumped_to = True
            out.line(f"goto {target.label};")

    def _open(self, op: Control, initial: Sequence[Value] = ()) -> _Target:
        """Declare the variables that exits to `op` assign, and name the label that they jump to."""
        out = self.out
        for i, slot in enumerate(op.slots):
            count = slot.nbytes // 4 if _is_packed(slot) else slot.size
            starts = self._sources(initial[i]) if initial else [""] * count
            self._variables[slot] = out.elements[slot] = [out.declare(_variable_type(slot), start) for start in starts]
        target = self._targets[op.label] = _Target(out.fresh_name("label"), op.slots)
        return target

    def _sources(self, value: Value) -> list[str]:
        elements = self.out.elements[value]
        return self.out.pack(elements, value.dtype) if _is_packed(value) else elements

    def _unpack(self, slots: Sequence[Value]) -> None:
        """Name the elements that these slots' words hold now."""
        for slot in filter(_is_packed, slots):
            words = [self.out.declare("u32", word) for word in self._variables[slot]]
            self.out.elements[slot] = self.out.unpack(words, slot.dtype, slot.size)

    def _region(self, region: Region, owner: Control) -> None:
        self._enclosing.append(owner.label)
        for op in region.ops:
            self.context.print(op)
        self._enclosing.pop()

    def _place_label(self, target: _Target) -> None:
        if target.is_jumped_to:
            self.out.line(f"{target.label}:;")

    def _for_header(self, op: For) -> str:
        out, dtype, step = self.out, op.index.dtype, op.step
        start, stop = out.scalar(op.start), out.scalar(op.stop)
        i = out.fresh_name("index")
        out.elements[op.index] = [i]
        if step > 0:
            condition = f"{i} < {stop}"
            remaining = f"(u{dtype.bits}){stop} - {i}"
        else:
            condition = f"{i} > {stop}"
            remaining = f"(u{dtype.bits}){i} - {stop}"
        advance = f"{i} += {step}"
        if _may_overflow(op):
            advance = f"{i} = {remaining} > {abs(step)}ull ? {i} + {step} : {stop}"
        return f"for ({c_type(dtype)} {i} = {start}; {condition}; {advance})"

    def _loop(self, op: AnyLoop, target: _Target, header: str) -> None:
        out = self.out
        inside = list(op.walk())
        indexes_locals = any(isinstance(inner, LoadLocal | StoreLocal) for inner in inside)
        if any(isinstance(inner, _NEVER_UNROLLED) for inner in inside):
            out.line("#pragma unroll 1")
        elif indexes_locals and _unrolled_size(op) <= _MAX_UNROLLED_OPS:
            out.line("#pragma unroll")  # constant indices keep a local array in registers
        with out.braces(header):
            with out.braces():  # C++ forbids a jump past a declaration that is still in scope
                self._unpack(op.carried)
                self._region(op.body, op)
            self._place_label(target)


def _is_packed(value: Value) -> bool:
    """Whether exits pass it in words. ptxas would take each word of float8 apart, and put it together again."""
    return value.dtype.is_float and value.dtype.size == 1 and value.size % 4 == 0


def _variable_type(slot: Value) -> str:
    return "u32" if _is_packed(slot) else c_type(slot.dtype)


def _may_overflow(op: For) -> bool:
    """Whether the last step could carry the index past the end of its type."""
    if abs(op.step) == 1:
        return False
    low, high = op.index.dtype.limits
    stop = op.stop.constant
    return stop is None or not low <= stop + op.step <= high


def _unrolled_size(loop: AnyLoop) -> float:
    """Count a loop's operations once it, and the constant loops directly in it, are unrolled."""
    if not (isinstance(loop, For) and loop.trips):
        return math.inf
    each_trip = 0.0
    for op in loop.body.ops:
        if isinstance(op, For) and op.trips:
            each_trip += min(_unrolled_size(op), _MAX_UNROLLED_OPS)
        else:
            each_trip += sum(1 for _ in op.walk())
    return loop.trips * each_trip

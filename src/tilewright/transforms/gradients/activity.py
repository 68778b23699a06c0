"""Finds the values that vary with chosen tensors, and refuses the operations that have no reverse."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from tilewright.errors import CompileError
from tilewright.ir.core import Op, Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.ops.control import Exit, For, Loop, Structured
from tilewright.ir.ops.memory import Atomic, Gather, Load, MemoryAccess, Store
from tilewright.ir.ops.tiles import Combining, Dot, Rearrangement, Slice, Take
from tilewright.ir.ops.values import Apply, Asm, Bitcast, Cast
from tilewright.ir.program import Program


def refuse_irreversible(program: Program) -> None:
    if program.threads:
        advice = "Write it as a tile kernel, or write its backward pass by hand."
        raise CompileError("a thread kernel cannot be differentiated", advice, program.location)
    for op in program.body.walk():
        if isinstance(op, Loop):
            advice = "Write a `for` over the most iterations that it may take, with a `break`."
            raise CompileError("a `while` loop cannot be differentiated", advice, op.location)
        if isinstance(op, Atomic) or (isinstance(op, MemoryAccess) and op.root.scope):
            advice = "Store each block's part in a tw.Out, and add those up afterwards."
            raise CompileError("an atomic operation cannot be differentiated", advice, op.location)
        if isinstance(op, Asm):
            raise CompileError("inline PTX cannot be differentiated", location=op.location)


class Activity:
    """`values` and `tensors` are those that vary with the given tensors.

    An integer varies only if it holds a float's bits. Its gradient would be lost, so the reverse sweep refuses it.
    """

    def __init__(self, program: Program, tensors: Collection[str]) -> None:
        self.values: set[Value] = set()
        self.tensors = set(tensors)
        self._owners = {op.label: op for op in program.body.find(Structured)}
        count = -1
        while count < (count := len(self.values) + len(self.tensors)):
            for op in program.body.walk():
                self.values.update(self._varying(op))

    def has_gradient(self, value: Value) -> bool:
        return value.dtype.is_float and value in self.values

    def _varying(self, op: Op) -> Iterable[Value]:
        match op:
            case Load() | Gather():
                return op.results if op.root.name in self.tensors or op.fill in self.values else ()
            case Store() if op.tile in self.values:
                self.tensors.add(op.root.name)
            case Exit():
                return self._passed(self._owners[op.target], op.values)
            case For():
                return self._passed(op, op.initial)
            case Combining():
                return self._passed(op, op.tiles)
            case _ if not self.values.isdisjoint(_data_operands(op)):
                return op.results
        return ()

    def _passed(self, op: Structured, values: list[Value]) -> Iterator[Value]:
        for slot, value in enumerate(values):
            if value in self.values:
                yield from (op.slots[slot], op.results[slot])
                if isinstance(op, Combining):
                    yield op.combine.params[slot + len(values)]


def _data_operands(op: Op) -> list[Value]:
    """Those whose values pass into the result, rather than choose it."""
    match op:
        case Apply(kind="where"):
            return op.inputs[1:]
        case Apply():
            row = ELEMENTWISE[op.kind]
            return op.inputs if row.derivative or op.result.dtype.is_integer else []
        case Cast():
            return [op.source] if op.source.dtype.is_float == op.result.dtype.is_float else []
        case Rearrangement() | Slice() | Take() | Bitcast():
            return [op.source]
        case Dot():
            return op.operands
    return []

"""IR of any level as text, for people and for tests.

Values are `%0`, labels `^0`, layouts `#0`, buffers `$0` and rings `@name`. A scalar constant stands where it is used.
An attribute that is false, empty or None is left out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tilewright.abi import Argument
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.layout import Layout
from tilewright.ir.ops.control import AnyLoop, Exit, Structured
from tilewright.ir.ops.values import Const
from tilewright.ir.program import Program
from tilewright.ir.resources import Buffer, Ring
from tilewright.ir.roots import Root
from tilewright.ir.scheduled import ScheduledProgram


def format_program(ir: Program | ScheduledProgram) -> str:
    return _Printer(ir).text()


class _Printer:
    def __init__(self, ir: Program | ScheduledProgram) -> None:
        self.kernel = ir if isinstance(ir, ScheduledProgram) else None
        self.program = ir.program if isinstance(ir, ScheduledProgram) else ir
        self.numbers: dict[str, dict[Hashable, int]] = defaultdict(dict)  # by sigil, in order of appearance

    def text(self) -> str:
        body = list(self._region(self.program.body, "  "))
        return "\n".join([f"kernel {self.program.name}", *self._declarations(), *body])

    def _name(self, sigil: str, item: Hashable) -> str:
        numbers = self.numbers[sigil]
        return f"{sigil}{numbers.setdefault(item, len(numbers))}"

    def _declarations(self) -> Iterator[str]:
        """The layouts, rings and buffers that the body named, with their places once they are allocated."""
        if self.kernel is None:
            return
        allocation = self.kernel.allocation
        for text, number in self.numbers["#"].items():
            yield f"  layout #{number}: {text}"
        for ring in self.kernel.rings:
            stages = f"{allocation.stages[ring]} stages" if ring in allocation.stages else "stages"
            yield f"  ring {ring}: {stages} of {ring.stage_bytes} bytes{self._place(ring)}"
        for buffer, number in self.numbers["$"].items():
            assert isinstance(buffer, Buffer)
            yield f"  buffer ${number}: {buffer}{self._place(buffer)}"

    def _place(self, memory: Buffer | Ring) -> str:
        start = self.kernel.allocation.starts.get(memory) if self.kernel else None
        return "" if start is None else f", at {start}"

    def _region(self, region: Region, indent: str) -> Iterator[str]:
        for op in region.ops:
            if _is_scalar_constant(op):
                continue
            line = self._operation(op)
            if len(op.regions) == 1:
                yield f"{indent}{line}{self._parameters(op.regions[0])}:"
                yield from self._region(op.regions[0], indent + "  ")
                continue
            yield indent + line
            for name, inner in zip(op.region_fields, op.regions, strict=True):
                yield f"{indent}{name}{self._parameters(inner)}:"
                yield from self._region(inner, indent + "  ")

    def _parameters(self, region: Region) -> str:
        return f" with ({self._declare(region.params)})" if region.params else ""

    def _operation(self, op: Op) -> str:
        results = f"{self._declare(op.results)} = " if op.results else ""
        words = [op.kind]
        if isinstance(op, Structured | Exit):
            words.append(self._name("^", op.target if isinstance(op, Exit) else op.label))
        parts = []
        for name, is_list in op.operand_fields.items():
            operand = getattr(op, name)
            if not is_list:
                parts.append(self._use(operand))
            elif len(op.operand_fields) == 1 and not isinstance(op, AnyLoop):
                parts += map(self._use, operand)
            elif operand:
                parts.append(f"({', '.join(map(self._use, operand))})")
        attributes = (self._attribute(name, value) for name, value in op.attributes.items() if name != "kind")
        parts += filter(None, attributes)
        if self.kernel and op in self.kernel.scratch:
            parts.append(f"through {self._name('$', self.kernel.scratch[op])}")
        return results + " ".join([*words, ", ".join(parts)]).rstrip()

    def _attribute(self, name: str, value: object) -> str | None:
        match value:
            case Label() | None | False:
                return None
            case True:
                return name
            case Ring():
                return str(value)
            case Buffer():
                return self._name("$", value)
            case Root():
                return value.label
            case Argument():
                has_axis = value.axis or value.kind in ("shape", "stride", "grid")
                return " ".join(filter(None, [value.kind, value.name, str(value.axis) if has_axis else ""]))
            case ():
                return None
        return f"{name}={getattr(value, '__qualname__', value)}"

    def _use(self, value: Value) -> str:
        return str(value.constant) if _is_scalar_constant(value.op) else self._name("%", value)

    def _declare(self, values: Sequence[Value]) -> str:
        return ", ".join(f"{self._name('%', value)}: {self._type(value)}" for value in values)

    def _type(self, value: Value) -> str:
        text = f"{value.dtype}{list(value.shape) or ''}"
        layout = self.kernel.layouts.get(value) if self.kernel and value.shape else None
        if layout is None:
            return text
        return f"{text} {self._name('#', _Described(layout.describe(value.shape), layout))}"


class _Described(NamedTuple):
    """Two layouts may have one description, which gives only the counts."""

    text: str
    layout: Layout

    def __str__(self) -> str:
        return self.text


def _is_scalar_constant(op: Op) -> bool:
    return isinstance(op, Const) and not op.result.shape

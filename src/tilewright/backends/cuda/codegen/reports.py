"""Prints what a kernel sends back to the host: faults, and the elements that `print` shows."""

from __future__ import annotations

from tilewright.backends.cuda.codegen.base import OpPrinter
from tilewright.ir.ops.threads import LaunchFaulted, Record, Report
from tilewright.ir.roots import Argument


class Reports(OpPrinter):
    def on_report(self, op: Report) -> None:
        out = self.out
        arguments = [self._buffer("claims"), self._buffer("reports"), self._ticket(), str(op.site)]
        arguments += [out.scalar(number) for number in (op.block, *op.numbers)]
        out.line(f"if ({out.scalar(op.failed)}) report({', '.join(arguments)});")

    def on_launch_faulted(self, op: LaunchFaulted) -> list[str]:
        return [self.out.declare("bool", f"has_reported({self._buffer('claims')}, {self._ticket()})")]

    def on_record(self, op: Record) -> None:
        out = self.out
        head = [self._buffer("records"), self._ticket(), out.scalar(op.block), out.scalar(op.sequence), str(op.message)]
        masks = out.broadcast(op.mask, op.positions.size)
        for mask, position, bits in zip(masks, out.elements[op.positions], out.elements[op.bits], strict=True):
            out.line(f"if ({mask}) record({', '.join([*head, position, bits])});")

    def _buffer(self, name: str) -> str:
        return f"(i64*){self.parameters.field(Argument('reporting', name))}"

    def _ticket(self) -> str:
        """Spell the number that identifies this launch."""
        ticket = self.parameters.field(Argument("ticket"))
        base = self.parameters.field(Argument("ticket", "base"))
        return f"ticket_of({ticket}, {base})"

"""What the printers of the different families of operations have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.backends.cuda.codegen.parameters import ParameterStruct
from tilewright.backends.cuda.codegen.tables import TableArrays
from tilewright.backends.cuda.codegen.writer import Writer
from tilewright.errors import InternalError
from tilewright.ir.core import Op, Value
from tilewright.ir.roots import Argument, Root
from tilewright.ir.threads import ThreadProgram

Handler = Callable[..., list[str] | None]


@dataclass
class Context:
    """The parts of one kernel's source, as they are being written."""

    lowered: ThreadProgram
    out: Writer = field(default_factory=Writer)  # the body
    parameters: ParameterStruct = field(default_factory=ParameterStruct)
    tables: TableArrays = field(default_factory=TableArrays)
    functions: list[str] = field(default_factory=list)  # go before the kernel
    declarations: list[str] = field(default_factory=list)  # go before the body
    handlers: dict[type[Op], Handler] = field(default_factory=dict)

    def print(self, op: Op) -> None:
        handler = self.handlers.get(type(op))
        if handler is None:
            raise InternalError(f"the CUDA printer has no handler for `{op.kind}`", op.location)
        self.out.location = op.location or self.out.location
        elements = handler(op)
        if elements is not None:
            self.out.elements[op.result] = elements


class OpPrinter:
    """Prints a family of operations. A method `on_x` prints the operation of kind `x`.

    It returns the elements of the operation's result. If there may be several results, it records them itself.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.lowered = context.lowered
        self.out = context.out
        self.parameters = context.parameters

    def shared_addresses(self, addresses: Value) -> list[str]:
        """Spell byte offsets in shared memory as operands of inline assembly."""
        return [f'"r"(shared + {address})' for address in self.out.elements[addresses]]

    def base_of(self, root: Root) -> str:
        """Spell the address of a tensor or a table, as an integer."""
        if root.table is None:
            return self.parameters.field(Argument("pointer", root.name))
        return self.context.tables.address(root.table)

    def global_addresses(self, root: Root, offsets: Value) -> list[str]:
        """Spell offsets of a tensor's elements as operands of inline assembly."""
        base = self.base_of(root)
        return [f'"l"({base} + (u64){offset} * {root.dtype.size})' for offset in self.out.elements[offsets]]

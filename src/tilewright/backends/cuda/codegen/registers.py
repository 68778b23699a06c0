"""Prints the operations that fill, rename, assign and budget a thread's registers."""

from __future__ import annotations

from tilewright.backends.cuda.codegen.base import OpPrinter
from tilewright.backends.cuda.codegen.c_types import c_literal, c_type
from tilewright.ir.core import Value
from tilewright.ir.ops.engines import SetRegisters
from tilewright.ir.ops.threads import Get, Hardware, Join, KnownUniform, Pick, Repack, Set, Variable
from tilewright.ir.ops.values import Const, LaunchArgument

_HARDWARE = {
    "thread": "threadIdx.x",
    "warp": "__shfl_sync(~0u, threadIdx.x / 32, 0)",  # the shuffle tells ptxas that a warp agrees on it
    "block": "blockIdx.x",
    "blocks": "gridDim.x",
}


class Registers(OpPrinter):
    def on_const(self, op: Const) -> list[str]:
        return [c_literal(number, op.result.dtype) for number in op.value.reshape(-1)]

    def on_argument(self, op: LaunchArgument) -> list[str]:
        return [self.parameters.field(op.which, c_type(op.result.dtype))]

    def on_hardware(self, op: Hardware) -> list[str]:
        return self._declare(op.result, _HARDWARE[op.register])

    def on_known_uniform(self, op: KnownUniform) -> list[str]:
        return self._declare(op.result, f"__shfl_sync(~0u, {self.out.scalar(op.value)}, 0)")

    def on_pick(self, op: Pick) -> list[str]:
        source = self.out.elements[op.source]
        return [source[i] for i in op.registers]

    def on_join(self, op: Join) -> list[str]:
        return [element for part in op.parts for element in self.out.elements[part]]

    def on_repack(self, op: Repack) -> list[str]:
        words = self.out.pack(self.out.elements[op.source], op.source.dtype)
        return self.out.unpack(words, op.result.dtype, op.result.size)

    def on_variable(self, op: Variable) -> list[str]:
        return self._declare(op.result, self.out.scalar(op.initial))

    def on_get(self, op: Get) -> list[str]:
        return self._declare(op.result, self.out.scalar(op.variable))

    def on_set(self, op: Set) -> None:
        self.out.line(f"{self.out.scalar(op.variable)} = {self.out.scalar(op.value)};")

    def on_set_registers(self, op: SetRegisters) -> None:
        direction = "inc" if op.grow else "dec"
        self.out.asm(f"setmaxnreg.{direction}.sync.aligned.u32 {op.count};")

    def _declare(self, scalar: Value, initial: str) -> list[str]:
        return [self.out.declare(c_type(scalar.dtype), initial)]

"""Prints a thread program as CUDA C++: the kernel's frame here, and each operation by the printer of its family."""

from __future__ import annotations

import functools
import re
from importlib import resources
from typing import NamedTuple

from tilewright import abi
from tilewright.backends.cuda.codegen.arithmetic import Arithmetic
from tilewright.backends.cuda.codegen.atomics import Atomics
from tilewright.backends.cuda.codegen.barriers import Barriers
from tilewright.backends.cuda.codegen.base import Context, OpPrinter
from tilewright.backends.cuda.codegen.collectives import Collectives
from tilewright.backends.cuda.codegen.control import ControlFlow
from tilewright.backends.cuda.codegen.copies import Copies
from tilewright.backends.cuda.codegen.memory import (
    ClusterMemory,
    GlobalMemory,
    LocalArrays,
    SharedMemoryAsCpp,
    SharedMemoryAsPtx,
)
from tilewright.backends.cuda.codegen.mma import TensorCores
from tilewright.backends.cuda.codegen.registers import Registers
from tilewright.backends.cuda.codegen.reports import Reports
from tilewright.backends.cuda.codegen.tma import Tma
from tilewright.backends.cuda.codegen.writer import line_directive
from tilewright.errors import InternalError
from tilewright.ir.core import OPERATIONS
from tilewright.ir.roots import Argument
from tilewright.ir.threads import ThreadProgram

_COMMON_PRINTERS: tuple[type[OpPrinter], ...] = (
    Arithmetic,
    Atomics,
    Barriers,
    ClusterMemory,
    Collectives,
    ControlFlow,
    Copies,
    GlobalMemory,
    LocalArrays,
    Registers,
    Reports,
    TensorCores,
    Tma,
)


class CudaSource(NamedTuple):
    """The kernel takes one struct, with 128 bytes for each TMA descriptor among `arguments` and 8 for each other."""

    text: str
    entry: str
    arguments: list[Argument]

    def with_every_line(self) -> str:
        """Return the text for NVRTC. C++ counts on from a `#line`, so each is repeated until the next."""
        lines: list[str] = []
        directive = ""
        for line in self.text.split("\n"):
            if line.startswith("#line "):
                directive = line.partition(' "')[0]
            elif directive and not lines[-1].startswith("#line "):
                lines.append(directive)
            lines.append(line)
        return "\n".join(lines)


def print_cuda(lowered: ThreadProgram) -> CudaSource:
    program = lowered.program
    context = make_context(lowered)
    for op in program.body.ops:
        context.print(op)
    context.handlers.clear()  # they refer back to the context, which would keep the IR until a collection

    entry = "tw_" + re.sub(r"\W", "_", program.name, flags=re.ASCII)
    lines = [_prelude(), *context.tables.definitions(), *context.functions, *context.parameters.definition()]
    if program.location:
        lines.append(line_directive(program.location))
    lines += [
        f'extern "C" __global__ void {_attributes(lowered)} {entry}(const __grid_constant__ Arguments given) {{',
        "  extern __shared__ __align__(1024) char memory[];",
        "  const u32 shared = __cvta_generic_to_shared(memory);",
        *(f"  {declaration}" for declaration in context.declarations),
        *context.out.lines,
        "}\n",
    ]
    return CudaSource("\n".join(lines), entry, context.parameters.arguments())


def make_context(lowered: ThreadProgram) -> Context:
    """Start an empty kernel, with exactly one handler for each class of operation."""
    context = Context(lowered)
    shared_memory = SharedMemoryAsCpp if lowered.program.threads else SharedMemoryAsPtx
    for family in (*_COMMON_PRINTERS, shared_memory):
        printer = family(context)
        for name in vars(family):
            if name.startswith("on_"):
                operation = OPERATIONS[name.removeprefix("on_")]
                if operation in context.handlers:
                    raise InternalError(f"the CUDA printer has two handlers for `{operation.kind}`")
                context.handlers[operation] = getattr(printer, name)
    return context


def _attributes(lowered: ThreadProgram) -> str:
    bounds = f"{lowered.threads}, {lowered.min_blocks}" if lowered.min_blocks else str(lowered.threads)
    attributes = [f"__launch_bounds__({bounds})"]
    if lowered.cluster > 1:
        attributes.append(f"__cluster_dims__({lowered.cluster}, 1, 1)")
    return " ".join(attributes)


@functools.cache
def _prelude() -> str:
    names = ("SLOTS", "REPORT_ROW", "RECORD_ROW", "MAX_RECORDS")
    constants = ", ".join(f"{name} = {getattr(abi, name)}" for name in names)
    return f"constexpr long long {constants};\n" + resources.files(__package__).joinpath("prelude.cuh").read_text()

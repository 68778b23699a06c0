"""Prints a thread program as CUDA C++."""

from __future__ import annotations

import functools
import math
import re
from importlib import resources
from typing import NamedTuple, get_args, get_type_hints

from tilewright import abi
from tilewright.backends.cuda.codegen import arithmetic
from tilewright.backends.cuda.codegen.ptx import Instructions
from tilewright.backends.cuda.codegen.thread_ptx import ThreadInstructions
from tilewright.backends.cuda.codegen.writer import Writer, c_literal, c_type, line_directive
from tilewright.ir.core import Op, Region, Value
from tilewright.ir.roots import Argument
from tilewright.ir.threads import WARP, ThreadProgram

_KIND_ORDER = get_args(get_type_hints(Argument)["kind"])
_HARDWARE = {
    "thread": "threadIdx.x",
    "warp": "__shfl_sync(~0u, threadIdx.x / 32, 0)",  # the shuffle tells ptxas that a warp agrees on it
    "block": "blockIdx.x",
    "blocks": "gridDim.x",
}
_TOO_LARGE_TO_UNROLL = ("wgmma", "mma", "barrier", "mbarrier_wait")
_MAX_UNROLLED = 8192
_WORTH_A_BRANCH = 64  # registers computed on one side


class CudaSource(NamedTuple):
    """The kernel takes one struct, with 128 bytes for each TMA descriptor among `arguments` and 8 for each other."""

    text: str
    entry: str
    arguments: list[Argument]

    def with_every_line(self) -> str:
        """What NVRTC gets. C++ counts on from a `#line`, so each is repeated until the next."""
        lines: list[str] = []
        directive = ""
        for line in self.text.split("\n"):
            if line.startswith("#line "):
                directive = line.partition(' "')[0]
            elif directive and not lines[-1].startswith("#line "):
                lines.append(directive)
            lines.append(line)
        return "\n".join(lines)


@functools.cache
def _prelude() -> str:
    names = ("SLOTS", "REPORT_ROW", "RECORD_ROW", "MAX_RECORDS")
    constants = f"constexpr long long {', '.join(f'{name} = {getattr(abi, name)}' for name in names)};\n"
    return constants + resources.files(__package__).joinpath("prelude.cuh").read_text()


def print_cuda(lowered: ThreadProgram) -> CudaSource:
    printer = _Printer(lowered)
    printer.region(lowered.program.body, None)
    arguments = sorted(printer.fields, key=lambda which: _KIND_ORDER.index(which.kind))
    entry = "tw_" + re.sub(r"\W", "_", lowered.program.name, flags=re.ASCII)
    bounds = f"{lowered.threads}, 1" if lowered.maps else lowered.threads
    attributes = f"__launch_bounds__({bounds})" + f" __cluster_dims__({lowered.cluster}, 1, 1)" * (lowered.cluster > 1)
    lines = [
        _prelude(),
        *(f"DEVICE void {name}{definition}" for definition, name in printer.instructions.helpers.items()),
        "struct Arguments {",
        *(f"  {' '.join(printer.fields[which])};" for which in arguments),
        "};",
        *([line_directive(lowered.program.location)] if lowered.program.location else []),
        f'extern "C" __global__ void {attributes} {entry}(const __grid_constant__ Arguments given) {{',
        "  extern __shared__ __align__(1024) char memory[];",
        "  const u32 shared = __cvta_generic_to_shared(memory);",
        *(f"  {declaration}" for _, declaration in printer.thread_instructions.locals.values()),
        *printer.out.lines,
        "}\n",
    ]
    return CudaSource("\n".join(lines), entry, arguments)


def _unrolled_size(op: Op) -> float:
    """The number of operations once this one, and the constant loops in it, are unrolled."""
    inside = sum(
        min(_unrolled_size(inner), _MAX_UNROLLED) if _trips(inner) else len(list(inner.walk()))
        for region in op.regions
        for inner in region.ops
    )
    return (_trips(op) or math.inf) * inside


def _trips(op: Op) -> int:
    if op.kind != "for" or any(bound.constant is None for bound in op.args[:2]):
        return 0
    return max(-((op.args[0].constant - op.args[1].constant) // op.attrs["step"]), 0)


class _Printer:
    def __init__(self, lowered: ThreadProgram) -> None:
        self.threads = lowered.threads
        self._rough = arithmetic.rounded_later(lowered.program.body)
        self.out = Writer()
        self.fields: dict[Argument, tuple[str, str]] = {}
        self.instructions = Instructions(self.out, self.field, lowered)
        self.thread_instructions = ThreadInstructions(self.out, self.field, lowered)
        others = (self.instructions, self.thread_instructions)
        self._printers = (self, *(others[::-1] if lowered.program.threads else others))
        self._targets: dict[object, tuple[str, list[Value]]] = {}
        self._jumped: set[str] = set()

    def field(self, which: Argument, kind: str = "u64") -> str:
        name = re.sub(r"\W", "_", f"{which.kind}{len(self.fields)}_{which.name}", flags=re.ASCII).rstrip("_")
        declaration = "TensorMap" if which.kind == "map" else f"alignas(8) {kind}"
        return "given." + self.fields.setdefault(which, (declaration, name))[1]

    def region(self, region: Region, owner: Op | None) -> None:
        for op in region.ops:
            self.out.location = op.location or self.out.location
            if op.kind == "exit":
                self._exit(op, falls_through=owner is not None and op.attrs["target"] is owner.attrs["label"])
                continue
            method = next(filter(None, (getattr(printer, "on_" + op.kind, None) for printer in self._printers)), None)
            elements = method(op) if method else arithmetic.elementwise(self.out, op, roughly=op in self._rough)
            if elements is not None:
                self.out.elements[op.result] = elements

    def _one(self, value: Value) -> str:
        return self.out.elements[value][0]

    def _exit(self, op: Op, *, falls_through: bool) -> None:
        out, (label, slots) = self.out, self._targets[op.attrs["target"]]
        variables = {name for slot in slots for name in out.elements[slot]}
        moves = [
            (name, out.declare(c_type(slot.dtype), element) if element in variables else element)
            for slot, arg in zip(slots, op.args, strict=True)
            for name, element in zip(out.elements[slot], out.elements[arg], strict=True)
            if name != element
        ]
        for name, element in moves:
            out.line(f"{name} = {element};")
        if not falls_through:
            self._jumped.add(label)
            out.line(f"goto {label};")

    def _open(self, op: Op, slots: list[Value], initial: list[Value]) -> str:
        """Declare the variables that exits to `op` assign, and give the label that they jump to."""
        out = self.out
        for i, slot in enumerate(slots):
            starts = out.elements[initial[i]] if initial else [""] * slot.size
            out.elements[slot] = [out.declare(c_type(slot.dtype), start) for start in starts]
        self._targets[op.attrs["label"]] = out.name("label"), slots
        return self._targets[op.attrs["label"]][0]

    def _close(self, label: str) -> None:
        if label in self._jumped:
            self.out.line(f"{label}:;")

    def on_if(self, op: Op) -> None:
        label = self._open(op, op.results, [])
        headers = [f"if ({self._one(op.args[0])})", "else"] if op.kind == "if" else [""]
        for header, region in zip(headers, op.regions, strict=True):
            with self.out.braces(header):
                if sum(result.size for inner in region.ops for result in inner.results) >= _WORTH_A_BRANCH and header:
                    self.out.asm("", memory=False)  # or NVRTC may compute both sides every time, and select
                self.region(region, op)
        self._close(label)

    on_scope = on_if

    def on_loop(self, op: Op) -> None:
        out, label, header = self.out, self._open(op, op.carried, op.initial), "for (;;)"
        if op.kind == "for":
            index, step, (start, stop) = op.regions[0].params[0], op.attrs["step"], map(self._one, op.args[:2])
            i, kind, unsigned = out.name("index"), c_type(index.dtype), f"u{index.dtype.bits}"
            out.elements[index] = [i]
            left = f"({unsigned}){stop} - {i}" if step > 0 else f"({unsigned}){i} - {stop}"
            # A longer step could carry the index past the end of its type.
            end, (low, high) = op.args[1].constant, index.dtype.limits
            is_safe = abs(step) == 1 or (end is not None and low <= end + step <= high)
            advance = f"{i} += {step}" if is_safe else f"{i} = {left} > {abs(step)}ull ? {i} + {step} : {stop}"
            header = f"for ({kind} {i} = {start}; {i} {'<' if step > 0 else '>'} {stop}; {advance})"
        if any(inner.kind in _TOO_LARGE_TO_UNROLL for inner in op.walk()):
            out.line("#pragma unroll 1")
        elif _unrolled_size(op) <= _MAX_UNROLLED and any(inner.kind.endswith("_local") for inner in op.walk()):
            out.line("#pragma unroll")  # constant indices keep a local array in registers
        with out.braces(header):
            with out.braces():
                self.region(op.regions[0], op)
            self._close(label)
        out.elements.update({result: out.elements[slot] for result, slot in zip(op.results, op.carried, strict=False)})

    on_for = on_loop

    def on_const(self, op: Op) -> list[str]:
        return [c_literal(number, op.result.dtype) for number in op.attrs["value"].reshape(-1)]

    def on_argument(self, op: Op) -> list[str]:
        return [self.field(op.attrs["which"], c_type(op.result.dtype))]

    def on_hardware(self, op: Op) -> list[str]:
        return [self.out.declare(c_type(op.result.dtype), _HARDWARE[op.attrs["register"]])]

    def on_cast(self, op: Op) -> list[str]:
        return arithmetic.cast(self.out, op)

    def on_bitcast(self, op: Op) -> list[str]:
        return arithmetic.bitcast(self.out, op)

    def on_pick(self, op: Op) -> list[str]:
        return [self.out.elements[op.args[0]][i] for i in op.attrs["registers"]]

    def on_join(self, op: Op) -> list[str]:
        return [element for arg in op.args for element in self.out.elements[arg]]

    def on_variable(self, op: Op) -> list[str]:
        return [self.out.declare(c_type(op.result.dtype), self._one(op.args[0]))]

    on_get = on_variable

    def on_set(self, op: Op) -> None:
        self.out.line(f"{self._one(op.args[0])} = {self._one(op.args[1])};")

    def on_barrier(self, op: Op) -> None:
        threads = op.attrs["threads"]
        if threads in (WARP, self.threads):
            self.out.line("__syncwarp();" if threads == WARP else "__syncthreads();")
        else:
            self.out.asm(f"bar.sync 1, {threads};")

    def on_barrier_any(self, op: Op) -> list[str]:
        flag, threads = self._one(op.args[0]), op.attrs["threads"]
        if threads == WARP:
            return [self.out.declare("bool", f"__any_sync(~0u, {flag})")]
        result = self.out.declare("u32")
        text = f"{{.reg .pred p; setp.ne.b32 p, %1, 0; bar.red.popc.u32 %0, 1, {threads}, p;}}"
        self.out.asm(text, [f'"=r"({result})'], [f'"r"((int){flag})'])
        return [self.out.define("bool", f"{result} != 0")]

    def _reporting(self, *buffers: str) -> list[str]:
        return [
            *(f"(i64*){self.field(Argument('reporting', name))}" for name in buffers),
            f"ticket_of({self.field(Argument('ticket'))}, {self.field(Argument('ticket', 'base'))})",
        ]

    def on_report(self, op: Op) -> None:
        failed, *numbers = map(self._one, op.args)
        args = [*self._reporting("claims", "reports"), str(op.attrs["site"]), *numbers]
        self.out.line(f"if ({failed}) report({', '.join(args)});")

    def on_launch_faulted(self, op: Op) -> list[str]:
        return [self.out.declare("bool", f"has_reported({', '.join(self._reporting('claims'))})")]

    def on_record(self, op: Op) -> None:
        mask, block, sequence = map(self._one, op.args[:3])
        for position, bits in zip(self.out.elements[op.args[3]], self.out.elements[op.args[4]], strict=True):
            args = [*self._reporting("records"), block, sequence, str(op.attrs["message"]), position, bits]
            self.out.line(f"if ({mask}) record({', '.join(args)});")

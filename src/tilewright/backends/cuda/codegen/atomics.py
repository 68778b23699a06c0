"""Prints atomic instructions."""

from __future__ import annotations

from tilewright.backends.cuda.codegen.base import Context, OpPrinter
from tilewright.backends.cuda.codegen.c_types import INTEGER_CONSTRAINTS, c_type, from_bits, to_bits
from tilewright.dtypes import DType, bfloat16, float16
from tilewright.ir.core import Value
from tilewright.ir.ops.threads import DrawNumber, Update
from tilewright.ir.roots import Argument

PTX_SCOPES = {"block": "cta", "device": "gpu", "system": "sys"}


class Atomics(OpPrinter):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looped = context.lowered.program.body.looped()

    def on_update(self, op: Update) -> list[str]:
        out, root, count = self.out, op.root, op.result.size
        dtype = root.dtype
        if root.array:
            scope = "cta"
            addresses = self.shared_addresses(op.places)
        else:
            scope = PTX_SCOPES[root.scope or "device"]
            addresses = self.global_addresses(root, op.places)
        if len(addresses) == 1:
            addresses *= count
        order = op.order
        if order == "seq_cst":
            out.asm(f"fence.sc.{scope};")
            order = {"load": "acquire", "store": "release"}.get(op.operation, "acq_rel")
        text, sources = _instruction(op, f"{order}.{scope}.{root.space}")

        constraint = INTEGER_CONSTRAINTS[dtype.size]
        register = f"u{max(dtype.bits, 16)}"
        results = []
        for i, (address, mask) in enumerate(zip(addresses, out.broadcast(op.mask, count), strict=True)):
            old = out.declare(register, "0")
            if op in self._looped and _is_emulated_by_loop(op):
                # ptxas merges the retries with a loop that they begin, and then counts that loop's trips once for the
                # whole warp, which loses updates. A load that it can neither move nor drop keeps the two apart.
                load = f"ld.volatile.shared.u{dtype.bits} %0, [%1];"
                out.asm(load, [f'"+{constraint}"({old})'], [address], when=mask)
            inputs = [f'"{constraint}"(({register}){to_bits(out.broadcast(x, count)[i], dtype)})' for x in sources]
            modifier = "=" if mask == "true" and op.operation != "store" else "+"
            out.asm(text, [f'"{modifier}{constraint}"({old})'], [address, *inputs], when=mask)
            results.append(out.declare(c_type(dtype), from_bits(old, dtype)))
        return results

    def on_draw_number(self, op: DrawNumber) -> list[str]:
        counter = self.parameters.field(Argument("turns"))
        return [self.out.declare("u32", f"atomicInc((u32*){counter}, {self.out.scalar(op.last)})")]


def addition(dtype: DType) -> tuple[str, str]:
    """Return the operation and the type that spell an atomic addition in `atom` and `red`."""
    if dtype is float16:
        return "add.noftz", "f16"
    if dtype is bfloat16:
        return "add.noftz", "bf16"
    return "add", f"f{dtype.bits}" if dtype.is_float else f"u{dtype.bits}"


def _instruction(op: Update, qualifiers: str) -> tuple[str, list[Value]]:
    """Return the instruction, with the old value as %0 and the address as %1, and the operands that follow those."""
    dtype = op.root.dtype
    match op.operation:
        case "load":
            return f"ld.{qualifiers}.u{dtype.bits} %0, [%1];", []
        case "store":
            return f"st.{qualifiers}.u{dtype.bits} [%1], %2;", [op.values]
        case "compare_exchange":
            return f"atom.{qualifiers}.cas.b{dtype.bits} %0, [%1], %2, %3;", [op.expected, op.values]
        case "add":
            suffix = ".".join(addition(dtype))
        case "min" | "max":
            sign = "s" if dtype.kind == "int" else "u"
            suffix = f"{op.operation}.{sign}{dtype.bits}"
        case "exchange":
            suffix = f"exch.b{dtype.bits}"
        case bitwise:
            suffix = f"{bitwise}.b{dtype.bits}"
    return f"atom.{qualifiers}.{suffix} %0, [%1], %2;", [op.values]


def _is_emulated_by_loop(op: Update) -> bool:
    """Whether ptxas may make a compare-and-swap loop of this atomic: shared memory computes only on 32-bit integers."""
    is_native = op.root.dtype.is_integer and op.root.dtype.size == 4
    return op.root.space == "shared" and not is_native and op.operation not in ("load", "store")

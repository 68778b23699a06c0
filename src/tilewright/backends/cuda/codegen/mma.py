"""Prints the tensor cores' instructions: `ldmatrix` and `stmatrix`, `mma.sync`, and `wgmma`."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.backends.cuda.codegen.base import Context, OpPrinter
from tilewright.backends.cuda.codegen.c_types import c_literal, c_type
from tilewright.backends.cuda.codegen.writer import bind, chunks, register_list
from tilewright.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int32,
    tfloat32,
    uint8,
)
from tilewright.ir.core import Value
from tilewright.ir.ops.engines import Mma, SharedOperand, Wgmma, WgmmaGroup, WgmmaWait
from tilewright.ir.ops.threads import LoadMatrices, StoreMatrices
from tilewright.ir.threads import WARP

_PTX_TYPES = {
    float32: "f32",
    float64: "f64",
    int32: "s32",
    float16: "f16",
    bfloat16: "bf16",
    tfloat32: "tf32",
    int8: "s8",
    uint8: "u8",
    float8_e4m3fn: "e4m3",
    float8_e5m2: "e5m2",
}
_K_BYTES = 32  # of each row of an operand, in one `wgmma`
_A_WORDS = 4  # the registers of one `wgmma`'s left operand

_DESCRIPTOR_UNIT = 16  # a matrix descriptor counts addresses and strides in units of this many bytes
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class MatrixDescriptor(NamedTuple):
    """The constant fields of a `wgmma` matrix descriptor. The start address, in bits 0 to 13, is added at run time."""

    leading_byte_offset: int
    stride_byte_offset: int
    swizzle_bytes: int

    @staticmethod
    def of(operand: SharedOperand) -> MatrixDescriptor:
        return MatrixDescriptor(
            leading_byte_offset=operand.box_stride if operand.transposed else _DESCRIPTOR_UNIT,  # K-major ignores it
            stride_byte_offset=8 * operand.swizzle,  # from one group of eight rows to the next
            swizzle_bytes=operand.swizzle,
        )

    def encode(self) -> int:
        return (
            _bit_field(self.leading_byte_offset // _DESCRIPTOR_UNIT, start=16, width=14)
            | _bit_field(self.stride_byte_offset // _DESCRIPTOR_UNIT, start=32, width=14)
            | _bit_field(_SWIZZLE_MODES[self.swizzle_bytes], start=62, width=2)
        )


def _bit_field(value: int, *, start: int, width: int) -> int:
    return (value % 2**width) << start


class TensorCores(OpPrinter):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._function_names: dict[str, str] = {}  # by their parameters and body

    def on_load_matrices(self, op: LoadMatrices) -> list[str]:
        out = self.out
        text = f"ldmatrix.{_matrix_qualifiers(op)} {register_list(0, op.count)}, [%{op.count}];"
        words = []
        for address in self.shared_addresses(op.addresses):
            loaded = [out.declare("u32") for _ in range(op.count)]
            out.asm(text, bind("=r", loaded), [address])
            words += loaded
        return out.unpack(words, op.result.dtype, op.result.size)

    def on_store_matrices(self, op: StoreMatrices) -> None:
        text = f"stmatrix.{_matrix_qualifiers(op)} [%0], {register_list(1, op.count)};"
        groups = chunks(self._words(op.values), op.count)
        for address, words in zip(self.shared_addresses(op.addresses), groups, strict=True):
            self.out.asm(text, inputs=[address, *bind("r", words)])

    def on_mma(self, op: Mma) -> list[str]:
        out = self.out
        total = op.result.dtype
        types = ".".join(_PTX_TYPES[dtype] for dtype in (total, op.left.dtype, op.right.dtype, total))
        m, n, k = op.instruction
        lefts, rights = self._fragments(op.left, m * k), self._fragments(op.right, k * n)
        c_count, a_count, b_count = m * n // WARP, len(lefts[0]), len(rights[0])
        c = register_list(0, c_count)
        a = register_list(c_count, a_count)
        b = register_list(c_count + a_count, b_count)
        text = f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{types} {c}, {a}, {b}, {c};"

        results = [out.declare(c_type(total), element) for element in out.elements[op.accumulator]]
        for accumulators, pair in zip(chunks(results, c_count), op.fragments, strict=True):
            if pair:
                outputs = bind(f"+{_constraint(total)}", accumulators)
                out.asm(text, outputs, [*lefts[pair[0]], *rights[pair[1]]], clobbers_memory=False)
        return results

    def on_wgmma(self, op: Wgmma) -> list[str]:
        out, group, total = self.out, op.product, op.result
        array = out.fresh_name()
        initial = "" if group.from_zero else f" = {{{', '.join(out.elements[op.accumulator])}}}"
        out.line(f"{c_type(total.dtype)} {array}[{total.size}]{initial};")
        used = {step.accumulator + i for step in group.steps for i in range(group.columns // 2)}  # others hold padding
        results = [
            f"{array}[{i}]" if i in used else c_literal(total.dtype.numpy.type(0), total.dtype)
            for i in range(total.size)
        ]
        right = self._descriptor(op.right, group.right)
        lefts = self._left_operands(op)
        if not group.from_zero:
            self._pin([results[i] for i in sorted(used)], _constraint(total.dtype))

        out.asm("wgmma.fence.sync.aligned;")
        written: set[int] = set()
        for step, left in zip(group.steps, lefts, strict=True):
            accumulates = step.accumulator in written or not group.from_zero
            written.add(step.accumulator)
            function = self._function(_wgmma_definition(group, total.dtype, accumulates=accumulates))
            out.line(f"{function}({array} + {step.accumulator}, {left}, {_advanced(right, step.right)});")
        out.asm("wgmma.commit_group.sync.aligned;")
        return results

    def on_wgmma_wait(self, op: WgmmaWait) -> None:
        out = self.out
        out.asm(f"wgmma.wait_group.sync.aligned {op.pending};")
        for value, result in zip(op.values, op.results, strict=True):
            out.elements[result] = [out.declare(c_type(value.dtype), element) for element in out.elements[value]]
            self._pin(out.elements[result], _constraint(value.dtype))

    def _words(self, value: Value) -> list[str]:
        return self.out.pack(self.out.elements[value], value.dtype)

    def _fragments(self, value: Value, elements: int) -> list[list[str]]:
        """Bind the registers of each `mma.sync` operand, which has this many elements in a whole warp."""
        parts = chunks(self.out.elements[value], elements // WARP)
        if value.dtype is float64:
            return [bind("d", part) for part in parts]
        return [bind("r", self.out.pack(part, value.dtype)) for part in parts]

    def _left_operands(self, op: Wgmma) -> list[str]:
        """Spell the A operand of each instruction: a descriptor, or four registers."""
        group = op.product
        if group.left is not None:
            descriptor = self._descriptor(op.left, group.left)
            return [_advanced(descriptor, step.left) for step in group.steps]
        words = [self.out.declare("u32", word) for word in self._words(op.left)]
        self._pin(words, "r")
        elements_per_word = 4 // group.dtype.size
        firsts = [step.left // elements_per_word for step in group.steps]
        return [", ".join(words[first : first + _A_WORDS]) for first in firsts]

    def _descriptor(self, address: Value, operand: SharedOperand) -> str:
        fields = MatrixDescriptor.of(operand).encode()
        return self.out.define("u64", f"matrix_descriptor(shared + {self.out.scalar(address)}, {fields:#x}ull)")

    def _pin(self, names: list[str], constraint: str) -> None:
        """Stop the C++ compiler from moving uses of these registers across an asynchronous product."""
        self.out.asm("", bind(f"+{constraint}", names))

    def _function(self, definition: str) -> str:
        """Return the name of the device function with these parameters and body, defining it on first use."""
        if definition not in self._function_names:
            name = self._function_names[definition] = f"wgmma{len(self._function_names)}"
            self.context.functions.append(f"DEVICE void {name}{definition}")
        return self._function_names[definition]


def _wgmma_definition(group: WgmmaGroup, total: DType, *, accumulates: bool) -> str:
    """Spell the parameters and body of a function that issues one `wgmma`, which computes d = a @ b, or d += a @ b."""
    count = group.columns // 2  # accumulators in each thread
    if group.left is None:
        a_names = [f"a{i}" for i in range(_A_WORDS)]
        a_parameters = [f"u32 {name}" for name in a_names]
        a_inputs = bind("r", a_names)
        a_operand = register_list(count, _A_WORDS)
    else:
        a_parameters = ["u64 a"]
        a_inputs = ['"l"(a)']
        a_operand = f"%{count}"
    b_operand = f"%{count + len(a_inputs)}"

    shape = f"m64n{group.columns}k{_K_BYTES // group.dtype.size}"
    types = ".".join(_PTX_TYPES[dtype] for dtype in (total, group.dtype, group.right_dtype or group.dtype))
    operands = ", ".join([register_list(0, count), a_operand, b_operand, "p", *_wgmma_immediates(group)])
    scale_d = f".reg .pred p; setp.ne.b32 p, {int(accumulates)}, 0;"
    text = f"{{{scale_d} wgmma.mma_async.sync.aligned.{shape}.{types} {operands};}}"

    modifier = "+" if accumulates else "="
    outputs = ", ".join(bind(modifier + _constraint(total), [f"d[{i}]" for i in range(count)]))
    inputs = ", ".join([*a_inputs, '"l"(b)'])
    parameters = ", ".join([f"{c_type(total)}* d", *a_parameters, "u64 b"])
    return f'({parameters}) {{ asm volatile("{text}" : {outputs} : {inputs}); }}'


def _wgmma_immediates(group: WgmmaGroup) -> list[str]:
    """List imm-scale-a and imm-scale-b, which floats have, then the imm-trans of 16-bit operands in shared memory."""
    if not group.dtype.is_float:
        assert not group.subtracts, "an integer wgmma cannot negate its product"
        return []
    scale_a = "-1" if group.subtracts else "1"
    immediates = [scale_a, "1"]
    if group.dtype.size == 2:
        immediates += [str(int(operand.transposed)) for operand in (group.left, group.right) if operand is not None]
    return immediates


def _advanced(descriptor: str, nbytes: int) -> str:
    """Spell a descriptor whose start address is `nbytes` further on."""
    return f"{descriptor} + {nbytes // _DESCRIPTOR_UNIT}"


def _matrix_qualifiers(op: LoadMatrices | StoreMatrices) -> str:
    transposition = ".trans" if op.transposed else ""
    return f"sync.aligned.m8n8.x{op.count}{transposition}.shared.b16"


def _constraint(accumulator: DType) -> str:
    return {float64: "d", float32: "f", int32: "r"}[accumulator]

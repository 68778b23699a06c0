"""Prints element-wise operations: arithmetic, conversions, and the user's inline PTX."""

from __future__ import annotations

import json

from tilewright.backends.cuda.codegen.approximations import approximations
from tilewright.backends.cuda.codegen.base import Context, OpPrinter
from tilewright.backends.cuda.codegen.c_types import INTEGER_CONSTRAINTS, c_type, from_bits, to_bits
from tilewright.backends.cuda.codegen.writer import chunks
from tilewright.dtypes import DType, bfloat16, bool_, float8_e4m3fn, float16, float32, float64
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.ops.values import Apply, Asm, Bitcast, Cast

_MIN_DIVISIONS_PER_RECIPROCAL = 4
# NVRTC compares 64-bit sums with each other, which for a few thousand takes minutes. It cannot see into later ones.
_MAX_VISIBLE_SUMS = 256


class Arithmetic(OpPrinter):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._approximations = approximations(context.lowered.program.body)
        self._wide_sums = 0

    def on_apply(self, op: Apply) -> list[str]:
        out = self.out
        dtype = op.inputs[-1].dtype
        rows = list(zip(*(out.broadcast(value, op.result.size) for value in op.inputs), strict=True))
        if op.kind == "div" and dtype is float32 and _shares_divisors(rows):
            return self._divide_by_reciprocals(op, rows)
        spelling = self._spelling(op, dtype, rows)
        names = {"T": c_type(dtype), "U": f"u{max(dtype.bits, 32)}", "bits": dtype.bits}
        ctype = c_type(op.result.dtype)
        if op.kind == "where":
            return [self._select(ctype, spelling, *row) for row in rows]
        return [out.define(ctype, spelling.format(*row, **names)) for row in rows]

    def _spelling(self, op: Apply, dtype: DType, rows: list[tuple[str, ...]]) -> str:
        """Choose the format string for one element of the result."""
        if op in self._approximations:
            operands = ", ".join("{}" for _ in op.inputs)
            return f"{self._approximations[op]}({operands})"
        if op.kind == "add" and dtype.is_integer and dtype.size == 8:
            self._wide_sums += len(set(rows))
            if self._wide_sums > _MAX_VISIBLE_SUMS:
                return "opaque_sum({0}, {1})"
        if dtype.is_integer and dtype.size <= 4 and (negation := _opaque_negation(op)):
            return negation
        spelling = ELEMENTWISE[op.kind].spelling(dtype)
        assert spelling is not None, "the verifier has checked the type"
        return spelling

    def _select(self, ctype: str, spelling: str, condition: str, if_true: str, if_false: str) -> str:
        # On a constant table, as in a scan, a select is only a renaming.
        if condition == "true":
            return if_true
        if condition == "false":
            return if_false
        return self.out.define(ctype, spelling.format(condition, if_true, if_false))

    def _divide_by_reciprocals(self, op: Apply, rows: list[tuple[str, ...]]) -> list[str]:
        divide = "divide_roughly" if op in self._approximations else "divide"
        quotients = []
        for dividend, divisor in rows:
            prepared = self.out.define("Divisor", f"prepare_divisor({divisor})")
            quotients.append(self.out.define("float", f"{divide}({dividend}, {prepared})"))
        return quotients

    def on_bitcast(self, op: Bitcast) -> list[str]:
        source, target = op.source.dtype, op.result.dtype
        elements = self.out.elements[op.source]
        return [self.out.define(c_type(target), from_bits(to_bits(x, source), target)) for x in elements]

    def on_cast(self, op: Cast) -> list[str]:
        out = self.out
        source, target = op.source.dtype, op.result.dtype
        elements = out.elements[op.source]
        if source is float8_e4m3fn and self.lowered.converts_float8:
            elements, source = self._e4m3_to_float16(elements), float16
            if target is float16:
                return elements
        if source.is_float and source.size < 4:
            elements = [out.define("float", f"from_{source}({x})") for x in elements]
            source = float32
        elif source.is_integer and source.size < 4 and target.is_float:
            elements = [out.define("float", f"from_small_integer({x})") for x in elements]
            source = float32
        if target.is_float and target not in (float32, float64):
            return self._to_narrow_float(elements, source, target)
        return [out.define(c_type(target), _to_built_in(x, source, target)) for x in elements]

    def _e4m3_to_float16(self, elements: list[str]) -> list[str]:
        out = self.out
        pairs = [f"{word} >> {shift}" for word in out.pack(elements, float8_e4m3fn) for shift in (0, 16)]
        words = [out.define("u32", f"widen_e4m3_pair({pair})") for pair in pairs[: (len(elements) + 1) // 2]]
        return out.unpack(words, float16, len(elements))

    def _to_narrow_float(self, elements: list[str], source: DType, target: DType) -> list[str]:
        out = self.out
        if source is float64 or source.is_integer:  # it goes through float32, and must not round twice
            widest = {"float": "double", "int": "i64", "uint": "u64"}[source.kind]
            elements = [out.define("float", f"round_to_odd(({widest}){x})") for x in elements]
        if target not in (float16, bfloat16) and not (target.size == 1 and self.lowered.converts_float8):
            return [out.define(c_type(target), f"to_{target}({x})") for x in elements]
        # One instruction converts two, and leaves them packed as stores and tensor cores want them.
        packed = [f"pair_{target}({pair[0]}, {pair[-1]})" for pair in chunks(elements, 2)]
        if target.size == 1:
            packed = [f"halves({pair[0]}, {pair[1] if pair[1:] else 0})" for pair in chunks(packed, 2)]
        words = [out.define("u32", word) for word in packed]
        return out.unpack(words, target, len(elements))

    def on_asm(self, op: Asm) -> None:
        out = self.out
        count = op.result.size if op.results else 1
        text = json.dumps(op.text)[1:-1]  # escaped as a C string is
        for result in op.results:
            out.elements[result] = []
        for i in range(count):
            names, outputs, inputs = [], [], []
            for result in op.results:
                ctype, constraint = _asm_register(result.dtype)
                names.append(out.declare(ctype))
                outputs.append(f'"={constraint}"({names[-1]})')
            for value in op.inputs:
                ctype, constraint = _asm_register(value.dtype)
                inputs.append(f'"{constraint}"(({ctype}){out.broadcast(value, count)[i]})')
            out.asm(text, outputs, inputs)
            for result, name in zip(op.results, names, strict=True):
                out.elements[result].append(out.declare(c_type(result.dtype), name))


def _opaque_negation(op: Apply) -> str | None:
    """ptxas 13.0 drops the negation of an operand when it fuses two integer minima or maxima, so it must see none."""
    constants = [value.constant for value in op.inputs]
    if op.kind == "abs" and op.result.dtype.kind == "int":
        return "({T})opaque_abs({0})"
    if op.kind == "neg" or (op.kind == "mul" and constants[1] == -1):
        return "({T})opaque_negation({0})"
    return "({T})opaque_negation({1})" if op.kind == "sub" and constants[0] == 0 else None


def _shares_divisors(rows: list[tuple[str, ...]]) -> bool:
    divisors = {divisor for _, divisor in rows}
    return len(set(rows)) >= _MIN_DIVISIONS_PER_RECIPROCAL * len(divisors)


def _to_built_in(x: str, source: DType, target: DType) -> str:
    """Spell a conversion to bool, to an integer, or to float32 or float64."""
    if target is bool_:
        return f"{x} != 0"
    if not source.is_float or target.is_float:
        return f"({c_type(target)}){x}"
    # The instructions saturate, but only some of them take NaN to 0.
    from_name = "double" if source is float64 else "float"
    to_name = {"i64": "ll", "u64": "ull", "u32": "uint"}.get(c_type(target), "int")
    converted = f"__{from_name}2{to_name}_rz({x})"
    if target.size < 4:
        low, high = target.limits
        converted = f"max(min({converted}, {high}), {low})"
    return f"{x} != {x} ? 0 : {converted}"


def _asm_register(dtype: DType) -> tuple[str, str]:
    """Return the C type and the constraint with which inline PTX holds an element."""
    match c_type(dtype):
        case "float":
            return "float", "f"
        case "double":
            return "double", "d"
        case _:
            sign = "i" if dtype.kind == "int" else "u"
            return f"{sign}{max(dtype.bits, 16)}", INTEGER_CONSTRAINTS[dtype.size]

"""Spells element types, their constants and their bit patterns in CUDA C++. Narrow floats are held as their bits."""

from __future__ import annotations

import numpy as np

from tilewright.dtypes import DType, bool_, float32, float64, int32, tfloat32, uint32, uint64

_BUILT_IN = {bool_: "bool", float32: "float", tfloat32: "float", float64: "double"}
# The inline-assembly constraint for an integer register, by the element's size. PTX has no 8-bit registers.
INTEGER_CONSTRAINTS = {1: "h", 2: "h", 4: "r", 8: "l"}


def c_type(dtype: DType) -> str:
    if dtype in _BUILT_IN:
        return _BUILT_IN[dtype]
    return f"i{dtype.bits}" if dtype.kind == "int" else f"u{dtype.bits}"


def word_type(dtype: DType) -> DType:
    """The unsigned type of the registers in which these elements travel."""
    return uint64 if dtype.size == 8 else uint32


def to_bits(element: str, dtype: DType) -> str:
    match c_type(dtype):
        case "float":
            return f"__float_as_uint({element})"
        case "double":
            return f"(u64)__double_as_longlong({element})"
        case _:
            return f"(u{dtype.bits}){element}"


def from_bits(bits: str, dtype: DType) -> str:
    match c_type(dtype):
        case "float":
            return f"__uint_as_float({bits})"
        case "double":
            return f"__longlong_as_double({bits})"
        case "bool":
            return f"(u8)({bits}) != 0"  # another library's bool may be any byte
        case integer:
            return f"({integer})({bits})"


def c_literal(number: np.number, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if number else "false"
    if dtype.is_float:
        bits = int(number.view(f"u{dtype.size}"))
        return from_bits(f"{bits:#x}ull" if dtype.size == 8 else f"{bits:#x}u", dtype)
    integer = int(number)
    if dtype is int32 and integer >= 0:
        return str(integer)
    if abs(integer) < 2**63:
        return f"({c_type(dtype)}){integer}ll"
    return f"({c_type(dtype)}){integer % 2**64}ull"

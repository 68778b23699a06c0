"""Element types, and the rules that promote and convert them."""

from tilewright.dtypes.conversions import convert, literal
from tilewright.dtypes.promotion import accumulator, can_store, promote, promote_weak, widened
from tilewright.dtypes.scalars import (
    SCALARS,
    DType,
    as_dtype,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint8,
    uint16,
    uint32,
    uint64,
    unsigned,
)

__all__ = [
    "SCALARS", "DType", "accumulator", "as_dtype", "bfloat16", "bool_", "can_store", "convert", "float8_e4m3fn",
    "float8_e5m2", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "literal", "promote",
    "promote_weak", "tfloat32", "uint8", "uint16", "uint32", "uint64", "unsigned", "widened",
]  # fmt: skip

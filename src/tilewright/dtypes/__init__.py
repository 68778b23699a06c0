"""Element types, and the rules that promote and convert them."""

from tilewright.dtypes.composites import storable
from tilewright.dtypes.conversions import convert, literal, require_convertible
from tilewright.dtypes.element import DType
from tilewright.dtypes.host_data import build as _build
from tilewright.dtypes.promotion import (
    accumulator,
    can_store,
    is_numeric,
    promote,
    promote_all,
    python_kind,
    require_numeric,
    widened,
)
from tilewright.dtypes.recipes import recipe as _recipe
from tilewright.dtypes.scalars import (
    NUMBERS,
    SCALARS,
    as_dtype,
    bfloat16,
    bool_,
    char,
    complex64,
    complex128,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    int128,
    tfloat32,
    uint8,
    uint16,
    uint32,
    uint64,
    uint128,
    unsigned,
    words_of,
)

__all__ = [
    "DType", "NUMBERS", "SCALARS", "accumulator", "as_dtype", "bfloat16", "bool_", "can_store", "char", "complex128",
    "complex64", "convert", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "int128", "int16",
    "int32", "int64", "int8", "is_numeric", "literal", "promote", "promote_all", "python_kind",
    "require_convertible", "require_numeric", "storable", "tfloat32", "uint128", "uint16", "uint32", "uint64",
    "uint8", "unsigned", "widened", "words_of",
]  # fmt: skip

DType._build = _build
DType._recipe = _recipe

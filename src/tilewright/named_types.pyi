# An element type is a value that also annotates parameters. A type checker allows both only of a class.
from typing import Any

from tilewright.dtypes import DType
from tilewright.language.tile import Tile

class _Type(DType, type): ...

class _Scalar(Tile, metaclass=_Type):
    size: Any
    def __init__(self, *values: Any) -> None: ...

bool = _Scalar
int8 = _Scalar
int16 = _Scalar
int32 = _Scalar
int64 = _Scalar
uint8 = _Scalar
uint16 = _Scalar
uint32 = _Scalar
uint64 = _Scalar
float8_e4m3fn = _Scalar
float8_e5m2 = _Scalar
float16 = _Scalar
bfloat16 = _Scalar
float32 = _Scalar
float64 = _Scalar
complex64 = _Scalar
complex128 = _Scalar
int128 = _Scalar
uint128 = _Scalar
char = _Scalar
tfloat32 = _Scalar

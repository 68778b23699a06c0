"""Reads and makes DLPack capsules."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.runtime.overlap import Strided
from tilewright.tensors.geometry import row_major_strides

VERSION = (1, 1)
_READ_ONLY = 1
_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat16": 4,
    "complex": 5,
    "bool": 6,
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
}


def _code(dtype: DType) -> tuple[int, int]:
    return _CODES.get(dtype.name, _CODES[dtype.kind]), dtype.bits


_DTYPES = {_code(dtype): dtype for dtype in dtypes.NUMBERS}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )  # fmt: skip


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32), ("minor", ctypes.c_uint32), ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p), ("flags", ctypes.c_uint64), ("tensor", _Tensor),
    )  # fmt: skip


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Described(NamedTuple):
    region: Strided
    dtype: DType
    readonly: bool


def _contents(capsule: Any) -> tuple[_Tensor, int]:
    name = _name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise ValueError("this DLPack capsule has been used already")
    managed = _Versioned.from_address(_pointer(capsule, name))
    if managed.major != VERSION[0]:
        raise ValueError(f"DLPack version {managed.major} is not supported")
    return managed.tensor, managed.flags


def read(capsule: Any) -> Described:
    """What a capsule describes. It is left unconsumed, so it owns the memory and frees it when it dies."""
    tensor, flags = _contents(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise TypeError(f"DLPack type {tensor.code}, of {tensor.lanes} x {tensor.bits} bits, is not an element type")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major_strides(shape)
    pointer = (tensor.data or 0) + tensor.byte_offset
    return Described(Strided(pointer, shape, strides, dtype.size), dtype, bool(flags & _READ_ONLY))


def make(described: Described, device: tuple[int, int], owner: Any, max_version: tuple[int, int] | None) -> Any:
    """A capsule that keeps `owner` alive.

    NumPy makes it, for a stand-in of raw bits, and the type and device are then corrected. Its deleter is C code, which
    unlike a Python callback is safe on any thread, during an exception and at shutdown.
    """
    stand_in = described.region.as_array(owner, readonly=described.readonly)
    capsule = stand_in.__dlpack__(max_version=max_version)
    tensor, _ = _contents(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = _code(described.dtype)
    return capsule

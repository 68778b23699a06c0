"""Reads and makes DLPack capsules."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.runtime.overlap import Strided
from tilewright.tensors.geometry import as_shape, row_major_strides

VERSION = (1, 1)
CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # device types
_READ_ONLY, _IS_COPIED = 1, 2  # flags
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


class _Unversioned(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))
    flags = 0


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32), ("minor", ctypes.c_uint32), ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p), ("flags", ctypes.c_uint64), ("tensor", _Tensor),
    )  # fmt: skip


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
# A capsule keeps only a pointer to its name.
_USED_NAMES = {_Unversioned: b"used_dltensor", _Versioned: b"used_dltensor_versioned"}


class Described(NamedTuple):
    """An array's memory, as DLPack describes it."""

    region: Strided
    dtype: DType
    readonly: bool


class _Loan:
    """Gives a consumed capsule's memory back to its producer when it dies."""

    def __init__(self, managed: _Unversioned | _Versioned) -> None:
        self._address = ctypes.addressof(managed)
        self._deleter = _Deleter(managed.deleter) if managed.deleter else None

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._address)


def _contents(capsule: Any) -> _Unversioned | _Versioned:
    name = _name(capsule)
    if name == b"dltensor":
        return _Unversioned.from_address(_pointer(capsule, name))
    if name != b"dltensor_versioned":
        raise ValueError("this DLPack capsule has been used already")
    managed = _Versioned.from_address(_pointer(capsule, name))
    if managed.major != VERSION[0]:
        raise ValueError(f"DLPack version {managed.major} is not supported")
    return managed


def consume(capsule: Any) -> tuple[Described, Any]:
    """Take over a capsule. Return its description, and an object that keeps its memory alive.

    A capsule that is refused still frees its memory.
    """
    managed = _contents(capsule)
    tensor = managed.tensor
    dtype = _DTYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise TypeError(f"DLPack type {tensor.code}, of {tensor.lanes} x {tensor.bits} bits, is not an element type")
    shape = as_shape(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major_strides(shape)
    region = Strided((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype.size)
    _rename(capsule, _USED_NAMES[type(managed)])
    return Described(region, dtype, bool(managed.flags & _READ_ONLY)), _Loan(managed)


def make(described: Described, device: tuple[int, int], owner: Any, max_version: tuple[int, int] | None) -> Any:
    """Make a capsule that keeps `owner` alive.

    NumPy makes it, for a stand-in of raw bits, and the type and device are then corrected. Its deleter is C code, which
    unlike a Python callback is safe on any thread, during an exception and at shutdown.
    """
    stand_in = described.region.as_array(owner, readonly=described.readonly)
    if stand_in.itemsize == 16:  # no integer is so wide
        stand_in = stand_in.view(np.complex128)
    capsule = stand_in.__dlpack__(max_version=max_version)
    managed = _contents(capsule)
    tensor = managed.tensor
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = _code(described.dtype)
    if not described.region.nbytes:
        tensor.data = None
    if isinstance(managed, _Versioned):
        managed.minor = VERSION[1]  # which has the codes of float8
    return capsule


def as_copy(capsule: Any) -> Any:
    """Tell the consumer that nobody else has this memory."""
    if isinstance(managed := _contents(capsule), _Versioned):
        managed.flags |= _IS_COPIED
    return capsule

"""Converts between host data and NumPy arrays that hold only valid elements, with zeros for padding."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import wording
from tilewright.dtypes.conversions import convert, literal
from tilewright.dtypes.element import DType
from tilewright.dtypes.scalars import as_dtype, bool_, complex64, float32, int64

_SEQUENCES = ("vector", "array")
_NUMERIC = ("bool", "int", "uint", "float", "complex")
_VALUE_TYPES: dict[int, DType] = {}  # by identity, since the value of a vector or an array is a plain NumPy array


def element_shape(array: Any, dtype: DType) -> tuple[int, ...]:
    """Return an array's shape without the trailing axes in which NumPy keeps a vector's or an array's parts."""
    trailing = dtype.numpy.shape
    lead = array.ndim - len(trailing)
    if lead < 0 or array.shape[lead:] != trailing:
        raise ValueError(f"data for {dtype} must end in axes of shape {trailing}, and this has shape {array.shape}")
    return tuple(array.shape[:lead])


def blank(shape: Sequence[int], dtype: DType) -> Any:
    return np.zeros((*shape, *dtype.numpy.shape), dtype.numpy.base)


def to_array(data: Any, dtype: DType | None) -> tuple[Any, DType]:
    """Convert an array, nested lists or one value to a row-major array. Return it, and its element type."""
    if dtype is not None and dtype.kind == "atomic":
        return to_array(data, dtype.fields[0].dtype)[0], dtype
    if hasattr(data, "__array__") and np.asarray(data).dtype != object:
        array = np.asarray(data)
        if array.dtype.byteorder == ">":
            array = array.astype(array.dtype.newbyteorder("="))
    elif dtype is None or dtype.kind in _NUMERIC:
        array = _from_numbers(data, dtype)
    else:
        return _from_values(data.tolist() if isinstance(data, np.ndarray) else data, dtype), dtype
    dtype = dtype or as_dtype(array.dtype)
    if dtype.kind in _NUMERIC:
        return np.asarray(_numbers(array, dtype), order="C"), dtype
    clean = blank(element_shape(array, dtype), dtype)
    _copy(clean, array, dtype)
    return clean, dtype


def build(dtype: DType, values: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Make the value of `dtype(...)` on the host: a NumPy scalar, a record, or for a vector or an array an array."""
    if dtype.kind in _NUMERIC and len(values) <= 1 and not named:
        return literal(values[0] if values else 0, dtype)
    value = blank((), dtype)
    if dtype.kind in ("char", "int128", "atomic") and len(values) == 1 and not named:
        _assign(value, values[0], dtype)
    elif values or named:
        _assign(value, bind(dtype, values, named), dtype)
    if dtype.kind in _SEQUENCES:
        _VALUE_TYPES[id(value)] = dtype
        weakref.finalize(value, _VALUE_TYPES.pop, id(value))
        return value
    return value.view((np.record, dtype.numpy))[()] if dtype.kind == "struct" else value[()]


def type_of_value(value: Any) -> DType | None:
    """The vector or array type whose call made `value`, if one did."""
    return _VALUE_TYPES.get(id(value))


def bind(dtype: DType, values: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """Match a call's arguments to the parts of `dtype`, and return them in order."""
    names = [part.name for part in dtype.parts]
    if len(values) + len(named) != len(names) or set(named) != set(names[len(values) :]):
        listed = ", ".join(names) if dtype.kind == "struct" else f"{len(names)} values"
        raise TypeError(f"{wording.a(dtype)} is made of {listed or 'nothing'}")
    return (*values, *(named[name] for name in names[len(values) :]))


def to_python(array: Any, dtype: DType) -> Any:
    """Convert an array to nested lists. Structs and tuples become tuples."""
    if dtype.kind in _NUMERIC:
        return array.tolist()
    if dtype.kind in (*_SEQUENCES, "atomic"):
        return to_python(array, dtype.fields[0].dtype)
    if array.ndim:
        return [to_python(array[i, ...], dtype) for i in range(len(array))]
    if dtype.kind == "char":
        return chr(array.view(np.uint32).item())
    members = tuple(to_python(array[field.name], field.dtype) for field in dtype.fields)
    if dtype.kind == "int128":
        low, high = members
        return low + (high << 64)
    return members


def _numbers(array: Any, dtype: DType) -> Any:
    return convert(np.asarray(array.view(np.uint8) != 0) if array.dtype == bool_.numpy else array, dtype)


def _from_numbers(data: Any, dtype: DType | None) -> Any:
    array = np.array(data)
    if (dtype is not None and dtype.is_integer) or array.dtype.kind in "fcO":
        items = np.array(data, object).ravel().tolist()
        if items and all(type(item) in (int, bool) for item in items):
            # NumPy would wrap these, or turn them into floats.
            exact = dtype or int64
            return np.array([literal(item, exact) for item in items], exact.numpy).reshape(array.shape)
        if array.dtype == object and items and all(isinstance(item, int | float | complex) for item in items):
            # Beside floats, an integer of over 64 bits is one too.
            array = array.astype(complex if any(isinstance(item, complex) for item in items) else float)
        if dtype is None and array.dtype.kind in "fc" and not _holds_numpy(data):
            return convert(array, float32 if array.dtype.kind == "f" else complex64)
    return array


def _holds_numpy(data: Any) -> bool:
    return any(map(_holds_numpy, data)) if isinstance(data, list | tuple) else hasattr(data, "dtype")


def _from_values(data: Any, dtype: DType) -> Any:
    """Convert nested lists of composite values. They give the tensor's axes, and then a vector's or an array's."""
    is_record = dtype.numpy.base.names is not None and dtype.kind != "int128"
    axis_types = (list,) if is_record else (list, tuple)  # a tuple may be a record
    if dtype.kind == "char" and isinstance(data, str) and len(data) != 1:
        data = list(data)
    shape = []
    probe = data
    while isinstance(probe, axis_types) or (isinstance(probe, np.ndarray) and probe.ndim):
        shape.append(len(probe))
        probe = probe[0] if len(probe) else None
    if 0 in shape and 0 not in dtype.numpy.shape:  # an empty tensor shows no element's axes
        leading = shape
    else:
        leading = shape[: max(len(shape) - dtype.numpy.ndim, 0)]
    array = blank(leading, dtype)

    def fill(target: Any, values: Any, depth: int) -> None:
        if depth == 0:
            return _assign(target, values, dtype)
        if not isinstance(values, list | tuple | np.ndarray) or len(values) != len(target):
            raise ValueError("nested lists must all have one length at each depth")
        for i, value in enumerate(values):
            fill(target[i, ...], value, depth - 1)
        return None

    fill(array, data, len(leading))
    return array


def _assign(target: Any, value: Any, dtype: DType) -> None:
    """Write one Python value."""
    if dtype.kind in _NUMERIC:
        target[...] = literal(value, dtype)
    elif dtype.kind == "atomic":
        _assign(target, value, dtype.fields[0].dtype)
    elif isinstance(value, np.void):
        _copy(target, np.asarray(value), dtype)
    elif dtype.kind == "char":
        code = ord(value or "\0") if isinstance(value, str) and len(value) <= 1 else value
        if not isinstance(code, int | np.integer):
            raise TypeError(f"a char is a string of length 1 or a code point, not {value!r}")
        clamped = min(max(code, -1), 2**32)  # still invalid if it was, but it fits in an int64
        _copy(target, np.array(clamped), dtype)
    elif dtype.kind == "int128":
        if not isinstance(value, int | np.integer):
            raise TypeError(f"expected an integer to make {wording.a(dtype)}, not {type(value).__name__}")
        if not dtype.limits[0] <= int(value) <= dtype.limits[1]:
            raise ValueError(f"{value} does not fit in {dtype}")
        target["high"], target["low"] = divmod(int(value), 1 << 64)
    else:
        if not isinstance(value, tuple | list | dict | np.ndarray):
            raise TypeError(f"expected the parts of {wording.a(dtype)}, not {type(value).__name__}")
        parts = bind(dtype, (), value) if isinstance(value, dict) else bind(dtype, tuple(value), {})
        for i, (field, part) in enumerate(zip(dtype.parts, parts, strict=True)):
            _assign(target[i, ...] if dtype.kind in _SEQUENCES else target[field.name], part, field.dtype)


def _copy(target: Any, source: Any, dtype: DType) -> None:
    """Copy an array member by member, which leaves padding alone."""
    if dtype.kind in _NUMERIC:
        target[...] = _numbers(source, dtype)
    elif dtype.kind in (*_SEQUENCES, "atomic"):
        _copy(target, source, dtype.fields[0].dtype)
    elif dtype.kind == "char":
        if source.dtype != dtype.numpy and source.dtype.kind not in "iu":
            raise TypeError(f"chars come from strings of length 1 or from code points, not from {source.dtype}")
        codes = source.view(np.uint32) if source.dtype.kind == "U" else source
        invalid = (codes < 0) | (codes > 0x10FFFF) | ((codes >= 0xD800) & (codes <= 0xDFFF))
        if invalid.any():
            raise ValueError(f"{int(codes[invalid].flat[0]):#x} is not a valid char, which is a Unicode scalar value")
        target.view(np.uint32)[...] = codes
    elif dtype.kind == "int128" and source.dtype.kind in "iu":
        target[...] = _from_values(source.tolist(), dtype)
    else:
        is_raw = source.dtype.kind == "V" and source.dtype.names is None and source.itemsize == dtype.size
        if is_raw:
            source = source.view(dtype.numpy)
        matches_by_position = dtype.kind != "struct" and len(source.dtype) == len(dtype.fields)
        if source.dtype.names != dtype.numpy.names and not matches_by_position:
            raise TypeError(f"an array of {source.dtype} does not hold {dtype}")
        for field, name in zip(dtype.fields, source.dtype.names, strict=True):
            _copy(target[field.name], source[name], field.dtype)

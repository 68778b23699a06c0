"""Takes the operands of tensor arithmetic, and fuses one of the language's own functions over them.

The result of such a function needs no tracing to describe, and nothing that it reads can change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.frontend.build import result_type
from tilewright.launch.memo import admissions, remember
from tilewright.runtime.device import Device
from tilewright.tensor_ops.fusing.grouping import broadcast_shape
from tilewright.tensor_ops.fusing.staging import Staging
from tilewright.tensor_ops.fusing.survey import Expression, Operand, Survey
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor
from tilewright.tensors.transfer import tensor_of

Function = Callable[..., Any]
_NUMBERS = (int, float, complex, np.generic)
_MAX_PREPARED = 4096
_ADMISSIONS = admissions()
PREPARED: dict[Any, Function] = {}  # for operands of given geometries


def prepare(key: Any, staging: Staging) -> Function:
    run = staging.build()
    is_kept = len(PREPARED) < _MAX_PREPARED or next(_ADMISSIONS)
    return remember(PREPARED, key, run, _MAX_PREPARED) if is_kept else run


def key_of(operand: Any) -> Any:
    return operand._geometry if operand.__class__ is Tensor else operand.__class__


def as_operand(x: Any, device: Device, beside: DType | None = None) -> Any:
    """Convert `x` to a tensor or a number, or return NotImplemented. Host data is copied to `device`.

    `beside` is the other operand's type. A list becomes float64, complex128 or uint64 only next to such a type.
    """
    if isinstance(x, Tensor) or (isinstance(x, _NUMBERS) and not isinstance(x, np.flexible)):
        return x
    if isinstance(x, np.ndarray) and x.ndim == 0:
        return as_operand(x[()], device)
    if isinstance(x, np.ndarray | list | tuple):
        return tensor_of(x, None if isinstance(x, np.ndarray) else _type_for_list(x, beside), device)
    return foreign.from_dlpack(x) if foreign.is_array(x) else NotImplemented


def _type_for_list(data: Any, beside: DType | None) -> DType | None:
    """Choose a list's type. None leaves it to the data, whose Python floats are float32 and integers int64."""
    if beside not in (dtypes.float64, dtypes.complex128, dtypes.uint64):
        return None
    kind = np.array(data).dtype.kind
    if beside is dtypes.uint64:
        return beside if all(type(item) is int for item in np.array(data, object).flat) else None
    return {"f": dtypes.float64, "O": dtypes.float64, "c": dtypes.complex128}.get(kind)


def common_type(operands: Sequence[Any]) -> DType:
    typed = [dtypes.as_dtype(x.dtype) for x in operands if isinstance(x, Tensor | np.generic)]
    return dtypes.promote_all(typed, [x for x in operands if not isinstance(x, Tensor | np.generic)])


def common_device(tensors: Sequence[Tensor]) -> Device:
    devices = {x._geometry.device for x in tensors}
    if len(devices) > 1:
        places = " and ".join(sorted(device.name for device in devices))
        raise ValueError(f"tensors must be on one device, not on {places}; move one with .to(device)")
    return devices.pop()


def widest_type(operands: Sequence[Any]) -> DType | None:
    """The widest type among the operands that have one."""
    typed = [dtypes.as_dtype(x.dtype) for x in operands if isinstance(x, Tensor | np.generic | np.ndarray)]
    return max(typed, key=lambda dtype: (dtype.align if not dtype.is_integer else 0, dtype.size), default=None)


def into_new(function: Function, operands: Sequence[Any], number_type: DType, dtype: DType | None = None) -> Staging:
    """Stage `function(*operands)`, converted to `dtype` if that is given. Numbers take the `number_type`."""
    if dtype is None:
        dtype = result_type(function, tuple(x.dtype if isinstance(x, Tensor) else number_type for x in operands))
    device = common_device([x for x in operands if isinstance(x, Tensor)])
    return Staging(_survey(function, operands, number_type, dtype), operands, device)


def in_place(function: Function, target: Tensor, other: Any, number_type: DType) -> Staging:
    """Stage `target[...] = function(target, other)`, whose parameters are `target`, `other` and `target` again."""
    tensors = [target, other] if isinstance(other, Tensor) else [target]
    device = common_device(tensors)
    if broadcast_shape([x.shape for x in tensors]) != target.shape:
        raise ValueError(f"an operand of shape {other.shape} does not broadcast to the target's, {target.shape}")
    survey = _survey(function, (target, other), number_type, target.dtype)
    return Staging(survey, (target, other), device, [target], overlaps={(0, 0): True})


def _survey(function: Function, operands: Sequence[Any], number_type: DType, dtype: DType) -> Survey:
    described = (_describe(x, number_type) for x in operands)
    tensors = tuple(i for i, x in enumerate(operands) if isinstance(x, Tensor))
    return Survey(function, tuple(described), (Expression(dtype, tensors, tensors),))


def _describe(x: Any, number_type: DType) -> Operand:
    if isinstance(x, Tensor):
        return Operand("tile", x.dtype)
    return Operand("scalar", number_type if np.iscomplexobj(x) else part_type(number_type))


def part_type(dtype: DType) -> DType:
    """The type of a real operand beside a `dtype`. Next to a complex number it stays real, and meets each part."""
    return dtype.fields[0].dtype if dtype.kind == "complex" else dtype


def converted(function: Function, x: Tensor, dtype: DType) -> Tensor:
    """Return a new tensor of `dtype`, with `function` of each element of `x`."""
    key = (function, x._geometry, dtype)
    return (PREPARED.get(key) or prepare(key, into_new(function, (x,), dtype, dtype)))(x)

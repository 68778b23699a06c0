"""Runs a function on every element of some tensors and numbers, in one launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.frontend.build import result_type
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.kernel import Kernel
from tilewright.launch.memo import remember
from tilewright.launch.signature import Const
from tilewright.launch.specialisation import Plan
from tilewright.runtime.device import Device
from tilewright.runtime.recording import CAPTURES
from tilewright.tensor_ops.arrangement import merged_axes, piece_for
from tilewright.tensors import foreign
from tilewright.tensors.geometry import Geometry, Shape, dense_like
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor, allocate_as
from tilewright.tensors.transfer import tensor_of

Function = Callable[..., Any]
_NUMBERS = (int, float, complex, np.generic)
_MAX_PREPARED = 4096
_new = object.__new__


@functools.cache
def _kernel_for(A: Any, B: Any, C: Any) -> Kernel:
    """Make the element-wise kernel for three annotations: a number's type, or `In` for a tensor or no operand."""

    @kernel
    def elementwise(out: Out, a: A, b: B, c: C, fn: Const, UPDATE: Const) -> None:
        given = [x.load_like(out) if isinstance(x, In) else x for x in (a, b, c) if x is not None]
        if UPDATE:
            given = [out.load(), *given]
        out.store(fn(*given).astype(out.dtype))

    return elementwise


class Prepared(NamedTuple):
    """A cached launch for operands of given geometries.

    It was planned on views with merged axes, but takes the operands themselves, since only their pointers are read.
    """

    result: Geometry
    plan: Plan
    converters: tuple[tuple[int, Callable[[Any], Any]], ...]  # for each operand that is a number, by its position
    padding: tuple[Any, ...]  # the kernel's arguments after the operands

    def launch(self, out: Tensor, operands: Sequence[Any]) -> Any:
        """Launch into `out`. A true result means that this plan is out of date, and that nothing ran."""
        if self.converters:
            operands = list(operands)
            for i, convert in self.converters:
                operands[i] = convert(operands[i])
        partition = _new(Partition)
        partition._tensor = out
        return self.plan.run(self.plan, partition, *operands, *self.padding)

    def launch_into_new(self, operands: Sequence[Any]) -> Tensor | None:
        """Return a new tensor of the results, or None if this launch is out of date."""
        out = allocate_as(self.result)
        storage = out._storage
        device = storage.device
        if storage.uses is device.written_by_default and not CAPTURES and not storage.born_in:
            # Nobody sees it unless the launch overwrites it all, so it can take the fast path from the start.
            storage.unfilled = False
            storage.readable_on = storage.writable_on = device.default_queue
        return None if self.launch(out, operands) else out


PREPARED: dict[Any, Prepared] = {}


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


def compute(function: Function, operands: Sequence[Any], number_type: DType, dtype: DType | None = None) -> Prepared:
    """Prepare a launch into a new tensor, which follows the operands' order in memory."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = _broadcast([x.shape for x in tensors])
    if dtype is None:
        dtype = result_type(function, tuple(x.dtype if isinstance(x, Tensor) else number_type for x in operands))
    model = next((x.strides for x in tensors if x.shape == shape and 0 not in x.strides), None)
    result = dense_like(common_device(tensors), dtype, shape, model)
    return prepare(function, allocate_as(result), operands, number_type)


def prepare(
    function: Function, out: Tensor, operands: Sequence[Any], number_type: DType, *, update: bool = False
) -> Prepared:
    """Prepare a launch into tensors like `out`. With `update`, the function first gets `out`'s own old element."""
    tensors = [out, *(x for x in operands if isinstance(x, Tensor))]
    common_device(tensors)
    if _broadcast([x.shape for x in tensors]) != out.shape:
        raise ValueError(f"an operand of shape {tensors[-1].shape} does not broadcast to the target's, {out.shape}")
    shape, strides = merged_axes(out.shape, [x._broadcast_strides(out.shape) for x in tensors])
    piece = piece_for(shape, strides, max(x.dtype.size for x in tensors))
    # An axis that an input repeats along gets length 1, which `load_like` then reads once.
    inputs = (
        x._borrow(tuple(size if step else min(size, 1) for size, step in zip(shape, steps, strict=True)), steps)
        for x, steps in zip(tensors[1:], strides[1:], strict=True)
    )
    values = [next(inputs) if isinstance(x, Tensor) else dtypes.literal(0, number_type) for x in operands]
    absent = (None,) * (3 - len(values))
    chosen = _kernel_for(*(In if x is None or isinstance(x, Tensor) else number_type for x in (*operands, *absent)))
    padding = (*absent, function, update)
    plan = chosen._dispatcher.plan_for_any_scalars([out._borrow(shape, strides[0]).partition(piece), *values, *padding])
    converters = tuple(
        (i, _converter(number_type, chosen, i)) for i, x in enumerate(operands) if not isinstance(x, Tensor)
    )
    return Prepared(out._geometry, plan, converters, padding)


def _converter(dtype: DType, chosen: Kernel, slot: int) -> Callable[[Any], Any]:
    if dtype.is_real:
        return lambda number: dtypes.literal(number, dtype)
    return chosen._definition.parameters[1 + slot].convert


def _broadcast(shapes: list[Shape]) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(f"tensors of shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def into_new(key: Any, operands: Sequence[Any], plan: Callable[[], Prepared]) -> Tensor:
    prepared = PREPARED.get(key)
    while prepared is None or (out := prepared.launch_into_new(operands)) is None:
        prepared = remember(PREPARED, key, plan(), _MAX_PREPARED)
    return out


def into(out: Tensor, key: Any, operands: Sequence[Any], plan: Callable[[], Prepared]) -> None:
    prepared = PREPARED.get(key)
    while prepared is None or prepared.launch(out, operands):
        prepared = remember(PREPARED, key, plan(), _MAX_PREPARED)


def converted(function: Function, x: Tensor, dtype: DType) -> Tensor:
    """Return a new tensor of `dtype`, with `function` of each element of `x`."""
    return into_new((function, x._geometry, dtype), (x,), lambda: compute(function, (x,), dtype, dtype))

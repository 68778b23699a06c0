"""Atomic operations: one instruction where the hardware has it, and a loop of compare-and-swap where not."""

from __future__ import annotations

from tilewright.backends.cuda.target import Target
from tilewright.dtypes import DType, bfloat16, unsigned, widened
from tilewright.ir.core import Value
from tilewright.ir.roots import Root
from tilewright.lowering.emitter import Emitter

_COMBINERS = {"add": "add", "min": "minimum", "max": "maximum"}


def _has_instruction(operation: str, dtype: DType, target: Target) -> bool:
    if operation in ("min", "max"):
        return dtype.is_integer
    if operation == "exchange":
        return dtype.size >= 4
    return operation != "add" or dtype is not bfloat16 or target.wide_atomics


def update(emit: Emitter, target: Target, root: Root, operation: str, order: str, args: list[Value]) -> Value:
    """The old values. `args` are those of an `update`."""
    shape = args[0].shape
    if _has_instruction(operation, root.dtype, target):
        return emit.value("update", args, root.dtype, shape, root=root, operation=operation, order=order)
    columns = [emit.split(emit.broadcast(arg, shape), args[0].size) for arg in args[:3]]
    return emit.join([_by_swapping(emit, root, operation, order, *row) for row in zip(*columns, strict=True)])


def _by_swapping(
    emit: Emitter, root: Root, operation: str, order: str, place: Value, mask: Value, value: Value
) -> Value:
    dtype, bits = root.dtype, unsigned(root.dtype.size)

    def perform(name: str, ordering: str, new: Value, expected: Value) -> Value:
        return emit.value("update", [place, mask, new, expected], dtype, root=root, operation=name, order=ordering)

    def attempt(old: Value) -> tuple[Value, list[Value]]:
        new = value
        if operation in _COMBINERS:
            new = emit.cast(
                emit.apply(_COMBINERS[operation], *(emit.cast(x, widened(dtype)) for x in (old, value))), dtype
            )
        seen = perform("compare_exchange", order, new, old)
        return emit.ne(emit.bitcast(seen, bits), emit.bitcast(old, bits)), [seen]

    return emit.repeat([perform("load", "relaxed", value, value)], attempt)[0]

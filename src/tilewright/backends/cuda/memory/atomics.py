"""Atomic operations: one instruction where the hardware has it, and a loop of compare-and-swap where not."""

from __future__ import annotations

from dataclasses import replace

from tilewright.backends.cuda.target import Target
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.dtypes import DType, bfloat16, unsigned, widened
from tilewright.ir.core import Value
from tilewright.ir.ops.threads import Update

_COMBINERS = {"add": "add", "min": "minimum", "max": "maximum"}


def has_instruction(operation: str, dtype: DType, target: Target) -> bool:
    if operation in ("min", "max"):
        return dtype.is_integer
    if operation == "exchange":
        return dtype.size >= 4
    return operation != "add" or dtype is not bfloat16 or target.wide_atomics


def perform(emit: ThreadBuilder, target: Target, update: Update) -> Value:
    """Emit `update`, or what stands for it, and give the old values."""
    shape, count = update.places.shape, update.places.size
    if has_instruction(update.operation, update.root.dtype, target):
        return emit.result(update, update.root.dtype, shape)
    columns = [emit.split(emit.broadcast(each, shape), count) for each in (update.places, update.mask, update.values)]
    singles = (
        replace(update, places=place, mask=mask, values=value, expected=value)
        for place, mask, value in zip(*columns, strict=True)
    )
    return emit.join([_by_swapping(emit, single) for single in singles])


def _by_swapping(emit: ThreadBuilder, update: Update) -> Value:
    dtype = update.root.dtype
    bits = unsigned(dtype.size)

    def attempt(old: Value) -> tuple[Value, list[Value]]:
        new = update.values
        if update.operation in _COMBINERS:
            wide = [emit.cast(value, widened(dtype)) for value in (old, new)]
            new = emit.cast(emit.apply(_COMBINERS[update.operation], *wide), dtype)
        seen = emit.result(replace(update, values=new, expected=old, operation="compare_exchange"), dtype)
        return emit.ne(emit.bitcast(seen, bits), emit.bitcast(old, bits)), [seen]

    first = emit.result(replace(update, operation="load", order="relaxed"), dtype)
    return emit.repeat([first], attempt)[0]
